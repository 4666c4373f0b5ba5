"""The design's own columns as a basis, under a prior that expects few terms with clear effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from sporestats.core.arrays import Floats, find_largest
from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.solvers.posterior.model import TermPrior, compute_log_set_prior

# Limit on the columns that a round proposes, whose Gram matrix then takes a few milliseconds.
_MAX_PROPOSALS = 300
# Prior: an effect is typically five standard errors, so that a tiny one does not count as included.
_SLAB_PRIOR = 2.0, 30.0, np.inf
# Prior: the mean of the nearly geometric number of terms among very many candidates.
_EXPECTED_TERM_COUNT = 20

Span = tuple[int, int]
"""The sum of the columns `start:stop`: one column, or the complement of a reference level."""


@dataclass(frozen=True, eq=False)
class LinearBasis:
    layout: Layout

    @cached_property
    def kept(self) -> list[Span]:
        return [(j, j + 1) for j in self.layout.kept_columns.tolist()]

    def propose_terms(self, working: Dataset, active: list[Span], residual: Floats) -> list[Span]:
        """Of many columns, return those that best explain the residual or replace an active one."""
        layout, matrix, weights = self.layout, working.matrix, working.total_weights
        columns = np.arange(matrix.shape[1])
        if len(columns) > _MAX_PROPOSALS:
            means = matrix.multiply_transpose(weights) / weights.sum() * layout.intercept
            lengths = np.sqrt(matrix.compute_column_moments(means, weights)[1])
            probes = np.vstack([residual, self.evaluate_terms(active[len(self.kept) :], working.x)])
            probes -= (probes @ weights / weights.sum() * layout.intercept)[:, None]
            sizes = np.abs(matrix.multiply_transpose(probes * weights)) / np.where(
                lengths, lengths, np.inf
            )
            quota = _MAX_PROPOSALS // 2 // len(probes) + 1
            best = [find_largest(row, quota) for row in sizes[1:]]
            columns = np.concatenate([find_largest(sizes[0], _MAX_PROPOSALS // 2), *best])
        spans = (
            zip(pairwise(layout.term_starts.tolist()), layout.is_factor & ~layout.kept, strict=True)
            if layout.is_factor.any()
            else ()
        )
        references = [span for span, is_free in spans if is_free and span[1] > span[0] + 1]
        return [(j, j + 1) for j in columns.tolist()] + references

    def evaluate_terms(self, terms: Sequence[Span], x: Floats) -> Floats:
        values = x.T[[start for start, _ in terms]]
        for row, (start, stop) in zip(values, terms, strict=True):
            if stop > start + 1:
                row[:] = x[:, start:stop].sum(axis=1)
        return values

    def get_columns(self, term: Span) -> list[int]:
        return [term[0]]

    def build_prior(self, terms: Sequence[Span], max_terms: int, dof: float) -> TermPrior:
        """Formula terms enter at a learnt rate. A term's columns share its probability."""
        layout, zeros = self.layout, np.zeros(len(terms), dtype=np.intp)
        owners = layout.term_of_column[[start for start, _ in terms]]
        codes = np.unique(owners, return_inverse=True)[1]
        limit = min(max_terms, len(terms), int(dof / 2) + 1)
        free_count = np.count_nonzero(~layout.kept)
        by_used = compute_log_set_prior(
            np.arange(len(terms) + 1), free_count, 1, 1 + free_count / _EXPECTED_TERM_COUNT
        )
        return TermPrior(
            log_odds=-np.log(np.diff(layout.term_starts)[owners]),
            classes=zeros,
            variables=codes[:, None],
            table=by_used[None, :, None].repeat(limit + 1, axis=2),
            slabs=zeros,
            slab_priors=np.array([_SLAB_PRIOR]),
            is_positive=zeros > 0,
        )
