"""matplotlib figures from labelled numbers. Users' names are drawn as text, never as mathtext."""

import textwrap
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sporestats.core.arrays import Floats
from sporestats.core.families import Family
from sporestats.core.procedure import CoefficientPath
from sporestats.diagnostics.metrics import compute_calibration, compute_metrics
from sporestats.results.validation import Outcomes

BLUE, GREY, _RED = "#2a6099", "#aab0b6", "#c0392b"
# Limit on the characters of a label, which leaves over half of a figure's width to the data.
_MAX_LABEL_LENGTH = 40
# Limit on the labelled rows of a new figure, which is then about two pages high.
_MAX_LABELLED_ROWS = 100
# Limit on the points of a scatter plot: more only overlap, and slow the drawing.
_MAX_POINTS = 20_000
_METRIC_FORMATS = {
    "auc": "AUC {:.3f}",
    "brier": "Brier score {:.3f}",
    "rsquared": "R² {:.3f}",
    "relative_error": "Relative error {:.1%}",
    "calibration_slope": "Calibration slope {:.2f}",
}


def prepare_axes(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def get_root_figure(ax: Any) -> Figure:
    return ax.figure.figure


def abbreviate_name(name: Any, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Keep both ends of a long name, since either may distinguish it from similar names."""
    text, half = " ".join(str(name).split()), max_length // 2
    return text if len(text) <= max_length else f"{text[: half - 1]}…{text[-half:]}"


def label_axes(ax: Axes, x_label: str, y_label: str = "") -> Figure:
    ax.set_xlabel(textwrap.fill(x_label, 70), parse_math=False)
    ax.set_ylabel(textwrap.fill(y_label, 45), parse_math=False)
    return get_root_figure(ax)


def _add_legend(ax: Axes, handles: list[Any], names: list[str]) -> None:
    # Names are set afterwards, because matplotlib drops one that starts with an underscore.
    position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    legend = ax.legend(handles, ["-"] * len(names), frameon=False, fontsize="small", **position)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=abbreviate_name(name, 30), parse_math=False)


def _label_rows(table: pd.DataFrame, x_label: str, ax: Axes | None) -> tuple[Axes, pd.DataFrame]:
    """Return axes with a labelled line for each leading row that fits, and those rows."""
    font_inches = plt.rcParams["font.size"] / 72
    capacity = _MAX_LABELLED_ROWS if ax is None else ax.bbox.height / ax.figure.dpi / font_inches
    shown = table.iloc[: max(int(capacity), 1)]
    ax = prepare_axes(ax, height=1.1 + 1.5 * font_inches * len(shown))
    ax.set_yticks(range(len(shown)), list(map(abbreviate_name, shown.index)), parse_math=False)
    ax.set_ylim(len(shown) - 0.3, -0.7)
    ax.locator_params(axis="x", nbins=6)
    ax.tick_params(axis="y", length=0, labelsize="small")
    label_axes(ax, x_label + f" (first {len(shown)} of {len(table)})" * (len(table) > len(shown)))
    return ax, shown


def set_log_ticks(axis: Axis, range_ratio: float, steps: tuple[int, ...] = (1, 2, 5)) -> None:
    axis.set_major_locator(LogLocator(subs=steps if range_ratio < 100 else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _scale_penalty_axis(ax: Axes, values: Floats) -> None:
    """Put simple models on the left: counts ascend, and penalties descend on a log scale."""
    if np.all(values == np.round(values)) and np.ptp(values) < 1000:
        ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    elif values.min() > 0:
        ax.set_xscale("log")
        ax.invert_xaxis()
        set_log_ticks(ax.xaxis, values.max() / values.min())


def draw_message(text: str, ax: Axes | None) -> Figure:
    ax = prepare_axes(ax, height=1.2)
    ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
    ax.set_axis_off()
    return get_root_figure(ax)


def draw_fit(
    outcomes: Outcomes, response: str, source: str, family: Family, ax: Axes | None
) -> Figure:
    """Draw observed against predicted values, which come from the rows that `source` names."""
    ax, name = prepare_axes(ax, 4.8, 4.4), abbreviate_name(response)
    metrics = compute_metrics(family, *outcomes[:3])
    names = [key for key in _METRIC_FORMATS if np.isfinite(metrics.get(key, np.nan))]
    names = [key for key in names if key != "rsquared" or not family.is_binary]
    text = "\n".join(_METRIC_FORMATS[key].format(metrics[key]) for key in names)
    ax.text(0.04, 0.97, text, transform=ax.transAxes, va="top", fontsize="small")
    if family.is_binary:
        _draw_calibration(ax, outcomes)
        return label_axes(ax, f"Predicted probability ({source})", f"Observed share of {name}")
    observed, predicted = outcomes[:2]
    scatter_points(ax, predicted, observed, BLUE)
    low, high = min(observed.min(), predicted.min()), max(observed.max(), predicted.max())
    ax.plot([low, high], [low, high], color="black", linewidth=0.8, linestyle=":")
    # A positive continuous response has a spread that grows with its mean.
    if family.has_scale and family.response_bounds[0] == 0 < low:
        ax.set(xscale="log", yscale="log")
        set_log_ticks(ax.xaxis, high / low)
        set_log_ticks(ax.yaxis, high / low)
    return label_axes(ax, f"Predicted {name} ({source})", f"Observed {name}")


def scatter_points(ax: Axes, x: Floats, y: Floats, colour: str, size: float = 14) -> None:
    rows = slice(None, None, len(x) // _MAX_POINTS + 1)
    opacity = float(np.clip(15 / np.sqrt(len(x[rows])), 0.1, 0.8))
    ax.scatter(x[rows], y[rows], s=size, color=colour, alpha=opacity, linewidths=0)


def _draw_calibration(ax: Axes, outcomes: Outcomes) -> None:
    """Draw binned shares with intervals, above a histogram of the predicted probabilities."""
    predicted, observed, lower, upper = compute_calibration(*outcomes)
    top = min(1.05 * max(upper.max(), outcomes.predicted.max()), 1.0)
    totals, edges = np.histogram(outcomes.predicted, 50, (0, top), weights=outcomes.weights)
    ax.stairs(
        top * (0.09 * totals / totals.max() - 0.11),
        edges,
        baseline=-0.11 * top,
        fill=True,
        color=GREY,
    )
    ax.plot([0, top], [0, top], color="black", linewidth=0.8, linestyle=":")
    ax.vlines(predicted, lower, upper, BLUE, linewidth=1)
    ax.plot(predicted, observed, "o-", color=BLUE, markersize=4, linewidth=1)
    ax.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.11 * top, 1.02 * top))
    ax.set_yticks([tick for tick in ax.get_yticks() if 0 <= tick <= top])


def draw_coefficients(table: pd.DataFrame, x_label: str, ax: Axes | None) -> Figure:
    """Draw dots at `value`, largest first, and the finite intervals from `lower` to `upper`."""
    ax, shown = _label_rows(table.sort_values("value", key=abs, ascending=False), x_label, ax)
    value, lower, upper = shown[["value", "lower", "upper"]].to_numpy().T
    rows, bounded, untested = np.arange(len(shown)), np.isfinite(upper - lower), np.isinf(upper)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.grid(axis="y", color="#eceef0")
    if bounded.any():
        label = "95% interval, without shrinkage"
        ax.hlines(rows[bounded], lower[bounded], upper[bounded], GREY, label=label, linewidth=3)
    style: dict[str, Any] = {"color": BLUE, "markersize": 5}
    is_joint = shown.get("is_joint", pd.Series(False, shown.index)).to_numpy(bool)
    is_single = ~untested & ~is_joint
    ax.plot(value[is_single], rows[is_single], "o", **style)
    if is_joint.any():
        ax.plot(value[is_joint], rows[is_joint], "D", label="SD of a factor or spline", **style)
    if untested.any():
        label = "Too unstable to test"
        ax.plot(value[untested], rows[untested], "o", fillstyle="none", label=label, **style)
    if (bounded | untested | is_joint).any():
        position: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1)}
        ax.legend(ncols=2, frameon=False, fontsize="small", **position)
    return get_root_figure(ax)


def draw_stability(frequency: pd.Series, selected: list[str], ax: Axes | None) -> Figure:
    ax, shown = _label_rows(frequency.to_frame(), "Share of half-samples (blue: in this fit)", ax)
    colours = [BLUE if name in selected else GREY for name in shown.index]
    ax.barh(range(len(shown)), shown[frequency.name], 0.7, color=colours)
    ax.set_xlim(0, 1)
    return get_root_figure(ax)


def draw_path(path: CoefficientPath, ax: Axes | None) -> Figure:
    """Draw every term's path, and name as many as the colour cycle can distinguish."""
    ax = prepare_axes(ax, 7.4)
    at_chosen = path.coefficients[np.argmin(np.abs(path.axis - path.chosen))]
    order = np.lexsort([-np.abs(path.coefficients).max(axis=0), -np.abs(at_chosen)])
    named, unnamed = np.split(order, [len(plt.rcParams["axes.prop_cycle"])])
    if len(unnamed):
        ax.plot(path.axis, path.coefficients[:, unnamed], color=GREY, linewidth=0.6)
    lines = ax.plot(path.axis, path.coefficients[:, named], marker="o" * (len(path.axis) < 15))
    ax.axhline(0, color="black", linewidth=0.8)
    chosen = ax.axvline(path.chosen, color="black", linestyle=":")
    _scale_penalty_axis(ax, path.axis)
    _add_legend(ax, [*lines, chosen], [*(path.labels[j] for j in named), "(chosen)"])
    return label_axes(ax, path.axis_name, "Standardised coefficient")


def draw_tuning(
    table: pd.DataFrame, chosen: Mapping[str, float], score_label: str, ax: Axes | None
) -> Figure:
    """Draw the score of each kernel, or against the option with the most distinct values."""
    table = table[np.isfinite(table["score"])]
    if "kernel" in table and table["kernel"].nunique() > 1:
        scores = table.groupby("kernel")[["score"]].min().sort_values("score")
        ax, shown = _label_rows(scores, score_label, ax)
        ax.plot(shown["score"], range(len(shown)), "o", color=BLUE)
        return get_root_figure(ax)
    ax = prepare_axes(ax)
    options = [name for name in chosen if name in table and table[name].nunique() > 1]
    option = max(options, key=lambda name: table[name].nunique(), default=None)
    if option is None:
        option, table = "Candidate", table.assign(Candidate=np.arange(1, len(table) + 1))
    best = table.sort_values("score").drop_duplicates(option).sort_values(option)
    ax.plot(table[option], table["score"], ".", color=GREY, markersize=3)
    ax.plot(best[option], best["score"], ".-" if len(options) < 2 else ".", color=BLUE)
    if "std_err" in best:
        bounds = best["score"] - best["std_err"], best["score"] + best["std_err"]
        ax.fill_between(best[option], *bounds, color=BLUE, alpha=0.15, linewidth=0)
    if option in chosen:
        ax.axvline(chosen[option], color=_RED, linestyle=":", label="chosen")
        ax.legend(frameon=False)
    _scale_penalty_axis(ax, best[option].to_numpy(float))
    return label_axes(ax, option, score_label)


def draw_curves_by_size(
    curves: Mapping[Any, pd.Series], measure: str, is_share: bool, ax: Axes | None
) -> Figure:
    ax, markers = prepare_axes(ax, 7.0), cycle("os^Dv")
    lines = [ax.plot(curve.sort_index(), marker=next(markers))[0] for curve in curves.values()]
    sizes = np.unique([size for curve in curves.values() for size in curve.index])
    ax.set_xscale("log")
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.set_xticks([], minor=True)
    ax.set_ylim((-0.03, 1.03) if is_share else (0, ax.get_ylim()[1]))
    _add_legend(ax, lines, list(curves))
    return label_axes(ax, "Training rows", measure)
