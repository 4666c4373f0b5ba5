"""SporeLasso's accuracy on measured run times, its recovery of known polynomials, and its cost."""

import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoLarsIC
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import sporestats as ss
from tests.benchmarks.harness import (
    measure_min_time,
    measure_peak_memory,
    print_table,
    run_sections,
)

TRUTHS = {
    "cubic, uniform inputs": ("uniform", 0.1, {"x0^2:x1": 2, "x2": 1, "x3:x4": -3, "x5^3": 1}),
    "correlated counts": ("counts", 0.5, {"x0:x1": 1, "x2^2": 1, "x3": 4}),
    "no main effects": ("normal", 1.0, {"x0:x1": 1, "x2^2": 1}),
    "a triple alone": ("normal", 0.5, {"x0:x1:x2": 1}),
    "pure noise": ("normal", 1.0, {}),
}


def draw(truth, n, p, seed):
    inputs, noise, terms = TRUTHS[truth]
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(n, p)) if inputs == "uniform" else rng.normal(size=(n, p))
    if inputs == "counts":
        x = np.exp((x + rng.normal(size=(n, 1))) / 3)
    data = pd.DataFrame(x).add_prefix("x")
    parts = (c * data.eval(t.replace(":", "*").replace("^", "**")) for t, c in terms.items())
    return data.assign(y=sum(parts) + noise * rng.normal(size=n))


def measure_runtimes(splits=50):
    runs, rows = ss.load_runtimes(), []
    for options in {"screen": "linear"}, {}, {"transforms": "auto"}:
        errors, sizes = [], []
        for seed in range(splits):
            train = runs.sample(frac=0.1, random_state=seed)
            test = runs.drop(train.index)
            res = ss.spore_lasso("seconds ~ .", train, loss="relative", **options).fit()
            errors.append(100 * (res.predict(test) / test.seconds - 1).abs().mean())
            sizes.append(len(res.selected_terms))
        row = {"options": options or "default", "mean %": np.mean(errors), "worst %": max(errors)}
        rows.append(row | {"target %": "under 7", "terms": np.mean(sizes)})
    print_table(f"Relative error on 90% of the run times, over {splits} splits", rows)


def measure_recovery(draws=50):
    rows = []
    for truth, (*_, terms) in TRUTHS.items():
        for n, p in (100, 20), (400, 50), (400, 500):
            row = {"truth": truth, "rows": n, "columns": p}
            for screen in "auto", "linear":
                samples = (draw(truth, n, p, seed) for seed in range(draws))
                fits = (ss.spore_lasso("y ~ .", data, screen=screen).fit() for data in samples)
                row[screen] = np.mean([set(res.selected_terms) == set(terms) for res in fits])
            rows.append(row)
    print_table(f"Share of {draws} draws with exactly the true terms, by screen", rows)


def measure_cost(shapes=((100, 10), (1000, 20), (1000, 50), (100_000, 30), (1_000_000, 30))):
    """The competitor is a lasso path on every cubic term, where those fit in 200 MB."""
    rows = []
    for n, p in shapes:
        data = draw("cubic, uniform inputs", n, p, 0)

        def fit_spore_lasso(data=data):
            return ss.spore_lasso("y ~ .", data).fit()

        def fit_competitor(data=data):
            lasso = LassoLarsIC("bic", noise_variance=0.01, max_iter=100)
            steps = PolynomialFeatures(3, include_bias=False), StandardScaler(), lasso
            return make_pipeline(*steps).fit(data.drop(columns="y"), data.y)

        row = {"rows": n, "columns": p, "terms": len(fit_spore_lasso().selected_terms)}
        row |= {
            "seconds": measure_min_time(fit_spore_lasso),
            "peak / data": measure_peak_memory(fit_spore_lasso) / data.size / 8,
        }
        if n * p**3 / 6 < 25e6:
            row["scikit-learn terms"] = np.count_nonzero(fit_competitor()[-1].coef_)
            row["times faster"] = measure_min_time(fit_competitor) / row["seconds"]
        rows.append(row)
    print_table("From formula to result, for four true terms", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ss.ExtrapolationWarning)
    run_sections(measure_runtimes, measure_recovery, measure_cost)
