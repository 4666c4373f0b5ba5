"""Algorithm 1 of the SPORE supplement: FoBa over one feature's terms at a time."""

from dataclasses import replace
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from sporestats.core.dataset import Dataset
from sporestats.core.errors import LimitError
from sporestats.methods.stepwise.forward_backward import Objective, apply_threshold_rule
from sporestats.methods.stepwise.polynomial import PolynomialSearch
from sporestats.methods.stepwise.search import SearchResult
from sporestats.solvers.polynomial.candidates import Candidates, Product
from sporestats.solvers.subset import Subset

# Limits on one feature's terms and on their values, which are stored: 400 MB at most.
_MAX_CANDIDATES, _MAX_VALUES = 20_000, 50_000_000


class Sweep(PolynomialSearch):
    def select_terms(self, working: Dataset, start: SearchResult | None) -> SearchResult:
        """Without a given `epsilon`, halve it until two scores near the noise level are worse."""
        criteria = self.criteria
        candidates = Candidates(self.factors, working, self.layout.intercept)
        if criteria.epsilon is not None:
            return SearchResult.from_subset(*self._sweep(candidates, criteria.epsilon))
        epsilon, best_score, failure_count = candidates.build_pool([]).null_rss, np.inf, 0
        scores: dict[int, float] = {}
        while failure_count < 2:
            fit, objective = self._sweep(candidates, epsilon)
            objective = replace(objective, best_scores=scores)
            score, noise = objective.record_score(fit), criteria.estimate_noise(fit.rss, working)
            if score < best_score - objective.compute_tolerance(fit):
                best_score, best, failure_count = score, SearchResult.from_subset(fit, objective), 0
            elif score > best_score + objective.compute_tolerance(fit) and epsilon < 30 * noise:
                failure_count += 1
            if (epsilon := min(epsilon, fit.rss) / 2) <= max(noise, fit.pool.rss_floor):
                break
        return best

    draft_terms = select_terms

    def _sweep(self, candidates: Candidates, epsilon: float) -> tuple[Subset, Objective]:
        fit, objective = self.fit_products(candidates, None)
        column, selected = self.factors.column, set(self.layout.kept_columns.tolist())
        gain_stack: list[float] = []
        previous_rss = np.inf
        # The listing subtracts in the opposite order, and so would stop after one sweep.
        while previous_rss - fit.rss > max(epsilon, fit.pool.rss_floor):
            previous_rss = fit.rss
            for feature in np.unique(column[1:]).tolist():
                active = list(dict.fromkeys([*self._kept, *fit.keys]))
                keys = list(dict.fromkeys(active + self._list_terms(feature, selected, candidates)))
                fit = Subset.from_terms(candidates.build_pool(keys), range(len(active)), fit.steps)
                has_feature = (column[self.factors.stack_products(keys)] == feature).any(axis=1)
                fit = apply_threshold_rule(fit, epsilon, objective.limits, gain_stack, has_feature)
                if has_feature[fit.terms].any():
                    selected.add(feature)
        return self.fit_products(candidates, fit, fit.pool.keys)

    def _list_terms(
        self, feature: int, selected: set[int], candidates: Candidates
    ) -> list[Product]:
        """Return the products of the feature and of `selected` ones, simplest first."""
        factors = self.factors
        own = np.flatnonzero(factors.column == feature)
        others = [0, *np.flatnonzero(np.isin(factors.column, [feature, *selected])).tolist()]
        count = len(own) * comb(len(others) + factors.degree - 2, factors.degree - 1)
        if count > _MAX_CANDIDATES or count * min(len(candidates.dataset), 8 * count) > _MAX_VALUES:
            raise LimitError(
                f"At degree {factors.degree} a sweep holds {count:,} terms at once; the limits are "
                f"{_MAX_CANDIDATES:,} terms and {_MAX_VALUES:,} values. Lower degree, raise "
                "epsilon, or use search='best', which has no such limit."
            )
        cofactors = combinations_with_replacement(others, factors.degree - 1)
        parents = self.factors.stack_products((0, *rest) for rest in cofactors)
        products = factors.combine_products(parents, own)
        distinct = np.unique(products[factors.are_admissible(products)], axis=0)
        return list(map(tuple, distinct.tolist()))
