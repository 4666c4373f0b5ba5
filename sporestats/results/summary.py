"""The tables and notes of a result's summary."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np

from sporestats.core.errors import format_list
from sporestats.core.tables import Summary, Table, format_number
from sporestats.diagnostics.training import NOT_COMPUTED, Report
from sporestats.results.claims import Claims
from sporestats.results.state import State

# Limit from which a variable counts as stable, within Meinshausen and Bühlmann's 0.6 to 0.9.
_STABLE_FREQUENCY = 0.8
# Tolerance on the excess of the training R-squared over the held-out one, which is itself noisy.
_MAX_OPTIMISM = 0.25
_PART_NAMES = {
    "cross_validation": "CV error",
    "inference": "p-values",
    "variable_tests": "tests of variables",
    "stability": "stability",
    "credible_sets": "credible sets",
}


class SummaryOptions(NamedTuple):
    """`rows` are the indices of the requested parameters, and `variables` are those behind them."""

    alpha: float
    adjust: str | None
    rows: list[int] | None = None
    variables: list[str] | None = None
    title: str | None = None
    exponentiate: bool = False


class Parameters(NamedTuple):
    """A model's own part of its summary. `missed` are the significant terms that it left out."""

    table: Table
    facts: Mapping[str, str]
    equation: str = ""
    notes: Sequence[str] = ()
    missed: Sequence[str] = ()


def build_summary(state: State, parameters: Parameters, options: SummaryOptions) -> Summary:
    report, fit = state.report, state.fit
    variables = list(state.specification.get_variables(fit.predictor.columns))
    results = _describe_results(state, len(variables), parameters.facts)
    shown = [name for name in variables if options.variables is None or name in options.variables]
    if options.rows is not None and len(options.rows) <= len(options.variables or ()):
        # No requested variable has several parameters, so its row would add no test.
        shown = []
    claims = Claims.from_sets(report.credible_sets, variables, options.alpha)
    tables = [parameters.table, _build_variable_table(shown, report, claims, options.adjust)]
    tables.append(build_table(claims.build_set_columns(options.variables)))
    tables = [Table.from_facts(_describe_model(state), results), *(t for t in tables if t[1:])]
    notes = []
    if not fit.converged:
        optimality = f", with optimality {fit.optimality:.3g}" * bool(np.isfinite(fit.optimality))
        notes.append(f"The solver did not converge: it {fit.status.value}{optimality}.")
    if not variables:
        exception = ", apart from the offset" * state.specification.uses_offset
        notes.append(f"No variable was selected, so every prediction is the same{exception}.")
    notes += parameters.notes
    pvalues = compute_variable_pvalues(report, options.adjust)
    missed = [name for name in pvalues if pvalues[name] < options.alpha and name not in variables]
    if options.rows is None and (missed := list(dict.fromkeys([*parameters.missed, *missed]))):
        notes.append(
            f"Significant at {options.alpha:g} but not selected: {format_list(missed, show=str)}."
        )
    notes += claims.build_notes(options.alpha) * (bool(shown) or bool(claims.listed))
    notes += _build_overfitting_notes(state)
    notes += _build_stability_notes(shown, report) + _build_omission_notes(report)
    notes += [*fit.notes, *report.statistics.notes, *report.notes]
    title = f"{state.title} Regression Results" if options.title is None else str(options.title)
    return Summary(title, tables, parameters.equation, notes)


def _describe_model(state: State) -> dict[str, str]:
    statistics, family = state.report.statistics, state.fit.family
    facts = {"Dep. Variable": statistics.response}
    if statistics.event is not None:
        facts["Event"] = statistics.event
    label = "Loss, link" if family.loss_name else "Family, link"
    facts[label] = f"{family.loss_name or family.name}, {family.link}"
    parameters = {k: v for k, v in asdict(family).items() if isinstance(v, float)}
    facts |= {name.capitalize(): format_number(value) for name, value in parameters.items()}
    return facts | dict(state.fit.facts)


def _describe_results(state: State, selected_count: int, own: Mapping[str, str]) -> dict[str, str]:
    statistics, family = state.report.statistics, state.fit.family
    dropped = f" ({statistics.dropped_count} dropped)" * bool(statistics.dropped_count)
    facts = {"No. Observations": f"{statistics.observation_count}{dropped}"}
    if statistics.group_count is not None:
        facts["No. Groups"] = str(statistics.group_count)
    variable_count = len(state.specification.all_variables)
    facts |= {"Variables kept": f"{selected_count} of {variable_count}", **own}
    if validation := state.report.cross_validation:
        scale, unit = (100, " %") if family.is_error_relative else (1, "")
        error, std_err = scale * validation.error, scale * validation.std_err
        text = f"{format_number(error)}{unit} (± {format_number(std_err, 2)})"
        facts[f"{family.error_name} (CV)"] = text
        if np.isfinite(null_error := scale * validation.null_error):
            facts["Null model's (CV)"] = f"{format_number(null_error)}{unit}"
    label, share = "R-squared (training)", statistics.rsquared
    if not family.loss_name:
        label = "Deviance explained"
        share = 1 - statistics.deviance / (statistics.null_deviance or np.nan)
    if np.isfinite(share):
        facts[label] = f"{round(share, 3) + 0.0:.3f}"
    return facts


def compute_variable_pvalues(report: Report, adjust: str | None) -> dict[str, float]:
    pvalues = report.inference.compute_variable_pvalues(adjust) if report.inference else {}
    return pvalues or (
        report.variable_tests.compute_pvalues(adjust) if report.variable_tests else {}
    )


def _build_variable_table(
    variables: list[str], report: Report, claims: Claims, adjust: str | None
) -> Table:
    names = sorted(variables, key=lambda name: -report.importance[name])
    columns = {"Variable": names, "Importance": [f"{report.importance[n]:.2f}" for n in names]}
    if stability := report.stability:
        frequency = dict(zip(stability.variables, stability.frequency, strict=True))
        columns["Stability"] = [f"{frequency[name]:.2f}" for name in names]
    if pvalues := compute_variable_pvalues(report, adjust):
        columns["adj. P>F" if adjust else "P>F"] = [
            format_pvalue(pvalues.get(name, np.nan)) for name in names
        ]
    columns |= claims.build_variable_columns(names)
    ranges = report.statistics.ranges
    columns["Range"] = [" to ".join(map(_format_bound, ranges.get(name, ()))) for name in names]
    return build_table(columns)


def build_table(columns: Mapping[str, Sequence[str]]) -> Table:
    rows = list(zip(*columns.values(), strict=True))
    return Table(rows, list(columns), "l" + "r" * (len(columns) - 1))


def format_pvalue(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.3f}"


def _format_bound(value: float) -> str:
    return f"{value:.0f}" if abs(value) < 1e7 and value == round(value) else format_number(value)


def _build_overfitting_notes(state: State) -> list[str]:
    validation, statistics = state.report.cross_validation, state.report.statistics
    is_squared_error = replace(state.fit.family, link="identity").is_least_squares
    if not (validation and is_squared_error and statistics.variance > 0):
        return []
    held_out = 1 - validation.error**2 / statistics.variance
    note = f"On held-out rows R-squared is only {held_out:.2f}: the training figure is optimistic."
    return [note] if statistics.rsquared - held_out >= _MAX_OPTIMISM else []


def _build_stability_notes(variables: list[str], report: Report) -> list[str]:
    if not (variables and (stability := report.stability)):
        return []
    count, threshold = stability.resample_count, _STABLE_FREQUENCY
    note = f"Stability is the share of {count} half-samples that select the variable."
    # A bound as large as the count of stable variables is uninformative.
    bound = float(stability.compute_false_selection_bound(np.array(threshold)))
    if bound < np.sum(stability.frequency >= threshold) / 2:
        note += f" On average, at most {format_number(bound, 2)} noise variables reach {threshold}."
    pairs = [
        f"{name} with {' or '.join(rest[:2])}"
        for name, rest in stability.stand_ins.items()
        if name in variables
    ]
    exchange = f"Correlated variables replace each other: {format_list(pairs, show=str)}."
    return [note, exchange] if pairs else [note]


def _build_omission_notes(report: Report) -> list[str]:
    skipped = [_PART_NAMES[name] for name, why in report.omitted.items() if why == NOT_COMPUTED]
    call = f"Left out to save time: {', '.join(skipped)}. Call summary(diagnostics=True)."
    reasons = dict.fromkeys(why for why in report.omitted.values() if why != NOT_COMPUTED)
    return [*[call] * bool(skipped), *reasons]
