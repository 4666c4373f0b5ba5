"""The few hundred polynomial terms that a round of the search considers."""

from collections.abc import Sequence
from itertools import combinations, islice
from math import comb

import numpy as np

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Floats, find_largest
from sporestats.solvers.interactions import find_strongest_pairs
from sporestats.solvers.polynomial.candidates import Candidates, Product, ResidualFit
from sporestats.solvers.polynomial.factors import IDENTITY
from sporestats.solvers.subset import SHORTLIST_SIZE

# Limit on the bundles of a round. Each costs a descent, and lower ranks are seldom accepted.
_BUNDLE_COUNT = 6


def build_shortlist(
    candidates: Candidates, active: Sequence[Product], fit: ResidualFit, noise: float, count: int
) -> list[Product]:
    """Return the best adds and exchanges among (a product of active factors) × (any factor).

    `noise` is the RSS that one unit of penalty is worth. The best terms are mostly variants of one
    missing effect, so each parent, each factor and each active term also has a quota.
    """
    factors, parents = candidates.factors, candidates.list_parents(active)
    used, screened = factors.stack_products(active).ravel(), np.arange(1, len(factors))
    if len(screened) > 1.5 * SHORTLIST_SIZE:
        gains = candidates.compute_marginal_gains(parents, screened, fit.residual, False)
        gains = (gains / (1 + np.count_nonzero(parents, axis=1))[:, None]).max(axis=0)
        screened = np.union1d(screened[find_largest(gains, SHORTLIST_SIZE)], used[used > 0])
    if not (width := len(screened)):
        return []
    products = factors.combine_products(parents, screened)
    is_new = ~np.isin(factors.variable, factors.variable[used])
    penalty = 1.5 * (1 + (factors.transform != IDENTITY) / 2)
    penalty += np.log(len(factors)) * is_new + np.linspace(0, 1e-3, len(factors))
    penalty[0] = 0
    is_admissible = factors.are_admissible(products)
    penalty = np.where(is_admissible, penalty[products].sum(axis=1), np.inf)
    # The same term comes from several parents, and only rounding error would rank those.
    penalty += np.linspace(0, 1e-5, len(penalty))

    gains, exchange_costs = fit.score_moves(candidates, parents, screened)
    merit = gains / noise - penalty
    grid = merit.reshape(len(parents), width)
    by_parent = np.arange(len(parents)) * width + grid.argmax(axis=1)
    diverse = np.concatenate([by_parent, grid.argmax(axis=0) * width + np.arange(width)])
    quota = int(np.clip(count // (3 * len(active) + 1), 3, 12))
    exchanges = (find_largest(row, quota) for row in -exchange_costs / noise - penalty)
    best_diverse = diverse[find_largest(merit[diverse], count // 3)]
    main_effects, best = find_largest(grid[0], count // 6), find_largest(merit, 3 * count)
    order = np.concatenate([main_effects, *exchanges, best_diverse, best])
    distinct = dict.fromkeys(map(tuple, products[order[is_admissible[order]]].tolist()))
    return list(islice(distinct, count))


def find_bundles(
    candidates: Candidates, active: Sequence[Product], residual: Floats, noise: float
) -> list[list[Product]]:
    """Return products of centred columns that explain the residual, each as its raw terms.

    No single raw term shows a product without main effects, or curvature far from zero.
    """
    factors, plain = candidates.factors, candidates.factors.identity_indices
    if factors.degree == 1 or not len(plain) or not residual.any():
        return []
    pairs = _list_pairs(candidates, plain.tolist(), residual)
    known = list(map(tuple, candidates.list_parents(active)[1:].tolist()))
    known += [candidates.pad_product(pair[-1:]) for pair in pairs] + pairs * (factors.degree > 2)
    parents = factors.stack_products(dict.fromkeys(known))
    gains = candidates.compute_marginal_gains(parents, plain, residual, True) / noise
    # The best of p^degree products gains about 2 log(p^degree) by chance.
    gains -= 2 * np.log(len(plain)) * (np.count_nonzero(parents, axis=1)[:, None] + 1)
    # Products at chance level are worth a restart only among few unused columns.
    if gains.max(initial=0) <= 0 and comb(max(len(plain) - len(active), 0), 2) > SHORTLIST_SIZE:
        return []
    parent, factor = np.divmod(find_largest(gains.ravel(), SHORTLIST_SIZE), len(plain))
    products = factors.extend_products(parents[parent], plain[factor])
    best = dict.fromkeys(map(tuple, products[factors.are_admissible(products)].tolist()))
    divisors = (candidates.list_divisors(product)[::-1] for product in best)
    bundles = list(islice((terms for terms in divisors if set(terms) - set(active)), _BUNDLE_COUNT))
    return [*bundles[: _BUNDLE_COUNT // 2], [term for bundle in bundles for term in bundle]]


def _list_pairs(candidates: Candidates, plain: list[int], residual: Floats) -> list[Product]:
    """Return all products of two untransformed factors, or the strongest if they are many."""
    dataset, root = candidates.dataset, candidates.root_weights
    if len(plain) ** 2 * dataset.observation_count <= BLOCK_VALUE_COUNT:
        pairs = [*combinations(plain, 2), *zip(plain, plain, strict=True)]
        return list(map(candidates.pad_product, pairs))
    factor_of_column = candidates.factors.build_column_index(dataset.x.shape[1])
    best = find_strongest_pairs(dataset.x, residual / root, root**2, SHORTLIST_SIZE // 4)
    indices = np.sort(factor_of_column[np.column_stack([best.first, best.second])], axis=1)
    return [candidates.pad_product(pair) for pair in indices.tolist() if all(pair)]
