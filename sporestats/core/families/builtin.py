"""The built-in families. cvxpy is imported where it is first needed, since it loads slowly."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, ndtri, xlogy

from sporestats.core.arrays import Floats, compute_weighted_median
from sporestats.core.errors import SporestatsError, format_list
from sporestats.core.families.base import MIN_VARIANCE, Family

# Huber's threshold in standard deviations, which gives 95% efficiency under normal noise.
_HUBER_THRESHOLD = 1.345


class Gaussian(Family):
    name, loss_name, error_name = "gaussian", "squared", "RMSE"
    links = ("identity", "log")

    @property
    def is_least_squares(self) -> bool:
        return self.link == "identity"

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        return (y - mean) ** 2

    def compute_variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def validate_response(self, name: str, y: Floats) -> None:
        self._reject_rows(name, (self.link == "log") and y <= 0, "zero or negative")

    def summarize_errors(self, mean_error: float, std_err: float) -> tuple[float, float]:
        root = mean_error**0.5
        return root, std_err / (2 * root) if root else std_err

    def build_cvxpy_deviance(self, y: Floats, linear: Any) -> Any:
        return (linear - y) ** 2


@dataclass(frozen=True)
class Huber(Family):
    """Squared error up to `threshold`, and linear beyond it.

    The threshold is 1.345 times the residuals' median absolute deviation, scaled to estimate a
    normal standard deviation. Until it is estimated it is infinite.
    """

    threshold: float = np.inf

    name, loss_name, error_name = "huber", "huber", "Mean absolute error"
    links = ("identity",)

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        clipped = self.compute_score_residuals(y, mean)
        return clipped * (2 * (y - mean) - clipped)

    def compute_variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def compute_score_residuals(self, y: Floats, mean: Floats) -> Floats:
        return np.clip(y - mean, -self.threshold, self.threshold)

    def compute_working_weights(self, y: Floats, mean: Floats) -> Floats:
        return 1 / np.maximum(np.abs(y - mean) / self.threshold, 1.0)

    def compute_initial_mean(self, y: Floats, weights: Floats) -> Floats:
        return np.full(len(y), compute_weighted_median(y, weights))

    def estimate_parameters(self, y: Floats, mean: Floats, counts: Floats) -> Self:
        distances = np.abs(y - mean)
        median = compute_weighted_median(distances, counts)
        # If most rows are fitted exactly, the median would fall to zero without converging. The
        # floor is bounded by the response's robust spread, so that one outlier cannot raise it.
        deviations = np.abs(y - compute_weighted_median(y, counts))
        spread = compute_weighted_median(deviations, counts * (deviations > 0)) if np.ptp(y) else 0
        floor = 1e-3 * np.clip(np.average(distances, weights=counts), 1e-6 * spread, spread or None)
        scale = max(median / ndtri(0.75), floor)
        return replace(self, threshold=float(_HUBER_THRESHOLD * scale) or np.inf)

    def compute_prediction_errors(self, y: Floats, mean: Floats) -> Floats:
        return np.abs(y - mean)

    def compute_log_likelihood(
        self, y: Floats, mean: Floats, precisions: Floats, counts: Floats
    ) -> float:
        return np.nan

    def build_cvxpy_deviance(self, y: Floats, linear: Any) -> Any:
        import cvxpy

        if np.isinf(self.threshold):
            return (linear - y) ** 2
        return cvxpy.huber(linear - y, self.threshold)


class Gamma(Family):
    name, error_name = "gamma", "Relative error"
    is_error_relative = True
    links = ("log", "identity")
    response_bounds = (0.0, np.inf)

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        ratio = y / mean
        return 2 * (ratio - 1 - np.log(ratio))

    def compute_variance(self, mean: Floats) -> Floats:
        return mean**2

    def compute_working_weights(self, y: Floats, mean: Floats) -> Floats:
        return np.ones_like(mean) if self.link == "log" else mean**-2.0

    def validate_response(self, name: str, y: Floats) -> None:
        self._reject_rows(name, y <= 0, "zero or negative")

    def compute_initial_mean(self, y: Floats, weights: Floats) -> Floats:
        return y

    def compute_prediction_errors(self, y: Floats, mean: Floats) -> Floats:
        return np.abs(mean / y - 1)

    def build_cvxpy_deviance(self, y: Floats, linear: Any) -> Any:
        import cvxpy

        return 2 * (cvxpy.exp(np.log(y) - linear) - 1 + linear - np.log(y))


class Relative(Gamma):
    """The gamma deviance as a loss. Models that take both links choose one by likelihood."""

    name, loss_name = "relative", "relative"


class _CanonicalFamily(Family):
    """A family with fixed dispersion, under the link whose derivative is its variance."""

    has_scale, is_canonical = False, True

    def compute_working_weights(self, y: Floats, mean: Floats) -> Floats:
        return self.compute_variance(mean)

    def compute_working_residuals(self, y: Floats, mean: Floats) -> Floats:
        return (y - mean) / self.compute_variance(mean)

    def compute_score_residuals(self, y: Floats, mean: Floats) -> Floats:
        return y - mean


class Binomial(_CanonicalFamily):
    name, is_binary = "binomial", True
    links = ("logit",)
    response_bounds = (0.0, 1.0)
    firth_prior = (0.5, 1.0)

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        mean = np.clip(mean, MIN_VARIANCE, 1 - MIN_VARIANCE)
        return 2 * (xlogy(y, y / mean) + xlogy(1 - y, (1 - y) / (1 - mean)))

    def compute_variance(self, mean: Floats) -> Floats:
        return np.maximum(mean * (1 - mean), MIN_VARIANCE)

    def validate_response(self, name: str, y: Floats) -> None:
        if (values := np.unique(y).tolist()) != [0, 1]:
            raise SporestatsError(
                "The binomial family needs a response with two classes (0 and 1, Booleans or two "
                f"labels), but {name!r} holds {format_list(values, 5, '{:g}'.format)}. Recode it, "
                "as with I(y == value)."
            )

    def compute_log_likelihood(
        self, y: Floats, mean: Floats, precisions: Floats, counts: Floats
    ) -> float:
        return -float((counts * precisions) @ self.compute_deviance(y, mean)) / 2

    def build_cvxpy_deviance(self, y: Floats, linear: Any) -> Any:
        import cvxpy

        entropy = xlogy(y, y) + xlogy(1 - y, 1 - y)
        return 2 * (cvxpy.logistic(linear) - cvxpy.multiply(y, linear) + entropy)


class Poisson(_CanonicalFamily):
    name = "poisson"
    links = ("log",)
    firth_prior = (0.5, 0.0)
    response_bounds = (0.0, np.inf)

    def compute_deviance(self, y: Floats, mean: Floats) -> Floats:
        return 2 * (xlogy(y, y / self.compute_variance(mean)) - (y - mean))

    def compute_variance(self, mean: Floats) -> Floats:
        return np.maximum(mean, MIN_VARIANCE)

    def validate_response(self, name: str, y: Floats) -> None:
        self._reject_rows(name, y < 0, "negative")

    def compute_misfit(self, deviance: Any, count: float) -> Any:
        """Return the quasi-likelihood misfit, with the dispersion profiled out but at least 1."""
        dispersion = np.maximum(deviance / count, 1.0)
        return np.minimum(deviance, count) + count * np.log(dispersion)

    def compute_log_likelihood(
        self, y: Floats, mean: Floats, precisions: Floats, counts: Floats
    ) -> float:
        return float((counts * precisions) @ (xlogy(y, mean) - mean - gammaln(y + 1)))

    def build_cvxpy_deviance(self, y: Floats, linear: Any) -> Any:
        import cvxpy

        return 2 * (cvxpy.exp(linear) - cvxpy.multiply(y, linear) + xlogy(y, y) - y)
