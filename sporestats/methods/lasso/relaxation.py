"""The relaxed lasso: one penalty selects the terms, and a smaller one shrinks their coefficients.

At the penalty of least cross-validated error, the lasso on a subset of that fit's terms is the
projection of the fit onto them (exactly, if no sign changes). Twice the increase in the objective
is the distance between the two, so it estimates the added test error without any further folds.
"""

from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Flags
from sporestats.methods.lasso.objective import Instance
from sporestats.methods.lasso.tuning import PathSearch
from sporestats.solvers.irls import Iterate, Loss
from sporestats.solvers.lasso.limits import SEARCH_TOLERANCE
from sporestats.solvers.lasso.path import LassoPath

# Prior: the cost of a coefficient, in standard errors of the test error. That falls as 1 / √n,
# so with more rows it admits weaker effects, and yet fewer that are only noise.
_COEFFICIENT_COST = 0.07
# Limit on the distance in those standard errors, which many weak terms would otherwise exceed.
_MAX_DISTANCE = 0.5
# Limit on the ratio of two consecutive sizes that are compared, so that long paths stay cheap.
_MAX_SIZE_RATIO = 0.9


def restrict_to_support(instance: Instance, path: LassoPath) -> Instance:
    """Return the instance without the penalised terms that the path's last solution omits."""
    penalty, slopes = instance.penalty, path.slopes[-1]
    is_used: Flags = path.expand_columns(slopes, instance.dataset.matrix.shape[1]) != 0
    is_included = (penalty.sum_blocks(is_used) > 0) | (penalty.factors == 0)
    factors = np.where(is_included, penalty.factors, np.inf)
    objective = replace(instance.objective, factors=factors, adaptive=False)
    return Instance(objective, instance.dataset, instance.family, instance.problem)


def select_reference(search: PathSearch) -> int:
    """Return the index of the best score, after a search by the one-standard-error rule.

    The best score of pure noise is often not the empty model's. So if that rule gives the empty
    model, it stays unless the gain would pay for one coefficient, chosen among all terms.
    """
    scores, instance = search.table["score"], search.instance
    best = int(scores.argmin())
    if search.index > 0:
        return best
    count = min(instance.dataset.cluster_count, instance.dataset.effective_count)
    dispersion = _estimate_dispersion(instance, search.path[: best + 1], scores[best])
    min_gain = dispersion * np.log(count * instance.penalty.is_penalized.sum()) / count
    return best if scores[0] - scores[best] > min_gain else 0


def select_short_support(instance: Instance, path: LassoPath, test_error: float) -> float:
    """Return the alpha whose terms best trade their number against the distance to the last fit.

    `test_error` is that fit's mean test deviance.
    """
    dataset, sizes = instance.dataset, np.count_nonzero(path.slopes, axis=1)
    std_err = _estimate_dispersion(instance, path, test_error) * np.sqrt(
        2 / dataset.effective_count
    )
    best_index, best_score, max_size, min_objective = len(path) - 1, np.inf, np.inf, np.nan
    for index in reversed(range(len(path))):
        if sizes[index] >= max_size:
            continue
        start, max_size = path[index : index + 1], _MAX_SIZE_RATIO * sizes[index]
        objective = (
            restrict_to_support(instance, start)
            .solve_path(path.alphas[-1:], start=start, tolerance=SEARCH_TOLERANCE)
            .objectives[0]
        )
        min_objective = np.fmin(min_objective, objective)
        distance = 2 * (objective - min_objective)
        if distance > min(_MAX_DISTANCE * std_err, best_score):
            break
        if (score := distance + _COEFFICIENT_COST * std_err * sizes[index]) < best_score:
            best_index, best_score = index, score
    return float(path.alphas[best_index])


def _estimate_dispersion(instance: Instance, path: LassoPath, test_error: float) -> float:
    """Return the last fit's ratio of squared scores to curvature, raised by its optimism.

    For least squares that is `test_error`. Under Huber's loss, an outlier cannot inflate it.
    """
    if instance.family.is_least_squares:
        return test_error
    loss = Loss.from_dataset(instance.dataset, instance.family)
    fit = Iterate(loss, None, path.predict_linear(instance.dataset.matrix))
    dispersion = (fit.scores**2 / loss.weights).sum() / fit.working_weights.sum()
    return float(dispersion * test_error * loss.weights.sum() / (fit.deviance or np.inf))
