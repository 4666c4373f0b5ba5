import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics.pairwise import laplacian_kernel

import sporestats as ss
from sporestats.core.errors import LimitError, OptionError, SporestatsError
from sporestats.core.kernels import KERNELS
from sporestats.methods.dosk.sketches import DENSE_SKETCHES, SKETCHES
from tests.methods.dosk.simulation import PENALTIES, compute_test_error, make_table

START = {"kernel": "linear", "gamma": 1.0, "weights": {"x0": 1.0}}


def binarize_response(frame, seed=0):
    return frame.assign(y=np.random.default_rng(seed).random(len(frame)) < expit(frame.y - 1))


def add_factor(frame):
    level = np.random.default_rng(1).choice(list("abc"), len(frame), p=[0.5, 0.3, 0.2])
    return frame.assign(g=level, y=frame.y + 2 * (level == "b"))


def test_bare_fit_is_sparse_in_variables_and_rows():
    frame = make_table(150, 12)
    results = ss.dosk("y ~ .", frame).fit()
    assert results.selected_variables == ["x0", "x1"] and results.converged
    assert results.params.max() == 1 and (results.params[2:] == 0).all()
    assert len(results.selected_rows) < 50 and compute_test_error(results) < 0.2
    values = results.kernel(frame[["x0", "x1"]], frame.loc[results.selected_rows])
    np.testing.assert_allclose(
        values @ results.dual_coef + results.intercept, results.fittedvalues, atol=1e-6
    )
    np.testing.assert_array_equal(results.kernel(frame), values)
    text = str(results.summary(diagnostics=False))
    assert f"{len(results.selected_rows)} of 150" in text and "evidence" in text
    assert results.kernel_name in text and "Converged" in text


@pytest.mark.parametrize(
    "truth, expected",
    [
        (lambda x: x[:, 0] - x[:, 1], {"linear"}),
        (lambda x: x[:, 0] * x[:, 1] ** 2, {"polynomial"}),
        (lambda x: 2.0 * (x[:, 0] > 0) + 2.0 * (x[:, 1] > 1), {"laplacian"}),
        (lambda x: 3 * np.sin(2 * x[:, 0]) * np.sin(2 * x[:, 1]), {"gaussian", "matern"}),
    ],
)
def test_selected_kernel_matches_the_true_function(truth, expected):
    results = ss.dosk("y ~ .", make_table(200, 12, truth=truth)).fit()
    assert results.kernel_name in expected and results.selected_variables == ["x0", "x1"]


def test_pure_noise_rarely_selects_a_variable():
    fits = [ss.dosk("y ~ .", make_table(60, 10, s, 1, lambda x: 0)).fit() for s in range(20)]
    assert np.mean([len(results.selected_variables) for results in fits]) <= 0.5


def test_more_columns_than_rows():
    assert ss.dosk("y ~ .", make_table(80, 300)).fit().selected_variables == ["x0", "x1"]


@pytest.mark.parametrize("power", [1, 2])
def test_truth_of_five_kernel_functions_keeps_at_most_twenty_rows(power):
    def evaluate_truth(x):
        return np.exp(-(np.abs(2 * x[:, :1] - 2 * x[:5, 0]) ** power)).mean(axis=1)

    fits = [
        ss.dosk("y ~ .", make_table(100, 3, seed, 0.02, evaluate_truth)).fit() for seed in range(5)
    ]
    assert all("x0" in results.selected_variables for results in fits)
    assert max(len(results.selected_rows) for results in fits) <= 20


def test_slight_noise_is_not_lost_to_rounding():
    assert compute_test_error(ss.dosk("y ~ .", make_table(250, noise=1e-3)).fit()) < 1.5e-3


@pytest.mark.parametrize("options", [{}, PENALTIES, {"row_penalty": 0.01, "cv": 3}])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_objective_is_the_written_formula(options, family):
    frame = make_table(70, 3) if family == "gaussian" else binarize_response(make_table(70, 3))
    frame = pd.concat([frame, frame[:20].assign(y=frame.y[20:40].to_numpy())], ignore_index=True)
    v = np.random.default_rng(0).uniform(1, 3, 90)
    results = ss.dosk("y ~ .", frame, kernel="laplacian", weights=v, family=family).fit(**options)

    def compute_deviation(values):
        return np.sqrt(np.average((values - np.average(values, 0, v)) ** 2, 0, v))

    x, y = frame.drop(columns="y").to_numpy(), frame.y.to_numpy(float)
    x = x / compute_deviation(x) * results.params.to_numpy()
    matrix = laplacian_kernel(x, x[results.selected_rows], results.gamma)
    linear = matrix @ results.dual_coef.to_numpy() + results.intercept
    spread = compute_deviation(y) if family == "gaussian" else 1
    losses = (
        (y - linear) ** 2 if family == "gaussian" else 2 * (np.logaddexp(0, linear) - y * linear)
    )
    alpha, penalties = results.dual_coef.to_numpy() / spread, results.penalties
    assert results.objective == pytest.approx(
        np.average(losses, weights=v) / spread**2
        + penalties["row_penalty"] * np.abs(alpha).sum()
        + penalties["variable_penalty"] * results.params.sum()
        + penalties["ridge_penalty"] * alpha @ matrix[results.selected_rows] @ alpha
    )
    assert results.history["objective"].iloc[-1] == pytest.approx(results.objective)
    assert all(penalties[name] == options[name] for name in penalties if name in options)


def test_cross_validation_tunes_all_three_penalties():
    results = ss.dosk("y ~ .", make_table(80)).fit(select="cv", cv=4)
    assert all(results.tuning[name].nunique() > 4 for name in PENALTIES)
    assert {"x0", "x1"} <= set(results.selected_variables) and compute_test_error(results) < 0.4
    assert len(results.selected_rows) < 50


def test_users_can_run_the_two_steps_and_the_cvxpy_solver():
    model = ss.dosk("y ~ .", make_table(30, 3), kernel="laplacian", gamma=1.0)
    results = model.fit(**PENALTIES)
    for step in "rows", "variables":
        problem = model.problem(step, **PENALTIES, variable_weights=results.params)
        assert problem.solve() == pytest.approx(results.objective, rel=1e-3)
    alternated = model.fit(**PENALTIES, solver="cvxpy")
    assert results.objective - 1e-8 <= alternated.objective <= 1.01 * results.objective
    assert alternated.selected_variables == results.selected_variables


def test_integer_weights_equal_repeated_rows():
    frame, counts = make_table(60), np.random.default_rng(0).integers(1, 4, 60)
    weighted = ss.dosk("y ~ .", frame, weights=counts).fit(**PENALTIES)
    repeated = ss.dosk("y ~ .", frame.loc[frame.index.repeat(counts)]).fit(**PENALTIES)
    np.testing.assert_allclose(weighted.predict(frame), repeated.predict(frame), atol=1e-4)
    assert weighted.objective == pytest.approx(repeated.objective)


@pytest.mark.parametrize("kernel", ["laplacian", "matern", "polynomial"])
def test_factor_has_one_weight_whatever_its_reference_level(kernel):
    frame = add_factor(make_table(80, 2))
    first, second = (
        ss.dosk(f"y ~ x0 + x1 + C(g, Treatment('{level}'))", frame, kernel=kernel).fit()
        for level in "ac"
    )
    assert len(first.params) == 3 and "g" in first.selected_variables
    np.testing.assert_allclose(first.fittedvalues, second.fittedvalues, atol=1e-4)


def test_response_outlier_selects_no_variable():
    frame = make_table(120, 8)
    frame.loc[1003, "y"] = 500
    results = ss.dosk("y ~ .", frame).fit()
    assert results.selected_variables == ["x0", "x1"]
    assert "Row 1003" in str(results.summary(diagnostics=False))


def test_saved_fit_loads_unchanged(tmp_path):
    frame = add_factor(make_table(40, 3))
    results = ss.dosk("y ~ .", frame).fit()
    results.save(tmp_path / "fit")
    loaded = ss.load(tmp_path / "fit")
    pd.testing.assert_series_equal(loaded.dual_coef, results.dual_coef)
    np.testing.assert_array_equal(loaded.kernel(frame), results.kernel(frame))
    assert loaded.penalties == results.penalties
    assert loaded.support_recovery(results.selected_rows, level="rows").exact


def test_units_do_not_matter():
    frame = make_table()
    rescaled = frame.assign(x0=1e6 * frame.x0 + 1e7, x1=1e-6 * frame.x1, y=1e3 * frame.y + 5)
    first, second = ss.dosk("y ~ .", frame).fit(), ss.dosk("y ~ .", rescaled).fit()
    np.testing.assert_allclose(1e3 * first.fittedvalues + 5, second.fittedvalues, atol=5)
    raw = ss.dosk("y ~ .", rescaled, standardize=False).fit()
    assert raw.selected_variables == ["x0", "x1"] and raw.rsquared > 0.97


@pytest.mark.parametrize("options", [{}, PENALTIES | {"variable_penalty": 10}])
def test_kept_term_stays(options):
    assert ss.dosk("y ~ .", make_table(), keep=["x4"]).fit(**options).params["x4"] > 0


def test_no_intercept():
    results = ss.dosk("y ~ 0 + .", make_table()).fit()
    assert results.intercept == 0 and compute_test_error(results) < 0.3


@pytest.mark.parametrize("options", [{}, PENALTIES, {"select": "cv"}])
@pytest.mark.parametrize("kernel", ["auto", "polynomial"])
def test_constant_response_is_predicted_everywhere(options, kernel):
    results = ss.dosk("y ~ .", make_table(30).assign(y=100.0), kernel=kernel).fit(**options)
    assert (results.predict(make_table(5) * 1e6) == 100).all() and results.selected_variables == []


@pytest.mark.parametrize("options", [{}, PENALTIES, dict.fromkeys(PENALTIES, 0)])
def test_duplicate_and_close_rows(options):
    x = np.linspace(0, 1e-3, 60)
    close = ss.DOSK(1e3 * x, x, kernel="gaussian", gamma=1.0, standardize=False).fit(**options)
    assert np.isfinite(close.fittedvalues).all()
    x, y = np.tile([0.0, 1, 2], 4), np.tile([1.0, 5, 2], 4)
    np.testing.assert_allclose(ss.DOSK(y, x).fit(**options).fittedvalues, y, atol=0.3)


@pytest.mark.parametrize("n", [1, 2, 5])
@pytest.mark.parametrize("kernel", ["auto", *KERNELS])
def test_few_rows(n, kernel):
    results = ss.dosk("y ~ .", make_table(n), kernel=kernel).fit()
    assert np.isfinite(results.predict(make_table(3, seed=1))).all() and len(
        results.selected_variables
    ) <= min(n - 1, 2)


@pytest.mark.parametrize("sketch", SKETCHES)
def test_sketches(sketch):
    frame = make_table(120)
    small = ss.dosk("y ~ .", frame, sketch=sketch, sketch_size=40)
    for results in small.fit(), small.fit(**PENALTIES | {"row_penalty": 0, "ridge_penalty": 1e-4}):
        assert results.selected_variables == ["x0", "x1"] and compute_test_error(results) < 0.35
        values = results.kernel(frame) @ results.dual_coef + results.intercept
        np.testing.assert_allclose(values, results.fittedvalues, atol=1e-5)
        assert results.df_model <= 40
        if sketch in DENSE_SKETCHES:
            assert results.selected_rows == frame.index.tolist()
        else:
            assert 5 < len(results.selected_rows) <= 40
    oversized = ss.dosk("y ~ .", frame, sketch=sketch, sketch_size=500).fit()
    exact = ss.dosk("y ~ .", frame, sketch=None).fit()
    np.testing.assert_array_equal(oversized.fittedvalues, exact.fittedvalues)


def test_many_rows_are_sketched_and_gain_accuracy():
    results = ss.dosk("y ~ .", make_table(2400, noise=1)).fit()
    assert results.selected_variables == ["x0", "x1"] and compute_test_error(results) < 0.15
    assert "pivoted" in str(results.summary(diagnostics=False))


def test_support_recovery_of_rows():
    results = ss.dosk("y ~ .", make_table()).fit()
    missed = next(row for row in range(1000, 1100) if row not in results.selected_rows)
    recovery = results.support_recovery([results.selected_rows[0], missed], level="rows")
    assert (recovery.true_positives, recovery.false_negatives) == (
        results.selected_rows[:1],
        [missed],
    )
    with pytest.raises(SporestatsError, match="index labels"):
        results.support_recovery([3], level="rows")


def test_binomial_probabilities_are_close_to_the_truth():
    results = ss.dosk("y ~ .", binarize_response(make_table(300, 8)), family="binomial").fit()
    new = make_table(500, 8, seed=99, noise=0)
    assert results.selected_variables == ["x0", "x1"]
    assert np.abs(results.predict(new) - expit(new.y - 1)).mean() < 0.11


def test_many_weak_correlated_predictors_share_a_weight():
    rng = np.random.default_rng(0)
    y = rng.random(200) < 0.5
    x = rng.normal(size=(200, 30)) + 0.9 * np.outer(y, np.arange(30) < 24)
    weights = ss.DOSK(y, x, family="binomial").fit().params.to_numpy()
    assert np.isclose(weights[:24], 1).sum() >= 20 and not weights[24:].any()


def test_perfect_separation_gives_a_finite_fit_and_a_note():
    frame = make_table(60).assign(
        y=lambda frame: frame.x0 > 0, x0=lambda f: f.x0 + np.sign(f.x0) / 4
    )
    results = ss.dosk("y ~ .", frame, family="binomial").fit()
    assert results.converged and ((results.fittedvalues > 0) & (results.fittedvalues < 1)).all()
    assert "separates" in str(results.summary(diagnostics=False))


@pytest.mark.parametrize(
    "options", [{"sketch": None}, {"sketch": "gaussian"}, {"sketch_size": 6000}]
)
def test_limit_errors_name_the_remedy(options):
    x = np.arange(40_000.0)
    with pytest.raises(LimitError, match='limited to .* sketch="auto"'):
        ss.DOSK(np.sin(x), x, **options)


@pytest.mark.parametrize(
    "model, fit, message",
    [
        ({"kernel": "rbf"}, {}, "laplacian"),
        ({"gamma": 0}, {}, "gamma"),
        ({"family": "gamma", "link": "identity"}, {}, "link must be 'log'"),
        ({}, {"ridge_penalty": 1, "start": {"kernel": "linear"}}, "start must be a dict"),
        ({}, {"ridge_penalty": 1, "start": START | {"weights": {"z": 1}}}, "'z'"),
        ({}, {"ridge_penalty": 1, "start": START | {"weights": {"x0": 2}}}, "from 0 to 1"),
        ({}, {"start": START}, "needs a ridge_penalty"),
        (
            {},
            {"variable_penalty": 1, "ridge_penalty": 1, "start": START, "select": "evidence"},
            "Leave",
        ),
        ({"sketch": None, "sketch_size": 5}, {}, "needs a sketch"),
        ({"sketch": "ros"}, {"row_penalty": 1}, "no row_penalty"),
        ({}, {"ridge_penalty": -1}, "at least 0"),
        ({}, {"ridge_penalty": 1, "select": "evidence"}, "Leave select out"),
        ({}, {"select": "bic"}, "evidence"),
    ],
)
def test_bad_options(model, fit, message):
    with pytest.raises(OptionError, match=message):
        ss.dosk("y ~ .", make_table(20), **model).fit(**fit)
