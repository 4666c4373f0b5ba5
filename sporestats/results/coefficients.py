"""The coefficient table of an equation's summary, and the notes on how to read it."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from sporestats.core.arrays import Floats
from sporestats.core.families import Family
from sporestats.core.tables import Table, format_number
from sporestats.diagnostics.inference import Inference, Tests
from sporestats.diagnostics.limits import RANK_TOLERANCE, STATISTIC_TOLERANCE
from sporestats.diagnostics.polynomial import MODELS_WITHOUT_SUBSTITUTES
from sporestats.results.summary import SummaryOptions, build_table, format_pvalue

TEST_COLUMNS = ["estimate", "std_err", "pvalue", "lower", "upper"]
ALL_COLUMNS = [*TEST_COLUMNS, "dof", "multiplicity", "is_merged"]
_ESTIMATES = {
    "debiased": "the {} regression on every column",
    "desparsified": "the desparsified lasso, which undoes the shrinkage",
    "simultaneous": "the {} regression on the equation's terms",
    "split": "the median {} coefficient in {} sample splits",
    "naive": "the {} regression on the selected terms",
}
_CANDIDATES = {
    "simultaneous": "all the terms that the search could have chosen",
    "split": "the terms that each half chose",
}


def tabulate_tests(
    inference: Inference, alpha: float, adjust: str | None, merge_substitutes: bool = False
) -> pd.DataFrame:
    """Return a row for each of the inference's terms, and a last one for an untested term.

    `dof` is NaN unless it widens the interval. With `merge_substitutes`, a term that is
    significant only together with its substitutes has the figures of that weaker claim.
    """
    tests, is_split = inference.term_tests, inference.method == "split"
    table = _tabulate_figures(tests, alpha, adjust)
    if is_split:
        table.loc[len(table), TEST_COLUMNS] = np.nan, np.nan, 1, -np.inf, np.inf
        return table.assign(std_err=np.nan, dof=np.nan)
    if merge_substitutes and tests.is_intersection:
        arrays = {field.name: getattr(tests, field.name) for field in fields(tests)}
        arrays = {k: v[:MODELS_WITHOUT_SUBSTITUTES] for k, v in arrays.items() if np.ndim(v)}
        merged = _tabulate_figures(replace(tests, **arrays), alpha, adjust).assign(is_merged=1.0)
        table = table.mask((merged.pvalue < alpha) & (table.pvalue >= alpha), merged, axis=0)
    return table.dropna(subset="estimate").reindex(range(len(table) + 1))


def _tabulate_figures(tests: Tests, alpha: float, adjust: str | None) -> pd.DataFrame:
    multiplicity, dof = np.fmax.reduce(tests.multiplicity), np.fmin.reduce(tests.dof)
    tail = alpha / 2 / (multiplicity if adjust else 1)
    is_widened = stdtrit(dof, tail) / ndtri(tail) > 1 + 2 * STATISTIC_TOLERANCE
    figures = [tests.compute_estimates(), tests.std_err[0], tests.compute_pvalues(adjust)]
    figures += [*tests.compute_interval(alpha, adjust), np.where(is_widened, dof, np.nan)]
    return pd.DataFrame(np.transpose([*figures, multiplicity, 0 * dof]), columns=ALL_COLUMNS)


def _has_own_estimates(table: pd.DataFrame) -> bool:
    """Whether the fit's coefficients are the tested estimates, but for a trace of their error."""
    margins = np.fmax(STATISTIC_TOLERANCE * table.std_err, RANK_TOLERANCE * table.coef.abs())
    return not ((table.estimate - table.coef).abs() > margins).any()


def build_coefficient_table(
    table: pd.DataFrame, inference: Inference | None, family: Family, options: SummaryOptions
) -> Table:
    """`table` has the columns of `tabulate_tests`, and each row's `coef` and `remark`."""
    alpha = options.alpha

    def format_column(values: Floats, digits: int) -> list[str]:
        with np.errstate(over="ignore"):
            values = np.exp(values) if options.exponentiate else values
        return [format_number(value, digits) for value in values]

    ratio = "odds ratio" if family.is_binary else "ratio" if family.has_scale else "rate ratio"
    columns = {"": list(table.index)}
    columns[ratio if options.exponentiate else "coef"] = format_column(table.coef, 4)
    if inference:
        is_untested = np.isinf(table.upper) & (inference.method == "split")
        figures = table.drop(columns="remark").mask(is_untested, axis=0)
        is_adjusted = options.adjust and (figures.multiplicity > 1).any()
        if not _has_own_estimates(figures):
            heading = "debiased" if inference.method in ("debiased", "desparsified") else "refitted"
            columns[heading] = format_column(figures.estimate, 4)
        elif figures.std_err.notna().any() and not (options.exponentiate or is_adjusted):
            columns["std err"] = format_column(figures.std_err, 3)
        columns["adj. P" if is_adjusted else "P>|t|"] = list(map(format_pvalue, figures.pvalue))
        columns[f"[{alpha / 2:g}"] = format_column(figures.lower, 3)
        columns[f"{1 - alpha / 2:g}]"] = format_column(figures.upper, 3)
        if figures.dof.notna().any():
            columns["df"] = ["" if np.isnan(dof) else f"{dof:.0f}" for dof in figures.dof]
    if (remarks := table.remark.mask(table.is_merged == 1, "or similar")).any():
        columns[" "] = list(remarks)
    return build_table(columns)


def build_inference_notes(
    table: pd.DataFrame, inference: Inference | None, family: Family, options: SummaryOptions
) -> list[str]:
    """`table` is that of `build_coefficient_table`."""
    if inference is None:
        return []
    method, tests = inference.method, inference.term_tests
    loss = "least-squares" if family.is_least_squares else "unpenalised"
    source = _ESTIMATES[method].format(loss, tests.split_count)
    if method == "desparsified" and (table.multiplicity == 1).all():
        source = "double selection among the other columns"
    note = f"Tests and intervals are those of {source}, with robust errors."
    if method == "naive":
        note += " They ignore the selection, and are not valid."
    elif (table.multiplicity > 1).any() and options.adjust:
        rate = "the false discovery rate" if options.adjust == "fdr_bh" else "any false rejection"
        count = f"{np.nanmax(tests.multiplicity):.0f} candidates"
        note += f" They are adjusted to limit {rate} among {_CANDIDATES.get(method, count)}."
    elif (table.multiplicity > 1).any():
        note += " They are not adjusted, so each holds only for a term named in advance."
    if not _has_own_estimates(table):
        note += " They refer to the second column; the first is the fit, which predicts."
    notes = [note]
    if (table.remark == "kept").any():
        notes.append("A kept term was named in keep, so its test needs no adjustment.")
    if (table.is_merged == 1).any():
        notes.append(
            'The data cannot tell a term marked "or similar" from a substitute. Its P says that '
            "one of them is needed, and its interval assumes this one. inference() tests it alone."
        )
    if (~table.remark.isin(["", "kept"]) & (table.is_merged != 1)).any():
        notes.append(
            'A term marked "credible" or "set" is not proved by its own test, but the posterior '
            "says that its variables matter, alone or as one of that set."
        )
    if method == "simultaneous" and (table.pvalue[table.multiplicity > 1] >= options.alpha).any():
        notes.append(
            "A term with a large P is not proved, though it may help to predict. Its variables "
            "can still matter in another form: read P>F."
        )
    if method == "split" and np.isinf(table.upper).any():
        notes.append("A blank means untested, not absent: too few halves chose that term.")
    elif table.pvalue[table.coef.notna()].isna().any():
        notes.append("A term that the other columns determine has no test.")
    if table.dof.notna().any():
        notes.append(
            "df is shown where few rows or groups carry an estimate, and widen its interval."
        )
    return notes
