"""The adaptive lasso's solution at its chosen penalty, under any family."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.procedure import Status
from sporestats.methods.spore_lasso.adaptive_lasso import AdaptiveLasso
from sporestats.methods.spore_lasso.problem import PolynomialProblem
from sporestats.solvers.irls import Iterate, Loss, build_working_dataset, minimize_loss
from sporestats.solvers.lasso.gram import GramPath
from sporestats.solvers.lasso.problem import LassoSpecification, Penalty
from sporestats.solvers.least_squares import build_basis


class Solution(NamedTuple):
    """`gap` is the relative duality gap of the last least-squares lasso that was solved."""

    equation: Equation
    family: Family
    objective: float
    gap: float
    status: Status


def solve_least_squares_lasso(
    lasso: AdaptiveLasso, alpha: float, family: Family, solver: str = "auto"
) -> Solution:
    path = _solve_with_cvxpy(lasso, alpha) if solver == "cvxpy" else lasso.solve(np.array([alpha]))
    coefficients, total = path.coefficients[0], lasso.matrix.total
    objective = max(total - path.explained[0], 0) / 2 + lasso.penalty.evaluate(alpha, coefficients)
    gap, status = float(path.compute_gaps(total)[0]), Status.from_flag(path.converged)
    return Solution(lasso.build_equation(coefficients), family, float(objective), gap, status)


def solve_by_scoring(
    lasso: AdaptiveLasso,
    alpha: float,
    problem: PolynomialProblem,
    starts: list[Equation],
    solver: str,
    family: Family,
) -> Solution:
    """Minimise half the mean deviance on `problem`'s rows plus the penalty, over `starts`' terms.

    Each scoring step is a least-squares lasso. The first is from the best of `starts`.
    """
    lasso, dataset = lasso.restrict_to(starts[0]), problem.dataset
    bounds = family.compute_linear_bounds(dataset.y)
    loss = Loss.from_dataset(dataset, family, bounds)
    values, total_weight = build_basis(lasso.monomials, dataset.x), dataset.total_weights.sum()
    factors = 2 * total_weight * alpha * np.nan_to_num(lasso.raw_penalty_factors, posinf=0)

    def predict(equation: Equation) -> tuple[Floats, Floats]:
        slopes = dict(zip(equation.monomials, equation.coefficients, strict=True))
        vector = np.array([equation.intercept, *(slopes.get(t, 0.0) for t in lasso.monomials)])
        return vector, values @ vector[1:] + vector[0]

    def compute_penalty(iterate: Iterate) -> float:
        return float(factors @ np.abs(iterate.coefficients[1:]))

    def compute_objective(iterate: Iterate) -> float:
        return float((iterate.deviance + compute_penalty(iterate)) / (2 * total_weight))

    def solve_step(iterate: Iterate, solver: str = "auto") -> Solution:
        working = problem.with_working(build_working_dataset(dataset, iterate))
        return solve_least_squares_lasso(lasso.with_problem(working), alpha, family, solver)

    start = min((Iterate(loss, *predict(equation)) for equation in starts), key=compute_objective)
    best, status = minimize_loss(
        start,
        lambda current: predict(solve_step(current).equation),
        compute_penalty,
        tolerance=1e-9,
    )
    last = solve_step(best, solver)
    # A whole step has exact zeros, but with heavy tails it can overshoot even from the optimum.
    whole_step = Iterate(loss, *predict(last.equation))
    if compute_objective(whole_step) <= compute_objective(best) * (1 + 1e-6):
        best = whole_step
    equation = lasso.collect_terms(best.coefficients[0], best.coefficients[1:])
    equation = replace(equation, bounds=bounds)
    return Solution(equation, family, compute_objective(best), last.gap, status & last.status)


def _solve_with_cvxpy(lasso: AdaptiveLasso, alpha: float) -> GramPath:
    from sporestats.solvers.lasso.cvxpy_problem import CvxpyLassoProblem

    problem, matrix, factors = lasso.problem, lasso.matrix, lasso.penalty.factors
    alphas, coefficients, converged = np.array([alpha]), np.zeros((1, len(matrix))), True
    # No gradient exceeds the response's norm, so the other terms are certainly zero.
    terms = np.flatnonzero(np.isfinite(factors))
    if len(terms := terms[alpha * factors[terms] <= np.sqrt(matrix.total)]):
        values = problem.factors.evaluate_products(lasso.products[terms], problem.dataset.x).T
        dataset = problem.dataset.with_predictors(values / matrix.scales[terms])
        specification = LassoSpecification(problem.intercept, standardize=False)
        path = CvxpyLassoProblem(dataset, specification, Penalty(factors[terms])).solve_path(alphas)
        coefficients[:, terms], converged = path.slopes, path.converged
    gradients = matrix.moment - coefficients @ lasso.gram
    fast_path = lasso.solve(alphas)
    return replace(fast_path, coefficients=coefficients, gradients=gradients, converged=converged)
