"""Array type aliases, and array routines that every layer uses."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

# Limit on the values in a temporary array: 8 MB bounds memory and amortises the call overhead.
BLOCK_VALUE_COUNT = 2**20
# Limit on the values in a tile that is read several times: 512 kB stays in the L2 cache.
CACHE_VALUE_COUNT = 2**16
# Limit below which a block has too few rows for BLAS to reach its peak rate.
MIN_BLOCK_ROWS = 256


def iterate_row_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield consecutive row ranges of about `BLOCK_VALUE_COUNT` values each."""
    step = max(BLOCK_VALUE_COUNT // max(column_count, 1), MIN_BLOCK_ROWS)
    return (slice(start, start + step) for start in range(0, row_count, step))


def encode_rows(columns: Iterable[NDArray[Any]]) -> Ints:
    """Return equal codes for equal rows, numbered by first appearance."""
    remaining = iter(columns)
    codes, levels = pd.factorize(next(remaining))
    for column in remaining:
        if len(levels) == len(codes):
            break
        column_codes, column_levels = pd.factorize(column)
        codes, levels = pd.factorize(codes * len(column_levels) + column_codes)
    return codes


def merge_rows(codes: Ints, y: Floats, weights: Floats) -> tuple[Ints, Floats, Floats]:
    """Return the first row, the mean response and the total weight of each code, ascending."""
    _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
    totals = np.bincount(codes, weights).astype(float)
    shifts = np.bincount(codes, weights * (y - y[first_rows][codes])) / totals
    return first_rows, y[first_rows] + shifts, totals


def find_largest(values: Floats, count: int) -> Ints:
    """Return the indices of the `count` largest values, largest first."""
    indices = np.arange(len(values))
    if count < len(values):
        indices = np.sort(np.argpartition(values, len(values) - count - 1)[len(values) - count :])
    return indices[np.argsort(-values[indices], kind="stable")]


def compute_weighted_median(values: Floats, weights: Floats) -> float:
    """Return the median of the sample in which each value is repeated `weights` times."""
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    lower = np.searchsorted(cumulative, cumulative[-1] / 2, side="left")
    upper = np.searchsorted(cumulative, cumulative[-1] / 2, side="right")
    return float(values[order[[lower, upper]]].mean())
