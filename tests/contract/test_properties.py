"""What must not matter to any model, on generated data."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sporestats as ss
from tests.contract.models import every_model, simulate_frame

pytestmark = pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
seeds = st.integers(0, 10_000)


def limit_examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True)


def assert_same_predictions(case, found, expected):
    # DOSK's objective is not convex, and its descent stops at a tolerance.
    np.testing.assert_allclose(found, expected, rtol=1e-6 if case.name == "DOSK" else 1e-9)


@every_model
@limit_examples(6)
@given(seed=seeds, order=st.permutations("abcgy"))
def test_the_order_of_rows_and_columns(case, seed, order):
    data = simulate_frame(36, seed)
    shuffled = data.sample(frac=1, random_state=seed)[list(order)]
    assert_same_predictions(
        case, *(case.fit_at_penalties("y ~ .", d).predict(data) for d in (shuffled, data))
    )


@every_model
@limit_examples(6)
@given(seed=seeds, exponents=st.tuples(*[st.integers(-9, 9)] * 3))
def test_units(case, seed, exponents):
    data = simulate_frame(36, seed)
    scaled = data.assign(**{n: data[n] * 10.0**e for n, e in zip("abc", exponents, strict=True)})
    assert_same_predictions(
        case, *(case.fit_at_penalties("y ~ .", d).fittedvalues for d in (scaled, data))
    )


@every_model
@limit_examples(6)
@given(seed=seeds)
def test_integer_weights_are_repeated_rows(case, seed):
    data = simulate_frame(36, seed)
    counts = np.random.default_rng(seed).integers(0, 4, 36)
    weighted = case.fit_at_penalties("y ~ .", data, weights=counts)
    repeated = case.fit_at_penalties("y ~ .", data.loc[data.index.repeat(counts)])
    assert_same_predictions(case, weighted.predict(data), repeated.predict(data))


@every_model
@limit_examples(4)
@given(seed=seeds, row=st.integers(0, 35))
def test_a_row_alone_and_the_callers_data(case, seed, row):
    data, weights = simulate_frame(36, seed), np.linspace(1, 2, 36)
    weights.flags.writeable = False
    res = case.fit_at_penalties("y ~ standardize(a) + cr(b, df=3) + c + g", data, weights=weights)
    np.testing.assert_allclose(res.predict(data[row : row + 1]), res.predict(data)[row], rtol=1e-10)
    pd.testing.assert_frame_equal(data, simulate_frame(36, seed), check_exact=True)


def predict_default_fit(case, data, new_rows, folds, **options):
    return case.cls.from_formula("y ~ .", data, **options).fit(cv=folds).predict(new_rows)


@every_model
@limit_examples(6)
@given(seed=seeds, order=st.permutations("abcgy"), family=st.sampled_from(["gaussian", "gamma"]))
def test_a_default_fit_ignores_order_names_and_units(case, seed, order, family):
    data, folds, rng = (
        simulate_frame(48, seed),
        pd.Series(np.arange(48) % 4),
        np.random.default_rng(seed),
    )
    expected = predict_default_fit(case, data, data, folds, family=family)
    units = dict(zip("abcy", 10 ** rng.uniform(-6, 6, 4), strict=True))
    changed = data.assign(**{name: data[name] * unit for name, unit in units.items()})[list(order)]
    changed = changed.rename(
        columns=dict(zip("abcg", rng.permutation([*"pqrs"]).tolist(), strict=True))
    )
    shuffled = changed.sample(frac=1, random_state=seed)
    # A polynomial's origins are rounded to a few decimal digits, in whatever the units are.
    tolerances = {"DOSK": 1e-3, "SporeFoBa": 0.01, "SporeLasso": 0.01}
    found = predict_default_fit(case, shuffled, changed, folds, family=family) / units["y"]
    np.testing.assert_allclose(found, expected, rtol=tolerances.get(case.name, 1e-5))


MAGNITUDES = st.sampled_from([0.0, 1.0, -1.0, 1e-300, 1e-9, 1e15, 1e140, 1e300])
ORDINARY = st.one_of(st.just(st.floats(-100, 100)), st.just(st.integers(-3, 3)))
VALUES = st.one_of(
    ORDINARY,
    ORDINARY,
    st.sampled_from(
        [
            MAGNITUDES,
            st.floats(),
            st.integers(),
            st.booleans(),
            st.floats(1, 2) | st.none(),
            st.sampled_from(["u", "v", "w", "", None]),
            st.sampled_from(["1", "2.5", 3, True, "?", (1, 2), 1j]),
            st.dates(),
        ]
    ),
)


@st.composite
def draw_frames(draw):
    rows = draw(st.integers(0, 14))
    names = ["y", *draw(st.lists(st.text(max_size=3), min_size=1, max_size=3, unique=True))]
    return pd.DataFrame(
        {n: draw(st.lists(draw(VALUES), min_size=rows, max_size=rows)) for n in names}
    )


@every_model
@limit_examples(40)
@given(data=draw_frames())
def test_any_frame_gives_finite_results_or_our_error(case, data):
    try:
        with warnings.catch_warnings(action="ignore", category=ss.ConvergenceWarning):
            res = case.fit_default("y ~ .", data)
    except ss.SporestatsError:
        return
    assert np.isfinite(res.params).all() and np.isfinite(res.fittedvalues).all()
    assert "Observations" in str(res.summary(diagnostics=False))
