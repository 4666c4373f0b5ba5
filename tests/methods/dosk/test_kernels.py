import numpy as np
import pytest
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

from sporestats.core.dataset import Dataset
from sporestats.core.kernels import KERNELS, Encoding
from sporestats.core.layout import Layout

GAMMA = 0.7
REFERENCES = {
    "gaussian": lambda a, b: pairwise.rbf_kernel(a, b, GAMMA),
    "laplacian": lambda a, b: pairwise.laplacian_kernel(a, b, GAMMA),
    "matern": Matern(GAMMA**-0.5, nu=1.5),
    "polynomial": lambda a, b: pairwise.polynomial_kernel(a, b, 3, GAMMA, 1),
    "linear": lambda a, b: GAMMA * a @ b.T,
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_match_scikit_learn(name):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(1200, 3)), rng.normal(size=(500, 3))
    kernel, weights, alpha = KERNELS[name], np.array([1, 0, 0.3]), rng.normal(size=500)
    left, right = (kernel.scale_inputs(x, kernel.compute_rates(GAMMA, weights)) for x in (a, b))
    expected = REFERENCES[name](a * weights, b * weights)
    np.testing.assert_allclose(kernel.compute_matrix(left, right), expected, atol=1e-10)
    np.testing.assert_allclose(
        kernel.multiply_matrix(left, right, alpha), expected @ alpha, atol=1e-9
    )
    np.testing.assert_allclose(
        kernel.compute_diagonal(right), kernel.compute_matrix(right, right).diagonal()
    )


def test_distances_are_accurate_far_from_zero():
    x = np.arange(5.0)[:, None]
    kernel = KERNELS["gaussian"]
    np.testing.assert_allclose(kernel.compute_matrix(x + 1e9, x + 1e9), np.exp(-((x - x.T) ** 2)))


def test_factor_levels_are_equidistant_and_have_unit_variance():
    dummies = np.eye(3)[[0, 1, 2, 2, 2, 1]][:, 1:]
    layout = Layout(["b", "c"], ["g"], np.zeros(2, int), np.ones(1, bool), np.zeros(1, bool))
    inputs = Encoding.from_dataset(Dataset.from_arrays(dummies, np.zeros(6)), layout, True).encode(
        dummies
    )
    distances = pairwise.manhattan_distances(inputs[:3])[np.triu_indices(3, 1)]
    np.testing.assert_allclose(distances, distances[0])
    assert inputs.var(axis=0).sum() == pytest.approx(1)
