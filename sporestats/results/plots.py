"""The `plot_*` methods of a result. matplotlib is imported when the first one is called."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from sporestats.core.errors import OptionError, SporestatsError, check_choice
from sporestats.diagnostics.curves import (
    MAX_STRATA,
    build_grid,
    compute_partial_residuals,
    list_strata,
)
from sporestats.diagnostics.effects import list_contrast_levels
from sporestats.diagnostics.importance import rank_interactions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EMPTY_SELECTION = "No variable was selected."
# Limit on the default panels of `plot_effects`: a 3 by 3 grid fits a page.
_MAX_PANELS = 9
# Limit below which `plot_stability` omits an unselected variable, as most noise variables are.
_MIN_FREQUENCY = 0.1


def _import_drawing() -> ModuleType:
    return import_module("sporestats.results.drawing")


class Plots:
    """A mixin of `Results`. Each method draws on `ax` or a new figure, and returns the figure."""

    def plot_fit(
        self: Any, ax: "Axes | None" = None, *, data: Any = None, cv: bool = False, **options: Any
    ) -> "Figure":
        """Observed against predicted values; for a binary response, a calibration curve.

        Parameters
        ----------
        data : DataFrame, optional
            New rows with their response, in place of the training rows.
        cv : bool
            Whether to draw the training rows' out-of-fold predictions.
        **options
            `compute_metrics`' options for `data`.
        """
        check_choice("cv", cv, (True, False))
        if data is None and options or data is not None and cv:
            raise OptionError("plot_fit takes either cv=True, or data and its options.")
        if data is None:
            outcomes = self._get_training_outcomes(cv)
            source = "out of fold" if cv else "training rows"
        else:
            outcomes, source = self._read_outcomes(data, **options), "new rows"
        label = self._statistics.response_label
        return _import_drawing().draw_fit(outcomes, label, source, self._fit.family, ax)

    def plot_coefficients(self: Any, ax: "Axes | None" = None) -> "Figure":
        """Standardised coefficients with intervals, and one row for a factor; DOSK's weights."""
        if not self.selected_terms:
            return _import_drawing().draw_message(_EMPTY_SELECTION, ax)
        return _import_drawing().draw_coefficients(*self._standardize_parameters(), ax)

    def plot_path(self: Any, ax: "Axes | None" = None) -> "Figure":
        """How the coefficients change as the penalty falls, or from step to step."""
        if (path := self._fit.path) is None or not len(path.labels):
            message = "This fit has no path." if self.selected_terms else _EMPTY_SELECTION
            return _import_drawing().draw_message(message, ax)
        return _import_drawing().draw_path(path, ax)

    def plot_tuning(self: Any, ax: "Axes | None" = None) -> "Figure":
        """The score of each setting that was tried."""
        if not np.isfinite(self.tuning.get("score", [])).any():
            return _import_drawing().draw_message("Nothing was tuned.", ax)
        label = f"Score ({self._fit.facts.get('Chosen by', 'lower is better')})"
        return _import_drawing().draw_tuning(self.tuning, self.penalties, label, ax)

    def plot_effects(
        self: Any,
        ax: "Axes | None" = None,
        *,
        variables: list[str] | None = None,
        by: str | None = None,
        residuals: bool = True,
        alpha: float = 0.05,
    ) -> "Figure":
        """`get_partial_dependence`'s curves and bands, with a rug and partial residuals.

        Parameters
        ----------
        variables : list of str, optional
            By default the nine most important, or with `ax` the most important.
        by : str, optional
            A variable whose levels or percentiles each get a curve. "auto" draws the strongest
            interactions, or if there are none the single variables.
        residuals : bool
            Whether to draw partial residuals, in panels with a single curve.
        alpha : float
            One minus the bands' coverage.
        """
        check_choice("residuals", residuals, (True, False))
        pairs = self._choose_panels(variables, by, _MAX_PANELS if ax is None else 1)
        if ax is not None and len(pairs) > 1:
            raise SporestatsError("One ax shows one variable; omit ax to plot several.")
        if not pairs:
            return _import_drawing().draw_message(_EMPTY_SELECTION, ax)
        drawing = import_module("sporestats.results.effect_panels")
        design, family, panels = self._training.design, self._fit.family, []
        for name, partner in pairs:
            curve, points = self.get_partial_dependence(name, partner, alpha=alpha), None
            if residuals and partner is None:
                points = compute_partial_residuals(
                    design, family, self._training.fitted, name, curve
                )
            is_discrete = list_contrast_levels(design, name) is not None
            rug = None if is_discrete else design.build_frame([name])[name].to_numpy(float)
            panels.append(drawing.Panel(name, partner, curve, rug, points))
        quantity = "Probability of" if family.is_binary else "Mean"
        label = f"{quantity} {self._statistics.response_label}"
        label += self._specification.uses_offset * (
            " per unit of exposure" if self._specification.has_exposure else " at offset 0"
        )
        return drawing.draw_effects(panels, label, family, ax)

    def _choose_panels(
        self: Any, variables: Any, by: str | None, max_count: int
    ) -> list[tuple[str, str | None]]:
        """Return each panel's variable, and the one that its curves are drawn by."""
        ranked = list(self.importance.sort_values(ascending=False, kind="stable").index)
        names = ranked if variables is None else self._check_variables(variables)
        pairs: list[tuple[str, str | None]] = [(name, None) for name in names]
        if by == "auto" and by not in self._specification.variable_indices:
            pairs = self._list_interactions(names, ranked) or pairs
        elif by is not None:
            pairs = [(name, by) for name in names if variables is not None or name != by] or pairs
        return pairs[: max_count if variables is None or by == "auto" else None]

    def _list_interactions(
        self: Any, names: list[str], ranked: list[str]
    ) -> list[tuple[str, str | None]]:
        """Put one of `names` on each horizontal axis; of two, the one with the finer grid."""
        design, pairs = self._training.design, list[tuple[str, str | None]]()
        searched = list(dict.fromkeys(names + ranked))[: 2 * _MAX_PANELS]
        for pair in rank_interactions(design, self._fit, searched, self._training.folds.seed):
            name, partner = sorted(
                pair, key=lambda n: (n not in names, -len(build_grid(design, n)))
            )
            if name in names and len(list_strata(design, partner)) <= MAX_STRATA:
                pairs.append((name, partner))
        return pairs

    def plot_stability(
        self: Any, ax: "Axes | None" = None, *, n_resamples: int | None = None
    ) -> "Figure":
        """Selection frequencies of the selected variables, and of others that reach 0.1."""
        frequency, selected = self.stability(n_resamples)["frequency"], self.selected_variables
        shown = frequency[(frequency >= _MIN_FREQUENCY) | frequency.index.isin(selected)]
        if shown.empty:
            message = f"No variable was selected in {_MIN_FREQUENCY:.0%} of the half-samples."
            return _import_drawing().draw_message(message, ax)
        return _import_drawing().draw_stability(shown, selected, ax)
