import copy
import pickle
import re

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sporestats as ss
from sporestats.core.terms import Factor, evaluate_monomials, get_monomial_columns
from sporestats.design import Formula
from tests.design.helpers import (
    build_design,
    get_columns,
    has_same_span,
    make_frame,
    rebuild_columns,
)

DATA = make_frame(240)
ALL_COLUMNS = "(a + b + k + g + f)"
ATOMS = [".", "a", "b", "g", "f", "C(k)", "np.log(b)", "bs(a, df=4)", "C(g, Sum)", "0", "1"]
RIGHT_SIDES = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from("++-*:/"), inner),
        st.builds("({})".format, inner),
        st.builds("({} + {})**2".format, inner, inner),
    ),
    max_leaves=4,
)


def assert_matches_patsy(right):
    actual = build_design(f"y ~ {right}", DATA)
    expected = patsy.dmatrix(right.replace(" .", f" {ALL_COLUMNS}"), DATA, return_type="dataframe")
    assert actual.layout.intercept == ("Intercept" in expected)
    expected = expected.drop(columns="Intercept", errors="ignore")
    assert sorted(actual.layout.column_names) == sorted(expected.columns)
    np.testing.assert_allclose(get_columns(actual)[expected.columns], expected, atol=1e-12)
    np.testing.assert_array_equal(rebuild_columns(actual, DATA), actual.dataset.x)


@pytest.mark.parametrize(
    "right",
    [
        " .",
        " . - b",
        "( .)**2",
        " . - 1",
        "0 + g:f + a",
        "g*a - a",
        "g/a",
        "(a + g + f)**3 - a:g",
        "bs(a, df=5):g + cr(b, df=3) + cc(a, df=3)",
        "te(cr(a, df=3), cr(b, df=3), constraints='center')",
        "center(a) + standardize(center(b)) + I(a > 0) + I(g == 'u')",
        "C(g, Treatment('v')) + C(k, Poly) + C(f, Helmert):a",
        "C(g, levels=['w', 'u', 'v'])",
    ],
)
def test_columns_and_their_names_match_patsy(right):
    assert_matches_patsy(right)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(RIGHT_SIDES)
def test_any_formula_has_patsys_terms(right):
    try:
        expanded = right.replace(".log", "_log").replace(".", ALL_COLUMNS).replace("_log", ".log")
        expected = patsy.ModelDesc.from_formula(expanded).rhs_termlist
    except patsy.PatsyError:
        with pytest.raises(ss.SporestatsError):
            build_design(f"y ~ {right}", DATA)
        return
    try:
        layout = build_design(f"y ~ {right}", DATA).layout
    except ss.SporestatsError as error:
        assert re.search("with itself|`- 1`", str(error)) or expected in ([], [patsy.INTERCEPT])
        return
    actual = {frozenset(name.split(":")) for name in layout.term_names}
    actual |= {frozenset()} if layout.intercept else set()
    assert actual == {frozenset(factor.code for factor in term.factors) for term in expected}


def test_dot_leaves_out_columns_used_by_options():
    design = build_design("np.exp(y) ~ .", DATA, weights="b", offset="a", groups="g")
    assert design.layout.term_names == ("k", "f")
    assert len(build_design("y ~ .", DATA, groups=["g", "f"]).specification.all_variables) == 5
    assert build_design("y ~ .", DATA, groups=["g", "f"]).dataset.cluster_count == 6


def test_sum_coding_keeps_the_span_and_the_main_effects_labels():
    plain, summed = (
        build_design("y ~ g*f + a*g", DATA, sum_coded_interactions=s) for s in (False, True)
    )
    ones = np.ones((len(DATA), 1))
    assert has_same_span(np.hstack([ones, plain.dataset.x]), np.hstack([ones, summed.dataset.x]))
    assert {"g[T.v]", "g[S.u]:f[S.False]", "a:g[S.v]"} <= set(summed.layout.column_names)
    assert summed.layout.is_factor.tolist() == [True, True, False, False, False]


def test_thousands_of_columns_in_any_notation():
    values = np.random.default_rng(0).normal(size=(4, 5001))
    data = pd.DataFrame(values, columns=["y", *(f"v{j}" for j in range(5000))])
    written = " + ".join(data.columns[1:])
    for right in (".", written, f"{written} - 1"):
        np.testing.assert_array_equal(build_design(f"y ~ {right}", data).dataset.x, values[:, 1:])


@pytest.mark.parametrize("term", ["a**2", "a^2", "I(a^2)", "np.log(a ^ 2)", "a*a", "a:a"])
def test_powers_that_patsy_would_misread_are_refused(term):
    with pytest.raises(ss.SporestatsError, match=r"I\(a\*\*2\)"):
        build_design(f"y ~ {term}", DATA)


def test_integer_powers_do_not_overflow():
    data = DATA.assign(n=np.arange(240, dtype=np.int32) * 100_000)
    np.testing.assert_allclose(
        build_design("y ~ I(n**4)", data).dataset.x[:, 0], (data.n * 1.0) ** 4
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("", "one response"),
        ("~ .", "one response"),
        ("y + a ~ b", "one response"),
        ("y - a ~ b", r"I\(y - a\)"),
        ("y - 1 ~ b", r"I\(y - a\)"),
        ("y ~ a + -1", "`- 1`"),
        ("y ~ a + (0 + b)", "`- 1`"),
        ("y ~ a + (1 | g)", "groups='g'"),
        ("y ~ a + (1 + a || `k`)", "groups='k'"),
        ("y ~ a + (1 | g/k)", "groups='g'"),
        ("y ~ a - offset(b)", r"offset\(-x\)"),
        ("y ~ a:offset(b)", "a term of its own"),
        ("y ~ a + offset(g)", "one numeric column"),
        ("y ~ poly(k, 4)", "less than the 4 distinct values"),
        ("y ~ poly(a, b, degree=2)", "one variable"),
        ("y ~ ns(k, df=9)", "lower df"),
        ("y ~ C(g, levels=['u', 'v'])", "levels lacks 'w'"),
        ("y ~ k.clip(upper=k.quantile(0.9))", "other rows"),
        ("y ~ a.cumsum()", "other rows"),
        ("y ~ k.isin(a // 1)", "other rows"),
        (". ~ a", "right of"),
        ("y ~ 1", "no predictor"),
        ("y ~ . - .", "no predictor"),
        ("y ~ . - bb", "no column 'bb'. Did you mean 'b'"),
        ("y ~ a ~ b", "a single `~`"),
        ("y ~ (a", "cannot be read"),
        ("y ~ a + 'b", "cannot be read"),
        ("y ~ a b", r'Q\("a b"\)'),
        ("y ~ 2*a", r"I\(...\)"),
        ("y ~ (.)**a", "whole number"),
        ("y ~ .^2", r"\*\*2"),
        ("y ~ tanh(b)", "np.tanh"),
        ("y ~ np.log(.)", "cannot be read"),
        ("y ~ a + y", "among the predictors"),
        ("np.exp(y) ~ a:y", "among the predictors"),
        ("y ~ I(a - a.mean())", "on its own"),
        ("y ~ I(a > a.median())", "on its own"),
        ("y ~ I(a.sum())", "each of the 240 rows"),
        ("y ~ np.log(a)", r"'np.log\(a\)' is undefined \(NaN\) in \d+ rows"),
        ("y ~ np.log(k - 1)", "infinite in 60 rows"),
        ("y ~ bs(np.log(k - 1), df=4)", "infinite or undefined in 60 rows"),
        ("y ~ bs(a, df=10**9)", "knots at most"),
        ("y ~ C(g, Treatment('z'))", "contrast"),
        ("y ~ C(g, levels=5)", "list of the levels"),
        ("y ~ " + "(a:" * 600 + "b" + ")" * 600, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_formulas_name_the_cause(formula, message):
    with pytest.raises(ss.SporestatsError, match=message):
        build_design(formula, DATA)


def double(x):
    return 2 * x


def test_the_callers_functions_and_constants_are_seen_and_kept():
    knots, scale, center = [-0.5, 0.5], 3, "a name that hides no function"
    formula = Formula.from_caller("y ~ bs(a, knots=knots) + double(b) + I(center(k) * scale)")
    design = build_design(formula.text, DATA, formula.namespace)
    assert formula.namespace["center"] is center
    np.testing.assert_allclose(design.dataset.x[:, -1], scale * (DATA.k - 2.5))
    knots.append(0.7)
    for duplicate in (design, pickle.loads(pickle.dumps(design)), copy.deepcopy(design)):
        np.testing.assert_array_equal(rebuild_columns(duplicate, DATA), design.dataset.x)


@pytest.mark.parametrize("term", ["z", "np.log(z)", "I(a * z)", "I(a * other.b)", "I(a + listed)"])
def test_data_never_comes_from_a_variable(term):
    names = {"z": DATA.b.to_numpy(), "other": DATA, "listed": DATA.b.tolist()}
    with pytest.raises(ss.SporestatsError, match="no column '(z|other|listed)'"):
        build_design(f"y ~ {term}", DATA, names)


def test_terms_are_found_in_any_notation():
    design = build_design("y ~ Q('a b') + I(b**2) + g:k", DATA.rename(columns={"a": "a b"}))
    names = ["a b", 'Q("a b")', "I(b**2)", "I(b ** 2)", "k:g"]
    assert [design.get_term_index(name, "keep") for name in names] == [0, 0, 1, 1, 2]
    for unknown in ("b", "a + (", "'", "", "\\a", "\na"):
        with pytest.raises(ss.SporestatsError, match="keep names .* The terms are 'a b'"):
            design.get_term_index(unknown, "keep")


ODD = DATA.assign(n=np.int32(50_000) * DATA.k.astype("int32"), Q=DATA.a**2, I=DATA.b**2)
ODD = ODD.assign(**{"a b": DATA.b + DATA.a**2, "µg": np.exp(DATA.a), "np_": DATA.k.astype("int8")})


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(
        [
            (DATA, "y ~ ."),
            (DATA, "y ~ g*a + C(k, Sum) - 1"),
            (DATA, "y ~ bs(b, df=4) + g:f + k // 2"),
            (ODD, "y ~ . - a - b - k"),
            (ODD.drop(columns=["Q", "I"]), "y ~ I(n**3) + np.log(Q('a b')) + np.sqrt(µg) + np_"),
            (DATA.set_axis(["y", *range(5)], axis=1), "y ~ ."),
        ]
    ),
    st.booleans(),
    st.data(),
)
def test_the_exported_formula_spans_exactly_the_terms(case, summed, draws):
    data, formula = case
    design = build_design(formula, data, sum_coded_interactions=summed)
    x = design.dataset.x
    shapes = [
        Factor(j, transform, power)
        for j in range(x.shape[1])
        for transform in ["identity", "complement", *["log", "reciprocal"] * int(x[:, j].min() > 0)]
        for power in (1, 2)
    ]
    singles = draws.draw(st.sets(st.integers(0, x.shape[1] - 1)))
    product = st.lists(st.sampled_from(shapes), min_size=1, max_size=2, unique_by=lambda f: f[:2])
    monomials = [(Factor(j),) for j in singles] + draws.draw(
        st.lists(product.map(tuple), min_size=1, max_size=3)
    )
    expected = evaluate_monomials(monomials, x[:, get_monomial_columns(monomials)])
    expected = np.column_stack([expected, np.full(len(x), float(design.layout.intercept))])
    y, actual = patsy.dmatrices(design.specification.write_formula(monomials), data)
    assert has_same_span(actual, expected)
    np.testing.assert_array_equal(np.ravel(y), design.dataset.y)


def test_the_exported_formula_is_readable():
    specification = build_design("y ~ a + g + b + k", DATA).specification
    terms = [(Factor(0),), (Factor(1),), (Factor(2),), (Factor(3, power=2), Factor(4))]
    assert specification.write_formula(terms) == "y ~ a + g + I(b**2):k"
    assert specification.write_formula(terms[1:2]) == "y ~ I(1.0 * (g == 'v'))"
    assert specification.write_formula([]) == "y ~ 1"
