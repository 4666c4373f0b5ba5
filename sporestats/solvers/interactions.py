"""Squares and products that explain a residual, although their columns alone may not."""

from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import MIN_BLOCK_ROWS, Floats, Ints, find_largest, iterate_row_blocks

# Limit on the multiplications for all pairs, about a second's worth. Beyond it, only the columns
# along which the residual's variance changes most are paired: a product causes such a change.
_MAX_MULTIPLICATIONS = 4e10


class Pairs(NamedTuple):
    """Column pairs, strongest first, with `first == second` for a square.

    `strength` is about chi-squared with one degree of freedom for a pair that explains nothing.
    """

    first: Ints
    second: Ints
    strength: Floats


def find_strongest_pairs(x: Floats, residual: Floats, weights: Floats, count: int) -> Pairs:
    """Return the largest entries of `X' diag(w r) X` on standardised columns, by column blocks."""
    share = weights / weights.sum()
    centre, residual = share @ x, residual - share @ residual
    residual_variance = share @ residual**2
    if not (residual_variance > 0 and x.shape[1]):
        return Pairs(np.arange(0), np.arange(0), np.zeros(0))
    residual = residual / np.sqrt(residual_variance)
    half_range = np.maximum(x.max(axis=0) - centre, centre - x.min(axis=0))
    half_range[half_range <= 1e-14 * np.abs(centre)] = np.inf

    moments = np.zeros((3, x.shape[1]))
    for rows in iterate_row_blocks(*x.shape):
        squares = ((x[rows] - centre) / half_range) ** 2
        moments[:2] += np.array([share[rows], share[rows] * residual[rows] ** 2]) @ squares
        moments[2] += share[rows] @ squares**2
    columns = np.flatnonzero(moments[0] > 0)
    variance, cross_moment, fourth_moment = moments[:, columns]
    square_variance = np.maximum(fourth_moment / variance**2 - 1, 0.1)
    limit = max(int(np.sqrt(2 * _MAX_MULTIPLICATIONS / len(x))), 2 * MIN_BLOCK_ROWS)
    kept = np.sort(np.argsort((1 - cross_moment / variance) / np.sqrt(square_variance))[:limit])
    columns, square_variance = columns[kept], square_variance[kept]
    centre, deviation = centre[columns], half_range[columns] * np.sqrt(variance[kept])

    z = np.empty((len(x), len(columns)), dtype=np.float32)
    for rows in iterate_row_blocks(*z.shape):
        z[rows] = (x[rows][:, columns] - centre) / deviation

    candidates: list[tuple[Ints, Ints, Floats]] = [(columns[:0], columns[:0], np.zeros(0))]
    signed = (share * residual).astype(np.float32)[:, None]
    for start in range(0, len(columns), MIN_BLOCK_ROWS):
        left, right = z[:, start : start + MIN_BLOCK_ROWS], z[:, start:]
        width, blocks = left.shape[1], iterate_row_blocks(*left.shape)
        sums = reduce(iadd, ((left[rows] * signed[rows]).T @ right[rows] for rows in blocks))
        strength = np.square(sums, out=sums)
        strength[:, :width] = np.triu(strength[:, :width])
        strength[np.diag_indices(width)] /= square_variance[start : start + width]
        # The largest entries lie in the rows and the columns with the largest maxima.
        top_rows = np.sort(find_largest(strength.max(axis=1), count))
        top_columns = np.sort(find_largest(strength[top_rows].max(axis=0), count))
        values = strength[np.ix_(top_rows, top_columns)].ravel()
        best = find_largest(values, count)
        best = best[values[best] > 0]
        i, j = np.divmod(best, len(top_columns))
        first, second = columns[start + top_rows[i]], columns[start + top_columns[j]]
        candidates.append((first, second, len(x) * values[best]))
    first, second, strength = map(np.concatenate, zip(*candidates, strict=True))
    best = find_largest(strength, count)
    return Pairs(first[best], second[best], strength[best])
