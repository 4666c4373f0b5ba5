"""The marginal likelihood (evidence) of a kernel fit, with its gradient and average information.

The function has the prior covariance `dispersion K / ridge` and the intercept a flat prior. The
integral is Laplace's, which is exact for least squares, and `Family.compute_misfit` profiles out
the dispersion. The average information replaces the Hessian, at the cost of a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import LinAlgError

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.kernels import KERNELS
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.smoother import DIFFERENCE_STEP, Smoother

# Tolerances in nats: for comparing candidates, and for the selected one.
COARSE_TOLERANCE, FINE_TOLERANCE = 0.5, 0.05
# Limit on the terms that are differentiated at once: the cost is quadratic in their number.
MAX_JOINT_TERMS = 100


class Derivatives(NamedTuple):
    """In the rates of some terms, then in the logarithms of `1 / ridge` and of each variance.

    The gradient of the loss is `(complexity - improvement) / 2`. A term's `complexity` times its
    rate is about its effective number of parameters.
    """

    complexity: Floats
    improvement: Floats
    information: Floats

    @property
    def gradient(self) -> Floats:
        return (self.complexity - self.improvement) / 2


@dataclass(frozen=True, eq=False)
class Posterior:
    """`loss` is minus the log evidence, up to a constant; infinite if it cannot be computed."""

    evidence: "Evidence"
    parameters: Hyperparameters
    smoothers: Sequence[Smoother] = ()
    loss: float = np.inf
    dispersion: float = np.nan

    @cached_property
    def support_derivatives(self) -> Derivatives:
        return self.compute_derivatives(self.parameters.support, self.parameters.kernel.pairing)

    def compute_derivatives(self, terms: Ints, pairing: str) -> Derivatives:
        """Differentiate as if `terms` entered the kernel's argument through `pairing`."""
        size = len(terms) + 1 + len(self.parameters.variances)
        amplitude = self.dispersion / self.parameters.ridge
        complexity, improvement, information = *np.zeros((2, size)), np.zeros((size, size))
        for smoother in self.smoothers:
            traces, changes = smoother.compute_derivatives(terms, pairing)
            complexity += traces
            improvement += smoother.alpha @ changes / amplitude
            information += changes.T @ smoother.multiply_precision(changes) / (2 * amplitude)
        if self.evidence.family.has_scale or self.dispersion > 1 + DIFFERENCE_STEP:
            information -= np.outer(improvement, improvement) / (2 * self.evidence.dof)
        return Derivatives(complexity, improvement, information)

    def test_entries(self, candidates: Flags, pairing: str) -> tuple[Floats, Floats]:
        """Return the gain in nats and the rate of a Newton step, for each absent candidate."""
        gains, rates = np.zeros((2, len(candidates)))
        absent = np.flatnonzero(candidates & (self.parameters.rates == 0) & np.isfinite(self.loss))
        for start in range(0, len(absent), MAX_JOINT_TERMS):
            terms = absent[start : start + MAX_JOINT_TERMS]
            derivatives = self.compute_derivatives(terms, pairing)
            slopes = np.maximum(-derivatives.gradient[: len(terms)], 0)
            curvatures = derivatives.information.diagonal()[: len(terms)]
            rates[terms] = slopes / np.where(curvatures > 0, curvatures, np.inf)
            gains[terms] = slopes * rates[terms] / 2
        return gains, rates


class Evidence:
    """The evidence of blocks of rows that are taken as independent: exact, for one block."""

    def __init__(self, blocks: Sequence[KernelData]) -> None:
        self.blocks, self.family = blocks, blocks[0].family
        self.row_count = sum(map(len, blocks))
        dispersion, dof_per_row = blocks[0].pure_error
        self.pure_deviance = dispersion * dof_per_row * self.row_count
        self.dof = (1 + dof_per_row) * self.row_count - blocks[0].intercept * len(blocks)

    def compute_misfit(self, deviance: float) -> tuple[float, float]:
        """Return the penalised deviance's part of the loss, and the dispersion that it implies."""
        total = deviance + self.pure_deviance
        low, misfit, high = (
            float(self.family.compute_misfit(total * (1 + step), self.dof))
            for step in (-DIFFERENCE_STEP, 0, DIFFERENCE_STEP)
        )
        return misfit / 2, 2 * DIFFERENCE_STEP * total / (high - low)

    def compute_posterior(
        self, parameters: Hyperparameters, previous: Posterior | None = None
    ) -> Posterior:
        starts: Sequence[Floats | None] = [None] * len(self.blocks)
        if previous and previous.smoothers:
            starts = [smoother.solution.linear for smoother in previous.smoothers]
        # The determinant's error is of the order of the root of the Newton decrement.
        tolerance = 2 * FINE_TOLERANCE**2 / self.row_count
        try:
            with np.errstate(all="ignore"):
                pairs = zip(self.blocks, starts, strict=True)
                smoothers = [Smoother(data, parameters, tolerance, start) for data, start in pairs]
        except LinAlgError:
            return Posterior(self, parameters)
        deviance = sum(smoother.penalized_deviance for smoother in smoothers)
        if not 0 < deviance < np.inf:
            return Posterior(self, parameters)
        misfit, dispersion = self.compute_misfit(deviance)
        loss = misfit + sum(smoother.occam_penalty for smoother in smoothers)
        return Posterior(self, parameters, smoothers, loss, dispersion)

    @cached_property
    def marginal_gains(self) -> Floats:
        """Each term's gain as the only one, by a test that detects any shape of effect."""
        varies = np.logical_or.reduce([block.varies for block in self.blocks])
        null = self.blocks[0].build_parameters(KERNELS["laplacian"], np.zeros(len(varies)), 1.0)
        return self.compute_posterior(null).test_entries(varies, "absolute")[0]

    @cached_property
    def cosines(self) -> tuple[Floats, Ints]:
        """The first log n cosines of each input's rank, fewer for many inputs, and their terms."""
        x = np.vstack([block.x for block in self.blocks])
        ranks = [np.searchsorted(np.sort(column), column) + 0.5 for column in x.T]
        count = max(int(np.log(len(x)) * min(MAX_JOINT_TERMS / x.shape[1], 1)), 1)
        angles = np.multiply.outer(np.arange(1, count + 1) * np.pi / len(x), ranks)
        return np.cos(angles).reshape(-1, len(x)).T, np.tile(self.blocks[0].terms, count)
