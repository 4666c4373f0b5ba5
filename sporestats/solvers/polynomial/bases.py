"""Two hypotheses about a polynomial, each with its pool of terms and its prior.

A *law* is a few raw products such as `n^2:k`, in which a variable's zero has a meaning. An
*expansion* is a series in centred variables, which approximates any smooth function near the data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import ClassVar

import numpy as np
from scipy.special import binom

from sporestats.core.arrays import Floats, find_largest, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.solvers.interactions import find_strongest_pairs
from sporestats.solvers.polynomial.candidates import Candidates, Product, ResidualFit
from sporestats.solvers.polynomial.factors import COMPLEMENT, IDENTITY, LOG, SQRT, Factors
from sporestats.solvers.polynomial.shortlist import build_shortlist
from sporestats.solvers.posterior.model import TermPrior, build_urn, compute_log_set_prior
from sporestats.solvers.subset import SHORTLIST_SIZE, Subset

# The (degree, number of variables) of each class of terms after the linear one; 3 stands for more.
_CLASSES = np.array([(1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (3, 3)])
# Prior: a reciprocal with this share of its range in one gap acts as an indicator of the least
# value. The data say nothing of its shape in that gap, so it enters only on overwhelming evidence.
_SPIKE_GAP_SHARE, _SPIKE_LOG_ODDS = 0.9, -15.0


@dataclass(frozen=True, eq=False)
class PolynomialBasis:
    """Terms fall into classes, each with its own inclusion rate, which the data teach.

    Attributes
    ----------
    rounded : the same factors, with origins that are short enough to print.
    linear_weight : the first shape of the linear terms' Beta prior; above 1, most are expected in.
    concentration : that of the Pólya urn by which terms favour the variables already in use.
    slab_priors : those of the linear terms and, if there is a second, of the others.
    max_share : the limit on the terms, as a share of the residual degrees of freedom.
    """

    factors: Factors
    layout: Layout
    rounded: Factors

    linear_weight: ClassVar[float]
    concentration: ClassVar[float]
    slab_priors: ClassVar[list[tuple[float, float, float]]]
    max_share: ClassVar[float]

    @cached_property
    def kept(self) -> list[Product]:
        return self.factors.list_kept_products(self.layout)

    def evaluate_terms(self, terms: Sequence[Product], x: Floats) -> Floats:
        return self.factors.evaluate_products(self.factors.stack_products(terms), x)

    def get_columns(self, term: Product) -> list[int]:
        return [int(self.factors.column[index]) for index in term if index]

    def build_prior(self, terms: Sequence[Product], max_terms: int, dof: float) -> TermPrior:
        factors, products = self.factors, self.factors.stack_products(terms)
        variable = factors.variable[products]
        is_first = (products > 0) & (np.diff(variable, axis=1, prepend=-1) != 0)
        is_curved = np.isin(factors.column, factors.column[factors.identity_indices])
        is_curved &= ~np.isin(factors.transform, (IDENTITY, COMPLEMENT))
        degrees, curve_counts = (products > 0).sum(axis=1), is_curved[products].sum(axis=1)
        shapes = np.minimum(np.column_stack([degrees, is_first.sum(axis=1)]), 3)
        classes = 1 + (shapes[:, None] == _CLASSES).all(axis=2).argmax(axis=1)
        classes[(degrees == 1) & (curve_counts == 0)] = 0

        # A class's size counts its terms outside the pool too.
        variable_count = max(factors.variable_count, 1)
        linear, curved = len(np.unique(factors.column)) - 1, is_curved.sum()
        per_variable = (linear + curved) / variable_count
        with_powers = np.count_nonzero(factors.max_count[1:] > 1) / variable_count
        degree, width = _CLASSES[1:].T
        sizes = binom(variable_count, width) * binom(degree - 1, width - 1)
        sizes *= per_variable ** (width - 1) * np.where(degree > width, with_powers, per_variable)
        counts = np.arange(min(max_terms, len(terms), int(self.max_share * dof) + 1) + 1)
        # This rate makes a nonlinear class's count about geometric, with a mean of three.
        table = [compute_log_set_prior(counts, size, 1, 1 + size / 3) for size in (curved, *sizes)]
        table.insert(0, compute_log_set_prior(counts, linear, self.linear_weight, 1))

        codes = np.unique(np.append(-1, variable), return_inverse=True)[1][1:] - 1
        variables = np.where(is_first, codes.reshape(variable.shape), -1)
        has_spike = (factors.gap_share[products] > _SPIKE_GAP_SHARE).any(axis=1)
        return TermPrior(
            log_odds=_SPIKE_LOG_ODDS * has_spike - curve_counts * (degrees > 1) / 2,
            classes=classes,
            variables=variables,
            table=np.array(table)[:, None].repeat(variables.max(initial=0) + 2, axis=1),
            slabs=np.minimum(classes, len(self.slab_priors) - 1),
            slab_priors=np.array(self.slab_priors),
            is_positive=np.zeros(len(terms), dtype=bool),
            urn=build_urn(variable_count, self.concentration, len(counts) * factors.degree),
        )


class Law(PolynomialBasis):
    """Few terms in few variables, with large coefficients of very different sizes."""

    linear_weight, concentration, max_share = 1.0, 5.0, 0.5
    slab_priors = [(2.0, 30.0, 3.0)]

    def propose_terms(self, working: Dataset, active: list[Product], _: Floats) -> list[Product]:
        candidates = Candidates(self.factors, working, self.layout.intercept)
        # A draw's terms can be linearly dependent.
        active = Subset.from_terms(candidates.build_pool(active), range(len(active))).keys
        active = active[: max(len(working) - 2, 0)]
        fit = ResidualFit.from_products(candidates, active)
        noise = max(fit.rss / working.effective_count, 1e-300)
        shortlist = build_shortlist(candidates, active, fit, noise, 2 * _count_proposals(working))
        return list(chain(shortlist, *map(candidates.list_divisors, active)))


class Expansion(PolynomialBasis):
    """Most of the linear terms and some others, all of them shrunk."""

    linear_weight, concentration, max_share = 2.0, np.inf, 1.0
    slab_priors = [(2.0, 10.0, np.inf)] * 2

    @classmethod
    def from_factors(
        cls, factors: Factors, layout: Layout, dataset: Dataset, only_logs: bool
    ) -> "Expansion":
        """Centre each column, and its log (or else its root) if that is less skewed.

        With `only_logs`, any log replaces its column. A column with two values is centred at the
        commoner one. A factor's levels are not centred, nor is a column whose mean is near zero.
        """
        means, spreads, skews, low, high = _describe_factors(factors, dataset)
        transform, plain = factors.transform, factors.build_column_index(len(layout.column_names))
        is_log = transform == LOG
        has_log = np.isin(factors.column, factors.column[is_log])
        is_root = (transform == SQRT) & ~has_log
        is_less_skewed = np.abs(skews) < np.abs(skews[np.append(plain, 0)[factors.column]])
        is_used = (transform == IDENTITY) | (is_log | is_root) & is_less_skewed

        if only_logs:
            is_used = np.where(has_log, is_log, is_used)
        is_flag, is_plain = factors.max_count == 1, transform == IDENTITY
        is_level = np.bincount(factors.group[is_plain] + 1)[factors.group + 1] > 1
        origin = np.where(is_flag, np.where(means - low > high - means, high, low), means)
        origin[is_level | ~is_flag & is_plain & (np.abs(means) < spreads / 4)] = origin[0] = 0
        scale = np.maximum(high - origin, origin - low) * factors.scale
        step = 10 ** np.floor(np.log10(spreads * factors.scale / 5))
        rounded = np.round(origin * factors.scale / step) * step
        origin *= factors.scale
        rounded = np.array([float(f"{value:.15g}") for value in np.where(is_flag, origin, rounded)])
        exact, short = (
            replace(factors, origin=values, scale=scale).select_factors(np.flatnonzero(is_used)[1:])
            for values in (origin, rounded)
        )
        return cls(exact, layout, short)

    def propose_terms(
        self, working: Dataset, active: list[Product], residual: Floats
    ) -> list[Product]:
        """Return the single factors, and the best products of a factor and a likely parent."""
        factors, count = self.factors, 2 * _count_proposals(working)
        candidates, indices = Candidates(factors, working, True), np.arange(1, len(factors))
        weighted = residual * candidates.root_weights
        if len(indices) > count:
            constant = factors.stack_products([candidates.pad_product(())])
            gains = candidates.compute_marginal_gains(constant, indices, weighted, False)[0]
            pairs = find_strongest_pairs(working.x, residual, working.total_weights, count // 8)
            paired = factors.build_column_index(working.x.shape[1])[np.append(*pairs[:2])]
            best = indices[find_largest(gains, count)]
            indices = np.setdiff1d(np.concatenate([best, paired, *active]), 0)
        known = [candidates.pad_product([index]) for index in indices.tolist()]
        known += chain(*map(candidates.list_divisors, active))
        # An odd function has a cube without a square.
        squared = indices[(factors.max_count[indices] > 2) & (factors.degree > 2)].tolist()
        squares = (candidates.pad_product([index, index]) for index in squared)
        parents = factors.stack_products(dict.fromkeys(t for t in (*known, *squares) if not t[0]))
        if not len(parents) or not weighted.any():
            return known
        gains = candidates.compute_marginal_gains(parents, indices, weighted, False).ravel()
        gains *= working.effective_count / (weighted @ weighted)
        products = factors.combine_products(parents, indices)
        # The best of m terms gains about 2 log m by chance, and each further variable multiplies m.
        widths = np.count_nonzero(np.diff(factors.variable[products], axis=1, prepend=-1), axis=1)
        gains -= 2 * np.log(len(factors)) * widths + np.linspace(0, 1e-5, len(gains))
        is_admissible = factors.are_admissible(products)
        products, gains = products[is_admissible], gains[is_admissible]
        ranked = dict.fromkeys(map(tuple, products[find_largest(gains, 2 * count)].tolist()))
        return known + list(ranked)[:count]


class SparseExpansion(Expansion):
    """Centred terms under a law's prior. Only a clear effect counts as a term's inclusion."""

    linear_weight, concentration, max_share = Law.linear_weight, Law.concentration, Law.max_share
    slab_priors = Law.slab_priors


def _count_proposals(working: Dataset) -> int:
    """Many observations leave few terms in doubt, and make each one costly."""
    return SHORTLIST_SIZE // (4 if working.observation_count > SHORTLIST_SIZE**2 else 1)


def _describe_factors(factors: Factors, dataset: Dataset) -> list[Floats]:
    """Return the scaled factors' means, standard deviations, skewnesses, minima and maxima."""
    shares = dataset.row_counts / dataset.observation_count
    blocks = list(iterate_row_blocks(len(dataset), len(factors)))
    means = np.sum([factors.compute_values(dataset.x[rows]) @ shares[rows] for rows in blocks], 0)
    moments, (low, high) = np.zeros((2, len(factors))), np.full((2, len(factors)), [[1.0], [-1.0]])
    for rows in blocks:
        values = factors.compute_values(dataset.x[rows])
        low, high = np.minimum(low, values.min(axis=1)), np.maximum(high, values.max(axis=1))
        values -= means[:, None]
        moments += [values**2 @ shares[rows], values**2 * values @ shares[rows]]
    spreads = np.sqrt(np.maximum(moments[0], 1e-100))
    return [means, spreads, moments[1] / spreads**3, low, high]
