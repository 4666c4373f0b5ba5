"""How `Lasso` chooses its penalty."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import KFold, ShuffleSplit

import sporestats as ss

REFERENCES = Path(__file__).parents[2] / "references"
RULES = ["relaxed", "cv1se", "cv", "aic", "bic", "ebic"]


def make_data(n, p, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p))
    return x[:, :3] @ [3, -2, 2] + noise * rng.normal(size=n), x


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_scores_match_cv_glmnet(family):
    data = pd.read_csv(REFERENCES / "glmnet_data.csv")
    expected = pd.read_csv(REFERENCES / "glmnet_scores.csv").query("family == @family")
    tuning = ss.Lasso(data[family], data.filter(like="x"), family=family).fit(cv=data.fold).tuning
    columns = ["alpha", "score", "std_err"]
    assert_allclose(tuning[columns][:30], expected[columns], rtol=2e-4, atol=1e-4)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("shape", [(50, 5), (20, 320)])
def test_scores_are_errors_of_fits_on_the_training_rows(adaptive, shape):
    y, x = make_data(*shape)
    splitter = ShuffleSplit(3, test_size=0.2, train_size=0.7, random_state=0)
    tuning = ss.Lasso(y, x, adaptive=adaptive).fit(cv=splitter).tuning.iloc[25]
    errors = []
    for train, test in splitter.split(x):
        fit = ss.Lasso(y[train], x[train], adaptive=adaptive).fit(alpha=tuning.alpha)
        errors.append((y[test] - fit.predict(x[test])) ** 2)
    assert tuning.score == pytest.approx(np.mean(errors), rel=1e-8)


def test_one_standard_error():
    model = ss.Lasso(*make_data(80, 20))
    best, sparse = model.fit(select="cv"), model.fit(select="cv1se")
    table = best.tuning.set_index("alpha")
    assert best.penalties["alpha"] == table.score.idxmin()
    limit = table.score.min() + table.std_err[table.score.idxmin()]
    assert sparse.penalties["alpha"] == table.index[table.score <= limit].max()


@pytest.mark.parametrize(("select", "charge"), [("aic", 2), ("bic", np.log(80))])
def test_criteria_follow_their_formulas(select, charge):
    model = ss.Lasso(*make_data(80, 20))
    fit = model.fit(select=select)
    k = len(fit.selected_terms)
    expected = 80 * np.log(fit.ssr / 80) + charge * k * 80 / (80 - k - 2)
    assert fit.tuning.score.min() == pytest.approx(expected)


def test_a_ridge_counts_the_trace_of_its_hat_matrix():
    y, x = make_data(20, 40)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    trace = np.trace(z @ np.linalg.solve(z.T @ z + 20 * 0.5 * np.eye(40), z.T))
    assert ss.Lasso(y, x).fit(alpha=0.5, L1_wt=0).df_model == pytest.approx(trace)


@pytest.mark.parametrize("select", RULES)
@pytest.mark.parametrize("p", [70, 500])
def test_wide_data_give_a_small_model_with_the_true_terms(select, p):
    for seed in range(3):
        fit = ss.Lasso(*make_data(60, p, seed=seed)).fit(select=select)
        errors = fit.params[1:] - np.pad([3, -2, 2], (0, p - 3))
        assert fit.selected_terms[:3] == ["x1", "x2", "x3"] and errors @ errors < 17 / 5
        if select != "cv":
            assert len(fit.selected_terms) <= (12 if "bic" in select else 40)


@pytest.mark.parametrize("select", ["cv1se", "bic"])
@pytest.mark.parametrize("p", [10, 500])
@pytest.mark.parametrize("noise", [0, 1e-5])
def test_the_grid_is_extended_for_nearly_exact_data(select, p, noise):
    fit = ss.Lasso(*make_data(60, p, noise)).fit(select=select)
    assert_allclose(fit.params[1:4], [3, -2, 2], atol=3e-5)


def test_a_term_that_enters_very_late_is_found():
    t = np.linspace(1990, 2020, 200)
    y = 30 * (t - 2005) + (t - 2005) ** 2 + np.random.default_rng(0).normal(size=200)
    assert ss.Lasso(y, np.column_stack([t, t**2])).fit().rsquared > 0.9999


def test_the_adaptive_lasso_selects_fewer_false_terms():
    def count_false_terms(adaptive):
        models = (ss.Lasso(*make_data(200, 40, seed=s), adaptive=adaptive) for s in range(10))
        return sum(len(model.fit(select="cv1se").selected_terms) - 3 for model in models)

    assert 0 <= count_false_terms(True) <= 1 < count_false_terms(False)


@pytest.mark.parametrize("select", ["cv1se", "bic"])
def test_replicates_select_the_terms_of_the_distinct_rows(select):
    y, x = make_data(50, 20)
    jitter = 1e-3 * np.random.default_rng(1).normal(size=250)
    repeated = ss.Lasso(y.repeat(5) + jitter, x.repeat(5, axis=0)).fit(select=select)
    assert repeated.selected_terms == ss.Lasso(y, x).fit(select=select).selected_terms


@pytest.mark.parametrize("select", RULES)
@pytest.mark.parametrize("n", [2, 3, 5])
def test_a_few_rows_give_a_small_model(select, n):
    fit = ss.Lasso(*make_data(n, 8)).fit(select=select)
    assert len(fit.selected_terms) < n and np.isfinite(fit.params).all()


@pytest.mark.parametrize("p", [3, 400])
@pytest.mark.parametrize("options", [{}, {"adaptive": True}, {"keep": ["x1"]}])
def test_a_constant_response_needs_only_the_intercept(p, options):
    fit = ss.Lasso(np.full(30, 0.1), make_data(30, p)[1], **options).fit()
    assert_allclose(fit.params, [0.1] + [0] * p, atol=1e-16)
    assert set(fit.selected_terms) <= {"x1"}


def test_one_group_cannot_be_split():
    y, x = make_data(30, 4)
    fit = ss.Lasso(y, x, groups=np.zeros(30)).fit()
    assert "EBIC" in str(fit.summary()) and "x1" in fit.selected_terms


def test_a_fold_with_no_weight_is_left_out():
    (y, x), labels = make_data(60, 5), np.arange(60) % 4
    weighted = ss.Lasso(y, x, weights=1.0 * (labels > 0)).fit(cv=labels)
    dropped = ss.Lasso(y[labels > 0], x[labels > 0]).fit(cv=labels[labels > 0])
    assert_allclose(weighted.params, dropped.params)


def test_the_plotted_path_shows_each_levels_own_coefficient():
    rng = np.random.default_rng(0)
    level = rng.integers(4, size=200)
    data = {"g": np.array(list("abcd"))[level], "y": level + rng.normal(size=200)}
    fit = ss.lasso("y ~ g", data).fit(alpha=0.1)
    lines = [line.get_ydata() for line in fit.plot_path().axes[0].lines]
    expected = (fit.params * fit.model.exog.std(axis=0))[1:]
    assert_allclose(sorted(y[-1] for y in lines if len(y) > 2), expected, rtol=1e-3)


@pytest.mark.parametrize("n, p", [(400, 200), (300, 900)])
def test_skipping_the_overfitted_end_of_the_path_keeps_the_selection(n, p, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p))
    model = ss.Lasso(x[:, :3].sum(axis=1) + rng.normal(size=n), x)
    short = model.fit()
    monkeypatch.setattr("sporestats.methods.lasso.tuning._MAX_GCV_STD_ERRS", np.inf)
    full = model.fit()
    assert short.penalties == full.penalties and len(short.tuning) < len(full.tuning)


def test_a_skewed_response_keeps_its_predictor():
    for seed in range(15):
        x, noise = np.split(np.random.default_rng(seed).normal(size=(250, 6)), [5], axis=1)
        fit = ss.Lasso(np.exp(1.4 * x[:, 2] + 0.6 * noise[:, 0]), x).fit()
        assert "x3" in fit.selected_terms and len(fit.selected_terms) <= 3


@pytest.mark.parametrize("transform", [np.positive, np.exp])
def test_noise_selects_no_terms(transform):
    tables = np.random.default_rng(0).normal(size=(100, 100, 16))
    fits = (ss.Lasso(transform(table[:, 0]), table[:, 1:]).fit() for table in tables)
    assert sum(bool(fit.selected_terms) for fit in fits) <= 5


@pytest.mark.parametrize("frequencies", [None, np.arange(200) % 2 + 1])
def test_a_predictor_outlier_is_left_out_of_the_scores(frequencies):
    y, x = make_data(200, 6)
    x[10, 0] = 500
    fit = ss.Lasso(y, x, freq_weights=frequencies).fit()
    assert {"x2", "x3"} <= set(fit.selected_terms) and fit.tuning.score.max() < 2 * y.var()


def test_clean_data_are_not_screened_for_outliers(monkeypatch):
    monkeypatch.delattr("sporestats.solvers.tuning.find_predictor_outliers")
    assert ss.Lasso(*make_data(2000, 6)).fit().selected_terms == ["x1", "x2", "x3"]


def test_a_weak_but_certain_effect_is_selected():
    x, noise = np.split(np.random.default_rng(0).normal(size=(10_000, 6)), [5], axis=1)
    fit = ss.Lasso(0.09 * x[:, 0] + noise[:, 0], x).fit()
    best = fit.tuning.loc[fit.tuning.score.idxmin()]
    assert fit.tuning.score.iloc[0] < best.score + best.std_err
    assert fit.selected_terms == ["x1"]


def test_a_factor_with_many_replicated_levels_is_selected():
    rng = np.random.default_rng(0)
    level = np.repeat(np.arange(40), 12)
    y = rng.normal(0, 3, 40)[level] + rng.normal(size=480)
    assert ss.lasso("y ~ C(level)", {"y": y, "level": level}).fit().rsquared > 0.8


def test_a_splitter_trains_on_all_other_rows_when_rows_are_equal():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(400, 3))
    model = ss.Lasso(x @ [2, 1, 0] + rng.normal(size=400), x)
    by_splitter, by_labels = (model.fit(cv=cv).tuning for cv in (KFold(4), np.arange(400) // 100))
    assert_allclose(by_splitter, by_labels)


@pytest.mark.parametrize("select", ["cv1se", "bic"])
def test_noise_shared_within_groups_selects_few_group_level_terms(select):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 15)
    false_counts = np.zeros(2)
    for _ in range(10):
        x = np.column_stack([rng.normal(size=900), rng.normal(size=(60, 8))[groups]])
        y = x[:, 0] + rng.normal(size=60)[groups] + rng.normal(size=900) / 2
        fits = ss.Lasso(y, x, groups=groups).fit(select=select), ss.Lasso(y, x).fit(select="bic")
        assert "x1" in fits[0].selected_terms
        false_counts += [len(fit.selected_terms) - 1 for fit in fits]
    assert false_counts[0] <= 10 and false_counts[1] >= 30
