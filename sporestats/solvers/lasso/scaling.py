"""The change of coordinates in which the lasso's penalty is stated."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from sporestats.core.arrays import Floats, Ints
from sporestats.core.families import Family, Gaussian
from sporestats.solvers.lasso.limits import RANK_TOLERANCE, ROUNDING_ERROR


@dataclass(frozen=True, eq=False)
class LassoSpecification:
    """A lasso problem, apart from its rows and its penalty.

    `sizes` are those of the penalty's blocks. A block of several columns is always orthonormalised.
    """

    intercept: bool = True
    standardize: bool = True
    sizes: Ints | None = None
    family: Family = Gaussian()


@dataclass(frozen=True, eq=False)
class Scaling:
    """Standardised columns are `(x - centers) T`, for a block-diagonal T.

    T is `multipliers` on its diagonal, then `rotations`: for each size of block, the blocks'
    columns and their matrices. A constant column becomes zero, as does a block's dependent one.
    """

    centers: Floats
    multipliers: Floats
    rotations: tuple[tuple[Ints, Floats], ...] = ()

    @classmethod
    def from_moments(
        cls, specification: LassoSpecification, means: Floats, variances: Floats,
        compute_covariances: Callable[[Ints], Floats], parent: "Scaling | None" = None,
    ) -> "Scaling":  # fmt: skip
        """`compute_covariances` takes one row of columns per block. A fold has a `parent`."""
        intercept, sizes = specification.intercept, specification.sizes
        is_constant = variances <= (ROUNDING_ERROR / 2 * means) ** 2
        squares = np.where(is_constant, 0.0 if intercept else means**2, variances)
        multipliers = 1 / np.sqrt(np.where(squares > 0, squares, np.inf))
        if not specification.standardize:
            multipliers = np.sign(multipliers)
        centers = means if intercept else np.zeros(len(means))
        if sizes is None:
            return cls(centers, multipliers)
        rotations: list[tuple[Ints, Floats]] = []
        for size in np.unique(sizes[sizes > 1]):
            columns = np.cumsum(sizes)[sizes == size, None] - np.arange(size, 0, -1)
            blocks = compute_covariances(columns)
            if not intercept:
                blocks += means[columns][:, :, None] * means[columns][:, None, :]
            diagonal = np.where(squares[columns] > 0, blocks.diagonal(axis1=1, axis2=2), np.inf)
            scales = multipliers[columns] = 1 / np.sqrt(diagonal)
            matrices = _invert_factors(blocks * scales[:, :, None] * scales[:, None, :])
            if parent is not None:
                full = parent.rotations[len(rotations)][1]
                for t in np.flatnonzero(matrices.any(axis=1).sum(1) < full.any(axis=1).sum(1)):
                    multipliers[columns[t]] = inherited = parent.multipliers[columns[t]]
                    products = inherited[:, None] * blocks[t] @ (scales[t, :, None] * matrices[t])
                    matrices[t] = _find_min_variance_basis(products, full[t])
            rotations.append((columns, matrices))
        return cls(centers, multipliers, tuple(rotations))

    def select_columns(self, columns: Ints) -> "Scaling":
        """`columns` are ascending, and make up complete blocks."""
        is_selected = np.zeros(len(self.centers), dtype=bool)
        is_selected[columns] = True
        rotations = []
        for blocks, matrices in self.rotations:
            if (inside := is_selected[blocks[:, 0]]).any():
                rotations.append((np.searchsorted(columns, blocks[inside]), matrices[inside]))
        return Scaling(self.centers[columns], self.multipliers[columns], tuple(rotations))

    def transform_rows(self, rows: Floats) -> Floats:
        """Overwrite centred rows, or gradients, with their product with T."""
        rows *= self.multipliers
        for columns, matrices in self.rotations:
            rows[:, columns] = (rows[:, columns].swapaxes(0, 1) @ matrices).swapaxes(0, 1)
        return rows

    def compute_parameters(self, coefficients: Floats, constants: Floats) -> tuple[Floats, Floats]:
        """Return slopes and intercepts in the data's units, from the standardised columns' ones."""
        slopes = coefficients.copy()
        for columns, matrices in self.rotations:
            rotated = slopes[:, columns].swapaxes(0, 1) @ matrices.swapaxes(1, 2)
            slopes[:, columns] = rotated.swapaxes(0, 1)
        slopes *= self.multipliers
        return slopes, constants - slopes @ self.centers

    def build_matrix(self) -> sparse.csr_array:
        """Return T, which maps standardised coefficients to slopes."""
        matrix = sparse.eye_array(len(self.multipliers), format="lil")
        for blocks, matrices in self.rotations:
            size = blocks.shape[1]
            matrix[blocks.repeat(size), np.tile(blocks, size).ravel()] = matrices.ravel()
        return sparse.csr_array(sparse.diags_array(self.multipliers) @ matrix)


def _find_min_variance_basis(products: Floats, full: Floats) -> Floats:
    """Among the bases that agree on a fold's rows, return the one that varies least on all rows.

    A level that the fold lacks then gets the mean effect, whichever level is the reference.
    `products` holds the columns' covariances with one such basis.
    """
    rank, matrix = products.any(axis=0).sum(), np.zeros(products.shape)
    projections = full.T @ products[:, :rank]
    matrix[:, :rank] = full @ np.linalg.solve(projections.T @ projections, projections.T).T
    return matrix


def _invert_factors(correlations: Floats) -> Floats:
    """For each C, return a T with T'CT = I, but for a final zero column for each dependent one."""
    matrices = np.zeros(correlations.shape)
    is_upper = np.triu(np.ones(correlations.shape[1:], dtype=bool))
    for matrix, block in zip(matrices, correlations, strict=True):
        upper, order, rank, _ = lapack.dpstrf(block, tol=RANK_TOLERANCE / 10)
        if rank:
            matrix[order[:rank] - 1, :rank] = lapack.dtrtri((upper * is_upper)[:rank, :rank])[0]
    return matrices
