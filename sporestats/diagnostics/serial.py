"""Serial dependence: recognising it in the row order, and the blocks that allow for it."""

from typing import Any

import numpy as np
from numpy.fft import irfft, rfft
from numpy.polynomial.chebyshev import chebvander

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.folds import assign_time_blocks
from sporestats.core.procedure import Fit
from sporestats.diagnostics.limits import DECISIVE_Z_SCORE, STATISTIC_TOLERANCE, TINY
from sporestats.solvers.dependence import MIN_CLUSTERS_TO_SPLIT
from sporestats.solvers.least_squares import solve_least_squares


def assign_error_clusters(dataset: Dataset, residuals: Floats) -> Ints | None:
    """Return blocks of time, or else the groups; None for independent rows.

    The blocks are twice as long as Newey and West's (1994) bandwidth, since a test loses more by
    bias than by variance. The autocovariances are summed up to the first negative one.
    """
    if dataset.times is not None:
        series = np.bincount(np.unique(dataset.times, return_inverse=True)[1], residuals)
        series, size = series / (np.abs(series).max() or 1), 2 ** (2 * len(series)).bit_length()
        covariances = irfft(np.abs(rfft(series, size)) ** 2, size)[: len(series)]
        covariances = covariances[: np.argmax(np.append(covariances, 0) <= 0)]
        mean_lag = np.arange(len(covariances)) @ covariances / (covariances.sum() + TINY)
        count = len(series) / np.cbrt(len(series) * max(2 * mean_lag, 1) ** 2) / 2
        blocks = assign_time_blocks(dataset, max(int(count), MIN_CLUSTERS_TO_SPLIT))
        if blocks is not None:
            return blocks
    is_clustered = dataset.groups is not None and dataset.cluster_count < dataset.observation_count
    return dataset.clusters if is_clustered else None


def infer_times(dataset: Dataset, fit: Fit, fitted: Floats) -> Ints | None:
    """Return the row order if residuals are autocorrelated in it, and sorting is not the cause.

    Adjacent copies of a row count once, and share a rank.
    """
    is_new = np.append(True, (np.diff(dataset.y) != 0) | (np.diff(dataset.settings) != 0))
    residuals = ((dataset.y - fitted) / np.sqrt(fit.family.compute_variance(fitted) + TINY))[is_new]
    if (count := len(residuals)) < 2 * MIN_CLUSTERS_TO_SPLIT or _score_drift(residuals) <= 2:
        return None
    x, y = dataset.x[is_new], dataset.y[is_new]
    depths, runs = _find_sort_keys(np.column_stack([x, y]))
    # A response that moves one way in 95% of its steps is sorted, but for a few rows.
    signs, is_grid = np.sign(np.diff(y)), depths[:-1].all() and depths.max() > 1
    if is_grid or depths[-1] or abs(signs.sum()) > 0.9 * np.abs(signs).sum():
        return None
    # Shrinkage leaves part of the predictors, and so of their autocorrelation, in the residuals.
    fitted_x = x if 2 * x.shape[1] < count else x[:, fit.predictor.columns]
    if depths.max() > 1:
        # Under nested sorting, the innermost key's unmodelled effect repeats in every run.
        ranks = np.unique(x[:, depths.argmax()], return_inverse=True)[1]
        fitted_x = np.hstack([fitted_x, chebvander(2 * ranks / ranks.max() - 1, 6)])
    residuals -= fitted_x @ solve_least_squares(fitted_x, residuals, np.ones(count), True)[1]
    residuals -= (np.bincount(runs, residuals) / np.bincount(runs))[runs]
    # Sorting turns an unmodelled effect into a smooth trend or a few steps. The differences, less
    # their local mean, then have the autocorrelation of white noise's: -1/2, with variance 1/2n.
    steps, window = np.diff(residuals), np.ones(2 * MIN_CLUSTERS_TO_SPLIT - 1)
    steps -= np.convolve(steps, window, "same") / np.convolve(np.ones(count - 1), window, "same")
    is_local = (_autocorrelate(steps) + 0.5) * np.sqrt(2 * count) > DECISIVE_Z_SCORE
    # A smooth drift counts if unsorted predictors drift too, and needs less evidence the more do.
    share = 0 if depths.any() else np.mean(_autocorrelate(x) > 0.5)
    is_serial = (is_local or share > 0) and _score_drift(residuals) > DECISIVE_Z_SCORE - share
    return np.cumsum(is_new) - 1 if is_serial else None


def _score_drift(values: Floats) -> float:
    """Return the z-score of the first autocorrelation or of the first few; 0 if they are small."""
    values, lags = values - values.mean(), range(1, int(np.cbrt(len(values))) + 1)
    correlations = np.array([values[k:] @ values[:-k] for k in lags]) / (values @ values + TINY)
    largest = max(correlations[0], correlations.sum() / np.sqrt(len(lags)))
    return largest * np.sqrt(len(values)) * (correlations[0] > STATISTIC_TOLERANCE)


def _autocorrelate(values: Floats) -> Any:
    values = (values - values.mean(axis=0)) / np.maximum(np.ptp(values, axis=0), TINY)
    return (values[1:] * values[:-1]).sum(axis=0) / ((values**2).sum(axis=0) + TINY)


def _find_sort_keys(values: Floats) -> tuple[Ints, Ints]:
    """Return each column's depth in the sort order, or 0, and the runs that discrete keys form.

    A column has depth 1 if it is monotone, 2 if it is so within the ties of those, and so on.
    """
    changes = np.array([values[1:] > values[:-1], values[1:] < values[:-1]])
    depths, is_tied = np.zeros(values.shape[1], dtype=np.intp), np.full(len(values) - 1, True)
    counts = changes.sum(axis=1)
    while (is_key := np.logical_xor(*counts)).any():
        depths[is_key] = depths.max() + 1
        is_boundary = is_tied & changes[:, :, is_key].any(axis=(0, 2))
        if (is_tied & ~is_boundary).mean() < 0.5:
            break
        counts -= changes[:, is_boundary].sum(axis=1)
        is_tied &= ~is_boundary
    return depths, np.append(0, np.cumsum(~is_tied))
