"""The estimates and standard errors of kept terms, at any width and with clustered errors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import expit
from statsmodels.iolib.summary2 import summary_col

import sporestats as ss
from tests.calibration import draw_confounded

MODELS = ["lasso", "foba", "spore_lasso", "spore_foba"]


@pytest.mark.parametrize("column_count", [6, 130])
@pytest.mark.parametrize("model", MODELS)
def test_a_kept_term_has_the_estimate_and_error_of_the_true_controls(model, column_count):
    rows, controls = draw_confounded(0, 120, column_count, response_slope=0.2)
    fitted = getattr(ss, model)("y ~ .", rows, keep=["d"])
    fit = fitted.fit()
    oracle = sm.OLS(rows.y, sm.add_constant(rows[["d", *controls]])).fit()
    assert fit.params["d"] == pytest.approx(fit.inference().estimate["d"])
    assert abs(fit.params["d"] - oracle.params["d"]) < oracle.bse["d"] / 2
    assert fit.bse["d"] == pytest.approx(oracle.bse["d"], rel=0.2)
    assert list(summary_col([fit]).tables[0].iloc[:, 0]).count(f"({fit.bse['d']:.4f})")
    assert_allclose(fitted.fit(**fit.penalties).params, fit.params, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "family"),
    [
        ({"family": "binomial"}, sm.families.Binomial()),
        ({"family": "poisson", "exposure": np.full(300, 2.0)}, sm.families.Poisson()),
        ({"family": "gamma"}, sm.families.Gamma(sm.families.links.Log())),
        ({"loss": "relative"}, sm.families.Gamma(sm.families.links.Log())),
        ({"loss": "huber"}, sm.families.Gaussian()),
    ],
    ids=["binomial", "poisson", "gamma", "relative", "huber"],
)
def test_double_selection_works_in_every_family(options, family):
    rng, (rows, controls) = np.random.default_rng(0), draw_confounded(1, 300, 170)
    linear = 0.3 * rows.d - 0.1 * rows[controls].sum(axis=1)
    rows["y"] = {
        "Binomial": rng.binomial(1, expit(linear)),
        "Poisson": rng.poisson(np.exp(linear)),
        "Gamma": rng.gamma(4, np.exp(linear)),
        "Gaussian": rng.normal(linear),
    }[type(family).__name__]
    fit = ss.foba("y ~ .", rows, keep=["d"], **options).fit()
    oracle = sm.GLM(rows.y, sm.add_constant(rows[["d", *controls]]), family).fit()
    assert fit.params["d"] == pytest.approx(fit.inference().estimate["d"])
    assert abs(fit.params["d"] - oracle.params["d"]) < oracle.bse["d"]
    assert fit.bse["d"] == pytest.approx(oracle.bse["d"], rel=0.25)


def test_a_treatment_of_whole_clusters_is_covered_among_wide_controls():
    is_covered = []
    for seed in range(20):
        rng, (clusters, _) = np.random.default_rng(seed), draw_confounded(seed, 60, 70)
        rows = clusters.loc[np.repeat(range(60), 3)].reset_index(names="g")
        rows = rows.assign(z=rng.normal(size=180), y=rows.y + rng.normal(size=180))
        lower, upper = ss.foba("y ~ .", rows, keep=["d"], groups="g").fit().conf_int().loc["d"]
        is_covered.append(lower < 0.5 < upper < lower + 1.5)
    assert sum(is_covered) >= 16


def test_frequencies_give_the_wide_tests_of_repeated_rows():
    rows, _ = draw_confounded(0, 60, 80)
    counts = np.random.default_rng(0).integers(1, 3, 60)
    weighted = ss.foba("y ~ .", rows, keep=["d"], freq_weights=counts).fit()
    repeated = ss.foba("y ~ .", rows.loc[rows.index.repeat(counts)], keep=["d"]).fit()
    assert_frame_equal(weighted.inference(), repeated.inference(), rtol=1e-4)


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"firm": np.repeat(range(50), 40), "year": np.tile(range(40), 50)})
    for name in "dxy":
        shocks = rng.normal(size=50)[rows.firm] + rng.normal(size=40)[rows.year]
        rows[name] = shocks + rng.normal(size=len(rows))
    return rows


def test_two_way_clustered_errors_are_about_those_of_statsmodels(panel):
    clusters = panel[["firm", "year"]]
    expected = smf.ols("y ~ d + x", panel).fit("pinv", "cluster", {"groups": clusters.to_numpy()})
    fit = ss.foba("y ~ .", panel, keep=["d"], cluster=["firm", "year"]).fit()
    assert_allclose(fit.bse, expected.bse, rtol=0.12)
    assert fit.bse["d"] > 1.1 * ss.foba("y ~ d + x", panel, groups="firm").fit().bse["d"]
    assert "two ways, in 50 and 40 groups" in str(fit.summary(diagnostics=False))
    for cluster in clusters, clusters.to_numpy(), (panel.firm, panel.year):
        other = ss.FoBa(panel.y, panel[["d", "x"]], keep=["d"], cluster=cluster).fit()
        assert_allclose(other.bse, fit.bse)


def test_one_cluster_column_is_groups(panel):
    fits = [ss.foba("y ~ d", panel, **{name: "firm"}).fit() for name in ("cluster", "groups")]
    assert_frame_equal(*(fit.inference() for fit in fits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": ["firm", "year"], "groups": "firm"}, "not both"),
        ({"cluster": ["firm", "year", "x"]}, "one or two columns"),
        ({"cluster": ["firm", "absent"]}, "absent"),
        ({"cluster": ["firm", np.ones(2000)]}, "one value"),
    ],
)
def test_an_invalid_cluster_is_refused(panel, options, message):
    with pytest.raises(ss.SporestatsError, match=message):
        ss.foba("y ~ d", panel, **options)
