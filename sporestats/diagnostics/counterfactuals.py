"""Training rows with some variables' values replaced, and average predictions over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sporestats.core.arrays import MIN_BLOCK_ROWS, Floats, Ints, iterate_row_blocks
from sporestats.core.families import Family
from sporestats.core.families.base import LINKS
from sporestats.design import Design
from sporestats.diagnostics.uncertainty import Uncertainty

# Limit on the gradient values behind one average, which take about a second.
_MAX_GRADIENT_VALUES = 2**26


class Rows:
    """The design `columns` on some training rows, each of which stands for its weight."""

    def __init__(self, design: Design, columns: Ints, rows: Ints, weights: Floats) -> None:
        self.design, self.columns, self.rows, self.weights = design, columns, rows, weights
        self.inputs = design.dataset.matrix.extract_dense_columns(columns, rows)
        self._indices = design.specification.group_by_variable(columns)
        self._values: dict[str, Any] = {}

    @classmethod
    def from_sample(cls, design: Design, columns: Ints, max_count: int) -> "Rows":
        """Take all rows, or else `max_count` of them at random, weighted by their frequencies."""
        counts = design.dataset.row_counts
        if len(counts) > max_count:
            counts = np.random.default_rng(0).multinomial(max_count, counts / counts.sum())
        return cls(design, columns, np.flatnonzero(counts), counts[counts > 0].astype(float))

    @classmethod
    def from_budget(cls, design: Design, uncertainty: Uncertainty) -> "Rows":
        """Take all rows, unless their gradients would exceed `_MAX_GRADIENT_VALUES`."""
        first = design.dataset.matrix.extract_dense_columns(uncertainty.columns, slice(1))
        width = max(uncertainty.compute_gradients(first).shape[1], 1)
        return cls.from_sample(design, uncertainty.columns, _MAX_GRADIENT_VALUES // width)

    def get_values(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self.design.build_frame([name])[name].array[self.rows]
        return self._values[name]

    def build_inputs(self, changes: Mapping[str, Any]) -> Floats:
        """Return `inputs` with each variable in `changes` set to one value, or one for each row."""
        specification, inputs = self.design.specification, self.inputs.copy()
        indices = {j: name for name in changes for j in self._indices.get(name, ())}
        for j in [j for j in indices if specification.is_plain(self.columns[j])]:
            inputs[:, j] = changes[indices.pop(j)]
        if indices:
            columns, index = self.columns[list(indices)], pd.RangeIndex(len(inputs))
            data = {
                name: pd.Series(changes[name] if name in changes else self.get_values(name), index)
                for name in specification.get_variables(columns)
            }
            inputs[:, list(indices)] = specification.build_columns(data, columns, warn=False)
        return inputs


class Scale(NamedTuple):
    """An average is `outer(mean(inner(prediction)))`, where each names a link."""

    inner: str
    outer: str


def average_predictions(
    uncertainty: Uncertainty,
    family: Family,
    scale: Scale,
    inputs: Floats,
    weights: Floats,
    offset: Floats | float = 0.0,
) -> Floats:
    """Return the average over the rows where it is defined, followed by its gradient."""
    with np.errstate(all="ignore"):
        values, slopes = transform_linear(
            uncertainty.predict_linear(inputs) + offset, family, scale
        )
        shares = weights * (is_defined := np.isfinite(values))
        shares, outer = shares / shares.sum(), LINKS[scale.outer]
        mean = shares[is_defined] @ values[is_defined] if is_defined.any() else np.nan
        rows, factors = np.flatnonzero(is_defined), shares * slopes
        blocks = [rows[block] for block in iterate_row_blocks(max(len(rows), 1), MIN_BLOCK_ROWS)]
        gradient = sum(factors[b] @ uncertainty.compute_gradients(inputs[b]) for b in blocks)
        return np.append(outer.apply(mean), gradient / outer.differentiate(mean))


def transform_linear(linear: Floats, family: Family, scale: Scale) -> tuple[Floats, Floats | float]:
    """Return `inner` of the predicted mean, and its derivative in the linear predictor."""
    if scale.inner == family.link:
        return linear, 1.0
    mean, inner = family.predict_response(linear), LINKS[scale.inner]
    return inner.apply(mean), LINKS[family.link].differentiate(mean) / inner.differentiate(mean)
