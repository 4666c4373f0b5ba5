"""Every product of some factors: counted, listed, and held as standardised columns."""

from dataclasses import dataclass, field
from math import comb

import numpy as np

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.solvers.polynomial.factors import IDENTITY, RECIPROCAL, SQRT, Factors

# Tolerance: the share of a sum of squares below which a Gram matrix cannot measure a residual.
GRAM_RESOLUTION = 1e-14


def count_terms(factors: Factors, indices: Ints) -> Floats:
    """Count the admissible products of the factors `indices` of degree 1, 2, ..."""
    degree = factors.degree
    _, first, group = np.unique(factors.group[indices], return_index=True, return_inverse=True)
    has_transform = np.zeros((len(first), 5), dtype=bool)
    has_transform[group, factors.transform[indices]] = True
    has_inverse_pair = has_transform[:, IDENTITY] & has_transform[:, RECIPROCAL]
    redundant_pairs = has_inverse_pair.astype(int) + has_transform[:, SQRT]
    kinds = zip(np.bincount(group), redundant_pairs, factors.max_count[indices[first]], strict=True)
    counts = np.append(1.0, np.zeros(degree))
    for size, pairs, max_count in kinds:
        # The generating function of one column's products is (1 - t²)^pairs / (1 - t)^size.
        own = [float(comb(size + power - 1, power)) for power in range(min(max_count, degree) + 1)]
        for _ in range(pairs):
            own[2:] = np.subtract(own[2:], own[:-2])
        counts = np.convolve(counts, own)[: degree + 1]
    return counts[1:]


def expand_factors(factors: Factors, indices: Ints) -> Ints:
    """List the admissible products of the ascending factors `indices`, lowest degree first."""
    groups = factors.group[indices]
    group_ends = np.searchsorted(groups, groups, side="right")
    first_partner = np.where(factors.max_count[indices] > 1, np.arange(len(indices)), group_ends)
    parents, starts = np.zeros((1, factors.degree), dtype=np.intp), np.zeros(1, dtype=np.intp)
    products = []
    for _ in range(factors.degree):
        counts = len(indices) - starts
        partners = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - len(indices), counts)
        children = np.column_stack([np.repeat(parents[:, 1:], counts, axis=0), indices[partners]])
        is_admissible = factors.are_admissible(children)
        parents, starts = children[is_admissible], first_partner[partners[is_admissible]]
        products.append(parents)
    return np.concatenate(products)


@dataclass(frozen=True, eq=False)
class TermMatrix:
    """A weighted least-squares problem on columns `(term - means) / scales` of mean square 1.

    `moment` is their mean product with `y - response_mean`, and `total` the mean square of that. A
    constant term is a column of zeros. Tall data is held as its `gram` matrix, and wide data as
    `values` and `response`, each with the roots of the rows' shares of the weight multiplied in.
    """

    means: Floats
    scales: Floats
    response_mean: float
    moment: Floats
    total: float
    gram: Floats | None = None
    values: Floats | None = None
    response: Floats | None = None
    _cached_rows: dict[int, Floats] = field(default_factory=dict)

    @classmethod
    def from_products(
        cls, factors: Factors, products: Ints, dataset: Dataset, intercept: bool
    ) -> "TermMatrix":
        n, m = len(dataset), len(products)
        share = dataset.normalized_weights / n
        root, response_mean = np.sqrt(share), float(share @ dataset.y) * intercept
        response = (dataset.y - response_mean) * root
        total = float(response @ response)
        if total <= (10 * GRAM_RESOLUTION * response_mean) ** 2:
            response, total = np.zeros(n), 0.0
        if m > n:
            values = factors.evaluate_products(products, dataset.x)
            means = values @ share * intercept
            values -= means[:, None]
            values *= root
            scales = _compute_scales(np.einsum("ij,ij->i", values, values), means)
            values *= 1 / scales[:, None]
            moment = values @ response
            return cls(means, scales, response_mean, moment, total, None, values, response)

        gram, sums, origin = np.zeros((m, m)), np.zeros((m, 2)), np.zeros(m)
        for rows in iterate_row_blocks(n, m):
            values = factors.evaluate_products(products, dataset.x[rows])
            if not rows.start:
                origin = values @ share[rows] / share[rows].sum() * intercept
            values -= origin[:, None]
            values *= root[rows]
            gram += values @ values.T
            sums += values @ np.column_stack([root[rows] * intercept, response[rows]])
        shift, moment = sums.T
        gram -= np.outer(shift, shift)
        scales = _compute_scales(gram.diagonal(), origin + shift)
        gram /= scales
        gram /= scales[:, None]
        return cls(origin + shift, scales, response_mean, moment / scales, total, gram)

    def __len__(self) -> int:
        return len(self.moment)

    def select_terms(self, indices: Ints) -> "TermMatrix":
        parts = self.means[indices], self.scales[indices], self.response_mean, self.moment[indices]
        return TermMatrix(*parts, self.total, self.compute_gram_block(indices))

    def compute_gram_block(self, indices: Ints) -> Floats:
        """Return the Gram matrix of some columns."""
        if self.values is None:
            assert self.gram is not None
            return self.gram.take(indices, axis=0).take(indices, axis=1)
        selected = self.values[indices]
        return selected @ selected.T

    def compute_gram_rows(self, indices: Ints) -> Floats:
        """Return some rows of the whole Gram matrix."""
        if self.values is None:
            assert self.gram is not None
            return self.gram[indices]
        if new := [j for j in indices.tolist() if j not in self._cached_rows]:
            self._cached_rows.update(zip(new, self.values[new] @ self.values.T, strict=True))
        rows = [self._cached_rows[j] for j in indices.tolist()]
        return np.array(rows).reshape(len(indices), len(self))


def _compute_scales(squares: Floats, means: Floats) -> Floats:
    is_varying = squares > (10 * GRAM_RESOLUTION * means) ** 2 + 1e-280
    return np.sqrt(np.where(is_varying, squares, np.inf))
