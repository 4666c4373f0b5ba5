"""Fits whose kept terms have the coefficients that their tests estimate.

A selector omits or shrinks a confounder whose effect a kept treatment can absorb, which biases the
treatment's coefficient. Its test controls for every column, or for those of double selection.
"""

from dataclasses import dataclass, replace

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.errors import NotEstimable
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit, Procedure
from sporestats.core.terms import Factor
from sporestats.diagnostics.controls import find_treatments, fit_double_selection
from sporestats.diagnostics.inference import (
    get_equation,
    prefers_full_regression,
    require_regression,
)
from sporestats.diagnostics.neighborhood import Neighborhood
from sporestats.diagnostics.regression import merge_observations
from sporestats.solvers.least_squares import solve_least_squares


@dataclass(frozen=True, eq=False)
class AdjustedProcedure:
    """Fixes the treatments at their estimates. If one has none, `procedure` runs unchanged."""

    procedure: Procedure
    layout: Layout
    families: tuple[Family, ...]
    is_polynomial: bool

    def __call__(self, dataset: Dataset) -> Fit:
        if not np.ptp(dataset.subtract_offset()):
            return self.procedure(dataset)
        # An offset cannot stand for a polynomial's factor, or precede a choice within the family.
        family = self.families[0]
        is_bounded = family.link == "identity" and family.response_bounds[0] == 0
        is_fixed = not (len(self.families) > 1 or family.has_nuisance_parameters or is_bounded)
        fit = None if is_fixed and not self.is_polynomial else self.procedure(dataset)
        try:
            estimates = self._estimate_treatments(dataset, fit)
            if fit:
                fit = self._shift_coefficients(dataset, fit, estimates)
        except NotEstimable:
            return fit or self.procedure(dataset)
        fit = fit or self._fit_with_offset(dataset, estimates)
        penalties, facts = {"adjust_kept": True}, {"Terms in keep": "adjusted"}
        return replace(fit, penalties={**fit.penalties, **penalties}, facts={**fit.facts, **facts})

    def _estimate_treatments(self, dataset: Dataset, fit: Fit | None) -> Floats:
        layout, family = self.layout, fit.family if fit else self.families[0]
        dataset, treatments = merge_observations(dataset, family), find_treatments(layout)
        if fit and self.is_polynomial:
            terms = Neighborhood.from_equation(get_equation(fit), dataset, family, layout)
            regression, indices = terms.fit_kept_terms()
            indices = indices[layout.kept_columns.searchsorted(treatments)]
        elif prefers_full_regression(dataset, family):
            regression = require_regression(dataset, family, layout.intercept)
            indices = layout.intercept + treatments
        else:
            arguments = dataset, family, layout.intercept, treatments, layout.kept_columns
            regression, columns = fit_double_selection(*arguments)
            indices = layout.intercept + columns.searchsorted(treatments)
        if np.isnan(estimates := regression.coefficients[indices]).any():
            raise NotEstimable("The other columns determine a treatment.")
        return estimates

    def _fit_with_offset(self, dataset: Dataset, estimates: Floats) -> Fit:
        """Select and fit the other terms, given the treatments' effect."""
        treatments, x = find_treatments(self.layout), dataset.x.copy()
        offset = x[:, treatments] @ estimates + (0 if dataset.offset is None else dataset.offset)
        x[:, treatments] = 0
        fit = self.procedure(replace(dataset.with_predictors(x), offset=offset))
        equation, slopes = get_equation(fit), np.zeros(x.shape[1])
        slopes[equation.columns], slopes[treatments] = equation.coefficients, estimates
        bounds = equation.bounds
        if np.isfinite(bounds).any():
            bounds = fit.family.compute_linear_bounds(dataset.y)
        equation = replace(equation.from_slopes(equation.intercept, slopes), bounds=bounds)
        return replace(fit, predictor=equation, df=fit.df + np.count_nonzero(estimates))

    def _shift_coefficients(self, dataset: Dataset, fit: Fit, estimates: Floats) -> Fit:
        """Move the other coefficients so that the fitted values change the least."""
        equation, mean = get_equation(fit), fit.predict(dataset)
        positions = {term: j for j, term in enumerate(equation.monomials)}
        fixed = [positions.get((Factor(j),), -1) for j in find_treatments(self.layout).tolist()]
        if -1 in fixed:
            raise NotEstimable("The fit dropped a treatment, which its other terms determine.")
        basis, coefficients = (
            equation.build_basis(dataset.x[:, equation.columns]),
            equation.coefficients.copy(),
        )
        free = np.setdiff1d(np.arange(len(coefficients)), fixed)
        change = basis[:, fixed] @ (estimates - coefficients[fixed])
        weights = dataset.total_weights * fit.family.compute_working_weights(mean, mean)
        level, slopes = solve_least_squares(basis[:, free], change, weights, self.layout.intercept)
        coefficients[free], coefficients[fixed] = coefficients[free] - slopes, estimates
        equation = replace(
            equation, intercept=equation.intercept - level, coefficients=coefficients
        )
        return replace(fit, predictor=equation)
