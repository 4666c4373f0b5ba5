"""Unpenalised regression on given columns, and tests of its coefficients in any family."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.linalg import null_space, qr, solve_triangular
from scipy.special import ndtri

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.procedure import Status
from sporestats.diagnostics.estimability import compute_column_space
from sporestats.diagnostics.limits import EPSILON, RANK_TOLERANCE, STATISTIC_TOLERANCE, TINY
from sporestats.diagnostics.serial import assign_error_clusters
from sporestats.diagnostics.variance import PRECISE_DOF, Sandwich, TwoWaySandwich
from sporestats.solvers.irls import Iterate, Loss, ScoringResult, fit_unpenalized, minimize_loss
from sporestats.solvers.least_squares import solve_least_squares

# Limit on the refits behind one table's likelihood ratios, which go to the worst Wald statistics.
_MAX_NULL_FITS = 10


@dataclass(frozen=True, eq=False)
class Regression:
    """`influence` has a column for each coefficient, which is NaN if it is not estimable.

    `penalized_loss` is the loss that `solution` minimises, with any pseudo-observations.
    `inverse_curvature` is an M-estimator's mean inverse Hessian, relative to least squares.
    `selection_variances` are added to the coefficients' own, for the choice of the other columns.
    """

    coefficients: Floats
    influence: Floats
    sandwich: Sandwich
    root_weights: Floats
    solution: Iterate
    penalized_loss: Loss
    status: Status
    inverse_curvature: float = 1.0
    selection_variances: Floats | None = None

    def compute_tests(self, contrasts: Floats | None = None) -> Floats:
        """Return the fields of `Tests` but `multiplicity`, for each contrast or coefficient."""
        estimates, influence = self.coefficients, self.influence
        is_tested, family = np.isfinite(estimates), self.solution.loss.family
        added = (
            np.zeros(len(estimates))
            if self.selection_variances is None
            else self.selection_variances
        )
        if contrasts is not None:
            added = added[is_tested] @ contrasts[is_tested] ** 2
            estimates = estimates[is_tested] @ contrasts[is_tested]
            influence = influence[:, is_tested] @ contrasts[is_tested]
            is_tested = np.count_nonzero(contrasts[~is_tested], axis=0) == 0
        tests = np.full((5, len(estimates)), np.nan)
        if not is_tested.any():
            return tests
        estimates, influence = estimates[is_tested], influence[:, is_tested]
        units = np.abs(influence).max(axis=0)
        estimates, influence = estimates / units, influence / units
        variance, dof = self._compute_variance(influence)
        variance = variance + added[is_tested] / units / units
        if family.has_scale:
            # A sample that misses the long tail understates both the estimate and its variance.
            common = np.maximum(variance, self.sandwich.compute_common_variance(influence))
            slope = self.sandwich.compute_skewness(influence) * np.sqrt(common)
            slopes = np.maximum([-slope, slope], 0)
        else:
            growth = self._compute_variance_ratios(estimates, influence, variance) - 1
            slopes = np.outer([1, -1], variance * growth / np.where(growth, estimates, 1))
        tests[:, is_tested] = estimates * units, np.sqrt(variance) * units, dof, *(slopes * units)
        return tests

    def _compute_variance(self, influence: Floats) -> tuple[Floats, Floats]:
        """Return the sandwich, or the common variance where a precise sandwich agrees with it.

        The common variance has all the residual degrees of freedom, which matters far out in the
        tail, where simultaneous tests are decided.
        """
        sandwich, family = self.sandwich, self.solution.loss.family
        variance, dof = sandwich.compute_variance(influence)
        common, is_precise = sandwich.compute_common_variance(influence), dof >= PRECISE_DOF
        is_independent = sandwich.clusters is None
        if family.is_binary and is_independent and sandwich.precisions is None:
            # The mean of a Bernoulli trial determines its variance.
            common, is_precise = (influence**2).sum(axis=0), np.full(len(dof), True)
        elif family.is_least_squares:
            common *= max(float(np.mean(variance / common)), 1.0)
        else:
            is_independent = False
        if not family.has_scale:
            variance = np.maximum(variance, common)
        margin = 2 * np.sqrt(np.maximum(2 / dof - 2 / sandwich.residual_dof, 0))
        excess = variance / common - 1
        is_pooled = is_independent & is_precise & (-2 * margin <= excess) & (excess <= margin)
        dof = np.where(is_pooled, sandwich.residual_dof, dof)
        return np.where(is_pooled, common, variance), dof

    def _compute_variance_ratios(
        self, estimates: Floats, influence: Floats, variance: Floats
    ) -> Floats:
        """Return each Wald statistic over the likelihood ratio's, or 1 if that changes no test."""
        roots, q = self.root_weights, self.sandwich.orthonormal
        # An estimate that is corrected along other columns takes the ratio of its uncorrected part.
        inside = q @ (q.T @ influence)
        estimates = estimates - self.sandwich.residuals @ (influence - inside)
        z_scores = np.abs(estimates) / np.sqrt(variance)
        influence, sizes = inside, np.maximum(np.linalg.norm(inside, axis=0), np.sqrt(EPSILON))
        wald, linear = np.maximum((estimates / sizes) ** 2, 1), self.solution.linear
        losses = self.solution.loss, self.penalized_loss
        minima = [Iterate(loss, None, linear).deviance for loss in losses]

        def compute_rise(null: Floats) -> float:
            # Pseudo-observations temper a sparse fit's ratio, but must not add to the evidence.
            deviances = [Iterate(loss, None, null).deviance for loss in losses]
            return max(np.subtract(deviances, minima).min(), 1)

        # One scoring step towards the null hypothesis bounds the likelihood ratio from above.
        steps = (influence * (estimates / sizes**2)).T / roots
        ratios = np.ones(len(wald))
        # Over a short step the deviance is quadratic, and beyond rounding error p-values are moot.
        is_curved = (np.abs(steps).max(axis=1) > 0.5) & (z_scores < -ndtri(EPSILON))
        for j in np.flatnonzero(is_curved):
            ratios[j] = max(wald[j] / compute_rise(linear - steps[j]), EPSILON)
        is_open, errors = z_scores > 2 * np.sqrt(np.minimum(ratios, 1)), np.abs(np.log(ratios))
        doubtful = np.flatnonzero(is_open & (errors > STATISTIC_TOLERANCE))
        ratios = np.where(is_open, np.maximum(ratios, 1), 1)
        for j in doubtful[np.argsort(-errors[doubtful])[:_MAX_NULL_FITS]]:
            columns = q @ null_space(influence[:, [j]].T @ q) / roots[:, None]
            null, status = fit_unpenalized(columns, self.penalized_loss, False)
            ratios[j] = wald[j] / compute_rise(null.linear) if status else ratios[j]
        return ratios

    def compute_swaps(self, candidates: Floats) -> tuple[Floats, Floats]:
        """Replace each coefficient (row) by each candidate column. Return the rise in deviance
        over the dispersion, and the share of variance that the two have in common given the rest.
        """
        candidates, q = candidates * self.root_weights[:, None], self.sandwich.orthonormal
        outside = candidates - q @ (q.T @ candidates)
        size = np.linalg.norm(self.influence, axis=0)
        along, signal = (self.influence / size).T @ candidates, (self.coefficients / size)[:, None]
        lengths = along**2 + np.einsum("ij,ij->j", outside, outside)
        gain = (self.sandwich.residuals @ outside + along * signal) ** 2 / lengths
        return (signal**2 - gain) / self.sandwich.dispersion, along**2 / lengths


def merge_observations(dataset: Dataset, family: Family) -> Dataset:
    """Merge each group's replicates, if that leaves the family's fit unchanged."""
    can_merge = len(dataset) and not family.has_nuisance_parameters
    return dataset.merge_replicates()[0] if can_merge else dataset


def fit_regression(
    dataset: Dataset,
    family: Family,
    intercept: bool,
    *,
    is_merged: bool = False,
    reduce_bias: bool = True,
) -> Regression | None:
    """Fit `dataset.x`, with the intercept's coefficient first; None if the rows are too few.

    With `is_merged`, the result has one row for each of the dataset's. Without `reduce_bias`,
    Firth's correction applies only under separation.
    """
    dataset = dataset if is_merged else merge_observations(dataset, family)
    has_rows = 0 < dataset.x.shape[1] + intercept <= dataset.observation_count - 2
    if not (has_rows and dataset.cluster_count > 1 and np.isfinite(dataset.x).all()):
        return None
    x, transform = compute_column_space(dataset.x, intercept)
    if not x.shape[1]:
        return None
    loss, counts = Loss.from_dataset(dataset, family), dataset.row_counts
    if family.is_least_squares:
        roots, penalized_loss = np.sqrt(loss.weights), loss
        q, r = qr(x * roots[:, None], mode="economic", check_finite=False)
        response = roots * dataset.subtract_offset()
        coefficients = solve_triangular(r, q.T @ response, check_finite=False)
        solution, status = Iterate(loss, coefficients, x @ coefficients), Status.CONVERGED
    else:
        (solution, status), penalized_loss = _maximize_likelihood(x, loss, intercept, reduce_bias)
        information = family.compute_working_weights(solution.mean, solution.mean)
        roots = np.sqrt(loss.weights * information)
        q, r = qr(x * roots[:, None], mode="economic", check_finite=False)
    residuals = solution.scores / roots
    if not (np.isfinite(residuals).all() and r.diagonal().all()):
        return None
    directions = solve_triangular(r, transform, trans="T", check_finite=False)
    scale = 1.0
    if family.has_nuisance_parameters:
        inverse_curvature = _compute_inverse_curvature(solution, q, counts)
        directions, scale = (
            inverse_curvature @ directions,
            float(inverse_curvature.diagonal().mean()),
        )
    # Rounding error must not serve as the noise level of an exact fit.
    rounding = np.average((roots * solution.linear) ** 2 / counts, weights=counts)
    min_dispersion = float(EPSILON**2 / RANK_TOLERANCE**0.5 * rounding) or TINY**0.5
    clusters = assign_error_clusters(dataset, residuals * np.sqrt(counts))
    min_dispersion = min_dispersion if family.has_scale else 1.0
    sandwich = Sandwich(q, residuals, counts, dataset.precisions, clusters, min_dispersion)
    if dataset.crossed_groups is not None and np.ptp(dataset.crossed_groups):
        first, crossed = (
            dataset.clusters if clusters is None else clusters,
            np.unique(dataset.crossed_groups, return_inverse=True)[1],
        )
        sandwich = TwoWaySandwich(
            q, residuals, counts, dataset.precisions, first, min_dispersion, crossed
        )
    estimates, influence = solution.coefficients @ transform, q @ directions
    return Regression(
        estimates, influence, sandwich, roots, solution, penalized_loss, status, scale
    )


def _compute_inverse_curvature(solution: Iterate, q: Floats, counts: Ints) -> Floats:
    """Return an M-estimator's inverse Hessian, relative to that of least squares."""
    family, y, mean = solution.loss.family, solution.loss.y, solution.mean
    moved = y + np.sqrt(EPSILON) * (np.abs(y) + np.abs(y - mean).mean() + TINY)
    change = family.compute_score_residuals(moved, mean) - family.compute_score_residuals(y, mean)
    slopes = change / family.compute_score_residuals(mean + (moved - y), mean)
    # A level whose few rows all have large residuals would have no curvature of its own.
    average = max(np.average(slopes, weights=counts), 1 / counts.sum())
    slopes += (average - slopes) * np.einsum("ij,ij->i", q, q) / counts
    return np.linalg.inv(q.T @ (q * slopes[:, None]))


def _maximize_likelihood(
    x: Floats, loss: Loss, intercept: bool, reduce_bias: bool
) -> tuple[ScoringResult, Loss]:
    """Apply Firth's correction to a binary response, and to any other that is separated."""
    family, start = loss.family, loss.build_initial_iterate()
    if not (reduce_bias and family.is_binary and family.firth_prior):
        solution, status = fit_unpenalized(x[:, int(intercept) :], loss, intercept)
        solution = Iterate(loss, solution.coefficients[int(not intercept) :], solution.linear)
        shares = solution.working_weights / start.working_weights
        if family.firth_prior is None or status and shares.min() > np.sqrt(EPSILON):
            return ScoringResult(solution, status), loss
    added_total, added_weight = family.firth_prior or (0, 0)

    @lru_cache(maxsize=2)
    def factorize(point: Iterate) -> tuple[Loss, float]:
        q, r = qr(x * np.sqrt(point.working_weights)[:, None], mode="economic", check_finite=False)
        leverages = np.einsum("ij,ij->i", q, q)
        weights = loss.weights + added_weight * leverages
        y = (loss.weights * loss.y + added_total * leverages) / weights
        return replace(loss, y=y, weights=weights), -2 * np.log(np.abs(r.diagonal()) + TINY).sum()

    def solve_step(point: Iterate) -> tuple[Floats, Floats]:
        working = Iterate(factorize(point)[0], None, point.linear)
        response, weights = working.working_response, working.working_weights
        coefficients = solve_least_squares(x, response, weights, False)[1]
        return coefficients, x @ coefficients

    # A start near the augmented response keeps a level with few rows from overshooting.
    start = Iterate(loss, None, factorize(start)[0].build_initial_iterate().linear)
    result = minimize_loss(start, solve_step, lambda p: factorize(p)[1], tolerance=RANK_TOLERANCE)
    return result, factorize(result.solution)[0]
