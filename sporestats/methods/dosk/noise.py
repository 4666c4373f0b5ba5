"""Noise whose variance changes with the mean, as it does for prices, sizes and other amounts.

Under a constant variance, the evidence prefers a kernel that isolates the noisiest rows.
"""

import numpy as np
from scipy.special import ndtri

from sporestats.core.arrays import Floats
from sporestats.methods.dosk.scaling import ScaledProblem

# Limit on the change in the log variance for each standard deviation of the normal score.
MAX_VARIANCE_SLOPE = 2.0
# Prior: the standard deviation of that slope.
_SLOPE_DEVIATION = 0.5
# Prior on the pilot's ridge, for inputs of unit variance: log-uniform, from none to total.
_RIDGES = np.geomspace(1e-6, 1e4, 60)[:, None]


def fit_pilot(scaled: ScaledProblem) -> tuple[Floats, Floats]:
    """Fit a linear ridge regression to the merged rows, without the response outliers.

    Returns the normal score of each row's prediction, and its squared studentised
    residual, which is NaN for an outlier.
    """
    data, weights = scaled.data, scaled.data.weights.copy()
    weights[scaled.codes[scaled.find_response_outliers()]] = 0
    x, y = (values - np.average(values, 0, weights) for values in (data.x, data.y))
    x = x * np.sqrt(data.trend_rates * len(data.kept))[data.terms]
    eigenvalues, vectors = np.linalg.eigh(x.T * weights @ x)
    x, eigenvalues = x @ vectors, np.maximum(eigenvalues, 0)
    moments, total = weights * y @ x, weights @ y**2
    deviances = np.maximum(total - (moments**2 / (eigenvalues + _RIDGES)).sum(axis=1), 1e-300)
    losses = (len(y) - 1) * np.log(deviances) + np.log1p(eigenvalues / _RIDGES).sum(axis=1)
    inverses = 1 / (eigenvalues + _RIDGES[losses.argmin()])
    residuals, leverages = y - x @ (moments * inverses), weights * (x**2 @ inverses)
    # Rounding to single precision keeps predictions tied that differ only by rounding error.
    predictions = (y - residuals).astype(np.float32)
    ordered = np.sort(predictions)
    ranks = np.searchsorted(ordered, predictions) + np.searchsorted(ordered, predictions, "right")
    squares = np.where(weights > 0, weights * residuals**2 / (1 - leverages), np.nan)
    return ndtri(ranks / (2 * len(y))), squares


def estimate_variance_slope(scores: Floats, squares: Floats) -> float:
    """Return the posterior mode of the log variance's slope in `scores`."""
    scores, squares = scores[np.isfinite(squares)], squares[np.isfinite(squares)]
    if not squares.any():
        return 0.0
    slopes = np.linspace(-MAX_VARIANCE_SLOPE, MAX_VARIANCE_SLOPE, 41)
    variances = np.exp(-np.outer(slopes, scores - scores.mean())) @ squares
    losses = (
        len(squares) * np.log(variances / squares.sum()) + (slopes / _SLOPE_DEVIATION) ** 2
    ) / 2
    return round(float(slopes[losses.argmin()]), 1)
