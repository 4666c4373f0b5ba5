"""Newton's step for the non-zero blocks of a group lasso, for compiled callers."""

from collections import namedtuple

from numba import uintp

from sporestats.core.arrays import Floats, Ints
from sporestats.solvers.cholesky import append_row, compile_helper, solve_system
from sporestats.solvers.lasso.limits import RANK_TOLERANCE

# The rows of the shared scratch array. `UNIT` is a block's direction, and `CURVATURE` the penalty's
# curvature orthogonal to it. `NORM` is indexed by block, and the other rows by column.
_Rows = namedtuple(
    "_Rows",
    "GRADIENT RESIDUAL STEP UNIT CURVATURE NORM PRODUCT CHANGE REMAINDER PRECONDITIONED SOLUTION",
)
Row = _Rows(*range(len(_Rows._fields)))


@compile_helper
def compute_newton_step(
    gram: Floats, starts: Ints, l2: Floats, bounds: Floats, alpha: float, accuracy: float,
    size: int, direct_limit: int, scratch: Floats, active: Ints, hessian: Floats,
) -> tuple[int, float]:  # fmt: skip
    """Use Cholesky's method for up to `direct_limit` columns, and else conjugate gradients.

    Returns that limit, which is raised if the iteration was slow, and the multiplication count.
    """
    solution, step, count = scratch[Row.SOLUTION], scratch[Row.STEP], 0
    _fill_hessian(gram, starts, l2, alpha, size, scratch, active, hessian)
    if size > direct_limit:
        count = _solve_iteratively(hessian, size, starts, l2, bounds, alpha, accuracy, scratch)
        if count > size // 3:
            direct_limit = size + size // 4
    if size <= direct_limit:
        for i in range(size):
            append_row(hessian, i, hessian[(i * (i + 1) >> 1) + i])
            solution[i] = scratch[Row.RESIDUAL, active[i]]
        solve_system(hessian, size, solution)
        count += size // 3
    step[:] = 0.0
    for i in range(size):
        step[active[i]] = solution[i]
    return direct_limit, (1 + count) * size * size / 2


@compile_helper
def _fill_hessian(
    gram: Floats, starts: Ints, l2: Floats, alpha: float, size: int, scratch: Floats,
    active: Ints, hessian: Floats,
) -> None:  # fmt: skip
    """Write the active columns' Hessian as a packed triangle, damped to keep it definite."""
    unit, angular = scratch[Row.UNIT], scratch[Row.CURVATURE]
    t = 0
    for i in range(size):
        j = active[i]
        while starts[t + 1] <= j:
            t += 1
        row, source = hessian[i * (i + 1) >> 1 :], gram[j]
        for k in range(i + 1):
            row[k] = source[uintp(active[k])]
        for k in range(i - (j - starts[t]), i + 1):
            row[k] -= angular[j] * unit[j] * unit[active[k]]
        row[i] += alpha * l2[t] + angular[j] + (source[j] == 0)
        row[i] += RANK_TOLERANCE / 10 * (source[j] + angular[j])


@compile_helper
def _solve_iteratively(
    hessian: Floats, size: int, starts: Ints, l2: Floats, bounds: Floats, alpha: float,
    accuracy: float, scratch: Floats,
) -> int:  # fmt: skip
    """Return the number of matrix products, stopping once they cost a factorisation."""
    unit, angular, product = scratch[Row.UNIT], scratch[Row.CURVATURE], scratch[Row.PRODUCT]
    solution, remainder = scratch[Row.SOLUTION], scratch[Row.REMAINDER]
    direction, conditioned = scratch[Row.CHANGE], scratch[Row.PRECONDITIONED]
    first, last, count = 0.0, 1.0, 0
    while count <= size // 3:
        # Precondition a block by its own radial and angular curvature.
        current, i = 0.0, 0
        for t in range(len(l2)):
            if scratch[Row.NORM, t] > 0:
                projection, diagonal, shift = 0.0, bounds[t] + alpha * l2[t], i - starts[t]
                for j in range(starts[t], starts[t + 1]):
                    if not count:
                        remainder[j + shift] = scratch[Row.RESIDUAL, j]
                        solution[j + shift] = direction[j + shift] = 0.0
                    projection += unit[j] * remainder[j + shift]
                for j in range(starts[t], starts[t + 1]):
                    radial = projection * unit[j]
                    conditioned[i] = radial / diagonal + (remainder[i] - radial) / (
                        diagonal + angular[j]
                    )
                    current += conditioned[i] * remainder[i]
                    i += 1
        first = first if count else current
        if current <= accuracy * accuracy * first:
            break
        curvature = 0.0
        for i in range(size):
            value = direction[i] = conditioned[i] + current / last * direction[i]
            row, total = hessian[i * (i + 1) >> 1 :], 0.0
            for k in range(i):
                total += row[k] * direction[k]
                product[k] += row[k] * value
            product[i] = total + row[i] * value
            curvature += value * (total + product[i])
        if not curvature > 0:
            return size
        for i in range(size):
            solution[i] += current / curvature * direction[i]
            remainder[i] -= current / curvature * product[i]
        last, count = current, count + 1
    return count
