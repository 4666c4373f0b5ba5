"""Forward-backward selection of a formula's terms."""

from functools import partial
from typing import Any, Unpack

import numpy as np

from sporestats.core.errors import LimitError
from sporestats.methods.stepwise.linear import MAX_FIT_COLUMNS
from sporestats.methods.stepwise.procedure import Stepwise
from sporestats.methods.stepwise.search import StoppingCriteria
from sporestats.model import Model, ModelOptions, RunOptions
from sporestats.results.equations import LinearResults


class FoBa(Model):
    """Minimise ``-2 log L + penalty(terms)`` over subsets of the terms, by adding and dropping.

    The coefficients are those of an unpenalised fit on the chosen terms. A term of several
    columns, such as a factor or a spline, enters or leaves whole.

    Parameters
    ----------
    endog, exog : array or frame
        The response and the predictors. `foba` takes a formula and a frame instead.
    **options
        `family`, `loss`, `weights`, `offset`, `groups`, `keep` and the others of every `Model`.

    Examples
    --------
    >>> import numpy as np
    >>> import sporestats as ss
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(200, 500))
    >>> y = 3 * x[:, 0] - 2 * x[:, 41] + rng.normal(size=200)
    >>> ss.FoBa(y, x).fit().selected_terms
    ['x1', 'x42']
    """

    title = "FoBa"

    def __init__(self, endog: Any, exog: Any, **options: Unpack[ModelOptions]) -> None:
        super().__init__(endog, exog, options, sum_coded_interactions=True)
        layout, sizes = self.design.layout, np.diff(self.design.layout.term_starts)
        if sizes.max(initial=0) > MAX_FIT_COLUMNS // 2:
            raise LimitError(
                f"{layout.term_names[int(sizes.argmax())]!r} has {sizes.max():,} columns; FoBa's "
                f"limit for a term is {MAX_FIT_COLUMNS // 2}. Merge its rare levels, or use Lasso."
            )
        if len(layout.kept_columns) > MAX_FIT_COLUMNS:
            raise LimitError(
                f"keep holds {len(layout.kept_columns):,} columns, and FoBa's limit for a fit is "
                f"{MAX_FIT_COLUMNS:,}. Keep fewer terms, or use Lasso."
            )

    def fit(
        self,
        *,
        epsilon: float | None = None,
        max_terms: int | None = None,
        select: str = "ebic",
        adjust_kept: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> LinearResults:
        """Choose the terms and fit them.

        Parameters
        ----------
        epsilon : float, optional
            Use FoBa's threshold rule: add the best term while it lowers the deviance (RSS) by
            more than this, and drop one while that costs at most half the last gain.
        max_terms : int, optional
            The most terms besides those in `keep`.
        select : {"ebic", "bic", "aic", "cv", "cv1se"}
            Without `epsilon`: the criterion to minimise, or cross-validation of `epsilon`.
        adjust_kept : bool, optional
            Estimate the terms in `keep` adjusted for their confounders, as their tests do. By
            default this is done unless `epsilon` or `max_terms` is given.
        **options
            `cv`, `rng`, `n_jobs` and `progress`, as for every model.

        Examples
        --------
        >>> import sporestats as ss
        >>> data = {"a": [-1, -1, 1, 1], "b": [-1, 1, -1, 1], "y": [96.5, 97.5, 102.5, 103.5]}
        >>> ss.foba("y ~ a + b", data).fit(epsilon=2).params.round(6).tolist()
        [100.0, 3.0, 0.0]
        """
        criteria = StoppingCriteria(self.family, select, "ebic", epsilon, max_terms)
        build_procedure = partial(Stepwise, self.design.layout, self.families, criteria)
        if adjust_kept is None:
            adjust_kept = epsilon is None and max_terms is None
        return self._run(build_procedure, LinearResults, options, adjust_kept)


foba = FoBa.from_formula
