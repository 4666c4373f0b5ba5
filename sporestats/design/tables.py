"""A user's frame, dict or array as named columns."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sporestats.core.arrays import CACHE_VALUE_COUNT, Flags, Floats, Ints
from sporestats.core.errors import SporestatsError, format_list
from sporestats.design.limits import check_built_size, is_bounded
from sporestats.design.text import normalize_text

# How a column is stored. NumPy's own arithmetic is exact enough only on the first two.
FLOAT, INTEGER, OTHER_NUMBER, NOT_A_NUMBER = range(4)


class Table:
    """A pandas frame whose columns are identified by the text of their labels."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self.index: pd.Index | None = frame.index
        self.row_count, self.column_count = frame.shape

    @cached_property
    def names(self) -> tuple[str, ...]:
        labels = self.frame.columns
        is_text = labels.inferred_type == "string" and not labels.hasnans
        return tuple(labels.tolist() if is_text else map(str, labels.tolist()))

    @cached_property
    def positions(self) -> dict[str, int]:
        return dict(zip(self.names, range(self.column_count), strict=True))

    @cached_property
    def storage(self) -> NDArray[np.int8]:
        dtypes = self.frame.dtypes.tolist()
        if dtypes and dtypes.count(dtypes[0]) == len(dtypes):
            return np.full(len(dtypes), classify_dtype(dtypes[0]), dtype=np.int8)
        codes = {dtype: classify_dtype(dtype) for dtype in set(dtypes)}
        return np.fromiter(map(codes.__getitem__, dtypes), np.int8, len(dtypes))

    @property
    def integer_labels(self) -> frozenset[str]:
        if self.frame.columns.inferred_type not in ("integer", "mixed-integer"):
            return frozenset()
        return frozenset(str(label) for label in self.frame.columns if isinstance(label, int))

    @property
    def shadowed(self) -> frozenset[str]:
        """The column names that mean something else in a formula or in its results."""
        return frozenset(name for name in ("I", "Q", "np", "Intercept") if name in self.positions)

    def is_empty(self, rows: Flags) -> Flags:
        return self.frame[rows].isna().to_numpy().all(axis=1)

    def check_unique(self, names: Collection[str] | None = None) -> None:
        """Require that all column names, or those in `names`, occur once."""
        if len(self.positions) < self.column_count:
            counts = Counter(self.names)
            if duplicates := format_list(name for name in names or counts if counts[name] > 1):
                raise SporestatsError(f"Several columns are named {duplicates}. Rename them.")

    def get_position(self, name: str, purpose: str = "") -> int:
        if name not in self.positions:
            raise SporestatsError(f"The data has no column {name!r}{purpose}. {self._advise(name)}")
        return self.positions[name]

    def get_complement(self, positions: list[int] | Ints) -> Ints:
        return np.flatnonzero(np.bincount(positions, minlength=self.column_count) == 0)

    def get_column(self, name: str) -> pd.Series:
        if name in self.frame.columns and isinstance(column := self.frame[name], pd.Series):
            return column
        self.check_unique([name])
        return self.frame.iloc[:, self.get_position(name, ", which the model uses")]

    def copy_numbers(self, positions: Ints) -> tuple[Floats, bool]:
        """Return a private copy of numeric columns, and `is_bounded` of it."""
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        indexers: list[Ints | slice] = [positions]
        if len(runs) ** 2 <= len(positions):  # Long runs are sliced, which saves one copy.
            indexers = [slice(run[0], run[-1] + 1) for run in runs]
        if 2 * len(positions) > self.column_count and self.storage.max() < OTHER_NUMBER:
            # Slicing a frame that has a block for each column costs more than converting it.
            matrix = self.frame.to_numpy(float)
            return _copy_blocks([matrix[:, indexer] for indexer in indexers])
        blocks = [self.frame.iloc[:, indexer] for indexer in indexers]
        if (self.storage[positions] == OTHER_NUMBER).any():
            return _copy_blocks([block.to_numpy(float, na_value=np.nan) for block in blocks])
        return _copy_blocks([block.to_numpy(float) for block in blocks])

    def copy_columns(self, positions: Ints) -> "Table":
        return Table(self.frame.take(positions, axis=1)).set_index(self.index)

    def set_index(self, index: pd.Index | None) -> "Table":
        self.index = index
        return self

    def _advise(self, name: str) -> str:
        if self.names and name in re.split(r'[" ]*[;,|\t][" ]*', self.names[0].strip('"')):
            return f"A whole line is in one column, {self.names[0]!r}: set sep= in read_csv."
        if self.index is not None and name in self.index.names:
            return "It is in the index: use data.reset_index()."
        keys = {normalize_text(other).casefold(): other for other in self.names}
        if similar := difflib.get_close_matches(normalize_text(name[:100]).casefold(), keys, n=1):
            is_invisible = normalize_text(keys[similar[0]]) == normalize_text(name)
            return f"Did you mean {(ascii if is_invisible else repr)(keys[similar[0]])}?"
        return f"The columns are {format_list(self.names)}. Put a name like `a b` in backticks."


class ArrayTable(Table):
    """A numeric matrix, read without pandas."""

    integer_labels = shadowed = frozenset[str]()

    def __init__(self, array: NDArray[Any], names: tuple[str, ...]) -> None:
        self.array, self.names, self.index = array, names, None
        self.row_count, self.column_count = array.shape
        self.storage = np.zeros(self.column_count, dtype=np.int8)

    def is_empty(self, rows: Flags) -> Flags:
        return np.isnan(self.array[rows]).all(axis=1)

    def get_column(self, name: str) -> pd.Series:
        return pd.Series(self.array[:, self.get_position(name)], dtype=float, copy=False)

    def copy_numbers(self, positions: Ints) -> tuple[Floats, bool]:
        if _is_contiguous(positions):
            return _copy_blocks([self.array[:, positions[0] : positions[-1] + 1]])
        block = self.array.take(positions, axis=1).astype(float, copy=False)
        return block, is_bounded(block)

    def copy_columns(self, positions: Ints) -> Table:
        names = select_names(self.names, positions)
        return ArrayTable(self.array[:, positions], names).set_index(self.index)


def classify_dtype(dtype: Any) -> int:
    if dtype.kind not in "fiu" or isinstance(dtype, pd.CategoricalDtype):
        return NOT_A_NUMBER
    if not isinstance(dtype, np.dtype) or dtype.itemsize < (8 if dtype.kind == "f" else 4):
        return OTHER_NUMBER
    return FLOAT if dtype.kind == "f" else INTEGER


def _copy_blocks(blocks: Sequence[NDArray[Any]]) -> tuple[Floats, bool]:
    """Join blocks side by side in their own memory order, checking each tile while in cache."""
    widest = max(blocks, key=lambda block: block.shape[1])
    is_row_major = abs(widest.strides[0]) > abs(widest.strides[1])
    shape = len(widest), sum(block.shape[1] for block in blocks)
    copy = np.empty(shape, order="C" if is_row_major else "F")
    if len(blocks) > 1 or copy.size == 0:
        return np.concatenate(blocks, axis=1, out=copy), is_bounded(copy)
    source, target = (widest, copy) if is_row_major else (widest.T, copy.T)
    step, is_valid = max(1, CACHE_VALUE_COUNT // target.shape[1]), True
    for start in range(0, len(target), step):
        target[start : start + step] = source[start : start + step]
        is_valid = is_valid and is_bounded(target[start : start + step])
    return copy, is_valid


def _is_contiguous(positions: Ints) -> bool:
    return len(positions) > 0 and bool((positions[1:] - positions[:-1] == 1).all())


def select_names(names: tuple[str, ...], positions: Ints) -> tuple[str, ...]:
    if _is_contiguous(positions):
        return names[positions[0] : positions[-1] + 1]
    return tuple(map(names.__getitem__, positions.tolist()))


@lru_cache(maxsize=8)
def generate_names(count: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(1, count + 1))


def read_named_table(data: Any, requested_columns: Collection[str] = ()) -> Table | None:
    """Return None if `data` has no column names. Other than `requested_columns` may be left out."""
    if not isinstance(data, Mapping) or hasattr(data, "toarray"):  # A DOK matrix is a dict.
        data = convert_to_pandas(data, requested_columns)
        is_records = isinstance(data, list) and data and isinstance(data[0], Mapping)
        if is_records or (isinstance(data, np.ndarray) and data.dtype.names):
            data = pd.DataFrame(data)
        return Table(data) if isinstance(data, pd.DataFrame) else None
    labels = _select_labels(data, requested_columns)
    columns = {label: convert_to_pandas(data[label]) for label in labels}
    try:
        is_one_row = columns and not any(map(pd.api.types.is_list_like, columns.values()))
        return Table(pd.DataFrame(columns, index=[0] if is_one_row else None, copy=False))
    except (ValueError, TypeError) as error:
        raise SporestatsError(
            f"The data must map each name to one column, all of one length ({error})."
        ) from None


def _select_labels(labels: Collection[Any], requested: Collection[str]) -> list[Any]:
    """Return the requested labels or, if one is absent, all of them for the error to list."""
    names = set(requested)
    selected = [label for label in labels if str(label) in names]
    return selected if len(selected) >= len(names) > 0 else list(labels)


def convert_to_pandas(data: Any, requested_columns: Collection[str] = ()) -> Any:
    """Convert a frame or a series that narwhals supports, and return anything else unchanged."""
    if isinstance(data, pd.DataFrame | pd.Series | np.ndarray | list | str | int | float):
        return data
    import narwhals as nw

    wrapped = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if not isinstance(wrapped, nw.DataFrame | nw.Series):
        return data
    if not wrapped.implementation.is_polars():
        return wrapped.to_pandas()

    # polars' `to_pandas` needs pyarrow, and orders a Categorical's levels by first appearance.
    def convert_values(series: Any) -> Any:
        if isinstance(dtype := series.dtype, nw.Enum):
            return pd.Categorical(series.to_numpy(), dtype.categories, ordered=True)
        return pd.Categorical(series.to_numpy()) if dtype == nw.Categorical else series.to_numpy()

    if isinstance(wrapped, nw.Series):
        return pd.Series(convert_values(wrapped), name=wrapped.name or None, copy=False)
    names = _select_labels(wrapped.columns, requested_columns)
    return pd.DataFrame({n: convert_values(wrapped.get_column(n)) for n in names}, copy=False)


def convert_to_matrix(data: Any, option: str) -> NDArray[Any]:
    """Return an array of one or two dimensions, with NaN where a masked array has no value."""
    if hasattr(data, "toarray"):
        check_built_size(data.shape[0], data.shape[-1], f"making the sparse {option} dense")
        data = data.toarray()
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data)
    except ValueError:
        raise SporestatsError(f"The rows of {option} have different lengths.") from None
    if array.ndim not in (1, 2):
        actual = f"one with {array.ndim} dimensions" if array.ndim else type(data).__name__
        raise SporestatsError(f"{option} must be a frame or a matrix, not {actual}.")
    return array


def wrap_matrix(array: NDArray[Any], names: tuple[str, ...]) -> Table:
    if array.dtype.kind in "fiub":
        return ArrayTable(array, names)
    return Table(pd.DataFrame(array, columns=names)).set_index(None)
