"""Penalties on a set of a pool's terms, in the units of the misfit."""

from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.criteria import compute_log_binomial
from sporestats.solvers.polynomial.factors import IDENTITY, Factors


@dataclass(frozen=True, eq=False)
class AdditivePenalty:
    """The sum of `by_term` over the terms, plus `by_count[k]` for k terms."""

    by_term: Floats
    by_count: Floats

    @classmethod
    def from_terms(cls, by_term: Floats) -> "AdditivePenalty":
        return cls(by_term, np.zeros(len(by_term) + 2))

    def compute_penalty(self, terms: list[int]) -> float:
        return float(self.by_term[terms].sum() + self.by_count[len(terms)])

    def compute_add_penalties(self, terms: list[int]) -> Floats:
        """Return the penalty with each term of the pool added."""
        return self.by_term[terms].sum() + self.by_count[len(terms) + 1] + self.by_term

    def compute_move_penalties(self, terms: list[int]) -> tuple[Floats, Floats]:
        """Return `[i]` without `terms[i]`, and `[i, t]` with t instead; the last row adds t."""
        k, active = len(terms), self.by_term[terms]
        rest = active.sum() - active
        bases = np.append(rest + self.by_count[k], active.sum() + self.by_count[k + 1])
        return rest + self.by_count[k - 1], bases[:, None] + self.by_term


def build_prior(
    factors: Factors, products: Ints, n: float, criterion: str | None, epsilon: float | None
) -> AdditivePenalty:
    penalties = _compute_tie_breaks(factors, products)
    if epsilon is not None:
        return AdditivePenalty.from_terms(epsilon * (1 + 1e-3 * penalties))
    if criterion == "ebic":
        degree = np.count_nonzero(products, axis=1)
        penalties += 2 * compute_log_binomial(len(factors) - 2 + degree, degree)
    return AdditivePenalty.from_terms(penalties + (2 if criterion == "aic" else np.log(n)))


def _compute_tie_breaks(factors: Factors, products: Ints) -> Floats:
    """Return small distinct penalties that are lowest for the simplest of equivalent terms."""
    sizes = 1 + (factors.transform[products] != IDENTITY) / 2 + np.sqrt(products / len(factors)) / 4
    return 1e-4 * (sizes * (products > 0)).sum(axis=1)
