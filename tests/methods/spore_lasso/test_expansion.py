from itertools import combinations_with_replacement

import numpy as np
import pytest

from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.methods.spore_lasso.expansion import TermMatrix, count_terms, expand_factors
from sporestats.solvers.polynomial.factors import Factors, TermOptions


def build_mixed_factors(degree, transforms, n=60):
    """Two numbers, a three-valued one, a flag, and a categorical term of three levels."""
    rng = np.random.default_rng(0)
    levels = rng.integers(4, size=n)[:, None] == np.arange(1, 4)
    numbers = rng.uniform(1, 9, n), rng.normal(size=n), rng.integers(1, 4, n), rng.integers(0, 2, n)
    dataset = Dataset.from_arrays(
        np.column_stack([*numbers, levels]), rng.normal(size=n), rng.uniform(1, 3, n)
    )
    terms, is_factor = np.array([0, 1, 2, 3, 4, 4, 4]), np.arange(5) == 4
    layout = Layout(list("abcdefg"), list("abcdz"), terms, is_factor, np.zeros(5, dtype=bool))
    return dataset, Factors.from_dataset(
        dataset, layout, TermOptions.from_options(degree, transforms, dataset.x)
    )


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
@pytest.mark.parametrize("transforms", [None, "auto", ["reciprocal"]])
def test_count_and_list_agree_with_brute_force(degree, transforms):
    _, factors = build_mixed_factors(degree, transforms)
    products = np.array(list(combinations_with_replacement(range(len(factors)), degree)))
    expected = products[factors.are_admissible(products)]
    indices = np.arange(1, len(factors))
    assert sorted(expand_factors(factors, indices).tolist()) == sorted(expected.tolist())
    by_degree = np.bincount(np.count_nonzero(expected, axis=1), minlength=degree + 1)[1:]
    assert count_terms(factors, indices).tolist() == by_degree.tolist()


def test_terms_of_full_degree_alone_keep_every_factor():
    dataset, factors = build_mixed_factors(3, None)
    a, b = (np.flatnonzero(factors.column == column)[0] for column in (0, 1))
    low, high = sorted([a, b])
    values = factors.compute_values(dataset.x)
    found = factors.evaluate_products(np.array([[low, low, high]]), dataset.x)
    np.testing.assert_allclose(found[0], values[low] ** 2 * values[high])


def test_no_factors_make_no_terms():
    _, factors = build_mixed_factors(3, None)
    none = np.zeros(0, dtype=np.intp)
    assert expand_factors(factors, none).shape == (0, 3)
    assert count_terms(factors, none).sum() == 0


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n", [30, 900])
def test_matrix_holds_weighted_correlations(n, intercept, monkeypatch):
    monkeypatch.setattr("sporestats.core.arrays.BLOCK_VALUE_COUNT", 1)
    dataset, factors = build_mixed_factors(3, None, n)
    products = expand_factors(factors, np.arange(1, len(factors)))
    matrix = TermMatrix.from_products(factors, products, dataset, intercept)
    assert (matrix.gram is None) == (n < len(products))

    share = dataset.weights / dataset.weights.sum()
    values = np.vstack([factors.evaluate_products(products, dataset.x), dataset.y])
    values -= intercept * (values @ share)[:, None]
    moments = (values * share) @ values.T
    spread = np.sqrt(np.where(moments.diagonal() > 0, moments.diagonal(), np.inf))[:-1]
    gram = moments[:-1, :-1] / np.outer(spread, spread)
    subset = np.array([7, 2, 20])
    np.testing.assert_allclose(matrix.compute_gram_rows(subset), gram[subset], atol=1e-12)
    np.testing.assert_allclose(
        matrix.select_terms(subset).gram, gram[np.ix_(subset, subset)], atol=1e-12
    )
    np.testing.assert_allclose(matrix.moment, moments[-1, :-1] / spread, atol=1e-12)
    assert matrix.total == pytest.approx(moments[-1, -1])
