"""What a summary's coefficient table shows, and its options."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import sporestats as ss


def simulate_rows(row_count=240):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["dose", "age", "mass", "noise"])
    rows["arm"], rows["site"] = rng.choice(list("abc"), row_count), np.arange(row_count) % 20
    rows["y"] = rows.dose + rows.age + (rows.arm == "c") + rng.normal(size=row_count)
    return rows


ROWS = simulate_rows()
FORMULA = "y ~ dose + age + mass + noise + arm"


def read_table(summary, index=1):
    header, *rows = summary.tables[index].data
    return pd.DataFrame(rows, columns=header).set_index(header[0])


def test_the_heading_says_whether_pvalues_are_adjusted():
    fit = ss.foba(FORMULA, ROWS, keep=["mass"]).fit()
    adjusted, plain = read_table(fit.summary()), read_table(fit.summary(adjust=None))
    assert "adj. P" in adjusted and "P>|t|" in plain and "adj. P" not in plain
    assert list(adjusted.index[adjusted[" "] == "kept"]) == ["mass"]
    expected = fit.inference(adjust=None).upper[plain.index]
    assert_allclose(plain["0.975]"].astype(float), expected, rtol=5e-3)


def test_an_interval_stands_beside_its_own_estimate():
    rows = ROWS.assign(age=ROWS.age + 50)
    table = read_table(ss.lasso(FORMULA, rows).fit(alpha=0.4).summary())
    expected = smf.ols(FORMULA, rows).fit()
    assert_allclose(table.debiased.astype(float), expected.params[table.index], rtol=1e-3)
    assert "debiased" not in read_table(ss.lasso(FORMULA, ROWS).fit(alpha=0).summary())


def test_degrees_of_freedom_appear_only_where_they_widen_an_interval():
    assert "df" not in read_table(ss.foba(FORMULA, ROWS).fit().summary())
    fit = ss.foba(FORMULA, ROWS, groups=ROWS.site % 5).fit()
    assert 1 <= int(read_table(fit.summary()).df["dose"]) <= 4


@pytest.mark.parametrize("model", ["lasso", "spore_foba", "dosk"])
def test_terms_and_title_restrict_a_summary(model, tmp_path):
    fit = getattr(ss, model)("y ~ dose + age + arm", ROWS[:100]).fit()
    fit.save(tmp_path / "fit.spore")
    for results in fit, ss.load(tmp_path / "fit.spore"):
        summary = results.summary(terms=["arm", "dose"], title="Table <2>")
        labels = list(read_table(summary).index)
        assert labels[0].startswith("arm") and labels[-1] == "dose" and " age" not in str(summary)
        assert "Table &lt;2&gt;" in summary.as_html()
    with pytest.raises(ss.SporestatsError, match="'absent'"):
        fit.summary(terms=["absent"])


def test_exponentiate_shows_odds_ratios():
    fit = ss.foba("I(y > 0) ~ dose + age + mass", ROWS, family="binomial", keep=["dose"]).fit()
    row = read_table(fit.summary(terms="dose", exponentiate=True)).loc["dose"]
    expected = np.exp(fit.inference().loc["dose", ["estimate", "lower", "upper"]])
    assert_allclose(row[["odds ratio", "[0.025", "0.975]"]].astype(float), expected, rtol=5e-3)
    with pytest.raises(ss.SporestatsError, match="identity link"):
        ss.foba(FORMULA, ROWS).fit().summary(exponentiate=True)


def test_many_kept_levels_fold_into_one_line():
    fit = ss.lasso(FORMULA + " + C(site)", ROWS, keep=["C(site)"]).fit()
    assert "C(site) (19 terms)" in read_table(summary := fit.summary()).index
    assert "[T.7]" not in str(summary) and "[T.7]" in fit.equation()
    assert len(read_table(fit.summary(terms=["C(site)"]))) == 19


def test_a_term_with_a_near_copy_is_supported_only_together_with_it():
    rows = ROWS.assign(copy=ROWS.dose + 0.02 * ROWS.noise)
    fit = ss.spore_foba("y ~ dose + copy + age + arm", rows).fit(epsilon=20)
    (name,) = {"dose", "copy"}.intersection(fit.selected_terms)
    table = read_table(fit.summary())
    assert fit.pvalues[name] > 0.5 and fit.pvalues["age"] < 1e-6
    assert list(table.loc[name, ["adj. P", " "]]) == ["0.000", "or similar"]
    assert table.loc["age", " "] == ""


def test_a_long_label_takes_a_line_of_its_own():
    name = "a_label_that_is_far_too_long_for_its_column"
    text = str(ss.foba("y ~ .", ROWS.rename(columns={"dose": name})).fit().summary())
    assert name in text.splitlines()


def test_summary_col_pairs_each_standard_error_with_its_estimate():
    fit, expected = ss.lasso(FORMULA, ROWS).fit(alpha=0.3), smf.ols(FORMULA, ROWS).fit()
    table = ss.summary_col([expected, fit], info_dict={"N": lambda r: f"{r.nobs:.0f}"}).tables[0]
    assert list(table.loc["dose"]) == [f"{expected.params['dose']:.4f}"] * 2
    assert table.iloc[list(table.index).index("dose") + 1, 1] == f"({fit.bse['dose']:.4f})"
