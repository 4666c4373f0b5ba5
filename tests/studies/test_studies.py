import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import sporestats as ss
from tests.calibration import Cell

CELL = Cell("lasso", 100, 5, signals=2, size=1)
METHODS = {
    "foba": lambda data: ss.foba("y ~ .", data).fit(),
    "ols": lambda data: smf.ols("y ~ x0", data).fit(),
}


class Mean:
    def __init__(self, data):
        self.value = data.y.mean()

    def predict(self, data):
        return np.full(len(data), self.value)


def test_compare_scores_any_method_on_the_test_rows():
    train, test = CELL.draw(0), CELL.draw(1)
    methods = METHODS | {"mean": Mean}
    table = ss.compare(methods, train, test)
    for name, method in methods.items():
        expected = np.sqrt(np.mean((method(train).predict(test) - test.y) ** 2))
        assert table.error[name] == pytest.approx(expected)
    assert table.variables["foba"] == 2 and np.isnan(table.variables["mean"])
    assert table.columns.name == "RMSE"


def test_compare_uses_the_folds_of_cv_error():
    rows = pd.concat([CELL.draw(0)[:30]] * 2, ignore_index=True)
    assert ss.compare(METHODS, rows).error["foba"] == pytest.approx(METHODS["foba"](rows).cv_error)


def test_compare_keeps_the_groups_of_our_models_together():
    rows = Cell("foba", 100, 5, signals=0, noise="clustered").draw(0)
    methods = {"foba": lambda data: ss.foba("y ~ .", data, groups="group").fit(epsilon=0.1)}
    assert ss.compare(methods, rows).error["foba"] == pytest.approx(methods["foba"](rows).cv_error)


@pytest.mark.parametrize("loss", ["squared", "relative", "binomial", "poisson"])
def test_compare_scores_by_the_requested_loss(loss):
    train, test = (CELL.draw(seed) for seed in (0, 1))
    for rows in (train, test):
        rows["y"] = (rows.y > 0) + (1.0 if loss == "relative" else 0.0)
    y, mean = test.y, train.y.mean()
    expected = {
        "squared": np.sqrt(np.mean((y - mean) ** 2)),
        "relative": np.mean(np.abs(mean / y - 1)),
        "binomial": -2 * np.mean(np.log(np.where(y, mean, abs(1 - mean)))),
        "poisson": 2 * np.mean(mean - y - y * np.log(mean)),
    }
    table = ss.compare({"mean": Mean}, train, test, response="y", loss=loss)
    assert table.error["mean"] == pytest.approx(expected[loss])


def test_compare_uses_the_blocked_folds_of_order_by():
    rows = CELL.draw(0).assign(day=np.random.default_rng(0).permutation(100))
    methods = {"lasso": lambda data: ss.lasso("y ~ .", data, order_by="day").fit(alpha=0.1)}
    expected = methods["lasso"](rows).cv_error
    assert ss.compare(methods, rows).error["lasso"] == pytest.approx(expected)


def test_compare_refuses_to_score_responses_on_different_scales():
    methods = METHODS | {"exp": lambda data: ss.foba("np.exp(y) ~ .", data).fit()}
    with pytest.raises(ss.SporestatsError, match="different responses"):
        ss.compare(methods, CELL.draw(0), CELL.draw(1))
    with pytest.raises(ss.SporestatsError, match="different responses"):
        ss.compare({"exp": methods["exp"]}, CELL.draw(0), CELL.draw(1), response="y")
    with pytest.raises(ss.SporestatsError, match="response="):
        ss.compare({"mean": Mean}, CELL.draw(0))
    assert ss.compare({"mean": Mean}, CELL.draw(0), response="y").error["mean"] > 1


def test_recovery_rises_with_the_sample_size():
    def simulate(n, rng):
        return CELL.draw(rng, n), CELL.draw(rng, 200), CELL.truth

    study = ss.recovery_study(METHODS, simulate, [8, 300], 10)
    assert isinstance(study, pd.DataFrame)
    table = study.set_index(["method", "n"])
    assert table.exact["foba", 8] < 0.7 < table.exact["foba", 300]
    assert table.exact["ols"].isna().all()
    assert table.error["foba", 300] == pytest.approx(1, rel=0.05)
    assert study.plot().axes[0].lines[0].get_ydata().tolist() == table.exact["foba"].tolist()
