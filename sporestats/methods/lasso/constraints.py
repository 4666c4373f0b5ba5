"""A user's function of named coefficients, as cvxpy constraints."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.index import index, special_index

from sporestats.core.errors import OptionError
from sporestats.design import Design
from sporestats.solvers.lasso.cvxpy_problem import Constraints

_EXAMPLE = "as in lambda b: [b['x1'] >= 0]"


def build_constraints(function: Any, design: Design) -> Constraints:
    """Call `function` once, so that the fit can be pickled and no later change affects it."""
    if not callable(function):
        raise OptionError(f"constraints must be a function of the coefficients, {_EXAMPLE}.")
    params = cp.Variable(len(design.layout.parameter_names), name="params")
    result = function(_Coefficients(params, design))
    items = list(result) if isinstance(result, Iterable) else [result]
    for item in items:
        if not (isinstance(item, cp.Constraint) and item.is_dcp()):
            raise OptionError(
                f"constraints must return convex cvxpy constraints, {_EXAMPLE}, not {item}."
            )
        if isinstance(item, cp.FiniteSet) or cp.Problem(cp.Minimize(0), [item]).is_mixed_integer():
            raise OptionError(
                f"constraints must be convex, and {item} is a mixed-integer constraint. Fit each "
                "allowed value under an equality constraint, and compare the objectives."
            )
    bounds = [bound for item in items for bound in _find_bounds(item, params)]
    return Constraints(params, items, bounds, design.dataset.observation_count)


def _find_bounds(constraint: Any, params: cp.Variable) -> Iterator[tuple[int, float]]:
    """Yield the index and the constant of each comparison of a parameter with a constant."""
    if isinstance(constraint, cp.constraints.Inequality | cp.constraints.Equality):
        for side, other in constraint.args, constraint.args[::-1]:
            is_params = isinstance(side, index | special_index) and side.args[0] is params
            if is_params and other.is_constant():
                yield from np.broadcast(side.numeric([np.arange(params.size)]), other.value)


class _Coefficients(Mapping[str, Any]):
    """Each parameter by name. A term of several columns, or a list of names, gives a vector."""

    def __init__(self, params: cp.Variable, design: Design) -> None:
        self._params, self._design = params, design
        self._indices = {name: j for j, name in enumerate(design.layout.parameter_names)}

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return self._params[[j for each in name for j in self._get_indices(each)]]
        indices = self._get_indices(name)
        return self._params[indices[0] if len(indices) == 1 else indices]

    def _get_indices(self, name: Any) -> list[int]:
        if str(name) in self._indices:
            return [self._indices[str(name)]]
        layout, term = self._design.layout, self._design.get_term_index(name, "constraints")
        return list(range(*(layout.term_starts[term : term + 2] + layout.intercept)))

    def __contains__(self, name: object) -> bool:
        return name in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)
