"""Average effects, partial dependence and intervals for the mean, against statsmodels."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import sporestats as ss
from tests.contract.models import CASES, parametrize_models, simulate_frame

equation_models = parametrize_models(*CASES[:4])


def simulate_study(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"age": rng.uniform(20, 70, row_count), "z": rng.normal(size=row_count)})
    data["treated"] = 1 * (rng.logistic(size=row_count) < data.z)
    data["site"] = rng.choice(list("pqr"), row_count)
    linear = 0.02 * (data.age - 45) * (1 + data.treated) + 0.5 * data.z + 0.4 * data.treated
    return data.assign(
        y=5 + linear + rng.normal(size=row_count),
        event=1 * (rng.logistic(size=row_count) < linear),
        visits=rng.poisson(np.exp(linear)),
    )


STUDY = simulate_study()


@pytest.mark.parametrize(
    ("response", "family", "reference", "tolerance"),
    [("event", "binomial", smf.logit, 1e-5), ("visits", "poisson", smf.poisson, 0.2)],
)
def test_effects_without_a_penalty_match_get_margeff(response, family, reference, tolerance):
    formula = f"{response} ~ age + z + treated"
    actual = ss.lasso(formula, STUDY, family=family).fit(alpha=0).estimate_effects()
    expected = reference(formula, STUDY).fit(disp=0).get_margeff(dummy=True)
    assert_allclose(actual.estimate, expected.margeff, rtol=1e-6)
    assert_allclose(actual.std_err, expected.margeff_se, rtol=tolerance)


def test_an_effect_goes_through_interactions_and_transforms():
    fit = ss.lasso("y ~ treated * (age + z) + np.log(age)", STUDY).fit(alpha=0)
    effects, b = fit.estimate_effects(), fit.params
    assert list(effects) == list(fit.inference())
    expected = b["treated"] + b["treated:age"] * STUDY.age.mean() + b["treated:z"] * STUDY.z.mean()
    assert effects.estimate["treated"] == pytest.approx(expected)
    slopes = b["age"] + b["treated:age"] * STUDY.treated + b["np.log(age)"] / STUDY.age
    assert effects.estimate["age"] == pytest.approx(slopes.mean())


def test_contrasts_follow_the_reference_level():
    fit = ss.lasso("y ~ C(site, Treatment('q')) + z", STUDY).fit(alpha=0)
    effects = fit.estimate_effects("site")
    assert list(effects.index) == ["site[T.p]", "site[T.r]"]
    assert_allclose(effects.estimate, fit.params[1:3])


def test_ratios_match_their_definitions():
    fit = ss.lasso("event ~ age + treated", STUDY, family="binomial").fit(alpha=0)
    odds = fit.estimate_effects(scale="odds_ratio")
    expected = smf.logit("event ~ age + treated", STUDY).fit(disp=0)
    assert_allclose(odds[["lower", "upper"]], np.exp(expected.conf_int()[1:]), rtol=0.005)
    risks = [fit.predict(STUDY.assign(treated=level)).mean() for level in (0, 1)]
    ratios = fit.estimate_effects(scale="ratio").estimate
    assert ratios["treated"] == pytest.approx(risks[1] / risks[0])
    older = fit.predict(STUDY.assign(age=STUDY.age + 1e-4)).mean() / fit.fittedvalues.mean()
    assert ratios["age"] == pytest.approx(older**1e4)
    logged = ss.lasso("np.log10(y) ~ treated", STUDY).fit(alpha=0)
    assert_allclose(logged.estimate_effects(scale="ratio").estimate, 10 ** logged.params["treated"])


def test_a_rate_ratio_and_its_error_do_not_depend_on_the_scale_of_exposure():
    fit = ss.lasso("visits ~ z + treated", STUDY, family="poisson", exposure=STUDY.age).fit(alpha=0)
    ratios = fit.estimate_effects(scale="ratio")
    assert_allclose(ratios.estimate, np.exp(fit.params[1:]))
    assert_allclose(ratios.std_err / ratios.estimate, fit.bse[1:], rtol=0.05)


def test_a_step_function_has_a_finite_average_slope():
    data = STUDY.assign(age=STUDY.age.round(), y=STUDY.z + 10 * (STUDY.age.round() > 45))
    for term in ("I(age > 45)", "np.where(age > 45, 1, 0)"):
        effects = ss.lasso(f"y ~ {term}", data).fit(alpha=0).estimate_effects()
        assert effects.estimate["age"] == pytest.approx(10 / 50, rel=0.3)


@equation_models
def test_an_unselected_variable_has_an_interval_of_ordinary_width(case):
    data = simulate_frame()
    fit = case.fit_at_penalties("y ~ .", data)
    assert "c" not in fit.selected_variables
    expected = smf.ols("y ~ a + b + c + g", data).fit().bse["c"]
    assert fit.estimate_effects(["c"]).std_err["c"] == pytest.approx(expected, rel=0.4)
    curve = fit.get_partial_dependence("c")
    assert np.ptp(curve["mean"]) == 0 and (curve.upper - curve.lower).min() > expected


def test_a_wide_design_is_adjusted_for_a_confounder_that_the_fit_left_out():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(150, 200))).add_prefix("x")
    data["dose"] = data.x0 + 0.3 * rng.normal(size=150)
    data["y"] = data.dose + 0.3 * data.x0 + rng.normal(size=150)
    fit = ss.foba("y ~ .", data).fit()
    assert fit.selected_variables == ["dose"]
    expected = smf.ols("y ~ dose + x0", data).fit()
    effect = fit.estimate_effects().loc["dose"]
    assert effect.lower < 1 < effect.upper
    assert effect.std_err == pytest.approx(expected.bse["dose"], rel=0.2)


def test_a_selected_product_does_not_displace_a_confounder():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(100, 60))).add_prefix("x")
    data["x0"] += 2 * data.x1
    data["y"] = data.x0 + data.x2 + data.x0 * data.x2 + rng.normal(size=100)
    effect = ss.spore_foba("y ~ .", data).fit().estimate_effects(["x0"]).loc["x0"]
    expected = smf.ols("y ~ x0 * center(x2) + x1", data).fit()
    assert effect.std_err == pytest.approx(expected.bse["x0"], rel=0.25)


def test_a_polynomial_slope_on_a_coarse_grid_is_a_secant():
    data = STUDY.assign(dose=np.resize([1.0, 2.0, 10.0], 400))
    data["y"] = np.log(data.dose) + 0.01 * data.z
    fit = ss.spore_foba("y ~ dose", data, transforms="auto").fit()
    secants = np.log([2, 10, 5]) / [1, 9, 8]
    assert fit.estimate_effects().estimate["dose"] == pytest.approx(secants.mean(), rel=0.02)


def test_errors_respect_groups_and_frequencies():
    data = STUDY.assign(clinic=STUDY.index // 10, n=1 + STUDY.index % 3)
    data["z"] = data.z.groupby(data.clinic).transform("first")
    fit = ss.lasso("y ~ z + age", data, groups="clinic").fit(alpha=0)
    assert_allclose(fit.estimate_effects().std_err[["z", "age"]], fit.bse[1:])
    formula, repeated = "event ~ z * treated", data.loc[data.index.repeat(data.n)]
    weighted = ss.lasso(formula, data, family="binomial", freq_weights="n").fit(alpha=0)
    expected = ss.lasso(formula, repeated, family="binomial").fit(alpha=0)
    assert_allclose(weighted.estimate_effects(), expected.estimate_effects(), rtol=1e-5)


def test_only_an_aliased_effect_is_nan():
    data = STUDY.assign(total=STUDY.age + STUDY.z)
    effects = ss.lasso("y ~ age + z + total + treated", data).fit().estimate_effects()
    assert effects.notna().all(axis=1).to_dict() == {
        "age": False,
        "z": False,
        "treated": True,
        "total": False,
    }


def test_a_version_ratio_is_the_paired_test_of_log_medians():
    rng = np.random.default_rng(0)
    runs = pd.DataFrame([(v, 2**k) for v in ("old", "new") for k in range(8, 14)] * 5)
    runs.columns = ["version", "n"]
    runs["version"] = pd.Categorical(runs.version, ["old", "new"])
    noise = np.tile(rng.normal(0, 0.1, 12), 5) + rng.normal(0, 0.02, 60)
    runs["seconds"] = 1e-6 * runs.n**1.5 * np.exp(noise + 0.2 * (runs.version == "new"))
    medians = np.log(runs.pivot_table("seconds", "n", "version", "median", observed=True))
    expected = stats.ttest_rel(medians["new"], medians["old"])
    for groups in (None, ["n", "version"]):
        fit = ss.spore_foba("seconds ~ n + version", runs, loss="relative", groups=groups).fit()
        ratio = fit.estimate_effects(["version"], scale="ratio").loc["version[T.new]"]
        assert ratio.pvalue == pytest.approx(expected.pvalue)
        assert_allclose(ratio[["lower", "upper"]], np.exp(expected.confidence_interval()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.estimate_effects(["height"]), "'height': not among"),
        (lambda fit: fit.estimate_effects(scale="odds_ratio"), "binomial"),
        (lambda fit: fit.estimate_effects(scale="percent"), "'difference'"),
        (lambda fit: fit.get_partial_dependence("z", by="z"), "another variable"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ss.SporestatsError, match=message):
        call(ss.foba("y ~ z + age", STUDY).fit())


def test_partial_dependence_is_the_mean_prediction_with_its_delta_method_band():
    data, formula = simulate_study(1500), "event ~ age * treated + z"
    fit = ss.lasso(formula, data, family="binomial").fit(alpha=0)
    curves = fit.get_partial_dependence("age", by="treated")
    assert list(curves) == ["value", "mean", "lower", "upper", "by"] and len(curves) > 200
    reference = smf.logit(formula, data).fit(disp=0)
    for row in curves.iloc[[20, 150]].itertuples():
        changed = data.assign(age=row.value, treated=row.by)
        assert row.mean == pytest.approx(fit.predict(changed).mean(), abs=0.002)
        average = reference.get_prediction(changed, average=True).conf_int()
        assert_allclose([row.lower, row.upper], np.ravel(average), atol=0.005)


def test_the_interval_for_a_risk_matches_statsmodels_after_load(tmp_path):
    formula = "event ~ age + z + site"
    ss.lasso(formula, STUDY, family="binomial").fit(alpha=0).save(tmp_path / "fit.spore")
    actual = ss.load(tmp_path / "fit.spore").get_prediction(STUDY).summary_frame()
    glm = smf.glm(formula, STUDY, family=sm.families.Binomial()).fit()
    expected = glm.get_prediction(STUDY).summary_frame()
    assert_allclose(actual[list(expected)], expected, rtol=0.005)


def test_the_interval_for_the_mean_follows_unequal_variance():
    data = STUDY.assign(y=STUDY.z * np.where(STUDY.treated, 5, 1))
    actual = ss.lasso("y ~ treated", data).fit(alpha=0).get_prediction().summary_frame()
    expected = smf.ols("y ~ treated", data).fit(cov_type="HC2").get_prediction().se_mean
    assert_allclose(actual.mean_se, expected, rtol=0.15)


def test_effect_plots_name_their_scale_and_find_the_interaction():
    fit = ss.lasso("event ~ age * treated + z + site", STUDY, family="binomial").fit(alpha=0)
    assert fit.plot_effects().axes[0].get_ylabel() == "Probability of event"
    (ax,) = fit.plot_effects(by="auto").axes
    assert (ax.get_xlabel(), ax.get_legend().get_title().get_text()) == ("age", "treated")
    assert len(ax.lines) == 2
    plt.close("all")


def test_plotted_coefficients_join_a_factor_and_leave_a_flag_unscaled():
    fit = ss.lasso("event ~ bs(age, df=4) + z + treated + site", STUDY, family="binomial").fit(
        alpha=0
    )
    ax = fit.plot_coefficients().axes[0]
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert sorted(labels) == ["bs(age, df=4)", "site", "treated", "z"]
    values = {labels[row]: value for value, row in zip(*ax.lines[1].get_data(), strict=True)}
    expected = {"treated": fit.params["treated"], "z": fit.params["z"] * STUDY.z.std(ddof=0)}
    assert values == pytest.approx(expected) and "log-odds" in ax.get_xlabel()
