"""What SporeLasso finds, and the equivalences that it must keep."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import Lasso

import sporestats as ss

FOUR = pd.DataFrame({"a": [-1, -1, 1, 1], "b": [-1, 1, -1, 1]}).eval("y = 100 + 3 * a + 0.5 * b")
SOLVERS = ["auto", "cvxpy"]


def simulate_data(truth, n=200, p=12, noise=0.1, seed=0, low=None):
    """Standard normal inputs, or uniform ones from `low` to `low + 1`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) if low is None else low + rng.uniform(size=(n, p))
    data = pd.DataFrame(x).add_prefix("x")
    return data.assign(y=data.eval(truth) + noise * rng.normal(size=n))


def fit_model(data, options=None, **fit_options):
    return ss.spore_lasso("y ~ .", data, **options or {}).fit(**fit_options)


def get_terms(result):
    return {":".join(sorted(term.split(":"))) for term in result.selected_terms}


@pytest.mark.parametrize("solver", SOLVERS)
class TestClosedForms:
    """On orthogonal columns without noise, a coefficient c shrinks by alpha / c."""

    def test_shrinks_and_sets_exact_zeros(self, solver):
        result = fit_model(FOUR, screen_alpha=0.1, alpha=1, solver=solver)
        assert result.params.to_dict() == pytest.approx({"Intercept": 100, "a": 3 - 1 / 3})
        assert result.penalties == {"screen_alpha": 0.1, "alpha": 1}
        assert result.objective == pytest.approx((1 / 9 + 0.25) / 2 + 8 / 9)
        assert result.screened_variables == ["a", "b"]

    def test_screen_drops_a_slope_below_its_penalty(self, solver):
        result = fit_model(FOUR, {"screen": "linear"}, screen_alpha=1, alpha=0, solver=solver)
        assert result.screened_variables == ["a"]
        assert result.params.to_dict() == pytest.approx({"Intercept": 100, "a": 3})

    def test_coefficients_are_in_the_data_units(self, solver):
        data = FOUR.assign(a=FOUR.a / 1000, b=FOUR.b * 1000)
        result = fit_model(data, screen_alpha=0.1, alpha=0.1, solver=solver)
        assert result.params.tolist() == pytest.approx([100, 1000 * (3 - 0.1 / 3), 0.3 / 1000])

    def test_kept_term_is_not_shrunk(self, solver):
        result = fit_model(FOUR, {"keep": ["a"]}, screen_alpha=0.1, alpha=0.1, solver=solver)
        assert result.params.tolist() == pytest.approx([100, 3, 0.3])

    def test_without_an_intercept(self, solver):
        model = ss.spore_lasso("y ~ a + b - 1", FOUR.assign(y=FOUR.y - 100))
        result = model.fit(screen_alpha=0.1, alpha=0.1, solver=solver)
        assert result.params.to_dict() == pytest.approx({"a": 3 - 0.1 / 3, "b": 0.3})


@pytest.mark.parametrize(
    "n, p, options",
    [
        (400, 6, {}),
        (50, 80, {}),
        (150, 8, {"keep": ["x5"], "screen": "linear"}),
        (150, 8, {"weights": np.arange(1, 151)}),
        (150, 5, {"loss": "relative", "transforms": "auto"}),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_fast_solver_matches_cvxpy(n, p, options, seed):
    data = simulate_data("x0 * x1 + x2**2 + 3 * x3", n, p, seed=seed, low=1)
    fast, reference = (fit_model(data, options, solver=solver) for solver in SOLVERS)
    assert fast.selected_terms == reference.selected_terms != []
    assert fast.screened_variables == reference.screened_variables
    np.testing.assert_allclose(fast.params, reference.params, rtol=1e-5, atol=1e-7)
    assert fast.objective <= reference.objective * (1 + 1e-9)
    assert fast.converged and fast.optimality < 1e-9


@pytest.mark.parametrize("screen_alpha", [0.02, 0.1, 0.6])
def test_linear_screen_is_the_lasso(screen_alpha):
    data = simulate_data("x0 + x1**3 / 5 + x2 * x3", noise=0.5)
    x = data.drop(columns="y")
    slopes = Lasso(screen_alpha, tol=1e-12).fit((x - x.mean()) / x.std(ddof=0), data.y).coef_
    result = fit_model(data, {"screen": "linear"}, screen_alpha=screen_alpha)
    assert set(result.screened_variables) == set(x.columns[slopes != 0])


def test_recovers_a_cubic_among_correlated_terms():
    truth, expected = "2 * x0**2 * x1 + x2 - 3 * x3 * x4", {"x0^2:x1", "x2", "x3:x4"}
    found = [
        get_terms(fit_model(simulate_data(truth, 300, 40, seed=seed, low=0))) for seed in range(20)
    ]
    assert found.count(expected) >= 16


@pytest.mark.parametrize(
    "truth, expected",
    [
        ("x0**2", {"x0^2"}),
        ("x0 * x1", {"x0:x1"}),
        ("x0 * x1 * x2", {"x0:x1:x2"}),
        ("30 * x0 * x1 + 0.1 * x2", {"x0:x1", "x2"}),
    ],
)
def test_default_screen_sees_what_a_linear_one_cannot(truth, expected):
    half = simulate_data("x0", 150, 40).drop(columns="y")
    # Mirroring in x0 leaves the products no linear trace at all.
    data = pd.concat([half, half.assign(x0=-half.x0)], ignore_index=True)
    data["y"] = data.eval(truth) + 0.1 * np.random.default_rng(1).normal(size=300)
    assert get_terms(fit_model(data)) == expected
    assert get_terms(fit_model(data, {"screen": "linear"})) != expected


@pytest.mark.parametrize("n, p", [(30, 5), (100, 20), (60, 200)])
def test_noise_selects_no_terms(n, p):
    fits = [fit_model(simulate_data("0 * x0", n, p, seed=seed)) for seed in range(30)]
    assert sum(not result.selected_terms for result in fits) >= 27


@pytest.mark.parametrize("select", ["ebic", "bic", "aic", "cv", "cv1se"])
def test_both_penalties_are_tuned_together(select):
    data = simulate_data("x0 * x1 + x2 + x3 / 2", noise=0.3)
    result = fit_model(data, select=select, cv=5)
    assert {"x0:x1", "x2", "x3"} <= get_terms(result) and len(get_terms(result)) <= 8
    tried = result.tuning
    assert tried.screen_alpha.nunique() > 1 and tried.alpha.nunique() > 10
    chosen = tried[(tried[["screen_alpha", "alpha"]] == pd.Series(result.penalties)).all(axis=1)]
    best = tried.loc[tried.score.idxmin()]
    allowance = best.std_err if select == "cv1se" else 1e-5
    assert chosen.score.item() <= best.score + allowance
    pd.testing.assert_series_equal(fit_model(data, **result.penalties).params, result.params)


def test_cross_validation_scores_the_whole_procedure_out_of_sample():
    data, labels = simulate_data("x0 * x1 + x2", 90, 6, noise=0.5), np.arange(90) % 3
    row = fit_model(data, select="cv", cv=labels, alpha=0.02).tuning.iloc[-1]
    errors = []
    for fold in range(3):
        result = fit_model(data[labels != fold], screen_alpha=row.screen_alpha, alpha=0.02)
        errors.append(((result.predict(data[labels == fold]) - data.y[labels == fold]) ** 2).mean())
    assert row.score == pytest.approx(np.mean(errors))


@pytest.mark.parametrize("given", [{"alpha": 0.05}, {"screen_alpha": 0.2}])
def test_one_penalty_given_and_the_other_tuned(given):
    result = fit_model(simulate_data("x0 + x1 + x0 * x1"), **given)
    assert given.items() <= result.penalties.items()
    assert get_terms(result) == {"x0", "x1", "x0:x1"}


@pytest.mark.parametrize("options", [{}, {"loss": "relative"}])
@pytest.mark.parametrize("seed", range(3))
def test_column_order_and_units_do_not_matter(options, seed):
    rng = np.random.default_rng(seed)
    data = simulate_data("x0 / x1 + exp(x2) + x3 * x4", 80, 9, seed=seed, low=1)
    data = data.assign(off=(data.x0 < 1.5) * 1.0, on=(data.x0 >= 1.5) * 1.0).eval("y = y + on")
    units = pd.Series(10 ** rng.uniform(-4, 4, data.shape[1]), data.columns)
    result, other = (
        fit_model(data, options),
        fit_model((data * units)[rng.permutation(data.columns)], options),
    )
    assert get_terms(other) == get_terms(result)
    np.testing.assert_allclose(other.fittedvalues / units.y, result.fittedvalues, rtol=1e-7)


@pytest.mark.parametrize("options", [{}, {"loss": "relative", "link": "log"}])
@pytest.mark.parametrize("n", [4, 60])
def test_integer_weights_equal_repeated_rows(n, options):
    data = FOUR if n == 4 else simulate_data("x0 * x1 + x2**2", n, 6, low=1)
    counts = np.random.default_rng(0).integers(1, 4, n)
    penalties = {"screen_alpha": 1e-3, "alpha": 1e-5}
    weighted = fit_model(data, {"weights": counts, **options}, **penalties)
    repeated = fit_model(data.loc[data.index.repeat(counts)], options, **penalties)
    assert len(weighted.selected_terms) >= 2
    pd.testing.assert_series_equal(weighted.params, repeated.params, rtol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("link", ["identity", "log"])
def test_relative_loss_minimises_the_penalised_deviance(link, solver):
    data = np.exp(simulate_data("x0", 100, 1, noise=0.4, low=0) * [1, 2])
    result = fit_model(
        data, {"loss": "relative", "link": link, "degree": 1}, alpha=0.03, solver=solver
    )
    level, slope = result.params

    def compute_half_deviance(b):
        linear = b[0] + b[1] * data.x0
        ratio = data.y / (np.exp(linear) if link == "log" else linear)
        return np.mean(ratio - 1 - np.log(ratio)) if ratio.min() > 0 else np.inf

    # The penalty per unit of slope is alpha over the ridge slope, which is near the unshrunk one.
    unit_penalty = (result.objective - compute_half_deviance([level, slope])) / slope
    free = minimize(compute_half_deviance, [level, slope], method="Nelder-Mead").x
    assert slope < 0.97 * free[1] and 0.03 / unit_penalty == pytest.approx(free[1], rel=0.15)
    best = minimize(
        lambda b: compute_half_deviance(b) + unit_penalty * abs(b[1]),
        free,
        method="Nelder-Mead",
        tol=1e-10,
    )
    np.testing.assert_allclose(result.params, best.x, rtol=1e-3)


def test_levels_enter_products_and_can_be_kept():
    data = simulate_data("x1")
    data["g"] = np.resize(list("abc"), 200)
    data["y"] += 2 * data.x0 * (data.g == "b")
    assert get_terms(fit_model(data)) == {"x1", "g[T.b]:x0"}
    kept = {"g[T.b]", "g[T.c]", "x7"}
    assert get_terms(fit_model(data, {"keep": ["g", "x7"]})) == {"x1", "g[T.b]:x0", *kept}


def test_relative_loss_chooses_link_and_transforms():
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(0, [8, 4, 4], (200, 3)))
    data, noise = pd.DataFrame(sizes, columns=["n", "m", "z"]), rng.normal(1, 0.02, 200)
    options = {"loss": "relative", "transforms": "auto"}
    result = fit_model(
        data.assign(y=(5 + data.n * np.log(data.n) + 20 * data.n / data.m) * noise), options
    )
    assert (result.link, set(result.selected_terms)) == ("identity", {"n:log(n)", "n:1/m"})
    result = fit_model(data.assign(y=np.exp(data.m / 10) * noise), options)
    assert (result.link, result.selected_terms) == ("log", ["m"])
    assert result.params["m"] == pytest.approx(0.1, rel=0.01)


@pytest.mark.filterwarnings("ignore::sporestats.core.errors.ExtrapolationWarning")
@pytest.mark.parametrize("seed", range(5))
def test_a_tenth_of_the_run_times_predicts_the_rest(seed):
    runs = ss.load_runtimes().sample(frac=1, random_state=seed)
    result = ss.spore_lasso("seconds ~ .", runs[:120], loss="relative").fit()
    assert np.abs(result.predict(runs[120:]) / runs.seconds[120:] - 1).mean() < 0.03
    assert len(result.selected_terms) <= 16
