"""The double-sparsity objective: its value at the best α for given weights, and its gradient."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.families import Family
from sporestats.core.kernels import Kernel
from sporestats.core.procedure import Status
from sporestats.methods.dosk.coefficients import FIT_TOLERANCE, CoefficientProblem
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.pairs import compute_pair_sums
from sporestats.methods.dosk.sketches import Basis
from sporestats.solvers.irls import Iterate

# Limit below which a kept term's weight may not fall, so that the term stays in the kernel.
MIN_KEPT_WEIGHT = 1e-3


class Penalties(NamedTuple):
    row_penalty: float
    variable_penalty: float
    ridge_penalty: float


@dataclass(frozen=True, eq=False)
class Objective:
    """The mean deviance plus `λ1 ‖α‖₁ + λ2 ‖w‖₁ + λ3 α'K_w α`, for α in the span of `basis`.

    The weight of a kept term is excluded from `‖w‖₁`, and stays above zero.
    """

    data: KernelData
    kernel: Kernel
    gamma: float
    penalties: Penalties
    basis: Basis

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        lower = MIN_KEPT_WEIGHT * self.data.kept
        return lower, np.maximum(self.data.varies, lower)

    @cached_property
    def weight_penalties(self) -> Floats:
        return self.penalties.variable_penalty * ~self.data.kept

    def replace_family(self, family: Family) -> "Objective":
        return replace(self, data=replace(self.data, family=family))

    def replace_penalties(self, **changes: float) -> "Objective":
        return replace(self, penalties=self.penalties._replace(**changes))

    def build_problem(self, weights: Floats) -> CoefficientProblem:
        ridge = self.data.total_weight * self.penalties.ridge_penalty
        rates = self.kernel.compute_rates(self.gamma, weights)
        return CoefficientProblem(self.data, Hyperparameters(self.kernel, rates, ridge), self.basis)

    def solve_coefficients(
        self, weights: Floats, start: "Point | None" = None, tolerance: float = FIT_TOLERANCE
    ) -> "Point":
        """Return the point with these weights and the best coefficients for them."""
        problem, initial = self.build_problem(weights), start.solution if start else None
        result = problem.solve(self.penalties.row_penalty, initial, tolerance)
        return Point(self, weights, problem, *result)

    def build_point(self, weights: Floats, coefficients: Floats) -> "Point":
        problem = self.build_problem(weights)
        return Point(self, weights, problem, problem.build_solution(coefficients))


@dataclass(frozen=True, eq=False)
class Point:
    """Weights and coefficients. `df` is their effective number, if a solver has computed it."""

    objective: Objective
    weights: Floats
    problem: CoefficientProblem
    solution: Iterate
    status: Status = Status.CONVERGED
    df: float | None = None

    @cached_property
    def value(self) -> float:
        objective = self.objective
        penalty = self.problem.compute_penalty(self.solution, objective.penalties.row_penalty)
        penalty += float(objective.weight_penalties @ self.weights)
        return self.solution.deviance / objective.data.total_weight + penalty

    @cached_property
    def alpha(self) -> Floats:
        """α, with an entry for every row."""
        alpha, basis = np.zeros(len(self.objective.data)), self.problem.basis
        alpha[basis.rows] = basis.expand(self.solution.coefficients[1:])
        return alpha

    @cached_property
    def deviance_gradient(self) -> Floats:
        """The gradient of the mean deviance in the linear predictor."""
        return -2 * self.solution.scores / self.objective.data.total_weight

    def compute_jacobian(self, rows: slice = slice(None)) -> Floats:
        """Return the derivative of `Kα` on `rows` in each input's rate."""
        kernel, x, used = self.objective.kernel, self.objective.data.x, np.flatnonzero(self.alpha)
        if not len(used):
            return np.zeros(x[rows].shape)
        inputs, alpha = self.problem.inputs, kernel.slope_factor * self.alpha[used]
        slopes = kernel.compute_matrix_and_slopes(inputs[rows], inputs[used])[1]
        return compute_pair_sums(kernel.pairing, x[rows], x[used], slopes, alpha)

    @cached_property
    def rate_gradient(self) -> Floats:
        """The smooth part's gradient. Unlike that in a squared weight, it is not 0 at 0."""
        slopes = self.deviance_gradient + self.objective.penalties.ridge_penalty * self.alpha
        width = int(np.count_nonzero(self.alpha)) + len(self.weights)
        blocks = iterate_row_blocks(len(slopes), width)
        by_input = np.sum([slopes[rows] @ self.compute_jacobian(rows) for rows in blocks], axis=0)
        return self.objective.data.sum_by_term(by_input)

    @property
    def rate_slopes(self) -> Floats:
        """The derivative of each rate in its weight."""
        power = self.objective.kernel.power
        return self.objective.gamma * power * self.weights ** (power - 1)

    @property
    def gradient(self) -> Floats:
        return self.rate_gradient * self.rate_slopes + self.objective.weight_penalties

    @property
    def stationarity(self) -> float:
        """The longest projected gradient step in a weight, with the objective scaled to 1."""
        target = np.clip(self.weights - self.gradient / (self.value or 1), *self.objective.bounds)
        return float(np.abs(target - self.weights).max(initial=0))


class DescentResult(NamedTuple):
    """`history` is the objective after each iteration."""

    point: Point
    history: list[float]
    status: Status
