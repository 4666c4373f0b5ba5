"""The duality gap that scores every package's lasso path. It needs only NumPy and SciPy."""

import numpy as np
from scipy.special import expit, logit, xlogy


def compute_max_gap(x, y, alphas, slopes, family="gaussian", size=1):
    """Return the largest duality gap on the path, over the objective at zero.

    Columns are centred, and `size` adjacent ones make a group. `slopes` has a row per penalty.
    The intercept is optimised here, so that its error counts against no package.
    """
    n, linear = len(y), slopes @ x.T
    penalty = alphas * _compute_norms(slopes, size).sum(axis=1) * np.sqrt(size)
    if family == "gaussian":
        y = y - y.mean()
        residuals = y - linear
    else:
        linear += logit(y.mean())
        for _ in range(8):
            mean = expit(linear)
            linear += ((y - mean).sum(axis=1) / (mean * (1 - mean)).sum(axis=1))[:, None]
        residuals = y - expit(linear)
    gradient_norms = _compute_norms(residuals @ x / n, size).max(axis=1) / np.sqrt(size)
    dual = residuals / np.maximum(gradient_norms / alphas, 1)[:, None]
    if family == "gaussian":
        primal = (residuals**2).mean(axis=1) / 2 + penalty
        bound, at_zero = (dual * (y - dual / 2)).mean(axis=1), (y**2).mean() / 2
    else:
        primal = (np.logaddexp(0, linear) - y * linear).mean(axis=1) + penalty
        bound, at_zero = _compute_entropy(y - dual).mean(axis=1), _compute_entropy(y.mean())
    return float((primal - bound).max() / at_zero)


def _compute_norms(values, size):
    return np.linalg.norm(values.reshape(len(values), -1, size), axis=2)


def _compute_entropy(probability):
    return -xlogy(probability, probability) - xlogy(1 - probability, 1 - probability)
