"""One kernel from the search's candidates: their weighted sum, plus a sparse linear part.

On few rows the evidence cannot tell the kernels apart reliably, although they extrapolate very
differently. And a weak linear effect rarely pays for a rate of its own, so the search gives all
terms a linear part with one variance, and the terms that add little are dropped from it here.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.criteria import compute_log_binomial
from sporestats.core.families import Gaussian
from sporestats.core.kernels import KERNELS, Component, build_kernel
from sporestats.diagnostics.limits import TINY
from sporestats.methods.dosk.coefficients import TUNING_TOLERANCE
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.evidence import COARSE_TOLERANCE, Evidence, Posterior
from sporestats.methods.dosk.smoother import Smoother

# Limit on Jarque and Bera's statistic, which normal noise exceeds about 1% of the time.
_MAX_NORMALITY_STATISTIC = 9.2
# Prior: the deficit in nats that divides a kernel's share by e. It is far above 1, because real
# noise is not normal and the evidence then overstates the differences between kernels.
_TEMPERATURE = 40.0
# Limit on the share, relative to the best kernel's, below which a kernel is left out.
_MIN_SHARE = 0.05
# Prior: the sum of the shares. Rates that are tuned to the rows overstate the signal's variance.
_TOTAL_SHARE = 0.5
# Tolerance: the Wald statistic below which a linear term adds little even if all terms matter.
_MIN_WALD_STATISTIC = 0.3
# Prior: the odds in nats against any term being in the linear part alone.
_MIN_SET_GAIN = 1.0


def combine_kernels(
    data: KernelData, candidates: Sequence[Hyperparameters], scores: Floats
) -> Hyperparameters:
    """Return hyperparameters for `data` without its trend. `candidates` start with the best."""
    best, linear = candidates[0], KERNELS["linear"]
    posterior = Evidence([data]).compute_posterior(best)
    if not posterior.smoothers:
        return replace(best, variances=best.variances[1:])
    shares = np.exp((scores[0] - scores) / _TEMPERATURE)
    shares = np.where(shares > _MIN_SHARE, shares, 0)
    shares, total_share = shares / shares.sum(), _TOTAL_SHARE
    if _has_normal_noise(posterior.smoothers[0]):
        shares, total_share = np.eye(len(shares))[0], 1.0
    trend = data.trend_rates * (shares @ [each.variances[0] for each in candidates])
    parts = [
        Component(each.kernel.name, total_share * share / each.ridge, each.rates)
        for each, share in zip(candidates, shares.tolist(), strict=True)
        if share and each.rates.any()
    ]

    def sum_parts(parts: list[Component]) -> Hyperparameters:
        """The first part is the main kernel, whose amplitude the ridge absorbs."""
        main, *others = parts or [Component(linear.name, 1.0, np.zeros(len(trend)))]
        others = [
            replace(each, amplitude=float(each.amplitude / main.amplitude)) for each in others
        ]
        kernel = build_kernel(main.kernel, others, data.terms)
        return Hyperparameters(kernel, main.rates, 1 / main.amplitude, best.variances[1:])

    is_free = np.any([each.rates > 0 for each in parts], axis=0) | data.kept
    trend *= _select_linear_terms(posterior, sum_parts(parts), trend, is_free)
    if scale := trend.max(initial=0):
        parts.append(Component(linear.name, scale, trend / scale))
    return sum_parts(parts)


def _select_linear_terms(
    posterior: Posterior, others: Hyperparameters, variances: Floats, is_free: Flags
) -> Flags:
    """Drop terms from the linear part while their Wald statistic is below the prior odds' price.

    `others` is the rest of the kernel, and `is_free` flags its terms. `variances` are by term.
    """
    data, mode = posterior.smoothers[0].data, posterior.smoothers[0].solution
    if not (is_included := variances > 0).any():
        return is_included
    working = replace(
        data, y=mode.working_response, weights=mode.working_weights,
        family=Gaussian(), offset=None, has_trend=False,
    )  # fmt: skip
    smoother = Smoother(working, others, TUNING_TOLERANCE, None)
    x = data.x * np.sqrt(variances[data.terms] * others.ridge)
    eigenvalues, vectors = np.linalg.eigh(x.T @ smoother.multiply_precision(x))
    covariance = vectors / (1 + np.maximum(eigenvalues, 0)) @ vectors.T
    mean = covariance @ (smoother.alpha @ x) * np.sqrt(others.ridge / posterior.dispersion)
    is_optional = is_included & ~is_free
    terms, walds, gains = _eliminate_terms(data, mean, covariance, is_optional)
    counts = np.arange(len(terms), 0, -1)
    # The log Bayes factor of each remaining set, less the price of choosing it among its size.
    set_gains = np.cumsum(gains[::-1])[::-1] - compute_log_binomial(len(terms), counts)
    prices = _MIN_WALD_STATISTIC + 2 * np.log(is_included.sum() / (counts + is_free.sum()))
    is_retained = np.logical_or.accumulate((walds > prices) & (gains > -COARSE_TOLERANCE))
    is_included[terms] = is_retained & (set_gains.max(initial=0) > _MIN_SET_GAIN)
    if (is_included & is_optional).any():
        return is_included
    gains = _eliminate_terms(data, mean, covariance, is_included)[2]
    return is_included & (gains.sum() > 0)


def _eliminate_terms(
    data: KernelData, mean: Floats, covariance: Floats, is_candidate: Flags
) -> tuple[Ints, Floats, Floats]:
    """Condition a posterior in place on each candidate being zero, from the weakest.

    Returns the terms in that order, their Wald statistics, and their log Bayes factors under a
    standard normal prior (the Savage-Dickey ratio).
    """
    inputs = [np.flatnonzero(data.terms == term) for term in range(len(is_candidate))]
    is_wide, is_candidate = np.bincount(data.terms) > 1, is_candidate.copy()
    terms, (walds, gains) = [], np.zeros((2, is_candidate.sum()))
    for step in range(len(walds)):
        statistics = data.sum_by_term(mean**2 / np.maximum(covariance.diagonal(), TINY))
        for term in np.flatnonzero(is_candidate & is_wide):
            block = covariance[np.ix_(inputs[term], inputs[term])]
            statistics[term] = mean[inputs[term]] @ np.linalg.solve(block, mean[inputs[term]])
        terms.append(weakest := np.where(is_candidate, statistics, np.inf).argmin())
        rows, walds[step] = covariance[own := inputs[weakest]], statistics[weakest]
        gains[step] = (walds[step] + np.linalg.slogdet(rows[:, own])[1]) / 2
        slopes = np.linalg.solve(rows[:, own], rows).T
        mean -= slopes @ mean[own]
        covariance -= slopes @ rows
        is_candidate[weakest] = False
    return np.array(terms, dtype=np.intp), walds, gains


def _has_normal_noise(smoother: Smoother) -> bool:
    """Apply Jarque and Bera's test to least-squares residuals, unweighted so that it detects skew
    and a changing variance too. Other families pass.
    """
    if not smoother.data.family.is_least_squares:
        return True
    residuals = smoother.data.y - smoother.solution.linear
    residuals /= np.sqrt(np.maximum(1 - smoother.leverages, TINY))
    residuals = (residuals - residuals.mean()) / (residuals.std() or 1)
    moments = np.mean(residuals**3) ** 2 / 6 + (np.mean(residuals**4) - 3) ** 2 / 24
    return bool(len(residuals) * moments < _MAX_NORMALITY_STATISTIC)
