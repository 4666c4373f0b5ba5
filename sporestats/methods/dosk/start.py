"""Validation of the option `start`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.errors import OptionError, check_choice, check_number
from sporestats.core.families import Family
from sporestats.core.kernels import KERNELS, Component
from sporestats.core.layout import Layout
from sporestats.methods.dosk.noise import MAX_VARIANCE_SLOPE


def read_start(start: Any, layout: Layout, family: Family) -> dict[str, Any]:
    """Return the fields of a `DoskProcedure` that `start` sets."""
    keys = set(start) - {"components", "variance_slope"} if isinstance(start, Mapping) else None
    if keys != {"kernel", "gamma", "weights"}:
        raise OptionError(
            'start must be a dict of "kernel", "gamma" and a dict "weights", and may also hold '
            '"components" and "variance_slope".'
        )
    check_choice('start["kernel"]', start["kernel"], KERNELS)
    check_number('start["gamma"]', start["gamma"], np.finfo(float).tiny)
    slope, components = start.get("variance_slope", 0), start.get("components", ())
    check_number('start["variance_slope"]', slope, -MAX_VARIANCE_SLOPE, MAX_VARIANCE_SLOPE)
    if slope and not family.is_least_squares:
        raise OptionError(f'start["variance_slope"] needs squared loss, not {family.label}.')
    if not isinstance(components, Sequence):
        raise OptionError(f'start["components"] must be a list of dicts, not {components!r}.')
    return {
        "kernel": start["kernel"],
        "gamma": start["gamma"],
        "start_weights": _read_terms(start["weights"], layout, "weight", 1),
        "components": tuple(_read_component(each, layout) for each in components),
        "variance_slope": float(slope),
    }


def _read_component(given: Any, layout: Layout) -> Component:
    if not (isinstance(given, Mapping) and set(given) == {"kernel", "amplitude", "rates"}):
        raise OptionError(
            'Each of start["components"] must be a dict of "kernel", "amplitude" and "rates".'
        )
    check_choice("A component's kernel", given["kernel"], KERNELS)
    check_number("A component's amplitude", given["amplitude"], np.finfo(float).tiny)
    rates = _read_terms(given["rates"], layout, "rate", np.inf)
    return Component(given["kernel"], float(given["amplitude"]), rates)


def _read_terms(given: Any, layout: Layout, noun: str, limit: float) -> Floats:
    if not isinstance(given, Mapping):
        raise OptionError(f'In start, "{noun}s" must be a dict of terms and numbers.')
    for name, value in given.items():
        check_choice(f'A term in start["{noun}s"]', name, layout.term_names)
        check_number(f"The {noun} of {name!r}", value, 0, limit)
    return np.array([given.get(name, 0) for name in layout.term_names], dtype=float)
