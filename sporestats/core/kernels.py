"""The five kernels and their sums, their inputs, and what a kernel fit predicts with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout


def _evaluate_exponential(total: Floats) -> tuple[Floats, Floats]:
    values = np.exp(np.negative(total, out=total), out=total)
    return values, values


def _evaluate_matern(total: Floats) -> tuple[Floats, Floats]:
    minus_distance = np.sqrt(np.abs(total, out=total), out=total)
    minus_distance *= -np.sqrt(3)
    decay = np.exp(minus_distance)
    values = np.subtract(1, minus_distance, out=total)
    values *= decay
    return values, decay


def _evaluate_cubic(total: Floats) -> tuple[Floats, Floats]:
    total += 1
    square = total * total
    total *= square
    return total, square


def _evaluate_identity(total: Floats) -> tuple[Floats, Floats]:
    return total, np.ones_like(total)


@dataclass(frozen=True, eq=False)
class Kernel:
    """`K(x, z) = shape(Σ rate_j × pairing(x_j, z_j))`, where `rate = γ w^power`.

    `pairing` is "absolute" for |x - z|, "squared" for (x - z)² or "product" for x z. `shape`
    overwrites its argument, and also returns its derivative divided by `slope_factor`.
    """

    name: str
    pairing: str
    shape: Callable[[Floats], tuple[Floats, Floats]]
    slope_factor: float

    @property
    def power(self) -> int:
        return 1 if self.pairing == "absolute" else 2

    def compute_rates(self, gamma: float, weights: Floats) -> Floats:
        return gamma * weights**self.power

    def scale_inputs(self, inputs: Floats, rates: Floats) -> Floats:
        """The columns with a positive rate, scaled so that each has rate 1."""
        used = np.flatnonzero(rates)
        return inputs[:, used] * rates[used] ** (1 / self.power)

    def compute_matrix(self, a: Floats, b: Floats) -> Floats:
        """Kernel values between the rows of two arrays from `scale_inputs`."""
        return self.compute_matrix_and_slopes(a, b)[0]

    def compute_matrix_and_slopes(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        if self.pairing == "product" or not (a.size and b.size):
            return self.shape(a @ b.T.copy())
        if self.pairing == "absolute":
            from scipy.spatial.distance import cdist

            return self.shape(cdist(np.ascontiguousarray(a), np.ascontiguousarray(b), "cityblock"))
        a, b = a - b[0], b - b[0]
        left = np.column_stack([a, (a * a).sum(axis=1), np.ones(len(a))])
        right = np.column_stack([-2 * b, np.ones(len(b)), (b * b).sum(axis=1)])
        return self.shape(left @ right.T)

    def compute_diagonal(self, a: Floats) -> Floats:
        return self.shape((a * a).sum(axis=1) * (self.pairing == "product"))[0]

    def multiply_matrix(self, a: Floats, b: Floats, coefficients: Floats) -> Floats:
        """`K(a, b) @ coefficients`, in bounded memory."""
        product = np.empty((len(a), *coefficients.shape[1:]))
        for block in iterate_row_blocks(len(a), len(b)):
            product[block] = self.compute_matrix(a[block], b) @ coefficients
        return product


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("laplacian", "absolute", _evaluate_exponential, -1.0),
        Kernel("matern", "squared", _evaluate_matern, -1.5),
        Kernel("gaussian", "squared", _evaluate_exponential, -1.0),
        Kernel("polynomial", "product", _evaluate_cubic, 3.0),
        Kernel("linear", "product", _evaluate_identity, 1.0),
    )
}


@dataclass(frozen=True, eq=False)
class Component:
    """`amplitude` times a kernel with fixed `rates`, one for each term of the design."""

    kernel: str
    amplitude: float
    rates: Floats


@dataclass(frozen=True, eq=False)
class SumKernel(Kernel):
    """A kernel plus `components`, on inputs that belong to `terms`. Slopes are the former's.

    Scaled inputs are those of each component, and then those of the main kernel.
    """

    components: tuple[Component, ...]
    terms: Ints

    def scale_inputs(self, inputs: Floats, rates: Floats) -> Floats:
        parts = [
            KERNELS[each.kernel].scale_inputs(inputs, each.rates[self.terms])
            for each in self.components
        ]
        return np.hstack([*parts, super().scale_inputs(inputs, rates)])

    def compute_matrix_and_slopes(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        *pairs, main = zip(self._split_inputs(a), self._split_inputs(b), strict=True)
        matrix, slopes = super().compute_matrix_and_slopes(*main)
        for each, pair in zip(self.components, pairs, strict=True):
            part = KERNELS[each.kernel].compute_matrix(*pair)
            part *= each.amplitude
            matrix = np.add(part, matrix, out=part)
        return matrix, slopes

    def compute_diagonal(self, a: Floats) -> Floats:
        *parts, main = self._split_inputs(a)
        diagonal = super().compute_diagonal(main)
        for each, part in zip(self.components, parts, strict=True):
            diagonal += each.amplitude * KERNELS[each.kernel].compute_diagonal(part)
        return diagonal

    def _split_inputs(self, scaled: Floats) -> list[Floats]:
        widths = [np.count_nonzero(each.rates[self.terms]) for each in self.components]
        return np.split(scaled, np.cumsum(widths), axis=1)


def build_kernel(name: str, components: Sequence[Component], terms: Ints) -> Kernel:
    """Return the named kernel plus any components, for inputs that belong to `terms`."""
    main = KERNELS[name]
    return (
        SumKernel(**vars(main), components=tuple(components), terms=terms) if components else main
    )


def get_components(kernel: Kernel) -> tuple[Component, ...]:
    return kernel.components if isinstance(kernel, SumKernel) else ()


@dataclass(frozen=True, eq=False)
class Encoding:
    """How the design's `columns`, of the terms `terms`, become a kernel's inputs.

    Each of the `factors` gains a last input for its reference level, so that all its levels
    are equally far apart. `centre` and `scale` have one entry per input.
    """

    columns: Ints
    terms: Ints
    factors: Ints
    centre: Floats
    scale: Floats

    @classmethod
    def from_dataset(cls, dataset: Dataset, layout: Layout, standardize: bool) -> "Encoding":
        """Standardising gives unit variance to a column, and to a factor's levels together."""
        terms, factors = layout.term_of_column, np.flatnonzero(layout.is_factor)
        width = len(terms) + len(factors)
        unscaled = cls(np.arange(len(terms)), terms, factors, np.zeros(width), np.ones(width))
        if not standardize:
            return unscaled
        inputs = unscaled.encode(dataset.x)
        shares = dataset.normalized_weights / len(dataset)
        first = inputs[0].copy()
        inputs -= first
        shift = shares @ inputs
        inputs -= shift
        input_terms = unscaled.term_of_input
        # Squares of very small or very large values would leave the range of float64.
        unit = np.where(layout.is_factor[input_terms], 1, np.ptp(inputs, axis=0))
        inputs /= np.where(unit > 0, unit, 1)
        variance = shares @ np.square(inputs, out=inputs)
        variance = np.where(
            layout.is_factor[input_terms], np.bincount(input_terms, variance)[input_terms], variance
        )
        scale = np.where(variance > 0, unit * np.sqrt(variance), 1)
        return cls(unscaled.columns, terms, factors, first + shift, scale)

    @cached_property
    def term_of_input(self) -> Ints:
        return np.concatenate([self.terms, self.factors])

    def select_terms(self, terms: Ints) -> "Encoding":
        columns, inputs = np.isin(self.terms, terms), np.isin(self.term_of_input, terms)
        factors = np.intersect1d(self.factors, terms)
        return Encoding(
            self.columns[columns],
            self.terms[columns],
            factors,
            self.centre[inputs],
            self.scale[inputs],
        )

    def encode(self, values: Floats) -> Floats:
        references = [1 - values[:, self.terms == factor].sum(axis=1) for factor in self.factors]
        inputs = np.column_stack([values, *references]).astype(float, copy=False)
        inputs -= self.centre
        inputs /= self.scale
        return inputs


@dataclass(frozen=True, eq=False)
class KernelExpansion:
    """`intercept + Σ coefficient × K(x, row)` on the link's scale, in the data's units.

    K is the named kernel at `weights`, which has an entry for every term of the design, plus
    `components`. `rows` holds the extracted rows, on the columns of the terms that K uses.
    """

    kernel: str
    gamma: float
    weights: Floats
    encoding: Encoding
    rows: Floats
    coefficients: Floats
    intercept: float
    components: tuple[Component, ...] = ()

    @property
    def total_weights(self) -> Floats:
        """The weights at which the named kernel alone would vary as fast as K, scaled to 0 to 1."""
        main = KERNELS[self.kernel]
        if not self.components:
            return self.weights
        rates = main.compute_rates(self.gamma, self.weights)
        for each in self.components:
            ratio = abs(KERNELS[each.kernel].slope_factor / main.slope_factor)
            rates = rates + each.amplitude * ratio * each.rates
        return (rates / max(rates.max(), self.gamma)) ** (1 / main.power)

    @property
    def columns(self) -> Ints:
        return self.encoding.columns

    def compute_kernel(self, a: Floats, b: Floats) -> Floats:
        """The fitted kernel between two sets of rows, each given as `x[:, columns]`."""
        return self._kernel.compute_matrix(self._scale_inputs(a), self._scale_inputs(b))

    def compute_diagonal(self, inputs: Floats) -> Floats:
        return self._kernel.compute_diagonal(self._scale_inputs(inputs))

    def predict_linear(self, inputs: Floats) -> Floats:
        with np.errstate(all="ignore"):
            values = self._kernel.multiply_matrix(
                self._scale_inputs(inputs), self._scaled_rows, self.coefficients
            )
        values[~(np.isfinite(values) & np.isfinite(inputs).all(axis=1))] = np.nan
        return values + self.intercept

    @cached_property
    def _kernel(self) -> Kernel:
        return build_kernel(self.kernel, self.components, self.encoding.term_of_input)

    @cached_property
    def _scaled_rows(self) -> Floats:
        return self._scale_inputs(self.rows)

    def _scale_inputs(self, values: Floats) -> Floats:
        kernel = self._kernel
        rates = kernel.compute_rates(self.gamma, self.weights[self.encoding.term_of_input])
        return kernel.scale_inputs(self.encoding.encode(values), rates)
