"""The operations that solvers need from a design matrix, and their dense implementation."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sporestats.core.arrays import CACHE_VALUE_COUNT, MIN_BLOCK_ROWS, Floats, Ints

Index = Ints | slice
ALL = slice(None)


class Matrix(Protocol):
    """A read-only matrix of finite float64 values, in any storage.

    Moments are taken about an `origin`, one value for each column, so that a large mean costs
    no precision and a constant column gives exact zeros.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    def select_rows(self, rows: Ints) -> "Matrix": ...

    def extract_dense_columns(self, columns: Index = ALL, rows: Index = ALL) -> Floats:
        """Return `X[rows][:, columns]`: a new array if either index is an array."""

    def multiply_coefficients(self, coefficients: Floats) -> Floats:
        """Return `X @ coefficients`."""

    def multiply_transpose(self, values: Floats) -> Floats:
        """Return `values @ X`, which is `X'v` for each row v of `values`."""

    def compute_gram(
        self, origin: Floats, extra: Floats, weights: Floats | None, rows: Ints | None = None
    ) -> Floats:
        """Return `Z' diag(weights) Z` over `rows`, for `Z = [X - origin, extra, 1]`."""

    def compute_column_moments(self, origin: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Return `weights @ (X - origin)` and `weights @ (X - origin)**2`."""


@dataclass(frozen=True, eq=False)
class DenseMatrix:
    """A NumPy array in C or Fortran order. No operation copies the whole array."""

    values: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def select_rows(self, rows: Ints) -> "DenseMatrix":
        return DenseMatrix(self.values[rows])

    def extract_dense_columns(self, columns: Index = ALL, rows: Index = ALL) -> Floats:
        if isinstance(columns, slice):
            return self.values[rows, columns]
        by_column = self.values.flags.f_contiguous
        if isinstance(rows, slice):
            return (
                self.values.T[columns, rows].T if by_column else self.values[rows].take(columns, 1)
            )
        if 2 * len(rows) < len(self.values):
            return self.values[np.ix_(rows, columns)]
        # For most of the rows, two one-dimensional gathers are faster than `np.ix_`.
        values = self.extract_dense_columns(columns)
        return values.T.take(rows, axis=1).T if by_column else values[rows]

    def multiply_coefficients(self, coefficients: Floats) -> Floats:
        return self.values @ coefficients

    def multiply_transpose(self, values: Floats) -> Floats:
        return values @ self.values

    def compute_gram(
        self, origin: Floats, extra: Floats, weights: Floats | None, rows: Ints | None = None
    ) -> Floats:
        row_count, width = len(self.values if rows is None else rows), self.shape[1] + 2
        step = min(row_count, max(2 * MIN_BLOCK_ROWS, CACHE_VALUE_COUNT // width))
        buffer = np.empty((step, width), order="F" if self.values.flags.f_contiguous else "C")
        for start in range(0, row_count, step):
            index = slice(start, start + step) if rows is None else rows[start : start + step]
            block = buffer[: min(step, row_count - start)]
            np.subtract(self.values[index], origin, out=block[:, :-2])
            block[:, -2], block[:, -1] = extra[index], 1.0
            if weights is not None:
                block *= np.sqrt(weights[index])[:, None]
            if start == 0:
                gram = block.T @ block
            else:
                gram += block.T @ block
        return gram

    def compute_column_moments(self, origin: Floats, weights: Floats) -> tuple[Floats, Floats]:
        (row_count, column_count), by_column = self.shape, self.values.flags.f_contiguous
        length = max(min(row_count if by_column else column_count, MIN_BLOCK_ROWS * 16), 1)
        height, width = (length, CACHE_VALUE_COUNT // length)[:: 1 if by_column else -1]
        sums, squares = np.zeros((2, column_count))
        for top in range(0, row_count, height):
            for left in range(0, column_count, width):
                rows, columns = slice(top, top + height), slice(left, left + width)
                tile = self.values[rows, columns] - origin[columns]
                sums[columns] += weights[rows] @ tile
                squares[columns] += weights[rows] @ np.square(tile, out=tile)
        return sums, squares
