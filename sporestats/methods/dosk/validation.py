"""Cross-validation of the penalties that are not given, one penalty at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Split
from sporestats.core.folds import Folds
from sporestats.core.procedure import Table
from sporestats.methods.dosk.coefficients import TUNING_TOLERANCE
from sporestats.methods.dosk.descent import minimize_objective
from sporestats.methods.dosk.objective import Penalties, Point
from sporestats.methods.dosk.scaling import ScaledProblem
from sporestats.methods.dosk.sketches import ROUNDING_TOLERANCE
from sporestats.methods.dosk.sketching import MAX_SMALL_ROWS, Sketching
from sporestats.methods.dosk.subsamples import draw_subsample
from sporestats.solvers.tuning import score_fold, select_candidate

# Prior: plausible multiples of the pilot's penalties, from the simplest fit to the richest.
_MULTIPLES = {
    "row_penalty": (300, 100, 30, 10, 3, 1, 0.1),
    "ridge_penalty": (10, 3, 1, 0.3, 0.1),
    "variable_penalty": (10, 3, 1, 0.3, 0.1, 0.02),
}


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The kernel, γ, the starting weights and the penalties' scales are those of `pilot`."""

    scaled: ScaledProblem
    pilot: Point
    sketching: Sketching
    folds: Folds

    def tune_penalties(self, given: Mapping[str, float], rule: str) -> tuple[Penalties, Table]:
        pilot, dataset, unit = self.pilot, self.scaled.dataset, self.scaled.scale**2
        loss = pilot.value - float(pilot.objective.weight_penalties @ pilot.weights)
        variable_penalty = max(loss, ROUNDING_TOLERANCE) / max(float(pilot.weights.sum()), 1)
        best = pilot.objective.penalties._replace(**{"variable_penalty": variable_penalty, **given})
        splits = self.folds.split(dataset)
        records: list[tuple[float, ...]] = []
        for name, multiples in _MULTIPLES.items():
            if name in given or not splits:
                continue
            values = dict.fromkeys(multiple * getattr(best, name) for multiple in multiples)
            candidates = [best._replace(**{name: value}) for value in values]
            evaluate_fold = partial(self._evaluate_fold, candidates)
            result = select_candidate(dataset, splits, evaluate_fold, self.folds.workers, rule=rule)
            best = candidates[result.selected]
            columns = candidates, unit * result.scores, unit * result.std_errs
            records += np.column_stack(columns).tolist()
        names = (*Penalties._fields, "score", "std_err")
        return best, dict(zip(names, np.transpose(records), strict=False))

    def _evaluate_fold(
        self, candidates: list[Penalties], split: Split, state: None
    ) -> tuple[Floats, None]:
        scaled, pilot, rng = self.scaled, self.pilot, np.random.default_rng(self.folds.seed)
        family, kernel = pilot.objective.data.family, pilot.objective.kernel
        merged = scaled.merge_subset(scaled.dataset.select_train(split), split.train)
        train = replace(merged, family=family, clusters=None)
        train = draw_subsample(train, MAX_SMALL_ROWS // 2, rng)
        basis = self.sketching.build_basis(train, pilot.problem.parameters, rng)
        test, test_rows = scaled.dataset.select_test(split), scaled.codes[split.test]
        losses, weights = np.empty(len(candidates)), pilot.weights
        for index, penalties in enumerate(candidates):
            # The best penalty falls as 1 / n, so a subsample gets a larger one.
            penalties = Penalties(*np.multiply(penalties, len(merged) / len(train)))
            objective = replace(pilot.objective, data=train, basis=basis, penalties=penalties)
            point = minimize_objective(objective, weights, TUNING_TOLERANCE).point
            weights = np.where(point.weights > 0, point.weights, pilot.weights)
            used = point.alpha != 0
            inputs = point.problem.parameters.scale_inputs(scaled.data, test_rows)
            linear = kernel.multiply_matrix(inputs, point.problem.inputs[used], point.alpha[used])
            linear += point.solution.coefficients[0] + (0 if test.offset is None else test.offset)
            losses[index] = score_fold(family, test.y, linear, test.total_weights)
        return losses, state
