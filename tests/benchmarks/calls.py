"""What a user waits for: whole scripts, summaries, and every public call on five shapes."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm

import sporestats as ss
from tests.benchmarks.harness import (
    measure_min_time,
    measure_peak_memory,
    print_table,
    run_sections,
)

MODELS = [ss.Lasso, ss.FoBa, ss.SporeLasso, ss.SporeFoBa, ss.DOSK]
SCRIPT = """
import numpy as np, pandas as pd
import {module} as package
rows = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 6)), columns=list("abcdey"))
rows["y"] += rows.a + rows.b
print(package.{model}("y ~ a + b + c + d + e", rows).fit().summary())
"""


def simulate_numeric(n, p, seed=7):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, p))
    y = 2 * x[:, 0] - x[:, 1] + 2 * x[:, 2] * x[:, 3] + x[:, 4] ** 2 + 0.5 * rng.normal(size=n)
    return pd.DataFrame(x).add_prefix("v").assign(y=y)


def simulate_factors(n=5000, count=12):
    rng, rows = np.random.default_rng(8), simulate_numeric(n, 5)
    for j in range(count):
        codes = rng.integers(3 + j, size=n)
        rows[f"g{j}"] = np.array(list("abcdefghijklmnopqrstuvwxyz"))[codes]
        rows["y"] += rng.normal(size=26)[codes] * (j < 3)
    return rows


def time_call(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def measure_script():
    def time_script(module, model, cache):
        command = [sys.executable, "-c", SCRIPT.format(module=module, model=model)]
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        return time_call(
            lambda: subprocess.run(command, env=environment, check=True, capture_output=True)
        )[1]

    def read_cache_times(cache):
        return {path: path.stat().st_mtime_ns for path in Path(cache).rglob("*.nb[ic]")}

    with tempfile.TemporaryDirectory() as cache:
        time_script("sporestats", "lasso", cache + "/other")  # Writes bytecode, as pip does.
        ols = min(time_script("statsmodels.formula.api", "ols", cache) for _ in range(7))
        first, compiled = time_script("sporestats", "lasso", cache), read_cache_times(cache)
        later = min(time_script("sporestats", "lasso", cache) for _ in range(7))
        assert read_cache_times(cache) == compiled, "a later process compiled again"
        foba = min(time_script("sporestats", "foba", cache) for _ in range(7))
    runs = [("smf.ols", ols, ""), ("lasso", later, 1.3), ("lasso, first run ever", first, 4)]
    runs.append(("foba", foba, ""))
    rows = [
        {"Script": name, "Seconds": t, "Ratio": t / ols, "At most": goal} for name, t, goal in runs
    ]
    print_table("A whole script: import, fit 200 × 5, print the summary", rows)


def _time_calls(model, rows, floor):
    x, y = rows.drop(columns="y"), rows.y
    arrays = (y.to_numpy(), x.to_numpy()) if x.dtypes.nunique() == 1 else (y, x)
    fit, first = time_call(lambda: model.from_formula("y ~ .", rows).fit())
    again = (
        measure_min_time(lambda: model.from_formula("y ~ .", rows).fit(), 0.3)
        if first < 3
        else first
    )
    text, summary = time_call(lambda: str(fit.summary()))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit")
        saving = measure_min_time(lambda: (fit.save(path), ss.load(path)), 0.1)
    return {
        "Fit, formula": again,
        "Fit, arrays": measure_min_time(lambda: model(*arrays).fit(), 0.3),
        "Fit / least squares": again / floor,
        "Summary": f"{summary:.2g}" + "*" * ("diagnostics=True" in text),
        "Predict": measure_min_time(lambda: fit.predict(rows), 0.1),
        "Save and load": saving,
    }


def measure_shapes():
    table = []
    for model in MODELS:
        model.from_formula("y ~ .", simulate_factors(60, 2)).fit().summary()
    frames = {"50 × 5": (50, 5), "1,000 × 50": (1000, 50), "200 × 20,000": (200, 20_000)}
    frames |= {"1,000,000 × 30": (1_000_000, 30), "5,000 × 17, 12 factors": None}
    for shape, size in frames.items():
        rows = simulate_numeric(*size) if size else simulate_factors()
        x = pd.get_dummies(rows.drop(columns="y"), drop_first=True).to_numpy(float)
        with warnings.catch_warnings(action="ignore"):
            floor = measure_min_time(lambda: sm.OLS(rows.y.to_numpy(), x).fit(), 0.3)  # noqa: B023
        for model in MODELS:
            try:
                figures = _time_calls(model, rows, floor)
            except ss.LimitError:
                figures = {"Fit, formula": "refused"}
            table.append({"Shape": shape, "Model": model.title, **figures})
    print_table("Seconds a call (* some diagnostics left out; least squares is sm.OLS)", table)


def measure_scaling():
    table, small, large = [], simulate_numeric(100_000, 30), simulate_numeric(1_000_000, 30)
    for model in MODELS:
        fits = [lambda m=model, r=rows: m.from_formula("y ~ .", r).fit() for rows in (small, large)]
        times, peaks = (
            [measure_min_time(fit) for fit in fits],
            [measure_peak_memory(fit) for fit in fits],
        )
        ratios = {"Time ratio": times[1] / times[0], "Memory ratio": peaks[1] / peaks[0]}
        table.append({"Model": model.title, **ratios, "Peak MB": round(peaks[1] / 1e6)})
    print_table("From 100,000 × 30 to 1,000,000 × 30 (each ratio at most 12)", table)


def measure_cores():
    table = []
    for model, size in (ss.SporeFoBa, (5000, 100)), (ss.DOSK, (1000, 20)):
        data = model.from_formula("y ~ .", simulate_numeric(*size))
        fits = data.fit(n_jobs=1), data.fit(n_jobs=2)
        one, two = (time_call(fit.stability)[1] for fit in fits)
        table.append({"Model": model.title, "One job": one, "Two jobs": two, "Gain": one / two})
    print_table("Seconds for stability(); the first row starts the workers (at least 1.6)", table)


if __name__ == "__main__":
    run_sections(measure_script, measure_shapes, measure_scaling, measure_cores)
