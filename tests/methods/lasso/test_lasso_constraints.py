"""`Lasso` through cvxpy, on data in any units."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls

import sporestats as ss

NAMES = ["x1", "x2", "x3", "x4"]
# Each takes the vector of slopes, and the unit that they are in.
CONSTRAINTS = {
    "bounds": lambda b, unit: [b[1] >= 0, b[0] <= 1.5 * unit],
    "sum": lambda b, unit: [cp.sum(b) == unit],
    "l1": lambda b, unit: [cp.norm1(b) <= unit],
    "abs": lambda b, unit: [cp.abs(b[0] - b[2]) <= unit / 10],
    "l2": lambda b, unit: [cp.norm(b) <= unit],
    "squares": lambda b, unit: [cp.sum_squares(b) + cp.square(b[0]) <= unit**2],
    "cone": lambda b, unit: [cp.SOC(b[2], b[:2])],
}


def make_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 4))
    return x @ [2, -1, 1, 0] + rng.normal(size=80), x


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize(("y_unit", "x_unit"), [(1e-8, 1), (1e10, 1), (1, 1e-9)])
def test_constrained_fits_do_not_depend_on_units(name, y_unit, x_unit):
    y, x = make_data()
    params = cp.Variable(5)
    loss = cp.sum_squares(y - params[0] - x @ params[1:]) / 160
    objective = cp.Minimize(loss + 0.05 * x.std(axis=0) @ cp.abs(params[1:]))
    cp.Problem(objective, CONSTRAINTS[name](params[1:], 1)).solve(cp.CLARABEL)
    fit = ss.Lasso(y * y_unit, x * x_unit).fit(
        alpha=0.05 * y_unit, constraints=lambda b: CONSTRAINTS[name](b[NAMES], y_unit / x_unit)
    )
    assert_allclose(fit.params * [1, *[x_unit] * 4] / y_unit, params.value, atol=1e-4)


def test_bounds_hold_exactly_on_columns_of_very_different_scales():
    rng = np.random.default_rng(1)
    x = (rng.normal(size=(60, 12)) + rng.normal(size=(60, 1))) * np.logspace(-6, 9, 12)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    y = z @ np.resize([1, 1, -1], 12) + rng.normal(size=60)
    model = ss.Lasso(y, x)
    fit = model.fit(alpha=0, constraints=lambda b: [b[name] >= 0 for name in model.exog_names[1:]])
    expected = nnls(z, y - y.mean())[0]
    assert 2 < np.count_nonzero(expected) < 10
    assert_allclose(fit.params[1:] * x.std(axis=0), expected, rtol=1e-6, atol=0)


def test_an_infeasible_solution_is_an_error(monkeypatch):
    solve = cp.Problem.solve

    def solve_inaccurately(problem, *args, **options):
        solve(problem, *args, **options)
        for variable in problem.variables():
            variable.value = variable.value + 1e-3

    monkeypatch.setattr(cp.Problem, "solve", solve_inaccurately)
    with pytest.raises(ss.SporestatsError, match="violates the constraints"):
        ss.Lasso(*make_data()).fit(alpha=0.05, constraints=lambda b: [b["x1"] <= 1])


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize("unit", [1e-7, 1e9])
def test_the_problem_is_accurate_with_the_default_solver(loss, unit):
    y, x = make_data()
    model = ss.Lasso(y * unit, x, loss=loss)
    fit, problem = model.fit(alpha=0.1 * unit), model.problem(0.1 * unit)
    assert problem.solve() / fit.objective == pytest.approx(1, rel=1e-5)
    assert problem.status == cp.OPTIMAL and problem.solver_stats.solver_name == cp.CLARABEL
    assert_allclose(problem.var_dict["params"].value / unit, fit.params / unit, atol=1e-5)


def test_the_problem_can_be_extended_with_constraints():
    model = ss.Lasso(*make_data())
    problem = model.problem(0.1)
    params = problem.var_dict["params"]
    cp.Problem(problem.objective, [*problem.constraints, params[1] <= 1]).solve(cp.CLARABEL)
    expected = model.fit(alpha=0.1, constraints=lambda b: [b["x1"] <= 1]).params
    assert_allclose(params.value, expected, atol=1e-5)
