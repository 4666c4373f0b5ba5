"""Joint tests of variables, linear restrictions, and the adjustments for the number of tests."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_series_equal
from statsmodels.stats.multitest import multipletests

import sporestats as ss
from tests.calibration import Cell


def simulate_rows(seed=0, row_count=600, effect=0.25):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
    rows["g"] = rng.choice(list("pqrs"), row_count)
    mean = effect * (rows.g.isin(["q", "s"]) + np.cos(2 * rows.a)) + rows.b
    return rows.assign(y=mean + rng.normal(size=row_count))


def test_a_factor_and_a_spline_get_about_the_f_test():
    rows, formula = simulate_rows(), "y ~ g + bs(a, df=5) + b + c"
    fit = ss.lasso(formula, rows, keep=["g", "bs(a, df=5)"]).fit()
    expected = smf.ols(formula, rows).fit().wald_test_terms(scalar=True).table.pvalue
    actual = fit.variable_pvalues
    assert list(actual.index) == list("abcg")
    assert_allclose(np.log(actual[["g", "a"]]), np.log(list(expected[["g", "bs(a, df=5)"]])), 0.3)
    assert actual["c"] == pytest.approx(fit.pvalues["c"])


def test_a_joint_test_does_not_depend_on_the_reference_level():
    rows = simulate_rows(row_count=100)
    fits = [ss.foba("y ~ .", data).fit() for data in (rows, rows.replace({"p": "z"}))]
    assert_series_equal(*(fit.variable_pvalues for fit in fits))


def test_a_joint_test_holds_its_level_under_unequal_variance():
    pvalues = []
    for seed in range(60):
        rows = simulate_rows(seed, 120, effect=0)
        rows["g"] = np.repeat(list("pqrs"), [6, 6, 8, 100])
        rows["y"] *= np.where(rows.g == "s", 1, 4)
        pvalues.append(ss.foba("y ~ g", rows, keep=["g"]).fit().variable_pvalues["g"])
    assert np.mean(np.less(pvalues, 0.05)) <= 0.1


@pytest.mark.parametrize("column_count", [10, 90])
@pytest.mark.parametrize("adjust", ["holm-sidak", "fdr_bh"])
def test_adjustments_are_statsmodels(adjust, column_count):
    cell = Cell("foba", 80, column_count, signals=3, size=0.7)
    fit = cell.fit(cell.draw(0))
    plain, table = fit.inference(adjust=None)[1:], fit.inference(adjust=adjust)[1:]
    assert_allclose(table.pvalue, multipletests(plain.pvalue, method=adjust)[1])
    assert (table.upper > plain.upper).all()
    if adjust == "fdr_bh":
        assert ((table.lower * table.upper > 0) == (table.pvalue < 0.05)).all()
    with pytest.raises(ss.SporestatsError, match="fdr_bh"):
        fit.inference(adjust="bonferroni")


def test_restrictions_are_tested_as_in_statsmodels():
    rows, formula = simulate_rows(), "y ~ g + a + b + c"
    rows["y"] *= 0.5 + np.abs(rows.c)
    fit, expected = (
        ss.lasso(formula, rows).fit(),
        smf.ols(formula, rows).fit(cov_type="HC2", use_t=True),
    )
    covariance = fit.cov_params()
    assert_allclose(np.diag(covariance), fit.bse**2)
    assert_allclose(
        covariance, expected.cov_params().loc[covariance.index, covariance.index], 0.3, 1e-5
    )
    restrictions = "g[T.q] = g[T.s], b + c = 1"
    actual, reference = fit.t_test(restrictions), expected.t_test(restrictions)
    assert_allclose(actual.effect, reference.effect)
    assert_allclose(actual.conf_int(), reference.conf_int(), atol=0.02)
    joint, reference = fit.wald_test(restrictions), expected.wald_test(restrictions, scalar=True)
    assert_allclose([joint.statistic, joint.pvalue], [reference.statistic, reference.pvalue], 0.2)
    assert fit.wald_test("b = 1").pvalue == pytest.approx(fit.t_test("b = 1").pvalue)


def test_a_wald_test_holds_its_level_with_few_groups():
    pvalues, groups = [], np.arange(100) // 5
    for seed in range(60):
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(100, 7)) + rng.normal(size=(20, 7))[groups]
        fit = ss.FoBa(values[:, 0], values[:, 1:], groups=groups).fit(max_terms=1)
        pvalues.append(fit.wald_test(np.eye(7)[1:]).pvalue)
    assert np.mean(np.less(pvalues, 0.05)) <= 0.1


@pytest.mark.parametrize(
    ("model", "restriction", "message"),
    [
        ("spore_foba", "b = 1", "no covariance"),
        ("dosk", "b = 1", "no coefficients"),
        ("foba", "absent = 1", "not a linear restriction"),
        ("foba", "copy = 1", "determine 'copy'"),
    ],
)
def test_a_restriction_without_a_test_says_why(model, restriction, message):
    fit = getattr(ss, model)("y ~ .", simulate_rows(row_count=40).eval("copy = a")).fit()
    with pytest.raises(ss.SporestatsError, match=message):
        fit.t_test(restriction)


def test_a_polynomial_test_finds_a_pure_interaction_and_not_its_correlate():
    rows = simulate_rows(row_count=200)
    rows = rows.assign(y=rows.y - rows.b + rows.a * rows.c, b=rows.a + 0.5 * rows.b)
    pvalues = ss.spore_foba("y ~ .", rows).fit().variable_pvalues
    assert list(pvalues.index[pvalues < 0.05]) == ["a", "c", "g"]


def test_an_overfitted_polynomial_has_no_significant_term():
    for seed in range(3):
        rows = Cell("spore_foba", 50, 30, signals=0).draw(seed)
        fit = ss.spore_foba("y ~ .", rows).fit(epsilon=1e-9, max_terms=10)
        assert fit.inference("naive").pvalue.min() < 1e-4 and fit.pvalues[1:].min() > 0.05
