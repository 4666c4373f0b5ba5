"""The last step of a projected equation: its level and kept terms are fitted to the response."""

from dataclasses import replace

import numpy as np

from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.procedure import Fit, Status
from sporestats.core.terms import Factor
from sporestats.solvers.irls import Loss, fit_unpenalized
from sporestats.solvers.polynomial.averaging import Average
from sporestats.solvers.reweighting import SelectionFit, evaluate_equation, maximize_likelihood
from sporestats.solvers.separation import correct_separation

_SEPARATION_NOTE = "The terms separate some outcomes perfectly. The prior keeps the fit finite."


def recalibrate_fit(fit: Fit, average: Average, dataset: Dataset, pilot: SelectionFit) -> Fit:
    """`dataset` includes the `pilot`'s outliers."""
    assert isinstance(fit.predictor, Equation)
    equation, family, status = _recalibrate_equation(fit.predictor, average, dataset, pilot)
    intercept = average.basis.layout.intercept
    is_separated = correct_separation(pilot.equation, dataset, pilot.family, intercept) is not None
    return replace(
        fit,
        predictor=equation,
        family=family,
        status=fit.status & status,
        notes=[_SEPARATION_NOTE] * (is_separated and bool(equation.monomials)),
        outliers=np.flatnonzero(pilot.outliers).tolist(),
    )


def _recalibrate_equation(
    equation: Equation, average: Average, dataset: Dataset, pilot: SelectionFit
) -> tuple[Equation, Family, Status]:
    """Undo the shift that row weights cause under skewed noise."""
    family, layout = average.chain.family, average.basis.layout
    kept = {(Factor(column),) for column in layout.kept_columns.tolist()}
    is_kept = np.array([term in kept for term in equation.monomials], dtype=bool)
    if is_kept.all():
        # Nothing is shrunk, so this is the maximum-likelihood fit under the pilot's link.
        equation, status = maximize_likelihood(equation, dataset, pilot.family, layout.intercept)
        fit = replace(pilot, equation=equation, status=status)
        fit = fit.refit_all_rows(dataset, layout.intercept)
        corrected = correct_separation(fit.equation, dataset, fit.family, layout.intercept)
        equation, status = corrected or (fit.equation, fit.status)
        return equation, fit.family, status
    if family.loss_name == "relative":
        return _center_ratios(equation, average), family, Status.CONVERGED
    iterate = evaluate_equation(equation, dataset, family)
    y = dataset.y
    if family.has_scale:
        # No residual moves the level by more than about one standard error.
        variances = (
            family.compute_variance(iterate.mean) * dataset.row_counts / dataset.total_weights
        )
        limits = np.sqrt(variances * average.chain.posterior.noise.mean() * dataset.effective_count)
        y = np.clip(y, iterate.mean - limits, iterate.mean + limits)
    values = equation.build_basis(dataset.x[:, equation.columns])
    offset = values @ (equation.coefficients * ~is_kept) + (
        0 if dataset.offset is None else dataset.offset
    )
    loss = Loss(family, y, dataset.total_weights, offset)
    start = np.append(equation.intercept, equation.coefficients[is_kept])
    solution, status = fit_unpenalized(values[:, is_kept], loss, layout.intercept, start)
    slopes = equation.coefficients.copy()
    slopes[is_kept] = solution.coefficients[1:]
    return (
        replace(equation, intercept=float(solution.coefficients[0]), coefficients=slopes),
        family,
        status,
    )


def _center_ratios(equation: Equation, average: Average) -> Equation:
    """Scale the predictions so that a typical one is as likely too high as too low."""
    dataset, family = average.dataset, average.chain.family
    ratios = dataset.y / evaluate_equation(equation, dataset, family).mean
    shift = np.average(np.log(ratios), weights=dataset.total_weights * average.weights)
    if family.link == "log":
        return replace(
            equation, intercept=equation.intercept + shift * average.basis.layout.intercept
        )
    level, slopes = equation.intercept * np.exp(shift), equation.coefficients * np.exp(shift)
    return replace(equation, intercept=float(level), coefficients=slopes)
