"""Lasso problems solved on a working set of columns: wide data, and any non-quadratic loss."""

from functools import cached_property

import numpy as np

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.solvers.irls import Iterate, Loss
from sporestats.solvers.lasso.columns import StandardizedColumns, StandardizedMatrixView
from sporestats.solvers.lasso.fisher_scoring import (
    LeastSquaresSolver,
    ScoringSolver,
    Solutions,
    measure_curvature,
)
from sporestats.solvers.lasso.gram import compute_weighted_gram
from sporestats.solvers.lasso.limits import FINAL_TOLERANCE, PATH_TOLERANCE
from sporestats.solvers.lasso.moments import count_observations
from sporestats.solvers.lasso.path import LassoPath, concatenate_paths
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.lasso.scaling import LassoSpecification
from sporestats.solvers.lasso.working_set import WorkingSet

# Limits on the alphas solved between two checks of all columns, and on the working set's margin.
# The key is `is_least_squares`: the check then dominates the time, and otherwise scoring does.
_BATCH_LIMITS = {True: (8, 0.08), False: (6, 0.05)}


class ColumnProblem:
    """Solves a batch of alphas on a working set, then checks all columns in one product."""

    def __init__(
        self, dataset: Dataset, specification: LassoSpecification, rows: Ints | None = None,
        parent: "ColumnProblem | None" = None,
    ) -> None:  # fmt: skip
        self.specification, family = specification, specification.family
        inherited = parent.columns if parent else None
        columns = StandardizedColumns(dataset, specification, rows, inherited)
        self.columns: StandardizedColumns = columns
        self.scaling, self.observation_count = columns.scaling, count_observations(dataset, rows)
        offset = None if dataset.offset is None else dataset.offset[columns.rows]
        self.loss = Loss(family, dataset.y[columns.rows], columns.weights, offset)
        self._batch_limits = _BATCH_LIMITS[family.is_least_squares]
        alphas_per_pass = self._batch_limits[0] if family.is_least_squares else 1
        self.is_large = np.prod(dataset.matrix.shape) / alphas_per_pass > BLOCK_VALUE_COUNT / 2

    @cached_property
    def null_fit(self) -> Iterate:
        """The fit without columns. Its only coefficient is the constant."""
        loss, family, constant = self.loss, self.loss.family, 0.0
        offset = 0.0 if loss.offset is None else loss.offset
        if self.specification.intercept and family.link == "identity":
            constant = family.fit_null_model(loss.y - offset, loss.weights)
        elif self.specification.intercept:
            mean = np.array(family.fit_null_model(loss.y, loss.weights))
            constant = float(family.apply_link(mean) - np.max(offset))
        start = Iterate(loss, np.array([constant]), np.full(len(loss.y), constant))
        if family.is_least_squares:
            return start
        return self._fit_unpenalized(np.zeros(0, dtype=np.intp), start)

    @cached_property
    def null_deviance(self) -> float:
        """The mean deviance of `null_fit`; zero if it is only the error of an inverse link."""
        deviance, floor = self.null_fit.deviance, FINAL_TOLERANCE * measure_curvature(self.null_fit)
        return deviance if deviance > floor or self.loss.family.link == "identity" else 0.0

    @cached_property
    def curvature(self) -> float:
        """The loss's expected second derivative along a standardised column, at `null_fit`."""
        return float(self.null_fit.working_weights.sum())

    @cached_property
    def empty_gradient(self) -> Floats:
        return self.compute_gradients(self.null_fit.linear[None])[0]

    def compute_null_gradient(self, penalty: Penalty) -> Floats:
        """Return the loss's negated gradient at the fit of the unpenalised blocks alone."""
        if penalty.factors.all():
            return self.empty_gradient
        columns = np.flatnonzero(penalty.expand_blocks(penalty.factors == 0))
        return self.compute_gradients(self._fit_unpenalized(columns, self.null_fit).linear[None])[0]

    def compute_gradients(self, linear: Floats, max_error: float = 0.0) -> Floats:
        """Return the loss's negated gradient for each row of linear predictors."""
        mean = Iterate(self.loss, None, linear).mean
        residuals = self.loss.family.compute_score_residuals(self.loss.y, mean)
        return self.columns.compute_gradients(residuals, max_error)

    def compute_gram(self, columns: Ints, scales: Floats | None = None) -> Floats:
        """Return the Gram matrix of standardised columns times `scales`, or of rows if fewer."""
        roots = np.sqrt(self.loss.weights)[:, None]
        scales = np.ones(len(columns)) if scales is None else scales
        if len(roots) >= len(columns):
            gram = compute_weighted_gram(StandardizedMatrixView(self.columns, columns), roots)
            return gram[:-1, :-1] * np.outer(scales, scales)
        values = self.columns.extract_columns(columns)
        values *= roots
        values *= scales
        return values @ values.T

    def solve_path(
        self, alphas: Floats, penalty: Penalty, *, start: LassoPath | None = None,
        max_support: int | None = None, tolerance: float = PATH_TOLERANCE, certify: bool = True,
    ) -> LassoPath:  # fmt: skip
        """Solve for each of `alphas`, from the end of `start`. `certify` computes the gaps."""
        (n, p), (batch_size, margin) = self.columns.matrix.shape, self._batch_limits
        alphas, (current, gradient) = np.array(alphas, dtype=float), self._read_start(start)
        working_set = WorkingSet(penalty, gradient, margin, can_shrink=n < p)
        paths: list[LassoPath] = []
        history: list[tuple[float, Floats]] = []
        solver, columns = None, np.zeros(0, dtype=np.intp)
        while len(alphas):
            batch = alphas[: max(BLOCK_VALUE_COUNT // n, 1)]
            if not working_set.is_complete:
                batch = batch[: max(np.count_nonzero(batch[:batch_size] >= batch[0] / 2), 1)]
            working_set.update_members(batch[-1], current[:-1])
            previous = columns
            columns = np.flatnonzero(penalty.expand_blocks(working_set.is_member))
            if solver is None or not np.array_equal(columns, previous):
                solver, index = None, np.append(columns, p)  # Release the old solver's memory.
                local = penalty.select_blocks(working_set.is_member)
                solver = self._build_solver(
                    columns, local, current[index], tolerance, self.null_deviance,
                    [(alpha, solution[index]) for alpha, solution in history],
                )  # fmt: skip
            solved, count = solver.solve_path(batch), len(batch)
            if not working_set.is_complete:
                max_error = working_set.compute_max_error(batch)
                gradients = self.compute_gradients(solved.linear, max_error)
                count = working_set.count_optimal(batch, gradients)
            rows = np.arange(len(batch))[: count + 1][-3:]
            latest = np.zeros((len(rows), p + 1))
            latest[:, columns], latest[:, p] = solved.coefficients[rows], solved.constants[rows]
            current = latest[-1]
            history = list(zip(batch[rows], latest, strict=True)) if count == len(batch) else []
            if count:
                paths.append(self.build_path(batch, columns, local, solved, certify)[:count])
                alphas = alphas[count:]
                is_too_large = np.count_nonzero(paths[-1].coefficients, axis=1) > (max_support or p)
                if is_too_large.any():
                    paths[-1] = paths[-1][: int(is_too_large.argmax()) + 1]
                    break
        return concatenate_paths(paths)

    def build_path(
        self, alphas: Floats, columns: Ints, penalty: Penalty, solved: Solutions, certify: bool
    ) -> LassoPath:
        """`penalty` is that of `columns`. The gaps assume that no other column would enter."""
        coefficients, family, y = solved.coefficients, self.loss.family, self.loss.y
        scaling = self.scaling.select_columns(columns)
        slopes, intercepts = scaling.compute_parameters(coefficients, solved.constants)
        deviances = objectives = gaps = np.full(len(alphas), np.nan)
        if certify:
            mean = Iterate(self.loss, None, solved.linear).mean
            deviances = np.maximum(family.compute_deviance(y, mean) @ self.loss.weights, 0.0)
            objectives = deviances / 2 + penalty.evaluate(alphas, coefficients)
            scales, gaps = penalty.compute_duality_terms(alphas, coefficients, solved.gradients)
            if family.is_canonical or family.is_least_squares:
                # Pearson's statistic bounds the deviance of the dual point, without cancellation.
                pearson = (y - mean) ** 2 / family.compute_variance(mean) @ self.loss.weights
                gaps += (1 - scales) ** 2 * pearson
            else:
                # The loss's part is convex in the scale, 0 at 1 and half the deviance at 0.
                gaps += (1 - scales) * deviances / 2
            gaps /= self.null_deviance / 2 or 1.0
        return LassoPath(
            alphas, columns, coefficients, slopes, intercepts, deviances, objectives, gaps,
            solved.status,
        )  # fmt: skip

    def _read_start(self, start: LassoPath | None) -> tuple[Floats, Floats]:
        """Return the coefficients followed by the constant, and the gradient there."""
        p, constant = self.columns.matrix.shape[1], self.null_fit.coefficients[-1]
        if start is None:
            return np.append(np.zeros(p), constant), self.empty_gradient
        if not self.loss.family.is_least_squares:
            constant = start.intercepts[-1] + start.slopes[-1] @ self.scaling.centers[start.columns]
        linear = start.predict_linear(self.columns.matrix)[self.columns.rows]
        gradient = self.compute_gradients(linear[None])[0]
        return np.append(start.expand_columns(start.coefficients[-1], p), constant), gradient

    def _build_solver(
        self, columns: Ints, penalty: Penalty, start: Floats, tolerance: float, scale: float,
        history: list[tuple[float, Floats]],
    ) -> LeastSquaresSolver | ScoringSolver:  # fmt: skip
        if self.loss.family.is_least_squares:
            values = self.columns.extract_columns(columns)
            return LeastSquaresSolver(values, self.loss, penalty, start, tolerance)
        design = self.columns.build_design(columns)
        return ScoringSolver(design, self.loss, penalty, start, tolerance, scale or 1.0, history)

    def _fit_unpenalized(self, columns: Ints, null: Iterate) -> Iterate:
        zeros = np.zeros(len(columns))
        start, tolerance = np.append(zeros, null.coefficients), FINAL_TOLERANCE / 10
        solver = self._build_solver(columns, Penalty(zeros), start, tolerance, null.deviance, [])
        solved = solver.solve_path(np.ones(1))
        coefficients = np.append(solved.coefficients, solved.constants)
        return Iterate(self.loss, coefficients, solved.linear[0])
