"""Tests of a polynomial's terms and variables on all rows, simultaneous over every candidate."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.errors import NotEstimable
from sporestats.design import Design
from sporestats.diagnostics.controls import ControlPool
from sporestats.diagnostics.inference import INTERCEPT, Inference, Tests
from sporestats.diagnostics.limits import EPSILON, MIN_SHARED_VARIANCE, RANK_TOLERANCE, TINY
from sporestats.diagnostics.multiplicity import VariableTests
from sporestats.diagnostics.neighborhood import Neighborhood, compute_degree, is_raw
from sporestats.diagnostics.regression import Regression
from sporestats.diagnostics.variables import build_variable_tests, compute_joint_pvalue

# Limit on the substitutes that together may replace one term.
_MAX_SUBSTITUTES = 2
# The number of rows of a term's `Tests` that come before those with substitutes.
MODELS_WITHOUT_SUBSTITUTES = 2
# Limit on the variables up to which the unselected ones are tested too.
MAX_TESTED_VARIABLES = 50


def infer_polynomial(design: Design, terms: Neighborhood) -> tuple[Inference, VariableTests]:
    """A term must be significant in every row of its `Tests` (an intersection-union test).

    The first row is the regression on the fit's terms. The second has only those that a strict
    selection keeps, since an overfitted model understates the noise. The others add substitutes.
    The intercept has a meaning only beside the fit's terms, so all its rows are the first.
    """
    start, count = int(terms.layout.intercept), terms.fit_count
    if not start + count:
        raise NotEstimable("The equation has no term to test.")
    regression = terms.fit_terms(np.arange(count))
    pool = ControlPool.from_regression(regression, terms.dataset.x, terms.layout.intercept)
    counts = np.array([*[1.0] * start, *map(terms.count_candidates, terms.terms[:count])])
    is_fitted = terms.kept_indices < count
    counts[kept := start + terms.kept_indices[is_fitted]] = 1
    own = regression.compute_tests()
    rows = [own, _test_beside_strong_terms(terms, pool, counts[start:], own)]
    corrected = _adjust_for_substitutes(design, terms, regression)
    figures = np.array([*rows, *(model.compute_tests() for model in corrected)])
    if len(kept):
        adjusted, indices = terms.fit_kept_terms()
        figures[:, :, kept] = adjusted.compute_tests()[:, indices[is_fitted]]
    estimate, std_err, dof, *slopes = figures.transpose(1, 0, 2)
    tests = Tests(
        estimate, std_err, dof, np.tile(counts, (len(figures), 1)), slopes[0], slopes[1], True
    )
    inference = Inference("simultaneous", (*[INTERCEPT] * start, *terms.terms[:count]), tests)
    return inference, _test_variables(design, terms, pool)


def _test_beside_strong_terms(
    terms: Neighborhood, pool: ControlPool, counts: Floats, own: Floats
) -> Floats:
    start, figures = int(terms.layout.intercept), own.copy()
    candidates, kept = np.flatnonzero(counts > 1), np.flatnonzero(counts == 1).tolist()
    strong = kept + pool.select_controls([], kept, candidates, counts[candidates]).selected
    if len(strong) == len(counts):
        return figures
    for added in [[], *([j] for j in candidates.tolist() if j not in strong)]:
        if tested := added or strong:
            # A subset of the terms may admit no positive mean under the identity link.
            with suppress(NotEstimable):
                contrasts = np.eye(start + len(strong + added))[:, -len(tested) :]
                regression = terms.fit_terms(strong + added)
                figures[:, start + np.array(tested)] = regression.compute_tests(contrasts)
    return figures


def _adjust_for_substitutes(
    design: Design, terms: Neighborhood, regression: Regression
) -> list[Regression]:
    """Return each coefficient beside its worst substitute, and then beside its worst two.

    A substitute shares much of the term's variance, given the other terms, and is of lower degree
    or lacks one of its variables. Otherwise the term would inherit a substitute's significance.
    """
    start, q = int(terms.layout.intercept), regression.sandwich.orthonormal
    residuals, others = regression.sandwich.residuals, terms.terms[terms.fit_count :]
    columns = terms.dataset.x[:, terms.fit_count :] * regression.root_weights[:, None]
    columns /= np.maximum(np.linalg.norm(columns, axis=0), TINY)
    scales = np.linalg.norm(regression.influence, axis=0)
    overlaps = (directions := regression.influence / scales).T @ columns
    columns -= q @ (q.T @ columns)
    lengths = overlaps**2 + np.einsum("ij,ij->j", columns, columns)
    is_similar = (overlaps**2 > MIN_SHARED_VARIANCE * lengths) & (lengths > EPSILON)
    is_distinct = lengths - overlaps**2 > RANK_TOLERANCE * lengths
    influences = np.repeat(regression.influence[None], _MAX_SUBSTITUTES, axis=0)
    has_raw_terms = is_raw(terms.terms[: terms.fit_count])
    get_variables = design.specification.get_variables
    for k, term in enumerate(terms.terms[: terms.fit_count], start):
        names = set(get_variables(factor.column for factor in term))
        # Beside raw products, a linear term is the slope where the other variables are zero.
        is_marginal = has_raw_terms and compute_degree(term) == 1
        similar = [
            j
            for j in np.flatnonzero(is_similar[k]).tolist()
            if not names <= set(get_variables(factor.column for factor in others[j]))
            or compute_degree(others[j]) < compute_degree(term)
            or (is_marginal and is_distinct[k, j])
        ]
        direction, signal = directions[:, k], regression.coefficients[k] / scales[k]
        substitutes = columns[:, similar] + np.outer(direction, overlaps[k, similar])
        response = np.sign(signal) * (signal * direction + residuals * regression.inverse_curvature)
        for step, rest in enumerate(_remove_substitutes(direction, substitutes, response)):
            influences[step:, :, k] = (scales[k] * rest / (rest @ rest or np.nan))[None]
    steps = residuals @ (influences - regression.influence)
    return [
        replace(regression, coefficients=regression.coefficients + step, influence=influence)
        for step, influence in zip(steps, influences, strict=True)
    ]


def _remove_substitutes(direction: Floats, columns: Floats, response: Floats) -> Iterator[Floats]:
    """Yield `direction` orthogonal to one more column each time: that which leaves it weakest."""
    columns = columns / np.linalg.norm(columns, axis=0)
    for _ in range(_MAX_SUBSTITUTES):
        sizes = np.linalg.norm(columns, axis=0)
        columns = columns[:, sizes > RANK_TOLERANCE**0.5] / sizes[sizes > RANK_TOLERANCE**0.5]
        if not columns.shape[1]:
            return
        overlaps = direction @ columns
        remaining = direction @ direction - overlaps**2
        if remaining.min() < RANK_TOLERANCE:
            yield 0 * direction
            return
        scores = (response @ direction - overlaps * (response @ columns)) / np.sqrt(remaining)
        worst = columns[:, np.argmin(scores)]
        direction = direction - worst * (worst @ direction)
        columns = columns - np.outer(worst, worst @ columns)
        yield direction


def _test_variables(design: Design, terms: Neighborhood, pool: ControlPool) -> VariableTests:
    """Test each variable's columns jointly, and each of its other terms in the fit alone.

    The controls are selected among the terms without the variable. The least p-value counts,
    with Bonferroni's divisor among all the terms that the variable could have had.
    """
    start, linear = int(terms.layout.intercept), terms.linear_indices
    members = design.specification.group_by_variable(np.arange(len(linear)))
    used = {factor.column for term in terms.terms[: terms.fit_count] for factor in term}
    pvalues = {}
    for name, columns in members.items():
        if used.isdisjoint(columns) and len(members) > MAX_TESTED_VARIABLES:
            continue
        is_own = terms.find_terms(columns)
        fitted = np.flatnonzero(is_own[: terms.fit_count])
        forced = terms.kept_indices[~is_own[terms.kept_indices]]
        candidates = np.setdiff1d(np.flatnonzero(~is_own), forced)
        # The intercept spans one of a factor's columns if the reference level has one too.
        has_reference = start and (terms.dataset.x[:, linear[columns]].sum(axis=1) == 1).all()
        hypotheses: list[tuple[Ints, float]] = [(linear[columns[int(has_reference) :]], 2.0)]
        for j in np.setdiff1d(fitted, linear):
            share = compute_degree(terms.terms[j]) * len(columns) / len(linear)
            hypotheses.append(
                (np.array([j]), terms.count_candidates(terms.terms[j]) * min(share, 1))
            )
        pvalues[name] = np.nan
        for tested, multiplicity in hypotheses:
            controls = pool.select_controls(tested, forced, candidates).selected
            with suppress(NotEstimable):
                regression = terms.fit_terms([*tested, *forced, *controls])
                pvalue = compute_joint_pvalue(regression, range(start, start + len(tested)))
                pvalues[name] = np.fmin(pvalues[name], np.minimum(pvalue * multiplicity, 1))
            if pvalues[name] < EPSILON:
                break
    return build_variable_tests(design, pvalues)
