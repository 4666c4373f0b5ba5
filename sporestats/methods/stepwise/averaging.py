"""SPORE-FoBa's default procedure: search, average over the posterior, and project its mean."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sporestats.core.blas import limit_blas_threads
from sporestats.core.criteria import RULE_NAMES
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.folds import Folds
from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit
from sporestats.methods.stepwise.polynomial import PolynomialSearch
from sporestats.methods.stepwise.procedure import describe_steps, run_search
from sporestats.methods.stepwise.projection import project_by_steps
from sporestats.methods.stepwise.search import EXACT_FIT, Search, SearchResult, StoppingCriteria
from sporestats.solvers.dependence import model_dependence
from sporestats.solvers.polynomial.averaging import average_polynomials
from sporestats.solvers.polynomial.factors import Factors, TermOptions
from sporestats.solvers.polynomial.projection import Projection
from sporestats.solvers.polynomial.recalibration import recalibrate_fit
from sporestats.solvers.reweighting import Reweighting, evaluate_equation, maximize_likelihood


@dataclass(frozen=True, eq=False)
class Averaging:
    layout: Layout
    families: tuple[Family, ...]
    criteria: StoppingCriteria
    term_options: TermOptions
    folds: Folds

    def __call__(self, dataset: Dataset) -> Fit:
        with limit_blas_threads():
            return self._fit(model_dependence(dataset, self.layout, self.families[0]))

    def _fit(self, dataset: Dataset) -> Fit:
        layout, factors = self.layout, Factors.from_dataset(dataset, self.layout, self.term_options)
        search = PolynomialSearch(layout, self.criteria, factors)
        unlimited = search.with_criteria(max_terms=None)
        select = partial(run_search, unlimited, unlimited.draft_terms)
        pilot = Reweighting(self.families, layout.intercept, select).fit(dataset)
        average = average_polynomials(dataset, layout, factors, pilot)
        projection = Projection.from_average(average)
        equation, result = project_by_steps(projection, search.max_terms)
        fit = _build_fit(
            equation, average.chain.family, result, replace(search, factors=average.basis.rounded)
        )
        fit = recalibrate_fit(
            replace(fit, facts={**fit.facts, "Form": projection.form}), average, dataset, pilot
        )
        exact = pilot.selection.state
        if (
            exact.stop_reason != EXACT_FIT
            or exact.free_count > search.max_terms
            or not fit.family.has_scale
        ):
            return fit
        # A Gram matrix resolves half of the digits, so an exact fit is finished by QR.
        inliers, equation = pilot.select_inliers(dataset), replace(equation, term_bounds=None)
        equation = maximize_likelihood(equation, inliers, fit.family, layout.intercept)[0]
        is_exact = (
            evaluate_equation(equation, inliers, fit.family).deviance <= projection.exact_deviance
        )
        if is_exact and result.free_count <= exact.free_count:
            return replace(fit, predictor=equation, facts={**fit.facts, "Stopped": EXACT_FIT})
        return replace(
            _build_fit(pilot.equation, pilot.family, exact, search), outliers=fit.outliers
        )


def _build_fit(equation: Equation, family: Family, result: SearchResult, search: Search) -> Fit:
    counts, (history, path) = sorted(result.scores), describe_steps(result, search)
    return Fit(
        equation,
        family,
        df=len(equation.monomials),
        objective=min(result.scores.values(), default=np.nan),
        optimality=result.best_gain,
        penalties={"max_terms": result.free_count},
        facts={"Chosen by": RULE_NAMES["evidence"], "Stopped": result.stop_reason},
        tuning={"max_terms": counts, "score": [result.scores[k] for k in counts]},
        history=history,
        path=path,
    )
