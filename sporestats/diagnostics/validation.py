"""Out-of-fold errors of a whole procedure, and the prediction intervals that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import stdtrit

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Family
from sporestats.core.folds import assign_time_blocks
from sporestats.core.procedure import Fit
from sporestats.diagnostics.limits import MAX_SAMPLED_ROWS, TINY
from sporestats.diagnostics.metrics import compute_metrics
from sporestats.diagnostics.spread import Spread, fit_spread
from sporestats.solvers.irls import Loss, fit_unpenalized


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Out-of-fold predictions. A row has an entry for each fold that holds out `counts` of it."""

    splits: Sequence[Split]
    families: Sequence[Family]
    rows: Ints
    predicted: Floats
    weights: Floats
    counts: Ints

    @classmethod
    def from_refits(cls, dataset: Dataset, splits: Sequence[Split], fits: list[Fit]) -> "HeldOut":
        rows = np.concatenate([split.test for split in splits])
        pairs = zip(fits, splits, strict=True)
        predicted = np.concatenate([_predict_test_rows(fit, dataset, s) for fit, s in pairs])
        weights = np.concatenate([dataset.compute_test_weights(split) for split in splits])
        counts = np.rint(dataset.row_counts[rows] * weights / dataset.total_weights[rows])
        return cls(
            splits, [fit.family for fit in fits], rows, predicted, weights, counts.astype(int)
        )

    def average_by_row(self, row_count: int) -> Floats:
        """Return each row's mean prediction; NaN if no fold holds it out."""
        counts = np.bincount(self.rows, self.counts, row_count)
        totals = np.bincount(self.rows, self.counts * self.predicted, row_count)
        return totals / np.where(counts, counts, np.nan)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """`quantiles` are of out-of-fold residuals, each divided by the family's spread.

    `null_error` is the error of an intercept and the offset, on the same folds.
    `spreads` refine them. A new row takes the first for which it has all the values.
    """

    error: float
    std_err: float
    quantiles: Floats
    cluster_count: int
    null_error: float = np.nan
    spreads: tuple[Spread, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)

    def compute_interval(
        self, mean: Floats, family: Family, alpha: float, scales: Sequence[Floats]
    ) -> tuple[Floats, Floats]:
        """Return ends that hold a new row with probability 1 - alpha. Each spread has a scale."""
        if family.is_binary:
            return np.full_like(mean, np.nan), np.full_like(mean, np.nan)
        shifts = self._compute_range(self.quantiles, alpha)[:, None]
        for spread, scale in list(zip(self.spreads, scales, strict=True))[::-1]:
            local = np.outer(self._compute_range(spread.quantiles, alpha), scale)
            shifts = np.where(np.isnan(local), shifts, local)
        shifts = shifts * np.sqrt(family.compute_variance(mean))
        lower, upper = np.clip(mean + shifts, *family.response_bounds)
        return lower, upper

    def _compute_range(self, quantiles: Floats, alpha: float) -> Floats:
        """Use each tail on its own if there are residuals enough; else both together; else a t."""
        expected_outside = alpha * (len(quantiles) + 1)
        if expected_outside >= 2:
            return np.quantile(quantiles, [alpha / 2, 1 - alpha / 2], method="weibull")
        margin = float(np.quantile(np.abs(quantiles), 1 - alpha, method="weibull"))
        if expected_outside < 1:
            spread = np.sqrt(np.mean(quantiles**2))
            margin = max(margin, stdtrit(self.cluster_count, 1 - alpha / 2) * spread)
        return np.array([-margin, margin])


def cross_validate(dataset: Dataset, held_out: HeldOut) -> CrossValidation:
    splits, family, rows = held_out.splits, held_out.families[0], held_out.rows
    predicted, weights, counts = held_out.predicted, held_out.weights, held_out.counts
    y, clusters, copies = dataset.y[rows], dataset.clusters[rows], None
    cluster_count = len(np.unique(clusters))
    if dataset.groups is None:
        # Observations are independent, and those of one row may fall in different folds.
        clusters = clusters if splits[0].test_frequencies is None else np.arange(len(rows))
        copies = counts[np.unique(clusters, return_index=True)[1]]
        cluster_count = int(copies.sum())
    if (blocks := assign_time_blocks(dataset, max(len(splits), 2))) is not None:
        clusters, copies = blocks[rows], None
    error, std_err = compute_mean_error(family, y, predicted, weights, clusters, copies)
    null = np.concatenate(
        [
            _predict_null_model(dataset, *pair)
            for pair in zip(splits, held_out.families, strict=True)
        ]
    )
    null_error = compute_mean_error(family, y, null, weights, clusters, copies)[0]
    residuals = (y - predicted) / np.sqrt(np.maximum(family.compute_variance(predicted), TINY))
    # Rows of one cluster are not separate draws, so they support no finer quantiles.
    count = min(cluster_count + 1, MAX_SAMPLED_ROWS)
    quantiles = _compute_quantiles(residuals, counts, count)
    spreads = () if family.is_binary else _fit_spreads(dataset, held_out, residuals, count)
    metrics = compute_metrics(family, y, predicted, weights)
    return CrossValidation(error, std_err, quantiles, cluster_count, null_error, spreads, metrics)


def _predict_null_model(dataset: Dataset, split: Split, family: Family) -> Floats:
    train = dataset.with_predictors(np.empty((len(dataset), 0))).select_train(split)
    null = fit_unpenalized(train.x, Loss.from_dataset(train, family), True).solution
    offset = np.zeros(len(split.test)) if dataset.offset is None else dataset.offset[split.test]
    return family.predict_response(null.coefficients[0] + offset)


def _compute_quantiles(values: Floats, counts: Ints, part_count: int) -> Floats:
    order = np.argsort(values)
    ranks = np.arange(1, part_count) * (counts.sum() + 1) / part_count
    ends = np.cumsum(counts[order])
    below, above = (values[order[ends.searchsorted(f(ranks))]] for f in (np.floor, np.ceil))
    return below + ranks % 1 * (above - below)


def _fit_spreads(
    dataset: Dataset, held_out: HeldOut, residuals: Floats, part_count: int
) -> tuple[Spread, ...]:
    """Return a spread that uses the weights and one that does not, each if it is not constant."""
    order = np.argsort(held_out.rows, kind="stable")
    ends = np.cumsum(held_out.counts[order])
    observations = np.arange(0, ends[-1], max(ends[-1] // MAX_SAMPLED_ROWS, 1))
    entries = order[ends.searchsorted(observations, "right")]
    rows, mean, residuals = held_out.rows[entries], held_out.predicted[entries], residuals[entries]
    if not np.isfinite(residuals).all():
        return ()
    x = dataset.matrix.extract_dense_columns(rows=rows)
    clusters = observations if dataset.groups is None else dataset.clusters[rows]
    spreads = [fit_spread(x, mean, residuals, None, clusters)]
    if dataset.precisions is not None:
        weighted = fit_spread(x, mean, residuals, dataset.precisions[rows], clusters)
        spreads = [weighted] * bool(weighted.weight_power) + spreads
    counts, part_count = np.ones(len(rows), dtype=np.intp), min(part_count, len(rows) + 1)
    return tuple(
        replace(spread, quantiles=_compute_quantiles(spread.quantiles, counts, part_count))
        for spread in spreads
        if spread.weight_power or len(spread.slopes)
    )


def _predict_test_rows(fit: Fit, dataset: Dataset, split: Split) -> Floats:
    """A held-out row outside a transform's domain is charged the training mean's error."""
    predicted = fit.predict(dataset, split.test)
    if not (is_defined := np.isfinite(predicted)).all():
        train = dataset.select_train(split)
        predicted[~is_defined] = np.average(train.y, weights=train.total_weights)
    return predicted


def compute_mean_error(
    family: Family,
    y: Floats,
    predicted: Floats,
    weights: Floats,
    clusters: Ints,
    copies: Ints | None = None,
) -> tuple[float, float]:
    """Return the family's error and its standard error. A cluster may stand for `copies`."""
    with np.errstate(over="ignore", invalid="ignore"):
        losses, shares = family.compute_prediction_errors(y, predicted), weights / weights.sum()
        mean, clusters = float(shares @ losses), np.unique(clusters, return_inverse=True)[1]
        deviations = np.bincount(clusters, shares * (losses / (mean or 1) - bool(mean)))
        copies = np.ones(len(deviations), dtype=np.intp) if copies is None else copies
        variance = (deviations**2 / copies).sum() * copies.sum() / (copies.sum() - 1 or np.nan)
    return family.summarize_errors(mean, mean * float(np.sqrt(variance)))
