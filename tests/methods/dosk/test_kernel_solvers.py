from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime, minimize
from scipy.special import expit
from scipy.stats import spearmanr

from sporestats.core.families import Binomial, Gamma, Gaussian, Huber, Poisson
from sporestats.core.kernels import KERNELS
from sporestats.methods.dosk import coefficients, convex
from sporestats.methods.dosk.coefficients import CoefficientProblem
from sporestats.methods.dosk.data import Hyperparameters, KernelData, PureError
from sporestats.methods.dosk.descent import minimize_objective
from sporestats.methods.dosk.evidence import Evidence
from sporestats.methods.dosk.objective import Objective, Penalties
from sporestats.methods.dosk.sketches import SKETCHES, Basis, compute_leverage_scores, draw_basis
from tests.methods.dosk.simulation import draw_response

GAUSSIAN, BINOMIAL = Gaussian(), Binomial()
LIKELIHOODS = [GAUSSIAN, BINOMIAL, Poisson(), Gamma()]
WEIGHTS = np.array([0.9, 0.5, 0.3])
all_families = pytest.mark.parametrize(
    "family", [*LIKELIHOODS, Huber(threshold=0.3)], ids=lambda f: f.name
)
all_kernels = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def simulate_data(family=GAUSSIAN, n=40, seed=0, intercept=True):
    """Three terms, of which the last has two inputs and no effect, and unequal row weights."""
    rng = np.random.default_rng(seed)
    x, v = rng.normal(size=(n, 4)), rng.uniform(0.5, 1.5, n)
    mean = 1 + 2 * np.sin(1.5 * x[:, 0]) + x[:, 1]
    y = draw_response(family.name, mean, rng)
    terms, kept = np.array([0, 1, 2, 2]), np.zeros(3, bool)
    return KernelData(x, y, v / v.mean(), terms, kept, family, intercept)


def build_objective(data, kernel, *penalties, basis=None):
    return Objective(data, kernel, 0.5, Penalties(*penalties), basis or Basis(np.arange(len(data))))


def compute_matrix(data, parameters):
    return parameters.kernel.compute_matrix(
        parameters.scale_inputs(data), parameters.scale_inputs(data)
    )


def compute_central_differences(function, at, step):
    return (approx_fprime(at, function, step) + approx_fprime(at, function, -step)) / 2


@all_kernels
def test_without_l1_penalties_it_is_kernel_ridge_with_an_intercept(kernel):
    data = simulate_data()
    point = build_objective(data, kernel, 0, 0, 0.01).solve_coefficients(WEIGHTS)
    covariance = compute_matrix(data, point.problem.parameters) + np.diag(0.4 / data.weights)
    bordered = np.block([[covariance, np.ones((40, 1))], [np.ones(40), 0]])
    expected = np.linalg.solve(bordered, np.append(data.y, 0))
    np.testing.assert_allclose([*point.alpha, point.solution.coefficients[0]], expected, atol=1e-8)


def test_evidence_is_the_restricted_likelihood_of_replicates_in_clusters():
    merged, rows = simulate_data(), np.arange(40).repeat(3)
    deviations = np.random.default_rng(1).normal(0, 0.2, (40, 3))
    deviations = (deviations - deviations.mean(axis=1, keepdims=True)).ravel()
    y, weights, groups = merged.y[rows] + deviations, merged.weights[rows] / 3, np.arange(40) // 4
    pure_error = PureError(weights @ deviations**2 / 80, 2.0)
    evidence = Evidence([replace(merged, clusters=groups[:, None], pure_error=pure_error)])
    contrasts, differences = np.linalg.svd(np.ones((1, 120)))[2][1:], []
    for index, kernel in enumerate(KERNELS.values(), start=1):
        parameters = Hyperparameters(kernel, WEIGHTS / index, 0.1 * 2**index, np.array([index]))
        noise = np.diag(1 / weights) + index * np.equal.outer(groups[rows], groups[rows])
        covariance = compute_matrix(merged, parameters)[rows][:, rows] + parameters.ridge * noise
        covariance, z = contrasts @ covariance @ contrasts.T, contrasts @ y
        expected = np.linalg.slogdet(covariance)[1] + 119 * np.log(
            z @ np.linalg.solve(covariance, z)
        )
        differences.append(2 * evidence.compute_posterior(parameters).loss - expected)
    assert np.ptp(differences) < 1e-8


def test_binomial_evidence_is_laplaces_integral_over_the_coefficients():
    data = simulate_data(BINOMIAL)

    def compute_laplace(parameters):
        design = np.column_stack([np.ones(40), parameters.scale_inputs(data)])
        prior = np.diag([0, *[parameters.ridge] * 4])
        mode = minimize(
            lambda b: (
                (
                    data.weights @ BINOMIAL.compute_deviance(data.y, expit(design @ b))
                    + b @ prior @ b
                )
                / 2
            ),
            np.zeros(5),
        )
        mean = expit(design @ mode.x)
        curvature = design.T * (data.weights * mean * (1 - mean)) @ design + prior
        return mode.fun + np.linalg.slogdet(curvature)[1] / 2 - 2 * np.log(parameters.ridge)

    for ridge in 0.1, 5:
        parameters = Hyperparameters(KERNELS["linear"], WEIGHTS, ridge)
        evidence = Evidence([data])
        loss = evidence.compute_posterior(
            parameters, previous=evidence.compute_posterior(parameters)
        ).loss
        assert loss == pytest.approx(compute_laplace(parameters), abs=1e-3)


@all_kernels
@pytest.mark.parametrize("family", LIKELIHOODS, ids=lambda family: family.name)
@pytest.mark.parametrize("intercept", [True, False])
def test_evidence_gradient_matches_finite_differences(kernel, family, intercept, monkeypatch):
    monkeypatch.setattr("sporestats.methods.dosk.evidence.FINE_TOLERANCE", 1e-6)
    clusters = np.column_stack([np.arange(60) // 5, np.arange(60)])
    data = replace(simulate_data(family, 60, intercept=intercept), clusters=clusters)
    evidence = Evidence([data.select_rows(np.arange(25)), data.select_rows(np.arange(25, 60))])

    def compute_posterior(values):
        parameters = Hyperparameters(kernel, values[:3], np.exp(-values[3]), np.exp(values[4:]))
        return evidence.compute_posterior(parameters)

    at = np.append(WEIGHTS / 4, [0.5, -2, -3])
    expected = compute_central_differences(lambda values: compute_posterior(values).loss, at, 1e-5)
    gradient = compute_posterior(at).support_derivatives.gradient
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-4)


@all_kernels
@all_families
@pytest.mark.parametrize("sketch, row_penalty", [(None, 0), (None, 0.01), ("gaussian", 0)])
def test_objectives_gradient_matches_finite_differences(kernel, family, sketch, row_penalty):
    data = simulate_data(family)
    basis = sketch and draw_basis(sketch, data, None, 10, np.random.default_rng(0))
    objective = build_objective(data, kernel, row_penalty, 0.05, 0.02, basis=basis)
    expected = compute_central_differences(
        lambda w: objective.solve_coefficients(w).value, WEIGHTS, 1e-5
    )
    np.testing.assert_allclose(objective.solve_coefficients(WEIGHTS).gradient, expected, atol=1e-4)


@all_families
@pytest.mark.parametrize("intercept", [True, False])
def test_row_step_matches_cvxpy_and_has_the_same_zeros(family, intercept):
    data = simulate_data(family, intercept=intercept)
    objective = build_objective(data, KERNELS["laplacian"], 0.02, 0.1, 0.005)
    actual, expected = (
        objective.solve_coefficients(WEIGHTS),
        convex.solve_row_step(objective, WEIGHTS),
    )
    assert actual.value == pytest.approx(
        convex.build_row_problem(objective, WEIGHTS).solve(), rel=1e-5
    )
    np.testing.assert_allclose(actual.alpha, expected.alpha, atol=1e-3)
    # Huber's loss has no curvature beyond its threshold, which leaves one zero barely determined.
    mismatch_count = np.count_nonzero((actual.alpha == 0) != (expected.alpha == 0))
    assert mismatch_count <= isinstance(family, Huber)
    assert 0 < np.count_nonzero(actual.alpha) < 30


@pytest.mark.parametrize(
    "name, family", [*((name, GAUSSIAN) for name in KERNELS), ("laplacian", BINOMIAL)]
)
def test_fast_solver_ends_no_higher_than_cvxpys_alternation(name, family):
    objective = build_objective(simulate_data(family, 30), KERNELS[name], 0.01, 0.05, 0.02)
    fast, slow = minimize_objective(objective, WEIGHTS), convex.alternate_steps(objective, WEIGHTS)
    assert fast.history[0] == pytest.approx(slow.history[0], rel=1e-6)
    assert fast.point.value <= slow.point.value + 1e-8 < slow.history[0]
    assert fast.status and fast.point.stationarity < 1e-3
    assert (np.diff(fast.history) <= 0).all() and (np.diff(slow.history) <= 0).all()


@pytest.mark.parametrize("name", ["gaussian", "matern", "laplacian"])
def test_descent_adds_a_relevant_term_and_drops_an_irrelevant_one(name):
    objective = build_objective(simulate_data(n=80), KERNELS[name], 0.005, 0.2, 0.002)
    weights = minimize_objective(objective, np.array([1.0, 0.0, 0.5])).point.weights
    assert weights[1] > 0 and weights[2] == 0


@pytest.mark.parametrize("name", SKETCHES)
@all_families
def test_sketch_at_full_size_equals_the_exact_fit(name, family):
    data, parameters = simulate_data(family), Hyperparameters(KERNELS["laplacian"], WEIGHTS, 0.3)
    basis = draw_basis(name, data, parameters, 40, np.random.default_rng(0))
    # The identity as a mixing matrix keeps the sampled rows away from the exact formula.
    mixing = np.eye(40) if basis.mixing is None else basis.mixing
    sketched = CoefficientProblem(data, parameters, replace(basis, mixing=mixing)).solve(0)[0]
    exact = CoefficientProblem(data, parameters, Basis(np.arange(40))).solve(0)[0]
    np.testing.assert_allclose(sketched.linear, exact.linear, atol=1e-6)


@pytest.mark.parametrize("name", SKETCHES)
def test_sketch_is_kernel_ridge_on_its_low_rank_kernel(name, monkeypatch):
    monkeypatch.setattr(coefficients, "_MAX_STORED_VALUES", 0)
    data, parameters = simulate_data(n=2100), Hyperparameters(KERNELS["matern"], WEIGHTS, 0.3)
    basis = draw_basis(name, data, parameters, 12, np.random.default_rng(0))
    assert len(basis) == 12
    sketch = np.zeros((2100, 12))
    sketch[basis.rows] = np.eye(12) if basis.mixing is None else basis.mixing
    columns = compute_matrix(data, parameters) @ sketch
    design = np.column_stack([np.ones(2100), columns])
    normal = design.T * data.weights @ design + np.pad(0.3 * sketch.T @ columns, (1, 0))
    expected = design @ np.linalg.solve(normal, design.T @ (data.weights * data.y))
    np.testing.assert_allclose(
        CoefficientProblem(data, parameters, basis).solve(0)[0].linear, expected, atol=1e-6
    )


@pytest.mark.parametrize("rank", [None, 15])
def test_approximate_leverage_scores_track_the_exact_ones(rank):
    data, parameters = simulate_data(n=300), Hyperparameters(KERNELS["gaussian"], WEIGHTS / 4, 0.5)
    roots = np.sqrt(data.weights)
    values, vectors = np.linalg.eigh(roots[:, None] * compute_matrix(data, parameters) * roots)
    exact = (vectors[:, -15:] ** 2).sum(axis=1) if rank else vectors**2 @ (values / (values + 0.5))
    pilot = draw_basis("pivoted", data, parameters, 80, np.random.default_rng(0))
    scores = compute_leverage_scores(data, parameters, pilot, rank)
    assert spearmanr(scores, exact)[0] > 0.99
    assert (scores / exact).min() > 0.8 and (scores / exact).max() < 1.5


def test_adaptive_selection_draws_evenly_from_a_skewed_response():
    data = replace(simulate_data(n=500), y=np.r_[np.zeros(490), np.ones(10)])
    chosen = draw_basis("adaptive", data, None, 20, np.random.default_rng(0)).rows
    assert data.y[chosen].sum() == 10


def test_pivoted_cholesky_stops_at_the_kernels_rank():
    parameters = Hyperparameters(KERNELS["linear"], WEIGHTS, 0.1)
    assert (
        len(draw_basis("pivoted", simulate_data(), parameters, 30, np.random.default_rng(0))) == 4
    )
