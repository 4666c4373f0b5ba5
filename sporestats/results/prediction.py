"""Predictions with intervals, and a flag on rows that the training data does not cover."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import MIN_BLOCK_ROWS, Flags, Floats, iterate_row_blocks
from sporestats.core.errors import (
    ExtrapolationWarning,
    NotEstimable,
    SporestatsError,
    check_number,
    emit_warning,
    format_list,
)
from sporestats.core.families import Family
from sporestats.core.families.base import LINKS
from sporestats.core.procedure import Fit
from sporestats.design import DesignSpecification, NewRows
from sporestats.diagnostics.curves import extend_interval
from sporestats.diagnostics.extrapolation import Coverage
from sporestats.diagnostics.inference import Tests
from sporestats.diagnostics.spread import Spread
from sporestats.diagnostics.uncertainty import Uncertainty
from sporestats.diagnostics.validation import CrossValidation
from sporestats.results.statistics import FitStatistics

# A function from alpha to the lower and upper ends of each row's interval.
Interval = Callable[[float], tuple[Floats, Floats]]


def check_alpha(alpha: float) -> None:
    check_number("alpha", alpha, 1e-12, 1)


def _reject_options_without_data(**options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise SporestatsError(
            f"Values of {' and '.join(given)} apply to the rows of data; pass data as well."
        )


@dataclass(frozen=True, eq=False)
class MeanInterval:
    """`tests` are of the linear predictor, whose value under the fit itself is `linear`."""

    tests: Tests
    linear: Floats
    family: Family

    @classmethod
    def from_rows(cls, fit: Fit, uncertainty: Uncertainty, rows: NewRows) -> "MeanInterval":
        offset, figures = 0 if rows.offset is None else rows.offset, np.empty((2, len(rows.x)))
        with np.errstate(all="ignore"):
            for block in iterate_row_blocks(len(rows.x), MIN_BLOCK_ROWS):
                gradients = uncertainty.compute_gradients(rows.x[block])
                variance, figures[1, block] = uncertainty.compute_variance(gradients)
                figures[0, block] = np.sqrt(
                    variance + uncertainty.compute_row_variance(rows.x[block])
                )
        linear = fit.predictor.predict_linear(rows.x) + offset
        centre = uncertainty.predict_linear(rows.x) + offset
        figures[:, np.isnan(linear)] = np.nan
        tests = Tests(*np.array([centre, *figures, np.ones(len(linear))])[:, None])
        return cls(tests, linear, fit.family)

    def compute_figures(self, alpha: float) -> list[Floats]:
        """Return the standard error and the interval's ends, on the response's scale."""
        slope = LINKS[self.family.link].differentiate(self.family.predict_response(self.linear))
        with np.errstate(all="ignore"):
            ends = extend_interval(self.tests.compute_interval(alpha), self.linear, self.family)
            return [slope * self.tests.std_err[0], *ends]


@dataclass(frozen=True, eq=False)
class Prediction:
    """What `get_prediction` returns."""

    predicted_mean: Floats
    extrapolated: Flags
    _index: pd.Index | None
    _mean_interval: MeanInterval | None
    _observation_interval: Interval | None

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return statsmodels' columns, and `extrapolated`.

        With probability 1 - alpha, `mean_ci_lower` and `mean_ci_upper` hold the true mean or
        risk, and `obs_ci_lower` and `obs_ci_upper` a new observation. A binary response has no
        interval for observations.
        """
        check_alpha(alpha)
        unknown = np.full((5, len(self.predicted_mean)), np.nan)
        figures = [
            *(self._mean_interval.compute_figures(alpha) if self._mean_interval else unknown[:3]),
            *(self._observation_interval(alpha) if self._observation_interval else unknown[3:]),
        ]
        names = "mean_se", "mean_ci_lower", "mean_ci_upper", "obs_ci_lower", "obs_ci_upper"
        columns = {"mean": self.predicted_mean, **dict(zip(names, figures, strict=True))}
        return pd.DataFrame({**columns, "extrapolated": self.extrapolated}, self._index)


class Predictions(FitStatistics):
    """A base of `Results`. A model that is made to extrapolate overrides `_flag_extrapolation`
    and `_build_observation_interval`.
    """

    _specification: DesignSpecification

    def predict(
        self, data: Any = None, *, offset: Any = None, exposure: Any = None
    ) -> pd.Series | np.ndarray:
        """Predict on the response's scale: one value per row, NaN where an input is missing.

        One `ExtrapolationWarning` counts the rows that the training data does not cover.

        Parameters
        ----------
        data : DataFrame, dict or array, optional
            It needs only `selected_variables`. By default, the training rows.
        offset, exposure : array_like, optional
            Each is needed if the model was given it, other than as a column's name.
        """
        if data is None:
            _reject_options_without_data(offset=offset, exposure=exposure)
            return self.fittedvalues
        rows, mean, _ = self._predict_rows(data, offset, exposure)
        return mean if rows.index is None else pd.Series(mean, rows.index, copy=False)

    def get_prediction(
        self, data: Any = None, *, offset: Any = None, exposure: Any = None, weights: Any = None
    ) -> Prediction:
        """Predictions whose `summary_frame()` has intervals and flags extrapolation.

        Parameters
        ----------
        data, offset, exposure
            As in `predict`.
        weights : str, float or array_like, optional
            The new rows' precisions, which scale the intervals for observations. By default the
            column that the model was given, if `data` has it.
        """
        if data is None:
            _reject_options_without_data(offset=offset, exposure=exposure, weights=weights)
            dataset, mean = self._training.dataset, self._training.fitted.copy()
            inputs = dataset.matrix.extract_dense_columns(self._fit.predictor.columns)
            rows = NewRows(inputs, dataset.offset, self._training.design.index, {})
            flags, weights = np.zeros(len(mean), dtype=bool), dataset.precisions
        else:
            rows, mean, flags = self._predict_rows(data, offset, exposure)
            weights = self._read_weights(data, "weights", weights)
        covered = replace(rows, x=np.where(flags[:, None], np.nan, rows.x))
        interval = self._build_observation_interval(data, covered, weights)
        uncertainty = self._build_uncertainty()
        mean_interval = (
            MeanInterval.from_rows(self._fit, uncertainty, covered) if uncertainty else None
        )
        return Prediction(mean, flags, rows.index, mean_interval, interval)

    def _build_uncertainty(
        self, variables: Sequence[str] = (), is_curve: bool = False
    ) -> Uncertainty | None:
        """Return the source of intervals, or None to leave them NaN.

        Without `variables` it serves `get_prediction`, after `load` too, and reads exactly the
        predictor's columns. With them it serves their average effects, or if `is_curve` their
        partial dependence. It may then read any columns, and must read those of an unselected
        variable to give it an interval.
        """
        return None

    def _read_weights(self, data: Any, option: str, value: Any) -> Floats | None:
        return self._specification.read_weights(data, self._fit.predictor.columns, option, value)

    def _predict_rows(self, data: Any, offset: Any, exposure: Any) -> tuple[NewRows, Floats, Flags]:
        """Return the rows, their predictions and their flags, with at most one warning."""
        rows = self._specification.build(data, self._fit.predictor.columns, offset, exposure)
        mean, messages = self._fit.predict_inputs(rows.x, rows.offset), list(rows.messages)
        if (is_missing := np.isnan(mean)).any():
            is_complete = np.isfinite(rows.x[is_missing]).all(axis=1)
            if rows.offset is not None:
                is_complete &= np.isfinite(rows.offset[is_missing])
            if is_complete.any():
                message = f"{is_complete.sum()} of the rows lie outside the domain of the fit's"
                messages.append(f"{message} terms, such as a log or a reciprocal, and get NaN.")
        flags, descriptions = self._flag_extrapolation(rows)
        if messages := messages + descriptions:
            emit_warning(" ".join(messages), ExtrapolationWarning)
        return rows, mean, flags

    def _predict_unflagged(self, data: Any) -> Floats:
        rows = self._specification.build(data, self._fit.predictor.columns)
        return self._fit.predict_inputs(rows.x, rows.offset)

    def _flag_extrapolation(self, rows: NewRows) -> tuple[Flags, list[str]]:
        """Return which rows the training data does not cover, and the warning's sentences."""
        by_variable, messages = self._coverage.flag_variables(rows.values), []
        flags = np.zeros(len(rows.x), dtype=bool)
        if by_variable:
            flags, ranges = np.any(list(by_variable.values()), axis=0), self._statistics.ranges
            labels = (
                f"{name} ({ranges[name][0]:g} to {ranges[name][1]:g})" for name in by_variable
            )
            message = f"{flags.sum()} of the rows lie well outside the training range of"
            messages.append(f"{message} {format_list(labels, 5, str)}.")
        if (is_remote := self._coverage.flag_leverage(self._fit.predictor, rows.x) & ~flags).any():
            message = f"{is_remote.sum()} of the rows have a far higher leverage in the fit's terms"
            messages.append(f"{message} than any training row.")
        advice = "get_prediction flags them as extrapolated, and gives them no interval."
        return flags | is_remote, messages + [advice] * bool(messages)

    def _build_observation_interval(
        self, data: Any, rows: NewRows, weights: Floats | None
    ) -> Interval | None:
        """`data` is None for the training rows. `rows.x` is NaN in the extrapolated ones."""
        if self._fit.family.is_binary or not (validation := self._cross_validation):
            return None
        mean = self._fit.predict_inputs(rows.x, rows.offset)
        scales = [self._predict_scale(each, data, mean, weights) for each in validation.spreads]
        return partial(validation.compute_interval, mean, self._fit.family, scales=scales)

    def _predict_scale(
        self, spread: Spread, data: Any, mean: Floats, weights: Floats | None
    ) -> Floats:
        """The spread may depend on a variable that the fit does not use, and `data` may lack it."""
        if data is None:
            inputs = self._training.dataset.matrix.extract_dense_columns(spread.columns)
        elif self._specification.has_variables(data, spread.columns):
            inputs = self._specification.build_columns(data, spread.columns, warn=False)
        else:
            return np.full_like(mean, np.nan)
        return spread.predict_scale(inputs, mean, weights)

    @property
    def _coverage(self) -> Coverage:
        if not self._saved:
            return self._training.coverage
        return self._saved.coverage or Coverage.from_ranges(self._statistics.ranges)

    @property
    def _cross_validation(self) -> CrossValidation | None:
        if self._saved and self._saved.is_resolved("cross_validation"):
            return self._saved.cross_validation
        try:
            return self._training.cross_validation
        except NotEstimable:
            return None
