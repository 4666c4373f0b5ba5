"""Stepwise selection by evidence: a term stays while its gain exceeds the prior's penalty."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Flags, Floats
from sporestats.core.kernels import KERNELS
from sporestats.methods.dosk.data import (
    ENTRY_RATES,
    MAX_ITERATIONS,
    MAX_TRIAL_COUNT,
    Hyperparameters,
)
from sporestats.methods.dosk.evidence import COARSE_TOLERANCE, Posterior
from sporestats.methods.dosk.newton import (
    MAX_GAIN_RATIO,
    MIN_DAMPING,
    NewtonResult,
    add_damping,
    evaluate_step,
    maximize_evidence,
)
from sporestats.methods.dosk.prior import Prior
from sporestats.solvers.interactions import find_strongest_pairs


def select_terms(start: Posterior, prior: Prior) -> NewtonResult:
    """Add and drop terms until neither lowers the score."""
    best = drop_terms(maximize_evidence(start, prior), prior)
    for _ in range(MAX_ITERATIONS):
        added = add_terms(best.posterior, prior)
        extended = drop_terms(added, prior) if added else None
        if not extended or extended.score > best.score - COARSE_TOLERANCE:
            break
        best = extended
    return best


def drop_terms(best: NewtonResult, prior: Prior) -> NewtonResult:
    """Drop terms one at a time, since each of several correlated ones looks dispensable."""
    is_required = prior.kept.copy()
    while np.isfinite(best.score):
        start = current = best.posterior
        borderline = []
        # The Wald statistic only understates a term, so one with a large value needs no refit.
        wald = 0.5 / _compute_covariance(start, prior).diagonal()[: len(start.parameters.support)]
        order = np.argsort(wald)[: np.count_nonzero(wald < 2 * prior.term_penalty)]
        for term in start.parameters.support[order]:
            if is_required[term]:
                continue
            trial = _remove_term(current, term, prior, compensate=current is start)
            increase = prior.compute_score(trial) - prior.compute_score(current)
            if increase < 0:
                current = trial
            elif current is start and increase > MAX_GAIN_RATIO * prior.term_penalty:
                is_required[term] = True
            elif current is start:
                borderline.append(trial)
                borderline = [min(borderline, key=prior.compute_score)]
        if current is not start:
            best = maximize_evidence(current, prior)
            continue
        refit = maximize_evidence(borderline[0], prior, best.score) if borderline else best
        if not refit.score < best.score:
            break
        best = refit
    return best


def add_terms(posterior: Posterior, prior: Prior) -> NewtonResult | None:
    """Refit with the first proposed terms that raise the evidence, if there are any."""
    if not np.isfinite(posterior.loss):
        return None
    for proposal in _propose_entries(posterior, prior):
        best = posterior
        for parameters in map(prior.clip_parameters, proposal):
            trial = posterior.evidence.compute_posterior(parameters, posterior)
            if trial.loss < best.loss:
                best = trial
            elif best is not posterior:
                break
        if best is not posterior:
            return maximize_evidence(best, prior)
    return None


def _propose_entries(posterior: Posterior, prior: Prior) -> Iterator[Iterator[Hyperparameters]]:
    """Yield, for each set of entering terms, hyperparameters with descending rates for them."""
    parameters, candidates = posterior.parameters, prior.upper.rates > 0

    def add_rates(rates: Floats) -> Iterator[Hyperparameters]:
        return (replace(parameters, rates=parameters.rates + k * rates) for k in ENTRY_RATES)

    gains, rates = posterior.test_entries(candidates, parameters.kernel.pairing)
    # The test understates the gain and the rate of a nearly linear term by about half.
    if (entering := _find_leading_terms(gains, prior.term_penalty / 2)).any():
        yield add_rates(2 * entering * rates / ENTRY_RATES[0])
    if parameters.kernel is KERNELS["linear"]:
        return
    # At rate 0 a smooth kernel detects only trends, and every kernel one term at a time.
    if parameters.kernel.pairing == "squared":
        gains = posterior.test_entries(candidates, "absolute")[0]
        if (entering := _find_leading_terms(gains, prior.term_penalty / 1.5)).any():
            yield add_rates(entering / prior.sizes)
    if (entering := _find_interacting_terms(posterior, prior) & (parameters.rates == 0)).any():
        yield add_rates(entering / prior.sizes)


def _find_interacting_terms(posterior: Posterior, prior: Prior) -> Flags:
    """Flag the two terms whose cosines' product best explains the residuals, if significantly."""
    cosines, terms = posterior.evidence.cosines
    residuals = np.concatenate([smoother.alpha for smoother in posterior.smoothers])
    first, second, statistics = find_strongest_pairs(cosines, residuals, np.ones(len(cosines)), 1)
    is_strong = statistics > 4 * (prior.term_penalty + np.log(len(terms) / len(prior.kept)))
    return np.isin(np.arange(len(prior.kept)), terms[np.r_[first[is_strong], second[is_strong]]])


def _find_leading_terms(gains: Floats, min_gain: float) -> Flags:
    cutoff = np.sort(gains)[-MAX_TRIAL_COUNT:][0]
    return (gains >= cutoff) & (gains > max(gains.max() / MAX_GAIN_RATIO, min_gain))


def _compute_covariance(posterior: Posterior, prior: Prior) -> Floats:
    return np.linalg.inv(add_damping(prior.expand_score(posterior)[1], 2 * MIN_DAMPING))


def _remove_term(posterior: Posterior, term: int, prior: Prior, compensate: bool) -> Posterior:
    """With `compensate`, the other hyperparameters take their conditional means without `term`."""
    parameters = posterior.parameters
    index, step = np.searchsorted(parameters.support, term), np.zeros(len(parameters.values))
    if compensate:
        covariances = _compute_covariance(posterior, prior)[index]
        step = np.log1p(np.clip(-covariances / covariances[index], -0.5, 2))
    step[index] = -np.inf
    return evaluate_step(posterior, prior, step)
