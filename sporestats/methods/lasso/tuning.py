"""The values of alpha that a lasso tries, and their scores."""

from dataclasses import replace
from functools import partial, reduce
from operator import and_

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.criteria import compute_information_criterion
from sporestats.core.dataset import Split
from sporestats.core.parallel import Workers
from sporestats.methods.lasso.objective import Instance
from sporestats.solvers.lasso.limits import RANK_TOLERANCE, ROUNDING_ERROR, SEARCH_TOLERANCE
from sporestats.solvers.lasso.path import LassoPath, concatenate_paths
from sporestats.solvers.lasso.problem import Fold, GramProblem
from sporestats.solvers.tuning import FoldEvaluator, TuningResult, select_candidate

# Limit on the length of the default grid, as in glmnet.
GRID_SIZE = 100
# Limit, in standard errors above its minimum, beyond which generalised CV rules out an alpha.
_MAX_GCV_STD_ERRS = 4


def build_grid(instance: Instance) -> Floats:
    """Return alphas from the least that selects nothing down three decades, or two for wide data.

    The grid is empty if the unpenalised terms leave nothing to explain.
    """
    problem, penalty = instance.problem, instance.penalty
    largest = penalty.compute_max_alpha(problem.compute_null_gradient(penalty))
    rounding_error = RANK_TOLERANCE * penalty.compute_max_alpha(problem.empty_gradient)
    if largest <= rounding_error or not problem.null_deviance:
        return np.zeros(0)
    # A ridge starts a thousand times higher than a lasso, and needs a longer range.
    decades = 2 + _is_tall(instance) + 2 * (penalty.l1_weight < 0.01)
    return largest * (1 + 1e-8) * np.logspace(0, -decades, GRID_SIZE)


def _is_tall(instance: Instance) -> bool:
    is_included = instance.penalty.expand_blocks(~instance.penalty.is_excluded)
    return instance.dataset.observation_count > int(is_included.sum())


class PathSearch:
    """A path that is extended while its end has the best score and that score still improves."""

    def __init__(self, instance: Instance, grid: Floats) -> None:
        self.instance, penalty, ratio = instance, instance.penalty, grid[1] / grid[0]
        # Below this ratio to the largest alpha, a Gram matrix no longer distinguishes the fits.
        min_ratio = ROUNDING_ERROR**0.5 * max(penalty.l1_weight, 1e-3)
        self._alphas = grid[0] * ratio ** np.arange(np.log(min_ratio) / np.log(ratio))
        self._decade, size = round(-1 / np.log10(ratio)), len(grid)
        if _is_tall(instance):
            # A column that others almost span enters late, after a range without any change.
            size += len(self._alphas) if isinstance(instance.problem, GramProblem) else self._decade
        path = instance.problem.solve_path(self._alphas[:size], penalty, tolerance=SEARCH_TOLERANCE)
        self.path = path[: max(self._count_useful(path, len(grid)), self._decade)]
        if instance.objective.constraints is not None:
            # cvxpy is slow, so it gets every third alpha.
            self._alphas, self._decade = self._alphas[::3], self._decade // 3
            self.path = instance.solve_path(self._alphas[self._alphas >= self.path.alphas[-1]])
        self.index, self.table = 0, dict[str, Floats]()

    def select_by_folds(self, splits: list[Split], workers: Workers, rule: str) -> None:
        def extend(result: TuningResult) -> FoldEvaluator | None:
            alphas = self._extend_path(result.scores, 0.005 * result.scores.min())
            return partial(_evaluate_fold, instance, alphas) if len(alphas) else None

        instance = self.instance
        is_slow = instance.problem.is_large or instance.objective.constraints is not None
        evaluate = partial(_evaluate_fold, instance, self.path.alphas)
        states: list[LassoPath] = []
        result = select_candidate(
            instance.dataset, splits, evaluate, workers if is_slow else None,
            rule=rule, extend=extend, final_states=states,
        )  # fmt: skip
        status = reduce(and_, (state.status for state in states), self.path.status)
        self.path = replace(self.path, status=status)
        self.index = result.selected
        self.table = {"score": result.scores, "std_err": result.std_errs}

    def select_by_criterion(self, name: str) -> None:
        while len(self._extend_path(scores := self._compute_criterion(name), 0.5)):
            pass
        self.index, self.table = int(scores.argmin()), {"score": scores}

    def _compute_criterion(self, name: str) -> Floats:
        instance, path, dataset = self.instance, self.path, self.instance.dataset
        n, weight = dataset.effective_count, dataset.total_weights.sum() / dataset.design_effect
        deviances = np.maximum(path.deviances, ROUNDING_ERROR * instance.problem.null_deviance)
        deviances *= n if instance.family.has_scale else weight
        misfit = instance.family.compute_misfit(deviances, n)
        df = instance.compute_degrees_of_freedom(path)
        # AICc's small-sample correction. Without it, a fit that interpolates always scores best.
        dof = n - df - instance.problem.specification.intercept - 1
        df = np.divide(df * n, dof, out=np.full(len(df), np.inf), where=dof > 0)
        local = instance.penalty.select_columns(path.columns)
        norms = local.compute_norms(path.coefficients)
        sizes = np.count_nonzero(norms * local.is_penalized, axis=1)
        candidate_count = instance.penalty.is_penalized.sum()
        return compute_information_criterion(name, misfit, df, n, sizes, candidate_count)

    def _extend_path(self, scores: Floats, min_improvement: float) -> Floats:
        """Add a decade of alphas if the scores still fall at the end; return those added."""
        size, decade = len(self.path), self._decade
        alphas = self._alphas[size : size + decade]
        is_falling = scores[-1 - decade // 3] > scores.min() + min_improvement
        if not (len(alphas) and is_falling and scores.argmin() >= size - 1 - decade // 10):
            return alphas[:0]
        extension = self.instance.solve_path(alphas, start=self.path, tolerance=SEARCH_TOLERANCE)
        self.path = concatenate_paths([self.path, extension])
        return alphas

    def _count_useful(self, path: LassoPath, grid_size: int) -> int:
        """Return the length without an end that repeats the unpenalised fit, or that overfits."""
        n, penalty = self.instance.dataset.observation_count, self.instance.penalty
        sizes = np.count_nonzero(path.coefficients, axis=1)
        is_unpenalized = path.deviances <= path.deviances[-1] * (1 + 0.01 * (sizes[-1] + 1) / n)
        gcv = path.deviances / np.maximum(1 - sizes / n, 0.05) ** 2
        count = min(max(grid_size, gcv.argmin() + self._decade), is_unpenalized.argmax() + 1)
        # With a ridge or blocks, the number of coefficients overstates the degrees of freedom.
        if penalty.l1_weight == 1 and penalty.sizes is None:
            is_plausible = gcv <= gcv.min() * (1 + _MAX_GCV_STD_ERRS * (2 / n) ** 0.5)
            count = min(count, len(path) - is_plausible[::-1].argmax())
        return int(count)


def _evaluate_fold(
    parent: Instance, alphas: Floats, split: Split, start: LassoPath | None
) -> tuple[Floats, LassoPath]:
    """Return the test deviance at each alpha, and the last solution with the fold's status."""
    fold, dataset = Fold(parent.problem, parent.dataset, split), parent.dataset
    if parent.objective.constraints is not None:
        dataset = dataset.select_train(split)
    instance = Instance(parent.objective, dataset, parent.family, fold.problem)
    path = instance.solve_path(alphas, start=start, tolerance=100 * SEARCH_TOLERANCE, certify=False)
    if start and not start.converged:
        path = replace(path, status=start.status)
    return fold.score_path(path), path.copy_last()
