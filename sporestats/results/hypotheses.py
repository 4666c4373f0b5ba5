"""The tests of a result: tables by term and variable, and linear restrictions."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats, Ints
from sporestats.core.errors import (
    NotEstimable,
    SporestatsError,
    check_choice,
    format_list,
)
from sporestats.diagnostics.contrasts import compute_covariance, compute_wald_test
from sporestats.diagnostics.inference import Inference
from sporestats.diagnostics.multiplicity import ADJUSTMENTS, DEFAULT_ADJUSTMENT, VariableTests
from sporestats.diagnostics.regression import Regression
from sporestats.diagnostics.training import ReportPart
from sporestats.results.coefficients import ALL_COLUMNS, TEST_COLUMNS
from sporestats.results.effects import Effects
from sporestats.results.prediction import check_alpha


class Hypotheses(Effects):
    """A base of `Results`."""

    _title: str

    @property
    def params(self) -> pd.Series:
        """The parameters, by name and in the data's units."""
        raise NotImplementedError

    def inference(
        self,
        method: str | None = None,
        *,
        alpha: float = 0.05,
        adjust: str | None = DEFAULT_ADJUSTMENT,
    ) -> pd.DataFrame:
        """Tests and intervals that allow for selection and for the number of candidates.

        Parameters
        ----------
        method : {"debiased", "desparsified", "simultaneous", "split", "naive"}, optional
            By default "debiased" for a linear model with enough rows, "desparsified" for a wider
            one, and "simultaneous" for a polynomial. All three use every row. "split" tests on
            held-out halves, and "naive" refits the chosen terms, which is not valid.
        alpha : float
            One minus the intervals' coverage.
        adjust : {"holm-sidak", "fdr_bh", None}
            Limit the chance of any false rejection, the false discovery rate, or each test's own
            error. The intervals follow. The intercept and `keep` terms are never adjusted.

        Returns
        -------
        DataFrame
            `estimate`, `std_err`, `pvalue`, `lower` and `upper` of the unpenalised
            coefficients, by parameter. Splitting defines no standard error, and a kernel
            model has no coefficients to test, so those are NaN.
        """
        check_alpha(alpha)
        check_choice("adjust", adjust, ADJUSTMENTS)
        table = self._build_inference_table(self._resolve_inference(method), alpha, adjust)
        return table[TEST_COLUMNS]

    @property
    def bse(self) -> pd.Series:
        return self.inference()["std_err"].rename(None)

    @property
    def tvalues(self) -> pd.Series:
        """`inference()`'s estimates, which are not shrunk, over their standard errors."""
        table = self.inference()
        return table["estimate"] / table["std_err"]

    @property
    def pvalues(self) -> pd.Series:
        return self.inference()["pvalue"].rename(None)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        return self.inference(alpha=alpha)[["lower", "upper"]].set_axis([0, 1], axis=1)

    @property
    def variable_pvalues(self) -> pd.Series:
        """For each variable, one test of all its terms, adjusted for the number of variables.

        It is NaN where no test is possible.
        """
        selected = self._specification.get_variables(self._fit.predictor.columns)
        tests = self._saved and self._saved.variable_tests
        if not (self._saved and self._saved.is_resolved("variable_tests")):
            with suppress(NotEstimable):
                tests = self._variable_tests
        if tests:
            return pd.Series(tests.compute_pvalues(), dtype=float)
        if (saved := self._saved and self._saved.inference) and saved.variable_tests:
            return pd.Series(saved.compute_variable_pvalues(), dtype=float).reindex(
                selected, fill_value=1.0
            )
        return pd.Series(np.nan, selected, dtype=float)

    def cov_params(self, *, method: str | None = None) -> pd.DataFrame:
        """The robust covariance of `inference(method)`'s estimates; its diagonal is `bse ** 2`."""
        regression, table = self._get_regression(method)
        covariance = compute_covariance(regression, table.std_err.to_numpy(), np.arange(len(table)))
        return pd.DataFrame(covariance, table.index, table.index)

    def t_test(self, r_matrix: Any, *, method: str | None = None) -> Any:
        """Test each linear restriction on `inference(method)`'s estimates, with no adjustment.

        Parameters
        ----------
        r_matrix : str, array_like or tuple
            As in statsmodels: `"x1 = x2, x3 = 1"`, a matrix R, or `(R, q)`. Choose it before
            looking at the selection.
        method : {"debiased", "desparsified", "naive"}, optional

        Returns
        -------
        statsmodels.stats.contrast.ContrastResults

        Examples
        --------
        >>> import sporestats as ss
        >>> fit = ss.lasso("np.log(seconds) ~ stem + lowercase + queries", ss.load_runtimes()).fit()
        >>> bool(fit.t_test("stem = lowercase").pvalue < 0.05)
        True
        """
        from statsmodels.stats.contrast import ContrastResults

        regression, contrasts, effects, constants, covariance = self._restrict(r_matrix, method)
        std_errs, dofs = np.sqrt(covariance.diagonal()), regression.compute_tests(contrasts)[2]
        dof = dofs if len(dofs) > 1 else float(dofs[0])
        return ContrastResults((effects - constants) / std_errs, None, std_errs, effects, dof)

    def wald_test(self, r_matrix: Any, *, method: str | None = None, scalar: bool = True) -> Any:
        """Test the restrictions of `t_test` jointly, by a robust F statistic.

        The p-value is that of Hotelling's T-squared, and so above the F distribution's if few
        rows or groups carry the estimates. `scalar=False` gives a 1 × 1 statistic.
        """
        from statsmodels.stats.contrast import ContrastResults

        regression, contrasts, effects, constants, covariance = self._restrict(r_matrix, method)
        figures = compute_wald_test(regression, contrasts, effects - constants, covariance)
        statistic = figures[0] if scalar else np.full((1, 1), figures[0])
        result = ContrastResults(F=statistic, df_num=figures[1], df_denom=figures[2])
        result.pvalue = np.float64(figures[3])
        return result

    def _restrict(
        self, r_matrix: Any, method: str | None
    ) -> tuple[Regression, Floats, Floats, Floats, Floats]:
        """Return the regression, R's transpose, the estimates of Rb, q, and their covariance."""
        from sporestats.design.restrictions import parse_restrictions

        regression, table = self._get_regression(method)
        matrix, constants = parse_restrictions(r_matrix, list(table.index))
        used: Ints = np.flatnonzero(matrix.any(axis=0))
        if aliased := list(table.index[used][table.estimate.iloc[used].isna()]):
            raise NotEstimable(
                f"The other columns determine {format_list(aliased)}: it has no test."
            )
        covariance = compute_covariance(regression, table.std_err.to_numpy(), used)
        effects = matrix[:, used] @ table.estimate.to_numpy()[used]
        return (
            regression,
            matrix.T,
            effects,
            constants,
            matrix[:, used] @ covariance @ matrix[:, used].T,
        )

    def _get_regression(self, method: str | None) -> tuple[Regression, pd.DataFrame]:
        """Return the regression behind the tests, and a row of their table for each coefficient."""
        raise SporestatsError(f"{self._title} has no coefficients to test; see variable_pvalues.")

    @property
    def _default_method(self) -> str | None:
        return None

    def _plan_variable_tests(self) -> ReportPart | None:
        """Return the tasks that the model's `VariableTests` need, and a function to compute them.

        The function is called once, and may raise `NotEstimable`.
        """
        return None

    @cached_property
    def _variable_tests(self) -> VariableTests | None:
        return plan[1]() if (plan := self._plan_variable_tests()) else None

    def _resolve_inference(self, method: str | None) -> Inference | None:
        if method is not None:
            raise SporestatsError(
                f"{self._title} has no coefficients to test; see variable_pvalues."
            )
        return None

    def _build_inference_table(
        self,
        inference: Inference | None,
        alpha: float,
        adjust: str | None = DEFAULT_ADJUSTMENT,
        merge_substitutes: bool = False,
    ) -> pd.DataFrame:
        return pd.DataFrame(np.nan, self.params.index, ALL_COLUMNS)


class _TestedEstimates:
    """A result whose `params` are the estimates that its standard errors belong to."""

    def __init__(self, results: Hypotheses) -> None:
        estimates = results.inference()["estimate"]
        self._results, self.params = (
            results,
            estimates if estimates.notna().any() else results.params,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)


def summary_col(results: Sequence[Any], **options: Any) -> Any:
    """statsmodels' `summary_col`, with each fit's tested estimate above its own standard error.

    statsmodels' function reads `params`, which are shrunk or selected unless the term is in `keep`.

    Parameters
    ----------
    results : list
        Fits of this package, and of statsmodels.
    **options
        Those of `statsmodels.iolib.summary2.summary_col`, such as `stars` and `regressor_order`.

    Examples
    --------
    >>> import sporestats as ss
    >>> fit = ss.lasso("np.log(seconds) ~ stem + queries", ss.load_runtimes()).fit(alpha=0.1)
    >>> ss.summary_col([fit]).tables[0].iloc[2, 0] == f"{fit.inference().estimate['stem']:.4f}"
    True
    """
    from statsmodels.iolib import summary2

    fits = results if isinstance(results, list | tuple) else [results]
    views = [_TestedEstimates(fit) if isinstance(fit, Hypotheses) else fit for fit in fits]
    return summary2.summary_col(views, **options)
