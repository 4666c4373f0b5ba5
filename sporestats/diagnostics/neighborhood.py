"""The terms near a polynomial fit: those that could replace one of its own, or confound it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb

import numpy as np

from sporestats.core.arrays import Flags, Ints, find_largest
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.core.terms import TRANSFORMS, Factor, Monomial
from sporestats.diagnostics.controls import find_treatments, fit_double_selection
from sporestats.diagnostics.inference import has_enough_groups, has_enough_rows, require_regression
from sporestats.diagnostics.limits import RANK_TOLERANCE, sample_rows
from sporestats.diagnostics.regression import Regression
from sporestats.solvers.least_squares import build_basis
from sporestats.solvers.subset import normalize_rows

# Limit on the most correlated columns, and selected ones, that are tried in place of a factor.
_MAX_CORRELATES = 3


@dataclass(frozen=True, eq=False)
class Neighborhood:
    """`dataset` has a column for each of `terms`, of which the first `fit_count` are the fit's."""

    terms: list[Monomial]
    fit_count: int
    dataset: Dataset
    family: Family
    layout: Layout

    @classmethod
    def from_equation(
        cls, equation: Equation, dataset: Dataset, family: Family, layout: Layout
    ) -> "Neighborhood":
        """Add every column, its centred square, and each term with one factor dropped or replaced.

        Beside raw products, linear terms are also multiplied by each of the fit's columns.
        `dataset` has been through `merge_observations`.
        """
        x = dataset.x
        means = dataset.row_counts @ x / dataset.observation_count
        is_flag = ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0)
        others: list[Monomial] = [(Factor(j),) for j in range(x.shape[1])]
        others += [
            (Factor(j, power=2, origin=means[j]),) for j in np.flatnonzero(~is_flag).tolist()
        ]
        correlates = _find_correlates(dataset, equation.columns)
        others += [edit for t in equation.monomials for edit in _edit_term(t, correlates, dataset)]
        if is_raw(equation.monomials):
            factors = [Factor(j) for j in equation.columns.tolist()]
            singles = [term for term in equation.monomials if compute_degree(term) == 1]
            others += [tuple(sorted((*t, factor))) for t in singles for factor in factors]
        known = {(), *equation.monomials}
        others = [term for term in dict.fromkeys(others) if term not in known]
        with np.errstate(all="ignore"):
            basis = build_basis(others, x)
            defined = np.flatnonzero(np.isfinite(np.einsum("ij,ij->j", basis, basis)))
        values = np.column_stack([equation.build_basis(x[:, equation.columns]), basis[:, defined]])
        terms = [*equation.monomials, *(others[j] for j in defined)]
        return cls(terms, len(equation.monomials), dataset.with_predictors(values), family, layout)

    @cached_property
    def linear_indices(self) -> Ints:
        """For each design column, the index of its linear term."""
        indices = {term: j for j, term in enumerate(self.terms)}
        return np.array([indices[Factor(j),] for j in range(len(self.layout.column_names))], int)

    @cached_property
    def kept_indices(self) -> Ints:
        return self.linear_indices[self.layout.kept_columns]

    def find_terms(self, columns: Ints | list[int]) -> Flags:
        """Return which terms have a factor from those design columns."""
        members = set(np.asarray(columns).tolist())
        return np.array([any(f.column in members for f in term) for term in self.terms], bool)

    def count_candidates(self, term: Monomial) -> float:
        """Return the term's Bonferroni divisor among all polynomial terms, of any degree.

        Degree d shares 1 / d(d + 1) of the level equally, and a transform costs its alternatives.
        """
        degree = compute_degree(term)
        transformed = sum(factor.transform != "identity" for factor in term)
        count = comb(len(self.linear_indices) + degree - 1, degree) * degree * (degree + 1)
        return float(count * (2 * len(TRANSFORMS)) ** transformed)

    def fit_terms(self, indices: Ints | list[int]) -> Regression:
        dataset = self.dataset.with_predictors(self.dataset.x[:, indices])
        return require_regression(dataset, self.family, self.layout.intercept)

    def fit_kept_terms(self) -> tuple[Regression, Ints]:
        """Return the double-selection regression, and the kept columns' indices in it.

        The fit's other terms in a treatment stay, so that its coefficient keeps its meaning.
        """
        treatments = find_treatments(self.layout)
        is_derived, is_forced = self.find_terms(treatments), np.zeros(len(self.terms), bool)
        is_forced[: self.fit_count] = is_derived[: self.fit_count]
        is_forced[self.kept_indices] = True
        count, linear = self.fit_count, self.dataset.x[:, self.linear_indices]
        is_tall = has_enough_rows(self.dataset, self.family, linear.shape[1] + count)
        if is_tall and has_enough_groups(self.dataset.with_predictors(linear)):
            is_forced[self.linear_indices] = True
        used = np.flatnonzero(is_forced | ~is_derived)
        regression, columns = fit_double_selection(
            self.dataset.with_predictors(self.dataset.x[:, used]),
            self.family,
            self.layout.intercept,
            used.searchsorted(self.linear_indices[treatments]),
            np.flatnonzero(is_forced[used]),
        )
        return regression, self.layout.intercept + used[columns].searchsorted(self.kept_indices)


def compute_degree(term: Monomial) -> int:
    return sum(factor.power for factor in term)


def is_raw(terms: Sequence[Monomial]) -> bool:
    """Whether the terms include products, none of them centred, so that zero has a meaning."""
    products = [term for term in terms if compute_degree(term) > 1]
    return bool(products) and not any(factor.origin for term in products for factor in term)


def _find_correlates(dataset: Dataset, columns: Ints) -> dict[int, list[int]]:
    x = dataset.x[sample_rows(dataset)].T
    x = normalize_rows(x - x.mean(axis=1, keepdims=True), RANK_TOLERANCE * np.abs(x).max(axis=1))
    correlates = {}
    for j in columns.tolist():
        sizes = np.abs(x @ x[j])
        closest = find_largest(sizes, _MAX_CORRELATES + 1)
        selected = columns[find_largest(sizes[columns], _MAX_CORRELATES + 1)]
        correlates[j] = np.setdiff1d(np.append(closest, selected), j).tolist()
    return correlates


def _edit_term(
    term: Monomial, correlates: Mapping[int, list[int]], dataset: Dataset
) -> Iterator[Monomial]:
    for k, factor in enumerate(term):
        rest = term[:k] + term[k + 1 :]
        lowered = rest + (factor._replace(power=factor.power - 1),) * (factor.power > 1)
        yield from (rest, tuple(sorted(lowered)))
        for column in correlates[factor.column]:
            with np.errstate(all="ignore"):
                values = TRANSFORMS[factor.transform].apply(dataset.x[:, column])
                mean = float(dataset.row_counts @ values / dataset.observation_count)
            substitute = factor._replace(column=column, origin=mean if factor.origin else 0.0)
            yield tuple(sorted((*rest, substitute)))
            yield tuple(sorted((*lowered, substitute._replace(power=1))))
