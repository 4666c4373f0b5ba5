"""The lasso's penalty, and its part of the duality gap."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Flags, Floats, Ints


@dataclass(frozen=True, eq=False)
class Penalty:
    """`alpha Σ f_t (l1_weight sqrt(m_t) ‖b_t‖ + (1 - l1_weight) ‖b_t‖² / 2)` over blocks t.

    Block t has the factor `factors[t]` and `sizes[t]` adjacent coefficients: one each, by
    default. A factor of 0 leaves a block unpenalised, and infinity excludes it. Methods accept
    one row of coefficients for each alpha.
    """

    factors: Floats
    l1_weight: float = 1.0
    sizes: Ints | None = None

    @cached_property
    def is_excluded(self) -> Flags:
        return np.isinf(self.factors)

    @property
    def is_penalized(self) -> Flags:
        return (self.factors > 0) & ~self.is_excluded

    @cached_property
    def l1(self) -> Floats:
        """Each block's multiplier of `alpha ‖b_t‖`; infinite if it is excluded."""
        return np.where(self.is_excluded, np.inf, self._finite_l1)

    @cached_property
    def _finite_l1(self) -> Floats:
        roots = 1.0 if self.sizes is None else np.sqrt(self.sizes)
        return self._finite_factors * (self.l1_weight * roots)

    @cached_property
    def l2(self) -> Floats:
        """Each block's multiplier of `alpha ‖b_t‖² / 2`."""
        return self._finite_factors * (1.0 - self.l1_weight)

    @cached_property
    def _finite_factors(self) -> Floats:
        return np.where(self.is_excluded, 0.0, self.factors)

    @cached_property
    def starts(self) -> Ints:
        """Block t has the coefficients `starts[t]:starts[t + 1]`."""
        if self.sizes is None:
            return np.arange(len(self.factors) + 1)
        return np.concatenate([[0], np.cumsum(self.sizes)])

    def select_blocks(self, blocks: Ints | Flags) -> "Penalty":
        sizes = None if self.sizes is None else self.sizes[blocks]
        return Penalty(self.factors[blocks], self.l1_weight, sizes)

    def select_columns(self, columns: Ints) -> "Penalty":
        """Return the penalty of the blocks that `columns` make up."""
        if self.sizes is None:
            return self.select_blocks(columns)
        return self.select_blocks(np.flatnonzero(np.isin(self.starts[:-1], columns)))

    def exclude_penalized(self) -> "Penalty":
        return Penalty(np.where(self.factors == 0, 0.0, np.inf), 1.0, self.sizes)

    def append_intercept(self) -> "Penalty":
        """Return the penalty with one more coefficient, which is unpenalised."""
        sizes = None if self.sizes is None else np.append(self.sizes, 1)
        return Penalty(np.append(self.factors, 0.0), self.l1_weight, sizes)

    def expand_blocks(self, by_block: np.ndarray) -> np.ndarray:
        """Repeat each block's value once for each of its coefficients."""
        return by_block if self.sizes is None else np.repeat(by_block, self.sizes, axis=-1)

    def sum_blocks(self, values: np.ndarray) -> Floats:
        if self.sizes is None or not len(self.sizes):
            return values.astype(float)
        return np.add.reduceat(values, self.starts[:-1], axis=-1, dtype=float)

    def compute_norms(self, values: Floats) -> Floats:
        return np.abs(values) if self.sizes is None else np.sqrt(self.sum_blocks(values**2))

    def evaluate(self, alphas: Floats | float, coefficients: Floats) -> Floats:
        norms = self.compute_norms(coefficients)
        return alphas * (norms @ self._finite_l1 + norms**2 @ self.l2 / 2)

    def compute_max_alpha(self, gradient: Floats) -> float:
        """Return the least alpha that keeps all penalised blocks at zero, from the gradient there.

        A pure ridge has none, and uses the value for `l1_weight=0.001`, as glmnet does.
        """
        l1 = Penalty(self.factors, max(self.l1_weight, 1e-3), self.sizes).l1
        return float((self.compute_norms(gradient)[l1 > 0] / l1[l1 > 0]).max(initial=0.0))

    def compute_violations(self, alpha: float, coefficients: Floats, gradient: Floats) -> Floats:
        """Return each included block's distance from optimality, given the negated gradient."""
        l1 = alpha * self._finite_l1
        if self.l1_weight < 1:
            gradient = gradient - alpha * self.expand_blocks(self.l2) * coefficients
        if self.sizes is None:
            return np.abs(gradient - l1 * np.sign(coefficients)) - l1 * (coefficients == 0)
        norms = self.compute_norms(coefficients)
        rates = self.expand_blocks(l1 / np.where(norms > 0, norms, np.inf))
        return self.compute_norms(gradient - rates * coefficients) - l1 * (norms == 0)

    def compute_duality_terms(
        self, alphas: Floats, coefficients: Floats, gradients: Floats
    ) -> tuple[Floats, Floats]:
        """Return the factor that makes the residual dual feasible, and the penalty's gap.

        `gradients` are the loss's, negated. The caller adds the loss's part of the duality gap.
        """
        is_penalized = self.is_penalized
        norms = self.compute_norms(gradients)[:, is_penalized]
        divisors = np.where(alphas > 0, alphas, np.inf)[:, None]
        gaps = self.evaluate(alphas, coefficients)
        dual_scales = np.ones(len(alphas))
        if self.l1_weight == 1:
            dual_scales /= (norms / (divisors * self.l1[is_penalized])).max(axis=1, initial=1.0)
        else:
            excess = np.maximum(norms - alphas[:, None] * self.l1[is_penalized], 0)
            gaps += (excess**2 / (2 * divisors * self.l2[is_penalized])).sum(axis=1)
        gaps -= dual_scales * np.einsum("ij,ij->i", coefficients, gradients)
        return dual_scales, np.abs(gaps)
