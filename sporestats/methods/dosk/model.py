"""Double-sparsity kernel learning."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from sporestats.core.errors import LimitError, OptionError, check_choice, check_number
from sporestats.core.kernels import KERNELS
from sporestats.model import Model, ModelOptions, RunOptions
from sporestats.results.kernel import KernelResults

if TYPE_CHECKING:
    import cvxpy

    from sporestats.methods.dosk.procedure import DoskProcedure


class DOSK(Model):
    """Kernel regression that selects variables and rows.

    Minimises, over the coefficients α, the intercept b and weights 0 ≤ w ≤ 1::

        (1 / n) Σ v_i L(y_i, (K_w α)_i + b) + λ1 ‖α‖₁ + λ2 ‖w‖₁ + λ3 α'K_w α

    where ``K_w(x, z) = K(w∘x, w∘z)``, L is the family's deviance, and the row weights v average
    1. Each term is one input with one weight, a factor included.

    Parameters
    ----------
    endog, exog : array_like
        The response and the inputs.
    kernel : {"auto", "gaussian", "laplacian", "matern", "polynomial", "linear"}
        With ``d = w∘(x - z)``: ``exp(-γ ‖d‖₂²)``, ``exp(-γ ‖d‖₁)``, Matérn 3/2 in ``√γ ‖d‖₂``,
        ``(1 + γ (w∘x)'(w∘z))³`` and ``γ (w∘x)'(w∘z)``. "auto" takes the best by evidence.
        In a bare fit on up to 1,200 distinct rows, "auto" also adds a linear part and the
        kernels that are nearly as good, and weights the rows if the noise changes with the mean.
    gamma : float, optional
        γ. By default it is set by evidence, such that the largest weight is 1.
    sketch : str or None
        Confines α to a subspace: a random projection ("gaussian", "rademacher", "ros"), or
        sampled rows ("uniform", "ridge_leverage", "leverage", "adaptive", "pivoted"). None is
        the exact fit, and "auto" is exact up to 2,000 rows and "pivoted" above.
    sketch_size : int, optional
        By default, enough for the sketch's error to vanish beside the noise, and 1,500 at most.
    standardize : bool
        Whether the inputs, and a response under the identity link, have unit variance inside the
        objective.
    **options
        The options of every model; see `Model`. Each family takes its default link, and the
        weights of the terms in `keep` are not penalised and stay above zero.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(-3, 3, (150, 6))
    >>> y = np.sin(x[:, 0]) * x[:, 3] + 0.1 * rng.normal(size=150)
    >>> DOSK(y, x).fit().selected_variables
    ['x1', 'x4']
    """

    title = "DOSK"
    is_convex = True
    relative_cost = 500.0

    def __init__(
        self,
        endog: Any,
        exog: Any,
        *,
        kernel: str = "auto",
        gamma: float | None = None,
        sketch: str | None = "auto",
        sketch_size: int | None = None,
        standardize: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        from sporestats.methods.dosk.procedure import DoskProcedure
        from sporestats.methods.dosk.sketching import Sketching

        check_choice("kernel", kernel, ("auto", *KERNELS))
        check_choice("standardize", standardize, (True, False))
        if gamma is not None:
            check_number("gamma", gamma, 1e-100)
        self._sketching = sketching = Sketching(sketch, sketch_size)
        super().__init__(endog, exog, options)
        sketching.check_limits(len(self.design.dataset))
        self._procedure = DoskProcedure(
            self.design.layout, self.family, kernel, gamma, sketching, standardize
        )

    def fit(
        self,
        *,
        row_penalty: float | None = None,
        variable_penalty: float | None = None,
        ridge_penalty: float | None = None,
        select: str | None = None,
        solver: str = "auto",
        start: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> KernelResults:
        """Choose the kernel, the variables and the rows.

        Parameters
        ----------
        row_penalty, variable_penalty, ridge_penalty : float, optional
            λ1, λ2 and λ3. If any is given, the rest are tuned by cross-validation.
        select : {"evidence", "cv", "cv1se"}, optional
            "evidence", the default of a bare fit, chooses w and λ3 by marginal likelihood and
            then keeps the fewest rows that predict as well. The others start from that choice
            and minimise the objective as it is written.
        solver : {"auto", "cvxpy"}
            "cvxpy" alternates the two steps of `problem`, at given or cross-validated penalties.
        start : dict, optional
            A "kernel", its "gamma" and the "weights" of terms by name, in place of the search by
            evidence. With ``select="evidence"`` they are held fixed, at given penalties. A tuned
            fit reports its own, so that ``fit(**results.penalties)`` reproduces it. It may also
            hold "components" to add to the kernel, each a dict of a "kernel", an "amplitude" and
            the "rates" ``γ w²`` (``γ w`` if Laplacian) by term, and a "variance_slope".
        **options
            `cv`, `rng`, `n_jobs` and `progress`.
        """
        given = self._check_penalties(row_penalty, variable_penalty, ridge_penalty)
        check_choice("select", select, (None, "evidence", "cv", "cv1se"))
        check_choice("solver", solver, ("auto", "cvxpy"))
        if solver == "cvxpy":
            self._check_size_for_cvxpy()
        select = select or ("cv" if given or solver == "cvxpy" else "evidence")
        has_unused_penalty = given if start is None else variable_penalty
        if select == "evidence" and (solver == "cvxpy" or has_unused_penalty):
            raise OptionError(
                'select="evidence" sets every penalty itself, with the default solver. Leave '
                "select out, and the penalties that are not given are cross-validated."
            )
        procedure = replace(self._build_procedure(given, start), select=select, solver=solver)
        return self._run(lambda folds: replace(procedure, folds=folds), KernelResults, options)

    def problem(
        self,
        step: str,
        *,
        row_penalty: float = 0.0,
        variable_penalty: float = 0.0,
        ridge_penalty: float | None = None,
        variable_weights: Any = None,
        start: Mapping[str, Any] | None = None,
    ) -> "cvxpy.Problem":
        """One of the objective's two convex steps, on its own (standardised) scale.

        Parameters
        ----------
        step : {"rows", "variables"}
            "rows" is the objective in the variables ``alpha`` and ``intercept``, at fixed w.
            "variables" is the objective in ``w``, at the solution of "rows" and with the kernel
            linearised at `variable_weights`.
        row_penalty, variable_penalty, ridge_penalty : float, optional
        variable_weights : array_like, optional
            One weight for each term. These and `ridge_penalty` are by default the evidence's.
        start : dict, optional
            As in `fit`. That of a fit's `penalties` gives the objective that the fit minimised.

        Examples
        --------
        >>> x = np.linspace(0, 6, 30)
        >>> model = DOSK(np.sin(x), x, kernel="gaussian", gamma=1.0)
        >>> problem = model.problem("rows", row_penalty=0.01, ridge_penalty=0.01)
        >>> _ = problem.solve()
        >>> problem.var_dict["alpha"].shape
        (30,)
        """
        from sporestats.methods.dosk.convex import build_row_problem, build_variable_problem

        check_choice("step", step, ("rows", "variables"))
        self._check_size_for_cvxpy()
        given = self._check_penalties(row_penalty, variable_penalty, ridge_penalty)
        weights = None
        if variable_weights is not None:
            count = len(self.design.layout.term_names)
            weights = np.array(variable_weights, dtype=float, ndmin=1)
            if weights.shape != (count,) or not ((weights >= 0) & (weights <= 1)).all():
                raise OptionError(f"variable_weights must be {count} numbers from 0 to 1.")
        point = self._build_procedure(given, start).solve_rows(self.design.dataset, weights)
        if step == "rows":
            return build_row_problem(point.objective, point.weights)
        return build_variable_problem(point)

    def _build_procedure(
        self, given: dict[str, float], start: Mapping[str, Any] | None
    ) -> "DoskProcedure":
        from sporestats.methods.dosk.start import read_start

        if start is None:
            return replace(self._procedure, penalties=given)
        if "ridge_penalty" not in given:
            raise OptionError("start needs a ridge_penalty, since it replaces the search.")
        return replace(
            self._procedure, penalties=given, **read_start(start, self.design.layout, self.family)
        )

    def _check_penalties(self, *penalties: float | None) -> dict[str, float]:
        names = "row_penalty", "variable_penalty", "ridge_penalty"
        given = {n: value for n, value in zip(names, penalties, strict=True) if value is not None}
        for name, value in given.items():
            check_number(name, value)
        if self._sketching.is_dense and given.get("row_penalty"):
            raise OptionError(
                f"The sketch {self._sketching.name!r} mixes all the rows, so it takes no "
                'row_penalty. Use a sketch that samples rows, such as "pivoted".'
            )
        return given

    def _check_size_for_cvxpy(self) -> None:
        from sporestats.methods.dosk.sketching import MAX_SMALL_ROWS

        if (row_count := len(self.design.dataset)) > MAX_SMALL_ROWS:
            raise LimitError(
                f"cvxpy's steps are limited to {MAX_SMALL_ROWS:,} rows, not {row_count:,}. "
                'Use fewer rows, or fit(solver="auto").'
            )


dosk = DOSK.from_formula
