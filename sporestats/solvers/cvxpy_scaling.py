"""Equivalent cvxpy expressions and problems in which the solver sees only values of unit size.

A conic solver's tolerances are partly absolute, and cvxpy adds an auxiliary variable of the size
of each nonlinear atom. Data in very large or small units therefore give wrong solutions.
"""

import copy
from collections.abc import Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.constraints import Equality, Inequality

from sporestats.core.arrays import Floats


def rescale_expression(expression: Any, variable: cp.Variable) -> Any:
    """Return an equal expression whose atoms have unit size where `variable` has unit size."""
    if expression.is_affine():
        return expression
    first, *others = arguments = [rescale_expression(arg, variable) for arg in expression.args]
    name = type(expression).__name__.lower()
    if name == "exp":
        shift = _evaluate(first, variable, np.zeros(variable.size))
        return cp.multiply(np.exp(shift), cp.exp(first - shift))
    if name.startswith("huber") and (threshold := float(expression.M.value)):
        return threshold**2 * cp.huber(first / threshold)
    is_elementwise = isinstance(expression, Elementwise)
    if name.startswith(("power", "quad")):
        degree = float(expression.p.value) if is_elementwise else 2
        scale = _measure_magnitude([first], variable, is_elementwise)
        return cp.multiply(scale**degree, expression.copy([first / scale, *others]))
    if name.startswith("pnorm") or (expression.is_pwl() and not isinstance(expression, AffAtom)):
        scale = _measure_magnitude(arguments, variable, is_elementwise)
        return cp.multiply(scale, expression.copy([arg / scale for arg in arguments]))
    return expression.copy(arguments)


def rescale_constraint(constraint: Any, variable: cp.Variable) -> cp.Constraint:
    """Return an equivalent constraint whose violation is relative to the size of its terms."""
    if not isinstance(constraint, Equality | Inequality):
        scale = _measure_magnitude(constraint.args, variable, is_elementwise=False)
        return constraint.copy([argument / scale for argument in constraint.args])
    difference = rescale_expression(constraint.expr, variable)
    difference = difference / _measure_magnitude([difference], variable, is_elementwise=True)
    return difference == 0 if isinstance(constraint, Equality) else difference <= 0


class RescaledProblem(cp.Problem):
    """Minimises `scale` times the objective of `normalized`, which is what `solve` passes on.

    The variable `output` equals `definition`, and is computed after the solver has run.
    """

    def __init__(
        self, normalized: cp.Problem, scale: float, output: cp.Variable, definition: cp.Expression
    ) -> None:
        objective = cp.Minimize(scale * normalized.objective.expr)
        super().__init__(objective, [*normalized.constraints, output == definition])
        self._scaling = normalized, scale, output, definition

    def solve(self, *args: Any, **options: Any) -> Any:
        """The default solver is Clarabel, since OSQP stops at a tolerance of 1e-5."""
        normalized, scale, output, definition = self._scaling
        if not args and not {"solver", "solver_path", "method"} & set(options):
            options["solver"] = cp.CLARABEL
        normalized.solve(*args, **options)
        solution = copy.copy(normalized.solution)
        solution.primal_vars = {**solution.primal_vars, output.id: definition.value}
        solution.dual_vars = {key: scale * dual for key, dual in solution.dual_vars.items()}
        self.unpack(solution)
        return self.value

    @property
    def solver_stats(self) -> Any:
        return self._scaling[0].solver_stats


def _measure_magnitude(
    expressions: Sequence[Any], variable: cp.Variable, is_elementwise: bool
) -> Any:
    """Return the largest absolute value at a few fixed points of unit size; 1 in place of 0."""
    point, magnitude = np.random.default_rng(0).uniform(1, 2, variable.size), np.zeros(())
    for expression in expressions:
        for values in point, -point:
            size = np.nan_to_num(np.abs(_evaluate(expression, variable, values)), posinf=0.0)
            magnitude = np.maximum(magnitude, size if is_elementwise else size.max())
    return np.where(magnitude > 0, magnitude, 1.0)


def _evaluate(expression: Any, variable: cp.Variable, values: Floats) -> Floats:
    """Evaluate with `variable` at `values`, and any other variable at zero."""
    for each in expression.variables():
        each.value = values if each is variable else each.project(np.zeros(each.shape))
    with np.errstate(all="ignore"):
        return np.asarray(expression.value)
