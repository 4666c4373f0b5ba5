"""Partial dependence: the average prediction with a variable set to each value of a grid."""

from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats, Ints
from sporestats.core.families import Family
from sporestats.core.procedure import Fit, Predictor
from sporestats.design import Design
from sporestats.design.columns import list_levels
from sporestats.diagnostics.counterfactuals import Rows, Scale, average_predictions
from sporestats.diagnostics.effects import list_contrast_levels
from sporestats.diagnostics.extrapolation import select_power
from sporestats.diagnostics.metrics import assign_bins
from sporestats.diagnostics.uncertainty import Uncertainty

# Limit on the curves of one variable, which is about what colours can distinguish.
MAX_STRATA = 10
# Limit on a curve's points, beyond which a plot shows no change.
_POINT_COUNT = 101
# Limit on the rows that give a curve its shape. All rows give its level.
_SHAPE_ROW_COUNT = 1000
# Limit on the ratio of a variable's ends below which a logarithmic axis is not worth reading.
_MIN_LOG_RATIO = 30


class _PointEstimate(Uncertainty):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @property
    def columns(self) -> Ints:
        return self._predictor.columns

    def predict_linear(self, inputs: Floats) -> Floats:
        return self._predictor.predict_linear(inputs)

    def compute_gradients(self, inputs: Floats) -> Floats:
        return inputs[:, :0]


def is_log_spread(values: Floats) -> bool:
    low = values.min()
    return low > 0 and values.max() > _MIN_LOG_RATIO * low and select_power(values, low) == 0


def build_grid(design: Design, name: str) -> Any:
    """Return a factor's or a flag's values, or else evenly spaced points over the range."""
    values = design.build_frame([name])[name]
    if list_contrast_levels(design, name) is not None:
        return list_levels(name, values)
    numbers = values.to_numpy(float)
    space = np.geomspace if is_log_spread(numbers) else np.linspace
    return np.unique(space(numbers.min(), numbers.max(), _POINT_COUNT))


def list_strata(design: Design, name: str) -> list[Any]:
    """Return a factor's or a flag's values, or else the 10th, 50th and 90th percentiles."""
    if list_contrast_levels(design, name) is not None:
        return build_grid(design, name)
    values, counts = design.build_frame([name])[name].to_numpy(float), design.dataset.row_counts
    order = np.argsort(values)
    ranks = np.cumsum(counts[order]).searchsorted(np.array([0.1, 0.5, 0.9]) * counts.sum())
    strata = np.unique(values[order[ranks]]).tolist()
    return strata if len(strata) > 1 else sorted({values.min(), values.max()})


def compute_curve(
    design: Design,
    fit: Fit,
    uncertainty: Uncertainty | None,
    settings: list[dict[str, Any]],
    alpha: float,
) -> pd.DataFrame:
    """Return the fit's `mean` at each setting of some variables, with a pointwise band."""
    family = fit.family
    mean = _average_settings(design, _PointEstimate(fit.predictor), family, settings)[:, 0]
    lower = upper = np.full_like(mean, np.nan)
    if uncertainty is not None:
        averages = _average_settings(design, uncertainty, family, settings)
        tests = uncertainty.build_tests(averages[:, 0], averages[:, 1:])
        lower, upper = extend_interval(tests.compute_interval(alpha), mean, family)
    return pd.DataFrame({"mean": family.predict_response(mean), "lower": lower, "upper": upper})


def extend_interval(ends: tuple[Floats, Floats], linear: Floats, family: Family) -> Floats:
    """Return an interval on the response's scale, extended to hold the fit's own prediction."""
    extended = np.array([np.minimum(ends[0], linear), np.maximum(ends[1], linear)])
    return np.clip(family.predict_response(extended), *family.response_bounds)


def _average_settings(
    design: Design, uncertainty: Uncertainty, family: Family, settings: list[dict[str, Any]]
) -> Floats:
    """Return `average_predictions` on the link's scale, a row for each setting."""

    def average(rows: Rows, setting: dict[str, Any]) -> Floats:
        inputs, scale = rows.build_inputs(setting), Scale("identity", family.link)
        return average_predictions(uncertainty, family, scale, inputs, rows.weights)

    sample = Rows.from_sample(design, uncertainty.columns, _SHAPE_ROW_COUNT)
    averages, middle = np.array([average(sample, each) for each in settings]), len(settings) // 2
    if len(design.dataset) > _SHAPE_ROW_COUNT:
        # The sample's error is nearly the same at each setting, and is measured at the middle one.
        level = average(Rows.from_budget(design, uncertainty), settings[middle])
        averages += level - averages[middle]
    return averages


def compute_partial_residuals(
    design: Design, family: Family, fitted: Floats, name: str, curve: pd.DataFrame
) -> tuple[Floats, Floats]:
    """Return points (value, curve plus residual), with a level's index in `curve` as its value.

    A residual is a ratio if the response is positive. Binary residuals are averaged in bins.
    """
    dataset, values = design.dataset, design.build_frame([name])[name]
    if is_discrete := list_contrast_levels(design, name) is not None:
        x = pd.Index(curve["value"]).get_indexer(values)
        level = curve["mean"].to_numpy()[x]
    else:
        level = np.interp(x := values.to_numpy(float), curve["value"], curve["mean"])
    if not family.is_binary:
        is_ratio = family.link == "log" or family.is_error_relative
        return x, level * dataset.y / fitted if is_ratio else level + dataset.y - fitted
    weights = dataset.total_weights
    bins = x if is_discrete else assign_bins(x, weights, dataset.observation_count)
    totals, points = np.bincount(bins, weights), (x, level + dataset.y - fitted)
    x, y = (np.bincount(bins, weights * coordinate) / totals for coordinate in points)
    return x, np.clip(y, *family.response_bounds)
