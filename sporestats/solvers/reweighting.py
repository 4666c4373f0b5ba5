"""Term selection under any family, from a selector that solves weighted least squares.

Each round selects terms on the working problem of the last fit, maximises their likelihood and
updates the outliers, until the terms repeat.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sporestats.core.arrays import Flags, Floats, encode_rows
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.families import Family
from sporestats.core.procedure import Status
from sporestats.solvers.dependence import estimate_components, find_clusters
from sporestats.solvers.irls import (
    Iterate,
    Loss,
    build_working_dataset,
    fit_unpenalized,
    fit_with_nuisance,
)
from sporestats.solvers.least_squares import build_basis
from sporestats.solvers.outliers import find_outliers, find_predictor_outliers

# Limit on rounds of selection under one link. The terms usually repeat by the third.
_MAX_ROUNDS = 8
# Tolerance: a nuisance parameter or a design effect that moves by less does not change a selection.
_RESELECTION_TOLERANCE = 0.1
# Tolerance on a round's gain in -2 log L: a Bayes factor of 150 is decisive, and ends a draft.
_DECISIVE_GAIN = 10.0


@dataclass(frozen=True, eq=False)
class Selection:
    """A selector's equation, its terms' penalty in -2 log L, and state for its next call."""

    equation: Equation
    penalty: float
    state: Any = None


Selector = Callable[[Dataset, Selection | None], Selection]
"""Takes a working problem without an offset, and the selector's own previous result."""


@dataclass(frozen=True, eq=False)
class SelectionFit:
    """One round: the maximum-likelihood `equation` on the `selection`'s terms, without outliers.

    `working` is the problem that the selector solved, and `score` the misfit plus the penalty.
    `by_link` has the best fit under each link that was tried.
    """

    selection: Selection
    equation: Equation
    family: Family
    working: Dataset
    outliers: Flags
    deviance: float
    score: float
    status: Status
    by_link: Sequence["SelectionFit"] = ()

    def select_inliers(self, dataset: Dataset) -> Dataset:
        return dataset.select_rows(np.flatnonzero(~self.outliers))

    def refit_all_rows(self, dataset: Dataset, intercept: bool) -> "SelectionFit":
        """Fit the same terms with the outliers, and with nuisance parameters at their optimum."""

        def fit_family(family: Family) -> SelectionFit:
            equation, status = maximize_likelihood(self.equation, dataset, family, intercept)
            return replace(self, equation=equation, family=family, status=status)

        def predict_mean(fit: SelectionFit) -> Any:
            return evaluate_equation(fit.equation, dataset, fit.family).mean

        if not self.outliers.any() and not self.family.has_nuisance_parameters:
            return self
        fit, status = fit_with_nuisance(dataset, self.family, fit_family, predict_mean)
        return replace(fit, status=fit.status & status)


def evaluate_equation(equation: Equation, dataset: Dataset, family: Family) -> Iterate:
    return Iterate(Loss.from_dataset(dataset, family), None, equation.predict_rows(dataset.x))


def maximize_likelihood(
    equation: Equation, dataset: Dataset, family: Family, intercept: bool
) -> tuple[Equation, Status]:
    """Refit the equation's terms without a penalty, starting from its coefficients."""
    bounds = family.compute_linear_bounds(dataset.y)
    values = build_basis(equation.monomials, dataset.x)
    loss = Loss.from_dataset(dataset, family, bounds)
    start = np.append(equation.intercept, equation.coefficients)
    solution, status = fit_unpenalized(values, loss, intercept, start)
    level, slopes = float(solution.coefficients[0]), solution.coefficients[1:]
    return Equation(level, equation.monomials, slopes, bounds), status


@dataclass(frozen=True, eq=False)
class Reweighting:
    """Selects terms under each of `families`, which differ in their link, and keeps the best.

    Attributes
    ----------
    draft : a cheaper selector that settles the weights and rules out a link before `select` runs.
    use_criterion : whether fits are scored by -2 log L without outliers, as a criterion needs.
        Otherwise the score is the deviance itself, on all rows.
    """

    families: Sequence[Family]
    intercept: bool
    select: Selector
    draft: Selector | None = None
    use_criterion: bool = True
    exclude_outliers: bool = True

    def fit(self, dataset: Dataset) -> SelectionFit:
        """Select, and again for as long as the selected terms lower the design effect."""
        while True:
            fit = self._fit_nuisance(dataset)
            if dataset.design_effect == 1 or (clusters := find_clusters(dataset)) is None:
                return fit
            iterate = evaluate_equation(fit.equation, dataset, fit.family)
            working = build_working_dataset(dataset, iterate)
            values = build_basis(fit.equation.monomials, dataset.x)
            effect = estimate_components(working, clusters, values, working.y - iterate.linear)[0]
            if effect > dataset.design_effect * (1 - _RESELECTION_TOLERANCE):
                return fit
            dataset = replace(dataset, design_effect=effect)

    def _fit_nuisance(self, dataset: Dataset) -> SelectionFit:
        return fit_with_nuisance(
            dataset,
            self.families[-1],
            lambda family: self._compare_links(dataset, [*self.families[:-1], family]),
            lambda fit: evaluate_equation(fit.equation, dataset, fit.family).mean,
            _RESELECTION_TOLERANCE,
        )[0]

    def _compare_links(self, dataset: Dataset, families: Sequence[Family]) -> SelectionFit:
        """The log link goes first, since its fitted means are safe weights for the identity."""
        links: list[_Rounds] = []
        outliers = np.zeros(len(dataset), dtype=bool)
        for family in families:
            loss = Loss.from_dataset(dataset, family)
            if links:
                mean = evaluate_equation(links[-1].best.equation, dataset, links[-1].family).mean
                start = Iterate(loss, None, family.apply_link(mean))
            elif family.link == "log" and len(families) > 1 and dataset.y.mean() <= 0:
                continue
            else:
                start = loss.build_initial_iterate()
            if self.exclude_outliers and not links:
                working = build_working_dataset(dataset, start)
                outliers = find_predictor_outliers(working, only_discordant=True)
            links.append(_Rounds(self, dataset, start, outliers))
            links[-1].run(self.draft or self.select, _DECISIVE_GAIN if self.draft else -np.inf)
        if self.draft:
            # A thorough search seldom lowers a draft's deviance by more than a quarter.
            limit = min(link.best.score for link in links) + 2 * _DECISIVE_GAIN
            for link in links:
                if link.best.score <= limit - np.log(0.75) * dataset.effective_count:
                    link.run(self.select, min_gain=1.0)
        by_link = [link.best for link in links]
        return replace(_select_best(by_link), by_link=by_link)


def fit_selection(
    selection: Selection, dataset: Dataset, family: Family, intercept: bool
) -> SelectionFit:
    """Maximise the likelihood on given terms, and score them."""
    options = Reweighting([family], intercept, lambda working, previous: selection)
    start = Loss.from_dataset(dataset, family).build_initial_iterate()
    outliers = np.zeros(len(dataset), dtype=bool)
    return _Rounds(options, dataset, start, outliers).run_round(options.select)


class _Rounds:
    """The state of the alternation under one link, from a fit and some suspected outliers."""

    def __init__(
        self, options: Reweighting, dataset: Dataset, start: Iterate, outliers: Flags
    ) -> None:
        self.options, self.dataset, self.current = options, dataset, start
        self.family, self.outliers = start.loss.family, outliers
        self.fits: list[SelectionFit] = []

    @property
    def best(self) -> SelectionFit:
        return _select_best(self.fits)

    def run(self, select: Selector, min_gain: float) -> None:
        """Stop when a round repeats an earlier one, or gains less than `min_gain`."""
        for _ in range(_MAX_ROUNDS):
            fit = self.run_round(select)
            repeat_count = sum(_are_equivalent(fit, earlier) for earlier in self.fits)
            is_small = bool(self.fits) and self.best.score - fit.score < min_gain
            self.fits.append(fit)
            if repeat_count > 1:
                return
            is_settled = repeat_count or is_small or self.family.is_least_squares
            if self.options.exclude_outliers and (is_settled or fit.outliers.any()):
                values = build_basis(fit.equation.monomials, self.dataset.x)
                working = build_working_dataset(self.dataset, self.current)
                self.outliers = self._find_outliers(values, working)
                if self.family.is_binary:
                    # One of two classes is never extreme, so only a predictor's value can be.
                    self.outliers &= fit.outliers
            if is_settled and np.array_equal(self.outliers, fit.outliers):
                return

    def _find_outliers(self, values: Floats, working: Dataset) -> Flags:
        """Replicates that are worth little more than one observation are judged by their mean."""
        (merged, first), intercept = working.merge_replicates(), self.options.intercept
        if merged is working or working.effective_count > 2 * len(merged):
            return find_outliers(values, working, self.outliers, intercept)
        assert working.groups is not None
        outliers = find_outliers(values[first], merged, self.outliers[first], intercept)
        return outliers[encode_rows([working.groups, working.settings])]

    def run_round(self, select: Selector) -> SelectionFit:
        dataset, family, outliers = self.dataset, self.family, self.outliers
        inliers, working = dataset, build_working_dataset(dataset, self.current)
        if outliers.any():
            rows = np.flatnonzero(~outliers)
            inliers, working = dataset.select_rows(rows), working.select_rows(rows)
        selection = select(working, self.fits[-1].selection if self.fits else None)
        equation, status, intercept = selection.equation, Status.CONVERGED, self.options.intercept
        if not family.is_least_squares:
            equation, status = maximize_likelihood(equation, inliers, family, intercept)
        self.current = evaluate_equation(equation, dataset, family)
        linear = self.current.linear[~outliers]
        score = deviance = Iterate(Loss.from_dataset(inliers, family), None, linear).deviance
        if self.options.use_criterion:
            score = self._compute_misfit(inliers, deviance)
        score += selection.penalty
        return SelectionFit(selection, equation, family, working, outliers, deviance, score, status)

    def _compute_misfit(self, inliers: Dataset, deviance: float) -> float:
        """Return -2 log L. An outlier costs log n for its coefficient and 2 log n for its index."""
        dataset, family, count = self.dataset, self.family, self.dataset.effective_count
        if family.has_scale:
            # Exact fits tie, whatever their rounding error.
            floor = np.mean(inliers.y**2 / family.compute_variance(inliers.y)) * 1e-15
            floor *= 1e-9 if family.is_least_squares else 1
            deviance = max(deviance / inliers.total_weights.sum(), floor or 1e-300) * count
        else:
            deviance *= count / inliers.observation_count
        excluded_count = dataset.observation_count - inliers.observation_count
        outlier_count = excluded_count / dataset.design_effect
        return float(family.compute_misfit(deviance, count) + 3 * np.log(count) * outlier_count)


def _are_equivalent(fit: SelectionFit, other: SelectionFit) -> bool:
    has_same_terms = set(fit.equation.monomials) == set(other.equation.monomials)
    return has_same_terms and np.array_equal(fit.outliers, other.outliers)


def _select_best(fits: Sequence[SelectionFit]) -> SelectionFit:
    """Return the last of the fits that only rounding error separates from the best."""
    lowest = min(fit.score for fit in fits)
    return [fit for fit in fits if not fit.score > lowest + 1e-9 * abs(lowest)][-1]
