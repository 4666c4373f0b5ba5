"""The lasso on a dataset and on its folds: the entry point to the fast solvers.

>>> x = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
>>> problem = build_problem(Dataset.from_arrays(x, 100 + x @ [3, 0.5]), LassoSpecification())
>>> path = problem.solve_path(np.array([1.0]), Penalty(np.ones(2)))
>>> path.intercepts, path.expand_columns(path.slopes, 2)
(array([100.]), array([[2., 0.]]))
"""

from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset, Split
from sporestats.solvers.lasso.column_problem import ColumnProblem
from sporestats.solvers.lasso.gram import MAX_WORKING_COLUMNS
from sporestats.solvers.lasso.gram_problem import GramProblem
from sporestats.solvers.lasso.limits import SMALL_GRAM_SIZE
from sporestats.solvers.lasso.moments import Moments, count_observations
from sporestats.solvers.lasso.path import LassoPath
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.lasso.scaling import LassoSpecification
from sporestats.solvers.tuning import score_fold

__all__ = ["Fold", "GramProblem", "LassoSpecification", "Penalty", "Problem", "build_problem"]

Problem = GramProblem | ColumnProblem


def build_problem(dataset: Dataset, specification: LassoSpecification) -> Problem:
    """Standardise once, for any number of paths."""
    # Tuning holds several Gram matrices of all the columns at once.
    max_columns = np.clip(dataset.observation_count, SMALL_GRAM_SIZE, MAX_WORKING_COLUMNS // 3)
    if specification.family.is_least_squares and dataset.matrix.shape[1] <= max_columns:
        return GramProblem(Moments.from_dataset(dataset), specification, dataset.observation_count)
    return ColumnProblem(dataset, specification)


class Fold:
    """The `problem` on a split's training rows, standardised by them alone, and its test rows."""

    def __init__(self, parent: Problem, dataset: Dataset, split: Split) -> None:
        train = _assign_frequencies(dataset, split.train, split.train_frequencies)
        self._test = _assign_frequencies(dataset, split.test, split.test_frequencies)
        self._test_rows = split.test
        self._test_moments: Moments | None = None
        if isinstance(parent, ColumnProblem):
            self.problem: Problem = ColumnProblem(train, parent.specification, split.train, parent)
            return
        count, total = count_observations(train, split.train), parent.moments
        if total and count + count_observations(self._test, split.test) == parent.observation_count:
            part = Moments.from_dataset(self._test, split.test, total.origin)
            # The test rows' moments are faster to score with only if they are the smaller.
            is_reused = len(total.products) < max(len(split.test), SMALL_GRAM_SIZE)
            moments = total.subtract_part(part, train, split.train, overwrite_part=not is_reused)
            self._test_moments = part if is_reused else None
        else:
            moments = Moments.from_dataset(train, split.train)
        self.problem = GramProblem(moments, parent.specification, count, parent)

    def score_path(self, path: LassoPath) -> Floats:
        """Return the weighted mean deviance of each of the path's fits on the test rows."""
        if moments := self._test_moments:
            return moments.compute_squared_errors(path.columns, path.slopes, path.intercepts)
        test, family, totals = self._test, self.problem.specification.family, np.zeros(len(path))
        for block in iterate_row_blocks(len(self._test_rows), len(path) + len(path.columns)):
            rows = self._test_rows[block]
            linear = path.slopes @ test.matrix.extract_dense_columns(path.columns, rows).T
            linear += path.intercepts[:, None] + (0 if test.offset is None else test.offset[rows])
            weights = test.total_weights[rows]
            totals += score_fold(family, test.y[rows], linear, weights) * weights.sum()
        return totals / test.total_weights[self._test_rows].sum()


def _assign_frequencies(dataset: Dataset, rows: Ints, frequencies: Ints | None) -> Dataset:
    """Return the dataset with `frequencies` in `rows`, without copying its predictors."""
    if frequencies is None:
        return dataset
    counts = np.zeros(len(dataset), dtype=np.intp)
    counts[rows] = frequencies
    return replace(dataset, frequencies=counts)
