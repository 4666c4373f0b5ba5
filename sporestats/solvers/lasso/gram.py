"""The lasso for any positive semi-definite quadratic."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.errors import LimitError
from sporestats.solvers.lasso.columns import StandardizedMatrixView
from sporestats.solvers.lasso.limits import PATH_TOLERANCE, SMALL_GRAM_SIZE
from sporestats.solvers.lasso.penalty import Penalty

# Limit on the columns of a Gram matrix, which with its factor then takes 2.7 GB.
MAX_WORKING_COLUMNS = 15_000


@dataclass(frozen=True, eq=False)
class GramPath:
    """One row for each alpha that was reached. `gradients` are `c - Gb`."""

    alphas: Floats
    coefficients: Floats
    gradients: Floats
    moment: Floats
    penalty: Penalty
    converged: bool

    @cached_property
    def explained(self) -> Floats:
        """The decrease in the mean squared residual from `b = 0`."""
        return np.einsum("ij,ij->i", self.coefficients, self.moment + self.gradients)

    def compute_gaps(self, total: float) -> Floats:
        """Return relative duality gaps, where `total` is the response's mean square."""
        solution = self.alphas, self.coefficients, self.gradients
        dual_scales, gaps = self.penalty.compute_duality_terms(*solution)
        gaps += (1 - dual_scales) ** 2 * np.maximum(total - self.explained, 0) / 2
        return gaps / (total / 2) if total > 0 else gaps


class QuadraticSolver(Protocol):
    """Holds a quadratic, for a sequence of problems that differ in `c` or `alpha`."""

    gram: Any
    diagonal: Floats
    converged: bool

    def solve_path(self, moment: Floats, alphas: Floats, max_support: int) -> tuple[Floats, Floats]:
        """Return solutions and gradients `c - Gb`, up to the first beyond `max_support` terms."""


def build_gram_solver(
    gram: Floats, penalty: Penalty, start: Floats, tolerance: float
) -> QuadraticSolver:
    # These import numba, which a script that only predicts does not need.
    from sporestats.solvers.lasso.active_set import ActiveSetSolver
    from sporestats.solvers.lasso.block_newton import BlockNewtonSolver

    gram = np.require(gram.T if gram.flags.f_contiguous else gram, float, ["C", "W"])
    # A ridge needs a new factor for each alpha, and conjugate gradients then cost less.
    is_factor_cheap = penalty.l1_weight == 1 or len(gram) <= SMALL_GRAM_SIZE
    if len(penalty.factors) == len(gram) and is_factor_cheap:
        return ActiveSetSolver(gram, penalty, start)
    return BlockNewtonSolver(gram, penalty, start, tolerance)


def build_weighted_solver(
    design: Floats | StandardizedMatrixView, weights: Floats, penalty: Penalty, start: Floats,
    tolerance: float,
) -> QuadraticSolver:  # fmt: skip
    """Return a solver whose quadratic is `design' diag(weights) design`."""
    (row_count, column_count), roots = design.shape, np.sqrt(weights)[:, None]
    if penalty.l1_weight < 1 and column_count > max(4 * row_count, SMALL_GRAM_SIZE):
        from sporestats.solvers.lasso.dual_newton import DualNewtonSolver

        return DualNewtonSolver(design[:] * roots, penalty, start)
    if column_count > MAX_WORKING_COLUMNS:
        raise LimitError(
            f"Working set size {column_count:,} exceeds the limit of {MAX_WORKING_COLUMNS:,} "
            "columns. Give a larger alpha or L1_wt, or use fewer columns."
        )
    return build_gram_solver(compute_weighted_gram(design, roots), penalty, start, tolerance)


def compute_weighted_gram(design: Floats | StandardizedMatrixView, roots: Floats) -> Floats:
    """Return the Gram matrix of `design * roots`, by blocks of rows if there are many."""
    (row_count, column_count), gram = design.shape, None
    for rows in iterate_row_blocks(row_count, min(column_count, SMALL_GRAM_SIZE)):
        block = design[rows] * roots[rows]
        gram = block.T @ block if gram is None else np.add(gram, block.T @ block, out=gram)
    assert gram is not None
    return gram


def solve_gram_path(
    gram: Floats, moment: Floats, alphas: Floats, penalty: Penalty, *, start: Floats | None = None,
    max_support: int | None = None, tolerance: float = PATH_TOLERANCE,
) -> GramPath:  # fmt: skip
    """Minimise `b'Gb / 2 - c'b + penalty` exactly, with exact zeros, for each of `alphas`.

    Each solution starts from the last, so descending alphas are fastest. Of two equal columns
    the first is used. The path ends with the first solution that has over `max_support` non-zero
    coefficients. `tolerance` is the relative gap at which blocks of several columns are solved.

    >>> solve_gram_path(np.eye(2), np.array([3, 0.5]), [1.0], Penalty(np.ones(2))).coefficients
    array([[2., 0.]])
    """
    moment, alphas = np.array(moment, dtype=float), np.array(alphas, dtype=float)
    start = np.zeros(len(moment)) if start is None else start
    solver = build_gram_solver(gram, penalty, start, tolerance)
    max_support = len(moment) if max_support is None else int(max_support)
    path, gradients = solver.solve_path(moment, alphas, max_support)
    return GramPath(alphas[: len(path)], path, gradients, moment, penalty, solver.converged)


def compute_null_gradient(gram: Floats, moment: Floats, penalty: Penalty) -> Floats:
    """Return the loss's negated gradient at the fit of the unpenalised blocks alone."""
    if penalty.factors.all():
        return moment
    return solve_gram_path(gram, moment, np.ones(1), penalty.exclude_penalized()).gradients[0]
