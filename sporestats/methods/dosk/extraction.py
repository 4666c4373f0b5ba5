"""Extraction of the fewest rows that predict as well as all of them.

The lasso path in α proposes rows, backward elimination drops those that their neighbours can
replace, and a last L1 step on the rest gives the coefficients. Nearly noiseless data, whose normal
equations lose the last digits, uses forward selection on a QR factor instead.
"""

from dataclasses import replace
from itertools import chain, count

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from sporestats.core.arrays import Floats, Ints
from sporestats.core.kernels import get_components
from sporestats.methods.dosk.coefficients import CoefficientProblem, Quadratic
from sporestats.methods.dosk.data import KernelData
from sporestats.methods.dosk.newton import SIGNIFICANT_GAIN
from sporestats.methods.dosk.objective import Objective, Point
from sporestats.methods.dosk.sketches import Basis, factorize_pivoted
from sporestats.methods.dosk.sketching import MAX_SMALL_ROWS
from sporestats.solvers.irls import Iterate
from sporestats.solvers.lasso.gram import solve_gram_path
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.least_squares import compute_r_factor

# Tolerances on the mean squared change in the fitted values: as a share of the test error, and
# of the error that estimating the parameters causes anyway, which is smaller with many rows.
_TEST_ERROR_SHARE, _ESTIMATION_ERROR_SHARE = 0.012, 0.4
# Tolerance: below this share of the variance, noise can be lost in the normal equations.
_NOISELESS_SHARE = 1e-4
# Limit on a basis that may replace the dense fit by its own merit; more rows overfit the choice.
_MAX_SPARSE_SIZE = 20
# Prior: a selected row costs more than one degree of freedom, since its location is chosen too.
_DF_PER_ROW = 1.25
# Limit on the lasso path's resolution; finer steps propose almost the same rows.
_PENALTIES_PER_DECADE = 8
_TINY = float(np.finfo(float).tiny)


def extract_rows(objective: Objective, weights: Floats) -> Point:
    """Return the sparse fit, or the dense one if no row penalty comes close enough to it."""
    problem, data = objective.build_problem(weights), objective.data
    iterate = problem.find_expansion_point()
    quadratic = problem.expand_objective(iterate)
    alpha, df = quadratic.minimize(0.0)[1:], quadratic.compute_df()
    explained = float(alpha @ quadratic.moment)
    deviance = quadratic.total + quadratic.remainder - explained
    deviance -= float(alpha @ quadratic.roughness @ alpha)
    error = min(_estimate_test_error(data, deviance, df), quadratic.total)
    share = min(_TEST_ERROR_SHARE, _ESTIMATION_ERROR_SHARE * df / len(data))

    def restrict_objective(columns: Ints, row_penalty: float) -> Objective:
        basis = Basis(objective.basis.rows[columns])
        return replace(objective, basis=basis).replace_penalties(row_penalty=row_penalty)

    if _needs_qr(quadratic, error):
        floor = _NOISELESS_SHARE**2 * quadratic.total
        columns, coefficients = _extract_by_qr(problem, iterate, share, floor)
        point = restrict_objective(columns, 0.0).build_point(weights, coefficients)
        return replace(point, df=len(columns))
    # The path uses a part of the tolerance, and leaves the rest to the elimination.
    proposal = _follow_path(quadratic, explained - share * error / 3)
    if proposal is None:
        return replace(objective.solve_coefficients(weights), df=df)
    row_penalty, columns = proposal
    ranked = _rank_columns(quadratic, columns)
    # The kernel functions of a few rows cannot stand for each part of a sum of kernels.
    limit = 0 if get_components(objective.kernel) else min(_MAX_SPARSE_SIZE, len(data) // 2)
    size = _choose_size(
        quadratic.select_columns(ranked), data, explained - share * error, error, limit
    )
    columns = np.sort(ranked[:size])
    objective = restrict_objective(columns, row_penalty)
    quadratic = quadratic.select_columns(columns)
    ridge_alpha = quadratic.minimize(0)[1:]
    point = objective.build_point(weights, quadratic.minimize(row_penalty, ridge_alpha))
    if not data.family.is_least_squares:
        point = objective.solve_coefficients(weights, point)
    used = np.flatnonzero(point.solution.coefficients[1:])
    return replace(point, df=quadratic.select_columns(used).compute_df())


def _estimate_test_error(data: KernelData, mean_deviance: float, df: float) -> float:
    """Return the generalised cross-validation error of a merged row, from all replicates."""
    dispersion, extra = data.pure_error
    pooled = (mean_deviance + extra * dispersion * len(data) / data.total_weight) / (1 + extra)
    residual_share = 1 - (df + data.intercept) / (len(data) * (1 + extra))
    return pooled / max(residual_share, 1 / len(data) ** 2) ** 2


def _follow_path(quadratic: Quadratic, target: float) -> tuple[float, Ints] | None:
    """Return the largest row penalty whose solution explains `target`, and that one's support."""
    gram, moment, start = quadratic.gram, quadratic.moment, None
    penalty = Penalty(np.ones(len(moment)))
    for decade in count():
        shares = np.logspace(-decade, -decade - 1, _PENALTIES_PER_DECADE, endpoint=False)
        levels = np.abs(moment).max() * shares
        path = solve_gram_path(
            gram, moment, levels, penalty, start=start, max_support=MAX_SMALL_ROWS
        )
        for index in np.flatnonzero(path.explained >= target)[:1]:
            return 2 * float(levels[index]), np.flatnonzero(path.coefficients[index])
        if len(path.alphas) < len(levels) or decade + 2 >= np.finfo(float).precision:
            break
        start = path.coefficients[-1]
    return None


def _rank_columns(quadratic: Quadratic, columns: Ints) -> Ints:
    """Return `columns` in the reverse of the order in which backward elimination drops them."""
    dropped: list[int] = []
    while len(columns) > 1:
        # Recomputing the inverse after each quarter shrinks it and resets its rounding error.
        independent, factor = factorize_pivoted(quadratic.gram[columns][:, columns])
        dropped += np.delete(columns, independent).tolist()
        columns, inverse = columns[independent], lapack.dpotri(factor, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        alpha, exclusions = inverse @ quadratic.moment[columns], np.zeros(len(columns))
        for _ in range(min(len(columns) // 4 + 1, len(columns) - 1)):
            pivots = np.maximum(inverse.diagonal(), np.sqrt(_TINY))
            weakest = np.argmin(alpha**2 / pivots + exclusions)
            column, pivot = inverse[:, weakest].copy(), pivots[weakest]
            alpha -= column * (alpha[weakest] / pivot)
            inverse = blas.dger(-1 / pivot, column, column, a=inverse, overwrite_a=True)
            exclusions[weakest] = np.inf
            dropped.append(columns[weakest])
        columns = columns[exclusions == 0]
    return np.array([*columns, *dropped[::-1]], dtype=np.intp)


def _choose_size(
    ranked: Quadratic, data: KernelData, target: float, error: float, limit: int
) -> int:
    """Return how many leading columns explain `target`, or up to `limit` that match `error`.

    A sum of a few kernel functions is fitted better by those than by the dense fit. Elimination
    biases its own choice, so they must tie by both the evidence and generalised cross-validation.
    """
    factor, failed_at = lapack.dpotrf(ranked.gram, lower=True)
    rank, row_count = failed_at - 1 if failed_at else len(factor), len(data)
    coordinates = solve_triangular(factor[:rank, :rank], ranked.moment[:rank], lower=True)
    explained = np.cumsum(coordinates**2)
    if not (explained >= target).any():
        return len(factor)
    size = int(np.argmax(explained >= target)) + 1
    prior_factor, failed = lapack.dpotrf(ranked.roughness[:rank, :rank], lower=True)
    is_exact = explained[-1] >= ranked.total
    if not 0 < limit < size or failed or is_exact or not data.family.is_least_squares:
        return size
    sizes, residuals = np.arange(1, limit + 1), ranked.total - explained
    losses = np.cumsum(np.log(factor.diagonal()[:rank] / prior_factor.diagonal()))
    losses += (row_count - 1) / 2 * np.log(residuals)
    scores, tie = losses[:limit] + sizes / 2 - losses[-1], 2 * SIGNIFICANT_GAIN
    alphas = np.cumsum(solve_triangular(factor[:limit, :limit].T, np.diag(coordinates[:limit])), 1)
    deviances = residuals[:limit] - (alphas * (ranked.roughness[:limit, :limit] @ alphas)).sum(0)
    pairs = zip(deviances, _DF_PER_ROW * sizes, strict=True)
    errors = [_estimate_test_error(data, deviance, df) for deviance, df in pairs]
    dof = row_count * (1 + data.pure_error.dof_per_row)
    scores[np.array(errors) > error * (1 + 2 * tie / dof)] = np.inf
    return int(sizes[scores.argmin()]) if scores.min() < tie else size


def _needs_qr(quadratic: Quadratic, error: float) -> bool:
    """Whether the noise is small, and squaring the kernel matrix has lowered its numerical rank."""
    if error > _NOISELESS_SHARE * quadratic.total:
        return False
    ranks = [len(factorize_pivoted(matrix)[0]) for matrix in (quadratic.gram, quadratic.roughness)]
    return ranks[0] < ranks[1] - 1 or error < _NOISELESS_SHARE**2 * quadratic.total


def _extract_by_qr(
    problem: CoefficientProblem, iterate: Iterate, share: float, floor: float
) -> tuple[Ints, Floats]:
    """Add columns until the objective exceeds its minimum, or `floor`, by at most that `share`."""
    usable, factor = factorize_pivoted(problem.inner_products)
    first, response = int(problem.data.intercept), iterate.working_response
    roots = np.sqrt(iterate.working_weights / problem.data.total_weight)[:, None]
    blocks = (
        roots[rows] * np.column_stack([np.ones((len(x), first)), x[:, usable], response[rows]])
        for rows, x in problem.iterate_features()
    )
    penalty = np.pad(np.sqrt(problem.ridge_penalty) * factor.T, ((0, 0), (first, 1)))
    system = compute_r_factor(chain(blocks, [penalty]))
    residuals, minimum = system[first:, first:].copy(), system[-1, -1] ** 2
    selected: list[int] = []
    target = minimum + share * max(minimum, floor)
    while residuals[:, -1] @ residuals[:, -1] > target and len(selected) < len(usable):
        squares = np.maximum(np.einsum("ij,ij->j", residuals, residuals), _TINY)
        gains = ((residuals[:, -1] @ residuals) ** 2 / squares)[:-1]
        gains[selected] = -1
        selected.append(best := int(np.argmax(gains)))
        residuals -= np.outer(residuals[:, best], residuals[:, best] @ residuals / squares[best])
    columns = np.array(selected, dtype=np.intp)
    reduced = compute_r_factor([system[:, np.r_[:first, columns + first, -1]]])
    solved = solve_triangular(reduced[:-1, :-1], reduced[:-1, -1])
    return usable[columns], np.append(solved[:first].sum(), solved[first:])
