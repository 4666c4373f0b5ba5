"""P-values and intervals that allow for selection and for the number of candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy.special import stdtr, stdtrit

from sporestats.core.arrays import Flags, Floats
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.errors import NotEstimable
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit
from sporestats.core.terms import Factor, Monomial
from sporestats.diagnostics.limits import EPSILON
from sporestats.diagnostics.multiplicity import DEFAULT_ADJUSTMENT, adjust_pvalues
from sporestats.diagnostics.regression import Regression, fit_regression
from sporestats.diagnostics.variance import PRECISE_DOF
from sporestats.solvers.dependence import MIN_CLUSTERS_TO_SPLIT

INTERCEPT: Monomial = ()
# Limit on the share of splits that must reject: under half, since halves often miss a true term.
_REJECTING_SHARE = 0.4
# Limit below which a likelihood's tests are unreliable (Vittinghoff and McCulloch, 2007).
_MIN_EVENTS_PER_COLUMN = 5


@dataclass(frozen=True, eq=False)
class Tests:
    """t-tests with a row per sample split and a column per hypothesis; NaN where none was run.

    A value is rejected when enough splits reject it at a level divided by `multiplicity` and
    multiplied by their share (Meinshausen, Meier and Bühlmann's rule). Intervals hold the
    values not rejected. With one row they are Bonferroni's, and p-values step down as Holm's.

    As in a score test, the variance depends on the value tested: it grows by `lower_slope` for
    each unit below the estimate, and by `upper_slope` for each unit above. None means zero.

    With `is_intersection`, the rows are rival models of the same observations, all of which must
    reject. The first supplies the estimate.
    """

    estimate: Floats
    std_err: Floats
    dof: Floats
    multiplicity: Floats
    lower_slope: Floats | None = None
    upper_slope: Floats | None = None
    is_intersection: bool = False

    @property
    def split_count(self) -> int:
        return len(self.estimate)

    @property
    def _required_count(self) -> int:
        return int(np.ceil((1 if self.is_intersection else _REJECTING_SHARE) * self.split_count))

    @property
    def _relative_slopes(self) -> list[Floats]:
        slopes = self.lower_slope, self.upper_slope
        return [(0 if slope is None else slope) / self.std_err for slope in slopes]

    def _aggregate(self, values: Floats) -> Floats:
        value = np.sort(values, axis=0)[self._required_count - 1]
        return value if self.split_count == 1 else np.where(np.isnan(value), np.inf, value)

    def compute_pvalues(self, adjust: str | None = DEFAULT_ADJUSTMENT) -> Floats:
        wald = np.abs(self.estimate / self.std_err)
        growth = wald * np.where(self.estimate > 0, *self._relative_slopes)
        pvalues = 2 * stdtr(self.dof, -wald / np.sqrt(np.maximum(1 + growth, EPSILON)))
        if self.split_count == 1:
            return adjust_pvalues(pvalues[0], self.multiplicity[0], adjust)
        if self.is_intersection:
            pvalues[self.estimate * self.estimate[0] < 0] = 1
        # Each row has its own multiplicity. The largest is applied after the aggregation.
        largest = np.fmax.reduce(self.multiplicity, initial=1)
        pvalues *= self.split_count / self._required_count
        pvalues = self._aggregate(pvalues * (self.multiplicity / largest if adjust else 1))
        return (
            np.minimum(pvalues * largest, 1)
            if adjust == DEFAULT_ADJUSTMENT
            else adjust_pvalues(pvalues, largest, adjust)
        )

    def compute_interval(
        self, alpha: float, adjust: str | None = DEFAULT_ADJUSTMENT
    ) -> tuple[Floats, Floats]:
        """With "fdr_bh", the level is Benjamini and Yekutieli's (2005) for the rejected terms."""
        multiplicity = self.multiplicity if adjust else np.ones_like(self.multiplicity)
        if adjust == "fdr_bh":
            is_rejected = (self.compute_pvalues(adjust) <= alpha) & (multiplicity > 1).any(axis=0)
            multiplicity = np.maximum(multiplicity / max(is_rejected.sum(), 1), 1)
        level = alpha * self._required_count / self.split_count / multiplicity
        quantile = -stdtrit(self.dof, level / 2)
        # Each margin m, in standard errors, solves m² = quantile² (1 + slope m).
        below, above = (
            self.std_err * quantile * np.exp(np.arcsinh(quantile * slope / 2))
            for slope in self._relative_slopes
        )
        lower = -self._aggregate(below - self.estimate)
        upper = self._aggregate(self.estimate + above)
        # The ends cross when splits disagree outright, because they kept different terms.
        return np.minimum(lower, upper), np.maximum(lower, upper)

    def compute_estimates(self) -> Floats:
        """Return the median over the splits that ran the test."""
        if self.is_intersection:
            return self.estimate[0]
        ordered, count = np.sort(self.estimate, axis=0), np.isfinite(self.estimate).sum(axis=0)
        columns = np.arange(len(count))
        return (ordered[(count - 1) // 2, columns] + ordered[count // 2, columns]) / 2


@dataclass(frozen=True, eq=False)
class Inference:
    """Tests of `terms`, where `()` is the intercept, and for a split also of `variables`."""

    method: str
    terms: tuple[Monomial, ...]
    term_tests: Tests
    variables: tuple[str, ...] = ()
    variable_tests: Tests | None = None

    def compute_variable_pvalues(self, adjust: str | None = DEFAULT_ADJUSTMENT) -> dict[str, float]:
        """Return the p-values of the variables that enough splits tested."""
        if (tests := self.variable_tests) is None:
            return {}
        is_tested = np.isfinite(tests.compute_interval(0.5)[1])
        figures = zip(
            self.variables, tests.compute_pvalues(adjust).tolist(), is_tested, strict=True
        )
        return {name: pvalue for name, pvalue, tested in figures if tested}


def prefers_full_regression(dataset: Dataset, family: Family, is_unselected: bool = False) -> bool:
    """Whether regression on every column is reliable, or is possible and was the fit's model."""
    column_count = dataset.matrix.shape[1]
    dataset = dataset.merge_replicates()[0]
    if dataset.observation_count <= column_count + 3:
        return False
    # Selection among the columns of a very small sample is no more reliable.
    is_small = column_count + 3 < _count_informative_rows(dataset, family) < PRECISE_DOF
    is_tall = is_small or has_enough_rows(dataset, family, column_count)
    return is_unselected or is_tall and has_enough_groups(dataset)


def has_enough_rows(dataset: Dataset, family: Family, column_count: int) -> bool:
    """Whether a regression on so many columns and an intercept has reliable tests."""
    ratio = 2 if family.is_least_squares else _MIN_EVENTS_PER_COLUMN
    return _count_informative_rows(dataset, family) >= ratio * (column_count + 1)


def has_enough_groups(dataset: Dataset) -> bool:
    """The same rule for groups, and the columns that vary only between them, bar fixed effects."""
    if dataset.groups is None or (count := dataset.cluster_count) < MIN_CLUSTERS_TO_SPLIT:
        return True
    values = dataset.x[np.unique(dataset.clusters, return_index=True)[1]]
    columns = np.flatnonzero(np.count_nonzero(values, axis=0) > 1)
    shared = sum(np.array_equal(dataset.x[:, j], values[dataset.clusters, j]) for j in columns)
    return count >= 2 * (shared + 1) or shared + 3 < count < PRECISE_DOF


def _count_informative_rows(dataset: Dataset, family: Family) -> int:
    """Return the observations, or for a binary response those of the rarer class."""
    if not family.is_binary:
        return dataset.observation_count
    events, others = dataset.row_counts @ (dataset.y > 0), dataset.row_counts @ (dataset.y < 1)
    return int(min(events, others))


def require_regression(
    dataset: Dataset, family: Family, intercept: bool, reduce_bias: bool = True
) -> Regression:
    """Return `fit_regression`'s result, or raise `NotEstimable` with the reason for its failure."""
    regression = fit_regression(dataset, family, intercept, is_merged=True, reduce_bias=reduce_bias)
    if regression is None:
        count, term_count = dataset.cluster_count, dataset.matrix.shape[1]
        raise NotEstimable(f"{count} independent rows are too few to test {term_count} terms.")
    if not regression.status:
        raise NotEstimable(f"There are no tests: their regression {regression.status.value}.")
    return regression


def infer_from_regression(
    method: str, regression: Regression, monomials: Sequence[Monomial], layout: Layout
) -> Inference:
    """Test the coefficients of the intercept, if any, and of `monomials`."""
    terms = (INTERCEPT,) * layout.intercept + tuple(monomials)
    tests = regression.compute_tests()
    is_candidate = find_candidates(terms, layout) & np.isfinite(tests[0]) & (method != "naive")
    return Inference(method, terms, Tests(*add_multiplicity(tests, is_candidate)[:, None]))


def get_equation(fit: Fit) -> Equation:
    return cast(Equation, fit.predictor)


def add_multiplicity(tests: Floats, is_candidate: Flags) -> Floats:
    """Complete the result of `Regression.compute_tests` to the fields of `Tests`."""
    return np.insert(tests, -2, np.where(is_candidate, is_candidate.sum(), 1), axis=0)


def find_candidates(terms: Sequence[Monomial], layout: Layout) -> Flags:
    """Return which terms are subject to selection: all but the intercept and the kept ones."""
    forced = {INTERCEPT, *((Factor(column),) for column in layout.kept_columns.tolist())}
    return np.array([term not in forced for term in terms], dtype=bool)
