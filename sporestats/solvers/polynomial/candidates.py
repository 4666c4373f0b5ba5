"""Polynomial terms, scored in bulk by matrix products over blocks of rows and never stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, islice

import numpy as np

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.solvers.least_squares import compute_r_factor
from sporestats.solvers.polynomial.factors import Factors, multiply_factors
from sporestats.solvers.subset import (
    Pool,
    compress_vectors,
    compute_exchange_costs,
    compute_reduction,
    normalize_rows,
)

Product = tuple[int, ...]

# Limit on a product's divisors, which are 2^degree. It covers every product of four factors.
_MAX_DIVISORS = 16
# Limit on the parents of a round, each of which costs a pass over all factors and rows.
_MAX_PARENTS, _MAX_PARENTS_PER_TERM = 50, 5


@dataclass(frozen=True, eq=False)
class Candidates:
    """The terms of one weighted least-squares problem."""

    factors: Factors
    dataset: Dataset
    intercept: bool

    @cached_property
    def root_weights(self) -> Floats:
        return np.sqrt(self.dataset.total_weights)

    def pad_product(self, factors: Sequence[int]) -> Product:
        return (0,) * (self.factors.degree - len(factors)) + tuple(factors)

    def compute_weighted_values(self, products: Ints, rows: slice) -> Floats:
        """Return one row per term and then one for the response, times `root_weights`."""
        terms = self.factors.evaluate_products(products, self.dataset.x[rows])
        values = np.concatenate([terms, self.dataset.y[None, rows]])
        values *= self.root_weights[rows]
        return values

    def build_pool(self, products: Sequence[Product]) -> Pool:
        array = self.factors.stack_products([self.pad_product(()), *products])
        vectors = compress_vectors(
            lambda rows: self.compute_weighted_values(array, rows), len(self.dataset), len(array)
        )
        return Pool.from_rows(vectors, self.intercept, np.arange(len(array)), products)

    def list_divisors(self, product: Product) -> list[Product]:
        """Return the product and its lower-order parts, highest degree first."""
        divisors, parts = [product], [tuple(f for f in product if f)]
        while len(parts[0]) > 1 and len(divisors) < _MAX_DIVISORS:
            parts = list(dict.fromkeys(r[:i] + r[i + 1 :] for r in parts for i in range(len(r))))
            divisors += map(self.pad_product, parts)
        return divisors[:_MAX_DIVISORS]

    def list_parents(self, active: Sequence[Product]) -> Ints:
        """Return the constant, the active terms' divisors, then other products of their factors."""
        parts = (part for product in active for part in self.list_divisors(product) if not part[0])
        parents = dict.fromkeys([self.pad_product(()), *parts])
        used = sorted({f for product in active for f in product} - {0})
        for size in range(1, self.factors.degree):
            count = max(_MAX_PARENTS + _MAX_PARENTS_PER_TERM * len(active) - len(parents), 0)
            products = islice(combinations_with_replacement(used, size), count)
            parents |= dict.fromkeys(map(self.pad_product, products))
        return self.factors.stack_products(parents)

    def compute_marginal_gains(
        self, parents: Ints, factors: Ints, residual: Floats, centre_parents: bool
    ) -> Floats:
        """Return `[parent, factor]`: the gain of their product alone, with the factor centred."""
        slope, square = np.zeros((2, len(parents), len(factors)))
        used, local = np.unique(parents, return_inverse=True)
        for rows in iterate_row_blocks(len(residual), len(parents) + len(factors)):
            x = self.dataset.x[rows]
            right = self.factors.compute_values(x, factors) - self._means[factors, None]
            left = self.factors.compute_values(x, used) - centre_parents * self._means[used, None]
            left = multiply_factors(left, local.reshape(parents.shape)) * self.root_weights[rows]
            slope += (left * residual[rows]) @ right.T
            square += np.square(left, out=left) @ np.square(right, out=right).T
        return slope**2 / np.maximum(square, 1e-300)

    @cached_property
    def _means(self) -> Floats:
        share = self.dataset.total_weights / self.dataset.total_weights.sum()
        blocks = iterate_row_blocks(len(share), len(self.factors))
        parts = [self.factors.compute_values(self.dataset.x[rows]) @ share[rows] for rows in blocks]
        return np.append(0.0, np.sum(parts, axis=0)[1:])


@dataclass(frozen=True, eq=False)
class ResidualFit:
    """A fit on all rows: `inverse` turns the weighted `terms` into an orthonormal basis."""

    terms: Ints
    inverse: Floats
    coordinates: Floats
    residual: Floats
    rss: float

    @classmethod
    def from_products(cls, candidates: Candidates, active: Sequence[Product]) -> "ResidualFit":
        constant, evaluate = candidates.pad_product(()), candidates.compute_weighted_values
        terms = candidates.factors.stack_products([constant] * candidates.intercept + list(active))
        k, blocks = len(terms), list(iterate_row_blocks(len(candidates.dataset), len(terms)))
        r = compute_r_factor(evaluate(terms, rows).T for rows in blocks)
        inverse = np.linalg.inv(r[:k, :k])
        weights = np.append(-inverse @ r[:k, k], 1)
        residual = np.concatenate([weights @ evaluate(terms, rows) for rows in blocks])
        return cls(terms, inverse, r[:k, k], residual, float(residual @ residual))

    def score_moves(
        self, candidates: Candidates, parents: Ints, factors: Ints
    ) -> tuple[Floats, Floats]:
        """Return each parent × factor's gain, and the change in RSS if it replaces each term."""
        k, a, f = len(self.terms), len(parents), len(factors)
        sums, square = np.zeros((k + 1, a, f)), np.zeros((a, f))
        for rows in iterate_row_blocks(len(self.residual), 4 * (a + f + k)):
            basis = candidates.compute_weighted_values(self.terms, rows)
            basis[:k], basis[k] = self.inverse.T @ basis[:k], self.residual[rows]
            left = candidates.compute_weighted_values(parents, rows)[:-1]
            right = candidates.factors.compute_values(candidates.dataset.x[rows], factors)
            for total, q in zip(sums, basis, strict=True):
                total += (left * q) @ right.T if a < f else left @ (right * q).T
            square += left**2 @ (right**2).T
        scaled = (sums / np.sqrt(np.maximum(square, 1e-300))).reshape(k + 1, -1)
        overlap, slope = scaled[:k], scaled[k]
        unspanned = 1 - np.einsum("ij,ij->j", overlap, overlap)
        directions = normalize_rows(self.inverse[int(candidates.intercept) :].copy())
        costs = compute_exchange_costs(directions, self.coordinates, overlap, slope, unspanned)
        return compute_reduction(slope, unspanned), costs
