"""Group lasso solutions from a Gram matrix: a sweep finds the zeros, and Newton the rest."""

import math

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.solvers.cholesky import compile_cached, compile_helper
from sporestats.solvers.lasso.block_hessian import Row, compute_newton_step
from sporestats.solvers.lasso.limits import (
    FINAL_TOLERANCE,
    MAX_OPERATIONS_PER_CALL,
    ROUNDING_ERROR,
    SMALL_COLUMN_COUNT,
)
from sporestats.solvers.lasso.penalty import Penalty


class BlockNewtonSolver:
    """Minimises `b'Gb / 2 - c'b + penalty` for blocks of any size and a C-ordered `G`.

    It is fastest when each block's columns are nearly orthonormal.
    """

    def __init__(self, gram: Floats, penalty: Penalty, start: Floats, tolerance: float) -> None:
        p = len(gram)
        # `tolerance` applies to the penalty's value, which is only a part of the objective.
        self.gram, self.penalty, self.tolerance = gram, penalty, 5 * tolerance
        self.diagonal, self.converged = gram.diagonal(), True
        self._l1 = np.where(_find_duplicates(gram, penalty), np.inf, penalty.l1)
        self.coefficients = np.where(penalty.expand_blocks(np.isinf(self._l1)), 0.0, start)
        self._bounds = np.empty(len(self._l1))
        _bound_curvature(gram, penalty.starts, self._bounds)
        self._scratch = np.zeros((len(Row), p)), np.empty(p, np.intp), np.empty(p * (p + 1) // 2)
        self._direct_limit = SMALL_COLUMN_COUNT

    def solve_path(self, moment: Floats, alphas: Floats, max_support: int) -> tuple[Floats, Floats]:
        path, gradients = np.empty((2, len(alphas), len(moment)))
        position, iteration = 0, 0
        while position < len(alphas):
            position, iteration, self._direct_limit, converged = _solve_path(
                self.gram, moment, self.penalty.starts, self._l1, self.penalty.l2, self._bounds,
                alphas, self.tolerance, max_support, self.coefficients, position, iteration, path,
                gradients, self._direct_limit, *self._scratch,
            )  # fmt: skip
            self.converged &= converged
            if not iteration and np.count_nonzero(self.coefficients) > max_support:
                break
        return path[:position], gradients[:position]


def _find_duplicates(gram: Floats, penalty: Penalty) -> np.ndarray:
    """Flag single columns that duplicate one with no larger penalty, to keep solutions unique."""
    is_duplicate = np.zeros(len(penalty.factors), dtype=bool)
    columns = penalty.starts[:-1]
    singles = np.flatnonzero((np.diff(penalty.starts) == 1) & (gram.diagonal()[columns] > 0))
    if penalty.l1_weight == 1 and len(singles) > 1:
        block = np.abs(gram.take(columns[singles], axis=0).take(columns[singles], axis=1))
        lengths = np.sqrt(block.diagonal())
        unity = 1 - FINAL_TOLERANCE
        later, earlier = np.nonzero(np.tril(block >= unity * np.outer(lengths, lengths), -1))
        cost = penalty.factors[singles] / lengths
        is_duplicate[singles[np.where(cost[later] >= unity * cost[earlier], later, earlier)]] = True
    return is_duplicate


@compile_cached
def _bound_curvature(gram: Floats, starts: Ints, bounds: Floats) -> None:
    """Write Gershgorin's bound on each diagonal block's largest eigenvalue."""
    for t in range(len(bounds)):
        bounds[t] = 0.0
        for i in range(starts[t], starts[t + 1]):
            total = 0.0
            for j in range(starts[t], starts[t + 1]):
                total += abs(gram[i, j])
            if total > bounds[t]:
                bounds[t] = total


@compile_cached
def _solve_path(
    gram: Floats, moment: Floats, starts: Ints, l1: Floats, l2: Floats, bounds: Floats,
    alphas: Floats, tolerance: float, max_support: int, beta: Floats, position: int, iteration: int,
    path: Floats, gradients: Floats, direct_limit: int, scratch: Floats, active: Ints,
    hessian: Floats,
) -> tuple[int, int, int, bool]:  # fmt: skip
    p = len(moment)
    gradient, step, product = scratch[Row.GRADIENT], scratch[Row.STEP], scratch[Row.PRODUCT]
    operations, converged, blocked, floor = 0.0, True, False, 0.0
    for j in range(p):
        if gram[j, j] > 0 and moment[j] ** 2 > floor**2 * gram[j, j]:
            floor = abs(moment[j]) / math.sqrt(gram[j, j])
    is_stale = True
    while position < len(alphas) and (operations < MAX_OPERATIONS_PER_CALL or blocked):
        alpha = alphas[position]
        if is_stale:
            _multiply_gram(gram, beta, product)
            for j in range(p):
                gradient[j] = moment[j] - product[j]
        magnitude = floor
        for j in range(p):
            magnitude += abs(beta[j]) * math.sqrt(gram[j, j])
        noise = 5 * ROUNDING_ERROR * magnitude
        size, error = _measure_violations(
            starts, l1, l2, bounds, alpha, tolerance, noise, beta, scratch, active
        )
        is_stale = False
        is_at_limit = iteration > 500 + 5 * len(l1)
        if error <= 1 or is_at_limit:
            converged = converged and not is_at_limit
            for j in range(p):
                path[position, j], gradients[position, j] = beta[j], gradient[j]
            position, iteration, blocked = position + 1, 0, False
            if size > max_support:
                break
            if 2 <= position < len(alphas) and alphas[position - 2] > alpha > alphas[position]:
                # The path is smooth between events, so extrapolate it.
                ratio = (alpha - alphas[position]) / (alphas[position - 2] - alpha)
                for j in range(p):
                    step[j] = ratio * (beta[j] - path[position - 2, j])
                _try_step(gram, starts, l1, l2, alphas[position], 1.0, beta, scratch)
            continue

        iteration += 1
        # Blocks that enter before the active ones converge would mostly leave again.
        if not blocked and (iteration > 1 or size < 100):
            _sweep_blocks(gram, starts, l1, l2, bounds, alpha, tolerance, noise, beta, scratch)
            size, error = _measure_violations(
                starts, l1, l2, bounds, alpha, tolerance, noise, beta, scratch, active
            )
        # Inexact Newton: solve no more accurately than the remaining error needs.
        accuracy = 2e-2 if blocked or iteration == 1 else 1e-3
        if error > 1:
            accuracy = max(accuracy, 0.3 / error)
        direct_limit, step_operations = compute_newton_step(
            gram, starts, l2, bounds, alpha, accuracy, size, direct_limit, scratch, active, hessian
        )
        operations += step_operations + 3 * size * p + 1000

        length, blocked = 1.0, False
        while length > 1e-18 and not _try_step(gram, starts, l1, l2, alpha, length, beta, scratch):
            first = _find_first_zero(starts, l1, alpha, scratch)
            blocked = first < length
            length = max(first, length / 3) if blocked else length / 4
        is_stale = iteration % 8 == 0
    return position, iteration, direct_limit, converged


@compile_helper
def _multiply_gram(gram: Floats, values: Floats, product: Floats) -> None:
    """Write `gram @ values`, reading the rows of non-zero values in pairs."""
    product[:] = 0.0
    unpaired = -1
    for i in range(len(values)):
        if values[i] != 0:
            if unpaired >= 0:
                row_a, row_b, a, b = gram[unpaired], gram[i], values[unpaired], values[i]
                for j in range(len(values)):
                    product[j] += a * row_a[j] + b * row_b[j]
            unpaired = -1 if unpaired >= 0 else i
    for j in range(len(values) if unpaired >= 0 else 0):
        product[j] += values[unpaired] * gram[unpaired, j]


@compile_helper
def _measure_violations(
    starts: Ints, l1: Floats, l2: Floats, bounds: Floats, alpha: float, tolerance: float,
    noise: float, beta: Floats, scratch: Floats, active: Ints,
) -> tuple[int, float]:  # fmt: skip
    """List the non-zero blocks' columns and write the penalty's derivatives there.

    Returns their count, and the largest ratio of an optimality violation to its tolerance.
    """
    size, worst = 0, 0.0
    for t in range(len(l1)):
        norm, error = 0.0, 0.0
        for j in range(starts[t], starts[t + 1]):
            norm += beta[j] * beta[j]
        norm = scratch[Row.NORM, t] = math.sqrt(norm)
        for j in range(starts[t], starts[t + 1]):
            residual, unit = scratch[Row.GRADIENT, j], 0.0
            if norm > 0:
                unit = beta[j] / norm
                residual -= alpha * (l2[t] * beta[j] + l1[t] * unit)
                scratch[Row.CURVATURE, j] = (
                    alpha * l1[t] / norm if starts[t + 1] > starts[t] + 1 else 0.0
                )
                active[size] = j
                size += 1
            scratch[Row.UNIT, j], scratch[Row.RESIDUAL, j] = unit, residual if norm > 0 else 0.0
            error += residual * residual
        error = math.sqrt(error) - (0.0 if norm > 0 else alpha * l1[t])
        allowed = tolerance * alpha * l1[t] + noise * math.sqrt(bounds[t])
        if error > worst * allowed and allowed > 0:
            worst = error / allowed
    return size, worst


@compile_helper
def _sweep_blocks(
    gram: Floats, starts: Ints, l1: Floats, l2: Floats, bounds: Floats, alpha: float,
    tolerance: float, noise: float, beta: Floats, scratch: Floats,
) -> None:  # fmt: skip
    """Take a proximal step in each block that it moves to or from zero, or changes by 10%."""
    gradient, change = scratch[Row.GRADIENT], scratch[Row.CHANGE]
    for t in range(len(l1)):
        length = 0.0
        for j in range(starts[t], starts[t + 1]):
            change[j] = bounds[t] * beta[j] + gradient[j]
            length += change[j] * change[j]
        length, norm = math.sqrt(length), scratch[Row.NORM, t]
        excess = length - alpha * l1[t]
        if norm == 0 and not excess > tolerance * alpha * l1[t] + noise * math.sqrt(bounds[t]):
            continue
        shrink = excess / (length * (bounds[t] + alpha * l2[t])) if excess > 0 else 0.0
        distance = 0.0
        for j in range(starts[t], starts[t + 1]):
            distance += (shrink * change[j] - beta[j]) ** 2
        if distance < 0.01 * norm * norm:
            continue
        for i in range(starts[t], starts[t + 1]):
            row, decrease = gram[i], beta[i] - shrink * change[i]
            beta[i] = shrink * change[i]
            for j in range(len(beta)):
                gradient[j] += decrease * row[j]


@compile_helper
def _find_first_zero(starts: Ints, l1: Floats, alpha: float, scratch: Floats) -> float:
    """Return the step length at which a penalised block first passes zero."""
    first = math.inf
    for t in range(len(l1)):
        inward = 0.0
        for j in range(starts[t], starts[t + 1]):
            inward -= scratch[Row.UNIT, j] * scratch[Row.STEP, j]
        if alpha * l1[t] > 0 and inward > 0 and scratch[Row.NORM, t] < first * inward:
            first = scratch[Row.NORM, t] / inward
    return first


@compile_helper
def _try_step(
    gram: Floats, starts: Ints, l1: Floats, l2: Floats, alpha: float, length: float,
    beta: Floats, scratch: Floats,
) -> bool:  # fmt: skip
    """Take the step, with blocks that pass zero set to zero, if it lowers the objective."""
    gradient, step = scratch[Row.GRADIENT], scratch[Row.STEP]
    change, product = scratch[Row.CHANGE], scratch[Row.PRODUCT]
    increase = 0.0
    for t in range(len(l1)):
        norm, inward, growth, new = scratch[Row.NORM, t], 0.0, 0.0, 0.0
        for j in range(starts[t], starts[t + 1]):
            inward -= scratch[Row.UNIT, j] * step[j]
        stops = norm == 0 or (alpha * l1[t] > 0 and length * inward >= norm * (1 - 1e-12))
        for j in range(starts[t], starts[t + 1]):
            change[j] = -beta[j] if stops else length * step[j]
            growth += change[j] * (2 * beta[j] + change[j])
            new += (beta[j] + change[j]) ** 2
        if norm > 0:
            increase += alpha * growth * (l2[t] / 2 + l1[t] / (norm + math.sqrt(new)))
    _multiply_gram(gram, change, product)
    for j in range(len(beta)):
        increase += change[j] * (product[j] / 2 - gradient[j])
    if not increase <= 0:
        return False
    for j in range(len(beta)):
        beta[j] += change[j]
        gradient[j] -= product[j]
    return True
