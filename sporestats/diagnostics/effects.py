"""Average effects over the training rows: a slope for a number, and a contrast for each level."""

from typing import Any

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.families import Family
from sporestats.design import Design
from sporestats.design.columns import convert_to_level, list_levels
from sporestats.diagnostics.counterfactuals import Rows, Scale, average_predictions
from sporestats.diagnostics.inference import Tests
from sporestats.diagnostics.limits import MAX_SAMPLED_ROWS
from sporestats.diagnostics.uncertainty import Uncertainty

# Tolerance: the relative step of a central difference, which balances truncation and rounding.
_RELATIVE_STEP = 1e-5
# Limit on a variable's distinct values up to which a flexible model can pass through them all.
_MAX_GRID_SIZE = 7
# The step in standard deviations over which a jump, or an infinite slope, is averaged.
_SMOOTHING_STEP = 0.25


def list_contrast_levels(design: Design, name: str) -> list[Any] | None:
    """Return the values of a factor or a flag, the reference first; None for any other number."""
    specification, values = design.specification, design.build_frame([name])[name]
    if name not in specification.label_variables:
        ends = [float(values.min()), float(values.max())]
        return ends if ends[0] < ends[1] and values.isin(ends).all() else None
    levels, coded = list_levels(name, values), set()
    for part, *others in specification.products.values():
        source = specification.inputs[part.input]
        if source.variables == (name,) and source.levels and not others:
            coded |= {source.levels[level] for level, _ in part.scores}
    reference = min(levels, key=lambda level: convert_to_level(level) in coded)
    return [reference, *(level for level in levels if level != reference)]


def label_contrasts(design: Design, name: str, levels: list[Any] | None) -> list[str]:
    if levels is None or name not in design.specification.label_variables:
        return [name]
    return [f"{name}[T.{convert_to_level(level)}]" for level in levels[1:]]


def compute_average_effects(
    design: Design,
    uncertainty: Uncertainty,
    family: Family,
    scale: Scale,
    name: str,
    levels: list[Any] | None,
    is_form_given: bool,
) -> Tests:
    """Test the change in the average prediction from `levels[0]` to each other, or its slope.

    Unless the formula gave the form, few values determine no derivative, and secants are used.
    """
    rows = Rows.from_budget(design, uncertainty)
    offset = 0.0 if design.dataset.offset is None else design.dataset.offset[rows.rows]

    def average(values: Any, weights: Floats = rows.weights, scale: Scale = scale) -> Floats:
        inputs = rows.build_inputs({name: values})
        return average_predictions(uncertainty, family, scale, inputs, weights, offset)

    if levels is not None:
        averages = np.array([average(level) for level in levels])
        is_numeric = name not in design.specification.label_variables
        effects = (averages[1:] - averages[0]) / (levels[1] - levels[0] if is_numeric else 1)
    else:
        below, above = _choose_steps(rows, uncertainty, name, is_form_given)
        # A sum over rows of each one's difference quotient is a difference of weighted averages.
        inner = Scale(scale.inner, "identity")
        with np.errstate(all="ignore"):
            weights = rows.weights / (above - below)
            effects = average(above, weights, inner) - average(below, weights, inner)
            effects *= weights.sum() / rows.weights.sum()
            if scale.outer == "log":
                level = average(rows.get_values(name), rows.weights, inner)
                effects[1:] -= effects[0] * level[1:] / level[0]
                effects /= level[0] if level[0] > 0 else np.nan
        effects = effects[None]
    return uncertainty.build_tests(effects[:, 0], effects[:, 1:])


def _choose_steps(rows: Rows, uncertainty: Uncertainty, name: str, is_form_given: bool) -> Floats:
    """Return the values below and above each row's own, within the variable's range."""
    values = np.asarray(rows.get_values(name), dtype=float)
    if not is_form_given and len(grid := np.unique(values)) <= _MAX_GRID_SIZE:
        return grid.take(grid.searchsorted(values) + np.array([[-1], [1]]), mode="clip")
    low, high, design = values.min(), values.max(), rows.design
    sample = Rows.from_sample(design, rows.columns, MAX_SAMPLED_ROWS)

    def move_values(x: Floats, multiple: float) -> Floats:
        # A logarithm needs a step in proportion to the value.
        step = _RELATIVE_STEP * np.clip(np.abs(x), (high - low) * _RELATIVE_STEP**0.5, high - low)
        return np.clip(x + np.outer([-multiple, multiple], step), low, high)

    def compute_change(multiple: float) -> float:
        moved = move_values(np.asarray(sample.get_values(name), dtype=float), multiple)
        below, above = (uncertainty.predict_linear(sample.build_inputs({name: x})) for x in moved)
        return float(np.nansum(np.abs(above - below)))

    is_cut = any(s.levels and name in s.variables for s in design.specification.inputs)
    if not is_cut and np.isclose(compute_change(2), 2 * compute_change(1), 0.01, 0):
        return move_values(values, 1)
    return np.clip(values + np.array([[-1], [1]]) * _SMOOTHING_STEP * values.std(), low, high)
