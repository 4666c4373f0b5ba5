"""Kernel ridge regression with a free intercept, in closed form for each scoring step.

With `M = (K + ridge / weights)⁻¹`, the intercept is `1'Mz / 1'M1` and the coefficients are
`P z`, where `P = M - M11'M / 1'M1` and z is the working response.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack

from sporestats.core.arrays import Floats, Ints
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.pairs import compute_pair_sums
from sporestats.solvers.irls import Iterate, minimize_loss

# Tolerance: the step of a central difference that balances truncation and rounding error.
DIFFERENCE_STEP = float(np.cbrt(np.finfo(float).eps))


class Smoother:
    """The mode for `data`, whose random effects are added to K. Coefficients start with b.

    `penalized_deviance` includes `ridge α'Kα`, and `occam_penalty` is minus the logarithm of
    the marginal likelihood's Occam factor.
    """

    def __init__(
        self, data: KernelData, parameters: Hyperparameters, tolerance: float, start: Floats | None
    ) -> None:
        self.data, self.parameters = data, parameters
        self._noise: Floats = np.zeros(len(data))
        inputs = parameters.scale_inputs(data)
        self._matrix, self._slopes = parameters.kernel.compute_matrix_and_slopes(inputs, inputs)
        self._effect_matrices = [
            parameters.ridge * variance * covariance
            for variance, covariance in zip(
                parameters.variances, data.effect_covariances, strict=False
            )
        ]
        self._matrix = sum(self._effect_matrices, self._matrix)
        is_cold = start is None or data.family.is_least_squares
        initial = data.initial_iterate if is_cold else Iterate(data.loss, None, np.asarray(start))
        self.solution, self.status = minimize_loss(
            initial, self._solve_step, self._compute_penalty, tolerance=tolerance
        )
        self.penalized_deviance = self.solution.deviance + self._compute_penalty(self.solution)

    def _factorize(self, noise: Floats) -> None:
        covariance = self._matrix.copy()
        covariance.flat[:: len(noise) + 1] += noise
        self._factor, failed = lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)
        self.occam_penalty = float(np.log(self._factor.diagonal() ** 2 / noise).sum() / 2)
        if failed or not np.isfinite(self.occam_penalty):
            raise LinAlgError(f"The kernel matrix is singular at ridge={self.parameters.ridge:g}.")
        self._noise, self._intercept_weights = noise, np.zeros(len(noise))
        self._intercept_precision = 0.0
        if self.data.intercept:
            solved = self._solve(np.ones(len(noise)))
            self._intercept_precision = solved.sum()
            self._intercept_weights = solved / self._intercept_precision
            self.occam_penalty += np.log(self._intercept_precision * self.parameters.ridge) / 2

    def _solve_step(self, current: Iterate) -> tuple[Floats, Floats]:
        noise, response = self.parameters.ridge / current.working_weights, current.working_response
        if (noise != self._noise).any():
            self._factorize(noise)
        intercept = self._intercept_weights @ response
        alpha = self._solve(response - intercept)
        return np.concatenate([[intercept], alpha]), response - noise * alpha

    def _compute_penalty(self, iterate: Iterate) -> float:
        intercept, alpha = iterate.coefficients[0], iterate.coefficients[1:]
        return self.parameters.ridge * float(alpha @ (iterate.linear - intercept))

    def _solve(self, values: Floats) -> Floats:
        return lapack.dpotrs(self._factor, values, lower=True)[0]

    def multiply_precision(self, values: Floats) -> Floats:
        weights = self._intercept_weights
        correction = np.multiply.outer(weights, self._intercept_precision * (weights @ values))
        return self._solve(values) - correction

    @property
    def alpha(self) -> Floats:
        return self.solution.coefficients[1:]

    @cached_property
    def effects(self) -> list[Floats]:
        return [matrix @ self.alpha for matrix in self._effect_matrices]

    @property
    def signal(self) -> Floats:
        """The kernel's part of the linear predictor."""
        return self.solution.linear - self.solution.coefficients[0] - sum(self.effects)

    @property
    def leverages(self) -> Floats:
        return self._precision_parts[0]

    @cached_property
    def _precision_parts(self) -> tuple[Floats, Floats, list[float]]:
        """The leverages, a triangle of `P ∘ slopes` that sums to half, and the effects' traces."""
        lower, weights = lapack.dpotri(self._factor, lower=True)[0], self._intercept_weights
        triangle = blas.dsyr(-self._intercept_precision, weights, a=lower, lower=1, overwrite_a=1).T
        diagonal = triangle.diagonal().copy()
        np.fill_diagonal(triangle, diagonal / 2)
        traces = [2 * float(np.vdot(triangle, matrix)) for matrix in self._effect_matrices]
        triangle *= self._slopes
        return 1 - self._noise * diagonal, triangle, traces

    def compute_derivatives(self, terms: Ints, pairing: str) -> tuple[Floats, Floats]:
        """Return `tr(P dK)` and the columns `dK α`, in the order of `Derivatives`."""
        data, (leverages, triangle, effect_traces) = self.data, self._precision_parts
        inputs = np.bincount(terms, minlength=len(self.parameters.rates))[data.terms].nonzero()[0]
        x = data.x[:, inputs]
        membership = (data.terms[inputs, None] == terms) * self.parameters.kernel.slope_factor
        traces = 2 * compute_pair_sums(pairing, x, x, triangle, np.ones(len(x))).sum(axis=0)
        kernel_trace = leverages.sum() - data.intercept - sum(effect_traces)
        traces = np.concatenate([traces @ membership, [kernel_trace], effect_traces])
        changes = compute_pair_sums(pairing, x, x, self._slopes, self.alpha) @ membership
        changes = np.column_stack([changes, self.signal, *self.effects])
        if not data.family.is_least_squares:
            # The working weights in the determinant change with the mode.
            high, low = (
                Iterate(data.loss, None, self.solution.linear + step).working_weights
                for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
            )
            slopes = np.log(high / low) / (2 * DIFFERENCE_STEP)
            traces += self.multiply_precision(self._noise * leverages * slopes) @ changes
        return traces, changes
