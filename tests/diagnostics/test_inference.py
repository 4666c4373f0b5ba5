import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from statsmodels.stats.multitest import multipletests

import sporestats as ss
from sporestats.diagnostics.inference import Tests as SplitTests
from tests.calibration import Cell, compute_rates, score_tests
from tests.contract.families import InverseGaussian


def test_debiased_tests_are_full_least_squares_adjusted_for_the_candidates():
    rows = Cell("lasso", 50, 6, signals=2, noise="unequal variance").draw(0)
    table = ss.lasso("y ~ .", rows, keep=["x5"]).fit().inference()
    full = smf.ols("y ~ x0 + x1 + x2 + x3 + x4 + x5", rows).fit(cov_type="HC2", use_t=True)
    assert_allclose(table.estimate, full.params)
    assert_allclose(table.std_err, full.bse)
    adjusted = multipletests(full.pvalues[1:6], method="holm-sidak")[1]
    assert_allclose(table.pvalue[1:6], adjusted, atol=0.03)
    assert table.pvalue["x5"] == pytest.approx(full.pvalues["x5"], abs=0.02)


def test_a_split_interval_holds_the_values_that_are_not_rejected():
    rng = np.random.default_rng(0)
    estimate = rng.normal(1, 0.1, (20, 1))
    estimate[:5] = np.nan
    parts = np.full((20, 1), 0.2), np.full((20, 1), 30.0), rng.integers(2, 6, (20, 1))
    for end in SplitTests(estimate, *parts).compute_interval(0.05):
        assert SplitTests(estimate - end, *parts).compute_pvalues() == pytest.approx(0.05)
    slopes = np.full((20, 1), 0.05), np.full((20, 1), -0.02)
    for end in SplitTests(estimate, *parts, *slopes).compute_interval(0.05):
        assert SplitTests(estimate - end, *parts, *slopes).compute_pvalues() == pytest.approx(0.05)
    adjusted = 2 * stats.t.sf(estimate / 0.2, 30) * parts[2]
    assert SplitTests(estimate, *parts).compute_pvalues() == pytest.approx(
        np.sort(adjusted, 0)[7] / 0.4
    )


@pytest.mark.parametrize(
    "cell",
    [
        Cell("foba", 100, 20, signals=0),
        *(Cell("foba", 100, 20, noise=n) for n in ["unequal variance", "replicated", "clustered"]),
        Cell("foba", 200, 8, signals=2, noise="overdispersed"),
        Cell("foba", 200, 8, signals=2, noise="uneven weights"),
        Cell("foba", 200, 8, signals=2, noise="skewed", columns="small levels"),
        Cell("foba", 200, 6, signals=0, rho=0.9, noise="serial"),
    ],
    ids=str,
)
def test_false_rejections_are_rare_and_intervals_cover(cell):
    rates = compute_rates([score_tests(cell, seed, ["ours"]) for seed in range(60)]).loc["ours"]
    assert stats.binom.sf(round(60 * rates.false) - 1, 60, 0.05) > 0.01
    assert not cell.signals or rates.coverage >= 0.93


def test_the_naive_refit_rejects_noise_and_splitting_does_not():
    rows = [Cell("foba", 60, 100, signals=0).draw(seed) for seed in range(5)]
    fits = [ss.foba("y ~ .", data).fit(epsilon=1e-9, max_terms=3) for data in rows]
    assert all(fit.inference("naive").pvalue[1:].min() < 0.05 for fit in fits)
    assert all(fit.inference("split").pvalue[1:].min() > 0.05 for fit in fits)


@pytest.mark.parametrize("method", [None, "split"])
def test_strong_signals_are_found_among_more_columns_than_rows(method):
    cell = Cell("lasso", 100, 150, signals=2, size=2)
    fit = cell.fit(cell.draw(0))
    table = fit.inference(method)
    assert list(table.pvalue[1:].loc[lambda p: p < 0.05].index) == list(cell.truth)
    assert (table.std_err.isna() == (method == "split")).all()
    assert 1 < table.lower["x0"] < 2 < table.upper["x0"] < 3
    assert fit.inference(method, alpha=0.5).lower["x0"] > table.lower["x0"]


def test_polynomial_models_test_terms_and_variables():
    cell = Cell("spore_foba", 200, 6, signals=3, size=1)
    fit = cell.fit(cell.draw(0))
    assert (fit.pvalues[list(cell.truth)] < 1e-3).all()
    assert (fit.variable_pvalues[["x0", "x1", "x2", "x3"]] < 1e-3).all()
    with pytest.raises(ss.SporestatsError, match="split"):
        fit.inference("debiased")


def test_a_correlate_does_not_inherit_the_significance_of_the_true_column():
    cell = Cell("foba", 100, 60, signals=3, size=0.5, rho=0.9, chain=True)
    false = compute_rates([score_tests(cell, seed) for seed in range(15)]).false
    assert false["ours"] < 0.15 < false["naive"]


def test_a_kept_term_does_not_inherit_the_effect_of_its_confounders():
    cell = Cell("foba", 80, 100, signals=3, rho=0, noise="confounded keep")
    false = compute_rates([score_tests(cell, seed) for seed in range(10)]).false
    assert false["ours"] < 0.25 < false["naive"]


def test_splits_with_other_terms_do_not_test_the_intercept():
    cell = Cell("lasso", 60, 100, signals=3, size=0.8, rho=0)
    for seed in range(3):
        rows = cell.draw(seed) + 10
        fit = cell.fit(rows)
        lower, upper = fit.inference("split").loc["Intercept", ["lower", "upper"]]
        assert lower < smf.ols(fit.formula, rows).fit().params["Intercept"] < upper


def test_splitting_accepts_a_groups_rows_that_agree_on_the_chosen_terms():
    rng = np.random.default_rng(0)
    rows = Cell("foba", 80, 60, signals=0).draw(0).assign(treated=np.arange(80) // 2 % 2)
    rows["y"] = 3 * rows.treated + 0.45 * rows.x0 + rng.normal(size=80)
    fit = ss.foba("y ~ .", rows, groups=np.arange(80) // 2).fit()
    assert fit.inference("split").pvalue["treated"] < 0.01


def test_rare_flags_are_not_significant_under_zero_inflated_noise():
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(40):
        y = rng.gamma(0.1, size=300)
        fit = ss.Lasso(y, 1.0 * (rng.random((300, 8)) < 0.05)).fit(alpha=0)
        rejection_count += (fit.pvalues[1:] < 0.05).any()
    assert rejection_count <= 3


def test_separation_gives_about_the_likelihood_ratio_pvalue():
    x = np.linspace(-1, 1, 60)
    fit = ss.Lasso(1 * (x > 0), x[:, None], family="binomial").fit()
    assert stats.chi2.sf(120 * np.log(2), 1) < fit.pvalues["x1"] < 1e-9
    assert fit.conf_int().loc["x1", 0] > 0
    counts = np.append(np.zeros(15), np.random.default_rng(0).poisson(4, 45))
    fit = ss.Lasso(counts, 1.0 * (np.arange(60) < 15)[:, None], family="poisson").fit()
    assert fit.pvalues["x1"] < 1e-6 and fit.conf_int().loc["x1", 1] < 0


def test_a_fit_without_selection_is_tested_on_all_rows():
    rows = Cell("lasso", 90, 12, signals=1, size=1.2, noise="binary").draw(0)
    table = ss.lasso("y ~ .", rows, family="binomial").fit(alpha=0).inference()
    reference = sm.Logit(rows.y, sm.add_constant(rows.drop(columns="y"))).fit(disp=0)
    assert_allclose(table.std_err, reference.bse, rtol=0.2)


@pytest.mark.parametrize("column_count", [4, 120])
@pytest.mark.parametrize("method", [None, "split"])
def test_aliased_terms_are_not_significant(column_count, method):
    rows = Cell("foba", 100, column_count, signals=2, size=2, rho=0).draw(0)
    pvalues = ss.foba("y ~ .", rows.assign(copy=-rows.x0)).fit().inference(method).pvalue
    assert list(pvalues[1:].loc[lambda p: p < 0.05].index) == ["x2"]


def test_errors_on_sampled_discrete_predictors_are_the_usual_robust_ones():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.geometric(0.35, (8000, 3)), columns=list("abc"))
    rows["y"] = np.sqrt(rows.a * rows.b) + rng.normal(size=8000)
    expected = smf.ols("y ~ a + b + c", rows).fit(cov_type="HC2").bse
    assert_allclose(ss.foba("y ~ .", rows).fit().bse, expected, rtol=0.05)


def test_a_user_defined_family_is_tested_as_in_statsmodels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    y = rng.wald(np.exp(0.3 * x[:, 0]), 8)
    family = sm.families.InverseGaussian(sm.families.links.Log())
    reference = sm.GLM(y, sm.add_constant(x), family).fit()
    table = ss.Lasso(y, x, family=InverseGaussian()).fit().inference()
    assert_allclose(table.estimate, reference.params, atol=1e-5)
    assert_allclose(table.std_err, reference.bse, rtol=0.2)


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        ("skewed", {}),
        ("skewed", {"weights": "w"}),
        ("skewed", {"groups": "g"}),
        ("skewed", {"order_by": "g"}),
        ("heavy tails", {"loss": "huber"}),
        ("binary", {"family": "binomial"}),
        ("counts", {"family": "poisson"}),
    ],
    ids=str,
)
def test_frequencies_give_the_diagnostics_of_repeated_rows(noise, options):
    rng = np.random.default_rng(1)
    rows = Cell("lasso", 60, 3, signals=1, size=1, noise=noise).draw(0)
    rows = rows.assign(n=rng.geometric(0.5, 60), w=rng.lognormal(size=60), g=np.arange(60) // 2)
    if noise != "skewed":
        rows[["x0", "x1", "x2"]] = np.sign(rows[["x0", "x1", "x2"]])
    formula, repeated = "y ~ x0 + x1 + x2", rows.loc[rows.index.repeat(rows.n)]
    actual = ss.lasso(formula, rows, freq_weights="n", **options).fit(alpha=0.03)
    expected = ss.lasso(formula, repeated, **options).fit(alpha=0.03)
    for name in "nobs", "llf", "ssr", "rsquared", "cv_error", "cv_std_err", "importance":
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-4, err_msg=name)
    for compute in (
        lambda fit: fit.inference(),
        lambda fit: fit.inference("split"),
        lambda fit: fit.stability(20),
        lambda fit: fit.get_prediction(rows).summary_frame(),
    ):
        assert_frame_equal(compute(actual), compute(expected), rtol=1e-3)
