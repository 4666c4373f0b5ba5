"""What a linear screen missed: terms of other columns that explain a polynomial's residual."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats, Ints, find_largest, iterate_row_blocks
from sporestats.methods.spore_lasso.expansion import GRAM_RESOLUTION
from sporestats.methods.spore_lasso.problem import PolynomialProblem
from sporestats.solvers.interactions import find_strongest_pairs
from sporestats.solvers.polynomial.candidates import Candidates, ResidualFit

# Limit on the parent terms that are extended, and on the terms proposed, in one round.
_MAX_PROPOSALS = 40


class _Proposals(NamedTuple):
    """Terms, the excess of their chi-squared statistic, and the share of the RSS they explain."""

    products: Ints
    excesses: Floats
    shares: Floats


@dataclass(frozen=True, eq=False)
class ResidualScreen:
    """Score tests on the residual of the least-squares fit on the terms `active`.

    A term is proposed if its statistic exceeds that of the best of as many useless terms,
    2 log(count), by AIC's 2. The next adaptive lasso decides whether it is selected.
    """

    problem: PolynomialProblem
    active: Ints

    def find_missed_terms(self, expanded: Ints, min_share: float) -> Ints:
        """Return the best term for each column outside `expanded`, best first."""
        if self._residual_dof < 2 or self._unexplained_share <= GRAM_RESOLUTION:
            return self.active[:0]
        proposals = [self._extensions, self._pairs]
        found = self._select_best(expanded, min_share, proposals)
        if self.problem.factors.degree > 2 and (self._unexplained_share > 0.5 or not len(found)):
            found = self._select_best(expanded, min_share, [*proposals, self._variance_predictors])
        return found

    def _select_best(self, expanded: Ints, min_share: float, proposals: list[_Proposals]) -> Ints:
        products, excesses, shares = map(np.concatenate, zip(*proposals, strict=True))
        columns = self.problem.factors.column[products]
        outside = np.where(np.isin(columns, expanded), -1, columns)
        # Ties go to the earlier term, which is the same one in any units.
        excesses = excesses - np.linspace(0, 1e-3, len(excesses))
        excesses[(outside < 0).all(axis=1) | (shares <= min_share)] = 0
        order = find_largest(excesses, int(np.count_nonzero(excesses > 0)))
        # A term represents a column that the fit does not use yet, if it has one.
        novelty = (outside >= 0) * (2 - np.isin(products, self.active))
        owners = outside[np.arange(len(outside)), novelty.argmax(axis=1)]
        first = np.sort(np.unique(owners[order], return_index=True)[1])
        return products[order[first[:_MAX_PROPOSALS]]]

    @property
    def _residual_dof(self) -> float:
        return self.problem.count - len(self.active) - 1

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self.problem.factors, self.problem.dataset, self.problem.intercept)

    @cached_property
    def _fit(self) -> ResidualFit:
        return ResidualFit.from_products(self._candidates, list(map(tuple, self.active.tolist())))

    @cached_property
    def _residuals(self) -> Floats:
        return self._fit.residual / self._candidates.root_weights

    @cached_property
    def _unexplained_share(self) -> float:
        y, weights = self.problem.dataset.y, self.problem.dataset.total_weights
        centered = y - np.average(y, weights=weights) * self.problem.intercept
        return float(self._fit.rss / (weights @ centered**2))

    @cached_property
    def _extensions(self) -> _Proposals:
        """Any factor, alone or times a divisor of an active term, added or exchanged for a term."""
        factors, candidates, dof = self.problem.factors, self._candidates, self._residual_dof
        terms = map(tuple, self.active.tolist())
        divisors = (divisor for term in terms for divisor in candidates.list_divisors(term))
        distinct = dict.fromkeys([(0,) * factors.degree, *(d for d in divisors if not d[0])])
        parents = candidates.factors.stack_products(list(distinct)[:_MAX_PROPOSALS])
        gains, exchanges = self._fit.score_moves(candidates, parents, np.arange(1, len(factors)))
        parent, factor = np.divmod(np.arange(len(gains)), len(factors) - 1)
        shares = gains / self._fit.rss
        exchange_shares = -exchanges.min(0, initial=0) / self._fit.rss
        test_counts = len(factors.identity_indices) * np.where(parent, len(parents), 1)
        # An exchange adds no parameter, and needs only to be significant on its own.
        excesses = np.maximum(shares * dof - 2 * np.log(test_counts) - 2, exchange_shares * dof - 4)
        passed = excesses > 0
        products = factors.extend_products(parents[parent[passed]], factor[passed] + 1)
        excesses = excesses[passed] * factors.are_admissible(products)
        return _Proposals(products, excesses, shares[passed])

    @cached_property
    def _pairs(self) -> _Proposals:
        """Squares, and products of two columns, that need no main effect to be detected."""
        problem, factors, dataset = self.problem, self.problem.factors, self.problem.dataset
        if factors.degree < 2:
            return _Proposals(self.active[:0], np.zeros(0), np.zeros(0))
        column_factors = factors.build_column_index(dataset.matrix.shape[1])
        weights = dataset.normalized_weights
        pairs = find_strongest_pairs(dataset.x, self._residuals, weights, _MAX_PROPOSALS)
        first, second = column_factors[pairs.first], column_factors[pairs.second]
        products = factors.extend_products(problem.build_linear_terms(first), second)
        shares = pairs.strength / len(dataset)
        excesses = shares * problem.count - 2 * np.log(len(factors.identity_indices) ** 2)
        is_valid = (first * second > 0) & factors.are_admissible(products)
        return _Proposals(products, excesses * is_valid, shares)

    @cached_property
    def _variance_predictors(self) -> _Proposals:
        """Columns whose magnitude predicts the residual's: the only sign of a symmetric triple."""
        problem, x = self.problem, self.problem.dataset.x
        indices = problem.factors.identity_indices
        weights = problem.dataset.normalized_weights / len(x)
        sizes = np.abs(self._residuals) / (weights @ np.abs(self._residuals)) - 1
        columns, scales = problem.factors.column[indices], problem.factors.scale[indices]
        means, sums = (weights @ x)[columns], np.zeros((3, len(columns)))
        for rows in iterate_row_blocks(*x.shape):
            distances = np.abs(x[rows][:, columns] - means) / scales
            sums[:2] += np.array([weights[rows], weights[rows] * sizes[rows]]) @ distances
            sums[2] += weights[rows] @ distances**2
        variances = np.maximum(sums[2] - sums[0] ** 2, 1e-6 * sums[2]) * (weights @ sizes**2)
        shares = np.maximum(sums[1], 0) ** 2 / np.maximum(variances, 1e-20 * sums[2] + 1e-300)
        excesses = shares * problem.count - 2 * np.log(len(columns)) - 2
        return _Proposals(problem.build_linear_terms(indices), excesses, shares)
