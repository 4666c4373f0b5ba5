"""Sketches: ways to confine the coefficients to a subspace, `α = R α̃`.

A sketch maps the data, the hyperparameters, a size and a generator to a `Basis`.
Fitting on sampled rows is the same as fitting with their Nyström approximation of K.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import lapack, solve_triangular

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.methods.dosk.data import Hyperparameters, KernelData

# Limit on the rows whose kernel values are held at once; an exact matrix then takes 800 MB.
MAX_EXACT_ROWS = 10_000
# Limit on a default sketch, whose Gram matrix costs its size squared for every row.
_MAX_DEFAULT_SIZE = 1500
# Tolerances on the variance that a default sketch omits: as a share of the noise, and in total.
_MAX_OMITTED_NOISE_SHARE, _MAX_OMITTED_PARAMETERS = 1e-3, 30
# Tolerance: a relative remainder below this is rounding error.
ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Basis:
    """The kernel functions of `rows`, or their combinations by the columns of `mixing`."""

    rows: Ints
    mixing: Floats | None = None

    def __len__(self) -> int:
        return len(self.rows) if self.mixing is None else self.mixing.shape[1]

    def expand(self, coefficients: Floats) -> Floats:
        """Return one coefficient for each of `rows`."""
        return coefficients if self.mixing is None else self.mixing @ coefficients


Sketch = Callable[[KernelData, Hyperparameters, int, np.random.Generator], Basis]


def draw_basis(
    name: str,
    data: KernelData,
    parameters: Hyperparameters,
    size: int | None,
    rng: np.random.Generator,
) -> Basis:
    """The default `size` makes the kernel's remainder negligible compared with the noise."""
    if size is None:
        share = min(_MAX_OMITTED_NOISE_SHARE, _MAX_OMITTED_PARAMETERS / len(data))
        pivots = _draw_pivoted(data, parameters, _MAX_DEFAULT_SIZE, rng, share * parameters.ridge)
        if name == "pivoted":
            return pivots
        size = min(2 * len(pivots), _MAX_DEFAULT_SIZE)
    return SKETCHES[name](data, parameters, min(size, len(data)), rng)


def factorize_pivoted(gram: Floats, tolerance: float = -1.0) -> tuple[Ints, Floats]:
    """Return a maximal set of independent columns of `gram`, and their Cholesky factor."""
    factor, pivots, rank, _ = lapack.dpstrf(gram, lower=True, tol=tolerance)
    return pivots[:rank].astype(np.intp) - 1, np.tril(factor[:rank, :rank])


def _build_projection(matrix: Floats) -> Basis:
    """Only the span of R matters, and orthonormal columns condition the problem best."""
    return Basis(np.arange(len(matrix)), np.linalg.qr(matrix)[0])


def _draw_gaussian(
    data: KernelData, parameters: Hyperparameters, size: int, rng: np.random.Generator
) -> Basis:
    return _build_projection(rng.standard_normal((len(data), size)))


def _draw_rademacher(
    data: KernelData, parameters: Hyperparameters, size: int, rng: np.random.Generator
) -> Basis:
    return _build_projection(rng.choice([-1.0, 1.0], (len(data), size)))


def _draw_orthogonal(
    data: KernelData, parameters: Hyperparameters, size: int, rng: np.random.Generator
) -> Basis:
    """Random signs times sampled rows of the discrete cosine transform."""
    n = len(data)
    cosines = np.cos(np.outer(np.arange(n) + 0.5, rng.choice(n, size, replace=False) * np.pi / n))
    cosines *= rng.choice([-1.0, 1.0], (n, 1)) / np.linalg.norm(cosines, axis=0)
    return Basis(np.arange(n), cosines)


def _sample_rows(scores: Floats, size: int, rng: np.random.Generator) -> Basis:
    """Sample rows without replacement, with probabilities in proportion to their scores."""
    keys = rng.exponential(size=len(scores)) / np.maximum(scores, np.sqrt(np.finfo(float).tiny))
    return Basis(np.sort(np.argpartition(keys, size - 1)[:size]))


def _draw_uniform(
    data: KernelData, parameters: Hyperparameters, size: int, rng: np.random.Generator
) -> Basis:
    return _sample_rows(np.ones(len(data)), size, rng)


def _draw_adaptive(
    data: KernelData, parameters: Hyperparameters, size: int, rng: np.random.Generator
) -> Basis:
    """Draw equally from bins of the response of equal width, until a bin is exhausted."""
    order = rng.permutation(len(data))
    bins = np.digitize(data.y[order], np.histogram_bin_edges(data.y, "sturges")[1:-1])
    ranks = np.empty(len(data), dtype=np.intp)
    for index, count in enumerate(np.bincount(bins)):
        ranks[bins == index] = np.arange(count)
    return Basis(np.sort(order[np.argsort(ranks, kind="stable")[:size]]))


def _draw_pivoted(
    data: KernelData,
    parameters: Hyperparameters,
    size: int,
    rng: np.random.Generator,
    tolerance: float = 0.0,
) -> Basis:
    """Randomly pivoted Cholesky, a batch at a time, until the mean remainder is `tolerance`."""
    pool = np.sort(rng.permutation(len(data))[: max(MAX_EXACT_ROWS, 2 * size)])
    kernel, inputs = parameters.kernel, parameters.scale_inputs(data, pool)
    size = min(size, len(pool))
    remainder, precisions = kernel.compute_diagonal(inputs), data.initial_iterate.working_weights
    rounding = ROUNDING_TOLERANCE * remainder.max()
    factor, chosen = np.empty((size, len(pool))), np.zeros(0, dtype=np.intp)
    while (rank := len(chosen)) < size and remainder.max() > rounding:
        scores = precisions[pool] * remainder
        if rank and scores.mean() <= tolerance:
            break
        batch = _sample_rows(scores, min(1 + rank // 8, size - rank), rng).rows
        rows = kernel.compute_matrix(inputs[batch], inputs) - factor[:rank, batch].T @ factor[:rank]
        new, lower = factorize_pivoted(rows[:, batch], rounding / 2)
        if len(new):
            factor[rank : rank + len(new)] = solved = solve_triangular(lower, rows[new], lower=True)
            remainder -= np.einsum("ij,ij->j", solved, solved)
        remainder[batch] = 0
        remainder[remainder <= rounding] = 0
        chosen = np.concatenate([chosen, batch[new]])
    return Basis(np.sort(pool[chosen]) if len(chosen) else pool[:1])


def compute_leverage_scores(
    data: KernelData, parameters: Hyperparameters, pilot: Basis, rank: int | None = None
) -> Floats:
    """`diag(K (K + ridge I)⁻¹)` or, given a `rank`, the leverages in K's leading eigenvectors.

    Both come from the Nyström approximation on the pilot's rows, and K is never formed.
    """
    kernel, inputs = parameters.kernel, parameters.scale_inputs(data)
    landmarks = inputs[pilot.rows]
    kept, lower = factorize_pivoted(kernel.compute_matrix(landmarks, landmarks))
    landmarks, whiten = landmarks[kept], solve_triangular(lower, np.eye(len(kept)), lower=True).T
    blocks = list(iterate_row_blocks(len(data), len(kept)))
    precisions = data.initial_iterate.working_weights

    def compute_features(block: slice) -> Floats:
        features = kernel.multiply_matrix(inputs[block], landmarks, whiten)
        return np.sqrt(precisions[block, None]) * features

    values, vectors = np.linalg.eigh(sum(part.T @ part for part in map(compute_features, blocks)))
    scores = np.empty(len(data))
    for block in blocks:
        squares = (compute_features(block) @ vectors) ** 2
        if rank is None:
            diagonal = precisions[block] * kernel.compute_diagonal(inputs[block])
            omitted = np.maximum(diagonal - squares.sum(axis=1), 0)
            scores[block] = squares @ (1 / (values + parameters.ridge))
            scores[block] += omitted / (omitted + parameters.ridge)
        else:
            leading_values = np.maximum(values[-rank:], ROUNDING_TOLERANCE)
            scores[block] = squares[:, -rank:] @ (1 / leading_values)
    return np.minimum(scores, 1)


def _draw_by_leverage(
    data: KernelData, parameters: Hyperparameters, size: int, rng: np.random.Generator, ridge: bool
) -> Basis:
    pilot = _draw_pivoted(data, parameters, min(2 * size, size + 250), rng)
    scores = compute_leverage_scores(data, parameters, pilot, None if ridge else size)
    return _sample_rows(scores, size, rng)


DENSE_SKETCHES: dict[str, Sketch] = {
    "gaussian": _draw_gaussian,
    "rademacher": _draw_rademacher,
    "ros": _draw_orthogonal,
}
SKETCHES: dict[str, Sketch] = DENSE_SKETCHES | {
    "uniform": _draw_uniform,
    "ridge_leverage": partial(_draw_by_leverage, ridge=True),
    "leverage": partial(_draw_by_leverage, ridge=False),
    "adaptive": _draw_adaptive,
    "pivoted": _draw_pivoted,
}
