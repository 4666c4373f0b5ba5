"""Kernel fits under a family with nuisance parameters, such as Huber's threshold."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.families import Family, Gaussian
from sporestats.methods.dosk.coefficients import FIT_TOLERANCE, TUNING_TOLERANCE
from sporestats.methods.dosk.data import KernelData
from sporestats.methods.dosk.objective import DescentResult, Objective, Point
from sporestats.methods.dosk.scaling import ScaledProblem
from sporestats.methods.dosk.smoother import DIFFERENCE_STEP
from sporestats.solvers.irls import Iterate, fit_with_nuisance


def fit_nuisance(
    scaled: ScaledProblem,
    objective: Objective,
    weights: Floats,
    solve: Callable[[Objective, Floats], DescentResult],
) -> DescentResult:
    """Alternate `solve` with estimates of the family's nuisance parameters, if it has any."""

    def fit_family(family: Family) -> DescentResult:
        nonlocal weights
        result = solve(objective.replace_family(family), weights)
        weights = result.point.weights
        return result

    def predict_mean(result: DescentResult) -> Floats:
        # Residuals are corrected for the fit's degrees of freedom, or their scale would collapse.
        point, row_count = result.point, len(scaled.data)
        dof = max(row_count - point.problem.compute_df(point.solution), 1)
        residuals = dataset.y - scaled.build_iterate(point.solution).mean
        mean = dataset.y - residuals * np.sqrt(row_count / dof)
        return np.clip(mean, *family.response_bounds)

    dataset, family = scaled.dataset, objective.data.family
    result, status = fit_with_nuisance(dataset, family, fit_family, predict_mean, TUNING_TOLERANCE)
    return result._replace(status=result.status & status)


def solve_with_nuisance(
    scaled: ScaledProblem, objective: Objective, weights: Floats, tolerance: float = FIT_TOLERANCE
) -> Point:
    """Return the best coefficients and nuisance parameters at fixed `weights`."""
    point = None

    def solve(objective: Objective, weights: Floats) -> DescentResult:
        nonlocal point
        point = objective.solve_coefficients(weights, point, tolerance)
        return DescentResult(point, [], point.status)

    result = fit_nuisance(scaled, objective, weights, solve)
    return replace(result.point, status=result.status)


def build_pseudo_data(data: KernelData, solution: Iterate) -> KernelData:
    """Return the least-squares problem of a Newton step at the loss's mean curvature.

    Under Huber's loss its residuals are winsorised, and have the estimator's asymptotic variance.
    """
    high, low = (
        Iterate(solution.loss, None, solution.linear + step).scores.sum()
        for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
    )
    curvature = (low - high) / (2 * DIFFERENCE_STEP * data.total_weight)
    weights = data.weights * (curvature if curvature > 0 else 1.0)
    y = solution.linear + solution.scores / weights
    return replace(data, y=y, weights=weights, family=Gaussian(), offset=None)
