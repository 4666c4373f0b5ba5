"""Sums over pairs of rows, from which every derivative in the rates is computed in O(n²) memory."""

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.solvers.cholesky import compile_cached


def compute_pair_sums(pairing: str, a: Floats, b: Floats, matrix: Floats, vector: Floats) -> Floats:
    """Return `Σ_k matrix[i, k] vector[k] pairing(a[i, j], b[k, j])` for each i and j."""
    if pairing == "product":
        return a * (matrix @ (b * vector[:, None]))
    if pairing == "absolute":
        sums = np.empty(a.shape)
        a, columns, matrix, vector = (
            np.require(m, float, ["C", "W"]) for m in (a, b.T, matrix, vector)
        )
        _sum_absolute_differences(a, columns, matrix, vector, np.empty(len(b)), sums)
        return sums
    a, b, width = a - b[0], b - b[0], a.shape[1]
    moments = matrix @ (np.column_stack([b, b * b, np.ones(len(b))]) * vector[:, None])
    return a * (a * moments[:, -1:] - 2 * moments[:, :width]) + moments[:, width:-1]


@compile_cached
def _sum_absolute_differences(
    a: Floats, columns: Floats, matrix: Floats, vector: Floats, row: Floats, sums: Floats
) -> None:
    for i in range(len(a)):
        for k in range(len(row)):
            row[k] = matrix[i, k] * vector[k]
        for j in range(len(columns)):
            total, value, column = 0.0, a[i, j], columns[j]
            for k in range(len(row)):
                total += row[k] * abs(value - column[k])
            sums[i, j] = total
