"""The lasso and the elastic net, for every family."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats
from sporestats.core.errors import (
    ConvergenceWarning,
    LimitError,
    OptionError,
    check_choice,
    check_number,
    emit_warning,
)
from sporestats.core.folds import Folds
from sporestats.core.procedure import Procedure
from sporestats.methods.lasso.objective import Instance, Objective
from sporestats.methods.lasso.procedure import LassoProcedure
from sporestats.methods.lasso.tuning import GRID_SIZE, build_grid
from sporestats.model import Model, ModelOptions, RunOptions
from sporestats.results.equations import LinearResults
from sporestats.solvers.lasso.path import concatenate_paths
from sporestats.solvers.lasso.problem import LassoSpecification

if TYPE_CHECKING:
    import cvxpy

# Limit on the columns of one block, whose orthonormalisation takes cubic time in every fold.
MAX_WHOLE_TERM_COLUMNS = 2_000


class Lasso(Model):
    """Minimise ``Σ v (y - b0 - x'β)² / 2n + alpha Σ f (L1_wt |β| + (1 - L1_wt) β² / 2)``.

    The weights v average 1, and f are the penalty factors. Under another family or loss, each
    squared error is the row's deviance. Results are in the data's units.

    Parameters
    ----------
    endog, exog : array_like
        The response and the predictors. For a formula, use `lasso` or `from_formula`.
    standardize : bool
        Penalise each coefficient as if its column had unit variance.
    penalty_factors : dict, optional
        A factor for some terms, by name; the others have 1. 0 is no penalty, and infinity
        excludes the term.
    adaptive : bool
        Divide each factor by the size of the term's ridge coefficient.
    whole_terms : bool
        Keep or drop all m columns of a factor or a spline together. They are orthonormalised,
        and ``|β|`` becomes ``sqrt(m) ‖β‖``.
    **options
        `family`, `loss`, `weights`, `offset`, `groups`, `keep` and the others of every model.

    Examples
    --------
    >>> data = {"a": [-1, -1, 1, 1], "b": [-1, 1, -1, 1], "y": [4.5, 5.5, 8.5, 9.5]}
    >>> Lasso.from_formula("y ~ .", data).fit(alpha=1).params.round(6).to_dict()
    {'Intercept': 7.0, 'a': 1.0, 'b': 0.0}
    """

    title = "Lasso"
    is_convex = True

    def __init__(
        self,
        endog: Any,
        exog: Any,
        *,
        standardize: bool = True,
        penalty_factors: Mapping[str, float] | None = None,
        adaptive: bool = False,
        whole_terms: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        check_choice("standardize", standardize, (True, False))
        check_choice("adaptive", adaptive, (True, False))
        check_choice("whole_terms", whole_terms, (True, False))
        super().__init__(endog, exog, options, sum_coded_interactions=whole_terms)
        layout, factors = self.design.layout, self._read_penalty_factors(penalty_factors)
        widths = np.diff(layout.term_starts)
        is_whole = whole_terms & (widths > 1) & (factors > 0) & (factors < np.inf)
        if (widest := widths[is_whole].max(initial=0)) > MAX_WHOLE_TERM_COLUMNS:
            name = layout.term_names[int(np.argmax(widths * is_whole))]
            raise LimitError(
                f"{name!r} has {widest:,} columns, and "
                f"the limit for a whole term is {MAX_WHOLE_TERM_COLUMNS:,}. Merge rare levels, "
                "or select single columns with whole_terms=False."
            )
        blocks = np.where(is_whole, 1, widths)
        sizes = np.repeat(np.where(is_whole, widths, 1), blocks) if is_whole.any() else None
        specification = LassoSpecification(layout.intercept, standardize, sizes, self.family)
        self._objective = Objective(specification, np.repeat(factors, blocks), adaptive=adaptive)

    def fit(
        self,
        *,
        alpha: float | None = None,
        L1_wt: float = 1.0,
        select: str = "relaxed",
        relaxed_alpha: float | None = None,
        refit: bool = False,
        adjust_kept: bool | None = None,
        solver: str = "auto",
        constraints: Callable[[Any], Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> LinearResults:
        """Solve for `alpha`, or for the one that `select` chooses.

        Parameters
        ----------
        alpha : float, optional
            The penalty. It is tuned if it is left out. Given alone, it is the plain lasso's.
        L1_wt : float
            From 0, for ridge regression, to 1, for the lasso.
        select : {"relaxed", "cv1se", "cv", "aic", "bic", "ebic"}
            "relaxed" sets `relaxed_alpha` to the penalty of least cross-validated error, and
            `alpha` to drop the terms that add little to that fit. The others give a plain lasso:
            "cv1se" is the largest penalty within one standard error of the best.
        relaxed_alpha : float, optional
            Solve again with this smaller penalty, on the terms that `alpha` selects.
        refit : bool
            Fit the selected terms again with no penalty. The selection is unchanged.
        adjust_kept : bool, optional
            Estimate the terms in `keep` adjusted for their confounders, as their tests do. By
            default this is done unless `alpha`, `refit` or `constraints` is given.
        solver : {"auto", "cvxpy"}
            The solver for the chosen penalty. "auto" is cvxpy only if there are constraints.
        constraints : callable, optional
            Returns cvxpy constraints on the coefficients, in the data's units:
            ``lambda b: [b["x1"] >= 0, b["x1"] + b["x2"] == 1]``. Tuning respects them.
        **options
            `cv`, `rng`, `n_jobs` and `progress`, as for every model.

        Examples
        --------
        >>> x = np.random.default_rng(0).normal(size=(60, 8))
        >>> Lasso(3 * x[:, 1] - x[:, 4], x).fit().selected_terms
        ['x2', 'x5']
        """
        if alpha is not None:
            check_number("alpha", alpha)
        check_choice("select", select, ("relaxed", "cv1se", "cv", "aic", "bic", "ebic"))
        if relaxed_alpha is not None:
            check_number("relaxed_alpha", relaxed_alpha)
            if alpha is None or not 0 < relaxed_alpha <= alpha:
                raise OptionError(
                    f"relaxed_alpha={relaxed_alpha:g} must be above 0 and needs an alpha at least "
                    f"as large, not alpha={alpha}. For no penalty on the selected terms, use "
                    "refit=True."
                )
        check_choice("refit", refit, (True, False))
        check_choice("adjust_kept", adjust_kept, (None, True, False))
        check_choice("solver", solver, ("auto", "cvxpy"))
        objective = self._build_objective(L1_wt, constraints)
        if (refit or adjust_kept) and constraints is not None:
            name = "refit" if refit else "adjust_kept"
            raise OptionError(f"{name}=True would undo the constraints; give only one of them.")
        if adjust_kept is None:
            adjust_kept = alpha is None and not refit and constraints is None
        layout = self.design.layout
        given, relaxed = (None if a is None else float(a) for a in (alpha, relaxed_alpha))
        use_cvxpy = solver == "cvxpy" or objective.constraints is not None

        def build_procedure(folds: Folds) -> Procedure:
            return LassoProcedure(
                layout, objective, folds, given, select, refit, use_cvxpy, relaxed
            )

        adjust_kept = adjust_kept and bool(objective.penalty.is_penalized.any())
        return self._run(build_procedure, LinearResults, options, adjust_kept)

    def path(self, alphas: Any = None, L1_wt: float = 1.0) -> pd.DataFrame:
        """Return the parameters, in the data's units, with one row for each penalty.

        Parameters
        ----------
        alphas : array_like, optional
            By default 100, from the least that selects nothing down to a thousandth of it, or
            to a hundredth if there are as many columns as rows.
        L1_wt : float

        Examples
        --------
        >>> Lasso([1, 1, 5, 5], [-1, -1, 1, 1]).path([3, 1.5, 0.5])
               Intercept   x1
        alpha
        3.0          3.0  0.0
        1.5          3.0  0.5
        0.5          3.0  1.5
        """
        objective, dataset = self._build_objective(L1_wt), self.design.dataset
        family = self.family
        if family.has_nuisance_parameters:
            null = Objective(objective.specification, objective.penalty.exclude_penalized().factors)
            family = null.solve_with_nuisance(dataset, 0.0)[0].family
        instance = Instance(objective, dataset, family)
        alphas = build_grid(instance) if alphas is None else _validate_alphas(alphas)
        alphas = alphas if len(alphas) else np.geomspace(1, 1e-3, GRID_SIZE)
        order = np.argsort(-alphas, kind="stable")
        if self.family.has_nuisance_parameters:
            solutions = [objective.solve_with_nuisance(dataset, a)[1] for a in alphas[order]]
            path = concatenate_paths(solutions)
        else:
            path = instance.solve_path(alphas[order], certify=False)
        if not path.converged:
            emit_warning(f"The path {path.status.value}.", ConvergenceWarning)
        layout, index = self.design.layout, pd.Index(alphas, name="alpha")
        values, rows = np.zeros((1 + len(layout.column_names), len(alphas))), np.argsort(order)
        values[0], values[1 + path.columns] = path.intercepts[rows], path.slopes[rows].T
        values = values[1 - layout.intercept :].T
        return pd.DataFrame(values, index, layout.parameter_names, copy=False)

    def problem(
        self, alpha: float, L1_wt: float = 1.0, constraints: Callable[[Any], Any] | None = None
    ) -> "cvxpy.Problem":
        """Return the objective as a DPP cvxpy problem, which compiles once for every alpha.

        Its variable "params" is ordered as `fit().params` is, and its parameter is "alpha".

        Examples
        --------
        >>> problem = Lasso([1, 1, 5, 5], [-1, -1, 1, 1]).problem(1.5)
        >>> print(round(problem.solve(), 4), problem.var_dict["params"].value.round(4))
        1.875 [3.  0.5]
        """
        check_number("alpha", alpha)
        objective, family = self._build_objective(L1_wt, constraints or (lambda b: [])), self.family
        if family.has_nuisance_parameters:
            family = objective.solve_with_nuisance(self.design.dataset, alpha)[0].family
        instance = Instance(objective, self.design.dataset, family)
        return instance.build_cvxpy_problem().build_problem(alpha)

    def _build_objective(self, L1_wt: float, constraints: Any = None) -> Objective:
        check_number("L1_wt", L1_wt, 0, 1)
        if constraints is not None:
            from sporestats.methods.lasso.constraints import build_constraints

            constraints = build_constraints(constraints, self.design)
        return replace(self._objective, l1_weight=float(L1_wt), constraints=constraints)

    def _read_penalty_factors(self, given: Mapping[str, float] | None) -> Floats:
        kept = self.design.layout.kept
        factors = np.where(kept, 0.0, 1.0)
        if given is not None and not isinstance(given, Mapping | pd.Series):
            raise OptionError("penalty_factors maps terms to factors, as in {'x1': 0.5}.")
        for name, factor in {} if given is None else given.items():
            term = self.design.get_term_index(name, "penalty_factors")
            if not (isinstance(factor, float) and factor == np.inf):
                check_number(f"penalty_factors[{name!r}]", factor)
            if kept[term] and factor != 0:
                raise OptionError(f"{name!r} is in keep, so it can have no penalty factor but 0.")
            factors[term] = factor
        return factors


lasso = Lasso.from_formula


def _validate_alphas(alphas: Any) -> Floats:
    values = np.atleast_1d(alphas)
    is_numeric = values.dtype.kind in "fiu" and values.ndim == 1 and len(values)
    if not (is_numeric and np.isfinite(values).all() and values.min() >= 0):
        raise OptionError(f"alphas must be one or more numbers of at least 0, not {alphas!r}.")
    return values.astype(float)
