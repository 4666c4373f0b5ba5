"""How the size of out-of-fold residuals changes with the predictors, the mean and the weights.

The logarithm of the spread is a sum of a few ramps, each linear between two quantiles of one
feature and constant outside them. A ramp can be a trend or nearly a step, and is always bounded.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from sporestats.core.arrays import Floats, Ints, find_largest
from sporestats.core.families.builtin import Gamma
from sporestats.solvers.irls import Loss, fit_unpenalized

# The shares of the rows below the ends of the candidate ramps.
_KNOT_LEVELS = np.array([0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
# Limit on the ramps, and on the design columns that are searched for them.
_MAX_RAMPS = 8
# The share of the residuals at each end whose size is winsorised, so that none decides a slope.
_WINSORIZED_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Spread:
    """`exp(ramps @ slopes) / weights**weight_power`, and `quantiles` of the residuals over that.

    Ramp j rises from 0 to 1 between `knots[j]` of the design column `sources[j]`, or of the
    predicted mean if that is -1.
    """

    sources: Ints
    knots: Floats
    slopes: Floats
    weight_power: float
    quantiles: Floats

    @property
    def columns(self) -> Ints:
        return np.unique(self.sources[self.sources >= 0])

    def predict_scale(self, inputs: Floats, mean: Floats, weights: Floats | None) -> Floats:
        """Return the spread from `x[:, columns]`; NaN where a value that it needs is missing."""
        positions = np.where(self.sources < 0, -1, self.columns.searchsorted(self.sources))
        ramps = _evaluate_ramps(np.column_stack([inputs, mean])[:, positions], self.knots)
        scale = np.exp(ramps @ self.slopes)
        return scale / (np.nan if weights is None else weights) ** self.weight_power


def _evaluate_ramps(values: Floats, knots: Floats) -> Floats:
    return np.clip((values - knots[:, 0]) / (knots[:, 1] - knots[:, 0]), 0, 1)


def _center_ranks(values: Floats) -> Floats:
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes] / len(values) - 0.5


def _screen_columns(x: Floats, sizes: Floats) -> Ints:
    """Return the columns whose value, or distance from its mean, correlates most with `sizes`."""
    ranks, strengths = _center_ranks(sizes), np.zeros(x.shape[1])
    deviations = (x - x.mean(axis=0)) / np.where(widths := np.ptp(x, axis=0), widths, 1)
    for values in (deviations, np.abs(deviations)):
        norms = values.std(axis=0)
        strengths = np.maximum(strengths, np.abs(ranks @ values) / np.where(norms, norms, np.inf))
    return find_largest(strengths, _MAX_RAMPS)


def _list_knots(values: Floats, levels: Floats) -> Floats:
    """Knots are rounded to a fine grid over the range, so that a file holds no training value."""
    low, width = values.min(), np.ptp(values) or 1.0
    shares = (np.quantile(values, levels, method="nearest") - low) / width
    return np.unique(low + width * shares.astype(np.float32).astype(float))


def _refine_knots(values: Floats, knots: Floats, slope: float, sizes: Floats) -> Floats:
    """Move each end in turn to the percentile under which `sizes` are likeliest."""
    grid = _list_knots(values, np.linspace(_KNOT_LEVELS[0], _KNOT_LEVELS[-1], 99))
    for end in (0, 1, 0, 1):
        trials = np.tile(knots, (len(grid) + 1, 1))
        trials[1:, end] = grid
        trials = trials[trials[:, 0] < trials[:, 1]]
        logs = slope * _evaluate_ramps(values[:, None], trials)
        knots = trials[np.argmin(np.log(sizes @ np.exp(-logs)) + logs.mean(axis=0))]
    return knots


def fit_spread(
    x: Floats, mean: Floats, residuals: Floats, precisions: Floats | None, clusters: Ints
) -> Spread:
    """Add ramps while a rank score test, robust to `clusters`, passes the extended BIC."""
    sizes, weight_power = np.abs(residuals), 0.0
    if precisions is not None:
        # Weights may be precisions, unrelated to the variance, or halfway.
        relative = precisions / np.exp(np.log(precisions).mean())
        weight_power = min((0.0, 0.25, 0.5), key=lambda p: _winsorize(sizes * relative**p).mean())
        sizes = sizes * relative**weight_power
    features = {-1: mean} | {int(j): x[:, j] for j in _screen_columns(x, sizes)}
    table = np.reshape(
        [
            (j, *pair)
            for j, values in features.items()
            for pair in combinations(_list_knots(values, _KNOT_LEVELS), 2)
        ],
        (-1, 3),
    )
    sources, knots = table[:, 0].astype(np.intp), table[:, 1:]
    values = np.column_stack([x, mean])[:, sources]
    threshold = np.log(len(np.unique(clusters))) + 2 * np.log(x.shape[1] + 1)
    selected, slopes = _select_ramps(values, knots, sizes, clusters, threshold)
    scale = np.exp(_evaluate_ramps(values[:, selected], knots[selected]) @ slopes)
    scale /= 1 if precisions is None else precisions**weight_power
    return Spread(sources[selected], knots[selected], slopes, weight_power, residuals / scale)


def _winsorize(sizes: Floats) -> Floats:
    low, high = np.quantile(sizes, [_WINSORIZED_SHARE, 1 - _WINSORIZED_SHARE])
    return np.clip(sizes / (high or 1), max(low / (high or 1), _WINSORIZED_SHARE**3), 1) * high


def _select_ramps(
    values: Floats, knots: Floats, sizes: Floats, clusters: Ints, threshold: float
) -> tuple[list[int], Floats]:
    """Return the selected candidates and their slopes, and overwrite their `knots`."""
    ramps = _evaluate_ramps(values, knots)
    selected: list[int] = []
    slopes: Floats = np.zeros(0)
    order = np.argsort(clusters, kind="stable")
    starts = np.flatnonzero(np.diff(clusters[order], prepend=-1))
    remaining = ramps - ramps.mean(axis=0)
    while len(selected) < min(_MAX_RAMPS, ramps.shape[1]):
        scale = np.exp(ramps[:, selected] @ slopes)
        ranks = _center_ranks(sizes / scale)
        scores = np.add.reduceat((remaining * ranks[:, None])[order], starts)
        norms = np.einsum("ij,ij->j", remaining, remaining)
        # A ramp that the selected ones span leaves less than half a row's worth.
        totals = np.where(norms > 0.5, scores.sum(axis=0), 0) ** 2
        is_significant = totals > threshold * np.einsum("ij,ij->j", scores, scores)
        if not is_significant.any():
            break
        gains = is_significant * totals / np.maximum(norms, 0.5)
        # The two parts of a selected ramp tie, and rounding error must not choose between them.
        selected.append(best := int(np.argmax(gains >= gains.max() * (1 - 1e-9))))
        remaining -= np.outer(remaining[:, best], remaining[:, best] @ remaining / norms[best])
        y = _winsorize(sizes / scale) * scale
        loss = Loss(Gamma(), np.maximum(y / (y.max() or 1), _WINSORIZED_SHARE**6), np.ones(len(y)))
        slopes = fit_unpenalized(ramps[:, selected], loss, True).solution.coefficients[1:]
        remainder = loss.y / np.exp(ramps[:, selected[:-1]] @ slopes[:-1])
        knots[best] = _refine_knots(values[:, best], knots[best], slopes[-1], remainder)
        ramps[:, [best]] = _evaluate_ramps(values[:, [best]], knots[[best]])
        slopes = fit_unpenalized(ramps[:, selected], loss, True).solution.coefficients[1:]
    return selected, slopes
