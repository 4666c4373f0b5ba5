"""A search under a family, stopped by a criterion, a threshold or cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sporestats.core.blas import limit_blas_threads
from sporestats.core.criteria import CV_RULES, RULE_NAMES
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.folds import Folds
from sporestats.core.layout import Layout
from sporestats.core.procedure import CoefficientPath, Fit, Table
from sporestats.methods.stepwise.forward_backward import LOOKAHEAD_STEPS
from sporestats.methods.stepwise.likelihood import refine_selection
from sporestats.methods.stepwise.linear import LinearSearch
from sporestats.methods.stepwise.polynomial import PolynomialSearch
from sporestats.methods.stepwise.search import Search, SearchResult, StoppingCriteria
from sporestats.methods.stepwise.sweep import Sweep
from sporestats.methods.stepwise.tuning import tune_epsilon
from sporestats.solvers.dependence import model_dependence
from sporestats.solvers.least_squares import fit_equation
from sporestats.solvers.polynomial.factors import Factors, TermOptions
from sporestats.solvers.polynomial.projection import STRONG_TERM_GAIN
from sporestats.solvers.reweighting import Reweighting, Selection, SelectionFit
from sporestats.solvers.separation import SEPARATION_NOTE, correct_separation

SEARCHES = {"best": PolynomialSearch, "sweep": Sweep}


@dataclass(frozen=True, eq=False)
class Stepwise:
    """FoBa; or with `term_options`, SPORE-FoBa by the named `search`."""

    layout: Layout
    families: tuple[Family, ...]
    criteria: StoppingCriteria
    folds: Folds
    term_options: TermOptions | None = None
    search: str = "best"

    def __call__(self, dataset: Dataset) -> Fit:
        with limit_blas_threads():
            return self._fit(dataset)

    def _fit(self, dataset: Dataset) -> Fit:
        criteria, layout, search = self.criteria, self.layout, self._build_search(dataset)
        options: dict[str, Any] = {"max_terms": criteria.max_terms, "select": criteria.select}
        tuning: Table = {}
        epsilon = criteria.epsilon
        if epsilon is not None and criteria.select not in CV_RULES:
            fit = _select_terms(dataset, search, self.families)
        else:
            dataset = model_dependence(dataset, layout, self.families[0])
            fit = _select_by_criterion(dataset, search.with_criteria(epsilon=None), self.families)
        if criteria.select in CV_RULES:
            # The criterion's fit settles the link and the outliers, for a given epsilon too.
            inliers = fit.select_inliers(dataset)
            if epsilon is None:
                epsilon, tuning = tune_epsilon(inliers, fit, self._build_search, self.folds)
            if epsilon is not None:
                thresholded = search.with_criteria(epsilon=epsilon)
                selected = _select_terms(inliers, thresholded, [fit.family])
                fit = replace(selected, outliers=fit.outliers)
            if not fit.outliers.any() and len(self.families) == 1:
                del options["select"]
        fit, result = fit.refit_all_rows(dataset, layout.intercept), fit.selection.state
        rule = RULE_NAMES[criteria.select] if tuning else "given epsilon"
        if epsilon is None:
            rule, counts = RULE_NAMES[str(criteria.criterion)], sorted(result.scores)
            tuning = {"max_terms": counts, "score": [result.scores[k] for k in counts]}
            options["max_terms"] = result.free_count

        family, equation, status, notes = fit.family, fit.equation, fit.status, []
        if corrected := correct_separation(equation, dataset, family, layout.intercept):
            (equation, status), notes = corrected, [SEPARATION_NOTE]
        options = {"epsilon": epsilon, **options, "search": self.search}
        defaults = None, criteria.default_select, "best"
        history, path = describe_steps(result, search)
        return Fit(
            equation,
            family,
            df=len(equation.monomials),
            status=status,
            objective=fit.score,
            optimality=result.best_gain,
            penalties={name: value for name, value in options.items() if value not in defaults},
            facts={"Chosen by": rule, "Stopped": result.stop_reason},
            notes=notes,
            tuning=tuning,
            history=history,
            path=path,
            outliers=np.flatnonzero(fit.outliers).tolist(),
        )

    def _build_search(self, dataset: Dataset) -> Search:
        if self.term_options is None:
            return LinearSearch(self.layout, self.criteria)
        factors = Factors.from_dataset(dataset, self.layout, self.term_options)
        return SEARCHES[self.search](self.layout, self.criteria, factors)


def _select_by_criterion(
    dataset: Dataset, search: Search, families: Sequence[Family]
) -> SelectionFit:
    """A limit alters the search's path, so a `max_terms` that barely binds is also left out."""
    fit, limit = _select_terms(dataset, search, families), search.criteria.max_terms
    result = fit.selection.state
    if not limit or result.limit_cost > STRONG_TERM_GAIN:
        return fit
    if result.free_count + LOOKAHEAD_STEPS < limit:
        return fit
    unlimited = _select_terms(dataset, search.with_criteria(max_terms=None), families)
    count, reason = unlimited.selection.state.free_count, unlimited.selection.state.stop_reason
    return unlimited if count == limit or (count < limit and "limit" not in reason) else fit


def run_search(
    search: Search, method: Callable[..., Any], working: Dataset, previous: Selection | None
) -> Selection:
    """With a search and one of its methods bound, this is a `Selector`."""
    is_resumed = search.criteria.epsilon is None
    result = method(working, previous.state if previous and is_resumed else None)
    equation = fit_equation(search.to_monomials(result.keys), working, search.layout.intercept)
    return Selection(equation, result.penalty, result)


def _select_terms(dataset: Dataset, search: Search, families: Sequence[Family]) -> SelectionFit:
    layout, use_criterion = search.layout, search.criteria.epsilon is None
    select, draft = partial(run_search, search, search.select_terms), None
    if use_criterion and type(search) is PolynomialSearch:
        draft = partial(run_search, search, search.draft_terms)
    has_candidates = isinstance(search, PolynomialSearch) or not layout.kept.all()
    is_robust = use_criterion and has_candidates
    reweighting = Reweighting(families, layout.intercept, select, draft, use_criterion, is_robust)
    fit = reweighting.fit(dataset)
    return fit if fit.family.has_scale else refine_selection(fit, dataset, search)


def describe_steps(result: SearchResult, search: Search) -> tuple[Table, CoefficientPath]:
    """Return the history and the path, which shows a term of several columns by their norm."""
    steps = result.steps
    keys = dict.fromkeys(key for step in steps for key in (step.key, *step.column_keys))
    indices = {key: index for index, key in enumerate(keys)}
    labels, table = list(map(search.format_label, keys)), np.zeros((len(steps) + 1, len(keys)))
    for row, step in zip(table[1:], steps, strict=True):
        columns = np.array([indices[key] for key in step.column_keys], dtype=np.intp)
        row[columns] = step.coefficients
        is_block = np.bincount(columns, minlength=len(row)) > 1
        row[is_block] = np.sqrt(np.bincount(columns, step.coefficients**2, len(row))[is_block])
    history: Table = {
        "step": list(range(1, len(table))),
        "action": [step.action for step in steps],
        "term": [labels[indices[step.key]] for step in steps],
        "rss": [float(step.rss) for step in steps],
        "n_terms": [len(set(step.column_keys)) for step in steps],
    }
    axis = np.arange(len(table), dtype=float)
    return history, CoefficientPath("step", axis, labels, table, float(len(steps)))
