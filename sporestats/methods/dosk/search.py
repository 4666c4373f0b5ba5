"""The search for the kernel, the terms and the ridge with the best evidence.

The kernels are compared on a few hundred rows. If there are more, the best few are compared again
on all rows or, if these are many, on blocks of them and finally through a sketch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sporestats.core.kernels import KERNELS, Kernel
from sporestats.core.procedure import Status
from sporestats.methods.dosk.data import MAX_TRIAL_COUNT, Hyperparameters, KernelData
from sporestats.methods.dosk.evidence import FINE_TOLERANCE, MAX_JOINT_TERMS, Evidence, Posterior
from sporestats.methods.dosk.mixture import combine_kernels
from sporestats.methods.dosk.newton import (
    SIGNIFICANT_GAIN,
    NewtonResult,
    avoid_interpolation,
    maximize_evidence,
)
from sporestats.methods.dosk.prior import Prior
from sporestats.methods.dosk.ridge import match_cluster_fit, tune_common_rate, tune_sketched_ridge
from sporestats.methods.dosk.selection import add_terms, drop_terms, select_terms
from sporestats.methods.dosk.subsamples import (
    MAX_TUNING_ROWS,
    MIN_BLOCK_SIZE,
    draw_subsample,
    partition_rows,
)

# Limit on the rows of the first comparison, which are enough to rank the kernels roughly.
_SCREENING_ROWS = 400
# Limit in nats per row on how far a kernel may trail the best and still be tried on more rows.
_MAX_DEFICIT_PER_ROW = 0.04
# These kernels gain most from more rows, so they are always compared again on large data.
_NONSMOOTH_KERNELS = KERNELS["laplacian"], KERNELS["matern"]


class Candidate(NamedTuple):
    """A kernel's best hyperparameters on `row_count` rows, and their `Prior.compute_score`."""

    parameters: Hyperparameters
    score: float
    row_count: int
    remaining_gain: float = 0.0
    status: Status = Status.CONVERGED
    is_pooled: bool = False

    @property
    def term_count(self) -> int:
        return 1 if self.is_pooled else len(self.parameters.support)

    @classmethod
    def from_result(cls, result: NewtonResult) -> "Candidate":
        posterior, score, remaining_gain, status = result
        for smoother in posterior.smoothers:
            status &= smoother.status
        row_count = posterior.evidence.row_count
        return cls(posterior.parameters, score, row_count, remaining_gain, status)


@dataclass(frozen=True, eq=False)
class Search:
    """`gamma` is an upper bound on the rates, and `ridge_bounds` replace the default ones."""

    data: KernelData
    kernels: Sequence[Kernel]
    gamma: float | None = None
    ridge_bounds: tuple[float, float] | None = None

    def rank_candidates(self, rng: np.random.Generator) -> list[Candidate]:
        """Return the candidates of the last comparison, best first."""
        data, is_small = self.data, len(self.data) <= MIN_BLOCK_SIZE
        evidence = Evidence([data if is_small else draw_subsample(data, _SCREENING_ROWS, rng)])
        candidates = self._compare_kernels(evidence)
        if not is_small:
            evidence = Evidence(partition_rows(data, candidates[0].parameters, rng))
            candidates = self._compare_kernels(evidence, self._shortlist(evidence, candidates))
        if data.family.is_binary and self.gamma is None:
            candidates = _sort_candidates(candidates + self._pool_terms(evidence, candidates[0]))
        best = candidates[0].parameters
        if data.has_trend:
            (block,), scores = evidence.blocks, np.array([each.score for each in candidates])
            best = combine_kernels(block, [each.parameters for each in candidates], scores)
            candidates[0] = candidates[0]._replace(parameters=best)
            data, evidence = (
                replace(data, has_trend=False),
                Evidence([replace(block, has_trend=False)]),
            )
        if not len(best.support):
            return candidates
        matched = match_cluster_fit(evidence, best) if data.effect_count else best
        if matched.ridge > best.ridge:
            return [candidates[0]._replace(parameters=matched), *candidates[1:]]
        is_split = len(evidence.blocks) > 1
        return self._compare_sketches(evidence, candidates, rng) if is_split else candidates

    def _build_prior(self, evidence: Evidence, kernel: Kernel) -> Prior:
        return Prior.from_data(self.data, evidence.row_count, kernel, self.gamma, self.ridge_bounds)

    def _initialize_parameters(self, evidence: Evidence) -> Hyperparameters:
        """Select leniently with the Laplacian kernel, which rarely ends in a poor optimum."""
        kernel, is_active = KERNELS["laplacian"], self.data.varies
        search = self if kernel in self.kernels else replace(self, gamma=None, ridge_bounds=None)
        prior = search._build_prior(evidence, kernel)
        prior = replace(prior, term_penalty=prior.term_penalty / 2)
        if is_active.sum() > MAX_JOINT_TERMS:
            gains = evidence.marginal_gains
            is_active = (gains >= np.sort(gains)[-MAX_JOINT_TERMS]) & (gains > 0)
        rates = is_active / prior.sizes / max(is_active.sum(), 1)
        start = prior.clip_parameters(self.data.build_parameters(kernel, rates, 0.2))
        result = drop_terms(maximize_evidence(evidence.compute_posterior(start), prior), prior)
        return result.posterior.parameters

    def _shortlist(self, evidence: Evidence, ranked: list[Candidate]) -> list[Hyperparameters]:
        """Return the hyperparameters to resume from on more rows; none if no term was selected."""
        if not len(ranked[0].parameters.support):
            return []
        required = _NONSMOOTH_KERNELS if len(evidence.blocks) > 1 else ()
        scored = [
            (self._build_prior(evidence, p.kernel).compute_score(evidence.compute_posterior(p)), p)
            for rank, (p, *_) in enumerate(ranked)
            if rank < MAX_TRIAL_COUNT or p.kernel in required
        ]
        scored.sort(key=lambda pair: pair[0])
        limit = scored[0][0] + _MAX_DEFICIT_PER_ROW * evidence.row_count
        return [p for score, p in scored if score <= limit or p.kernel in required]

    def _compare_kernels(
        self, evidence: Evidence, starts: Sequence[Hyperparameters] = ()
    ) -> list[Candidate]:
        """Start each kernel from the best one's terms, and stop once it cannot overtake that."""
        template = starts[0] if starts else self._initialize_parameters(evidence)
        candidates: list[Candidate] = []
        best: NewtonResult | None = None
        for kernel in [start.kernel for start in starts] or self.kernels:
            prior = self._build_prior(evidence, kernel)
            target = best.score + 2 * SIGNIFICANT_GAIN if best else np.inf
            start = self._choose_start(evidence, prior, template, starts)
            result = maximize_evidence(start, prior, target)
            if result.score < target:
                result = add_terms(result.posterior, prior) or result
                result = select_terms(result.posterior, prior)
            candidates.append(Candidate.from_result(result))
            if not best or result.score < best.score:
                best, template = result, result.posterior.parameters
        assert best
        tolerance = FINE_TOLERANCE * max(evidence.row_count / _SCREENING_ROWS, 1)
        prior = self._build_prior(evidence, template.kernel)
        best = maximize_evidence(best.posterior, prior, tolerance=tolerance)
        best = avoid_interpolation(best, prior)
        return [Candidate.from_result(best), *_sort_candidates(candidates)[1:]]

    def _choose_start(
        self,
        evidence: Evidence,
        prior: Prior,
        template: Hyperparameters,
        starts: Sequence[Hyperparameters],
    ) -> Posterior:
        """Resume from the kernel's own start, or convert `template` if that has other terms."""
        kernel = prior.lower.kernel
        trials = [start for start in (template, *starts) if start.kernel is kernel][:1]
        if not (trials and np.array_equal(trials[0].support, template.support)):
            # Small rates trade against the ridge almost freely, so they are scaled to sum to 1.
            shares = template.rates * self.data.compute_term_sizes(template.kernel)
            noise = min(template.ridge / self.data.ridge_unit / min(shares.sum() or 1, 1), 1)
            # The evidence is flat near interpolation, so the ridge starts halfway to its unit.
            ridge = np.sqrt(noise) * self.data.ridge_unit
            shares **= min(kernel.power / template.kernel.power, 1)
            rates = shares / (shares.sum() or 1) / prior.sizes
            trials.append(replace(template, kernel=kernel, rates=rates, ridge=ridge))
        posteriors = map(evidence.compute_posterior, map(prior.clip_parameters, trials))
        return min(posteriors, key=prior.compute_score)

    def _pool_terms(self, evidence: Evidence, best: Candidate) -> list[Candidate]:
        """Return a candidate in which all terms with a marginal effect share one rate and penalty.

        A binary row carries so little information that such a term seldom adds significantly to
        the others, although many of them together may predict far better than the best few.
        """
        data, penalty = self.data, self._build_prior(evidence, self.kernels[0]).term_penalty
        members = (evidence.marginal_gains > penalty) | (data.kept & data.varies)
        if members.sum() < 2 * len(best.parameters.support) + 2:
            return []
        deviations = data.compute_term_sizes(KERNELS["laplacian"])
        inputs = members[data.terms]
        terms, kept = np.zeros(inputs.sum(), dtype=np.intp), np.ones(1, dtype=bool)
        blocks = [
            replace(block, x=(block.x / deviations[data.terms])[:, inputs], terms=terms, kept=kept)
            for block in evidence.blocks
        ]
        pooled = replace(self, data=blocks[0])._compare_kernels(Evidence(blocks))[0]
        rates = pooled.parameters.rates * members / deviations**pooled.parameters.kernel.power
        parameters = replace(pooled.parameters, rates=rates)
        score = pooled.score + penalty
        return [pooled._replace(parameters=parameters, score=score, is_pooled=True)]

    def _compare_sketches(
        self, evidence: Evidence, candidates: list[Candidate], rng: np.random.Generator
    ) -> list[Candidate]:
        """Score the best few on joint rows, since separate blocks favour an inflexible kernel."""
        data = draw_subsample(self.data, max(MAX_TUNING_ROWS, len(self.data) // 20), rng)
        seed, rescored = int(rng.integers(np.iinfo(np.intp).max)), []
        limit = candidates[0].score + _MAX_DEFICIT_PER_ROW * evidence.row_count
        for candidate in [each for each in candidates if each.score <= limit][:MAX_TRIAL_COUNT]:
            prior = self._build_prior(evidence, candidate.parameters.kernel)
            parameters, loss = tune_sketched_ridge(data, candidate.parameters, prior, seed)
            loss += prior.term_penalty * candidate.term_count
            candidate = candidate._replace(parameters=parameters, score=loss, row_count=len(data))
            rescored.append(candidate)
        best, *others = _sort_candidates(rescored)
        if self.gamma is None and best.parameters.kernel is not KERNELS["linear"]:
            prior = self._build_prior(evidence, best.parameters.kernel)
            penalty = prior.term_penalty * best.term_count
            loss = best.score - penalty
            parameters, loss = tune_common_rate(data, best.parameters, loss, prior, seed)
            best = best._replace(parameters=parameters, score=loss + penalty)
        return [best, *others]


def _sort_candidates(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.score)
