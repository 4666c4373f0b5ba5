"""How much each variable, and each pair of variables, changes the predictions when shuffled."""

from itertools import combinations

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.procedure import Fit
from sporestats.design import Design
from sporestats.diagnostics.counterfactuals import Rows
from sporestats.diagnostics.limits import MAX_SAMPLED_ROWS, RANK_TOLERANCE


class _Shuffler:
    """Linear predictions on a sample of the rows, with some variables taken from other rows."""

    def __init__(self, design: Design, fit: Fit, seed: int) -> None:
        drawn = _draw_rows(design.dataset, fit, MAX_SAMPLED_ROWS, np.random.default_rng(seed))
        self.rows, self.predictor = Rows(design, fit.predictor.columns, *drawn), fit.predictor

    def predict_shuffled(self, shifts: dict[str, int]) -> Floats:
        """The rows are in random order already, so a rotation by each shift shuffles them."""
        order = np.arange(len(self.rows.inputs))
        changes = {n: self.rows.get_values(n)[np.roll(order, shift)] for n, shift in shifts.items()}
        return self.predictor.predict_linear(self.rows.build_inputs(changes))

    def average_squares(self, changes: Floats) -> float:
        weights = self.rows.weights * np.roll(self.rows.weights, 1)
        if not (is_finite := np.isfinite(changes)).any():
            return 0
        return float(np.average(changes[is_finite] ** 2, weights=weights[is_finite]))


def _draw_rows(
    dataset: Dataset, fit: Fit, count: int, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return rows in random order, and the weights by which they stand for the whole dataset.

    Half are drawn by how unusual their predictions are, so a rare, large effect is not missed.
    """
    weights = dataset.normalized_weights
    linear = fit.predictor.predict_linear(dataset.x[:, fit.predictor.columns])
    distance = np.abs(linear - np.average(linear, weights=weights))
    squares = (distance / (distance.max() or 1)) ** 2
    oversampling = 1 + squares / (np.average(squares, weights=weights) or 1)
    order = np.argsort(linear, kind="stable")
    ends = np.cumsum((weights * oversampling)[order])
    rows = order[np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count)]
    rows = rng.permutation(rows)
    return rows, 1 / oversampling[rows]


def compute_importance(design: Design, fit: Fit, seed: int) -> dict[str, float]:
    """Return shares of the mean squared change in the linear predictor when each is shuffled."""
    shuffler = _Shuffler(design, fit, seed)
    base = shuffler.predict_shuffled({})
    changes = {
        name: shuffler.average_squares(shuffler.predict_shuffled({name: 1}) - base)
        for name in design.specification.get_variables(fit.predictor.columns)
    }
    total = sum(changes.values()) or 1
    return {name: change / total for name, change in changes.items()}


def rank_interactions(
    design: Design, fit: Fit, variables: list[str], seed: int
) -> list[tuple[str, str]]:
    """Return the pairs whose effects on the linear predictor do not add, strongest first."""
    shuffler = _Shuffler(design, fit, seed)
    base, shifts = shuffler.predict_shuffled({}), {n: j + 1 for j, n in enumerate(variables)}
    changes = {name: shuffler.predict_shuffled({name: shifts[name]}) - base for name in variables}
    strengths = {}
    for a, b in combinations(variables, 2):
        joint = shuffler.predict_shuffled({a: shifts[a], b: shifts[b]}) - base
        strength = shuffler.average_squares(joint - changes[a] - changes[b])
        if strength > RANK_TOLERANCE * shuffler.average_squares(joint):
            strengths[a, b] = strength
    return sorted(strengths, key=strengths.__getitem__, reverse=True)
