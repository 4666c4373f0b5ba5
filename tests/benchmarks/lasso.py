"""`Lasso` against its competitors: python -m tests.benchmarks.lasso [section ...].

They get standardised columns and the same 100 penalties. Their tolerance is lowered until one
scorer finds a duality gap of at most 1e-6. Our time includes building the model from arrays.
These variables name the interpreters, where they are not this one and the `Rscript` on the path:

    RIVALS_PYTHON   has scikit-learn, celer and skglm
    ADELIE_PYTHON   has adelie, which needs an environment of its own
    RSCRIPT         has glmnet; of several, separated as in PATH, the fastest counts

BENCHMARK_SCALE below 1 shrinks every shape, for a quick check of the script.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import sporestats as ss
from tests.benchmarks.harness import (
    measure_min_time,
    measure_peak_memory,
    print_table,
    run_sections,
)
from tests.benchmarks.lasso_gap import compute_max_gap

SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
RSCRIPTS = os.environ.get("RSCRIPT", "Rscript").split(os.pathsep)
ACCURACY, TIMEOUT_SECONDS = 1e-6, 10.0 * SCALE
CUBIC = "cubic"
SHAPES = [
    (200, 30, 0.5),
    (100_000, 200, 0.5),
    (2000, 1000, 0.5),
    (500, 20_000, 0.5),
    (200, 5000, 0.9),
    (2000, 164, CUBIC),
]
LOGISTIC_SHAPES = [(50_000, 100, 0.5), (1000, 1000, 0.5), (300, 10_000, 0.5)]
# Independent columns suit coordinate descent best.
LOGISTIC_SHAPES += [(20_000, 100, 0.0), (1000, 1000, 0.0), (300, 10_000, 0.0)]
# Rows, terms and their kind. Each term has five columns.
GROUP_SHAPES = [
    (20_000, 40, "factors"),
    (2000, 200, "factors"),
    (300, 1000, "factors"),
    (1000, 50, "splines"),
]


def sample_correlated(n, p, rho, rng):
    n, p = (max(int(size * SCALE), min(size, 100)) for size in (n, p))
    return np.sqrt(1 - rho) * rng.normal(size=(n, p)) + np.sqrt(rho) * rng.normal(size=(n, 1))


def simulate_problem(n, p, rho, family="gaussian"):
    """Standardised columns, twenty of which matter, and the usual penalties for them."""
    rng = np.random.default_rng(0)
    if rho == CUBIC:
        inputs = rng.random((n, 8))
        terms = [t for d in (1, 2, 3) for t in combinations_with_replacement(range(8), d)]
        x = np.column_stack([inputs[:, term].prod(axis=1) for term in terms])
    else:
        x = sample_correlated(n, p, rho, rng)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    signal = x[:, rng.choice(x.shape[1], 20, replace=False)] @ rng.normal(size=20)
    signal /= signal.std()
    if family == "binomial":
        y = (rng.random(len(x)) < expit(3 * signal)).astype(float)
    else:
        y = signal + rng.normal(size=len(x)) / 3
        y -= y.mean()
    return x, y, build_alphas(x, y)


def build_alphas(x, y, size=1):
    gradient_norms = np.linalg.norm(((y - y.mean()) @ x).reshape(-1, size), axis=1)
    share = 1e-3 if len(x) > x.shape[1] else 1e-2
    return gradient_norms.max() / len(x) / np.sqrt(size) * np.geomspace(1, share, 100)


@cache
def start_server(python):
    command = [python, "-m", "tests.benchmarks.lasso_competitors"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@contextmanager
def connect_competitors(x, y, alphas, family="gaussian", size=1):
    """Yield a function from a competitor's name and a timeout to its result, if installed."""
    with tempfile.TemporaryDirectory() as directory:
        file = str(Path(directory, "case.npz"))
        np.savez(file, x=np.asfortranarray(x), y=y, alphas=alphas)

        def run_competitor(competitor, timeout=TIMEOUT_SECONDS):
            variable = "ADELIE_PYTHON" if competitor.startswith("adelie") else "RIVALS_PYTHON"
            process, results = start_server(os.environ.get(variable, sys.executable)), []
            for rscript in RSCRIPTS if competitor.startswith("glmnet") else [None]:
                request = {"file": file, "family": family, "size": size, "rscript": rscript}
                request |= {"competitor": competitor, "timeout": timeout}
                print(json.dumps(request), file=process.stdin, flush=True)
                if result := json.loads(process.stdout.readline()):
                    results.append(result)
                    if result.get("timed_out"):
                        break
                    timeout = min(timeout, result["seconds"] + 0.3)
            return min(results, key=lambda result: result["seconds"], default=None)

        yield run_competitor


def format_result(result):
    if result is None:
        return "not installed"
    if result.get("failed"):
        return "failed"
    if result.get("timed_out"):
        return f"> {result['seconds']:.2g}"
    gap = result.get("gap", 0)
    return f"{result['seconds']:.3g}" + (f" (gap {gap:.0e})" if gap > ACCURACY else "")


def time_competitors(run_competitor, names):
    """Return each competitor's cell and the best time, stopping any that cannot be fastest.

    One that never reaches the accuracy counts at its tightest tolerance, in its favour.
    """
    cells, best = {}, np.nan
    for name in names:
        result = run_competitor(name, np.fmin(TIMEOUT_SECONDS, max(1.5 * best, SCALE / 2)))
        cells[name] = format_result(result)
        best = np.fmin(best, result["seconds"]) if result else best
    return cells, float(best)


def format_label(x, rho):
    return f"{len(x):,} x {x.shape[1]:,}, " + (rho if isinstance(rho, str) else f"rho {rho}")


def time_our_path(x, y, alphas, family="gaussian"):
    def solve():
        return ss.Lasso(y, x, family=family).path(alphas)

    gap = compute_max_gap(x, y, alphas, solve().to_numpy()[:, 1:], family)
    return {"ours": measure_min_time(solve), "our gap": gap}


def measure_paths():
    rows, default_rows, ratios = [], [], []
    for n, p, rho in SHAPES:
        x, y, alphas = simulate_problem(n, p, rho)
        ours = time_our_path(x, y, alphas)
        with connect_competitors(x, y, alphas) as run_competitor:
            names = ["lars_path", "lasso_path", "glmnet", "adelie", "celer", "skglm"]
            cells, best = time_competitors(run_competitor, names + ["adelie_covariance"] * (n > p))
            default = run_competitor("glmnet_default")
        row = {"Design": format_label(x, rho), **ours, **cells, "speed-up": best / ours["ours"]}
        ratios.append(row["speed-up"])
        if n > 100 * p:
            floor = measure_min_time(lambda x=x: x.T @ x)
            tall = {"Design": row["Design"], "ours": ours["ours"], "X'X": floor}
            tall |= {"ratio": ours["ours"] / floor, "target": "at most 2"}
            ratios.pop()
        rows.append(row | {"target": "see below" if n > 100 * p else 2})
        speed_up = default["seconds"] / ours["ours"] if default else np.nan
        default_rows.append(
            {"Design": row["Design"], "ours": ours["ours"], "glmnet": format_result(default)}
        )
        default_rows[-1] |= {"speed-up": speed_up, "target": 2}
    mean = float(np.exp(np.log(ratios).mean()))
    rows.append({"Design": "Geometric mean, the tall one aside", "speed-up": mean, "target": 5})
    print_table("Lasso path, seconds, against the fastest competitor at a gap of 1e-6", rows)
    print_table("The tall path against one product", [tall])
    print_table("Lasso path, seconds, against glmnet at its default tolerance", default_rows)


def measure_cross_validation():
    rows = []
    for n, p, rho in SHAPES:
        x, y, alphas = simulate_problem(n, p, rho)
        alpha_count = len(ss.Lasso(y, x).fit().tuning)
        ours = measure_min_time(lambda x=x, y=y: ss.Lasso(y, x).fit())
        with connect_competitors(x, y, alphas) as run_competitor:
            timeout = min(max(12 * ours, SCALE), 1.5 * TIMEOUT_SECONDS)
            results = {
                "cv.glmnet": run_competitor("glmnet_cv", timeout),
                "LassoCV": run_competitor("lasso_cv", timeout),
            }
        best = min((result["seconds"] for result in results.values() if result), default=np.nan)
        row = {"Design": format_label(x, rho), "ours": ours, "our penalties": alpha_count}
        row |= {name: format_result(result) for name, result in results.items()}
        rows.append(row | {"speed-up": best / ours, "target": 5})
    print_table("Ten-fold cross-validation, seconds; competitors at their default tolerance", rows)


def measure_summary():
    rows = []
    for rho in 0.0, 0.5:
        x, y, alphas = simulate_problem(1000, 50, rho)
        ours = measure_min_time(lambda x=x, y=y: str(ss.Lasso(y, x).fit().summary()))
        with connect_competitors(x, y, alphas) as run_competitor:
            result = run_competitor("glmnet_cv")
        row = {"Design": format_label(x, rho), "ours": ours, "cv.glmnet": format_result(result)}
        rows.append(row | {"ratio": ours / result["seconds"] if result else np.nan, "at most": 10})
    print_table("A fit and its summary, with 60 tuned refits, against one cv.glmnet", rows)


def measure_logistic():
    rows = []
    for n, p, rho in LOGISTIC_SHAPES:
        x, y, alphas = simulate_problem(n, p, rho, "binomial")
        ours = time_our_path(x, y, alphas, "binomial")
        with connect_competitors(x, y, alphas, "binomial") as run_competitor:
            cells, best = time_competitors(
                run_competitor, ["adelie", "glmnet", "skglm", "logistic_regression"]
            )
        row = {"Design": format_label(x, rho), **ours, **cells}
        rows.append(row | {"speed-up": best / ours["ours"], "target": 2})
    print_table("Logistic path, seconds, against the fastest competitor at a gap of 1e-6", rows)


def simulate_terms(n, p, kind):
    """A model with five columns to a term, five of which matter."""
    rng = np.random.default_rng(0)
    latent = sample_correlated(n, p, 0.5, rng)
    data = pd.DataFrame(latent).add_prefix("v")
    formula = "y ~ " + " + ".join(f"bs({name}, df=5)" for name in data)
    if kind == "factors":
        formula, data = "y ~ .", data.apply(pd.qcut, q=6, labels=list("abcdef"))
    signal = np.sin(2 * latent[:, :5]).sum(axis=1)
    y = signal / signal.std() + rng.normal(size=len(signal)) / 3
    return ss.lasso(formula, data.assign(y=y - y.mean()))


def measure_whole_terms():
    rows = []
    for n, p, kind in GROUP_SHAPES:
        model = simulate_terms(n, p, kind)
        columns, y = model.design.dataset.x, model.design.dataset.y
        blocks = (columns - columns.mean(axis=0)).reshape(len(y), -1, 5).swapaxes(0, 1)
        q, r = np.linalg.qr(blocks / np.sqrt(len(y)))
        x = q.swapaxes(0, 1).reshape(len(y), -1) * np.sqrt(len(y))
        alphas = build_alphas(x, y, 5)
        slopes = model.path(alphas).to_numpy()[:, 1:].reshape(len(alphas), -1, 5)
        slopes = np.einsum("tij,atj->ati", r, slopes).reshape(len(alphas), -1)
        ours = measure_min_time(lambda model=model, alphas=alphas: model.path(alphas))
        with connect_competitors(x, y, alphas, size=5) as run_competitor:
            cells, best = time_competitors(
                run_competitor, ["adelie_covariance"] * (len(x) > x.shape[1]) + ["adelie"]
            )
        row = {"Design": format_label(x, kind), "ours": ours}
        row |= {"our gap": compute_max_gap(x, y, alphas, slopes, size=5), **cells}
        rows.append(row | {"speed-up": best / ours, "target": 2})
    title = "Group lasso path, seconds; we orthonormalise the terms, and adelie is given them so"
    print_table(title, rows)


def measure_memory():
    rows = []
    shapes = [(100_000, 200), (700, 20_000), (8000, 1600), (100_000, 130)]
    for (n, p), family in zip(shapes, ["gaussian"] * 3 + ["binomial"], strict=True):
        x, y, alphas = simulate_problem(n, p, 0.5, family)
        calls = {"path": lambda model, alphas=alphas: model.path(alphas)}
        if family == "gaussian":
            calls["tuned fit"] = ss.Lasso.fit
        row = {"Design": format_label(x, family), "data, MB": x.nbytes / 1e6}
        for name, call in calls.items():
            peak = measure_peak_memory(
                lambda c=call, x=x, y=y, f=family: c(ss.Lasso(y, x, family=f))
            )
            row[name] = 1 + peak / x.nbytes
        rows.append(row | {"target": "under 3"})
    print_table("Peak memory over the data's size, the caller's array included", rows)


if __name__ == "__main__":
    run_sections(
        measure_paths,
        measure_cross_validation,
        measure_summary,
        measure_logistic,
        measure_whole_terms,
        measure_memory,
    )
