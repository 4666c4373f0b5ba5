"""A kernel fit's `Uncertainty`, from the posterior of a Gaussian process with the fit's kernel.

The process is represented by the kernel functions of some landmark rows, and its amplitude is set
by marginal likelihood. Other likelihoods get Laplace's approximation. A sandwich replaces the
noise's part of the posterior covariance, so that it holds under unequal variance and dependence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.errors import NotEstimable
from sporestats.core.families import Family
from sporestats.core.kernels import KernelExpansion
from sporestats.core.procedure import Fit
from sporestats.design import Design
from sporestats.diagnostics.conditioning import select_features, standardize_columns
from sporestats.diagnostics.held_out import MAX_TESTED_ROWS
from sporestats.diagnostics.limits import EPSILON, MAX_SAMPLED_ROWS, RANK_TOLERANCE, TINY
from sporestats.diagnostics.serial import assign_error_clusters
from sporestats.diagnostics.uncertainty import Uncertainty
from sporestats.solvers.irls import Iterate, Loss

# Limit on the landmarks, whose covariance matrix then takes 1.3 MB.
_MAX_LANDMARK_COUNT = 400
# Prior on the noise-to-signal ratio of all kernel features together: log-uniform, weakest first.
_RELATIVE_RIDGES = np.geomspace(1e2, 1e-12, 57)[:, None]
# Prior: a factor on the amplitude, since the kernel and its rates were tuned to the same rows.
_VARIANCE_INFLATION = 4.0
# Prior: the precision of a practically free coefficient, relative to its information.
_FREE_PRECISION = 1e-9
# Limit on the share of the rows that the free coefficients of the fit's own columns may take.
_MAX_FREE_SHARE = 0.2
# Limit on scoring steps from the fit, which is close. More would diverge under separation.
_SCORING_STEP_COUNT = 3


@dataclass(frozen=True, eq=False)
class KernelPosterior:
    """The posterior of the coefficients of a constant, any free columns, and the landmarks.

    `landmarks` are indices into an expansion's rows. The covariance is `root @ root.T`, and
    `amplitude` scales the part of the kernel that the landmarks leave unexplained.
    """

    landmarks: Ints
    mean: Floats
    root: Floats
    amplitude: float
    dof: float


@dataclass(frozen=True, eq=False)
class KernelUncertainty(Uncertainty):
    """Reads `used` columns. The free ones are `((x[:, free] - centers) / scales) ** powers`."""

    expansion: KernelExpansion
    posterior: KernelPosterior
    used: Ints
    free: Ints
    centers: Floats
    scales: Floats
    powers: Ints

    @classmethod
    def from_posterior(
        cls, expansion: KernelExpansion, posterior: KernelPosterior
    ) -> "KernelUncertainty":
        """Return one without free columns."""
        empty = np.zeros(0, dtype=np.intp)
        return cls(expansion, posterior, expansion.columns, empty, np.zeros(0), np.zeros(0), empty)

    @property
    def columns(self) -> Ints:
        return self.used

    def predict_linear(self, inputs: Floats) -> Floats:
        return self.compute_gradients(inputs) @ self.posterior.mean

    def compute_gradients(self, inputs: Floats) -> Floats:
        expansion = self.expansion
        with np.errstate(all="ignore"):
            free = (inputs[:, self.used.searchsorted(self.free)] - self.centers) / self.scales
            values = expansion.compute_kernel(
                self._select_kernel_inputs(inputs), expansion.rows[self.posterior.landmarks]
            )
            return np.column_stack([1 + 0 * inputs.sum(axis=1), free**self.powers, values])

    def compute_variance(self, gradients: Floats) -> tuple[Floats, Floats | float]:
        return np.sum((gradients @ self.posterior.root) ** 2, axis=1), self.posterior.dof

    def compute_row_variance(self, inputs: Floats) -> Floats | float:
        """Return the variance that the landmarks leave unexplained, which grows away from them."""
        expansion, inputs = self.expansion, self._select_kernel_inputs(inputs)
        if not len(landmarks := expansion.rows[self.posterior.landmarks]):
            return 0.0
        independent, factor = _factorize_kernel(expansion, landmarks)
        values = expansion.compute_kernel(landmarks[independent], inputs)
        explained = solve_triangular(factor, values, lower=True, check_finite=False) ** 2
        remainder = expansion.compute_diagonal(inputs) - explained.sum(axis=0)
        return self.posterior.amplitude * np.maximum(remainder, 0)

    def _select_kernel_inputs(self, inputs: Floats) -> Floats:
        return inputs[:, self.used.searchsorted(self.expansion.columns)]


def build_kernel_uncertainty(
    design: Design, dataset: Dataset, fit: Fit, variables: Sequence[str], is_curve: bool
) -> KernelUncertainty:
    """Without `variables`, the landmarks are extracted rows, so that a saved file can hold them.

    With them, those variables and their confounders get linear terms without shrinkage, and if
    `is_curve` the variables also get squares. An unselected variable thus has an interval too.
    """
    expansion = fit.predictor
    assert isinstance(expansion, KernelExpansion)
    if len(dataset) > MAX_TESTED_ROWS:
        dataset = dataset.select_rows(_sample_indices(len(dataset), MAX_TESTED_ROWS))
    dense = replace(expansion, rows=dataset.matrix.extract_dense_columns(expansion.columns))
    if not variables:
        empty = np.zeros(0, dtype=np.intp)
        return _project_posterior(
            _fit_process(design, dataset, fit, dense, empty, empty), expansion
        )
    groups = design.specification.group_by_variable(np.arange(dataset.matrix.shape[1]))
    own = np.unique([j for name in variables for j in groups.get(name, ())]).astype(np.intp)
    free = np.union1d(own, _select_controls(dataset, own, expansion.columns))
    squared = own[[is_curve and len(np.unique(dataset.x[:, j])) > 2 for j in own]]
    if not is_curve:
        # A Laplacian process has no derivative, so an added one would swamp a slope's variance.
        parts = tuple(each for each in dense.components if each.kernel != "laplacian")
        dense = replace(dense, components=parts)
    return _fit_process(design, dataset, fit, dense, free, squared)


def _project_posterior(full: KernelUncertainty, expansion: KernelExpansion) -> KernelUncertainty:
    """Express `full` by the rows of `expansion`. What that loses scales the row variance."""
    posterior, inputs = full.posterior, full.expansion.rows
    inputs = inputs[_sample_indices(len(inputs), MAX_SAMPLED_ROWS)]
    landmarks = _select_landmarks(expansion)[0]
    reduced = replace(posterior, landmarks=landmarks, amplitude=1.0)
    source = KernelUncertainty.from_posterior(expansion, reduced)
    features = source.compute_gradients(inputs)
    targets = full.compute_gradients(inputs) @ np.column_stack([posterior.mean, posterior.root])
    solved = np.linalg.lstsq(features, targets, rcond=None)[0]
    lost = np.sum((targets - features @ solved) ** 2) + np.sum(full.compute_row_variance(inputs))
    remainder = np.sum(source.compute_row_variance(inputs))
    amplitude = lost / remainder if lost < posterior.amplitude * remainder else posterior.amplitude
    root = np.transpose(np.linalg.qr(solved[:, 1:].T, mode="r"))
    reduced = KernelPosterior(landmarks, solved[:, 0], root, float(amplitude), posterior.dof)
    return replace(source, posterior=reduced)


def _sample_indices(count: int, limit: int) -> Ints:
    return np.sort(np.random.default_rng(0).permutation(count)[:limit])


def _select_landmarks(expansion: KernelExpansion) -> tuple[Ints, Floats]:
    """Return the most informative of the expansion's rows, and their Cholesky factor."""
    count = len(expansion.rows) * bool(len(expansion.columns))
    candidates = _sample_indices(count, MAX_SAMPLED_ROWS)
    independent, factor = _factorize_kernel(expansion, expansion.rows[candidates])
    limit = _MAX_LANDMARK_COUNT
    return candidates[independent[:limit]], factor[:limit, :limit]


def _fit_process(
    design: Design, dataset: Dataset, fit: Fit, expansion: KernelExpansion, free: Ints,
    squared: Ints,
) -> KernelUncertainty:  # fmt: skip
    landmarks, factor = _select_landmarks(expansion)
    posterior = KernelPosterior(landmarks, np.zeros(0), np.zeros((0, 0)), 0.0, np.inf)
    powers = np.repeat([1, 2], [len(free), len(squared)])
    values = dataset.matrix.extract_dense_columns(free := np.append(free, squared))
    centers, scales = values.mean(axis=0) * design.layout.intercept, np.ptp(values, axis=0)
    used, scales = np.union1d(free, expansion.columns), np.where(scales > 0, scales, 1.0)
    source = KernelUncertainty(expansion, posterior, used, free, centers, scales, powers)
    # In these coordinates the landmarks' coefficients have a standard normal prior.
    transform, start = np.eye(1 + len(free) + len(landmarks)), 1 + len(free)
    transform[0, 0] = design.layout.intercept
    transform[start:, start:] = np.linalg.inv(factor).T
    features = source.compute_gradients(dataset.matrix.extract_dense_columns(used)) @ transform
    linear = fit.predictor.predict_linear(expansion.rows)
    for _ in range(1 if fit.family.is_least_squares else _SCORING_STEP_COUNT):
        mean, root, amplitude, dof = _compute_posterior(
            dataset, fit.family, linear, features, start
        )
        linear = features @ mean
    posterior = KernelPosterior(landmarks, transform @ mean, transform @ root, amplitude, dof)
    return replace(source, posterior=posterior)


def _factorize_kernel(expansion: KernelExpansion, rows: Floats) -> tuple[Ints, Floats]:
    """Return independent rows, the most informative first, and their Cholesky factor."""
    matrix = expansion.compute_kernel(rows, rows)
    if not matrix.any():
        return np.zeros(0, dtype=np.intp), np.zeros((0, 0))
    tolerance = RANK_TOLERANCE / 100 * matrix.diagonal().max()
    factor, pivots, rank, _ = lapack.dpstrf(matrix, lower=True, tol=tolerance)
    return pivots[:rank].astype(np.intp) - 1, np.tril(factor[:rank, :rank])


def _select_controls(dataset: Dataset, own: Ints, selected: Ints) -> Ints:
    """Return the columns that predict `own`, and those `selected` unless they are too many."""
    x, others = standardize_columns(dataset.x), np.delete(np.arange(dataset.x.shape[1]), own)
    controls = others[select_features(x[:, others], x[:, own])[0]] if len(own) else own
    is_few = len(selected) <= _MAX_FREE_SHARE * len(dataset)
    return np.union1d(controls, selected) if is_few else controls


def _compute_posterior(
    dataset: Dataset, family: Family, linear: Floats, features: Floats, free_count: int
) -> tuple[Floats, Floats, float, float]:
    """Expand around `linear`, and return a `KernelPosterior`'s last fields. Free features lead."""
    point = Iterate(Loss.from_dataset(dataset, family), None, linear)
    weights = point.working_weights
    if family.has_nuisance_parameters:
        # A robust loss's variance follows from its mean curvature, not from its working weights.
        curvature = point.estimate_curvatures(EPSILON**0.5 * np.abs(linear).max()).sum()
        weights = point.loss.weights * (curvature / point.loss.weights.sum() or 1.0)
    roots = np.sqrt(weights)
    x, y = features * roots[:, None], roots * linear + point.scores / roots
    # Project the free features out, and diagonalise the rest.
    gram = x[:, :free_count].T @ x[:, :free_count]
    precisions = _FREE_PRECISION * np.where(gram.diagonal() > 0, gram.diagonal(), 1.0)
    values, vectors = np.linalg.eigh(gram + np.diag(precisions))
    whiten = vectors / np.sqrt(values)
    basis = x[:, :free_count] @ whiten
    slopes, free_mean = basis.T @ x[:, free_count:], basis.T @ y
    free_mean += basis.T @ (y - basis @ free_mean)
    rest, residuals = x[:, free_count:] - basis @ slopes, y - basis @ free_mean
    eigenvalues, axes = np.linalg.eigh(rest.T @ rest)
    eigenvalues, rest = np.maximum(eigenvalues, 0), rest @ axes
    if (dof := dataset.observation_count - np.sum(basis**2)) < 2:
        raise NotEstimable("The rows are too few for an interval.")
    moments, total = residuals @ rest, residuals @ residuals
    ridges = _RELATIVE_RIDGES * (np.sum(x[:, free_count:] ** 2) or 1.0)
    deviances = total - (moments**2 / (eigenvalues + ridges)).sum(axis=1)
    deviances = np.maximum(deviances, 100 * EPSILON * total + TINY)
    losses = family.compute_misfit(deviances, dof) + np.log1p(eigenvalues / ridges).sum(axis=1)
    # Losses are rounded, so that a kernel which the free features span gets the weakest signal.
    best = losses.round(3).argmin()
    ridge, dispersion = ridges[best, 0] / _VARIANCE_INFLATION, deviances[best] / dof
    dispersion = dispersion if family.has_scale else max(dispersion * (not family.is_binary), 1.0)
    deviations = 1 / np.sqrt(eigenvalues + ridge)
    basis, moments = np.hstack([basis, rest * deviations]), moments * deviations
    residuals -= basis[:, free_count:] @ moments
    covariance, dof = _compute_sandwich(dataset, basis, residuals)
    # What the rows leave undetermined keeps its prior variance.
    covariance += dispersion * (np.eye(len(covariance)) - basis.T @ basis)
    values, vectors = np.linalg.eigh(covariance)
    axes = axes * deviations
    transform = np.block([[whiten, -whiten @ slopes @ axes], [np.zeros(slopes.T.shape), axes]])
    root = transform @ (vectors * np.sqrt(np.maximum(values, 0)))
    return transform @ np.append(free_mean, moments), root, float(dispersion / ridge), dof


def _compute_sandwich(dataset: Dataset, basis: Floats, residuals: Floats) -> tuple[Floats, float]:
    """Return the covariance of `basis.T @ noise` by the jackknife, and its degrees of freedom."""
    counts, leverages = dataset.row_counts, np.einsum("ij,ij->i", basis, basis)
    dof = dataset.observation_count - leverages.sum()
    clusters = assign_error_clusters(dataset, residuals * np.sqrt(counts))
    if clusters is None:
        scales = residuals / np.sqrt(counts) / np.maximum(1 - leverages / counts, EPSILON**0.25)
        scores = basis * scales[:, None]
        return scores.T @ scores, float(max(dof, 1))
    order = np.argsort(clusters, kind="stable")
    parts = []
    for rows in np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1):
        _, singular, axes = np.linalg.svd(basis[rows], full_matrices=False)
        inflation = 1 / np.maximum(1 - singular**2, EPSILON**0.25)
        parts.append((axes @ (residuals[rows] @ basis[rows]) * inflation) @ axes)
    scores = np.array(parts)
    return scores.T @ scores, float(max(min(dof, len(parts) - 1), 1))
