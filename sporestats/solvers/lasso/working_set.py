"""The blocks to solve for, among many that will stay at zero."""

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.solvers.lasso.limits import SMALL_COLUMN_COUNT
from sporestats.solvers.lasso.penalty import Penalty

# Tolerance on a screened gradient relative to its limit, which single precision can meet.
_SCREENING_TOLERANCE = 1e-3


class WorkingSet:
    """`is_member` flags the unpenalised and the active blocks, and those nearest to entering.

    A block joins once its predicted gradient is within the fraction `margin` of its limit. With
    `can_shrink`, inactive blocks leave again, which keeps the set small.
    """

    def __init__(self, penalty: Penalty, gradient: Floats, margin: float, can_shrink: bool) -> None:
        self._penalty, self._margin, self._can_shrink = penalty, margin, can_shrink
        includes_all = len(penalty.factors) <= SMALL_COLUMN_COUNT or penalty.l1_weight == 0
        self._is_permanent = ~penalty.is_excluded if includes_all else penalty.factors == 0
        self.is_member, self._history = self._is_permanent, [(np.inf, gradient)]
        self._violations, self._has_advanced = np.zeros(len(penalty.factors)), True
        self._gradient_scale = float(np.abs(gradient).max(initial=0.0))
        self._inverse_l1 = 1 / np.where(penalty.l1 > 0, penalty.l1, np.inf)

    @property
    def is_complete(self) -> bool:
        return bool((self.is_member | self._penalty.is_excluded).all())

    def compute_max_error(self, alphas: Floats) -> float:
        """Return the error that the gradients for `count_optimal` may have."""
        return float(_SCREENING_TOLERANCE * alphas.min() / self._inverse_l1.max())

    def update_members(self, alpha: float, coefficients: Floats) -> None:
        """Select the blocks for the next batch, which ends at `alpha`."""
        if self._is_permanent is self.is_member and self.is_complete:
            return
        ratios, members = self._violations, self.is_member.copy()
        if self._has_advanced:
            retained = self._is_permanent if self._can_shrink else members
            members = retained | (self._penalty.compute_norms(coefficients) > 0)
            predicted = self._penalty.compute_norms(self._predict_gradient(alpha))
            ratios = np.maximum(predicted * self._inverse_l1, ratios)
        added = np.flatnonzero(~members & (ratios > (1 - self._margin) * alpha))
        if len(added) > (limit := 3 * SMALL_COLUMN_COUNT + np.count_nonzero(members)):
            added = added[np.argpartition(-ratios[added], limit)[:limit]]
        members[added], self.is_member = True, members

    def count_optimal(self, alphas: Floats, gradients: Floats) -> int:
        """Return how many leading solutions on the set are also solutions on all columns."""
        ratios = self._penalty.compute_norms(gradients)
        ratios *= self._inverse_l1 * ~self.is_member
        # At alpha=0, a gradient can be compared only with its rounding error.
        limits = alphas * (1 - _SCREENING_TOLERANCE) + (alphas == 0) * 1e-8 * self._gradient_scale
        count = int(np.argmax(np.append(ratios.max(axis=1) > limits, True)))
        self._history = [*self._history, *zip(alphas[:count], gradients, strict=False)][-4:]
        self._has_advanced, self._violations = count > 0, ratios[count:].max(axis=0, initial=0.0)
        return count

    def _predict_gradient(self, alpha: float) -> Floats:
        """Extrapolate the latest gradients linearly to `alpha`."""
        (first_alpha, first), (last_alpha, last) = self._history[0], self._history[-1]
        if np.inf > first_alpha > last_alpha:
            return last + (last - first) * ((last_alpha - alpha) / (first_alpha - last_alpha))
        return last
