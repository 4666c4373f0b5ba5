"""The desparsified lasso (Zhang and Zhang, 2014): a test of every column of a wide design.

A sparse regression is corrected by one step along each column's residual in a nodewise lasso on
the other columns. The sparse regression is unpenalised, and its columns are unpenalised in each
nodewise lasso too, so only effects too weak to select can bias an estimate.
"""

from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Floats, find_largest
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.diagnostics.controls import find_treatments, fit_double_selection
from sporestats.diagnostics.limits import RANK_TOLERANCE, STATISTIC_TOLERANCE
from sporestats.diagnostics.regression import Regression
from sporestats.solvers.lasso.gram import build_gram_solver
from sporestats.solvers.lasso.limits import PATH_TOLERANCE
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.subset import normalize_rows

# Limit on the columns in the nodewise lassos, whose time grows with the square of their number.
MAX_NODEWISE_COLUMNS = 1000
# The nodewise penalty over sqrt(log(p) / n). It is low, since a test loses more by the bias of many
# weak effects than by variance.
_PENALTY_RATE = 0.5
# Limit on the scaled lasso's updates of its noise level, which falls to zero for an exact copy.
_MAX_SCALE_UPDATES = 10


def fit_desparsified(dataset: Dataset, family: Family, layout: Layout) -> Regression:
    """Return estimates of the intercept, if any, and of every column.

    A kept column's is that of double selection. `dataset` has been through `merge_observations`.
    """
    start, x = int(layout.intercept), dataset.x
    arguments = dataset, family, layout.intercept, find_treatments(layout), layout.kept_columns
    regression, selected = fit_double_selection(*arguments)
    q, residuals = regression.sandwich.orthonormal, regression.sandwich.residuals
    others = np.setdiff1d(np.arange(x.shape[1]), selected)
    columns = (x[:, others] - start * x[:, others].mean(axis=0)) * regression.root_weights[:, None]
    outside, sizes = columns - q @ (q.T @ columns), np.linalg.norm(columns, axis=0)
    lengths, scales = np.linalg.norm(outside, axis=0), np.linalg.norm(regression.influence, axis=0)
    # The coefficients of each other column on the selected ones, in their standard errors.
    overlaps = (regression.influence / scales).T @ (x[:, others] * regression.root_weights[:, None])
    is_free = lengths > RANK_TOLERANCE * (sizes + np.abs(overlaps[:start]).sum(axis=0))
    leakage = np.abs(overlaps[:, ~is_free & (sizes > 0)]) / sizes[~is_free & (sizes > 0)]
    is_aliased = (leakage > np.sqrt(RANK_TOLERANCE)).any(axis=1)
    others, lengths = others[is_free], lengths[is_free]
    outside, overlaps = outside[:, is_free] / lengths, overlaps[:, is_free] / lengths

    # The columns that are closest to a selected one or to the residual could bias the tests.
    products = np.vstack([overlaps[start:], normalize_rows(residuals[None].copy()) @ outside])
    nodes = np.sort(find_largest(np.fmax.reduce(np.abs(products)), MAX_NODEWISE_COLUMNS))
    vectors = outside[:, nodes]
    gram = vectors.T @ vectors
    rate = _PENALTY_RATE * np.sqrt(np.log(x.shape[1] + 1) / regression.sandwich.residual_dof)
    slopes = [_solve_scaled_lasso(gram, gram[j], rate, [j]) for j in range(len(nodes))]
    outside[:, nodes] -= vectors @ np.reshape(slopes, gram.shape).T
    lengths[nodes] *= np.einsum("ij,ij->j", outside[:, nodes], vectors)

    active = np.append(np.arange(start), start + selected)
    coefficients = np.full(start + x.shape[1], np.nan)
    influence = np.zeros((len(x), len(coefficients)))
    coefficients[active] = np.where(is_aliased, np.nan, regression.coefficients)
    coefficients[start + others] = 0
    influence[:, start + others] = outside * (regression.inverse_curvature / lengths)
    is_candidate = ~np.isin(active, start + layout.kept_columns) & np.isfinite(coefficients[active])
    for k in np.flatnonzero(is_candidate):
        moment = overlaps[k, nodes]
        gamma = _solve_scaled_lasso(gram + np.outer(moment, moment), moment, rate, [])
        influence[:, active[k]] = -scales[k] * (vectors @ gamma) / (1 - moment @ gamma)
    coefficients += residuals @ influence
    influence[:, active] += regression.influence
    variances = np.zeros(len(coefficients))
    variances[active] = regression.selection_variances
    return replace(
        regression, coefficients=coefficients, influence=influence, selection_variances=variances
    )


def _solve_scaled_lasso(gram: Floats, moment: Floats, rate: float, excluded: list[int]) -> Floats:
    """Regress a unit vector so that its residual's correlation with no column exceeds `rate`."""
    if not len(gram):
        return moment
    factors, slopes, scale = np.sqrt(gram.diagonal()), np.zeros(len(gram)), 1.0
    factors[excluded] = np.inf
    solver = build_gram_solver(gram, Penalty(factors), slopes, PATH_TOLERANCE)
    for _ in range(_MAX_SCALE_UPDATES):
        (slopes,), (gradient,) = solver.solve_path(moment, np.array([rate * scale]), len(gram))
        previous, scale = scale, np.sqrt(max(1 - slopes @ (moment + gradient), RANK_TOLERANCE))
        if scale > (1 - STATISTIC_TOLERANCE) * previous:
            break
    return slopes
