"""A formula's Python expressions, bound to what they need to be evaluated on other rows."""

import ast
import builtins
import copy
import importlib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Ints
from sporestats.core.errors import LimitError, SporestatsError
from sporestats.design.allowlist import SAFE_SCOPE, CodeValidator
from sporestats.design.syntax import ColumnRewriter, ModuleReference
from sporestats.design.tables import Table
from sporestats.design.transforms import BUILTINS, State, Transform, get_transform, run_transform


def scan_code(code: str, table: Table, namespace: Mapping[str, Any]) -> ColumnRewriter:
    try:
        scanned = ColumnRewriter(code, table.positions, namespace)
    except RecursionError:
        raise LimitError(f"`{code[:40]}...` is too long. Compute it as a column first.") from None
    for name in scanned.variables:
        table.get_position(name)
    return scanned


@dataclass(frozen=True, eq=False)
class Expression:
    """Code, with all that it needs to give the same values on other rows.

    `label_variables` are passed as they are stored; the others as floats, so that no integer
    overflows. `bindings` holds the user's functions and constants, and `states` what each call
    of a stateful transform has learned. Code from a file has `is_trusted` false.
    """

    code: str
    variables: tuple[str, ...]
    label_variables: frozenset[str]
    bindings: Mapping[str, Any]
    states: list[State] = field(default_factory=list)
    is_trusted: bool = True

    @classmethod
    def from_code(cls, code: str, table: Table, namespace: Mapping[str, Any]) -> "Expression":
        scanned, bindings = scan_code(code, table, namespace), {}
        visible = {unicodedata.normalize("NFKC", n): value for n, value in namespace.items()}
        nodes, called = list(ast.walk(scanned.tree)), scanned.called_names
        local = {n.arg for n in nodes if isinstance(n, ast.arg)}
        local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        keyword_values = {ast.unparse(n.value) for n in nodes if isinstance(n, ast.keyword)}
        for name in sorted(scanned.names - local):
            value = visible.get(name)
            if name in visible and (callable(value) or name not in called):
                if name not in keyword_values and _is_data(value, table.row_count):
                    table.get_position(name, " (a formula never takes data from a variable)")
                if value is not BUILTINS.get(name, cls):
                    value = value if callable(value) else copy.deepcopy(detach_module(value))
                    bindings[name] = value
            elif name not in BUILTINS and not (name in called and hasattr(builtins, name)):
                if name in called:
                    advice = f"Write np.{name}." if hasattr(np, name) else "Define or import it."
                    advice = "Add offset(...) as a term of its own." if name == "offset" else advice
                    raise SporestatsError(f"`{code}` calls {name!r}, which is unknown. {advice}")
                if name not in ("int", "float", "bool", "str"):
                    table.get_position(name)
        if not scanned.variables:
            for name in sorted(scanned.names - called - {"np"}):
                table.get_position(name)
            raise SporestatsError(f"`{code}` uses no column of the data. Add it as a column.")
        return cls(code, tuple(scanned.variables), frozenset(scanned.label_variables), bindings)

    def build_tree(self, replace: Callable[[str], ast.expr] | None = None) -> ast.Expression:
        """Parse the code with `replace(name)`, or else `_column_0`, ..., for each variable."""
        slots = {n: ast.Name(f"_column_{j}", ast.Load()) for j, n in enumerate(self.variables)}
        return ColumnRewriter(self.code, slots, self.bindings, replace or slots.__getitem__).tree

    def validate(self, tree: ast.Expression) -> CodeValidator:
        """Make `tree` safe to run from a file, or raise. The result lists the names it uses."""
        from_numpy = {}
        for name, value in self.bindings.items():
            if isinstance(value, ModuleReference) and value.name == "numpy":
                from_numpy[name] = ""
            elif callable(value) and vars(np).get(known := getattr(value, "__name__", "")) is value:
                from_numpy[name] = known
        return CodeValidator(self.code, tree, from_numpy, self.bindings.keys() - from_numpy.keys())

    def build_scope(self) -> dict[str, Any]:
        return BUILTINS | {
            name: importlib.import_module(value.name) if type(value) is ModuleReference else value
            for name, value in self.bindings.items()
        }

    def find_stateful_calls(self, tree: ast.AST) -> list[tuple[ast.Call, Transform]]:
        """Return the calls in the order of the text, which is the order of `states`."""
        calls, scope, pending = [], self.build_scope(), [tree]
        while pending:
            if isinstance(node := pending.pop(), ast.Call):
                root, *path = ast.unparse(node.func).split(".")
                function = scope.get(root)
                for attribute in path:
                    function = getattr(function, attribute, None)
                if transform := get_transform(function):
                    calls.append((node, transform))
            pending += reversed(list(ast.iter_child_nodes(node)))
        return calls

    @cached_property
    def _program(self) -> tuple[CodeType, dict[str, Any], list[Transform]]:
        scope, calls = self.build_scope(), self.find_stateful_calls(tree := self.build_tree())
        if not self.is_trusted:
            self.validate(tree)
            scope |= SAFE_SCOPE
        self.states.extend({} for _ in calls[len(self.states) :])
        for j, (call, _) in enumerate(calls):
            call.func = ast.Name(f"_transform_{j}", ast.Load())
        program = compile(ast.fix_missing_locations(tree), "<formula>", "eval")
        return program, scope, [transform for _, transform in calls]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_program"}

    def evaluate(self, columns: Mapping[str, pd.Series], frequencies: Ints | None = None) -> Any:
        """Evaluate the code. The first call learns `states`, from rows with `frequencies`."""
        slots: dict[str, Any] = {f"_column_{j}": columns[n] for j, n in enumerate(self.variables)}
        try:
            program, scope, transforms = self._program
            for j, pair in enumerate(zip(transforms, self.states, strict=True)):
                slots[f"_transform_{j}"] = partial(run_transform, *pair, frequencies)
            with np.errstate(all="ignore"):
                return eval(program, scope | slots)
        except LimitError:
            raise
        except Exception as error:
            reason = str(error).rstrip(".")
            raise SporestatsError(f"`{self.code}` cannot be computed: {reason}.") from error


def _is_data(value: Any, row_count: int) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
    return isinstance(value, pd.DataFrame) or (type(shape) is tuple and shape[:1] == (row_count,))


def detach_module(value: Any) -> Any:
    return ModuleReference(value.__name__) if isinstance(value, ModuleType) else value
