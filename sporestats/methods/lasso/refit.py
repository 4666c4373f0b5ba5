"""The reported equation: unpenalised refits, and the separation that can prevent them."""

from functools import partial

import numpy as np

from sporestats.core.arrays import Flags
from sporestats.core.equation import Equation
from sporestats.core.matrix import ALL
from sporestats.core.procedure import Status
from sporestats.methods.lasso.objective import Instance
from sporestats.solvers.lasso.limits import FINAL_TOLERANCE
from sporestats.solvers.lasso.path import LassoPath
from sporestats.solvers.least_squares import solve_least_squares

_SEPARATED_NOTE = (
    "The fit separates the two classes perfectly. The penalty alone keeps its coefficients "
    "finite, so their size says little."
)
_NO_MAXIMUM_NOTE = (
    "The unpenalised terms separate some outcomes perfectly, so the likelihood has no maximum. "
    "Their coefficients stop where the deviance no longer changes, and their size says nothing."
)
_NO_REFIT_NOTE = (
    "The selected terms separate some outcomes perfectly, so an unpenalised refit does not "
    "exist. The coefficients are the penalised ones."
)


def build_equation(
    instance: Instance, solution: LassoPath, refit: bool, is_from_cvxpy: bool
) -> tuple[Equation, Status, list[str]]:
    """Return the solution or its refit, the refit's status, and a note on any separation."""
    dataset, penalty, p = instance.dataset, instance.penalty, instance.dataset.matrix.shape[1]
    intercept, slopes = solution.intercepts[0], solution.expand_columns(solution.slopes[0], p)
    is_free, notes = penalty.expand_blocks(penalty.factors == 0), []
    if solution.alphas[0] == 0:
        is_tall = p < dataset.observation_count
        is_free = penalty.expand_blocks(~penalty.is_excluded) if is_tall else slopes != 0
    is_refitted = is_free | (refit & (slopes != 0))
    if instance.family.is_least_squares:
        # QR gives unpenalised terms twice the correct digits that a Gram matrix does.
        if is_refitted.any() and (refit or not is_from_cvxpy):
            fixed = dataset.matrix.multiply_coefficients(slopes * ~is_refitted)
            y, weights = dataset.subtract_offset() - fixed, dataset.normalized_weights
            columns = ALL if is_refitted.all() else np.flatnonzero(is_refitted)
            values = dataset.matrix.extract_dense_columns(columns)
            has_intercept = instance.objective.specification.intercept
            intercept, slopes[columns] = solve_least_squares(values, y, weights, has_intercept)
    elif is_free.any() and _maximize_likelihood(instance, is_free) is None:
        notes = [_NO_MAXIMUM_NOTE]
    elif refit and (refitted := _maximize_likelihood(instance, is_refitted)):
        solution, intercept = refitted, refitted.intercepts[0]
        slopes = refitted.expand_columns(refitted.slopes[0], p)
    else:
        notes = [_NO_REFIT_NOTE] if refit else [_SEPARATED_NOTE] * _is_separated(instance, solution)
    return Equation.from_slopes(intercept, slopes), solution.status, notes


def _maximize_likelihood(instance: Instance, is_included: Flags) -> LassoPath | None:
    """Return the unpenalised fit; None if it keeps growing as the tolerance falls."""
    objective, matrix = instance.objective.restrict_columns(is_included), instance.dataset.matrix
    if instance.family.link == "identity":
        return objective.solve_with_nuisance(instance.dataset, 0.0)[1]
    solve = partial(instance.problem.solve_path, np.ones(1), objective.penalty, certify=False)
    coarse = solve(tolerance=1e-7)
    fine = solve(start=coarse, tolerance=FINAL_TOLERANCE)
    change = np.abs(fine.predict_linear(matrix) - coarse.predict_linear(matrix)).max()
    return None if change > 1 or _is_separated(instance, fine) else fine


def _is_separated(instance: Instance, path: LassoPath) -> bool:
    if not (instance.family.is_binary and np.ptp(y := instance.dataset.y)):
        return False
    linear = path.predict_linear(instance.dataset.matrix)
    return bool(linear[y > 0].min() > linear[y < 1].max())
