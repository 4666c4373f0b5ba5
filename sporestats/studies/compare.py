"""Several methods on the same folds."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sporestats.core.arrays import Ints, encode_rows
from sporestats.core.dataset import Dataset, Split
from sporestats.core.errors import SporestatsError, check_number
from sporestats.core.folds import Folds
from sporestats.core.parallel import Workers
from sporestats.design.tables import read_named_table
from sporestats.diagnostics.validation import compute_mean_error
from sporestats.model import Model
from sporestats.studies import scoring


def compare(
    methods: Mapping[str, scoring.Method],
    data: Any,
    test: Any = None,
    *,
    response: str | None = None,
    loss: str | None = None,
    groups: str | list[str] | None = None,
    cv: int = 10,
    rng: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Error, size and time of several methods, on the same folds or the same test rows.

    Parameters
    ----------
    methods : dict
        Names to functions ``data -> fitted``, where ``fitted.predict(data)`` works.
    data, test : DataFrame
        Without `test`, the methods are cross-validated on `data`.
    response : str, optional
        The column predicted. By default it is read from this package's results and statsmodels'.
    loss : {"squared", "relative", "huber", "binomial", "poisson", "gamma"}, optional
        By default the loss that this package's models among the methods share, or else squared.
    groups : str or list of str, optional
        Columns whose equal rows stay in one fold. By default, the folds follow the coarsest
        `groups` and `order_by` of this package's models among the methods.

    Returns
    -------
    DataFrame
        By method: `error` and its `std_err`, on the rows that every method predicts; the mean
        numbers of `terms` and `variables`; and `seconds` a fit. The columns' name is the metric.

    Examples
    --------
    >>> import sporestats as ss
    >>> runs = ss.load_runtimes()
    >>> methods = {
    ...     "all": lambda data: ss.lasso("seconds ~ .", data).fit(),
    ...     "size only": lambda data: ss.lasso("seconds ~ lines", data).fit(),
    ... }
    >>> ss.compare(methods, runs[:200], runs[200:])["error"].idxmin()
    'all'
    """
    scoring.check_methods(methods, loss)
    check_number("cv", cv, 2, whole=True)
    rows = _read_frame(data) if test is None else pd.concat(map(_read_frame, (data, test)))
    if groups is None:
        codes = _find_dependence(methods, rows) if test is None else {}
    else:
        codes = {"groups": _encode_groups(rows, groups)}
    dataset = Dataset.from_arrays(np.empty((len(rows), 0)), np.zeros(len(rows)), **codes)
    if test is None:
        splits = Folds(cv, rng).split(dataset)
    else:
        splits = [Split(*np.split(np.arange(len(rows)), [len(_read_frame(data))]))]
    if not splits:
        raise SporestatsError("Cross-validation needs at least two groups of rows.")
    run = partial(_run_trials, dict(methods), rows)
    by_split = Workers(n_jobs, progress).map(run, splits, "Comparing")
    family = scoring.resolve_family(by_split[0], loss)
    held_out = np.concatenate([split.test for split in splits])
    y = scoring.read_response(rows, by_split[0], response, family)[held_out]
    by_method = list(zip(*by_split, strict=True))
    predicted = np.array([np.concatenate([t.predicted for t in trials]) for trials in by_method])
    scored = np.isfinite(y) & ~np.isnan(predicted).any(axis=0)
    if not scored.any():
        raise SporestatsError("No held-out row has a response and a prediction from every method.")
    weights, clusters = np.ones(scored.sum()), dataset.clusters[held_out][scored]
    table = [
        (
            *compute_mean_error(family, y[scored], values[scored], weights, clusters),
            np.mean([np.nan if t.terms is None else len(t.terms) for t in trials]),
            np.mean([np.nan if t.variables is None else len(t.variables) for t in trials]),
            np.median([t.seconds for t in trials]),
        )
        for trials, values in zip(by_method, predicted, strict=True)
    ]
    columns = ["error", "std_err", "terms", "variables", "seconds"]
    return pd.DataFrame(table, list(methods), pd.Index(columns, name=family.error_name))


def _read_frame(data: Any) -> pd.DataFrame:
    if (table := read_named_table(data)) is None:
        raise SporestatsError(f"compare needs a frame with named columns, not {type(data)}.")
    return table.frame


def _encode_groups(rows: pd.DataFrame, groups: str | list[str]) -> Ints:
    names = [groups] if isinstance(groups, str) else list(groups)
    if absent := [name for name in names if name not in rows]:
        raise SporestatsError(f"groups names {absent}, which the data does not have.")
    return encode_rows([pd.factorize(rows[name])[0] for name in names])


def _find_dependence(methods: Mapping[str, scoring.Method], rows: pd.DataFrame) -> dict[str, Ints]:
    """Fit each method to all rows, and return the coarsest `groups` and `times` in use."""
    rows = rows if rows.index.is_unique else rows.reset_index(drop=True)
    models = [getattr(method(rows.copy()), "model", None) for method in methods.values()]
    designs = [model.design for model in models if isinstance(model, Model)]
    fields: dict[str, Ints] = {}
    for field in ("groups", "times"):
        pairs = [(getattr(design.dataset, field), design.index) for design in designs]
        if columns := [pd.Series(codes, index) for codes, index in pairs if codes is not None]:
            # Each row that the model dropped gets a code of its own.
            codes = min(columns, key=pd.Series.nunique).reindex(rows.index).to_numpy(float)
            fields[field] = np.unique(codes, return_inverse=True, equal_nan=False)[1]
    return fields


def _run_trials(
    methods: Mapping[str, scoring.Method], rows: pd.DataFrame, split: Split
) -> list[scoring.Trial]:
    train, test = rows.iloc[split.train], rows.iloc[split.test]
    return [scoring.run_trial(name, method, train, test) for name, method in methods.items()]
