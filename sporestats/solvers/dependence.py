"""How much information clustered rows and replicates hold.

Rows of one cluster share a random effect. For replicates, which are rows with equal predictors,
that effect is the model's lack of fit. With G clusters, n observations and the ratio F of the
residual mean squares between and within clusters, the effective count is `G + (n - G) / F`.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import fdtrc

from sporestats.core.arrays import Floats, Ints, encode_rows
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.solvers.irls import Loss, build_working_dataset, fit_unpenalized

# Limit: fewer clusters cannot be split into folds or halves that estimate anything.
MIN_CLUSTERS_TO_SPLIT = 10
# Limit: a smaller grid has too few settings to separate curvature from random lack of fit.
_MIN_GRID_SIZE = 30
# Tolerance: repeats that cannot lower the effective count by this share are ignored.
_NEGLIGIBLE_REPEAT_SHARE = 0.1
# The level of the lack-of-fit test, which is how often independent rows are resampled as clusters.
_LACK_OF_FIT_LEVEL = 0.01


class VarianceComponents(NamedTuple):
    """The design effect, and the p-value of the F test that clusters share no effect."""

    design_effect: float = 1.0
    pvalue: float = 1.0


def find_clusters(dataset: Dataset) -> Ints | None:
    """Return the codes of the groups, or else of the replicates; None if few rows share any."""
    codes = dataset.settings if dataset.groups is None else dataset.clusters
    repeat_share = 1 - (codes.max() + 1) / dataset.observation_count
    return codes if repeat_share > _NEGLIGIBLE_REPEAT_SHARE else None


def stratify_by_fixed_effects(dataset: Dataset, layout: Layout) -> Dataset:
    """Set `strata` to a kept factor nested in `groups`: a held-out group's effect is unknown."""
    if dataset.groups is None:
        return dataset
    for term in np.flatnonzero(layout.kept & layout.is_factor):
        columns = dataset.matrix.extract_dense_columns(slice(*layout.term_starts[term : term + 2]))
        levels = encode_rows(columns.T)
        if encode_rows([levels, dataset.groups]).max() == levels.max():
            return replace(dataset, strata=levels)
    return dataset


def model_dependence(dataset: Dataset, layout: Layout, family: Family) -> Dataset:
    """Return the dataset with the design effect of the linear model on all columns.

    Replicates are dependent only if their settings are a sample of the possible ones, and their
    lack of fit is significant. They then become `groups`, for tuning and sample splitting, unless
    they fill a grid, where a held-out setting would leave a gap that no new row has.
    """
    dataset = stratify_by_fixed_effects(dataset, layout)
    clusters, is_grid = find_clusters(dataset), False
    if clusters is not None and dataset.groups is None:
        is_grid = _fills_grid(dataset, layout)
        clusters = clusters if _are_settings_sampled(dataset, layout, family, is_grid) else None
    if clusters is None and dataset.times is None:
        return dataset
    cluster_count = len(dataset) // 2 if clusters is None else clusters.max() + 1
    columns = np.arange(dataset.matrix.shape[1])
    if len(columns) >= (cluster_count if dataset.groups is None else len(dataset) / 2):
        # So many columns fit any response. One term that does so alone is a factor of the settings.
        widest = np.diff(layout.term_starts).argmax()
        columns = np.flatnonzero(layout.term_of_column == widest)
    values = dataset.matrix.extract_dense_columns(columns)
    bounds = family.compute_linear_bounds(dataset.y)
    fit = fit_unpenalized(values, Loss.from_dataset(dataset, family, bounds), True).solution
    working = build_working_dataset(dataset, fit)
    residuals = working.y - fit.linear
    serial_effect = _estimate_serial_effect(working, residuals)
    if clusters is None:
        return replace(dataset, design_effect=serial_effect)
    cluster_effect, pvalue = estimate_components(working, clusters, values, residuals)
    if dataset.groups is None and pvalue >= _LACK_OF_FIT_LEVEL:
        return replace(dataset, design_effect=serial_effect)
    is_splittable = not is_grid and cluster_count >= MIN_CLUSTERS_TO_SPLIT
    groups = clusters if dataset.groups is None and is_splittable else dataset.groups
    return replace(dataset, groups=groups, design_effect=max(cluster_effect, serial_effect))


def _estimate_serial_effect(working: Dataset, residuals: Floats) -> float:
    """Return the mean inflation of a slope's variance, if noise and predictors are AR(1) series."""
    if working.times is None:
        return 1.0
    order = np.lexsort([working.times] + [working.groups] * (working.groups is not None))
    series = np.column_stack([residuals, working.x])[order]
    series = (series - series.mean(axis=0)) / np.where(np.ptp(series, 0), np.ptp(series, 0), 1)
    # Copies of a row are adjacent, and add only to the sums of squares and of products.
    squares = working.row_counts[order] @ series**2
    products = squares - (series**2).sum(axis=0) + (series[1:] * series[:-1]).sum(axis=0)
    correlations = products / np.where(squares, squares, 1)
    joint = np.maximum(correlations[0] * correlations[1:], 0)
    limit = max(working.observation_count / MIN_CLUSTERS_TO_SPLIT, 1)
    return float(min(np.mean((1 + joint) / (1 - joint)), limit))


def estimate_components(
    working: Dataset, clusters: Ints, values: Floats, residuals: Floats
) -> VarianceComponents:
    """Analyse the variance of the `residuals` of `working.y` on `values` and an intercept."""
    weights, count = working.total_weights, working.observation_count
    totals = np.bincount(clusters, weights)
    means = np.bincount(clusters, weights * residuals) / totals
    between, within = totals @ means**2, weights @ (residuals - means[clusters]) ** 2

    # The fit's degrees of freedom are divided by how much of each direction lies between clusters.
    scaled = (values - weights @ values / weights.sum()) * np.sqrt(weights)[:, None]
    scaled /= np.maximum(np.abs(scaled).max(axis=0), np.finfo(float).tiny)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled.T @ scaled)
    is_estimable = eigenvalues > 1e-12 * eigenvalues.max(initial=0)
    entries = np.sqrt(weights / totals[clusters]), (clusters, np.arange(len(clusters)))
    projected = sparse.csr_array(entries) @ scaled @ eigenvectors[:, is_estimable]
    between_rank = ((projected**2).sum(axis=0) / eigenvalues[is_estimable]).sum()
    between_dof = len(totals) - 1 - between_rank
    within_dof = count - len(totals) - (is_estimable.sum() - between_rank)
    if min(between_dof, within_dof) < 0.5 or not between > 1e-20 * (weights @ working.y**2):
        return VarianceComponents()
    inverse_ratio = max((within / within_dof) / (between / between_dof), 1e-300)
    effective_count = len(totals) + (count - len(totals)) * min(inverse_ratio, 1.0)
    pvalue = fdtrc(between_dof, within_dof, 1 / inverse_ratio)
    return VarianceComponents(float(count / effective_count), float(pvalue))


def _are_settings_sampled(dataset: Dataset, layout: Layout, family: Family, is_grid: bool) -> bool:
    """Whether new rows can have other settings, and there are enough to estimate their variance.

    A full grid of factors and flags is the whole population: its lack of fit is an interaction.
    Under relative loss, as for timings, each size deviates from any law however few there are.
    """
    setting_count = dataset.settings.max() + 1
    if not is_grid and setting_count >= MIN_CLUSTERS_TO_SPLIT:
        return True
    is_numeric = (np.diff(layout.term_starts) == 1)[layout.term_of_column]
    columns = dataset.matrix.extract_dense_columns(np.flatnonzero(is_numeric)).T
    is_large = setting_count >= _MIN_GRID_SIZE or family.loss_name == "relative"
    return is_large and any(len(np.unique(c)) > 2 for c in columns)


def _fills_grid(dataset: Dataset, layout: Layout) -> bool:
    """Whether the settings are at least half of all combinations of the terms' values."""
    limit, combination_count = 2 * (dataset.settings.max() + 1), 1
    for start, stop in zip(layout.term_starts, layout.term_starts[1:], strict=False):
        columns = dataset.matrix.extract_dense_columns(slice(start, stop))
        if (combination_count := combination_count * (encode_rows(columns.T).max() + 1)) > limit:
            return False
    return True
