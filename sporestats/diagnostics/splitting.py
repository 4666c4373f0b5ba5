"""Inference for any selector: select on one half of the rows, test on the other, and repeat."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace

import numpy as np
from scipy.linalg import orth

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Floats
from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Gaussian
from sporestats.core.layout import Layout
from sporestats.core.procedure import Fit
from sporestats.core.terms import Factor, Monomial, get_monomial_columns
from sporestats.diagnostics.controls import ControlPool, find_treatments
from sporestats.diagnostics.estimability import compute_column_space
from sporestats.diagnostics.inference import (
    INTERCEPT,
    Inference,
    Tests,
    add_multiplicity,
    find_candidates,
    get_equation,
    require_regression,
)
from sporestats.diagnostics.limits import DECISIVE_Z_SCORE, MIN_SHARED_VARIANCE, RANK_TOLERANCE
from sporestats.diagnostics.regression import Regression, fit_regression, merge_observations
from sporestats.solvers.least_squares import build_basis

# Limit on each term's substitutes, since every control costs power.
_MAX_SUBSTITUTES = 2

VariableLookup = Callable[[int], Sequence[str]]


def infer_from_halves(
    dataset: Dataset,
    fit: Fit,
    layout: Layout,
    halves: Sequence[tuple[Split, Fit]],
    get_variables: VariableLookup | None,
) -> tuple[Inference, int]:
    """Return the tests, of variables too if they are named, and the count of failed regressions."""
    counts = Counter(term for _, refit in halves for term in get_equation(refit).monomials)
    max_terms = dataset.matrix.shape[1] + BLOCK_VALUE_COUNT // dataset.observation_count
    shortlist = [term for term, _ in counts.most_common(max_terms)]
    distinct_count = dataset.merge_replicates()[0].observation_count
    confounders = _select_confounders(dataset, layout)
    aliased = _find_aliased_terms(dataset, [*get_equation(fit).monomials, *confounders], layout)
    by_term: list[dict] = [{} for _ in halves]
    by_variable: list[dict] = [{} for _ in halves]
    failure_count = 0
    for k, (split, refit) in enumerate(halves):
        equation = get_equation(refit)
        selected = equation.monomials
        substitutes = _find_substitutes(dataset.select_train(split), refit, shortlist, layout)
        controls = [t for t in dict.fromkeys([*confounders, *substitutes]) if t not in selected]
        controls = controls[: max(distinct_count // 3 - len(selected), 0)]
        held_out = dataset.select_test(split)
        held_out = held_out.with_predictors(build_basis([*selected, *controls], held_out.x))
        defined = np.flatnonzero(np.isfinite(held_out.x).all(axis=1))
        regression = fit_regression(held_out.select_rows(defined), refit.family, layout.intercept)
        if regression is None or not regression.status:
            failure_count += regression is not None
            continue
        terms = (INTERCEPT,) * layout.intercept + selected
        is_aliased = [term in aliased for term in (*terms, *controls)]
        coefficients = np.where(is_aliased, np.nan, regression.coefficients)
        regression = replace(regression, coefficients=coefficients)
        # Under another link the same term is another hypothesis; the same variable is not.
        if refit.family.link == fit.family.link:
            tests = regression.compute_tests(np.eye(len(coefficients), len(terms)))
            tests = add_multiplicity(tests, find_candidates(terms, layout))
            by_term[k] = dict(zip(terms, tests.T, strict=True))
        if set(selected) != set(get_equation(fit).monomials):
            # The intercept absorbs the mean of every term that two models do not share.
            by_term[k].pop(INTERCEPT, None)
        if get_variables:
            slopes = np.pad(equation.coefficients, (int(layout.intercept), len(controls)))
            by_variable[k] = _test_variables(regression, [*terms, *controls], slopes, get_variables)
    variable_fields = _stack_tests(by_variable) if get_variables else ()
    return Inference("split", *_stack_tests(by_term), *variable_fields), failure_count


def _find_aliased_terms(dataset: Dataset, terms: list[Monomial], layout: Layout) -> set[Monomial]:
    """Return the columns that are not estimable, which a half could select and test all the same.

    With more columns than distinct rows, only those that the columns of `terms` span are examined.
    """
    x, columns = dataset.x, np.arange(dataset.matrix.shape[1])
    if len(columns) >= dataset.settings.max():
        used = np.union1d(get_monomial_columns(terms), layout.kept_columns).astype(np.intp)
        ranges = np.ptp(x, axis=0)
        x = (x - x.mean(axis=0) * layout.intercept) / np.where(ranges, ranges, 1)
        basis = orth(x[:, used]) if len(used) else x[:, used]
        distances = np.abs(x - basis @ (basis.T @ x)).max(axis=0)
        columns = np.flatnonzero(distances < np.sqrt(RANK_TOLERANCE))
    if not len(columns):
        return set()
    space = compute_column_space(dataset.x[:, columns], layout.intercept)
    return {(Factor(j),) for j in columns[~space.is_estimable[int(layout.intercept) :]].tolist()}


def _select_confounders(dataset: Dataset, layout: Layout) -> list[Monomial]:
    """Return the columns that predict a treatment, strongest first, without seeing the response.

    A kept term absorbs their effect on the response, so no half would select them.
    """
    if layout.kept.all() or not len(treatments := find_treatments(layout)):
        return []
    family = Gaussian()
    dataset = merge_observations(replace(dataset, y=0 * dataset.y, offset=None), family)
    null = require_regression(dataset.with_predictors(dataset.x[:, :0]), family, True)
    pool, kept = ControlPool.from_regression(null, dataset.x, layout.intercept), layout.kept_columns
    candidates = np.setdiff1d(np.arange(dataset.matrix.shape[1]), kept)
    controls = pool.select_controls(treatments, np.setdiff1d(kept, treatments), candidates)
    return [(Factor(column),) for column in controls.selected]


def _find_substitutes(
    train: Dataset, fit: Fit, shortlist: Sequence[Monomial], layout: Layout
) -> list[Monomial]:
    """Return the terms that would have fitted `train` about as well as a selected one.

    A half can select a correlate of the true term. Tested alone, it would inherit the true term's
    significance, so its substitutes join the regression as controls.
    """
    selected, train = get_equation(fit).monomials, train.merge_replicates()[0]
    others = [term for term in shortlist if term not in selected]
    if not (others and selected):
        return []
    # With groups, rows that agree on these few terms would be merged, and lose the others' values.
    reduced = replace(train.with_predictors(build_basis(selected, train.x)), groups=None)
    if (regression := fit_regression(reduced, fit.family, layout.intercept)) is None:
        return []
    with np.errstate(all="ignore"):
        swaps = regression.compute_swaps(build_basis(others, train.x))
    costs, shared = (values[int(layout.intercept) :] for values in swaps)
    # An exact equivalent, such as another power of a two-valued column, is the same hypothesis.
    is_similar = (shared > MIN_SHARED_VARIANCE) & (shared < 1 - RANK_TOLERANCE)
    costs = np.where(is_similar & (costs < DECISIVE_Z_SCORE**2), costs, np.inf)
    best = np.argsort(costs, axis=1, kind="stable")[:, :_MAX_SUBSTITUTES]
    indices = best.T[np.isfinite(np.take_along_axis(costs, best, axis=1)).T]
    return [others[j] for j in dict.fromkeys(indices.tolist())]


def _test_variables(
    regression: Regression, terms: Sequence[Monomial], slopes: Floats, get_variables: VariableLookup
) -> dict:
    """Test that all of a variable's terms are zero, against the `slopes` of the other half.

    That one alternative leaves one degree of freedom, which a robust variance handles far better
    than a joint test of nearly collinear terms.
    """
    members: dict[str, list[int]] = {}
    for j in np.flatnonzero(np.isfinite(regression.coefficients)).tolist():
        for name in dict.fromkeys(v for factor in terms[j] for v in get_variables(factor.column)):
            members.setdefault(name, []).append(j)
    members = {name: own for name, own in members.items() if slopes[own].any()}
    contrasts = np.zeros((len(terms), len(members)))
    for contrast, own in zip(contrasts.T, members.values(), strict=True):
        influence = regression.influence[:, own]
        size = np.linalg.norm(influence, axis=0)
        correlation = (influence / size).T @ (influence / size)
        contrast[own] = np.linalg.lstsq(correlation, slopes[own] / size, rcond=None)[0] / size
    tests = add_multiplicity(regression.compute_tests(contrasts), np.full(len(members), True))
    return dict(zip(members, tests.T, strict=True))


def _stack_tests(splits: Sequence[dict]) -> tuple[tuple, Tests]:
    names = tuple(dict.fromkeys(name for tests in splits for name in tests))
    untested = np.full(len(fields(Tests)) - 1, np.nan)
    figures = [[tests.get(name, untested) for tests in splits] for name in names]
    return names, Tests(*np.reshape(figures, (len(names), len(splits), len(untested))).T)
