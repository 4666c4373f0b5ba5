"""Limits on a design's size, checked before its memory is allocated, and on its values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Flags, Floats, Ints
from sporestats.core.errors import LimitError, SporestatsError

# Limit on a factor's levels: its contrast and Gram matrices are dense, 32 MB each at this size.
MAX_LEVELS = 2_000
# Limit on a spline's knots or a polynomial's degree: the cost of a basis grows with its square.
MAX_KNOTS = 1_000
# Limit on the factors in one term: patsy's redundancy rule enumerates all their subsets.
MAX_CROSSED_FACTORS = 8
# Limit on generated columns or terms: each is a Python object, and this many take seconds.
MAX_BUILT_COLUMNS = 200_000
# Limit on generated values: 4 GB of float64.
MAX_BUILT_CELLS = 500_000_000
# Limit on a column's largest absolute value and its reciprocal: the variance of a cubic term's
# coefficient, in the data's units, then stays within float64's range of 1e308.
MAX_MAGNITUDE = 1e36


def check_built_size(row_count: int, column_count: int, cause: str) -> None:
    """Bound what factors, splines and interactions add to the data's own numeric columns."""
    if column_count > MAX_BUILT_COLUMNS or row_count * column_count > MAX_BUILT_CELLS:
        raise LimitError(
            f"The design needs {column_count:,} new columns on {row_count:,} rows, most of all for "
            f"{cause}. The limits are {MAX_BUILT_COLUMNS:,} columns and {MAX_BUILT_CELLS:,} "
            "values. Use fewer terms, levels or rows; spore_foba('y ~ .', data) finds interactions "
            "without building them all."
        )


def is_bounded(values: Floats) -> bool:
    """Return True only if no value is NaN or above `MAX_MAGNITUDE`, in one pass of BLAS."""
    flat = values.ravel(order="K")
    with np.errstate(all="ignore"):
        return bool(flat.dot(flat) < MAX_MAGNITUDE**2)


def find_columns(x: Floats, predicate: Callable[[slice, Any], Flags]) -> Ints:
    """Return the columns where `predicate(rows, columns)` holds in all rows, reading few."""
    columns, start = np.flatnonzero(predicate(slice(1), slice(None))), 1
    while start < len(x) and len(columns):
        rows = slice(start, start + min(start**2 + 1, BLOCK_VALUE_COUNT // len(columns) + 1))
        columns, start = columns[predicate(rows, columns).all(axis=0)], rows.stop
    return columns


def check_columns(names: Sequence[str], x: Floats, is_known_bounded: bool = False) -> None:
    """Apply `check_values` to each column of `x` that may fail it."""
    suspects = find_columns(x, lambda rows, j: np.abs(x[rows, j]) < 1 / MAX_MAGNITUDE).tolist()
    if not (is_known_bounded or is_bounded(x)):
        suspects += np.flatnonzero(~(np.abs(x) <= MAX_MAGNITUDE).all(axis=0)).tolist()
    for j in suspects:
        check_values(names[j], x[:, j])


def check_values(label: str, values: Floats) -> None:
    """Require finite values whose largest magnitude is 0 or within the limits."""
    magnitude = np.maximum(values.max(), -values.min())
    if not np.isfinite(magnitude):
        values = values.reshape(len(values), -1)
        reject_rows(label, np.isinf(values).any(axis=1), "infinite")
        reject_rows(label, np.isnan(values).any(axis=1), "undefined (NaN)")
    if magnitude and not 1 / MAX_MAGNITUDE <= magnitude <= MAX_MAGNITUDE:
        raise LimitError(
            f"The largest magnitude in {label!r} is {magnitude:.3g}; the limits are "
            f"{1 / MAX_MAGNITUDE:g} and {MAX_MAGNITUDE:g}. Change its units, or take its logarithm."
        )


def reject_rows(label: str, is_invalid: Any, problem: str) -> None:
    if count := int(is_invalid.sum()):
        raise SporestatsError(
            f"{label!r} is {problem} in {format_row_count(count)}. Correct or remove those rows."
        )


def format_row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
