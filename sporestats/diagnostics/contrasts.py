"""The covariance of a regression's estimates, and tests of linear restrictions on them."""

import numpy as np
from scipy.special import fdtrc

from sporestats.core.arrays import Floats, Ints
from sporestats.core.errors import NotEstimable
from sporestats.diagnostics.limits import RANK_TOLERANCE, TINY
from sporestats.diagnostics.regression import Regression


def compute_covariance(regression: Regression, std_errs: Floats, indices: Ints) -> Floats:
    """Return the sandwich's correlations times the table's `std_errs`, for those coefficients."""
    influence = np.nan_to_num(regression.influence[:, indices])
    influence /= np.maximum(np.abs(influence).max(axis=0), TINY)
    covariance = regression.sandwich.compute_covariance(influence)
    scales = std_errs[indices] / np.sqrt(np.maximum(covariance.diagonal(), TINY))
    covariance = covariance * scales * scales[:, None]
    np.fill_diagonal(covariance, std_errs[indices] ** 2)
    return covariance


def compute_wald_test(
    regression: Regression, contrasts: Floats, effects: Floats, covariance: Floats
) -> tuple[float, int, float, float]:
    """Return Wald's statistic over its restrictions, their number, the dof, and the p-value.

    The reference is Hotelling's T-squared, which allows for the noise in a sandwich that few rows
    or groups carry (Pustejovsky and Tipton, 2018). `contrasts` has a column for each restriction.
    """
    is_used = contrasts.any(axis=1)
    influence = regression.influence[:, is_used] @ contrasts[is_used]
    directions, singular, _ = np.linalg.svd(influence / np.linalg.norm(influence, axis=0), False)
    count = int(np.count_nonzero(singular > RANK_TOLERANCE))
    dof = float(regression.compute_tests(contrasts)[2, 0])
    if count > 1:
        dof = regression.sandwich.compute_joint_dof(directions[:, :count])
    if dof < count:
        raise NotEstimable(
            f"Too few rows or groups carry these {count} restrictions for a Wald test. Test fewer, "
            "or read variable_pvalues."
        )
    scales = np.sqrt(covariance.diagonal())
    inverse = np.linalg.pinv(covariance / np.outer(scales, scales), RANK_TOLERANCE, hermitian=True)
    statistic = float((effects / scales) @ inverse @ (effects / scales)) / count
    remaining = dof - count + 1
    return statistic, count, remaining, float(fdtrc(count, remaining, statistic * remaining / dof))
