"""A plain patsy formula that spans chosen terms exactly."""

import ast
import keyword
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sporestats.core.terms import TRANSFORMS, Factor, Monomial
from sporestats.design import transforms
from sporestats.design.coding import Part
from sporestats.design.columns import Level
from sporestats.design.inputs import Input
from sporestats.design.syntax import parse_code
from sporestats.design.tables import FLOAT, INTEGER, OTHER_NUMBER

if TYPE_CHECKING:
    from sporestats.design.specification import DesignSpecification

_OPERANDS = ast.Name, ast.Call, ast.Attribute, ast.Subscript

_Operand = str | Part
"""Code for one numeric column, or a part of an input that has several columns."""

_Term = tuple[_Operand, ...]


class CodeWriter:
    """Writes Python code for a frame's columns and inputs, as patsy will evaluate it."""

    def __init__(self, integer_labels: Collection[str], shadowed: Collection[str]) -> None:
        self.integer_labels, self.shadowed = integer_labels, shadowed
        self.np = "__import__('numpy')" if "np" in shadowed else "np"

    def write_column(self, name: str) -> str:
        is_bare = name.isidentifier() and name == unicodedata.normalize("NFKC", name)
        if is_bare and not keyword.iskeyword(name) and name not in ("Intercept", "__debug__"):
            return name
        quote = "__import__('patsy').builtins.Q" if "Q" in self.shadowed else "Q"
        return f"{quote}({name if name in self.integer_labels else repr(name)})"

    def protect_code(self, code: str) -> str:
        """Hide arithmetic from the formula's own operators."""
        return f"{self.np}.asarray({code})" if "I" in self.shadowed else f"I({code})"

    def write_input(self, source: Input, with_constant: bool = False) -> str:
        """Return code for one operand. `with_constant` allows another basis of the same span."""
        if (expression := source.expression) is None:
            return self.write_column(source.label)
        cast = set(source.variables) - source.label_variables if source.needs_floats else ()
        tree = expression.build_tree(
            lambda name: parse_code(self.write_column(name) + ".astype(float)" * (name in cast))
        )
        calls = list(zip(expression.find_stateful_calls(tree), expression.states, strict=True))
        for (call, transform), state in reversed(calls):
            if transform in (transforms.POLY, transforms.NS):
                code = self._write_basis(call, state, with_constant and call is tree.body)
                vars(call).update(vars(parse_code(code)))
        if (code := ast.unparse(tree)) == ast.unparse(parse_code(expression.code)):
            code = expression.code
        return code if isinstance(tree.body, _OPERANDS) else self.protect_code(code)

    def _write_basis(self, call: ast.Call, state: transforms.State, with_constant: bool) -> str:
        """Write `ns` or `poly`, which patsy lacks, as a basis that it has times a matrix."""
        x = ast.unparse(call.args[0])
        if "knots" in state:
            options = ", ".join(f"{k}={v}" for k, v in transforms.get_knot_options(state).items())
            if with_constant:
                return f"cr({x}, {options}, constraints='center')"
            basis, matrix = f"cr({x}, {options})", transforms.compute_knot_values(state)
        else:
            degree, center = state["degree"], state.get("centers", [0.0])[0]
            if with_constant:
                scaled = f"{self.np}.asarray(scale({x}))"
                return f"{self.np}.power.outer({scaled}, range(1, {degree + 1}))"
            columns = transforms.evaluate_polynomials(state, np.polynomial.Polynomial([center, 1]))
            basis = f"{self.np}.vander(({x}) - {center}, {degree + 1}, increasing=True)"
            matrix = np.transpose([np.pad(p.coef, (0, degree - p.degree())) for p in columns])
        return f"{self.np}.dot({basis}, {matrix.squeeze().tolist()})"

    def write_indicator(self, source: Input, level: Level) -> str:
        node = parse_code(self.write_input(source))
        while isinstance(node, ast.Call) and ast.unparse(node.func) in ("C", "I") and node.args:
            node = node.args[0]
        code = ast.unparse(node) if isinstance(node, _OPERANDS) else f"({ast.unparse(node)})"
        if source.levels_are_text:
            code = f"{self.np}.array([str(v) for v in {code}])"
        return f"({code} == {level!r})"


class FormulaWriter(CodeWriter):
    """Writes every operand as a number, so that patsy adds no columns of its own."""

    def __init__(self, specification: "DesignSpecification") -> None:
        super().__init__(specification.integer_labels, specification.shadowed)
        self.specification, self.inputs = specification, specification.inputs

    def write_formula(self, monomials: Sequence[Monomial]) -> str:
        specification, terms = self.specification, list(map(self._expand_monomial, monomials))
        abbreviations = self._abbreviate_terms(terms)
        codes = [":".join(abbreviations.get(t) or map(self._write_operand, t)) for t in terms]
        offsets = (self.write_input(self.inputs[j]) for j in specification.offset_inputs)
        codes += [f"offset({code})" for code in offsets]
        right = " + ".join(dict.fromkeys(codes))
        if specification.intercept:
            return f"{specification.response} ~ {right or 1}"
        return f"{specification.response} ~ {f'{right} - 1' if right else 0}"

    def _expand_monomial(self, monomial: Monomial) -> _Term:
        powers: Counter[_Operand] = Counter()
        for factor in sorted(monomial):
            for operand in self._expand_factor(factor):
                powers[operand] += factor.power
        return tuple(self._write_power(operand, power) for operand, power in powers.items())

    def _expand_factor(self, factor: Factor) -> list[_Operand]:
        specification = self.specification
        if (index := specification.source[factor.column]) >= 0:
            bases: list[_Operand] = [self._write_number(specification.all_variables[index], factor)]
        else:
            bases = [self._expand_part(p, factor) for p in specification.products[factor.column]]
        if factor.transform == "identity" and not factor.origin:
            return bases
        codes = list(map(self._write_operand, bases))
        argument = codes[0] if len(codes) == 1 else f"(1.0 * {' * '.join(codes)})"
        code = TRANSFORMS[factor.transform].code.replace("np.", f"{self.np}.").format(argument)
        code = f"({code} - {float(factor.origin)})".replace("- -", "+ ") if factor.origin else code
        return [self.protect_code(code[1:-1]) if code.startswith("(") else code]

    def _expand_part(self, part: Part, factor: Factor) -> _Operand:
        source = self.inputs[part.input]
        if source.levels is not None or source.width > 1:
            return part
        if source.expression:
            return self.write_input(source)
        return self._write_number(source.label, factor)

    def _get_storage(self, name: str) -> int | None:
        index = self.specification.variable_indices.get(name)
        return None if index is None else self.specification.storage[index]

    def _write_number(self, name: str, factor: Factor) -> str:
        storage, is_linear = self._get_storage(name), factor == Factor(factor.column)
        is_exact = storage in (FLOAT, INTEGER) or (storage == OTHER_NUMBER and is_linear)
        return self.write_column(name) + ("" if is_exact else ".astype(float)")

    def _write_power(self, operand: _Operand, power: int) -> _Operand:
        if power == 1:
            return operand
        code = self._write_operand(operand)
        is_float = self._get_storage(code) == FLOAT or code.endswith(".astype(float)")
        is_float |= code.startswith(("np.log(", "np.sqrt("))
        return self.protect_code(f"{code}**{power if is_float else float(power)}")

    def _write_operand(self, operand: _Operand) -> str:
        if isinstance(operand, str):
            return operand
        source = self.inputs[operand.input]
        if (levels := source.levels) is None:
            return f"{self.np}.asarray({self.write_input(source)})[:, {operand.column}]"
        scores = [f"{s!r} * {self.write_indicator(source, levels[k])}" for k, s in operand.scores]
        return self.protect_code(" + ".join(scores).replace(") + -", ") - ") or "0")

    def _abbreviate_terms(self, terms: Sequence[_Term]) -> dict[_Term, list[str]]:
        """Return short code for the terms that together span a whole factor or basis."""
        present = {frozenset(term) for term in terms}
        if self.specification.intercept:
            present.add(frozenset())
        groups: dict[tuple[frozenset[_Operand], int], dict[_Term, Part]] = defaultdict(dict)
        for term in terms:
            if len(parts := [operand for operand in term if isinstance(operand, Part)]) == 1:
                groups[frozenset(term) - {parts[0]}, parts[0].input][term] = parts[0]
        abbreviations: dict[_Term, list[str]] = {}
        for (others, j), members in groups.items():
            if _spans_input(set(members.values()), self.inputs[j], others in present):
                code = self.write_input(self.inputs[j], others in present)
                codes = [each if isinstance(each, str) else code for each in next(iter(members))]
                abbreviations |= dict.fromkeys(members, codes)
        return abbreviations


def _spans_input(parts: Collection[Part], source: Input, with_constant: bool) -> bool:
    if source.levels is None:
        return len(parts) == source.width
    count = len(source.levels)
    if len(parts) + with_constant < count or all(part.is_indicator for part in parts):
        return len(parts) + with_constant >= count
    by_part = [dict(part.scores) for part in parts]
    scores = [[by_level.get(k, 0) for k in range(count)] for by_level in by_part]
    return bool(np.linalg.matrix_rank(scores + [[1] * count] * with_constant) == count)
