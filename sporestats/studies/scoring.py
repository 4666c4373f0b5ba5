"""Fitting any method, and scoring what it returns."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sporestats.core.arrays import Floats
from sporestats.core.errors import SporestatsError, check_choice, format_list
from sporestats.core.families import FAMILIES, Family, Gaussian
from sporestats.design import DesignRequest, Formula, build_design_from_formula
from sporestats.results.base import Results

Method = Callable[[pd.DataFrame], Any]
_LOSSES = {family.loss_name or name: family for name, family in FAMILIES.items()}


class Trial(NamedTuple):
    """One method on one training set. What another package's result does not tell is None."""

    predicted: Floats
    seconds: float
    variables: list[Any] | None
    terms: list[Any] | None
    response: str | None
    family: Family | None


def check_methods(methods: Mapping[str, Method], loss: str | None) -> None:
    check_choice("loss", loss, (None, *_LOSSES))
    if not (isinstance(methods, Mapping) and methods and all(map(callable, methods.values()))):
        raise SporestatsError("methods must map names to functions from data to a fitted model.")


def run_trial(name: str, method: Method, train: pd.DataFrame, test: pd.DataFrame) -> Trial:
    train, start = train.copy(), time.perf_counter()
    fitted = method(train)
    seconds = time.perf_counter() - start
    if not hasattr(fitted, "predict"):
        raise SporestatsError(f"{name!r} returned {fitted!r}, which has no predict: call .fit().")
    # An extrapolation counts in the measured error, and needs no warning.
    predict = fitted._predict_unflagged if isinstance(fitted, Results) else fitted.predict
    predicted = np.asarray(predict(test.copy()), dtype=float).ravel()
    if len(predicted) != len(test):
        raise SporestatsError(f"{name!r} gave {len(predicted)} predictions for {len(test)} rows.")
    variables, terms = (getattr(fitted, f"selected_{s}", None) for s in ("variables", "terms"))
    model = getattr(fitted, "model", None)
    response, family = getattr(model, "endog_names", None), getattr(model, "family", None)
    family = family if isinstance(family, Family) else None
    return Trial(predicted, seconds, variables, terms, response, family)


def resolve_family(trials: Sequence[Trial], loss: str | None) -> Family:
    """Return the family of `loss`, or else the one that this package's models all share."""
    if loss:
        return _LOSSES[loss]()
    families = {type(t.family): replace(t.family, link="") for t in trials if t.family}
    return families.popitem()[1] if len(families) == 1 else Gaussian()


def read_response(
    data: pd.DataFrame, trials: Sequence[Trial], response: str | None, family: Family
) -> Floats:
    """Return the trials' common response as the models code it, with NaN where it is missing."""
    names = sorted({trial.response for trial in trials if trial.response})
    # An array's response has a generated name, but an expression is on another scale.
    if len(names) > 1 or response and any("(" in name != response for name in names):
        actual = format_list(dict.fromkeys([*names, response or names[0]]))
        raise SporestatsError(
            f"The methods model different responses: {actual}. "
            "Wrap one in a class whose predict returns values on the others' scale."
        )
    if not (response or names):
        raise SporestatsError("No method names its response, so pass the column as response=.")
    code = response or names[0]
    data = data.reset_index(drop=True).assign(_row=np.arange(len(data)))
    formula = Formula.from_caller(f"{f'Q({code!r})' if code in data else code} ~ _row")
    design = build_design_from_formula(formula, data, DesignRequest(family))
    return pd.Series(design.dataset.y, design.index).reindex(data.index).to_numpy()
