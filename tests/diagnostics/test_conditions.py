import numpy as np
import pandas as pd
import pytest

import sporestats as ss
from tests.calibration import Cell


def nonlinear(n, rng, confounded=False):
    x = rng.uniform(-1, 1, (n, 6))
    if confounded:
        x[:, 2] = 0.7 * (x[:, 0] + x[:, 1]) + 0.3 * x[:, 2]
    return x, np.exp(x[:, 0]) + x[:, 1] + 0.3 * x[:, 0] * x[:, 1]


def recovery_rate(x, mean, alpha, rng):
    fits = (ss.Lasso(mean + rng.normal(size=len(x)), x).fit(alpha=alpha) for _ in range(60))
    return np.mean([fit.support_recovery(["x1", "x2"]).exact for fit in fits])


def test_sizes_follow_the_theorems_formulas():
    x, mean = nonlinear(300, np.random.default_rng(0))
    found = ss.recovery_conditions(x, [0, 1], mean, sigma=0.5)
    z, f = (x - x.mean(0)) / x.std(0), mean - mean.mean()
    inside, outside = z[:, :2], z[:, 2:]
    inverse = np.linalg.inv(inside.T @ inside)
    c, a = np.linalg.eigvalsh(inside.T @ inside / 300)[0], abs(inverse @ inside.T @ f).min()
    leakage = abs(outside.T @ (f - inside @ inverse @ inside.T @ f)).max() / 300
    eta = 1 - np.linalg.norm(outside.T @ inside @ inverse, np.inf)
    sizes = found.min_eigenvalue, found.min_signal, found.leakage, found.irrepresentable
    assert sizes == pytest.approx((c, a, leakage, 1 - eta))
    assert found.alpha_range == pytest.approx((2 * leakage / eta, a * c / 2**0.5))
    t, u = 0.27 * eta / 2 - leakage, a - 2**0.5 * 0.27 / c
    bound = 1 - 8 * np.exp(-600 * t**2) - 4 * np.exp(-600 * c * u**2)
    assert 0 < bound == pytest.approx(found.probability(0.27))
    assert found.probability(10) == 0


def test_recovery_is_never_below_the_bound_and_tends_to_one():
    rng = np.random.default_rng(1)
    for n in 200, 600, 3000:
        x, mean = nonlinear(n, rng)
        found = ss.recovery_conditions(x, ["x1", "x2"], mean, sigma=1)
        rate = recovery_rate(x, mean, 0.28, rng)
        assert found.holds and rate >= found.probability(0.28)
    assert rate == 1 and found.probability(0.28) > 0.99


def test_a_design_that_breaks_condition_five_is_named_and_never_recovered():
    rng = np.random.default_rng(2)
    x, mean = nonlinear(3000, rng, confounded=True)
    found = ss.recovery_conditions(x, [0, 1], mean, sigma=1)
    assert (found.conditions[4], found.culprits[4]) == (False, "x3")
    assert "x3 is too nearly a combination" in str(found.summary())
    assert max(recovery_rate(x, mean, alpha, rng) for alpha in (0.05, 0.28)) < 0.1


def test_a_variable_that_acts_through_its_square_breaks_condition_three():
    grid = pd.DataFrame(np.mgrid[-1:2, -1:2, -1:2].reshape(3, -1).T, columns=list("abc"))
    found = ss.recovery_conditions(grid, ["a", "b"], grid.a + grid.b**2)
    assert (found.conditions[2], found.culprits[2]) == (False, "b")
    assert np.isnan(found.alpha_range).all()


def test_a_fit_estimates_leakage_from_the_response():
    cell = Cell("foba", 300, 6, signals=2, size=1, rho=0)
    fit = cell.fit(cell.draw(0))
    found = fit.recovery_conditions()
    assert found.holds and found.leakage > 0.01 and found.support == ("x0", "x2")
    assert "includes the noise" in str(found.summary())
    assert not fit.recovery_conditions(["x0", "x1"]).holds
    with pytest.raises(ss.SporestatsError, match="'nope'"):
        fit.recovery_conditions(["nope"])


def test_support_recovery_by_variable_and_by_term():
    cell = Cell("spore_foba", 200, 6, signals=3, size=2)
    fit = cell.fit(cell.draw(0))
    assert fit.support_recovery(["x1:x0", "x2^2", "x3"], level="terms").exact
    found = fit.support_recovery(["x0", "x1", "x5"])
    assert (found.false_positives, found.false_negatives) == (["x2", "x3"], ["x5"])
    assert (found.precision, found.recall) == (2 / 4, 2 / 3)
    assert "x2, x3" in str(found.summary())
    with pytest.raises(ss.SporestatsError, match="'x9'"):
        fit.support_recovery(["x9"])
