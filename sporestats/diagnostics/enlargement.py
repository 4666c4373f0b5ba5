"""Which terms join an equation's own in the regression behind its effects and intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement, product

import numpy as np
from scipy.linalg import orth

from sporestats.core.arrays import iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.procedure import Fit
from sporestats.core.terms import Factor, Monomial, get_monomial_columns
from sporestats.design import Design
from sporestats.diagnostics.controls import fit_double_selection
from sporestats.diagnostics.debiasing import (
    RegressionUncertainty,
    RowUncertainty,
    fit_terms,
    summarize_for_rows,
)
from sporestats.diagnostics.extrapolation import select_power
from sporestats.diagnostics.inference import get_equation
from sporestats.diagnostics.limits import EPSILON, RANK_TOLERANCE, TINY, sample_rows
from sporestats.diagnostics.uncertainty import Uncertainty
from sporestats.solvers.least_squares import build_basis, compute_r_factor

# Limit on the columns whose squares and products are candidates, which makes 210 of those.
_MAX_CROSSED_COLUMNS = 20
_TRANSFORMS_BY_POWER = {1.0: "identity", 0.5: "sqrt", 0.0: "log"}


@dataclass(eq=False)
class LinearEnlargement:
    """Every column if `is_full`, and otherwise those that double selection picks.

    `dataset` has been through `merge_observations`. A method may raise `NotEstimable`.
    """

    design: Design
    dataset: Dataset
    fit: Fit
    is_full: bool

    def fit_effects(self, variables: Sequence[str], is_curve: bool) -> Uncertainty:
        if self.is_full:
            return self._full_regression
        own = [j for name in variables for j in self._columns_by_variable[name]]
        return self._select_controls(
            [(Factor(j),) for j in own], self._kept_terms, self._linear_terms
        )

    @cached_property
    def for_rows(self) -> RowUncertainty:
        """For new rows, which have only the selected variables."""
        selected = get_equation(self.fit).monomials
        used = set(selected)
        others = [term for term in self._linear_terms + self._list_products([]) if term not in used]
        fitted = self._fit_terms(selected)
        # The terms that selection missed, or took by chance, are in proportion to its size.
        step_count = len(others) if self._is_exhaustive else len(selected) + 2
        return summarize_for_rows(self.dataset, fitted, others, step_count)

    @property
    def _is_exhaustive(self) -> bool:
        return self.is_full

    @cached_property
    def _full_regression(self) -> Uncertainty:
        return self._fit_terms(self._linear_terms)

    @cached_property
    def _columns_by_variable(self) -> dict[str, list[int]]:
        return self.design.specification.group_by_variable(np.arange(self.dataset.matrix.shape[1]))

    @property
    def _linear_terms(self) -> list[Monomial]:
        return [(Factor(j),) for j in range(self.dataset.matrix.shape[1])]

    @property
    def _kept_terms(self) -> list[Monomial]:
        return [(Factor(j),) for j in self.design.layout.kept_columns.tolist()]

    def _list_products(self, columns: list[int]) -> list[Monomial]:
        return []

    def _fit_terms(self, terms: Sequence[Monomial]) -> RegressionUncertainty:
        return fit_terms(self.dataset, self.fit.family, self.design.layout.intercept, terms)

    def _select_controls(
        self, tested: list[Monomial], forced: list[Monomial], candidates: list[Monomial]
    ) -> Uncertainty:
        """Add the `candidates` that predict the response or a `tested` term."""
        terms = list(dict.fromkeys([*tested, *forced, *candidates]))
        tested_count, fixed_count = len(set(tested)), len({*tested, *forced})
        pool = self.dataset.with_predictors(build_basis(terms, self.dataset.x))
        fixed = np.arange(tested_count), np.arange(tested_count, fixed_count)
        intercept = self.design.layout.intercept
        regression, columns = fit_double_selection(pool, self.fit.family, intercept, *fixed)
        added = np.nan_to_num(np.asarray(regression.selection_variances)[int(intercept) :])
        return replace(self._fit_terms([terms[j] for j in columns]), selection_variances=added)


class PolynomialEnlargement(LinearEnlargement):
    """The fit's terms and the variables' own columns, with linear and quadratic controls."""

    _is_exhaustive = False

    def fit_effects(self, variables: Sequence[str], is_curve: bool) -> Uncertainty:
        groups = [self._columns_by_variable[name] for name in variables]
        own, family = [j for group in groups for j in group], self.fit.family
        selected, extra = list(get_equation(self.fit).monomials), list[Monomial]()
        if family.is_error_relative and family.link == "identity":
            # A level changes a run time by a factor, and so multiplies each term of the sum.
            flags = [Factor(j) for j in own if len(np.unique(self.dataset.x[:, j])) == 2]
            extra += [(flag, *term) for flag, term in product(flags, selected)]
        factors = [[self._center_column(j) for j in group] for group in groups if is_curve]
        extra += list(product(*factors)) * (len(factors) > 1)
        tested: list[Monomial] = [(Factor(j),) for j in own]
        forced = self._kept_terms + self._drop_spanned(tested + self._kept_terms, selected)
        tested += self._drop_spanned(tested + forced, extra)
        if factors and len(factors[0]) == 1:
            # A curve is at least as flexible as a cubic, so that its band holds a missed bend.
            (factor,), fixed = factors[0], tested + forced
            own_count = sum({f.column for f in term} == {factor.column} for term in set(fixed))
            powers = self._drop_spanned(fixed, [(factor._replace(power=k),) for k in (1, 2, 3)])
            tested += powers[: max(3 - own_count, 0)]
        # A product about other origins than a selected one would seem to predict its variables.
        linear, products = self._linear_terms, self._list_products(own)
        crossed = [linear[j] for j in get_monomial_columns(products)]
        products = self._drop_spanned(tested + forced + crossed, products, is_cumulative=False)
        return self._select_controls(tested, forced + linear * self.is_full, linear + products)

    def _list_products(self, columns: list[int]) -> list[Monomial]:
        crossed = list(dict.fromkeys(columns + self.fit.predictor.columns.tolist()))
        x = self.dataset.x
        factors = [Factor(j, origin=float(x[:, j].mean())) for j in crossed[:_MAX_CROSSED_COLUMNS]]
        return list(combinations_with_replacement(factors, 2))

    def _center_column(self, column: int) -> Factor:
        """Return the column about its mean, on the scale on which it is most symmetric."""
        values = self.dataset.x[:, column]
        power = select_power(values[sample_rows(self.dataset)], values.min())
        origin = np.mean(values**power if power else np.log(values))
        return Factor(column, _TRANSFORMS_BY_POWER[power], 1, float(origin))

    def _drop_spanned(
        self, terms: list[Monomial], extra: list[Monomial], is_cumulative: bool = True
    ) -> list[Monomial]:
        """Return those of `extra` outside the span of a constant, `terms` and any earlier ones."""
        basis, independent = build_basis([*terms, *extra], self.dataset.x), []
        basis -= basis.mean(axis=0)
        basis /= np.maximum(np.abs(basis).max(axis=0), TINY)
        r = compute_r_factor(basis[rows] for rows in iterate_row_blocks(*basis.shape))
        span, vectors = orth(r[:, : len(terms)], RANK_TOLERANCE), r[:, len(terms) :].T
        tolerances = np.sqrt(EPSILON) * np.linalg.norm(vectors, axis=1)
        vectors = vectors - vectors @ span @ span.T
        for term, vector, tolerance in zip(extra, vectors, tolerances, strict=True):
            if (length := np.linalg.norm(vector)) > tolerance:
                independent.append(term)
                if is_cumulative:
                    vectors -= np.outer(vectors @ vector / length**2, vector)
        return independent
