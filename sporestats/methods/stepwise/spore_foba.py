"""Sparse polynomial regression by forward-backward selection."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from sporestats.core.errors import LimitError, check_choice
from sporestats.core.folds import Folds
from sporestats.core.procedure import Procedure
from sporestats.methods.stepwise.averaging import Averaging
from sporestats.methods.stepwise.polynomial import MAX_TERMS
from sporestats.methods.stepwise.procedure import SEARCHES, Stepwise
from sporestats.methods.stepwise.search import StoppingCriteria
from sporestats.model import Model, ModelOptions, RunOptions
from sporestats.results.equations import PolynomialResults
from sporestats.solvers.polynomial.factors import TermOptions


class SporeFoBa(Model):
    """A short polynomial, found by forward-backward steps without listing the possible terms.

    By default the steps start a sampler of the posterior over sets of terms, and then pick the few
    terms that come closest to its mean. The coefficients are therefore shrunk, and a term whose
    form is not clear from the data is clipped to its training range. The other `select` rules
    minimise ``-2 log L + penalty(terms)``, and fit the chosen terms without a penalty.

    Parameters
    ----------
    endog, exog : array or frame
        The response and the inputs. `spore_foba` takes a formula and a frame instead.
    degree : int
        The most factors in a term.
    transforms : list or "auto", optional
        Further factors, out of "log", "sqrt", "reciprocal" and "complement" (1 - flag), for
        the columns whose values allow them.
    **options
        `family`, `loss`, `weights`, `offset`, `groups`, `keep` and the others of every `Model`.

    Examples
    --------
    >>> import numpy as np
    >>> import sporestats as ss
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(size=(300, 200))
    >>> y = 3 * x[:, 0] ** 2 * x[:, 1] + 2 * x[:, 2] + rng.normal(0, 0.1, 300)
    >>> ss.SporeFoBa(y, x).fit().selected_terms
    ['x3', 'x1^2:x2']
    """

    title = "SPORE-FoBa"
    relative_cost = 20.0
    _term_options: TermOptions

    def __init__(
        self,
        endog: Any,
        exog: Any,
        *,
        degree: int = 3,
        transforms: Any = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__(endog, exog, options, reference_levels=True)
        self._term_options = TermOptions.from_options(degree, transforms, self.design.dataset.x)

    def fit(
        self,
        *,
        epsilon: float | None = None,
        max_terms: int | None = None,
        search: str = "best",
        select: str = "evidence",
        adjust_kept: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> PolynomialResults:
        """Choose the terms and fit them.

        Parameters
        ----------
        epsilon : float, optional
            A term must lower the deviance (RSS) by more than this.
        max_terms : int, optional
            The most terms besides those in `keep`: at most 300, and by default 60 plus one for
            each level of a factor.
        search : {"best", "sweep"}
            "best" adds, drops and exchanges terms of all inputs at once. "sweep" is the
            published algorithm, which visits the inputs in turn and depends on their order.
        select : {"evidence", "ebic", "bic", "aic", "cv", "cv1se"}
            Without `epsilon`: the posterior mean (EBIC for a sweep), a criterion to minimise, or
            cross-validation of `epsilon`.
        adjust_kept : bool, optional
            Estimate the terms in `keep` adjusted for their confounders, as their tests do. By
            default this is done unless `epsilon` or `max_terms` is given.
        **options
            `cv`, `rng`, `n_jobs` and `progress`, as for every model.

        Examples
        --------
        >>> import sporestats as ss
        >>> runs = ss.load_runtimes()
        >>> model = ss.spore_foba("seconds ~ .", runs[:120], loss="relative", transforms="auto")
        >>> predicted = model.fit(max_terms=6).predict(runs[120:])
        >>> bool((predicted / runs.seconds[120:] - 1).abs().mean() < 0.05)
        True
        """
        check_choice("search", search, SEARCHES)
        criteria = StoppingCriteria(self.family, select, "evidence", epsilon, max_terms)
        layout = self.design.layout
        if (requested := max(max_terms or 0, len(layout.kept_columns))) > MAX_TERMS:
            raise LimitError(
                f"max_terms and keep are each limited to {MAX_TERMS} terms, not {requested:,}. "
                "Ask for fewer, or use SporeLasso."
            )
        build_procedure: Callable[[Folds], Procedure] = partial(
            Stepwise,
            layout,
            self.families,
            criteria,
            term_options=self._term_options,
            search=search,
        )
        if (epsilon, search, select) == (None, "best", "evidence"):
            build_procedure = partial(
                Averaging, layout, self.families, criteria, self._term_options
            )
        if adjust_kept is None:
            adjust_kept = epsilon is None and max_terms is None
        return self._run(build_procedure, PolynomialResults, options, adjust_kept)


spore_foba = SporeFoBa.from_formula
