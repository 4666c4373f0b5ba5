"""The interface of every result. Subclasses define the parameters."""

import os
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from sporestats.core.errors import (
    OptionError,
    SporestatsError,
    check_choice,
    check_number,
    format_list,
)
from sporestats.core.procedure import Fit
from sporestats.core.tables import Summary
from sporestats.design import Design
from sporestats.diagnostics.conditions import (
    RecoveryConditions,
    assess_conditions,
    find_support_columns,
)
from sporestats.diagnostics.multiplicity import ADJUSTMENTS, DEFAULT_ADJUSTMENT
from sporestats.diagnostics.support import SupportRecovery
from sporestats.diagnostics.training import Report, ReportPart, Training
from sporestats.results.hypotheses import Hypotheses
from sporestats.results.plots import Plots
from sporestats.results.prediction import check_alpha
from sporestats.results.state import State
from sporestats.results.summary import Parameters, SummaryOptions, build_summary


class Results(Hypotheses, Plots):
    """A fitted model. It is read-only, and figures that need refits are computed on first use.

    Names shared with statsmodels keep their meanings. A figure that has no valid meaning for
    the model, or that the rows are too few to estimate, is NaN.
    """

    kind: ClassVar[str]
    _levels: ClassVar[tuple[str, ...]] = ("variables", "terms")
    _tests_variables: ClassVar[bool] = False

    _model: Any = None

    def __init__(self, title: str, fit: Fit, design: Design | State, **source: Any) -> None:
        vars(self).update(_layout=design.layout, _specification=design.specification)
        vars(self).update(_title=title, _fit=fit, **source)

    @classmethod
    def from_training(cls, model: Any, training: Training) -> Self:
        return cls(model.title, training.fit, training.design, _model=model, _live=training)

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(state.title, state.fit, state, _saved=state.report)

    @property
    def selected_terms(self) -> list[str]:
        """Labels of the non-zero parameters, without the intercept."""
        raise NotImplementedError

    @property
    def selected_variables(self) -> list[str]:
        """The data columns that the fit uses. `predict` needs only these."""
        return list(self._specification.get_variables(self._fit.predictor.columns))

    @cached_property
    def model(self) -> Any:
        """The model that was fitted; after `load`, only its names."""
        labels, response = list(self.params.index), self._statistics.response
        names = SimpleNamespace(endog_names=response, exog_names=labels, param_names=labels)
        if self._model is None:
            return names
        if self._model.exog_names == labels:
            return self._model
        # statsmodels' `summary_col` looks on the model for the labels of the parameters.
        labelled = copy(self._model)
        labelled.data = names
        return labelled

    @property
    def cv_error(self) -> float:
        """The family's prediction error on held-out folds, with selection repeated in each."""
        return self._cross_validation.error if self._cross_validation else np.nan

    @property
    def cv_std_err(self) -> float:
        """The standard error of `cv_error`."""
        return self._cross_validation.std_err if self._cross_validation else np.nan

    @property
    def importance(self) -> pd.Series:
        """Each selected variable's share of the change in predictions when it is shuffled."""
        return pd.Series((self._saved or self._training).importance, dtype=float)

    def stability(self, n_resamples: int | None = None) -> pd.DataFrame:
        """How often the whole procedure selects each variable from half of the rows.

        Parameters
        ----------
        n_resamples : int, optional
            By default 100, or after `load` as many as were saved.

        Returns
        -------
        DataFrame
            By variable, most stable first: `frequency`; `expected_false`, a bound on the
            noise variables expected at that frequency or above; and `stand_ins`, the
            correlated variables that replace a selected one.
        """
        if n_resamples is not None:
            check_number("n_resamples", n_resamples, 2, whole=True)
        stability = self._saved and self._saved.stability
        if stability and n_resamples not in (None, saved_count := stability.resample_count):
            raise SporestatsError(f"The saved file holds only stability({saved_count}).")
        stability = stability or self._training.compute_stability(n_resamples or 100)
        frequency = pd.Series(stability.frequency, list(stability.variables), dtype=float)
        frequency = frequency.reindex(list(self._specification.all_variables), fill_value=0.0)
        table = frequency.sort_values(ascending=False, kind="stable").to_frame("frequency")
        table["expected_false"] = stability.compute_false_selection_bound(table.to_numpy()[:, 0])
        table["stand_ins"] = [stability.stand_ins.get(name, ()) for name in table.index]
        return table.rename_axis("variable")

    def support_recovery(self, truth: Iterable[Any], level: str = "variables") -> SupportRecovery:
        """Score the selection against known variables, terms or (for DOSK) row labels."""
        check_choice("level", level, self._levels)
        truth = [truth] if isinstance(truth, str) else list(truth)
        return SupportRecovery.from_selection(*self._pair_with_truth(level, truth), level)

    def recovery_conditions(self, support: Sequence[str] | None = None) -> RecoveryConditions:
        """Estimate whether a linear lasso could find `support`: by default, what was selected."""
        design, columns = self._training.design, self._fit.predictor.columns
        if support is not None:
            columns = find_support_columns(support, design)
        mean_weight = design.dataset.total_weights.sum() / self.nobs
        sigma = float(self.ssr / mean_weight / max(self.df_resid, 1)) ** 0.5
        return assess_conditions(design, columns, sigma, estimated=True)

    def summary(
        self,
        *,
        alpha: float = 0.05,
        diagnostics: bool | None = None,
        method: str | None = None,
        adjust: str | None = DEFAULT_ADJUSTMENT,
        terms: Iterable[str] | None = None,
        title: str | None = None,
        exponentiate: bool = False,
    ) -> Summary:
        """Return the selected terms, with their tests, stability and prediction error.

        Parameters
        ----------
        alpha : float
            One minus the intervals' coverage.
        diagnostics : bool, optional
            Whether to refit for the cross-validated error, the tests and the stability. By
            default, those that should take a few seconds at most.
        method, adjust : str, optional
            As in `inference`.
        terms : list of str, optional
            Show only these parameters, or the parameters of these factors or variables, in this
            order and without the equation.
        title : str, optional
        exponentiate : bool
            Show odds ratios, rate ratios or ratios, under a logit or log link or a logged response.
        """
        check_alpha(alpha)
        check_choice("diagnostics", diagnostics, (None, True, False))
        check_choice("adjust", adjust, ADJUSTMENTS)
        check_choice("exponentiate", exponentiate, (True, False))
        options = SummaryOptions(alpha, adjust, title=title, exponentiate=exponentiate)
        if terms is not None:
            rows = [
                j
                for name in ([terms] if isinstance(terms, str) else terms)
                for j in self._find_parameters(name)
            ]
            variables = self._specification.get_variables(
                c for j in rows for c in self._parameter_columns[j]
            )
            options = options._replace(rows=list(dict.fromkeys(rows)), variables=variables)
        if method is not None:
            self._resolve_inference(method)
        state = self._build_state(diagnostics, method)
        return build_summary(state, self._describe_parameters(state.report, options), options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `summary()` shows and `predict` needs, without the training data."""
        from sporestats.results.serialization import archive, mapping

        mapping.encode_family(self._fit.family)  # Refuses a user-defined one before any refit.
        archive.save_state(self._build_saved_state(), path)

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        selected = self.selected_variables
        names = f" ({', '.join(selected[:4])}{', ...' * (len(selected) > 4)})" * bool(selected)
        count = f"{len(selected)} of {len(self._specification.all_variables)} variables"
        return f"<{self._title} fit of {self._statistics.response}: {count}{names}>"

    def _describe_parameters(self, report: Report, options: SummaryOptions) -> Parameters:
        """Return the model's own part of the summary."""
        raise NotImplementedError

    @cached_property
    def _parameter_columns(self) -> list[Sequence[int]]:
        """The design columns behind each of `params`."""
        return [range(start, stop) for start, stop in pairwise(self._layout.term_starts)]

    def _find_parameters(self, name: str) -> list[int]:
        """Return the indices in `params` of a label, or else of a formula's term or a variable."""
        layout, labels = self._layout, list(self.params.index)
        if name in labels:
            return [labels.index(name)]
        indices = [
            j
            for j, columns in enumerate(self._parameter_columns)
            if {layout.term_names[layout.term_of_column[c]] for c in columns} == {name}
        ]
        get_variables = self._specification.get_variables
        indices = indices or [
            j for j, c in enumerate(self._parameter_columns) if name in get_variables(c)
        ]
        if not indices:
            raise OptionError(f"terms names {name!r}, which is not among {format_list(labels)}.")
        return indices

    def _standardize_parameters(self) -> tuple[pd.DataFrame, str]:
        """Return each selected term's `value`, `lower` and `upper`, and an axis label."""
        raise NotImplementedError

    def _pair_with_truth(self, level: str, truth: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        truth = [str(name) for name in truth]
        if level == "variables":
            selected, known = self.selected_variables, list(self._specification.all_variables)
        else:
            selected, known = self.selected_terms, list(self.params.index)
        if unknown := [name for name in truth if name not in known]:
            raise SporestatsError(
                f"{format_list(unknown)}: not among the {level} {format_list(known)}."
            )
        return selected, truth

    def _build_saved_state(self) -> State:
        state = self._build_state(None)
        return replace(state, report=replace(state.report, coverage=self._coverage))

    def _plan_report_parts(self) -> Mapping[str, ReportPart]:
        plan = self._plan_variable_tests()
        return {"variable_tests": (plan[0], lambda: self._variable_tests)} if plan else {}

    def _build_state(self, diagnostics: bool | None, method: str | None = None) -> State:
        report = self._saved
        if not report or (diagnostics and not all(map(report.is_resolved, report.omitted))):
            options = method or self._default_method, self._tests_variables, diagnostics
            report = self._training.build_report(*options, self._plan_report_parts())
        return State(self.kind, self._title, self._fit, self._layout, self._specification, report)
