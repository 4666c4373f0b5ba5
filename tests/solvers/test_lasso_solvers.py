"""The slopes lasso solvers against cvxpy, and against their own certificates on hard problems."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import sparse

from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Binomial, Gamma, Gaussian, Huber, Poisson
from sporestats.core.folds import Folds
from sporestats.core.layout import Layout
from sporestats.core.matrix import ALL
from sporestats.core.procedure import Status
from sporestats.methods.lasso.objective import Objective
from sporestats.methods.lasso.procedure import LassoProcedure
from sporestats.solvers.lasso import columns
from sporestats.solvers.lasso.column_problem import ColumnProblem
from sporestats.solvers.lasso.cvxpy_problem import CvxpyLassoProblem
from sporestats.solvers.lasso.fisher_scoring import Solutions
from sporestats.solvers.lasso.gram import solve_gram_path
from sporestats.solvers.lasso.problem import Fold, LassoSpecification, Penalty, build_problem
from sporestats.solvers.lasso.ridge import fit_ridge
from tests.benchmarks.lasso_gap import compute_max_gap

FAMILIES = {f.name: f for f in (Gaussian(), Binomial(), Poisson(), Gamma(), Huber(threshold=0.7))}


@dataclass(frozen=True)
class SparseMatrix:
    """A second implementation of `Matrix`, which has no dense array to bypass the protocol with."""

    stored: sparse.csc_array

    @property
    def shape(self):
        return self.stored.shape

    def select_rows(self, rows):
        return SparseMatrix(self.stored[rows])

    def extract_dense_columns(self, columns=ALL, rows=ALL):
        return self.stored[:, columns][rows].toarray()

    def multiply_coefficients(self, coefficients):
        return self.stored @ coefficients

    def multiply_transpose(self, values):
        return values @ self.stored

    def compute_gram(self, origin, extra, weights, rows=None):
        weights = np.ones(len(extra)) if weights is None else weights
        rows = ALL if rows is None else rows
        augmented = sparse.hstack([self.stored, np.column_stack([extra, np.ones(len(extra))])])
        augmented = augmented.tocsr()[rows]
        shift = np.eye(len(origin) + 2)
        shift[-1, :-2] = -origin
        return shift.T @ (augmented.T @ (augmented * weights[rows, None])) @ shift

    def compute_column_moments(self, origin, weights):
        sums, total = weights @ self.stored, weights.sum()
        return sums - total * origin, weights @ self.stored**2 - (
            2 * sums - total * origin
        ) * origin


def make_dataset(seed, n, p, family="gaussian", order="C"):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    mean = FAMILIES[family].predict_response(x[:, :4] @ [1, -1, 0.5, 0.3])
    y = {"binomial": lambda m: rng.binomial(1, m), "poisson": rng.poisson, "gamma": rng.exponential}
    y = y.get(family, rng.normal)
    x = np.asarray(x * 10 ** rng.uniform(-1, 1, p) + 5, order=order)
    return Dataset.from_arrays(
        x, y(mean).astype(float), rng.random(n) + 0.1, rng.normal(size=n) / 3
    )


def build_grid(problem, penalty, count=20, share=1e-2):
    return penalty.compute_max_alpha(problem.compute_null_gradient(penalty)) * np.geomspace(
        1, share, count
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(80, 12), (25, 312)])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("variant", range(2))
def test_matches_cvxpy(family, shape, grouped, variant):
    (n, p), is_default = shape, variant == 0
    dataset = make_dataset(n + variant, n, p, family, "CF"[variant])
    sizes = np.tile([3, 1, 2], p // 6) if grouped else None
    factors = np.resize([1, 2, 1, np.inf, 1, 0.5], len(sizes) if grouped else p)
    factors[1] = 2 if is_default else 0
    specification = LassoSpecification(is_default, is_default, sizes, FAMILIES[family])
    penalty, problem = (
        Penalty(factors, 1.0 if is_default else 0.6, sizes),
        build_problem(dataset, specification),
    )
    alphas = build_grid(problem, penalty)
    actual, reference = (
        problem.solve_path(alphas, penalty),
        CvxpyLassoProblem(dataset, specification, penalty).solve_path(alphas[[12]]),
    )
    assert actual.converged and actual.gaps.max() < 1e-9
    assert actual.objectives[12] == pytest.approx(reference.objectives[0], rel=1e-9)
    slopes, reference_slopes = (
        actual.expand_columns(actual.slopes[12], p),
        reference.expand_columns(reference.slopes[0], p),
    )
    np.testing.assert_allclose(slopes, reference_slopes, atol=1e-5)
    np.testing.assert_array_equal(slopes == 0, reference_slopes == 0)


def make_ill_conditioned_columns(kind, n, p, rng):
    if kind == "copies":
        return np.tile(rng.normal(size=(n, p)), 2)[:, p // 2 :][:, :p].repeat(2, axis=1)[:, :p]
    if kind == "flags":
        return (rng.random((n, p)) < 0.3).astype(float)
    if kind == "powers":
        return rng.random((n, 1)) ** np.arange(1, p + 1)
    if kind == "bumps":
        return np.exp(-10 * (rng.random((n, 1)) - rng.random(p)) ** 2)
    return rng.normal(size=(n, p)) + 10 * rng.normal(size=(n, 1))


@pytest.mark.parametrize("kind", ["copies", "flags", "powers", "bumps", "correlated"])
@pytest.mark.parametrize("size", [1, 2])
def test_ill_conditioned_problems_are_solved(kind, size):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        n, p = rng.integers(3, 60), 2 * rng.integers(2, 40)
        x = make_ill_conditioned_columns(kind, n, p, rng)
        y = x[:, :3].sum(axis=1) + rng.normal(size=n) * (seed % 2)
        x, y = x - x.mean(axis=0), y - y.mean()
        penalty = Penalty(np.ones(p // size), 1.0, np.full(p // size, size))
        alphas = penalty.compute_max_alpha(y @ x / n) * np.geomspace(1, 1e-3, [2, 30][seed % 3 > 0])
        start = rng.normal(size=p) * x.any(axis=0) if seed % 4 == 0 else None
        path = solve_gram_path(x.T @ x / n, y @ x / n, alphas, penalty, start=start)
        assert path.converged
        assert compute_max_gap(x, y, alphas, path.coefficients, size=size) < 1e-9


def test_matches_the_best_of_all_sign_patterns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 5)) + 2 * rng.normal(size=(12, 1))
    gram, moment, alpha = x.T @ x, rng.normal(size=12) @ x, 0.8
    candidates = []
    for signs in map(np.array, itertools.product([-1, 0, 1], repeat=5)):
        b, on = np.zeros(5), signs != 0
        b[on] = np.linalg.solve(gram[np.ix_(on, on)], (moment - alpha * signs)[on])
        candidates.append(b)
    best = min(candidates, key=lambda b: b @ gram @ b / 2 - moment @ b + alpha * np.abs(b).sum())
    actual = solve_gram_path(gram, moment, [alpha], Penalty(np.ones(5))).coefficients[0]
    np.testing.assert_allclose(actual, best, rtol=1e-10, atol=0)


def test_the_reported_gap_bounds_an_independent_one():
    dataset = make_dataset(0, 50, 6)
    x, y = (
        (dataset.x - dataset.x.mean(axis=0)) / dataset.x.std(axis=0),
        dataset.y - dataset.y.mean(),
    )
    problem, alphas = (
        ColumnProblem(Dataset.from_arrays(x, y), LassoSpecification()),
        np.array([0.1]),
    )
    suboptimal = np.array([[0.5, -0.5, 0, 0.2, 0, 0]])
    gradients = (y - suboptimal @ x.T) @ x / 50
    solved = Solutions(suboptimal, np.zeros(1), gradients, suboptimal @ x.T, Status.CONVERGED)
    gap = problem.build_path(alphas, np.arange(6), Penalty(np.ones(6)), solved, True).gaps[0]
    independent_gap = compute_max_gap(x, y, alphas, suboptimal)
    assert 0.01 < independent_gap <= gap <= 2 * independent_gap


@pytest.mark.parametrize("shape", [(40, 30), (20, 400)])
def test_a_path_stops_at_the_largest_support(shape):
    problem, penalty = (
        build_problem(make_dataset(1, *shape), LassoSpecification()),
        Penalty(np.ones(shape[1])),
    )
    path = problem.solve_path(build_grid(problem, penalty, 60), penalty, max_support=5)
    sizes = np.count_nonzero(path.slopes, axis=1)
    assert sizes[:-1].max() <= 5 < sizes[-1]


@pytest.mark.parametrize("l1_weight", [0.0, 0.01])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_wide_ridge_matches_cvxpy(l1_weight, grouped, family):
    dataset, sizes = make_dataset(2, 15, 420, family), np.tile([2, 1], 140) if grouped else None
    factors = np.resize([1.0, 2.0], 280 if grouped else 420)
    factors[[1, 4]] = 0, np.inf
    specification = LassoSpecification(sizes=sizes, family=FAMILIES[family])
    penalty, alphas = Penalty(factors, l1_weight, sizes), np.array([3.0, 1.0, 0.3])
    actual = build_problem(dataset, specification).solve_path(alphas, penalty)
    reference = CvxpyLassoProblem(dataset, specification, penalty).solve_path(alphas[-1:])
    assert actual.converged and actual.gaps.max() < 1e-9
    assert np.count_nonzero(actual.slopes[-1]) > 100
    assert actual.objectives[-1] == pytest.approx(reference.objectives[0], rel=1e-8)


def test_a_large_elastic_net_meets_its_optimality_conditions():
    dataset = make_dataset(3, 500, 420)
    problem, penalty = build_problem(dataset, LassoSpecification()), Penalty(np.ones(420), 0.1)
    b = problem.solve_path(np.array([0.1, 0.01]), penalty).coefficients[-1]
    gradient = problem.moment - problem.gram @ b - 0.009 * b
    np.testing.assert_allclose(gradient[b != 0], 0.001 * np.sign(b[b != 0]), atol=1e-10)
    assert np.abs(gradient[b == 0]).max() <= 0.001


@pytest.mark.parametrize("shape", [(60, 8), (30, 320), (400, 310)])
@pytest.mark.parametrize("anomaly", [None, "outlier", "rare"])
def test_a_fold_is_a_fit_to_its_own_rows(shape, anomaly):
    dataset, (n, p) = make_dataset(4, *shape), shape
    test, train = np.arange(n // 5), np.arange(n // 5, n)
    if anomaly == "outlier":
        dataset.x[1, 0] = 1e9
    if anomaly == "rare":
        dataset.x[:, 0] = 0.1 + (np.arange(n) == 2)
    penalty, alphas = Penalty(np.ones(p)), np.array([0.3, 0.1])
    fold = Fold(build_problem(dataset, LassoSpecification()), dataset, Split(train, test))
    actual, separate = (
        fold.problem.solve_path(alphas, penalty),
        build_problem(dataset.select_rows(train), LassoSpecification()),
    )
    expected = separate.solve_path(alphas, penalty)
    slopes = expected.expand_columns(expected.slopes, p)
    np.testing.assert_allclose(
        actual.expand_columns(actual.slopes, p), slopes, rtol=1e-7, atol=1e-12
    )
    errors = (dataset.y - dataset.offset - slopes @ dataset.x.T - expected.intercepts[:, None])[
        :, test
    ]
    squares = np.average(errors**2, axis=1, weights=dataset.weights[test])
    np.testing.assert_allclose(fold.score_path(actual), squares, rtol=1e-6)


@pytest.mark.parametrize("rows", [None, np.arange(10, 90)])
def test_scoring_without_a_copy_gives_the_same_solution(monkeypatch, rows):
    sizes = np.array([2, 1, 3])
    dataset, specification = (
        make_dataset(5, 90, 6, "poisson"),
        LassoSpecification(sizes=sizes, family=Poisson()),
    )
    penalty, alphas = Penalty(np.ones(3), 1.0, sizes), np.array([0.1, 0.01])
    copied = ColumnProblem(dataset, specification, rows).solve_path(alphas, penalty)
    monkeypatch.setattr(columns, "_MAX_COPY_BYTES", 100)
    problem = ColumnProblem(dataset, specification, rows)
    assert isinstance(problem.columns.build_design(np.arange(6)), columns.StandardizedMatrixView)
    np.testing.assert_allclose(problem.solve_path(alphas, penalty).slopes, copied.slopes, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-60, 1.0, 1e60])
def test_wide_data_of_any_scale_are_screened_exactly(scale):
    dataset = make_dataset(6, 20, 600)
    x, y = (dataset.x - dataset.x.mean(axis=0)) / dataset.x.std(axis=0), dataset.y
    problem, penalty = (
        build_problem(Dataset.from_arrays((x + 100) * scale, y), LassoSpecification()),
        Penalty(np.ones(600)),
    )
    alphas = build_grid(problem, penalty, 50, 1e-4)
    path = problem.solve_path(alphas, penalty)
    assert compute_max_gap(x, y, alphas, path.expand_columns(path.slopes, 600) * scale) < 1e-9


@pytest.mark.parametrize("shape", [(60, 8), (20, 400)])
def test_the_adaptive_weights_come_from_a_ridge_solution(shape):
    dataset = make_dataset(7, *shape)
    x, y = (
        (dataset.x - dataset.x.mean(axis=0)) / dataset.x.std(axis=0),
        dataset.y - dataset.y.mean(),
    )
    b = fit_ridge(
        build_problem(Dataset.from_arrays(dataset.x, dataset.y), LassoSpecification()),
        np.arange(shape[1]),
    )
    ridges = (y - x @ b) @ x / b
    assert ridges.min() > 0 and ridges.max() == pytest.approx(ridges.min(), rel=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "huber"])
@pytest.mark.parametrize("p", [12, 540])
@pytest.mark.parametrize("variant", ["plain", "blocks", "adaptive", "cvxpy"])
def test_the_procedure_reads_data_only_through_the_matrix_protocol(family, p, variant, monkeypatch):
    dense = make_dataset(8, 50, p, family)
    dense.x[:, 4:] *= np.random.default_rng(0).random((50, p - 4)) < 0.5
    dataset = replace(dense, matrix=SparseMatrix(sparse.csc_array(dense.x)))
    sizes = np.tile([1, 1, 2], p // 4) if variant == "blocks" else None
    factors = np.append(0.0, np.ones((p if sizes is None else len(sizes)) - 1))
    specification = LassoSpecification(sizes=sizes, family=FAMILIES[family])
    procedure = LassoProcedure(
        Layout.from_names([f"x{j}" for j in range(p)]),
        Objective(specification, factors, adaptive=variant == "adaptive"),
        Folds(count=3),
        use_cvxpy=variant == "cvxpy" and p < 50,
    )
    expected = procedure(dense)
    monkeypatch.delattr(Dataset, "x")
    actual = procedure(dataset)
    np.testing.assert_allclose(actual.tuning["score"], expected.tuning["score"], rtol=1e-3)
    np.testing.assert_allclose(actual.predict(dataset), expected.predict(dense), atol=1e-6)


def test_numerically_dependent_columns_do_not_diverge():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(40, 6)), rng.normal(size=40)
        x = np.column_stack([x, x @ rng.normal(size=(6, 3)) + 1e-8 * rng.normal(size=(40, 3))])
        alphas = np.geomspace(1, 1e-14, 100)
        path = solve_gram_path(x.T @ x / 40, y @ x / 40, alphas, Penalty(np.ones(9)))
        assert np.linalg.norm(y - x @ path.coefficients[-1]) < np.linalg.norm(y)


def test_the_solver_compiles_where_no_cache_can_be_written(monkeypatch):
    from sporestats.solvers.cholesky import compile_cached

    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert compile_cached(lambda value: value + 1)(1) == 2
