"""The sampler against enumeration of every set of a small pool."""

from itertools import product

import numpy as np
import pytest

from sporestats.solvers.posterior.model import (
    Moments,
    TermPrior,
    compute_log_set_prior,
    sample_posterior,
)

VARIABLES = np.array([[0, -1], [1, -1], [2, -1], [3, -1], [0, 1], [1, 2], [2, 3]])
CLASSES = np.array([0, 0, 0, 0, 1, 1, 1])


def build_moments():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 7)) + rng.normal(size=(30, 1))
    x[:, 1] = x[:, 0] + 0.1 * rng.normal(size=30)
    x /= np.linalg.norm(x, axis=0)
    y = 5 * x[:, 0] - 2 * x[:, 2] + 3 * x[:, 5] + rng.normal(size=30)
    return Moments(x.T @ x, x.T @ y, y @ y, 30)


def build_prior(max_terms=7, slab=(np.inf, 9.0, np.inf), **changes):
    used, count = np.ogrid[:5, : max_terms + 1]
    table = [compute_log_set_prior(count, size, 1, 2) for size in (used, used * (used - 1) / 2)]
    table[0] += compute_log_set_prior(used, 4, 1, 1)
    zeros = np.zeros(7, dtype=int)
    prior = TermPrior(np.arange(7) / 5, CLASSES, VARIABLES, np.array(table), zeros, [slab], zeros)
    return prior._replace(**changes)


def enumerate_sets(moments, prior, variances, variance_weights):
    """Return the exact inclusion probabilities, and means of the coefficients and their squares."""
    weights, figures = [], []
    for flags in map(np.array, product([False, True], repeat=7)):
        if flags.sum() >= prior.table.shape[2] or (~flags & np.isposinf(prior.log_odds)).any():
            continue
        used = len(set(VARIABLES[flags].ravel()) - {-1})
        counts = np.bincount(CLASSES[flags], minlength=2)
        log_prior = prior.table[[0, 1], used, counts].sum()
        log_prior += prior.log_odds[flags & ~np.isposinf(prior.log_odds)].sum()
        for variance, weight in zip(variances, variance_weights, strict=True):
            precision = moments.gram[np.ix_(flags, flags)] + np.eye(flags.sum()) / variance
            mean, square = np.zeros((2, 7))
            mean[flags] = np.linalg.solve(precision, moments.moment[flags])
            rss = moments.total - mean @ moments.moment
            square[flags] = np.linalg.inv(precision).diagonal() * rss / (moments.dof - 2)
            evidence = np.linalg.det(precision * variance) ** -0.5 * rss ** (-moments.dof / 2)
            is_allowed = (mean > 0)[flags & (prior.is_positive > 0)].all()
            weights.append(is_allowed * weight * np.exp(log_prior) * evidence)
            figures.append([flags, mean, square + mean**2])
    return np.average(figures, axis=0, weights=weights)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_terms": 2},
        {"log_odds": np.array([0, 0, 0, np.inf, 0, -np.inf, 0])},
        {"is_positive": np.ones(7, dtype=bool)},
        {"slab": (3.0, 4.0, np.inf)},
    ],
    ids=["fixed_slab", "term_limit", "kept_and_excluded", "positive", "learnt_slab"],
)
def test_draws_match_enumeration(options):
    moments, prior = build_moments(), build_prior(**options)
    variances, weights = [9.0], [1.0]
    if "slab" in options:
        variances = np.geomspace(0.1, 3000, 30)
        weights = variances**-1.5 * np.exp(-6 / variances)
    included, mean, square = enumerate_sets(moments, prior, variances, weights)
    posterior = sample_posterior(moments, prior, [[], [0]], 20_000, np.random.default_rng(0))
    assert posterior.included.mean(axis=0) == pytest.approx(included, abs=0.015)
    assert posterior.mean == pytest.approx(mean, abs=0.07)
    assert (posterior.coefficients**2).mean(axis=0) == pytest.approx(square, rel=0.08, abs=0.02)


def test_student_slab_matches_a_learnt_slab_for_one_term():
    moments = Moments(np.ones((1, 1)), np.array([3.0]), 40.0, 30)
    results = []
    for slab in (3.0, 4.0, np.inf), (np.inf, 4.0, 3.0):
        prior = TermPrior([0], [0], [[0]], np.zeros((1, 2, 2)), [0], [slab], [False])
        posterior = sample_posterior(moments, prior, [[]], 40_000, np.random.default_rng(0))
        results.append([posterior.included.mean(), *posterior.mean])
    assert results[0] == pytest.approx(results[1], abs=0.02)


def test_exact_fit_with_copied_columns_stays_finite():
    x = np.random.default_rng(0).normal(size=(30, 7))
    x[:, 1], x[:, 6] = x[:, 0], 0
    y = 2 * x[:, 0] + x[:, 2]
    moments, prior = Moments(x.T @ x, x.T @ y, y @ y, 30), build_prior(slab=(1.0, 9.0, 4.0))
    posterior = sample_posterior(moments, prior, [[0, 2]], 300, np.random.default_rng(0))
    assert x @ posterior.mean == pytest.approx(y, abs=1e-4)
