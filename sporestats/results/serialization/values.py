"""JSON for arrays, and for values whose type the user's data decides.

A value is a JSON scalar or list, or an object whose one key names its type, as in
``{"date": "2020-01-31"}``.
"""

import datetime
import math
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from sporestats.core.errors import SporestatsError
from sporestats.design.limits import MAX_BUILT_COLUMNS
from sporestats.results.serialization.schema import Array

_DTYPES: dict[str, Any] = {"f": "<f8", "i": "<i8", "u": "<i8", "b": "|b1"}


def decode_array(record: Array) -> np.ndarray:
    # The size of `data` bounds the shape of any array but an empty one.
    if not record.data and max(record.shape) > MAX_BUILT_COLUMNS:
        raise ValueError(f"an empty array has shape {record.shape}")
    return np.frombuffer(record.data, record.dtype).reshape(record.shape).copy()


def encode_value(value: Any) -> Any:
    match value:
        case np.number() | np.bool_() | np.str_():
            return encode_value(value.item())
        case float() if not math.isfinite(value):
            return {"number": str(value)}
        case str() | int() | float() | None:
            return value
        case np.ndarray() if dtype := _DTYPES.get(value.dtype.kind):
            return {"array": Array(value.shape, value.astype(dtype).tobytes(), dtype)}
        case list() | np.ndarray():
            return [encode_value(item) for item in value]
        case tuple():
            return {"tuple": encode_value(list(value))}
        case dict():
            return {"dict": encode_value([list(pair) for pair in value.items()])}
        case datetime.datetime():
            zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
            return {"time": [value.isoformat(), zone]}
        case datetime.date() | datetime.timedelta():
            return {"date" if isinstance(value, datetime.date) else "duration": str(value)}
        case pd.Period():
            return {"period": [str(value), value.freqstr]}
    raise SporestatsError(f"A saved file holds plain data, not {type(value).__name__}.")


def decode_value(value: Any) -> Any:
    match value:
        case list():
            return [decode_value(item) for item in value]
        case str() | int() | float() | None:
            return value
        case {"number": str(text)}:
            return float(text)
        case {"array": fields}:
            return decode_array(msgspec.convert(fields, Array))
        case {"tuple": list(items)}:
            return tuple(decode_value(items))
        case {"dict": list(pairs)}:
            return dict(decode_value(pairs))
        # pandas reads the rest of a zone that starts with "dateutil" as a file path.
        case {"time": [str(text), str() | None as zone]} if not str(zone).startswith("dateutil"):
            return pd.Timestamp(text, tz=zone)
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"duration": str(text)}:
            return pd.Timedelta(text)
        case {"period": [str(text), str(frequency)]}:
            return pd.Period(text, frequency)
    raise ValueError(f"{str(value)!r} is not a valid value")
