"""SPORE-LASSO: a short polynomial, from a linear screen and an adaptive lasso."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from sporestats.core.errors import check_choice, check_number
from sporestats.model import Model, ModelOptions, RunOptions
from sporestats.results.equations import PolynomialResults
from sporestats.solvers.polynomial.factors import TermOptions


class SporeLasso(Model):
    """Sparse polynomial regression by two lassos.

    Minimises ``Σ v (y - b0 - Σ β_t t(x))² / 2n + alpha Σ |β_t| / |r_t|`` over the monomials t, up
    to `degree`, of the columns that a linear lasso with penalty ``screen_alpha`` keeps. Weights v
    average 1, columns and monomials have unit variance, and results are in the data's units.
    r is a ridge coefficient, with each term's ridge set by marginal likelihood. For another
    family or loss, each squared error is the row's deviance.

    Under the default rule, "evidence", that fit starts a sampler of the posterior over sets of
    terms. The last lasso then takes the posterior mean for both r and y, and a term whose form is
    not clear from the data is clipped to its training range.

    Parameters
    ----------
    endog, exog : array or frame
        The response and the inputs. `from_formula` takes a formula and a frame instead.
    degree : int
        The most factors in one term.
    transforms : "auto" or list of {"log", "sqrt", "reciprocal", "complement"}, optional
        Further factors of degree 1, for each column whose values allow them.
    screen : {"auto", "linear"}
        ``"linear"`` is the paper's first step, which cannot detect a square or a product of
        symmetric inputs. ``"auto"`` also admits a column that explains the polynomial's
        residual, by itself, by its square or in a product.
    **options
        `family`, `loss`, `weights`, `keep` and the other options of every `Model`.
        A term in ``keep`` is in the equation, unpenalised, as a term of degree 1.

    Examples
    --------
    >>> import numpy as np, pandas as pd, sporestats as ss
    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame(rng.normal(size=(200, 6)), columns=list("abcdef"))
    >>> data["y"] = 3 * data.a + 2 * data.b * data.c + rng.normal(size=200)
    >>> ss.spore_lasso("y ~ .", data).fit().selected_terms
    ['a', 'b:c']
    """

    title = "SPORE-LASSO"
    relative_cost = 20.0
    _term_options: TermOptions

    def __init__(
        self,
        endog: Any,
        exog: Any,
        *,
        degree: int = 3,
        transforms: str | Sequence[str] | None = None,
        screen: str = "auto",
        **options: Unpack[ModelOptions],
    ) -> None:
        check_choice("screen", screen, ("auto", "linear"))
        self._screen = screen
        super().__init__(endog, exog, options, reference_levels=True)
        self._term_options = TermOptions.from_options(degree, transforms, self.design.dataset.x)

    def fit(
        self,
        *,
        screen_alpha: float | None = None,
        alpha: float | None = None,
        select: str | None = None,
        solver: str = "auto",
        adjust_kept: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> PolynomialResults:
        """Choose the columns and their terms. Penalties that are left out are tuned together.

        Parameters
        ----------
        screen_alpha : float, optional
            The linear lasso's penalty, in the response's units; a pure number under relative loss.
        alpha : float, optional
            The adaptive lasso's penalty, in the square of those units.
        select : {"evidence", "ebic", "bic", "aic", "cv", "cv1se"}, optional
            By default "evidence", or "ebic" with a given penalty or ``screen="linear"``.
            Cross-validation repeats the screen and the ridge in every fold.
        solver : {"auto", "cvxpy"}
            ``"cvxpy"`` solves the linear screen and the chosen adaptive lasso with cvxpy.
        adjust_kept : bool, optional
            Estimate the terms in `keep` adjusted for their confounders, as their tests do. By
            default this is done unless `alpha` is given.
        **options
            ``cv``, ``rng``, ``n_jobs`` and ``progress``, as for every model.

        Raises
        ------
        LimitError
            If `screen_alpha` keeps columns that make over 20,000 terms, or if it is left out
            and the degree is so high that five columns would.

        Examples
        --------
        >>> import sporestats as ss
        >>> runs = ss.load_runtimes()
        >>> res = ss.spore_lasso("seconds ~ .", runs[:120], loss="relative").fit()
        >>> bool((res.predict(runs[120:]) / runs.seconds[120:] - 1).abs().mean() < 0.03)
        True
        """
        from sporestats.methods.spore_lasso.procedure import CRITERIA, SporeLassoProcedure

        for name, value in {"screen_alpha": screen_alpha, "alpha": alpha}.items():
            if value is not None:
                check_number(name, value)
        if select is None:
            is_plain = (screen_alpha, alpha, self._screen) == (None, None, "auto")
            select = "evidence" if is_plain else "ebic"
        check_choice("select", select, CRITERIA)
        check_choice("solver", solver, ("auto", "cvxpy"))
        model = self.design.layout, self._term_options, self.families, self._screen
        choices = screen_alpha, alpha, select, solver
        full_count = self.design.dataset.observation_count
        build_procedure = partial(SporeLassoProcedure, *model, *choices, full_count=full_count)
        adjust_kept = alpha is None if adjust_kept is None else adjust_kept
        return self._run(build_procedure, PolynomialResults, options, adjust_kept)


spore_lasso = SporeLasso.from_formula
