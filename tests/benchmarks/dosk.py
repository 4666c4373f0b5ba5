"""`DOSK` against other packages: python -m tests.benchmarks.dosk [section ...].

TORCH_PYTHON names an interpreter that has GPyTorch and xRFM, if this one does not. Errors are
root mean squared distances from the true function on new rows; the noise has deviation 1.
BENCHMARK_SCALE below 1 shrinks every shape, for a quick check of the script.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline

import sporestats as ss
from tests.benchmarks.harness import (
    measure_min_time,
    measure_peak_memory,
    print_table,
    run_sections,
)

SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
TORCH_PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)


def evaluate_friedman(u):
    a, b, c, d, e = u[:, :5].T
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def evaluate_kinks(u):
    a, b, c, d, e = u[:, :5].T
    return 4 * (a > 0.5) + 12 * np.abs(b - c) + 3 * np.sin(9 * d) + 4 * e


def evaluate_arm(u):
    """How far from a fixed point a planar arm with five joints ends."""
    angles = np.cumsum(2.5 * (u[:, :5] - 0.5), axis=1)
    return 4 * np.hypot(np.cos(angles).sum(axis=1) - 2, np.sin(angles).sum(axis=1) - 1)


TRUTHS = evaluate_friedman, evaluate_kinks, evaluate_arm
TRUE_VARIABLES = [f"x{j}" for j in range(1, 6)]


def simulate_data(truth, n, p):
    """Standardised inputs, of which five matter; the response; new inputs; and their truth."""
    n, rng = max(int(n * SCALE), 40), np.random.default_rng(0)
    u = rng.random((n + 5000, p))
    x, mean = (u - 0.5) * 12**0.5, truth(u)
    return x[:n], mean[:n] + rng.normal(size=n), x[n:], mean[n:]


def compute_rmse(predicted, truth):
    return float(np.sqrt(np.mean((np.asarray(predicted) - truth) ** 2)))


def time_call(call):
    start = time.perf_counter()
    value = call()
    return time.perf_counter() - start, value


def fit_defaults(x, y):
    return ss.DOSK(y, x).fit()


def fit_scikit_learn(x, y, new):
    """Matérn 3/2 with a length scale for each variable, by marginal likelihood."""
    p = x.shape[1]
    shape = kernels.Matern(length_scale=[p**0.5] * p, nu=1.5)
    model = GaussianProcessRegressor(1.0 * shape + kernels.WhiteKernel(0.1), normalize_y=True)
    with warnings.catch_warnings(action="ignore"):
        seconds, _ = time_call(lambda: model.fit(x, y))
    return seconds, model.predict(new)


def fit_with_torch(peer, x, y, new):
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "case.npz")
        np.savez(file, x=x, y=(y - y.mean()) / y.std(), new=new)
        script = Path(__file__).with_name("dosk_peers.py")
        process = subprocess.run([TORCH_PYTHON, script, peer, file], capture_output=True, text=True)
    if process.returncode:
        return "not installed" if "ModuleNotFoundError" in process.stderr else "failed", None
    seconds, predicted = json.loads(process.stdout)
    return seconds, y.mean() + y.std() * np.array(predicted)


def measure_small():
    peers = {
        "scikit-learn's process": (fit_scikit_learn, 10),
        "GPyTorch with L-BFGS": (partial(fit_with_torch, "GPyTorch"), 2),
        "xRFM": (partial(fit_with_torch, "xRFM"), ""),
    }
    rows = []
    for truth in TRUTHS:
        x, y, new, mean = simulate_data(truth, 400, 28)
        error, dosk_seconds = (
            compute_rmse(fit_defaults(x, y).predict(new), mean),
            measure_min_time(partial(fit_defaults, x, y)),
        )
        rows.append(
            {
                "truth": truth.__name__.removeprefix("evaluate_"),
                "method": "DOSK",
                "seconds": dosk_seconds,
                "error": error,
            }
        )
        for name, (peer, target) in peers.items():
            seconds, predicted = peer(x, y, new)
            rows.append(
                {
                    "truth": truth.__name__.removeprefix("evaluate_"),
                    "method": name,
                    "seconds": seconds,
                }
            )
            if predicted is not None:
                error = compute_rmse(predicted, mean)
                rows[-1] |= {"error": error, "times ours": seconds / dosk_seconds, "target": target}
    print_table("A bare fit on 400 rows and 28 inputs", rows)


def measure_solvers():
    penalties = {"row_penalty": 1e-3, "variable_penalty": 0.02, "ridge_penalty": 1e-3}
    rows = []
    for kernel, n in ("laplacian", 100), ("gaussian", 100), ("laplacian", 200), ("gaussian", 200):
        x, y, _, _ = simulate_data(evaluate_friedman, n, 10)
        fit = partial(ss.DOSK(y, x, kernel=kernel).fit, **penalties)
        objective, dosk_seconds = fit().objective, measure_min_time(fit)
        with warnings.catch_warnings(action="ignore"):
            seconds, alternated = time_call(partial(fit, solver="cvxpy"))
        rows.append(
            {"kernel": kernel, "rows": len(y), "default (s)": dosk_seconds, "cvxpy (s)": seconds}
            | {"ratio": seconds / dosk_seconds, "target": 20}
            | {"default's objective": f"{objective:.7f}", "cvxpy's": f"{alternated.objective:.7f}"}
        )
    print_table("The two solvers at given penalties", rows)


def fit_nystroem(x, y):
    """1,000 components, with the width and the ridge tuned on 10,000 rows."""
    model = make_pipeline(Nystroem(n_components=min(1000, len(y) // 2), random_state=0), Ridge())
    grid = {"nystroem__gamma": [3e-4, 2e-3, 0.01, 0.05], "ridge__alpha": [1e-7, 1e-5, 1e-3, 0.1]}
    search = GridSearchCV(
        model, grid, cv=ShuffleSplit(1, test_size=0.3, random_state=0), refit=False
    )
    return model.set_params(**search.fit(x[:10_000], y[:10_000]).best_params_).fit(x, y)


def measure_large():
    rows = []
    for truth in TRUTHS:
        x, y, new, mean = simulate_data(truth, 100_000, 20)
        seconds, res = time_call(partial(fit_defaults, x, y))
        nystroem_seconds, nystroem = time_call(partial(fit_nystroem, x, y))
        rows.append(
            {
                "truth": truth.__name__.removeprefix("evaluate_"),
                "seconds": seconds,
                "error": compute_rmse(res.predict(new), mean),
            }
            | {"true variables found": res.selected_variables == TRUE_VARIABLES}
            | {"rows kept": len(res.selected_rows)}
            | {"peak GB (target 2)": measure_peak_memory(partial(fit_defaults, x, y)) / 1e9}
            | {
                "Nystroem seconds": nystroem_seconds,
                "its error": compute_rmse(nystroem.predict(new), mean),
            }
        )
    print_table("100,000 rows and 20 inputs, against tuned Nystroem and Ridge", rows)


def measure_scaling():
    rows = []
    for truth in evaluate_friedman, evaluate_kinks:
        last = None
        for n in 1000, 10_000, 100_000, 1_000_000:
            x, y, new, mean = simulate_data(truth, n, 20)
            seconds, res = time_call(partial(fit_defaults, x, y))
            rows.append(
                {
                    "truth": truth.__name__.removeprefix("evaluate_"),
                    "rows": len(y),
                    "seconds": seconds,
                }
                | {"error": compute_rmse(res.predict(new), mean), "kernel": res.kernel_name}
                | {"rows kept": len(res.selected_rows)}
                | ({"times the last": seconds / last, "at most": 12} if n > 10_000 else {})
            )
            last = seconds
    print_table("Ten times the rows", rows)


if __name__ == "__main__":
    fit_defaults(*simulate_data(evaluate_kinks, 100, 6)[:2])
    run_sections(measure_small, measure_solvers, measure_large, measure_scaling)
