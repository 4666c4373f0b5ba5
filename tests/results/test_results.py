import csv
import io
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.summary2 import summary_col

import sporestats as ss

MODELS = ["lasso", "foba", "spore_lasso", "spore_foba", "dosk"]
PLOTS = ["fit", "coefficients", "path", "tuning", "effects", "stability"]


def simulate_rows(row_count, column_count, slope=1.0):
    """y depends on x0 and x2."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return rows.assign(y=slope * (rows.x0 - rows.x2) + rng.normal(size=row_count))


ROWS = simulate_rows(60, 4)


@pytest.mark.parametrize("weighted", [False, True])
def test_statsmodels_names_keep_their_meanings(weighted):
    weights = np.random.default_rng(0).uniform(1, 3, 60) if weighted else np.ones(60)
    actual = ss.foba("y ~ x0 + x1", ROWS, keep=["x0", "x1"], weights=weights).fit()
    expected = smf.wls("y ~ x0 + x1", ROWS, weights=weights).fit()
    names = "params fittedvalues resid nobs df_model df_resid ssr rsquared rsquared_adj llf aic bic"
    for name in names.split():
        assert_allclose(getattr(actual, name), getattr(expected, name), err_msg=name)
    assert list(actual.conf_int().columns) == list(expected.conf_int().columns)
    columns = expected.get_prediction().summary_frame().columns
    assert list(actual.get_prediction().summary_frame()) == [*columns, "extrapolated"]


def test_results_are_read_only():
    fit = ss.lasso("y ~ .", ROWS).fit()
    with pytest.raises(AttributeError, match="read-only"):
        fit.params = 0
    params, fitted = fit.params, fit.fittedvalues
    params[:], fitted[:] = 0, 0
    assert fit.params.any() and fit.fittedvalues.any()


def test_a_printed_equation_has_the_digits_that_its_terms_need():
    years = pd.DataFrame({"t": np.arange(1990.0, 2021)})
    years["y"] = (years.t - 2005.3) ** 2 + np.random.default_rng(0).normal(size=31)
    fit = ss.foba("y ~ t + I(t**2)", years, keep=["t", "I(t**2)"]).fit()
    code = re.sub(r"(\d) I?(?=[t(])", r"\1 * ", fit.equation().partition(" = ")[2])
    assert_allclose(years.eval(code), fit.fittedvalues, atol=0.3)


@pytest.mark.parametrize("model", ["foba", "spore_foba"])
def test_formula_spans_the_kept_terms(model):
    fit = getattr(ss, model)("y ~ .", ROWS.assign(y=ROWS.y + 2 * ROWS.x1 * ROWS.x3)).fit()
    assert smf.ols(fit.formula, ROWS.assign(y=fit.fittedvalues)).fit().ssr < 1e-18


def test_summary_col_accepts_results_beside_statsmodels():
    fits = [getattr(ss, model)("y ~ .", ROWS).fit() for model in MODELS]
    table = summary_col([smf.ols("y ~ x0", ROWS).fit(), *fits], stars=True).tables[0]
    for cell, fit in zip(table.loc["x0"][1:], fits, strict=True):
        assert cell.startswith(f"{fit.params['x0']:.4f}")


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_summaries_fit_80_columns_at_any_scale(scale):
    rows = ROWS.assign(y=scale * ROWS.y).rename(columns={"x0": "long " * 30, "x2": "_" * 100})
    fit = ss.lasso("y ~ .", rows).fit()
    summary = fit.summary()
    assert isinstance(summary, Summary)
    assert max(map(len, str(summary).splitlines())) <= 80
    printed = [float(row[1]) for row in summary.tables[1].data[1:]]
    assert_allclose(printed, fit.params[fit.params != 0], rtol=1e-3)


def test_names_are_escaped_in_every_export():
    rows = ROWS.rename(columns={"x0": "<b>x</b> $a_b%^2$", "x2": "=1+1"})
    fit = ss.lasso("y ~ .", rows).fit()
    summary = fit.summary()
    for markup in summary.as_html(), summary.tables[1].as_html(), fit._repr_html_():
        assert "&lt;b&gt;x" in markup and "<b>" not in markup
    for latex in summary.as_latex(), summary.tables[1].as_latex_tabular():
        assert r"\$a\_b\%\textasciicircum{}2\$" in latex
    cells = [cell for row in csv.reader(io.StringIO(summary.as_csv())) for cell in row]
    assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)


def test_a_slow_summary_names_the_call_for_skipped_diagnostics(monkeypatch):
    monkeypatch.setattr("sporestats.diagnostics.budget._SUMMARY_BUDGET_SECONDS", 0)
    fit = ss.foba("y ~ .", ROWS).fit()
    assert "diagnostics=True" in str(fit.summary()) and "(CV)" not in str(fit.summary())
    assert "(CV)" in str(fit.summary(diagnostics=True))
    assert "diagnostics=True" not in str(fit.summary())


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_every_plot_draws_on_the_given_axes(model, empty):
    rows = ROWS.assign(y=1.0) if empty else ROWS.rename(columns={"x0": r"$\bad{$"})
    fit = getattr(ss, model)("y ~ .", rows).fit()
    figure, panels = plt.subplots(2, 3)
    for name, ax in zip(PLOTS, panels.flat, strict=True):
        options = {"n_resamples": 4} if name == "stability" else {}
        assert getattr(fit, f"plot_{name}")(ax, **options) is figure
        assert ax.has_data() or ax.texts
    figure.canvas.draw()


def test_plotted_effects_are_the_fitted_slopes():
    fit = ss.foba("y ~ .", ROWS).fit()
    for ax in fit.plot_effects().axes:
        slope = np.polyfit(*ax.lines[0].get_data(), 1)[0]
        assert slope == pytest.approx(fit.params[ax.get_xlabel()])


def test_a_factor_with_every_level_counts_as_a_constant_in_rsquared():
    rows = ROWS.assign(y=ROWS.y + 10, g=np.resize(list("abc"), 60))
    actual = ss.lasso("y ~ x0 + g - 1", rows).fit(alpha=0)
    assert actual.rsquared == pytest.approx(smf.ols("y ~ x0 + g - 1", rows).fit().rsquared)


def test_a_summary_says_when_the_training_rsquared_is_optimistic():
    rows = simulate_rows(50, 200, slope=0)
    assert "optimistic" in str(ss.foba("y ~ .", rows).fit(epsilon=1e-9, max_terms=6).summary())
    assert "optimistic" not in str(ss.foba("y ~ .", ROWS).fit().summary())


def test_long_latex_tables_are_paginated():
    rows = simulate_rows(200, 80).rename(columns={"x0": "β≥5"})
    latex = ss.lasso("y ~ .", rows).fit(alpha=0).summary(diagnostics=False).as_latex()
    assert max(table.count("\\\\") for table in latex.split("\\toprule")) < 40
    assert latex.isascii() and "x79 &" in latex


def test_latex_wraps_a_name_wider_than_the_page():
    x = np.arange(20.0)
    summary = ss.foba("y ~ .", {"n" * 70: x, "y": x + np.sin(x)}).fit().summary(diagnostics=False)
    table = summary.tables[1].as_latex_tabular()
    assert "n" * 36 + " & " in table and "n" * 37 not in table and "n" * 34 + " &  \\\\" in table


def test_a_summary_shows_the_null_models_error_on_the_same_folds():
    folds = np.arange(60) % 3
    errors = [ROWS.y[folds == k] - ROWS.y[folds != k].mean() for k in range(3)]
    facts = ss.foba("y ~ .", ROWS).fit(cv=folds).summary().tables[0].data
    expected = np.sqrt(np.mean(np.concatenate(errors) ** 2))
    assert ["Null model's (CV):", f"{expected:.2f}"] in [row[2:] for row in facts]
