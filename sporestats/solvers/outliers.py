"""The one definition of an outlier: an observation whose studentised deleted residual is extreme.

The regression is of the response on a model's terms, or of a predictor on a constant.
"""

import numpy as np
from scipy.linalg import orth
from scipy.special import stdtrit

from sporestats.core.arrays import Flags, Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.solvers.least_squares import compute_r_factor

# Prior: the probability that normal noise puts any observation beyond the Bonferroni cutoff.
_FALSE_ALARM_RATE = 1e-4
# Limit below which the other rows leave too few degrees of freedom to judge one.
_MIN_RESIDUAL_DOF = 8
# Limits on outliers, as a share of the observations and as a count. More are a heavy tail.
_MAX_OUTLIER_SHARE, _MAX_OUTLIER_COUNT = 0.05, 10
# Limit: an observation with more than this share of a sum of squares determines its slope.
_DOMINANT_SHARE = 0.8


def find_outliers(values: Floats, working: Dataset, previous: Flags, intercept: bool) -> Flags:
    """Readmit the `previous` outliers that the terms `values` predict, then add the worst others.

    An observation is judged with all the terms, and without any term that it alone supports.
    """
    counts, rows = working.row_counts, _stack_rows(values, working, intercept)
    scores = _score_residuals(rows, counts, previous, intercept)
    if scores.max() <= 1:
        return np.zeros(len(working), dtype=bool)
    is_eligible = ~_find_rare_cells(values, counts) | _find_off_scale(working.y, ~previous)
    outliers, limit = previous & (scores > 1), _compute_outlier_limit(working)
    while True:
        scores = scores * (is_eligible & ~outliers & (counts <= limit - counts[outliers].sum()))
        if scores.max() <= 1:
            return outliers
        outliers[scores.argmax()] = True
        scores = _score_residuals(rows, counts, outliers, intercept)


def find_predictor_outliers(dataset: Dataset, only_discordant: bool = False) -> Flags:
    """Return the rows that hold most of a column's variance, such as those with a miscoded value.

    A column with two values, such as a rare flag, has none. A row is discordant if it is also an
    outlier of the response's regression on that column, or on its square.
    """
    outliers, count = np.zeros(len(dataset), dtype=bool), dataset.observation_count
    if count - 2 < _MIN_RESIDUAL_DOF:
        return outliers
    columns, counts = _screen_columns(dataset), dataset.row_counts
    values = dataset.matrix.extract_dense_columns(columns)
    values -= counts @ values / count
    totals, largest = counts @ values**2, (values**2).max(axis=0) * count / (count - 1)
    cutoff = _compute_cutoff(count - 2, count * dataset.matrix.shape[1])
    is_extreme = largest > np.maximum(totals / 2, cutoff * (totals - largest) / (count - 2))
    extreme = np.flatnonzero(is_extreme & (totals > 0))
    for column in values.T[extreme[np.argsort(totals[extreme] / largest[extreme], kind="stable")]]:
        is_row = np.arange(len(column)) == np.abs(column).argmax()
        if not np.ptp(column[~is_row]):
            continue
        centered = (column - np.average(column, weights=counts * ~is_row))[:, None]
        tables = (_stack_rows(centered**power, dataset, True) for power in (1, 2))
        scores = (_score_residuals(rows, counts, is_row, True)[is_row] for rows in tables)
        outliers |= is_row & (not only_discordant or any(score > 1 for score in scores))
        if outliers.sum() >= _compute_outlier_limit(dataset):
            break
    return outliers


def _screen_columns(dataset: Dataset) -> Ints:
    """Return the columns in which one block of rows may hold half of the sum of squares."""
    (row_count, column_count), counts = dataset.matrix.shape, dataset.row_counts
    if dataset.frequencies is not None:
        return np.arange(column_count)
    step = min(next(iterate_row_blocks(row_count, column_count)).stop, row_count // 3)
    sums, squares, sizes = [], [], []
    for start in range(0, row_count, step):
        block = dataset.matrix.extract_dense_columns(rows=slice(start, start + step))
        sums.append(np.ones(len(block)) @ block)
        squares.append(np.einsum("ij,ij->j", block, block))
        sizes.append([len(block)])
    means = np.sum(sums, axis=0) / counts.sum()
    centered = np.array(squares) - means * (2 * np.array(sums) - means * np.array(sizes))
    rounding = np.sqrt(np.finfo(float).eps) * np.sum(squares, axis=0)
    threshold = centered.sum(axis=0) * (1 - 1 / row_count) / 2
    return np.flatnonzero(centered.max(axis=0) + rounding > threshold)


def _stack_rows(values: Floats, working: Dataset, intercept: bool) -> Floats:
    """Return `[1, values, y]`, each row times the root of one observation's weight."""
    rows = np.column_stack([np.ones((len(working), int(intercept))), values, working.y])
    if working.weights is None:
        return rows
    return rows * np.sqrt(working.normalized_weights / working.row_counts)[:, None]


def _compute_outlier_limit(dataset: Dataset) -> int:
    return int(np.clip(_MAX_OUTLIER_SHARE * dataset.observation_count, 1, _MAX_OUTLIER_COUNT))


def _compute_cutoff(dof: int, test_count: int) -> float:
    """Return the cutoff for a squared t statistic, doubled since real noise has longer tails."""
    return float(2 * stdtrit(dof, _FALSE_ALARM_RATE / (2 * test_count)) ** 2)


def _score_residuals(rows: Floats, counts: np.ndarray, excluded: Flags, intercept: bool) -> Floats:
    """Return each squared studentised residual over the cutoff. `rows` ends with the response."""
    k, included, count = rows.shape[1] - 1, counts * ~excluded, int(counts.sum())
    if (dof := int(included.sum()) - k - 1) < _MIN_RESIDUAL_DOF or len(rows) <= k:
        return np.zeros(len(rows))
    blocks = iterate_row_blocks(*rows.shape)
    r = compute_r_factor(rows[block] * np.sqrt(included[block, None]) for block in blocks)
    if not r.diagonal()[:k].all():
        return np.zeros(len(rows))
    inverse, coordinates, rss = np.linalg.inv(r[:k, :k]), r[:k, k], r[k, k] ** 2
    q = rows[:, :k] @ inverse
    residuals, leverages = rows[:, k] - q @ coordinates, np.einsum("ij,ij->i", q, q)
    variances = np.maximum(np.where(excluded, 1 + leverages, 1 - leverages), 1e-9)
    reductions = residuals**2 / variances
    # Rounding error must not serve as the noise level of a fit that is otherwise exact.
    floor = 1e-18 * np.sum(r[:, k] ** 2) + 1e-100 * np.sum(rows[:, k] ** 2) + 1e-300
    scores = reductions / np.maximum(rss - reductions * ~excluded, floor)
    scores *= reductions > _MAX_OUTLIER_SHARE * rss

    # The same statistic after dropping a term, for the rows that account for most of its gain.
    suspects = np.flatnonzero(~excluded & (leverages > min(4 * k / count, 0.5)))
    directions = inverse[int(intercept) :]
    directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    loadings, sizes = directions @ q[suspects].T, (directions @ coordinates)[:, None]
    after_drop = (residuals[suspects] + loadings * sizes) ** 2 / (variances[suspects] + loadings**2)
    is_dominant = after_drop - reductions[suspects] > _DOMINANT_SHARE * sizes**2
    dropped = is_dominant * after_drop / np.maximum(rss + sizes**2 - after_drop, floor)
    scores[suspects] = np.maximum(scores[suspects], dropped.max(axis=0, initial=0))
    return scores * dof / _compute_cutoff(dof, count)


def _find_rare_cells(values: Floats, counts: np.ndarray) -> Flags:
    """Return the rows whose combination of levels has at most three observations to judge by."""
    flags = values[:, ((values == values.min(0)) | (values == values.max(0))).all(axis=0)]
    indicators = np.column_stack([np.ones(len(values)), flags == flags.max(axis=0)])
    basis = orth(indicators * np.sqrt(counts)[:, None])
    return np.einsum("ij,ij->i", basis, basis) / counts > 0.3


def _find_off_scale(y: Floats, included: Flags) -> Flags:
    """Return the rows beyond the range of the others by more than that range."""
    low, high = np.partition(y[included], [1, -2])[[1, -2]]
    return (y > 2 * high - low) | (y < 2 * low - high)
