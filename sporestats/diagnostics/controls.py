"""Double selection: the columns that predict the response or a tested column become its controls.

Forward selection lowers the determinant of their joint residual covariance (Wilks' lambda). A
confounder thus enters on its combined evidence, and the selection is the same for any true effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg.blas import dger
from scipy.special import chdtri, expit

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.diagnostics.inference import require_regression
from sporestats.diagnostics.limits import EPSILON, RANK_TOLERANCE, TINY
from sporestats.diagnostics.regression import Regression
from sporestats.solvers.least_squares import compute_r_factor
from sporestats.solvers.subset import normalize_rows

# Limit on the columns of a kept term that is estimated as a treatment. More are fixed effects.
MAX_TREATMENT_COLUMNS = 10
# The false controls expected for each independent observation. Each adds variance that no test
# allows for, by about ten observations' share.
_FALSE_CONTROL_RATE = 1e-3
# Limit on that number where columns are tested, since a missed confounder costs as much.
_MIN_FALSE_CONTROLS = 0.4
# Limit on a control's level, which keeps the regressions on many rows small.
_MAX_CONTROL_LEVEL = 0.01
# Limit on the steps past the best criterion, among which weak controls can become significant.
_MAX_NONIMPROVING_STEPS = 5
# Limit on the selections under a likelihood, each at the working weights of the one before.
_MAX_REWEIGHTINGS = 3
RESPONSE = -1


class Controls(NamedTuple):
    """`probabilities` weigh each candidate, by its gain, as an addition to the `selected`."""

    selected: list[int]
    probabilities: Floats


@dataclass(frozen=True, eq=False)
class ControlPool:
    """A row of `vectors` for each weighted column, and a last one for the working response.

    Rows are orthogonal to any intercept. The first `between_size` coordinates vary between
    clusters, and the others within them. `dofs` are the degrees of freedom of those two strata.
    `unit_count` is the number of independent observations, in which rare events count for less.
    """

    vectors: Floats
    between_size: int
    dofs: Floats
    unit_count: float

    @classmethod
    def from_regression(cls, regression: Regression, x: Floats, intercept: bool) -> "ControlPool":
        """`x` holds the candidates on the rows of `regression`, which supplies the weights."""
        roots, sandwich = regression.root_weights, regression.sandwich
        response = (
            regression.solution.linear + regression.inverse_curvature * sandwich.residuals / roots
        )
        values, weights = np.column_stack([x, response]), roots**2
        sizes = np.sqrt(np.einsum("i,ij,ij->j", weights, values, values))
        values -= intercept * (weights @ values) / weights.sum()
        count, between = sandwich.counts.sum(), values[:0]
        dofs = np.array([0.0, count - intercept])
        if (clusters := sandwich.clusters) is not None:
            totals = np.bincount(clusters, weights)[:, None]
            means = sparse.csr_array((weights, (clusters, np.arange(len(x))))) @ values / totals
            between, dofs = (
                means * np.sqrt(totals),
                np.array([len(totals) - intercept, count - len(totals)], float),
            )
            values -= means[clusters]
        values *= roots[:, None]
        between, within = _compress_rows(between), _compress_rows(values)
        vectors = np.vstack([between, within, np.zeros(len(sizes))]).T.copy()
        unit_count = float(len(means) if clusters is not None else count)
        if not regression.solution.loss.family.has_scale:
            # The dispersion is at least 1, however well a regression separates the classes.
            shortfall = sandwich.residual_dof - sandwich.residuals @ sandwich.residuals
            vectors[RESPONSE, -1] = np.sqrt(np.maximum(shortfall, 0))
            unit_count = min(unit_count, 4 * weights.sum())
        return cls(normalize_rows(vectors, RANK_TOLERANCE * sizes), len(between), dofs, unit_count)

    def select_controls(
        self,
        tested: Sequence[int] | Ints,
        forced: Sequence[int] | Ints,
        candidates: Sequence[int] | Ints,
        multiplicity: Floats | None = None,
    ) -> Controls:
        """Return the `candidates` that predict the response or a `tested` column, given `forced`.

        `multiplicity` is the size of any larger set that each candidate was drawn from.
        """
        rows = np.concatenate([candidates, forced, tested, [RESPONSE]]).astype(np.intp)
        vectors, dofs, count = self.vectors[rows], self.dofs.copy(), len(candidates)

        def partial_out(row: int) -> None:
            if (length := np.linalg.norm(vectors[row])) > RANK_TOLERANCE**0.5:
                direction = vectors[row] / length
                dger(-1.0, direction, vectors @ direction, a=vectors.T, overwrite_a=True)
                share = direction[: self.between_size] @ direction[: self.between_size]
                dofs[:] -= share, 1 - share

        for row in range(count, count + len(forced)):
            partial_out(row)
        path, totals, excesses = [], [0.0], []
        divisors = max(count, 1) if multiplicity is None else multiplicity
        expected = max(
            _FALSE_CONTROL_RATE * self.unit_count, _MIN_FALSE_CONTROLS * bool(len(tested))
        )
        levels = np.minimum(expected / divisors, _MAX_CONTROL_LEVEL)
        # At least half of the residual degrees of freedom remain for the tests.
        for step in range(1, min(count, int(dofs.sum() - len(tested) - 2) // 2) + 1):
            gains, rank = self._compute_gains(vectors[:count], vectors[count + len(forced) :], dofs)
            if not gains.any() or step - np.argmax(totals) > _MAX_NONIMPROVING_STEPS:
                break
            # Rounding makes the first of several equivalent columns win, on any machine.
            excess = np.where(gains > 0, gains - chdtri(rank, levels), -np.inf)
            path.append(best := int(np.argmax(excess >= excess.max() - RANK_TOLERANCE**0.5)))
            totals.append(totals[-1] + excess[best])
            excesses.append(excess)
            partial_out(best)
        size = int(np.argmax(totals))
        excesses.append(np.full(count, -np.inf))
        return Controls(rows[path[:size]].tolist(), expit(excesses[size] / 2))

    def _compute_gains(
        self, columns: Floats, responses: Floats, dofs: Floats
    ) -> tuple[Floats, int]:
        """Return each column's likelihood ratio statistic, and its degrees of freedom."""
        _, singular, axes = np.linalg.svd(responses, full_matrices=False)
        axes, cut = axes[singular > RANK_TOLERANCE], self.between_size
        shares, rotation = np.linalg.eigh(axes[:, :cut] @ axes[:, :cut].T)
        dofs = np.maximum(dofs, 1)
        mean_squares = np.clip([shares, 1 - shares], 0, 1) / dofs[:, None]
        strata = columns[:, :cut], columns[:, cut:]
        lengths = np.column_stack([np.einsum("ij,ij->i", part, part) for part in strata])
        scores = (columns @ (axes.T @ rotation)) ** 2 / (lengths @ mean_squares + TINY)
        scores = scores.sum(axis=1) * (lengths.sum(axis=1) > RANK_TOLERANCE)
        parts = lengths * mean_squares.sum(axis=1) + TINY
        dof = 1 / ((parts / parts.sum(axis=1, keepdims=True)) ** 2 @ (1 / dofs))
        return -dof * np.log(np.maximum(1 - scores / dof, EPSILON)), len(axes)


def _compress_rows(values: Floats) -> Floats:
    """Return at most twice as many rows as columns, with the same Gram matrix."""
    if len(values) <= 2 * values.shape[1]:
        return values
    return compute_r_factor(values[block] for block in iterate_row_blocks(*values.shape))


def find_treatments(layout: Layout) -> Ints:
    """Return the columns of the kept terms, other than fixed effects."""
    is_treatment = layout.kept & (np.diff(layout.term_starts) <= MAX_TREATMENT_COLUMNS)
    return np.flatnonzero(is_treatment[layout.term_of_column])


def fit_double_selection(
    dataset: Dataset, family: Family, intercept: bool, tested: Ints, forced: Ints
) -> tuple[Regression, Ints]:
    """Regress on the `tested` and `forced` columns and their controls; return those columns too.

    `dataset` has been through `merge_observations`.
    """
    x, fixed = dataset.x, np.union1d(tested, forced)
    if not (intercept or len(fixed)):
        # A regression needs a column, and one more control does no harm.
        forced = fixed = np.abs(x).sum(axis=0).argmax(keepdims=True)
    candidates, columns = np.setdiff1d(np.arange(x.shape[1]), fixed), fixed
    regression = require_regression(dataset.with_predictors(x[:, columns]), family, intercept)
    for _ in range(1 if family.is_least_squares and dataset.times is None else _MAX_REWEIGHTINGS):
        pool = ControlPool.from_regression(regression, x, intercept)
        controls = pool.select_controls(tested, np.setdiff1d(forced, tested), candidates)
        previous, columns = columns, np.union1d(fixed, controls.selected).astype(np.intp)
        if np.array_equal(previous, columns):
            break
        regression = require_regression(dataset.with_predictors(x[:, columns]), family, intercept)
    # Each omitted candidate would move the estimates, and only chance kept some of them out.
    values, q = x[:, candidates] * regression.root_weights[:, None], regression.sandwich.orthonormal
    overlaps = regression.influence[:, intercept + columns.searchsorted(tested)].T @ values
    values -= q @ (q.T @ values)
    lengths = np.where(controls.probabilities, np.einsum("ij,ij->j", values, values), np.inf)
    shifts = (
        overlaps * (regression.inverse_curvature * regression.sandwich.residuals @ values) / lengths
    )
    variances = np.zeros(len(regression.coefficients))
    variances[intercept + columns.searchsorted(tested)] = shifts**2 @ controls.probabilities
    return replace(regression, selection_variances=variances), columns
