"""Figures of predictive performance that suit a family, and a binary response's calibration."""

import numpy as np
from scipy.special import ndtri

from sporestats.core.arrays import Floats, Ints
from sporestats.core.families import Family
from sporestats.core.families.base import MIN_VARIANCE
from sporestats.solvers.irls import Loss, fit_unpenalized


def compute_metrics(family: Family, y: Floats, mean: Floats, weights: Floats) -> dict[str, float]:
    """Return weighted figures, with NaN for one that these rows do not define."""
    shares = weights / weights.sum()
    with np.errstate(all="ignore"):
        squared_error = shares @ (y - mean) ** 2
        rsquared = 1 - squared_error / (shares @ (y - shares @ y) ** 2) if np.ptp(y) else np.nan
        if family.is_binary:
            metrics = {"auc": _compute_auc(y, mean, shares), "brier": squared_error}
            metrics["accuracy"] = shares @ ((mean > 0.5) == (y > 0.5))
        else:
            metrics = {"rmse": np.sqrt(squared_error), "mae": shares @ np.abs(y - mean)}
        if family.is_error_relative:
            metrics["relative_error"] = shares @ family.compute_prediction_errors(y, mean)
        elif not family.has_scale:
            metrics["deviance"] = shares @ family.compute_deviance(y, mean)
        metrics |= {"rsquared": rsquared, **_fit_calibration(family, y, mean, weights)}
    return {name: float(value) for name, value in metrics.items()}


def _compute_auc(y: Floats, mean: Floats, shares: Floats) -> float:
    """Return the probability that an event outranks a non-event, with ties counted as half."""
    codes = np.unique(mean, return_inverse=True)[1]
    events, others = np.bincount(codes, shares * y), np.bincount(codes, shares * (1 - y))
    return events @ (np.cumsum(others) - others / 2) / (events.sum() * others.sum())


def _fit_calibration(family: Family, y: Floats, mean: Floats, weights: Floats) -> dict[str, float]:
    """Regress `y` on the linear predictor for the slope, and on it as an offset for the level."""
    margin = MIN_VARIANCE * (not family.has_scale)
    linear = family.apply_link(np.clip(mean, *np.add(family.response_bounds, [margin, -margin])))
    slope = level = np.nan
    if np.ptp(y) and np.isfinite(linear).all():
        fit, status = fit_unpenalized(np.empty((len(y), 0)), Loss(family, y, weights, linear), True)
        level = fit.coefficients[0] if status else np.nan
        fit, status = fit_unpenalized(linear[:, None], Loss(family, y, weights), True)
        is_separated = family.is_binary and _compute_auc(y, mean, weights) % 1 < MIN_VARIANCE
        slope = fit.coefficients[1] if status and np.ptp(linear) and not is_separated else np.nan
    return {"calibration_intercept": level, "calibration_slope": slope}


def assign_bins(values: Floats, weights: Floats, observation_count: float) -> Ints:
    """Return each value's index among `observation_count`^(1/3) bins of about equal weight."""
    codes = np.unique(values, return_inverse=True)[1]
    cumulative = np.cumsum(np.bincount(codes, weights))
    bins = np.ceil(cumulative / cumulative[-1] * np.ceil(np.cbrt(observation_count)))
    return np.unique(bins, return_inverse=True)[1][codes]


def compute_calibration(y: Floats, mean: Floats, weights: Floats, counts: Floats) -> Floats:
    """Return the predicted and observed shares, and Wilson's 95% interval for the latter.

    The columns are bins of `mean`.
    """
    bins = assign_bins(mean, weights, counts.sum())
    totals = np.bincount(bins, weights)
    predicted, observed = (np.bincount(bins, weights * values) / totals for values in (mean, y))
    ratio = ndtri(0.975) ** 2 * np.bincount(bins, weights**2 / counts) / totals**2
    margin = np.sqrt(ratio * np.maximum(observed * (1 - observed), 0) + ratio**2 / 4)
    lower, upper = (observed + ratio / 2 + np.outer([-1, 1], margin)) / (1 + ratio)
    return np.array([predicted, observed, lower, upper])
