"""The Python code of a formula's term: which names are columns, and R's syntax in patsy's."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from sporestats.core.errors import SporestatsError
from sporestats.design.transforms import BUILTINS

_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.\w+)*")
_R_NAMES = {"as.factor": "factor", "Boundary.knots": "boundary_knots"}
_R_TOKEN = re.compile(
    r"""`([^`]+)`|\bas\.factor\b|\bBoundary\.knots\b|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
)
_R_FUNCTIONS = {"log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "sin", "cos", "tan"}
_LABEL_METHODS = {"str", "cat", "dt", "isin", "map", "replace"}


@dataclass(frozen=True)
class ModuleReference:
    """A module by its name, which unlike the module can be pickled."""

    name: str


def translate_r_tokens(text: str) -> str:
    """Replace backticks by `Q`, and R's names that Python cannot parse, outside string literals."""
    return _R_TOKEN.sub(lambda m: f"Q({m[1]!r})" if m[1] else _R_NAMES.get(m[0], m[0]), text)


def advise_on_power(base: str, power: Any = 2) -> str:
    return f"For a power write I({base}**{power}); for all pairs of terms, (a + b + c)**2."


def parse_code(code: str) -> ast.expr:
    try:
        return ast.parse(code, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        advice = advise_on_power("x") if "^" in code else 'Write an odd column name as Q("a b").'
        raise SporestatsError(f"The formula's term `{code}` cannot be read. {advice}") from None


def parse_column_name(code: str, columns: Collection[str]) -> str | None:
    """Return the name, if `code` is no more than a column's name, bare or in `Q`."""
    if code.isidentifier() or (code in columns and _DOTTED_NAME.fullmatch(code)):
        return code
    return _get_quoted_name(parse_code(code)) if code.startswith("Q(") else None


def _get_quoted_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name) | int(name))], []):
            return str(name)
    return None


class ColumnRewriter(ast.NodeTransformer):
    """Parses `code` to a `tree` with `replace(name)` for each column, and records other names.

    R's functions become patsy's and NumPy's, unless `namespace` defines them.
    """

    def __init__(
        self,
        code: str,
        columns: Collection[str],
        namespace: Mapping[str, Any],
        replace: Callable[[str], ast.expr] = ast.Constant,
    ) -> None:
        self.code, self.columns, self.namespace, self.replace = code, columns, namespace, replace
        self.variables: dict[str, None] = {}
        self.label_variables: set[str] = set()
        self.names: set[str] = set()
        self.called_names: set[str] = set()
        self.tree = ast.Expression(self.visit(parse_code(code)))

    def visit(self, node: ast.AST) -> Any:
        if (name := self._get_column(node)) is not None:
            self.variables[name] = None
            return self.replace(name)
        match node:
            case ast.Name("TRUE" | "FALSE" as name) if name not in self.namespace:
                return ast.Constant(name == "TRUE")
            case ast.Name(name):
                self.names.add(name)
            case ast.Call(ast.Name(name)):
                return self._visit_call(name, node)
            case ast.Attribute(ast.Name(name)) if name == "np" or isinstance(
                self.namespace.get(name), ModuleType | ModuleReference
            ):
                self.names.add(name)
                return node
            case ast.Attribute(value, method) if method in _LABEL_METHODS:
                self._mark_labels(value)
            case ast.Compare(left, _, [right]):
                for one, other in ((left, right), (right, left)):
                    if isinstance(other, ast.Constant) and isinstance(other.value, str):
                        self._mark_labels(one)
            case ast.BinOp(left, ast.BitXor(), right) if not isinstance(left, ast.Compare):
                advice = advise_on_power(ast.unparse(left), ast.unparse(right))
                raise SporestatsError(f"In `{self.code}`, ^ is Python's exclusive or. {advice}")
        return self.generic_visit(node)

    def _visit_call(self, name: str, call: ast.Call) -> ast.expr:
        is_builtin = not callable(self.namespace.get(name))
        name = "C" if is_builtin and name == "factor" else name
        args, keywords = call.args, call.keywords
        if not args and (name in BUILTINS or name in _R_FUNCTIONS):
            args = [keyword.value for keyword in keywords if keyword.arg in ("x", "data")]
            keywords = [keyword for keyword in keywords if keyword.value not in args]
        if name == "C" and args:
            self._mark_labels(args[0])
        args, keywords = [*map(self.visit, args)], [*map(self.visit, keywords)]
        if is_builtin and name == "c" and not keywords:
            return ast.List(args, ast.Load())
        if is_builtin and name in _R_FUNCTIONS:
            function = parse_code(f"np.{name}")
            operands = args + [keyword.value for keyword in keywords if keyword.arg == "base"]
            if name == "log" and len(operands) == len(args + keywords) == 2:
                value, base = (ast.Call(function, [operand], []) for operand in operands)
                return ast.BinOp(value, ast.Div(), base)
            return ast.Call(function, args, keywords)
        self.names.add(name)
        self.called_names.add(name)
        return ast.Call(ast.Name(name, ast.Load()), args, keywords)

    def _get_column(self, node: ast.AST) -> str | None:
        if not isinstance(node, ast.Name | ast.Attribute):
            return _get_quoted_name(node)
        # Python's parser turns the micro sign into a Greek mu, so the source text comes first.
        names = ast.get_source_segment(self.code, node) or "", ast.unparse(node)
        return next((n for n in names if n in self.columns and _DOTTED_NAME.fullmatch(n)), None)

    def _mark_labels(self, node: ast.AST) -> None:
        if (name := self._get_column(node)) is not None:
            self.label_variables.add(name)
