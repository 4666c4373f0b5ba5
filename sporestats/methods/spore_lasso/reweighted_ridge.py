"""Ridge coefficients that separate true terms from their near copies.

One ridge for all terms spreads an effect over every correlated product, and an adaptive lasso
built on it keeps the wrong ones. Each term's ridge is therefore set by marginal likelihood. That
is a sequence of weighted lassos, in which a term's weight is the norm of its residual on the
others (Wipf and Nagarajan's reweighted form of sparse Bayesian learning).
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from sporestats.core.arrays import Floats, Ints, find_largest
from sporestats.methods.spore_lasso.expansion import GRAM_RESOLUTION, TermMatrix
from sporestats.solvers.lasso.gram import GramPath, solve_gram_path
from sporestats.solvers.lasso.penalty import Penalty

# Prior: the common ridges to try, relative to the trace, down to the Gram matrix's resolution.
_RELATIVE_RIDGES = 10.0 ** -np.array([0, 1.5, 3, 4.5, 6, 8, 10, 12, 14])
# Limit on reweightings, and the tolerance on a weight's change; the lasso that follows is exact.
_MAX_REWEIGHTINGS, _WEIGHT_TOLERANCE = 20, 0.1
# Limit on the unsupported terms that one lasso considers, about the longest readable equation.
_SHORTLIST_SIZE = 50
# Prior: an unsupported term's variance, in units of a coefficient's sampling variance.
_SPIKE_VARIANCE = 0.01


class RidgeFit(NamedTuple):
    """`supported` terms have a ridge of their own, and the rest share a very strong one.

    `coefficient_variance` is that of a column that is orthogonal to the others.
    """

    coefficients: Floats
    supported: Ints
    coefficient_variance: float

    @property
    def shortlist(self) -> Ints:
        """The supported terms and the strongest others, ascending."""
        sizes = np.abs(self.coefficients)
        sizes[self.supported] = np.inf
        return np.sort(find_largest(sizes, len(self.supported) + _SHORTLIST_SIZE))


def fit_reweighted_ridge(
    matrix: TermMatrix, thresholds: Floats, prior_variances: Floats, count: float
) -> RidgeFit:
    """Support each term whose squared t statistic exceeds its threshold; 0 leaves it unpenalised.

    `prior_variances` are the terms' relative variances in the first, common ridge.
    """
    if not (matrix.total and matrix.moment.any()):
        return RidgeFit(np.zeros(len(matrix)), np.flatnonzero(thresholds == 0), 0.0)
    floor = GRAM_RESOLUTION * matrix.total
    common = np.abs(fit_common_ridge(matrix, prior_variances, count))
    weights = np.sqrt(thresholds) / np.maximum(common, floor**0.5)
    terms, beta, alpha, rss = _fit_initial_lasso(matrix, weights, thresholds, count)
    weights *= alpha
    for _ in range(_MAX_REWEIGHTINGS):
        terms, beta = terms[beta != 0], beta[beta != 0]
        variance = max(rss / max(count - 1 - len(terms), 1), floor)
        rows = matrix.compute_gram_rows(terms)
        gradient = matrix.moment - beta @ rows
        unexplained = _compute_unexplained(rows, terms, weights[terms] / np.abs(beta))
        previous, weights = weights[terms], np.sqrt(thresholds * variance * unexplained)
        is_stable = (np.abs(weights[terms] - previous) <= _WEIGHT_TOLERANCE * previous).all()
        ratios = np.full(len(matrix), np.inf)
        np.divide(np.abs(gradient), weights, out=ratios, where=weights > 0)
        ratios[terms] = 0
        entering = find_largest(ratios, _SHORTLIST_SIZE)
        terms = np.append(terms, entering[ratios[entering] > 0.5])
        start = np.append(beta, np.zeros(len(terms) - len(beta)))
        gram, penalty = matrix.compute_gram_block(terms), Penalty(weights[terms])
        path = solve_gram_path(gram, matrix.moment[terms], np.ones(1), penalty, start=start)
        # No lasso fits much worse than zero does, unless rounding error has made it diverge.
        if (rss := compute_residual_variances(path, matrix.total)[0]) > 1.001 * matrix.total:
            beta = start
            break
        beta = path.coefficients[0]
        if is_stable and ((beta == 0) == (start == 0)).all():
            break
    terms, beta = terms[beta != 0], beta[beta != 0]
    coefficients = _SPIKE_VARIANCE * (matrix.moment - beta @ matrix.compute_gram_rows(terms))
    coefficients[terms] = beta
    return RidgeFit(coefficients, np.union1d(terms, np.flatnonzero(thresholds == 0)), variance)


def compute_residual_variances(path: GramPath, total: float) -> Floats:
    """Return each fit's mean squared residual, plus a bound on its rounding error.

    Large coefficients that nearly cancel would otherwise appear to fit exactly.
    """
    with np.errstate(all="ignore"):
        rounding = GRAM_RESOLUTION / 10 * np.abs(path.coefficients).sum(axis=1) ** 2
        bounds = np.maximum(total - path.explained, 0) + rounding
    bounds = np.nan_to_num(bounds, nan=np.inf, posinf=np.inf)
    return np.maximum(bounds, GRAM_RESOLUTION * total or 1e-300)


def fit_common_ridge(matrix: TermMatrix, prior_variances: Floats, count: float) -> Floats:
    """Return the coefficients at the most likely ridge, from the smaller of two systems."""
    roots = np.sqrt(prior_variances)
    if matrix.values is None:
        system, target = matrix.gram * np.outer(roots, roots), matrix.moment * roots
    else:
        assert matrix.response is not None
        scaled = matrix.values * roots[:, None]
        system, target = scaled.T @ scaled, matrix.response
    best_score, solution = np.inf, np.zeros(len(system))
    for ridge in np.trace(system) * _RELATIVE_RIDGES:
        shifted = system.copy()
        shifted.flat[:: len(system) + 1] += ridge
        factor, failed = lapack.dpotrf(shifted.T, overwrite_a=True, clean=False)
        if failed:
            break
        trial = lapack.dpotrs(factor, target)[0]
        misfit = matrix.total - trial @ target if matrix.values is None else ridge * trial @ target
        score = (count - 1) * np.log(max(misfit, GRAM_RESOLUTION * matrix.total))
        score += np.log(factor.diagonal() ** 2 / ridge).sum()
        if score > best_score:
            break
        best_score, solution = score, trial
    return roots * (solution if matrix.values is None else scaled @ solution)


def _fit_initial_lasso(
    matrix: TermMatrix, weights: Floats, thresholds: Floats, count: float
) -> tuple[Ints, Floats, float, float]:
    """Return the adaptive lasso's terms, coefficients, penalty and residual at its best size."""
    free_count = int(np.count_nonzero(thresholds == 0))
    terms = find_largest(-weights, 3 * _SHORTLIST_SIZE + free_count)
    penalty, moment = Penalty(weights[terms]), matrix.moment[terms]
    alphas = (penalty.compute_max_alpha(moment) or matrix.total) * np.geomspace(1, 1e-13, 66)
    max_size = free_count + min(int(count) // 2 + 1, _SHORTLIST_SIZE)
    gram = matrix.compute_gram_block(terms)
    path = solve_gram_path(gram, moment, alphas, penalty, max_support=max_size)
    is_active, rss = path.coefficients != 0, compute_residual_variances(path, matrix.total)
    correction = count / np.maximum(count - is_active.sum(axis=1) - 2, 0.1)
    best = np.argmin(count * np.log(rss) + is_active @ thresholds[terms] * correction)
    return terms, path.coefficients[best], path.alphas[best], rss[best]


def _compute_unexplained(rows: Floats, terms: Ints, ridges: Floats) -> Floats:
    """Return each column's mean square after its ridge regression on `terms`."""
    if not len(terms):
        return np.ones(rows.shape[1])
    floor = 10 * GRAM_RESOLUTION * len(terms)
    factor = lapack.dpotrf(rows[:, terms] + np.diag(ridges + floor), lower=True)[0]
    explained = lapack.dtrtri(factor, lower=True)[0] @ rows
    return np.maximum(1 - np.einsum("ij,ij->j", explained, explained), floor)
