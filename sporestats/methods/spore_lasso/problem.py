"""The weighted least-squares problem over polynomial terms that SPORE-LASSO's steps share."""

from dataclasses import dataclass, replace

import numpy as np

from sporestats.core.arrays import Flags, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.methods.spore_lasso.expansion import TermMatrix
from sporestats.solvers.polynomial.factors import IDENTITY, Factors


@dataclass(frozen=True, eq=False)
class PolynomialProblem:
    """The factors `kept` are terms of every fit. The response is multiplied by `response_scale`."""

    dataset: Dataset
    factors: Factors
    intercept: bool
    kept: Ints
    response_scale: float = 1.0

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, factors: Factors, layout: Layout
    ) -> "PolynomialProblem":
        is_kept = np.isin(factors.column, layout.kept_columns) & (factors.transform == IDENTITY)
        return cls(dataset, factors, layout.intercept, np.flatnonzero(is_kept))

    @property
    def count(self) -> float:
        return self.dataset.effective_count

    def with_working(self, working: Dataset) -> "PolynomialProblem":
        """Return the working problem of a scoring step on these rows, or on a subset of them.

        Solvers rescale weights to average 1. `response_scale` undoes that, so that a penalty is
        always relative to the mean deviance, whatever the working weights.
        """
        own, new = (d.total_weights.sum() / d.observation_count for d in (self.dataset, working))
        scale = float(new / own) ** 0.5
        return replace(self, dataset=replace(working, y=working.y * scale), response_scale=scale)

    def build_matrix(self, products: Ints) -> TermMatrix:
        return TermMatrix.from_products(self.factors, products, self.dataset, self.intercept)

    def build_linear_terms(self, factor_indices: Ints) -> Ints:
        products = np.zeros((len(factor_indices), self.factors.degree), dtype=np.intp)
        products[:, -1] = factor_indices
        return products

    def are_kept(self, products: Ints) -> Flags:
        return ~products[:, :-1].any(axis=1) & np.isin(products[:, -1], self.kept)
