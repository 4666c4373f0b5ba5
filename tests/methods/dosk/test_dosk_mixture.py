"""The linear part, the sum of kernels and the unequal noise of a bare fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sporestats as ss
from sporestats.core.errors import OptionError
from tests.methods.dosk.simulation import make_table


def evaluate_trend(x):
    return 2 * np.sin(2 * x[:, 0]) + x[:, 1:4] @ [1.0, -0.5, 0.5]


@pytest.fixture(scope="module")
def skewed():
    """A table with multiplicative noise and a factor, its model and the bare fit."""
    frame = make_table(90, 5, truth=lambda x: np.sin(2 * x[:, 0]) / 2 + x[:, 1] / 2)
    frame = frame.assign(g=np.tile(list("abc"), 30), y=np.exp(frame.y))
    frame["y"] += 1.0 * (frame.g == "b")
    model = ss.dosk("y ~ .", frame)
    return frame, model, model.fit()


def test_a_trend_is_followed_beyond_the_data():
    fit = ss.dosk("y ~ .", make_table(120, 6, truth=evaluate_trend)).fit()
    new = make_table(200, 6, seed=1, noise=0)
    new["x1"] *= 4
    assert fit.selected_variables == ["x0", "x1", "x2", "x3"]
    with pytest.warns(ss.ExtrapolationWarning):
        predicted = fit.predict(new)
    assert np.std(predicted - evaluate_trend(new.to_numpy())) < 0.3
    assert "Only linear: x1, x2" in " ".join(str(fit.summary(diagnostics=False)).split())


def test_a_named_kernel_has_no_added_parts(skewed):
    start = ss.dosk("y ~ .", skewed[0], kernel="matern").fit().penalties["start"]
    assert set(start) == {"kernel", "gamma", "weights"}


def test_the_reported_start_defines_the_kernel(skewed):
    frame, _, fit = skewed
    start = fit.penalties["start"]
    assert start["variance_slope"] > 0 and len(start["components"]) > 1
    values = fit.kernel(frame) @ fit.dual_coef.to_numpy() + fit.intercept
    assert_allclose(values, fit.fittedvalues, atol=1e-8)
    assert set(fit.selected_terms) == set(start["weights"]).union(
        *(each["rates"] for each in start["components"])
    )


def test_a_component_adds_its_closed_form():
    frame = make_table(40, 2)
    part = {"kernel": "linear", "amplitude": 0.5, "rates": {"x1": 3.0}}
    start = {"kernel": "laplacian", "gamma": 2.0, "weights": {"x0": 1}, "components": [part]}
    model = ss.dosk("y ~ .", frame, standardize=False, intercept=False)
    fit = model.fit(select="evidence", start=start, ridge_penalty=0.01)
    x0, x1 = frame.x0.to_numpy(), frame.x1.to_numpy()
    expected = np.exp(-2 * np.abs(x0[:, None] - x0)) + 1.5 * np.outer(x1, x1)
    assert_allclose(fit.kernel(frame, frame), expected, atol=1e-12)


def test_penalties_reproduce_the_fit_and_it_saves(skewed, tmp_path):
    frame, model, fit = skewed
    again = model.fit(**fit.penalties)
    assert_allclose(again.fittedvalues, fit.fittedvalues, atol=1e-6)
    again.save(tmp_path / "fit.spore")
    loaded = ss.load(tmp_path / "fit.spore")
    assert_allclose(loaded.predict(frame), again.fittedvalues)
    assert str(loaded.summary()) == str(again.summary()) and loaded.penalties == again.penalties


def test_cvxpy_states_the_same_objective(skewed):
    _, model, fit = skewed
    options = {name: value for name, value in fit.penalties.items() if name != "select"}
    options["variable_penalty"] = 0.01
    fast = model.fit(**options)
    problem = model.problem("rows", **options | {"start": fast.penalties["start"]})
    assert problem.solve("CLARABEL") == pytest.approx(fast.objective, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"components": 1}, "list of dicts"),
        ({"components": [{"kernel": "linear"}]}, "amplitude"),
        ({"components": [{"kernel": "linear", "amplitude": 1, "rates": {"z": 1}}]}, "'z'"),
        ({"variance_slope": 9}, "variance_slope"),
    ],
)
def test_an_invalid_start_is_rejected(skewed, change, message):
    _, model, fit = skewed
    with pytest.raises(OptionError, match=message):
        model.fit(**fit.penalties | {"start": fit.penalties["start"] | change})
