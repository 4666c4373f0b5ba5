"""The record that every lasso solver returns."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.matrix import Matrix
from sporestats.core.procedure import Status

_VECTOR_FIELDS = "alphas", "intercepts", "deviances", "objectives", "gaps"
_ROW_FIELDS = *_VECTOR_FIELDS, "coefficients", "slopes"


@dataclass(frozen=True, eq=False)
class LassoPath:
    """Solutions, one row per alpha, on the `columns` of the blocks that were ever active.

    `coefficients` are standardised; `slopes` and `intercepts` are in the data's units.
    `deviances` are weighted means (of squared errors, for least squares), and `gaps` are duality
    gaps divided by the objective of the null model.
    """

    alphas: Floats
    columns: Ints
    coefficients: Floats
    slopes: Floats
    intercepts: Floats
    deviances: Floats
    objectives: Floats
    gaps: Floats
    status: Status

    @property
    def converged(self) -> bool:
        return bool(self.status)

    def __len__(self) -> int:
        return len(self.alphas)

    def __getitem__(self, rows: slice) -> "LassoPath":
        return replace(self, **{name: getattr(self, name)[rows] for name in _ROW_FIELDS})

    def copy_last(self) -> "LassoPath":
        """Return the last solution, without a reference to the other rows."""
        return replace(self, **{name: getattr(self, name)[-1:].copy() for name in _ROW_FIELDS})

    def expand_columns(self, values: Floats, column_count: int) -> Floats:
        """Return `slopes` or `coefficients`, or a row of them, with an entry for every column."""
        expanded = np.zeros((*values.shape[:-1], column_count))
        expanded[..., self.columns] = values
        return expanded

    def predict_linear(self, matrix: Matrix) -> Floats:
        """Return the linear predictor of the last solution, without any offset."""
        slopes = self.expand_columns(self.slopes[-1], matrix.shape[1])
        return matrix.multiply_coefficients(slopes) + self.intercepts[-1]


def concatenate_paths(paths: list[LassoPath]) -> LassoPath:
    if len(paths) == 1:
        return paths[0]
    columns = np.unique(np.concatenate([path.columns for path in paths]))
    coefficients, slopes = np.zeros((2, sum(map(len, paths)), len(columns)))
    start = 0
    for path in paths:
        index = slice(start, start + len(path)), np.searchsorted(columns, path.columns)
        coefficients[index], slopes[index] = path.coefficients, path.slopes
        start += len(path)
    fields = {name: np.concatenate([getattr(p, name) for p in paths]) for name in _VECTOR_FIELDS}
    status = reduce(and_, (path.status for path in paths))
    return LassoPath(
        columns=columns, coefficients=coefficients, slopes=slopes, status=status, **fields
    )
