"""The constraints between the parts of a loaded fit, which the schema's types cannot state."""

from typing import Any

import numpy as np

from sporestats.core.kernels import KernelExpansion
from sporestats.design.limits import MAX_BUILT_COLUMNS
from sporestats.diagnostics.gaussian_process import KernelUncertainty
from sporestats.diagnostics.uncertainty import Uncertainty
from sporestats.results.state import State


def check_condition(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check_indices(indices: Any, count: int, name: str) -> None:
    is_valid = len(indices) == 0 or 0 <= np.min(indices) <= np.max(indices) < count
    check_condition(is_valid, f"a {name} index is out of range")


def validate_state(state: State) -> None:
    """Require lengths to agree, and every index and name to refer to something."""
    layout, design, fit, report = state.layout, state.specification, state.fit, state.report
    column_count, term_count = len(layout.column_names), len(layout.term_names)
    columns, variable_count = fit.predictor.columns, len(design.all_variables)
    check_condition(fit.family.link in fit.family.links, "the family lacks the link")
    is_kernel = isinstance(fit.predictor, KernelExpansion)
    check_condition(is_kernel == (state.kind == "kernel"), "kind and predictor differ")
    lengths = {
        "columns": [column_count, len(layout.term_of_column), len(design.source)],
        "terms": [term_count, len(layout.is_factor), len(layout.kept)],
        "variables": [variable_count, len(design.storage), len(design.variable_indices)],
    }
    if isinstance(fit.predictor, KernelExpansion):
        lengths["extracted rows"] = [len(fit.predictor.coefficients), len(report.statistics.rows)]
        lengths["terms"] += [len(each.rates) for each in fit.predictor.components]
    if stability := report.stability:
        lengths["frequencies"] = [len(stability.frequency), len(set(stability.variables))]
    if sets := report.credible_sets:
        lengths["credible sets"] = [len(sets.sets), len(sets.probabilities)]
    for name, counts in lengths.items():
        check_condition(len(set(counts)) == 1, f"the counts of {name} differ: {counts}")
    _check_indices(layout.term_of_column, term_count, "term")
    _check_indices(design.source + 1, variable_count + 1, "variable")
    _check_indices(design.offset_inputs, len(design.inputs), "input")
    _check_indices(used := [*state.columns, *fit.screened], column_count, "column")
    for j in used:
        check_condition(design.is_plain(j) != (j in design.products), f"column {j} is undefined")
    for j, source in enumerate(design.inputs):
        are_scalars = all(isinstance(level, str | int | float) for level in source.levels or ())
        are_predictors = set(source.variables) <= design.variable_indices.keys()
        is_known = are_predictors or j in design.offset_inputs
        is_valid = are_scalars and is_known and source.width <= MAX_BUILT_COLUMNS
        check_condition(is_valid, f"the input {source.label!r} is invalid")
    for part in (part for product in design.products.values() for part in product):
        source = design.inputs[part.input]
        _check_indices([part.column], source.width, "column")
        _check_indices([level for level, _ in part.scores], len(source.levels or ()), "level")
    numeric = set(design.get_variables(columns)) - design.restrict_to(columns).label_variables
    check_condition(report.statistics.ranges.keys() <= numeric, "a range has no variable")
    fit.predictor.predict_linear(inputs := np.ones((1, len(columns))))
    if coverage := report.coverage:
        check_condition(coverage.limits.keys() <= report.statistics.ranges.keys(), "unknown limit")
        coverage.flag_leverage(fit.predictor, inputs)
    uncertainty: Uncertainty | None = report.uncertainty
    if (posterior := report.kernel_posterior) and isinstance(fit.predictor, KernelExpansion):
        _check_indices(posterior.landmarks, len(fit.predictor.rows), "landmark")
        uncertainty = KernelUncertainty.from_posterior(fit.predictor, posterior)
    if uncertainty:
        check_condition(np.array_equal(uncertainty.columns, columns), "the intervals' terms differ")
        uncertainty.predict_linear(inputs)
        uncertainty.compute_variance(uncertainty.compute_gradients(inputs))
    for spread in report.cross_validation.spreads if report.cross_validation else ():
        check_condition(len(spread.quantiles), "a spread has no quantiles")
        spread.predict_scale(np.ones((1, len(spread.columns))), np.ones(1), None)
