"""Credible sets and inclusion probabilities, for the results of the four equation models."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from sporestats.diagnostics.credible import CredibleSets
from sporestats.diagnostics.training import ReportPart
from sporestats.results.base import Results
from sporestats.results.prediction import check_alpha


class CredibleSetResults(Results):
    """Statements of a sparse Bayesian regression on the model's candidate terms."""

    def get_credible_sets(self, alpha: float = 0.05) -> pd.DataFrame:
        """Disjoint posterior claims that at least one of a few variables has an effect.

        Among correlated variables a set can be certain where no single variable is. Variables in
        `keep` are controls, and are in no set.

        Parameters
        ----------
        alpha : float
            The limit on the posterior expected share of false claims.

        Returns
        -------
        DataFrame
            One row a claim, most probable first: `variables`, a tuple of names with the most
            probable first, and `probability`.

        Examples
        --------
        >>> import numpy as np, pandas as pd, sporestats as ss
        >>> rng = np.random.default_rng(0)
        >>> data = pd.DataFrame(rng.normal(size=(100, 4)), columns=list("abcy"))
        >>> data = data.assign(y=data.y + data.a + data.b, copy=data.a)
        >>> sets = ss.foba("y ~ .", data).fit().get_credible_sets()
        >>> sorted(map(sorted, sets.variables))
        [['a', 'copy'], ['b']]
        """
        check_alpha(alpha)
        table = pd.DataFrame(
            self._credible_sets.select_sets(alpha), columns=["variables", "probability"]
        )
        return table.astype({"probability": float})

    @property
    def inclusion_probabilities(self) -> pd.Series:
        """Each variable's posterior probability of having an effect; NaN for one in `keep`."""
        specification = self._specification
        values = pd.Series(self._credible_sets.inclusion, dtype=float)
        values = values.reindex(list(specification.all_variables), fill_value=0.0)
        values[list(specification.get_variables(self._layout.kept_columns))] = np.nan
        return values

    @property
    def _credible_sets(self) -> CredibleSets:
        return (self._saved and self._saved.credible_sets) or self._training.credible_sets

    def _plan_report_parts(self) -> Mapping[str, ReportPart]:
        return {
            **super()._plan_report_parts(),
            "credible_sets": ({"posterior"}, lambda: self._credible_sets),
        }
