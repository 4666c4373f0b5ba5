"""Weighted sums of squares and products, which are additive over rows."""

from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset

# Tolerance: a difference of sums that is below this fraction of them has lost too many digits.
_CANCELLATION_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Moments:
    """Products of the columns `[x, y - offset, 1] - origin`, whose last entry is the total weight.

    The origin is one of the rows, so that large means cost no digits and a constant is exact.
    """

    origin: Floats
    products: Floats

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, rows: Ints | None = None, origin: Floats | None = None
    ) -> "Moments":
        origin = find_origin(dataset, rows) if origin is None else origin
        y = dataset.subtract_offset() - origin[-1]
        return cls(origin, dataset.matrix.compute_gram(origin[:-1], y, dataset.weights, rows))

    @property
    def weight(self) -> float:
        return float(self.products[-1, -1])

    def subtract_part(
        self, part: "Moments", dataset: Dataset, rows: Ints, overwrite_part: bool
    ) -> "Moments":
        """Return the moments of `rows`, the complement of `part`; recompute them if they cancel."""
        output = part.products if overwrite_part else None
        rest = np.subtract(self.products, part.products, out=output)
        if rest[-1, -1] < _CANCELLATION_TOLERANCE * self.weight:
            return Moments.from_dataset(dataset, rows)
        squares = rest.diagonal()[:-1] - rest[-1, :-1] ** 2 / rest[-1, -1]
        origin = self.origin.copy()
        for j in np.flatnonzero(squares < _CANCELLATION_TOLERANCE * self.products.diagonal()[:-1]):
            if j < len(origin) - 1:
                values = dataset.matrix.extract_dense_columns(slice(j, j + 1), rows)[:, 0]
            else:
                values = dataset.subtract_offset()[rows]
            if values.min() < values.max():
                return Moments.from_dataset(dataset, rows)
            origin[j], rest[j], rest[:, j] = values[0], 0.0, 0.0
        return Moments(origin, rest)

    def compute_covariance(self) -> tuple[Floats, Floats]:
        """Return the means and the covariance matrix of `[x, y - offset]`."""
        shifts = self.products[-1, :-1] / self.weight
        covariance = np.outer(shifts, -self.weight * shifts)
        covariance += self.products[:-1, :-1]
        covariance /= self.weight
        return self.origin + shifts, covariance

    def compute_squared_errors(self, columns: Ints, slopes: Floats, intercepts: Floats) -> Floats:
        """Return the mean squared error of each of several linear fits."""
        combination = np.zeros((len(slopes), len(self.products)))
        combination[:, columns], combination[:, -2] = slopes, -1.0
        combination[:, -1] = intercepts + combination[:, :-1] @ self.origin
        squares = np.einsum("ij,ij->i", combination @ self.products, combination)
        return np.maximum(squares, 0) / self.weight


def find_origin(dataset: Dataset, rows: Ints | None) -> Floats:
    """Return `[x, y - offset]` for the row with the largest weight among `rows`."""
    index = slice(None) if rows is None else rows
    row = 0 if dataset.weights is None else int(dataset.weights[index].argmax())
    row = row if rows is None else int(rows[row])
    values = dataset.matrix.extract_dense_columns(rows=slice(row, row + 1))
    return np.append(values, dataset.subtract_offset()[row])


def count_observations(dataset: Dataset, rows: Ints | None) -> int:
    if rows is None:
        return dataset.observation_count
    return len(rows) if dataset.frequencies is None else int(dataset.frequencies[rows].sum())
