"""Results of the models that give an equation: linear and polynomial."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd

from sporestats.core.equation import Equation
from sporestats.core.errors import (
    NotEstimable,
    OptionError,
    SporestatsError,
    check_choice,
    check_number,
)
from sporestats.core.tables import format_number
from sporestats.core.terms import (
    Factor,
    Monomial,
    format_label,
    normalize_label,
    quote_ambiguous_name,
    split_label,
)
from sporestats.diagnostics.controls import find_treatments
from sporestats.diagnostics.debiasing import RowUncertainty
from sporestats.diagnostics.enlargement import LinearEnlargement, PolynomialEnlargement
from sporestats.diagnostics.inference import INTERCEPT, Inference, find_candidates, get_equation
from sporestats.diagnostics.multiplicity import DEFAULT_ADJUSTMENT
from sporestats.diagnostics.regression import Regression
from sporestats.diagnostics.training import Report, ReportPart
from sporestats.diagnostics.uncertainty import Uncertainty
from sporestats.results.base import Results
from sporestats.results.claims import Claims
from sporestats.results.coefficients import (
    build_coefficient_table,
    build_inference_notes,
    tabulate_tests,
)
from sporestats.results.credible import CredibleSetResults
from sporestats.results.effects import LOG_RESPONSE
from sporestats.results.standardizing import standardize_coefficients
from sporestats.results.state import State
from sporestats.results.summary import Parameters, SummaryOptions

# Limit on the terms whose covariance a file holds, which then takes 3 MB.
_MAX_SAVED_COVARIANCE_TERMS = 500


def _format_sum(parts: Sequence[str]) -> str:
    signed = [f"- {part[1:]}" if part[0] == "-" else f"+ {part}" for part in parts[1:]]
    return " ".join([*(parts[:1] or ["0"]), *signed])


def _format_clipped(text: str, bounds: Iterable[float]) -> str:
    low, high = (f"{bound:.6g}" for bound in bounds)
    if (low, high) != ("-inf", "inf") and text.startswith("/"):
        text = f"1 {text}"
    if low == "-inf":
        return text if high == "inf" else f"min({text}, {high})"
    return f"max({text}, {low})" if high == "inf" else f"clip({text}, {low}, {high})"


class EquationResults(Results):
    """A fit that is a sum of terms."""

    _enlargement_type: ClassVar[type[LinearEnlargement]] = LinearEnlargement
    _methods: ClassVar[tuple[str, ...]] = ("simultaneous", "split", "naive")

    @property
    def params(self) -> pd.Series:
        values = dict(zip(self._equation.monomials, self._equation.coefficients, strict=True))
        values[INTERCEPT] = self._equation.intercept
        return pd.Series([values.get(term, 0.0) for term in self._terms], self._labels, float)

    @property
    def selected_terms(self) -> list[str]:
        return [self._format_label(term) for term in self._equation.monomials]

    @property
    def formula(self) -> str:
        """A plain patsy formula that spans the kept terms, for `smf.ols`."""
        return self._specification.write_formula(self._equation.monomials)

    def equation(self, digits: int | None = None) -> str:
        """The fit as text; by default with just enough digits to predict as the fit does."""
        return self._write_equation(digits, {})

    def _write_equation(self, digits: int | None, folded: Mapping[Monomial, str]) -> str:
        digits = self._statistics.digits if digits is None else digits
        check_number("digits", digits, 1, 17, whole=True)
        equation, statistics = self._equation, self._statistics
        parts = [format_number(equation.intercept, digits)] * self._layout.intercept
        products = list(map(self._format_product, equation.monomials))
        if equation.term_bounds is not None:
            products = list(map(_format_clipped, products, equation.term_bounds))
        for term, product, value in zip(
            equation.monomials, products, equation.coefficients, strict=True
        ):
            parts += [f"{format_number(value, digits)} {product}"] * (term not in folded)
        parts += dict.fromkeys(folded.values())
        if np.isfinite(equation.bounds).any():
            parts = [_format_clipped(_format_sum(parts), equation.bounds)]
        design = self._specification
        parts += ["offset"] * design.has_offset
        parts += [f"log({design.exposure_name or 'exposure'})"] * design.has_exposure
        parts += [design.inputs[index].label for index in design.offset_inputs]
        response = statistics.response
        if statistics.event is not None:
            response = f"P({response} = {statistics.event})"
        left = response if self.link == "identity" else f"{self.link}({response})"
        return f"{left} = {_format_sum(parts)}"

    @property
    def _equation(self) -> Equation:
        return get_equation(self._fit)

    @property
    def _terms(self) -> list[Monomial]:
        """One for each of `params`."""
        return [INTERCEPT] * self._layout.intercept + list(self._equation.monomials)

    @cached_property
    def _labels(self) -> list[str]:
        return [self._format_label(term) for term in self._terms]

    @property
    def _factor_names(self) -> Sequence[str]:
        return self._layout.column_names

    def _format_label(self, term: Monomial) -> str:
        return format_label(term, self._factor_names) if term else "Intercept"

    def _format_product(self, term: Monomial) -> str:
        """Return a term as in `size log(n) / machines`."""
        names = {factor.column: self._factor_names[factor.column] for factor in term}
        for column, name in names.items():
            if " " in name and name[0] != "`" and self._specification.is_plain(column):
                names[column] = f"`{name}`"
        numerator = tuple(f for f in term if f.transform != "reciprocal" or f.origin)
        divisors = [(f._replace(transform="identity"),) for f in term if f not in numerator]
        return " / ".join(format_label(part, names, " ") for part in [numerator, *divisors]).strip()

    @property
    def _default_method(self) -> str:
        return "simultaneous"

    def _plan_variable_tests(self) -> ReportPart | None:
        return {"regression"}, lambda: self._training.compute_variable_tests(self._default_method)

    def _resolve_inference(self, method: str | None) -> Inference | None:
        check_choice("method", method, (None, *self._methods))
        if self._saved and self._saved.is_resolved("inference"):
            stored = self._saved.inference
            if method is None or stored and stored.method == method:
                return stored
        compute_inference = self._training.compute_inference
        try:
            return compute_inference(method or self._default_method, self._tests_variables)
        except NotEstimable:
            if method:
                raise
            return None

    def _build_inference_table(
        self,
        inference: Inference | None,
        alpha: float,
        adjust: str | None = DEFAULT_ADJUSTMENT,
        merge_substitutes: bool = False,
    ) -> pd.DataFrame:
        if inference is None:
            return super()._build_inference_table(inference, alpha)
        position = {term: j for j, term in enumerate(inference.terms)}
        rows = [position.get(term, -1) for term in self._terms]
        return (
            tabulate_tests(inference, alpha, adjust, merge_substitutes)
            .iloc[rows]
            .set_axis(pd.Index(self._labels))
        )

    def _get_regression(self, method: str | None) -> tuple[Regression, pd.DataFrame]:
        check_choice("method", method, (None, *self._methods))
        training, method = self._training, method or self._default_method
        if method in ("simultaneous", "split"):
            raise SporestatsError(
                f"The {method!r} tests combine several regressions, and so have no covariance. "
                "Fit the terms of interest with Lasso or FoBa, or use method='naive', which "
                "ignores the selection."
            )
        inference = training.compute_inference(method, self._tests_variables)
        labels = pd.Index(list(map(self._format_label, inference.terms)))
        return training.get_regression(method), tabulate_tests(inference, 0.05, None)[:-1].set_axis(
            labels
        )

    def _standardize_parameters(self) -> tuple[pd.DataFrame, str]:
        table = self._build_inference_table(self._build_state(None).report.inference, 0.05)
        table = table[["lower", "upper"]].assign(value=self.params).loc[self.selected_terms]
        table = standardize_coefficients(
            table, self._equation, self._layout, self._training.dataset
        )
        response = self._statistics.response_label
        scale = {"identity": "", "log": "log of mean ", "logit": "log-odds of "}[self.link]
        return table, f"Change in {scale}{response} for 1 SD of the term, or for a flag's step"

    @cached_property
    def _enlargement(self) -> LinearEnlargement:
        return self._training.build_enlargement(self._enlargement_type)

    def _build_uncertainty(
        self, variables: Sequence[str] = (), is_curve: bool = False
    ) -> Uncertainty | None:
        with suppress(NotEstimable):
            if variables:
                return self._enlargement.fit_effects(variables, is_curve)
            return self._saved.uncertainty if self._saved else self._enlargement.for_rows
        return None

    def _build_saved_state(self) -> State:
        state = super()._build_saved_state()
        if len(self._equation.monomials) > _MAX_SAVED_COVARIANCE_TERMS:
            return state
        uncertainty = cast(RowUncertainty | None, self._build_uncertainty())
        return replace(state, report=replace(state.report, uncertainty=uncertainty))

    @cached_property
    def _parameter_columns(self) -> list[Sequence[int]]:
        return [[factor.column for factor in term] for term in self._terms]

    def _describe_parameters(self, report: Report, options: SummaryOptions) -> Parameters:
        layout, inference, family = self._layout, report.inference, self._fit.family
        response = self._statistics.response
        match = LOG_RESPONSE.fullmatch(response)
        if options.exponentiate and self.link == "identity" and not (match and not match[1]):
            raise OptionError(
                f"exponentiate needs a logit or log link or a logged response, and {response!r} "
                "has the identity link."
            )
        table = self._build_inference_table(inference, options.alpha, options.adjust, True)
        is_kept = ~find_candidates(self._terms, layout) & np.array(
            list(map(bool, self._terms)), bool
        )
        table = table.assign(coef=self.params.to_numpy(), remark=np.where(is_kept, "kept", ""))
        in_use = {INTERCEPT, *self._equation.monomials}
        is_used = np.array([term in in_use for term in self._terms], dtype=bool)
        claims = Claims.from_sets(report.credible_sets, self.selected_variables, options.alpha)
        for j in np.flatnonzero(is_used & ~is_kept & (table["pvalue"] >= options.alpha)).tolist():
            names = self._specification.get_variables(factor.column for factor in self._terms[j])
            table.loc[table.index[j], "remark"] = claims.describe_term(names)
        missed = list(table.index[~is_used & (table["pvalue"] < options.alpha)])
        folded = self._group_fixed_effects()
        equation = self._write_equation(None, folded) if options.rows is None else ""
        if options.rows is None:
            is_shown = is_used & np.array([term not in folded for term in self._terms], bool)
            lines = pd.DataFrame({"remark": "kept"}, list(dict.fromkeys(folded.values())))
            table = pd.concat([table[is_shown], lines])
        else:
            table = table.iloc[options.rows]
        notes = build_inference_notes(table, inference, family, options)
        coefficients = build_coefficient_table(table, inference, family, options)
        return Parameters(
            coefficients, {"Terms kept": str(len(in_use) - 1)}, equation, notes, missed
        )

    def _group_fixed_effects(self) -> dict[Monomial, str]:
        """Return, for each column of a kept term with many, one label for all of them."""
        layout, widths = self._layout, np.diff(self._layout.term_starts)
        columns = np.setdiff1d(layout.kept_columns, find_treatments(layout))
        return {
            (Factor(j),): f"{layout.term_names[t]} ({widths[t]} terms)"
            for j, t in zip(columns.tolist(), layout.term_of_column[columns], strict=True)
        }


class LinearResults(EquationResults, CredibleSetResults):
    """Results of `Lasso` and `FoBa`. `params` has every column, with exact zeros."""

    kind = "linear"
    _methods = ("debiased", "desparsified", "split", "naive")

    @cached_property
    def _terms(self) -> list[Monomial]:
        columns = range(len(self._layout.column_names))
        return [INTERCEPT] * self._layout.intercept + [(Factor(column),) for column in columns]

    @cached_property
    def _labels(self) -> list[str]:
        return self._layout.parameter_names

    @cached_property
    def _default_method(self) -> str:
        return "debiased" if self._training.prefers_full_regression else "desparsified"

    def _pair_with_truth(self, level: str, truth: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        if level == "terms":
            layout, starts = self._layout, self._layout.term_starts
            term_columns = {
                term: layout.column_names[start:stop]
                for term, start, stop in zip(layout.term_names, starts, starts[1:], strict=False)
            }
            truth = [column for term in truth for column in term_columns.get(term, [term])]
        return super()._pair_with_truth(level, truth)


class PolynomialResults(EquationResults, CredibleSetResults):
    """Results of `SporeFoBa` and `SporeLasso`. `params` has the intercept and the kept terms."""

    kind = "polynomial"
    _enlargement_type = PolynomialEnlargement
    _is_form_given = False
    _tests_variables = True

    @property
    def screened_variables(self) -> list[str]:
        """What `SporeLasso`'s first step kept; for `SporeFoBa`, which has none, the selection."""
        columns = np.union1d(self._fit.screened, self._fit.predictor.columns).astype(int)
        return list(self._specification.get_variables(columns))

    @cached_property
    def _factor_names(self) -> Sequence[str]:
        names = list(self._layout.column_names)
        for column in self._equation.columns.tolist():
            if self._specification.is_plain(column):
                names[column] = quote_ambiguous_name(names[column])
            elif len(split_label(names[column])) > 1:
                names[column] = f"({names[column]})"
        return names

    def _pair_with_truth(self, level: str, truth: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        if level != "terms":
            return super()._pair_with_truth(level, truth)
        selected = {normalize_label(term): term for term in self.selected_terms}
        return self.selected_terms, [selected.get(normalize_label(t), t) for t in truth]
