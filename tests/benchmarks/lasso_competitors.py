"""One adapter per competitor, served from whichever interpreter has that competitor installed.

A request is a line of JSON, and so is its result. Each attempt runs in a forked process, so that
a competitor is compiled once and can still be run_timed out.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import measure_min_time
from tests.benchmarks.lasso_gap import compute_max_gap

ACCURACY = 1e-6
MAX_ITERATIONS = 10**7


def solve_lars_path(x, y, alphas, tol, family, size):
    from sklearn.linear_model import lars_path

    gram = "auto" if len(x) > x.shape[1] else None
    knots, _, path = lars_path(
        x, y, Gram=gram, method="lasso", alpha_min=alphas[-1], max_iter=20 * min(x.shape)
    )
    position = np.interp(-alphas, -knots, np.arange(len(knots)))
    left = np.minimum(position.astype(int), len(knots) - 2)
    return (path[:, left] + (path[:, left + 1] - path[:, left]) * (position - left)).T


def solve_lasso_path(x, y, alphas, tol, family, size):
    from sklearn.linear_model import lasso_path

    return lasso_path(x, y, alphas=alphas, tol=tol, max_iter=MAX_ITERATIONS)[1].T


def solve_celer(x, y, alphas, tol, family, size):
    from celer import celer_path

    return celer_path(x, y, "lasso", alphas=alphas, tol=tol, max_iter=1000, prune=True)[1].T


def solve_skglm(x, y, alphas, tol, family, size):
    from skglm import Lasso, SparseLogisticRegression

    if family == "gaussian":
        model = Lasso(tol=tol, fit_intercept=False, max_iter=1000)
        return model.path(x, y, alphas)[1].T
    model = SparseLogisticRegression(tol=tol, max_iter=1000, warm_start=True)
    return np.array([model.set_params(alpha=a).fit(x, y).coef_.ravel().copy() for a in alphas])


def solve_adelie(x, y, alphas, tol, family, size):
    import adelie

    glm = getattr(adelie.glm, family)(y)
    groups = np.arange(0, x.shape[1], size)
    options = {"tol": tol, "irls_tol": tol, "newton_tol": 1e-10, "max_iters": MAX_ITERATIONS}
    state = adelie.grpnet(
        x, glm, groups=groups, lmda_path=alphas, early_exit=False, progress_bar=False, **options
    )
    return state.betas.toarray()


def solve_adelie_covariance(x, y, alphas, tol, family, size):
    import adelie

    gram, groups = np.asfortranarray(x.T @ x / len(x)), np.arange(0, x.shape[1], size)
    options = {"tol": tol, "newton_tol": 1e-10, "max_iters": MAX_ITERATIONS, "progress_bar": False}
    state = adelie.gaussian_cov(
        gram, y @ x / len(x), groups=groups, lmda_path=alphas, early_exit=False, **options
    )
    return state.betas.toarray()


def solve_logistic_regression(x, y, alphas, tol, family, size):
    from sklearn.linear_model import LogisticRegression

    # A large scaling leaves liblinear's intercept almost unpenalised. saga is far slower here.
    options = {"solver": "liblinear", "intercept_scaling": 1e4, "tol": tol, "max_iter": 10**4}
    models = (LogisticRegression(C=1 / (len(y) * a), l1_ratio=1, **options) for a in alphas)
    return np.array([model.fit(x, y).coef_[0] for model in models])


def solve_lasso_cv(x, y, alphas, tol, family, size):
    from sklearn.linear_model import LassoCV

    LassoCV(alphas=alphas, cv=10).fit(x, y)


TOLERANCES = {
    solve_lars_path: [0],
    solve_lasso_path: [5e-7, 1e-7, 1e-8],
    solve_celer: [5e-7, 1e-7, 1e-8],
    solve_skglm: [1e-5, 1e-6, 1e-7, 1e-8, 1e-9],
    solve_adelie: [1e-12, 1e-13, 1e-14, 1e-15, 1e-16, 1e-18],
    solve_adelie_covariance: [1e-12, 1e-13, 1e-14, 1e-15, 1e-16, 1e-18],
    solve_logistic_regression: [1e-6, 1e-8],
    solve_lasso_cv: [0],
}
GLMNET_THRESHOLDS = [1e-12, 1e-13, 1e-14, 1e-15, 1e-16, 1e-18]


def time_python(adapter, case, tol, timeout):
    """Return seconds and slopes, or None after `timeout`."""

    def run_timed(pipe):
        measured = []

        def call():
            measured[:] = [adapter(**case, tol=tol)]

        first = measure_min_time(call, most=1)
        pipe.send(None)
        pipe.send((min(first, measure_min_time(call, 0.3)) if first < 0.3 else first, measured[0]))

    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run_timed, args=(sender,))
    process.start()
    result = (receiver.recv(), receiver.recv())[1] if receiver.poll(timeout) else None
    process.kill()
    process.join()
    return result


def time_glmnet(rscript, task, case, threshold, timeout):
    script, (n, p) = Path(__file__).with_name("lasso_glmnet.R"), case["x"].shape
    with tempfile.TemporaryDirectory() as directory:
        inputs, measured = Path(directory, "inputs"), Path(directory, "measured")
        np.concatenate([case["x"].ravel(order="F"), case["y"], case["alphas"]]).tofile(inputs)
        arguments = [inputs, measured, n, p, len(case["alphas"]), case["family"], task, threshold]
        command = [rscript, script, *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            if not process.stdout.readline():
                raise ImportError("glmnet")
            try:
                process.wait(timeout + 0.3)
            except subprocess.TimeoutExpired:
                process.kill()
                return None
        values = np.fromfile(measured)
    return values[0], values[1:].reshape(-1, p)


def measure_request(request):
    """Return the time at the loosest tolerance that reaches `ACCURACY`."""
    with np.load(request["file"]) as arrays:
        case = dict(arrays) | {"family": request["family"], "size": request["size"]}
    name, timeout = request["competitor"], request["timeout"]
    if name.startswith("glmnet"):
        task = "cv" if name == "glmnet_cv" else "path"
        tolerances = GLMNET_THRESHOLDS if name == "glmnet" else [1e-7]

        def time_attempt(tol):
            return time_glmnet(request["rscript"], task, case, tol, timeout)
    else:
        adapter = globals()[f"solve_{name}"]
        tolerances = TOLERANCES[adapter]
        x, y = np.asfortranarray(case["x"][:60, : 2 * case["size"]]), case["y"][:60]
        adapter(**case | {"x": x, "y": y, "alphas": np.array([0.02, 0.01])}, tol=1e-4)

        def time_attempt(tol):
            return time_python(adapter, case, tol, timeout)

    measured = {"seconds": timeout, "failed": True}
    for tol in tolerances:
        if (result := time_attempt(tol)) is None:
            return {"seconds": timeout, "timed_out": True}
        if name.endswith("cv"):
            return {"seconds": result[0]}
        if len(result[1]) < len(case["alphas"]):
            break
        measured = {"seconds": result[0], "gap": compute_max_gap(**case, slopes=result[1])}
        if measured["gap"] <= ACCURACY:
            break
    return measured


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    output, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            result = measure_request(json.loads(line))
        except (ImportError, FileNotFoundError):
            result = None
        print(json.dumps(result), file=output, flush=True)
