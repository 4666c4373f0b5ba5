"""The design effect of groups and of replicates."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

import sporestats as ss
from sporestats.solvers.dependence import estimate_components, model_dependence


def get_dataset(formula, data, **options):
    model = ss.foba(formula, data, **options)
    return model_dependence(model.design.dataset, model.design.layout, model.family)


def simulate_replicates(lack_of_fit, setting_count=40, replicate_count=5, seed=0):
    rng = np.random.default_rng(seed)
    settings = np.repeat(range(setting_count), replicate_count)
    data = pd.DataFrame(rng.normal(size=(setting_count, 3))[settings], columns=[*"abc"])
    noise = lack_of_fit * rng.normal(size=setting_count)[settings] + rng.normal(size=len(settings))
    return data.assign(y=data.a + noise, setting=settings)


def test_the_test_is_the_classical_lack_of_fit_test():
    data = simulate_replicates(0.4)
    linear = smf.ols("y ~ a + b + c", data).fit()
    table = anova_lm(linear, smf.ols("y ~ C(setting)", data).fit())
    dataset = ss.foba("y ~ a + b + c", data).design.dataset
    components = estimate_components(dataset, dataset.settings, dataset.x, linear.resid.to_numpy())
    assert components.pvalue == pytest.approx(table["Pr(>F)"][1])
    assert 200 / components.design_effect == pytest.approx(40 + 160 / table.F[1])


def test_replicates_count_once_only_if_they_share_their_error():
    dependent = get_dataset("y ~ a + b + c", simulate_replicates(10))
    assert dependent.effective_count == pytest.approx(40, abs=1) and dependent.cluster_count == 40
    independent = get_dataset("y ~ a + b + c", simulate_replicates(0))
    assert independent.effective_count > 150 and independent.groups is None


def test_a_factor_of_the_settings_has_no_lack_of_fit():
    data = simulate_replicates(10)
    for formula in "y ~ C(setting)", "y ~ C(setting) + a + b":
        dataset = get_dataset(formula, data)
        assert dataset.effective_count == 200 and dataset.groups is None


def test_the_interactions_of_a_full_grid_of_flags_are_not_noise():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(0, 2, (500, 5)), columns=[*"abcde"])
    dataset = get_dataset("y ~ .", data.assign(y=3 * data.a * data.b + rng.normal(size=500)))
    assert dataset.groups is None and dataset.design_effect == 1


@pytest.mark.parametrize(("size", "is_dependent"), [(4, False), (40, True)])
def test_only_a_fine_numeric_grid_has_random_lack_of_fit(size, is_dependent):
    x = np.repeat(np.linspace(0, 3, size), 10)
    y = np.log1p(5 * x) + np.random.default_rng(0).normal(0, 0.1, len(x))
    dataset = get_dataset("y ~ x", {"x": x, "y": y})
    assert dataset.groups is None and (dataset.design_effect > 1) == is_dependent


def test_groups_have_kishs_design_effect():
    data = simulate_replicates(1, setting_count=2000).assign(a=np.arange(10_000) % 7)
    correlation = 2 / 3
    dataset = get_dataset("y ~ a", data, groups="setting")
    assert dataset.design_effect == pytest.approx(1 + 4 * correlation, rel=0.05)
