"""Degenerate but valid data gets the right fit from every model."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.datasets import longley

import sporestats as ss
from tests.contract.models import (
    FOBA,
    LASSO,
    SPORE_FOBA,
    SPORE_LASSO,
    assert_same_fit,
    every_model,
    get_summary_text,
    parametrize_models,
    simulate_frame,
)

DATA = simulate_frame()
SQUARE = pd.DataFrame({"a": [-1.0, -1, 1, 1], "b": [-1.0, 1, -1, 1]}).eval("y = 100 + 3*a + b/2")
PLOTS = ["plot_fit", "plot_coefficients", "plot_effects"]


@pytest.mark.parametrize("solver", ["auto", "cvxpy"])
@pytest.mark.parametrize(
    ("data", "options", "penalties", "expected"),
    [
        (SQUARE, {}, {"alpha": 1}, [100, 2, 0]),
        (SQUARE * [1e-3, 1e3, 1], {}, {"alpha": 1}, [100, 2000, 0]),
        (SQUARE, {}, {"alpha": 1, "L1_wt": 0.5}, [100, 5 / 3, 0]),
        (SQUARE, {"penalty_factors": {"a": 0}}, {"alpha": 0.2}, [100, 3, 0.3]),
        (
            pd.DataFrame(
                [[0, 0, 1, -2], [2, -2, -2, 3], [2, 2, -1, -2], [-1, 2, 0, -1]], columns=[*"abcy"]
            ),
            {"intercept": False, "standardize": False},
            {"alpha": 0.25},
            [-1 / 3, -14 / 17, -91 / 102],
        ),
    ],
    ids=["plain", "units", "elastic net", "free term", "no intercept"],
)
def test_lassos_with_closed_forms(data, options, penalties, expected, solver):
    res = ss.lasso("y ~ .", data, **options).fit(solver=solver, **penalties)
    np.testing.assert_allclose(res.params, expected, rtol=1e-6)


def test_a_lasso_weight_is_a_repeated_row():
    res = ss.lasso("y ~ .", SQUARE, weights=[2, 1, 1, 1], standardize=False).fit(alpha=0.25)
    np.testing.assert_allclose(res.params[["a", "b"]], [2.776786, 0.276786], atol=1e-6)


@pytest.mark.parametrize("reference", "abc")
def test_a_factors_lasso_is_the_same_for_any_reference(reference):
    data = pd.DataFrame({"g": [*"abcabc"], "y": [0, 0, 6] * 2})
    res = ss.lasso(f"y ~ C(g, Treatment({reference!r}))", data).fit(alpha=1)
    np.testing.assert_allclose(res.fittedvalues, [1, 1, 4] * 2)


def test_a_penalty_factor_needs_a_term():
    with pytest.raises(ss.SporestatsError, match="'z'"):
        ss.lasso("y ~ .", SQUARE, penalty_factors={"z": 0})


@parametrize_models(SPORE_LASSO, SPORE_FOBA)
def test_a_parabola_far_from_zero(case):
    years = np.arange(1990, 2021)
    assert case.fit_default("y ~ t", {"t": years, "y": (years - 2005) ** 2}).rsquared > 0.9999


@every_model
def test_a_default_fit_finds_the_true_variables(case):
    res = case.fit_default("y ~ .", DATA)
    assert {"a", "b", "g"} <= set(res.selected_variables) and res.rsquared > 0.98


@every_model
def test_one_predictor(case):
    assert case.fit_default("y ~ a", DATA).selected_variables == ["a"]


@every_model
def test_copies_and_constants_are_named(case):
    res = case.fit_default("y ~ .", DATA.assign(twin=DATA.a, level=7.0, lone="x"))
    assert res.rsquared > 0.98 and not {"level", "lone"} & set(res.selected_variables)
    assert "'twin' is a copy of 'a'" in get_summary_text(res)
    assert "Constant on the rows in use: 'level', 'lone[x]'" in get_summary_text(res)


@every_model
def test_a_constant_response_selects_nothing_and_says_so(case):
    res = case.fit_default("y ~ .", DATA.assign(y=100.0))
    assert res.selected_variables == [] and "0 of 4" in get_summary_text(res, diagnostics=None)
    np.testing.assert_allclose(res.predict(DATA.assign(a=1e6)), 100, rtol=1e-14)
    assert len(res.predict(DATA[[]])) == len(DATA)
    for plot in PLOTS:
        assert getattr(res, plot)().axes


@every_model
def test_a_zero_weight_fold_and_a_level_in_one_fold(case):
    folds = np.arange(48) % 4
    data = DATA.assign(g=DATA.g.mask(DATA.index == 1, "rare"))
    res = case.cls.from_formula("y ~ .", data, weights=1.0 * (folds > 0)).fit(cv=folds)
    assert res.nobs == 36 and 0 < res.cv_error < DATA.y.std()


@every_model
def test_weights_are_matched_by_index(case):
    weights = DATA.b.rename("weight")
    shuffled = case.fit_at_penalties("y ~ .", DATA, weights=weights.sample(frac=1, random_state=0))
    assert_same_fit(shuffled, case.fit_at_penalties("y ~ .", DATA, weights=weights.to_numpy()))


def test_a_kernel_on_repeated_and_close_rows():
    x = np.linspace(0, 1e-3, 60).repeat(2)
    data = pd.DataFrame({"x": x, "y": np.sin(3000 * x)})
    exact, sketched = (
        ss.dosk("y ~ x", data, kernel="gaussian", **options).fit()
        for options in ({"sketch": None}, {"sketch": "uniform", "sketch_size": 500})
    )
    assert exact.rsquared > 0.999
    assert_same_fit(sketched, exact)


@parametrize_models(LASSO, FOBA)
def test_kept_terms_are_as_exact_as_a_qr_solve(case):
    # NIST's certified coefficients for the Longley data, and a quintic whose are all 1.
    certified = [-3482258.63459582, 15.0618722713733, -0.0358191792925910, -2.02022980381683]
    certified += [-1.03322686717359, -0.0511041056535807, 1829.15146461355]
    economy, powers = longley.load_pandas(), np.arange(21.0)[:, None] ** np.arange(1, 6)
    problems = [(economy.endog, economy.exog, certified), (1 + powers.sum(axis=1), powers, [1] * 6)]
    for y, x, truth in problems:
        q, r = np.linalg.qr(np.column_stack([np.ones(len(y)), x]))
        allowed = np.abs(np.linalg.solve(r, q.T @ y) / truth - 1).max()
        names = list(getattr(x, "columns", [f"x{j}" for j in range(1, 6)]))
        np.testing.assert_allclose(
            case.cls(y, x, keep=names).fit().params, truth, rtol=10 * allowed
        )


@every_model
def test_five_rows_give_a_small_model_and_the_reason_for_each_gap(case):
    res = case.fit_default("y ~ a + b + c", DATA[:5])
    assert res.df_resid > 0 and np.isfinite(res.predict(DATA)).all()
    text = get_summary_text(res, diagnostics=True)
    assert "nan" not in text.lower().split()
    if case.name != "DOSK" and res.pvalues.isna().all():
        assert "too few" in text


@every_model
def test_repeating_each_row_changes_little(case):
    data = simulate_frame(40).assign(y=lambda d: d.y + np.random.default_rng(1).normal(0, 0.5, 40))
    repeated = data.loc[data.index.repeat(5)]
    repeated = repeated.assign(y=repeated.y + np.random.default_rng(2).normal(0, 0.01, 200))
    once, five_times = (case.cls.from_formula("y ~ .", d).fit(cv=5) for d in (data, repeated))
    assert len(set(once.selected_terms) ^ set(five_times.selected_terms)) <= 1
    grouped = case.cls.from_formula("y ~ .", repeated, groups=np.arange(200) // 5).fit(cv=5)
    assert grouped.cv_error == pytest.approx(once.cv_error, rel=0.15)


@parametrize_models(SPORE_LASSO, SPORE_FOBA)
def test_a_column_that_is_a_product_is_preferred_to_the_product(case):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(1, 9, (120, 2)), columns=["machines", "cores"])
    data["slots"] = data.machines * data.cores
    data["y"] = 5 + 2 * data.slots + rng.normal(0, 0.5, 120)
    assert case.fit_default("y ~ .", data).selected_terms == ["slots"]


@every_model
def test_an_outlier_is_named_and_selects_no_term(case):
    data = simulate_frame(80).assign(spike=np.random.default_rng(1).normal(0, 0.01, 80))
    data.loc[17, ["y", "spike"]] = 300, 0.025
    res = case.fit_default("y ~ .", data)
    assert "spike" not in res.selected_variables and "Row 17" in get_summary_text(res)
    if case in (SPORE_LASSO, SPORE_FOBA):
        assert abs(res.resid.drop(17).mean()) < res.resid.drop(17).std() / 4
        return
    is_weighted = "variance_slope" in res.penalties.get("start", ())
    tolerance = 0.05 * res.resid.abs().max() / len(res.resid) if is_weighted else 1e-6
    assert abs(res.resid.mean()) < tolerance, "the outlier still counts in the coefficients"


@parametrize_models(FOBA, SPORE_LASSO, SPORE_FOBA)
def test_a_skewed_response_over_five_orders_of_magnitude(case):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.lognormal(0, 1.5, (400, 6)), columns=[*"abcdef"])
    data = x.assign(y=x.a * np.sqrt(x.b) * rng.lognormal(0, 1, 400))
    train, test = data[:200], data[200:]
    predicted = case.fit_default("y ~ .", train, loss="relative").predict(test)
    assert np.isfinite(predicted).all() and (predicted > 0).all()
    errors = [np.abs(np.log(p / test.y)).mean() for p in (predicted, train.y.mean())]
    assert errors[0] < errors[1]
