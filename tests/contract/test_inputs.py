"""Every model reads an ordinary frame as the clean one, or says what is wrong with it."""

import csv
import io
import re

import numpy as np
import pandas as pd
import polars
import pytest

import sporestats as ss
from sporestats.design.limits import MAX_MAGNITUDE
from tests.contract.models import (
    FOBA,
    SPORE_FOBA,
    SPORE_LASSO,
    assert_same_fit,
    every_model,
    get_summary_text,
    parametrize_models,
    simulate_frame,
)

DATA = simulate_frame()
INCOMPLETE = DATA.assign(k=np.arange(48.0) % 7, f=pd.Series(DATA.c > 0, dtype=object))
INCOMPLETE = INCOMPLETE.mask(np.eye(48, 7, dtype=bool))
CONTAINERS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object),
    "polars": lambda d: polars.from_pandas(d.convert_dtypes()),
    "dict": lambda d: d.to_dict("list"),
    "category": lambda d: d.astype({"g": pd.CategoricalDtype(["never", "u", "v", "w"])}),
}


@every_model
@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_any_container_is_the_plain_frame(case, convert):
    formula = "y ~ . + I(k * f) - b + np.log(b)"
    plain, res = (
        case.fit_at_penalties(formula, INCOMPLETE),
        case.fit_at_penalties(formula, convert(INCOMPLETE)),
    )
    assert res.nobs == 41 and list(res.params.index) == list(plain.params.index)
    assert_same_fit(res, plain)
    np.testing.assert_allclose(res.predict(convert(INCOMPLETE)), plain.predict(INCOMPLETE))


@every_model
def test_arrays_and_formulas_agree(case):
    x = DATA[["a", "b", "c"]].set_axis(["x1", "x2", "x3"], axis=1)
    expected = case.fit_at_penalties("y ~ .", x.assign(y=DATA.y))
    for exog in (x, x.to_numpy(), np.column_stack([np.ones(48), x])):
        res = case.cls(DATA.y.to_numpy(), exog, **case.options).fit(**case.penalties)
        assert_same_fit(res, expected)
        np.testing.assert_allclose(res.predict(exog), expected.fittedvalues)


@every_model
def test_dot_is_every_column_that_no_option_uses(case):
    data = DATA.assign(w=DATA.b, site=np.arange(48) // 2)
    for formula, names in [("np.log(y) ~ .", "abcg"), ("y ~ . - b", "acg"), ("y ~ (.)**2", "abcg")]:
        res = case.fit_at_penalties(formula, data, weights="w", groups="site")
        assert res.model.design.specification.all_variables == tuple(names)


@every_model
def test_five_thousand_columns(case):
    x = np.random.default_rng(0).normal(size=(30, 5000))
    data = pd.DataFrame(x).add_prefix("v").assign(y=5 * x[:, 4321])
    assert (
        "v4321" in case.fit_default("y ~ " + " + ".join(data.columns[:-1]), data).selected_variables
    )


@every_model
def test_a_missing_row_is_dropped_before_a_transform_learns(case):
    data = pd.DataFrame({"x": [1, 2, np.nan, 5], "y": [2.0, 4, 6, 10]})
    res = case.fit_at_penalties("y ~ center(x)", data)
    np.testing.assert_allclose(res.model.exog[:, -1], np.array([1, 2, 5]) - 8 / 3)
    assert "3 (1 dropped)" in get_summary_text(res)
    assert case.fit_at_penalties("y ~ bs(x, df=3)", data).nobs == 3


@every_model
def test_empty_rows_and_columns_are_noted_and_change_nothing(case):
    lines = [f"{line},," for line in DATA.to_csv(index=False).splitlines()]
    data = pd.read_csv(io.StringIO("\n".join([*lines[:9], ",,,,,,", *lines[9:], ",,,,,,"])))
    res = case.fit_at_penalties("y ~ .", data)
    assert_same_fit(res, case.fit_at_penalties("y ~ .", DATA))
    assert "'Unnamed: 5'" in get_summary_text(res) and "2 rows with no values" in get_summary_text(
        res
    )


@every_model
def test_a_level_of_dropped_rows_is_not_a_level(case):
    data = pd.concat([DATA, DATA[:1].assign(g="gone", a=np.nan)])
    assert case.build("y ~ .", data).exog_names == case.build("y ~ .", DATA).exog_names


ODD_NAMES = ["a b", "a.b", "a-b", "1b", "class", "µg", "it's", "C", "Q", "np", "a:b", "exit()", 7]


@every_model
def test_odd_names_work_and_print_as_written(case):
    for start in range(0, len(ODD_NAMES), 3):
        names = dict(zip("abg", ODD_NAMES[start:], strict=False))
        data = DATA.rename(columns=names)
        res = case.fit_at_penalties("y ~ .", data)
        np.testing.assert_allclose(
            res.predict(data), case.fit_at_penalties("y ~ .", DATA).fittedvalues
        )
        for name in map(str, names.values()):
            assert name in res.selected_variables and name in get_summary_text(res)


@every_model
def test_a_column_named_intercept_is_not_the_intercept(case):
    res = case.fit_at_penalties("y ~ .", DATA.rename(columns={"a": "Intercept"}))
    assert res.params.index.is_unique and "Intercept" in res.selected_variables
    np.testing.assert_allclose(res.fittedvalues, case.fit_at_penalties("y ~ .", DATA).fittedvalues)


INVALID_INPUTS = {
    "marker": (
        "y ~ .",
        DATA.assign(c=DATA.c.astype(str).mask(DATA.c > 1, "?")),
        "'c'.*'\\?'.*na_values",
    ),
    "comma": ("y ~ .", DATA.assign(c="12,5"), "'c'.*'12,5'.*decimal=','"),
    "space": ("y ~ .", DATA.assign(c="1 200"), "'c'.*'1 200'.*thousands=' '"),
    "dates": ("y ~ .", DATA.assign(t=pd.date_range("2020", periods=48)), "'t'.*`. - t`"),
    "text dates": ("y ~ .", DATA.assign(t=["10/03/2004", "11/03/2004"] * 24), "'t'.*`. - t`"),
    "text times": ("y ~ .", DATA.assign(t=[f"{h:02}.00.00" for h in range(24)] * 2), "`. - t`"),
    "identifier": ("y ~ .", DATA.assign(id=[f"r{j}" for j in range(48)]), "'id'.*`. - id`"),
    "durations": ("y ~ .", DATA.assign(y=pd.to_timedelta(DATA.y, "s")), "total_seconds"),
    "duplicates": ("y ~ .", DATA.rename(columns={"b": "a"}), "columns are named 'a'"),
    "square": ("y ~ a**2", DATA, r"I\(a\*\*2\)"),
    "caret": ("y ~ I(a^2)", DATA, r"I\(a\*\*2\)"),
    "infinity": ("y ~ .", DATA.assign(c=[np.inf, -np.inf] + [0] * 46), "'c' is infinite in 2 rows"),
    "log of 0": ("y ~ np.log(c)", DATA.assign(c=range(48)), r"'np.log\(c\)' is infinite in 1 row"),
    "made NaN": ("np.sqrt(y) ~ a", DATA.assign(y=range(-3, 45)), r"sqrt\(y\).*NaN.* 3 rows"),
    "no rows": ("y ~ .", DATA.assign(y=np.nan), r"No rows are left.*'y' \(48 rows\)"),
    "itself": ("y ~ . + y", DATA, "'y' is among the predictors"),
}


@every_model
@pytest.mark.parametrize(
    ("formula", "data", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS
)
def test_bad_input_is_named(case, formula, data, message):
    with pytest.raises(ss.SporestatsError, match=message):
        case.build(formula, data)


@every_model
def test_a_negative_weight_is_counted(case):
    with pytest.raises(ss.SporestatsError, match="'w' is negative in 2 rows"):
        case.build("y ~ .", DATA.assign(w=range(-2, 46)), weights="w")


@parametrize_models(FOBA, SPORE_LASSO, SPORE_FOBA)
def test_relative_loss_needs_a_positive_response(case):
    with pytest.raises(ss.SporestatsError, match="'y' is zero or negative in 3 rows"):
        case.build("y ~ .", DATA.assign(y=range(-2, 46)), loss="relative")


@every_model
def test_users_text_stays_text(case):
    names = {"a": "<b>x</b>", "b": "a_b%$^$", "g": "=1+1", "y": "$\\oops{$"}
    data = DATA.replace({"w": "<i>$\\level$"}).rename(columns=names)
    res = case.fit_at_penalties(f"Q({names['y']!r}) ~ .", data)
    summary = res.summary(diagnostics=False)
    assert "&lt;b&gt;x&lt;/b&gt;" in summary.as_html()
    assert not re.search("<[bi]>", summary.as_html())
    assert r"a\_b\%\$" in summary.as_latex()
    assert not re.search(r"(?<!\\)[_%^]|\\oops|\\level", summary.as_latex())
    cells = [cell.strip() for row in csv.reader(io.StringIO(summary.as_csv())) for cell in row]
    assert any("=1+1" in cell for cell in cells) and not any(c.startswith("=") for c in cells)
    # matplotlib would fail to draw `$\oops{$` if it took it for mathematics.
    for figure in (res.plot_fit(), res.plot_effects()):
        figure.draw_without_rendering()


def test_a_column_passed_as_a_series_leaves_the_dot():
    rows = pd.DataFrame({"y": [1.0, 3, 2, 5], "x": [1.0, 2, 3, 4], "w": [1.0, 2, 1, 3]})
    assert ss.lasso("y ~ .", rows, weights=rows.w).exog_names == ["Intercept", "x"]
    assert ss.lasso("y ~ .", rows, weights=rows.w**2).exog_names == ["Intercept", "x", "w"]


@every_model
@pytest.mark.parametrize("scale", [MAX_MAGNITUDE / 2, 2 / MAX_MAGNITUDE])
def test_units_at_the_limits_do_not_change_the_fit(case, scale):
    data = DATA.assign(a=DATA.a / DATA.a.abs().max(), y=DATA.y / DATA.y.max())
    scaled = data.assign(a=data.a * scale, y=data.y / scale)
    expected, actual = (case.fit_default("y ~ .", each) for each in (data, scaled))
    assert actual.selected_terms == expected.selected_terms and "a" in actual.selected_variables
    np.testing.assert_allclose(actual.predict(scaled) * scale, expected.fittedvalues, rtol=1e-3)


@pytest.mark.parametrize("name", ["y", "a", "w"])
@pytest.mark.parametrize("scale", [1e40, 1e-40])
@pytest.mark.parametrize("formula", ["y ~ a + b", "y ~ a:g"])
def test_units_beyond_the_limits_are_refused(name, scale, formula):
    data = DATA.assign(w=1.0)
    with pytest.raises(ss.LimitError, match=f"magnitude in '{name}' .* 1e-36 and 1e\\+36"):
        ss.lasso(formula, data.assign(**{name: data[name] * scale}), weights="w")
