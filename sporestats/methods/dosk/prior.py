"""The prior on the hyperparameters: their bounds, a penalty for each term, and the amplitude."""

from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Flags, Floats
from sporestats.core.kernels import KERNELS, Kernel
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.evidence import Posterior

# Limits on the noise-to-signal ratio: below them Cholesky fails, and above them the fit is flat.
RIDGE_BOUNDS = (1e-9, 1e4)
# Limits on a rate per unit variance: between a linear trend and a spike at every row.
_RATE_BOUNDS = (1e-8, 1e4)
# Prior in nats for the linear kernel, which every other kernel imitates with one more parameter.
_LINEAR_KERNEL_LOG_ODDS = 1.5


def compute_term_penalty(row_count: int, candidate_count: int) -> float:
    """Return a gain in nats that the best of many useless terms rarely reaches."""
    log_candidates = np.log(max(candidate_count, 3))
    return float(max(log_candidates, (np.log(row_count) + log_candidates) / 2 - 1))


@dataclass(frozen=True, eq=False)
class Prior:
    """A term that is not `kept` costs `term_penalty` nats. `sizes` are reciprocal natural rates."""

    sizes: Floats
    lower: Hyperparameters
    upper: Hyperparameters
    kept: Flags
    term_penalty: float
    is_binary: bool

    @classmethod
    def from_data(
        cls,
        data: KernelData,
        row_count: int,
        kernel: Kernel,
        gamma: float | None = None,
        ridge_bounds: tuple[float, float] | None = None,
    ) -> "Prior":
        """`gamma` is an upper bound on the rates."""
        sizes, unit, (low, high) = data.compute_term_sizes(kernel), data.ridge_unit, _RATE_BOUNDS
        max_rates = np.where(data.varies, gamma or high / sizes, 0)
        min_ridge, max_ridge = ridge_bounds or np.multiply(RIDGE_BOUNDS, unit)
        variances = np.full(data.effect_count, 1 / unit)
        min_rates = low * np.minimum(1 / sizes, max_rates)
        lower = Hyperparameters(kernel, min_rates, min_ridge, low * variances)
        upper = Hyperparameters(kernel, max_rates, max_ridge, high * variances)
        penalty = compute_term_penalty(row_count, int((data.varies & ~data.kept).sum()))
        return cls(sizes, lower, upper, data.kept & data.varies, penalty, data.family.is_binary)

    def compute_score(self, posterior: Posterior) -> float:
        """Return minus the log posterior density of the hyperparameters."""
        parameters = posterior.parameters
        penalty = self.term_penalty * np.count_nonzero(parameters.rates[~self.kept])
        penalty -= _LINEAR_KERNEL_LOG_ODDS * (parameters.kernel is KERNELS["linear"])
        return float(posterior.loss + self._penalize_amplitude(parameters)[0] + penalty)

    def expand_score(self, posterior: Posterior) -> tuple[Floats, Floats]:
        """Return the score's gradient and curvature, in the coordinates of `apply_step`."""
        parameters, derivatives = posterior.parameters, posterior.support_derivatives
        rates = parameters.values
        rates[len(parameters.support) :] = 1
        penalty, slopes = self._penalize_amplitude(parameters)
        curvature = derivatives.information * np.outer(rates, rates)
        curvature += penalty * np.outer(slopes, slopes)
        return rates * derivatives.gradient + penalty * slopes, curvature

    def clip_parameters(self, parameters: Hyperparameters) -> Hyperparameters:
        lower, upper = self.lower, self.upper
        rates = parameters.rates.clip(lower.rates, upper.rates)
        return Hyperparameters(
            parameters.kernel,
            np.where((parameters.rates > 0) | self.kept, rates, 0),
            min(max(parameters.ridge, lower.ridge), upper.ridge),
            parameters.variances.clip(lower.variances, upper.variances),
        )

    def compute_step_bounds(self, parameters: Hyperparameters) -> Floats:
        """Return the lowest and the highest argument of `apply_step` that respect the bounds."""
        lower, current, upper = (
            np.concatenate([each.rates[parameters.support], [1 / each.ridge], each.variances])
            for each in (self.lower, parameters, self.upper)
        )
        return np.sort(np.log([lower / current, upper / current]), axis=0)

    def _penalize_amplitude(self, parameters: Hyperparameters) -> tuple[float, Floats]:
        """Return a unit exponential prior on the log odds' deviation, and its log's gradient.

        Without it Laplace's evidence drifts to huge amplitudes when classes nearly separate.
        """
        kernel, support = parameters.kernel, parameters.support
        slopes = np.zeros(len(support) + 1 + len(parameters.variances))
        if not (self.is_binary and len(support)):
            return 0.0, slopes
        shares = (parameters.rates * self.sizes)[support] * (kernel.pairing == "product")
        (variance,), (slope,) = kernel.shape(np.array([shares.sum()]))
        rate_slopes = shares * slope * kernel.slope_factor / variance
        slopes[: len(shares) + 1] = np.append(rate_slopes, 1) / 2
        return float(np.sqrt(variance / parameters.ridge)), slopes
