"""The package's errors and warnings, and the checks on options that raise them."""

import math
import numbers
import warnings
from collections.abc import Callable, Collection, Iterable
from inspect import currentframe
from pathlib import Path
from typing import Any


class SporestatsError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class OptionError(SporestatsError, TypeError):
    """An unknown option, or a value that an option does not take."""


class LimitError(SporestatsError):
    """A request beyond a stated limit, refused before its memory is allocated."""


class NotEstimable(SporestatsError):
    """The rows are too few for a diagnostic."""


class SporestatsWarning(UserWarning):
    """The base of the package's warnings."""


class ConvergenceWarning(SporestatsWarning):
    """A solver stopped at its iteration limit."""


class ExtrapolationWarning(SporestatsWarning):
    """New rows lie outside the training range, or outside a transform's domain."""


def emit_warning(message: str, category: type[SporestatsWarning]) -> None:
    """Warn at the innermost frame of the call stack that is outside the package."""
    package = str(Path(__file__).parents[1])
    frame, level = currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def format_list(
    values: Iterable[Any], max_count: int = 12, show: Callable[[Any], str] = repr
) -> str:
    shown = [show(value) for value in values]
    rest = f" and {len(shown) - max_count} more" if len(shown) > max_count else ""
    return ", ".join(shown[:max_count]) + rest


def check_choice(name: str, value: Any, valid: Collection[Any]) -> None:
    if not isinstance(value, str | bool | None) or value not in valid:
        raise OptionError(f"{name} must be one of {format_list(valid)}, not {value!r}.")


def check_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, whole: bool = False
) -> None:
    """Require a finite number in [low, high]."""
    kind = numbers.Integral if whole else numbers.Real
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and low <= value <= high):
        span = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        noun = "whole number" if whole else "number"
        raise OptionError(f"{name} must be a {noun} {span}, not {value!r}.")
