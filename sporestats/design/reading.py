"""Reading the columns that a model uses from its training table, once."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats, Ints
from sporestats.core.errors import SporestatsError, format_list
from sporestats.design.columns import Column, Level, convert_to_level, list_levels, read_column
from sporestats.design.export import CodeWriter
from sporestats.design.expressions import Expression
from sporestats.design.formula import Atom, Terms
from sporestats.design.inputs import Input, InputValues, learn_column, learn_expression
from sporestats.design.limits import check_columns, check_values
from sporestats.design.rows import DesignRequest, RowSelection
from sporestats.design.tables import NOT_A_NUMBER, Table, select_names
from sporestats.design.text import check_implicit_factor, check_level_variants

# What pandas and polars name the column without a header that `to_csv` writes first.
_SAVED_INDEX = re.compile(r"(Unnamed: 0(\.\d+)?)?")


class TrainingReader:
    """The values behind a model's terms, on the rows in use.

    Terms that are numeric columns go through NumPy together, as `block`. Only the rest are
    read one column at a time, into `columns`. A `response` that is a `Column` came as `endog`.
    """

    block: Floats
    is_bounded: bool

    def __init__(
        self,
        table: Table,
        response: Atom | Column,
        terms: Terms,
        request: DesignRequest,
        namespace: Mapping[str, Any],
    ) -> None:
        if table.row_count == 0:
            raise SporestatsError("The data has no rows.")
        self.table, self.request, self.response = table, request, response
        self.notes: list[str] = []
        self.columns: dict[str, Column] = {}
        self.label_variables: set[str] = set()
        self.terms = self._separate_nonnumeric(terms)
        atoms = [response, *terms.offsets, *(a for term in terms.others.values() for a in term)]
        codes = dict.fromkeys(atom for atom in atoms if isinstance(atom, str))
        self.expressions = {code: Expression.from_code(code, table, namespace) for code in codes}
        indices = [j for j, name in enumerate(table.names[:2]) if _SAVED_INDEX.fullmatch(name)]
        self._drop_implicit([j for j in indices if j in terms.columns], "that hold a saved index")
        self._read_columns()
        if self._drop_implicit(self._find_empty_columns(), "with no values at all"):
            self._read_columns()
        self._check_columns()
        self.rows = self._select_rows()
        self.notes += self.rows.notes
        self.block = self.block[self.rows.mask]
        check_columns(select_names(table.names, self.plain), self.block, self.is_bounded)
        for atom in self.atoms:
            if isinstance(atom, int) and self._get_column(atom).numbers is None:
                self._check_levels(self._get_column(atom), self._is_implicit(atom))

    def _separate_nonnumeric(self, terms: Terms) -> Terms:
        """Move to `others` each column that is not stored as numbers, or whose name may clash."""
        table, columns = self.table, terms.columns
        is_moved = table.storage == NOT_A_NUMBER
        if "Intercept" in table.shadowed:
            is_moved[table.positions["Intercept"]] = True
        if not is_moved.any():
            return terms
        is_moved = is_moved[columns] & (columns >= 0)
        others = terms.others | {t: (int(columns[t]),) for t in np.flatnonzero(is_moved).tolist()}
        return terms._replace(columns=np.where(is_moved, -1, columns), others=others)

    def _get_variables(self, *atoms: Atom | Column) -> list[str]:
        names: list[str] = []
        for atom in atoms:
            if isinstance(atom, int):
                names.append(self.table.names[atom])
            elif isinstance(atom, str):
                names += self.expressions[atom].variables
        return list(dict.fromkeys(names))

    def _get_column(self, position: int) -> Column:
        return self.columns[self.table.names[position]]

    def _is_implicit(self, position: int) -> bool:
        return position not in self.terms.explicit

    def _read_columns(self) -> None:
        table, terms = self.table, self.terms
        if len(terms.columns) == 0:
            raise SporestatsError("There is no predictor to choose from. Add one, as in 'y ~ .'.")
        self.atoms = list(dict.fromkeys(atom for term in terms.others.values() for atom in term))
        self.columns = {
            name: self.columns.get(name) or read_column(name, table.get_column(name))
            for name in self._get_variables(self.response, *self.atoms, *terms.offsets)
        }
        self.plain = terms.columns[terms.columns >= 0]
        self.block, self.is_bounded = table.copy_numbers(self.plain)
        is_used = np.zeros(table.column_count, dtype=bool)
        is_used[self.plain] = True
        is_used[[table.positions[name] for name in self._get_variables(*self.atoms)]] = True
        self.variables: Ints = np.flatnonzero(is_used)

    def _find_empty_columns(self) -> list[int]:
        empty = [a for a in self.atoms if isinstance(a, int) and self._get_column(a).missing.all()]
        if not self.is_bounded:
            empty += self.plain[np.isnan(self.block).all(axis=0)].tolist()
        return empty

    def _drop_implicit(self, positions: list[int], reason: str) -> bool:
        if positions := sorted(set(filter(self._is_implicit, positions))):
            names = format_list([self.table.names[position] for position in positions], 5)
            self.notes.append(f"Left out columns {reason}: {names}.")
            self.terms = self.terms.drop_columns(positions)
        return bool(positions)

    def _check_columns(self) -> None:
        names = self._get_variables(self.response)
        is_predictor = len(names) == 1 and self.table.positions[names[0]] in self.variables
        if is_predictor or (isinstance(self.response, str) and self.response in self.atoms):
            raise SporestatsError(
                f"The response {self.response_name!r} is among the predictors, in all "
                f"{self.table.row_count:,} rows. Remove {format_list(names)} from the right of `~`."
            )
        atoms = self.atoms if self.request.family.is_binary else [self.response, *self.atoms]
        errors = [self._get_column(atom).error for atom in atoms if isinstance(atom, int)]
        if errors := list(filter(None, errors)):
            raise SporestatsError(format_list(errors, 3, str).replace("., ", ".\n"))

    def _check_levels(self, column: Column, is_implicit: bool) -> None:
        codes, values = column.factorized or pd.factorize(column.raw)
        totals = np.bincount(codes[self.rows.mask], self.rows.frequencies).astype(int).tolist()
        counts = {v: n for v, n in zip(values, totals, strict=False) if n and isinstance(v, str)}
        if is_implicit and not isinstance(column.raw.dtype, pd.CategoricalDtype):
            check_implicit_factor(column.name, counts)
        self.notes += check_level_variants(column.name, counts)

    def _select_rows(self) -> RowSelection:
        columns = [*self.columns.values(), self.response]
        missing = [(c.name, c.missing) for c in columns if isinstance(c, Column)]
        positions = [atom for atom in self.atoms if isinstance(atom, int)]
        if not self.is_bounded:
            is_missing = np.isnan(self.block)
            for j in np.flatnonzero(is_missing.any(axis=0)):
                missing.append((self.table.names[self.plain[j]], is_missing[:, j]))
                positions.append(int(self.plain[j]))
        implicit = set(self._get_variables(*filter(self._is_implicit, positions)))
        implicit.difference_update(self._get_variables(*self.expressions))
        return RowSelection(self.table, self.request, missing, implicit)

    def learn_input(self, atom: Atom, is_predictor: bool = True) -> InputValues:
        if isinstance(atom, int):
            learned = learn_column(self._get_column(atom), self.rows.mask)
        else:
            rows = self.rows.mask, self.rows.frequencies
            learned = learn_expression(self.expressions[atom], self.columns, *rows, is_predictor)
        self.label_variables |= learned.input.label_variables if is_predictor else set()
        return learned

    def copy_raw_variables(self) -> dict[str, pd.Series]:
        columns = map(self.columns.__getitem__, self._get_variables(*self.atoms))
        rows = self.rows.mask
        return {c.name: c.copy_values(rows, c.name in self.label_variables) for c in columns}

    @property
    def response_name(self) -> str:
        if isinstance(self.response, Column):
            return self.response.name
        return self.response if isinstance(self.response, str) else self.table.names[self.response]

    def read_response(self, writer: CodeWriter) -> tuple[Floats, Level | None, str, Input]:
        """Return the response, the level that counts as 1, its patsy code and its input."""
        source, column = self._read_response_column()
        name, raw, family, event = column.name, column.raw, self.request.family, None
        code = writer.write_input(source) + ("" if raw.dtype.kind in "fiu" else ".astype(float)")
        if column.numbers is None and family.is_binary:
            if len(levels := list_levels(name, raw)) != 2:
                raise SporestatsError(
                    column.error
                    or f"{name!r} holds {format_list(levels, 5)}, but {family.label} needs a "
                    "response with two classes. Recode it, as with I(y == value)."
                )
            y, event = (raw == levels[1]).to_numpy(float), convert_to_level(levels[1])
            code = writer.protect_code(f"1.0 * {writer.write_indicator(source, event)}")
            source = replace(source, levels=source.levels or tuple(map(convert_to_level, levels)))
        elif column.numbers is None and raw.dtype.kind != "b" and not column.error:
            raise SporestatsError(
                f"The response {name!r} holds labels, such as {raw.iloc[:1].tolist()[0]!r}. "
                "Make it numeric or, for two classes, use family='binomial'."
            )
        else:
            y = column.require_numbers().copy()
        check_values(name, y)
        family.validate_response(name, y)
        return y, event, code, source

    def _read_response_column(self) -> tuple[Input, Column]:
        name, rows = self.response_name, self.rows.mask
        if isinstance(self.response, str):
            source, values, _ = self.learn_input(self.response, is_predictor=False)
            if source.width > 1:
                raise SporestatsError(f"The response `{name}` must be one column, not several.")
            raw = values[:, 0] if source.levels is None else pd.Series(source.levels).take(values)
            return source, read_column(name, pd.Series(raw))
        column = self.response if isinstance(self.response, Column) else self.columns[name]
        if column.numbers is None:
            return Input(name), column._replace(raw=column.copy_values(rows))
        return Input(name), column._replace(numbers=column.numbers[rows])
