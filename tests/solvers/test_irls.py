"""The shared scoring loop reports why it stopped."""

import numpy as np
import pytest

import sporestats as ss
from sporestats.core.families import Binomial, Gamma, Poisson
from sporestats.core.procedure import Status
from sporestats.solvers import irls
from sporestats.solvers.irls import Iterate, Loss, fit_unpenalized, minimize_loss

X = np.linspace(0, 3, 40)[:, None]
COUNTS = np.random.default_rng(0).poisson(np.exp(X[:, 0])).astype(float)


def test_an_ascent_direction_is_a_failed_line_search():
    start = Iterate(Loss(Poisson(), COUNTS, np.ones(40)), np.zeros(1), np.zeros(40))
    solution, status = minimize_loss(
        start, lambda point: (point.coefficients - 1, point.linear - 1)
    )
    assert status is Status.LINE_SEARCH_FAILED and solution is start


def test_an_overlong_step_is_halved():
    start = Iterate(Loss(Poisson(), 1e6 * COUNTS, np.ones(40)), np.zeros(1), np.zeros(40))

    def solve_step(point):
        level = min(np.average(point.working_response, weights=point.working_weights), 600)
        return np.array([level]), np.full(40, level)

    solution, status = minimize_loss(start, solve_step)
    assert status is Status.CONVERGED
    assert solution.coefficients[0] == pytest.approx(np.log(1e6 * COUNTS.mean()))


@pytest.mark.parametrize("family", [Poisson(), Gamma("log"), Gamma("identity")], ids=repr)
def test_an_exact_fit_converges(family):
    y = family.predict_response(1 + 2 * X[:, 0])
    solution, status = fit_unpenalized(X, Loss(family, y, np.ones(40)), intercept=True)
    assert status is Status.CONVERGED
    np.testing.assert_allclose(solution.coefficients, [1, 2], rtol=1e-9)


def test_separated_classes_get_finite_coefficients():
    y = 1.0 * (X[:, 0] > 1)
    solution, status = fit_unpenalized(X, Loss(Binomial(), y, np.ones(40)), intercept=True)
    assert status is Status.CONVERGED and np.isfinite(solution.coefficients).all()
    np.testing.assert_allclose(solution.mean, y, atol=1e-9)


@pytest.mark.parametrize("model", [ss.Lasso, ss.FoBa, ss.SporeLasso, ss.SporeFoBa, ss.DOSK])
def test_the_iteration_limit_reaches_the_user(model, monkeypatch):
    # A stepwise fit resumes from its last round, so single steps would add up to convergence.
    monkeypatch.setattr(irls, "MAX_SCORING_STEPS", 1 if model in (ss.Lasso, ss.DOSK) else 0)
    with pytest.warns(ss.ConvergenceWarning, match="iteration limit"):
        result = model(COUNTS, X, family="poisson").fit()
    assert not result.converged and "iteration limit" in " ".join(
        str(result.summary(diagnostics=False)).split()
    )
