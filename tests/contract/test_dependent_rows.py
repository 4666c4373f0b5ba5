"""Replicates, groups and ordered rows get the right selection from every model."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from tests.contract.models import (
    DOSK,
    FOBA,
    SPORE_FOBA,
    SPORE_LASSO,
    every_model,
    parametrize_models,
)


@parametrize_models(SPORE_LASSO, SPORE_FOBA, DOSK)
def test_curvature_over_a_few_doses_is_fitted(case):
    dose = np.repeat([0.0, 1, 2, 4], 50)
    mean = np.log1p(5 * dose)
    data = {"dose": dose, "y": mean + np.random.default_rng(0).normal(0, 0.3, 200)}
    np.testing.assert_allclose(case.fit_default("y ~ dose", data).fittedvalues, mean, atol=0.2)


@parametrize_models(FOBA, SPORE_LASSO, SPORE_FOBA)
def test_split_tests_with_groups_accept_a_half_that_selects_nothing(case):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=[*"aby"])
    data["unit"] = np.repeat(range(12), 10)
    results = case.fit_default("y ~ a + b", data, groups="unit")
    assert results.selected_terms == []
    assert not (results.inference("split")["pvalue"] < 0.05).any()


@every_model
def test_an_interaction_of_flags_hides_no_main_effect(case):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(0, 2, (1000, 3)), columns=[*"abc"])
    data["y"] = data.eval("a + b + 2 * a * b + 0.8 * c") + rng.normal(size=1000)
    assert case.fit_default("y ~ .", data).selected_variables == ["a", "b", "c"]


@every_model
def test_exact_copies_within_groups_are_not_interpolated(case):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(1100, 4))).add_prefix("x")
    data["y"] = 2 * data.x0 - data.x1 + rng.normal(size=1100)
    options = {"groups": np.arange(100) // 5, "freq_weights": rng.integers(1, 4, 100)}
    predicted = case.fit_default("y ~ .", data[:100], **options).predict(data[100:])
    assert (predicted - data.y[100:]).std() < 1.2


@every_model
def test_ordered_rows_seldom_select_an_unrelated_series(case):
    counts = []
    for seed in range(10):
        shocks = np.random.default_rng(seed).normal(size=(300, 6))
        data = pd.DataFrame(lfilter([1], [1, -0.9], shocks, axis=0)[100:], columns=[*"abcdey"])
        counts.append(
            len(case.fit_default("y ~ .", data, order_by=np.arange(200)).selected_variables)
        )
    assert np.mean(counts) <= 1


@parametrize_models(FOBA, SPORE_LASSO, SPORE_FOBA)
@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_a_miscoded_predictor_does_not_stop_a_log_link_from_converging(case, family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200, 3))).add_prefix("x")
    data["y"] = np.exp(2 + 0.7 * data.x0 - 0.5 * data.x1 + 0.2 * rng.normal(size=200))
    data.loc[137, "x0"] = 99
    result = case.fit_default("y ~ .", data, family=family)
    assert result.converged and {"x0", "x1"} <= set(result.selected_variables)
