"""Clusters, replicates, factors, outliers and invariance in FoBa and SPORE-FoBa."""

import numpy as np
import pandas as pd
import pytest

import sporestats as ss

both_models = pytest.mark.parametrize("model", [ss.foba, ss.spore_foba])


def sample_data(seed=0, row_count=150):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(1, 3, (row_count, 5)), columns=[*"abcde"])
    return data.assign(y=data.eval("1 + 2 * a + b * c") + rng.normal(0, 0.3, row_count))


@both_models
@pytest.mark.parametrize(("level_count", "replicate_count"), [(36, 12), (90, 8)])
def test_a_factor_with_many_levels_is_found(model, level_count, replicate_count):
    rng, levels = np.random.default_rng(0), np.arange(level_count).repeat(replicate_count)
    means = rng.normal(0, 30, level_count)[levels]
    data = pd.DataFrame({"site": levels.astype(str), "y": rng.normal(means)})
    assert (model("y ~ C(site)", data).fit().fittedvalues - means).std() < 0.8


@both_models
def test_cluster_level_noise_selects_no_terms(model):
    rng, clusters = np.random.default_rng(0), np.arange(60).repeat(15)
    data = pd.DataFrame(rng.normal(size=(60, 10))[clusters]).add_prefix("x")
    data = data.assign(cluster=clusters, dose=rng.normal(size=900))
    data["y"] = data.dose + rng.normal(size=60)[clusters] + rng.normal(0, 0.5, 900)
    assert model("y ~ .", data, groups="cluster").fit().selected_terms == ["dose"]


@both_models
def test_an_outlying_setting_is_excluded_with_all_its_replicates(model):
    data = sample_data(row_count=80)
    data.loc[7, "y"] += 40
    repeated = data.loc[data.index.repeat(4)].reset_index(drop=True)
    repeated["y"] += np.random.default_rng(1).normal(0, 0.01, 320)
    res = model("y ~ .", repeated).fit()
    assert res.selected_terms == model("y ~ .", data).fit().selected_terms
    assert list(res._fit.outliers) == [28, 29, 30, 31]


@both_models
def test_a_miscoded_predictor_changes_no_term_and_is_named(model):
    data = sample_data()
    expected = model("y ~ .", data).fit().selected_terms
    data.loc[41, "a"] = 999
    res = model("y ~ .", data).fit()
    assert res.selected_terms == expected
    assert "Row 41" in str(res.summary(diagnostics=False))


@both_models
@pytest.mark.parametrize(
    "options", [{}, {"select": "aic"}, {"select": "cv", "max_terms": 4, "cv": 3}, {"max_terms": 2}]
)
@pytest.mark.parametrize("loss", ["squared", "relative"])
def test_the_reported_penalties_reproduce_the_fit(model, options, loss):
    data = sample_data(row_count=80)
    data.loc[7, "y"] *= 5
    built = model("y ~ .", data, loss=loss)
    first = built.fit(**options)
    pd.testing.assert_series_equal(built.fit(**first.penalties).params, first.params)


def test_the_reported_penalties_reproduce_a_long_equation_and_a_sweep():
    for model, options in [
        (ss.spore_foba("seconds ~ .", ss.load_runtimes()[:100]), {}),
        (ss.spore_foba("y ~ .", sample_data()), {"search": "sweep"}),
    ]:
        first = model.fit(**options)
        pd.testing.assert_series_equal(model.fit(**first.penalties).params, first.params)


@both_models
@pytest.mark.parametrize("select", ["ebic", "cv1se"])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "gamma"])
def test_order_names_and_units_do_not_change_the_fit(model, select, family):
    data, folds = sample_data(1), pd.Series(np.arange(150) % 3)
    if family == "binomial":
        data["y"] = 1.0 * (np.random.default_rng(0).logistic(data.y) > 9)
    changed = (data * [1e-6, 1e5, 3, 1e9, 0.01, 1]).sample(frac=1, random_state=0)
    changed = changed.rename(columns=dict(zip("abcde", "vtsrq", strict=True))).iloc[:, ::-1]
    first, second = (
        model("y ~ .", frame, family=family).fit(select=select, cv=folds, max_terms=6)
        for frame in (data, changed)
    )
    assert first.selected_terms
    np.testing.assert_allclose(second.fittedvalues.sort_index(), first.fittedvalues, rtol=1e-6)
