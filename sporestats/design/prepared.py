"""The data of one model, ready to fit: its rows, its columns and the notes on them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
from patsy import ModelDesc, PatsyError

from sporestats.core.arrays import BLOCK_VALUE_COUNT, Flags, Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.errors import OptionError, format_list
from sporestats.core.layout import Layout
from sporestats.design.columns import Level
from sporestats.design.limits import find_columns, reject_rows
from sporestats.design.rows import encode_labels, is_name
from sporestats.design.specification import DesignSpecification
from sporestats.design.syntax import parse_column_name, translate_r_tokens
from sporestats.design.tables import Table


@dataclass(frozen=True, eq=False)
class Design:
    """A private copy of a model's data.

    Attributes
    ----------
    event : the response's level that counts as 1, if it has levels.
    row_mask : which of the original rows are in `dataset`, or a slice of all.
    raw : the variables that are not design columns themselves, on the rows in use.
    other_columns : the rest of the data, on the original rows, in case `fit` names one.
    """

    dataset: Dataset
    layout: Layout
    specification: DesignSpecification
    response: str
    event: Level | None
    row_mask: Flags | slice
    raw: Mapping[str, pd.Series]
    other_columns: Table
    reader_notes: tuple[str, ...] = ()

    @cached_property
    def index(self) -> pd.Index:
        index, row_count = self.other_columns.index, self.other_columns.row_count
        return (pd.RangeIndex(row_count) if index is None else index)[self.row_mask]

    @property
    def dropped_count(self) -> int:
        return self.other_columns.row_count - len(self.dataset)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return (*self.reader_notes, *self._describe_columns())

    def _describe_columns(self) -> Iterator[str]:
        x, y, names = self.dataset.x, self.dataset.y, self.layout.column_names
        if y.min() == y.max():
            yield f"The response {self.response!r} is constant."
        elif len(equal := find_columns(x, lambda rows, j: x[rows, j] == y[rows, None])):
            yield f"Equal to the response: {format_list([names[j] for j in equal], 5)}."
        constant = find_columns(x, lambda rows, j: x[rows, j] == x[0, j])
        if len(constant):
            yield f"Constant on the rows in use: {format_list([names[j] for j in constant], 5)}."
        pairs = _find_copies(x, constant)
        if copies := [f"{names[j]!r} is a copy of {names[first]!r}" for j, first in pairs]:
            yield f"{format_list(copies, 5, str)}. The data cannot tell copies apart."

    def get_term_index(self, name: Any, option: str) -> int:
        """Return the index of the term that a user names, by its column or as a formula would."""
        return find_term(self._term_indices, name, option)

    @cached_property
    def _term_indices(self) -> dict[str, int]:
        return {name: t for t, name in enumerate(self.layout.term_names)}

    def encode_labels(self, values: Any, option: str) -> Ints:
        """Return labels over the original rows, or a named column, as codes on the rows in use."""
        if is_name(values) and str(values) in self.specification.variable_indices:
            return pd.factorize(self._get_variable(str(values)))[0]
        codes = encode_labels(values, self.other_columns, option)[self.row_mask]
        reject_rows(option, codes < 0, "missing")
        return pd.factorize(codes)[0]

    def build_frame(self, variables: Iterable[str]) -> pd.DataFrame:
        """Return those variables on the rows in use."""
        return pd.DataFrame({name: self._get_variable(name) for name in variables}, self.index)

    def compute_ranges(self, variables: Iterable[str]) -> dict[str, tuple[float, float]]:
        """Return the minimum and maximum of each of those variables that is numeric."""
        numeric = (name for name in variables if name not in self.specification.label_variables)
        values = {name: np.asarray(self._get_variable(name)) for name in numeric}
        return {name: (float(v.min()), float(v.max())) for name, v in values.items()}

    def _get_variable(self, name: str) -> Any:
        if name in self.raw:
            return self.raw[name].array
        is_match = self.specification.source == self.specification.variable_indices[name]
        return self.dataset.x[:, is_match.argmax()]


def find_term(term_indices: Mapping[str, int], name: Any, option: str) -> int:
    for label in _generate_aliases(str(name), term_indices):
        if label in term_indices:
            return term_indices[label]
    terms = format_list(list(term_indices))
    raise OptionError(f"{option} names {name!r}, which is not a term. The terms are {terms}.")


def _generate_aliases(name: str, term_names: Iterable[str]) -> Iterator[str]:
    """Yield `name` as given, with patsy's spacing and without `Q`, and in any order."""
    yield from (name, f"`{name}`")
    try:
        (term,) = ModelDesc.from_formula(f"0 + {translate_r_tokens(name)}").rhs_termlist
        label = ":".join(parse_column_name(f.code, ()) or f.code for f in term.factors)
    except (PatsyError, ValueError, SyntaxError, TokenError, AssertionError):
        return
    yield label
    parts = sorted(label.split(":"))
    yield from (other for other in term_names if sorted(other.split(":")) == parts)


def _find_copies(x: Floats, excluded: Ints) -> Iterator[tuple[int, int]]:
    """Yield each column that equals an earlier one, with the first of those."""
    head = x[: BLOCK_VALUE_COUNT // x.shape[1] + 1]
    checksums = (head * np.sqrt(np.arange(len(head)) + np.pi)[:, None]).sum(axis=0)
    candidates = np.flatnonzero(pd.Index(checksums).duplicated(keep=False))
    first_by_hash: dict[int, int] = {}
    for j in np.setdiff1d(candidates, excluded).tolist():
        # Adding 0 gives -0.0 the bytes of 0.0.
        if (first := first_by_hash.setdefault(hash((x[:, j] + 0.0).tobytes()), j)) != j:
            yield j, first
