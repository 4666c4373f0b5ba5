"""The predictor of a linear or polynomial fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.terms import Factor, Monomial, evaluate_monomials, get_monomial_columns


@dataclass(frozen=True, eq=False)
class Equation:
    """`intercept + Σ coefficient × monomial` on the link's scale, in the data's units.

    `bounds` clip that sum, for a model that must not leave a range: a run time is positive.
    `term_bounds` has a row for each monomial, with the range to which its value is clipped.
    """

    intercept: float
    monomials: tuple[Monomial, ...]
    coefficients: Floats
    bounds: tuple[float, float] = (-np.inf, np.inf)
    term_bounds: Floats | None = None

    @classmethod
    def from_slopes(cls, intercept: float, slopes: Floats) -> "Equation":
        """Build a linear equation from one slope per design column, most of them zero."""
        used = np.flatnonzero(slopes)
        return cls(float(intercept), tuple((Factor(j),) for j in used.tolist()), slopes[used])

    @cached_property
    def columns(self) -> Ints:
        return np.array(get_monomial_columns(self.monomials), dtype=np.intp)

    @cached_property
    def _is_linear(self) -> bool:
        return self.monomials == tuple((Factor(j),) for j in self.columns.tolist())

    def build_basis(self, inputs: Floats) -> Floats:
        basis = inputs if self._is_linear else evaluate_monomials(self.monomials, inputs)
        if self.term_bounds is None:
            return basis
        # Adding 0 × basis turns the infinity at the end of a transform's domain into NaN.
        with np.errstate(invalid="ignore"):
            return np.clip(basis, *self.term_bounds.T) + 0 * basis

    def predict_rows(self, x: Floats) -> Floats:
        """Predict on the link's scale from rows that have every column of the design."""
        return self.predict_linear(x[:, self.columns])

    def predict_linear(self, inputs: Floats) -> Floats:
        with np.errstate(all="ignore"):
            values = self.build_basis(inputs) @ self.coefficients + self.intercept
        values[np.isinf(values)] = np.nan
        return np.clip(values, *self.bounds, out=values)
