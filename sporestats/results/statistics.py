"""The figures of a result that need no refit: the solver's record and the goodness of fit."""

from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.errors import SporestatsError
from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit
from sporestats.diagnostics.statistics import Statistics
from sporestats.diagnostics.training import Report, Training


class FitStatistics:
    """Reads from `_live` after a fit, and from `_saved` after `load`."""

    _fit: Fit
    _layout: Layout
    _live: Training | None = None
    _saved: Report | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Results are read-only, so {name!r} cannot be set.")

    @property
    def link(self) -> str:
        return self._fit.family.link

    @property
    def penalties(self) -> dict[str, float]:
        """The penalties in use, whether given or tuned."""
        return dict(self._fit.penalties)

    @property
    def tuning(self) -> pd.DataFrame:
        """The penalties tried and their scores; lower is better."""
        return pd.DataFrame(dict(self._fit.tuning), copy=True)

    @property
    def history(self) -> pd.DataFrame:
        """The solver's steps."""
        return pd.DataFrame(dict(self._fit.history), copy=True)

    @property
    def converged(self) -> bool:
        return bool(self._fit.converged)

    @property
    def objective(self) -> float:
        return float(self._fit.objective)

    @property
    def optimality(self) -> float:
        """The duality gap or stationarity measure; zero at an exact optimum."""
        return float(self._fit.optimality)

    @property
    def fittedvalues(self) -> pd.Series:
        return pd.Series(self._training.fitted, self._training.design.index, copy=True)

    @property
    def resid(self) -> pd.Series:
        return self._training.dataset.y - self.fittedvalues

    @property
    def nobs(self) -> int:
        """The number of observations: the rows in use, or the sum of their `freq_weights`."""
        return self._statistics.observation_count

    @property
    def df_model(self) -> float:
        return float(self._fit.df)

    @property
    def df_resid(self) -> float:
        return self.nobs - self._parameter_count

    @property
    def ssr(self) -> float:
        return self._statistics.ssr

    @property
    def deviance(self) -> float:
        return self._statistics.deviance

    @property
    def rsquared(self) -> float:
        """On the training rows; NaN for a binary, count or constant response."""
        return self._statistics.rsquared if self._fit.family.has_scale else np.nan

    @property
    def rsquared_adj(self) -> float:
        if self.df_resid <= 0:
            return np.nan
        return 1 - (self.nobs - self._layout.intercept) / self.df_resid * (1 - self.rsquared)

    @property
    def llf(self) -> float:
        return self._statistics.llf

    @property
    def aic(self) -> float:
        return -2 * self.llf + 2 * self._parameter_count

    @property
    def bic(self) -> float:
        return -2 * self.llf + float(np.log(self.nobs)) * self._parameter_count

    @property
    def _training(self) -> Training:
        if self._live is None:
            raise SporestatsError(
                "This needs the training data, which a saved file does not hold. "
                "Fit the model again; summary(diagnostics=True) before save() stores the CV "
                "error, prediction intervals, tests and stability."
            )
        return self._live

    @property
    def _statistics(self) -> Statistics:
        return (self._saved or self._training).statistics

    @property
    def _parameter_count(self) -> float:
        return self.df_model + self._layout.intercept
