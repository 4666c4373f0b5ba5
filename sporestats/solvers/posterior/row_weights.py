"""Row weights that bring real residuals closer to the sampler's normal noise of one variance."""

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.solvers.posterior.chain import Chain, evaluate_linear

# Prior: the fewest degrees of freedom of Student's t for the errors, the usual robust default.
_MIN_TAIL_DOF = 4.0


def compute_row_weights(
    dataset: Dataset, chain: Chain, previous: Floats, for_claims: bool = False
) -> Floats:
    """Return weights for a variance that trends with the mean, and for long tails.

    The tails' degrees of freedom grow with the observations for each term, as in adaptive Huber
    regression (Sun, Zhou and Fan, 2020), so a large sample estimates the mean of skewed noise too.
    Relative loss asks for a typical value instead, and always has the fewest.

    Claims about inclusion take the full precisions, which calibrate them, and the root of the
    tails' weights, which otherwise favour the terms of the fit that they were computed from.
    """
    family, counts, count = chain.family, dataset.row_counts, dataset.effective_count
    if family.is_binary or family.has_nuisance_parameters:
        return previous
    draws = chain.predict_linear(dataset.x, chain.posterior.coefficients)
    iterate = evaluate_linear(dataset, family, chain.predict_linear(dataset.x))
    precisions = iterate.working_weights * previous / counts
    leverages = draws.var(axis=0) * precisions / chain.posterior.noise.mean()
    squares = iterate.working_weights / counts * (iterate.working_response - iterate.linear) ** 2
    if not family.has_scale and counts @ squares / counts.sum() < 1 + 3 * np.sqrt(2 / count):
        # Without significant overdispersion, counts have their family's variance and tails.
        return np.ones(len(dataset))
    squares /= 1 - np.minimum(leverages, 0.9)
    weights = _compute_variance_weights(squares * previous, iterate.mean, counts, count)
    dof = count / 2 / (chain.probabilities.sum() + np.log(count + 1))
    dof = max(dof * (family.loss_name != "relative"), _MIN_TAIL_DOF)
    weights **= 1 + for_claims
    return weights * _compute_tail_weights(squares * weights, counts, dof) ** (1 - for_claims / 2)


def _compute_variance_weights(squares: Floats, mean: Floats, counts: Ints, count: float) -> Floats:
    """Return the reciprocal of a standard deviation that is log-linear in the rank of `mean`.

    Full precisions would trade the fit on the noisy rows, where most of the error is, for the
    others. The slope is shrunk by its standard error among `count` observations.
    """
    shares, scale = counts / counts.sum(), np.abs(mean).max() or 1
    indices = np.unique((mean / scale).round(10), return_inverse=True)[1]
    sizes = np.bincount(indices, shares)
    if len(sizes) < 2 or not squares.any():
        return np.ones(len(squares))
    ranks = (sizes.cumsum() - sizes / 2)[indices] - 0.5
    # The mean absolute residual resists long tails better than the mean square.
    slope, spread, distances = 0.0, shares @ ranks**2, np.sqrt(squares)
    for _ in range(5):
        ratios = distances * np.exp(-slope * ranks)
        scores = (ratios / (shares @ ratios) - 1) * ranks / spread
        slope = np.clip(slope + shares @ scores, -10, 10)
    shrinkage = max(1 - shares @ scores**2 / (count * slope**2 or np.inf), 0.0)
    return np.exp(-shrinkage * slope * ranks)


def _compute_tail_weights(squares: Floats, counts: Ints, dof: float) -> Floats:
    """Return each row's expected precision under Student's t, whose scale is fitted by EM."""
    shares, weights = counts / counts.sum(), np.ones(len(squares))
    floor = max(1e-12 * (shares @ squares), 1e-300)
    for _ in range(20):
        weights = (dof + 1) / (dof + squares / max(shares @ (weights * squares), floor))
    return weights
