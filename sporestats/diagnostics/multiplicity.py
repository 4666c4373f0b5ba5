"""Adjustment for the number of tests, and the tests of variables that every model reports."""

from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Floats

DEFAULT_ADJUSTMENT = "holm-sidak"
ADJUSTMENTS = (DEFAULT_ADJUSTMENT, "fdr_bh", None)


def adjust_pvalues(pvalues: Floats, multiplicity: Floats, adjust: str | None) -> Floats:
    """Adjust each p-value for the `multiplicity` candidates of its family; NaN stays NaN.

    A multiplicity of 1 marks a hypothesis that was fixed in advance. If some candidates have no
    p-value here, Holm's step-down does not apply, and the familywise rule is Bonferroni's.
    """
    adjusted, is_candidate = pvalues.copy(), (multiplicity > 1) & ~np.isnan(pvalues)
    if adjust and (count := is_candidate.sum()):
        # This import loads scipy.stats, which takes half a second.
        from statsmodels.stats.multitest import multipletests

        shares = multiplicity[is_candidate] / count
        method = "bonferroni" if adjust == DEFAULT_ADJUSTMENT and (shares != 1).any() else adjust
        with np.errstate(divide="ignore"):
            scaled = np.minimum(pvalues[is_candidate] * shares, 1)
            adjusted[is_candidate] = multipletests(scaled, method=method)[1]
    return np.minimum(adjusted, 1)


@dataclass(frozen=True, eq=False)
class VariableTests:
    """For each of `variables`, a test that it has no effect through any term, given the others.

    `pvalues` are not adjusted for the number of variables, and are NaN where no test is possible.
    `multiplicity` is that number, tested or not, and 1 for a variable in `keep`.
    """

    variables: tuple[str, ...]
    pvalues: Floats
    multiplicity: Floats

    def compute_pvalues(self, adjust: str | None = DEFAULT_ADJUSTMENT) -> dict[str, float]:
        adjusted = adjust_pvalues(self.pvalues, self.multiplicity, adjust)
        return dict(zip(self.variables, adjusted.tolist(), strict=True))
