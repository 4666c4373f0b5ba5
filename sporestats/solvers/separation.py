"""A finite fit where the terms separate some outcomes, so that the likelihood has no maximum."""

from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.procedure import Status
from sporestats.solvers.irls import SCORING_TOLERANCE
from sporestats.solvers.least_squares import build_basis
from sporestats.solvers.reweighting import evaluate_equation, maximize_likelihood

SEPARATION_NOTE = (
    "The terms separate some outcomes perfectly, so the likelihood has no maximum. Half an "
    "observation is added against the separated rows, which keeps the coefficients finite."
)


def correct_separation(
    equation: Equation, dataset: Dataset, family: Family, intercept: bool
) -> tuple[Equation, Status] | None:
    """Refit with half an observation spread over the separated rows at each response bound.

    Returns None if the other rows determine every coefficient, so that the maximum exists.
    """
    errors = np.abs(dataset.y - evaluate_equation(equation, dataset, family).mean)
    low, high = ((dataset.y == b) & (errors**2 < SCORING_TOLERANCE) for b in family.response_bounds)
    if not (low | high).any():
        return None
    values = np.column_stack([np.ones(len(dataset)), build_basis(equation.monomials, dataset.x)])
    values = (values / np.abs(values).max(axis=0))[:, int(not intercept) :]
    if not values.size or _compute_rank(values[~(low | high)]) == _compute_rank(values):
        return None
    low_count, high_count = (dataset.total_weights[rows].sum() + 1 for rows in (low, high))
    corrected = replace(dataset, y=dataset.y + (low / low_count - high / high_count) / 2)
    start = replace(equation, intercept=0.0, coefficients=0 * equation.coefficients)
    return maximize_likelihood(start, corrected, family, intercept)


def _compute_rank(values: Floats) -> int:
    return int(np.linalg.matrix_rank(values)) if values.size else 0
