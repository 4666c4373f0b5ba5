"""The figure of `plot_effects`: a panel for each variable, on a shared vertical scale."""

import textwrap
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sporestats.core.arrays import Floats
from sporestats.core.families import Family
from sporestats.design.columns import convert_to_level
from sporestats.diagnostics.curves import is_log_spread
from sporestats.results.drawing import (
    BLUE,
    GREY,
    abbreviate_name,
    get_root_figure,
    label_axes,
    prepare_axes,
    scatter_points,
    set_log_ticks,
)

# Okabe and Ito's colours, which readers with colour-vision deficiency can distinguish, and more.
_COLOURS = [BLUE, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "k", "C4", "C5", "C7"]
# Limit on the marks of a rug and on the labels of a factor's axis, beyond which they overlap.
_MAX_RUG_MARKS, _MAX_LEVEL_LABELS = 500, 12


class Panel(NamedTuple):
    """`curve` is `get_partial_dependence(name, by)`. A factor or a flag has no `rug`."""

    name: str
    by: str | None
    curve: pd.DataFrame
    rug: Floats | None
    residuals: tuple[Floats, Floats] | None


def draw_effects(panels: Sequence[Panel], y_label: str, family: Family, ax: Axes | None) -> Figure:
    axes, column_count = [ax], 2 if len(panels) == 4 else min(len(panels), 3)
    if ax is None:
        row_count = -(-len(panels) // column_count)
        size = (max(0.8 + 2.6 * column_count, 4.4), max(0.4 + 2.4 * row_count, 3.1))
        figure = plt.figure(figsize=size, layout="constrained")
        axes = list(figure.subplots(row_count, column_count, sharey=True, squeeze=False).flat)
        for unused in figure.axes[len(panels) :]:
            unused.remove()
    for index, panel in enumerate(panels):
        _draw_panel(ax := prepare_axes(axes[index]), panel, family)
        label_axes(ax, abbreviate_name(panel.name, 28))
        if index % column_count == 0:
            ax.set_ylabel(textwrap.fill(abbreviate_name(y_label, 60), 26), parse_math=False)
    _scale_response_axis(prepare_axes(axes[0]), panels, family)
    return get_root_figure(ax)


def _draw_panel(ax: Axes, panel: Panel, family: Family) -> None:
    curves = [(None, panel.curve)]
    if panel.by is not None:
        curves = list(panel.curve.groupby("by", sort=False))
    lines = []
    for index, ((_, curve), colour) in enumerate(zip(curves, _COLOURS, strict=False)):
        x, mean, band = curve["value"], curve["mean"], (curve["lower"], curve["upper"])
        if panel.rug is None:
            x = np.arange(len(curve)) + 0.4 * ((index + 0.5) / len(curves) - 0.5)
            lines += ax.plot(x, mean, "o", color=colour, markersize=5, zorder=3)
            ax.vlines(x, *band, colour, linewidth=1.5)
        else:
            lines += ax.plot(x, mean, color=colour, zorder=3)
            ax.fill_between(x, *band, color=colour, alpha=0.2, linewidth=0, zorder=2)
    if panel.residuals is not None and (panel.rug is not None or not family.is_binary):
        x, y = panel.residuals
        jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(x)) * (panel.rug is None)
        scatter_points(ax, x + jitter, y, "dimgrey" if family.is_binary else GREY, 9)
    if panel.rug is None:
        _label_levels(ax, list(curves[0][1]["value"]))
    else:
        _draw_rug(ax, panel.rug)
    if panel.by is not None:
        legend = ax.legend(lines, ["-"] * len(lines), title="-", frameon=False, fontsize="small")
        legend.get_title().set(text=abbreviate_name(panel.by, 24), parse_math=False, size="small")
        for text, (value, _) in zip(legend.get_texts(), curves, strict=True):
            text.set(text=_format_level(value), parse_math=False)


def _format_level(value: Any) -> str:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return (
        f"{value:.4g}" if is_number and value % 1 else abbreviate_name(convert_to_level(value), 14)
    )


def _label_levels(ax: Axes, levels: list[Any]) -> None:
    ticks = range(0, len(levels), (len(levels) - 1) // _MAX_LEVEL_LABELS + 1)
    labels = [_format_level(levels[j]) for j in ticks]
    is_crowded = len(labels) * max(map(len, labels)) > 26
    style: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(ticks, labels, parse_math=False, **(style if is_crowded else {}))
    ax.set_xlim(-0.5, len(levels) - 0.5)


def _draw_rug(ax: Axes, values: Floats) -> None:
    levels = np.linspace(0, 1, min(len(values), _MAX_RUG_MARKS))
    marks = np.unique(np.quantile(values, levels, method="nearest"))
    ax.vlines(marks, 0, 0.03, "black", linewidth=0.5, alpha=0.6, transform=ax.get_xaxis_transform())
    if is_log_spread(values):
        ax.set_xscale("log")
        set_log_ticks(ax.xaxis, values.max() / values.min(), (1, 3))
    else:
        ax.locator_params(axis="x", nbins=5)


def _scale_response_axis(ax: Axes, panels: Sequence[Panel], family: Family) -> None:
    """Show the curves and 98% of the residuals, and the bands unless they would dwarf those."""
    means = np.concatenate([panel.curve["mean"] for panel in panels])
    bands = np.concatenate([panel.curve[["lower", "upper"]] for panel in panels])
    ranges = [np.nanquantile(p.residuals[1], [0.01, 0.99]) for p in panels if p.residuals]
    shown = np.concatenate([means, *ranges])
    low, high = np.nanmin(shown), np.nanmax(shown)
    is_log = family.is_error_relative and low > 0 and high > 10 * low
    if is_log:
        ax.set_yscale("log")
        set_log_ticks(ax.yaxis, float(high / low))
        low, high, bands = np.log(low), np.log(high), np.log(np.maximum(bands, low / 10))
    bands = bands[np.isfinite(bands).all(axis=1)]
    reach = max(high - low, 2 * np.median(np.diff(bands)) if len(bands) else 0)
    low = max(bands.min(initial=low), low - reach)
    high = min(bands.max(initial=high), high + reach)
    if high > low:
        # The lower margin leaves room for the rug.
        limits = np.array([low - 0.07 * (high - low), high + 0.03 * (high - low)])
        ax.set_ylim(*(np.exp(limits) if is_log else limits))
