"""Every model takes every family, offsets and frequency weights, with one meaning for each."""

import inspect

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import sporestats as ss
from tests.contract.families import BUILTIN_OPTIONS, InverseGaussian
from tests.contract.models import (
    FOBA,
    LASSO,
    SPORE_FOBA,
    SPORE_LASSO,
    every_model,
    parametrize_models,
)

equation_models = parametrize_models(LASSO, FOBA, SPORE_LASSO, SPORE_FOBA)
LOG = sm.families.links.Log()
REFERENCES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "relative": sm.families.Gamma(LOG),
}
every_family = pytest.mark.parametrize("family", BUILTIN_OPTIONS)


def simulate_data(family, row_count=200, seed=0, offset_scale=0.0):
    """The linear predictor depends on a and b, and not on c or d."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(-1, 1, (row_count, 4)), columns=[*"abcd"])
    offset = offset_scale * rng.uniform(-1, 1, row_count)
    linear = 0.5 + data.a - 0.7 * data.b + offset
    y = {
        "gaussian": linear + rng.normal(0, 0.4, row_count),
        "huber": linear + 0.3 * rng.standard_t(3, row_count),
        "binomial": rng.binomial(1, expit(3 * (linear - offset) - 1.5 + offset)),
        "poisson": rng.poisson(np.exp(linear + 1)),
        "inverse Gaussian": rng.wald(np.exp(linear), 30),
    }.get(family, np.exp(linear) * rng.gamma(10, 0.1, row_count))
    return data.assign(y=y), offset


def fit_unpenalized(case, data, **options):
    terms = [*"abcd"]
    degree = {"degree": 1} if "degree" in case.options else {}
    return case.cls.from_formula("y ~ a + b + c + d", data, keep=terms, **degree, **options).fit()


@equation_models
@pytest.mark.parametrize("family", REFERENCES)
def test_an_unpenalized_fit_equals_statsmodels_glm(case, family):
    data, offset = simulate_data(family, offset_scale=1)
    rng = np.random.default_rng(1)
    precisions, counts = rng.uniform(0.5, 2, 200), rng.integers(1, 4, 200)
    x = sm.add_constant(data[[*"abcd"]])
    expected = sm.GLM(
        data.y, x, REFERENCES[family], offset, var_weights=precisions, freq_weights=counts
    ).fit(tol=1e-13)
    options = {"offset": offset, "weights": precisions, "freq_weights": counts}
    result = fit_unpenalized(case, data, **BUILTIN_OPTIONS[family], **options)
    np.testing.assert_allclose(result.params, expected.params, atol=2e-5)
    assert result.deviance == pytest.approx(expected.deviance)
    assert result.converged and result.nobs == counts.sum()


@equation_models
def test_unpenalized_huber_loss_equals_statsmodels_rlm(case):
    data = simulate_data("huber")[0]
    expected = sm.RLM(data.y, sm.add_constant(data[[*"abcd"]])).fit(tol=1e-13, conv="coefs")
    np.testing.assert_allclose(
        fit_unpenalized(case, data, loss="huber").params, expected.params, atol=2e-5
    )


@every_model
@every_family
def test_a_default_fit_finds_the_variables_and_prints(case, family):
    data, offset = simulate_data(family, 300, offset_scale=1)
    result = case.cls.from_formula(
        "y ~ .", data.assign(known=offset), offset="known", **BUILTIN_OPTIONS[family]
    ).fit(cv=3)
    assert result.converged and {"a", "b"} <= set(result.selected_variables)
    assert len(result.selected_variables) <= (3 if case is LASSO else 2)
    np.testing.assert_allclose(result.predict(data.assign(known=offset)), result.fittedvalues)
    assert result.link in str(result.summary(diagnostics=False))


@every_model
def test_exposure_is_an_offset_of_its_logarithm(case):
    data, offset = simulate_data("poisson", 100, offset_scale=2)
    data = data.assign(years=np.exp(offset))
    exposed = case.fit_default("y ~ .", data, family="poisson", exposure="years")
    expected = case.fit_default("y ~ . - years", data, family="poisson", offset=offset)
    np.testing.assert_allclose(
        exposed.predict(data.assign(years=1e6 * data.years)), 1e6 * expected.fittedvalues, rtol=1e-4
    )


@equation_models
def test_a_new_family_needs_only_its_own_class(case):
    assert len(inspect.getsourcelines(InverseGaussian)[0]) < 60
    data = simulate_data("inverse Gaussian")[0]
    x = sm.add_constant(data[[*"abcd"]])
    expected = sm.GLM(data.y, x, sm.families.InverseGaussian(LOG)).fit(tol=1e-13)
    unpenalized = fit_unpenalized(case, data, family=InverseGaussian())
    np.testing.assert_allclose(unpenalized.params, expected.params, atol=2e-5)

    result = case.cls.from_formula("y ~ .", data, family=InverseGaussian()).fit(
        select="cv1se", cv=3
    )
    assert result.selected_variables == ["a", "b"]
    assert result.pvalues["a"] < 1e-3 and result.cv_error < 2 * expected.deviance / 200
    assert "inverse Gaussian" in str(result.summary())


@every_model
@pytest.mark.parametrize("family", ["gaussian", "binomial", "relative"])
@pytest.mark.parametrize("select", [None, "cv"])
def test_frequency_weights_equal_repeated_rows(case, family, select):
    data = simulate_data(family, 60)[0].drop(columns="d")
    counts = np.random.default_rng(2).integers(0, 4, 60)
    options = {"cv": 3} | ({"select": select} if select else {})
    weighted, repeated = (
        case.cls.from_formula("y ~ .", rows, **BUILTIN_OPTIONS[family], **weights).fit(**options)
        for rows, weights in [
            (data, {"freq_weights": counts}),
            (data.loc[data.index.repeat(counts)], {}),
        ]
    )
    assert weighted.selected_terms == repeated.selected_terms != []
    assert weighted.nobs == repeated.nobs == counts.sum()
    np.testing.assert_allclose(weighted.predict(data), repeated.predict(data), rtol=1e-3, atol=1e-4)
    assert weighted.llf == pytest.approx(repeated.llf, rel=1e-3)
    if select is None:
        assert weighted.cv_error == pytest.approx(repeated.cv_error, rel=1e-2)
        pd.testing.assert_frame_equal(
            weighted.inference(), repeated.inference(), rtol=1e-2, atol=1e-4
        )


@parametrize_models(LASSO, FOBA)
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_frequency_weights_have_statsmodels_standard_errors(case, family):
    data, counts = simulate_data(family)[0], np.random.default_rng(3).integers(1, 9, 200)
    rows = data.loc[data.index.repeat(counts)]
    expected = sm.GLM(rows.y, sm.add_constant(rows[[*"abcd"]]), REFERENCES[family]).fit(
        cov_type="HC0"
    )
    result = case.fit_default("y ~ .", data, freq_weights=counts, family=family)
    np.testing.assert_allclose(result.bse, expected.bse, rtol=0.15)


@equation_models
def test_a_few_rows_may_stand_for_billions_of_observations(case):
    cells = pd.DataFrame({"a": [0, 0, 1, 1] * 2, "b": [0, 1] * 4, "y": [1] * 4 + [0] * 4})
    cells["n"] = 10**8 * np.array([2, 2, 6, 6, 8, 8, 4, 4])
    result = case.fit_default("y ~ a + b", cells, family="binomial", freq_weights="n")
    assert result.selected_variables == ["a"]
    np.testing.assert_allclose(result.predict(cells[:4]), [0.2, 0.2, 0.6, 0.6], atol=0.01)


@every_model
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "tweedie"}, "'gaussian', 'binomial', 'poisson', 'gamma'"),
        ({"family": "poisson", "loss": "huber"}, "default family"),
        ({"family": "poisson", "link": "identity"}, "link must be 'log'"),
        ({"family": sm.families.Gamma()}, "inversepower"),
        ({"exposure": np.ones(200)}, "exposure needs the log link"),
    ],
)
def test_unsupported_combinations_name_the_supported_ones(case, options, message):
    with pytest.raises(ss.SporestatsError, match=message):
        case.fit_default("y ~ .", simulate_data("gamma")[0], **options)
