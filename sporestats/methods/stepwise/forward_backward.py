"""Forward and backward steps on a `Subset`: by FoBa's threshold rule, or down an objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sporestats.core.arrays import Flags, Floats, find_largest
from sporestats.methods.stepwise.priors import AdditivePenalty
from sporestats.solvers.subset import Subset

# Limit on consecutive uphill steps. Terms that help only together seldom number more.
LOOKAHEAD_STEPS = 4


@dataclass(frozen=True)
class TermLimits:
    """`kept` terms never leave. At most `max_terms` others join, up to `max_columns` in all."""

    kept: frozenset[int]
    max_terms: int
    max_columns: int

    def count_free_terms(self, fit: Subset) -> int:
        return len(set(fit.terms) - self.kept)

    def find_addable(self, fit: Subset) -> Flags:
        is_small = fit.pool.sizes <= self.max_columns - len(fit.column_terms)
        return is_small & (self.count_free_terms(fit) < self.max_terms)

    def compute_drop_costs(self, fit: Subset) -> Floats:
        return np.where([term in self.kept for term in fit.terms], np.inf, fit.compute_drop_costs())


@dataclass(frozen=True)
class Objective:
    """`misfit(RSS) + penalty(terms)`, with `misfit` None for the RSS itself. Lower is better.

    `best_scores` records the lowest score that a descent visits at each number of free terms.
    """

    prior: AdditivePenalty
    limits: TermLimits
    misfit: Callable[[Any], Any] | None
    best_scores: dict[int, float] = field(default_factory=dict)

    def score(self, fit: Subset) -> float:
        return float(self._compute_misfit(fit.rss, fit) + self.prior.compute_penalty(fit.terms))

    def record_score(self, fit: Subset) -> float:
        score, count = self.score(fit), self.limits.count_free_terms(fit)
        self.best_scores[count] = min(score, self.best_scores.get(count, np.inf))
        return score

    def score_adds(self, fit: Subset) -> Floats:
        scores = self._compute_misfit(self._compute_add_rss(fit), fit)
        scores[fit.terms] = np.inf
        return scores + self.prior.compute_add_penalties(fit.terms)

    def score_moves(self, fit: Subset) -> tuple[Floats, Floats]:
        """Return the score after each move, laid out as by `prior.compute_move_penalties`."""
        drops, others = self.prior.compute_move_penalties(fit.terms)
        costs = self.limits.compute_drop_costs(fit)
        rss = np.concatenate([fit.compute_exchange_rss(), self._compute_add_rss(fit)[None]])
        others += self._compute_misfit(rss, fit)
        others[:-1][np.isinf(costs)] = others[:, fit.terms] = np.inf
        return self._compute_misfit(fit.rss + costs, fit) + drops, others

    def compute_tolerance(self, fit: Subset) -> float:
        return 1e-7 if self.misfit else 1e-12 * fit.rss + fit.pool.rss_floor

    def _compute_add_rss(self, fit: Subset) -> Floats:
        return np.where(self.limits.find_addable(fit), fit.rss - fit.compute_gains(), np.inf)

    def _compute_misfit(self, rss: Any, fit: Subset) -> Any:
        # Fits that are exact to rounding error must tie, so that the prior decides.
        rss = np.maximum(rss, max(fit.pool.rss_floor, 1e-12 * fit.rss))
        return self.misfit(rss) if self.misfit else rss


def apply_threshold_rule(
    fit: Subset, epsilon: float, limits: TermLimits, stack: list[float], allowed: Any = True
) -> Subset:
    """Add the best `allowed` term while it gains more than `epsilon`, and push its gain on `stack`.

    After each add, terms are dropped while that costs at most half the gain on top of the stack.
    """
    while True:
        gains = fit.compute_gains() * (limits.find_addable(fit) & allowed)
        if gains.max(initial=0) <= max(epsilon, fit.pool.rss_floor):
            return fit
        best = int(np.argmax(gains >= gains.max() * (1 - 1e-10)))
        if (larger := fit.add(best)) is fit:
            return fit
        fit = larger
        stack.append(gains[best])
        while stack and (costs := limits.compute_drop_costs(fit)).min() <= stack[-1] / 2:
            fit = fit.drop(fit.terms[costs.argmin()])
            stack.pop()


def apply_move(fit: Subset, move: int) -> Subset:
    """Make the exchange or add with this flat index into the second array of `score_moves`."""
    index, term = divmod(move, len(fit.pool.keys))
    return (fit if index == len(fit.terms) else fit.drop(fit.terms[index])).add(term)


def descend(
    fit: Subset, objective: Objective, visited: set[frozenset[int]], excluded: int | None = None
) -> Subset:
    """Make the best drop, exchange or add, until none helps or the terms are in `visited`."""
    current = objective.record_score(fit)
    while (state := frozenset(fit.terms)) not in visited and len(fit.pool.keys):
        visited.add(state)
        (drops, others), tolerance = objective.score_moves(fit), objective.compute_tolerance(fit)
        if excluded is not None:
            others[:, excluded] = np.inf
        if drops.min(initial=np.inf) < min(current, others[:-1].min(initial=np.inf)) + tolerance:
            moved = fit.drop(fit.terms[drops.argmin()])
        elif others.min() < current - tolerance:
            moved = apply_move(fit, int(others.argmin()))
        else:
            break
        if (score := objective.record_score(moved)) > current + tolerance:
            break
        fit, current = moved, score
    return fit


def explore(fit: Subset, objective: Objective, bundles: Sequence[Sequence[int]] = ()) -> Subset:
    """Descend, and restart uphill: with each bundle, then with greedy adds or else exchanges."""

    def restart(trial: Subset, excluded: int | None = None) -> Subset:
        trial = descend(trial, objective, visited, excluded)
        is_better = objective.score(trial) < objective.score(fit) - objective.compute_tolerance(fit)
        return descend(trial, objective, set()) if is_better else fit

    visited: set[frozenset[int]] = set()
    fit = descend(fit, objective, visited)
    for bundle in bundles:
        trial = fit
        for term in bundle:
            if term not in trial.terms and objective.limits.find_addable(trial)[term]:
                trial = trial.add(term)
        fit = restart(trial)
    trial = fit
    for _ in range(LOOKAHEAD_STEPS + len(fit.terms) // LOOKAHEAD_STEPS):
        if np.isfinite((scores := objective.score_adds(trial)).min(initial=np.inf)):
            trial = trial.add(int(scores.argmin()))
    if trial is not fit or not fit.terms:
        return restart(trial)
    exchanges = objective.score_moves(trial)[1][:-1]
    for index in find_largest(-exchanges.min(axis=1), LOOKAHEAD_STEPS).tolist():
        if np.isfinite(exchanges[index].min()):
            old, new = trial.terms[index], int(exchanges[index].argmin())
            fit = restart(trial.drop(old).add(new), excluded=old)
    return fit


def enforce_term_limit(fit: Subset, objective: Objective) -> Subset:
    """Drop terms down to the limit, and let the others be exchanged after each drop."""
    limits, unrecorded = objective.limits, replace(objective, best_scores={})
    while limits.count_free_terms(fit) > limits.max_terms:
        fit = fit.drop(fit.terms[limits.compute_drop_costs(fit).argmin()])
        fit = descend(fit, unrecorded, set())
    return fit
