"""The factors that a sample's columns allow, and the products of them that make a term.

A *product* is a row of factor indices in ascending order, padded on the left with factor 0,
the constant 1. So `[0, 3, 3]` is the square of factor 3, and many terms are one integer array.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from pandas import unique

from sporestats.core.arrays import MIN_BLOCK_ROWS, Flags, Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.errors import LimitError, OptionError, check_choice, check_number, format_list
from sporestats.core.layout import Layout
from sporestats.core.terms import TRANSFORMS, Factor, Monomial

TRANSFORM_NAMES = tuple(TRANSFORMS)
IDENTITY, LOG, SQRT, RECIPROCAL, COMPLEMENT = range(len(TRANSFORMS))
# Limit on the degree: higher powers of a column are collinear in float64.
MAX_DEGREE = 30
# Limit on a term's decimal exponent, so that its square stays inside float64.
_MAX_EXPONENT = 140


@dataclass(frozen=True, eq=False)
class TermOptions:
    """The allowed terms. The `minima` of all rows set domains, so a fold can predict the rest."""

    degree: int
    transforms: tuple[str, ...]
    minima: Floats

    @classmethod
    def from_options(cls, degree: Any, transforms: Any, x: Floats) -> "TermOptions":
        check_number("degree", degree, 1, whole=True)
        if degree > MAX_DEGREE:
            raise LimitError(f"degree is limited to {MAX_DEGREE}, not {degree}. Lower it.")
        if isinstance(transforms, str):
            transforms = TRANSFORM_NAMES[1:] if transforms == "auto" else [transforms]
        if not isinstance(transforms, list | tuple | set | frozenset | None):
            valid = f"None, 'auto' or a list out of {format_list(TRANSFORM_NAMES[1:])}"
            raise OptionError(f"transforms must be {valid}, not {transforms!r}.")
        for name in transforms or ():
            check_choice("Each of transforms (or else 'auto')", name, TRANSFORM_NAMES[1:])
        chosen = tuple(name for name in TRANSFORM_NAMES if name in (transforms or ()))
        return cls(int(degree), chosen, x.min(axis=0))


@dataclass(frozen=True, eq=False)
class Factors:
    """One entry per factor, after entry 0 for the constant.

    Attributes
    ----------
    column, transform : the design column, and the transform as an index into `TRANSFORM_NAMES`.
    variable : an equal code for the factors of one formula term.
    group : an equal code for the factors of one column, or of one categorical term's levels.
    max_count : the limit on the factors from that group in one product.
    scale : the largest absolute value, by which `compute_values` divides.
    gap_share : for a reciprocal, the share of its range between the column's two least values.
    origin : the value that `compute_values` subtracts first.
    """

    degree: int
    column: Ints
    transform: Ints
    variable: Ints
    group: Ints
    max_count: Ints
    scale: Floats
    gap_share: Floats
    origin: Floats

    @classmethod
    def from_dataset(cls, dataset: Dataset, layout: Layout, options: TermOptions) -> "Factors":
        """List each distinct factor, in an order independent of the columns' order and units."""
        x, term = dataset.x, layout.term_of_column
        levels, low, high = _count_levels(x, options.degree + 2), x.min(axis=0), x.max(axis=0)
        varies = levels > 1 if layout.intercept else (low != 0) | (high != 0)
        positive, curved = options.minima > 0, levels > 2
        domains = [
            varies,
            curved & positive,
            curved & (options.minima >= 0),
            curved & positive,
            (levels == 2) & (low == 0) & (high == 1),
        ]
        is_requested = np.isin(TRANSFORM_NAMES, ("identity", *options.transforms))
        is_requested = is_requested[:, None].repeat(len(term), axis=1)
        # The complement of a two-level factor's column is its reference level.
        is_requested[COMPLEMENT] |= (layout.is_factor & (np.diff(layout.term_starts) == 1))[term]
        transform, column = np.nonzero(np.array(domains) & is_requested)
        scale = np.abs(_apply_transforms(np.array([low, high]), column, transform)).max(axis=1)

        fingerprint, relevance = _summarize_factors(dataset, column, transform, scale)
        name_rank = np.argsort(np.argsort(np.array(layout.column_names, dtype=str)))
        precedence = np.lexsort((name_rank[column], ~layout.kept[term[column]], transform))
        distinct = _find_distinct(precedence, fingerprint, x, column, transform, scale)
        distinct_columns = column[distinct[transform[distinct] == IDENTITY]]
        copies = np.setdiff1d(np.flatnonzero(varies), distinct_columns)
        distinct = distinct[~np.isin(column[distinct], copies)]
        strength = np.zeros(x.shape[1])
        strength[column[transform == IDENTITY]] = relevance[transform == IDENTITY].round(9)
        rank = np.argsort(np.lexsort((name_rank, -strength)))
        is_level = layout.is_factor[term]
        group = np.where(is_level, _minimize_by_term(rank, layout), rank)
        sort_keys = transform[distinct], rank[column[distinct]], group[column[distinct]]
        order = distinct[np.lexsort(sort_keys)]

        column, transform, scale = column[order], transform[order], scale[order]
        variable = _minimize_by_term(rank, layout)
        # Without an intercept, the powers of a column also have the constant to make.
        max_count = np.where(is_level, 1, levels - (layout.intercept | (low == 0) | (high == 0)))
        parts = column, transform, variable[column], group[column], max_count[column], scale
        constant = -1, IDENTITY, -1, -1, options.degree, 1.0
        gap_share, j = 0 * scale, column[transform == RECIPROCAL]
        second = np.where(x[:, j] > low[j], x[:, j], np.inf).min(axis=0)
        gap_share[transform == RECIPROCAL] = (1 - low[j] / second) / (1 - low[j] / high[j])
        arrays = map(np.append, (*constant, 0.0, 0.0), (*parts, gap_share, 0 * scale))
        return cls(options.degree, *arrays)

    def select_factors(self, indices: Ints) -> "Factors":
        """Return the constant and the factors with these ascending indices."""
        arrays = list(vars(self).values())[1 : len(fields(self))]
        return Factors(self.degree, *(array[np.append(0, indices)] for array in arrays))

    def __len__(self) -> int:
        return len(self.column)

    def to_product(self, monomial: Monomial) -> tuple[int, ...]:
        indices = [
            np.argmax((self.column == column) & (self.transform == TRANSFORM_NAMES.index(name)))
            for column, name, power, _ in monomial
            for _ in range(power)
        ]
        return (0,) * (self.degree - len(indices)) + tuple(sorted(map(int, indices)))

    def stack_products(self, products: Iterable[Sequence[int]]) -> Ints:
        return np.array(list(products), dtype=np.intp).reshape(-1, self.degree)

    def compute_values(self, x: Floats, indices: Ints | slice = slice(None)) -> Floats:
        """Return one row per factor, scaled into [-1, 1], and one column per row of `x`."""
        column = self.column[indices]
        values = _apply_transforms(x, column, self.transform[indices])
        values[column < 0] = 1
        if self.origin.any():
            values -= self.origin[indices, None]
        values /= self.scale[indices, None]
        return values

    def evaluate_products(self, products: Ints, x: Floats) -> Floats:
        """Return one row per product, of the scaled factors."""
        used, local = np.unique(products, return_inverse=True)
        return multiply_factors(self.compute_values(x, used), local.reshape(products.shape))

    def combine_products(self, parents: Ints, indices: Ints) -> Ints:
        """Return each of `parents` times each of the factors `indices`, ordered by parent."""
        return self.extend_products(parents.repeat(len(indices), 0), np.tile(indices, len(parents)))

    def are_admissible(self, products: Ints) -> Flags:
        """Return whether each product is estimable, and is not a rewriting of a simpler one."""
        allowed = products[:, -1] > 0
        group, transform = self.group[products], self.transform[products]
        max_count = self.max_count[products]
        for first, second in combinations(np.flatnonzero(products.any(axis=0)), 2):
            left, right = transform[:, first], transform[:, second]
            cancel = (right == RECIPROCAL) & (left == IDENTITY) | (left == SQRT) & (right == SQRT)
            too_many = second - first >= max_count[:, first]
            allowed &= ~((group[:, first] == group[:, second]) & (cancel | too_many))
        return allowed & (self._exponents[products].sum(axis=1) < _MAX_EXPONENT)

    def extend_products(self, parents: Ints, factors: Ints) -> Ints:
        """Multiply each parent, which must be below the full degree, by its factor."""
        return np.sort(np.column_stack([parents[:, 1:], factors]), axis=1)

    def build_column_index(self, column_count: int) -> Ints:
        """Return each design column's untransformed factor, or 0 if it is not listed."""
        index = np.zeros(column_count, dtype=np.intp)
        index[self.column[self.identity_indices]] = self.identity_indices
        return index

    def list_kept_products(self, layout: Layout) -> list[tuple[int, ...]]:
        indices = self.build_column_index(len(layout.column_names))[layout.kept_columns]
        return [(0,) * (self.degree - 1) + (index,) for index in indices.tolist() if index]

    def to_monomial(self, product: Sequence[int] | Ints) -> Monomial:
        powers = Counter(int(f) for f in product if f)
        parts = sorted((int(self.column[f]), self.transform[f], f) for f in powers)
        # The intercept absorbs the origin of a term that has one factor.
        origins = self.origin * (powers.total() > 1)
        return tuple(
            Factor(column, TRANSFORM_NAMES[code], powers[f], float(origins[f]) + 0.0)
            for column, code, f in parts
        )

    @cached_property
    def identity_indices(self) -> Ints:
        """The untransformed factors, without the constant."""
        return np.flatnonzero(self.transform == IDENTITY)[1:]

    @cached_property
    def variable_count(self) -> int:
        return len(np.unique(self.variable)) - 1

    @cached_property
    def column_counts(self) -> Ints:
        """For each factor, how many columns its variable has."""
        plain = self.variable[self.transform == IDENTITY]
        return np.bincount(plain + 1)[self.variable + 1]

    @cached_property
    def _exponents(self) -> Floats:
        return np.abs(np.log10(self.scale))


def multiply_factors(values: Floats, products: Ints) -> Floats:
    """Multiply rows of `values`, whose row 0 is all ones if a product is padded."""
    result, padded = values[products[:, -1]], (values[:1] == 1).all()
    for slot in products.T[:-1]:
        if slot.any() or not padded:
            result *= values[slot]
    return result


def _apply_transforms(x: Floats, column: Ints, transform: Ints) -> Floats:
    values = np.ascontiguousarray(x.T[column]) if x.shape[1] else np.ones((len(column), len(x)))
    for index in set(transform.tolist()) - {IDENTITY}:
        rows = transform == index
        values[rows] = TRANSFORMS[TRANSFORM_NAMES[index]].apply(values[rows])
    return values


def _count_levels(x: Floats, limit: int) -> Ints:
    """Count each column's distinct values, up to `limit`."""
    levels = 1 + np.count_nonzero(np.diff(np.sort(x[:MIN_BLOCK_ROWS], axis=0), axis=0), axis=0)
    if len(x) > MIN_BLOCK_ROWS:
        for j in np.flatnonzero(levels < limit):
            levels[j] = len(unique(x[:, j]))
    return np.minimum(levels, limit)


def _minimize_by_term(values: Ints, layout: Layout) -> Ints:
    minima = np.full(len(layout.term_names), len(values))
    np.minimum.at(minima, layout.term_of_column, values)
    return minima[layout.term_of_column]


def _summarize_factors(
    dataset: Dataset, column: Ints, transform: Ints, scale: Floats
) -> tuple[Floats, Floats]:
    """Return each factor's hash, which its multiples share, and its correlation with y."""
    weights = dataset.normalized_weights / len(dataset)
    response = dataset.y - weights @ dataset.y
    response = response / (np.abs(response).max() or 1)
    probes = np.column_stack([np.random.default_rng(0).random(len(dataset)), weights * response])
    sums, (means, squares) = np.zeros((len(column), 2)), np.zeros((2, len(column)))
    first = _apply_transforms(dataset.x[:1], column, transform) / scale[:, None]
    for rows in iterate_row_blocks(len(dataset), len(column)):
        values = _apply_transforms(dataset.x[rows], column, transform)
        values /= scale[:, None]
        sums += values @ probes[rows]
        values -= first
        means += values @ weights[rows]
        squares += np.square(values, out=values) @ weights[rows]
    spreads = np.sqrt(np.maximum(squares - means**2, 0))
    return np.abs(sums[:, 0]) / len(dataset), np.abs(sums[:, 1]) / np.where(spreads, spreads, 1)


def _find_distinct(
    precedence: Ints, fingerprint: Floats, x: Floats, column: Ints, transform: Ints, scale: Floats
) -> Ints:
    """Of factors that are multiples of each other, return the first in order of precedence."""
    order = np.argsort(fingerprint)
    run = np.empty_like(order)
    run[order] = np.cumsum(np.diff(fingerprint[order], prepend=-1) > 1e-13)
    repeated = np.zeros(len(order), dtype=bool)
    first: dict[int, int] = {}
    for f in precedence[np.bincount(run)[run[precedence]] > 1]:
        if (earlier := first.setdefault(run[f], f)) != f:
            pair = np.array([earlier, f])
            a, b = _apply_transforms(x, column[pair], transform[pair]) / scale[pair, None]
            repeated[f] = min(np.abs(a - b).max(), np.abs(a + b).max()) < 1e-13
    return np.flatnonzero(~repeated)


def sort_monomials(monomials: Iterable[Monomial]) -> list[Monomial]:
    """Order by degree, and then by column."""
    return sorted(monomials, key=lambda term: (sum(factor.power for factor in term), term))
