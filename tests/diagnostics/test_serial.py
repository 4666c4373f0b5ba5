import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pandas.testing import assert_frame_equal

import sporestats as ss
from sporestats.core.dataset import Dataset
from sporestats.core.folds import Folds
from tests.calibration import Cell, draw_series


def test_ordered_rows_are_split_into_blocks_that_keep_ties_together():
    times = np.random.default_rng(0).permutation(100) // 2
    dataset = Dataset.from_arrays(np.zeros((100, 1)), np.zeros(100), times=times)
    blocks = [np.unique(times[split.test]).tolist() for split in Folds(5).split(dataset)]
    assert blocks == np.arange(50).reshape(5, 10).tolist()
    for half in Folds().split_halves(dataset, 4):
        assert set(np.bincount(times[half.test] // 5)) == {0, 10}


def test_order_by_gives_newey_west_errors_in_any_row_order():
    rows = Cell("foba", 4000, 2, signals=1, rho=0.7, noise="serial").draw(0).assign(t=range(4000))
    design = sm.add_constant(rows[["x0", "x1"]])
    expected = sm.OLS(rows.y, design).fit(cov_type="HAC", cov_kwds={"maxlags": 40}).bse
    shuffled = rows.sample(frac=1, random_state=0)
    table = ss.foba("y ~ x0 + x1", shuffled, order_by="t").fit().inference()
    np.testing.assert_allclose(table.std_err, expected, rtol=0.2)
    default = ss.foba("y ~ x0 + x1", rows).fit()
    assert_frame_equal(default.inference(), table)
    assert "autocorrelated" in str(default.summary())


def test_order_by_keeps_unrelated_series_out_of_a_selection():
    cell = Cell("foba", 200, 6, signals=0, rho=0.9, noise="serial, order_by")
    assert sum(len(cell.fit(cell.draw(seed)).selected_terms) for seed in range(10)) <= 5


@pytest.mark.parametrize("keys", [["y"], ["x"], ["g"], ["g", "y"], ["g", "x"]], ids=str)
def test_sorting_independent_rows_changes_no_test(keys):
    rng = np.random.default_rng(0)
    group = rng.integers(25, size=300)
    rows = pd.DataFrame({"x": rng.normal(size=300), "z": rng.normal(size=300)})
    rows["y"] = rows.x**2 + rng.normal(size=25)[group] + rng.normal(size=300)
    rows["g"] = [f"g{k}" for k in group]
    fits = (ss.lasso("y ~ .", data).fit(alpha=0.3) for data in (rows, rows.sort_values(keys)))
    assert_frame_equal(*(fit.inference() for fit in fits))


def test_shrinkage_of_a_slow_predictor_is_not_serial_noise():
    rng = np.random.default_rng(0)
    x = draw_series(rng, 200, 3, 0.95)
    fit = ss.Lasso(2 * x[:, 0] + rng.normal(size=200), x).fit(alpha=1.0)
    assert "autocorrelated" not in str(fit.summary())


def test_serial_noise_is_recognised_beside_a_time_trend():
    rows = Cell("foba", 200, 2, signals=0, rho=0.8, noise="serial").draw(0).assign(t=range(200))
    assert "autocorrelated" in str(ss.foba("y ~ .", rows).fit().summary())
