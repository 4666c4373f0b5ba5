"""An expression as plain data, and back again without trusting it."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sporestats.core.errors import SporestatsError
from sporestats.design.allowlist import is_numpy_function
from sporestats.design.expressions import Expression
from sporestats.design.limits import MAX_KNOTS
from sporestats.design.syntax import ModuleReference
from sporestats.design.transforms import State, is_builtin


class StoredExpression(NamedTuple):
    """`from_numpy` maps a name to NumPy's attribute, or to "" for NumPy itself."""

    code: str
    variables: Sequence[str]
    label_variables: Sequence[str]
    from_numpy: Mapping[str, str]
    functions: Sequence[str]
    constants: Mapping[str, Any]
    states: Sequence[State]


class MissingFunction(SporestatsError):
    """A saved formula calls a function that `load` was not given."""


def store_expression(expression: Expression) -> StoredExpression:
    """Return `expression` as plain data, or raise if `restore_expression` would."""
    validator = expression.validate(expression.build_tree())
    constants = {name: expression.bindings[name] for name in sorted(validator.constants)}
    for name, value in constants.items():
        if not _is_flat(value):
            raise SporestatsError(
                f"{name!r} in `{expression.code}` is not a number, a text or a list of them, so "
                "it cannot be saved. Use it inside a function of your own."
            )
    from_numpy = {name: value for name, value in validator.from_numpy.items() if name != "np"}
    labels, functions = sorted(expression.label_variables), sorted(validator.functions)
    parts = from_numpy, functions, constants, expression.states
    return StoredExpression(expression.code, expression.variables, labels, *parts)


def get_user_functions(expression: Expression) -> dict[str, Callable[..., Any]]:
    """Return the `functions` that `restore_expression` needs."""
    scope = SimpleNamespace(**expression.build_scope())
    return {name: attrgetter(name)(scope) for name in store_expression(expression).functions}


def restore_expression(
    stored: StoredExpression, functions: Mapping[str, Callable[..., Any]]
) -> Expression:
    if not (stored.variables and set(stored.label_variables) <= set(stored.variables)):
        raise ValueError("an expression's variables do not match")
    if not all(map(_is_flat, stored.constants.values())):
        raise ValueError("a constant is nested")
    bindings = dict(stored.constants)
    for name, attribute in stored.from_numpy.items():
        if attribute and not is_numpy_function(attribute):
            raise ValueError(f"np.{attribute} is not a mathematical function")
        bindings[name] = getattr(np, attribute) if attribute else ModuleReference("numpy")
    for name in stored.functions:
        if name not in functions:
            raise MissingFunction(
                f"The saved formula calls {name!r}, and a file holds no code. If that is a "
                f"function of yours, pass it: load(path, functions={{{name!r}: ...}})."
            )
        holder, (*path, last) = bindings, name.split(".")
        for step in path:
            holder = vars(holder.setdefault(step, SimpleNamespace()))
        holder[last] = functions[name]
    names = tuple(stored.variables), frozenset(stored.label_variables)
    expression = Expression(stored.code, *names, bindings, list(stored.states), is_trusted=False)
    calls = expression.find_stateful_calls(tree := expression.build_tree())
    for (_, transform), state in zip(calls, stored.states, strict=True):
        if not state or (is_builtin(transform) and not _is_bounded(state)):
            raise ValueError("a transform's state is missing or out of range")
    used = expression.validate(tree)
    if not (used.functions <= set(stored.functions) and used.constants <= set(stored.constants)):
        raise ValueError("an expression uses a name that the file does not declare")
    return expression


def _is_bounded(state: Mapping[str, Any]) -> bool:
    """Require numbers, and few: a basis costs the square of its size, whatever the file's."""
    sizes = [size for value in state.values() for size in np.array(value, dtype=float).shape]
    return all(0 <= size <= 2 * MAX_KNOTS for size in (*sizes, state.get("degree", 0)))


def _is_flat(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim <= 1 and value.dtype.kind in "fiub"
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | int | float | np.number | np.bool_ | None) for item in items)
