"""Average effects and partial dependence, for any model that supplies an `Uncertainty`."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from sporestats.core.errors import OptionError, SporestatsError, check_choice, format_list
from sporestats.diagnostics.counterfactuals import Scale
from sporestats.diagnostics.curves import MAX_STRATA, build_grid, compute_curve, list_strata
from sporestats.diagnostics.effects import (
    compute_average_effects,
    label_contrasts,
    list_contrast_levels,
)
from sporestats.diagnostics.inference import Tests
from sporestats.diagnostics.pairing import compare_pairs
from sporestats.results.prediction import check_alpha
from sporestats.results.validation import Validation

# Limit on the design columns up to which unselected variables are listed by default, and on the
# contrasts of a variable that is.
_MAX_LISTED_COLUMNS = 100
LOG_RESPONSE = re.compile(r"(?:np\.|numpy\.)?log(2|10|)\((?:[^()]|\([^()]*\))*\)")


class Effects(Validation):
    """A base of `Results`."""

    # Whether the formula or a law fixes the shape between the data's values.
    _is_form_given: ClassVar[bool] = True

    def estimate_effects(
        self, variables: Iterable[str] | None = None, scale: str = "difference", alpha: float = 0.05
    ) -> pd.DataFrame:
        """Average effects over the training rows, through every term that holds the variable.

        The estimates are not shrunk, and their intervals allow for selection.

        Parameters
        ----------
        variables : list of str, optional
            Data columns, selected or not. By default all, or past 100 design columns the selected.
        scale : {"difference", "ratio", "odds_ratio"}
            How predictions are compared. "odds_ratio" needs a binary response.
        alpha : float
            One minus the intervals' coverage.

        Returns
        -------
        DataFrame
            `inference()`'s columns, not adjusted for the number of tests. A number has a row for
            its slope, and a factor one for each level's contrast with the reference, as in
            `version[T.new]`. An effect that the data cannot determine is NaN.
        """
        check_choice("scale", scale, ("difference", "ratio", "odds_ratio"))
        check_alpha(alpha)
        design, (averaging, log_unit) = self._training.design, self._resolve_scale(scale)
        if is_default := variables is None:
            is_narrow = len(self._layout.column_names) <= _MAX_LISTED_COLUMNS
            variables = self._specification.all_variables if is_narrow else self._used_variables
        labels, blocks = [], [np.empty((0, 5))]
        for name in self._check_variables(variables):
            levels = list_contrast_levels(design, name)
            own_labels = label_contrasts(design, name, levels)
            if own_labels and not (is_default and len(own_labels) > _MAX_LISTED_COLUMNS):
                labels += own_labels
                tests = self._test_effects(name, levels, averaging)
                untested = np.full((len(own_labels), 5), np.nan)
                blocks.append(_tabulate_tests(tests, alpha, log_unit) if tests else untested)
        columns = ["estimate", "std_err", "pvalue", "lower", "upper"]
        return pd.DataFrame(np.vstack(blocks), labels, columns)

    def get_partial_dependence(
        self, variable: str, by: str | None = None, *, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The mean prediction over the training rows, with `variable` set to each value in turn.

        Parameters
        ----------
        variable : str
        by : str, optional
            A second variable, held at each of its levels or at its 10th, 50th and 90th percentiles.
        alpha : float
            One minus the band's coverage at each value.

        Returns
        -------
        DataFrame
            `value`, the fit's `mean` on the response's scale at offset 0, and the band from
            `lower` to `upper`, which allows for selection. With `by`, also its value in `by`.
        """
        check_alpha(alpha)
        design, names = self._training.design, [variable] if by is None else [variable, by]
        if len(names := self._check_variables(names)) < 1 + (by is not None):
            raise SporestatsError(f"by must be another variable than {variable!r}.")
        points: list[tuple[Any, ...]] = [(value,) for value in build_grid(design, names[0])]
        if by is not None:
            if len(strata := list_strata(design, names[1])) > MAX_STRATA:
                raise SporestatsError(
                    f"{by!r} has {len(strata)} levels; by takes {MAX_STRATA} at most."
                )
            points = [(*point, stratum) for stratum in strata for point in points]
        settings = [dict(zip(names, point, strict=True)) for point in points]
        uncertainty = self._build_uncertainty(names, is_curve=True)
        curve = compute_curve(design, self._fit, uncertainty, settings, alpha)
        curve.insert(0, "value", [point[0] for point in points])
        return curve if by is None else curve.assign(by=[point[1] for point in points])

    @property
    def _used_variables(self) -> list[str]:
        return self._specification.get_variables(self._fit.predictor.columns)

    def _check_variables(self, variables: Any) -> list[str]:
        names = list(map(str, variables if pd.api.types.is_list_like(variables) else [variables]))
        if unknown := [name for name in names if name not in self._specification.variable_indices]:
            known = format_list(self._specification.all_variables)
            raise SporestatsError(f"{format_list(unknown)}: not among the variables {known}.")
        return list(dict.fromkeys(names))

    def _resolve_scale(self, scale: str) -> tuple[Scale, float | None]:
        """Return how to average, and for a ratio the natural logarithm of that average's unit."""
        family, plain = self._fit.family, Scale("identity", "identity")
        if scale == "difference":
            return plain, None
        if scale == "odds_ratio":
            if not family.is_binary:
                raise OptionError(
                    f"scale='odds_ratio' needs family='binomial', not {family.label}."
                )
            return Scale("logit", "identity"), 1.0
        match = LOG_RESPONSE.fullmatch(self._statistics.response)
        if match and family.link == "identity":
            return plain, float(np.log(float(match[1] or np.e)))
        if np.average(self._training.dataset.y, weights=self._training.dataset.row_counts) <= 0:
            raise OptionError("scale='ratio' needs a response whose mean is positive.")
        return Scale("log", "identity") if family.is_error_relative else Scale(
            "identity", "log"
        ), 1.0

    def _test_effects(self, name: str, levels: list[Any] | None, scale: Scale) -> Tests | None:
        design = self._training.design
        is_benchmark = self._fit.family.loss_name == "relative" and scale.inner == "log"
        is_factor = name in self._specification.label_variables
        has_unit_contrasts = levels and (is_factor or levels[1] - levels[0] == 1)
        if levels and has_unit_contrasts and is_benchmark:
            tests = compare_pairs(design, name, levels, self._used_variables)
            if tests:
                return tests
        if (uncertainty := self._build_uncertainty([name])) is None:
            return None
        arguments = self._fit.family, scale, name, levels, self._is_form_given
        return compute_average_effects(design, uncertainty, *arguments)


def _tabulate_tests(tests: Tests, alpha: float, log_unit: float | None) -> Any:
    with np.errstate(all="ignore"):
        estimate, std_err = tests.estimate[0], tests.std_err[0]
        table = np.array(
            [estimate, std_err, tests.compute_pvalues(), *tests.compute_interval(alpha)]
        )
        if log_unit is not None:
            table[[0, 3, 4]] = np.exp(log_unit * table[[0, 3, 4]])
            table[1] *= log_unit * table[0]
    return np.where(np.isnan(std_err), np.nan, table).T
