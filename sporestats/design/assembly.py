"""The one way from a formula or from arrays to a `Design`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset
from sporestats.core.errors import SporestatsError
from sporestats.core.layout import Layout
from sporestats.design import tables
from sporestats.design.coding import CodedTerm, add_reference_level, code_terms, multiply_parts
from sporestats.design.columns import Column, read_column
from sporestats.design.export import CodeWriter
from sporestats.design.formula import Atom, Formula, Terms, parse_terms
from sporestats.design.limits import check_columns, find_columns
from sporestats.design.prepared import Design, find_term
from sporestats.design.reading import TrainingReader
from sporestats.design.rows import DesignRequest, align_values
from sporestats.design.specification import DesignSpecification
from sporestats.design.tables import Table, select_names


def build_design_from_formula(formula: Formula, data: Any, request: DesignRequest) -> Design:
    if (table := tables.read_named_table(data)) is None:
        raise SporestatsError(
            f"A formula needs a frame or a dict of columns, not {type(data).__name__}. Read a "
            "file with pandas first; for arrays, call the model's class with (endog, exog)."
        )
    table.check_unique()
    response, terms = parse_terms(formula, table, request.find_reserved_columns(table))
    terms = terms._replace(intercept=terms.intercept and request.intercept)
    return _assemble_design(TrainingReader(table, response, terms, request, formula.namespace))


def build_design_from_arrays(endog: Any, exog: Any, request: DesignRequest) -> Design:
    if isinstance(endog, str):
        raise SporestatsError("The class takes (endog, exog). For a formula, use from_formula.")
    table, candidates = _read_exog(tables.convert_to_pandas(exog))
    if table.index is None and isinstance(endog, pd.Series | pd.DataFrame):
        table.index = endog.index if len(endog) == table.row_count else None
    reserved = request.find_reserved_columns(table)
    ones = [position for position in candidates.tolist() if position not in reserved][:1]
    terms = Terms(table.get_complement(reserved + ones), {}, (), request.intercept or bool(ones))
    reader = TrainingReader(table, _read_endog(endog, table), terms, request, {})
    return _assemble_design(reader, matrix_names=table.names, intercept_index=(*ones, None)[0])


def _read_exog(exog: Any) -> tuple[Table, Ints]:
    """Return the predictors, and the positions of their columns of ones."""
    if isinstance(exog, pd.Series):
        exog = exog.to_frame("x1" if exog.name is None else exog.name)
    if (table := tables.read_named_table(exog)) is not None:
        table.check_unique()
        numeric = np.flatnonzero(table.storage != tables.NOT_A_NUMBER)
        sample = Table(table.frame.iloc[:: max(1, table.row_count // 8)]).copy_numbers(numeric)[0]
        candidates = numeric[(sample == 1).all(axis=0)]
        return table, candidates[(table.copy_numbers(candidates)[0] == 1).all(axis=0)]
    array = tables.convert_to_matrix(exog, "exog")
    array = array[:, None] if array.ndim == 1 else array
    is_numeric = array.dtype.kind in "fiub"
    ones = find_columns(array, lambda rows, j: array[rows, j] == 1) if is_numeric else np.arange(0)
    names = tables.generate_names(array.shape[1] - (len(ones) > 0))
    if len(ones):
        names = (*names[: ones[0]], "const", *names[ones[0] :])
    return tables.wrap_matrix(array, names), ones


def _read_endog(endog: Any, table: Table) -> Column:
    if type(endog) is np.ndarray and endog.shape == (table.row_count,) and endog.dtype.kind == "f":
        return Column("y", endog, np.isnan(endog), endog.astype(float))
    if np.isscalar(endog):
        raise SporestatsError(f"endog must have a value for each row, not be {endog!r}.")
    values = align_values(endog, table, "endog")
    name = "y" if values.name is None else str(values.name)
    is_shared = not isinstance(table, tables.ArrayTable) and name in table.positions
    if is_shared and pd.Series(values.array).equals(pd.Series(table.get_column(name).array)):
        raise SporestatsError(
            f"The response {name!r} is among the predictors, in all {table.row_count:,} rows. "
            f"Pass exog.drop(columns={name!r})."
        )
    return read_column(name, values)


def _assemble_design(reader: TrainingReader, **specification_fields: Any) -> Design:
    table, terms, request, rows = reader.table, reader.terms, reader.request, reader.rows
    writer = CodeWriter(table.integer_labels, table.shadowed)
    y, event, response_code, response_input = reader.read_response(writer)
    x, layout, specification = (_build_mixed if terms.others else _build_numeric)(reader)
    offset, inputs = rows.offset, specification.inputs
    for source, values, _ in map(reader.learn_input, terms.offsets):
        if source.levels is not None or source.width > 1:
            raise SporestatsError(f"offset({source.label}) must be one numeric column.")
        offset, inputs = values[:, 0] + (0 if offset is None else offset), (*inputs, source)
    specification = replace(
        specification,
        inputs=inputs,
        response=response_code,
        response_input=response_input,
        weight_names={
            option: column
            for option in ("weights", "freq_weights")
            if (column := request.get_column_name(option)) is not None
        },
        intercept=terms.intercept,
        has_offset=request.offset is not None,
        offset_name=request.get_column_name("offset"),
        has_exposure=request.exposure is not None,
        exposure_name=request.get_column_name("exposure"),
        offset_inputs=tuple(range(len(specification.inputs), len(inputs))),
        integer_labels=table.integer_labels,
        shadowed=table.shadowed,
        **specification_fields,
    )
    fields = {"groups": rows.groups, "frequencies": rows.frequencies, "times": rows.times}
    fields["crossed_groups"] = rows.crossed_groups
    design = Design(
        Dataset.from_arrays(x, y, rows.precisions, offset, **fields),
        layout,
        specification,
        reader.response_name,
        event,
        rows.mask,
        reader.copy_raw_variables(),
        table.copy_columns(table.get_complement(reader.variables)),
        tuple(reader.notes),
    )
    for name in request.kept_names:
        layout.kept[design.get_term_index(name, "keep")] = True
    return design


def _build_numeric(reader: TrainingReader) -> tuple[Floats, Layout, DesignSpecification]:
    table, positions, variables = reader.table, reader.terms.columns, reader.variables
    names, indices = select_names(table.names, positions), np.arange(len(positions))
    layout = Layout.from_names(names, reader.terms.intercept)
    if (positions != variables).any():
        names, indices = select_names(table.names, variables), np.searchsorted(variables, positions)
    return reader.block, layout, DesignSpecification(names, table.storage[variables], indices)


def _build_mixed(reader: TrainingReader) -> tuple[Floats, Layout, DesignSpecification]:
    table, terms, variables = reader.table, reader.terms, reader.variables
    indices = {atom: j for j, atom in enumerate(reader.atoms)}
    learned = [reader.learn_input(atom) for atom in reader.atoms]
    inputs, values = tuple(each.input for each in learned), [each.values for each in learned]
    coded = code_terms(
        {t: tuple(indices[atom] for atom in term) for t, term in terms.others.items()},
        learned,
        {indices[position] for position in terms.columns.tolist() if position in indices},
        terms.intercept,
        reader.request.sum_coded_interactions,
    )
    if reader.request.reference_levels:
        term_indices = {name: t for t, name in enumerate(_assign_labels(table, terms, coded)[1])}
        kept = {find_term(term_indices, name, "keep") for name in reader.request.kept_names}
        coded |= {t: add_reference_level(coded[t], inputs) for t in coded if t not in kept}
    widths = np.ones(len(terms.columns), dtype=np.intp)
    widths[list(coded)] = [len(term.labels) for term in coded.values()]
    starts, is_plain = np.cumsum(widths) - widths, terms.columns >= 0
    x = np.empty((len(reader.block), widths.sum()), order="F")
    x[:, starts[is_plain]] = reader.block
    source = np.full(x.shape[1], -1)
    source[starts[is_plain]] = np.searchsorted(variables, terms.columns[is_plain])
    products = {j: p for t in coded for j, p in enumerate(coded[t].products, int(starts[t]))}
    with np.errstate(all="ignore"):
        for j, product in products.items():
            multiply_parts(product, inputs, values, x[:, j])
    column_names, term_names = _assign_labels(table, terms, coded)
    check_columns(column_names, x)
    for t, (atom, *others) in terms.others.items():
        first = inputs[indices[atom]]
        is_numeric_column = not others and first.expression is None and first.levels is None
        if is_numeric_column and first.label == column_names[starts[t]]:
            source[starts[t]] = np.searchsorted(variables, atom)
            del products[starts[t]]
    is_factor, is_kept = np.zeros((2, len(widths)), dtype=bool)
    is_factor[list(coded)] = [term.is_factor for term in coded.values()]
    term_of_column = np.repeat(np.arange(len(widths)), widths)
    layout = Layout(column_names, term_names, term_of_column, is_factor, is_kept, terms.intercept)
    names = select_names(table.names, variables)
    return x, layout, DesignSpecification(names, table.storage[variables], source, products, inputs)


def _assign_labels(
    table: Table, terms: Terms, coded: Mapping[int, CodedTerm]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Label the columns and the terms. A data column whose name is taken gets backticks."""
    positions = terms.columns.tolist()
    term_names = [coded[t].name if j < 0 else table.names[j] for t, j in enumerate(positions)]
    labels = [coded[t].labels if t in coded else [name] for t, name in enumerate(term_names)]
    label_counts = Counter(["Intercept", *(label for term in labels for label in term)])
    name_counts = Counter(term_names)
    for t, name in enumerate(term_names):
        atoms: tuple[Atom, ...] = terms.others.get(t, (positions[t],))
        is_taken = name_counts[name] > 1 or (labels[t] == [name] and label_counts[name] > 1)
        if is_taken and len(atoms) == 1 and isinstance(atoms[0], int):
            term_names[t] = f"`{name}`"
            labels[t] = [f"`{name}`{label[len(name) :]}" for label in labels[t]]
    column_names = tuple(label for term in labels for label in term)
    if len(set(column_names)) < len(column_names):
        name = Counter(column_names).most_common(1)[0][0]
        raise SporestatsError(f"Two design columns would be named {name!r}. Rename one's source.")
    return column_names, tuple(term_names)
