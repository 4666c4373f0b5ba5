"""From a pool's columns to the sampler's moments, and from its draws back to coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.solvers.posterior.model import Moments, Posterior

# Tolerance on a sum of squares, as a share of its value before the fixed columns are projected out.
_RESOLUTION = 1e-10


@dataclass(frozen=True, eq=False)
class StandardizedPool:
    """The free columns at unit length, orthogonal to the intercept and the kept columns.

    Those fixed columns have a flat prior. `regressions` holds the coefficients on them of each free
    column and then of the response, and `root` is a square root of their inverse Gram matrix.
    """

    moments: Moments
    lengths: Floats
    regressions: Floats
    root: Floats

    @classmethod
    def from_columns(
        cls,
        evaluate: Callable[[slice], Floats],
        working: Dataset,
        intercept: bool,
        kept_count: int,
    ) -> "StandardizedPool":
        """`evaluate(rows)` returns one row for each column of the pool, the kept ones first."""
        weights, fixed = working.total_weights, 1 + kept_count
        origin, gram = None, np.zeros(())
        for rows in iterate_row_blocks(len(working), len(evaluate(slice(0, 1)))):
            y = working.y[None, rows]
            values = np.concatenate([np.full_like(y, intercept), evaluate(rows), y])
            if origin is None:
                origin = values @ weights[rows] / weights[rows].sum() * intercept
                origin[0] = 0
            values -= origin[:, None]
            values *= np.sqrt(weights[rows])
            gram = gram + values @ values.T
        assert origin is not None
        squares = gram.diagonal().copy()
        # Centring a constant column leaves rounding error, in proportion to its size.
        sizes = np.sqrt(np.where(squares > 1e-24 * origin**2 * weights.sum(), squares, np.inf))
        sizes[sizes == 0] = np.inf
        correlations = gram[:fixed, :fixed] / np.outer(sizes[:fixed], sizes[:fixed])
        eigenvalues, axes = np.linalg.eigh(correlations)
        is_spanned = eigenvalues > _RESOLUTION
        root = axes[:, is_spanned] / np.sqrt(eigenvalues[is_spanned]) / sizes[:fixed, None]
        coordinates = root.T @ gram[:fixed, fixed:]
        gram = gram[fixed:, fixed:] - coordinates.T @ coordinates
        root[0] -= origin[:fixed] @ root
        regressions = root @ coordinates
        regressions[0] += origin[fixed:]

        remaining = gram.diagonal()
        lengths = np.sqrt(np.where(remaining > _RESOLUTION * sizes[fixed:] ** 2, remaining, np.inf))
        lengths, total = lengths[:-1], max(remaining[-1], 0.0)
        dof = max(working.effective_count - is_spanned.sum(), 1.0)
        scaled = gram[:-1, :-1] / np.outer(lengths, lengths)
        moments = Moments(scaled, gram[:-1, -1] / lengths, total, dof)
        return cls(
            moments._replace(total=total * (1 + _RESOLUTION) or 1e-300), lengths, regressions, root
        )

    def restore_coefficients(self, posterior: Posterior, rng: np.random.Generator) -> Posterior:
        """Return the posterior of the intercept and of every column, in the columns' units."""
        free = np.vstack([posterior.coefficients, posterior.mean]) / self.lengths
        fixed = self.regressions[:, -1] - free @ self.regressions[:, :-1].T
        errors = rng.standard_normal((len(posterior.noise), self.root.shape[1]))
        fixed[:-1] += errors * np.sqrt(posterior.noise)[:, None] @ self.root.T
        values = np.column_stack([fixed, free])
        return replace(posterior, coefficients=values[:-1], mean=values[-1])
