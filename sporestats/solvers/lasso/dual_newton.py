"""Elastic nets that keep far more columns than there are rows, solved for the fitted values."""

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from sporestats.core.arrays import Floats
from sporestats.core.errors import SporestatsError
from sporestats.solvers.irls import MAX_SCORING_STEPS
from sporestats.solvers.lasso.limits import FINAL_TOLERANCE, RANK_TOLERANCE
from sporestats.solvers.lasso.penalty import Penalty


class DualNewtonSolver:
    """Minimises `‖Zb‖² / 2 - c'b + penalty`, which has a ridge, with matrices of Z's height.

    Given `u = Zb`, the best b follows from `g = c - Z'u` by soft thresholding, so semismooth
    Newton steps minimise `‖u‖² / 2 + penalty*(g)`. Unpenalised columns are projected out first.
    """

    def __init__(self, values: Floats, penalty: Penalty, start: Floats) -> None:
        self.gram = aslinearoperator(values.T) @ aslinearoperator(values)
        self.diagonal = np.einsum("ij,ij->j", values, values)
        self.converged = True
        self._all_values, is_free = values, penalty.factors == 0
        self._free = np.flatnonzero(penalty.expand_blocks(is_free))
        self._inverse = np.linalg.pinv(values[:, self._free], RANK_TOLERANCE)
        self._projection = self._inverse @ values
        self._values = values
        if is_free.any():
            self._values = values - values[:, self._free] @ self._projection
        factors = np.where(is_free, np.inf, penalty.factors)
        self._penalty = Penalty(factors, penalty.l1_weight, penalty.sizes)
        self._l2 = np.where(self._penalty.is_excluded, np.inf, self._penalty.l2)
        self._is_single = np.diff(penalty.starts) == 1
        self._fitted = self._values @ start
        self._kernel, self._kernel_weights = np.zeros((len(values),) * 2), np.zeros(len(start))

    def solve_path(self, moment: Floats, alphas: Floats, max_support: int) -> tuple[Floats, Floats]:
        if not alphas.all():
            raise SporestatsError(
                "With more columns than rows, an elastic net needs alpha above 0."
            )
        reduced = moment - moment[self._free] @ self._projection
        path = np.array([self._solve_alpha(reduced, alpha) for alpha in alphas])
        unpenalized = self._inverse @ (moment[self._free] @ self._inverse)
        path[:, self._free] = unpenalized - path @ self._projection.T
        return path, moment - path @ self._all_values.T @ self._all_values

    def _solve_alpha(self, moment: Floats, alpha: float) -> Floats:
        values, penalty = self._values, self._penalty
        gradient, previous = moment - self._fitted @ values, np.inf
        for _ in range(MAX_SCORING_STEPS):
            fractions, conjugate = self._apply_threshold(alpha, gradient)
            coefficients = gradient * penalty.expand_blocks(fractions / (alpha * self._l2))
            mismatch = values @ coefficients - self._fitted
            error, size = np.linalg.norm(mismatch), np.linalg.norm(self._fitted)
            # A small error that no longer halves is rounding error.
            if error <= 1e-11 * size or previous / 2 < error <= 1e-7 * size:
                return coefficients
            step = np.linalg.solve(self._compute_hessian(alpha, gradient, fractions), mismatch)
            change, length, previous = step @ values, 1.0, float(error)
            while length > FINAL_TOLERANCE:
                increase = self._apply_threshold(alpha, gradient - length * change)[1] - conjugate
                increase += length * float(step @ (self._fitted + length * step / 2))
                if increase <= 1e-13 * (conjugate + size**2):
                    break
                length /= 2
            self._fitted, gradient = self._fitted + length * step, gradient - length * change
        self.converged = False
        return coefficients

    def _apply_threshold(self, alpha: float, gradient: Floats) -> tuple[Floats, float]:
        """Return the fraction of each block's gradient beyond the L1 penalty, and `penalty*`."""
        norms = self._penalty.compute_norms(gradient)
        excess = np.maximum(norms - alpha * self._penalty.l1, 0.0)
        conjugate = float((excess**2 / self._l2).sum() / (2 * alpha))
        return excess / np.where(norms > 0, norms, 1.0), conjugate

    def _compute_hessian(self, alpha: float, gradient: Floats, fractions: Floats) -> Floats:
        values, penalty = self._values, self._penalty
        slopes = np.where(self._is_single, fractions > 0, fractions)
        weights = penalty.expand_blocks(slopes / self._l2)
        if len(changed := np.flatnonzero(weights != self._kernel_weights)):
            part = values[:, changed]
            self._kernel += part * (weights - self._kernel_weights)[changed] @ part.T
            self._kernel_weights = weights
        hessian = self._kernel / alpha + np.eye(len(values))
        if (is_curved := ~self._is_single & (fractions > 0) & (fractions < 1)).any():
            radial = np.add.reduceat(values * gradient, penalty.starts[:-1], axis=1)[:, is_curved]
            norms = penalty.compute_norms(gradient)[is_curved]
            curvatures = (1 - fractions[is_curved]) / (alpha * self._l2[is_curved] * norms**2)
            hessian += radial * curvatures @ radial.T
        return hessian
