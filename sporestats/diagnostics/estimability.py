"""The one check of estimability: whether the rows determine a coefficient."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr, solve_triangular

from sporestats.core.arrays import Flags, Floats, iterate_row_blocks
from sporestats.diagnostics.limits import EPSILON, RANK_TOLERANCE, TINY
from sporestats.solvers.least_squares import compute_r_factor


class ColumnSpace(NamedTuple):
    """Independent `columns` that span a design, and the map from their coefficients to its own.

    `transform` has a column for each coefficient of the design, NaN if that one is not estimable.
    """

    columns: Floats
    transform: Floats

    @property
    def is_estimable(self) -> Flags:
        return np.isfinite(self.transform.sum(axis=0))


def compute_column_space(x: Floats, intercept: bool) -> ColumnSpace:
    """The intercept comes first. No column of a linear dependency is estimable, in any order."""
    means = x.mean(axis=0) * intercept
    columns = np.column_stack([np.ones((len(x), int(intercept))), x - means])
    means = np.append([0.0] * intercept, means)
    # Centring leaves rounding error in proportion to a column's mean.
    ranges, rounding = np.abs(columns).max(axis=0), np.abs(means) * EPSILON / RANK_TOLERANCE
    scales = np.maximum(ranges + rounding * np.sqrt(len(x)), TINY)
    columns /= scales
    r = compute_r_factor(columns[block] for block in iterate_row_blocks(*columns.shape))
    tolerance = RANK_TOLERANCE * np.sqrt(len(x))
    is_constant = np.linalg.norm(r, axis=0) <= tolerance
    r, order = qr(r, mode="r", pivoting=True, check_finite=False)
    rank = np.count_nonzero(np.abs(r.diagonal()) > tolerance)
    transform = np.diag(1 / scales)
    if intercept:
        transform[1:, 0] = -(means * ~is_constant / scales)[1:]
    dependencies = solve_triangular(r[:rank, :rank], r[:rank, rank:])
    leakage = np.abs(transform[order[rank:]] - dependencies.T @ transform[order[:rank]]).sum(axis=0)
    transform[:, leakage > np.sqrt(EPSILON) * np.abs(transform).max(axis=0)] = np.nan
    independent = np.sort(order[:rank])
    return ColumnSpace(columns[:, independent], transform[independent])
