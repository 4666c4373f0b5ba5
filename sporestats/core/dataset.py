"""The rows of a regression problem, and how many observations they stand for."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from sporestats.core.arrays import Floats, Ints, encode_rows, merge_rows
from sporestats.core.matrix import DenseMatrix, Matrix

_ROW_FIELDS = (
    "y",
    "precisions",
    "offset",
    "groups",
    "fold_roles",
    "frequencies",
    "times",
    "strata",
    "crossed_groups",
)


class Split(NamedTuple):
    """Ascending row indices. With frequencies, a row's observations may fall on both sides."""

    train: Ints
    test: Ints
    train_frequencies: Ints | None = None
    test_frequencies: Ints | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Finite float64 rows in the data's units. The arrays are never written to.

    `len(dataset)` is the number of stored rows, and serves only to size arrays. Criteria, folds
    and variances read `observation_count`, `effective_count` and `cluster_count`.

    Attributes
    ----------
    matrix : the predictors, without an intercept column.
    precisions : the `weights` option, positive and on the user's scale.
    groups : integer codes of clusters of dependent rows, with gaps after `select_rows`.
    fold_roles : for each user-defined fold, a column with each row's role in it.
    frequencies : the `freq_weights` option, the positive number of observations in each row.
    times : each row's rank under `order_by`. Tied rows share a rank.
    design_effect : the factor by which dependence inflates variances; see `solvers.dependence`.
    strata : the levels of a kept factor that is nested in `groups`. Folds divide each level.
    crossed_groups : codes of a second clustering, which only the variances of tests allow for.
    """

    matrix: Matrix
    y: Floats
    precisions: Floats | None = None
    offset: Floats | None = None
    groups: Ints | None = None
    fold_roles: Ints | None = None
    frequencies: Ints | None = None
    times: Ints | None = None
    design_effect: float = 1.0
    strata: Ints | None = None
    crossed_groups: Ints | None = None

    @classmethod
    def from_arrays(cls, x: Floats, y: Floats, *fields: Any, **named_fields: Any) -> "Dataset":
        return cls(DenseMatrix(x), y, *fields, **named_fields)

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def x(self) -> Floats:
        """The predictors as a dense array, for methods that need every value."""
        return self.matrix.extract_dense_columns()

    @cached_property
    def row_counts(self) -> Ints:
        """The number of observations in each row."""
        return np.ones(len(self), dtype=np.intp) if self.frequencies is None else self.frequencies

    @cached_property
    def observation_count(self) -> int:
        return len(self) if self.frequencies is None else int(self.frequencies.sum())

    @property
    def effective_count(self) -> float:
        """The number of independent observations that hold as much information as these."""
        return self.observation_count / self.design_effect

    @cached_property
    def weights(self) -> Floats | None:
        """Each row's weight in a loss, precision times frequency; None if all are 1."""
        if self.frequencies is None:
            return self.precisions
        return self.frequencies * (1.0 if self.precisions is None else self.precisions)

    @cached_property
    def total_weights(self) -> Floats:
        """`weights`, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @cached_property
    def normalized_weights(self) -> Floats:
        """`total_weights`, rescaled to average 1 over the stored rows."""
        return self.total_weights if self.weights is None else self.weights / self.weights.mean()

    @cached_property
    def clusters(self) -> Ints:
        """Each row's group as a code from 0, or without groups its index."""
        if self.groups is None:
            return np.arange(len(self))
        return np.unique(self.groups, return_inverse=True)[1]

    @property
    def cluster_count(self) -> int:
        """The number of independent units: the groups, or else the observations."""
        return self.observation_count if self.groups is None else int(self.clusters.max()) + 1

    @cached_property
    def settings(self) -> Ints:
        """Equal codes for replicates: rows with equal predictors and offset."""
        # Sorting shows that one column's values are all distinct several times faster than hashing.
        first = np.sort(self.matrix.extract_dense_columns(slice(0, 1)), axis=None)
        if len(first) and np.diff(first).all():
            return np.arange(len(self))
        ranges = (slice(j, j + 1) for j in range(self.matrix.shape[1]))
        columns = (self.matrix.extract_dense_columns(columns)[:, 0] for columns in ranges)
        return encode_rows(
            chain(columns, [np.zeros(len(self)) if self.offset is None else self.offset])
        )

    def subtract_offset(self) -> Floats:
        """Return the response minus any offset."""
        return self.y if self.offset is None else self.y - self.offset

    def with_predictors(self, x: Floats) -> "Dataset":
        return replace(self, matrix=DenseMatrix(x))

    def select_rows(self, rows: Ints, frequencies: Ints | None = None) -> "Dataset":
        """Return those rows, with all their observations or `frequencies` of them."""
        present = (name for name in _ROW_FIELDS if getattr(self, name) is not None)
        fields = {name: getattr(self, name)[rows] for name in present}
        if frequencies is not None:
            fields["frequencies"] = frequencies
        return replace(self, matrix=self.matrix.select_rows(rows), **fields)

    def find_quantile_rows(self, values: Floats, count: int) -> Ints:
        """Return the rows of `count` observations at evenly spaced quantiles of `values`."""
        order = np.argsort(values, kind="stable")
        ranks = (np.arange(count) + 0.5) * self.observation_count / count
        return order[self.row_counts[order].cumsum().searchsorted(ranks)]

    def sample_systematically(self, count: int) -> "Dataset":
        """Return `count` observations that span the response, whatever the order of the rows."""
        rows = self.find_quantile_rows(self.y, count)
        sample = self.select_rows(*np.unique(rows, return_counts=True))
        return replace(sample, design_effect=max(count / self.effective_count, 1.0))

    def select_train(self, split: Split) -> "Dataset":
        return self.select_rows(split.train, split.train_frequencies)

    def select_test(self, split: Split) -> "Dataset":
        return self.select_rows(split.test, split.test_frequencies)

    def compute_test_weights(self, split: Split) -> Floats:
        """Return `select_test(split).total_weights` without copying the predictors."""
        weights = self.total_weights[split.test]
        if split.test_frequencies is None:
            return weights
        return weights * split.test_frequencies / self.row_counts[split.test]

    def merge_replicates(self) -> tuple["Dataset", Ints]:
        """Return each group's replicates as one observation, and the index of its first row.

        The merged row has their total weight and mean response, which leaves the fit of an
        exponential family unchanged at given penalties. Without groups nothing is merged.
        """
        if self.groups is None:
            return self, np.arange(len(self))
        keys = self.groups, self.settings, self.crossed_groups
        codes = encode_rows([key for key in keys if key is not None])
        first_rows, y, totals = merge_rows(codes, self.y, self.total_weights)
        if len(first_rows) == self.observation_count:
            return self, first_rows
        design_effect = max(len(first_rows) / self.effective_count, 1.0)
        merged = replace(self.select_rows(first_rows), y=y, precisions=totals, frequencies=None)
        return replace(merged, design_effect=design_effect), first_rows
