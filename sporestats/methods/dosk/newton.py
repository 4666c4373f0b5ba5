"""A damped Newton method for the evidence, in the logarithms of the hyperparameters."""

from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Flags, Floats
from sporestats.core.procedure import Status
from sporestats.methods.dosk.data import MAX_ITERATIONS
from sporestats.methods.dosk.evidence import COARSE_TOLERANCE, Posterior
from sporestats.methods.dosk.prior import Prior

# Limit on a step in a logarithm, beyond which the quadratic model is unreliable.
_MAX_LOG_STEP = 2.0
# Prior: the precision of a logarithm that the data leave undetermined, a deviation of about 7.
MIN_DAMPING = 0.02
# Limit on the total remaining gain, as a multiple of one step's.
MAX_GAIN_RATIO = 4.0
# A gain in nats that the coarse tolerance cannot explain.
SIGNIFICANT_GAIN = MAX_GAIN_RATIO * COARSE_TOLERANCE


class NewtonResult(NamedTuple):
    """`remaining_gain` is the gain in nats that one more step predicts."""

    posterior: Posterior
    score: float
    remaining_gain: float = 0.0
    status: Status = Status.CONVERGED


def maximize_evidence(
    posterior: Posterior, prior: Prior, target: float = np.inf, tolerance: float = COARSE_TOLERANCE
) -> NewtonResult:
    """Tune the support's rates and drop vanishing terms. Stop if `target` is out of reach."""
    damping, predicted, gain, score = MIN_DAMPING, 0.0, np.inf, prior.compute_score(posterior)
    if not np.isfinite(score):
        return NewtonResult(posterior, score)
    for _ in range(MAX_ITERATIONS):
        gradient, curvature = prior.expand_score(posterior)
        bounds = prior.compute_step_bounds(posterior.parameters).clip(-_MAX_LOG_STEP, _MAX_LOG_STEP)
        step = _solve_bounded_step(gradient, add_damping(curvature, damping), *bounds)
        predicted = -float(step @ (gradient + curvature @ step / 2))
        is_out_of_reach = score - MAX_GAIN_RATIO * max(predicted, gain) > target
        if min(predicted, MAX_GAIN_RATIO * gain) < tolerance or is_out_of_reach:
            return NewtonResult(posterior, score, predicted)
        is_vanishing = _find_vanishing_terms(posterior, prior) & (step < 0)
        trial = evaluate_step(posterior, prior, np.where(is_vanishing, -np.inf, step))
        while not (gain := score - prior.compute_score(trial)) > 0:
            damping = max(8 * damping, 0.5 * np.abs(gradient).max() / _MAX_LOG_STEP)
            step = _solve_bounded_step(gradient, add_damping(curvature, damping), *bounds)
            if not -step @ gradient >= tolerance:
                return NewtonResult(posterior, score, -float(step @ gradient))
            trial = evaluate_step(posterior, prior, step)
        is_accurate = gain > predicted / 3
        damping = max(damping / 4, MIN_DAMPING) if is_accurate else max(3 * damping, 0.3)
        posterior, score = trial, prior.compute_score(trial)
    return NewtonResult(posterior, score, predicted, Status.ITERATION_LIMIT)


def avoid_interpolation(best: NewtonResult, prior: Prior) -> NewtonResult:
    """Raise the ridge of a nearly interpolating fit for as long as the evidence is indifferent."""
    posterior, count = best.posterior, len(best.posterior.parameters.support)
    step = -1.0 * (np.arange(len(posterior.parameters.values)) == count)
    if not np.isfinite(best.score):
        return best
    is_interpolating = 2 * posterior.support_derivatives.complexity[count] > posterior.evidence.dof
    while is_interpolating and posterior.parameters.ridge < prior.upper.ridge:
        trial = evaluate_step(posterior, prior, step)
        if not prior.compute_score(trial) < best.score + SIGNIFICANT_GAIN:
            break
        posterior = trial
    return best._replace(posterior=posterior)


def evaluate_step(posterior: Posterior, prior: Prior, step: Floats) -> Posterior:
    parameters = prior.clip_parameters(posterior.parameters.apply_step(step))
    return posterior.evidence.compute_posterior(parameters, posterior)


def add_damping(curvature: Floats, damping: float) -> Floats:
    return curvature + np.diag(damping + 1e-9 * np.abs(curvature.diagonal()))


def _find_vanishing_terms(posterior: Posterior, prior: Prior) -> Flags:
    """Flag the coordinates of terms with under one parameter that explain almost nothing."""
    support, derivatives = posterior.parameters.support, posterior.support_derivatives
    df, improvement = posterior.parameters.values * np.array(derivatives[:2])
    is_weak = (np.abs(df) < 0.7) & (np.abs(improvement) < 1 - df**2)
    is_weak[len(support) :] = False
    is_weak[: len(support)] &= ~prior.kept[support]
    return is_weak


def _solve_bounded_step(gradient: Floats, curvature: Floats, low: Floats, high: Floats) -> Floats:
    """Move towards the quadratic's minimum, fixing each coordinate at the first bound it meets."""
    step = np.zeros(len(gradient))
    free = np.flatnonzero(np.where(gradient > 0, -low, high) > 1e-9)
    while len(free):
        slope = gradient[free] + curvature[free] @ step
        direction = -np.linalg.solve(curvature[free][:, free], slope)
        slack = np.where(direction > 0, high[free], low[free]) - step[free]
        moving = direction != 0
        lengths = np.divide(slack, direction, out=np.full(len(free), np.inf), where=moving)
        length = min(lengths.min(), 1.0)
        step[free] += length * direction
        if length == 1:
            break
        free = free[lengths > length]
    return step
