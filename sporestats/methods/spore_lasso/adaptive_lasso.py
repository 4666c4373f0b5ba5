"""SPORE-LASSO's last step: the adaptive lasso over a list of polynomial terms."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Flags, Floats, Ints, find_largest
from sporestats.core.criteria import compute_information_criterion, compute_log_binomial
from sporestats.core.equation import Equation
from sporestats.core.terms import Monomial
from sporestats.methods.spore_lasso.expansion import TermMatrix
from sporestats.methods.spore_lasso.problem import PolynomialProblem
from sporestats.methods.spore_lasso.reweighted_ridge import (
    compute_residual_variances,
    fit_reweighted_ridge,
)
from sporestats.solvers.lasso.gram import GramPath, compute_null_gradient, solve_gram_path
from sporestats.solvers.lasso.penalty import Penalty
from sporestats.solvers.least_squares import fit_equation
from sporestats.solvers.polynomial.factors import sort_monomials

# Limit on the penalties in a path, which spans a few decades.
_ALPHA_COUNT = 50
# Limit on the multiplications for one Gram matrix, about a second. Beyond it a pilot on a
# subsample reduces the terms first.
_MAX_GRAM_MULTIPLICATIONS = 2e10
# Limit: the fewest rows in that subsample, which leaves ten for each term of a long equation.
_MIN_PILOT_ROWS = 800


@dataclass(frozen=True, eq=False)
class AdaptiveLasso:
    """The terms with the largest ridge coefficients, and the `penalty` that those give them."""

    problem: PolynomialProblem
    products: Ints
    matrix: TermMatrix
    penalty: Penalty
    coefficient_variance: float

    @classmethod
    def from_products(cls, problem: PolynomialProblem, products: Ints) -> "AdaptiveLasso":
        row_count, term_count = len(problem.dataset), len(products)
        thresholds, variances = _compute_term_priors(problem, products)
        pilot_size = max(4 * BLOCK_VALUE_COUNT // max(term_count, 1), _MIN_PILOT_ROWS)
        size_limit = min(_MAX_GRAM_MULTIPLICATIONS / row_count, 16 * BLOCK_VALUE_COUNT)
        if pilot_size < row_count and term_count * min(term_count, row_count) > size_limit:
            rows = np.sort(np.random.default_rng(0).choice(row_count, pilot_size, replace=False))
            pilot = replace(problem, dataset=problem.dataset.select_rows(rows))
            count = min(pilot.dataset.observation_count, problem.count)
            ridge = fit_reweighted_ridge(pilot.build_matrix(products), thresholds, variances, count)
            best = np.union1d(ridge.shortlist, np.flatnonzero(~products[:, :-1].any(axis=1)))
            products, thresholds, variances = products[best], thresholds[best], variances[best]
        matrix = problem.build_matrix(products)
        ridge = fit_reweighted_ridge(matrix, thresholds, variances, problem.count)
        best = ridge.shortlist
        with np.errstate(divide="ignore", over="ignore"):
            factors = np.where(thresholds[best] > 0, 1 / np.abs(ridge.coefficients[best]), 0)
        matrix, variance = matrix.select_terms(best), ridge.coefficient_variance
        return cls(problem, products[best], matrix, Penalty(factors), variance)

    def with_problem(self, problem: PolynomialProblem) -> "AdaptiveLasso":
        """Return the same terms and penalty on raw coefficients, under other working weights."""
        matrix = problem.build_matrix(self.products).select_terms(np.arange(len(self.products)))
        before = self.matrix.scales * self.problem.response_scale
        after = matrix.scales * problem.response_scale
        ratios = np.divide(before, after, np.ones(len(after)), where=np.isfinite(before + after))
        penalty = Penalty(self.penalty.factors * ratios)
        return replace(self, problem=problem, matrix=matrix, penalty=penalty)

    def restrict_to(self, equation: Equation) -> "AdaptiveLasso":
        """Drop the penalised terms that the equation lacks."""
        is_used = np.array([term in equation.monomials for term in self.monomials], dtype=bool)
        terms = np.flatnonzero(is_used | (self.penalty.factors == 0))
        matrix, penalty = self.matrix.select_terms(terms), self.penalty.select_blocks(terms)
        return replace(self, products=self.products[terms], matrix=matrix, penalty=penalty)

    def solve(self, alphas: Floats) -> GramPath:
        return solve_gram_path(self.gram, self.matrix.moment, alphas, self.penalty)

    @cached_property
    def path(self) -> GramPath:
        """From the empty model down to where a coefficient shrinks by about 2 / t² of itself."""
        gradient = compute_null_gradient(self.gram, self.matrix.moment, self.penalty)
        largest = 1.001 * self.penalty.compute_max_alpha(gradient)
        smallest = 2 * self.coefficient_variance
        if not 0 < smallest < largest:
            return self.solve(np.array([max(largest, smallest)]))
        return self.solve(np.geomspace(largest, smallest, _ALPHA_COUNT))

    @cached_property
    def ebic_optimum(self) -> tuple[float, Ints]:
        """The least EBIC on the path, and the terms there, largest coefficient first."""
        scores = self.compute_scores(self.path, "ebic")
        sizes = np.abs(self.path.coefficients[scores.argmin()])
        return float(scores.min()), self.products[find_largest(sizes, int((sizes > 0).sum()))]

    def compute_scores(self, path: GramPath, criterion: str) -> Floats:
        variances = compute_residual_variances(path, self.matrix.total)
        return self.problem.count * np.log(variances) + self.compute_size_penalties(path, criterion)

    def compute_size_penalties(self, path: GramPath, criterion: str) -> Floats:
        """Return each fit's penalty under a criterion, with AICc's small-sample correction.

        EBIC counts the ways to choose the fit's columns out of all, screened or not, and at
        three quarters' weight the ways to choose its terms of each degree from those columns.
        """
        factors, count = self.problem.factors, self.problem.count
        sizes = np.count_nonzero(path.coefficients, axis=1).astype(float)
        selected = ((path.coefficients != 0) & (self.penalty.factors > 0)).astype(float)
        columns = factors.column[self.products]
        incidence = (columns[:, :, None] == np.unique(columns[columns >= 0])).any(axis=1)
        used_counts = np.count_nonzero(selected @ incidence, axis=1).astype(float)
        column_count = max(len(np.unique(factors.column)) - 1, 1)
        correction = 2 * sizes * (sizes + 1) / np.maximum(count - sizes - 2, 0.25)
        correction[self.are_saturated(path)] = np.inf
        penalties = compute_information_criterion(
            criterion, correction, sizes, count, used_counts, column_count
        )
        if criterion != "ebic":
            return penalties
        degrees = np.arange(1, factors.degree + 1)
        term_counts = selected @ (np.count_nonzero(self.products, axis=1)[:, None] == degrees)
        factor_counts = np.maximum(used_counts * (len(factors) - 1) / column_count, 1)[:, None]
        totals = np.minimum(np.exp(compute_log_binomial(factor_counts + degrees - 1, degrees)), 1e9)
        log_ways = compute_log_binomial(totals, np.minimum(term_counts, totals / 2)).sum(axis=1)
        # With few candidates the counts are small, so the empty model has a prior of its own.
        return penalties + 1.5 * log_ways + 2 * (used_counts > 0)

    def are_saturated(self, path: GramPath) -> Flags:
        """Return which fits have selected terms until no residual degree of freedom is left."""
        is_active = path.coefficients != 0
        is_full = is_active.sum(axis=1) + self.problem.intercept >= self.problem.count
        return is_full & (is_active & (self.penalty.factors > 0)).any(axis=1)

    def predict_path(self, path: GramPath, x: Floats) -> Floats:
        """Return one row of linear predictors for each fit on the path."""
        slopes = path.coefficients / self.matrix.scales
        values = self.problem.factors.evaluate_products(self.products, x)
        centered = values - self.matrix.means[:, None]
        return (slopes @ centered + self.matrix.response_mean) / self.problem.response_scale

    def build_equation(self, coefficients: Floats) -> Equation:
        """Convert standardised coefficients to the data's units."""
        problem, is_kept = self.problem, self.penalty.factors == 0
        if is_kept.any() and not coefficients[~is_kept].any():
            # Nothing is shrunk, so a QR solve can give the digits that a Gram matrix loses.
            monomials = sorted(self.monomials[j] for j in np.flatnonzero(is_kept))
            dataset = replace(problem.dataset, y=problem.dataset.y / problem.response_scale)
            return fit_equation(monomials, dataset, problem.intercept)
        slopes = coefficients / self.matrix.scales
        intercept = float(self.matrix.response_mean - slopes @ self.matrix.means)
        return self.collect_terms(intercept / problem.response_scale, slopes / self._unit_scales)

    def collect_terms(self, intercept: float, slopes: Floats) -> Equation:
        """Return the terms with a non-zero raw slope, by degree and then by column."""
        terms = {self.monomials[j]: slopes[j] for j in np.flatnonzero(slopes)}
        order = sort_monomials(terms)
        return Equation(float(intercept), tuple(order), np.array([terms[term] for term in order]))

    @cached_property
    def monomials(self) -> list[Monomial]:
        return [self.problem.factors.to_monomial(product) for product in self.products]

    @property
    def raw_penalty_factors(self) -> Floats:
        """Penalty factors for coefficients in the data's units."""
        scales = np.where(np.isfinite(self.matrix.scales), self.matrix.scales, 1.0)
        return self.penalty.factors * scales * self._unit_scales

    @property
    def gram(self) -> Floats:
        assert self.matrix.gram is not None
        return self.matrix.gram

    @property
    def _unit_scales(self) -> Floats:
        return self.problem.factors.scale[self.products].prod(axis=1) * self.problem.response_scale


def _compute_term_priors(problem: PolynomialProblem, products: Ints) -> tuple[Floats, Floats]:
    """Return each term's inclusion threshold on t² and its prior variance.

    The more candidates share a term's degree, the less likely it is. A kept term has threshold 0.
    """
    degrees = np.count_nonzero(products, axis=1)
    candidate_counts = np.bincount(degrees)[degrees]
    transform_counts = np.count_nonzero(problem.factors.transform[products], axis=1)
    tie_breaks = np.linspace(0, 1e-3, len(products))
    thresholds = 0.5 + 0.65 * np.log(candidate_counts) + 0.2 * transform_counts + tie_breaks
    is_kept = problem.are_kept(products)
    return np.where(is_kept, 0.0, thresholds), np.where(is_kept, 1.0, candidate_counts**-1.5)
