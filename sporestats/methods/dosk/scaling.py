"""From a `Dataset` to the standardised, merged rows that the kernel solvers fit."""

from dataclasses import dataclass, replace

import numpy as np

from sporestats.core.arrays import Flags, Floats, Ints, encode_rows, merge_rows
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.kernels import Encoding
from sporestats.core.layout import Layout
from sporestats.methods.dosk.coefficients import TUNING_TOLERANCE
from sporestats.methods.dosk.data import KernelData, PureError
from sporestats.solvers.dependence import find_clusters
from sporestats.solvers.irls import Iterate, Loss
from sporestats.solvers.outliers import find_outliers, find_predictor_outliers


@dataclass(frozen=True, eq=False)
class ScaledProblem:
    """`dataset` has the response `(y - center) / scale`, and `data` has its replicates merged.

    Row i of `dataset` is part of row `codes[i]` of `data`, whose first part is `first_rows`.
    The order of `data` depends only on the rows' values, and so do random draws from it.
    The weights of both include any precisions that `variance_slope` implies.
    """

    dataset: Dataset
    codes: Ints
    first_rows: Ints
    data: KernelData
    encoding: Encoding
    center: float
    scale: float
    variance_slope: float = 0.0

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, layout: Layout, family: Family, standardize: bool
    ) -> "ScaledProblem":
        dataset, center, scale = _scale_response(dataset, family, layout.intercept, standardize)
        # A mean stands for its replicates only in an exponential family.
        keys = dataset.settings, dataset.groups, dataset.y
        codes = encode_rows(k for k in keys[: 2 + family.has_nuisance_parameters] if k is not None)
        first_rows, y, weights = merge_rows(codes, dataset.y, dataset.total_weights)
        encoding = Encoding.from_dataset(dataset, layout, standardize)
        x = encoding.encode(dataset.x if len(y) == len(dataset) else dataset.x[first_rows])
        order = _sort_rows(x, y)
        codes, first_rows = np.argsort(order)[codes], first_rows[order]
        is_extreme = find_predictor_outliers(dataset)[first_rows]
        data = KernelData(
            x[order],
            y[order],
            weights[order] / (weights.mean() if family.has_scale else 1),
            encoding.term_of_input,
            layout.kept,
            family,
            layout.intercept,
            None if dataset.offset is None else dataset.offset[first_rows],
            _encode_clusters(dataset, first_rows, layout, family),
            is_extreme if is_extreme.any() else None,
        )
        data = replace(data, pure_error=_estimate_pure_error(dataset, codes, data))
        return cls(dataset, codes, first_rows, data, encoding, center, scale)

    def merge_subset(self, subset: Dataset, rows: Ints) -> KernelData:
        """Return `subset`, which holds those `rows` of `dataset`, merged and scaled as `data`."""
        first_rows, y, weights = merge_rows(self.codes[rows], subset.y, subset.total_weights)
        weights *= self.data.total_weight / self.dataset.total_weights.sum()
        return replace(self.data.select_rows(self.codes[rows[first_rows]]), y=y, weights=weights)

    def build_iterate(self, solution: Iterate) -> Iterate:
        """Return a solution for `data` on the rows of `dataset`."""
        loss = Loss.from_dataset(self.dataset, solution.loss.family)
        return Iterate(loss, None, solution.linear[self.codes])

    def find_redundant_rows(self) -> Flags:
        """Return the ordered rows that thinning to the effective count leaves out.

        The marginal likelihood would take their autocorrelated noise for a smooth function.
        """
        dataset = self.dataset
        if dataset.times is None or dataset.groups is not None:
            return np.zeros(len(dataset), dtype=bool)
        is_retained = np.zeros(len(self.data), dtype=bool)
        order = np.argsort(dataset.times[self.first_rows], kind="stable")
        is_retained[order[:: round(dataset.design_effect)]] = True
        return ~is_retained[self.codes]

    def find_response_outliers(self) -> Flags:
        """Return the rows of `dataset` whose response is far from all others, on the link's scale.

        A linear fit readmits the rows that it predicts, such as the tail of a skewed predictor.
        """
        dataset, data = self.dataset, self.data
        outliers = np.zeros(len(dataset), dtype=bool)
        if data.family.is_binary:
            return outliers
        linear = Loss.from_dataset(dataset, data.family).build_initial_iterate().linear
        working = replace(dataset, y=dataset.y if data.family.link == "identity" else linear)
        outliers = find_outliers(np.empty((len(dataset), 0)), working, outliers, True)
        if outliers.any() and 2 * dataset.x.shape[1] < len(data):
            columns = dataset.x[:, np.ptp(dataset.x[~outliers], axis=0) > 0]
            outliers &= find_outliers(columns, working, outliers.copy(), True)
        return outliers


def _scale_response(
    dataset: Dataset, family: Family, intercept: bool, standardize: bool
) -> tuple[Dataset, float, float]:
    """Centre and scale the response of a location-scale family, which absorbs the offset."""
    if not (family.link == "identity" and np.isinf(family.response_bounds).all()):
        return dataset, 0.0, 1.0
    y = dataset.subtract_offset()
    mean, scale = family.fit_null_model(y, dataset.total_weights), 1.0
    if standardize:
        variance = np.average((y - mean) ** 2, weights=dataset.total_weights)
        scale = float(np.sqrt(variance)) or abs(mean) or 1.0
    return replace(dataset, y=(y - mean * intercept) / scale, offset=None), mean * intercept, scale


def _sort_rows(x: Floats, y: Floats) -> Ints:
    """Order by the response and then by a linear score, neither of which depends on any order."""
    with np.errstate(over="ignore"):
        return np.lexsort(np.array([x @ ((y - y.mean()) @ x), y], dtype=np.float32))


def _encode_clusters(
    dataset: Dataset, first_rows: Ints, layout: Layout, family: Family
) -> Ints | None:
    """Return a column of codes for the groups' effect, and one for overdispersion, as needed.

    A short-range kernel would otherwise imitate these effects with irrelevant terms.
    """
    rows, effects = np.arange(len(first_rows)), []
    is_grouped = dataset.groups is not None and find_clusters(dataset) is not None
    clusters = dataset.clusters[first_rows] if is_grouped else rows
    if len(np.unique(clusters)) < len(rows):
        effects.append(encode_rows([clusters]))
    # A kept factor that determines the group already has that effect.
    for term in np.flatnonzero(layout.kept & layout.is_factor):
        levels = encode_rows(dataset.x[np.ix_(first_rows, layout.term_of_column == term)].T)
        if encode_rows([levels, clusters]).max() == levels.max():
            effects = []
    # A single binary outcome has no dispersion, and ungrouped replicates show theirs as pure error.
    is_replicated = dataset.observation_count >= 2 * len(rows)
    if not family.has_scale and (is_grouped if is_replicated else not family.is_binary):
        effects.append(rows)
    return np.column_stack(effects) if effects else None


def _estimate_pure_error(dataset: Dataset, codes: Ints, data: KernelData) -> PureError:
    """Give the pure error the degrees of freedom that `effective_count` adds to the merged rows.

    It has none if each merged row is a whole group, as for sampled settings with a lack of fit.
    Settings that fill a grid form no groups, and keep at least one to favour fitting every cell.
    """
    repeat_count = dataset.observation_count - len(data)
    if dataset.cluster_count == len(data) or not repeat_count or find_clusters(dataset) is None:
        return PureError()
    deviances = data.family.compute_deviance(dataset.y, data.y[codes])
    deviance = float(np.average(deviances, weights=dataset.total_weights)) * data.total_weight
    dispersion, dof = deviance / repeat_count, max(dataset.effective_count - len(data), 0)
    # Exact copies measure no noise, and the floor bounds what they contribute to the evidence.
    floor = TUNING_TOLERANCE * data.initial_iterate.deviance / len(data)
    dof *= deviance > np.finfo(float).eps * data.initial_iterate.deviance
    if dataset.groups is None and dof < 1:
        dispersion, dof = max(dispersion, floor), 1
    return PureError(dispersion, dof / len(data))
