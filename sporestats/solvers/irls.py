"""Iteratively reweighted least squares: the one loop that minimises a family's deviance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.procedure import Status
from sporestats.solvers.least_squares import solve_least_squares

Result = TypeVar("Result")

# Limit on scoring steps. A non-canonical link converges linearly, and can need over a hundred.
MAX_SCORING_STEPS = 300
# Limit on step halvings: after these, a step changes nothing beyond the ninth digit.
_MAX_HALVINGS = 30
# Tolerance on the Newton decrement relative to the deviance, just above rounding error.
SCORING_TOLERANCE = 1e-13


@dataclass(frozen=True, eq=False)
class Loss:
    """`Σ weights × deviance(y, mean(clip(linear, *bounds) + offset))`."""

    family: Family
    y: Floats
    weights: Floats
    offset: Floats | None = None
    bounds: tuple[float, float] | None = None

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, family: Family, bounds: tuple[float, float] | None = None
    ) -> "Loss":
        # Only an identity link can leave the mean's domain. Under another, clipping would flatten
        # the loss and stall the line search.
        bounds = bounds if family.link == "identity" else None
        return cls(family, dataset.y, dataset.total_weights, dataset.offset, bounds)

    def build_initial_iterate(self) -> "Iterate":
        """Return a linear predictor near the response, which has no coefficients."""
        linear = self.family.apply_link(self.family.compute_initial_mean(self.y, self.weights))
        return Iterate(self, None, linear if self.offset is None else linear - self.offset)


class _UnlockedCache(cached_property[Result]):
    """`cached_property` without Python 3.11's lock, which slows small fits and blocks threads."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value


class Iterate:
    """Coefficients and their linear predictor without the offset. Derived values are lazy.

    `coefficients` is None for a starting point that the model cannot necessarily reach.
    """

    def __init__(self, loss: Loss, coefficients: Floats | None, linear: Floats) -> None:
        self.loss, self._coefficients, self.linear = loss, coefficients, linear
        self.is_feasible = coefficients is not None

    @property
    def coefficients(self) -> Floats:
        assert self._coefficients is not None
        return self._coefficients

    @_UnlockedCache
    def _clipped_linear(self) -> Floats:
        return self.linear if self.loss.bounds is None else np.clip(self.linear, *self.loss.bounds)

    @_UnlockedCache
    def mean(self) -> Floats:
        linear, offset = self._clipped_linear, self.loss.offset
        return self.loss.family.predict_response(linear if offset is None else linear + offset)

    @_UnlockedCache
    def deviance(self) -> float:
        """The weighted total; infinite outside the family's domain."""
        with np.errstate(all="ignore"):
            total = self.loss.weights @ self.loss.family.compute_deviance(self.loss.y, self.mean)
        return np.inf if np.isnan(total) else max(float(total), 0.0)

    @_UnlockedCache
    def working_weights(self) -> Floats:
        """The weights of the next least-squares step, the rows' own weights included."""
        return self.loss.weights * self.loss.family.compute_working_weights(self.loss.y, self.mean)

    @_UnlockedCache
    def working_response(self) -> Floats:
        """The response of the next least-squares step, without the offset."""
        residuals = self.loss.family.compute_working_residuals(self.loss.y, self.mean)
        return self._clipped_linear + residuals

    @_UnlockedCache
    def scores(self) -> Floats:
        """The negated gradient of half the deviance in `linear`."""
        return self.loss.weights * self.loss.family.compute_score_residuals(self.loss.y, self.mean)

    def estimate_curvatures(self, step: float) -> Floats:
        """Return each row's observed curvature by a forward difference; zero if `step` is."""
        return (self.scores - Iterate(self.loss, None, self.linear + step).scores) / (step or 1)


class ScoringResult(NamedTuple):
    solution: Iterate
    status: Status


def minimize_loss(
    start: Iterate,
    solve_step: Callable[[Iterate], tuple[Floats, Floats]],
    compute_penalty: Callable[[Iterate], float] | None = None,
    *,
    tolerance: float = SCORING_TOLERANCE,
    is_optimal: Callable[[Iterate], bool] | None = None,
    trusted_step: float = 0.0,
) -> ScoringResult:
    """Minimise the deviance plus `compute_penalty` by scoring steps with a line search.

    Parameters
    ----------
    solve_step : returns the coefficients and linear predictor that minimise the iterate's
        working least-squares problem plus the penalty.
    is_optimal : a stopping rule, in place of `tolerance` on the Newton decrement.
    trusted_step : a step that changes no linear predictor by more is taken without a test.
    """
    current, loss = start, start.loss
    for _ in range(MAX_SCORING_STEPS):
        if is_optimal and is_optimal(current):
            return ScoringResult(current, Status.CONVERGED)
        target, decrement = Iterate(loss, *solve_step(current)), np.inf
        if not is_optimal:
            is_exact = loss.family.is_least_squares
            decrement = 0.0 if is_exact else _measure_step(current, target, tolerance)
            if decrement <= tolerance:
                return ScoringResult(target, Status.CONVERGED)
        accepted = search_line(current, target, compute_penalty, trusted_step)
        if accepted is None:
            # Close to the minimum, rounding error in the deviance hides the decrease.
            is_close = decrement <= tolerance**0.5
            status = Status.CONVERGED if is_close else Status.LINE_SEARCH_FAILED
            return ScoringResult(current, status)
        current = accepted
    return ScoringResult(current, Status.ITERATION_LIMIT)


def _measure_step(current: Iterate, target: Iterate, tolerance: float) -> float:
    """Return the Newton decrement relative to the deviance, which has a floor for exact fits."""
    weights, loss = current.working_weights, current.loss
    floor = loss.weights.mean()
    if loss.family.has_scale:
        floor = SCORING_TOLERANCE * (weights @ current.working_response**2) or 1.0
    with np.errstate(all="ignore"):
        change = target._clipped_linear - current._clipped_linear
        decrement = float(weights @ change**2 / (current.deviance + floor))
    # Under separation the weights vanish, and even a step that ruins the fit measures little.
    if decrement <= tolerance and current.is_feasible:
        rise = (target.deviance - current.deviance) / (current.deviance + floor)
        return np.inf if rise > tolerance**0.25 else decrement
    return decrement


def search_line(
    current: Iterate,
    target: Iterate,
    compute_penalty: Callable[[Iterate], float] | None,
    trusted_step: float = 0.0,
) -> Iterate | None:
    """Halve the step to `target` until the objective falls; return None if it never does."""
    if not current.is_feasible:
        return target
    distance = np.abs(target.linear - current.linear).max() if trusted_step else np.inf
    if distance <= trusted_step:
        return target
    compute_penalty = compute_penalty or (lambda _: 0.0)
    objective = current.deviance + compute_penalty(current)
    for _ in range(_MAX_HALVINGS):
        if distance <= trusted_step or target.deviance + compute_penalty(target) < objective:
            return target
        coefficients = (target.coefficients + current.coefficients) / 2
        target = Iterate(current.loss, coefficients, (target.linear + current.linear) / 2)
        distance /= 2
    return None


def fit_unpenalized(
    values: Floats, loss: Loss, intercept: bool, start: Floats | None = None
) -> ScoringResult:
    """Maximise the likelihood on the columns `values`. The coefficients start with the intercept.

    A column that earlier ones span gets a coefficient of zero.
    """

    def predict(coefficients: Floats) -> tuple[Floats, Floats]:
        return coefficients, values @ coefficients[1:] + coefficients[0]

    def solve_step(current: Iterate) -> tuple[Floats, Floats]:
        response, weights = current.working_response, current.working_weights
        if next(step_numbers) > MAX_SCORING_STEPS // 10:
            # Scoring is slow if the expected curvature far exceeds the observed, as for an outlier.
            step = 1e-6 * np.abs(current.linear).mean()
            curvatures = current.estimate_curvatures(step)
            weights = np.maximum(curvatures, weights / MAX_SCORING_STEPS)
            response = current.linear + current.scores / weights
        return predict(np.append(*solve_least_squares(values, response, weights, intercept)))

    initial, step_numbers = loss.build_initial_iterate(), count()
    if loss.family.is_least_squares:
        return minimize_loss(initial, solve_step)
    starts = [solve_step(initial) if start is None else predict(start)]
    if intercept:
        level = loss.family.apply_link(np.array(loss.family.fit_null_model(loss.y, loss.weights)))
        level = level - (0.0 if loss.offset is None else loss.offset.mean())
        starts.append(predict(np.append(level, np.zeros(values.shape[1]))))
    # The gradient vanishes in a clipped row, so a start without any is preferred.
    low = -np.inf if loss.bounds is None else loss.bounds[0]
    iterates = (Iterate(loss, *point) for point in starts)
    best = min(iterates, key=lambda point: (point.linear.min() <= low, point.deviance))
    return minimize_loss(best, solve_step)


def fit_with_nuisance(
    dataset: Dataset,
    family: Family,
    fit_family: Callable[[Family], Result],
    predict_mean: Callable[[Result], Floats],
    tolerance: float = SCORING_TOLERANCE**0.5,
) -> tuple[Result, Status]:
    """Alternate `fit_family` and `family.estimate_parameters`, such as Huber's threshold.

    A family without nuisance parameters is fitted once. Iteration ends when re-estimating them
    changes the deviance by at most the share `tolerance`, or returns to an earlier value.
    """
    y, counts = dataset.y, dataset.row_counts.astype(float)
    if not family.has_nuisance_parameters:
        return fit_family(family), Status.CONVERGED
    family = family.estimate_parameters(y, family.compute_initial_mean(y, counts), counts)
    earlier: list[Family] = []
    for _ in range(MAX_SCORING_STEPS):
        mean = predict_mean(result := fit_family(family))
        earlier.append(family)
        family = family.estimate_parameters(y, mean, counts)
        *previous, latest = (counts @ each.compute_deviance(y, mean) for each in (*earlier, family))
        if (np.abs(np.subtract(previous, latest)) <= tolerance * latest).any():
            return result, Status.CONVERGED
    return result, Status.ITERATION_LIMIT


def build_working_dataset(dataset: Dataset, iterate: Iterate) -> Dataset:
    """Return the least-squares problem, without an offset, of a scoring step from `iterate`."""
    if iterate.loss.family.is_least_squares:
        offset = dataset.offset
        return dataset if offset is None else replace(dataset, y=dataset.y - offset, offset=None)
    precisions = iterate.working_weights / dataset.row_counts
    return replace(dataset, y=iterate.working_response, precisions=precisions, offset=None)


def build_initial_working_dataset(dataset: Dataset, family: Family) -> Dataset:
    """Return the least-squares problem of the first scoring step."""
    initial = Loss.from_dataset(dataset, family).build_initial_iterate()
    return build_working_dataset(dataset, initial)
