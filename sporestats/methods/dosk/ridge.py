"""Converting the ridge from the search's model to the final fit's.

The search fits separate blocks of rows and the clusters' random effects; the final fit has neither.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy.linalg import solve_triangular

from sporestats.methods.dosk.coefficients import CoefficientProblem
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.evidence import COARSE_TOLERANCE, Evidence
from sporestats.methods.dosk.newton import SIGNIFICANT_GAIN
from sporestats.methods.dosk.prior import Prior
from sporestats.methods.dosk.sketches import ROUNDING_TOLERANCE, draw_basis, factorize_pivoted


def tune_sketched_ridge(
    data: KernelData, parameters: Hyperparameters, prior: Prior, seed: int
) -> tuple[Hyperparameters, float]:
    """Return the best ridge by the evidence of a sketch of all rows, and minus its logarithm."""
    basis = draw_basis("pivoted", data, parameters, None, np.random.default_rng(seed))
    problem, evidence = CoefficientProblem(data, parameters, basis), Evidence([data])
    quadratic = problem.expand_objective(problem.find_expansion_point())

    @cache
    def compute_loss(log_ratio: int) -> float:
        ratio = np.exp(log_ratio)
        if log_ratio and not prior.lower.ridge <= ratio * parameters.ridge <= prior.upper.ridge:
            return np.inf
        columns, factor = factorize_pivoted(quadratic.gram + (ratio - 1) * quadratic.roughness)
        prior_factor = factorize_pivoted(ratio * quadratic.roughness[columns][:, columns], 0.0)[1]
        if len(prior_factor) < len(columns):
            return np.inf
        explained = solve_triangular(factor, quadratic.moment[columns], lower=True)
        deviance = quadratic.total + quadratic.remainder - explained @ explained
        deviance = max(deviance, ROUNDING_TOLERANCE * quadratic.total) * data.total_weight
        occam_penalty = np.log(factor.diagonal() / prior_factor.diagonal()).sum()
        return float(occam_penalty + evidence.compute_misfit(deviance)[0])

    best = 0
    for step in -1, 1:
        while step * best >= 0:
            if not compute_loss(best + step) < compute_loss(best) - COARSE_TOLERANCE:
                break
            best += step
    return replace(parameters, ridge=parameters.ridge * np.exp(best)), compute_loss(best)


def tune_common_rate(
    data: KernelData, start: Hyperparameters, loss: float, prior: Prior, seed: int
) -> tuple[Hyperparameters, float]:
    """Scale all rates of `start`, whose sketched loss is `loss`, while that lowers the loss."""
    best = start
    for factor in np.exp([start.kernel.power, -start.kernel.power]):
        while True:
            # The ridge is scaled too, so that a linear trend keeps its prior variance.
            scaled = replace(best, rates=best.rates * factor, ridge=best.ridge * factor)
            scaled = prior.clip_parameters(scaled)
            trial, trial_loss = tune_sketched_ridge(data, scaled, prior, seed)
            if not trial_loss < loss - SIGNIFICANT_GAIN:
                break
            best, loss = trial, trial_loss
        if best is not start:
            break
    return best, loss


def match_cluster_fit(evidence: Evidence, parameters: Hyperparameters) -> Hyperparameters:
    """Raise the ridge while a fit without random effects gets closer to the fit with them."""
    mixed = evidence.compute_posterior(parameters)
    independent = Evidence([replace(block, clusters=None) for block in evidence.blocks])

    def compute_distance(ridge: float) -> float:
        posterior = independent.compute_posterior(replace(parameters, ridge=ridge), mixed)
        pairs = zip(posterior.smoothers, mixed.smoothers, strict=False)
        distances = [np.var(a.signal - b.signal) for a, b in pairs]
        return float(sum(distances)) if distances else np.inf

    ridge, distance = parameters.ridge, compute_distance(parameters.ridge)
    while (next_distance := compute_distance(2 * ridge)) < distance:
        ridge, distance = 2 * ridge, next_distance
    return replace(parameters, ridge=ridge)
