"""What terms multiply: a column or an expression, as a numeric matrix or as codes of levels."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.errors import LimitError, SporestatsError, format_list
from sporestats.design.columns import (
    Column,
    Level,
    convert_to_level,
    encode_levels,
    list_levels,
    read_column,
    read_numbers,
)
from sporestats.design.expressions import Expression
from sporestats.design.limits import MAX_LEVELS, check_values, reject_rows

# Tolerance, relative to a column's magnitude, for rounding in two evaluations of an expression.
_TOLERANCE = np.sqrt(np.finfo(float).eps)


@dataclass(frozen=True, eq=False)
class Input:
    """A data column named `label`, or an expression. A factor has `levels`.

    `levels_are_text` marks levels such as dates and intervals, which are identified by their
    text, and `needs_floats` an expression that is wrong on its columns' own dtypes.
    """

    label: str
    expression: Expression | None = None
    levels: tuple[Level, ...] | None = None
    width: int = 1
    levels_are_text: bool = False
    needs_floats: bool = False

    @property
    def variables(self) -> tuple[str, ...]:
        return self.expression.variables if self.expression else (self.label,)

    @property
    def label_variables(self) -> frozenset[str]:
        if self.expression:
            return self.expression.label_variables
        return frozenset(() if self.levels is None else self.variables)

    def evaluate(self, columns: Mapping[str, pd.Series]) -> tuple[NDArray[Any], list[Any]]:
        """Return a matrix or a factor's codes on complete rows, and any unseen levels."""
        value = self.expression.evaluate(columns) if self.expression else columns[self.label]
        value = _check_shape(self.label, _unwrap_factor(value), len(columns[self.variables[0]]))
        if self.levels is not None:
            return encode_levels(self.label, value, self.levels)
        matrix = _convert_to_matrix(self.label, value)
        if matrix.shape[1] != self.width:
            raise SporestatsError(f"`{self.label}` no longer gives {self.width} columns.")
        return matrix, []


class InputValues(NamedTuple):
    """An input, its values on the training rows, and the contrast that the user gave it."""

    input: Input
    values: NDArray[Any]
    contrast: Any = None


def learn_column(column: Column, rows: Flags | slice) -> InputValues:
    if column.numbers is None:
        return _learn_factor(Input(column.name), column.copy_values(rows))
    check_values(column.name, column.numbers[rows])
    return InputValues(Input(column.name), column.numbers[rows][:, None])


def learn_expression(
    expression: Expression,
    columns: Mapping[str, Column],
    rows: Flags | slice,
    frequencies: Ints | None,
    is_predictor: bool = True,
) -> InputValues:
    used = [columns[name] for name in expression.variables]
    labels = expression.label_variables | {c.name for c in used if c.numbers is None}
    errors = [c.error for c in used if c.error and c.name not in expression.label_variables]
    expression = replace(expression, label_variables=labels)
    arguments = {c.name: c.copy_values(rows, c.name in labels) for c in used}
    try:
        value = expression.evaluate(arguments, frequencies)
        row_count = len(arguments[used[0].name])
        learned = _learn_value(Input(expression.code, expression), value, row_count, bool(errors))
    except SporestatsError as error:
        if errors:
            raise SporestatsError(errors[0]) from error
        raise
    if is_predictor and not _is_elementwise(expression):
        _check_row_independence(learned, arguments)
    stored = {c.name: c.copy_values(rows) for c in used if c.raw.dtype != arguments[c.name].dtype}
    is_text = any(series.dtype.kind not in "fiu" for series in stored.values())
    if stored and (is_text or not _reproduces(learned.input, arguments | stored, learned.values)):
        return learned._replace(input=replace(learned.input, needs_floats=True))
    return learned


def _learn_value(source: Input, value: Any, row_count: int, has_errors: bool) -> InputValues:
    data = _unwrap_factor(value)
    is_declared, data = data is not value, _check_shape(source.label, data, row_count)
    if isinstance(data, pd.Series):
        column = read_column(source.label, data)
        if is_declared or column.numbers is None:
            reject_rows(source.label, column.missing, "undefined (NaN)")
            if is_declared:
                return _learn_factor(source, data, value.levels, value.contrast)
            if column.error or (has_errors and data.dtype.kind != "b"):
                raise SporestatsError(column.error)
            return _learn_factor(source, data)
    elif is_declared:
        raise SporestatsError(f"`{source.label}` needs one column to make a factor of.")
    matrix = _convert_to_matrix(source.label, data)
    check_values(source.label, matrix)
    return InputValues(replace(source, width=matrix.shape[1]), matrix)


def _learn_factor(
    source: Input, data: pd.Series, declared_levels: Any = None, contrast: Any = None
) -> InputValues:
    values = list_levels(source.label, data)
    levels = tuple(dict.fromkeys(map(convert_to_level, values)))
    if len(levels) > MAX_LEVELS:
        raise LimitError(
            f"{source.label!r} has {len(levels):,} levels; the limit is {MAX_LEVELS:,}. Merge its "
            "rare levels, leave it out, or pass it as groups= if it names clusters of rows."
        )
    if declared_levels is not None:
        if not pd.api.types.is_list_like(declared_levels):
            raise SporestatsError(f"In `{source.label}`, levels must be a list of the levels.")
        declared, present = map(convert_to_level, declared_levels), set(levels)
        levels = tuple(level for level in declared if level in present or contrast is not None)
    codes, unseen = encode_levels(source.label, data, levels)
    if unseen:
        raise SporestatsError(f"In `{source.label}`, levels lacks {format_list(unseen)}.")
    are_text = any(convert_to_level(value) != value for value in values)
    return InputValues(replace(source, levels=levels, levels_are_text=are_text), codes, contrast)


def _unwrap_factor(value: Any) -> Any:
    """patsy's `C` returns an object that holds its arguments."""
    return value.data if type(value).__module__ == "patsy.categorical" else value


def _check_shape(label: str, value: Any, row_count: int) -> pd.Series | NDArray[Any]:
    if not isinstance(value, pd.Series | pd.Categorical):
        try:
            value = np.asarray(value)
        except ValueError:
            value = np.empty(())
    if value.ndim not in (1, 2) or len(value) != row_count or 0 in value.shape[1:]:
        raise SporestatsError(f"`{label}` must give a value for each of the {row_count:,} rows.")
    return pd.Series(value, copy=False) if value.ndim == 1 else value


def _convert_to_matrix(label: str, value: pd.Series | NDArray[Any]) -> Floats:
    if isinstance(value, pd.Series):
        return read_numbers(label, value)[:, None]
    if value.dtype.kind not in "fiub":
        raise SporestatsError(f"`{label}` gives several columns, so they must be numeric.")
    return value.astype(float, copy=False)


def _reproduces(
    source: Input, columns: Mapping[str, pd.Series], expected: NDArray[Any], row: int | None = None
) -> bool:
    """Return whether `source` gives `expected` on `columns`, or on their `row` by itself."""
    tolerance = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if row is not None:
        columns = {name: s.iloc[[row]].reset_index(drop=True) for name, s in columns.items()}
        expected = expected[[row]]
    try:
        return np.allclose(source.evaluate(columns)[0], expected, 0, tolerance, equal_nan=True)
    except SporestatsError:
        return False


def _is_elementwise(expression: Expression) -> bool:
    """Return True only if the allowlist proves it, as it does for all its methods but `isin`."""
    try:
        validator = expression.validate(expression.build_tree())
    except SporestatsError:
        return False
    return not (validator.functions or re.search(r"\.\s*isin", expression.code))


def _check_row_independence(learned: InputValues, columns: Mapping[str, pd.Series]) -> None:
    """Refuse `x - x.mean()` and its like, by evaluating extreme rows alone and among the rest."""
    source, values, _ = learned
    numeric = {name: s.to_numpy() for name, s in columns.items() if s.dtype.kind in "fiu"}
    keys = [values.reshape(len(values), -1)[:, 0], *numeric.values()]
    rows = {int(find(key)) for key in keys for find in (np.argmin, np.argmax)}
    is_valid = all(_reproduces(source, columns, values, row) for row in rows | {len(values) - 1})
    # Ties can hide a quantile on the training rows, so add a row beyond each end of their range.
    extended = {name: s.iloc[np.r_[: len(s), 0, 0]] for name, s in columns.items()}
    extended = {name: s.reset_index(drop=True) for name, s in extended.items()}
    for name in numeric.keys() - source.label_variables:
        x = numeric[name]
        extended[name] = pd.Series(np.r_[x, x.min() - np.ptp(x), x.max() + np.ptp(x)], name=name)
    with suppress(SporestatsError):  # A user's function may refuse values outside that range.
        values = source.evaluate(extended)[0]
        is_valid &= all(_reproduces(source, extended, values, row) for row in (-2, -1))
    if not is_valid:
        raise SporestatsError(
            f"`{source.label}` gives a row another value on its own than among the other rows, "
            "so it could not be repeated on new data. Use center(x), standardize(x) or fixed "
            "numbers, or compute it as a column first."
        )
