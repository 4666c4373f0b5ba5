"""The cross-validation driver that every method tunes with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Family
from sporestats.core.folds import Folds
from sporestats.core.parallel import Workers
from sporestats.solvers.outliers import find_predictor_outliers

# Limit on the ratio of a score's standard error to its value under normal noise. Ten folds of
# normal noise exceed it about 2% of the time.
_MAX_STD_ERR_RATIO = 1.5
# Limit on the one-sided p-value at which the folds' paired differences rule out a candidate.
_PAIRED_TEST_LEVEL = 0.025

FoldEvaluator = Callable[[Split, Any], tuple[Floats, Any]]
"""Takes a split and the state that its last call on that split returned, at first None.

Returns `score_fold` for each candidate that it has not scored yet, and a state to resume from.
It may be called again from the state None, on a split with fewer test rows.
"""


class TuningResult(NamedTuple):
    """The selected candidate's index, and each candidate's mean test deviance."""

    selected: int
    scores: Floats
    std_errs: Floats


def score_fold(family: Family, y: Floats, linear: Floats, weights: Floats) -> Floats:
    """Return the mean deviance of each row of `linear`, which includes any offset."""
    with np.errstate(all="ignore"):
        return family.compute_deviance(y, family.predict_response(linear)) @ weights / weights.sum()


def select_candidate(
    dataset: Dataset,
    splits: Sequence[Split],
    evaluate_fold: FoldEvaluator,
    workers: Workers | None,
    *,
    rule: str = "cv",
    complexity: Ints | Floats | None = None,
    extend: Callable[[TuningResult], FoldEvaluator | None] | None = None,
    final_states: list[Any] | None = None,
) -> TuningResult:
    """Score candidates on every split, and select one by the `rule` "cv" or "cv1se".

    Candidates are ordered from the simplest, unless `complexity` ranks them; infinite
    complexity excludes one. `extend` may return an evaluator for further candidates. Without
    `workers` the folds run in this thread, for fits too small to repay dispatching them.
    Each split's last state is appended to `final_states`.

    If the folds disagree far more than normal noise explains, predictor outliers are removed from
    the test rows. Extrapolation to one such row would otherwise decide the selection.
    """
    count = min(dataset.cluster_count, dataset.effective_count)
    runs, is_screened = [_FoldRun(split, np.zeros(0), None) for split in splits], False
    evaluators: list[FoldEvaluator] = []
    evaluator: FoldEvaluator | None = evaluate_fold
    while evaluator:
        evaluators.append(evaluator)
        runs = _run_folds([evaluator], runs, workers)
        scores, std_errs, limits = _pool_folds(dataset, runs, count)
        is_unstable = (std_errs > 2 * limits) | (np.isinf(scores) & np.isfinite(limits))
        if not is_screened and is_unstable.any():
            is_screened = True
            runs = _exclude_outliers(find_predictor_outliers(dataset), runs, evaluators, workers)
            scores, std_errs, limits = _pool_folds(dataset, runs, count)
        # A few extreme responses inflate every candidate's standard error alike, and say nothing
        # about the differences between candidates.
        margins = np.fmin(std_errs, limits) * (rule == "cv1se")
        result = TuningResult(_select_simplest(runs, scores, margins, complexity), scores, std_errs)
        evaluator = extend(result) if extend else None
    if final_states is not None:
        final_states.extend(run.state for run in runs)
    return result


class _FoldRun(NamedTuple):
    split: Split
    losses: Floats
    state: Any


def _run_folds(
    evaluators: list[FoldEvaluator], runs: list[_FoldRun], workers: Workers | None
) -> list[_FoldRun]:
    task = partial(_run_fold, evaluators)
    return workers.map(task, runs, "Tuning") if workers else list(map(task, runs))


def _run_fold(evaluators: list[FoldEvaluator], run: _FoldRun) -> _FoldRun:
    for evaluate_fold in evaluators:
        losses, state = evaluate_fold(run.split, run.state)
        run = _FoldRun(run.split, np.append(run.losses, losses), state)
    return run


def _exclude_outliers(
    is_outlier: Flags,
    runs: list[_FoldRun],
    evaluators: list[FoldEvaluator],
    workers: Workers | None,
) -> list[_FoldRun]:
    """Score each fold that tests an outlier again without it, or drop it if no row is left."""
    unchanged, pending = [], []
    for run in runs:
        split, is_retained = run.split, ~is_outlier[run.split.test]
        if is_retained.all():
            unchanged.append(run)
        elif is_retained.any():
            counts = None if split.test_frequencies is None else split.test_frequencies[is_retained]
            split = split._replace(test=split.test[is_retained], test_frequencies=counts)
            pending.append(_FoldRun(split, np.zeros(0), None))
    return unchanged + (_run_folds(evaluators, pending, workers) if pending else []) or runs


def _pool_folds(
    dataset: Dataset, runs: list[_FoldRun], count: float
) -> tuple[Floats, Floats, Floats]:
    """Return mean losses, their standard errors, and the limits that normal noise implies.

    The mean square of `count` normal errors has the relative standard error `sqrt(2 / count)`.
    The median of the folds estimates it without the folds that hold extreme rows.
    """
    losses = np.array([run.losses for run in runs])
    shares = np.array([dataset.compute_test_weights(run.split).sum() for run in runs])
    shares = shares / shares.sum()
    with np.errstate(all="ignore"):
        scores = np.nan_to_num(shares @ losses, nan=np.inf, posinf=np.inf)
        variances = shares @ (losses / scores - 1) ** 2 / max(len(runs) - 1, 1)
        std_errs = np.nan_to_num(scores * np.sqrt(variances))
        # The median of very small folds is biased low, so they are merged to the default count.
        if len(runs) > (step := Folds.count):
            losses = np.array([losses[start::step].mean(axis=0) for start in range(step)])
        return scores, std_errs, _MAX_STD_ERR_RATIO * np.median(losses, axis=0) * (2 / count) ** 0.5


def _select_simplest(
    runs: list[_FoldRun], scores: Floats, margins: Floats, complexity: Ints | Floats | None
) -> int:
    """Return the simplest candidate whose score is within the best one's margin.

    A weak but certain effect can lower the score by less than that margin. So if the simplest of
    all candidates qualifies, those that are significantly worse fold by fold are ruled out.
    """
    order = np.arange(len(scores))
    if complexity is not None:
        order = np.lexsort((scores, complexity))[: max(np.isfinite(complexity).sum(), 1)]
    best = order[scores[order].argmin()]
    # Candidates whose scores differ only by rounding error are tied, and the simplest wins.
    limit, margin = scores[best] * (1 + 1e-9), margins[best]
    if scores[order[0]] <= limit + margin and len(runs) > 1:
        with np.errstate(all="ignore"):
            differences = np.array([run.losses[order] - run.losses[best] for run in runs])
            std_errs = differences.std(axis=0, ddof=1) / len(runs) ** 0.5
        margin = np.fmin(margin, -stdtrit(len(runs) - 1, _PAIRED_TEST_LEVEL) * std_errs)
    return int(order[np.argmax(scores[order] <= limit + margin)])
