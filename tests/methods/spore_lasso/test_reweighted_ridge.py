import numpy as np
import pytest
from scipy.stats import multivariate_normal

from sporestats.methods.spore_lasso.expansion import TermMatrix
from sporestats.methods.spore_lasso.reweighted_ridge import (
    _RELATIVE_RIDGES,
    fit_common_ridge,
    fit_reweighted_ridge,
)


def build_matrix(columns, y, as_gram):
    values = columns.T / np.linalg.norm(columns, axis=0)[:, None]
    m, response = len(values), y / np.sqrt(len(y))
    storage = {"gram": values @ values.T} if as_gram else {"values": values, "response": response}
    moments = values @ response, response @ response
    return TermMatrix(np.zeros(m), np.ones(m), 0.0, *moments, **storage), values.T, response


@pytest.mark.parametrize("as_gram", [True, False])
@pytest.mark.parametrize("noise", [0.01, 1.0])
def test_common_ridge_has_the_best_marginal_likelihood(noise, as_gram):
    rng = np.random.default_rng(0)
    n, x, prior = 40, rng.normal(size=(40, 12)), rng.uniform(0.5, 2, 12)
    y = x @ rng.normal(size=12) + noise * rng.normal(size=n)
    matrix, z, response = build_matrix(x, y, as_gram)

    def compute_evidence(strength):
        shape = np.eye(n) + (z * prior) @ z.T / strength
        scale = response @ np.linalg.solve(shape, response) / n
        return multivariate_normal(cov=scale * shape).logpdf(response)

    strength = max(prior.sum() * _RELATIVE_RIDGES[:6], key=compute_evidence)
    expected = np.linalg.solve(z.T @ z + np.diag(strength / prior), z.T @ response)
    np.testing.assert_allclose(fit_common_ridge(matrix, prior, n + 1), expected, rtol=1e-6)


def test_orthogonal_terms_are_supported_by_their_t_statistics():
    rng = np.random.default_rng(1)
    n, x = 400, np.linalg.qr(rng.normal(size=(400, 6)))[0] * 20
    noise = rng.normal(size=n)
    noise -= x @ (x.T @ noise) / n
    truth = np.array([2, -0.5, 0.3, 0.05, 0.01, 0.01])
    matrix, *_ = build_matrix(x, x @ truth + noise, True)
    thresholds = np.array([4, 4, 4, 4, 4, 0.0])
    ridge = fit_reweighted_ridge(matrix, thresholds, np.ones(6), n)
    assert ridge.supported.tolist() == [0, 1, 2, 5]
    assert ridge.coefficient_variance == pytest.approx(noise.var() / n, rel=0.1)
    garrote = truth - thresholds * ridge.coefficient_variance / truth
    np.testing.assert_allclose(ridge.coefficients[[0, 1, 2, 5]], garrote[[0, 1, 2, 5]], atol=3e-3)
    assert np.abs(ridge.coefficients[3:5]).max() < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_true_terms_stand_out_from_near_copies(seed):
    rng = np.random.default_rng(seed)
    true = rng.normal(size=(80, 3))
    x = np.hstack([true, np.tile(true, 40) + 0.2 * rng.normal(size=(80, 120))])
    matrix, *_ = build_matrix(x, true.sum(axis=1) + 0.05 * rng.normal(size=80), False)
    size = np.abs(fit_reweighted_ridge(matrix, np.full(123, 4.0), np.ones(123), 80).coefficients)
    assert size[:3].min() > 5 * size[3:].max()
    shared = np.abs(fit_common_ridge(matrix, np.ones(123), 80))
    assert shared[:3].min() < 2 * shared[3:].max()
