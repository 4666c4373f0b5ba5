"""What the other columns say about a variable: a sparse regression, and draws given them."""

from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.diagnostics.limits import RANK_TOLERANCE, TINY

# Limit on the columns whose nonlinear terms are candidates, the most related first.
_MAX_EXPANDED_COLUMNS = 12
# Limit on the cosines of a column's rank, which follow up to three periods over its range.
_COSINE_COUNT = 6
# Limit on the selected features, and on their share of the rows.
_MAX_FEATURE_COUNT, _MAX_FEATURE_SHARE = 30, 0.1


def standardize_columns(values: Floats) -> Floats:
    """Return centred columns of unit length, or zeros for a constant one."""
    centered = values - values[0]
    centered /= np.abs(centered).max(axis=0, initial=TINY)
    centered -= centered.mean(axis=0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), TINY)


def select_features(features: Floats, targets: Floats) -> tuple[Ints, Floats]:
    """Return the standardised `features` that forward selection by EBIC takes, and the residuals.

    `targets` are centred.
    """
    (row_count, feature_count), selected = features.shape, list[int]()
    residuals, features = targets.copy(), features.copy()
    price = np.log(row_count) * targets.shape[1] ** 0.5 + np.log(max(feature_count, 1))
    floor = RANK_TOLERANCE * np.sum(targets**2)
    while len(selected) < min(_MAX_FEATURE_COUNT, _MAX_FEATURE_SHARE * row_count, feature_count):
        squares, total = np.einsum("ij,ij->j", features, features), np.sum(residuals**2)
        gains = ((residuals.T @ features) ** 2).sum(axis=0) / np.maximum(squares, RANK_TOLERANCE)
        best = int(gains.argmax())
        if total <= floor or gains[best] <= -total * np.expm1(
            -price / row_count / targets.shape[1]
        ):
            break
        direction = features[:, best] / np.sqrt(squares[best])
        residuals -= np.outer(direction, direction @ residuals)
        features -= np.outer(direction, direction @ features)
        selected.append(best)
    return np.array(selected, dtype=np.intp), residuals


class ConditionalModel(NamedTuple):
    """A variable's columns given the others: `controls` predict them, as `means`.

    `donors` holds, for each row, other rows with about the same means.
    """

    controls: Floats
    means: Floats
    donors: Ints
    values: Floats

    @classmethod
    def from_columns(
        cls, values: Floats, others: Floats, is_relevant: np.ndarray, settings: Ints,
        donor_count: int, rng: np.random.Generator,
    ) -> "ConditionalModel":  # fmt: skip
        """Expand the `others` that are relevant first. Rows of equal `settings` are one donor."""
        from scipy.spatial import KDTree

        targets, others = standardize_columns(values), standardize_columns(others)
        relatedness = np.abs(targets.T @ others).max(axis=0) + is_relevant
        leading = others[:, np.argsort(-relatedness, kind="stable")[:_MAX_EXPANDED_COLUMNS]]
        features = np.hstack([others, standardize_columns(_expand_columns(leading))])
        selected, residuals = select_features(features, targets)
        means = targets - residuals
        # The jitter breaks ties at random.
        points = means + rng.normal(scale=RANK_TOLERANCE**0.5 / len(means), size=means.shape)
        pool = np.unique(settings, return_index=True)[1]
        if len(selected):
            ranks = 1 + np.arange(1, donor_count + 1).clip(max=len(pool) - 1)
            donors = rng.permuted(pool[KDTree(points[pool]).query(points, ranks)[1]], axis=1)
        else:
            donors = rng.integers(len(values), size=(len(values), donor_count))
        scales = np.linalg.norm(values - values.mean(axis=0), axis=0)
        is_flag = ((values == values.min(axis=0)) | (values == values.max(axis=0))).all(axis=0)
        return cls(features[:, selected], means * scales * ~is_flag, donors, values)

    def draw_values(self, rows: Ints) -> Floats:
        """Return each donor's values, moved to the row's own means, by row, donor and column."""
        donors = self.donors[rows]
        return self.values[donors] - self.means[donors] + self.means[rows, None]


def _expand_columns(columns: Floats) -> Floats:
    """Return all products of two columns, and cosines of each one's rank."""
    first, second = np.triu_indices(columns.shape[1])
    ranks = [np.searchsorted(np.sort(column), column) + 0.5 for column in columns.T]
    angles = np.multiply.outer(np.arange(1, _COSINE_COUNT + 1) * np.pi / len(columns), ranks)
    cosines = np.cos(angles).reshape(-1, len(columns)).T
    return np.hstack([columns[:, first] * columns[:, second], cosines])
