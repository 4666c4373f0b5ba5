"""SporeLasso on awkward data, and at its limits."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import sporestats as ss
from sporestats.methods.spore_lasso import screening
from tests.methods.spore_lasso.test_spore_lasso import fit_model, get_terms, simulate_data


@pytest.mark.parametrize("options", [{}, {"screen": "linear"}, {"transforms": "auto"}])
def test_a_square_far_from_zero(options):
    years = pd.DataFrame({"t": np.arange(1990, 2021)}).eval("y = (t - 2005) ** 2")
    assert fit_model(years, options).rsquared > 0.9999


@pytest.mark.parametrize("seed", range(6))
def test_numerically_collinear_terms_do_not_diverge(seed):
    data = simulate_data("x0 + x0 * (x1 > 1)", 100, 2, seed=seed)
    data = data.assign(x0=1 + 1e-8 * data.x0, x1=(data.x1 > 1) * 1.0)
    result = fit_model(data, {"degree": 4})
    assert result.converged and result.rsquared > 0.7


def test_one_predictor():
    assert get_terms(fit_model(simulate_data("x0**3", p=1))) == {"x0^3"}


@pytest.mark.parametrize("loss", ["squared", "relative"])
def test_constant_response(loss):
    result = fit_model(simulate_data("x0").assign(y=0.3), {"loss": loss})
    assert result.selected_terms == []
    np.testing.assert_allclose(result.fittedvalues, 0.3)


def test_copied_and_constant_columns_are_named():
    data = simulate_data("x0**2", 60, 3)
    result = fit_model(data.assign(x0_again=data.x0, flat=7.0))
    assert {"x0^2"} <= get_terms(result) <= {"x0^2", "x1", "x2"}
    assert "x0_again" in str(result.summary()) and "flat" in str(result.summary())


def test_a_fold_without_weight_and_a_level_in_one_fold():
    labels = np.arange(80) % 4
    data = simulate_data("x0 * x1", 80, 4).assign(g=np.where(np.arange(80) == 1, "rare", "common"))
    result = fit_model(data, {"weights": (labels > 0) * 1.0}, select="cv1se", cv=labels)
    assert get_terms(result) == {"x0:x1"}


def test_weights_are_aligned_by_index():
    data, weights = simulate_data("x0 * x1", 60, 4), pd.Series(np.arange(1.0, 61))
    weights[5] = np.nan
    result = fit_model(data, {"weights": weights[::-1]})
    expected = fit_model(data.drop(5), {"weights": weights.dropna().to_numpy()})
    pd.testing.assert_series_equal(result.params, expected.params)


@pytest.mark.parametrize("given", [{}, {"screen_alpha": 100}, {"alpha": 100}])
def test_nothing_selected_still_prints_predicts_and_plots(given):
    data = simulate_data("x0" if given else "0 * x0", 60, 4)
    result = fit_model(data, **given)
    assert result.selected_terms == [] and result.params.index.tolist() == ["Intercept"]
    np.testing.assert_allclose(result.predict(data), data.y.mean())
    assert "0 of 4" in str(result.summary())
    assert result.plot_path().axes and result.plot_tuning().axes and result.plot_fit().axes


@pytest.mark.parametrize("select", ["ebic", "aic", "cv"])
@pytest.mark.parametrize("n", [2, 3, 5])
def test_a_few_rows_get_a_small_model(n, select):
    result = fit_model(simulate_data("x0", n, 8), select=select)
    assert len(result.selected_terms) <= n - 2
    assert np.isfinite(result.params).all() and "Intercept" in str(result.summary())


def test_repeated_runs_are_not_new_evidence():
    data = simulate_data("exp(x0) + x1 * x2", 60, 6, low=0)
    runs = data.loc[data.index.repeat(5)].reset_index(drop=True)
    runs["y"] += 0.005 * np.random.default_rng(0).normal(size=300)
    once, repeated = fit_model(data), fit_model(runs)
    grouped = fit_model(runs, {"groups": np.arange(300) // 5})
    assert get_terms(repeated) == get_terms(once)
    assert grouped.cv_error == pytest.approx(once.cv_error, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_a_column_is_preferred_to_the_product_that_equals_it(seed):
    data = simulate_data("3 * x0 * x1 + x0 + x1 + x2", seed=seed, low=0).eval("slots = x0 * x1")
    assert get_terms(fit_model(data)) == {"slots", "x0", "x1", "x2"}


@pytest.mark.parametrize("seed", range(3))
def test_an_outlier_selects_no_term(seed):
    data = simulate_data("2 * x0", 80, 5, seed=seed).set_axis(range(1000, 1080))
    row = data.x1.abs().idxmax()
    data.loc[row, "y"] += 200
    result = fit_model(data)
    assert get_terms(result) == {"x0"}
    assert str(row) in str(result.summary())


@pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
@pytest.mark.parametrize("transforms", [None, "auto"])
def test_skewed_inputs_and_a_response_over_many_decades(transforms):
    logs = simulate_data("2 * x0 + x1", 500, 10, noise=0.7)
    data = np.exp(logs)
    result = fit_model(data[:250], {"loss": "relative", "transforms": transforms})
    predicted = result.predict(data[250:])
    assert np.isfinite(predicted).all() and predicted.min() > 0
    error = (np.log(predicted) - logs.y[250:]) ** 2
    assert error.mean() < 0.6 * logs.y[250:].var()


@pytest.mark.parametrize(
    "options, given, message",
    [
        ({"degree": 20}, {}, "degree 20, 5 columns alone make 53,129 terms"),
        ({}, {"screen_alpha": 1e-6}, "80 columns .* make 91,880 terms"),
        ({"degree": 20}, {"screen_alpha": 0}, "limit is 20,000"),
    ],
)
def test_too_many_terms_are_refused_before_they_are_made(options, given, message):
    data = simulate_data("x0", 300, 80)
    fit_model(data, {"degree": 1})
    tracemalloc.start()
    with pytest.raises(ss.LimitError, match=message):
        fit_model(data, options, **given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("screen", ["auto", "linear"])
def test_a_tuned_fit_stays_within_the_limit(screen, monkeypatch):
    sizes, expand_factors = [], screening.expand_factors
    monkeypatch.setattr(
        screening, "expand_factors", lambda *a: sizes.append(len(t := expand_factors(*a))) or t
    )
    result = fit_model(
        simulate_data(" + ".join(f"x{j}" for j in range(55)), 300, 60), {"screen": screen}
    )
    assert {f"x{j}" for j in range(55)} <= get_terms(result)
    assert max(sizes) <= screening.MAX_TERMS
    assert any("limit of 20,000" in note for note in result._fit.notes) == (screen == "linear")


def test_a_diagnostic_is_not_refused_for_screening_more_on_fewer_rows(monkeypatch):
    data = simulate_data("x0", 60, 30, noise=1)
    kept = len(fit_model(data, {"screen": "linear"}, screen_alpha=0.2).screened_variables)
    monkeypatch.setattr(screening, "MAX_TERMS", (kept + 1) * (kept + 2) * (kept + 3) // 6)
    result = fit_model(data, {"screen": "linear"}, screen_alpha=0.2)
    assert result.stability(10).frequency["x0"] > 0.5


def test_a_factor_with_many_levels():
    data = simulate_data("x0**2", 1500, 1)
    data["g"] = pd.Categorical(np.arange(1500) % 300)
    data["y"] += 3 * (data.g == 7)
    assert get_terms(fit_model(data)) == {"x0^2", "g[T.7]"}


def test_high_degree_in_one_column():
    result = fit_model(simulate_data("sin(2 * x0)", p=1, noise=0.01), {"degree": 20})
    assert result.rsquared > 0.999


@pytest.mark.parametrize(
    "options, given, message",
    [
        ({"screen": "quadratic"}, {}, "'auto', 'linear'"),
        ({"keep": ["x9"]}, {}, "x9"),
        ({"degree": 0}, {}, "degree"),
        ({}, {"alpha": -1}, "alpha must be"),
        ({}, {"screen_alpha": "cv"}, "screen_alpha must be"),
        ({}, {"select": "gcv"}, "'ebic'"),
        ({}, {"solver": "lars"}, "'cvxpy'"),
        ({}, {"epsilon": 1}, "'screen_alpha'"),
    ],
)
def test_bad_options_are_named(options, given, message):
    with pytest.raises(ss.SporestatsError, match=message):
        fit_model(simulate_data("x0", 20, 3), options, **given)
