"""What every model reduces to: a procedure that maps a `Dataset` to a `Fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.families import Family
from sporestats.core.matrix import ALL, Index

Table = Mapping[str, Sequence[Any] | Floats | Ints]


class Status(Enum):
    """Why a solver stopped. `a & b` is the first failure of the two, if there is one."""

    CONVERGED = "converged"
    ITERATION_LIMIT = "stopped at its iteration limit"
    LINE_SEARCH_FAILED = "stopped because a line search failed"

    @classmethod
    def from_flag(cls, converged: bool) -> "Status":
        return cls.CONVERGED if converged else cls.ITERATION_LIMIT

    def __bool__(self) -> bool:
        return self is Status.CONVERGED

    def __and__(self, other: "Status") -> "Status":
        return other if self else self


class Predictor(Protocol):
    """An `Equation` or a `KernelExpansion`. To be saved, a new kind needs a schema entry."""

    @property
    def columns(self) -> Ints:
        """The design columns that it reads, ascending."""

    def predict_linear(self, inputs: Floats) -> Floats:
        """Predict on the link's scale from `x[:, columns]`, with NaN where undefined."""


@dataclass(frozen=True, eq=False)
class CoefficientPath:
    """Standardised coefficients of the terms that were ever active: one row per `axis` value."""

    axis_name: str
    axis: Floats
    labels: Sequence[str]
    coefficients: Floats
    chosen: float


@dataclass(frozen=True, eq=False)
class Fit:
    """A procedure's predictor, and the record of how it was found.

    Attributes
    ----------
    df : effective number of parameters, without the intercept.
    penalties : the `fit` options that reproduce this fit.
    facts : short label and value pairs for the summary's header, such as "Chosen by".
    tuning : the values tried, in columns named as in `penalties`, with `score` (lower is
        better) and, for cross-validation, `std_err`.
    screened : the design columns that a screening step kept.
    rows : indices of the training rows that the predictor holds.
    outliers : indices of the rows that were excluded from the selection of terms.
    """

    predictor: Predictor
    family: Family
    df: float
    status: Status = Status.CONVERGED
    objective: float = np.nan
    optimality: float = np.nan
    penalties: Mapping[str, Any] = field(default_factory=dict)
    facts: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    tuning: Table = field(default_factory=dict)
    history: Table = field(default_factory=dict)
    path: CoefficientPath | None = None
    screened: Sequence[int] = ()
    rows: Sequence[int] = ()
    outliers: Sequence[int] = ()

    @property
    def converged(self) -> bool:
        return bool(self.status)

    def predict_inputs(self, inputs: Floats, offset: Floats | None = None) -> Floats:
        """Predict on the response's scale from `x[:, predictor.columns]`."""
        linear = self.predictor.predict_linear(inputs)
        return self.family.predict_response(linear if offset is None else linear + offset)

    def predict(self, dataset: Dataset, rows: Index = ALL) -> Floats:
        inputs = dataset.matrix.extract_dense_columns(self.predictor.columns, rows)
        return self.predict_inputs(inputs, None if dataset.offset is None else dataset.offset[rows])


class Procedure(Protocol):
    """A model's whole algorithm, tuning included, as a picklable frozen dataclass.

    Diagnostics call it again on folds and halves of the rows. It is therefore deterministic,
    reports through `Fit.status` and `Fit.notes` and never warns, and accepts whatever a subset
    can hold: a constant column, an absent level, a constant response, two rows.
    """

    def __call__(self, dataset: Dataset) -> Fit: ...
