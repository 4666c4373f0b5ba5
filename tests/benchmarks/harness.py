"""Timing, memory measurement and table formatting for every benchmark."""

import sys
import time
import tracemalloc


def measure_min_time(call, budget=1.0, max_runs=200):
    """Return the least seconds over repeats within `budget`. A slow first call is not repeated."""
    times, deadline = [], time.perf_counter() + budget
    while (
        not times
        or len(times) < max_runs
        and (time.perf_counter() < deadline or _needs_more_runs(times))
    ):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _needs_more_runs(times):
    return len(times) < 3 and min(times) < 3


def measure_peak_memory(call):
    """Return the most bytes that the call holds at once, NumPy's arrays included."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_table(title, rows):
    """Print a list of dicts as Markdown."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[_format_cell(row.get(name, "")) for name in columns] for row in rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def _format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def run_sections(*sections):
    """Run the functions named on the command line, or all of them."""
    by_name = {section.__name__.removeprefix("measure_"): section for section in sections}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"Unknown sections {sorted(unknown)}; choose from {list(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
