"""Variances of linear estimates that hold under unequal spread, skewness and dependence.

The variance is the bias-reduced sandwich (HC2) for independent rows, and the jackknife (CR3) for
clusters and blocks of time. Satterthwaite's degrees of freedom fall when few rows carry it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Floats, Ints, encode_rows
from sporestats.diagnostics.limits import EPSILON, TINY

# Limit from which a sandwich variance, then within about 20%, can confirm the common one.
PRECISE_DOF = 40
# Prior: the degrees of freedom that the common variance is worth, as a floor for a few tied rows.
_COMMON_VARIANCE_DOF = 4


@dataclass(frozen=True, eq=False)
class Sandwich:
    """A weighted least-squares fit. Each row is multiplied by the root of its total weight.

    An estimate is given by its `influence`: a column of multipliers of the rows' errors.
    """

    orthonormal: Floats
    residuals: Floats
    counts: Ints
    precisions: Floats | None
    clusters: Ints | None
    min_dispersion: float

    @property
    def residual_dof(self) -> int:
        return int(self.counts.sum()) - self.orthonormal.shape[1]

    @cached_property
    def _leverages(self) -> Floats:
        return np.einsum("ij,ij->i", self.orthonormal, self.orthonormal) / self.counts

    @cached_property
    def _working_model(self) -> tuple[Floats, Floats]:
        """Relative variances of the weighted errors, and those of the residuals that follow.

        Weights may be precisions, or unrelated to the variance. The likelier reading is used.
        """
        q, counts, leverages = self.orthonormal, self.counts, self._leverages
        models: list[tuple[Floats, Floats]] = [(np.ones(len(q)), 1 - leverages)]
        if self.precisions is not None and self.clusters is None:
            for errors in (self.precisions, np.sqrt(self.precisions)):
                fitted = np.einsum("ij,ij->i", q @ (q.T @ (q * errors[:, None])), q) / counts
                models.append((errors, errors * (1 - 2 * leverages) + fitted))
        models = [(errors, np.maximum(left, EPSILON * errors)) for errors, left in models]
        counted = counts * (leverages < 1 - np.sqrt(EPSILON))

        def compute_misfit(model: tuple[Floats, Floats]) -> float:
            total = (counted / counts) @ (self.residuals**2 / model[1]) + TINY
            return counted @ np.log(model[1]) + counted.sum() * np.log(total)

        return min(models, key=compute_misfit)

    @cached_property
    def dispersion(self) -> float:
        total = self.residuals @ self.residuals / (self.counts @ self._working_model[1])
        return max(float(total), self.min_dispersion)

    def compute_common_variance(self, influence: Floats) -> Floats:
        return self.dispersion * (self._working_model[0] @ influence**2)

    def compute_variance(self, influence: Floats) -> tuple[Floats, Floats]:
        """Return each estimate's robust variance and its degrees of freedom."""
        influence = influence * np.sqrt(self._working_model[0])[:, None]
        sizes = np.maximum(np.linalg.norm(influence, axis=0), TINY)
        variance, concentration, reach, spread, borrowed = np.zeros((5, len(sizes)))
        for leverages, residuals, loadings, counts in self._iterate_clusters(influence / sizes):
            # A direction that one cluster fits exactly has no residual, and takes the dispersion.
            is_exact, squares = leverages > 1 - np.sqrt(EPSILON), loadings**2
            scores = np.einsum("gd,gdk->gk", residuals * ~is_exact, loadings)
            variance += (1 / counts) @ scores**2 + self.dispersion * squares[is_exact].sum(axis=0)
            borrowed += (squares[is_exact] ** 2).sum(axis=0)
            concentration += (1 / counts) @ np.einsum("gd,gdk->gk", 1.0 * ~is_exact, squares) ** 2
            own = np.einsum("gd,gdk->gk", leverages * ~is_exact, squares)
            reach += own.sum(axis=0)
            own /= np.maximum(squares.sum(axis=1), TINY)
            spread += counts @ (own * (1 - own))
        dof = 1 / (concentration + reach**2 / np.maximum(spread, np.sqrt(EPSILON)) + EPSILON)
        # Those directions have the noise's own tails: match a t distribution to their kurtosis.
        excess = borrowed * (self._compute_moment(4) - 3)
        max_dof = self.residual_dof if self.clusters is None else self.clusters.max()
        dof = np.clip(np.minimum(dof, 4 + 6 / np.maximum(excess, EPSILON)), 1, max_dof)
        floor = self.dispersion * _COMMON_VARIANCE_DOF / (_COMMON_VARIANCE_DOF + dof)
        return sizes**2 * np.maximum(variance, floor), dof

    def compute_covariance(self, influence: Floats) -> Floats:
        """Return the estimates' sandwich covariance, without the floor of `compute_variance`."""
        influence = influence * np.sqrt(self._working_model[0])[:, None]
        covariance = np.zeros((influence.shape[1],) * 2)
        for leverages, residuals, loadings, counts in self._iterate_clusters(influence):
            is_exact = leverages > 1 - np.sqrt(EPSILON)
            scores, exact = (
                np.einsum("gd,gdk->gk", residuals * ~is_exact, loadings),
                loadings[is_exact],
            )
            covariance += (scores.T / counts) @ scores + self.dispersion * exact.T @ exact
        return covariance

    def compute_joint_dof(self, directions: Floats) -> float:
        """Return the degrees of freedom of a Wishart matrix as noisy as their sandwich."""
        shares, count = np.einsum("ij,ij->i", directions, directions), directions.shape[1]
        if self.clusters is None:
            return min(count * (count + 1) / 2 / (shares**2 @ (1 / self.counts)), self.residual_dof)
        blocks = np.split(
            directions[np.argsort(self.clusters)], np.bincount(self.clusters).cumsum()
        )
        noise = sum(np.sum(block**2) ** 2 + np.sum((block.T @ block) ** 2) for block in blocks)
        return min(count * (count + 1) / noise, self.clusters.max())

    def _compute_moment(self, order: int) -> float:
        """Return a moment of the observations' standardised residuals."""
        errors = self.residuals / np.sqrt(self.counts * self._working_model[0])
        errors /= np.sqrt(np.average(errors**2, weights=self.counts)) or 1
        return float(np.average(errors**order, weights=self.counts))

    def compute_skewness(self, influence: Floats) -> Floats:
        """Return each estimate's skewness: from its rows, or from its clusters if that is more."""
        loadings = influence * np.sqrt(self._working_model[0])[:, None]
        loadings /= np.maximum(np.linalg.norm(loadings, axis=0), TINY)
        roots = np.sqrt(self.counts)
        skewness = self._compute_moment(3) * ((1 / roots) @ (loadings**2 * loadings))
        if self.clusters is None:
            return skewness
        shares = roots / np.sqrt(np.bincount(self.clusters, self.counts))[self.clusters]
        means = np.bincount(self.clusters, shares * self.residuals)
        means = means / (np.sqrt(np.mean(means**2)) or 1)
        sums = np.transpose([np.bincount(self.clusters, shares * column) for column in loadings.T])
        between = np.mean(means**2 * means) * (sums**2 * sums).sum(axis=0)
        return np.where(np.abs(between) > np.abs(skewness), between, skewness)

    def _iterate_clusters(self, influence: Floats) -> Iterator[tuple[Floats, Floats, Floats, Ints]]:
        """Yield leverages, corrected residuals, loadings and counts, by cluster and direction."""
        if (clusters := self.clusters) is None:
            residuals = self.residuals / np.sqrt(self._working_model[1])
            yield self._leverages[:, None], residuals[:, None], influence[:, None], self.counts
            return
        sizes, order = np.bincount(clusters), np.argsort(clusters, kind="stable")
        for size in np.unique(sizes):
            rows = order[sizes[clusters[order]] == size].reshape(-1, size)
            directions, singular, _ = np.linalg.svd(self.orthonormal[rows], full_matrices=False)
            residuals = np.einsum("gmd,gm->gd", directions, self.residuals[rows])
            residuals /= np.maximum(1 - singular**2, EPSILON)
            loadings = directions.transpose(0, 2, 1) @ influence[rows]
            yield singular**2, residuals, loadings, np.ones(len(rows), dtype=np.intp)


@dataclass(frozen=True, eq=False)
class TwoWaySandwich(Sandwich):
    """Cameron, Gelbach and Miller's (2011) sum over two clusterings, less their intersection's."""

    crossed: Ints

    @cached_property
    def _parts(self) -> list[Sandwich]:
        assert self.clusters is not None
        clusterings = self.clusters, self.crossed, encode_rows([self.clusters, self.crossed])
        shared = self.orthonormal, self.residuals, self.counts, self.precisions
        return [Sandwich(*shared, clusters, self.min_dispersion) for clusters in clusterings]

    def compute_variance(self, influence: Floats) -> tuple[Floats, Floats]:
        """The variance is at least each one-way variance, with the fewer degrees of freedom."""
        (first, second, both), dofs = np.swapaxes(
            [p.compute_variance(influence) for p in self._parts], 0, 1
        )
        return np.max([first + second - both, first, second], axis=0), dofs[:2].min(axis=0)

    def compute_covariance(self, influence: Floats) -> Floats:
        """The second clustering adds the positive part of its excess over the intersection."""
        first, second, both = (part.compute_covariance(influence) for part in self._parts)
        values, vectors = np.linalg.eigh(second - both)
        return first + (vectors * np.maximum(values, 0)) @ vectors.T

    def compute_joint_dof(self, directions: Floats) -> float:
        return min(part.compute_joint_dof(directions) for part in self._parts[:2])
