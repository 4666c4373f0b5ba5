"""SPORE-FoBa's default search: shortlist terms near the current fit, search those, repeat."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from sporestats.core.dataset import Dataset
from sporestats.core.terms import Monomial, format_label, quote_ambiguous_name
from sporestats.methods.stepwise import forward_backward as steps
from sporestats.methods.stepwise.forward_backward import Objective, TermLimits
from sporestats.methods.stepwise.priors import build_prior
from sporestats.methods.stepwise.search import Search, SearchResult
from sporestats.solvers.polynomial.candidates import Candidates, Product, ResidualFit
from sporestats.solvers.polynomial.factors import Factors, sort_monomials
from sporestats.solvers.polynomial.shortlist import build_shortlist, find_bundles
from sporestats.solvers.posterior.rounds import PILOT_SIZE
from sporestats.solvers.subset import SHORTLIST_SIZE, Subset

# Limit by default, besides one term for each level of a factor: longer equations are not read.
_DEFAULT_MAX_TERMS = 60
# Limit on `max_terms` and on `keep`, since a round takes time cubic in the number of terms.
MAX_TERMS = 300


@dataclass(eq=False)
class PolynomialSearch(Search):
    factors: Factors
    _shortlists: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def draft_terms(self, working: Dataset, start: SearchResult | None) -> SearchResult:
        candidates, hints = Candidates(self.factors, working, self.layout.intercept), []
        if self.criteria.criterion and not start and working.observation_count > 2 * PILOT_SIZE:
            hints = self.select_terms(working.sample_systematically(PILOT_SIZE), None).keys
        fit, objective = self.fit_products(candidates, start, hints)
        if hints:
            fit = steps.explore(fit, objective, [list(map(fit.pool.keys.index, hints))])
        return SearchResult.from_subset(*self._run_rounds(candidates, fit, objective, False))

    def select_terms(self, working: Dataset, start: SearchResult | None) -> SearchResult:
        """Restart only once for the same rows: new weights merely adjust the result."""
        start, count = start or self.draft_terms(working, None), working.observation_count
        if start.explored_count == count:
            result = self.draft_terms(working, start)
            return replace(result, explored_count=count, limit_cost=start.limit_cost)
        candidates, limit_cost = Candidates(self.factors, working, self.layout.intercept), 0.0
        fit, objective = self._run_rounds(candidates, *self.fit_products(candidates, start), True)
        limit = self.criteria.max_terms
        while limit and objective.limits.count_free_terms(fit) == limit:
            # Some terms are only found from a larger fit, which is then cut back to the limit.
            relaxed = self.with_criteria(max_terms=limit + 2 * steps.LOOKAHEAD_STEPS)
            larger = relaxed.draft_terms(working, SearchResult.from_subset(fit, objective))
            trial, rescored = self.build_neighborhood(working, larger)
            limit_cost = objective.score(fit) - rescored.score(trial)
            trial = steps.descend(steps.enforce_term_limit(trial, rescored), rescored, set())
            if rescored.score(trial) > objective.score(fit) - objective.compute_tolerance(fit):
                break
            rescored = replace(rescored, best_scores=objective.best_scores)
            fit, objective = self._run_rounds(candidates, trial, rescored, True)
        result = SearchResult.from_subset(fit, objective)
        return replace(result, explored_count=count, limit_cost=limit_cost)

    def build_neighborhood(self, working: Dataset, start: SearchResult) -> tuple[Subset, Objective]:
        candidates = Candidates(self.factors, working, self.layout.intercept)
        return self._expand_pool(candidates, self.fit_products(candidates, start)[0], False)[:2]

    def to_monomials(self, keys: Sequence[Any]) -> list[Monomial]:
        return sort_monomials(map(self.factors.to_monomial, keys))

    def format_label(self, key: Any) -> str:
        monomial = self.factors.to_monomial(key)
        names = {j: quote_ambiguous_name(self.layout.column_names[j]) for j, *_ in monomial}
        return format_label(monomial, names)

    @property
    def max_terms(self) -> int:
        default = _DEFAULT_MAX_TERMS + int(self.layout.is_factor[self.layout.term_of_column].sum())
        return min(
            default if self.criteria.max_terms is None else self.criteria.max_terms, MAX_TERMS
        )

    @cached_property
    def _kept(self) -> list[Product]:
        return self.factors.list_kept_products(self.layout)

    def _run_rounds(
        self, candidates: Candidates, fit: Subset, objective: Objective, restart: bool
    ) -> tuple[Subset, Objective]:
        """Descend in a new pool around the fit, for as long as that lowers the score."""
        fit, target = steps.enforce_term_limit(fit, objective), np.inf
        scores = objective.best_scores
        while (score := objective.score(fit)) < target:
            target = score - objective.compute_tolerance(fit)
            fit, objective, bundles = self._expand_pool(candidates, fit, restart)
            objective = replace(objective, best_scores=scores)
            if restart:
                fit = steps.explore(fit, objective, bundles)
            else:
                fit = steps.descend(fit, objective, set())
        return fit, objective

    def _expand_pool(
        self, candidates: Candidates, fit: Subset, with_bundles: bool
    ) -> tuple[Subset, Objective, list[list[int]]]:
        """Return the same fit in a pool of its neighbouring terms, and that pool's bundles."""
        active, working = fit.keys, candidates.dataset
        noise = max(self.criteria.estimate_noise(fit.rss, working), fit.pool.rss_floor)
        # A draft ends with a shortlist that changes nothing, and the restarts begin there.
        if (key := (working, *active)) not in self._shortlists:
            count = SHORTLIST_SIZE * min(2 + len(active) // 10, 4)
            count //= 4 if working.observation_count > 2 * PILOT_SIZE else 1
            projection = ResidualFit.from_products(candidates, active)
            shortlist = build_shortlist(candidates, active, projection, noise, count)
            self._shortlists = {key: (projection.residual, shortlist)}
        residual, shortlist = self._shortlists[key]
        bundles = find_bundles(candidates, active, residual, noise) if with_bundles else []
        parts = chain(shortlist, *map(candidates.list_divisors, active), *bundles)
        fit, objective = self.fit_products(candidates, fit, parts)
        return fit, objective, [list(map(fit.pool.keys.index, bundle)) for bundle in bundles]

    def fit_products(
        self,
        candidates: Candidates,
        start: Subset | SearchResult | None,
        others: Iterable[Product] = (),
    ) -> tuple[Subset, Objective]:
        """Return the fit of `start` in a pool with `others`, and the objective on that pool."""
        criteria, kept, working = self.criteria, self._kept, candidates.dataset
        active, history = ([*kept, *start.keys], start.steps) if start else (kept, ())
        keys = list(dict.fromkeys([*active, *others]))
        fit = Subset.from_terms(candidates.build_pool(keys), range(len(set(active))), history)
        limit = self.max_terms
        products, n = self.factors.stack_products(keys), working.effective_count
        if criteria.criterion:
            # Near saturation a criterion decreases without bound, whatever the terms.
            dof = n - len(kept)
            limit = max(int(min(limit, dof / 2, dof - candidates.intercept - 1)), 0)
        limits = TermLimits(frozenset(range(len(kept))), limit, len(working) - candidates.intercept)
        prior = build_prior(self.factors, products, n, criteria.criterion, criteria.epsilon)
        return fit, Objective(prior, limits, criteria.build_misfit(working))
