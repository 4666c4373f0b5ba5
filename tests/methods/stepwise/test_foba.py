from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import sporestats as ss
from tests.methods.stepwise import listing


def sample_correlated(seed, n=60, p=8):
    """The last column is a noisy sum of the first two: it enters first and must leave."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    x[:, -1] = x[:, 0] + x[:, 1] + 0.5 * rng.normal(size=n)
    return x, x[:, 0] + x[:, 1] + 0.4 * x[:, 2] + 0.3 * rng.normal(size=n)


@pytest.mark.parametrize("seed", range(4))
def test_a_given_epsilon_follows_the_threshold_rule_step_for_step(seed):
    x, y = sample_correlated(seed)
    steps = []
    listing.run_foba(x, y, [(j,) for j in range(8)], 0.3, [], {}, steps)
    history = ss.FoBa(y, x).fit(epsilon=0.3).history
    assert list(zip(history.action, history.term, strict=True)) == [
        (a, f"x{t[0] + 1}") for a, t, _ in steps
    ]
    assert history.rss.tolist() == pytest.approx([rss for *_, rss in steps])
    assert "drop" in set(history.action)


@pytest.mark.parametrize("seed", range(6))
def test_bic_reaches_the_best_of_all_subsets(seed):
    x, y = sample_correlated(seed)
    subsets = (s for k in range(9) for s in combinations(range(8), k))
    best = min(
        subsets, key=lambda s: 60 * np.log(listing.compute_rss(x, y, zip(s))) + len(s) * np.log(60)
    )
    assert ss.FoBa(y, x).fit(select="bic").selected_terms == [f"x{j + 1}" for j in best]


@pytest.mark.parametrize("select", ["ebic", "bic", "aic", "cv", "cv1se"])
def test_every_criterion_keeps_the_true_terms_with_least_squares_coefficients(select):
    x, y = sample_correlated(0, n=150)
    res = ss.FoBa(y, x).fit(select=select)
    assert {"x1", "x2", "x3"} <= set(res.selected_terms)
    used = res.params.to_numpy() != 0
    assert res.params[used].to_numpy() == pytest.approx(
        sm.OLS(y, sm.add_constant(x)[:, used]).fit().params
    )


def test_a_factor_enters_whole_whatever_its_reference_level():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "g": rng.choice(list("abcd"), 90),
            "h": rng.choice(list("uvw"), 90),
            "x": rng.normal(size=90),
        }
    )
    data["y"] = 3 * (data.g == "c") + data.x + rng.normal(size=90)
    res, other = (ss.foba(f"y ~ {g} + h + x", data).fit() for g in ("g", "C(g, Treatment('c'))"))
    assert res.fittedvalues.to_numpy() == pytest.approx(
        smf.ols("y ~ g + x", data).fit().fittedvalues
    )
    assert other.fittedvalues.to_numpy() == pytest.approx(res.fittedvalues)


def test_max_terms_excludes_kept_terms():
    x, y = sample_correlated(0)
    res = ss.FoBa(y, x, keep=["x5"]).fit(max_terms=1)
    assert res.selected_terms == ["x5", "x8"]
    assert "limit of 1 term" in str(res.summary())


def test_kept_powers_are_as_accurate_as_a_qr_solve():
    x = np.arange(21.0)[:, None] ** np.arange(1, 6)
    res = ss.FoBa(1 + x.sum(axis=1), x, keep=[f"x{j}" for j in range(1, 6)]).fit()
    assert res.params.to_numpy() == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("link", [sm.families.links.Log(), sm.families.links.Identity()])
@pytest.mark.filterwarnings("ignore:The Identity link")
def test_relative_loss_finds_the_link_and_is_a_gamma_model(link):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(400, 6))
    y = link.inverse(0.2 + 2 * x[:, 0] + x[:, 1]) * rng.gamma(100, 0.01, 400)
    res = ss.FoBa(y, x, loss="relative").fit()
    reference = sm.GLM(y, sm.add_constant(x[:, :2]), sm.families.Gamma(link)).fit()
    assert res.link == type(link).__name__.lower()
    assert res.params.to_numpy() == pytest.approx([*reference.params, 0, 0, 0, 0], rel=1e-5)


def test_a_term_of_too_many_columns_is_refused():
    data = pd.DataFrame({"g": np.arange(3000) % 600, "y": np.arange(3000.0)})
    with pytest.raises(ss.LimitError, match="limit"):
        ss.foba("y ~ C(g)", data)
