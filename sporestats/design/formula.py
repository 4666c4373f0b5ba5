"""From a formula's text to its terms. patsy parses; this adds `.`, offsets and limits."""

import math
import re
import tokenize
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from inspect import currentframe
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from patsy import PatsyError
from patsy.parse_formula import parse_formula

from sporestats.core.arrays import Ints
from sporestats.core.errors import LimitError, OptionError, SporestatsError
from sporestats.design.expressions import detach_module, scan_code
from sporestats.design.limits import check_built_size
from sporestats.design.syntax import advise_on_power, parse_column_name, translate_r_tokens
from sporestats.design.tables import Table

Atom = int | str
"""What a term multiplies: a data column's position, or a Python expression."""

_NAME = re.compile(r"[^\W\d]\w*")
_OFFSET = re.compile(r"offset\((.+)\)")
_RANDOM_EFFECT = re.compile(r"([^|]+?)[\s|]*\|\s*([\w.]+|Q\([^()]*\))")


@dataclass(frozen=True)
class Formula:
    """A formula, and the user's functions and constants that it may name."""

    text: str
    namespace: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_caller(cls, text: "str | Formula", skipped: Collection[str] = ()) -> "Formula":
        """Bind the names visible to the nearest caller outside this and the `skipped` packages."""
        if isinstance(text, Formula):
            return text
        if not isinstance(text, str):
            raise OptionError(f"The formula must be text like 'y ~ .', not {type(text).__name__}.")
        frame, skipped = currentframe(), {"sporestats", *skipped}
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in skipped:
            frame = frame.f_back
        if frame is None or not re.search(r"[(\[{]|\w\.", text):
            return cls(text)
        scope: Mapping[str, Any] = ChainMap(frame.f_locals, frame.f_globals)
        return cls(text, {n: detach_module(scope[n]) for n in _NAME.findall(text) if n in scope})


class Terms(NamedTuple):
    """A right-hand side.

    `columns[t]` is the position of the data column that term t is, or else -1, and then
    `others[t]` has its atoms. `explicit` holds the positions that did not come from `.` alone,
    and `offsets` the arguments of `offset(...)`.
    """

    columns: Ints
    others: dict[int, tuple[Atom, ...]]
    explicit: Collection[int] = ()
    intercept: bool = True
    offsets: tuple[Atom, ...] = ()

    def drop_columns(self, positions: Collection[int]) -> "Terms":
        is_kept = ~np.isin(self.columns, list(positions))
        is_kept[[t for t, atoms in self.others.items() if set(atoms) & set(positions)]] = False
        indices = np.cumsum(is_kept) - 1
        others = {int(indices[t]): atoms for t, atoms in self.others.items() if is_kept[t]}
        return self._replace(columns=self.columns[is_kept], others=others)


def parse_terms(formula: Formula, table: Table, reserved: Collection[int]) -> tuple[Atom, Terms]:
    """Return the response and the terms. `.` leaves out the response, offsets and `reserved`."""
    left, _, right = formula.text.partition("~")
    names = list(map(str.strip, (left, *right.split("+"))))
    if names[1:] == ["."] and names[0].isidentifier():
        response = table.get_position(names[0])
        return response, Terms(table.get_complement([response, *reserved]), {})
    if all(map(str.isidentifier, names)) and all(map(table.positions.__contains__, names)):
        columns = dict.fromkeys(map(table.positions.__getitem__, names[1:]))
        return table.positions[names[0]], Terms(np.fromiter(columns, np.intp), {}, columns)
    try:
        tree = parse_formula(translate_r_tokens(formula.text))
        return _Algebra(formula, table).evaluate(tree, reserved)
    except (PatsyError, tokenize.TokenError, SyntaxError, AssertionError) as error:
        advice = f"\n{advise_on_power('x')}" if "^" in formula.text else ""
        raise SporestatsError(f"The formula cannot be read: {error}{advice}") from None
    except RecursionError:
        raise LimitError("The formula's brackets are nested too deeply to read.") from None


class _Interaction(frozenset[Atom]):
    """Equal in any order, but printed in the order written."""

    atoms: tuple[Atom, ...]


_Term = Atom | _Interaction


class _Sum(NamedTuple):
    """Terms in order. `intercept` is None where the formula does not specify it."""

    terms: dict[_Term, None]
    intercept: bool | None = None


def _get_atoms(term: _Term) -> tuple[Atom, ...]:
    return term.atoms if isinstance(term, _Interaction) else (term,)


def _multiply_terms(terms: Iterable[_Term]) -> _Term:
    atoms = tuple(dict.fromkeys(atom for term in terms for atom in _get_atoms(term)))
    if len(atoms) == 1:
        return atoms[0]
    product = _Interaction(atoms)
    product.atoms = atoms
    return product


class _Algebra:
    """patsy's rules for `+ - * / : **`, at any length and with sizes counted first."""

    def __init__(self, formula: Formula, table: Table) -> None:
        self.formula, self.table = formula, table
        self.dot: list[int] | None = None
        self.explicit: set[int] = set()
        self.interaction_count = 0

    def evaluate(self, tree: Any, reserved: Collection[int]) -> tuple[Atom, Terms]:
        if len(tree.args) != 2 or tree.args[0].type != "PYTHON_EXPR":
            raise SporestatsError(
                "A formula needs one response left of a single `~`, as in 'y ~ a + b'. "
                "Arithmetic belongs inside I(...), as in 'I(y - a) ~ b'."
            )
        (response,) = self._evaluate_leaf(tree.args[0])
        offsets = self._extract_offsets(tree.args[1])
        used = [position for atom in (response, *offsets) for position in self._find_columns(atom)]
        self.dot = self.table.get_complement([*reserved, *used]).tolist()
        terms, intercept = self._evaluate_sum(tree.args[1])
        others = {t: _get_atoms(term) for t, term in enumerate(terms) if type(term) is not int}
        columns = [term if type(term) is int else -1 for term in terms] if others else terms
        positions = np.fromiter(columns, np.intp, len(terms))
        return response, Terms(positions, others, self.explicit, intercept is not False, offsets)

    def _extract_offsets(self, root: Any) -> tuple[Atom, ...]:
        """Return the arguments of the `offset(...)` terms that are added, and mark their nodes."""
        offsets, pending = [], [] if callable(self.formula.namespace.get("offset")) else [root]
        while pending:
            if (node := pending.pop()).type in ("+", "-"):
                pending += node.args if node.type == "+" else node.args[:-1]
            elif node.type == "PYTHON_EXPR" and (match := _OFFSET.fullmatch(node.token.extra)):
                offsets.append(self._resolve_atom(match[1]))
                node.type = "OFFSET"
        return tuple(dict.fromkeys(reversed(offsets)))

    def _find_columns(self, atom: Atom) -> list[int]:
        if isinstance(atom, int):
            return [atom]
        names = scan_code(atom, self.table, self.formula.namespace).variables
        return [self.table.positions[name] for name in names]

    def _evaluate_sum(self, node: Any) -> _Sum:
        # A long sum is a tree as deep as it is long, so its left edge is walked by a loop.
        steps = []
        while node.type in ("+", "-") and len(node.args) == 2:
            steps.append((node.type, node.args[1]))
            node = node.args[0]
        terms, intercept = self._evaluate_operand(node)
        for sign, operand in reversed(steps):
            more, has_intercept = self._evaluate_sum(operand)
            if sign == "+":
                terms.update(more)
            else:
                for term in more:
                    if _OFFSET.fullmatch(str(term)) and term not in terms:
                        raise PatsyError("to subtract an offset, write + offset(-x)", operand)
                    terms.pop(term, None)
            if has_intercept or operand.type == "ZERO":
                intercept = bool(has_intercept) == (sign == "+")
            elif sign == "+" and has_intercept is False and intercept is not False:
                raise PatsyError("to remove the intercept, end the formula with `- 1`", operand)
        return _Sum(terms, intercept)

    def _evaluate_operand(self, node: Any) -> _Sum:
        match node.type, node.args:
            case "PYTHON_EXPR", _:
                return _Sum(dict.fromkeys(self._evaluate_leaf(node)))
            case "OFFSET", _:
                return _Sum({})
            case "ONE" | "ZERO", _:
                return _Sum({}, node.type == "ONE")
            case "+", [operand]:
                return self._evaluate_sum(operand)
            case "-", [operand] if operand.type in ("ONE", "ZERO"):
                return _Sum({}, operand.type == "ZERO")
            case "**", [base, exponent]:
                return _Sum(self._raise_terms(base, exponent))
            case "*" | ":" | "/", [_, _]:
                return _Sum(self._cross_terms(node, *map(self._evaluate_terms, node.args)))
        problem = {"~": "`~` may appear only once", "-": "nothing stands before this minus sign"}
        raise PatsyError(problem.get(node.type, "arithmetic belongs inside I(...)"), node)

    def _evaluate_leaf(self, node: Any) -> Iterable[Atom]:
        code = node.token.extra
        if code == ".":
            if self.dot is None:
                raise PatsyError("`.` belongs on the right of `~`", node)
            return self.dot
        if match := _RANDOM_EFFECT.fullmatch(code):
            name = parse_column_name(match[2], self.table.positions) or ""
            is_flag = name in self.table.positions and self.table.get_column(name).dtype.kind == "b"
            if match[1].isdecimal() or not is_flag:
                advice = f"for clusters of dependent rows, pass groups={name!r}"
                raise PatsyError(f"random effects are not supported; {advice}", node)
        return [self._resolve_atom(code)]

    def _resolve_atom(self, code: str) -> Atom:
        if (name := parse_column_name(code, self.table.positions)) is None:
            return code
        self.explicit.add(position := self.table.get_position(name))
        return position

    def _evaluate_terms(self, node: Any) -> dict[_Term, None]:
        terms, intercept = self._evaluate_sum(node)
        if intercept:
            raise PatsyError("the intercept cannot be part of an interaction", node)
        return terms

    def _cross_terms(self, node: Any, left: dict[_Term, None], right: dict[_Term, None]) -> Any:
        if left == right and all(side.type == "PYTHON_EXPR" for side in node.args):
            self._refuse_square(node, node.args[0], 2)
        if node.type == "/":
            return left | self._pair_terms([_multiply_terms(left)], right)
        pairs = self._pair_terms(left, right)
        return left | right | pairs if node.type == "*" else pairs

    def _raise_terms(self, base: Any, exponent: Any) -> dict[_Term, None]:
        terms = self._evaluate_terms(base)
        text = exponent.token.extra if exponent.type in ("ONE", "NUMBER") else ""
        if len(terms) == 1 and base.type == "PYTHON_EXPR" and text != "1":
            self._refuse_square(base, base, text or "2")
        if not (text.isdecimal() and len(text) < 10 and int(text) > 0):
            raise PatsyError("`**` between terms takes a positive whole number", exponent)
        sizes = range(1, min(int(text), len(terms)) + 1)
        for size in sizes[1:]:
            self._count_interactions(math.comb(len(terms), size))
        return dict.fromkeys(_multiply_terms(c) for k in sizes for c in combinations(terms, k))

    def _refuse_square(self, node: Any, base: Any, power: Any) -> None:
        if (code := base.token.extra) != ".":
            advice = advise_on_power(code, power)
            raise PatsyError(f"a term crossed with itself is only that term. {advice}", node)

    def _pair_terms(self, left: Collection[_Term], right: Collection[_Term]) -> dict[_Term, None]:
        self._count_interactions(len(left) * len(right))
        return dict.fromkeys(_multiply_terms((a, b)) for a in left for b in right)

    def _count_interactions(self, count: int) -> None:
        self.interaction_count += count
        check_built_size(self.table.row_count, self.interaction_count, "interactions")
