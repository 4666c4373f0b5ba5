"""The tolerances and limits that several diagnostics share."""

import numpy as np

from sporestats.core.arrays import Ints
from sporestats.core.dataset import Dataset

EPSILON = np.finfo(float).eps
TINY = np.finfo(float).tiny
# Tolerance on a unit column's distance from the span of others, well above rounding error.
RANK_TOLERANCE = 1e-10
# Tolerance on a test statistic's relative error, which at most doubles a p-value near 0.05.
STATISTIC_TOLERANCE = 0.1
# Limit in standard errors beyond which a difference is not put down to chance.
DECISIVE_Z_SCORE = 3.0
# Limit on the variance shared with a selected term, below which a substitute cannot lend it much.
MIN_SHARED_VARIANCE = 0.25
# Limit on the rows behind a share, a correlation or a quantile, whose error is then about 2%.
MAX_SAMPLED_ROWS = 2000


def sample_rows(dataset: Dataset) -> Ints:
    """Return the rows of evenly spaced observations, about `MAX_SAMPLED_ROWS` at most."""
    count = dataset.observation_count
    observations = np.arange(0, count, max(count // MAX_SAMPLED_ROWS, 1))
    return np.cumsum(dataset.row_counts).searchsorted(observations, "right")
