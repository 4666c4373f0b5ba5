"""A spike-and-slab regression on a pool of terms: its data, its prior and draws from its posterior.

Given the set S of included terms, `y = X_S β + ε` with `ε ~ N(0, σ²)` and `β_j ~ N(0, σ² τ λ_j)`.
Terms of one slab share τ, and λ_j gives the slab Student's tails. Where the columns have unit
length, τ is a typical squared t statistic.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, entr

from sporestats.core.arrays import Flags, Floats, Ints


class Moments(NamedTuple):
    """`X'X`, `X'y` and `y'y` of weighted rows, and their count less the projected-out columns."""

    gram: Floats
    moment: Floats
    total: float
    dof: float

    def with_noise_prior(self, variance: float, dof: float) -> "Moments":
        """Add `dof` residuals of that variance. A large `dof` fixes σ², as for a binomial fit."""
        return self._replace(total=self.total + dof * variance, dof=self.dof + dof)


class TermPrior(NamedTuple):
    """The log prior of a set is `Σ_j log_odds[j] + Σ_c table[c, u, k_c]`.

    The set has k_c terms of class c, which use u variables between them. The table's last index
    is the limit on the number of terms.

    Attributes
    ----------
    log_odds : for each term; `inf` keeps it, and `-inf` excludes it.
    variables : a row for each term, of its distinct variables' codes, padded with -1.
    slab_priors : a row for each slab: the degrees of freedom and the scale of an inverse
        chi-squared prior on τ, and the degrees of freedom of one on λ. Infinity fixes either.
    is_positive : a set is excluded if such a term's conditional mean is not positive.
    urn : optional log odds for each use of a variable, by that variable's earlier uses (row 0) and
        by all the variables' earlier uses (row 1); see `build_urn`.
    """

    log_odds: Floats
    classes: Ints
    variables: Ints
    table: Floats
    slabs: Ints
    slab_priors: Floats
    is_positive: Flags
    urn: Floats = np.zeros((2, 0))


def compute_log_set_prior(count: Any, size: Any, a: float, b: Any) -> Floats:
    """Return the log prior of one set of `count` terms out of `size`, at a Beta(a, b) rate."""
    return betaln(a + count, b + np.maximum(size - count, 0)) - betaln(a, b)


def build_urn(variable_count: int, concentration: float, max_uses: int) -> Floats:
    """Return the odds of a Pólya urn, which favours the variables in use, against uniform draws."""
    uses = np.arange(max_uses)
    own = np.log1p(uses * variable_count / concentration)
    return np.array([own, -np.log1p(uses / concentration)])


@dataclass(frozen=True, eq=False)
class Posterior:
    """`coefficients[draw, term]` is zero where the draw lacks the term; `noise[draw]` is σ².

    `mean` averages each draw's conditional mean, so it is more precise than the draws' average.
    `log_evidence` estimates the log marginal likelihood, up to a constant of the rows: the mean log
    joint probability of a set and the response, plus the entropy of the terms' inclusion.
    """

    coefficients: Floats
    noise: Floats
    mean: Floats
    log_evidence: float

    @property
    def included(self) -> Flags:
        return self.coefficients != 0


def sample_posterior(
    moments: Moments,
    prior: TermPrior,
    starts: list[list[int]],
    draw_count: int,
    rng: np.random.Generator,
    exchange_share: float = 0.25,
) -> Posterior:
    """Run a Gibbs chain from each set of `starts`, for `draw_count` sweeps after a burn-in.

    Each sweep updates every term's inclusion, and lets `exchange_share` of the included terms
    move to any other. Those moves are what mixes among correlated terms.
    """
    from sporestats.solvers.posterior.gibbs import run_chain

    width, kept = len(moments.moment), np.flatnonzero(prior.log_odds == np.inf).tolist()
    # One set of argument types needs one compilation.
    types = float, np.intp, np.intp, float, np.intp, float, bool, float
    prior = TermPrior(
        *(np.array(a, dtype, order="C") for a, dtype in zip(prior, types, strict=True))
    )
    gram, moment = (np.ascontiguousarray(array, float) for array in moments[:2])
    moments = Moments(gram, moment, float(moments.total), float(moments.dof))
    coefficients = np.zeros((len(starts), draw_count, width))
    (noise, log_joint), mean = np.zeros((2, len(starts), draw_count)), np.zeros(width)
    for start, *output in zip(starts, coefficients, noise, log_joint, strict=True):
        terms = np.array(list(dict.fromkeys([*kept, *start]))[: prior.table.shape[2] - 1], np.intp)
        seed = int(rng.integers(2**32))
        mean += run_chain(moments, prior, terms, float(exchange_share), seed, *output)
    shares = np.count_nonzero(coefficients, axis=(0, 1)) / noise.size
    evidence = float(log_joint.mean() + (entr(shares) + entr(1 - shares)).sum())
    draws = coefficients.reshape(noise.size, width)
    return Posterior(draws, noise.ravel(), mean / noise.size, evidence)
