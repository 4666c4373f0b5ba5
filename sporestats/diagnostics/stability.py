"""How often each variable is selected from half of the rows, and what substitutes for it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.procedure import Fit
from sporestats.design import DesignSpecification
from sporestats.diagnostics.limits import TINY, sample_rows


@dataclass(frozen=True, eq=False)
class Stability:
    """The variables that were ever selected, most frequent first, out of `candidate_count`."""

    resample_count: int
    candidate_count: int
    variables: tuple[str, ...]
    frequency: Floats
    stand_ins: dict[str, tuple[str, ...]]

    def compute_false_selection_bound(self, threshold: Floats) -> Floats:
        """Return Meinshausen and Bühlmann's bound on false selections at or above a frequency.

        It needs a threshold above one half, and noise variables that are exchangeable.
        """
        margin = np.where(threshold > 0.5, 2 * threshold - 1, np.nan)
        bound = self.frequency.sum() ** 2 / (margin * max(self.candidate_count, 1))
        return np.minimum(bound, self.frequency.sum() / np.maximum(threshold, 0.5))


def measure_stability(
    dataset: Dataset, specification: DesignSpecification, fit: Fit, refits: Sequence[Fit]
) -> Stability:
    """A variable's stand-ins share over half its variance, and tend to be selected without it."""
    used = [each.predictor.columns for each in (fit, *refits)]
    ever_used = np.unique(np.concatenate(used))
    indices = specification.group_by_variable(ever_used)
    columns_of = {name: ever_used[own] for name, own in indices.items()}
    selected = [set(specification.get_variables(columns.tolist())) for columns in used]
    names = sorted(columns_of, key=lambda name: -sum(name in each for each in selected[1:]))
    selections = np.array([[name in each for name in names] for each in selected], dtype=float)
    x = _standardize(dataset.x[sample_rows(dataset)])
    indicators, stand_ins = _standardize(selections), {}
    for j in np.flatnonzero(selections[0]).tolist():
        z_scores = np.sqrt(len(used)) * indicators[:, j] @ indicators
        own = x[:, columns_of[names[j]]]
        rivals = [names[k] for k in np.argsort(z_scores, kind="stable") if z_scores[k] < -2]
        if similar := [r for r in rivals if np.square(own.T @ x[:, columns_of[r]]).max() > 0.5]:
            stand_ins[names[j]] = tuple(similar)
    # A constant column cannot be selected, and copies, whose projections are equal, count once.
    distinct = np.unique(np.abs(np.sin(np.arange(len(x))) @ x).round(10), return_index=True)[1]
    distinct = distinct[np.ptp(x, axis=0)[distinct] > 0]
    candidate_count = len({*specification.get_variables(distinct), *names})
    return Stability(len(refits), candidate_count, tuple(names), selections[1:].mean(0), stand_ins)


def _standardize(values: Floats) -> Floats:
    centered = values - values.mean(axis=0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), np.sqrt(TINY))
