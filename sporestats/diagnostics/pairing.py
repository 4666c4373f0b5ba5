"""Ratios between the levels of a factor, from settings that were measured at every level.

Under relative error, each setting of a benchmark has a misfit of its own that repeats do not
average away. The settings are therefore the units of a paired test, and no model is needed.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sporestats.core.arrays import Floats, Ints, compute_weighted_median, encode_rows
from sporestats.design import Design
from sporestats.diagnostics.inference import Tests

# Limit below which the pairs leave under two degrees of freedom.
_MIN_PAIRS = 3


def compare_pairs(design: Design, name: str, levels: list[Any], used: list[str]) -> Tests | None:
    """Test the mean log ratio of medians, of each level to the first; None if few rows pair up.

    Pairs that share a group, or a setting of the `used` variables, count as one unit.
    """
    dataset, others = design.dataset, [n for n in design.specification.all_variables if n != name]
    if (blocks := _encode_settings(design, others)).max() + 1 > len(dataset) / len(levels) * 2:
        return None
    # If the fit uses no other variable, nothing says which settings share their misfit.
    shared = [other for other in others if other in used] or others
    clusters = _encode_settings(design, shared)
    if dataset.groups is not None:
        clusters = _merge_clusters(clusters, dataset.clusters)
    values = np.log(dataset.y) - (0 if dataset.offset is None else dataset.offset)
    codes = pd.Index(levels).get_indexer(design.build_frame([name])[name])
    medians = np.full((blocks.max() + 1, len(levels)), np.nan)
    for (block, code), rows in pd.Series(values).groupby([blocks, codes]).indices.items():
        medians[block, code] = compute_weighted_median(values[rows], dataset.row_counts[rows])
    clusters, figures = clusters[np.unique(blocks, return_index=True)[1]], []
    for column in medians.T[1:]:
        is_paired = np.isfinite(ratios := column - medians[:, 0])
        units = np.unique(clusters[is_paired], return_inverse=True)[1]
        is_measured = np.isfinite(column) | np.isfinite(medians[:, 0])
        if units.max(initial=0) + 1 < _MIN_PAIRS or 2 * is_paired.sum() < is_measured.sum():
            return None
        figures.append(_test_mean(np.bincount(units, ratios[is_paired]) / np.bincount(units)))
    return Tests(*np.transpose(figures)[:, None])


def _test_mean(values: Floats) -> tuple[float, float, float, float]:
    return values.mean(), values.std(ddof=1) / np.sqrt(len(values)), len(values) - 1, 1


def _encode_settings(design: Design, variables: list[str]) -> Ints:
    columns = (design.build_frame([name])[name].array for name in variables)
    return encode_rows(columns) if variables else np.zeros(len(design.dataset), dtype=np.intp)


def _merge_clusters(first: Ints, second: Ints) -> Ints:
    """Return the finest clusters that split no cluster of either coding."""
    second = second + first.max() + 1
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(second.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][first]
