from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.robust.scale import mad

import sporestats as ss
from sporestats.core.errors import OptionError
from tests.contract.families import OPTIONS, InverseGaussian
from tests.methods.dosk.simulation import PENALTIES, draw_response, make_table

LOG = sm.families.links.Log()
GLM_FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "relative": sm.families.Gamma(LOG),
    "inverse_gaussian": sm.families.InverseGaussian(LOG),
}
UNPENALIZED = {"row_penalty": 0, "variable_penalty": 0, "ridge_penalty": 1e-8}
make_inputs = partial(make_table, noise=0, truth=lambda x: 1 + 1.5 * np.sin(2 * x[:, 0]) + x[:, 1])


def simulate_family(name, row_count, column_count, offset=0.0):
    frame = make_inputs(row_count, column_count)
    linear = frame.y.to_numpy() + offset
    return frame.assign(y=draw_response(name, linear, np.random.default_rng(1)))


@pytest.mark.parametrize("name", GLM_FAMILIES)
def test_linear_kernel_without_penalties_matches_glm(name):
    rng = np.random.default_rng(2)
    offset, weights = rng.uniform(-1, 1, 60), rng.uniform(1, 3, 60)
    frame = simulate_family(name, 60, 2, offset)
    options = {"offset": offset, "weights": weights, "keep": ["x0", "x1"], **OPTIONS[name]}
    results = ss.dosk("y ~ .", frame, kernel="linear", gamma=1.0, **options).fit(**UNPENALIZED)
    exog = sm.add_constant(frame[["x0", "x1"]])
    expected = sm.GLM(frame.y, exog, GLM_FAMILIES[name], offset, var_weights=weights).fit(tol=1e-12)
    np.testing.assert_allclose(results.fittedvalues, expected.mu, rtol=1e-4, atol=1e-4)


def test_linear_kernel_under_huber_loss_matches_rlm():
    frame = simulate_family("huber", 80, 2)
    model = ss.dosk("y ~ .", frame, kernel="linear", gamma=1.0, keep=["x0", "x1"], loss="huber")
    robust = sm.RLM(frame.y, sm.add_constant(frame[["x0", "x1"]]))
    expected = robust.fit(
        scale_est=lambda *arguments: mad(arguments[-1], center=0) * (80 / 78) ** 0.5
    )
    fitted = model.fit(**UNPENALIZED).fittedvalues
    np.testing.assert_allclose(fitted, expected.fittedvalues, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "inverse_gaussian"])
def test_both_cvxpy_steps_reach_the_default_solvers_objective(name):
    offset = np.linspace(-1, 1, 30)
    frame = simulate_family(name, 30, 2, offset)
    model = ss.dosk("y ~ .", frame, kernel="laplacian", gamma=1.0, offset=offset, **OPTIONS[name])
    results = model.fit(**PENALTIES)
    for step in "rows", "variables":
        problem = model.problem(step, **PENALTIES, variable_weights=results.params)
        assert problem.solve("CLARABEL") == pytest.approx(results.objective, rel=1e-3)


def test_cvxpy_solver_rejects_a_family_without_an_expression():
    model = ss.dosk("y ~ .", simulate_family("inverse_gaussian", 20, 2), family=InverseGaussian())
    with pytest.raises(OptionError, match="no cvxpy expression"):
        model.fit(**PENALTIES, solver="cvxpy")


@pytest.mark.parametrize("name", OPTIONS)
def test_evidence_recovers_the_function_under_an_offset(name):
    offset = np.random.default_rng(2).uniform(-1, 1, 500)
    frame = simulate_family(name, 500, 4, offset)
    results = ss.dosk("y ~ .", frame, offset=offset, **OPTIONS[name]).fit()
    linear = results.model.family.apply_link(results.fittedvalues) - offset
    assert results.selected_variables == ["x0", "x1"] and results.converged
    assert np.std(linear - make_inputs(500, 4).y) < (0.6 if name == "binomial" else 0.13)


def test_exposure_equals_a_log_offset_in_cross_validation():
    exposure = np.random.default_rng(2).uniform(1, 20, 40)
    frame = simulate_family("poisson", 40, 2, np.log(exposure))
    first, second = (
        ss.dosk("y ~ .", frame, family="poisson", **option).fit(row_penalty=0, cv=3)
        for option in ({"exposure": exposure}, {"offset": np.log(exposure)})
    )
    np.testing.assert_allclose(first.fittedvalues, second.fittedvalues, rtol=1e-9)
    assert first.selected_variables == ["x0", "x1"]


@pytest.mark.parametrize("mean, shape", [(0.5, 0.3), (5, 1), (100, 2)])
def test_overdispersed_counts_rarely_select_noise(mean, shape):
    counts = []
    for seed in range(10):
        y = np.random.default_rng([1, seed]).negative_binomial(shape, shape / (shape + mean), 150)
        frame = make_table(150, 6, seed).assign(y=y)
        counts.append(len(ss.dosk("y ~ .", frame, family="poisson").fit().selected_variables))
    assert np.mean(counts) <= 0.5


def test_huber_loss_resists_gross_errors():
    frame, truth = simulate_family("gaussian", 150, 4), make_inputs(150, 4).y
    frame.loc[frame.index[:15], "y"] += np.random.default_rng(3).normal(0, 8, 15)
    robust, plain = (ss.dosk("y ~ .", frame, loss=loss).fit() for loss in ("huber", "squared"))
    assert robust.selected_variables == ["x0", "x1"]
    assert np.std(robust.fittedvalues - truth) < 0.15 < 0.3 < np.std(plain.fittedvalues - truth)


@pytest.mark.parametrize("name", ["huber", "gamma"])
def test_noiseless_response_converges(name):
    frame = make_inputs(100, 3).eval("y = y + 2")
    results = ss.dosk("y ~ .", frame, **OPTIONS[name]).fit()
    assert results.converged and np.abs(results.resid).max() < 0.01


@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "huber"])
@pytest.mark.parametrize("options", [{}, {"row_penalty": 0, "variable_penalty": 0.01, "cv": 3}])
def test_frequency_weights_equal_repeated_rows(name, options):
    frame, counts = simulate_family(name, 40, 3), np.random.default_rng(0).integers(1, 4, 40)
    weighted = ss.dosk("y ~ .", frame, freq_weights=counts, **OPTIONS[name]).fit(**options)
    repeated = ss.dosk("y ~ .", frame.loc[frame.index.repeat(counts)], **OPTIONS[name])
    np.testing.assert_allclose(
        weighted.predict(frame), repeated.fit(**options).predict(frame), rtol=1e-4
    )
