"""`Lasso` under every family and loss."""

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import sporestats as ss
from sporestats.core.procedure import Status
from tests.contract.families import OPTIONS

LOG_LINK = sm.families.links.Log()

GLM_FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG_LINK),
    "relative": sm.families.Gamma(LOG_LINK),
    "inverse_gaussian": sm.families.InverseGaussian(LOG_LINK),
}
parametrize_family = pytest.mark.parametrize("family", OPTIONS)


def make_data(family, n=150, p=5, seed=0):
    rng = np.random.default_rng(seed)
    x, offset = rng.normal(size=(n, p)), rng.normal(size=n) / 2
    linear = x[:, :2] @ [1.5, -1.2] + offset
    mean = np.exp((linear + offset) / 2)
    sample = {
        "gaussian": lambda: rng.normal(linear),
        "binomial": lambda: rng.binomial(1, expit(linear)),
        "poisson": lambda: rng.poisson(mean),
        "huber": lambda: linear + rng.standard_t(1.5, n),
        "inverse_gaussian": lambda: rng.wald(mean, 10),
    }.get(family, lambda: rng.gamma(2, mean / 2))
    return sample(), x, offset


def fit_statsmodels(family, y, design, offset, weights=None):
    if family == "huber":
        return sm.RLM(y - offset, design).fit(conv="coefs", tol=1e-12, maxiter=500).params
    glm = sm.GLM(y, design, GLM_FAMILIES[family], offset=offset, var_weights=weights)
    return glm.fit(tol=1e-12, tol_criterion="params").params


@parametrize_family
def test_converges_to_statsmodels_as_alpha_vanishes(family):
    y, x, offset = make_data(family)
    weights = None if family == "huber" else np.arange(150) % 3 + 1
    expected = fit_statsmodels(family, y, sm.add_constant(x), offset, weights)
    model = ss.Lasso(y, x, offset=offset, weights=weights, **OPTIONS[family])
    tolerance = 1e-6 if family == "huber" else 1e-9
    for alpha in 1e-3, 1e-6, 0:
        assert_allclose(model.fit(alpha=alpha).params, expected, atol=30 * alpha + tolerance)


@parametrize_family
def test_the_refit_is_statsmodels_fit_of_the_selected_terms(family):
    y, x, offset = make_data(family)
    fit = ss.Lasso(y, x, offset=offset, **OPTIONS[family]).fit(alpha=0.1, refit=True)
    is_used = fit.params.to_numpy() != 0
    assert 1 < is_used.sum() < 6
    expected = fit_statsmodels(family, y, sm.add_constant(x)[:, is_used], offset)
    assert_allclose(fit.params[is_used], expected, atol=1e-6 if family == "huber" else 1e-8)


@pytest.mark.parametrize("family", ["gamma", "huber"])
def test_a_penalised_fit_equals_a_direct_cvxpy_solution(family):
    y, x, offset = make_data(family)
    model = ss.Lasso(y, x, offset=offset, **OPTIONS[family])
    fit, params = model.fit(alpha=0.1), cp.Variable(6)
    linear = sm.add_constant(x) @ params + offset
    if family == "gamma":
        losses = cp.multiply(y, cp.exp(-linear)) + linear
    else:
        threshold = 1.345 * sm.robust.mad(y - fit.fittedvalues, center=0)
        losses = cp.huber(y - linear, threshold) / 2
    objective = cp.mean(losses) + 0.1 * x.std(axis=0) @ cp.abs(params[1:])
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    assert_allclose(fit.params, params.value, atol=2e-4)
    assert_allclose(model.fit(alpha=0.1, solver="cvxpy").params, fit.params, atol=1e-6)
    assert_allclose(model.path([0.3, 0.1]).loc[0.1], fit.params, atol=1e-6)
    (problem := model.problem(0.1)).solve()
    assert_allclose(problem.var_dict["params"].value, fit.params, atol=2e-4)


@pytest.mark.parametrize("family", ["gamma", "huber"])
def test_the_default_path_starts_at_the_first_empty_model(family):
    path = ss.Lasso(*make_data(family, 60, 3)[:2], **OPTIONS[family]).path()
    assert np.abs(path.iloc[0, 1:]).max() < 1e-5 < np.abs(path.iloc[1, 1:]).max()


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_exposure_is_a_logarithmic_offset(family):
    y, x, offset = make_data(family)
    by_offset, by_exposure = (
        ss.Lasso(y, x, family=family, **option).fit().params
        for option in ({"offset": offset}, {"exposure": np.exp(offset)})
    )
    assert_allclose(by_exposure, by_offset, atol=1e-9)


@parametrize_family
@pytest.mark.parametrize(("select", "p"), [("cv1se", 10), ("ebic", 10), ("bic", 400)])
def test_tuning_finds_the_true_terms_and_reports_its_penalties(family, select, p):
    y, x, offset = make_data(family, 200, p)
    model = ss.Lasso(y, x, offset=offset, **OPTIONS[family])
    fit = model.fit(select=select)
    assert fit.selected_terms[:2] == ["x1", "x2"] and len(fit.selected_terms) < 8
    assert fit.converged and fit.optimality < 1e-9
    assert_allclose(model.fit(**fit.penalties).params, fit.params, atol=1e-8)


@pytest.mark.parametrize(("noise", "outlier"), [(0, 0), (0.01, 1e6)])
def test_huber_loss_recovers_exact_coefficients_despite_an_outlier(noise, outlier):
    errors, x, _ = make_data("gaussian", 40, 6)
    y = x[:, 2:4] @ [2, -1] + noise * errors + outlier * (np.arange(40) == 0)
    fit = ss.Lasso(y, x, loss="huber").fit(cv=3)
    assert_allclose(fit.params, [0, 0, 0, 2, -1, 0, 0], atol=1e-5 + 3 * noise)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_huber_loss_is_equivariant_to_the_response_unit(scale):
    y, x, _ = make_data("huber")
    expected, actual = (ss.Lasso(y * s, x, loss="huber").fit().params / s for s in (1, scale))
    assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma", "huber"])
@pytest.mark.parametrize(("select", "p"), [("cv1se", 6), ("bic", 6), ("cv", 310)])
def test_frequency_weights_equal_repeated_rows(family, select, p):
    y, x, offset = make_data(family, 60, p)
    counts = np.arange(60) % 4 + 1
    rows = np.repeat(np.arange(60), counts)
    weighted = ss.Lasso(y, x, offset=offset, freq_weights=counts, **OPTIONS[family])
    repeated = ss.Lasso(y[rows], x[rows], offset=offset[rows], **OPTIONS[family])
    actual, expected = (model.fit(select=select, cv=3) for model in (weighted, repeated))
    assert_allclose(actual.tuning.score, expected.tuning.score, rtol=1e-3)
    assert_allclose(actual.params, expected.params, atol=1e-6)


def test_a_criterion_uses_the_scale_of_binomial_weights():
    y, x = [1, 0] * 6, np.repeat([[a, b] for a in (0, 1) for b in (0, 1, 2)], 2, axis=0)
    weights = np.array([300, 700] * 3 + [500, 500] * 3)
    for scale, expected in (1, ["x1"]), (1e-3, []):
        model = ss.Lasso(y, x, family="binomial", weights=scale * weights)
        assert model.fit(select="bic").selected_terms == expected


def test_a_failure_in_a_fold_is_reported(monkeypatch):
    minimize_loss = ss.solvers.irls.minimize_loss

    def fail_in_folds(start, *args, **options):
        solution, status = minimize_loss(start, *args, **options)
        return solution, status if len(start.linear) == 150 else Status.LINE_SEARCH_FAILED

    monkeypatch.setattr("sporestats.solvers.lasso.fisher_scoring.minimize_loss", fail_in_folds)
    model = ss.Lasso(*make_data("poisson")[:2], family="poisson")
    assert model.fit(alpha=0.1).converged
    with pytest.warns(ss.ConvergenceWarning, match="line search"):
        assert not model.fit().converged


@pytest.mark.parametrize("level", [1e3, 1e9])
def test_large_counts(level):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 4))
    fit = ss.Lasso(rng.poisson(level * np.exp(x[:, 0])), x, family="poisson").fit()
    assert_allclose(fit.params, [np.log(level), 1, 0, 0, 0], atol=1 / np.sqrt(level))


def test_a_criterion_counts_trials_in_full_and_copies_once():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(3000, 6))
    y = rng.binomial(1, expit(x[:, :3] @ [0.6, -0.6, 0.6]))
    assert ss.Lasso(y, x, family="binomial").fit(select="bic").selected_terms[:3] == [
        "x1",
        "x2",
        "x3",
    ]
    y, x, _ = make_data("binomial", 80, 15)
    once, copied = (ss.Lasso(y.repeat(k), x.repeat(k, axis=0), family="binomial") for k in (1, 5))
    assert_allclose(copied.fit(select="bic").params, once.fit(select="bic").params, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "call", "note"),
    [
        ({}, {}, "penalty alone"),
        ({}, {"alpha": 0}, "no maximum"),
        ({"keep": ["x1"]}, {"adjust_kept": False}, "no maximum"),
        ({}, {"alpha": 0.05, "refit": True}, "refit does not"),
    ],
)
def test_perfect_separation_gives_a_finite_fit_and_a_note(options, call, note):
    x = np.random.default_rng(0).normal(size=(60, 3))
    x[:, 0] += np.sign(x[:, 0]) / 2
    fit = ss.Lasso(x[:, 0] > 0, x, family="binomial", **options).fit(**call)
    assert np.abs(fit.params).max() < 1e3
    assert np.array_equal(fit.predict(x) > 0.5, x[:, 0] > 0)
    assert note in " ".join(str(fit.summary(diagnostics=False)).split())


def test_a_kept_level_with_no_counts_gets_a_note():
    data = {"g": list("abc") * 20, "y": [0, 2, 5, 0, 1, 3] * 10}
    fit = ss.lasso("y ~ g", data, family="poisson", keep=["g"]).fit()
    assert_allclose(fit.fittedvalues[:3], [0, 1.5, 4], atol=1e-8)
    assert "no maximum" in " ".join(str(fit.summary(diagnostics=False)).split())


def test_a_class_may_have_fewer_rows_than_there_are_folds():
    x = np.random.default_rng(0).normal(size=(60, 3))
    x[:3, 0] += 4
    model = ss.Lasso(np.arange(60) < 3, x, family="binomial")
    assert "x1" in model.fit().selected_terms
    for options in (
        {},
        {"cv": np.arange(60) // 20},
        {"select": "bic"},
        {"alpha": 0.1},
        {"cv": np.arange(60) % 2},
    ):
        assert model.fit(**options).fittedvalues.mean() == pytest.approx(0.05)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("rows", [[0, 1], [0], "zeros"])
def test_the_procedure_accepts_any_subset(family, rows):
    y, x, _ = make_data(family)
    training = ss.Lasso(y, x, family=family).fit()._training
    part = training.dataset.select_rows(
        np.flatnonzero(y == 0) if rows == "zeros" else np.array(rows)
    )
    fit = training.procedure(part)
    assert fit.converged and fit.predict(part).mean() == pytest.approx(part.y.mean(), abs=1e-6)
