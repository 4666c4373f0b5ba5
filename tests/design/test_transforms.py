"""Transforms and contrasts against patsy, and R's syntax against its definitions."""

import json

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import sporestats as ss
from sporestats.core.terms import Factor
from sporestats.design.stored import restore_expression, store_expression
from sporestats.design.transforms import convert_patsy_state
from tests.design.helpers import (
    build_design,
    get_columns,
    has_same_span,
    make_frame,
    rebuild_columns,
)

DATA = make_frame(120).assign(**{"dose mg": lambda data: data.b**3})
NEW = make_frame(30, seed=1).assign(a=np.linspace(-1, 1, 30), b=np.linspace(1.1, 1.9, 30))
NEW["dose mg"] = NEW.b**3


def draw_term(rng):
    """Return a call of a transform or of `C`, with a random subset of its keyword arguments."""

    def draw_call(name, first, *arguments, **options):
        keywords = [f"{k}={rng.choice(v)}" for k, v in options.items() if rng.random() < 0.5]
        return f"{name}({', '.join([str(rng.choice(first)), *arguments, *keywords])})"

    x, flags = ["a", "x=a", "center(a)", "np.sin(a)"], [True, False]
    size = str(rng.choice(["df=5", "df=6", "knots=[-0.3, 0.4]"]))
    bounds = {"lower_bound": [-4], "upper_bound": [5]}
    contrasts = ["Sum", "Helmert", "Poly", "Diff", "Treatment(1)", "Sum(0)", "[[1], [2], [-3]]"]
    terms = [
        draw_call("bs", x, size, degree=[0, 1, 2, 3], include_intercept=flags, **bounds),
        draw_call(rng.choice(["cr", "cc"]), x, size, constraints=["'center'"], **bounds),
        draw_call("te", ["cr(a, df=3)"], "cc(b, df=3)", constraints=["'center'", "[1] * 9"]),
        draw_call("standardize", [*x, "bs(b, 3)"], center=flags, rescale=flags, ddof=[1, 2]),
        draw_call("center", [*x, "k", "bs(b, 4, None, 2, True)"]),
        draw_call("C", ["g", "data=g"], contrast=contrasts, levels=["['w', 'u', 'v']"]),
        draw_call("C", ["k"], contrast=["Poly([1, 2, 4, 8])", "Helmert", "Treatment(3)"]),
    ]
    return terms[rng.integers(len(terms))]


@pytest.mark.parametrize("seed", range(80))
def test_transforms_and_contrasts_match_patsy_on_training_and_new_rows(seed):
    rng = np.random.default_rng(seed)
    operator, ending = rng.choice([" + ", ":", " * "]), rng.choice(["", " - 1", " + f"])
    right = operator.join(dict.fromkeys([draw_term(rng), draw_term(rng)])) + ending
    design, expected = build_design(f"y ~ {right}", DATA), patsy.dmatrix(right, DATA)
    names, info = list(design.layout.column_names), expected.design_info
    assert sorted(design.layout.parameter_names) == sorted(info.column_names), right
    order = [info.column_name_indexes[name] for name in names]
    assert_allclose(design.dataset.x, expected[:, order], atol=1e-9, err_msg=right)
    expected = patsy.dmatrix(info, NEW)[:, order]
    assert_allclose(rebuild_columns(design, NEW), expected, atol=1e-9, err_msg=right)
    states = [each.expression.states for each in design.specification.inputs if each.expression]
    assert json.loads(json.dumps(states)) == states and '"_' not in json.dumps(states)


@pytest.mark.parametrize(
    "code",
    ["center(a)", "scale(a)", "bs(a, 5)", "cr(a, 4)", "cc(a, 3, constraints='center')", "te(a, b)"],
)
def test_format1_states_convert_to_the_learned_ones(code):
    (factor,) = patsy.dmatrix(code, DATA).design_info.factor_infos.values()
    (transform,) = factor.state["transforms"].values()
    (expected,) = build_design(f"y ~ {code}", DATA).specification.inputs[0].expression.states
    actual = convert_patsy_state(vars(transform))
    assert actual.keys() == expected.keys()
    for key in (key for key in expected if expected[key] is not None):
        assert_allclose(np.array(actual[key], dtype=float), expected[key], atol=1e-12)


@pytest.mark.parametrize("origin", [0, 2000, 1.7e9])
def test_poly_is_the_orthonormal_basis_of_the_powers(origin):
    x = np.arange(120.0) ** 1.5 // 10
    q, r = np.linalg.qr(np.vander(x - x.mean(), 5, increasing=True))
    design = build_design("y ~ poly(a, 4)", DATA.assign(a=x + origin))
    assert_allclose(design.dataset.x, (q * np.sign(np.diag(r)))[:, 1:], atol=1e-7)


def test_ns_is_a_natural_spline_with_knots_at_quantiles():
    design, knots = build_design("y ~ ns(a, df=4)", DATA), np.quantile(DATA.a, np.linspace(0, 1, 5))
    cardinal = CubicSpline(knots, np.eye(5), bc_type="natural")
    assert design.dataset.x.shape[1] == 4
    assert has_same_span(np.column_stack([np.ones(120), design.dataset.x]), cardinal(DATA.a))
    assert_allclose(rebuild_columns(design, {"a": knots[:1]}), 0, atol=1e-12)
    beyond = rebuild_columns(design, {"a": knots[-1] + np.arange(4)})
    assert_allclose(np.diff(beyond, 2, axis=0), 0, atol=1e-10)


@pytest.mark.parametrize(
    ("right", "reference"),
    [
        ("poly(a, 3) * g", "(a + I(a**2) + I(a**3)) * g"),
        ("poly(log(b), degree=2, raw=TRUE) - 1", "np.log(b) + I(np.log(b)**2) - 1"),
        ("poly(a, 1) + sqrt(b) + exp(a)", "a + np.sqrt(b) + np.exp(a)"),
        ("factor(k) + as.factor(g):log(b, base=2)", "C(k) + g:np.log2(b)"),
        ("`dose mg` + log10(`dose mg`) + I(g == '`')", "Q('dose mg') + np.log(b)"),
        (
            "ns(a, knots=c(-1, 0.5), Boundary.knots=c(-2, 2))",
            "cr(a, knots=[-1, 0.5], lower_bound=-2, upper_bound=2) - 1",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
def test_r_syntax_fits_predicts_saves_and_exports(right, reference, tmp_path):
    fit, expected = ss.lasso(f"y ~ {right}", DATA).fit(alpha=0), smf.ols(f"y ~ {reference}", DATA)
    fit.save(tmp_path / "fit.spore")
    loaded = ss.load(tmp_path / "fit.spore")
    for each in (fit, loaded, smf.ols(loaded.formula, DATA).fit()):
        assert_allclose(each.predict(NEW), expected.fit().predict(NEW), atol=1e-5)


@pytest.mark.parametrize("term", ["poly(a, 3)", "poly(a + b, 3, raw=True)", "ns(center(a), 3)"])
def test_one_column_of_a_basis_is_exported_exactly(term):
    design = build_design(f"y ~ {term} - 1", DATA)
    for j in range(3):
        x = patsy.dmatrices(design.specification.write_formula([(Factor(j),)]), DATA)[1]
        assert_allclose(x, design.dataset.x[:, [j]], atol=1e-10)


@pytest.mark.parametrize("knots", [["code", 1.0], [0.0] * 5000])
def test_a_stored_state_must_be_a_few_numbers(knots):
    expression = build_design("y ~ ns(a, 3)", DATA).specification.inputs[0].expression
    stored = store_expression(expression)._replace(states=[{"knots": knots, "intercept": False}])
    with pytest.raises(ValueError, match="convert string|out of range"):
        restore_expression(stored, {})


def test_the_callers_functions_take_precedence_over_rs():
    names = {"log": np.log10, "offset": np.negative, "poly": np.power, "factor": 3}
    design = build_design("y ~ log(b) + offset(a) + poly(b, 3) + factor(f)", DATA, names)
    expected = pd.concat([np.log10(DATA.b), -DATA.a, DATA.b**3, DATA.f * 1.0], axis=1)
    assert_allclose(get_columns(design), expected)
