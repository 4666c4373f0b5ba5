import cvxpy as cp
import numpy as np
import pytest

from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.methods.spore_lasso import adaptive_lasso
from sporestats.methods.spore_lasso.adaptive_lasso import AdaptiveLasso
from sporestats.methods.spore_lasso.expansion import expand_factors
from sporestats.methods.spore_lasso.problem import PolynomialProblem
from sporestats.solvers.least_squares import build_basis
from sporestats.solvers.polynomial.factors import Factors, TermOptions


def build_lasso(n, p, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 3, (n, p)) * 10.0 ** np.arange(p)
    y = x[:, 0] ** 2 * x[:, 1] / 10 + x[:, 2] / 50 + 0.2 * rng.normal(size=n)
    dataset = Dataset.from_arrays(x, y, rng.uniform(0.5, 2, n))
    layout = Layout.from_names([f"x{j}" for j in range(p)])
    factors = Factors.from_dataset(dataset, layout, TermOptions.from_options(3, None, x))
    problem = PolynomialProblem.from_dataset(dataset, factors, layout)
    return AdaptiveLasso.from_products(problem, expand_factors(factors, np.arange(1, len(factors))))


@pytest.mark.parametrize("n, p", [(200, 4), (40, 6)])
@pytest.mark.parametrize("alpha", [0.3, 1e-3, 1e-6])
def test_equation_minimises_the_stated_objective(n, p, alpha):
    lasso = build_lasso(n, p)
    dataset, share = lasso.problem.dataset, lasso.problem.dataset.normalized_weights / n
    monomials = [lasso.problem.factors.to_monomial(product) for product in lasso.products]
    terms = build_basis(monomials, dataset.x)
    spread = np.sqrt(share @ (terms - share @ terms) ** 2)
    level, slopes = cp.Variable(), cp.Variable(len(monomials))
    residual = dataset.y - level - terms / spread @ slopes
    cost = share @ cp.square(residual) / 2 + alpha * lasso.penalty.factors @ cp.abs(slopes)
    minimum = cp.Problem(cp.Minimize(cost)).solve(cp.CLARABEL)

    equation = lasso.build_equation(lasso.solve(np.array([alpha])).coefficients[0])
    raw = dict(zip(equation.monomials, equation.coefficients, strict=True))
    level.value = equation.intercept
    slopes.value = spread * [raw.get(monomial, 0.0) for monomial in monomials]
    assert cost.value <= minimum * (1 + 1e-9)
    assert cost.value == pytest.approx(minimum, rel=1e-4)


def test_terms_reduced_on_a_subsample_are_fitted_on_all_rows(monkeypatch):
    whole = build_lasso(4000, 7)
    monkeypatch.setattr(adaptive_lasso, "_MAX_GRAM_MULTIPLICATIONS", 1e6)
    monkeypatch.setattr(adaptive_lasso, "BLOCK_VALUE_COUNT", 1)
    reduced = build_lasso(4000, 7)
    assert reduced.products.tolist() != whole.products.tolist()
    assert reduced.ebic_optimum[1].tolist() == whole.ebic_optimum[1].tolist()
    assert reduced.ebic_optimum[0] == pytest.approx(whole.ebic_optimum[0], abs=1)
