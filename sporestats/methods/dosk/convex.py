"""The two convex steps as cvxpy problems, and the solver that alternates between them."""

import warnings
from contextlib import suppress

import cvxpy as cp
import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.errors import SporestatsError
from sporestats.core.procedure import Status
from sporestats.methods.dosk.coefficients import FIT_TOLERANCE
from sporestats.methods.dosk.data import MAX_ITERATIONS, KernelData
from sporestats.methods.dosk.objective import DescentResult, Objective, Point


def build_row_problem(objective: Objective, weights: Floats, unit: float = 1.0) -> cp.Problem:
    """Return the objective over `unit²` in "alpha" and "intercept" over `unit`, at fixed w."""
    problem, (row_penalty, _, ridge_penalty) = objective.build_problem(weights), objective.penalties
    alpha = cp.Variable(len(problem.basis), name="alpha")
    intercept = cp.Variable(name="intercept")
    total = _build_deviance(objective.data, problem.compute_features() @ alpha + intercept, unit)
    inner_products = (problem.inner_products + problem.inner_products.T) / 2
    total += ridge_penalty * cp.quad_form(alpha, cp.psd_wrap(inner_products))
    total += row_penalty / unit * cp.norm1(alpha) if row_penalty else 0
    total += objective.weight_penalties @ weights / unit**2
    return cp.Problem(cp.Minimize(total), [] if objective.data.intercept else [intercept == 0])


def build_variable_problem(point: Point, unit: float = 1.0) -> cp.Problem:
    """Return the objective over `unit²` in "w", at fixed α and b, with the kernel linearised."""
    objective, data = point.objective, point.objective.data
    weights = cp.Variable(len(point.weights), name="w")
    membership = data.terms[:, None] == np.arange(len(point.weights))
    change = (point.compute_jacobian() @ membership * point.rate_slopes) @ (weights - point.weights)
    penalty = objective.weight_penalties @ weights
    penalty += point.problem.compute_penalty(point.solution, objective.penalties.row_penalty)
    penalty += objective.penalties.ridge_penalty * point.alpha @ change
    total = _build_deviance(data, (point.solution.linear + change) / unit, unit) + penalty / unit**2
    lower, upper = objective.bounds
    return cp.Problem(cp.Minimize(total), [weights >= lower, weights <= upper])


def alternate_steps(objective: Objective, weights: Floats) -> DescentResult:
    """Solve the two steps in turn, and accept only changes that lower the true objective."""
    point = solve_row_step(objective, np.clip(weights, *objective.bounds))
    history = [point.value]
    for _ in range(MAX_ITERATIONS):
        moved = _solve_variable_step(point)
        point = min(solve_row_step(objective, moved.weights), moved, key=lambda each: each.value)
        history.append(point.value)
        # Convergence is only linear, so the tolerance is looser than the default solver's.
        if history[-2] - history[-1] <= np.sqrt(FIT_TOLERANCE) * history[-1]:
            return DescentResult(point, history, Status.CONVERGED)
    return DescentResult(point, history, Status.ITERATION_LIMIT)


def solve_row_step(objective: Objective, weights: Floats) -> Point:
    unit = _choose_unit(objective.data)
    values = _solve_problem(build_row_problem(objective, weights, unit))
    coefficients = unit * np.append(values["intercept"] * objective.data.intercept, values["alpha"])
    point = objective.build_point(weights, coefficients)
    row_penalty, _, ridge_penalty = objective.penalties
    if not row_penalty:
        return point
    # An interior-point zero is only small, and is identified by a gradient inside the penalty.
    problem = point.problem
    gradient = point.deviance_gradient + 2 * ridge_penalty * point.alpha
    slopes = gradient @ problem.compute_features()
    sizes = np.abs(coefficients[1:]) * problem.inner_products.diagonal()
    is_zero = np.append(False, sizes < row_penalty - np.abs(slopes))
    return objective.build_point(weights, np.where(is_zero, 0, coefficients))


def _solve_variable_step(point: Point) -> Point:
    problem = build_variable_problem(point, _choose_unit(point.objective.data))
    lower, upper = point.objective.bounds
    target = np.clip(_solve_problem(problem)["w"], lower, upper)
    # A bound is active where its multiplier exceeds its slack.
    lower_duals, upper_duals = (constraint.dual_value for constraint in problem.constraints)
    is_active = [lower_duals > target - lower, upper_duals > upper - target]
    target = np.select(is_active, [lower, upper], target)
    while np.abs(target - point.weights).max() > FIT_TOLERANCE:
        trial = point.objective.build_point(target, point.solution.coefficients)
        if trial.value < point.value:
            return trial
        target = (target + point.weights) / 2
    return point


def _choose_unit(data: KernelData) -> float:
    """Return the size of the linear predictor, which is 1 unless it has the response's units."""
    return float(np.sqrt(np.mean(data.y**2))) or 1.0 if data.family.is_least_squares else 1.0


def _build_deviance(data: KernelData, linear: cp.Expression, unit: float) -> cp.Expression:
    linear = linear if data.offset is None else linear + data.offset
    deviances = data.family.build_cvxpy_deviance(data.y / unit, linear)
    return (data.weights / data.total_weight) @ deviances


def _solve_problem(problem: cp.Problem) -> dict[str, Floats]:
    """Accept an inexact solution, since the true objective decides whether a step is taken."""
    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), FIT_TOLERANCE)
    with warnings.catch_warnings(action="ignore"), suppress(cp.SolverError):
        problem.solve(cp.CLARABEL, **tolerances)
    if problem.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise SporestatsError(
            'cvxpy failed on an ill-conditioned step. Raise ridge_penalty, or use solver="auto".'
        )
    return {name: np.asarray(variable.value) for name, variable in problem.var_dict.items()}
