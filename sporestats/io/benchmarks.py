"""The JSON reports of benchmark tools, as frames with one row for each timing."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from sporestats.core.errors import SporestatsError

# A benchmark's name, its parameters, and its successful timings in seconds.
_Measurement = tuple[str, dict[str, Any], list[float]]

_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_GOOGLE_RUN_OPTION = re.compile(
    r"(real|manual|process)_time|(iterations|repeats|min_time|min_warmup_time):.*"
)


def read_pytest_benchmark(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read pytest-benchmark's JSON as the columns `benchmark`, each parameter, and `seconds`.

    Each round is a row. A file saved without `--benchmark-save-data` has no rounds, and gives
    each test's median. `benchmark` is the test's node ID without its parameters.
    """
    return _read_report(path, "pytest-benchmark", _parse_pytest_benchmark)


def read_hyperfine(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read hyperfine's JSON as the columns `benchmark`, each parameter, and `seconds`.

    Each run with exit code 0 is a row. `benchmark` is the command, with `*` for the part that
    varies with the parameters. Several parametrised commands are numbered from 1.
    """
    return _read_report(path, "hyperfine", _parse_hyperfine)


def read_google_benchmark(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read Google Benchmark's JSON as the columns `benchmark`, each argument, and `seconds`.

    Each repetition is a row, with its real time. Aggregates and failed or skipped runs are
    omitted. Unnamed arguments are `arg0`, `arg1` and so on.
    """
    return _read_report(path, "Google Benchmark", _parse_google_benchmark)


def _parse_pytest_benchmark(report: Any) -> Iterator[_Measurement]:
    for entry in report["benchmarks"]:
        statistics = entry["stats"]
        name = entry["fullname"].removesuffix(f"[{entry['param']}]")
        yield name, entry["params"] or {}, statistics.get("data", [statistics["median"]])


def _parse_hyperfine(report: Any) -> Iterator[_Measurement]:
    # The report omits command templates, but lists them in one order for each parameter setting.
    setting_counts: Counter[str] = Counter()
    entries_by_template = defaultdict(list)
    for entry in report["results"]:
        setting = json.dumps(entry.get("parameters"), sort_keys=True)
        setting_counts[setting] += 1
        entries_by_template[setting_counts[setting]].append(entry)
    for number, entries in entries_by_template.items():
        name = _build_command_pattern([entry["command"] for entry in entries])
        if len(entries_by_template) > 1 and len(entries) > 1:
            name = f"{number}: {name}"
        for entry in entries:
            runs = zip(entry["times"], entry["exit_codes"], strict=True)
            yield name, entry.get("parameters", {}), [time for time, code in runs if code == 0]


def _build_command_pattern(commands: list[str]) -> str:
    """Return the common prefix and suffix of `commands`, joined by `*` if they differ."""
    if len(set(commands)) == 1:
        return commands[0]
    prefix = os.path.commonprefix(commands)
    suffix = os.path.commonprefix([command[len(prefix) :][::-1] for command in commands])[::-1]
    return f"{prefix}*{suffix}"


def _parse_google_benchmark(report: Any) -> Iterator[_Measurement]:
    entries = [entry for entry in report["benchmarks"] if entry["run_type"] == "iteration"]
    for entry in entries:
        if entry.get("error_occurred") or entry.get("skipped"):
            continue
        name, *segments = entry["name"].split("/")
        parameters: dict[str, Any] = {}
        for segment in segments:
            if _GOOGLE_RUN_OPTION.fullmatch(segment):
                continue
            if argument := re.fullmatch(r"(?:(.+):)?(-?\d+)", segment):
                parameters[argument[1] or f"arg{len(parameters)}"] = argument[2]
            else:
                name += f"/{segment}"
        yield name, parameters, [entry["real_time"] * _SECONDS_PER_UNIT[entry["time_unit"]]]


def _read_report(
    path: str | os.PathLike[str], tool: str, parse: Callable[[Any], Iterator[_Measurement]]
) -> pd.DataFrame:
    """Build the frame from the measurements that `parse` finds in the file at `path`."""
    try:
        measurements = list(parse(json.loads(Path(path).read_bytes())))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SporestatsError(f"{path} is not a JSON report of {tool}: {error!r}.") from error
    rows = [(name, values, time) for name, values, times in measurements for time in times]
    if not rows:
        raise SporestatsError(f"{path} has no successful {tool} run outside aggregate rows.")
    names, parameters, seconds = zip(*rows, strict=True)
    frame = pd.DataFrame([_convert_parameters(values) for values in parameters])
    for column in frame:
        with suppress(ValueError):
            frame[column] = pd.to_numeric(frame[column])
    for column in ("benchmark", "seconds"):
        if column in frame:
            renamed = f"{column}_parameter"
            while renamed in frame:
                renamed += "_"
            frame = frame.rename(columns={column: renamed})
    frame.insert(0, "benchmark", list(names))
    return frame.assign(seconds=list(seconds))


def _convert_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    """Convert list and dict values to text, so that they can be the levels of a factor."""
    return {
        name: json.dumps(value) if isinstance(value, list | dict) else value
        for name, value in parameters.items()
    }
