"""The lasso as a cvxpy problem: its definition, and the solver that accepts constraints."""

import copy
import warnings
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
from scipy import sparse

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.errors import LimitError, SporestatsError
from sporestats.core.procedure import Status
from sporestats.solvers.cvxpy_scaling import RescaledProblem, rescale_constraint, rescale_expression
from sporestats.solvers.irls import Iterate
from sporestats.solvers.lasso.column_problem import ColumnProblem
from sporestats.solvers.lasso.fisher_scoring import Solutions, measure_curvature
from sporestats.solvers.lasso.limits import FINAL_TOLERANCE
from sporestats.solvers.lasso.path import LassoPath, concatenate_paths
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.lasso.scaling import LassoSpecification
from sporestats.solvers.least_squares import compute_r_factor

# Limit on the matrix entries passed to cvxpy, which needs about 100 bytes for each.
MAX_CVXPY_VALUES = 20_000_000
# Tolerance on a solution in scaled units, a little above what an interior-point method reaches.
_SOLUTION_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class Constraints:
    """cvxpy constraints on `params`: the intercept if there is one, then each column's slope.

    `bounds` are the parameter indices and values of those that compare a parameter with a
    constant. `observation_count` is that of the dataset that they were written for.
    """

    params: cp.Variable
    items: list[cp.Constraint]
    bounds: list[tuple[int, float]]
    observation_count: int


class CvxpyLassoProblem:
    """`Σ weight × deviance / 2 + penalty`, as a problem that compiles once for every `alpha`.

    The solver's variables are the constant and the coefficients, as differences from the null
    model in units of order 1. Excluded columns are left out.
    """

    def __init__(
        self, dataset: Dataset, specification: LassoSpecification, penalty: Penalty,
        constraints: Constraints | None = None,
    ) -> None:  # fmt: skip
        self._problem = problem = ColumnProblem(dataset, specification)
        self._columns = np.flatnonzero(penalty.expand_blocks(~penalty.is_excluded))
        self._penalty, family = penalty.select_blocks(~penalty.is_excluded), specification.family
        n, k = len(dataset), len(self._columns)
        if (value_count := (min(n, k) if family.is_least_squares else n) * k) > MAX_CVXPY_VALUES:
            raise LimitError(
                f"cvxpy would be given {value_count:,} values, and the limit is "
                f"{MAX_CVXPY_VALUES:,}. Use fewer columns, or solver='auto' without constraints."
            )
        self._design = problem.columns.build_design(self._columns)[:]
        norms = np.sqrt(problem.loss.weights @ self._design**2)
        curvature, self._unit = measure_curvature(problem.null_fit), 1.0
        if family.link == "identity":
            self._unit = np.sqrt(problem.null_deviance / curvature) or 1.0
        self._scale = max(problem.null_deviance, self._unit**2 * curvature)
        self._is_zero, self._steps = norms == 0, self._unit / np.where(norms > 0, norms, 1.0)
        self._scaled = cp.Variable(k + 1, name="scaled")
        self._alpha = cp.Parameter(nonneg=True, name="alpha")
        self._objective = cp.Minimize(self._build_loss() + self._alpha * self._build_penalty())
        self._constraints = [self._scaled[self._is_zero] == 0] if self._is_zero.any() else []
        self._bounds = constraints.bounds if constraints else []
        self._link: cp.Constraint | None = None
        if constraints is not None:
            self._add_constraints(constraints)

    def build_problem(self, alpha: float) -> cp.Problem:
        """Return the problem in the data's units. It needs `constraints`, which may be empty."""
        self._alpha.value, params = alpha, cp.Variable(self._params.size, name="params")
        normalized = cp.Problem(self._objective, self._constraints)
        return RescaledProblem(normalized, self._scale, params, self._params)

    def solve_path(self, alphas: Floats) -> LassoPath:
        problem = cp.Problem(self._objective, self._constraints)
        return concatenate_paths([self._solve_alpha(problem, alpha) for alpha in alphas])

    def _build_loss(self) -> cp.Expression:
        loss, design = self._problem.loss, self._design * self._steps
        base = self._problem.null_fit.linear + (0.0 if loss.offset is None else loss.offset)
        if loss.family.is_least_squares:
            rows = np.column_stack([design, loss.y - base])
            rows *= np.sqrt(loss.weights / self._scale)[:, None]
            if len(rows) > rows.shape[1]:
                rows = compute_r_factor(rows[block] for block in iterate_row_blocks(*rows.shape))
            linear = rows[:, :-1] @ self._scaled
            return cp.sum(loss.family.build_cvxpy_deviance(rows[:, -1], linear)) / 2
        deviances = loss.family.build_cvxpy_deviance(loss.y, design @ self._scaled + base)
        return loss.weights / (2 * self._scale) @ rescale_expression(deviances, self._scaled)

    def _build_penalty(self) -> cp.Expression:
        """Return the penalty at `alpha=1`. A block of several columns has equal steps."""
        penalty, total = self._penalty, cp.Constant(0.0)
        sizes, steps = np.diff(penalty.starts), self._steps[penalty.starts[:-1]]
        for size in np.unique(sizes[penalty.l1 > 0]):
            blocks = np.flatnonzero((sizes == size) & (penalty.l1 > 0))
            members = cp.vstack([self._scaled[penalty.starts[blocks] + i] for i in range(size)])
            norms = cp.abs(members[0]) if size == 1 else cp.norm(members, 2, axis=0)
            total += (penalty.l1 * steps / self._scale)[blocks] @ norms
        if penalty.l2.any():
            weights = penalty.expand_blocks(penalty.l2 * steps**2 / self._scale)
            total += weights @ self._scaled[:-1] ** 2 / 2
        return total

    def _add_constraints(self, constraints: Constraints) -> None:
        """Link a variable of unit-sized parameters to the solver's, and constrain it."""
        problem, intercept = self._problem, int(self._problem.specification.intercept)
        scaling, p = problem.scaling.select_columns(self._columns), problem.columns.matrix.shape[1]
        slopes = sparse.eye_array(p, format="csc")[:, self._columns] @ scaling.build_matrix()
        first_row = np.append(-problem.scaling.centers @ slopes, 1.0)
        mapping = sparse.vstack([first_row[None], sparse.hstack([slopes, np.zeros((p, 1))])])
        mapping = (mapping @ sparse.diags_array(self._steps)).tocsr()[1 - intercept :]
        norms = np.sqrt((mapping**2).sum(axis=1))
        self._units = np.where(norms > 0, norms, self._unit)
        self._origin = np.append(problem.null_fit.coefficients, np.zeros(p))[1 - intercept :]
        # A column that is constant in a subset of the rows must not make its fit infeasible.
        self._is_linked = np.ones(len(norms), dtype=bool)
        if problem.observation_count < constraints.observation_count:
            self._is_linked[intercept:] = problem.scaling.multipliers > 0
            self._is_linked[intercept + self._columns] = norms[intercept + self._columns] > 0
        self._mapping = (sparse.diags_array(1 / self._units) @ mapping).tocsr()[self._is_linked]
        self._unit_params = variable = cp.Variable(len(norms), name="scaled_params")
        self._params = self._origin + cp.multiply(self._units, variable)
        self._link = self._mapping @ self._scaled == variable[self._is_linked]
        # A deep copy has new variables, which no other thread or unpickled problem shares.
        copied = copy.deepcopy(constraints)
        items = (item.tree_copy({id(copied.params): self._params}) for item in copied.items)
        self._items = [rescale_constraint(item, variable) for item in items]
        self._constraints += [self._link, *self._items]

    def _solve_alpha(self, problem: cp.Problem, alpha: float) -> LassoPath:
        self._alpha.value = alpha
        _run_clarabel(problem, alpha)
        solution = np.where(self._is_zero, 0.0, np.asarray(self._scaled.value) * self._steps)
        solution[-1] += self._problem.null_fit.coefficients[0]
        multipliers = np.zeros(len(solution))
        if self._link is not None:
            multipliers = self._scale * (self._link.dual_value @ self._mapping) / self._steps
            multipliers[self._is_zero] = 0.0
        # Set each block to zero if that is optimal with the others fixed.
        point, penalty = Iterate(self._problem.loss, None, self._design @ solution), self._penalty
        curvatures = point.working_weights @ self._design**2
        gradient = point.scores @ self._design - multipliers + curvatures * solution
        errors = penalty.compute_norms((_SOLUTION_TOLERANCE / 100 * curvatures * self._steps)[:-1])
        is_zero = penalty.compute_norms(gradient[:-1]) <= alpha * penalty.l1 + errors
        rounded = np.where(np.append(penalty.expand_blocks(is_zero), False), 0.0, solution)
        for candidate in rounded, solution:
            path = self._build_path(alpha, candidate, multipliers)
            if self._link is None or self._enforce_constraints(path):
                return path
        raise SporestatsError(
            f"cvxpy's solution at alpha={alpha:g} violates the constraints. Check that they can "
            "all hold, and that their constants are not extreme for the data's units."
        )

    def _build_path(self, alpha: float, solution: Floats, multipliers: Floats) -> LassoPath:
        point = Iterate(self._problem.loss, solution, self._design @ solution)
        gradient = point.scores @ self._design - multipliers
        fields = solution[None, :-1], solution[-1:], gradient[None, :-1], point.linear[None]
        solved, alphas = Solutions(*fields, Status.CONVERGED), np.array([alpha])
        path = self._problem.build_path(alphas, self._columns, self._penalty, solved, certify=True)
        return replace(path, status=Status.from_flag(path.gaps[0] < 100 * _SOLUTION_TOLERANCE))

    def _enforce_constraints(self, path: LassoPath) -> bool:
        """Move parameters that are at a bound exactly onto it; return whether all are feasible."""
        centers, intercept = self._problem.scaling.centers, self._problem.specification.intercept
        values = np.append(path.intercepts, path.expand_columns(path.slopes[0], len(centers)))
        params = values[1 - intercept :]
        for j, bound in self._bounds:
            if abs(change := bound - params[j]) <= _SOLUTION_TOLERANCE * self._units[j]:
                values[0] -= change * centers[j - intercept] * (j >= intercept)
                params[j] = bound
        path.intercepts[0], path.slopes[0] = values[0], values[1 + path.columns]
        scaled, variable = (params - self._origin) / self._units, self._unit_params
        variable.value = np.where(self._is_linked, scaled, np.asarray(variable.value))
        return all(np.max(item.violation()) <= 10 * _SOLUTION_TOLERANCE for item in self._items)


def _run_clarabel(problem: cp.Problem, alpha: float) -> None:
    """The tolerances are often out of reach, so the caller measures a stalled solution's gap."""
    options = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], FINAL_TOLERANCE / 10)
    options |= dict.fromkeys(["reduced_tol_gap_abs", "reduced_tol_gap_rel"], 1e-2)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            problem.solve(cp.CLARABEL, max_step_fraction=0.9, tol_ktratio=1e-9, **options)
        except cp.SolverError as error:
            raise SporestatsError(f"cvxpy failed at alpha={alpha:g}: {error}") from error
    if problem.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise SporestatsError(
            f"cvxpy found the problem {problem.status}. Check that the constraints can all "
            "hold, given that an excluded or constant column has a coefficient of 0."
        )
