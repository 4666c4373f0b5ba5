"""FoBa and SPORE-FoBa under each family."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import sporestats as ss
from tests.contract.families import InverseGaussian

both_models = pytest.mark.parametrize("model", [ss.FoBa, ss.SporeFoBa])
LOG = sm.families.links.Log()


# The options, a sampler from the linear predictor, and the same family in statsmodels.
FAMILIES = {
    "gaussian": ({}, lambda rng, eta: rng.normal(eta), sm.families.Gaussian()),
    "binomial": (
        {"family": "binomial"},
        lambda rng, eta: 1.0 * (rng.logistic(eta) > 0),
        sm.families.Binomial(),
    ),
    "poisson": (
        {"family": "poisson"},
        lambda rng, eta: rng.poisson(np.exp(eta)),
        sm.families.Poisson(),
    ),
    "gamma": (
        {"family": "gamma"},
        lambda rng, eta: rng.gamma(5, np.exp(eta) / 5),
        sm.families.Gamma(LOG),
    ),
    "relative": (
        {"loss": "relative", "link": "log"},
        lambda rng, eta: np.exp(eta + rng.laplace(0, 0.2, len(eta))),
        sm.families.Gamma(LOG),
    ),
    "user-defined": (
        {"family": InverseGaussian()},
        lambda rng, eta: rng.wald(np.exp(eta), 40),
        sm.families.InverseGaussian(LOG),
    ),
}
each_family = pytest.mark.parametrize("name", FAMILIES)


def sample_family(name, row_count=300):
    """Return x, an offset, and a response that depends on x1 and x2."""
    rng = np.random.default_rng(0)
    x, offset = rng.uniform(-1, 1, (row_count, 5)), rng.uniform(-0.5, 0.5, row_count)
    return x, offset, FAMILIES[name][1](rng, 0.3 + 1.5 * x[:, 0] - 1.2 * x[:, 1] + offset)


def build_linear_model(model, y, x, **options):
    return model(y, x, **options, **({"degree": 1} if model is ss.SporeFoBa else {}))


@both_models
@each_family
def test_an_unpenalised_fit_equals_the_glm(model, name):
    (options, _, family), (x, offset, y) = FAMILIES[name], sample_family(name)
    expected = sm.GLM(y, sm.add_constant(x), family, offset=offset).fit(tol=1e-13).params
    at_zero = build_linear_model(model, y, x, offset=offset, **options).fit(epsilon=0)
    keep = [f"x{j}" for j in range(1, 6)]
    kept = build_linear_model(model, y, x, offset=offset, keep=keep, **options).fit()
    np.testing.assert_allclose(at_zero.params, expected, atol=1e-5)
    np.testing.assert_allclose(kept.params, expected, atol=1e-5)


@both_models
def test_an_unpenalised_huber_fit_equals_the_robust_linear_model(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = x @ [1, -1, 0] + rng.standard_t(2, 200)
    expected = sm.RLM(y, sm.add_constant(x)).fit(conv="coefs", tol=1e-12).params
    at_zero = build_linear_model(model, y, x, loss="huber").fit(epsilon=0)
    kept = build_linear_model(model, y, x, loss="huber", keep=["x1", "x2", "x3"]).fit()
    np.testing.assert_allclose(at_zero.params, expected, atol=1e-4)
    np.testing.assert_allclose(kept.params, expected, atol=1e-4)


@both_models
@each_family
def test_the_default_selects_the_true_terms(model, name):
    x, offset, y = sample_family(name)
    assert model(y, x, offset=offset, **FAMILIES[name][0]).fit().selected_terms == ["x1", "x2"]


@both_models
def test_exposure_is_a_logarithmic_offset(model):
    x, offset, y = sample_family("poisson")
    res = model(y, x, family="poisson", exposure=np.exp(offset)).fit(select="ebic")
    expected = sm.GLM(y, sm.add_constant(x[:, :2]), sm.families.Poisson(), offset=offset).fit()
    np.testing.assert_allclose(res.params[:3], expected.params, rtol=1e-6)


@each_family
def test_cross_validation_scores_the_deviance_of_the_response(name):
    (options, _, family), (x, offset, y) = FAMILIES[name], sample_family(name)
    x, folds = x[:, :2], np.arange(len(y)) % 3
    res = ss.FoBa(y, x, offset=offset, **options).fit(select="cv", cv=folds)
    design, deviance = sm.add_constant(x), 0.0
    for test in (folds == k for k in range(3)):
        glm = sm.GLM(y[~test], design[~test], family, offset=offset[~test]).fit()
        deviance += family.deviance(y[test], glm.predict(design[test], offset=offset[test]))
    assert res.tuning.score.iloc[-1] == pytest.approx(deviance / len(y), rel=1e-3)
    assert res.selected_terms == ["x1", "x2"]


NOISE = {
    "rare events and rare flags": (
        "binomial",
        lambda rng: (1.0 * (np.arange(300) < 7), 1.0 * (rng.random((300, 15)) < 0.02)),
    ),
    "rare events and skewed columns": (
        "binomial",
        lambda rng: (1.0 * (np.arange(150) < 6), rng.lognormal(size=(150, 15))),
    ),
    "overdispersed counts": (
        "poisson",
        lambda rng: (rng.negative_binomial(1, 0.1, 150), rng.normal(size=(150, 15))),
    ),
}


@both_models
@pytest.mark.parametrize("name", NOISE)
def test_noise_selects_no_terms(model, name):
    family, sample = NOISE[name]
    fits = (model(*sample(np.random.default_rng(k)), family=family).fit() for k in range(10))
    assert sum(bool(res.selected_terms) for res in fits) <= 1


@both_models
def test_complete_separation_gives_finite_coefficients_and_a_note(model):
    x = np.random.default_rng(0).normal(size=(120, 6))
    res = model(1.0 * (x[:, 0] > x[:, 1]), x, family="binomial").fit()
    assert res.selected_terms == ["x1", "x2"] and res.converged
    assert 2 < res.params["x1"] < 30 and -30 < res.params["x2"] < -2
    assert "separate" in str(res.summary(diagnostics=False))


@pytest.mark.parametrize("model", [ss.foba, ss.spore_foba])
def test_a_level_without_events_gets_half_an_event(model):
    counts = np.r_[np.random.default_rng(0).poisson(5, 40), np.zeros(39)]
    data = pd.DataFrame({"y": counts, "closed": np.arange(79) >= 40})
    fitted = model("y ~ closed", data, family="poisson").fit(select="ebic").fittedvalues
    assert fitted.iloc[[0, -1]].tolist() == pytest.approx([counts[:40].mean(), 0.5 / 40], rel=1e-5)


@both_models
def test_extreme_probabilities_are_not_taken_for_separation(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    y = 1.0 * (rng.random(400) < expit(12 * x[:, 0]))
    res = build_linear_model(model, y, x, family="binomial").fit(select="ebic")
    expected = sm.GLM(y, sm.add_constant(x), sm.families.Binomial()).fit().params
    np.testing.assert_allclose(res.params, expected, rtol=1e-5)


@both_models
@pytest.mark.parametrize("select", ["bic", "cv"])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "relative"])
def test_frequency_weights_equal_repeated_rows(model, select, name):
    x, _, y = sample_family(name, 60)
    counts, options = np.random.default_rng(1).integers(1, 4, 60), FAMILIES[name][0]
    x, options = x[:, :3], options | ({"degree": 2} if model is ss.SporeFoBa else {})
    weighted = model(y, x, freq_weights=counts, **options).fit(select=select, cv=3)
    repeated = model(y.repeat(counts), x.repeat(counts, 0), **options).fit(select=select, cv=3)
    pd.testing.assert_series_equal(weighted.params, repeated.params, rtol=1e-5)
    pd.testing.assert_frame_equal(weighted.tuning, repeated.tuning, rtol=1e-3)


@both_models
def test_a_few_rows_with_large_frequencies_are_many_observations(model):
    x = np.array([[a, b] for a in (0, 1) for b in (0, 1, 2)] * 2)
    events = np.random.default_rng(0).binomial(3000, expit(x[:6, 0] / 2 - 1))
    y, counts = np.repeat([1.0, 0.0], 6), np.r_[events, 3000 - events]
    assert model(y, x, family="binomial", freq_weights=counts).fit().selected_terms == ["x1"]
