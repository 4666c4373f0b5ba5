"""Reports written by pytest-benchmark 5.3.1, hyperfine 1.20.0 and Google Benchmark 1.9.5.

Their machine and commit details were removed.
"""

import json
from pathlib import Path

import pytest

import sporestats as ss

REPORTS = Path(__file__).parent / "reports"


def load_report(name):
    return json.loads((REPORTS / name).read_text())


def test_pytest_benchmark_has_one_row_per_round():
    frame = ss.read_pytest_benchmark(REPORTS / "pytest_benchmark.json")
    entries = load_report("pytest_benchmark.json")["benchmarks"]
    assert list(frame) == ["benchmark", "version", "n", "seconds"]
    assert set(frame.benchmark) == {"test_sort.py::test_sort"}
    assert list(frame.n) == [entry["params"]["n"] for entry in entries for _ in range(3)]
    assert list(frame.seconds) == [time for entry in entries for time in entry["stats"]["data"]]


def test_pytest_benchmark_without_rounds_gives_medians():
    frame = ss.read_pytest_benchmark(REPORTS / "pytest_benchmark_saved.json")
    entries = load_report("pytest_benchmark_saved.json")["benchmarks"]
    assert list(frame.seconds) == [entry["stats"]["median"] for entry in entries]


def test_hyperfine_groups_commands_and_omits_failed_runs():
    frame = ss.read_hyperfine(REPORTS / "hyperfine.json")
    assert list(frame) == ["benchmark", "mode", "n", "seconds"]
    assert frame.benchmark.value_counts().to_dict() == {"1: sleep 0.0* != 3b": 10, "2: echo *": 12}
    sleeps = frame[frame.benchmark.str.contains("sleep")]
    assert list(sleeps.seconds) == pytest.approx(list(0.01 * sleeps.n), abs=0.008)


def test_google_benchmark_converts_units_and_omits_aggregates_and_failures():
    frame = ss.read_google_benchmark(REPORTS / "google_benchmark.json")
    assert list(frame) == ["benchmark", "arg0", "ms", "k", "threads", "seconds"]
    expected_counts = {"nano": 4, "micro": 2, "milli/case": 2, "second": 2}
    assert frame.benchmark.value_counts().to_dict() == expected_counts
    assert list(frame.seconds) == pytest.approx(list(1e-3 * frame.arg0.fillna(frame.ms)), rel=0.15)


def test_reserved_parameter_name_is_renamed(tmp_path):
    path = tmp_path / "report.json"
    path.write_text((REPORTS / "hyperfine.json").read_text().replace('"n":', '"seconds":'))
    assert list(ss.read_hyperfine(path)) == ["benchmark", "mode", "seconds_parameter", "seconds"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,b", "not a JSON"), ('{"results": []}', "not a JSON"), ('{"benchmarks": []}', "no succ")],
)
def test_invalid_report_raises(tmp_path, text, message):
    path = tmp_path / "report.json"
    path.write_text(text)
    with pytest.raises(ss.SporestatsError, match=message):
        ss.read_google_benchmark(path)
