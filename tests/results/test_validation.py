"""Out-of-fold predictions, metrics and calibration, against scikit-learn and statsmodels."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn import metrics

import sporestats as ss
from tests.contract.models import every_model, simulate_frame


def simulate_outcomes(row_count=400):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(size=row_count), "b": rng.integers(0, 3, row_count)})
    is_event = rng.logistic(size=row_count) < data.a - data.b / 2
    return data.assign(status=np.where(is_event, "sick", "healthy"), n=1 + data.index % 3)


def test_cv_predictions_are_those_of_refits():
    data = simulate_frame().set_axis(range(100, 148))
    labels = np.arange(48) % 3
    fit = ss.lasso("y ~ .", data).fit(alpha=0.1, cv=labels)
    refit = ss.lasso("y ~ .", data[labels != 1]).fit(alpha=0.1)
    pd.testing.assert_series_equal(
        fit.cv_predictions[labels == 1], refit.predict(data[labels == 1])
    )
    assert fit.cv_metrics["rmse"] == pytest.approx(fit.cv_error)
    expected = metrics.r2_score(data.y, fit.cv_predictions)
    assert fit.cv_metrics["rsquared"] == pytest.approx(expected)


def test_binary_metrics_match_independent_implementations(tmp_path):
    data = simulate_outcomes()
    fit = ss.lasso("status ~ b + a", data[:200], family="binomial", freq_weights="n").fit(
        alpha=0.03
    )
    new = data[200:].assign(a=data.a.round())
    y, risk = 1.0 * (new.status == "sick"), fit.predict(new)
    options = {"family": sm.families.Binomial(), "freq_weights": new.n}
    expected = {
        "auc": metrics.roc_auc_score(y, risk, sample_weight=new.n),
        "brier": metrics.brier_score_loss(y, risk, sample_weight=new.n),
        "accuracy": metrics.accuracy_score(y, risk > 0.5, sample_weight=new.n),
        "calibration_slope": sm.GLM(y, sm.add_constant(logit(risk)), **options).fit().params[0],
        "calibration_intercept": sm.GLM(y, y**0, offset=logit(risk), **options).fit().params.item(),
    }
    fit.save(tmp_path / "fit.spore")
    for each in (fit, loaded := ss.load(tmp_path / "fit.spore")):
        assert each.compute_metrics(new)[list(expected)].to_dict() == pytest.approx(expected)
    assert loaded.cv_metrics.equals(fit.cv_metrics)
    assert np.isnan(fit.compute_metrics(new[y == 1])["auc"])
    with pytest.raises(ss.SporestatsError, match="'unknown'"):
        fit.compute_metrics(new.assign(status="unknown"))


@every_model
def test_metrics_read_a_transformed_response_and_skip_incomplete_rows(case, tmp_path):
    data = simulate_frame()
    fit = case.fit_at_penalties("standardize(np.log(y)) ~ a + b + g", data)
    fit.save(tmp_path / "fit.spore")
    new = data[:20].assign(y=data.y.mask(data.index < 2), a=data.a.mask(data.index == 2))
    for each in (fit, ss.load(tmp_path / "fit.spore")):
        assert each.compute_metrics(new)["mae"] == pytest.approx(fit.resid[3:20].abs().mean())
    with pytest.raises(ss.SporestatsError, match="'y'.*endog"):
        fit.compute_metrics(data.drop(columns="y"))


@pytest.mark.parametrize("options", [{"family": "poisson"}, {"loss": "relative"}, {}])
def test_metrics_of_arrays_take_endog(options):
    data = simulate_frame()
    x, y = data[["a", "b"]].to_numpy(), data.y.round().to_numpy()
    fit = ss.Lasso(y, x, **options).fit(alpha=0)
    figures = fit.compute_metrics(x, endog=y)
    assert_allclose(figures[["calibration_intercept", "calibration_slope"]], [0, 1], atol=1e-4)
    assert list(figures.index) == list(fit.cv_metrics.index)


def test_plot_fit_draws_the_requested_rows():
    data = simulate_frame()
    fit = ss.foba("y ~ .", data[:30]).fit()
    cases = [({"cv": True}, fit.cv_predictions), ({"data": data}, fit.predict(data))]
    for options, expected in [*cases, ({}, fit.fittedvalues)]:
        points = fit.plot_fit(**options).axes[0].collections[0].get_offsets()
        assert_allclose(np.sort(points[:, 0]), np.sort(expected))
    with pytest.raises(ss.SporestatsError, match="either"):
        fit.plot_fit(data=data, cv=True)
    plt.close("all")


def test_a_calibration_curve_averages_to_the_event_rate():
    data = simulate_outcomes(1000)
    fit = ss.foba("status ~ a + b", data, family="binomial").fit()
    predicted, observed = fit.plot_fit(cv=True).axes[0].lines[-1].get_data()
    assert observed.mean() == pytest.approx((data.status == "sick").mean(), abs=0.005)
    assert_allclose(predicted, observed, atol=0.12)
