"""Results of a kernel fit: variable weights, extracted rows and the fitted kernel."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any, cast

import numpy as np
import pandas as pd

from sporestats.core.errors import NotEstimable, SporestatsError, format_list
from sporestats.core.kernels import KernelExpansion
from sporestats.core.tables import Table, format_number
from sporestats.diagnostics.gaussian_process import KernelPosterior, KernelUncertainty
from sporestats.diagnostics.training import Report, ReportPart
from sporestats.results.base import Results
from sporestats.results.state import State
from sporestats.results.summary import Parameters, SummaryOptions

_EVIDENCE_NOTE = (
    "The weights maximise the marginal likelihood, whose log-determinant replaces the "
    "variable penalty. A term stays only if it adds enough to that likelihood."
)


class KernelResults(Results):
    """Results of `DOSK`.

    On the link's scale, a prediction is ``kernel(new, extracted) @ dual_coef + intercept``,
    plus any offset.

    Examples
    --------
    >>> import sporestats as ss
    >>> runs = ss.load_runtimes().iloc[:80]
    >>> res = ss.dosk("np.log(seconds) ~ .", runs).fit()
    >>> values = res.kernel(runs, runs.loc[res.selected_rows]) @ res.dual_coef.to_numpy()
    >>> np.allclose(values + res.intercept, res.fittedvalues)
    True
    """

    kind = "kernel"
    _levels = ("variables", "terms", "rows")

    @property
    def params(self) -> pd.Series:
        """One weight in [0, 1] for each input; a factor has one for all its levels.

        For a sum of kernels, these are the weights at which the main one would vary as fast.
        """
        return pd.Series(
            self._expansion.total_weights, list(self._layout.term_names), float, copy=True
        )

    @property
    def selected_terms(self) -> list[str]:
        return list(compress(self._layout.term_names, self._expansion.total_weights))

    @property
    def selected_rows(self) -> list[Any]:
        """Index labels of the extracted rows. Of replicated rows, the first stands for all."""
        return list(self._statistics.rows)

    @property
    def dual_coef(self) -> pd.Series:
        """The extracted rows' coefficients, in the response's units."""
        return pd.Series(self._expansion.coefficients, self.selected_rows, float, copy=True)

    @property
    def intercept(self) -> float:
        return self._expansion.intercept

    @property
    def kernel_name(self) -> str:
        return self._expansion.kernel

    @property
    def gamma(self) -> float:
        return self._expansion.gamma

    def kernel(self, a: Any, b: Any = None) -> np.ndarray:
        """Return the fitted kernel between the rows of `a` and of `b`.

        Parameters
        ----------
        a, b : DataFrame, dict or array
            Rows in the data's units, as `predict` takes them. By default `b` is the extracted
            rows.
        """
        columns = self._expansion.columns
        right = self._expansion.rows if b is None else self._specification.build_columns(b, columns)
        return self._expansion.compute_kernel(self._specification.build_columns(a, columns), right)

    @property
    def _expansion(self) -> KernelExpansion:
        return cast(KernelExpansion, self._fit.predictor)

    @cached_property
    def _posterior(self) -> KernelPosterior | None:
        if self._saved:
            return self._saved.kernel_posterior
        with suppress(NotEstimable):
            return self._training.build_kernel_uncertainty((), False).posterior
        return None

    def _build_uncertainty(
        self, variables: Sequence[str] = (), is_curve: bool = False
    ) -> KernelUncertainty | None:
        if not variables:
            posterior = self._posterior
            return (
                KernelUncertainty.from_posterior(self._expansion, posterior) if posterior else None
            )
        with suppress(NotEstimable):
            return self._training.build_kernel_uncertainty(variables, is_curve)
        return None

    def _build_saved_state(self) -> State:
        state = super()._build_saved_state()
        return replace(state, report=replace(state.report, kernel_posterior=self._posterior))

    def _plan_variable_tests(self) -> ReportPart:
        return {"halves"}, self._training.compute_held_out_tests

    def _pair_with_truth(self, level: str, truth: list[Any]) -> tuple[Sequence[Any], list[Any]]:
        if level != "rows":
            return super()._pair_with_truth(level, truth)
        if self._live and (unknown := [row for row in truth if row not in self._live.design.index]):
            raise SporestatsError(
                f"{format_list(unknown)}: not among the training rows' index labels."
            )
        return self.selected_rows, truth

    def _standardize_parameters(self) -> tuple[pd.DataFrame, str]:
        table = self.params[self.selected_terms].to_frame("value")
        return table.assign(lower=np.nan, upper=np.nan), "Weight in the kernel"

    def _describe_parameters(self, report: Report, options: SummaryOptions) -> Parameters:
        if options.exponentiate:
            raise SporestatsError(f"{self._title}'s weights are no ratios; see estimate_effects().")
        weights = self.params[self.selected_terms].sort_values(ascending=False, kind="stable")
        weights = weights if options.rows is None else self.params.iloc[options.rows]
        statistics, fit = report.statistics, self._fit
        facts = {"Rows kept": f"{len(statistics.rows)} of {statistics.observation_count}"}
        for name, value in fit.penalties.items():
            if name.endswith("_penalty"):
                facts[name.replace("_", " ").capitalize()] = format_number(value)
        facts["Converged"] = "yes" if fit.converged else "no"
        rows = [[str(name), format_number(weight)] for name, weight in weights.items()]
        notes = [_EVIDENCE_NOTE] * ("kernel" in fit.tuning) + self._describe_components()
        return Parameters(Table(rows, ["", "weight"], "lr"), facts, notes=notes)

    def _describe_components(self) -> list[str]:
        expansion, components = self._expansion, self._expansion.components
        if not components:
            return []
        names = format_list(list(dict.fromkeys(each.kernel for each in components)), show=str)
        note = f"The kernel has added parts ({names}), which count in the weights."
        rates = [each.rates for each in components if each.kernel != "linear"]
        is_nonlinear = sum(rates, expansion.weights * (expansion.kernel != "linear")) > 0
        linear = list(compress(self._layout.term_names, expansion.total_weights * ~is_nonlinear))
        return [note + f" Only linear: {format_list(linear, show=str)}." * bool(linear)]
