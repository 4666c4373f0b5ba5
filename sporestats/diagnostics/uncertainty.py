"""The one interface behind effects, bands and intervals for the mean, by the delta method."""

from abc import ABC, abstractmethod

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.diagnostics.inference import Tests


class Uncertainty(ABC):
    """An estimate of the linear predictor, whose error at x is `gradients(x) @ e`.

    A model supplies one through `Results._build_uncertainty`. The vector e is the error of its
    parameters, in any coordinates. For S posterior draws, the gradients are the draws' deviations
    from the estimate over √S, and the default `compute_variance` applies.

    Every `inputs` is `x[:, columns]`, and a row with NaN gives NaN. Offsets are left out.
    """

    @property
    @abstractmethod
    def columns(self) -> Ints:
        """The design columns that it reads, ascending."""

    @abstractmethod
    def predict_linear(self, inputs: Floats) -> Floats:
        """Return the centre of the intervals: the fit's own prediction, or a debiased one."""

    @abstractmethod
    def compute_gradients(self, inputs: Floats) -> Floats:
        """Return a row for each input. They are averaged over many rows, so keep them cheap."""

    def compute_variance(self, gradients: Floats) -> tuple[Floats, Floats | float]:
        """Return the variance of each row of `gradients @ e`, and its degrees of freedom."""
        return np.einsum("ij,ij->i", gradients, gradients), np.inf

    def compute_row_variance(self, inputs: Floats) -> Floats | float:
        """Return any further variance of one row's prediction, which averages out of effects."""
        return 0.0

    def build_tests(self, estimates: Floats, gradients: Floats) -> Tests:
        """Return unadjusted tests of `estimates`, whose errors are `gradients @ e`."""
        variance, dof = self.compute_variance(gradients)
        std_err = np.sqrt(variance)
        return Tests(*np.array(np.broadcast_arrays(estimates, std_err, dof, 1.0))[:, None])
