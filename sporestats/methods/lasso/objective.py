"""The lasso's objective for a design, and its instance on given rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sporestats.core.arrays import Flags, Floats, compute_weighted_median
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.solvers.irls import Iterate, Loss, fit_with_nuisance
from sporestats.solvers.lasso.path import LassoPath
from sporestats.solvers.lasso.problem import LassoSpecification, Penalty, Problem, build_problem
from sporestats.solvers.lasso.ridge import fit_ridge

if TYPE_CHECKING:
    from sporestats.solvers.lasso.cvxpy_problem import Constraints, CvxpyLassoProblem


@dataclass(frozen=True, eq=False)
class Objective:
    """`factors` has one entry for each of the specification's blocks."""

    specification: LassoSpecification
    factors: Floats
    l1_weight: float = 1.0
    adaptive: bool = False
    constraints: "Constraints | None" = None

    @cached_property
    def penalty(self) -> Penalty:
        return Penalty(self.factors, self.l1_weight, self.specification.sizes)

    def restrict_columns(self, is_included: Flags) -> "Objective":
        """Return the objective without a penalty, on the blocks that hold the included columns."""
        factors = np.where(self.penalty.sum_blocks(is_included) > 0, 0.0, np.inf)
        return Objective(self.specification, factors)

    def solve_with_nuisance(self, dataset: Dataset, alpha: float) -> tuple["Instance", LassoPath]:
        """Alternate between solving for `alpha` and estimating the family's nuisance parameters."""
        counts = dataset.row_counts.astype(float)
        fits: list[tuple[float, Instance, LassoPath]] = []

        def solve(family: Family) -> Floats:
            instance = Instance(self, dataset, family)
            path = instance.solve_path(np.array([alpha]), start=fits[-1][2] if fits else None)
            mean = instance.predict_mean(path)
            fits.append((compute_weighted_median(np.abs(dataset.y - mean), counts), instance, path))
            return mean

        status = fit_with_nuisance(dataset, self.specification.family, solve, np.asarray)[1]
        # On exact data the alternation can cycle through fits that the penalty has emptied.
        limit = 10 * min(error for error, _, _ in fits)
        _, instance, path = next(fit for fit in reversed(fits) if fit[0] <= limit)
        return instance, replace(path, status=path.status & status)


class Instance:
    """Adaptive factors come from the problem's own rows, so a fold never uses its test rows."""

    def __init__(
        self, objective: Objective, dataset: Dataset, family: Family, problem: Problem | None = None
    ) -> None:
        self.objective, self.dataset, self.family = objective, dataset, family
        self.problem = problem or build_problem(
            dataset, replace(objective.specification, family=family)
        )
        self.penalty = penalty = objective.penalty
        if objective.adaptive:
            columns = np.flatnonzero(penalty.expand_blocks(~penalty.is_excluded))
            coefficients = np.zeros(dataset.matrix.shape[1])
            coefficients[columns] = fit_ridge(self.problem, columns)
            norms = penalty.compute_norms(coefficients) / np.sqrt(np.diff(penalty.starts))
            factors = np.where(penalty.factors > 0, np.inf, 0.0)
            np.divide(penalty.factors, norms, out=factors, where=norms > 0)
            self.penalty = replace(penalty, factors=factors)

    def build_cvxpy_problem(self) -> "CvxpyLassoProblem":
        from sporestats.solvers.lasso.cvxpy_problem import CvxpyLassoProblem

        specification, constraints = self.problem.specification, self.objective.constraints
        return CvxpyLassoProblem(self.dataset, specification, self.penalty, constraints)

    def solve_path(self, alphas: Floats, **options: Any) -> LassoPath:
        if self.objective.constraints is not None:
            return self.build_cvxpy_problem().solve_path(alphas)
        return self.problem.solve_path(alphas, self.penalty, **options)

    def predict_mean(self, path: LassoPath) -> Floats:
        """Return the fitted means of the path's last solution."""
        linear = path.predict_linear(self.dataset.matrix)
        return Iterate(Loss.from_dataset(self.dataset, self.family), None, linear).mean

    def compute_degrees_of_freedom(self, path: LassoPath) -> Floats:
        """Return the count of non-zero coefficients, reduced for the shrinkage of blocks and ridge.

        A block counts 1 for its norm, and its shrinkage factor for each other direction (Yuan and
        Lin's rule). A ridge scales the count as it does the trace of the hat matrix.
        """
        counts = np.count_nonzero(path.coefficients, axis=1).astype(float)
        if self.penalty.sizes is None and self.penalty.l1_weight == 1:
            return counts
        local, curvature = self.penalty.select_columns(path.columns), self.problem.curvature
        norms = local.compute_norms(path.coefficients)
        l1 = path.alphas[:, None] * np.where(local.is_excluded, 0.0, local.l1) / curvature
        shrinkage = norms / np.where(norms > 0, norms + l1, 1)
        df = ((norms > 0) + (local.sum_blocks(path.coefficients != 0) - 1) * shrinkage).sum(axis=1)
        support: Flags = np.zeros(0, dtype=bool)
        for i in np.flatnonzero(counts * path.alphas * (local.l1_weight < 1)):
            if not np.array_equal(support, is_active := norms[i] > 0):
                support, has_ridge = is_active, local.expand_blocks(is_active & (local.l2 > 0))
                scales = np.sqrt(curvature / local.expand_blocks(local.l2)[has_ridge])
                gram = self.problem.compute_gram(path.columns[has_ridge], scales)
                eigenvalues = np.linalg.eigvalsh(gram)
            unpenalized = np.count_nonzero(path.coefficients[i, local.expand_blocks(local.l2 == 0)])
            trace = (eigenvalues / (np.abs(eigenvalues) + path.alphas[i])).sum()
            df[i] *= (unpenalized + trace) / counts[i]
        return df
