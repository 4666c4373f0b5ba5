"""The posterior over polynomials, under the more probable of a law and an expansion."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.layout import Layout
from sporestats.solvers.polynomial.bases import Expansion, Law, PolynomialBasis
from sporestats.solvers.polynomial.clipping import Clipping
from sporestats.solvers.polynomial.factors import Factors
from sporestats.solvers.posterior.chain import Chain
from sporestats.solvers.posterior.rounds import select_chain
from sporestats.solvers.reweighting import SelectionFit

# Limit on the final draws. More change the held-out error by less than its own noise.
_DRAW_COUNT = 150
# Prior: a law that must be clipped depends on each variable's zero and extrapolates no better than
# an expansion, so it needs the decisive Bayes factor of 150.
_CLIPPED_LAW_LOG_ODDS = -5.0


@dataclass(frozen=True, eq=False)
class Average:
    """A chain on the rows of `dataset`, which count in proportion to `weights`."""

    chain: Chain
    dataset: Dataset
    weights: Floats

    @property
    def basis(self) -> PolynomialBasis:
        assert isinstance(self.chain.basis, PolynomialBasis)
        return self.chain.basis

    @cached_property
    def fitted(self) -> Floats:
        return self.chain.predict_linear(self.dataset.x)

    @cached_property
    def clipping(self) -> Clipping:
        return Clipping.from_chain(self.chain, self.basis, self.dataset, self.weights)

    @cached_property
    def mean(self) -> Equation:
        return self.build_equation(self.basis.factors, self.chain.posterior.mean)

    @cached_property
    def candidates(self) -> Equation:
        """The chain's terms as they would be printed, with coefficients that scale them."""
        return self.build_equation(self.basis.rounded, np.ones(1 + len(self.chain.terms)))

    def build_equation(self, factors: Factors, coefficients: Floats) -> Equation:
        """Convert an intercept and the slopes of the chain's terms to the data's units."""
        products = factors.stack_products(self.chain.terms)
        slopes = coefficients[1:] / factors.scale[products].prod(axis=1)
        origins = factors.origin[products[:, -1]] * ~products[:, :-1].any(axis=1)
        monomials = tuple(map(factors.to_monomial, self.chain.terms))
        bounds = self.chain.family.compute_linear_bounds(self.dataset.y)
        term_bounds = self.clipping.compute_term_bounds(monomials, self.dataset.x)
        level = float(coefficients[0] - slopes @ origins)
        return Equation(level, monomials, slopes, bounds, term_bounds)


def average_polynomials(
    dataset: Dataset, layout: Layout, factors: Factors, pilot: SelectionFit
) -> Average:
    """A law starts from the `pilot`'s fit under each link.

    The expansion takes the first link, which is log if that is allowed. Outliers are left out.
    """
    if pilot.outliers.any():
        dataset = pilot.select_inliers(dataset)
    dataset = replace(dataset, design_effect=pilot.working.design_effect)
    law, family = Law(factors, layout, factors), pilot.by_link[0].family
    chains = [
        Chain.from_terms(law, fit.family, list(map(factors.to_product, fit.equation.monomials)))
        for fit in pilot.by_link
    ]
    if layout.intercept:
        expansion = Expansion.from_factors(factors, layout, dataset, family.link == "log")
        chains.append(Chain.from_terms(expansion, family))
    equations = {fit.family.link: fit.equation for fit in pilot.by_link}
    best, linear, weights = select_chain(dataset, chains, equations, _compute_log_prior)
    return Average(best.advance(dataset, linear, weights, _DRAW_COUNT), dataset, weights)


def _compute_log_prior(chain: Chain, dataset: Dataset, weights: Floats) -> float:
    is_law = isinstance(chain.basis, Law)
    return _CLIPPED_LAW_LOG_ODDS * (
        is_law and not Average(chain, dataset, weights).clipping.is_void
    )
