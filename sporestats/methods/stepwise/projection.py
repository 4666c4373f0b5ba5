"""SPORE-FoBa's default: FoBa picks the few terms that come closest to the posterior mean."""

import numpy as np

from sporestats.core.equation import Equation
from sporestats.methods.stepwise import forward_backward as steps
from sporestats.methods.stepwise.priors import AdditivePenalty
from sporestats.methods.stepwise.search import SearchResult
from sporestats.solvers.polynomial.projection import STRONG_TERM_GAIN, Projection
from sporestats.solvers.subset import Pool, Subset


def project_by_steps(projection: Projection, max_terms: int) -> tuple[Equation, SearchResult]:
    """A `max_terms` that the best equation does not exceed has no effect on the search."""
    average, vectors = projection.average, projection.vectors
    keys, kept = average.chain.terms, range(len(average.basis.kept))
    intercept = average.basis.layout.intercept
    pool = Pool.from_rows(vectors.copy(), intercept, np.arange(len(keys) + 1), keys)
    # An improbable term may only stand in for others, and must gain more.
    by_term = projection.term_penalty * (1 - np.log(average.chain.probabilities + 1e-9) / 2)
    prior, width = AdditivePenalty.from_terms(by_term), len(average.dataset) - intercept
    unlimited, limited = (
        steps.Objective(
            prior, steps.TermLimits(frozenset(kept), limit, width), projection.compute_misfit
        )
        for limit in (len(keys) * projection.has_signal, max_terms)
    )
    fit = steps.explore(Subset.from_terms(pool, kept), unlimited)
    fit = _prune_weak_terms(fit, unlimited, projection.weak_terms_penalty)
    if is_limited := limited.limits.count_free_terms(fit) > max_terms:
        fit = steps.explore(steps.enforce_term_limit(fit, limited), limited)
    result = SearchResult.from_subset(fit, limited if is_limited else unlimited)
    return projection.fit_terms(fit.terms), result


def _prune_weak_terms(fit: Subset, objective: steps.Objective, allowance: float) -> Subset:
    pruned = fit
    while pruned.terms:
        drops = objective.score_moves(pruned)[0]
        if drops.min() >= objective.score(pruned) + STRONG_TERM_GAIN:
            break
        if drops.min() > objective.score(fit) + allowance:
            return fit
        pruned = pruned.drop(pruned.terms[drops.argmin()])
    return pruned
