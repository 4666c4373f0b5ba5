from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.model_selection import GroupKFold, PredefinedSplit, ShuffleSplit, TimeSeriesSplit
from threadpoolctl import threadpool_info, threadpool_limits

import sporestats as ss
from sporestats.core.blas import limit_blas_threads
from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.core.parallel import Workers
from sporestats.core.procedure import Status
from sporestats.diagnostics import splitting
from sporestats.diagnostics.budget import select_affordable_tasks
from tests.calibration import Cell, compute_coverage

CELL = Cell("lasso", 120, 8, signals=2, size=1)


def test_cv_error_refits_the_whole_procedure_in_every_fold():
    rows, labels = CELL.draw(0), np.arange(120) % 4
    errors = pd.concat(
        ss.foba("y ~ .", rows[labels != k]).fit().predict(rows[labels == k]) - rows.y[labels == k]
        for k in range(4)
    )
    fit = ss.foba("y ~ .", rows).fit(cv=labels)
    assert fit.cv_error == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert fit.cv_std_err == pytest.approx((errors**2).sem() / (2 * fit.cv_error))


def test_cv_error_exceeds_the_spread_of_pure_noise():
    rows = Cell("foba", 50, 500, signals=0).draw(0)
    fit = ss.foba("y ~ .", rows).fit(epsilon=1e-9, max_terms=8)
    assert np.sqrt(fit.ssr / 50) < 0.6 * rows.y.std() < rows.y.std() < fit.cv_error


@pytest.mark.parametrize("cv", [GroupKFold(4), ShuffleSplit(5, test_size=0.1, random_state=0)])
def test_a_splitter_never_trains_on_a_held_out_group(cv):
    rows = Cell("lasso", 40, 30, signals=0, noise="replicated").draw(0)
    model = ss.lasso("y ~ .", rows, groups=rows.index.to_numpy())
    assert model.fit(alpha=1e-3, cv=cv).cv_error > rows.y.std()


@pytest.mark.parametrize(
    "cv",
    [
        GroupKFold(5),
        PredefinedSplit(np.arange(120) // 30),
        PredefinedSplit(np.where(np.arange(120) < 90, -1, 0)),
        TimeSeriesSplit(3),
    ],
    ids=["few groups", "fixed folds", "one fixed fold", "time series"],
)
def test_a_splitter_that_suits_only_all_the_rows_gives_a_summary(cv):
    rows = CELL.draw(0).assign(g=np.arange(120) // 15)
    fit = ss.lasso("y ~ .", rows, groups="g").fit(cv=cv)
    assert "Stability" in str(fit.summary(diagnostics=True)) and 0.8 < fit.cv_error < 1.6


def test_a_splitter_made_before_rows_were_dropped_is_refused():
    rows = CELL.draw(0)
    rows.loc[3, "x0"] = np.nan
    with pytest.raises(ss.SporestatsError, match="beyond the 119 in use"):
        ss.lasso("y ~ .", rows).fit(cv=PredefinedSplit(np.arange(120) % 5))


def test_many_kept_columns_count_against_the_summary_budget():
    dataset = Dataset.from_arrays(np.zeros((1000, 2000)), np.zeros(1000))
    layout = Layout.from_names([f"x{j}" for j in range(2000)])
    assert "controls" in select_affordable_tasks(dataset, layout, 1.0, "split", 10)
    layout = replace(layout, kept=np.arange(2000) < 100)
    assert "controls" not in select_affordable_tasks(dataset, layout, 1.0, "split", 10)


def test_folds_do_not_hold_out_the_levels_of_a_kept_factor():
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(60), np.tile([1, 2, 6, 11], 15))
    rows = pd.DataFrame({"x": rng.normal(size=300), "unit": [f"u{k}" for k in unit]})
    rows["y"] = rows.x + rng.normal(0, 20, 60)[unit] + rng.normal(size=300)
    fit = ss.lasso("y ~ x + unit", rows, keep=["unit"], groups=unit // 2).fit()
    assert "x" in fit.selected_variables and 0.9 < fit.cv_error < 1.5


def test_the_false_selection_bound_ignores_constants_and_copies():
    rows = CELL.draw(0)
    padded = rows.assign(**{f"c{j}": j for j in range(40)}, copy=2 * rows.x7)
    for data in rows, padded:
        table = ss.foba("y ~ .", data).fit().stability(20)
        assert table.expected_false["x0"] == pytest.approx(table.frequency.sum() ** 2 / 8)


def test_failed_refits_and_test_regressions_are_reported(monkeypatch):
    fit = ss.foba("y ~ .", Cell("foba", 40, 60, signals=1, size=3).draw(0)).fit()
    procedure, fit_regression = fit._training.procedure, splitting.fit_regression
    failure = {"status": Status.ITERATION_LIMIT}
    fit._training.procedure = lambda dataset: replace(procedure(dataset), **failure)
    monkeypatch.setattr(
        splitting, "fit_regression", lambda *a: replace(fit_regression(*a), **failure)
    )
    text = " ".join(str(fit.summary(diagnostics=True, method="split")).split())
    for part in "10 of the refits behind", "20 of the 20 refits", "20 of the test regressions":
        assert part in text
    assert fit.inference("split").pvalue["x0"] == 1


def test_threads_that_share_a_fit_get_the_sequential_results():
    expected, shared = (ss.foba("y ~ .", CELL.draw(0)).fit() for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(shared.stability, [6, 10, 6, 14]))
    assert_frame_equal(tables[1], expected.stability(10))
    assert_frame_equal(shared.inference("split"), expected.inference("split"))


def test_overlapping_blas_limits_restore_the_thread_count():
    with threadpool_limits(2, "blas"):
        expected, first, second = threadpool_info(), limit_blas_threads(), limit_blas_threads()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None), second.__exit__(None, None, None)
        assert threadpool_info() == expected


@pytest.mark.parametrize("seed", range(4))
def test_importance_includes_a_rare_large_effect(seed):
    rng = np.random.default_rng(seed)
    a, flag = rng.normal(size=50_000), (rng.permutation(50_000) < 20).astype(float)
    rows = {"a": a, "flag": flag, "y": a + 200 * flag + rng.normal(size=50_000)}
    share = np.var(200 * flag) / (np.var(200 * flag) + 1)
    assert ss.foba("y ~ .", rows).fit(rng=seed).importance["flag"] == pytest.approx(share, abs=0.02)


def test_stability_names_the_stand_in_of_a_correlated_variable():
    rows = CELL.draw(1)
    rows["copy"] = rows.x0 + 0.03 * np.random.default_rng(5).normal(size=120)
    fit = ss.foba("y ~ .", rows).fit()
    table = fit.stability()
    assert table.frequency["x2"] == 1
    assert table.frequency[["x0", "copy"]].sum() == pytest.approx(1, abs=0.05)
    (selected,) = {"x0", "copy"} & set(fit.selected_variables)
    assert set(table.stand_ins[selected]) == {"x0", "copy"} - {selected}
    assert table.expected_false["x2"] == pytest.approx(table.frequency.sum() ** 2 / 9)


def test_importance_is_each_variables_share_of_the_variation():
    rows = Cell("foba", 1000, 3, signals=0, rho=0).draw(0)
    rows["y"] = 2 * rows.x0 + rows.x1 + 0.01 * rows.y
    importance = ss.foba("y ~ .", rows).fit().importance
    assert importance.to_dict() == pytest.approx({"x0": 0.8, "x1": 0.2}, abs=0.03)


@pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
@pytest.mark.parametrize("model", ["lasso", "foba", "spore_lasso", "spore_foba", "dosk"])
def test_prediction_intervals_cover_new_rows(model):
    cell = Cell(model, 150, 5, signals=2, noise="heavy tails")
    shares = [compute_coverage(cell.fit(cell.draw(k)), cell.draw(99, 1000)) for k in range(3)]
    assert 0.92 < np.mean(shares) < 0.98


def test_intervals_under_relative_loss_are_ratios():
    runs = ss.load_runtimes()[:100]
    fit = ss.foba("seconds ~ tokens + queries", runs, loss="relative", link="identity").fit()
    frame = fit.get_prediction(runs).summary_frame()
    assert np.ptp(frame.obs_ci_upper / frame["mean"]) < 1e-12


def test_extrapolated_rows_get_a_prediction_no_interval_and_one_warning():
    rows = CELL.draw(0)
    fit, new = ss.foba("y ~ .", rows).fit(), rows[:3].assign(x0=[0, 50, -50], x7=[1e6, 0, 0])
    with pytest.warns(ss.ExtrapolationWarning, match=r"2 of the rows .* x0 \(-") as caught:
        frame = fit.get_prediction(new).summary_frame()
    assert len(caught) == 1
    assert frame.extrapolated.tolist() == frame.obs_ci_lower.isna().tolist() == [False, True, True]
    assert frame["mean"].notna().all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing", "sequential"])
def test_results_are_identical_under_each_backend(backend):
    model = ss.foba("y ~ .", CELL.draw(0))
    expected = model.fit(select="cv")
    with joblib.parallel_config(backend=backend, n_jobs=2):
        fit = model.fit(select="cv")
        error, table = fit.cv_error, fit.inference("split")
    assert error == expected.cv_error
    assert_frame_equal(table, expected.inference("split"), check_exact=True)


def test_jobs_have_one_blas_thread():
    def get_thread_counts(_):
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    assert Workers().map(get_thread_counts, range(2), "") == [{1}, {1}]


def test_progress_is_shown_on_request_and_hidden_from_a_pipe(capsys):
    model = ss.lasso("y ~ .", CELL.draw(0))
    model.fit().stability(4)
    assert not capsys.readouterr().err
    model.fit(progress=True).stability(4)
    assert "Refitting on halves" in capsys.readouterr().err


def test_refits_run_on_a_dask_cluster():
    from distributed import Client, LocalCluster, get_task_stream

    model = ss.foba("y ~ .", CELL.draw(0))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster),
        get_task_stream() as tasks,
        joblib.parallel_config(backend="dask"),
    ):
        remote = model.fit().stability(20)
    assert len({task["worker"] for task in tasks.data}) == 2
    assert_frame_equal(remote, model.fit().stability(20), check_exact=True)
