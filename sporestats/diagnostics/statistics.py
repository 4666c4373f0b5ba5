"""Figures about the training rows, which outlive them in a saved file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.errors import format_list
from sporestats.core.procedure import Fit
from sporestats.design import Design
from sporestats.diagnostics.limits import EPSILON, RANK_TOLERANCE, sample_rows
from sporestats.solvers.irls import Loss, fit_unpenalized
from sporestats.solvers.outliers import find_outliers, find_predictor_outliers


@dataclass(frozen=True, eq=False)
class Statistics:
    """`digits` is how many a printed equation needs to predict as the fit does.

    `rows` are the index labels of the training rows that the predictor holds.
    """

    response: str
    event: str | None
    observation_count: int
    dropped_count: int
    group_count: int | None
    ssr: float
    tss: float
    variance: float
    deviance: float
    null_deviance: float
    llf: float
    digits: int
    ranges: dict[str, tuple[float, float]]
    rows: tuple[Any, ...]
    notes: tuple[str, ...]

    @property
    def response_label(self) -> str:
        """The response, with its event if that is a level."""
        return self.response if self.event in (None, "True") else f"{self.response} = {self.event}"

    @property
    def rsquared(self) -> float:
        return 1 - self.ssr / self.tss if self.tss > 0 else np.nan


def compute_statistics(design: Design, dataset: Dataset, fit: Fit, fitted: Floats) -> Statistics:
    """The null model has an intercept and the offset. `tss` is uncentred without a constant."""
    y, family, weights, counts = dataset.y, fit.family, dataset.total_weights, dataset.row_counts
    null = baseline = np.full(len(y), y[0] + np.average(y - y[0], weights=weights))
    if dataset.offset is not None or family.has_nuisance_parameters:
        loss = Loss.from_dataset(dataset, family)
        null = fit_unpenalized(np.empty((len(y), 0)), loss, True).solution.mean
        baseline = baseline if dataset.offset is None else null
    if not _spans_constant(design):
        baseline = 0 * y if dataset.offset is None else family.predict_response(dataset.offset)
    tss = float(weights @ (y - baseline) ** 2)
    with np.errstate(all="ignore"):
        deviance = float(weights @ family.compute_deviance(y, fitted))
        null_deviance = float(weights @ family.compute_deviance(y, null))
        tolerance = (0.01 * deviance + 1e-8 * null_deviance) / weights.sum()
        return Statistics(
            response=design.response,
            event=None if design.event is None else str(design.event),
            observation_count=dataset.observation_count,
            dropped_count=design.dropped_count,
            group_count=None if dataset.groups is None else dataset.cluster_count,
            ssr=float(weights @ (y - fitted) ** 2),
            tss=tss,
            variance=tss / float(weights.sum()),
            deviance=deviance,
            null_deviance=null_deviance,
            llf=family.compute_log_likelihood(y, fitted, weights / counts, 1.0 * counts),
            digits=_count_digits(dataset, fit, fitted, tolerance),
            ranges=design.compute_ranges(design.specification.get_variables(fit.predictor.columns)),
            rows=tuple(design.index[list(fit.rows)].tolist()),
            notes=(*design.notes, *_describe_outliers(design, dataset, fit, fitted)),
        )


def _spans_constant(design: Design) -> bool:
    """Whether it has an intercept, or a term such as a factor with a column for every level."""
    if design.layout.intercept:
        return True
    sums = np.add.reduceat(design.dataset.x, design.layout.term_starts[:-1], axis=1)
    return bool((np.ptp(sums, axis=0) < RANK_TOLERANCE * np.abs(sums[0])).any())


def _count_digits(dataset: Dataset, fit: Fit, fitted: Floats, tolerance: float) -> int:
    """Terms that nearly cancel, such as a year and its square, need more digits than usual."""
    if not isinstance(equation := fit.predictor, Equation):
        return 3
    rows, values = sample_rows(dataset), [equation.intercept, *equation.coefficients]
    for digits in range(3, 17):
        intercept, *slopes = (float(f"{value:.{digits}g}") for value in values)
        rounded = replace(equation, intercept=intercept, coefficients=np.array(slopes))
        predicted = replace(fit, predictor=rounded).predict(dataset, rows)
        errors = (predicted - fitted[rows]) ** 2 / fit.family.compute_variance(predicted)
        if errors.mean() <= tolerance:
            break
    return digits


def _describe_outliers(design: Design, dataset: Dataset, fit: Fit, fitted: Floats) -> Iterator[str]:
    is_outlier, role = np.zeros(len(dataset), dtype=bool), ""
    if len(fit.outliers):
        is_outlier[list(fit.outliers)] = True
        role = ", and did not count in choosing the terms"
    elif fit.family.has_scale and np.isfinite(fitted).all():
        variances = fit.family.compute_variance(fitted / (np.abs(fitted).max() or 1))
        weights = dataset.total_weights / dataset.row_counts / np.maximum(variances, EPSILON**2)
        values = fitted[:, None][:, : int(np.ptp(fitted) > 0)]
        is_outlier = find_outliers(values, replace(dataset, precisions=weights), is_outlier, True)
    for flags, description in (
        (is_outlier, f"far from the rest{role}"),
        (find_predictor_outliers(dataset), "far from the rest in a predictor, and may be miscoded"),
    ):
        if flags.any():
            labels = format_list(design.index[flags], show=str)
            subject = f"Row {labels} lies" if flags.sum() == 1 else f"Rows {labels} lie"
            yield f"{subject} {description}."
