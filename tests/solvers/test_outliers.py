"""The outlier definition, against statsmodels' studentised residuals."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from sporestats.core.dataset import Dataset
from sporestats.solvers.outliers import find_outliers, find_predictor_outliers

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(100, 3)), RNG.normal(size=100)
NO_ROWS = np.zeros(100, dtype=bool)


@pytest.mark.parametrize("shift", np.arange(4, 12))
def test_an_outlier_has_an_extreme_studentized_residual(shift):
    y = X[:, 0] + NOISE + shift * (np.arange(100) == 7)
    t = sm.OLS(y, sm.add_constant(X)).fit().get_influence().resid_studentized_external
    expected = t**2 > 2 * stats.t.isf(1e-4 / 200, 95) ** 2
    assert find_outliers(X, Dataset.from_arrays(X, y), NO_ROWS, True).tolist() == expected.tolist()


def test_a_suspect_that_the_terms_predict_is_readmitted():
    x = np.vstack([X[:-1], [1e3, 0, 0]])
    dataset = Dataset.from_arrays(x, x[:, 0] + NOISE)
    suspects = find_predictor_outliers(dataset)
    assert np.flatnonzero(suspects).tolist() == [99]
    assert not find_outliers(x, dataset, suspects, True).any()
    miscoded = Dataset.from_arrays(x, X[:, 0] + NOISE)
    assert np.flatnonzero(find_outliers(x, miscoded, suspects, True)).tolist() == [99]


@pytest.mark.parametrize("power", [1, 2])
def test_only_a_row_that_contradicts_the_others_is_discordant(power):
    x = np.vstack([X[:-1], [1e3, 0, 0]])
    concordant, miscoded = (
        Dataset.from_arrays(x, 3 * values[:, 0] ** power + NOISE) for values in (x, X)
    )
    assert np.flatnonzero(find_predictor_outliers(miscoded, only_discordant=True)).tolist() == [99]
    assert power == 2 or not find_predictor_outliers(concordant, only_discordant=True).any()


def test_rare_flags_and_wide_normal_data_have_no_predictor_outliers():
    x = np.column_stack([np.random.default_rng(1).normal(size=(15, 5000)), np.arange(15) == 3])
    assert not find_predictor_outliers(Dataset.from_arrays(x, NOISE[:15])).any()


def test_a_frequent_row_is_not_an_outlier():
    y, counts = X[:, 0] + NOISE + 3 * (np.arange(100) == 7), np.where(np.arange(100) == 7, 50, 1)
    assert not find_outliers(X, Dataset.from_arrays(X, y, frequencies=counts), NO_ROWS, True).any()
