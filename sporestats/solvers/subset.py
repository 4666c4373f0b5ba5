"""A least-squares fit on a subset of candidates that scores every move without a refit.

With Q an orthonormal basis of the active columns and r the residual, adding the unit vector t
lowers the RSS by `(t'r)² / (1 - ‖Q't‖²)`. Dropping a column raises it by the square of y along the
direction that only it spans. Adds extend Q by Gram-Schmidt, and drops shrink it by a reflection.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dger

from sporestats.core.arrays import Floats, Ints, iterate_row_blocks
from sporestats.solvers.least_squares import compute_r_factor

# Tolerance on `1 - ‖Q't‖²`, whose rounding error makes a smaller value's gain meaningless.
_SPAN_TOLERANCE = 1e-13
# Tolerance on a unit vector's length outside the span, below which even a kept term is dependent.
_RANK_TOLERANCE = 1e-10
# Limit on the candidates of each kind that a round keeps, which makes its moves cheap to score.
SHORTLIST_SIZE = 100


@dataclass(frozen=True, eq=False)
class Pool:
    """Candidate terms, weighted and orthogonal to any intercept.

    Term t has the identifier `keys[t]` and the orthonormal rows `starts[t]:starts[t + 1]` of
    `vectors`. A row of zeros is never selected. An RSS of `rss_floor` or less is rounding error.
    """

    vectors: Floats
    y: Floats
    starts: Ints
    keys: Sequence[Any]
    rss_floor: float

    @classmethod
    def from_rows(cls, rows: Floats, intercept: bool, starts: Ints, keys: Sequence[Any]) -> "Pool":
        """Overwrite the weighted `rows`: the constant, the columns and then the response."""
        constant, rows = normalize_rows(rows[:1])[0], rows[1:]
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        if intercept:
            rows = dger(-1.0, constant, rows @ constant, a=rows.T, overwrite_a=True).T
        vectors, y = normalize_rows(rows[:-1], 1e-12 * norms[:-1]), rows[-1]
        for term in np.flatnonzero(np.diff(starts) > 1):
            block = vectors[starts[term] : starts[term + 1]]
            _, singular_values, axes = np.linalg.svd(block, full_matrices=False)
            axes = axes[singular_values > _RANK_TOLERANCE]
            block[: len(axes)], block[len(axes) :] = axes, 0
        rss_floor = max(1e-17 * (y @ y) + 1e-28 * norms[-1] ** 2, 1e-300)
        return cls(vectors, y, starts, keys, rss_floor)

    def select_terms(self, terms: Ints) -> "Pool":
        """Return the pool of `terms`, which must be ascending."""
        rows = np.repeat(np.isin(np.arange(len(self.keys)), terms), self.sizes)
        starts, keys = np.append(0, self.sizes[terms].cumsum()), [self.keys[t] for t in terms]
        return Pool(self.vectors[rows], self.y, starts, keys, self.rss_floor)

    @cached_property
    def null_rss(self) -> float:
        return float(self.y @ self.y)

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.starts)

    @cached_property
    def blocks(self) -> list[tuple[Ints, Ints]]:
        """For each size above one, the terms of that size and their rows."""
        terms = [np.flatnonzero(self.sizes == size) for size in set(self.sizes.tolist()) - {1}]
        return [(t, self.starts[t, None] + np.arange(self.sizes[t[0]])) for t in terms]


class Step(NamedTuple):
    """A move and the fit after it: each active column's term key and standardised coefficient."""

    action: str
    key: Hashable
    rss: float
    column_keys: tuple[Hashable, ...]
    coefficients: Floats


@dataclass(frozen=True, eq=False)
class Subset:
    """An immutable fit, so that a search can evaluate a move and discard it.

    Attributes
    ----------
    column_terms : the term of each active column.
    basis : for each basis vector q, the row `[q, vectors @ q, y @ q]`.
    inverse : maps coordinates in that basis to the active columns' coefficients.
    residual : the same row for the residual.
    unspanned : each candidate's squared length outside the active span.
    """

    pool: Pool
    column_terms: tuple[int, ...]
    basis: Floats
    inverse: Floats
    residual: Floats
    unspanned: Floats
    rss: float
    steps: tuple[Step, ...]

    @classmethod
    def from_terms(
        cls, pool: Pool, terms: Sequence[int] = (), steps: tuple[Step, ...] = ()
    ) -> "Subset":
        """Return the fit on `terms`, with `steps` as its history."""
        residual = np.concatenate([pool.y, pool.vectors @ pool.y, [pool.null_rss]])
        basis, unspanned = np.zeros((0, len(residual))), np.ones(len(pool.vectors))
        fit = cls(pool, (), basis, np.zeros((0, 0)), residual, unspanned, residual[-1], steps)
        for term in terms:
            fit = fit._add_columns(term)
        return fit

    @cached_property
    def terms(self) -> list[int]:
        return list(dict.fromkeys(self.column_terms))

    @property
    def keys(self) -> list[Any]:
        return [self.pool.keys[term] for term in self.terms]

    def move_to_pool(self, pool: Pool, column_terms: Sequence[int]) -> "Subset":
        """Return the same fit in another pool of the same rows, whose term indices differ."""
        n = len(pool.y)
        vectors = np.vstack([self.basis[:, :n], self.residual[:n]])
        rows = np.column_stack([vectors, vectors @ pool.vectors.T, vectors @ pool.y])
        unspanned = 1 - np.einsum("ij,ij->j", rows[:-1, n:-1], rows[:-1, n:-1])
        state = rows[:-1], self.inverse, rows[-1], unspanned, self.rss, self.steps
        return Subset(pool, tuple(column_terms), *state)

    def add(self, term: int) -> "Subset":
        fit = self._add_columns(term)
        return self if fit is self else fit._record_step("add", term)

    def drop(self, term: int) -> "Subset":
        fit = self
        while term in fit.column_terms:
            fit = fit._drop_column(fit.column_terms.index(term))
        return fit._record_step("drop", term)

    def compute_gains(self) -> Floats:
        """Return the decrease in RSS from adding each term of the pool."""
        overlap, slope = self._overlap, self._slope
        gains = compute_reduction(slope, self.unspanned)
        if not self.pool.blocks:
            return gains
        gains = gains[self.pool.starts[:-1]]
        for terms, rows in self.pool.blocks:
            gains[terms] = (slope[rows] ** 2).sum(axis=1)
            if self.column_terms:
                _, cosines, axes = np.linalg.svd(overlap[:, rows].swapaxes(0, 1), False)
                projected = np.einsum("tij,tj->ti", axes, slope[rows])
                gains[terms] += compute_reduction(projected * cosines, 1 - cosines**2).sum(axis=1)
        gains[self.terms] = 0
        return gains

    def compute_drop_costs(self) -> Floats:
        """Return the increase in RSS from dropping each of `terms`."""
        coordinates, directions = self.basis[:, -1], self._unique_directions
        if len(self.terms) == len(self.column_terms):
            return (directions @ coordinates) ** 2
        blocks = (directions[np.equal(self.column_terms, term)] for term in self.terms)
        return np.array([np.sum((coordinates @ np.linalg.qr(rows.T)[0]) ** 2) for rows in blocks])

    def compute_exchange_rss(self) -> Floats:
        """Return `[i, t]`: the RSS with term t in place of `terms[i]`, if both have one column."""
        state = self.basis[:, -1], self._overlap, self._slope, self.unspanned
        rss = compute_exchange_costs(self._unique_directions, *state) + self.rss
        if self.pool.blocks:
            first_columns = [self.column_terms.index(term) for term in self.terms]
            rss = rss[first_columns][:, self.pool.starts[:-1]]
            rss[:, self.pool.sizes > 1] = rss[self.pool.sizes[self.terms] > 1] = np.inf
        return rss

    @property
    def _overlap(self) -> Floats:
        """The candidates' coordinates in the active basis."""
        return self.basis[:, len(self.pool.y) : -1]

    @property
    def _slope(self) -> Floats:
        return self.residual[len(self.pool.y) : -1]

    @cached_property
    def _unique_directions(self) -> Floats:
        """For each active column, the unit vector that is orthogonal to all the others."""
        return normalize_rows(self.inverse.copy())

    def _add_columns(self, term: int) -> "Subset":
        fit = self
        for row in range(*self.pool.starts[term : term + 2]):
            fit = fit._add_column(term, row)
        return fit

    def _add_column(self, term: int, row: int) -> "Subset":
        pool, n, k = self.pool, len(self.pool.y), len(self.column_terms)
        active, overlap = self.basis[:, :n], self.basis[:, n + row]
        q = pool.vectors[row] - overlap @ active
        q -= (active @ q) @ active
        length = (q @ q) ** 0.5
        if length < _RANK_TOLERANCE:
            return self
        q /= length
        basis = np.empty((k + 1, self.basis.shape[1]))
        basis[:k], basis[k, :n], basis[k, n:-1] = self.basis, q, pool.vectors @ q
        basis[k, -1] = coordinate = q @ self.residual[:n]
        inverse = np.zeros((k + 1, k + 1))
        inverse[:k, :k], inverse[:k, k] = self.inverse, self.inverse @ overlap / -length
        inverse[k, k] = 1 / length
        residual = self.residual - coordinate * basis[k]
        state = residual, self.unspanned - basis[k, n:-1] ** 2, residual[:n] @ residual[:n]
        return Subset(pool, (*self.column_terms, term), basis, inverse, *state, self.steps)

    def _drop_column(self, index: int) -> "Subset":
        n, direction = len(self.pool.y), self._unique_directions[index]
        removed = direction @ self.basis
        # The Householder reflection that takes the removed direction to the last basis vector.
        sign = 1.0 if direction[-1] >= 0 else -1.0
        reflector = direction[:-1] / (1 + abs(direction[-1]))
        basis = self.basis[:-1] - reflector[:, None] * (removed + sign * self.basis[-1])
        others = np.concatenate([self.inverse[:index], self.inverse[index + 1 :]])
        inverse = others[:, :-1] - (others @ direction + sign * others[:, -1])[:, None] * reflector
        residual = self.residual + removed[-1] * removed
        state = residual, self.unspanned + removed[n:-1] ** 2, residual[:n] @ residual[:n]
        column_terms = self.column_terms[:index] + self.column_terms[index + 1 :]
        return Subset(self.pool, column_terms, basis, inverse, *state, self.steps)

    def _record_step(self, action: str, term: int) -> "Subset":
        keys = self.pool.keys
        column_keys = tuple([keys[index] for index in self.column_terms])
        coefficients = self.inverse @ self.basis[:, -1] / (self.pool.null_rss**0.5 or 1)
        step = Step(action, keys[term], self.rss, column_keys, coefficients)
        state = self.basis, self.inverse, self.residual, self.unspanned, self.rss
        return Subset(self.pool, self.column_terms, *state, (*self.steps, step))


def compress_vectors(build_block: Callable[[slice], Floats], row_count: int, width: int) -> Floats:
    """Return `build_block(all rows)`, or for many rows short vectors with equal inner products."""
    if row_count <= max(8 * width, 1000):
        return build_block(slice(None))
    blocks = (build_block(rows).T for rows in iterate_row_blocks(row_count, width))
    return np.ascontiguousarray(compute_r_factor(blocks).T)


def compute_reduction(slope: Floats, unspanned: Floats) -> Floats:
    """Return the decrease in RSS from unit vectors whose products with the residual are `slope`."""
    return slope * slope / np.where(unspanned > _SPAN_TOLERANCE, unspanned, np.inf)


def compute_exchange_costs(
    directions: Floats, coordinates: Floats, overlap: Floats, slope: Floats, unspanned: Floats
) -> Floats:
    """Return the change in RSS when a candidate replaces the active column of each direction."""
    removed, shared = (directions @ coordinates)[:, None], directions @ overlap
    return removed**2 - compute_reduction(slope + removed * shared, unspanned + shared * shared)


def normalize_rows(vectors: Floats, min_length: Floats | float = 0.0) -> Floats:
    """Scale rows to length 1 in place; those no longer than `min_length` become zero."""
    length = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors /= np.where(length > min_length, length, np.inf)[:, None]
    return vectors
