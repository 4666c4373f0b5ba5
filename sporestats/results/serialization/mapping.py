"""Conversions between the internal classes and the records of `schema`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from typing import Any, get_args

import msgspec
import numpy as np

from sporestats.core.equation import Equation
from sporestats.core.errors import SporestatsError
from sporestats.core.families import FAMILIES, Family
from sporestats.core.kernels import Component, Encoding, KernelExpansion
from sporestats.core.layout import Layout
from sporestats.core.procedure import CoefficientPath, Fit, Status
from sporestats.core.terms import Factor, Monomial
from sporestats.design import DesignSpecification
from sporestats.design.coding import Part
from sporestats.design.inputs import Input
from sporestats.design.stored import StoredExpression, restore_expression, store_expression
from sporestats.diagnostics.credible import CredibleSets
from sporestats.diagnostics.debiasing import RowUncertainty
from sporestats.diagnostics.extrapolation import Coverage, Leverage
from sporestats.diagnostics.gaussian_process import KernelPosterior
from sporestats.diagnostics.inference import Inference, Tests
from sporestats.diagnostics.multiplicity import VariableTests
from sporestats.diagnostics.spread import Spread
from sporestats.diagnostics.stability import Stability
from sporestats.diagnostics.statistics import Statistics
from sporestats.diagnostics.training import NOT_COMPUTED, Report
from sporestats.diagnostics.validation import CrossValidation
from sporestats.results.serialization import schema
from sporestats.results.serialization.values import decode_array, decode_value, encode_value
from sporestats.results.state import State

Functions = Mapping[str, Callable[..., Any]]

# The internal class of each nested record whose keys all convert without special handling.
_PLAIN_CLASSES: dict[type, type] = {
    schema.CoefficientPath: CoefficientPath,
    schema.Component: Component,
    schema.Coverage: Coverage,
    schema.CrossValidation: CrossValidation,
    schema.Encoding: Encoding,
    schema.KernelPosterior: KernelPosterior,
    schema.Layout: Layout,
    schema.Leverage: Leverage,
    schema.Spread: Spread,
    schema.Stability: Stability,
    schema.Tests: Tests,
    schema.CredibleSets: CredibleSets,
    schema.VariableTests: VariableTests,
}
_get_fields = cache(msgspec.structs.fields)


def _encode(source: Any, record_type: Any, /, **values: Any) -> Any:
    """Build a record from `values`, and its other keys from attributes. None stays None."""
    if source is None:
        return None
    for field in _get_fields(record_type):
        if field.name in values:
            continue
        value, declared = getattr(source, field.name), (*get_args(field.type), field.type)[0]
        if declared in _PLAIN_CLASSES and isinstance(value, tuple):
            value = tuple(_encode(item, declared) for item in value)
        elif declared in _PLAIN_CLASSES:
            value = _encode(value, declared)
        elif value is not None and declared in schema.Array.__subclasses__():
            array = np.asarray(value, _get_fields(declared)[-1].default)
            value = declared(array.shape, array.tobytes())
        values[field.name] = value
    return record_type(**values)


def _decode(record: Any, target_type: Any, /, **values: Any) -> Any:
    """Build an internal object from `values`, and the record's other keys. None stays None."""
    if record is None:
        return None
    for key, value in msgspec.structs.asdict(record).items():
        if isinstance(value, schema.Array):
            value = decode_array(value)
        elif type(value) in _PLAIN_CLASSES:
            value = _decode(value, _PLAIN_CLASSES[type(value)])
        elif isinstance(value, tuple) and value and type(value[0]) in _PLAIN_CLASSES:
            value = tuple(_decode(item, _PLAIN_CLASSES[type(item)]) for item in value)
        values.setdefault(key, value)
    return target_type(**values)


def _map_values(convert: Callable[[Any], Any], mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: convert(value) for key, value in mapping.items()}


def _decode_terms(terms: tuple[schema.Term, ...]) -> tuple[Monomial, ...]:
    return tuple(tuple(_decode(factor, Factor) for factor in term) for term in terms)


def _decode_equation(record: schema.Equation) -> Equation:
    return _decode(record, Equation, monomials=_decode_terms(record.monomials))


def encode_family(family: Family) -> schema.Family:
    if FAMILIES.get(family.name) is not type(family):
        raise SporestatsError(
            f"A fit with the user-defined family {type(family).__name__} cannot be saved, because "
            "a saved file holds no code. Store it with pickle, or use a built-in family."
        )
    parameters = asdict(family)
    return schema.Family(family.name, parameters.pop("link"), parameters)


def _encode_fit(fit: Fit) -> schema.Fit:
    is_kernel = isinstance(fit.predictor, KernelExpansion)
    return _encode(
        fit,
        schema.Fit,
        predictor=_encode(fit.predictor, schema.KernelExpansion if is_kernel else schema.Equation),
        family=encode_family(fit.family),
        status=fit.status.name.lower(),
        penalties=_map_values(encode_value, fit.penalties),
        tuning=_map_values(encode_value, fit.tuning),
        history=_map_values(encode_value, fit.history),
    )


def _decode_fit(record: schema.Fit) -> Fit:
    if isinstance(stored := record.predictor, schema.KernelExpansion):
        predictor = _decode(stored, KernelExpansion)
    else:
        predictor = _decode_equation(stored)
    return _decode(
        record,
        Fit,
        predictor=predictor,
        family=FAMILIES[record.family.name](record.family.link, **record.family.parameters),
        status=Status[record.status.upper()],
        penalties=_map_values(decode_value, record.penalties),
        tuning=_map_values(decode_value, record.tuning),
        history=_map_values(decode_value, record.history),
    )


def _encode_input(source: Input) -> schema.Input:
    expression = None
    if source.expression:
        stored = store_expression(source.expression)
        constants = _map_values(encode_value, stored.constants)
        states = [_map_values(encode_value, state) for state in stored.states]
        expression = _encode(stored, schema.Expression, constants=constants, states=states)
    levels = source.levels and tuple(map(encode_value, source.levels))
    return _encode(source, schema.Input, expression=expression, levels=levels)


def _decode_input(record: schema.Input, functions: Functions) -> Input:
    expression = None
    if record.expression:
        constants = _map_values(decode_value, record.expression.constants)
        states = [_map_values(decode_value, state) for state in record.expression.states]
        stored = _decode(record.expression, StoredExpression, constants=constants, states=states)
        expression = restore_expression(stored, functions)
    levels = record.levels and tuple(map(decode_value, record.levels))
    return _decode(record, Input, expression=expression, levels=levels)


def _encode_response(source: Input | None) -> schema.Input | None:
    """A response that calls a user's function is left out, so that `load` does not need it."""
    with suppress(SporestatsError):
        record = _encode_input(source) if source else None
        return None if record and record.expression and record.expression.functions else record
    return None


def _encode_specification(source: DesignSpecification) -> schema.Specification:
    return _encode(
        source,
        schema.Specification,
        products={j: [_encode(p, schema.Part) for p in ps] for j, ps in source.products.items()},
        inputs=tuple(map(_encode_input, source.inputs)),
        response_input=_encode_response(source.response_input),
        integer_labels=sorted(source.integer_labels),
        shadowed=sorted(source.shadowed),
    )


def _decode_specification(record: schema.Specification, functions: Functions) -> Any:
    return _decode(
        record,
        DesignSpecification,
        products={j: tuple(_decode(p, Part) for p in ps) for j, ps in record.products.items()},
        inputs=tuple(_decode_input(stored, functions) for stored in record.inputs),
        response_input=record.response_input and _decode_input(record.response_input, functions),
        integer_labels=frozenset(record.integer_labels),
        shadowed=frozenset(record.shadowed),
    )


def _encode_label(label: Any) -> Any:
    """An index label of a type that the format lacks is stored as its text."""
    with suppress(SporestatsError):
        return encode_value(label)
    return str(label)


def _encode_report(report: Report) -> schema.Report:
    rows = tuple(map(_encode_label, report.statistics.rows))
    equation = report.uncertainty and _encode(report.uncertainty.equation, schema.Equation)
    return _encode(
        report,
        schema.Report,
        statistics=_encode(report.statistics, schema.Statistics, rows=rows),
        inference=_encode(report.inference, schema.Inference),
        uncertainty=_encode(report.uncertainty, schema.RowUncertainty, equation=equation),
        omitted=_map_values(lambda why: None if why == NOT_COMPUTED else why, report.omitted),
    )


def _decode_report(record: schema.Report) -> Report:
    stored = record.inference
    inference = stored and _decode(stored, Inference, terms=_decode_terms(stored.terms))
    rows = tuple(map(decode_value, record.statistics.rows))
    equation = record.uncertainty and _decode_equation(record.uncertainty.equation)
    return _decode(
        record,
        Report,
        statistics=_decode(record.statistics, Statistics, rows=rows),
        inference=inference,
        uncertainty=_decode(record.uncertainty, RowUncertainty, equation=equation),
        omitted={part: reason or NOT_COMPUTED for part, reason in record.omitted.items()},
    )


def encode_state(state: State) -> schema.State:
    return _encode(
        state,
        schema.State,
        fit=_encode_fit(state.fit),
        specification=_encode_specification(state.specification),
        report=_encode_report(state.report),
    )


def decode_state(record: schema.State, functions: Functions) -> State:
    return _decode(
        record,
        State,
        fit=_decode_fit(record.fit),
        specification=_decode_specification(record.specification, functions),
        report=_decode_report(record.report),
    )
