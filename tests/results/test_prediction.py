"""The extrapolation flag, and prediction intervals that follow the local spread."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sporestats as ss
from tests.contract.models import every_model, simulate_frame


def reload_results(fit, tmp_path):
    fit.save(tmp_path / "fit.spore")
    return ss.load(tmp_path / "fit.spore")


def get_flags(fit, data):
    with pytest.warns(ss.ExtrapolationWarning) as caught:
        flags = fit.get_prediction(data).extrapolated.tolist()
    assert len(caught) == 1
    return flags


def simulate_normal(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(row_count, 4)), columns=[*"abc", "noise"]), rng


@every_model
def test_predict_gives_one_warning_for_all_causes(case):
    data = simulate_frame()
    fit = case.fit_at_penalties("y ~ a + b + g", data)
    new = data[:3].assign(a=[0, 1e3, 0], g=["u", "u", "unseen"])
    with pytest.warns(ss.ExtrapolationWarning, match=r"'unseen'.*1 of the rows .* a \(") as caught:
        predicted = fit.predict(new)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert predicted.isna().tolist() == [False, False, True]


@pytest.mark.parametrize("distribution", ["normal", "uniform", "lognormal", "exponential"])
def test_rows_like_the_training_rows_give_no_warning(distribution):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(getattr(rng, distribution)(size=(1300, 4)), columns=[*"abc", "y"])
    fit = ss.lasso("y ~ .", data[:300]).fit(alpha=0)
    assert not fit.get_prediction(data).extrapolated.any()


@pytest.mark.parametrize("term", ["size", "np.log(size)"])
def test_a_log_spread_variable_is_flagged_by_ratio(term, tmp_path):
    size = np.geomspace(1e3, 1e6, 60)
    fit = ss.lasso(f"y ~ {term}", {"size": size, "y": np.log(size)}).fit(alpha=0)
    for each in (fit, reload_results(fit, tmp_path)):
        assert get_flags(each, {"size": [10, 800, 1.1e6, 1e8]}) == [True, False, False, True]


def test_a_term_outside_its_range_is_flagged_while_its_variables_are_inside(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.uniform(1, 100, 200)})
    data["b"] = data.a * rng.uniform(0.8, 1.2, 200)
    data["y"] = data.a / data.b + rng.normal(0, 0.01, 200)
    for formula in ("y ~ I(a / b)", "y ~ a + b"):
        fit = ss.lasso(formula, data).fit(alpha=0)
        for each in (fit, reload_results(fit, tmp_path)):
            assert get_flags(each, {"a": [50, 90], "b": [52, 10]}) == [False, True]


def compute_coverages(frame, y, is_noisy):
    is_inside = y.between(frame.obs_ci_lower, frame.obs_ci_upper)
    return [is_inside[is_noisy].mean(), is_inside[~is_noisy].mean()]


@pytest.mark.parametrize("source", ["a", "b"])
def test_intervals_follow_the_spread_of_a_selected_or_unselected_variable(source, tmp_path):
    data, _ = simulate_normal(4000)
    is_noisy = data[source].abs() > 1
    data["y"] = 3 * data.a + np.where(is_noisy, 3, 0.5) * data.pop("noise")
    fit = ss.foba("y ~ .", data[:1000]).fit()
    assert fit.selected_variables == ["a"]
    frame = fit.get_prediction(data).summary_frame()
    assert_allclose(compute_coverages(frame, data.y, is_noisy), 0.95, atol=0.04)
    loaded = reload_results(fit, tmp_path)
    pd.testing.assert_frame_equal(loaded.get_prediction(data).summary_frame(), frame)
    pooled = loaded.get_prediction(data[["a"]]).summary_frame()
    assert data.y.between(pooled.obs_ci_lower, pooled.obs_ci_upper).mean() > 0.93


@pytest.mark.parametrize("are_precisions", [True, False])
def test_intervals_follow_weights_that_are_precisions(are_precisions):
    data, rng = simulate_normal(3000)
    data["w"] = rng.choice([1, 25], 3000)
    data["y"] = data.a + data.pop("noise") / (np.sqrt(data.w) if are_precisions else 1)
    fit = ss.foba("y ~ .", data[:600], weights="w").fit()
    frame = fit.get_prediction(data).summary_frame()
    assert_allclose(compute_coverages(frame, data.y, data.w == 1), 0.95, atol=0.03)
    given = fit.get_prediction(data.drop(columns="w"), weights=data.w).summary_frame()
    pd.testing.assert_frame_equal(given, frame)
    assert fit.get_prediction(data[["a"]]).summary_frame().obs_ci_lower.notna().all()
    with pytest.raises(ss.SporestatsError, match="negative"):
        fit.get_prediction(data, weights=-1)


def test_a_constant_spread_gives_one_width():
    data, _ = simulate_normal(500)
    data["y"] = data.a + data.pop("noise")
    frame = ss.foba("y ~ .", data).fit().get_prediction().summary_frame()
    assert np.ptp(frame.obs_ci_upper - frame.obs_ci_lower) < 1e-12
