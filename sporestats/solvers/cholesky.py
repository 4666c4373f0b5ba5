"""A Cholesky factor that gains and loses rows, for compiled callers.

The lower triangle is packed by rows, so that it grows at its end: row i starts at i (i + 1) / 2.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import njit

from sporestats.core.arrays import Floats

# Reassociation lets sums vectorise, and preserves the semantics of infinity and NaN.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# Functions that only compiled code calls need no wrappers, and compile faster without them.
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compile_helper = njit(**_OPTIONS, **_UNWRAPPED)
# For helpers that allocate nothing: counting references to many arrays can cost more than the work.
_UNCOUNTED: dict[str, Any] = {"_nrt": False}
compile_leaf = njit(**_OPTIONS, **_UNWRAPPED, **_UNCOUNTED)
compile_inline = njit(**_OPTIONS, **_UNWRAPPED, **_UNCOUNTED, forceinline=True)

# Tolerance on a squared pivot relative to its diagonal entry, just above their rounding error.
MIN_PIVOT = 1e-14


def compile_cached(function: Callable[..., Any]) -> Any:
    try:
        return njit(function, cache=True, nogil=True, **_OPTIONS)
    except RuntimeError:  # Neither the package's nor the user's cache directory is writable.
        return njit(function, nogil=True, **_OPTIONS)


@compile_helper
def substitute_forward(factor: Floats, size: int, values: Floats) -> None:
    """Overwrite `values` with L⁻¹ values."""
    for i in range(size):
        row = factor[i * (i + 1) >> 1 :]
        total = 0.0
        for j in range(i):
            total += row[j] * values[j]
        values[i] = (values[i] - total) / row[i]


@compile_helper
def solve_system(factor: Floats, size: int, values: Floats) -> None:
    """Overwrite `values` with (L L')⁻¹ values."""
    substitute_forward(factor, size, values)
    for i in range(size - 1, -1, -1):
        row = factor[i * (i + 1) >> 1 :]
        value = values[i] / row[i]
        values[i] = value
        for j in range(i):
            values[j] -= value * row[j]


@compile_helper
def append_row(factor: Floats, size: int, diagonal: float) -> float:
    """Finish row `size`, which holds the matrix's new row; return its squared pivot ratio.

    A row that depends on the others gets a tiny pivot. Newton's step is then a long one along
    the null direction, and the caller stops it where a coefficient reaches zero.
    """
    row = factor[size * (size + 1) >> 1 :]
    substitute_forward(factor, size, row)
    pivot = diagonal
    for j in range(size):
        pivot -= row[j] * row[j]
    # The pivot must outweigh its own rounding error, or repeated steps would grow without bound.
    floor = MIN_PIVOT * diagonal - 10 * min(pivot, 0.0)
    row[size] = math.sqrt(pivot if pivot > floor else floor)
    return pivot / diagonal


@compile_helper
def delete_row(factor: Floats, size: int, index: int, cosines: Floats, sines: Floats) -> None:
    """Remove row and column `index` of the matrix, by Givens rotations."""
    for i in range(index, size - 1):
        new = factor[i * (i + 1) >> 1 :]
        old = factor[(i + 1) * (i + 2) >> 1 :]
        for j in range(index):
            new[j] = old[j]
        carry = old[index]
        for j in range(index, i):
            value = old[j + 1]
            new[j] = cosines[j] * carry + sines[j] * value
            carry = cosines[j] * value - sines[j] * carry
        length = math.sqrt(carry * carry + old[i + 1] * old[i + 1])
        cosines[i], sines[i] = carry / length, old[i + 1] / length
        new[i] = length
