"""The coefficients of kept terms in a tuned `Lasso`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import sporestats as ss


def make_data(family="gaussian", n=500, p=5):
    """The dose raises the response, and follows a confounder x0 that lowers it."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x")
    data["dose"] = data.x0 + rng.normal(size=n) / 2
    linear = 0.4 * data.dose - 0.6 * data.x0 + data.x1
    y = rng.normal(linear, 2) if family == "gaussian" else rng.binomial(1, expit(linear))
    return data.assign(y=y)


@pytest.mark.parametrize("family", [sm.families.Gaussian(), sm.families.Binomial()])
def test_a_kept_term_has_its_coefficient_in_the_full_regression(family):
    data = make_data(type(family).__name__.lower())
    model = ss.lasso("y ~ .", data, keep=["dose"], family=family)
    fit, expected = model.fit(), sm.GLM(model.endog, model.exog, family).fit(tol=1e-12).params[-1]
    # A binary response has Firth's correction, as its tests do.
    assert fit.params["dose"] == pytest.approx(expected, rel=0.02)
    assert fit.params["dose"] == pytest.approx(fit.inference().estimate["dose"])
    assert fit.selected_terms == ["x0", "x1", "dose"]
    assert_allclose(model.fit(**fit.penalties).params, fit.params, atol=1e-9)


def test_a_given_alpha_is_the_plain_lasso():
    data = make_data()
    kept = ss.lasso("y ~ .", data, keep=["dose"])
    unpenalized = ss.lasso("y ~ .", data, penalty_factors={"dose": 0})
    assert_allclose(kept.fit(alpha=0.3).params, unpenalized.fit(alpha=0.3).params)
    assert_allclose(kept.fit(adjust_kept=False).params, unpenalized.fit().params)
    assert kept.fit(alpha=0.3).params["dose"] < 0 < kept.fit().params["dose"]


def test_a_column_that_predicts_only_the_kept_term_is_not_selected():
    data = make_data(n=2000).eval("x3 = x3 + dose - x0")
    assert ss.lasso("y ~ .", data, keep=["dose"]).fit().selected_terms == ["x0", "x1", "dose"]


def test_wide_data_use_double_selection():
    data = make_data(n=200, p=300)
    fit = ss.lasso("y ~ .", data, keep=["dose"]).fit()
    oracle = sm.OLS(data.y, sm.add_constant(data[["x0", "x1", "dose"]])).fit()
    assert abs(fit.params["dose"] - oracle.params["dose"]) < oracle.bse["dose"] / 2


def test_a_kept_term_that_other_columns_determine_is_not_adjusted():
    data = make_data().eval("dose = x0 + x2")
    model = ss.lasso("y ~ .", data, keep=["dose"])
    assert_allclose(model.fit().params, model.fit(adjust_kept=False).params)


def test_kept_fixed_effects_within_groups_leave_covariates_selectable():
    data = make_data().assign(unit=np.repeat([f"u{k}" for k in range(50)], 10))
    data["y"] += np.repeat(np.random.default_rng(0).normal(0, 20, 50), 10)
    fit = ss.lasso("y ~ x1 + x2 + unit", data, keep=["unit"], groups="unit").fit()
    assert {"unit", "x1"} <= set(fit.selected_variables) and abs(fit.params["x2"]) < 0.2
