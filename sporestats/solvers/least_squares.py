"""Weighted least squares by QR, in memory that does not grow with the rows."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.linalg import lapack, qr, solve_triangular

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.terms import Monomial, evaluate_monomials, get_monomial_columns

# Tolerance: a pivot below this share of its column's norm is rounding error.
_RANK_TOLERANCE = 1e-12


def compute_r_factor(blocks: Iterable[Floats]) -> Floats:
    """Return the R factor of the stacked blocks, whose columns have the same Gram matrix."""
    stacked = None
    for block in blocks:
        stacked = block if stacked is None else np.concatenate([stacked.T, block.T], axis=1).T
        width = min(stacked.shape)
        stacked = np.triu(lapack.dgeqrt(min(width, 16), stacked)[0][:width])
    assert stacked is not None
    return stacked


def build_basis(monomials: Sequence[Monomial], x: Floats) -> Floats:
    return evaluate_monomials(monomials, x[:, get_monomial_columns(monomials)])


def solve_least_squares(
    values: Floats, y: Floats, weights: Floats, intercept: bool
) -> tuple[float, Floats]:
    """Return the intercept and slopes. A column that earlier ones span gets a slope of zero."""
    share = weights / weights.sum() * intercept
    centre, level = share @ values, float(share @ y)
    slopes, root = np.zeros(values.shape[1]), np.sqrt(weights)
    if not len(slopes):
        return level, slopes
    blocks = iterate_row_blocks(*values.shape)
    r = compute_r_factor(
        np.column_stack([values[b] - centre, y[b] - level]) * root[b, None] for b in blocks
    )
    # Centring leaves rounding error in proportion to a column's size before it.
    size = np.hypot(np.linalg.norm(r[:, :-1], axis=0), centre * np.sqrt(weights.sum()))
    free = np.arange(len(slopes))
    while True:
        pivots = np.zeros(len(free))
        pivots[: len(r)] = np.abs(r.diagonal()[: len(free)])
        spanned = np.flatnonzero(pivots <= _RANK_TOLERANCE * size[free])
        if not len(spanned):
            break
        free = np.delete(free, spanned[0])
        r = qr(np.delete(r, spanned[0], axis=1), mode="r", check_finite=False)[0]
    if k := len(free):
        slopes[free] = solve_triangular(r[:k, :k], r[:k, k], check_finite=False)
    return level - float(centre @ slopes), slopes


def fit_equation(monomials: Sequence[Monomial], dataset: Dataset, intercept: bool) -> Equation:
    """Return the least-squares equation on these terms, less any that the others span."""
    values = build_basis(monomials, dataset.x)
    level, slopes = solve_least_squares(values, dataset.y, dataset.normalized_weights, intercept)
    used = np.flatnonzero(slopes)
    return Equation(level, tuple(monomials[j] for j in used.tolist()), slopes[used])
