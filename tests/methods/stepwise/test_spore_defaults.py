"""What the posterior mean and its projection promise, in both SPORE models."""

import re

import numpy as np
import pandas as pd
import pytest

import sporestats as ss

pytestmark = [
    pytest.mark.parametrize("model", [ss.spore_foba, ss.spore_lasso]),
    pytest.mark.filterwarnings("ignore::sporestats.ExtrapolationWarning"),
]


def simulate_rows(expression, noise, row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(3, 1, (row_count, 4)), columns=list("abcd"))
    return rows.assign(y=rows.eval(expression) + rng.normal(0, noise, row_count))


def evaluate_equation_text(text, rows):
    code = text.partition(" = ")[2].replace("^", "**")
    code = re.sub(r"(?<=[\w)]) (?=[a-z(])", " * ", code)
    functions = {"clip": np.clip, "min": np.minimum, "max": np.maximum}
    return eval(code, functions | dict(rows.items()))


def test_a_shift_hardly_changes_the_predictions(model):
    rows = simulate_rows("a + (b - 3) ** 2 / 2 + (a - 3) * (c - 3)", 1.0)
    shifted = rows + [1000, -50, 1.7e9, 7, 0]
    first, second = (model("y ~ .", each).fit().fittedvalues for each in (rows, shifted))
    assert (first - second).std() < 0.1


def test_the_reference_level_does_not_matter(model):
    rows = simulate_rows("a", 0.7).assign(g=np.resize(list("pqrstu"), 300))
    rows["y"] += (rows.g == "p") * rows.b
    first, second = (model("y ~ .", each).fit() for each in (rows, rows.replace({"p": "z"})))
    assert any("g[T.p]" in term for term in first.selected_terms)
    np.testing.assert_allclose(first.fittedvalues, second.fittedvalues, atol=1e-6)


def test_an_unclear_curve_continues_linearly_and_the_text_says_so(model):
    fit = model("y ~ .", simulate_rows("a + cos(a) + (b - 3) * (c - 3) / 2", 1.0)).fit()
    far = pd.DataFrame({"a": [20.0, 40, 60], "b": 30, "c": 30, "d": 3})
    predicted = fit.predict(far)
    assert abs(np.diff(predicted, 2)[0]) < 1e-9 and predicted.abs().max() < 100
    np.testing.assert_allclose(evaluate_equation_text(fit.equation(17), far), predicted, rtol=1e-9)


@pytest.mark.parametrize(
    ("law", "loss", "size"),
    [("n**3", "squared", 250), ("n**3", "relative", 250), ("1.6**n", "relative", 40)],
)
def test_a_true_law_is_followed_beyond_the_data(model, law, loss, size):
    rows = pd.DataFrame({"n": np.linspace(3, 25, 60)})
    rows["y"] = rows.eval(law) * np.random.default_rng(0).lognormal(0, 0.03, 60)
    predicted = model("y ~ n", rows, loss=loss).fit().predict({"n": [size]})
    assert predicted.iloc[0] == pytest.approx(eval(law, {"n": size}), rel=0.15)


def test_slowed_runs_do_not_bias_the_equation(model):
    rows = simulate_rows("1 + a * a * b", 0, 120).abs()
    expected = rows.y.copy()
    rng = np.random.default_rng(0)
    rows["y"] *= rng.lognormal(0, 0.02, 120) * np.where(
        np.arange(120) < 15, rng.uniform(2, 6, 120), 1
    )
    assert (
        model("y ~ .", rows, loss="relative").fit().fittedvalues / expected - 1
    ).abs().mean() < 0.02


def test_a_large_sample_estimates_the_mean_of_skewed_noise(model):
    rows = simulate_rows("a", 0, 12_000)
    rows["y"] += (rows.b > 3) * (np.random.default_rng(1).exponential(2, 12_000) - 2)
    assert (model("y ~ .", rows).fit().fittedvalues - rows.a).std() < 0.06
