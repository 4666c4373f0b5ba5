"""Least-squares lasso problems with few enough columns to store their Gram matrix."""

import numpy as np

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Floats, Ints
from sporestats.core.procedure import Status
from sporestats.solvers.lasso.gram import compute_null_gradient, solve_gram_path
from sporestats.solvers.lasso.limits import PATH_TOLERANCE
from sporestats.solvers.lasso.moments import Moments
from sporestats.solvers.lasso.path import LassoPath
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.lasso.scaling import LassoSpecification, Scaling


class GramProblem:
    """`gram` and `moment` are those of the standardised columns. A fold has a `parent`."""

    curvature = 1.0

    def __init__(
        self, moments: Moments, specification: LassoSpecification, observation_count: int,
        parent: "GramProblem | None" = None,
    ) -> None:  # fmt: skip
        self.specification, self.observation_count = specification, observation_count
        self.moments = None if parent else moments
        means, covariance = moments.compute_covariance()
        self.scaling: Scaling = Scaling.from_moments(
            specification, means[:-1], covariance.diagonal()[:-1],
            lambda blocks: covariance[blocks[:, :, None], blocks[:, None, :]],
            parent.scaling if parent else None,
        )  # fmt: skip
        self._constant = means[-1] * specification.intercept
        if not specification.intercept:
            covariance += np.outer(means, means)
        self.null_deviance = max(float(covariance[-1, -1]), 0.0)
        self.scaling.transform_rows(covariance[:, :-1])
        self.moment = self.empty_gradient = covariance[-1, :-1].copy()
        self.gram = np.ascontiguousarray(self.scaling.transform_rows(covariance[:-1, :-1].T).T)
        self.is_large = self.gram.size > BLOCK_VALUE_COUNT / 2

    def compute_null_gradient(self, penalty: Penalty) -> Floats:
        return compute_null_gradient(self.gram, self.moment, penalty)

    def compute_gram(self, columns: Ints, scales: Floats | None = None) -> Floats:
        """Return the Gram matrix of complete blocks' standardised columns times `scales`."""
        gram = self.gram.take(columns, axis=0).take(columns, axis=1)
        return gram if scales is None else gram * np.outer(scales, scales)

    def solve_path(
        self, alphas: Floats, penalty: Penalty, *, start: LassoPath | None = None,
        max_support: int | None = None, tolerance: float = PATH_TOLERANCE, certify: bool = True,
    ) -> LassoPath:  # fmt: skip
        """Solve for each of `alphas`, from the end of `start`. `certify` computes the gaps."""
        p = len(self.moment)
        initial = None if start is None else start.expand_columns(start.coefficients[-1], p)
        solved = solve_gram_path(
            self.gram, self.moment, alphas, penalty,
            start=initial, max_support=max_support, tolerance=tolerance,
        )  # fmt: skip
        alphas, coefficients = solved.alphas, solved.coefficients
        slopes, intercepts = self.scaling.compute_parameters(coefficients, self._constant)
        deviances = np.maximum(self.null_deviance - solved.explained, 0.0)
        objectives = gaps = np.full(len(alphas), np.nan)
        if certify:
            objectives = deviances / 2 + penalty.evaluate(alphas, coefficients)
            gaps = solved.compute_gaps(self.null_deviance)
        return LassoPath(
            alphas, np.arange(p), coefficients, slopes, intercepts, deviances, objectives, gaps,
            Status.from_flag(solved.converged),
        )  # fmt: skip
