"""Statistics, summaries and plots under each family, with offsets and frequency weights."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import sporestats as ss
from sporestats.core.procedure import Status
from tests.contract.families import InverseGaussian
from tests.contract.models import FOBA, LASSO, SPORE_FOBA, SPORE_LASSO


def simulate_data(row_count=80):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, row_count))
    hours = rng.uniform(1, 2, row_count)
    mean = hours * np.exp(1 + 0.6 * a)
    responses = {
        "real": 3 * a + noise,
        "binary": (2 * a + rng.logistic(size=row_count) > 0).astype(int),
        "count": rng.poisson(mean),
        "positive": mean * rng.gamma(50, 0.02, row_count),
    }
    frequency = rng.integers(1, 4, row_count)
    return pd.DataFrame({"a": a, "b": b, "hours": hours, "frequency": frequency, **responses})


DATA = simulate_data()
# By family: the response, the options, the summary's name for it and the name of its error.
FAMILIES = {
    "gaussian": ("real", {}, "squared, identity", "RMSE"),
    "huber": ("real", {"loss": "huber"}, "huber, identity", "Mean absolute error"),
    "binomial": ("binary", {"family": "binomial"}, "binomial, logit", "Mean deviance"),
    "poisson": ("count", {"family": "poisson"}, "poisson, log", "Mean deviance"),
    "gamma": ("positive", {"family": "gamma"}, "gamma, log", "Relative error"),
    "relative": (
        "positive",
        {"loss": "relative", "link": "log"},
        "relative, log",
        "Relative error",
    ),
    "user": ("positive", {"family": InverseGaussian()}, "inverse Gaussian, log", "Mean deviance"),
}
CASES = [LASSO, FOBA, SPORE_LASSO, FOBA, SPORE_LASSO, SPORE_FOBA, FOBA]


def read_facts(res, diagnostics=False):
    rows = res.summary(diagnostics=diagnostics).tables[0].data
    return {row[j].removesuffix(":"): row[j + 1] for row in rows for j in (0, 2)}


@pytest.mark.parametrize(("family", "case"), list(zip(FAMILIES, CASES, strict=True)))
def test_each_family_is_summarised_and_plotted(family, case):
    response, options, label, error_name = FAMILIES[family]
    res = case.build(f"{response} ~ a + b", DATA, **options).fit()
    facts, text = read_facts(res, diagnostics=True), str(res.summary())
    assert facts.get("Loss, link", facts.get("Family, link")) == label
    is_relative = family in ("gamma", "relative")
    error, _, remainder = facts[f"{error_name} (CV)"].partition(" ")
    assert float(error) == pytest.approx(res.cv_error * (100 if is_relative else 1), rel=0.01)
    assert remainder.startswith("%") == is_relative
    assert ("Threshold" in text) == (family == "huber")
    assert ("R-squared" in text) == (family in ("gaussian", "huber", "relative"))
    assert ("Deviance explained" in text) != ("R-squared" in text)
    axes = plt.subplots(3)[1]
    for ax, plot in zip(axes, [res.plot_fit, res.plot_coefficients, res.plot_effects], strict=True):
        plot(ax)
        assert ax.has_data()
    assert (axes[0].get_xscale() == "log") == (response == "positive")
    assert axes[0].get_xlabel().startswith("Predicted probability") == (family == "binomial")


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_statistics_with_frequencies_and_an_offset_match_statsmodels(family):
    formula, offset = f"{FAMILIES[family][0]} ~ a + b", np.log(DATA.hours)
    options = {"freq_weights": DATA.frequency, "offset": offset}
    res = ss.lasso(formula, DATA, family=family, **options).fit(alpha=0)
    expected = smf.glm(
        formula, DATA, family=getattr(sm.families, family.title())(), **options
    ).fit()
    for name in "params", "df_model", "df_resid", "deviance", "llf", "aic":
        assert_allclose(getattr(res, name), getattr(expected, name), rtol=1e-5, err_msg=name)
    assert res.bic == pytest.approx(expected.bic_llf) and res.nobs == expected.model.wnobs
    if family != "gaussian":
        explained = 1 - expected.deviance / expected.null_deviance
        assert read_facts(res)["Deviance explained"] == f"{explained:.3f}"


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_frequencies_give_the_summary_and_plots_of_repeated_rows(family):
    formula = f"{FAMILIES[family][0]} ~ a + b"
    weighted = ss.lasso(formula, DATA, family=family, freq_weights="frequency").fit(alpha=0.01)
    repeated = ss.lasso(formula, DATA.loc[DATA.index.repeat(DATA.frequency)], family=family)
    repeated = repeated.fit(alpha=0.01)
    assert read_facts(weighted) | {"Duality gap": ""} == read_facts(repeated) | {"Duality gap": ""}
    assert_allclose(weighted.rsquared_adj, repeated.rsquared_adj)
    for name in "plot_fit", "plot_coefficients":
        lines = [getattr(res, name)().axes[0].lines[-1] for res in (weighted, repeated)]
        assert_allclose(lines[0].get_xydata(), lines[1].get_xydata(), rtol=1e-5)


def test_the_equation_and_the_notes_name_the_exposure():
    model = ss.lasso("count ~ a + b", DATA, family="poisson", exposure="hours")
    assert model.fit(alpha=0.1).equation().endswith(" + log(hours)")
    assert "apart from the offset" in model.fit(alpha=100).summary(diagnostics=False).notes[0]


@pytest.mark.parametrize("method", ["predict", "get_prediction"])
def test_an_exposure_without_data_is_refused(method):
    res = ss.lasso("count ~ a", DATA, family="poisson", exposure="hours").fit(alpha=0.1)
    with pytest.raises(ss.SporestatsError, match="pass data"):
        getattr(res, method)(exposure=1.0)


@pytest.mark.parametrize(
    ("status", "optimality", "reason"),
    [
        (Status.ITERATION_LIMIT, 0.25, "at its iteration limit, with optimality 0.25."),
        (Status.LINE_SEARCH_FAILED, np.nan, "because a line search failed."),
    ],
)
def test_the_first_note_says_why_the_solver_stopped(status, optimality, reason):
    res = ss.lasso("real ~ a + b", DATA).fit(alpha=0.1)
    assert "converge" not in str(res.summary(diagnostics=False))
    state = res._build_state(False)
    state = replace(state, fit=replace(state.fit, status=status, optimality=optimality))
    note = type(res).from_state(state).summary().notes[0]
    assert note == f"[1] The solver did not converge: it stopped {reason}"
