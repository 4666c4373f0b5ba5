"""The interface through which solvers, tuning and diagnostics see a response distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import expit, logit

from sporestats.core.arrays import Floats
from sporestats.core.errors import OptionError, SporestatsError

# Tolerance: the floor on a variance, which keeps working weights finite under separation.
MIN_VARIANCE = 1e-15
# Limit on the argument of exp, which overflows float64 above 709.
_MAX_EXPONENT = 700.0
# Limit on the ratio of the least training response to a prediction that must be positive.
_MAX_EXTRAPOLATION_RATIO = 1000.0


class Link(NamedTuple):
    """`differentiate` gives the mean's derivative in the linear predictor, from the mean."""

    apply: Callable[[Any], Any]
    invert: Callable[[Any], Any]
    differentiate: Callable[[Any], Any]


LINKS = {
    "identity": Link(lambda mean: mean, lambda linear: linear, lambda mean: 1.0),
    "log": Link(
        np.log,
        lambda linear: np.exp(np.clip(linear, -_MAX_EXPONENT, _MAX_EXPONENT)),
        lambda mean: mean,
    ),
    "logit": Link(logit, expit, lambda mean: np.maximum(mean * (1 - mean), MIN_VARIANCE)),
}


@dataclass(frozen=True)
class Family(ABC):
    """A deviance, a variance function and a link. An instance is a valid `family` option.

    A subclass sets `name` and `links`, and defines `compute_deviance` and `compute_variance`.
    Every other member has a default that follows from those. Methods work row by row, and
    broadcast over leading axes of `mean`.

    Attributes
    ----------
    links : the supported links. The first is the default, and the one that convex models use.
    response_bounds : the closed range of the response; the mean lies in its interior.
    has_scale : whether the dispersion is a free parameter, so that weights have no absolute scale.
    is_canonical : whether the link's derivative is the variance, which makes scoring exact.
    is_binary : whether the response is one of two classes.
    is_error_relative : whether the prediction error is a ratio, which a summary prints in percent.
    firth_prior : the response total and the weight that Firth's correction adds to a row for each
        unit of its leverage, which keeps test statistics finite under separation.
    loss_name : the value of the `loss` option that selects the family, if there is one.
    """

    link: str = ""

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]
    response_bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    has_scale: ClassVar[bool] = True
    is_canonical: ClassVar[bool] = False
    is_binary: ClassVar[bool] = False
    is_error_relative: ClassVar[bool] = False
    firth_prior: ClassVar[tuple[float, float] | None] = None
    loss_name: ClassVar[str | None] = None
    error_name: ClassVar[str] = "Mean deviance"

    def __post_init__(self) -> None:
        object.__setattr__(self, "link", self.link or self.links[0])

    @abstractmethod
    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        """Return each row's deviance: twice its loss, and zero at `mean == y`."""

    @abstractmethod
    def compute_variance(self, mean: Floats) -> Floats:
        """Return the response's variance at unit dispersion."""

    @property
    def is_least_squares(self) -> bool:
        """Whether one weighted least-squares solve minimises the deviance."""
        return False

    @property
    def has_nuisance_parameters(self) -> bool:
        return type(self).estimate_parameters is not Family.estimate_parameters

    @property
    def label(self) -> str:
        """The option that selects the family, for messages."""
        return f"loss={self.loss_name!r}" if self.loss_name else f"family={self.name!r}"

    def validate_response(self, name: str, y: Floats) -> None:
        low, high = self.response_bounds
        self._reject_rows(name, (y < low) | (y > high), f"outside [{low:g}, {high:g}]")

    def _reject_rows(self, name: str, is_invalid: Any, problem: str) -> None:
        if count := int(np.count_nonzero(is_invalid)):
            raise SporestatsError(
                f"The response {name!r} is {problem} in {count:,} row{'s' * (count > 1)}, which "
                f"{self.label} with link={self.link!r} does not allow. Remove those rows, or use "
                "squared loss with the identity link."
            )

    def apply_link(self, mean: Floats) -> Floats:
        return LINKS[self.link].apply(mean)

    def predict_response(self, linear: Floats) -> Floats:
        return LINKS[self.link].invert(linear)

    def fit_null_model(self, y: Floats, weights: Floats) -> float:
        """Return the best constant mean, moved half a row inside `response_bounds` if on one."""
        mean, (low, high) = y[0] + np.average(y - y[0], weights=weights), self.response_bounds
        margin = 0.5 / (len(y) + 1)
        return float(low + margin if mean <= low else high - margin if mean >= high else mean)

    def compute_initial_mean(self, y: Floats, weights: Floats) -> Floats:
        """Return means near `y` at which the link and the working weights are finite."""
        return (y + self.fit_null_model(y, weights)) / 2

    def compute_working_weights(self, y: Floats, mean: Floats) -> Floats:
        """Return the weights of a scoring step: the expected curvature in the linear predictor."""
        slope = LINKS[self.link].differentiate(mean)
        return slope * (slope / self.compute_variance(mean))

    def compute_working_residuals(self, y: Floats, mean: Floats) -> Floats:
        return (y - mean) / LINKS[self.link].differentiate(mean)

    def compute_score_residuals(self, y: Floats, mean: Floats) -> Floats:
        """Return the negated gradient of half the deviance in the linear predictor."""
        return self.compute_working_weights(y, mean) * self.compute_working_residuals(y, mean)

    def estimate_parameters(self, y: Floats, mean: Floats, counts: Floats) -> Self:
        """Return the family with the nuisance parameters of its deviance estimated, if any."""
        return self

    def compute_misfit(self, deviance: Any, count: float) -> Any:
        """Return -2 log L up to a constant, from the total deviance of `count` observations."""
        return count * np.log(deviance / count) if self.has_scale else deviance

    def compute_log_likelihood(
        self, y: Floats, mean: Floats, precisions: Floats, counts: Floats
    ) -> float:
        """Return the saddlepoint likelihood with the scale profiled out; NaN without a scale."""
        if not self.has_scale:
            return np.nan
        count, deviance = counts.sum(), (counts * precisions) @ self.compute_deviance(y, mean)
        if deviance <= 0:
            return np.inf
        spread = counts @ np.log(2 * np.pi * self.compute_variance(y) / precisions)
        return float(-(self.compute_misfit(deviance, count) + count + spread) / 2)

    def compute_prediction_errors(self, y: Floats, mean: Floats) -> Floats:
        """Return each row's contribution to the reported error, which `error_name` names."""
        return self.compute_deviance(y, mean)

    def summarize_errors(self, mean_error: float, std_err: float) -> tuple[float, float]:
        """Convert the mean of the prediction errors and its standard error for reporting."""
        return mean_error, std_err

    def compute_linear_bounds(self, y: Floats) -> tuple[float, float]:
        """Return bounds on an equation that keep its means positive, where they must be."""
        is_floored = self.link == "identity" and self.response_bounds[0] == 0
        return float(y.min() / _MAX_EXTRAPOLATION_RATIO) if is_floored else -np.inf, np.inf

    def build_cvxpy_deviance(self, y: Floats, linear: Any) -> Any:
        """Return `compute_deviance` as a convex cvxpy expression of the linear predictor."""
        raise OptionError(f"{self.label} defines no cvxpy expression. Use solver='auto'.")
