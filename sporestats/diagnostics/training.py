"""A fit together with its data, and the one set of refits that all diagnostics share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sporestats.core.arrays import Floats, encode_rows
from sporestats.core.blas import limit_blas_threads
from sporestats.core.dataset import Dataset, Split
from sporestats.core.errors import NotEstimable
from sporestats.core.folds import Folds
from sporestats.core.procedure import Fit, Procedure
from sporestats.core.terms import Factor, Monomial
from sporestats.design import Design
from sporestats.diagnostics.budget import HALF_SAMPLE_COUNT, select_affordable_tasks
from sporestats.diagnostics.credible import CredibleSets
from sporestats.diagnostics.debiasing import RowUncertainty
from sporestats.diagnostics.desparsified import fit_desparsified
from sporestats.diagnostics.enlargement import LinearEnlargement
from sporestats.diagnostics.extrapolation import Coverage, measure_coverage
from sporestats.diagnostics.gaussian_process import (
    KernelPosterior,
    KernelUncertainty,
    build_kernel_uncertainty,
)
from sporestats.diagnostics.held_out import infer_held_out_variables
from sporestats.diagnostics.importance import compute_importance
from sporestats.diagnostics.inclusion import find_credible_sets
from sporestats.diagnostics.inference import (
    Inference,
    get_equation,
    infer_from_regression,
    prefers_full_regression,
    require_regression,
)
from sporestats.diagnostics.multiplicity import VariableTests
from sporestats.diagnostics.neighborhood import Neighborhood
from sporestats.diagnostics.polynomial import infer_polynomial
from sporestats.diagnostics.regression import Regression, merge_observations
from sporestats.diagnostics.serial import infer_times
from sporestats.diagnostics.splitting import infer_from_halves
from sporestats.diagnostics.stability import Stability, measure_stability
from sporestats.diagnostics.statistics import Statistics, compute_statistics
from sporestats.diagnostics.validation import CrossValidation, HeldOut, cross_validate
from sporestats.diagnostics.variables import infer_linear_variables
from sporestats.solvers.dependence import (
    MIN_CLUSTERS_TO_SPLIT,
    model_dependence,
    stratify_by_fixed_effects,
)
from sporestats.solvers.least_squares import build_basis
from sporestats.solvers.polynomial.factors import TermOptions

# Limit below which a half has fewer than the two rows that a slope needs.
_MIN_CLUSTERS_TO_RESAMPLE = 4

NOT_COMPUTED = "not computed"
# A field of `Report`: the tasks of `budget` that it needs, and the function that computes it.
ReportPart = tuple[set[str], Callable[[], Any]]


@dataclass(frozen=True, eq=False)
class Report:
    """What a summary shows beyond the fit itself, and so what a saved file keeps.

    `omitted` maps each missing part's name to the reason: a sentence, or `NOT_COMPUTED`.
    `notes` are sentences for the summary, on failed refits and on dependent rows.
    `coverage`, `uncertainty` and `kernel_posterior` serve only predictions; saving adds them.
    """

    statistics: Statistics
    importance: dict[str, float]
    cross_validation: CrossValidation | None = None
    inference: Inference | None = None
    stability: Stability | None = None
    omitted: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    variable_tests: VariableTests | None = None
    coverage: Coverage | None = None
    uncertainty: RowUncertainty | None = None
    kernel_posterior: KernelPosterior | None = None
    credible_sets: CredibleSets | None = None

    def is_resolved(self, part: str) -> bool:
        """Whether the part is here, or known not to be estimable."""
        return self.omitted.get(part) != NOT_COMPUTED


@dataclass(eq=False)
class Training:
    """Each cache entry depends only on its key, so threads can share an instance without a lock."""

    design: Design
    dataset: Dataset
    procedure: Procedure
    folds: Folds
    fit: Fit
    relative_cost: float
    term_options: TermOptions | None = None
    _half_fits: dict[int, Fit] = field(default_factory=dict, init=False)
    _inferences: dict[str, Inference] = field(default_factory=dict, init=False)
    _variable_tests: dict[str, VariableTests] = field(default_factory=dict, init=False)
    _regressions: dict[str, Regression] = field(default_factory=dict, init=False)
    _failure_counts: dict[str, int] = field(default_factory=dict, init=False)

    @cached_property
    def fitted(self) -> Floats:
        return self.fit.predict(self.dataset)

    @cached_property
    def statistics(self) -> Statistics:
        return compute_statistics(self.design, self.dataset, self.fit, self.fitted)

    @cached_property
    def importance(self) -> dict[str, float]:
        return compute_importance(self.design, self.fit, self.folds.seed)

    @cached_property
    def coverage(self) -> Coverage:
        return measure_coverage(self.design, self.fit.predictor)

    @cached_property
    def _dependent_dataset(self) -> Dataset:
        """The dataset with the dependence that it shows, if the user declared none."""
        dataset = self.dataset
        if dataset.groups is not None or dataset.times is not None:
            return dataset
        sizes = np.bincount(dataset.settings, dataset.row_counts)
        # A design repeats its settings about equally often. Very uneven counts come from sampling
        # discrete predictors, and such rows are independent however poorly the model fits.
        if sizes.std() < sizes.mean():
            dataset = model_dependence(dataset, self.design.layout, self.fit.family)
        if dataset.groups is not None:
            return dataset
        return replace(self.dataset, times=infer_times(self.dataset, self.fit, self.fitted))

    @cached_property
    def _regression_dataset(self) -> Dataset:
        """For tests on all rows, in which exact copies are observations as in `freq_weights`."""
        dataset = self._dependent_dataset
        if dataset.groups is self.dataset.groups:
            return dataset
        has_pure_error = encode_rows([dataset.settings, dataset.y]).max() > dataset.settings.max()
        return dataset if has_pure_error else self.dataset

    @property
    def prefers_full_regression(self) -> bool:
        fit, dataset = self.fit, self._dependent_dataset
        has_all_columns = len(fit.predictor.columns) == dataset.matrix.shape[1]
        # Adjusted treatments already have the estimates of the method that the rows allow.
        is_unselected = fit.penalties.get("alpha") == 0 or has_all_columns
        is_unselected &= "adjust_kept" not in fit.penalties
        return prefers_full_regression(dataset, fit.family, is_unselected)

    @cached_property
    def held_out(self) -> HeldOut:
        self._require_clusters(_MIN_CLUSTERS_TO_RESAMPLE, "cross-validation")
        dataset = replace(self.dataset, times=self._dependent_dataset.times)
        if not (splits := self.folds.split(stratify_by_fixed_effects(dataset, self.design.layout))):
            raise NotEstimable("No row can be held out: each has its own level of a kept factor.")
        fits = self._refit(splits, "Cross-validation")
        self._failure_counts["cross_validation"] = sum(not fit.converged for fit in fits)
        return HeldOut.from_refits(dataset, splits, fits)

    @cached_property
    def cross_validation(self) -> CrossValidation:
        dataset = replace(self.dataset, times=self._dependent_dataset.times)
        return cross_validate(dataset, self.held_out)

    @cached_property
    def credible_sets(self) -> CredibleSets:
        with limit_blas_threads():
            return find_credible_sets(
                self.design, self._regression_dataset, self.fit, self.term_options
            )

    def build_enlargement(self, kind: type[LinearEnlargement]) -> LinearEnlargement:
        dataset = merge_observations(self._regression_dataset, self.fit.family)
        return kind(self.design, dataset, self.fit, self.prefers_full_regression)

    def build_kernel_uncertainty(
        self, variables: Sequence[str], is_curve: bool
    ) -> KernelUncertainty:
        dataset = self._regression_dataset
        return build_kernel_uncertainty(self.design, dataset, self.fit, variables, is_curve)

    def compute_stability(self, resample_count: int) -> Stability:
        self._require_clusters(_MIN_CLUSTERS_TO_RESAMPLE, "stability")
        refits = [fit for _, fit in self._fit_halves(resample_count)]
        return measure_stability(self.dataset, self.design.specification, self.fit, refits)

    def compute_inference(self, method: str, by_variable: bool) -> Inference:
        if method in self._inferences:
            return self._inferences[method]
        fit, layout = self.fit, self.design.layout
        if method == "split":
            self._require_clusters(MIN_CLUSTERS_TO_SPLIT, "tests by sample splitting")
            lookup = self.design.specification.get_column_variables if by_variable else None
            halves = self._fit_halves(HALF_SAMPLE_COUNT)
            arguments = self._dependent_dataset, fit, layout, halves, lookup
            result, self._failure_counts[method] = infer_from_halves(*arguments)
        elif method == "simultaneous":
            dataset = merge_observations(self._regression_dataset, fit.family)
            if not layout.kept.all():
                self._require_clusters(MIN_CLUSTERS_TO_SPLIT, "tests after selection")
            terms = Neighborhood.from_equation(get_equation(fit), dataset, fit.family, layout)
            result, self._variable_tests[method] = infer_polynomial(self.design, terms)
        else:
            regression, monomials = self._fit_regression(method)
            result = infer_from_regression(method, regression, monomials, layout)
            if method != "naive":
                tests = infer_linear_variables(self.design, regression, result.term_tests)
                self._variable_tests[method] = tests
        self._inferences[method] = result
        return result

    def compute_variable_tests(self, method: str) -> VariableTests:
        self.compute_inference(method, False)
        return self._variable_tests[method]

    def compute_held_out_tests(self) -> VariableTests:
        self._require_clusters(MIN_CLUSTERS_TO_SPLIT, "tests by sample splitting")
        halves = self._fit_halves(HALF_SAMPLE_COUNT)
        dataset = self._dependent_dataset
        return infer_held_out_variables(self.design, dataset, halves, self.folds.seed)

    def get_regression(self, method: str) -> Regression:
        """Return the regression behind the tests. It is large, so it is cached only on request."""
        if method not in self._regressions:
            self._regressions[method] = self._fit_regression(method)[0]
        return self._regressions[method]

    def _fit_regression(self, method: str) -> tuple[Regression, Sequence[Monomial]]:
        """Regress on every column ("debiased"), or only on the selected terms ("naive").

        With more rows than columns, undoing the lasso's bias gives the full regression.
        """
        dataset, intercept = self._regression_dataset, self.design.layout.intercept
        monomials: Sequence[Monomial] = [(Factor(j),) for j in range(dataset.matrix.shape[1])]
        if method == "naive":
            monomials = get_equation(self.fit).monomials
            dataset = dataset.with_predictors(build_basis(monomials, dataset.x))
        family = self.fit.family
        dataset = merge_observations(dataset, family)
        if method == "desparsified":
            self._require_clusters(MIN_CLUSTERS_TO_SPLIT, "tests after selection")
            return fit_desparsified(dataset, family, self.design.layout), monomials
        return require_regression(dataset, family, intercept), monomials

    def build_report(
        self,
        method: str | None,
        by_variable: bool,
        diagnostics: bool | None,
        model_parts: Mapping[str, ReportPart],
    ) -> Report:
        """With `diagnostics=None`, include the parts that are cheap or already computed."""
        available = self._select_tasks(method) if diagnostics is None else set()
        parts: dict[str, ReportPart] = {
            "cross_validation": ({"folds"}, lambda: self.cross_validation),
            "stability": ({"halves"}, lambda: self.compute_stability(HALF_SAMPLE_COUNT)),
            **model_parts,
        }
        if method:
            tasks = {"halves", "controls"} if method == "split" else {"regression"}
            parts["inference"] = tasks, lambda: self.compute_inference(method, by_variable)
        results, omitted = {}, {}
        for name, (tasks, compute) in parts.items():
            try:
                if diagnostics or tasks <= available:
                    results[name] = compute()
                else:
                    omitted[name] = NOT_COMPUTED
            except NotEstimable as reason:
                omitted[name] = str(reason)
        notes = tuple(self._write_notes(results)) if results else ()
        return Report(self.statistics, self.importance, omitted=omitted, notes=notes, **results)

    def _write_notes(self, parts: dict[str, Any]) -> Iterator[str]:
        dataset, failures = self._dependent_dataset, self._failure_counts
        if dataset.times is not self.dataset.times:
            yield (
                "Residuals are autocorrelated in row order, so the tests and the CV error use "
                "blocks of consecutive rows. Pass order_by or groups to tune the fit that way too."
            )
        is_split = "inference" in parts and parts["inference"].method == "split"
        if (dataset if is_split else self._regression_dataset).groups is not self.dataset.groups:
            yield f"The tests treat the {dataset.cluster_count} sets of replicates as groups."
        if "cross_validation" in parts and (count := failures["cross_validation"]):
            yield f"{count} of the refits behind the CV error did not converge."
        halves = range(HALF_SAMPLE_COUNT * ("stability" in parts))
        if count := sum(not self._half_fits[k].converged for k in halves):
            yield f"{count} of the {len(halves)} refits on halves did not converge."
        if "inference" in parts and (count := failures.get(parts["inference"].method, 0)):
            yield f"{count} of the test regressions did not converge, and count as not rejecting."

    def _select_tasks(self, method: str | None) -> set[str]:
        is_done = {
            "regression": method in self._inferences,
            "controls": method in self._inferences,
            "folds": "held_out" in vars(self),
            "posterior": "credible_sets" in vars(self),
            "halves": len(self._half_fits) >= HALF_SAMPLE_COUNT,
        }
        dataset, layout, roles = self.dataset, self.design.layout, self.dataset.fold_roles
        fold_count = self.folds.count if roles is None else roles.shape[1]
        # Finished tasks are still charged, so that asking twice gives the same summary.
        tasks = select_affordable_tasks(dataset, layout, self.relative_cost, method, fold_count)
        return tasks | {task for task in is_done if is_done[task]}

    def _require_clusters(self, minimum: int, purpose: str) -> None:
        if (count := self.dataset.cluster_count) < minimum:
            unit = "rows" if self.dataset.groups is None else "groups"
            raise NotEstimable(f"{count} {unit} are too few for {purpose}, which needs {minimum}.")

    def _fit_halves(self, count: int) -> list[tuple[Split, Fit]]:
        splits = self.folds.split_halves(self._dependent_dataset, count)
        if missing := [k for k in range(len(splits)) if k not in self._half_fits]:
            fits = self._refit([splits[k] for k in missing], "Refitting on halves")
            self._half_fits.update(zip(missing, fits, strict=True))
        return [(split, self._half_fits[k]) for k, split in enumerate(splits)]

    def _refit(self, splits: Sequence[Split], label: str) -> list[Fit]:
        task = partial(_fit_train_rows, self.procedure, self.dataset)
        return self.folds.workers.map(task, splits, label)


def _fit_train_rows(procedure: Procedure, dataset: Dataset, split: Split) -> Fit:
    fit = procedure(dataset.select_train(split))
    return Fit(fit.predictor, fit.family, fit.df, fit.status)
