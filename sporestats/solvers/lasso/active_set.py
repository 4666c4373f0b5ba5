"""Exact lasso solutions from a Gram matrix, by Newton steps on a set of signed coefficients."""

import math

import numpy as np
from scipy.linalg import lapack

from sporestats.core.arrays import Floats, Ints
from sporestats.solvers.cholesky import (
    MIN_PIVOT,
    append_row,
    compile_cached,
    compile_helper,
    delete_row,
    solve_system,
)
from sporestats.solvers.lasso.limits import (
    MAX_OPERATIONS_PER_CALL,
    RANK_TOLERANCE,
    ROUNDING_ERROR,
    SMALL_COLUMN_COUNT,
)
from sporestats.solvers.lasso.penalty import Penalty


class ActiveSetSolver:
    """Minimises `b'Gb / 2 - c'b + penalty` for one-coefficient blocks and a C-ordered `G`.

    It keeps its solution and its Cholesky factor, so a call with a new `c` is cheap.
    """

    def __init__(self, gram: Floats, penalty: Penalty, start: Floats) -> None:
        p = len(gram)
        self.gram, self.diagonal, self.penalty = gram, gram.diagonal(), penalty
        self.coefficients = np.where(penalty.is_excluded, 0.0, start)
        self.converged = True
        self._order = np.argsort(self.coefficients == 0, kind="stable")
        self._size = int(np.count_nonzero(self.coefficients))
        self._factor = np.empty(p * (p + 1) // 2)
        self._factored = False
        self._scratch = np.empty((7, p)), np.empty(p, dtype=np.intp)

    def solve_path(self, moment: Floats, alphas: Floats, max_support: int) -> tuple[Floats, Floats]:
        path, gradients = np.empty((2, len(alphas), len(moment)))
        l1, l2, has_ridge = self.penalty.l1, self.penalty.l2, bool(self.penalty.l1_weight < 1)
        position, iteration = 0, 0
        while position < len(alphas):
            if has_ridge or not self._factored:
                self._factored = self._factorize_gram(alphas[position] * l2)
            position, self._size, iteration, converged = _solve_path(
                self.gram, moment, l1, l2, alphas, has_ridge, max_support, self.coefficients,
                self._order, self._factor, self._size, self._factored, position, iteration, path,
                gradients, *self._scratch,
            )  # fmt: skip
            self._factored = True
            self.converged &= converged
            if self._size > max_support and not iteration:
                break
        return path[:position], gradients[:position]

    def _factorize_gram(self, ridge: Floats) -> bool:
        """Return whether LAPACK made the factor. Compiled code makes small or singular ones."""
        if self._size < 2 * SMALL_COLUMN_COUNT:
            return False
        active = self._order[: self._size]
        block = self.gram.take(active, axis=0).take(active, axis=1)
        diagonal = block.diagonal() + ridge[active]
        np.fill_diagonal(block, diagonal)
        try:
            # NumPy's LAPACK shares its threads with the surrounding products; SciPy's does not.
            lower = np.linalg.cholesky(block)
        except np.linalg.LinAlgError:
            return False
        if (lower.diagonal() ** 2 < RANK_TOLERANCE * diagonal).any():
            return False
        packed = lapack.dtrttp(lower.T)[0]
        self._factor[: len(packed)] = packed
        return True


@compile_cached
def _solve_path(
    gram: Floats, moment: Floats, l1: Floats, l2: Floats, alphas: Floats, has_ridge: bool,
    max_support: int, beta: Floats, order: Ints, factor: Floats, size: int, factored: bool,
    position: int, iteration: int, path: Floats, gradients: Floats, scratch: Floats, queue: Ints,
) -> tuple[int, int, int, bool]:  # fmt: skip
    """Repeat: add the largest violators, solve on the active set, and update the gradient."""
    p = len(moment)
    gradient, sign, excess, scale = scratch[0], scratch[1], scratch[2], scratch[3]
    operations, converged, floor = 0.0, True, 0.0
    for j in range(p):
        scale[j] = math.sqrt(gram[j, j])
        sign[j] = 0.0
        if scale[j] > 0 and abs(moment[j]) > floor * scale[j]:
            floor = abs(moment[j]) / scale[j]
    pending, is_stale, noise = 0, True, 0.0
    while position < len(alphas) and (operations < MAX_OPERATIONS_PER_CALL or pending):
        alpha = alphas[position]
        if not factored:
            count, size = size, 0
            for i in range(count):
                j = order[i]
                if _append_column(gram, j, alpha * l2[j], order, factor, size) > MIN_PIVOT:
                    size += 1
                else:
                    beta[j], sign[j], is_stale = 0.0, 0.0, True
            operations += size * size * size / 6
            factored = True
        if is_stale:
            _compute_gradient(gram, moment, beta, order, size, gradient)
            is_stale = False
        for i in range(size):
            sign[order[i]] = 1.0 if beta[order[i]] > 0 else -1.0

        entered, max_entered, had_pending = 0, 3 + (size >> 2), pending > 0
        while pending and entered < max_entered:
            worst = 0
            for i in range(pending):
                if excess[queue[i]] > excess[queue[worst]] * (1 + 1e-12):
                    worst = i
            j = queue[worst]
            pending -= 1
            for i in range(worst, pending):
                queue[i] = queue[i + 1]
            independent = (
                _append_column(gram, j, alpha * l2[j], order, factor, size) > RANK_TOLERANCE
            )
            operations += size * size / 2
            # The violation of a dependent, unpenalised column is amplified rounding error.
            if not independent and alpha * l1[j] == 0 and excess[j] < 1000 * noise:
                continue
            # A dependent column is exchanged for another, which descends only if it enters alone.
            if independent or not entered:
                sign[j] = 1.0 if gradient[j] > 0 else -1.0
                size += 1
                entered += 1
            if not independent:
                break

        size, rejected, steps = _minimize_on_set(l1, l2, alpha, beta, order, factor, size, scratch)
        _compute_gradient(gram, moment, beta, order, size, gradient)
        operations += size * (p + steps * size) + 200
        iteration += 1

        noise, magnitude = 0.0, floor
        for i in range(size):
            j = order[i]
            magnitude += abs(beta[j]) * scale[j]
            error = abs(gradient[j] - alpha * (l2[j] * beta[j] + l1[j] * sign[j]))
            if error > noise * scale[j] and scale[j] > 0:
                noise = error / scale[j]
        noise = 2 * noise + ROUNDING_ERROR * magnitude
        pending = 0
        for j in range(p):
            violation = abs(gradient[j]) - alpha * l1[j]
            if violation > noise * scale[j] and sign[j] == 0 and scale[j] > 0:
                excess[j] = violation / scale[j]
                queue[pending] = j
                pending += 1

        is_at_limit = iteration > 1000 + 20 * p
        if not pending or is_at_limit or (had_pending and rejected >= entered):
            converged = converged and not is_at_limit
            for j in range(p):
                path[position, j], gradients[position, j] = beta[j], gradient[j]
            position, iteration, pending, factored = position + 1, 0, 0, not has_ridge
            if size > max_support or (has_ridge and size >= 2 * SMALL_COLUMN_COUNT):
                break
        elif operations > 2 * MAX_OPERATIONS_PER_CALL:
            break
    return position, size, iteration, converged


@compile_helper
def _append_column(
    gram: Floats, j: int, ridge: float, order: Ints, factor: Floats, size: int
) -> float:
    """Append column j to the active ones; return the fraction of it that they do not span."""
    row, source = factor[size * (size + 1) >> 1 :], gram[j]
    for i in range(size):
        row[i] = source[order[i]]
    order[size] = j
    return append_row(factor, size, source[j] + ridge)


@compile_helper
def _compute_gradient(
    gram: Floats, moment: Floats, beta: Floats, order: Ints, size: int, gradient: Floats
) -> None:
    for j in range(len(moment)):
        gradient[j] = moment[j]
    for i in range(0, size, 2):
        paired = i + 1 < size
        a, b = order[i], order[i + paired]
        row_a, row_b, beta_a, beta_b = gram[a], gram[b], beta[a], beta[b] * paired
        for j in range(len(moment)):
            gradient[j] -= beta_a * row_a[j] + beta_b * row_b[j]


@compile_helper
def _minimize_on_set(
    l1: Floats, l2: Floats, alpha: float, beta: Floats, order: Ints, factor: Floats, size: int,
    scratch: Floats,
) -> tuple[int, int, int]:  # fmt: skip
    """Step to the minimum for the set's signs, dropping each coefficient that reaches zero.

    Returns the new size, the number of added columns that stayed at zero, and the number of steps.
    """
    gradient, sign, residual, step = scratch[0], scratch[1], scratch[2], scratch[4]
    for i in range(size):
        j = order[i]
        residual[j] = gradient[j] - alpha * (l2[j] * beta[j] + l1[j] * sign[j])
    rejected, steps, blocked = 0, 0, True
    while blocked:
        for i in range(size):
            step[i] = residual[order[i]]
        solve_system(factor, size, step)
        steps += 1
        length, blocker = 1.0, -1
        for i in range(size):
            j = order[i]
            if alpha * l1[j] > 0 and sign[j] * (beta[j] + length * step[i]) < 0:
                length, blocker = -beta[j] / step[i], i
        blocked = blocker >= 0
        for i in range(size - 1, -1, -1):
            j = order[i]
            beta[j] += length * step[i]
            residual[j] *= 1 - length
            is_zero = i == blocker or sign[j] * beta[j] <= 0
            if is_zero and sign[j] * step[i] < 0 and alpha * l1[j] > 0:
                beta[j], sign[j] = 0.0, 0.0
                delete_row(factor, size, i, scratch[5], scratch[6])
                size -= 1
                for later in range(i, size):
                    order[later] = order[later + 1]
                rejected += length == 0
    return size, rejected, steps
