"""Each family's derivatives and cvxpy expression agree with its deviance."""

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm

from sporestats.core.families import Binomial, Gamma, Gaussian, Huber, Poisson

CONVEX_FAMILIES = [Gaussian(), Huber(threshold=0.7), Binomial(), Poisson(), Gamma()]
FAMILIES = [*CONVEX_FAMILIES, Gaussian("log"), Gamma("identity")]


def draw_rows(family):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 20) if family.is_binary else rng.integers(1, 6, 20)
    return y.astype(float), rng.uniform(0.2, 2, 20)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_score_residuals_are_the_negated_gradient(family):
    y, linear = draw_rows(family)
    above, below = (
        family.compute_deviance(y, family.predict_response(linear + h)) for h in (1e-6, -1e-6)
    )
    mean = family.predict_response(linear)
    scores = family.compute_score_residuals(y, mean)
    np.testing.assert_allclose(scores, (below - above) / 4e-6, rtol=1e-6, atol=1e-8)
    weights, residuals = (
        family.compute_working_weights(y, mean),
        family.compute_working_residuals(y, mean),
    )
    np.testing.assert_allclose(weights * residuals, scores)


@pytest.mark.parametrize("family", CONVEX_FAMILIES, ids=repr)
def test_the_cvxpy_expression_is_the_convex_deviance(family):
    y, linear = draw_rows(family)
    expression = family.build_cvxpy_deviance(y, cp.Variable(20, value=linear))
    assert expression.is_convex()
    np.testing.assert_allclose(
        expression.value, family.compute_deviance(y, family.predict_response(linear))
    )


@pytest.mark.parametrize(
    ("family", "reference"),
    [(Binomial(), sm.families.Binomial()), (Poisson(), sm.families.Poisson())],
)
def test_the_log_likelihood_is_statsmodels(family, reference):
    y, linear = draw_rows(family)
    mean, counts = family.predict_response(linear), np.arange(1.0, 21)
    expected = reference.loglike(y, mean, freq_weights=counts)
    assert family.compute_log_likelihood(y, mean, np.ones(20), counts) == pytest.approx(expected)
