"""An equation's `Uncertainty`, from an unpenalised regression on more terms than it selected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.terms import Monomial
from sporestats.diagnostics.inference import Tests, add_multiplicity, require_regression
from sporestats.diagnostics.limits import EPSILON, RANK_TOLERANCE, TINY
from sporestats.diagnostics.regression import Regression
from sporestats.diagnostics.uncertainty import Uncertainty
from sporestats.solvers.least_squares import build_basis, compute_r_factor


@dataclass(frozen=True, eq=False)
class _TermUncertainty(Uncertainty):
    """An `equation` with the coordinates `[1, terms - centre] @ axes`.

    The training rows do not determine the last coordinates, if the terms are linearly dependent.
    """

    equation: Equation
    centre: Floats
    axes: Floats

    @property
    def columns(self) -> Ints:
        return self.equation.columns

    def predict_linear(self, inputs: Floats) -> Floats:
        return self.equation.predict_linear(inputs)

    def compute_gradients(self, inputs: Floats) -> Floats:
        return np.column_stack(
            [np.ones(len(inputs)), self.equation.build_basis(inputs) - self.centre]
        )


@dataclass(frozen=True, eq=False)
class RowUncertainty(_TermUncertainty):
    """Independent errors in the coordinates, which a file can hold.

    `row_variance` is that of the omitted terms, over the squared prediction if `is_relative`.
    """

    variances: Floats
    dofs: Floats
    row_variance: float
    is_relative: bool

    def compute_variance(self, gradients: Floats) -> tuple[Floats, Floats | float]:
        coordinates = _project_gradients(gradients, self.axes, len(self.variances))
        parts = coordinates**2 * self.variances + TINY
        return parts.sum(axis=1), parts.sum(axis=1) / (parts @ (1 / self.dofs))

    def compute_row_variance(self, inputs: Floats) -> Floats | float:
        return self.row_variance * (self.predict_linear(inputs) ** 2 if self.is_relative else 1)


@dataclass(frozen=True, eq=False)
class RegressionUncertainty(_TermUncertainty):
    """The training rows give each estimate its own variance and skewness.

    `selection_variances` are what the choice of controls adds to each term's coefficient.
    """

    regression: Regression
    selection_variances: Floats | None = None

    def build_tests(self, estimates: Floats, gradients: Floats) -> Tests:
        contrasts = _project_gradients(gradients, self.axes, len(self.regression.coefficients))
        is_tested = np.isfinite(contrasts).all(axis=1) & contrasts.any(axis=1)
        figures = np.full((5, len(estimates)), np.nan)
        # Each contrast takes several arrays with a value for every row.
        tested, size = np.flatnonzero(is_tested), len(self.regression.influence)
        for block in np.array_split(tested, len(tested) * size // (8 * BLOCK_VALUE_COUNT) + 1):
            figures[:, block] = _test_contrasts(self.regression, contrasts[block].T)
        figures[0] = estimates
        if self.selection_variances is not None:
            figures[1] = np.sqrt(figures[1] ** 2 + gradients[:, 1:] ** 2 @ self.selection_variances)
        return Tests(*add_multiplicity(figures, np.zeros(len(estimates), dtype=bool))[:, None])


def _test_contrasts(regression: Regression, contrasts: Floats) -> Floats:
    """A gradient is no null hypothesis. Zero coefficients skip the likelihood ratios for it."""
    return replace(regression, coefficients=0 * regression.coefficients).compute_tests(contrasts)


def _project_gradients(gradients: Floats, axes: Floats, rank: int) -> Floats:
    """Return the first `rank` coordinates; NaN for a row that has any of the others."""
    coordinates = gradients @ axes
    sizes = np.abs(coordinates)
    is_estimable = sizes[:, rank:].sum(axis=1) <= EPSILON**0.25 * sizes[:, :rank].sum(axis=1)
    return np.where(is_estimable[:, None], coordinates[:, :rank], np.nan)


def fit_terms(
    dataset: Dataset, family: Family, intercept: bool, terms: Sequence[Monomial]
) -> RegressionUncertainty:
    """Maximise the likelihood on `terms`. `dataset` has been through `merge_observations`."""
    basis = build_basis(terms, dataset.x)
    centre = basis.mean(axis=0) * intercept
    values = np.column_stack([np.full(len(basis), float(intercept)), basis - centre])
    # Centring leaves rounding error in proportion to a term's mean.
    scales = np.abs(values).max(axis=0) + np.append(0, np.abs(centre)) * EPSILON**0.25
    scales[scales == 0] = 1
    r = compute_r_factor(values[rows] / scales for rows in iterate_row_blocks(*values.shape))
    singular, directions = np.linalg.svd(r)[1:]
    rank = np.count_nonzero(singular > RANK_TOLERANCE * singular[0])
    axes = (directions / scales).T
    # Without an intercept, the constant is no parameter and has no error.
    axes[0] *= intercept
    regression = require_regression(
        dataset.with_predictors(values @ axes[:, :rank]), family, False, reduce_bias=False
    )
    constant, *slopes = axes[:, :rank] @ regression.coefficients
    equation = Equation(float(constant - centre @ slopes), tuple(terms), np.array(slopes))
    return RegressionUncertainty(equation, centre, axes, regression)


def summarize_for_rows(
    dataset: Dataset, fitted: RegressionUncertainty, others: Sequence[Monomial], max_steps: int
) -> RowUncertainty:
    """Return `fitted` without training rows, and with the variance of the omitted terms.

    That variance is what up to `max_steps` of `others`, the strongest first, would add to the fit.
    """
    regression = fitted.regression
    rank, sandwich = len(regression.coefficients), regression.sandwich
    # Along these axes, both the sandwich and the common covariance are diagonal.
    root = np.linalg.inv(compute_r_factor([regression.influence]))
    rotation = root @ np.linalg.eigh(sandwich.compute_covariance(regression.influence @ root))[1]
    std_errs, dofs = _test_contrasts(regression, rotation)[1:3]
    known = np.linalg.solve(rotation, fitted.axes[:, :rank].T).T
    # Equal units for the two kinds of axis let `_project_gradients` compare them.
    sizes = np.linalg.norm(np.linalg.inv(rotation), axis=1)
    axes = np.column_stack([known / sizes, fitted.axes[:, rank:]])
    std_errs *= sizes
    roots, family = regression.root_weights, regression.solution.loss.family
    is_relative = family.is_error_relative and family.link == "identity"
    gain = _compute_gain(regression, build_basis(others, dataset.x) * roots[:, None], max_steps)
    row_variance = gain / (dataset.total_weights.sum() if is_relative else roots @ roots)
    return RowUncertainty(
        fitted.equation, fitted.centre, axes, std_errs**2, dofs, float(row_variance), is_relative
    )


def _compute_gain(regression: Regression, columns: Floats, max_steps: int) -> float:
    """Return the fall in the residual sum of squares from forward selection among `columns`."""
    q, residuals = regression.sandwich.orthonormal, regression.sandwich.residuals
    columns = columns / np.maximum(np.linalg.norm(columns, axis=0), TINY)
    columns -= q @ (q.T @ columns)
    if max_steps >= columns.shape[1]:
        columns = columns[:, np.linalg.norm(columns, axis=0) > RANK_TOLERANCE]
        explained = columns @ np.linalg.lstsq(columns, residuals, rcond=RANK_TOLERANCE)[0]
        return float(explained @ explained)
    gain = 0.0
    for _ in range(max_steps):
        squares = np.einsum("ij,ij->j", columns, columns)
        gains = (residuals @ columns) ** 2 / np.where(squares > EPSILON, squares, np.inf)
        if not gains[best := int(np.argmax(gains))] > 0:
            break
        gain += gains[best]
        columns -= np.outer(columns[:, best], columns[:, best] @ columns / squares[best])
    return gain
