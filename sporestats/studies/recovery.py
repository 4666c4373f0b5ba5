"""How often methods find a known truth as the sample grows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sporestats.core.errors import check_choice, check_number
from sporestats.core.parallel import Workers
from sporestats.core.terms import normalize_label
from sporestats.diagnostics.support import SupportRecovery
from sporestats.diagnostics.validation import compute_mean_error
from sporestats.studies import scoring

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Simulate = Callable[[int, np.random.Generator], tuple[pd.DataFrame, pd.DataFrame, Iterable[str]]]
_MEASURES = {
    "exact": "Share recovered exactly",
    "precision": "Precision",
    "recall": "Recall",
    "error": "Test error",
    "seconds": "Seconds a fit",
}


class RecoveryStudy(pd.DataFrame):
    """A DataFrame with a row for each `method` and `n`, whose `plot` draws the study."""

    def plot(self, measure: str = "exact", ax: "Axes | None" = None) -> "Figure":
        """Draw "exact", "precision", "recall", "error" or "seconds" against the sample size."""
        from sporestats.results.drawing import draw_curves_by_size

        check_choice("measure", measure, _MEASURES)
        groups = self.groupby("method", sort=False)
        curves = {name: rows.set_index("n")[measure] for name, rows in groups}
        is_share = measure not in ("error", "seconds")
        return draw_curves_by_size(curves, _MEASURES[measure], is_share, ax)


def recovery_study(
    methods: Mapping[str, scoring.Method],
    simulate: Simulate,
    sizes: Sequence[int],
    n_repeats: int = 20,
    *,
    level: str = "variables",
    response: str | None = None,
    loss: str | None = None,
    rng: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> RecoveryStudy:
    """Recovery rates, error and time against sample size, with every method on the same draws.

    Parameters
    ----------
    methods : dict
        Names to functions ``data -> fitted``. Recovery is NaN for a result that lacks
        `selected_variables` (or `selected_terms`).
    simulate : callable
        ``simulate(n, rng) -> (train, test, truth)``, where `truth` lists names.
    level : {"variables", "terms"}
        What `truth` names.
    response, loss : str, optional
        As in `compare`.

    Returns
    -------
    RecoveryStudy
        A DataFrame of `method`, `n`, and the means of `exact`, `precision`, `recall`, `error`
        and `seconds`. Its `plot()` draws one of them.

    Examples
    --------
    >>> import pandas as pd, sporestats as ss
    >>> def simulate(n, rng):
    ...     rows = pd.DataFrame(rng.normal(size=(2 * n, 3)), columns=["a", "b", "c"])
    ...     rows["y"] = 2 * rows.a + rng.normal(size=2 * n)
    ...     return rows[:n], rows[n:], ["a"]
    >>> methods = {"lasso": lambda data: ss.lasso("y ~ .", data).fit()}
    >>> ss.recovery_study(methods, simulate, [200], 5)["recall"].tolist()
    [1.0]
    """
    scoring.check_methods(methods, loss)
    check_choice("level", level, ("variables", "terms"))
    for name, value in [("n_repeats", n_repeats), *(("each size", n) for n in sizes)]:
        check_number(name, value, 1, whole=True)
    run_draw = partial(_run_draw, dict(methods), simulate, level, response, loss)
    draws = list(product([rng], sizes, range(n_repeats)))
    by_draw = Workers(n_jobs, progress).map(run_draw, draws, "Simulating")
    table = pd.DataFrame(chain(*by_draw), columns=["method", "n", *_MEASURES])
    return RecoveryStudy(table.groupby(["method", "n"], sort=False, as_index=False).mean())


def _run_draw(
    methods: Mapping[str, scoring.Method],
    simulate: Simulate,
    level: str,
    response: str | None,
    loss: str | None,
    draw: tuple[int, int, int],
) -> list[tuple[Any, ...]]:
    train, test, truth = simulate(draw[1], np.random.default_rng(draw))
    trials = [scoring.run_trial(name, method, train, test) for name, method in methods.items()]
    family, truth = scoring.resolve_family(trials, loss), list(truth)
    y, rows = scoring.read_response(test, trials, response, family), []
    weights, clusters = np.ones(len(y)), np.arange(len(y))
    for name, trial in zip(methods, trials, strict=True):
        scores = _score_selection(getattr(trial, level), truth, level)
        error = compute_mean_error(family, y, trial.predicted, weights, clusters)[0]
        rows.append((name, draw[1], *scores, error, trial.seconds))
    return rows


def _score_selection(selected: list[Any] | None, truth: list[Any], level: str) -> list[float]:
    if selected is None:
        return [np.nan] * 3
    if level == "terms":
        selected, truth = list(map(normalize_label, selected)), list(map(normalize_label, truth))
    recovery = SupportRecovery.from_selection(selected, truth, level)
    return [float(recovery.exact), recovery.precision, recovery.recall]
