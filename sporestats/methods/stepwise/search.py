"""The interface between the procedure and its searches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sporestats.core.criteria import CV_RULES
from sporestats.core.dataset import Dataset
from sporestats.core.errors import check_choice, check_number
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.core.terms import Monomial
from sporestats.methods.stepwise.forward_backward import Objective
from sporestats.solvers.subset import Step, Subset

EXACT_FIT = "the fit is exact"


@dataclass(frozen=True)
class StoppingCriteria:
    """The options of `fit` that end a search. An `epsilon` takes the place of the criterion."""

    family: Family
    select: str
    default_select: str
    epsilon: float | None
    max_terms: int | None

    def __post_init__(self) -> None:
        criteria = dict.fromkeys(["aic", "bic", "ebic", self.default_select])
        check_choice("select", self.select, (*CV_RULES, *criteria))
        if self.epsilon is not None:
            check_number("epsilon", self.epsilon)
        if self.max_terms is not None:
            check_number("max_terms", self.max_terms, whole=True)

    @property
    def criterion(self) -> str | None:
        if self.epsilon is not None:
            return None
        return self.select if self.select in ("aic", "bic") else "ebic"

    def build_misfit(self, working: Dataset) -> Callable[[Any], Any] | None:
        """Return the map from an RSS to -2 log L, or None if `epsilon` applies to the RSS."""
        family, design_effect, count = self.family, working.design_effect, working.effective_count
        if self.criterion is None:
            return None
        return lambda rss: family.compute_misfit(rss / design_effect, count)

    def estimate_noise(self, rss: float, working: Dataset) -> float:
        """Return the expected decrease in `rss` from a term without any effect."""
        floor = 0.0 if self.family.has_scale else working.design_effect
        return max(rss / working.effective_count, floor)


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The `keys` of the selected terms, the steps that led there, and why there were no more.

    Attributes
    ----------
    best_gain : the share of the RSS that the best unselected term would remove.
    scores : the best score at each number of free terms.
    explored_count : the number of observations on which restarts were last tried.
    limit_cost : an estimate of the score that is lost to `max_terms`.
    """

    keys: list[Any]
    steps: tuple[Step, ...]
    free_count: int
    penalty: float
    stop_reason: str
    best_gain: float
    scores: dict[int, float]
    explored_count: int = 0
    limit_cost: float = 0.0

    @classmethod
    def from_subset(cls, fit: Subset, objective: Objective) -> "SearchResult":
        gains, count = fit.compute_gains(), objective.limits.count_free_terms(fit)
        best = float(gains.max(initial=0))
        if fit.rss <= fit.pool.rss_floor:
            reason, best = EXACT_FIT, 0.0
        elif best <= fit.pool.rss_floor:
            reason = "no term is left"
        elif not gains[objective.limits.find_addable(fit)].any():
            reason = f"limit of {count} term{'s' * (count != 1)}"
        else:
            reason = "no term helps further"
        penalty = objective.prior.compute_penalty(fit.terms)
        best, scores = best and best / fit.rss, objective.best_scores
        return cls(fit.keys, fit.steps, count, penalty, reason, best, scores)


@dataclass(eq=False)
class Search(ABC):
    """Selection on weighted least-squares problems that share one dataset's columns."""

    layout: Layout
    criteria: StoppingCriteria

    def with_criteria(self, **changes: Any) -> Self:
        return replace(self, criteria=replace(self.criteria, **changes))

    @abstractmethod
    def select_terms(self, working: Dataset, start: SearchResult | None) -> SearchResult: ...

    def draft_terms(self, working: Dataset, start: SearchResult | None) -> SearchResult:
        """Like `select_terms`, but without restarts if that is much faster."""
        return self.select_terms(working, start)

    @abstractmethod
    def build_neighborhood(self, working: Dataset, start: SearchResult) -> tuple[Subset, Objective]:
        """Return the fit of `start` in a pool that holds its most promising moves."""

    @abstractmethod
    def to_monomials(self, keys: Sequence[Any]) -> list[Monomial]: ...

    @abstractmethod
    def format_label(self, key: Any) -> str: ...
