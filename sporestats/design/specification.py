"""Building a design's columns and offset again, on new rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sporestats.core.arrays import Flags, Floats, Ints
from sporestats.core.errors import ExtrapolationWarning, SporestatsError, emit_warning, format_list
from sporestats.core.terms import Monomial
from sporestats.design import tables
from sporestats.design.coding import Part, Product, multiply_parts
from sporestats.design.columns import encode_levels, read_column, read_numbers
from sporestats.design.export import FormulaWriter
from sporestats.design.inputs import Input
from sporestats.design.limits import format_row_count, is_bounded, reject_rows
from sporestats.design.rows import align_values
from sporestats.design.tables import Table


@dataclass(frozen=True, eq=False)
class NewRows:
    """Design columns for new data, and the numeric variables that they were made from.

    `messages` are sentences on the invalid rows, for the caller's warning.
    """

    x: Floats
    offset: Floats | None
    index: pd.Index | None
    values: dict[str, Floats]
    messages: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class DesignSpecification:
    """How each design column comes from the data. It holds no training row.

    Attributes
    ----------
    all_variables : the data columns behind the predictors, in the data's order.
    storage : how each was stored, as a code of `tables`.
    source : for each design column, the variable that it is, or -1 if it is in `products`.
    response : the response as patsy code.
    has_offset, has_exposure : whether that option was given; `*_name` if it named a column.
    weight_names : the columns that `weights` and `freq_weights` named, by option.
    response_input : how to read the response; None if a saved file could not hold that.
    offset_inputs : the indices in `inputs` of the formula's `offset(...)` terms.
    matrix_names : for a model made from `exog`, the names that a matrix's columns stand for.
    intercept_index : the index among those of the column of ones, which new data may omit.
    integer_labels : the variables whose labels were integers.
    shadowed : which of `I`, `Q` and `np` were hidden from patsy by a column of that name.
    """

    all_variables: tuple[str, ...]
    storage: NDArray[np.int8]
    source: Ints
    products: Mapping[int, Product] = field(default_factory=dict)
    inputs: tuple[Input, ...] = ()
    response: str = "y"
    intercept: bool = True
    has_offset: bool = False
    offset_name: str | None = None
    has_exposure: bool = False
    exposure_name: str | None = None
    offset_inputs: tuple[int, ...] = ()
    matrix_names: tuple[str, ...] | None = None
    intercept_index: int | None = None
    integer_labels: frozenset[str] = frozenset()
    shadowed: frozenset[str] = frozenset()
    weight_names: Mapping[str, str] = field(default_factory=dict)
    response_input: Input | None = None

    @cached_property
    def variable_indices(self) -> dict[str, int]:
        return dict(zip(self.all_variables, range(len(self.all_variables)), strict=True))

    @cached_property
    def label_variables(self) -> frozenset[str]:
        """The variables whose values are levels, not quantities."""
        return frozenset(name for source in self.inputs for name in source.label_variables)

    @property
    def uses_offset(self) -> bool:
        """Whether `offset`, `exposure` or the formula adds to the linear predictor."""
        return self.has_offset or self.has_exposure or bool(self.offset_inputs)

    def is_plain(self, column: int) -> bool:
        """Return whether the design column is a data column, unchanged and under its own name."""
        return bool(self.source[column] >= 0)

    def get_column_variables(self, column: int) -> list[str]:
        if self.source[column] >= 0:
            return [self.all_variables[self.source[column]]]
        return self.get_variables([column])

    def group_by_variable(self, columns: Ints) -> dict[str, list[int]]:
        """Return, for each variable, the indices in `columns` of the design columns that use it."""
        indices: dict[str, list[int]] = {}
        for index, column in enumerate(columns.tolist()):
            for name in self.get_column_variables(column):
                indices.setdefault(name, []).append(index)
        return indices

    def get_variables(self, columns: Iterable[int]) -> list[str]:
        """Return the data columns behind those design columns, in the data's order."""
        indices = set()
        for column in columns:
            if self.source[column] >= 0:
                indices.add(int(self.source[column]))
            for part in self.products.get(column, ()):
                indices.update(self.variable_indices[n] for n in self.inputs[part.input].variables)
        return [self.all_variables[index] for index in sorted(indices)]

    def build_columns(self, data: Any, columns: Sequence[int] | Ints, warn: bool = True) -> Floats:
        """Return `build(data, columns).x`, which needs no offset."""
        reader = _NewRowReader(self._read_table(data, columns, []), self)
        x = reader.build_matrix(columns)
        for message in reader.describe_invalid_rows() * warn:
            emit_warning(message, ExtrapolationWarning)
        return x

    def build(
        self, data: Any, columns: Sequence[int] | Ints, offset: Any = None, exposure: Any = None
    ) -> NewRows:
        """Return those design columns, with NaN where a value is missing, unseen or invalid."""
        options = {
            "offset": (self.has_offset, self.offset_name if offset is None else offset),
            "exposure": (self.has_exposure, self.exposure_name if exposure is None else exposure),
        }
        names = [name for j in self.offset_inputs for name in self.inputs[j].variables]
        names += [value for _, value in options.values() if isinstance(value, str)]
        reader = _NewRowReader(self._read_table(data, columns, names), self)
        x, values = reader.build_matrix(columns), dict(reader.numbers)
        offsets = [reader[j][:, 0] for j in self.offset_inputs]
        for option, (is_required, value) in options.items():
            if is_required and value is None:
                raise SporestatsError(
                    f"The model has an {option}, so new rows need theirs: pass {option}=, or give "
                    f"the model its {option} as a column's name."
                )
            if value is not None and not is_required:
                raise SporestatsError(f"The model was given no {option}=, so new rows take none.")
            offsets += [reader.read_offset(option, value)] if is_required else []
        total = np.sum(offsets, axis=0) if offsets else None
        if total is not None:
            total[np.isinf(total)] = np.nan
        return NewRows(x, total, reader.table.index, values, reader.describe_invalid_rows())

    def has_variables(self, data: Any, columns: Ints) -> bool:
        """Return whether `data` has the variables behind those design columns."""
        names = self._read_table(data, columns, []).positions
        return all(name in names for name in self.get_variables(columns))

    def read_weights(self, data: Any, columns: Ints, option: str, value: Any) -> Floats | None:
        """Return `value`, or else the option's column if `data` has it, for `build`'s rows."""
        if (is_default := value is None) and (value := self.weight_names.get(option)) is None:
            return None
        table = self._read_table(data, columns, [value] * isinstance(value, str))
        if is_default and value not in table.positions:
            return None
        weights = _read_row_values(table, option, value)
        reject_rows(option, (weights < 0) | np.isinf(weights), "negative or infinite")
        return np.where(weights > 0, weights, np.nan)

    def read_response(self, data: Any, columns: Ints, event: str | None, endog: Any) -> Floats:
        """Return the response of `build`'s rows, or `endog`, as numbers; NaN where missing."""
        source = self.response_input
        names = list(source.variables) if source and endog is None else []
        table = self._read_table(data, columns, names)
        if endog is not None:
            source = Input("endog", levels=source.levels if source else None)
            table = Table(align_values(endog, table, "endog").to_frame("endog"))
        elif source is None or not set(names) <= table.positions.keys():
            columns_text = f"a column {format_list(names)}" if names else "its definition"
            raise SporestatsError(f"The response is unknown without {columns_text}. Pass endog=.")
        reader = _NewRowReader(table, replace(self, inputs=(source,)))
        values = reader[0]
        if reader.problems:
            raise SporestatsError(f"{format_list(reader.problems, show=str)}.")
        if source.levels is None:
            return values[:, 0]
        numbers = [level if event is None else str(level) == event for level in source.levels]
        return np.array([*numbers, np.nan], dtype=float)[values]

    def _read_table(self, data: Any, columns: Sequence[int] | Ints, others: list[str]) -> Table:
        if isinstance(data, pd.DataFrame) and self.matrix_names is None:
            return Table(data)
        required = self.get_variables(np.asarray(columns).tolist())
        data = tables.convert_to_pandas(data, required + others)
        if isinstance(data, pd.Series):
            if len(self.all_variables) == 1 and self.all_variables[0] not in data.index:
                return Table(data.to_frame(self.all_variables[0]))
            data = data.to_frame() if [data.name] == required else pd.DataFrame([data])
        table = tables.read_named_table(data, required + others)
        if table is None and self.matrix_names is None:
            raise SporestatsError(
                "A model made from a formula predicts from a frame or a dict with the columns "
                f"{format_list(required)}, not from {type(data).__name__}."
            )
        if table is None:
            return self._read_by_position(tables.convert_to_matrix(data, "The data"))
        if self._is_unnamed and self.variable_indices.keys().isdisjoint(table.names):
            return self._read_by_position(table.frame.to_numpy()).set_index(table.index)
        return table

    @cached_property
    def _is_unnamed(self) -> bool:
        """Only a model that was given no column names may read a frame by position."""
        names = tuple(name for name in self.matrix_names or () if name != "const")
        return bool(names) and names == tables.generate_names(len(names))

    def _read_by_position(self, array: NDArray[Any]) -> Table:
        names, index = self.matrix_names or (), self.intercept_index
        predictors = names if index is None else names[:index] + names[index + 1 :]
        if array.ndim == 1:
            array = array[:, None] if len(predictors) == 1 else array[None, :]
        if array.shape[1] not in (len(names), len(predictors)):
            raise SporestatsError(
                f"The data has {array.shape[1]} columns, but the model was made from {len(names)}. "
                "Pass them all, or a frame or dict with the selected ones by name."
            )
        return tables.wrap_matrix(array, names if array.shape[1] == len(names) else predictors)

    def restrict_to(
        self, columns: Iterable[int], named: Iterable[int] = ()
    ) -> "DesignSpecification":
        """Keep only the inputs of `columns` and the offsets, and the variables of `named` ones."""
        products = {int(j): self.products[j] for j in columns if j in self.products}
        used = {part.input for product in products.values() for part in product}
        indices = {old: new for new, old in enumerate(sorted(used.union(self.offset_inputs)))}
        inputs = [self.inputs[j] for j in indices]
        for j, product in products.items():
            products[j] = tuple(part._replace(input=indices[part.input]) for part in product)
        for j in named:
            if j in self.products and j not in products:
                start = len(inputs)
                inputs += map(Input, self.get_column_variables(j))
                products[int(j)] = tuple(map(Part, range(start, len(inputs))))
        offset_inputs = tuple(indices[j] for j in self.offset_inputs)
        return replace(self, products=products, inputs=tuple(inputs), offset_inputs=offset_inputs)

    def write_formula(self, monomials: Sequence[Monomial]) -> str:
        """Return a patsy formula that spans the intercept, if any, and just those terms."""
        return FormulaWriter(self).write_formula(monomials)


def _read_row_values(table: Table, option: str, value: Any) -> Floats:
    if isinstance(value, int | float | np.number):
        value = np.full(table.row_count, float(value))
    return read_numbers(option, align_values(value, table, option))


class _NewRowReader(dict[int, NDArray[Any]]):
    """The values of a specification's inputs on new rows, each computed on first use."""

    def __init__(self, table: Table, specification: DesignSpecification) -> None:
        self.table, self.specification = table, specification
        self.numbers: dict[str, Floats] = {}
        self.problems: dict[str, None] = {}

    def build_matrix(self, columns: Sequence[int] | Ints) -> Floats:
        specification, table = self.specification, self.table
        sources = specification.source[np.asarray(columns, dtype=np.intp)].tolist()
        if isinstance(table, tables.ArrayTable) and min(sources, default=-1) >= 0:
            names = [specification.all_variables[source] for source in sources]
            x = table.array[:, list(map(table.get_position, names))].astype(float, copy=False)
            self.numbers.update(zip(names, x.T, strict=True))
        else:
            x = np.empty((table.row_count, len(sources)), order="F")
            with np.errstate(all="ignore"):
                for out, j, source in zip(x.T, columns, sources, strict=True):
                    if source >= 0:
                        out[:] = self._read_numbers(specification.all_variables[source])
                    else:
                        multiply_parts(specification.products[j], specification.inputs, self, out)
        if not is_bounded(x):
            for name, values in self.numbers.items():
                self._record_invalid(name, np.isinf(values))
            x[np.isinf(x)] = np.nan
        return x

    def read_offset(self, option: str, value: Any) -> Floats:
        """Return what `offset` or `exposure` adds to the linear predictor."""
        given = _read_row_values(self.table, option, value)
        with np.errstate(all="ignore"):
            offset = np.log(given) if option == "exposure" else given
        self._record_invalid(option, ~(np.isfinite(offset) | np.isnan(given)))
        return offset

    def describe_invalid_rows(self) -> tuple[str, ...]:
        message = f"{format_list(self.problems, show=str)}; the prediction there is NaN."
        return (message,) * bool(self.problems)

    def _record_invalid(self, label: str, rows: Flags) -> None:
        if count := int(rows.sum()):
            problem = f"{label!r} is infinite or outside its domain in {format_row_count(count)}"
            self.problems[problem] = None

    def _read_numbers(self, name: str) -> Floats:
        if name not in self.numbers:
            self.numbers[name] = read_numbers(name, self.table.get_column(name))
        return self.numbers[name]

    def __missing__(self, j: int) -> NDArray[Any]:
        source, unseen = self.specification.inputs[j], list[Any]()
        if source.expression:
            self[j], unseen = self._evaluate_expression(source)
        elif source.levels is None:
            self[j] = self._read_numbers(source.label)[:, None]
        else:
            column = self.table.get_column(source.label)
            self[j], unseen = encode_levels(source.label, column, source.levels)
        if unseen:
            problem = f"{source.label!r} holds {format_list(unseen)}, not among its training levels"
            self.problems[f"{problem} ({format_list(source.levels or ())})"] = None
        return self[j]

    def _evaluate_expression(self, source: Input) -> tuple[NDArray[Any], list[Any]]:
        labels = [read_column(n, self.table.get_column(n)) for n in source.label_variables]
        numeric = [name for name in source.variables if name not in source.label_variables]
        missing = [column.missing for column in labels]
        missing += [~np.isfinite(self._read_numbers(name)) for name in numeric]
        is_complete = ~np.logical_or.reduce(missing)
        rows: Flags | slice = slice(None) if is_complete.all() else is_complete
        shape, is_factor = (len(is_complete), source.width), source.levels is not None
        values = np.full(shape[0], -1) if is_factor else np.full(shape, np.nan)
        unseen: list[Any] = []
        if is_complete.any():
            columns = {n: pd.Series(self.numbers[n][rows], name=n, copy=True) for n in numeric}
            columns |= {column.name: column.copy_values(rows) for column in labels}
            values[rows], unseen = source.evaluate(columns)
        if not unseen:
            is_invalid = values < 0 if is_factor else ~np.isfinite(values).all(axis=1)
            self._record_invalid(source.label, is_complete & is_invalid)
        return values, unseen
