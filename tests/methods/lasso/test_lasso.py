"""`Lasso` at a given penalty: closed forms, options, the path and the cvxpy problem."""

import pickle
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.linear_model import ElasticNet

import sporestats as ss
from sporestats.core.errors import OptionError

REFERENCES = Path(__file__).parents[2] / "references"
SQUARE = pd.DataFrame({"a": [-1, -1, 1, 1], "b": [-1, 1, -1, 1]}).eval("y = 100 + 3 * a + 0.5 * b")
parametrize_solver = pytest.mark.parametrize("solver", ["auto", "cvxpy"])


def make_data(n=60, p=6, seed=0):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) * np.geomspace(0.1, 10, p) + 3
    return x, x[:, :3] / x[:, :3].std(axis=0) @ [2, -2, 1] + rng.normal(size=n)


@parametrize_solver
@pytest.mark.parametrize(
    ("data", "options", "penalty", "expected"),
    [
        (SQUARE, {}, {"alpha": 1}, [100, 2, 0]),
        (SQUARE * [0.001, 1000, 1], {}, {"alpha": 1}, [100, 2000, 0]),
        (SQUARE * [1, 1, 1e-9], {}, {"alpha": 1e-9}, [1e-7, 2e-9, 0]),
        (SQUARE, {}, {"alpha": 1, "L1_wt": 0.5}, [100, 5 / 3, 0]),
        (SQUARE, {}, {"alpha": 1, "L1_wt": 0}, [100, 1.5, 0.25]),
        (SQUARE, {"penalty_factors": {"a": 0}}, {"alpha": 0.2}, [100, 3, 0.3]),
        (SQUARE, {"penalty_factors": {"a": np.inf}}, {"alpha": 0.2}, [100, 0, 0.3]),
        (SQUARE, {"keep": ["b"]}, {"alpha": 5}, [100, 0, 0.5]),
        (SQUARE, {}, {"alpha": 1, "refit": True}, [100, 3, 0]),
        (SQUARE, {"adaptive": True}, {"alpha": 0.3}, [100, 2.9, 0]),
        (SQUARE, {}, {"alpha": 3.5}, [100, 0, 0]),
    ],
)
def test_orthogonal_columns(solver, data, options, penalty, expected):
    fit = ss.lasso("y ~ a + b", data, **options).fit(solver=solver, **penalty)
    assert_allclose(fit.params, expected, rtol=1e-6, atol=0)
    assert fit.converged and fit.optimality < 1e-9


@parametrize_solver
def test_no_intercept_and_no_scaling(solver):
    x = [[0, 0, 1], [2, -2, -2], [2, 2, -1], [-1, 2, 0]]
    model = ss.Lasso([-2, 3, -2, -1], x, intercept=False, standardize=False)
    assert_allclose(
        model.fit(alpha=0.25, solver=solver).params, [-1 / 3, -14 / 17, -91 / 102], 1e-7
    )


@parametrize_solver
def test_integer_weights_equal_repeated_rows(solver):
    weighted = ss.lasso("y ~ .", SQUARE, weights=[2, 1, 1, 1], standardize=False)
    repeated = ss.lasso("y ~ .", SQUARE.iloc[[0, 0, 1, 2, 3]], standardize=False)
    for model in weighted, repeated:
        assert_allclose(model.fit(alpha=0.25, solver=solver).params[1:], [2.776786, 0.276786], 2e-6)


@parametrize_solver
@pytest.mark.parametrize("reference", "abc")
def test_a_factor_is_penalised_whole(solver, reference):
    data = {"g": list("abc") * 2, "y": [0, 0, 6] * 2}
    fit = ss.lasso(f"y ~ C(g, Treatment('{reference}'))", data).fit(alpha=1, solver=solver)
    assert_allclose(fit.fittedvalues[:3], [1, 1, 4], rtol=1e-7)


def test_whole_terms_enter_together_and_ignore_the_order_of_levels():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.choice(list("abcd"), 200), "h": rng.choice(list("uvw"), 200)})
    data = data.assign(x=rng.normal(size=200), z=rng.normal(size=200))
    data["y"] = 2 * (data.g == "b") * (1 + data.x) + np.sin(2 * data.x) + rng.normal(size=200)
    formula = "y ~ g * h + g:z + bs(x, df=5)"
    model = ss.lasso(formula, data)
    layout, active = model.design.layout, (model.path() != 0).to_numpy()[:, 1:]
    for term in range(len(layout.term_names)):
        assert set(active[:, layout.term_of_column == term].mean(axis=1)) == {0, 1}
    renamed = ss.lasso(formula, data.replace({"g": {"a": "z"}, "h": {"u": "x"}}))
    assert_allclose(renamed.fit().fittedvalues, model.fit().fittedvalues, atol=1e-7)
    by_column = ss.lasso("y ~ g", data, whole_terms=False).fit(alpha=0.3)
    assert by_column.selected_terms == ["g[T.b]"]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_tuning_ignores_the_reference_when_a_fold_lacks_a_level(family):
    rng = np.random.default_rng(1)
    g = np.array(["a", *rng.choice(list("bcd"), 59)])
    data = pd.DataFrame({"g": g, "y": rng.poisson(2 + 5 * (g == "c"))})
    models = [ss.lasso("y ~ g", d, family=family) for d in (data, data.replace({"a": "z"}))]
    assert_allclose(*(model.fit().tuning.score for model in models), rtol=1e-5)


@pytest.mark.parametrize(("n", "p"), [(60, 6), (20, 400)])
def test_matches_scikit_learn(n, p):
    x, y = make_data(n, p)
    actual = ss.Lasso(y, x, standardize=False).fit(alpha=0.1, L1_wt=0.7).params
    reference = ElasticNet(0.1, l1_ratio=0.7, tol=1e-14, max_iter=10**6).fit(x, y)
    assert_allclose(actual, [reference.intercept_, *reference.coef_], atol=1e-7)


@pytest.mark.parametrize(
    ("key", "expected"),
    list(pd.read_csv(REFERENCES / "glmnet_fits.csv").groupby(["family", "case"])),
)
def test_matches_glmnet(key, expected):
    (family, case), data = key, pd.read_csv(REFERENCES / "glmnet_data.csv")
    x = data.filter(like="x")
    options = {
        "weighted": {"weights": data.w, "offset": data.o},
        "unscaled": {"standardize": False},
        "no_intercept": {"intercept": False},
        "factors": {"penalty_factors": dict(zip(x, [0, 2, 1, 1, 0.5, 1.5, 1, 1], strict=True))},
    }
    model = ss.Lasso(data[family], x, family=family, **options.get(case, {}))
    path = model.path(expected.alpha, L1_wt=0.5 if case == "elastic" else 1)
    assert_allclose(path, expected[path.columns], rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(path == 0, expected[path.columns] == 0)


def test_the_diabetes_columns_enter_in_the_published_order():
    x, y = load_diabetes(return_X_y=True)
    active = ss.Lasso(y, x).path(np.geomspace(46, 0.01, 1000)).to_numpy()[:, 1:] != 0
    assert list(np.argsort(active.argmax(axis=0)) + 1) == [3, 9, 4, 7, 2, 10, 5, 8, 6, 1]


def test_the_path_starts_empty_and_takes_penalties_in_any_order():
    model = ss.Lasso(*make_data()[::-1])
    path = model.path()
    assert path.shape == (100, 7) and path.columns[0] == "Intercept"
    assert not path.iloc[0, 1:].any() and path.iloc[1, 1:].any()
    for alpha, row in model.path([0.1, 1, 0, 0.5]).iterrows():
        assert_allclose(row, model.fit(alpha=alpha).params, rtol=1e-9)


@pytest.mark.parametrize("option", ["keep", "alpha", "refit"])
def test_an_unpenalised_fit_has_the_precision_of_qr(option):
    t = np.arange(21.0)
    x = t[:, None] ** np.arange(1, 6)
    model = ss.Lasso(1 + x.sum(axis=1), x, keep=[f"x{j}" for j in range(1, 6)] * (option == "keep"))
    options = {"keep": {}, "alpha": {"alpha": 0}, "refit": {"alpha": 1e-6, "refit": True}}
    assert_allclose(model.fit(**options[option]).params, 1, rtol=1e-8)


def test_a_large_mean_loses_no_precision():
    x, y = make_data()
    near, far = (ss.Lasso(y + shift, x + shift).fit(alpha=0.1).params[1:] for shift in (0, 1e7))
    assert_allclose(far, near, rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ a + b + copy + flat", "y ~ a + b + copy + flat + g"])
def test_duplicate_and_constant_columns_are_not_selected(formula):
    x, y = make_data()
    data = {"a": x[:, 0], "b": x[:, 1], "copy": x[:, 0], "flat": [0.1] * 60, "g": list("uvw") * 20}
    path = ss.lasso(formula, data | {"y": y}).path()
    assert path["a"].any() and not path[["copy", "flat"]].any(axis=None)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_cvxpy_problem_has_the_objective_of_the_fit(family):
    x, y = make_data()
    model = ss.Lasso(np.round(np.abs(y)), x, family=family, penalty_factors={"x5": np.inf})
    problem = model.problem(1.0, L1_wt=0.8)
    assert problem.is_dpp()
    for alpha in 0.3, 0.03:
        problem.param_dict["alpha"].value, fit = alpha, model.fit(alpha=alpha, L1_wt=0.8)
        assert problem.solve(cp.CLARABEL) == pytest.approx(fit.objective, rel=1e-6)
        assert_allclose(problem.var_dict["params"].value, fit.params, atol=2e-3)


def test_constraints_are_in_the_units_of_the_data():
    x, y = make_data()
    fit = ss.Lasso(y, x).fit(
        alpha=0.2,
        constraints=lambda b: [b["x2"] >= 0, b["x4"] + b["x6"] == 1, b["Intercept"] <= -99],
    )
    b0, b = cp.Variable(), cp.Variable(6)
    cost = cp.sum_squares(y - b0 - x @ b) / 120 + 0.2 * x.std(axis=0) @ cp.abs(b)
    best = cp.Problem(cp.Minimize(cost), [b[1] >= 0, b[3] + b[5] == 1, b0 <= -99]).solve(
        cp.CLARABEL
    )
    assert fit.objective == pytest.approx(best, rel=1e-7) and fit.optimality < 1e-8
    assert_allclose(fit.params, [b0.value, *b.value], atol=1e-4)
    assert list(fit.params[1:] == 0) == list(np.abs(b.value) < 1e-6)


def test_tuning_respects_constraints_and_the_fit_pickles():
    x, y = make_data(40, 3)
    model, lower_bound = ss.Lasso(y, x), 0
    fit = model.fit(constraints=lambda b: b[["x1", "x2", "x3"]] >= lower_bound, cv=3)
    assert fit.params["x2"] == 0 and fit.params["x1"] > 0
    assert fit.tuning.score.min() > 1.5 * model.fit(cv=3).tuning.score.min()
    lower_bound = 1e6
    procedure = pickle.loads(pickle.dumps(fit._training.procedure))
    assert procedure(model.design.dataset).objective == pytest.approx(fit.objective)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"penalty_factors": {"c": 1}}, {}, "'c', which is not a term"),
        ({"penalty_factors": {"a": -1}}, {}, "at least 0"),
        ({"penalty_factors": [1, 2]}, {}, "maps terms"),
        ({"penalty_factors": {"a": 2}, "keep": ["a"]}, {}, "is in keep"),
        ({"family": "tweedie"}, {}, "'poisson'"),
        ({"family": "gamma", "link": "identity"}, {}, "'log'"),
        ({"family": sm.families.Binomial(sm.families.links.Probit())}, {}, "logit"),
        ({}, {"alpha": -1}, "alpha"),
        ({}, {"L1_wt": 2}, "from 0 to 1"),
        ({}, {"select": "evidence"}, "'cv1se'"),
        ({}, {"solver": "scs"}, "'cvxpy'"),
        ({}, {"constraints": [1]}, "must be a function"),
        ({}, {"constraints": lambda b: [b["c"] >= 0]}, "not a term"),
        ({}, {"constraints": lambda b: [b["a"] ** 2 >= 1]}, "convex"),
        ({}, {"constraints": lambda b: [cp.FiniteSet(b["a"], [0, 1])]}, "mixed-integer"),
        ({}, {"constraints": lambda b: [b["a"] == cp.Variable(integer=True)]}, "mixed-integer"),
        ({}, {"constraints": lambda b: [b["a"] >= 0], "refit": True}, "undo"),
    ],
)
def test_invalid_options_raise_errors(options, call, message):
    with pytest.raises(OptionError, match=message):
        ss.lasso("y ~ .", SQUARE, **options).fit(**call)


def test_infeasible_requests_raise_errors():
    model = ss.lasso("y ~ .", SQUARE)
    with pytest.raises(ss.SporestatsError, match="infeasible"):
        model.fit(alpha=1, constraints=lambda b: [b["a"] >= 1, b["a"] <= 0])
    with pytest.raises(OptionError, match="alphas"):
        model.path([1, -1])
    rows = np.arange(200)
    data = {"y": rows, "g": [f"g{i % 50}" for i in rows], "h": [f"h{i // 4}" for i in rows]}
    with pytest.raises(ss.LimitError, match="whole_terms=False"):
        ss.lasso("y ~ g * h", data)


def test_a_constraint_may_name_a_column_that_is_constant_in_a_fold():
    x, y = make_data(30, 3)
    model = ss.Lasso(y, np.column_stack([x, np.arange(30) == 0]))
    fit = model.fit(constraints=lambda b: [b["x4"] >= 20], cv=2)
    assert fit.params["x4"] == pytest.approx(20)


def test_a_whole_term_can_be_constrained():
    data = {"g": list("abc") * 10, "y": [3, 0, 6] * 10}
    fit = ss.lasso("y ~ g", data).fit(alpha=1e-6, constraints=lambda b: [b["g"] >= 0])
    assert_allclose(fit.params, [1.5, 0, 4.5], atol=1e-4)
