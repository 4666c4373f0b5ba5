"""The rows of a kernel problem, and the hyperparameters that turn them into a kernel matrix."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.families import Family
from sporestats.core.kernels import KERNELS, Kernel
from sporestats.solvers.irls import Iterate, Loss

# Limit on the iterations of every loop over weights or terms; benchmarks need under 100.
MAX_ITERATIONS = 500
# Limit on the kernels or terms that get a refit of their own, the most promising first.
MAX_TRIAL_COUNT = 3
# Prior: an entering term varies on a short, medium or long scale. Rates are per unit variance.
ENTRY_RATES = (0.5, 0.05, 0.005)

_ROW_FIELDS = "x", "y", "weights", "offset", "clusters", "is_extreme"


class PureError(NamedTuple):
    """The dispersion within merged replicates, and its degrees of freedom per merged row."""

    dispersion: float = 0.0
    dof_per_row: float = 0.0


@dataclass(frozen=True, eq=False)
class KernelData:
    """Encoded inputs `x`, whose columns belong to `terms`, with replicates merged.

    `weights` average 1 if the family has a free scale. Rows that are equal in a column of
    `clusters` share a random effect in the evidence. `is_extreme` marks predictor outliers.
    With `has_trend`, the first random effect is a linear function of all the inputs.
    """

    x: Floats
    y: Floats
    weights: Floats
    terms: Ints
    kept: Flags
    family: Family
    intercept: bool = True
    offset: Floats | None = None
    clusters: Ints | None = None
    is_extreme: Flags | None = None
    pure_error: PureError = PureError()
    has_trend: bool = False

    def __len__(self) -> int:
        return len(self.y)

    def select_rows(self, rows: Ints) -> "KernelData":
        present = (name for name in _ROW_FIELDS if getattr(self, name) is not None)
        return replace(self, **{name: getattr(self, name)[rows] for name in present})

    @property
    def effect_count(self) -> int:
        return self.has_trend + (0 if self.clusters is None else self.clusters.shape[1])

    @cached_property
    def effect_covariances(self) -> list[Floats]:
        """Each random effect's covariance matrix, at unit variance."""
        clusters = () if self.clusters is None else self.clusters.T
        matrices = [np.equal.outer(codes, codes) for codes in clusters]
        if self.has_trend:
            matrices.insert(0, self.x * self.trend_rates[self.terms] @ self.x.T)
        return matrices

    @property
    def trend_rates(self) -> Floats:
        """The rates of a linear kernel that splits a unit variance equally among the terms."""
        return self.varies / self.compute_term_sizes(KERNELS["linear"]) / len(self.kept)

    def sum_by_term(self, by_input: Floats) -> Floats:
        return np.bincount(self.terms, by_input, len(self.kept)).astype(float)

    @cached_property
    def total_weight(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def loss(self) -> Loss:
        return Loss(self.family, self.y, self.weights, self.offset)

    @cached_property
    def initial_iterate(self) -> Iterate:
        return self.loss.build_initial_iterate()

    @cached_property
    def ridge_unit(self) -> float:
        """The mean working weight: the ridge at which the signal is as large as the noise.

        Without a free scale it is at least 1, the ridge of a unit effect on the link's scale.
        """
        unit = float(self.initial_iterate.working_weights.mean())
        return unit if self.family.has_scale else max(unit, 1.0)

    @cached_property
    def varies(self) -> Flags:
        return self.sum_by_term(np.ptp(self.x, axis=0)) > 0

    @cached_property
    def has_variation(self) -> bool:
        """Whether any input can explain anything."""
        offset = 0.0 if self.offset is None else np.ptp(self.offset)
        return bool((np.ptp(self.y) > 0 or offset > 0) and self.varies.any())

    @cached_property
    def moments(self) -> tuple[Floats, Floats]:
        """Each term's variance and mean square, without the predictor outliers."""
        x = self.x if self.is_extreme is None else self.x[~self.is_extreme]
        variances = self.sum_by_term(x.var(axis=0))
        return variances, variances + self.sum_by_term(x.mean(axis=0) ** 2)

    def build_parameters(self, kernel: Kernel, rates: Floats, noise: float) -> "Hyperparameters":
        """Return hyperparameters whose ridge is `noise` units, with random effects of one unit."""
        variances = np.full(self.effect_count, 1 / self.ridge_unit)
        return Hyperparameters(kernel, rates, noise * self.ridge_unit, variances)

    def compute_term_sizes(self, kernel: Kernel) -> Floats:
        """Return about what each term adds to the kernel's argument at rate 1."""
        squares = self.moments[kernel.pairing == "product"]
        return np.where(self.varies & (squares > 0), squares, 1) ** (kernel.power / 2)


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """A kernel, each term's rate `γ w^power`, and `ridge`, which is λ3 times the total weight.

    `variances` are those of the random effects, at unit dispersion.
    """

    kernel: Kernel
    rates: Floats
    ridge: float
    variances: Floats = field(default_factory=lambda: np.zeros(0))

    @cached_property
    def support(self) -> Ints:
        return np.flatnonzero(self.rates)

    @property
    def values(self) -> Floats:
        """The support's rates, the amplitude `1 / ridge`, and `variances`."""
        return np.concatenate([self.rates[self.support], [1 / self.ridge], self.variances])

    def scale_inputs(self, data: KernelData, rows: Ints | slice = slice(None)) -> Floats:
        return self.kernel.scale_inputs(data.x[rows], self.rates[data.terms])

    def apply_step(self, step: Floats) -> "Hyperparameters":
        """Add `step` to the logarithms of `values`."""
        rates, values, count = self.rates.copy(), self.values * np.exp(step), len(self.support)
        rates[self.support] = values[:count]
        return Hyperparameters(self.kernel, rates, 1 / values[count], values[count + 1 :])
