"""The options that give a value for each row, and the one mask of the rows in use."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Flags, Floats, Ints, encode_rows
from sporestats.core.errors import OptionError, SporestatsError, check_choice, format_list
from sporestats.core.families import Family
from sporestats.design.columns import TIME_TYPES, factorize_values, read_column, read_numbers
from sporestats.design.limits import check_values, format_row_count, reject_rows
from sporestats.design.tables import Table, convert_to_matrix, convert_to_pandas

_NUMERIC_OPTIONS = "weights", "freq_weights", "offset", "exposure"


@dataclass(frozen=True, eq=False)
class DesignRequest:
    """What a model asks of its design: the family, and the user's options on the data.

    With `sum_coded_interactions`, a factor of reduced rank inside an interaction is coded
    sum-to-zero unless the user gave it a contrast. With `reference_levels`, a factor that is not
    in `keep` has a column for its reference level too.
    """

    family: Family
    sum_coded_interactions: bool = False
    reference_levels: bool = False
    weights: Any = None
    freq_weights: Any = None
    offset: Any = None
    exposure: Any = None
    groups: Any = None
    cluster: Any = None
    order_by: Any = None
    keep: Sequence[str] = ()
    missing: str = "drop"
    intercept: bool = True

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("drop", "raise"))
        check_choice("intercept", self.intercept, (True, False))
        if self.groups is not None and self.cluster is not None:
            raise OptionError("Give groups or cluster, not both: cluster's first column is groups.")

    def split_cluster(self, table: Table) -> list[Any]:
        """Return the one or two columns of `cluster`, or none."""
        if (columns := self.cluster) is None:
            return []
        if isinstance(columns, np.ndarray) and columns.ndim == 2:
            columns = list(columns.T)
        is_sequence = isinstance(columns, list | tuple) and len(columns) != table.row_count
        columns = list(columns) if is_sequence else _split_columns(columns, table)
        if len(columns) not in (1, 2):
            raise OptionError(f"cluster takes one or two columns, not {len(columns):,}.")
        return columns

    @property
    def kept_names(self) -> Sequence[Any]:
        return [self.keep] if np.isscalar(self.keep) else () if self.keep is None else self.keep

    def get_column_name(self, option: str) -> str | None:
        return str(value) if is_name(value := getattr(self, option)) else None

    def find_reserved_columns(self, table: Table) -> list[int]:
        """Return the columns that `.` leaves out: those passed as `"w"` or as `frame["w"]`."""
        positions = []
        options = [(o, getattr(self, o)) for o in (*_NUMERIC_OPTIONS, "groups", "order_by")]
        for option, value in options + [
            ("cluster", column) for column in self.split_cluster(table)
        ]:
            if is_name(value):
                positions.append(table.get_position(str(value), f" to use as {option}"))
            elif hasattr(value, "name") and (name := str(value.name)) in table.positions:
                values = align_values(value, table, option).reset_index(drop=True)
                if values.equals(table.get_column(name).reset_index(drop=True)):
                    positions.append(table.positions[name])
        return positions


class RowSelection:
    """The rows in use, as a `mask` or a slice of all, and the `Dataset` fields on those rows.

    `missing` pairs the name of each variable with its missing rows. `implicit` names the
    variables that only `.` put in the model.
    """

    def __init__(
        self,
        table: Table,
        request: DesignRequest,
        missing: list[tuple[str, Flags]],
        implicit: Collection[str],
    ) -> None:
        given = {o: v for o in _NUMERIC_OPTIONS if (v := getattr(request, o)) is not None}
        names = {option: request.get_column_name(option) or option for option in given}
        numbers = {o: read_numbers(names[o], align_values(v, table, o)) for o, v in given.items()}
        missing = missing + [(names[option], np.isnan(v)) for option, v in numbers.items()]
        codes: dict[str, Ints] = {}
        for option, encode in (("groups", encode_labels), ("order_by", _rank_values)):
            if (value := getattr(request, option)) is not None:
                codes[option] = encode(value, table, option)
                missing.append((request.get_column_name(option) or option, codes[option] < 0))
        for key, value in zip(("groups", "crossed"), request.split_cluster(table), strict=False):
            codes[key] = encode_labels(value, table, "cluster")
            missing.append((str(value) if is_name(value) else "cluster", codes[key] < 0))
        self.notes: list[str] = []
        is_used = np.ones(table.row_count, dtype=bool)
        for option in filter(numbers.__contains__, ("weights", "freq_weights")):
            if count := int((is_zero := is_used & (numbers[option] == 0)).sum()):
                self._add_note(count, f"where {option} is 0")
                is_used &= ~is_zero
            if not is_used.any():
                raise SporestatsError(f"No rows are left: {names[option]!r} is zero in all rows.")
        masks: dict[str, Flags] = {}
        for name, rows in missing:
            if rows.any() and (rows := rows & is_used).any():
                masks[name] = masks.get(name, False) | rows
        if masks:
            is_used = self._drop_incomplete(table, request, masks, implicit, is_used)
        self.mask: Flags | slice = slice(None) if is_used.all() else is_used
        numbers = {option: values[self.mask].copy() for option, values in numbers.items()}
        for option, values in numbers.items():
            _check_option(option, names[option], values)
        self.precisions, self.offset = numbers.get("weights"), numbers.get("offset")
        self.frequencies = numbers["freq_weights"].astype(int) if "freq_weights" in given else None
        if "exposure" in numbers:
            self.offset = np.log(numbers["exposure"]) + numbers.get("offset", 0)
        self.groups = codes["groups"][self.mask] if "groups" in codes else None
        self.crossed_groups = codes["crossed"][self.mask] if "crossed" in codes else None
        if self.crossed_groups is not None:
            self._describe_clusters(
                *(len(np.unique(codes[k][self.mask])) for k in ("groups", "crossed"))
            )
        self.times: Ints | None = None
        if "order_by" in codes:
            self.times = np.unique(codes["order_by"][self.mask], return_inverse=True)[1]
        if self.groups is not None and len(_split_columns(request.groups, table)) > 1:
            self._check_combined_groups(self.groups)

    def _describe_clusters(self, first_count: int, second_count: int) -> None:
        if min(first_count, second_count) < 2:
            raise SporestatsError(
                "A column of cluster has one value in all rows; it needs two or more."
            )
        self.notes.append(
            f"Errors are clustered two ways, in {first_count:,} and {second_count:,} groups. "
            "Resampling follows the first."
        )

    def _check_combined_groups(self, groups: Ints) -> None:
        if np.bincount(groups, self.frequencies).max() == 1:
            raise SporestatsError(
                "Several columns in groups mean their combination, and here every combination has "
                "one row, so no rows would be grouped. Pass the column that identifies the unit."
            )

    def _add_note(self, dropped_count: int, reason: str) -> None:
        self.notes.append(f"Left out {format_row_count(dropped_count)} {reason}.")

    def _drop_incomplete(
        self,
        table: Table,
        request: DesignRequest,
        masks: Mapping[str, Flags],
        implicit: Collection[str],
        is_used: Flags,
    ) -> Flags:
        counts = _format_counts(masks)
        if request.missing == "raise":
            raise SporestatsError(f"Values are missing in {counts}. Impute, or use missing='drop'.")
        is_dropped = np.any(list(masks.values()), axis=0)
        explicit = [rows for name, rows in masks.items() if name not in implicit]
        available = int((is_used & ~np.any(explicit, axis=0)).sum())
        remaining = int((is_used & ~is_dropped).sum())
        if remaining == 0 or 2 * remaining < available:
            raise SporestatsError(
                f"{f'Only {remaining:,}' if remaining else 'No'} rows are left of "
                f"{table.row_count:,}: values are missing in {counts}. Leave out the emptiest "
                "columns (`. - name`), impute them, or drop the rows yourself with dropna."
            )
        is_empty = is_dropped.copy()
        is_empty[is_dropped] = table.is_empty(is_dropped)
        if count := int(is_empty.sum()):
            self._add_note(count, "with no values at all")
        if count := int((is_dropped & ~is_empty).sum()):
            where = _format_counts({name: rows & ~is_empty for name, rows in masks.items()})
            self._add_note(count, f"with missing values, in {where}")
        return is_used & ~is_dropped


def _format_counts(masks: Mapping[str, Flags]) -> str:
    counts = sorted(((int(rows.sum()), name) for name, rows in masks.items()), key=lambda c: -c[0])
    return format_list((f"{n!r} ({format_row_count(c)})" for c, n in counts if c), 5, str)


def _check_option(option: str, name: str, values: Floats) -> None:
    check_values(name, values)
    if option != "offset":
        reject_rows(name, values <= 0, "zero or negative" if option == "exposure" else "negative")
    if option == "freq_weights":
        reject_rows(name, values % 1 != 0, "fractional (weights= takes precisions)")
        if np.spacing(values.sum()) > 1:
            raise SporestatsError(f"The sum of {name!r} is too large to count exactly.")


def _rank_values(values: Any, table: Table, option: str) -> Ints:
    """Return the dense ranks of numbers, dates or ordered labels, and -1 where missing."""
    raw = align_values(values, table, option)
    if isinstance(raw.dtype, pd.CategoricalDtype) and not raw.dtype.ordered:
        raw = raw.astype(object)
    try:
        if raw.dtype.kind == "O" and not isinstance(raw.dtype, pd.CategoricalDtype):
            if (column := read_column(option, raw)).numbers is not None:
                raw = pd.Series(column.numbers)
            elif pd.api.types.infer_dtype(raw) not in TIME_TYPES:
                raw = pd.to_datetime(raw.mask(column.missing), format="ISO8601", utc=True)
        return pd.factorize(raw, sort=True)[0]
    except (ValueError, TypeError):
        raise SporestatsError(
            f"{option} holds labels with no defined order, such as {raw.dropna().iloc[0]!r}. "
            "Convert them with pd.to_datetime, or to an ordered Categorical."
        ) from None


def is_name(value: Any) -> bool:
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def align_values(values: Any, table: Table, option: str) -> pd.Series:
    """Return a named column, a pandas Series (matched by index) or an array, in row order."""
    if is_name(values):
        table.get_position(str(values), f" to use as {option}")
        return table.get_column(str(values))
    has_index = isinstance(values, pd.Series | pd.DataFrame)
    values = convert_to_pandas(values)
    if isinstance(values, list) and values and isinstance(values[0], list):
        values = convert_to_matrix(values, option)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if has_index and isinstance(values, pd.Series) and table.index is not None:
        return _match_index(values, table.index, option)
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray | list):
        values = np.asanyarray(values)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.ndim != 1:
            actual = f"an array of shape {values.shape}" if values.ndim else repr(values.item())
            raise OptionError(f"{option} must be one column, or a column's name, not {actual}.")
    if len(values) != table.row_count:
        expected = format_row_count(table.row_count)
        raise SporestatsError(f"{option} has {len(values):,} values, but the data has {expected}.")
    return pd.Series(values, copy=False)


def _match_index(values: pd.Series, index: pd.Index, option: str) -> pd.Series:
    if values.index.equals(index):
        return values
    advice = "Give both one index, or pass .to_numpy() to match by position."
    if not values.index.is_unique:
        raise SporestatsError(f"The index of {option} repeats and is not the data's. {advice}")
    positions = values.index.get_indexer(index)
    if absent := index[positions < 0].tolist():
        raise SporestatsError(
            f"The index of {option} lacks {len(absent):,} of the data's labels, such as "
            f"{absent[0]!r}. {advice}"
        )
    return values.iloc[positions]


def encode_labels(values: Any, table: Table, option: str) -> Ints:
    """Return codes of a column of labels, or of several columns' combinations; -1 if missing."""
    columns = [align_values(column, table, option) for column in _split_columns(values, table)]
    codes = [factorize_values(option, column)[0] for column in columns]
    return np.where(np.min(codes, axis=0) < 0, -1, encode_rows(codes))


def _split_columns(values: Any, table: Table) -> list[Any]:
    """Return the columns in a frame or a list of names, or else `values` as the only one."""
    if isinstance(frame := convert_to_pandas(values), pd.DataFrame) and frame.shape[1]:
        return [column if frame is values else column.array for _, column in frame.items()]
    if not isinstance(values, list | tuple):
        return [values]
    are_names = bool(values) and all(map(is_name, values))
    is_known = [str(value) in table.positions for value in values] if are_names else []
    if are_names and len(values) == table.row_count:
        are_names = all(is_known) and len(set(values)) == len(values) and isinstance(values[0], str)
    elif are_names and not any(is_known):
        are_names = isinstance(values[0], str) and len(values) <= table.column_count
    return list(values) if are_names else [list(values)]
