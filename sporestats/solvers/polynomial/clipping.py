"""How far a polynomial's form is followed beyond the training rows.

A term that can outgrow a straight line is clipped to its training range, unless the data show the
form clearly. Under a log link with logs allowed, the straight line is a power law.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Floats, compute_weighted_median
from sporestats.core.dataset import Dataset
from sporestats.core.terms import Factor, Monomial, get_monomial_columns
from sporestats.solvers.least_squares import build_basis, solve_least_squares
from sporestats.solvers.polynomial.bases import Law, PolynomialBasis
from sporestats.solvers.polynomial.factors import LOG
from sporestats.solvers.posterior.chain import Chain, evaluate_linear

# Prior: a form is clear if it removes nine tenths of the squared error that a straight line leaves.
_CLEAR_ERROR_SHARE = 0.1


@dataclass(frozen=True)
class Clipping:
    """`logged` columns enter the straight line by their logs, and `flags` have two values.

    `margin` widens a term's range by that share on each side. A law has one, because its products
    carry the trend that an expansion leaves to its linear terms.
    """

    logged: frozenset[int]
    flags: frozenset[int]
    is_log_link: bool
    is_clear: bool
    margin: float

    @classmethod
    def from_chain(
        cls, chain: Chain, basis: PolynomialBasis, dataset: Dataset, weights: Floats
    ) -> "Clipping":
        factors, family, counts = basis.factors, chain.family, 1.0 * dataset.row_counts
        is_log_link = family.link == "log"
        logged = frozenset(factors.column[(factors.transform == LOG) & is_log_link].tolist())
        flags = frozenset(factors.column[factors.max_count == 1].tolist())
        is_sum = isinstance(basis, Law) and not is_log_link
        if is_sum and family.loss_name == "relative":
            # A sum of costs grows as its terms do. Clipping one would stop that growth.
            return cls(logged, flags, is_log_link, True, 0.0)
        columns = get_monomial_columns(list(map(factors.to_monomial, chain.terms)))
        line = [(Factor(j, "log" if j in logged else "identity"),) for j in columns]
        values = build_basis(line, dataset.x)
        iterate = evaluate_linear(dataset, family, chain.predict_linear(dataset.x))
        weights = weights * iterate.working_weights
        level, slopes = solve_least_squares(values, iterate.linear, weights, True)
        # Medians are not set by a few distant rows, which any curve can pass through.
        line_error, error = (
            compute_weighted_median(residuals**2 * weights / counts, counts)
            for residuals in iterate.working_response - [level + values @ slopes, iterate.linear]
        )
        # Generalised cross-validation, on distinct settings, corrects the fit's own error.
        count = min(dataset.effective_count, dataset.settings.max() + 1)
        correction = max(1 - (chain.probabilities.sum() + 1) / count, 0) ** 2
        is_clear = error < _CLEAR_ERROR_SHARE * correction * line_error
        return cls(logged, flags, is_log_link, is_clear, float(is_sum))

    @property
    def is_void(self) -> bool:
        """Whether no term is ever clipped. In an exponent, no clear form makes a power safe."""
        return self.is_clear and not self.is_log_link

    def compute_term_bounds(self, monomials: Sequence[Monomial], x: Floats) -> Floats | None:
        """Return each term's range on `x`, rounded outwards; None if no term is clipped."""
        bounds = np.tile([-np.inf, np.inf], (len(monomials), 1))
        for row, monomial in zip(bounds, monomials, strict=True):
            if not self._is_clipped(monomial):
                continue
            values = build_basis([monomial], x)
            low, high = values.min(), values.max()
            step = 10 ** np.floor(np.log10((high - low) / 20 or abs(high) or 1))
            is_nonnegative = all(f.power % 2 == 0 for f in monomial) and low < step
            low, high = low - self.margin * (high - low), high + self.margin * (high - low)
            row[:] = [float(f"{end * step:.15g}") for end in (low // step, -(-high // step))]
            row[0] = -np.inf if is_nonnegative else row[0]
        return bounds if np.isfinite(bounds).any() else None

    def _is_clipped(self, monomial: Monomial) -> bool:
        if self.is_void or all(factor.column in self.flags for factor in monomial):
            return False
        (column, transform, power, _), *others = monomial
        if others or power > 1 or transform == "reciprocal":
            return True
        return transform != "log" and column in self.logged and not self.is_clear
