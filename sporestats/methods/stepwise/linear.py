"""FoBa's search over the terms of a formula, each of which enters or leaves whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sporestats.core.arrays import Floats, find_largest
from sporestats.core.criteria import compute_information_criterion
from sporestats.core.dataset import Dataset
from sporestats.core.terms import Factor, Monomial
from sporestats.methods.stepwise import forward_backward as steps
from sporestats.methods.stepwise.forward_backward import Objective, TermLimits
from sporestats.methods.stepwise.priors import AdditivePenalty
from sporestats.methods.stepwise.search import Search, SearchResult
from sporestats.solvers.subset import SHORTLIST_SIZE, Pool, Subset, compress_vectors

# Limit on the columns in a fit, and half of it in a term: each add copies the whole basis.
MAX_FIT_COLUMNS = 1000


@dataclass(eq=False)
class LinearSearch(Search):
    """The threshold rule's state is retained, so that a smaller `epsilon` resumes from it."""

    _last: tuple[Dataset, Subset] | None = None
    _gain_stack: list[float] = field(default_factory=list)

    def select_terms(self, working: Dataset, start: SearchResult | None) -> SearchResult:
        fit, objective = self.build_neighborhood(working, start)
        if (epsilon := self.criteria.epsilon) is None:
            fit = _minimize_objective(fit, objective)
        else:
            self._gain_stack = self._gain_stack if start else []
            fit = steps.apply_threshold_rule(fit, epsilon, objective.limits, self._gain_stack)
        self._last = working, fit
        result = SearchResult.from_subset(fit, objective)
        return replace(result, limit_cost=result.best_gain * working.effective_count)

    def build_neighborhood(
        self, working: Dataset, start: SearchResult | None
    ) -> tuple[Subset, Objective]:
        layout, criteria = self.layout, self.criteria
        kept = np.flatnonzero(layout.kept).tolist()
        fit = self._last[1] if self._last and self._last[0] is working else None
        if not (fit and start and start.steps is fit.steps):
            pool = fit.pool if fit else self._build_pool(working)
            fit = Subset.from_terms(pool, *((start.keys, start.steps) if start else (kept, ())))
        max_terms = MAX_FIT_COLUMNS if criteria.max_terms is None else criteria.max_terms
        limits = TermLimits(frozenset(kept), max_terms, MAX_FIT_COLUMNS)
        if (name := criteria.criterion) is None:
            prior = AdditivePenalty.from_terms(~layout.kept * np.float64(criteria.epsilon))
            return fit, Objective(prior, limits, None)

        n, p, zero = working.effective_count, int((~layout.kept).sum()), np.zeros(1)
        ranks = np.ones(len(layout.kept))
        for terms, rows in fit.pool.blocks:
            ranks[terms] = fit.pool.vectors[rows].any(axis=2).sum(axis=1)
        # Near saturation a criterion decreases without bound, whatever the terms.
        dof = max(n - ranks[kept].sum(), 0)
        columns = max(dof - layout.intercept - 1, 0)
        if criteria.max_terms is None:
            columns = min(columns, dof / (2 if p < dof else max(np.log(p + 1), 2)))
        limits = replace(limits, max_columns=min(int(ranks[kept].sum() + columns), MAX_FIT_COLUMNS))
        by_term = compute_information_criterion(name, zero, np.maximum(ranks, 1), n, zero, p)
        by_term += 1e-6 * np.argsort(np.argsort(np.array(layout.term_names, dtype=str))) / (p + 1)
        counts = np.maximum(np.arange(len(ranks) + 2.0) - len(kept), 0)
        by_count = compute_information_criterion(name, 0 * counts, zero, n, counts, p)
        misfit = criteria.build_misfit(working)
        return fit, Objective(AdditivePenalty(by_term, by_count), limits, misfit)

    def to_monomials(self, keys: Sequence[Any]) -> list[Monomial]:
        columns = np.flatnonzero(np.isin(self.layout.term_of_column, keys))
        return [(Factor(column),) for column in columns.tolist()]

    def format_label(self, key: Any) -> str:
        return self.layout.term_names[key]

    def _build_pool(self, working: Dataset) -> Pool:
        def build_block(rows: slice) -> Floats:
            values = np.empty((working.x.shape[1] + 2, len(working.y[rows])))
            values[0], values[1:-1], values[-1] = 1, working.x[rows].T, working.y[rows]
            if working.weights is not None:
                values *= np.sqrt(working.weights[rows])
            return values

        vectors = compress_vectors(build_block, *working.x.shape)
        keys = range(len(self.layout.kept))
        return Pool.from_rows(vectors, self.layout.intercept, self.layout.term_starts, keys)


def _minimize_objective(fit: Subset, objective: Objective) -> Subset:
    """Search a shortlist of the best adds and exchanges, and renew it until nothing moves."""
    pool, prior, kept = fit.pool, objective.prior, list(objective.limits.kept)
    while len(pool.keys):
        moves = objective.score_moves(fit)[1]
        best = (find_largest(-scores, SHORTLIST_SIZE) for scores in (moves[-1], moves.min(axis=0)))
        terms = np.unique(np.concatenate([*best, fit.terms, kept]).astype(np.intp))
        limits = replace(objective.limits, kept=frozenset(np.searchsorted(terms, kept).tolist()))
        local_prior, indices = replace(prior, by_term=prior.by_term[terms]), terms.searchsorted
        local = replace(objective, prior=local_prior, limits=limits)
        start = fit.move_to_pool(pool.select_terms(terms), indices(fit.column_terms).tolist())
        if (result := steps.descend(start, local, set())) is start:
            result = steps.explore(start, local)
        if result is start:
            break
        fit = result.move_to_pool(pool, terms[list(result.column_terms)].tolist())
    objective.record_score(fit)
    return fit
