"""Which variables each posterior draw uses, for the terms that an equation model could select."""

import numpy as np

from sporestats.core.arrays import Flags
from sporestats.core.dataset import Dataset
from sporestats.core.procedure import Fit
from sporestats.design import Design
from sporestats.diagnostics.credible import CredibleSets
from sporestats.diagnostics.inference import get_equation
from sporestats.diagnostics.limits import RANK_TOLERANCE
from sporestats.solvers.dependence import model_dependence
from sporestats.solvers.polynomial.bases import Law, SparseExpansion
from sporestats.solvers.polynomial.factors import Factors, TermOptions
from sporestats.solvers.posterior.chain import Chain
from sporestats.solvers.posterior.linear import LinearBasis
from sporestats.solvers.posterior.rounds import select_chain
from sporestats.solvers.posterior.row_weights import compute_row_weights
from sporestats.solvers.subset import normalize_rows

# Limit on the draws of each chain, which resolve a probability to about 0.02.
_DRAW_COUNT = 250


def find_credible_sets(
    design: Design, dataset: Dataset, fit: Fit, term_options: TermOptions | None
) -> CredibleSets:
    """The fit only starts the chains. Kept variables are controls, and are in no claim."""
    layout, equation, family = design.layout, get_equation(fit), fit.family
    if len(fit.outliers):
        dataset = dataset.select_rows(np.setdiff1d(np.arange(len(dataset)), fit.outliers))
    dataset = model_dependence(dataset, layout, family)
    if term_options is None:
        chains = [
            Chain.from_terms(
                LinearBasis(layout), family, [(j, j + 1) for j in equation.columns.tolist()]
            )
        ]
    else:
        factors = Factors.from_dataset(dataset, layout, term_options)
        products = [factors.to_product(term) for term in equation.monomials]
        products = [product for product in products if any(product)]
        chains = [Chain.from_terms(Law(factors, layout, factors), family, products)]
        if layout.intercept:
            basis = SparseExpansion.from_factors(factors, layout, dataset, family.link == "log")
            chains.append(Chain.from_terms(basis, family))
    chain, linear, weights = select_chain(dataset, chains, {family.link: equation})
    weights = compute_row_weights(dataset, chain, weights, for_claims=True)
    chain = chain.advance(dataset, linear, weights, _DRAW_COUNT, for_claims=True)

    draws, specification = chain.posterior.included[:, 1:], design.specification
    by_column: dict[int, Flags] = {}
    for term, flags in zip(chain.terms, draws.T, strict=True):
        for column in chain.basis.get_columns(term):
            by_column[column] = flags | by_column.get(column, False)
    if term_options is not None:
        by_column = _share_among_copies(by_column, dataset, factors)
    by_variable = {
        name: np.zeros(len(draws), bool) for name in specification.get_variables(by_column)
    }
    for column, flags in by_column.items():
        for name in specification.get_column_variables(column):
            by_variable[name] |= flags
    for name in specification.get_variables(layout.kept_columns):
        by_variable.pop(name, None)
    table = np.array(list(by_variable.values()), dtype=bool).reshape(len(by_variable), len(draws))
    return CredibleSets.from_draws(list(by_variable), table.T)


def _share_among_copies(
    by_column: dict[int, Flags], dataset: Dataset, factors: Factors
) -> dict[int, Flags]:
    """`factors` lists one of a column's multiples, though the data favour each of them equally."""
    unlisted, used = (
        np.setdiff1d(np.arange(dataset.matrix.shape[1]), factors.column),
        list(by_column),
    )
    left, right = (normalize_rows(dataset.x.T[columns]) for columns in (used, unlisted))
    shared: dict[int, Flags] = {}
    for column, cosines in zip(used, np.abs(left @ right.T), strict=True):
        copies = [column, *unlisted[cosines > 1 - RANK_TOLERANCE].tolist()]
        turns = np.arange(len(by_column[column])) % len(copies)
        shared |= {copy: by_column[column] & (turns == k) for k, copy in enumerate(copies)}
    return shared
