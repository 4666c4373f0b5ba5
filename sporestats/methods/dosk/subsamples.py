"""The rows on which a large data set is tuned."""

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.solvers.dependence import MIN_CLUSTERS_TO_SPLIT

# Limit on the rows that select the terms; more rarely change the selection.
MAX_TUNING_ROWS = 12_000
# Limits on the rows of a block, whose factorisation takes about 3 ms and 30 ms.
MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 500, 1200


def draw_subsample(data: KernelData, size: int, rng: np.random.Generator) -> KernelData:
    """Draw random rows. A rare class gets up to half of them, which moves only the intercept."""
    if size >= len(data):
        return data
    is_positive = (data.y > 0.5) & data.family.is_binary
    rare, common = sorted((np.flatnonzero(is_positive), np.flatnonzero(~is_positive)), key=len)
    rare = rng.permutation(rare)[: size // 2]
    common = rng.choice(common, size - len(rare), replace=False)
    return data.select_rows(np.sort(np.concatenate([rare, common])))


def partition_rows(
    data: KernelData, parameters: Hyperparameters, rng: np.random.Generator
) -> list[KernelData]:
    """Return blocks of whole clusters, or else of neighbours, which resolve the finest detail."""
    data = draw_subsample(data, MAX_TUNING_ROWS, rng)
    # The blocks' kernel matrices together hold about as many values as two of the largest.
    size = int(np.clip(2 * MAX_BLOCK_SIZE**2 / len(data), MIN_BLOCK_SIZE, MAX_BLOCK_SIZE))
    count = int(np.ceil(len(data) / size))
    if data.clusters is not None and len(np.unique(data.clusters[:, 0])) < len(data):
        clusters = np.unique(data.clusters[:, 0], return_inverse=True)[1]
        count = max(min(count, (clusters.max() + 1) // MIN_CLUSTERS_TO_SPLIT), 1)
        labels = rng.permutation(clusters.max() + 1)[clusters] % count
        size = int(max(size, MAX_BLOCK_SIZE / np.sqrt(count)))
        blocks = (data.select_rows(np.flatnonzero(labels == label)) for label in range(count))
        return [draw_subsample(block, size, rng) for block in blocks]
    # Neighbours of one class carry no information, so a binary response is split at random.
    inputs = np.empty((len(data), 0)) if data.family.is_binary else parameters.scale_inputs(data)
    indices = _bisect_rows(inputs, rng.permutation(len(data)), count)
    return [data.select_rows(np.sort(rows)) for rows in indices]


def _bisect_rows(inputs: Floats, rows: Ints, count: int) -> list[Ints]:
    if count == 1:
        return [rows]
    if inputs.shape[1]:
        widest = np.argmax(inputs[rows].var(axis=0))
        rows = rows[np.argsort(inputs[rows, widest], kind="stable")]
    half = count // 2
    left, right = np.split(rows, [len(rows) * half // count])
    return _bisect_rows(inputs, left, half) + _bisect_rows(inputs, right, count - half)
