"""DOSK's tests of variables, and the intervals from its posterior."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import sporestats as ss
from tests.methods.dosk.simulation import draw_response, make_table


@pytest.fixture(scope="module")
def correlated():
    """x2 is a noisy copy of the true x0, and g is a factor with an effect."""
    frame = make_table(140, 4, noise=0.5).assign(g=np.tile(list("abcd"), 35))
    frame = frame.assign(x2=frame.x0 + 0.4 * frame.x2, y=frame.y + 2 * (frame.g == "b"))
    return frame, ss.dosk("y ~ .", frame).fit()


def test_only_true_variables_are_significant(correlated):
    pvalues = correlated[1].variable_pvalues
    assert (pvalues[["x0", "x1", "g"]] < 0.01).all() and (pvalues[["x2", "x3"]] > 0.2).all()


def test_a_selected_correlate_is_not_significant(correlated):
    start = {"kernel": "gaussian", "gamma": 1.0, "weights": {"x2": 1, "x1": 0.5}}
    fit = ss.dosk("y ~ .", correlated[0]).fit(select="evidence", start=start, ridge_penalty=1e-3)
    assert fit.importance["x2"] > 0.3 and fit.variable_pvalues["x2"] > 0.2


def test_an_exact_copy_is_not_significant():
    frame = make_table(60, 2).eval("copy = 2 * x0")
    pvalues = ss.dosk("y ~ .", frame, kernel="gaussian").fit().variable_pvalues
    assert pvalues["x0"] == pvalues["copy"] == 1 and pvalues["x1"] < 0.05


def test_tests_and_intervals_survive_saving(correlated, tmp_path):
    frame, fit = correlated
    fit.save(tmp_path / "fit.spore")
    loaded = ss.load(tmp_path / "fit.spore")
    assert "P>F" in str(loaded.summary()) and str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.variable_pvalues, fit.variable_pvalues)
    tables = [each.get_prediction(frame).summary_frame() for each in (loaded, fit)]
    assert_allclose(*(table[["mean_ci_lower", "mean_ci_upper"]] for table in tables))
    assert (tables[0].mean_ci_lower < tables[0].mean_ci_upper).all()


def test_effects_under_the_linear_kernel_match_least_squares():
    frame = make_table(200, 3, noise=1, truth=lambda x: x[:, 0] - x[:, 1])
    effects = ss.dosk("y ~ .", frame, kernel="linear").fit().estimate_effects()
    expected = smf.ols("y ~ x0 + x1 + x2", frame).fit(cov_type="HC3")
    assert_allclose(effects.estimate["x2"], expected.params["x2"], rtol=1e-4)
    assert_allclose(effects.std_err, expected.bse[1:], rtol=0.03)


def test_an_unselected_variable_has_a_band(correlated):
    fit = correlated[1]
    curve, effect = fit.get_partial_dependence("x3"), fit.estimate_effects(["x3"]).iloc[0]
    assert "x3" not in fit.selected_variables and effect.lower < -0.02 < 0.02 < effect.upper
    widths = (curve.upper - curve.lower).to_numpy()
    assert widths[0] > 1.3 * widths.min() > 0


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_intervals_cover_the_mean(family):
    new, shares = make_table(200, 3, seed=99, noise=0), []
    for seed in range(5):
        frame = make_table(120, 3, seed, noise=0)
        frame["y"] = draw_response(family, frame.y.to_numpy() / 3, np.random.default_rng(seed))
        fit = ss.dosk("y ~ .", frame, family=family).fit(cv=2)
        table = fit.get_prediction(new).summary_frame()
        mean = fit.model.family.predict_response(new.y / 3)
        shares.append(mean.between(table.mean_ci_lower, table.mean_ci_upper).mean())
    assert 0.88 < np.mean(shares) < 1
