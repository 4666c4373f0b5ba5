"""Ridge regression on a lasso problem's columns: the adaptive lasso's first step."""

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.solvers.lasso.gram_problem import GramProblem
from sporestats.solvers.lasso.limits import RANK_TOLERANCE, ROUNDING_ERROR
from sporestats.solvers.lasso.problem import Problem

# Prior on the ridge relative to the mean eigenvalue: log-uniform, from none to total shrinkage.
_RELATIVE_RIDGES = np.geomspace(RANK_TOLERANCE, 1e3, 53)[:, None]


def fit_ridge(problem: Problem, columns: Ints) -> Floats:
    """Return standardised coefficients for `columns`, at the ridge of most marginal likelihood.

    Unless the loss is squared error, they are those of one scoring step from the null model.
    """
    eigenvalues, vectors = np.linalg.eigh(problem.compute_gram(columns))
    is_positive = eigenvalues > 5 * ROUNDING_ERROR * eigenvalues.max(initial=0.0)
    if not is_positive.any() or problem.null_deviance <= 0:
        return np.zeros(len(columns))
    eigenvalues, vectors = eigenvalues[is_positive], vectors[:, is_positive]
    dof = problem.observation_count - problem.specification.intercept
    total = problem.null_deviance
    if not isinstance(problem, GramProblem):
        roots = np.sqrt(problem.loss.weights)
        residuals = problem.null_fit.scores / roots / problem.curvature
        total = float(residuals @ residuals)
        if len(vectors) < len(columns):  # The Gram matrix is that of the rows.
            projections = residuals @ vectors
            ridge = _estimate_ridge(eigenvalues, projections**2 * eigenvalues, total, dof)
            dual = vectors @ (projections / (eigenvalues + ridge))
            return problem.columns.multiply_transpose((dual * roots)[None])[0, columns]
    projections = problem.empty_gradient[columns] / problem.curvature @ vectors
    ridge = _estimate_ridge(eigenvalues, projections**2, total, dof)
    return vectors @ (projections / (eigenvalues + ridge))


def _estimate_ridge(eigenvalues: Floats, squares: Floats, total: float, dof: int) -> float:
    ridges = _RELATIVE_RIDGES * eigenvalues.mean()
    residual = total - (squares / (eigenvalues + ridges)).sum(axis=1)
    misfit = dof * np.log(np.maximum(residual, 5 * ROUNDING_ERROR * total))
    return float(ridges[(misfit + np.log1p(eigenvalues / ridges).sum(axis=1)).argmin(), 0])
