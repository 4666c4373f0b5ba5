"""Choosing among hypotheses by their marginal likelihood, while the row weights settle."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.solvers.posterior.chain import Chain, evaluate_linear
from sporestats.solvers.posterior.row_weights import compute_row_weights

# Limit on a pilot's observations, which settle most choices before a pass over all rows.
PILOT_SIZE = 5000
# Limits on a round's draws, which only steer the next round, and on the rounds. Two are usual.
_ROUND_DRAW_COUNT, _MAX_ROUNDS = 40, 12
# Tolerance on a round's change in the fitted values, as a share of the noise variance.
_SETTLED_SHARE = 0.25
# Tolerance: a hypothesis this far behind after two rounds does not catch up, and is dropped.
_HOPELESS_LOG_ODDS = 25.0


class Settled(NamedTuple):
    """The most probable chain, and the arguments with which to advance it on all rows."""

    chain: Chain
    linear: Floats
    weights: Floats


def select_chain(
    dataset: Dataset,
    chains: Sequence[Chain],
    pilots: Mapping[str, Equation],
    compute_log_prior: Callable[[Chain, Dataset, Floats], float] | None = None,
) -> Settled:
    """`pilots` has a first fit for each link. The prior may depend on the rows and weights."""
    is_large = dataset.observation_count > 2 * PILOT_SIZE
    sample = dataset.sample_systematically(PILOT_SIZE) if is_large else dataset
    starts = chains
    chains, linear, weights = _settle_chains(sample, chains, pilots)
    compute = compute_log_prior if len(chains) > 1 else None
    priors = [compute(chain, sample, weights) if compute else 0 for chain in chains]
    best = chains[np.argmax(np.add(priors, [chain.posterior.log_evidence for chain in chains]))]
    if not is_large:
        return Settled(best, linear[best.family.link], weights)
    # A term that rests on a few of very many rows is in the start, but perhaps not in the sample.
    start = next(c for c in starts if c.basis is best.basis and c.family == best.family)
    weights = np.ones(len(dataset))
    best = best.add_terms(start.terms)
    best = best.advance(
        dataset, pilots[best.family.link].predict_rows(dataset.x), weights, _ROUND_DRAW_COUNT
    )
    return Settled(
        best, best.predict_linear(dataset.x), compute_row_weights(dataset, best, weights)
    )


def _settle_chains(
    dataset: Dataset, chains: Sequence[Chain], pilots: Mapping[str, Equation]
) -> tuple[list[Chain], dict[str, Floats], Floats]:
    """Chains of one link share a working problem, at first that of the link's pilot."""
    linear = {link: equation.predict_rows(dataset.x) for link, equation in pilots.items()}
    family, weights, noise = chains[0].family, np.ones(len(dataset)), np.inf
    if not family.has_scale:
        # Under separation, the pilot's working weights would hide most of the rows.
        iterate = evaluate_linear(dataset, family, linear[family.link])
        mean = (
            3 * iterate.mean + family.compute_initial_mean(iterate.mean, dataset.total_weights)
        ) / 4
        offset = 0 if dataset.offset is None else dataset.offset
        linear[family.link] = family.apply_link(mean) - offset
    for index in range(_MAX_ROUNDS):
        chains = [
            c.advance(dataset, linear[c.family.link], weights, _ROUND_DRAW_COUNT) for c in chains
        ]
        *others, best = sorted(chains, key=lambda chain: chain.posterior.log_evidence)
        previous = linear[best.family.link]
        floor = best.posterior.log_evidence - _HOPELESS_LOG_ODDS if index else -np.inf
        chains = [c for c in (*others, best) if not c.posterior.log_evidence < floor]
        leaders = {chain.family.link: chain for chain in chains}
        linear |= {link: chain.predict_linear(dataset.x) for link, chain in leaders.items()}
        iterate = evaluate_linear(dataset, best.family, linear[best.family.link])
        change = iterate.working_weights * weights @ (iterate.linear - previous) ** 2
        previous_noise, noise = noise, best.posterior.noise.mean()
        is_settled = index and change <= _SETTLED_SHARE * noise * dataset.effective_count
        if family.loss_name == "relative":
            # Slow runs lose their weight gradually, as the fit leaves them and the noise falls.
            is_settled = is_settled and noise > (1 - _SETTLED_SHARE / 2) * previous_noise
        if is_settled:
            break
        # Weights from one link alone would excuse that link's own errors.
        by_link = [compute_row_weights(dataset, chain, weights) for chain in leaders.values()]
        weights = np.exp(np.log(by_link).mean(axis=0))
    return list(chains), linear, weights
