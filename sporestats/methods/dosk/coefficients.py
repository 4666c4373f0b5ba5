"""The convex problem in the coefficients and the intercept, on any basis and in blocks of rows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError, cho_solve

from sporestats.core.arrays import MIN_BLOCK_ROWS, Floats, Ints, iterate_row_blocks
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.sketches import Basis, factorize_pivoted
from sporestats.methods.dosk.smoother import Smoother
from sporestats.solvers.irls import Iterate, ScoringResult, minimize_loss
from sporestats.solvers.lasso.gram import solve_gram_path
from sporestats.solvers.lasso.penalty import Penalty

# Tolerances on the objective's relative decrease: for a reported fit, and for one that only tunes.
FIT_TOLERANCE, TUNING_TOLERANCE = 1e-10, 1e-4
# Limit on the kernel values that are stored, 160 MB. More are recomputed in blocks.
_MAX_STORED_VALUES = 2e7


class Quadratic(NamedTuple):
    """The mean deviance plus `λ3 α'Kα` is about `remainder + total - 2 moment'α + α' gram α`.

    `roughness` is the part `λ3 K` of `gram`, and `remainder` is zero for least squares.
    """

    gram: Floats
    roughness: Floats
    moment: Floats
    feature_means: Floats
    response_mean: float
    total: float
    remainder: float

    def select_columns(self, columns: Ints) -> "Quadratic":
        gram, roughness = (matrix[columns][:, columns] for matrix in (self.gram, self.roughness))
        moment, means = self.moment[columns], self.feature_means[columns]
        return self._replace(gram=gram, roughness=roughness, moment=moment, feature_means=means)

    def minimize(self, row_penalty: float, start: Floats | None = None) -> Floats:
        """Return the intercept and the coefficients that minimise it plus `row_penalty ‖α‖₁`."""
        alpha = np.zeros(len(self.moment))
        if row_penalty and len(alpha):
            penalty, levels = Penalty(np.ones(len(alpha))), np.array([row_penalty / 2])
            path = solve_gram_path(self.gram, self.moment, levels, penalty, start=start)
            alpha = path.coefficients[0]
        elif len(alpha):
            columns, factor = factorize_pivoted(self.gram)
            alpha[columns] = cho_solve((factor, True), self.moment[columns], check_finite=False)
        return np.append(self.response_mean - self.feature_means @ alpha, alpha)

    def compute_df(self) -> float:
        """Return the trace of the hat matrix, without the intercept."""
        columns, factor = factorize_pivoted(self.gram)
        roughness = self.roughness[columns][:, columns]
        shrinkage = cho_solve((factor, True), roughness, check_finite=False)
        return float(np.clip(len(columns) - np.trace(shrinkage), 0, len(columns)))


@dataclass(frozen=True, eq=False)
class CoefficientProblem:
    """Minimises `(deviance + ridge α'Kα) / total weight + row_penalty ‖α‖₁` on `basis`.

    The coefficients of a solution start with the intercept.
    """

    data: KernelData
    parameters: Hyperparameters
    basis: Basis

    def solve(
        self, row_penalty: float, start: Iterate | None = None, tolerance: float = FIT_TOLERANCE
    ) -> ScoringResult:
        """`start` may be a solution on the same basis for other hyperparameters."""
        data, linear = self.data, start.linear if start else None
        is_exact = self.basis.mixing is None and len(self.basis) == len(data)
        if is_exact and not row_penalty and self.parameters.ridge > 0:
            # If this fails, the normal equations below omit the linearly dependent rows.
            with suppress(LinAlgError), np.errstate(all="ignore"):
                smoother = Smoother(data, self.parameters, tolerance, linear)
                return ScoringResult(smoother.solution, smoother.status)
        latest = start.coefficients if start else np.zeros(len(self.basis) + 1)

        def solve_step(current: Iterate) -> tuple[Floats, Floats]:
            nonlocal latest
            latest = self.expand_objective(current).minimize(row_penalty, latest[1:])
            return latest, self.build_solution(latest).linear

        def compute_penalty(iterate: Iterate) -> float:
            return data.total_weight * self.compute_penalty(iterate, row_penalty)

        initial = data.initial_iterate if linear is None else Iterate(data.loss, None, linear)
        return minimize_loss(initial, solve_step, compute_penalty, tolerance=tolerance)

    def build_solution(self, coefficients: Floats) -> Iterate:
        if self._stored_features is None:
            alpha = self.basis.expand(coefficients[1:])
            used, kernel = np.flatnonzero(alpha), self.parameters.kernel
            linear = kernel.multiply_matrix(self.inputs, self.landmarks[used], alpha[used])
        else:
            linear = self._stored_features @ coefficients[1:]
        return Iterate(self.data.loss, coefficients, linear + coefficients[0])

    def compute_penalty(self, solution: Iterate, row_penalty: float) -> float:
        alpha = self.basis.expand(solution.coefficients[1:])
        roughness = alpha @ (solution.linear[self.basis.rows] - solution.coefficients[0])
        return float(row_penalty * np.abs(alpha).sum() + self.ridge_penalty * roughness)

    def compute_df(self, solution: Iterate) -> float:
        """Return the effective number of parameters of the nonzero coefficients."""
        used = np.flatnonzero(solution.coefficients[1:])
        if not len(used):
            return 0.0
        is_subset = self.basis.mixing is None and len(used) < len(self.basis)
        problem = replace(self, basis=Basis(self.basis.rows[used])) if is_subset else self
        return problem.expand_objective(solution).compute_df()

    def find_expansion_point(self) -> Iterate:
        """Return an iterate at which `expand_objective` is accurate near the ridge solution."""
        if self.data.family.is_least_squares:
            return self.data.initial_iterate
        return self.solve(0.0).solution

    def expand_objective(self, iterate: Iterate) -> Quadratic:
        """Return the objective's smooth part, to second order around `iterate`."""
        size, intercept, response = len(self.basis), self.data.intercept, iterate.working_response
        shares = iterate.working_weights / self.data.total_weight
        mean, roots = float(np.average(response, weights=shares)) * intercept, np.sqrt(shares)
        targets = np.array([roots * (response - mean), roots])
        gram, moments, origin = np.zeros((size, size)), np.zeros((2, size)), None
        for block, features in self.iterate_features():
            # Kernel values may all be close to 1, so they are centred before they are squared.
            origin = features.mean(axis=0) * intercept if origin is None else origin
            features = features - origin
            features *= roots[block, None]
            gram += features.T @ features
            moments += targets[:, block] @ features
        shift = moments[1] / shares.sum() * intercept
        roughness = self.ridge_penalty * self.inner_products
        gram += roughness - np.outer(shift * shares.sum(), shift)
        np.fill_diagonal(gram, np.maximum(gram.diagonal(), 0))
        total, residuals = float(targets[0] @ targets[0]), response - iterate.linear
        remainder = iterate.deviance / self.data.total_weight - float(shares @ residuals**2)
        return Quadratic(gram, roughness, moments[0], origin + shift, mean, total, remainder)

    @property
    def ridge_penalty(self) -> float:
        return self.parameters.ridge / self.data.total_weight

    @cached_property
    def inputs(self) -> Floats:
        return self.parameters.scale_inputs(self.data)

    @cached_property
    def landmarks(self) -> Floats:
        return self.inputs[self.basis.rows]

    @cached_property
    def inner_products(self) -> Floats:
        rows, stored = self.basis.rows, self._stored_features
        values = self.compute_features(rows) if stored is None else stored[rows]
        return values if self.basis.mixing is None else self.basis.mixing.T @ values

    @cached_property
    def _stored_features(self) -> Floats | None:
        is_large = len(self.data) * len(self.basis) > _MAX_STORED_VALUES
        return None if is_large and self.basis.mixing is None else self.compute_features()

    def compute_features(self, rows: Ints | slice = slice(None)) -> Floats:
        kernel, mixing = self.parameters.kernel, self.basis.mixing
        if mixing is None:
            return kernel.compute_matrix(self.inputs[rows], self.landmarks)
        return kernel.multiply_matrix(self.inputs[rows], self.landmarks, mixing)

    def iterate_features(self) -> Iterator[tuple[slice, Floats]]:
        # Blocks are tall, since adding each one's product to the Gram matrix has a fixed cost.
        stored = self._stored_features
        for block in iterate_row_blocks(len(self.data), min(len(self.basis), MIN_BLOCK_ROWS)):
            yield block, self.compute_features(block) if stored is None else stored[block]
