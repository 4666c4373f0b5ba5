import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import sporestats as ss
from tests.methods.dosk.simulation import PENALTIES, draw_response, make_table


@pytest.mark.parametrize("formula", ["y ~ cell", "y ~ C(row) + C(column)"])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_replicated_levels_are_fitted(formula, family):
    rng, cell = np.random.default_rng(0), np.arange(40).repeat(25)
    linear = 1.5 * rng.normal(size=40)[cell]
    frame = pd.DataFrame({"cell": cell.astype(str), "row": cell // 8, "column": cell % 8})
    frame = frame.assign(cell="c" + frame.cell, y=draw_response(family, linear, rng))
    fitted = ss.dosk(formula, frame, family=family).fit().fittedvalues
    means = frame.groupby("cell").y.transform("mean")
    assert np.std(fitted - means) < 0.2 * means.std()


def test_two_counted_cells_select_their_flag():
    frame = pd.DataFrame({"flag": [0, 0, 1, 1], "y": [0, 1, 0, 1], "count": [700, 300, 400, 600]})
    results = ss.dosk("y ~ flag", frame, family="binomial", freq_weights="count").fit()
    np.testing.assert_allclose(results.fittedvalues, [0.3, 0.3, 0.6, 0.6], atol=0.01)


@pytest.mark.parametrize("column_count, noise", [(1, 0), (1, 0.01), (8, 0), (8, 0.01), (8, 0.5)])
def test_replicates_with_lack_of_fit_count_once(column_count, noise):
    frame = make_table(80, column_count, truth=lambda x: 3 * np.sin(2 * x[:, 0]))
    copies = pd.concat([frame] * 5, ignore_index=True)
    copies["y"] += noise * np.random.default_rng(0).normal(size=400)
    frame["y"] = copies.y.to_numpy().reshape(5, 80).mean(axis=0)
    once, five_times = ss.dosk("y ~ .", frame).fit(), ss.dosk("y ~ .", copies).fit()
    assert five_times.selected_variables == once.selected_variables
    np.testing.assert_allclose(five_times.predict(frame), once.predict(frame), atol=0.1)


@pytest.mark.parametrize(
    "family, cluster_count, size", [("gaussian", 40, 8), ("binomial", 40, 8), ("gaussian", 30, 60)]
)
def test_cluster_level_noise_is_not_selected(family, cluster_count, size):
    rng, group = np.random.default_rng(0), np.arange(cluster_count).repeat(size)
    frame = pd.DataFrame(rng.normal(size=(cluster_count, 5))[group]).add_prefix("noise")
    frame = frame.assign(group=group, z=rng.uniform(-2, 2, len(group)))
    linear = 2 * np.sin(2 * frame.z) + rng.normal(size=cluster_count)[group]
    frame["y"] = draw_response(family, linear.to_numpy(), rng)
    results = ss.dosk("y ~ .", frame, groups="group", family=family).fit()
    assert results.selected_variables == ["z"]


def test_kept_factor_of_the_groups_has_its_effects_fitted():
    rng, unit = np.random.default_rng(0), np.arange(15).repeat(8)
    frame = make_table(120, 3, truth=lambda x: x[:, 0] + 4 * rng.normal(size=15)[unit])
    frame["unit"] = [f"u{code}" for code in unit]
    results = ss.dosk("y ~ x0 + x1 + x2 + unit", frame, groups="unit", keep=["unit"]).fit()
    assert "x0" in results.selected_variables and results.resid.std() < 0.4


@pytest.mark.parametrize("value", [99, 1e6])
def test_miscoded_predictor_hides_no_term(value):
    frame = make_table(200, truth=lambda x: 2 * x[:, 0] - x[:, 1])
    results = ss.dosk("y ~ .", frame.assign(x0=frame.x0.mask(frame.index == 1050, value))).fit()
    assert {"x0", "x1"} <= set(results.selected_variables)
    assert (results.predict(frame) - frame.y).std() < 0.4


@pytest.mark.parametrize(
    "model_options, options",
    [
        ({}, {}),
        ({"loss": "huber"}, {}),
        ({"sketch": "uniform", "sketch_size": 30}, {}),
        ({"sketch": "gaussian", "sketch_size": 30}, {}),
        ({}, {"select": "cv", "cv": 3}),
        ({}, {"row_penalty": 0.01, "cv": 3}),
        ({}, PENALTIES),
    ],
)
def test_reported_penalties_reproduce_the_fit(model_options, options):
    model = ss.dosk("y ~ .", make_table(60), **model_options)
    first = model.fit(**options)
    second = model.fit(**first.penalties)
    assert (second.kernel_name, second.gamma) == (first.kernel_name, first.gamma)
    assert second.selected_variables == first.selected_variables
    np.testing.assert_allclose(second.fittedvalues, first.fittedvalues, atol=1e-3)


def test_larger_row_penalty_at_the_reported_start_keeps_fewer_rows():
    model = ss.dosk("y ~ .", make_table(), kernel="laplacian")
    first = model.fit()
    second = model.fit(**first.penalties | {"row_penalty": 100 * first.penalties["row_penalty"]})
    assert set(second.selected_rows) < set(first.selected_rows)


@pytest.mark.parametrize(
    "family, row_count", [("gaussian", 100), ("gaussian", 600), ("binomial", 520)]
)
def test_bare_fit_ignores_order_names_and_units(family, row_count):
    frame = make_table(row_count, 4)
    if family == "binomial":
        frame["y"] = np.random.default_rng(1).random(row_count) < expit(frame.y - 1)
    changed = frame.assign(x0=1e6 * frame.x0 + 1e7, x1=-1e-6 * frame.x1).rename(columns={"x0": "z"})
    changed = changed.sample(frac=1, random_state=0).iloc[:, ::-1]
    first, second = (ss.dosk("y ~ .", data, family=family).fit() for data in (frame, changed))
    assert sorted(second.selected_rows) == first.selected_rows
    np.testing.assert_allclose(second.fittedvalues.sort_index(), first.fittedvalues, atol=1e-4)


def test_cvxpy_solver_handles_an_unstandardized_response_of_any_size():
    frame, fitted = make_table(25, 2), []
    for unit in 1e-6, 1, 1e6:
        model = ss.dosk(
            "y ~ .",
            frame.assign(y=unit * frame.y),
            kernel="laplacian",
            gamma=1.0,
            standardize=False,
        )
        penalties = {"row_penalty": 0.01 * unit, "variable_penalty": unit**2, "ridge_penalty": 0.01}
        start = {"kernel": "laplacian", "gamma": 1.0, "weights": {"x0": 1, "x1": 0.5}}
        fitted.append(model.fit(**penalties, start=start, solver="cvxpy").fittedvalues / unit)
    np.testing.assert_allclose(fitted, [fitted[1]] * 3, atol=1e-3)
