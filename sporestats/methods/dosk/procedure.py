"""DOSK from a `Dataset` to a `Fit`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sporestats.core.arrays import Flags, Floats
from sporestats.core.blas import limit_blas_threads
from sporestats.core.criteria import RULE_NAMES
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family, Gaussian
from sporestats.core.folds import Folds
from sporestats.core.kernels import (
    KERNELS,
    Component,
    Kernel,
    KernelExpansion,
    build_kernel,
    get_components,
)
from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit
from sporestats.methods.dosk.coefficients import TUNING_TOLERANCE
from sporestats.methods.dosk.data import MAX_TRIAL_COUNT, Hyperparameters, KernelData
from sporestats.methods.dosk.descent import minimize_objective
from sporestats.methods.dosk.extraction import extract_rows
from sporestats.methods.dosk.noise import estimate_variance_slope, fit_pilot
from sporestats.methods.dosk.nuisance import build_pseudo_data, fit_nuisance, solve_with_nuisance
from sporestats.methods.dosk.objective import DescentResult, Objective, Penalties, Point
from sporestats.methods.dosk.prior import RIDGE_BOUNDS
from sporestats.methods.dosk.scaling import ScaledProblem
from sporestats.methods.dosk.search import Candidate, Search
from sporestats.methods.dosk.sketches import Basis
from sporestats.methods.dosk.sketching import MAX_SMALL_ROWS, Sketching
from sporestats.methods.dosk.subsamples import MAX_BLOCK_SIZE
from sporestats.methods.dosk.validation import CrossValidation
from sporestats.solvers.dependence import model_dependence

# Limit: fewer observations cannot separate an intercept, a signal and noise.
_MIN_OBSERVATIONS = 4
_POOLED_NOTE = (
    "Many terms predict on their own, and together they have better evidence than the best few. "
    "They share one weight, so not each of them need add to the others."
)
_SEPARATION_NOTE = "The fit separates the classes perfectly. The ridge penalty keeps it finite."


class Start(NamedTuple):
    """The objective and the weights to start from, and the search that found them, if any."""

    objective: Objective
    weights: Floats
    candidates: list[Candidate]
    outliers: Flags


@dataclass(frozen=True, eq=False)
class DoskProcedure:
    """`penalties` holds those that are given.

    `start_weights` replace the search by evidence, and come with `components` to add to the
    kernel and with the noise's `variance_slope`.
    """

    layout: Layout
    family: Family = Gaussian()
    kernel: str = "auto"
    gamma: float | None = None
    sketching: Sketching = Sketching()
    standardize: bool = True
    penalties: Mapping[str, float] = field(default_factory=dict)
    select: str = "evidence"
    solver: str = "auto"
    start_weights: Floats | None = None
    components: tuple[Component, ...] = ()
    variance_slope: float = 0.0
    folds: Folds = Folds()

    def __call__(self, dataset: Dataset) -> Fit:
        scaled = self._scale_dataset(dataset)
        with limit_blas_threads() if len(scaled.data) <= MAX_SMALL_ROWS else nullcontext():
            fit_start = self._fit_by_evidence if self.select == "evidence" else self._fit_penalized
            fit = fit_start(scaled, self._find_start(scaled))
        if not self.family.has_nuisance_parameters:
            return fit
        counts = dataset.row_counts.astype(float)
        family = self.family.estimate_parameters(dataset.y, fit.predict(dataset), counts)
        return replace(fit, family=family)

    def solve_rows(self, dataset: Dataset, weights: Floats | None) -> Point:
        """Return the best coefficients at the given penalties, by default at the start's w."""
        scaled = self._scale_dataset(dataset)
        objective, default, *_ = self._find_start(scaled)
        return solve_with_nuisance(scaled, objective, default if weights is None else weights)

    def _scale_dataset(self, dataset: Dataset) -> ScaledProblem:
        dataset = model_dependence(dataset, self.layout, self.family)
        options = self.layout, self.family, self.standardize
        scaled, slope = ScaledProblem.from_dataset(dataset, *options), self.variance_slope
        if not (slope or (self.family.is_least_squares and self._is_composite(scaled.data))):
            return scaled
        scores, squares = fit_pilot(scaled)
        if not (slope := slope or estimate_variance_slope(scores, squares)):
            return scaled
        precisions = np.exp(-slope * scores[scaled.codes])
        precisions *= 1 if dataset.precisions is None else dataset.precisions
        scaled = ScaledProblem.from_dataset(replace(dataset, precisions=precisions), *options)
        return replace(scaled, variance_slope=slope)

    def _is_composite(self, data: KernelData) -> bool:
        """Whether the fit models a trend and unequal noise, and sums kernels.

        That needs a bare fit, one block of rows, and more rows than inputs. A binary response
        pools its weak terms instead, since Wald statistics understate them near separation.
        """
        is_bare = self.kernel == "auto" and self.gamma is None and self.select == "evidence"
        has_size = max(data.x.shape[1], _MIN_OBSERVATIONS) < len(data) <= MAX_BLOCK_SIZE
        is_bare = is_bare and not (self.penalties or self.family.is_binary)
        return is_bare and has_size and data.has_variation

    def _find_start(self, scaled: ScaledProblem) -> Start:
        data, outliers = scaled.data, np.zeros(len(scaled.dataset), dtype=bool)
        if self.start_weights is not None:
            assert self.gamma
            kernel = build_kernel(self.kernel, self.components, data.terms)
            initial = self._build_objective(data, kernel, self.gamma, self.start_weights, 0)
            return Start(*initial, [], outliers)
        # An outlier would select whichever terms isolate its row.
        outliers = scaled.find_response_outliers()
        if not self.family.has_nuisance_parameters:
            return self._run_search(scaled, data, outliers)
        # The evidence needs a likelihood, so a robust loss is searched as a series of
        # least-squares problems, the first around the best constant.
        zeros = np.zeros(len(data.kept))
        objective, weights = self._build_objective(data, KERNELS["linear"], 1.0, zeros, 1.0)
        objective = replace(objective, basis=Basis(np.arange(0)))
        for _ in range(MAX_TRIAL_COUNT):
            point = solve_with_nuisance(scaled, objective, weights, TUNING_TOLERANCE)
            start = self._run_search(scaled, build_pseudo_data(data, point.solution), outliers)
            objective, weights = start.objective, start.weights
        return start

    def _run_search(self, scaled: ScaledProblem, data: KernelData, outliers: Flags) -> Start:
        kernels = list(KERNELS.values()) if self.kernel == "auto" else [KERNELS[self.kernel]]
        if (is_excluded := outliers | scaled.find_redundant_rows()).any():
            data = data.select_rows(np.setdiff1d(np.arange(len(data)), scaled.codes[is_excluded]))
        if scaled.dataset.observation_count < _MIN_OBSERVATIONS or not data.has_variation:
            null = Hyperparameters(kernels[0], np.zeros(len(data.kept)), 1.0)
            candidates = [Candidate(null, np.nan, len(data))]
        else:
            data = replace(data, has_trend=self._is_composite(scaled.data))
            search = Search(data, kernels, self.gamma, self._bound_ridge(data))
            with limit_blas_threads():
                candidates = search.rank_candidates(np.random.default_rng(self.folds.seed))
        best = candidates[0].parameters
        gamma = float(self.gamma or best.rates.max(initial=0) or 1.0)
        weights = (best.rates / gamma) ** (1 / best.kernel.power)
        objective = self._build_objective(scaled.data, best.kernel, gamma, weights, best.ridge)
        return Start(*objective, candidates, outliers)

    def _bound_ridge(self, data: KernelData) -> tuple[float, float] | None:
        """γ must suit the given penalties: a wide kernel needs coefficients that they prevent."""
        ridge_penalty = self.penalties.get("ridge_penalty", 0)
        minimum = data.total_weight * max(ridge_penalty, self.penalties.get("row_penalty", 0))
        low, high = (max(bound * data.ridge_unit, minimum) for bound in RIDGE_BOUNDS)
        return (low, low if ridge_penalty else high) if minimum else None

    def _build_objective(
        self, data: KernelData, kernel: Kernel, gamma: float, weights: Floats, ridge: float
    ) -> tuple[Objective, Floats]:
        """Return the objective, with `ridge` unless its penalty is given, and feasible weights."""
        penalties = Penalties(0.0, 0.0, ridge / data.total_weight)._replace(**self.penalties)
        data = replace(data, clusters=None)
        objective = Objective(data, kernel, gamma, penalties, Basis(np.arange(0)))
        weights = np.where(weights > 0, weights, objective.bounds[0])
        return self._draw_basis(objective, weights), weights

    def _draw_basis(self, objective: Objective, weights: Floats) -> Objective:
        parameters = objective.build_problem(weights).parameters
        ridge = max(parameters.ridge, RIDGE_BOUNDS[0] * objective.data.ridge_unit)
        rng = np.random.default_rng(self.folds.seed)
        basis = self.sketching.build_basis(objective.data, replace(parameters, ridge=ridge), rng)
        return replace(objective, basis=basis)

    def _extract_rows(self, scaled: ScaledProblem, objective: Objective, weights: Floats) -> Point:
        data = objective.data
        has_terms = weights.any() or get_components(objective.kernel)
        if data.intercept and not (has_terms and data.has_variation):
            objective = replace(objective, basis=Basis(np.arange(0)))
        if objective.basis.mixing is not None or not len(objective.basis):
            return solve_with_nuisance(scaled, objective, weights)
        objective = objective.replace_penalties(row_penalty=0.0)
        if self.family.has_nuisance_parameters:
            objective = solve_with_nuisance(scaled, objective, weights, TUNING_TOLERANCE).objective
        return extract_rows(objective, weights)

    def _fit_by_evidence(self, scaled: ScaledProblem, start: Start) -> Fit:
        objective, weights, candidates, outliers = start
        point = self._extract_rows(scaled, objective, weights)
        requested = point.objective.replace_penalties(**self.penalties)
        if requested.penalties != point.objective.penalties:
            point = solve_with_nuisance(scaled, requested, weights)
        fit = self._build_fit(scaled, point, objective, RULE_NAMES["evidence"], [point.value])
        fit = replace(fit, penalties=self._report_options(scaled, point) | {"select": "evidence"})
        if not candidates:
            return fit
        best, notes = candidates[0], [_POOLED_NOTE] * candidates[0].is_pooled
        if best.row_count < len(scaled.data) - outliers.sum():
            notes.append(f"The kernel and its weights were tuned on {best.row_count:,} rows.")
        tuned, total_weight = [each.parameters for each in candidates], scaled.data.total_weight
        return replace(
            fit,
            status=point.status & best.status,
            optimality=best.remaining_gain,
            notes=[*fit.notes, *notes],
            outliers=np.flatnonzero(outliers).tolist(),
            tuning={
                "kernel": [each.kernel.name for each in tuned],
                "variables": [len(each.support) for each in tuned],
                "ridge_penalty": [each.ridge / total_weight for each in tuned],
                "score": [each.score for each in candidates],
            },
        )

    def _fit_penalized(self, scaled: ScaledProblem, start: Start) -> Fit:
        objective, weights, criterion = start.objective, start.weights, "given penalties"
        given = ({"row_penalty": 0.0} if self.sketching.is_dense else {}) | dict(self.penalties)
        tuning: Mapping[str, Any] = {}
        if is_tuned := len(given) < len(Penalties._fields):
            pilot = self._extract_rows(scaled, objective, weights)
            validation = CrossValidation(scaled, pilot, self.sketching, self.folds)
            penalties, tuning = validation.tune_penalties(given, self.select)
            objective, criterion = replace(objective, penalties=penalties), RULE_NAMES[self.select]
        solve: Callable[[Objective, Floats], DescentResult] = minimize_objective
        if self.solver == "cvxpy":
            from sporestats.methods.dosk.convex import alternate_steps as solve
        point, history, status = fit_nuisance(scaled, objective, weights, solve)
        method = self.sketching.choose_method(len(scaled.data))
        if method in ("ridge_leverage", "leverage", "pivoted"):
            # These sketches depend on the kernel, so they are drawn again at the fitted weights.
            objective = self._draw_basis(objective, point.weights)
            point, history, status = fit_nuisance(scaled, objective, point.weights, solve)
        fit = self._build_fit(scaled, point, objective, criterion, history)
        needs_start = is_tuned or not start.candidates
        options = self._report_options(scaled, point) if needs_start else fit.penalties
        return replace(
            fit, status=status, optimality=point.stationarity, tuning=tuning, penalties=options
        )

    def _report_options(self, scaled: ScaledProblem, point: Point) -> dict[str, Any]:
        """Return the options of `DOSK.fit` that start from `point`."""

        def label_terms(values: Floats) -> dict[str, float]:
            pairs = zip(self.layout.term_names, values.tolist(), strict=True)
            return {name: value for name, value in pairs if value}

        objective, weights = point.objective, label_terms(point.weights)
        start = {"kernel": objective.kernel.name, "gamma": objective.gamma, "weights": weights}
        if components := get_components(objective.kernel):
            start["components"] = [
                vars(each) | {"rates": label_terms(each.rates)} for each in components
            ]
        if scaled.variance_slope:
            start["variance_slope"] = scaled.variance_slope
        return _convert_penalties(objective.penalties) | {"start": start}

    def _build_fit(
        self, scaled: ScaledProblem, point: Point, full: Objective, rule: str, history: list[float]
    ) -> Fit:
        """`full` is the objective before any extraction of rows."""
        data, objective, solution = scaled.data, point.objective, point.solution
        used = np.flatnonzero(point.alpha)
        used = used[np.argsort(scaled.first_rows[used])]
        rows, weights = scaled.first_rows[used], point.weights * (data.kept | bool(len(used)))
        components = get_components(objective.kernel) if len(used) else ()
        terms = np.flatnonzero(sum((each.rates for each in components), weights))
        encoding = scaled.encoding.select_terms(terms)
        expansion = KernelExpansion(
            objective.kernel.name,
            float(objective.gamma),
            weights,
            encoding,
            scaled.dataset.x[np.ix_(rows, encoding.columns)],
            scaled.scale * point.alpha[used],
            float(scaled.center + scaled.scale * solution.coefficients[0]),
            components,
        )
        # Merging replicates lowers the mean deviance of every fit by the same amount.
        unmerged = scaled.build_iterate(solution)
        within = unmerged.deviance / unmerged.loss.weights.sum()
        values = np.array(history) + (within - solution.deviance / data.total_weight)
        sketch = self.sketching.choose_method(len(data))
        is_separated = self.family.is_binary and np.ptp(data.y) > 0
        is_separated = is_separated and (np.abs(scaled.dataset.y - unmerged.mean) < 0.5).all()
        return Fit(
            expansion,
            self.family,
            df=point.problem.compute_df(solution) if point.df is None else point.df,
            status=point.status,
            objective=float(values[-1]),
            penalties=_convert_penalties(objective.penalties),
            facts={
                "Kernel": f"{objective.kernel.name}, gamma {objective.gamma:.3g}",
                "Sketch": f"{sketch}, size {len(full.basis)}" if sketch else "none",
                "Chosen by": rule,
            }
            | ({"Variance slope": f"{scaled.variance_slope:g}"} if scaled.variance_slope else {}),
            notes=[_SEPARATION_NOTE] * bool(is_separated),
            history={"iteration": np.arange(len(values)), "objective": values},
            rows=rows.tolist(),
        )


def _convert_penalties(penalties: Penalties) -> dict[str, Any]:
    return {name: float(value) for name, value in penalties._asdict().items()}
