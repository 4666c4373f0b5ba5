import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, fractional_matrix_power

from sporestats.core.dataset import Dataset
from sporestats.core.families import Binomial, Gaussian, Huber, Poisson, Relative
from sporestats.diagnostics.regression import fit_regression


def run_tests(dataset, family):
    """Return the estimates, standard errors and degrees of freedom."""
    regression = fit_regression(dataset, family, True)
    assert regression.status
    return regression.compute_tests(np.eye(len(regression.coefficients)))[:3]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_errors_are_statsmodels_hc2(rng):
    x, weights = rng.normal(5, 2, size=(60, 4)), rng.lognormal(size=60)
    y = x[:, 0] + rng.normal(size=60) * x[:, 1] / np.sqrt(weights)
    estimate, std_err, _ = run_tests(Dataset.from_arrays(x, y, weights), Gaussian())
    root = np.sqrt(weights)
    reference = sm.OLS(root * y, root[:, None] * sm.add_constant(x)).fit(cov_type="HC2")
    assert_allclose(estimate, reference.params)
    assert_allclose(std_err, reference.bse)


def test_clustered_errors_and_degrees_of_freedom_follow_their_definitions(rng):
    groups = np.repeat(np.arange(24), rng.integers(1, 7, 24))
    x = rng.normal(size=(len(groups), 3)) + rng.normal(size=(24, 3))[groups]
    y = rng.normal(size=len(groups)) + rng.normal(size=24)[groups]
    estimate, std_err, dof = run_tests(Dataset.from_arrays(x, y, groups=groups), Gaussian())

    design = sm.add_constant(x)
    maker = np.eye(len(y)) - design @ np.linalg.pinv(design)
    members = groups == np.arange(24)[:, None]
    inflate = block_diag(*(fractional_matrix_power(maker[np.ix_(m, m)], -0.5) for m in members))
    left_out = [np.linalg.pinv(design[~m]) @ y[~m] for m in members]
    assert_allclose(std_err, np.linalg.norm(left_out - estimate, axis=0))
    for j, influence in enumerate(np.linalg.pinv(design)):
        by_cluster = (members * influence) @ inflate @ maker
        eigenvalues = np.linalg.eigvalsh(by_cluster @ by_cluster.T)
        assert dof[j] == pytest.approx(eigenvalues.sum() ** 2 / (eigenvalues**2).sum(), rel=0.1)


@pytest.mark.parametrize("link", ["identity", "log"])
@pytest.mark.filterwarnings("ignore:The Identity link")
def test_relative_loss_is_a_gamma_model(rng, link):
    x = rng.uniform(1, 3, size=(200, 2))
    y = (1 + x @ [2, 1]) * rng.gamma(50, 1 / 50, 200)
    family = sm.families.Gamma(getattr(sm.families.links, link.capitalize())())
    reference = sm.GLM(y, sm.add_constant(x), family).fit(cov_type="HC0")
    estimate, std_err, _ = run_tests(Dataset.from_arrays(x, y), Relative(link))
    assert_allclose((estimate - reference.params) / reference.bse, 0, atol=0.02)
    assert_allclose(std_err, reference.bse, rtol=0.03)


def test_poisson_with_an_offset_matches_statsmodels(rng):
    x, offset = rng.normal(size=(300, 2)), rng.normal(size=300)
    y = rng.poisson(np.exp(0.5 * x[:, 0] + offset)).astype(float)
    reference = sm.GLM(y, sm.add_constant(x), sm.families.Poisson(), offset=offset).fit()
    tests = run_tests(Dataset.from_arrays(x, y, offset=offset), Poisson())
    assert_allclose(tests[0], reference.params, atol=1e-4)


def test_separation_gives_firths_log_odds_ratio():
    x = np.repeat([0.0, 1.0], 10)
    estimate, std_err, _ = run_tests(Dataset.from_arrays(x[:, None], x), Binomial())
    assert estimate[1] == pytest.approx(2 * np.log(10.5 / 0.5), rel=1e-2)
    assert std_err[1] > 1


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 4, 0, 3, 1]])
def test_no_column_of_a_dependency_is_estimable(rng, order):
    x = rng.normal(3, 1, size=(30, 3)) * [1, 1e-3, 1e6]
    y = x[:, 0] + rng.normal(size=30)
    padded = np.column_stack([x, x[:, 0] + x[:, 1], np.full(30, 0.1)])
    tests = run_tests(Dataset.from_arrays(padded[:, order], y), Gaussian())
    tests = tests[:, [0, *np.argsort(order) + 1]]
    assert np.isnan(tests[:, [1, 2, 4, 5]]).all()
    reference = sm.OLS(y, sm.add_constant(x / x.std(axis=0))).fit()
    assert_allclose(tests[0, [0, 3]] * [1, x[:, 2].std()], reference.params[[0, 3]])


def test_huber_errors_are_the_m_estimators_sandwich(rng):
    x = rng.normal(size=(2000, 2))
    y = x[:, 0] + rng.standard_t(2, 2000) * np.exp(x[:, 1] / 2)
    estimate, std_err, _ = run_tests(Dataset.from_arrays(x, y), Huber(threshold=1.5))
    design = sm.add_constant(x)
    scores = np.clip(y - design @ estimate, -1.5, 1.5)
    assert_allclose(scores @ design, 0, atol=1e-2)
    bread = np.linalg.inv(design.T @ (design * (np.abs(scores) < 1.5)[:, None]))
    assert_allclose(std_err, np.linalg.norm(scores[:, None] * design @ bread, axis=0), rtol=0.01)


def test_tied_rows_do_not_give_a_zero_variance(rng):
    x, y = (np.arange(200) < 3)[:, None] * 1.0, np.append([5.0] * 3, rng.integers(1, 6, 197))
    _, std_err, _ = run_tests(Dataset.from_arrays(x, y), Gaussian())
    assert std_err[1] == pytest.approx(y.std() / np.sqrt(3), rel=0.25)


def test_a_level_with_one_row_is_as_uncertain_as_one_row(rng):
    x = (np.arange(100) == 0).astype(float)[:, None]
    _, std_err, _ = run_tests(Dataset.from_arrays(x, rng.normal(size=100)), Gaussian())
    assert std_err[1] == pytest.approx(1, rel=0.2)
