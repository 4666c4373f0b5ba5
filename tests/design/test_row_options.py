"""`freq_weights`, `exposure`, `order_by`, `groups` and `offset(...)`, from option to dataset."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import sporestats as ss
from tests.design.helpers import build_design, make_frame

DATA = make_frame()
COUNTS = DATA.assign(y=np.random.default_rng(0).poisson(3 * DATA.b * np.exp(DATA.a / 2)))


def test_one_mask_covers_frequencies_exposure_and_order():
    data = DATA[["y", "a"]].assign(n=DATA.k * 1.0, hours=DATA.b, day=np.arange(60.0)[::-1] // 2)
    for row, name in enumerate(["n", "hours", "day"]):
        data.loc[row, name] = np.nan
    data.loc[3, ["n", "hours"]] = 0
    design = build_design("y ~ .", data, freq_weights="n", exposure="hours", order_by="day")
    assert design.layout.term_names == ("a",) and design.index.tolist() == list(range(4, 60))
    assert design.dataset.frequencies.dtype.kind == "i"
    assert_array_equal(design.dataset.frequencies, DATA.k[4:])
    assert_allclose(design.dataset.offset, np.log(DATA.b[4:]))
    assert_array_equal(design.dataset.times, data.day[4:])
    assert design.notes[0] == "Left out 1 row where freq_weights is 0."


@pytest.mark.parametrize(
    "right",
    [
        "center(a) + standardize(b, ddof=1)",
        "bs(a, df=6) + ns(b, 4) + poly(a, 3)",
        "cr(a, df=4, constraints='center') + cc(b, df=3, constraints='center')",
        "te(cr(a, df=3), cr(b, df=3), constraints='center')",
    ],
)
def test_transforms_learn_from_frequencies_as_from_repeated_rows(right):
    data = DATA.assign(n=np.arange(60) % 5)
    counted = build_design(f"y ~ {right}", data, freq_weights="n").dataset
    repeated = build_design(f"y ~ {right}", data.loc[data.index.repeat(data.n)]).dataset
    assert_allclose(np.repeat(counted.x, counted.frequencies, axis=0), repeated.x, atol=1e-10)


def test_a_table_of_counts_has_no_identifier():
    data = DATA[:8].assign(site=list("pqrstuvw"), n=10)[["y", "site", "n"]]
    assert build_design("y ~ .", data, freq_weights="n").dataset.x.shape == (8, 7)


RANKS = np.resize([2, 0, 1], 60)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([-1.5, 2, 1e9]),
        pd.Series([2**60, 2**60 + 1, 2**60 + 2]),
        pd.Series(["9", "10", "11"]),
        pd.Series(pd.date_range("2020", periods=3, tz="UTC")),
        pd.Series(pd.date_range("2020", periods=3).date),
        pd.Series(pd.period_range("2020", periods=3, freq="M")),
        pd.Series(["2019-12-31", "2020-01-01", "2020-01-01T08:00"]),
        pd.Series(["low", "mid", "high"], dtype=pd.CategoricalDtype(["low", "mid", "high"], True)),
    ],
    ids=range(8),
)
def test_order_by_gives_dense_ranks(values):
    data = DATA.assign(t=values.take(RANKS).array)
    for order_by in ("t", data.t[::-1], data.t.array):
        assert_array_equal(build_design("y ~ a", data, order_by=order_by).dataset.times, RANKS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freq_weights": "b"}, "'b' is fractional .* in 60 rows"),
        ({"freq_weights": DATA.k - 2}, "'freq_weights' is negative in 15 rows"),
        ({"freq_weights": DATA.k * 0}, "No rows are left"),
        ({"freq_weights": DATA.k * 1e18}, "too large"),
        ({"exposure": DATA.k - 1}, "'exposure' is zero or negative in 15 rows"),
        ({"order_by": "g"}, "order_by holds labels with no defined order"),
        ({"order_by": ["10/03/2004", "11/03/2004"] * 30}, "pd.to_datetime"),
        ({"order_by": "day"}, "no column 'day' to use as order_by"),
        ({"groups": ["g", "b"]}, "groups .* every combination has one row"),
        ({"groups": DATA[["g", "b"]]}, "groups .* every combination has one row"),
    ],
)
def test_invalid_row_options_name_the_cause(options, message):
    with pytest.raises(ss.SporestatsError, match=message):
        build_design("y ~ a", DATA, **options)


@pytest.mark.parametrize(
    ("right", "options"),
    [
        (".", {"exposure": "b", "offset": "shift"}),
        (". + offset(log(b))", {"offset": "shift"}),
        ("offset(shift) + . + offset(log(b))", {}),
    ],
)
def test_offsets_add_up_as_in_statsmodels(right, options, tmp_path):
    data = COUNTS[["y", "a", "b"]].assign(shift=COUNTS.k / 10)
    family = sm.families.Poisson()
    expected = smf.glm("y ~ a", data, family=family, offset=data["shift"], exposure=data.b).fit()
    fit = ss.lasso(f"y ~ {right}", data, family="poisson", **options).fit(alpha=0)
    assert_allclose(fit.params, expected.params, rtol=1e-5)
    refit = ss.lasso(fit.formula, data, family="poisson", **options).fit(alpha=0)
    fit.save(tmp_path / "fit.spore")
    for each in (fit, refit, ss.load(tmp_path / "fit.spore")):
        for new in (data.assign(b=2 * data.b), data.assign(b=2 * data.b).to_dict("list")):
            assert_allclose(each.predict(new), 2 * expected.fittedvalues, rtol=1e-5)


def test_new_rows_need_their_exposure():
    fit = ss.lasso("y ~ a", COUNTS, family="poisson", exposure=COUNTS.b.to_numpy()).fit(alpha=0)
    with pytest.raises(ss.SporestatsError, match="exposure="):
        fit.predict(COUNTS)
    with pytest.raises(ss.SporestatsError, match="no offset="):
        fit.predict(COUNTS, exposure=1, offset=0)
    assert_allclose(fit.predict(COUNTS, exposure=1) * COUNTS.b, fit.fittedvalues)
    with pytest.warns(ss.ExtrapolationWarning, match="'exposure' .* 1 row"):
        assert fit.predict(COUNTS[:2], exposure=[-1, 1]).isna().tolist() == [True, False]
