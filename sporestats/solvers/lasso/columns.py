"""Standardised columns on some rows of a dataset, without a standardised copy of them."""

from functools import cached_property

import numpy as np

from sporestats.core.arrays import CACHE_VALUE_COUNT, Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.matrix import ALL, Index
from sporestats.solvers.lasso.moments import find_origin
from sporestats.solvers.lasso.scaling import LassoSpecification, Scaling

# Limit on the bytes of a copy that is made only for speed, so that it adds little to peak memory.
_MAX_COPY_BYTES = 48_000_000


class StandardizedColumns:
    """`weights` add up to 1 over `rows`. For a fold, `parent` has all the rows."""

    def __init__(
        self, dataset: Dataset, specification: LassoSpecification, rows: Ints | None = None,
        parent: "StandardizedColumns | None" = None,
    ) -> None:  # fmt: skip
        self.matrix, self.intercept = dataset.matrix, specification.intercept
        self.rows: Index = ALL if rows is None else rows
        self.weights = dataset.total_weights[self.rows] / dataset.total_weights[self.rows].sum()
        self._padded_weights, self._parent = self._pad_rows(self.weights), parent
        origin = find_origin(dataset, rows)[:-1]
        shifts, squares = self.matrix.compute_column_moments(origin, self._padded_weights)
        self._means, self._variances = origin + shifts, squares - shifts**2
        self.scaling: Scaling = Scaling.from_moments(
            specification, self._means, self._variances, self._compute_covariances,
            parent.scaling if parent else None,
        )  # fmt: skip

    def extract_columns(self, columns: Ints, row_range: slice = ALL) -> Floats:
        """Return complete blocks' standardised columns, in a new array."""
        scaling, values = self.scaling.select_columns(columns), self._read_raw(columns, row_range)
        values -= scaling.centers
        return scaling.transform_rows(values)

    def build_design(self, columns: Ints) -> "Floats | StandardizedMatrixView":
        """Return the columns and then the intercept's, as an array unless that is too large."""
        view = StandardizedMatrixView(self, columns)
        value_count = len(self.weights) * len(columns)
        # Building the array takes about one and a half copies of its 8-byte values.
        if value_count > max(_MAX_COPY_BYTES / 12, np.prod(self.matrix.shape) / 3):
            return view
        return view[ALL]

    def compute_gradients(self, residuals: Floats, max_error: float = 0.0) -> Floats:
        """Return every column's weighted mean product with each row of `residuals`."""
        weighted = residuals * self.weights
        if max_error > 0 and self._float32_copy is not None:
            norm = np.sqrt(np.einsum("ij,ij->i", weighted, residuals).max())
            if 0 < norm * self._float32_error < max_error:
                values = self._center_rows(weighted / norm)
                with np.errstate(over="ignore", invalid="ignore"):
                    products = (values.astype(np.float32) @ self._float32_copy).astype(float)
                if not self.intercept:
                    products += np.outer(values.sum(axis=1), (self._parent or self)._means)
                if np.isfinite(products).all():
                    return np.multiply(products, norm * self.scaling.multipliers, out=products)
        return self.multiply_transpose(weighted)

    def multiply_transpose(self, rows: Floats) -> Floats:
        return self.scaling.transform_rows(self.matrix.multiply_transpose(self._center_rows(rows)))

    @cached_property
    def _float32_copy(self) -> Floats | None:
        """Centred wide data in single precision, which halves the time of each screening pass."""
        if self._parent is not None:
            return self._parent._float32_copy
        n, p = self.matrix.shape
        would_underflow = self._variances[self._variances > 0].min(initial=1.0) < 1e-50
        if p <= 10 * n or 4 * n * p > _MAX_COPY_BYTES or self.scaling.rotations or would_underflow:
            return None
        values = self.matrix.extract_dense_columns()
        with np.errstate(over="ignore"):
            return np.subtract(values, self._means, out=np.empty_like(values, dtype=np.float32))

    @cached_property
    def _float32_error(self) -> float:
        """A bound on a gradient's error in single precision, for residuals of unit norm."""
        squares = self._variances + (self._means - (self._parent or self)._means) ** 2
        largest = (squares * self.scaling.multipliers**2).max(initial=0.0)
        return float(2 * np.finfo(np.float32).eps * np.sqrt(self.matrix.shape[0] * largest))

    def _pad_rows(self, values: Floats) -> Floats:
        """Extend the last axis to all of the dataset's rows, with zeros outside `rows`."""
        if self.rows is ALL:
            return values
        padded = np.zeros((*values.shape[:-1], self.matrix.shape[0]))
        padded[..., self.rows] = values
        return padded

    def _center_rows(self, values: Floats) -> Floats:
        """Pad and centre `values`, which in a product is the same as centring every column."""
        values = self._pad_rows(values)
        if not self.intercept:
            return values
        return values - np.outer(values.sum(axis=1), self._padded_weights)

    def _read_raw(self, columns: Ints, row_range: slice) -> Floats:
        rows = row_range if isinstance(self.rows, slice) else self.rows[row_range]
        return self.matrix.extract_dense_columns(columns, rows)

    def _compute_covariances(self, blocks: Ints) -> Floats:
        """Return one covariance matrix for each row of column indices."""
        (block_count, size), row_count = blocks.shape, len(self.weights)
        covariances = np.zeros((block_count, size, size))
        step = max(CACHE_VALUE_COUNT // (size * row_count), 1)
        for start in range(0, block_count, step):
            columns = blocks[start : start + step].ravel()
            for rows in iterate_row_blocks(row_count, len(columns)):
                values = self._read_raw(columns, rows).T - self._means[columns, None]
                values = (values * np.sqrt(self.weights[rows])).reshape(-1, size, values.shape[1])
                covariances[start : start + step] += values @ values.swapaxes(1, 2)
        return covariances


class StandardizedMatrixView:
    """Standardised columns and the intercept's, for products and row ranges, without a copy."""

    __array_ufunc__ = None  # Makes NumPy delegate `array @ self` to `__rmatmul__`.

    def __init__(self, source: StandardizedColumns, columns: Ints) -> None:
        self._source, self._columns = source, columns
        self.shape = len(source.weights), len(columns) + 1

    def __getitem__(self, row_range: slice) -> Floats:
        values = self._source.extract_columns(self._columns, row_range)
        design = np.empty((len(values), self.shape[1]), order="F")
        design[:, :-1], design[:, -1] = values, self._source.intercept
        return design

    def __matmul__(self, coefficients: Floats) -> Floats:
        source, slopes = self._source, np.zeros(self._source.matrix.shape[1])
        scaling, constants = source.scaling.select_columns(self._columns), coefficients[-1:]
        values, intercepts = scaling.compute_parameters(coefficients[None, :-1], constants)
        slopes[self._columns] = values[0]
        return source.matrix.multiply_coefficients(slopes)[source.rows] + intercepts[0]

    def __rmatmul__(self, values: Floats) -> Floats:
        products = self._source.multiply_transpose(values[None])[0, self._columns]
        return np.append(products, values.sum() * self._source.intercept)
