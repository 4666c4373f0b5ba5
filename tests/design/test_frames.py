import decimal
import io
import re
import tracemalloc

import numpy as np
import pandas as pd
import polars
import pytest
from scipy import sparse

import sporestats as ss
from sporestats.core.families import Binomial, Gaussian, Poisson, Relative
from sporestats.design import DesignRequest, build_design_from_arrays
from tests.design.helpers import GAUSSIAN, build_design, get_columns, make_frame, rebuild_columns

DATA = make_frame()
X, Y = DATA[["a", "b", "k"]].to_numpy(), DATA.y.to_numpy()


def build_from_arrays(endog, exog, **options):
    return build_design_from_arrays(endog, exog, DesignRequest(GAUSSIAN, **options))


@pytest.mark.parametrize(
    "convert", [lambda v: v, str, lambda v: f" {v} ", lambda v: decimal.Decimal(repr(v))]
)
def test_numbers_in_an_object_column_are_numbers(convert):
    data = DATA.assign(a=pd.Series([None, *map(convert, DATA.a.tolist()[1:])], dtype=object))
    design = build_design("y ~ a + np.exp(a)", data)
    np.testing.assert_array_equal(design.dataset.x[:, 0], DATA.a[1:])
    np.testing.assert_array_equal(rebuild_columns(design, data)[1:], design.dataset.x)


@pytest.mark.parametrize(
    ("values", "example", "advice"),
    [
        (["1.5", "?", "3"], "?", "na_values="),
        (["0", "1", "-"], "-", "na_values="),
        (["0", "1", "n.a."], "n.a.", "na_values="),
        (["1.5", "2.5", "oops"], "oops", "na_values="),
        (["12,5", "3", "n.a."], "12,5", "decimal="),
        (["1 200", "950"], "1 200", "thousands="),
        (["1,200,000", "950"], "1,200,000", "thousands="),
        (["1.200,5", "3,25"], "1.200,5", "thousands="),
        (["01234", "90210"], "01234", "C(t)"),
        ([f"{j}%" for j in range(20)], "0%", "converters="),
        ([f"${j}.50" for j in range(20)], "$0.50", "converters="),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ .", "y ~ np.log(t)", "y ~ I(t * 2)", "t ~ a"])
def test_numbers_read_as_text_are_never_levels(values, example, advice, formula):
    pattern = f"Column 't' .*{re.escape(repr(example))}.*{re.escape(advice)}"
    with pytest.raises(ss.SporestatsError, match=pattern):
        build_design(formula, DATA.assign(t=np.resize(values, 60)))


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("t", ["2", "4", "more"]),
        ("t", ["1.2.10", "1.3.0", "2.0.1"]),
        ("t", ["10 mg", "20 mg", "40 mg"]),
        ("t", ["?", "none", "some"]),
        ("t", ["2020-01-01", "2021-01-01", "2022-01-01"]),
        ("C(t)", ["01", "1", "?"]),
        ("C(t)", [2**60, 2**60 + 1, 2**60 + 2]),
        ("C(t)", pd.date_range("2020", periods=3)),
        ("C(t.dt.year)", pd.date_range("2020", periods=3, freq="YS")),
        ("t", pd.cut([0, 1, 2], 3)),
    ],
)
def test_labels_are_levels(term, values):
    data = DATA.assign(t=pd.Series(values).take(np.arange(60) % 3).array)
    design = build_design(f"y ~ {term}", data)
    np.testing.assert_array_equal(design.dataset.x, np.eye(3)[np.arange(60) % 3, 1:])
    np.testing.assert_array_equal(rebuild_columns(design, data), design.dataset.x)


@pytest.mark.parametrize(
    ("text", "options", "advice"),
    [
        (DATA.to_csv(index=False, sep=";"), {}, "whole line is in one column.*sep="),
        (DATA.to_csv(index=False, sep="\t"), {}, "whole line is in one column.*sep="),
        (DATA.to_csv(index=False, sep=";", decimal=","), {"sep": ";"}, "decimal=','"),
        ("Run times,,,,,\n" + DATA.to_csv(index=False), {}, "columns are 'Run times'"),
        (DATA.to_csv(index=False).replace("y,", "y ,"), {}, "Did you mean 'y '"),
        (DATA.to_csv(index=False).replace("y,", "Y,"), {}, "Did you mean 'Y'"),
        (DATA.to_csv(index=False).replace(",u,", ",u ,", 1), {}, "'u', 'u ', .* spacing"),
        (DATA.to_csv(index=False), {"index_col": 0}, "reset_index"),
        (DATA.to_csv(index=False) + "Total,,,,,\n", {}, "'y' holds numbers as text.*'Total'"),
    ],
    ids=range(9),
)
def test_a_badly_read_file_names_the_cause(text, options, advice):
    with pytest.raises(ss.SporestatsError, match=advice):
        build_design("y ~ .", pd.read_csv(io.StringIO(text), **options))


@pytest.mark.parametrize("read_csv", [pd.read_csv, polars.read_csv])
@pytest.mark.parametrize("index", [range(60), range(120, 0, -2), [f"r{j}" for j in range(60)]])
def test_a_saved_index_is_left_out_of_the_dot(read_csv, index):
    data = read_csv(io.StringIO(DATA.set_axis(index).to_csv()))
    design, expected = build_design("y ~ .", data), build_design("y ~ .", DATA)
    pd.testing.assert_frame_equal(get_columns(design), get_columns(expected))
    assert "saved index" in design.notes[0]


def test_a_saved_index_that_the_formula_names_is_a_term():
    design = build_design("y ~ a + `Unnamed: 0`", pd.read_csv(io.StringIO(DATA.to_csv())))
    assert design.layout.term_names == ("a", "Unnamed: 0")


def assign_levels(counts, dtype=object):
    return DATA.assign(t=pd.Series(np.repeat(list(counts), list(counts.values())), dtype=dtype))


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({"east": 38, "East": 2, "west": 20}, "'east', 'East'.* letter case"),
        ({"east": 4, "EAST": 1, "west": 55}, "'east', 'EAST'.* letter case"),
        ({"far east": 20, "far  east": 20, "west": 20}, "spacing"),
        ({"caf\u00e9": 20, "cafe\u0301": 20, "bar": 20}, r"cafe\\u0301.* accents"),
    ],
)
def test_a_variant_of_a_level_is_refused_unless_declared(counts, cause, dtype):
    data = assign_levels(counts, dtype)
    for formula in ("y ~ .", "y ~ a:t"):
        with pytest.raises(ss.SporestatsError, match=rf"Column 't' .*{cause}.*C\(t\)"):
            build_design(formula, data)
    assert build_design("y ~ C(t)", data).dataset.x.shape == (60, 2)


def test_levels_whose_case_has_a_meaning_stay_apart():
    design = build_design("y ~ t", assign_levels({"AA": 48, "Aa": 11, "aa": 1}))
    assert design.layout.column_names == ("t[T.Aa]", "t[T.aa]")
    assert "letter case" in design.notes[0]


@pytest.mark.parametrize("emptiness", [{"a": 40}, {"a": 15, "b": 15, "g": 15}])
def test_the_dot_does_not_drop_most_rows(emptiness):
    data, start = DATA.copy(), 0
    for name, count in emptiness.items():
        data.loc[start : start + count - 1, name] = np.nan
        start += count
    with pytest.raises(ss.SporestatsError, match=f"Only {60 - start} rows are left .* 'a'"):
        build_design("y ~ .", data)
    assert len(build_design(f"y ~ . + {' + '.join(emptiness)}", data).dataset) == 60 - start
    assert len(build_design("a ~ k", data).dataset) == 60 - emptiness["a"]


@pytest.mark.parametrize("dtype", ["category", pd.CategoricalDtype(["50", "5", "100"], True)])
def test_polars_categories_and_series_are_read_as_in_pandas(dtype):
    data = DATA.assign(dose=pd.Series(["50", "5", "100"] * 20).astype(dtype))
    other_dtype = polars.Categorical if isinstance(dtype, str) else polars.Enum([*dtype.categories])
    other = polars.from_pandas(data.astype({"dose": str})).cast({"dose": other_dtype})
    actual, expected = (build_design("y ~ .", d, weights=d["b"]) for d in (other, data))
    assert "b" not in actual.layout.term_names and "dose[T.5]" in actual.layout.column_names
    pd.testing.assert_frame_equal(get_columns(actual), get_columns(expected))
    reversed_index = build_design("y ~ a", data.set_axis(range(59, -1, -1)), weights=other["b"])
    np.testing.assert_array_equal(reversed_index.dataset.precisions, DATA.b)


@pytest.mark.parametrize("term", ["g", "C(g)", "g.str.upper()"])
def test_an_unseen_level_gives_nan_and_one_warning(term):
    design = build_design(f"y ~ {term} + log(b)", DATA)
    data = DATA.assign(g=["new", *DATA.g[1:]], b=[1, -1, *DATA.b[2:]])
    with pytest.warns(ss.ExtrapolationWarning, match=r"(?i)g.* holds 'new'.*log\(b\)") as caught:
        x = rebuild_columns(design, data)
    assert len(caught) == 1 and np.isnan(x[0, :2]).all() and np.isnan(x[1, 2])
    np.testing.assert_array_equal(x[2:], design.dataset.x[2:])


def test_empty_columns_leave_interactions_too_unless_they_are_named():
    data = DATA.assign(empty=np.nan, blank=" ")
    pd.testing.assert_frame_equal(
        get_columns(build_design("y ~ .**2", data)), get_columns(build_design("y ~ .**2", DATA))
    )
    with pytest.raises(ss.SporestatsError, match=r"No rows are left .* 'empty' \(60 rows\)"):
        build_design("y ~ a + empty", data)


def test_one_mask_covers_all_row_options():
    data = DATA.assign(w=1.0, o=DATA.b, fold=np.arange(60) % 5.0).set_axis(range(100, 160))
    for row, name in enumerate(["y", "a", "w", "o", "g"]):
        data.loc[100 + row, [name, "fold"]] = np.nan
    data.loc[105, "w"] = 0
    design = build_design("y ~ a", data, weights=data.w[::-1], offset="o", groups="g")
    assert design.index.tolist() == list(range(106, 160)) and design.dropped_count == 6
    np.testing.assert_array_equal(design.dataset.offset, data.o.iloc[6:])
    for labels in ("fold", data.fold[::-1], data.fold.to_numpy()):
        np.testing.assert_array_equal(design.encode_labels(labels, "cv"), np.arange(54) % 5)
    with pytest.raises(ss.SporestatsError, match=r"missing in 'y' \(1 row\)"):
        build_design("y ~ a", data, missing="raise")
    with pytest.raises(ss.SporestatsError, match="'cv' is missing in 3 rows"):
        build_design("y ~ a", data).encode_labels("fold", "cv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "w"}, "no column 'w' to use as weights"),
        ({"weights": "g"}, "'g' must be numeric"),
        ({"weights": np.ones(5)}, "5 values, but the data has 60 rows"),
        ({"weights": np.ones((60, 2))}, "one column"),
        ({"weights": np.zeros(60)}, "No rows are left"),
        ({"weights": DATA.b[1:]}, "lacks 1 of the data's labels"),
        ({"weights": DATA.b.set_axis([0] * 60)}, "repeats"),
        ({"offset": np.full(60, np.inf)}, "infinite in 60 rows"),
        ({"groups": ["g", "h"]}, "no column 'h'"),
        ({"missing": "none"}, "'drop', 'raise'"),
        ({"keep": 2.5}, "keep names 2.5"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ss.SporestatsError, match=message):
        build_design("y ~ a", DATA, **options)


def test_a_binomial_response_has_two_classes():
    binomial, text = Binomial(), np.where(DATA.f, "yes", "no")
    for values, event in ((DATA.f, True), (DATA.f * 1, None), (text, "yes")):
        design = build_design("y ~ a", DATA.assign(y=values), family=binomial)
        assert design.event == event and design.dataset.y.tolist() == DATA.f.tolist()
    assert build_design("I(k > 2) ~ a", DATA, family=binomial).dataset.y.sum() == 30
    for values in (DATA.g, DATA.k, DATA.k % 2 + 1, True, 0):
        with pytest.raises(ss.SporestatsError, match="two classes"):
            build_design("y ~ a", DATA.assign(y=values), family=binomial)


@pytest.mark.parametrize("family", [Poisson(), Relative("identity"), Gaussian("log")])
def test_the_response_must_suit_the_family(family):
    with pytest.raises(ss.SporestatsError, match="'y' is .*negative in 15 rows"):
        build_design("y ~ a", DATA.assign(y=DATA.k - 1.5), family=family)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        sparse.csr_array,
        np.ma.array,
        lambda x: x.astype(object),
    ],
)
def test_matrices_of_any_kind_give_one_design(convert):
    design = build_from_arrays(Y[:, None], convert(X))
    assert design.layout.column_names == ("x1", "x2", "x3")
    np.testing.assert_array_equal(design.dataset.x, X)
    np.testing.assert_array_equal(rebuild_columns(design, convert(X)), X)


def test_a_column_of_ones_is_the_intercept_and_new_rows_may_omit_it():
    with_ones = np.insert(X, 1, 1, axis=1)
    for exog in (with_ones, pd.DataFrame(with_ones)):
        design = build_from_arrays(Y, exog, intercept=False)
        assert design.layout.intercept
        for new in (X, with_ones, exog, pd.DataFrame(with_ones)):
            np.testing.assert_array_equal(rebuild_columns(design, new), X)
    with pytest.raises(ss.SporestatsError, match="2 columns, but the model was made from 4"):
        rebuild_columns(design, X[:, :2])


def test_a_series_is_matched_to_the_frame_and_is_not_its_own_predictor():
    design = build_from_arrays(DATA.y[::-1], DATA.drop(columns="y"))
    np.testing.assert_array_equal(design.dataset.y, Y)
    pd.testing.assert_frame_equal(get_columns(design), get_columns(build_design("y ~ .", DATA)))
    with pytest.raises(ss.SporestatsError, match="'y' is among the predictors"):
        build_from_arrays(DATA.y, DATA)
    assert build_from_arrays(X[:, 1], X).notes == ("Equal to the response: 'x2'.",)


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_copied_once_in_its_own_order(order):
    x = np.asarray(np.random.default_rng(0).normal(size=(4000, 100)), order=order)
    tracemalloc.start()
    design = build_from_arrays(x[:, 0] + 1, x)
    assert design.dataset.groups is None
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (
        peak < 1.1 * x.nbytes
        and design.dataset.x.flags[order]
        and not np.shares_memory(x, design.dataset.x)
    )
    x[-1, -1] = np.inf
    with pytest.raises(ss.SporestatsError, match="'x100' is infinite in 1 row"):
        build_from_arrays(x[:, 0] + 1, x)


@pytest.mark.parametrize("order", "CF")
def test_notes_name_copied_and_constant_columns(order):
    x = np.random.default_rng(0).choice([-1.0, 0.0], (30_000, 50))
    x[:, 7], x[:, 8], x[:, 9] = np.where(x[:, 2], x[:, 2], -0.0), 3.0, x[:, 3]
    x[:, 10], x[-1, 9:11] = 3.0, 5.0
    assert build_from_arrays(np.arange(30_000), np.asarray(x, order=order)).notes == (
        "Constant on the rows in use: 'x9'.",
        "'x8' is a copy of 'x3'. The data cannot tell copies apart.",
    )


def test_equal_rows_are_separate_observations():
    dataset = build_design("y ~ a + g", pd.concat([DATA] * 3)).dataset
    assert dataset.groups is None and dataset.cluster_count == 180


@pytest.mark.parametrize(
    "row",
    [
        DATA.iloc[[7]],
        DATA.iloc[7],
        DATA.iloc[7].to_dict(),
        DATA.iloc[[7]].to_dict("list"),
        DATA.iloc[[7]].to_dict("records"),
        DATA.iloc[[7]].to_records(),
    ],
    ids=range(6),
)
def test_one_row_in_any_form(row):
    design = build_design("y ~ center(a)*g + C(k) + f + bs(b, df=4)", DATA)
    np.testing.assert_array_equal(rebuild_columns(design, row), design.dataset.x[[7]])


def test_no_rows_give_no_rows():
    assert rebuild_columns(build_design("y ~ g + bs(b, df=4) + a", DATA), DATA[:0]).shape == (0, 7)


def test_new_rows_need_their_offset():
    named, unnamed = (
        build_design("y ~ a", DATA, offset=given).specification for given in ("b", DATA.b)
    )
    np.testing.assert_array_equal(named.build(DATA, [0]).offset, DATA.b)
    np.testing.assert_array_equal(unnamed.build(DATA, [0], DATA.b[::-1]).offset, DATA.b)
    with pytest.raises(ss.SporestatsError, match="offset="):
        unnamed.build(DATA, [0])
    with pytest.raises(ss.SporestatsError, match="no column 'b' to use as offset"):
        named.build(DATA[["a"]], [0])


def test_only_numeric_variables_have_ranges():
    design = build_design("y ~ np.log(b) + C(k) + g + a", DATA)
    ranges = design.compute_ranges(design.specification.all_variables)
    assert ranges == {name: (DATA[name].min(), DATA[name].max()) for name in "ab"}
    np.testing.assert_array_equal(
        rebuild_columns(design, design.build_frame("abkg")), design.dataset.x
    )
