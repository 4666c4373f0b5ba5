"""What one column holds: numbers, levels, or neither."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.errors import SporestatsError
from sporestats.design.tables import NOT_A_NUMBER, classify_dtype
from sporestats.design.text import NUMBER, describe_dates, describe_text_numbers

Level = str | bool | int | float

TIME_TYPES = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period"}


class Column(NamedTuple):
    """`numbers` is None unless the column is numeric; `error` says why it cannot be a term."""

    name: str
    raw: pd.Series
    missing: Flags
    numbers: Floats | None = None
    error: str = ""
    factorized: tuple[Ints, list[Any]] | None = None

    def require_numbers(self) -> Floats:
        if self.numbers is not None:
            return self.numbers
        if self.error:
            raise SporestatsError(self.error)
        codes, values = factorize_values(self.name, self.raw)
        if invalid := [value for value in values if not isinstance(value, Real | np.bool_)]:
            raise SporestatsError(f"{self.name!r} must be numeric, but holds {invalid[0]!r}.")
        return np.array([*values, np.nan], dtype=float)[codes]

    def copy_values(self, rows: Flags | slice, as_labels: bool = True) -> pd.Series:
        """Copy the values on rows where none is missing: as given, or else as floats."""
        if not as_labels:
            return pd.Series(self.require_numbers()[rows], name=self.name, copy=True)
        values = pd.Series(self.raw.array[rows], copy=True, name=self.name)
        if values.dtype != bool and infer_dtype(values) == "boolean":
            return values.astype(bool)
        return values


def read_numbers(name: str, raw: pd.Series) -> Floats:
    """Return a column that has to be numeric as floats, possibly a view of the user's data."""
    if isinstance(raw.dtype, np.dtype) and raw.dtype.kind in "fiub":
        return raw.to_numpy(float)
    return read_column(name, raw).require_numbers()


def read_column(name: str, raw: pd.Series) -> Column:
    is_numeric = classify_dtype(raw.dtype) != NOT_A_NUMBER
    if is_numeric or (raw.dtype == object and infer_dtype(raw) in ("floating", "integer")):
        numbers = raw.to_numpy(float, na_value=np.nan)
        return Column(name, raw, np.isnan(numbers), numbers)
    if raw.dtype.kind == "b" or isinstance(raw.dtype, pd.CategoricalDtype):
        return Column(name, raw, raw.isna().to_numpy())
    codes, values = factorize_values(name, raw)
    texts = [str(value).strip() for value in values]
    missing = np.array([not text for text in texts] + [True])[codes]
    if (kind := infer_dtype(values)) in TIME_TYPES:
        return Column(name, raw, missing, error=describe_dates(name, values[0]))
    if kind == "complex":
        return Column(name, raw, missing, error=f"{name!r} is complex. Take its real part.")
    nonblank = list(filter(None, texts))
    if (error := describe_text_numbers(name, nonblank)) or not all(map(NUMBER.fullmatch, nonblank)):
        return Column(name, raw, missing, None, error, (codes, values))
    numbers = np.array([float(text or "nan") for text in texts] + [np.nan])
    return Column(name, raw, missing, numbers[codes])


def factorize_values(name: str, raw: Any) -> tuple[Ints, list[Any]]:
    """Return codes, with -1 for a missing value, and the values that they stand for."""
    try:
        codes, values = pd.factorize(raw)
    except (TypeError, NotImplementedError):
        raise SporestatsError(
            f"{name!r} holds lists or other containers. Give each value a column of its own."
        ) from None
    return codes, list(values.tolist())


def convert_to_level(value: Any) -> Level:
    """Return plain data, so that 2, 2.0 and a NumPy 2 are one level, which can be saved."""
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) in (str, bool, int, float) else str(value)


def list_levels(name: str, raw: pd.Series) -> list[Any]:
    """Return the values that occur: in a categorical's own order, or else sorted."""
    if isinstance(raw.dtype, pd.CategoricalDtype):
        return raw.cat.remove_unused_categories().cat.categories.tolist()
    values = factorize_values(name, raw)[1]
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=str)


def encode_levels(name: str, raw: Any, levels: Sequence[Level]) -> tuple[Ints, list[Any]]:
    """Return each row's index in `levels` (-1 if missing or unseen), and the unseen values."""
    codes, values = factorize_values(name, raw)
    level_indices = {level: j for j, level in enumerate(levels)}
    indices = [level_indices.get(convert_to_level(value), -1) for value in values]
    unseen = [v for v, j in zip(values, indices, strict=True) if j < 0 and str(v).strip()]
    return np.array([*indices, -1])[codes], unseen
