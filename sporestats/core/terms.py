"""Polynomial terms: products of powers of transformed columns, their values and their labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats


class Transform(NamedTuple):
    """`label` and `code` are templates for a column's name and for its Python expression."""

    apply: Callable[[Floats], Floats]
    label: str
    code: str


TRANSFORMS = {
    "identity": Transform(lambda x: x, "{}", "{}"),
    "log": Transform(np.log, "log({})", "np.log({})"),
    "sqrt": Transform(np.sqrt, "sqrt({})", "np.sqrt({})"),
    "reciprocal": Transform(lambda x: 1 / x, "1/{}", "(1 / {})"),
    "complement": Transform(lambda x: 1 - x, "(1-{})", "(1 - {})"),
}


class Factor(NamedTuple):
    """`(transform(x[column]) - origin) ** power`."""

    column: int
    transform: str = "identity"
    power: int = 1
    origin: float = 0.0


Monomial = tuple[Factor, ...]


def get_monomial_columns(monomials: Sequence[Monomial]) -> list[int]:
    return sorted({factor.column for monomial in monomials for factor in monomial})


def evaluate_monomials(monomials: Sequence[Monomial], inputs: Floats) -> Floats:
    """Return one column per monomial, from `inputs = x[:, get_monomial_columns(monomials)]`.

    A value outside a transform's domain gives a value that is not finite.
    """
    position = {column: j for j, column in enumerate(get_monomial_columns(monomials))}
    values = np.ones((len(inputs), len(monomials)), order="F")
    with np.errstate(all="ignore"):
        for value, monomial in zip(values.T, monomials, strict=True):
            for column, transform, power, origin in monomial:
                base = TRANSFORMS[transform].apply(inputs[:, position[column]])
                base = base - origin if origin else base
                for _ in range(power):
                    value *= base
    return values


def format_label(
    monomial: Monomial, names: Sequence[str] | Mapping[int, str], separator: str = ":"
) -> str:
    """Return `n^2:k`, `n:log(n)`, `size:1/machines` or `(age-40)^2`, in column order."""
    order = list(TRANSFORMS)
    parts = []
    for factor in sorted(monomial, key=lambda f: (f.column, order.index(f.transform), f.origin)):
        part = TRANSFORMS[factor.transform].label.format(names[factor.column])
        part = f"({part}{-factor.origin:+.15g})" if factor.origin else part
        parts.append(part if factor.power == 1 else f"{part}^{factor.power}")
    return separator.join(parts)


_TERM_SYNTAX = re.compile(r"[:^`]|^(log\(|sqrt\(|1/|\()")


def quote_ambiguous_name(name: str) -> str:
    """Return a column's name, in backticks if it could be read as a polynomial term."""
    return f"`{name}`" if _TERM_SYNTAX.search(name) else name


def split_label(text: str) -> list[str]:
    """Return a label's factors, split at each colon outside brackets and backticks."""
    parts, depth, quoted = [""], 0, False
    for character in text:
        quoted ^= character == "`"
        depth += 0 if quoted else (character in "([") - (character in ")]")
        if character == ":" and not (depth or quoted):
            parts.append("")
        else:
            parts[-1] += character
    return parts


def normalize_label(text: str) -> tuple[str, ...]:
    """Return a key under which `k:n^2` and `n^2:k` are the same term."""
    return tuple(sorted(split_label(text)))
