import numpy as np
import pytest

from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.core.terms import format_label
from sporestats.methods.stepwise.priors import AdditivePenalty
from sporestats.solvers.interactions import find_strongest_pairs
from sporestats.solvers.polynomial.candidates import Candidates, ResidualFit
from sporestats.solvers.polynomial.factors import Factors, TermOptions
from sporestats.solvers.subset import Pool, Subset

SIZES = np.array([1, 3, 1, 1, 2, 1, 3, 1])
STARTS = np.append(0, SIZES.cumsum())


def compute_rss(columns, y):
    design = np.column_stack([np.ones(len(y)), *columns])
    return np.sum((y - design @ np.linalg.lstsq(design, y, rcond=None)[0]) ** 2)


@pytest.mark.parametrize("seed", range(3))
def test_every_predicted_rss_equals_a_refit_along_a_random_walk(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(STARTS[-1], 40)) + rng.normal(size=40)
    x[3] = x[0] - 2 * x[1]
    y = x[:5].sum(axis=0) + rng.normal(size=40)
    fit = Subset.from_terms(
        Pool.from_rows(np.vstack([np.ones(40), x, y]), True, STARTS, range(len(SIZES)))
    )

    def refit(terms):
        return compute_rss([row for t in terms for row in x[STARTS[t] : STARTS[t + 1]]], y)

    for term in rng.integers(1, len(SIZES), size=25).tolist():
        fit = fit.drop(term) if term in fit.terms else fit.add(term)
        active = set(fit.terms)
        assert fit.rss == pytest.approx(refit(active))
        assert fit.rss - fit.compute_gains() == pytest.approx(
            [refit(active | {t}) for t in range(8)]
        )
        assert fit.rss + fit.compute_drop_costs() == pytest.approx(
            [refit(active - {t}) for t in fit.terms]
        )
        for old, row in zip(fit.terms, fit.compute_exchange_rss(), strict=True):
            for new in set(np.flatnonzero(SIZES == 1).tolist()) - active:
                assert row[new] == pytest.approx(
                    refit(active - {old} | {new}) if SIZES[old] == 1 else np.inf
                )


@pytest.fixture
def candidates():
    rng = np.random.default_rng(0)
    wide, few = rng.uniform(1, 2, 60), rng.integers(1, 4, 60)
    x = np.column_stack(
        [wide, rng.integers(2, size=60), few, 3 * wide, np.ones(60), rng.normal(size=60)]
    )
    dataset = Dataset.from_arrays(x, wide * few + rng.normal(size=60))
    layout = Layout.from_names(["a", "flag", "few", "copy", "one", "signed"])
    return Candidates(
        Factors.from_dataset(dataset, layout, TermOptions.from_options(3, "auto", x)), dataset, True
    )


def list_products(factors):
    products = np.unique(np.sort(np.indices((len(factors),) * 3).reshape(3, -1).T), axis=0)
    return products[factors.are_admissible(products)]


def test_only_distinct_terms_within_their_domains_are_admissible(candidates):
    factors, names = candidates.factors, ["a", "flag", "few", "copy", "one", "signed"]
    labels = {
        format_label(factors.to_monomial(product), names) for product in list_products(factors)
    }
    assert {"a:log(a)", "(1-flag):few^2", "a:1/few", "signed^3"} <= labels
    excluded = {"flag^2", "flag:(1-flag)", "few^3", "a:1/a", "sqrt(a)^2", "log(signed)", "one"}
    assert not labels & (excluded | {"copy", "log(copy)"})


def test_terms_scored_in_bulk_match_refits(candidates):
    factors, x, y = candidates.factors, candidates.dataset.x, candidates.dataset.y
    active = list_products(factors)[[0, 20, 90]]
    parents, others = np.array([[0, 0, 0], [0, 0, 2], [0, 1, 5]]), np.arange(1, len(factors))
    fit = ResidualFit.from_products(candidates, list(map(tuple, active)))
    gain, exchange = fit.score_moves(candidates, parents, others)
    products = factors.extend_products(np.repeat(parents, len(others), 0), np.tile(others, 3))
    active_values, new = (
        factors.evaluate_products(active, x),
        factors.evaluate_products(products, x),
    )
    assert fit.rss - gain == pytest.approx([compute_rss([*active_values, term], y) for term in new])
    assert fit.rss + exchange[0] == pytest.approx(
        [compute_rss([*active_values[1:], term], y) for term in new]
    )


def test_move_penalties_equal_the_penalty_of_the_resulting_set(candidates):
    products = list_products(candidates.factors)[::7]
    rng, terms = np.random.default_rng(0), [0, 3, 11, 25]
    prior = AdditivePenalty(rng.random(len(products)), rng.random(len(products) + 2))
    drops, others = prior.compute_move_penalties(terms)
    rests = [[t for t in terms if t != old] for old in terms]
    assert drops == pytest.approx([prior.compute_penalty(rest) for rest in rests])
    for rest, row in zip([*rests, terms], others, strict=True):
        assert row == pytest.approx(
            [prior.compute_penalty([t, *rest]) for t in range(len(products))]
        )


def test_pairs_are_found_across_column_blocks_and_far_from_zero():
    z = np.random.default_rng(0).normal(size=(300, 1200))
    pairs = find_strongest_pairs(1000 + z, z[:, 3] * z[:, 900] + z[:, 1100] ** 2, np.ones(300), 2)
    assert set(zip(pairs.first, pairs.second, strict=True)) == {(3, 900), (1100, 1100)}


def test_the_strongest_pairs_are_those_of_the_whole_matrix():
    rng = np.random.default_rng(1)
    x, residual = rng.normal(size=(80, 700)), rng.normal(size=80)
    z, r = (x - x.mean(axis=0)) / x.std(axis=0), (residual - residual.mean()) / residual.std()
    strength = np.triu((z.T * r @ z) ** 2 / 80)
    strength[np.diag_indices(700)] /= (z**4).mean(axis=0) - 1
    best = np.argsort(-strength, axis=None)[:15]
    pairs = find_strongest_pairs(x, residual, np.ones(80), 15)
    assert (pairs.first * 700 + pairs.second).tolist() == best.tolist()
    np.testing.assert_allclose(pairs.strength, strength.ravel()[best], rtol=1e-4)
