"""Train and test splits that keep dependent rows together and classes in proportion."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Any

import numpy as np

from sporestats.core.arrays import Ints
from sporestats.core.dataset import Dataset, Split
from sporestats.core.errors import SporestatsError
from sporestats.core.parallel import Workers

# Limit on the observations that are permuted one by one, which takes 16 bytes each.
_MAX_PERMUTED_OBSERVATIONS = 10_000_000


@dataclass(frozen=True)
class Folds:
    """How to split a dataset. Its own `fold_roles` take precedence over `count`."""

    count: int = 10
    seed: int = 0
    stratified: bool = False
    workers: Workers = Workers()

    def split(self, dataset: Dataset) -> list[Split]:
        """Return no splits for a single cluster. Only user-defined folds may overlap.

        Rows with `times` are split into consecutive blocks, and `strata` override `groups`.
        """
        if dataset.fold_roles is not None and (splits := build_splits(dataset.fold_roles)):
            return splits
        if dataset.strata is not None:
            dataset = replace(dataset, groups=None)
        if (blocks := assign_time_blocks(dataset, self.count)) is not None:
            return build_splits(build_roles_from_labels(blocks))
        return self._partition(dataset, self.count, np.random.default_rng(self.seed))

    def split_halves(self, dataset: Dataset, count: int) -> list[Split]:
        """Return random halves in complementary pairs. A larger `count` extends a smaller one."""
        # Both the number of blocks and their length grow with the number of observations.
        blocks = assign_time_blocks(dataset, isqrt(dataset.observation_count))
        dataset = replace(dataset, groups=dataset.groups if blocks is None else blocks, strata=None)
        generators = (np.random.default_rng([self.seed, k + 1]) for k in range((count + 1) // 2))
        return [s for rng in generators for s in self._partition(dataset, 2, rng)[::-1]][:count]

    def _partition(self, dataset: Dataset, count: int, rng: np.random.Generator) -> list[Split]:
        frequencies = dataset.frequencies
        if frequencies is None or dataset.groups is not None:
            folds = self._assign_folds(dataset, count, rng)[dataset.clusters]
            return build_splits((np.arange(folds.max() + 1)[:, None] == folds).view(np.int8).T)
        if dataset.observation_count > _MAX_PERMUTED_OBSERVATIONS:
            test_counts = rng.multinomial(frequencies, np.full(count, 1 / count)).T
        else:
            rows = np.repeat(np.arange(len(dataset)), frequencies)
            folds = self._assign_folds(dataset, count, rng)
            test_counts = np.array([np.bincount(rows, folds == k) for k in range(folds.max() + 1)])
        splits = []
        for counts in test_counts.astype(np.intp):
            train, test = np.flatnonzero(frequencies - counts), np.flatnonzero(counts)
            splits.append(Split(train, test, (frequencies - counts)[train], counts[test]))
        return [split for split in splits if len(split.train) and len(split.test)]

    def _assign_folds(self, dataset: Dataset, count: int, rng: np.random.Generator) -> Ints:
        """Assign shuffled clusters round-robin to `count` folds, and return each one's fold.

        The only observation of a stratum cannot be predicted. It gets -1, and is never held out.
        """
        order = rng.permutation(dataset.cluster_count)
        folds, counts = np.full_like(order, -1), dataset.row_counts
        if self.stratified:
            clusters = dataset.clusters
            if dataset.groups is None:
                means = np.repeat(dataset.y, counts)
            else:
                means = np.bincount(clusters, counts * dataset.y) / np.bincount(clusters, counts)
            order = order[np.argsort(means[order], kind="stable")]
        if dataset.strata is not None:
            strata = np.repeat(dataset.strata, counts)
            order = order[np.bincount(strata)[strata[order]] > 1]
            order = order[np.argsort(strata[order], kind="stable")]
        folds[order] = np.arange(len(order)) % count
        return folds


def assign_time_blocks(dataset: Dataset, count: int) -> Ints | None:
    """Return each row's index among at most `count` consecutive blocks of about equal size.

    Tied rows and groups stay together. There are no blocks without `times`, or if most groups
    start at the same time as another, as the units of a panel do.
    """
    if (times := dataset.times) is None:
        return None
    if dataset.groups is not None:
        starts = np.full(dataset.cluster_count, times.max())
        np.minimum.at(starts, dataset.clusters, times)
        if 2 * len(np.unique(starts)) <= len(starts):
            return None
        times = starts[dataset.clusters]
    sizes = np.bincount(times, dataset.row_counts)
    midpoints = (np.cumsum(sizes) - sizes / 2) / dataset.observation_count
    blocks = np.unique((midpoints[times] * count).astype(np.intp), return_inverse=True)[1]
    return blocks if blocks.any() else None


def build_splits(roles: Ints) -> list[Split]:
    """Return the folds with rows on both sides. A role is 0 to train, 1 to test or -1."""
    splits = (Split(np.flatnonzero(fold == 0), np.flatnonzero(fold == 1)) for fold in roles.T)
    return [split for split in splits if len(split.train) and len(split.test)]


def build_roles_from_labels(labels: Ints) -> Ints:
    return (np.unique(labels)[:, None] == labels).view(np.int8).T


def build_roles_from_splitter(splitter: Any, dataset: Dataset) -> Ints:
    """Call a scikit-learn splitter once, since it may not be valid for a subset of the rows."""
    clusters = dataset.clusters
    if hasattr(splitter, "split"):
        # scikit-learn warns when a splitter is given groups that it does not use.
        groups = clusters if "Group" in type(splitter).__name__ else None
        splitter = splitter.split(dataset.x, dataset.y, groups)
    folds = []
    for train, test in (map(np.asarray, pair) for pair in splitter):
        if np.append(train, test).max(initial=0) >= len(dataset):
            raise SporestatsError(
                f"The cv splitter names rows beyond the {len(dataset):,} in use. Pass fold labels, "
                "which are matched to the rows before any is dropped."
            )
        folds.append(roles := np.full(len(dataset), -1, dtype=np.int8))
        roles[train[~np.isin(clusters[train], clusters[test])]] = 0
        roles[test] = 1
    if not build_splits(table := np.transpose(folds)):
        raise SporestatsError("The cv splitter leaves no group wholly out of its training rows.")
    return table
