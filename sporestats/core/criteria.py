"""Scores for choosing among fits. Lower is better."""

from typing import Any

import numpy as np
from scipy.special import gammaln

from sporestats.core.arrays import Floats

CV_RULES = ("cv", "cv1se")
RULE_NAMES = {
    "cv": "cross-validation",
    "cv1se": "CV, 1 std. err.",
    "relaxed": "CV, relaxed",
    "aic": "AIC",
    "bic": "BIC",
    "ebic": "EBIC",
    "evidence": "evidence",
}


def compute_log_binomial(n: Any, k: Any) -> Any:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def compute_information_criterion(
    name: str, misfit: Floats, df: Any, count: float, sizes: Any, candidate_count: float
) -> Floats:
    """Return AIC, BIC or EBIC for `count` observations, and fits of `sizes` candidate terms.

    `misfit` is minus twice the log-likelihood, up to a constant.
    """
    score = misfit + (2 if name == "aic" else np.log(count)) * df
    if name == "ebic":
        # The number of models decreases beyond half of the candidates, but the penalty must not.
        sizes = np.minimum(sizes, candidate_count / 2)
        score = score + 2 * compute_log_binomial(candidate_count, sizes)
    return score
