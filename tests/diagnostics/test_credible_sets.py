import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import sporestats as ss
from sporestats.diagnostics.credible import CredibleSets

every_model = pytest.mark.parametrize("model", [ss.lasso, ss.foba, ss.spore_foba, ss.spore_lasso])


def simulate_rows(row_count=200, column_count=8, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return rows.assign(y=rng.normal(size=row_count)), rng


def list_sets(fit, **options):
    return sorted(map(sorted, fit.get_credible_sets(**options).variables))


@every_model
def test_a_copy_of_the_true_column_shares_its_set(model):
    rows = simulate_rows()[0].eval("y = y + x0").eval("copy = 2 * x0")
    fit = model("y ~ .", rows).fit()
    assert list_sets(fit) == [["copy", "x0"]]
    assert fit.inclusion_probabilities[["x0", "copy"]].between(0.35, 0.7).all()
    assert "Credible set" in str(fit.summary())


@every_model
def test_fifteen_strong_effects_are_fifteen_sets(model):
    rows = simulate_rows(300, 40)[0]
    rows["y"] += rows.iloc[:, :15].sum(axis=1)
    sets = model("y ~ .", rows).fit().get_credible_sets(alpha=0.01)
    assert sorted(sets.variables) == sorted((f"x{j}",) for j in range(15))


@every_model
@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_sets_in_other_families(model, family):
    rows, rng = simulate_rows(400)
    linear = rows.x0 / 2 - rows.x1 / 2
    draws = {
        "binomial": rng.random(400) < expit(2 * linear),
        "poisson": rng.poisson(np.exp(linear)),
        "gamma": rng.gamma(4, np.exp(linear)),
    }
    assert list_sets(
        model("y ~ .", rows.assign(y=draws[family]), family=family).fit(), alpha=0.01
    ) == [
        ["x0"],
        ["x1"],
    ]


@every_model
def test_a_factor_is_one_variable_and_a_kept_one_is_a_control(model):
    rows, rng = simulate_rows()
    rows["g"] = rng.choice(list("abcdefgh"), 200)
    rows["y"] += 2 * (rows.g == "a") + rows.x0
    fit = model("y ~ .", rows, keep=["x0"]).fit()
    assert list_sets(fit) == [["g"]] and np.isnan(fit.inclusion_probabilities["x0"])


def test_a_polynomial_model_credits_a_pure_interaction():
    rows = simulate_rows()[0].eval("y = y + x0 * x1")
    assert list_sets(ss.spore_foba("y ~ .", rows).fit()) == [["x0"], ["x1"]]


def test_noise_has_no_sets():
    fits = (ss.foba("y ~ .", simulate_rows(60, 30, seed)[0]).fit() for seed in range(20))
    assert sum(len(fit.get_credible_sets()) for fit in fits) <= 1


def test_the_pool_of_wide_data_holds_the_substitutes():
    rows, rng = simulate_rows(100, 2000)
    rows = rows.assign(y=rows.y + 2 * rows.x5, x1900=rows.x5 + 0.01 * rng.normal(size=100))
    assert list_sets(ss.foba("y ~ .", rows).fit()) == [["x1900", "x5"]]


def test_a_saved_fit_keeps_its_sets_at_every_level(tmp_path):
    rows, rng = simulate_rows()
    rows = rows.assign(y=rows.y + rows.x0 + rows.x2 / 4, x1=rows.x0 + rng.normal(size=200) / 20)
    fit = ss.lasso("y ~ .", rows).fit()
    fit.save(tmp_path / "fit.spore")
    loaded = ss.load(tmp_path / "fit.spore")
    for alpha in 0.01, 0.3:
        pd.testing.assert_frame_equal(loaded.get_credible_sets(alpha), fit.get_credible_sets(alpha))
    pd.testing.assert_series_equal(loaded.inclusion_probabilities, fit.inclusion_probabilities)


@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.2])
def test_selected_sets_are_disjoint_and_within_the_error_limit(alpha):
    rng = np.random.default_rng(0)
    choice = rng.choice(3, 2000, p=[0.6, 0.3, 0.1])
    draws = np.column_stack(
        [choice[:, None] == range(3), rng.random((2000, 3)) < [0.99, 0.85, 0.2]]
    )
    sets = CredibleSets.from_draws(list("abcdef"), draws).select_sets(alpha)
    names = [name for members, _ in sets for name in members]
    assert len(names) == len(set(names)) and "a" in names and "f" not in names
    for members, probability in sets:
        assert probability == pytest.approx(
            draws[:, ["abcdef".index(n) for n in members]].any(1).mean()
        )
    assert np.mean([1 - probability for _, probability in sets]) <= alpha
