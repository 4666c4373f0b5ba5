"""The relaxed lasso, which is the default."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn.linear_model import Lasso

import sporestats as ss


def make_data(family="gaussian", row_count=150, column_count=12, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    data["site"] = rng.choice(list("abc"), row_count)
    linear = data.x0 - 0.7 * data.x1 + 0.5 * data.x2 + (data.site == "b")
    responses = {
        "gaussian": linear + rng.normal(size=row_count),
        "binomial": linear + rng.logistic(size=row_count) > 0,
        "poisson": rng.poisson(np.exp(linear / 2)),
        "gamma": rng.gamma(3, np.exp(linear / 2)),
    }
    return data.assign(y=responses[family])


def test_given_penalties_match_two_fits_of_scikit_learn():
    data = make_data().drop(columns="site")
    x, y = data.drop(columns="y").to_numpy(), data.y.to_numpy()
    is_selected = Lasso(0.3, tol=1e-12).fit(x, y).coef_ != 0
    expected = np.zeros(x.shape[1])
    expected[is_selected] = Lasso(0.02, tol=1e-12).fit(x[:, is_selected], y).coef_
    fit = ss.Lasso(y, x, standardize=False).fit(alpha=0.3, relaxed_alpha=0.02)
    assert_allclose(fit.params[1:], expected, atol=1e-9)


def test_the_default_is_the_projection_of_the_best_fit():
    model = ss.lasso("y ~ . - site", make_data(column_count=30))
    best, default = model.fit(select="cv"), model.fit()
    assert default.penalties["relaxed_alpha"] == best.penalties["alpha"]
    assert 3 <= len(default.selected_terms) < len(best.selected_terms)
    projection = sm.OLS(best.fittedvalues, model.exog[:, default.params != 0]).fit()
    assert_allclose(default.fittedvalues, projection.fittedvalues, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "fit_options"),
    [
        ({"family": "binomial"}, {}),
        ({"family": "poisson"}, {"L1_wt": 0.5}),
        ({"family": "gamma", "adaptive": True}, {}),
        ({"loss": "huber"}, {}),
        ({"keep": ["x5"]}, {}),
        ({"intercept": False, "whole_terms": False}, {"refit": True}),
        ({"freq_weights": np.arange(150) % 2 + 1}, {"solver": "cvxpy"}),
        ({}, {"constraints": lambda b: [b["x0"] + b["x1"] == 0]}),
    ],
)
def test_penalties_reproduce_the_default(options, fit_options):
    model = ss.lasso("y ~ .", make_data(options.get("family", "gaussian")), **options)
    fit = model.fit(cv=4, **fit_options)
    assert {"x0", "x1"} <= set(fit.selected_terms)
    assert fit.converged and fit.penalties["relaxed_alpha"] <= fit.penalties["alpha"]
    assert_allclose(model.fit(**fit_options | fit.penalties).params, fit.params, atol=1e-7)
    if "constraints" in fit_options:
        assert fit.params["x0"] == pytest.approx(-fit.params["x1"])


def test_a_ridge_has_no_terms_to_drop():
    model = ss.lasso("y ~ .", make_data())
    assert_allclose(model.fit(L1_wt=0).params, model.fit(L1_wt=0, select="cv").params, atol=1e-8)


def test_probabilities_are_as_calibrated_as_the_best_fit():
    model = ss.lasso("y ~ .", make_data("binomial", 1000), family="binomial")
    test, slopes = make_data("binomial", 5000, seed=1), {}
    for select in "relaxed", "cv", "cv1se":
        linear = sm.add_constant(logit(model.fit(select=select, cv=5).predict(test)))
        slopes[select] = sm.Logit(test.y, linear).fit(disp=False).params.iloc[1]
    assert slopes["relaxed"] == pytest.approx(slopes["cv"], abs=0.05)
    assert abs(slopes["relaxed"] - 1) < (slopes["cv1se"] - 1) / 2


def test_many_weak_effects_are_not_all_dropped():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 200))
    y = 0.07 * x.sum(axis=1) + rng.normal(size=3000)
    model = ss.Lasso(y[:600], x[:600])
    fits = model.fit(), model.fit(select="cv1se")
    default, one_std_err = (np.std(y[600:] - fit.predict(x[600:])) for fit in fits)
    assert default < 1.02 * one_std_err


@pytest.mark.parametrize(("alpha", "relaxed_alpha"), [(None, 0.1), (0.1, 0.2), (0.1, 0), (1, "a")])
def test_invalid_relaxed_alpha_is_rejected(alpha, relaxed_alpha):
    with pytest.raises(ss.SporestatsError, match="relaxed_alpha"):
        ss.lasso("y ~ .", make_data()).fit(alpha=alpha, relaxed_alpha=relaxed_alpha)
