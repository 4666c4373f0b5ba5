"""The default solver of the double-sparsity objective.

α is minimised out exactly, which leaves the weights to L-BFGS-B. A zero weight is often a local
minimum, so single weights are then switched on or off while that lowers the objective.
"""

from collections.abc import Iterator

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.procedure import Status
from sporestats.methods.dosk.coefficients import FIT_TOLERANCE
from sporestats.methods.dosk.data import ENTRY_RATES, MAX_ITERATIONS, MAX_TRIAL_COUNT
from sporestats.methods.dosk.objective import DescentResult, Objective, Point


def minimize_objective(
    objective: Objective, weights: Floats, tolerance: float = FIT_TOLERANCE
) -> DescentResult:
    """Stop when an iteration lowers the objective by less than the share `tolerance`."""
    point = objective.solve_coefficients(np.clip(weights, *objective.bounds))
    history = [point.value]
    for _ in range(MAX_ITERATIONS):
        point, status = _run_quasi_newton(point, history, tolerance)
        for proposal in _propose_switches(point):
            trial = objective.solve_coefficients(proposal, point)
            is_sparser = np.count_nonzero(proposal) < np.count_nonzero(point.weights)
            if trial.value <= point.value * (1 if is_sparser else 1 - max(tolerance, 1e-7)):
                point = trial
                history.append(point.value)
                break
        else:
            return DescentResult(point, history, status & point.status)
    return DescentResult(point, history, Status.ITERATION_LIMIT)


def _run_quasi_newton(start: Point, history: list[float], tolerance: float) -> tuple[Point, Status]:
    from scipy.optimize import Bounds, minimize

    objective, best = start.objective, start
    if not (start.value > 0 and start.stationarity > 0):
        return start, Status.CONVERGED
    # Weights can differ by orders of magnitude, so each moves in units of its own size. Powers
    # of two keep the bounds exact.
    units = np.exp2(np.round(np.log2(np.maximum(start.weights, 0.02)))) / 2

    def evaluate_objective(scaled: Floats) -> tuple[float, Floats]:
        nonlocal best
        is_cached = np.array_equal(scaled * units, best.weights)
        point = best if is_cached else objective.solve_coefficients(scaled * units, best)
        best = point if point.value < best.value else best
        return point.value / start.value, point.gradient * units / start.value

    result = minimize(
        evaluate_objective,
        start.weights / units,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(*(bound / units for bound in objective.bounds)),
        callback=lambda _: history.append(best.value),
        options={"maxiter": MAX_ITERATIONS, "ftol": tolerance, "gtol": tolerance, "maxls": 10},
    )
    if best.value < history[-1]:
        history.append(best.value)
    return best, Status.from_flag(result.status != 1)


def _propose_switches(point: Point) -> Iterator[Floats]:
    """Yield the weights with a small one set to zero, or with promising absent ones added."""
    weights, objective, power = point.weights, point.objective, point.objective.kernel.power
    indices = np.arange(len(weights))
    present = np.flatnonzero(weights * ~objective.data.kept)
    for term in present[np.argsort(weights[present])][:MAX_TRIAL_COUNT]:
        yield weights * (indices != term)
    slopes = -point.rate_gradient * (weights == 0) * objective.data.varies
    ranked = [term for term in np.argsort(-slopes) if slopes[term] > 0]
    for terms in [ranked] * (len(ranked) > 1) + [[term] for term in ranked[:MAX_TRIAL_COUNT]]:
        for weight in np.sqrt(ENTRY_RATES) / 2:
            gain = slopes[terms].sum() * objective.gamma * weight**power
            if gain > objective.weight_penalties[terms].sum() * weight / 2:
                yield np.where(np.isin(indices, terms), weight, weights)
