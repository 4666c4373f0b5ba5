"""The region that the training rows cover: limits on each variable, and on a row's leverage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from sporestats.core.arrays import Flags, Floats, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.procedure import Predictor
from sporestats.design import Design
from sporestats.diagnostics.limits import EPSILON, TINY, sample_rows

# Tolerance on a variable's range, as a share of its width. A longer tail gets more: twice the span
# of the outer tenth of the rows, which is this same share for a uniform variable.
_MIN_MARGIN = 0.2
# Limit below which the outer tenth has too few rows to measure a tail; up to a quarter is used.
_MIN_TAIL_ROWS = 20
# Limit on the ratio of a covered value to the nearest training value, however long the tail.
_MAX_RATIO = 50.0
# Tolerance on the ratio of a row's distance from the centre to the largest training distance.
_MIN_DISTANCE_RATIO = 1.5
# Limit on the terms behind a leverage, whose cost for each row grows with their square.
_MAX_LEVERAGE_TERMS = 200


@dataclass(frozen=True, eq=False)
class Leverage:
    """The squared norm of `(t - centre) @ whitening`, for the terms t that `is_measured` marks."""

    is_measured: Flags
    centre: Floats
    whitening: Floats

    def evaluate_rows(self, predictor: Predictor, inputs: Floats) -> Floats:
        leverages = np.empty(len(inputs))
        with np.errstate(all="ignore"):
            for rows in iterate_row_blocks(*inputs.shape):
                terms = _evaluate_terms(predictor, inputs[rows])[:, self.is_measured]
                whitened = (terms - self.centre) @ self.whitening
                leverages[rows] = np.einsum("ij,ij->i", whitened, whitened)
        return leverages


@dataclass(frozen=True, eq=False)
class Coverage:
    """A row is covered if its variables are within `limits`, and its `leverage` is at most 1."""

    limits: dict[str, tuple[float, float]]
    leverage: Leverage | None = None

    @classmethod
    def from_ranges(cls, ranges: Mapping[str, tuple[float, float]]) -> "Coverage":
        """For a saved fit that holds only each variable's minimum and maximum."""
        margins = {name: _MIN_MARGIN * (high - low) for name, (low, high) in ranges.items()}
        return cls({n: (ranges[n][0] - m, ranges[n][1] + m) for n, m in margins.items()})

    def flag_variables(self, values: Mapping[str, Floats]) -> dict[str, Flags]:
        """Return the rows beyond the limits, for each variable that has any."""
        flags = {n: (values[n] < low) | (values[n] > hi) for n, (low, hi) in self.limits.items()}
        return {name: is_outside for name, is_outside in flags.items() if is_outside.any()}

    def flag_leverage(self, predictor: Predictor, inputs: Floats) -> Flags:
        if self.leverage is None:
            return np.zeros(len(inputs), dtype=bool)
        return self.leverage.evaluate_rows(predictor, inputs) > 1


def measure_coverage(design: Design, predictor: Predictor) -> Coverage:
    dataset, specification = design.dataset, design.specification
    ranges = design.compute_ranges(specification.get_variables(predictor.columns))
    values = design.build_frame(ranges).iloc[sample_rows(dataset)].to_numpy(float)
    limits = map(_compute_limits, values.T, ranges.values())
    return Coverage(dict(zip(ranges, limits, strict=True)), _measure_leverage(dataset, predictor))


def select_power(values: Floats, minimum: float) -> float:
    """Return the power that leaves `values` least skewed: 1, 0.5, or 0 for the logarithm."""
    powers = [1.0, 0.5, 0.0][: 1 + int(minimum >= 0) + int(minimum > 0)]

    def measure_skewness(power: float) -> float:
        transformed = values**power if power else np.log(values)
        deviations = (transformed - transformed.mean()) / (np.ptp(transformed) or 1)
        return abs(np.mean(deviations**3)) / (np.mean(deviations**2) ** 1.5 or 1)

    return min(powers, key=measure_skewness) if len(np.unique(values)) > 2 else 1.0


def _find_tail_starts(values: Floats) -> Floats:
    share = np.clip(_MIN_TAIL_ROWS / len(values), 0.1, 0.25)
    return np.quantile(values, [share, 1 - share])


def _extend_tail(end: float, start: float) -> float:
    return end + 2 * (end - start)


def _compute_limits(values: Floats, ends: tuple[float, float]) -> tuple[float, float]:
    """Extend the range `ends` on the scale on which `values` are most symmetric."""
    power, is_flag = select_power(values, ends[0]), np.isin(values, ends).all()
    points = np.append(ends, ends if is_flag else _find_tail_starts(values))
    low, high, lower_start, upper_start = points**power if power else np.log(points)
    margin = _MIN_MARGIN * (high - low)
    low = min(low - margin, _extend_tail(low, lower_start))
    high = max(high + margin, _extend_tail(high, upper_start))
    if power:
        return float(np.sign(low) * abs(low) ** (1 / power)), float(high ** (1 / power))
    low, high = np.clip(np.exp([low, high]), ends[0] / _MAX_RATIO, ends[1] * _MAX_RATIO)
    return float(low), float(high)


def _evaluate_terms(predictor: Predictor, inputs: Floats) -> Floats:
    """Return an equation's terms before any clipping, or else the predictor's own inputs."""
    if isinstance(predictor, Equation):
        return replace(predictor, term_bounds=None).build_basis(inputs)
    return inputs


def _measure_leverage(dataset: Dataset, predictor: Predictor) -> Leverage | None:
    """Indicators are left out: a rare level has a high leverage, but is no extrapolation."""
    inputs, counts = dataset.matrix.extract_dense_columns(predictor.columns), dataset.row_counts
    terms = _evaluate_terms(predictor, inputs)
    low, high = terms.min(axis=0), terms.max(axis=0)
    is_measured = ((terms > low) & (terms < high)).any(axis=0) & np.isfinite(high - low)
    if not 0 < is_measured.sum() <= min(_MAX_LEVERAGE_TERMS, (dataset.settings.max() + 1) / 2):
        return None
    terms, widths = terms[:, is_measured], (high - low)[is_measured]
    centre = counts @ terms / counts.sum()
    terms = (terms - centre) / widths * np.sqrt(counts)[:, None]
    variances, axes = np.linalg.eigh(terms.T @ terms)
    # The floor keeps rounding error from flagging a row that obeys an exact dependency.
    variances = np.maximum(variances, EPSILON**0.75 * variances[-1])
    whitening = axes / np.sqrt(variances) / widths[:, None]
    # A new row compares with a training row that is left out, unless that one alone fits a term.
    leverages = Leverage(is_measured, centre, whitening).evaluate_rows(predictor, inputs)
    distances = np.sqrt(leverages / np.maximum(1 - leverages, 1 / _MAX_RATIO))
    largest, start = distances.max(), _find_tail_starts(distances[sample_rows(dataset)])[1]
    # Products and powers have long tails, so the distances are extended as square roots.
    limit = max(_extend_tail(largest**0.5, start**0.5) ** 2, _MIN_DISTANCE_RATIO * largest, TINY)
    return Leverage(is_measured, centre, whitening / limit)
