"""Exact likelihood for binary and count responses, whose working problem can mislead a search.

Its score statistics overstate a term that rests on a few rare events, and its Wald statistics
vanish for a term that separates the response.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from sporestats.core.arrays import Floats, find_largest
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.procedure import Status
from sporestats.methods.stepwise import forward_backward as steps
from sporestats.methods.stepwise.search import Search, SearchResult
from sporestats.solvers.irls import build_working_dataset
from sporestats.solvers.least_squares import fit_equation
from sporestats.solvers.reweighting import SelectionFit, evaluate_equation, maximize_likelihood
from sporestats.solvers.subset import Subset


@dataclass(frozen=True)
class _ExactObjective(steps.Objective):
    """The working problem only ranks the moves, and the best of them are refitted."""

    refit: Callable[[frozenset[object]], tuple[float, Equation, Status]] = field(kw_only=True)
    shift: float = field(kw_only=True)

    def score(self, fit: Subset) -> float:
        rss = self.refit(frozenset(fit.keys))[0] + self.shift
        return (self.misfit(rss) if self.misfit else rss) + self.prior.compute_penalty(fit.terms)

    def score_moves(self, fit: Subset) -> tuple[Floats, Floats]:
        estimates, scores = super().score_moves(fit), []
        moves = (lambda i: fit.drop(fit.terms[i]), lambda i: steps.apply_move(fit, i))
        for estimate, move in zip(estimates, moves, strict=True):
            scores.append(exact := np.full(estimate.shape, np.inf))
            for index in find_largest(-estimate.ravel(), 2 * steps.LOOKAHEAD_STEPS).tolist():
                if np.isfinite(estimate.flat[index]):
                    exact.flat[index] = self.score(move(index))
        return scores[0], scores[1]


def refine_selection(fit: SelectionFit, dataset: Dataset, search: Search) -> SelectionFit:
    """Descend by likelihood ratios from the terms of `fit`, until they repeat."""
    dataset = replace(fit.select_inliers(dataset), design_effect=fit.working.design_effect)
    family, equation, result = fit.family, fit.equation, fit.selection.state
    intercept = search.layout.intercept

    @cache
    def refit(keys: frozenset[object]) -> tuple[float, Equation, Status]:
        start = fit_equation(search.to_monomials(list(keys)), working, intercept)
        equation, status = maximize_likelihood(start, dataset, family, intercept)
        return evaluate_equation(equation, dataset, family).deviance, equation, status

    visited = set()
    while (keys := frozenset(result.keys)) not in visited:
        visited.add(keys)
        working = build_working_dataset(dataset, evaluate_equation(equation, dataset, family))
        subset, objective = search.build_neighborhood(working, result)
        # Deviances are shifted to Pearson's statistic, which measures any overdispersion.
        exact = _ExactObjective(**vars(objective), refit=refit, shift=subset.rss - refit(keys)[0])
        subset = steps.descend(subset, exact, set())
        refined = SearchResult.from_subset(subset, exact)
        result = replace(refined, scores=refined.scores | result.scores)
        _, equation, status = refit(frozenset(result.keys))
    selection = replace(fit.selection, state=result)
    return replace(fit, selection=selection, equation=equation, status=status)
