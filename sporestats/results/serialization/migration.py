"""From the decoded document of format 1 to that of format 2."""

import io
import math
from typing import Any

import msgspec
import numpy as np

from sporestats.design.transforms import convert_patsy_state
from sporestats.results.serialization.values import decode_value, encode_value

_RENAMED_KEYS = {
    "recipe": "specification",
    "ingredients": "inputs",
    "as_labels": "label_variables",
    "ones": "intercept_index",
    "nobs": "observation_count",
    "n_dropped": "dropped_count",
    "n_groups": "group_count",
    "n_clusters": "cluster_count",
    "n_resamples": "resample_count",
    "n_candidates": "candidate_count",
}
# The mappings that format 1 wrote as lists of pairs.
_PAIR_LISTS = {"penalties", "facts", "tuning", "history", "products", "from_numpy", "constants"}
_PAIR_LISTS |= {"ranges", "importance", "stand_ins", "omitted"}


def migrate_format1(state: Any, array_bytes: bytes) -> dict[str, Any]:
    """`array_bytes` holds the arrays end to end, in the order in which `state` names them."""
    stream = io.BytesIO(array_bytes)
    state = _convert_nodes(state, stream)
    if stream.read(1):
        raise ValueError("arrays.bin is longer than the arrays")
    fit, omitted = state["fit"], state["report"]["omitted"]
    del fit["work"]
    fit["status"] = "converged" if fit.pop("converged") else "iteration_limit"
    ((predictor_type, fields),) = fit["predictor"].items()
    fit["predictor"] = {"type": predictor_type, **fields}
    fit["family"]["parameters"] = {}
    if fit["family"]["name"] == "gamma":
        fit["family"]["name"] = "relative"
    omitted |= {part: None for part, reason in omitted.items() if reason == "not computed"}
    for source in state["specification"]["inputs"]:
        if expression := source["expression"]:
            expression["states"] = list(map(_convert_transform_state, expression["states"]))
    return state


def _convert_nodes(node: Any, stream: io.BytesIO) -> Any:
    """Rename keys, turn pair lists into objects, and give each array its bytes."""
    if isinstance(node, list):
        return [_convert_nodes(item, stream) for item in node]
    if not isinstance(node, dict):
        return node
    if node.keys() == {"dtype", "shape"}:
        shape = msgspec.convert(node["shape"], list[int])
        return node | {"data": stream.read(math.prod(shape) * np.dtype(node["dtype"]).itemsize)}
    node = {_RENAMED_KEYS.get(key, key): _convert_nodes(v, stream) for key, v in node.items()}
    return {key: dict(value) if key in _PAIR_LISTS else value for key, value in node.items()}


def _convert_transform_state(pairs: list[Any]) -> dict[str, Any]:
    state = convert_patsy_state({name: decode_value(value) for name, value in pairs})
    return msgspec.to_builtins({name: encode_value(value) for name, value in state.items()})
