"""The base class of the models: shared options, and running a procedure on the data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypedDict, TypeVar

import numpy as np

from sporestats.core.dataset import Dataset
from sporestats.core.errors import (
    ConvergenceWarning,
    OptionError,
    SporestatsError,
    check_choice,
    check_number,
    emit_warning,
    format_list,
)
from sporestats.core.families import Family, resolve_families
from sporestats.core.folds import Folds, build_roles_from_labels, build_roles_from_splitter
from sporestats.core.parallel import Workers
from sporestats.core.procedure import Procedure
from sporestats.design import (
    DesignRequest,
    Formula,
    build_design_from_arrays,
    build_design_from_formula,
)
from sporestats.diagnostics.controls import find_treatments
from sporestats.diagnostics.training import Training
from sporestats.diagnostics.treatment import AdjustedProcedure
from sporestats.results.base import Results
from sporestats.solvers.polynomial.factors import TermOptions

ResultsType = TypeVar("ResultsType", bound=Results)


class ModelOptions(TypedDict, total=False):
    """The options of every constructor; see `Model`."""

    family: Any
    loss: str
    link: str | None
    weights: Any
    freq_weights: Any
    offset: Any
    exposure: Any
    groups: Any
    cluster: Any
    order_by: Any
    keep: Sequence[str]
    missing: str
    intercept: bool


class RunOptions(TypedDict, total=False):
    """The options of every `fit`."""

    cv: Any
    rng: int | np.random.Generator | None
    n_jobs: int | None
    progress: bool | None


class Model:
    """A model and its data. Subclasses add their options, and a `fit` that calls `_run`.

    Parameters
    ----------
    family : {"gaussian", "binomial", "poisson", "gamma"} or a statsmodels family
    loss : {"squared", "relative", "huber"}
        With the default family only. "relative" is for a positive response whose error matters
        as a percentage, and "huber" limits the influence of large residuals.
    link : {"identity", "log", "auto"}, optional
        By default the family's own, and under relative loss the more likely of the two.
    weights, freq_weights : str or array_like, optional
        Each row's precision, and the whole number of observations that it stands for.
    offset, exposure : str or array_like, optional
        Added to the linear predictor: `offset` as it is, and `exposure` as its logarithm.
    groups : str, list or array_like, optional
        Clusters of dependent rows.
    cluster : list of two columns, optional
        For two-way clustered errors, in place of `groups`. Resampling follows the first.
    order_by : str or array_like, optional
        The order of serially dependent rows.
    keep : list of str
        Terms that are always in the model, without a penalty.
    missing : {"drop", "raise"}
    intercept : bool
    """

    title: ClassVar[str]
    # Whether the objective must be convex, which allows only a family's default link.
    is_convex: ClassVar[bool] = False
    # The time of a fit for each value of the design, relative to a lasso's.
    relative_cost: ClassVar[float] = 1.0
    # The candidate terms of a polynomial model.
    _term_options: TermOptions | None = None

    def __init__(self, endog: Any, exog: Any, options: ModelOptions, **coding: Any) -> None:
        _reject_unknown_options(options, type(self).__init__, ModelOptions)
        remaining: dict[str, Any] = dict(options)
        named = {key: remaining.pop(key) for key in ("family", "loss", "link") if key in remaining}
        self.families = resolve_families(**named, is_convex=self.is_convex)
        request = DesignRequest(self.families[-1], **coding, **remaining)
        is_formula = isinstance(endog, Formula)
        build_design = build_design_from_formula if is_formula else build_design_from_arrays
        self.design = build_design(endog, exog, request)
        if self.design.dataset.offset is not None:
            self._restrict_link_for_offset(options.get("exposure") is not None)

    def _restrict_link_for_offset(self, is_exposure: bool) -> None:
        """An offset is on the link's scale, so it settles a choice of links in favour of log."""
        self.families = self.families[:1]
        family = self.family
        if is_exposure and family.link != "log":
            raise OptionError(
                f"exposure needs the log link, not {family.link!r}. Use family='poisson', "
                "family='gamma' or loss='relative', or pass an offset."
            )
        if family.link == "identity" and family.response_bounds[0] == 0:
            raise OptionError(f"With {family.label}, an offset needs link='log'.")
        family.validate_response(self.endog_names, self.design.dataset.y)

    @classmethod
    def from_formula(cls, formula: str, data: Any, **options: Any) -> Self:
        """Build the model from a patsy formula, in which ``.`` is every other column.

        Parameters
        ----------
        formula : str
            For example ``"np.log(y) ~ . - id + bs(age, df=4)"``.
        data : DataFrame
            A pandas or polars frame, or a dict of columns. It is copied, never changed.
        **options
            The class's options.
        """
        return cls(Formula.from_caller(formula), data, **options)

    @property
    def family(self) -> Family:
        """The family, under the identity link if the fit is to choose between two."""
        return self.families[-1]

    @property
    def endog(self) -> np.ndarray:
        return self.design.dataset.y.copy()

    @property
    def exog(self) -> np.ndarray:
        """A copy of the design matrix, with the intercept's column first."""
        x = self.design.dataset.x
        return np.column_stack([np.ones((len(x), int(self.design.layout.intercept))), x])

    @property
    def endog_names(self) -> str:
        return self.design.response

    @property
    def exog_names(self) -> list[str]:
        return self.design.layout.parameter_names

    def __repr__(self) -> str:
        rows, terms = len(self.design.dataset), len(self.design.layout.term_names)
        return f"<{type(self).__name__}: {self.endog_names} on {terms} terms, {rows} rows>"

    def _run(
        self,
        build_procedure: Callable[[Folds], Procedure],
        results_type: type[ResultsType],
        options: RunOptions,
        adjust_kept: bool = False,
    ) -> ResultsType:
        """Fit the procedure that `build_procedure(folds)` returns; `folds.seed` is the `rng`."""
        _reject_unknown_options(options, type(self).fit, RunOptions)  # type: ignore[attr-defined]
        dataset, folds = self._resolve_folds(options)
        procedure, layout = build_procedure(folds), self.design.layout
        check_choice("adjust_kept", adjust_kept, (True, False))
        is_polynomial = results_type.kind == "polynomial"
        if adjust_kept and len(find_treatments(layout)) and not layout.kept.all():
            procedure = AdjustedProcedure(procedure, layout, tuple(self.families), is_polynomial)
        fit = procedure(dataset)
        if not fit.converged:
            message = f"{self.title} {fit.status.value}, with optimality {fit.optimality:.2g}."
            emit_warning(message, ConvergenceWarning)
        training = Training(
            self.design, dataset, procedure, folds, fit, self.relative_cost, self._term_options
        )
        return results_type.from_training(self, training)

    def _resolve_folds(self, options: RunOptions) -> tuple[Dataset, Folds]:
        """Return the dataset, with the user-defined folds if `cv` gives any, and its `Folds`."""
        dataset, workers = (
            self.design.dataset,
            Workers(options.get("n_jobs"), options.get("progress")),
        )
        seed = _resolve_seed(options.get("rng", 0))
        folds = Folds(seed=seed, stratified=self.family.is_binary, workers=workers)
        cv = options.get("cv", folds.count)
        is_split_list = (
            isinstance(cv, list) and cv and isinstance(cv[0], tuple) and np.ndim(cv[0][0])
        )
        if hasattr(cv, "get_n_splits") or is_split_list:
            return replace(dataset, fold_roles=build_roles_from_splitter(cv, dataset)), folds
        if np.ndim(cv) == 0 and not isinstance(cv, str):
            check_number("cv", cv, 2, whole=True)
            return dataset, replace(folds, count=int(cv))
        labels = self._read_fold_labels(cv)
        return replace(dataset, fold_roles=build_roles_from_labels(labels)), folds

    def _read_fold_labels(self, cv: Any) -> np.ndarray:
        labels, clusters = self.design.encode_labels(cv, "cv"), self.design.dataset.clusters
        if labels.min() == labels.max():
            raise SporestatsError("cv has one fold label on the rows in use; it needs two or more.")
        if len(np.unique(clusters * (labels.max() + 1) + labels)) > clusters.max() + 1:
            raise SporestatsError("cv puts one group's rows in several folds; give each one.")
        return labels


def _reject_unknown_options(
    given: Mapping[str, Any], method: Callable[..., Any], shared: type
) -> None:
    if unknown := [name for name in given if name not in shared.__annotations__]:
        parameters = inspect.signature(method).parameters.values()
        own = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        valid = format_list([*own, *shared.__annotations__], 30)
        raise OptionError(f"Unknown option {format_list(unknown)}. The options are {valid}.")


def _resolve_seed(rng: int | np.random.Generator | None) -> int:
    if rng is None or isinstance(rng, np.random.Generator):
        return int(np.random.default_rng(rng).integers(2**32))
    check_number("rng", rng, whole=True)
    return int(rng)
