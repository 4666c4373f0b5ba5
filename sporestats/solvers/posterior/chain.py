"""Sampling under any family: renew the pool of terms and the working weights between short runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.layout import Layout
from sporestats.solvers.irls import Iterate, Loss, build_working_dataset
from sporestats.solvers.posterior.model import Posterior, TermPrior, sample_posterior
from sporestats.solvers.posterior.pool import StandardizedPool

# Limit on the free terms of a draw. A sweep takes time quadratic in them.
_MAX_TERMS = 100
# Prior: residuals that fix a known dispersion, since they outnumber those of any data set.
_KNOWN_DISPERSION_DOF = 1e8


class Basis(Protocol):
    """A family of candidate terms, each named by a sortable key, and a prior on sets of them."""

    @property
    def layout(self) -> Layout: ...

    @property
    def kept(self) -> list[Any]: ...

    def propose_terms(self, working: Dataset, active: list[Any], residual: Floats) -> list[Any]:
        """Return the terms that could join or replace the `active` ones."""

    def evaluate_terms(self, terms: Sequence[Any], x: Floats) -> Floats:
        """Return one row for each term."""

    def get_columns(self, term: Any) -> list[int]:
        """Return design columns that between them have all of the term's variables."""

    def build_prior(self, terms: Sequence[Any], max_terms: int, dof: float) -> TermPrior: ...


def evaluate_linear(dataset: Dataset, family: Family, linear: Floats) -> Iterate:
    bounds = family.compute_linear_bounds(dataset.y)
    return Iterate(Loss.from_dataset(dataset, family), None, np.clip(linear, *bounds))


@dataclass(frozen=True, eq=False)
class Chain:
    """The draws of the intercept and then of `terms`, which start with the kept ones.

    `log_bayes_factor` is against the model with the kept terms alone.
    """

    basis: Basis
    family: Family
    terms: list[Any]
    posterior: Posterior
    log_bayes_factor: float = 0.0

    @classmethod
    def from_terms(cls, basis: Basis, family: Family, start: Sequence[Any] = ()) -> "Chain":
        """Return a chain whose only draw holds `start`, and whose mean is zero."""
        terms = list(dict.fromkeys([*basis.kept, *sorted(start)]))
        draws = np.ones((1, 1 + len(terms)))
        return cls(basis, family, terms, Posterior(draws, np.ones(1), 0 * draws[0], -np.inf))

    def add_terms(self, terms: Sequence[Any]) -> "Chain":
        """Return the same draws, with those terms in the next pool."""
        terms = list(dict.fromkeys([*self.terms, *terms]))
        old, padding = self.posterior, (0, len(terms) - len(self.terms))
        draws, mean = np.pad(old.coefficients, ((0, 0), padding)), np.pad(old.mean, padding)
        return replace(self, terms=terms, posterior=replace(old, coefficients=draws, mean=mean))

    @property
    def probabilities(self) -> Floats:
        return self.posterior.included[:, 1:].mean(axis=0)

    def predict_linear(self, x: Floats, coefficients: Floats | None = None) -> Floats:
        """Predict by the posterior mean, or by each row of `coefficients`."""
        coefficients = self.posterior.mean if coefficients is None else coefficients
        blocks = (x[rows] for rows in iterate_row_blocks(len(x), len(self.terms)))
        parts = [coefficients[..., 1:] @ self.basis.evaluate_terms(self.terms, b) for b in blocks]
        return np.concatenate(parts, axis=-1) + coefficients[..., :1]

    def advance(
        self,
        dataset: Dataset,
        linear: Floats,
        weights: Floats,
        draw_count: int,
        for_claims: bool = False,
    ) -> "Chain":
        """Sample the likelihood's quadratic approximation at `linear`, with row `weights`.

        Claims about inclusion need more than a mean does: two chains, more exchanges, and higher
        thresholds for the terms that lie where the noise is large.
        """
        basis, family, kept_count = self.basis, self.family, len(self.basis.kept)
        working = build_working_dataset(dataset, evaluate_linear(dataset, family, linear))
        working = replace(working, precisions=working.total_weights * weights / working.row_counts)
        is_active = self.posterior.included[-1, 1:] | (np.arange(len(self.terms)) < kept_count)
        active = [self.terms[j] for j in np.flatnonzero(is_active)]
        residual = working.y - self.predict_linear(working.x)
        residual -= basis.layout.intercept * np.average(residual, weights=working.total_weights)
        proposed = basis.propose_terms(working, active, residual)
        terms = list(dict.fromkeys([*active, *self.terms, *sorted(proposed)]))
        pool = StandardizedPool.from_columns(
            lambda rows: basis.evaluate_terms(terms, working.x[rows]),
            working,
            basis.layout.intercept,
            kept_count,
        )
        moments = pool.moments
        prior = basis.build_prior(terms[kept_count:], _MAX_TERMS, moments.dof)
        if for_claims and not family.is_binary:
            ratios = _compute_variance_ratios(basis, terms[kept_count:], working, residual)
            # Noise passes a threshold of 2 log m on t² as often as before if it grows by the ratio.
            penalties = np.maximum(ratios - 1, 0) * np.log(len(terms) + 1)
            prior = prior._replace(log_odds=prior.log_odds - penalties)
        if not family.has_scale:
            pearson = working.total_weights @ (working.y - linear) ** 2 / working.observation_count
            pearson *= working.effective_count / max(moments.dof - len(active), 1)
            dispersion = working.design_effect * (1 if family.is_binary else max(float(pearson), 1))
            moments = moments.with_noise_prior(dispersion, _KNOWN_DISPERSION_DOF)
        starts = [list(range(len(active) - kept_count))] * (1 + for_claims)
        rng, exchange_share = np.random.default_rng(0), 0.5 if for_claims else 0.25
        drawn = sample_posterior(moments, prior, starts, draw_count, rng, exchange_share)
        is_used = np.append([True] * (1 + kept_count), drawn.included.any(axis=0))
        drawn = pool.restore_coefficients(drawn, rng)
        drawn = replace(
            drawn, coefficients=drawn.coefficients[:, is_used], mean=drawn.mean[is_used]
        )
        chain = Chain(basis, family, [terms[j] for j in np.flatnonzero(is_used[1:])], drawn)
        evidence, null_evidence = drawn.log_evidence, -moments.dof * np.log(moments.total) / 2
        if not family.has_scale:
            # The approximation overstates a term that rests on a few rare events.
            null = np.pad(pool.regressions[:, -1], (0, len(chain.terms) - kept_count))
            draws = np.vstack([null, drawn.coefficients[:: len(drawn.noise) // 20 + 1]])
            excess = [
                evaluate_linear(dataset, family, row).deviance
                - working.total_weights @ (working.y - row) ** 2
                for row in chain.predict_linear(dataset.x, draws)
            ]
            null_evidence -= excess[0] / dispersion / 2
            evidence -= np.mean(excess[1:]) / dispersion / 2
        drawn = replace(drawn, log_evidence=float(evidence))
        return replace(chain, posterior=drawn, log_bayes_factor=float(evidence - null_evidence))


def _compute_variance_ratios(
    basis: Basis, terms: list[Any], working: Dataset, residual: Floats
) -> Floats:
    """Return each term's sandwich variance over the variance that equal noise would give it."""
    weights, counts = working.total_weights, working.row_counts
    squares = weights * residual**2 / counts
    probes = np.array([weights, weights * squares / (counts @ squares / counts.sum() or 1)])
    blocks = list(iterate_row_blocks(len(working), len(terms)))
    means = (
        sum(basis.evaluate_terms(terms, working.x[b]) @ weights[b] for b in blocks) / weights.sum()
    )
    sums = np.zeros((len(terms), 2))
    for rows in blocks:
        sums += (basis.evaluate_terms(terms, working.x[rows]).T - means).T ** 2 @ probes[:, rows].T
    return sums[:, 1] / np.where(sums[:, 0], sums[:, 0], np.inf)
