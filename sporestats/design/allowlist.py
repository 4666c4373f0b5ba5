"""What an expression from a saved file may do: arithmetic, and nothing that grows without bound."""

import ast
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sporestats.core.errors import SporestatsError
from sporestats.design.transforms import BUILTINS

# Limit on an expression's characters, far above any written by hand, to bound parsing time.
MAX_CODE_LENGTH = 10_000

_NUMPY_CONSTANTS = {"pi", "e", "inf", "nan", "euler_gamma"}
# The elementwise functions that are not ufuncs, and the parameters that a call may pass.
_NUMPY_FUNCTIONS = {
    "where": ("condition", "x", "y"),
    "clip": ("a", "a_min", "a_max"),
    "round": ("a", "decimals"),
    "digitize": ("x", "bins"),
    "sinc": ("x",),
}
_METHODS = {"clip", "isin", "between", "abs", "round"}
_DATE_PARTS = {"year", "quarter", "month", "day", "dayofweek", "dayofyear", "hour", "minute"}
_TYPES = {"float": float, "int": int, "bool": bool, "str": str}
_BOUNDED_OPERATORS = ast.Add, ast.Sub, ast.Div, ast.FloorDiv, ast.BitAnd, ast.BitOr, ast.BitXor

# After training, these need only their first argument: the knots and contrasts are stored.
_STORED_TRANSFORMS = {"bs", "cr", "cc", "ns", "poly", "C"}
_TRANSFORMS = {"I", "center", "standardize", "scale", "te", "abs"}
_OPTION_CALLS = {"quantile", "percentile", "linspace", "geomspace", "arange", "array", "range"}
_OPTION_CALLS |= {"list", "min", "max", "mean", "median", *BUILTINS}


def _require_number(value: Any) -> Any:
    """Python's integers, strings and lists multiply without bound; floats only overflow."""
    if np.ndim(value) == 0:
        return np.float64(value)
    array = np.asarray(value)
    if array.dtype.kind not in "fiub":
        raise TypeError("its arithmetic needs numbers")
    return array if isinstance(value, list | tuple) else value


# NumPy imports its own helpers through the builtins of the frame that calls it.
SAFE_SCOPE = {
    "__builtins__": {"abs": abs, "__import__": __import__, **_TYPES},
    "_require_number": _require_number,
}


def is_numpy_function(name: str) -> bool:
    function = vars(np).get(name)
    return name in _NUMPY_FUNCTIONS or (isinstance(function, np.ufunc) and not function.signature)


class CodeValidator:
    """Rewrites a syntax tree in place so that it is safe to run, or raises.

    `from_numpy` maps names to NumPy's attributes, or to "" for NumPy itself. A call of
    something in `user_names` is the user's function, whose full name is added to `functions`.
    Other names of `user_names` that the result reads are added to `constants`.
    """

    def __init__(
        self,
        code: str,
        tree: ast.Expression,
        from_numpy: Mapping[str, str],
        user_names: Collection[str],
    ) -> None:
        self.code, self.user_names = code, user_names
        self.from_numpy = dict(from_numpy) if "np" in user_names else {"np": "", **from_numpy}
        self.functions: set[str] = set()
        self.constants: set[str] = set()
        if len(code) > MAX_CODE_LENGTH or any(map(_is_reserved, (*user_names, *from_numpy))):
            raise self._build_error(tree)
        self._visit_value(tree.body)

    def _build_error(self, node: ast.AST) -> SporestatsError:
        part = "" if isinstance(node, ast.Expression) else f" ({type(node).__name__.lower()})"
        return SporestatsError(
            f"`{self.code[:200]}` holds code{part} that a saved file may not: only arithmetic, "
            "NumPy's mathematical functions and the built-in transforms. Put it in a function of "
            "your own, which `load` takes by name, or compute it as a column."
        )

    def _get_numpy_name(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return self.from_numpy.get(name, "")
            case ast.Attribute(ast.Name(module), name) if self.from_numpy.get(module) == "":
                return name
        return ""

    def _visit_value(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant(None | bool() | int() | float() | str()):
                pass
            case ast.Name(name) if name in self.user_names:
                self.constants.add(name)
            case ast.Name(name) if name.startswith("_column_"):
                pass
            case ast.Attribute() if self._get_numpy_name(node) in _NUMPY_CONSTANTS:
                pass
            case ast.Attribute(ast.Attribute(ast.Name() as x, "dt"), part) if part in _DATE_PARTS:
                self._visit_value(x)
            case ast.List(items) | ast.Tuple(items) if all(map(_is_literal, items)):
                pass
            case ast.UnaryOp(_, operand):
                self._visit_value(operand)
            case ast.BinOp(left, ast.Mult() | ast.Pow() | ast.Mod(), right):
                node.left, node.right = self._visit_number(left), self._visit_number(right)
            case ast.BinOp(left, operator, right) if isinstance(operator, _BOUNDED_OPERATORS):
                self._visit_value(left), self._visit_value(right)
            case ast.Compare(left, _, [right]):
                self._visit_value(left), self._visit_value(right)
            case ast.Subscript(matrix, ast.Tuple([ast.Slice(None, None, None), column])) if (
                _is_literal(column) and ast.literal_eval(column) is not None
            ):
                self._visit_value(matrix)
            case ast.Call():
                self._visit_call(node)
            case _:
                raise self._build_error(node)
        return node

    def _visit_number(self, node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("_require_number", ast.Load()), [self._visit_value(node)], [])

    def _visit_call(self, call: ast.Call) -> None:
        name, numpy_name = ast.unparse(call.func), self._get_numpy_name(call.func)
        root, *path = name.split(".")
        if numpy_name:
            self._visit_numpy_call(call, numpy_name)
            return
        if root in self.user_names and all(p.isidentifier() and p[0] != "_" for p in path):
            self.functions.add(name)
        elif name in _STORED_TRANSFORMS and call.args:
            for option in (*call.args[1:], *call.keywords):
                self._check_option(option)
            call.args, call.keywords = call.args[:1], []
        elif isinstance(call.func, ast.Attribute):
            self._visit_value(call.func.value)
            arguments = [ast.unparse(node) for node in (*call.args, *call.keywords)]
            if call.func.attr == "astype" and len(arguments) == 1 and arguments[0] in _TYPES:
                return
            if call.func.attr not in _METHODS:
                raise self._build_error(call)
        elif name not in _TRANSFORMS:
            raise self._build_error(call)
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            self._visit_value(argument)

    def _visit_numpy_call(self, call: ast.Call, name: str) -> None:
        if not is_numpy_function(name) or call.keywords:
            raise self._build_error(call)
        # One argument more would be NumPy's `out`.
        if len(call.args) > (len(_NUMPY_FUNCTIONS.get(name, ())) or getattr(np, name).nin):
            raise self._build_error(call)
        visit = self._visit_value if name in _NUMPY_FUNCTIONS else self._visit_number
        call.args = list(map(visit, call.args))

    def _check_option(self, option: ast.AST) -> None:
        """This never runs here, but it is shown in `formula`, which the user may run."""
        for node in ast.walk(option):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", None) or ast.unparse(node.func)
                if name not in _OPTION_CALLS and not is_numpy_function(name):
                    raise self._build_error(node)
            elif isinstance(node, ast.Lambda | ast.comprehension | ast.NamedExpr) or (
                isinstance(node, ast.Attribute) and node.attr.startswith("_")
            ):
                raise self._build_error(node)


def _is_reserved(name: str) -> bool:
    return name.startswith(("__", "_column_", "_transform_")) or name in (*_TYPES, *SAFE_SCOPE)


def _is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return isinstance(getattr(node.operand, "value", None), int | float)
    return isinstance(node, ast.Constant) and node.value is not ...
