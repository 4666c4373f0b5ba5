"""The lasso on a fixed set of columns, by one least-squares solve or by scoring steps."""

from itertools import pairwise
from math import log, prod
from sys import float_info
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import CACHE_VALUE_COUNT, Floats
from sporestats.core.procedure import Status
from sporestats.solvers.irls import Iterate, Loss, minimize_loss, search_line
from sporestats.solvers.lasso.columns import StandardizedMatrixView
from sporestats.solvers.lasso.gram import build_weighted_solver
from sporestats.solvers.lasso.limits import FINAL_TOLERANCE, PATH_TOLERANCE, ROUNDING_ERROR
from sporestats.solvers.lasso.penalty import Penalty

# Limit on the steps that Anderson acceleration combines; older ones add only ill-conditioning.
_MAX_ANDERSON_STEPS = 7
# Tolerance: over a step of this many units, any family's curvature is treated as constant.
_SMALL_STEP = 1e-4


class Solutions(NamedTuple):
    """One row per alpha. `constants` are the intercepts of the standardised columns."""

    coefficients: Floats
    constants: Floats
    gradients: Floats
    linear: Floats
    status: Status


class LeastSquaresSolver:
    """Minimises `loss / 2 + penalty` for squared error. `start` ends with the constant."""

    def __init__(
        self, values: Floats, loss: Loss, penalty: Penalty, start: Floats, tolerance: float
    ) -> None:
        self._values, self._constant = values, start[-1]
        y = loss.y if loss.offset is None else loss.y - loss.offset
        self._moment = (y - self._constant) * loss.weights @ values
        self._solver = build_weighted_solver(values, loss.weights, penalty, start[:-1], tolerance)

    def solve_path(self, alphas: Floats) -> Solutions:
        path, gradients = self._solver.solve_path(self._moment, alphas, len(self._moment))
        constants, status = np.full(len(alphas), self._constant), self._solver.converged
        linear = path @ self._values.T + self._constant
        return Solutions(path, constants, gradients, linear, Status.from_flag(status))


class ScoringSolver:
    """Minimises `loss / 2 + penalty` for any family. `design` ends with the intercept's column.

    A weighted Gram matrix costs as much as many steps, so it is reused while they converge fast,
    and Anderson acceleration compensates for its staleness. `tolerance` is relative to `scale`, a
    mean deviance. `history` holds the latest alphas and solutions, for extrapolation.
    """

    _errors: list[float]
    _is_fresh: bool
    _gram_age: int
    _target: Floats

    def __init__(
        self, design: Floats | StandardizedMatrixView, loss: Loss, penalty: Penalty, start: Floats,
        tolerance: float, scale: float, history: list[tuple[float, Floats]],
    ) -> None:  # fmt: skip
        self._design, self._penalty, self._history = design, penalty.append_intercept(), history
        self._tolerance, self._scale = tolerance, scale
        self._current = current = Iterate(loss, start, design @ start)
        self._gradient, self._unit = current.scores @ design, measure_linear_unit(current)
        self._noise = ROUNDING_ERROR / 5 * measure_curvature(current)
        # Under a canonical link the weights change by at most a factor of e over a unit step.
        self._trusted_step = self._unit * (1.0 if loss.family.is_canonical else _SMALL_STEP)
        # The cost of a Gram matrix in steps. On small data, both are mostly call overhead.
        size = prod(design.shape)
        self._gram_cost = 1 + design.shape[1] / 10 * size / (size + 2 * CACHE_VALUE_COUNT)
        self._damping = _SMALL_STEP
        self._update_gram()

    def solve_path(self, alphas: Floats) -> Solutions:
        rows, status = [], Status.CONVERGED
        for self._alpha in alphas.tolist():
            self._errors, self._is_fresh = [np.inf], False
            self._steps: list[tuple[Floats, Floats]] = []
            self._extrapolate_path()
            self._target = self._current.coefficients
            solution, step_status = minimize_loss(
                self._current, self._solve_step, self._compute_penalty,
                is_optimal=self._is_optimal, trusted_step=self._trusted_step,
            )  # fmt: skip
            self._move_to(solution)
            self._history = [*self._history[-2:], (self._alpha, solution.coefficients)]
            rows.append((solution.coefficients, self._gradient, solution.linear))
            if not (step_status is Status.CONVERGED and self._solver.converged):
                status &= step_status & Status.ITERATION_LIMIT
        path, gradients, linear = (np.array(field) for field in zip(*rows, strict=True))
        return Solutions(path[:, :-1], path[:, -1], gradients[:, :-1], linear, status)

    def _is_optimal(self, current: Iterate) -> bool:
        """Compare the largest violation of optimality with what tolerance and rounding allow."""
        previous, alpha = self._current, self._alpha
        self._move_to(current)
        magnitude = self._unit + float(np.abs(current.coefficients) @ self._norms)
        limit = self._tolerance * self._scale / 2 / magnitude
        if self._tolerance > PATH_TOLERANCE and alpha > 0:
            # An approximate fit must still distinguish small values of alpha.
            limit = min(limit, 30 * self._tolerance * alpha)
        violations = self._penalty.compute_violations(alpha, current.coefficients, self._gradient)
        error = float((violations / self._block_norms).max()) / (limit + self._noise * magnitude)
        self._errors.append(error)
        if error > 1 and self._is_fresh and error > self._errors[-2] / 2:
            # A tiny Newton step that does not reduce the error has reached the rounding error.
            return bool(np.abs(current.linear - previous.linear).max() < 1e-9 * self._unit)
        return error <= 1

    def _solve_step(self, current: Iterate) -> tuple[Floats, Floats]:
        was_halved = current.coefficients is not self._target
        self._damping = min(max(self._damping * (10 if was_halved else 0.5), _SMALL_STEP), 1.0)
        min_rate = 30 if was_halved or self._gram_age > self._gram_cost else 1.2
        self._is_fresh = self._errors[-1] > self._errors[-2] / min_rate
        if self._is_fresh:
            self._update_gram()
        moment = self._solver.gram @ current.coefficients + self._gradient
        target = self._solver.solve_path(moment, np.full(1, self._alpha), len(moment))[0][0]
        if self._steps and ((target != 0) != (self._steps[-1][1] != 0)).any():
            self._steps = []
        self._steps = [*self._steps, (current.coefficients, target)][-_MAX_ANDERSON_STEPS:]
        if len(self._steps) > 1:
            target = _restrict_signs(_combine_steps(self._steps), target)
        self._target, self._gram_age = target, self._gram_age + 1
        return target, self._design @ target

    def _compute_penalty(self, iterate: Iterate) -> float:
        return 2 * float(self._penalty.evaluate(self._alpha, iterate.coefficients))

    def _move_to(self, iterate: Iterate) -> None:
        if iterate is not self._current:
            self._current, self._gradient = iterate, iterate.scores @ self._design

    def _update_gram(self) -> None:
        current, weights = self._current, self._current.working_weights
        if not current.loss.family.is_canonical:
            # Newton's step needs the observed curvature, which can be zero or negative. Its floor
            # is a fraction of the expected one, which rises after a halved step.
            curvatures = current.estimate_curvatures(_SMALL_STEP * self._unit)
            weights = np.maximum(curvatures, self._damping * weights)
        self._solver = build_weighted_solver(
            self._design, weights, self._penalty, current.coefficients, self._tolerance / 10
        )
        self._norms = np.sqrt(self._solver.diagonal / weights.sum())
        norms = self._penalty.compute_norms(self._norms)
        self._block_norms = np.where((norms > 0) & ~self._penalty.is_excluded, norms, np.inf)
        self._gram_age, self._steps = 0, []

    def _extrapolate_path(self) -> None:
        """Move to the polynomial in log alpha through the latest solutions, if they are close."""
        alphas = [*(alpha for alpha, _ in self._history), self._alpha]
        if len(alphas) <= 2 or not all(a > b > a / 2 for a, b in pairwise(alphas)):
            return
        *knots, point = map(log, alphas)
        weights = [prod((point - b) / (a - b) for b in knots if b != a) for a in knots]
        estimate = np.dot(weights, [solution for _, solution in self._history])
        estimate = _restrict_signs(estimate, self._current.coefficients)
        target = Iterate(self._current.loss, estimate, self._design @ estimate)
        accepted = search_line(self._current, target, self._compute_penalty, self._unit)
        self._move_to(accepted or self._current)
        self._gram_age += 1


def measure_linear_unit(iterate: Iterate) -> float:
    """Return a typical change of the linear predictor: 1, or a residual under the identity link."""
    family = iterate.loss.family
    if family.link != "identity":
        return 1.0
    return float(np.abs(iterate.scores) @ family.compute_variance(iterate.mean)) or 1.0


def measure_curvature(iterate: Iterate) -> float:
    """Return the total working weight, at least 1 if the dispersion is fixed at 1."""
    return max(float(iterate.working_weights.sum()), 0.0 if iterate.loss.family.has_scale else 1.0)


def _restrict_signs(values: Floats, reference: Floats) -> Floats:
    """Return `values`, with `reference` wherever that is zero or of the opposite sign."""
    return np.where(values * reference > 0, values, reference)


def _combine_steps(steps: list[tuple[Floats, Floats]]) -> Floats:
    """Return the affine combination of the steps' targets whose combined step is shortest."""
    origins, targets = np.array(steps).swapaxes(0, 1)
    residuals = targets - origins
    changes = residuals[:-1] - residuals[-1]
    products = changes @ changes.T
    products.flat[:: len(steps)] = products.diagonal() * (1 + FINAL_TOLERANCE) + float_info.min
    weights = np.linalg.solve(products, changes @ residuals[-1])
    return targets[-1] - weights @ (targets[:-1] - targets[-1])
