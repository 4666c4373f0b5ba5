"""How well a fit predicts, out of fold and on new rows."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats
from sporestats.core.errors import SporestatsError
from sporestats.diagnostics.metrics import compute_metrics
from sporestats.results.prediction import Predictions


class Outcomes(NamedTuple):
    """Observed and predicted responses. `weights` are precisions times the frequencies `counts`."""

    observed: Floats
    predicted: Floats
    weights: Floats
    counts: Floats


class Validation(Predictions):
    """A base of `Results`."""

    @property
    def cv_predictions(self) -> pd.Series:
        """Each training row's prediction by the whole procedure, refitted without that row.

        It is NaN for a row that no fold holds out, and the mean for one that several do.
        """
        training = self._training
        predicted = training.held_out.average_by_row(len(training.dataset))
        return pd.Series(predicted, training.design.index)

    @property
    def cv_metrics(self) -> pd.Series:
        """`compute_metrics`' figures for the out-of-fold predictions."""
        validation = self._cross_validation
        if not (validation and validation.metrics):
            validation = self._training.cross_validation
        return pd.Series(validation.metrics)

    def compute_metrics(
        self, data: Any, *, endog: Any = None, offset: Any = None, exposure: Any = None
    ) -> pd.Series:
        """Measure the predictions against the response in `data`.

        Rows without a response or a prediction are left out. Columns that the model was given
        as `weights` or `freq_weights` are used if `data` has them.

        Parameters
        ----------
        data, offset, exposure
            As in `predict`.
        endog : array_like, optional
            The response, after any transform in the formula, if `data` does not hold it.

        Returns
        -------
        Series
            For a binary response `auc`, `brier` and `accuracy`, and otherwise `rmse` and `mae`;
            `deviance` or `relative_error` where it suits the family; `rsquared`; and on the
            link's scale `calibration_intercept` and `calibration_slope`, ideally 0 and 1.
        """
        outcomes = self._read_outcomes(data, endog=endog, offset=offset, exposure=exposure)
        return pd.Series(compute_metrics(self._fit.family, *outcomes[:3]))

    def _read_outcomes(
        self, data: Any, *, endog: Any = None, offset: Any = None, exposure: Any = None
    ) -> Outcomes:
        family, statistics = self._fit.family, self._statistics
        columns = self._fit.predictor.columns
        y = self._specification.read_response(data, columns, statistics.event, endog)
        mean = self._predict_rows(data, offset, exposure)[1]
        precisions, counts = (
            np.ones(len(y)) if values is None else values
            for values in (self._read_weights(data, o, None) for o in ("weights", "freq_weights"))
        )
        table = np.array([y, mean, precisions * counts, counts])
        outcomes = Outcomes(*table[:, np.isfinite(table).all(axis=0)])
        if not len(outcomes.observed):
            raise SporestatsError("No row of data has both a response and a prediction.")
        # New rows may hold only one of the two classes.
        observed = np.append(outcomes.observed, [0, 1] * family.is_binary)
        family.validate_response(statistics.response, observed)
        return outcomes

    def _get_training_outcomes(self, is_out_of_fold: bool) -> Outcomes:
        training, dataset = self._training, self._training.dataset
        if not is_out_of_fold:
            counts = dataset.row_counts.astype(float)
            return Outcomes(dataset.y, training.fitted, dataset.total_weights, counts)
        held_out = training.held_out
        counts = held_out.counts.astype(float)
        return Outcomes(dataset.y[held_out.rows], held_out.predicted, held_out.weights, counts)
