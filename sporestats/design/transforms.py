"""Transforms that learn a state from the training rows. A state is a dict of plain data:

center        mean
standardize   count, mean, variance
bs            knots (the bounds first and last), degree, intercept
cr, cc, te    constraints (a matrix or None), and for the first two, knots
ns            knots, intercept
poly          degree and, unless raw, the recurrence's centers and norms

A user's own patsy transform has its attributes as its state.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy.builtins
from patsy.builtins import bs, cc, center, cr, standardize, te

from sporestats.core.arrays import Floats, Ints
from sporestats.core.errors import LimitError, check_number
from sporestats.design.limits import MAX_KNOTS, check_built_size

State = dict[str, Any]


class Transform(NamedTuple):
    """`learn(counts, *arguments)` returns the state that `apply(state, *arguments)` takes."""

    learn: Callable[..., State]
    apply: Callable[..., Any]


def get_transform(function: Any) -> Transform | None:
    """Return the `Transform` that a formula's function stands for, if it is stateful."""
    if isinstance(function, Transform):
        return function
    if (cls := getattr(function, "__patsy_stateful_transform__", None)) is None:
        return None
    user_defined = Transform(partial(_learn_attributes, cls), partial(_apply_attributes, cls))
    return _PATSY_TRANSFORMS.get(function, user_defined)


def run_transform(
    transform: Transform, state: State, counts: Ints | None, /, *args: Any, **options: Any
) -> Any:
    """Apply `transform`, first filling an empty `state` from rows with frequencies `counts`."""
    if not state:
        if is_builtin(transform):
            x = np.asarray(args[0], dtype=float)
            if count := int((~np.isfinite(x)).reshape(len(x), -1).any(axis=1).sum()):
                raise ValueError(f"its input is infinite or undefined in {count:,} rows")
            counts = np.ones(len(x), dtype=int) if counts is None else counts
        state.update(transform.learn(counts, *args, **options))
    return transform.apply(state, *args, **options)


def is_builtin(transform: Transform) -> bool:
    return transform in (POLY, NS, *_PATSY_TRANSFORMS.values())


def convert_patsy_state(attributes: Mapping[str, Any]) -> State:
    """Return the state for the attributes of a patsy transform. Others are left as they are."""
    plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    match plain:
        case {"_sum": total, "_count": count, **rest} if not rest:
            return {"mean": np.divide(total, count).tolist()}
        case {"current_n": count, "current_mean": mean, "current_M2": squares, **rest} if not rest:
            return {"count": count, "mean": mean, "variance": np.divide(squares, count).tolist()}
        case {"_all_knots": knots, "_degree": degree, **rest} if not rest:
            knots = knots[int(degree) : len(knots) - int(degree)]
            return {"knots": knots, "degree": int(degree), "intercept": False}
        case {"_all_knots": knots, "_constraints": constraints, "_cyclic": _}:
            return {"knots": knots, "constraints": constraints}
        case {"_constraints": constraints, **rest} if not rest:
            return {"constraints": constraints}
    return dict(attributes)


def _learn_attributes(cls: Any, counts: Ints | None, /, *args: Any, **options: Any) -> State:
    instance = cls()
    instance.memorize_chunk(*args, **options)
    instance.memorize_finish()
    return dict(vars(instance))


def _apply_attributes(cls: Any, state: State, /, *args: Any, **options: Any) -> Any:
    instance = cls.__new__(cls)
    vars(instance).update(state)
    return instance.transform(*args, **options)


def _learn_mean(counts: Ints, x: Any) -> State:
    return {"mean": np.average(np.reshape(x, (len(x), -1)).astype(float), 0, counts).tolist()}


def _subtract_mean(state: State, x: Any) -> Any:
    return (x if isinstance(x, pd.Series) else np.asarray(x)) - np.squeeze(state["mean"])


def _learn_moments(counts: Ints, x: Any, *args: Any, **options: Any) -> State:
    state = _learn_mean(counts, x := np.asarray(x, dtype=float))
    variance = _learn_mean(counts, _subtract_mean(state, x) ** 2)["mean"]
    return {"count": int(counts.sum()), **state, "variance": variance}


def _standardize(
    state: State, x: Any, center: Any = True, rescale: Any = True, ddof: Any = 0
) -> Any:
    variance = np.squeeze(state["variance"]) * state["count"] / (state["count"] - ddof)
    return _subtract_mean(state if center else {"mean": 0}, x) / np.sqrt(variance if rescale else 1)


def _read_vector(x: Any, size: int) -> Floats:
    """Return the argument of a basis that has `size` knots or degrees, within the limits."""
    if size > MAX_KNOTS:
        raise LimitError(f"A basis may have {MAX_KNOTS:,} degrees or knots at most. Use fewer.")
    check_built_size(len(x), size, "a spline or polynomial")
    if np.size(x) != len(x):
        raise ValueError("its input must be one column")
    return np.asarray(x, dtype=float).reshape(len(x))


def _compute_inner_knots(x: Floats, counts: Ints, knot_count: int) -> list[float]:
    """Return evenly spaced `np.quantile`s of the sample with each value repeated `counts` times."""
    order = np.argsort(x)
    ends = np.cumsum(counts[order])
    fractions, ranks = np.modf(np.linspace(0, 1, knot_count + 2)[1:-1] * (ends[-1] - 1))
    lower, upper = x[order[np.searchsorted(ends, [ranks, np.ceil(ranks + fractions)], "right")]]
    return (lower + fractions * (upper - lower)).tolist()


def _learn_spline(function: Any, counts: Ints, x: Any, *args: Any, **options: Any) -> State:
    """Let patsy check the arguments, then weight by `counts` what depends on frequencies."""
    bs_names = ("degree", "include_intercept") if function is bs else ()
    names = "df", "knots", *bs_names, "lower_bound", "upper_bound", "constraints"
    given = dict(zip(names, args, strict=False)) | options
    x = _read_vector(x, max(given.get("df") or 0, np.size(given.get("knots", 0))))
    cls = function.__patsy_stateful_transform__
    state = convert_patsy_state(_learn_attributes(cls, counts, x, *args, **options))
    if function is bs:
        state["intercept"] = bool(given.get("include_intercept"))
        if given.get("knots") is None and counts.max() > 1:
            state["knots"][1:-1] = _compute_inner_knots(x, counts, len(state["knots"]) - 2)
    elif isinstance(given.get("constraints"), str):
        basis = _apply_spline(function, state | {"constraints": None}, x)
        state["constraints"] = [_learn_mean(counts, basis)["mean"]]
    return state


def get_knot_options(state: State) -> dict[str, Any]:
    lower, *inner, upper = state["knots"]
    return {"knots": inner, "lower_bound": lower, "upper_bound": upper}


def _apply_spline(function: Any, state: State, x: Any, *args: Any, **options: Any) -> Floats:
    knots, options = state["knots"], get_knot_options(state)
    x = _read_vector(x, len(knots) - 2)
    if function is bs:  # patsy refuses a whole batch for one value outside the knots.
        options |= {"degree": state["degree"], "include_intercept": state["intercept"]}
        is_valid = (x >= knots[0]) & (x <= knots[-1])
    else:
        options["constraints"], is_valid = state.get("constraints"), np.isfinite(x)
    basis = function(np.where(is_valid, x, knots[0]), **options)
    basis[~is_valid] = np.nan
    return basis


def _learn_tensor(counts: Ints, *bases: Any, constraints: Any = None) -> State:
    if isinstance(constraints, str) and constraints == "center":
        constraints = _learn_mean(counts, _apply_tensor({"constraints": None}, *bases))["mean"]
    return {"constraints": None if constraints is None else np.atleast_2d(constraints).tolist()}


def _apply_tensor(state: State, *bases: Any, constraints: Any = None) -> Floats:
    width = math.prod(math.prod(np.shape(basis)[1:]) for basis in bases)
    check_built_size(max(len(bases[0]), width), width, "te(...)")
    return te(*bases, constraints=state["constraints"])


def _learn_natural_spline(
    counts: Ints,
    x: Any,
    df: Any = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = None,
) -> State:
    df = 1 + intercept if df is None else df
    check_number("df", df, 1 + intercept, whole=True)
    x = _read_vector(x, df)
    lower, upper = (x.min(), x.max()) if boundary_knots is None else sorted(boundary_knots)
    if knots is None:
        is_inside = (x >= lower) & (x <= upper)
        knots = _compute_inner_knots(x[is_inside], counts[is_inside], df - 1 - intercept)
    knots = np.array([lower, *np.sort(knots, axis=None), upper], dtype=float)
    if not (np.diff(knots) > 0).all():
        raise ValueError(f"its knots {knots} must be increasing; lower df, or give knots")
    return {"knots": knots.tolist(), "intercept": bool(intercept)}


def compute_knot_values(state: State) -> Floats:
    """Return the basis of R's `ns` at its knots, which are its coefficients in patsy's `cr`."""
    from scipy.interpolate import BSpline

    knots, degree, start = np.array(state["knots"]), 3, int(not state["intercept"])
    splines = BSpline(np.pad(knots, degree, "edge"), np.eye(len(knots) + degree - 1), degree)
    curvatures = splines(knots[[0, -1]], nu=2)[:, start:]
    return splines(knots)[:, start:] @ np.linalg.qr(curvatures.T, "complete")[0][:, 2:]


def _apply_natural_spline(state: State, x: Any, *args: Any, **options: Any) -> Floats:
    return _apply_spline(cr, state, x) @ compute_knot_values(state)


def _learn_polynomial(counts: Ints, x: Any, *args: Any, degree: Any = 1, raw: Any = False) -> State:
    """Find the recurrence of the polynomials that are orthonormal on `x`, as R's `poly` does."""
    if len(args) > 1 or np.ndim(degree := args[0] if args else degree):
        raise ValueError("it takes one variable, so write poly(a, 2) * poly(b, 2)")
    check_number("degree", degree, 1, whole=True)
    x, centers, norms = _read_vector(x, degree), [], [math.sqrt(counts.sum())]
    if raw:
        return {"degree": int(degree)}
    if degree >= (distinct_count := len(pd.unique(x))):
        raise ValueError(f"degree must be less than the {distinct_count} distinct values")
    previous, current = np.zeros(len(x)), np.full(len(x), 1 / norms[0])
    for _ in range(degree):
        centers.append(float(x[0] + counts @ ((x - x[0]) * current**2)))
        residual = (x - centers[-1]) * current - norms[-1] * previous
        norms.append(math.sqrt(counts @ residual**2))
        previous, current = current, residual / norms[-1]
    return {"degree": int(degree), "centers": centers, "norms": norms}


def evaluate_polynomials(state: State, x: Any) -> list[Any]:
    """Return each column of `poly` at `x`, which is an array or a NumPy `Polynomial`."""
    if "norms" not in state:
        return [x**power for power in range(1, state["degree"] + 1)]
    columns, norms = [0, 1 / state["norms"][0]], state["norms"]
    for k, mean in enumerate(state["centers"]):
        columns.append(((x - mean) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
    return columns[2:]


def _apply_polynomial(state: State, x: Any, *args: Any, **options: Any) -> Floats:
    return np.column_stack(evaluate_polynomials(state, _read_vector(x, state["degree"])))


POLY = Transform(_learn_polynomial, _apply_polynomial)
NS = Transform(_learn_natural_spline, _apply_natural_spline)
_PATSY_TRANSFORMS = {
    center: Transform(_learn_mean, _subtract_mean),
    standardize: Transform(_learn_moments, _standardize),
    te: Transform(_learn_tensor, _apply_tensor),
    **{f: Transform(partial(_learn_spline, f), partial(_apply_spline, f)) for f in (bs, cr, cc)},
}
BUILTINS: dict[str, Any] = {"np": np, "poly": POLY, "ns": NS}
BUILTINS |= {name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__}
