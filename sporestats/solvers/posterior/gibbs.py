"""The compiled Gibbs sampler. Coefficients and noise are integrated out while the set moves.

With M the inverse of the active terms' Gram matrix plus their ridges, a `_State` holds
`M G[active]` and every term's products with the residual. Any term's odds then take constant time,
and an add or a drop is a rank-one update.
"""

import math
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.solvers.cholesky import compile_cached, compile_helper, compile_inline, compile_leaf
from sporestats.solvers.posterior.model import Moments, TermPrior

# Tolerance on a residual sum of squares or a ridge, relative to the sum of squares that it is
# subtracted from or added to. A Gram matrix resolves nothing smaller.
_RESOLUTION = 1e-12
# Tolerance: an exchange with these log odds against it would occur once in a million draws.
_NEGLIGIBLE_LOG_ODDS = 14.0


class _State(NamedTuple):
    """Row i of `inverse` and `regressions` belongs to `terms[i]`. Column -1 is the response.

    Attributes
    ----------
    counts : the number of active terms, of variables in use, and of active terms in each class.
    uses : for each variable, the number of active terms that hold it; last, their total.
    slopes, unspanned : each column's residual times the response, and times itself.
    add_odds : the change in the table's log prior, by a term's class and count of new variables.
    """

    terms: Ints
    indices: Ints
    counts: Ints
    uses: Ints
    inverse: Floats
    regressions: Floats
    slopes: Floats
    unspanned: Floats
    ridges: Floats
    add_odds: Floats


@compile_leaf
def _count_term(state: _State, prior: TermPrior, term: int, change: int) -> None:
    state.counts[0] += change
    state.counts[2 + prior.classes[term]] += change
    for variable in prior.variables[term]:
        if variable >= 0:
            state.counts[1] -= state.uses[variable] > 0
            state.uses[variable] += change
            state.uses[-1] += change
            state.counts[1] += state.uses[variable] > 0


@compile_inline
def _compute_urn_odds(state: _State, prior: TermPrior, term: int) -> float:
    """Return the urn's log odds for `term`, given the other active terms."""
    odds, own = 0.0, int(state.indices[term] >= 0)
    total = state.uses[-1] - own
    for slot in range(prior.variables.shape[1] * (prior.urn.shape[1] > 0)):
        variable = prior.variables[term, slot]
        if variable >= 0:
            odds += prior.urn[0, state.uses[variable] - own] + prior.urn[1, total]
            total += 1 - 2 * own
    return odds


@compile_leaf
def _update_add_odds(state: _State, prior: TermPrior) -> None:
    table, used, counts = prior.table, state.counts[1], state.counts[2:]
    state.add_odds[:] = -np.inf
    if state.counts[0] + 1 < table.shape[2]:
        for new in range(min(state.add_odds.shape[1], table.shape[1] - used)):
            shift = 0.0
            for c, k in enumerate(counts):
                shift += table[c, used + new, k] - table[c, used, k]
            for c, k in enumerate(counts):
                state.add_odds[c, new] = (
                    shift + table[c, used + new, k + 1] - table[c, used + new, k]
                )


@compile_leaf
def _add_term(state: _State, moments: Moments, prior: TermPrior, term: int) -> None:
    k, inverse, regressions, width = (
        state.counts[0],
        state.inverse,
        state.regressions,
        len(state.ridges),
    )
    pivot, row = max(state.unspanned[term], 0.0) + state.ridges[term], regressions[k]
    for j in range(width):
        row[j] = moments.gram[term, j]
    row[width] = moments.moment[term]
    for i in range(k):
        product = moments.gram[term, state.terms[i]]
        for j in range(width + 1):
            row[j] -= product * regressions[i, j]
    slope = row[width]
    for j in range(width + 1):
        scaled = row[j] / pivot
        state.unspanned[j] -= row[j] * scaled
        state.slopes[j] -= slope * scaled
        row[j] = scaled
    inverse[k, k] = 1 / pivot
    for i in range(k):
        inverse[i, k] = inverse[k, i] = -regressions[i, term] / pivot
    for i in range(k):
        loading = regressions[i, term]
        for j in range(k):
            inverse[i, j] -= loading * inverse[k, j]
        for j in range(width + 1):
            regressions[i, j] -= loading * row[j]
    state.terms[k], state.indices[term] = term, k
    _count_term(state, prior, term, 1)
    _update_add_odds(state, prior)


@compile_leaf
def _drop_term(state: _State, prior: TermPrior, term: int) -> None:
    index, last, inverse = state.indices[term], state.counts[0] - 1, state.inverse
    row, diagonal = state.regressions[index], inverse[index, index]
    for j in range(len(row)):
        state.unspanned[j] += row[j] * row[j] / diagonal
        state.slopes[j] += row[j] * row[-1] / diagonal
    for i in range(last + 1):
        if i != index:
            loading = inverse[i, index] / diagonal
            for j in range(last + 1):
                inverse[i, j] -= loading * inverse[index, j]
            for j in range(len(row)):
                state.regressions[i, j] -= loading * row[j]
    for j in range(len(row)):
        row[j] = state.regressions[last, j]
    for j in range(last + 1):
        inverse[index, j] = inverse[last, j]
    for i in range(last + 1):
        inverse[i, index] = inverse[i, last]
    state.terms[index] = state.terms[last]
    state.indices[state.terms[index]] = index
    state.indices[term] = -1
    _count_term(state, prior, term, -1)
    _update_add_odds(state, prior)


@compile_leaf
def _reset_state(state: _State, moments: Moments, prior: TermPrior, terms: Ints) -> float:
    """Build the state anew, and return the log joint probability of the set and the response."""
    state.indices[:] = -1
    state.counts[:] = state.uses[:] = 0
    for j in range(len(state.ridges)):
        state.slopes[j], state.unspanned[j] = moments.moment[j], moments.gram[j, j]
    state.slopes[-1] = state.unspanned[-1] = moments.total
    _update_add_odds(state, prior)
    total = 0.0
    for term in terms:
        _add_term(state, moments, prior, term)
        k = state.counts[0] - 1
        total += math.log(state.ridges[term] * state.inverse[k, k]) / 2
        total += _compute_urn_odds(state, prior, term)
        total += prior.log_odds[term] if prior.log_odds[term] < np.inf else 0.0
    for c in range(len(prior.table)):
        total += prior.table[c, state.counts[1], state.counts[2 + c]]
    return total - moments.dof * math.log(_get_rss(state, moments)) / 2


@compile_inline
def _get_rss(state: _State, moments: Moments) -> float:
    return max(state.unspanned[-1], _RESOLUTION * moments.total)


@compile_inline
def _compute_log_odds(
    state: _State, moments: Moments, prior: TermPrior, term: int, is_constrained: bool, floor: float
) -> float:
    """Return the log posterior odds of the set with `term` against the set without it.

    Odds that a bound shows to be below `floor` are returned as -inf, which saves two logarithms.
    """
    index, rss, ridge = state.indices[term], _get_rss(state, moments), state.ridges[term]
    term_class, new = prior.classes[term], 0
    for slot in range(prior.variables.shape[1]):
        variable = prior.variables[term, slot]
        new += variable >= 0 and state.uses[variable] == (index >= 0)
    if index < 0:
        pivot = max(state.unspanned[term], 0.0) + ridge
        value, odds = state.slopes[term] / pivot, state.add_odds[term_class, new]
        ratio = max(rss - value * value * pivot, _RESOLUTION * moments.total) / rss
    else:
        pivot = max(1 / state.inverse[index, index], ridge)
        value, odds, used = state.regressions[index, -1], 0.0, state.counts[1]
        ratio = rss / (rss + value * value * pivot)
        for c in range(len(prior.table)):
            k = state.counts[2 + c]
            odds += prior.table[c, used, k] - prior.table[c, used - new, k - (c == term_class)]
    if is_constrained:
        if prior.is_positive[term] and value <= 0:
            return -np.inf
        for i in range(state.counts[0]):
            shift = state.regressions[i, term] if index < 0 else state.inverse[i, index] * pivot
            is_checked = prior.is_positive[state.terms[i]] and i != index
            if is_checked and state.regressions[i, -1] <= shift * value:
                return -np.inf if index < 0 else np.inf
    odds += prior.log_odds[term] + _compute_urn_odds(state, prior, term)
    if odds + moments.dof * (1 / ratio - 1) / 2 < floor:
        return -np.inf
    return odds + (math.log(ridge / pivot) - moments.dof * math.log(ratio)) / 2


@compile_leaf
def _exchange_term(
    state: _State, moments: Moments, prior: TermPrior, term: int, is_constrained: bool
) -> None:
    """Replace `term` by a draw from all the inactive terms and itself."""
    _drop_term(state, prior, term)
    old, total = term, 1.0
    best = max(_compute_log_odds(state, moments, prior, old, is_constrained, -np.inf), -1e300)
    for other in range(len(state.ridges)):
        if state.indices[other] < 0 and other != old:
            floor = best - _NEGLIGIBLE_LOG_ODDS
            odds = _compute_log_odds(state, moments, prior, other, is_constrained, floor)
            if odds > best:
                best, total = odds, total * math.exp(best - odds)
            if odds > floor:
                weight = math.exp(odds - best)
                total += weight
                term = other if np.random.random() * total < weight else term
    _add_term(state, moments, prior, term)


@compile_helper
def _draw_coefficients(state: _State, noise: float) -> Floats:
    k = state.counts[0]
    values, covariance = state.regressions[:k, -1].copy(), state.inverse[:k, :k].copy()
    for i in range(k):
        if covariance[i, i] > 0:
            step = np.random.standard_normal() * math.sqrt(noise / covariance[i, i])
            values[i] += step * covariance[i, i]
            for j in range(i + 1, k):
                values[j] += step * covariance[i, j]
                for other in range(j, k):
                    covariance[j, other] -= (
                        covariance[i, j] * covariance[i, other] / covariance[i, i]
                    )
    return values


@compile_inline
def _draw_variance(dof: float, scale: float, square_sum: float, count: float) -> float:
    """Draw from a scaled inverse chi-squared prior, updated by `count` normal values."""
    if dof == np.inf:
        return scale
    return (dof * scale + square_sum) / (2 * np.random.standard_gamma((dof + count) / 2))


@compile_leaf
def _draw_ridges(
    state: _State, moments: Moments, prior: TermPrior, variances: Floats, squares: Floats
) -> None:
    """Update each slab's τ and then each term's λ, from the active terms' `β² / σ²`."""
    for slab in range(len(variances)):
        total, count = 0.0, 0
        for i, square in enumerate(squares):
            if prior.slabs[state.terms[i]] == slab:
                total += square * state.ridges[state.terms[i]] * variances[slab]
                count += 1
        dof, scale = prior.slab_priors[slab, 0], prior.slab_priors[slab, 1]
        variances[slab] = _draw_variance(dof, scale, total, count)
    for term, slab in enumerate(prior.slabs):
        is_active = state.indices[term] >= 0
        square = squares[state.indices[term]] if is_active else 0.0
        variance = _draw_variance(prior.slab_priors[slab, 2], variances[slab], square, is_active)
        state.ridges[term] = max(1 / variance, _RESOLUTION * (moments.gram[term, term] or 1.0))


@compile_cached
def run_chain(
    moments: Moments,
    prior: TermPrior,
    start: Ints,
    exchange_share: float,
    seed: int,
    coefficients: Floats,
    noise: Floats,
    log_joint: Floats,
) -> Floats:
    """Fill the last three arrays with draws, and return the sum of the conditional means."""
    np.random.seed(seed)
    width, capacity = len(moments.moment), prior.table.shape[2]
    state = _State(
        np.zeros(capacity, np.intp),
        np.zeros(width, np.intp),
        np.zeros(2 + len(prior.table), np.intp),
        np.zeros(prior.table.shape[1] + 1, np.intp),
        np.zeros((capacity, capacity)),
        np.zeros((capacity, width + 1)),
        np.zeros(width + 1),
        np.zeros(width + 1),
        np.zeros(width),
        np.zeros((len(prior.table), prior.variables.shape[1] + 1)),
    )
    variances, total = prior.slab_priors[:, 1].copy(), np.zeros(width)
    is_constrained, terms = bool(prior.is_positive.any()), start
    # The first slabs are fitted to the nearly unshrunk start, whatever its signal-to-noise ratio.
    for term in range(width):
        state.ridges[term] = 1e3 * _RESOLUTION * (moments.gram[term, term] or 1.0)
    _reset_state(state, moments, prior, terms)
    squares = state.regressions[: len(terms), -1] ** 2 * moments.dof / _get_rss(state, moments)
    state.ridges[:] = 1 / variances[prior.slabs]
    first = -(len(noise) // 8) - 4
    for draw in range(first, len(noise)):
        # New ridges cost as much as adding every active term again, and mix faster than the set.
        # A precise fit has small ridges, and cannot afford the rounding error of many updates.
        is_precise = _get_rss(state, moments) < _RESOLUTION**0.25 * moments.total
        if draw < first + 4 or draw % 3 == 0 or is_precise:
            _draw_ridges(state, moments, prior, variances, squares)
            log_joint[max(draw, 0) :] = _reset_state(state, moments, prior, terms)
        for term in range(width):
            floor = np.random.logistic()
            is_included = (
                _compute_log_odds(state, moments, prior, term, is_constrained, floor) > floor
            )
            if is_included and state.indices[term] < 0:
                _add_term(state, moments, prior, term)
            elif not is_included and state.indices[term] >= 0 and prior.log_odds[term] < np.inf:
                _drop_term(state, prior, term)
        for _ in range(math.ceil(exchange_share * state.counts[0])):
            term = state.terms[np.random.randint(state.counts[0])]
            if prior.log_odds[term] < np.inf:
                _exchange_term(state, moments, prior, term, is_constrained)
        terms = state.terms[: state.counts[0]].copy()
        if not -1e-9 <= state.unspanned[-1] / moments.total <= 1 + 1e-9:
            _reset_state(state, moments, prior, terms)
        variance = _draw_variance(0.0, 0.0, _get_rss(state, moments), moments.dof)
        values = _draw_coefficients(state, variance)
        squares = values**2 / variance
        if draw >= 0:
            noise[draw] = variance
            for i, term in enumerate(terms):
                coefficients[draw, term] = values[i]
                total[term] += state.regressions[i, -1]
    return total
