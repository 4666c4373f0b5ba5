"""Credible sets: false claims outside the sampler's model, and speed beside susieR. Seeded."""

import shutil
import subprocess
import tempfile
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import sporestats as ss
from tests.benchmarks.harness import measure_min_time, print_table, run_sections
from tests.calibration import draw_series

SUSIE = """suppressMessages(library(susieR))
d <- as.matrix(read.csv("%s")); x <- d[, -ncol(d)]; y <- d[, ncol(d)]
cat(min(replicate(5, system.time(susie(x, y, L = %d))[["elapsed"]])))"""
DEPARTURES = ["none", "skewed", "heteroscedastic", "clusters", "binary", "counts", "nonlinear"]


def draw_rows(seed, departure, row_count=200, column_count=40, signal_count=4):
    """Return rows whose neighbouring columns are correlated 0.8, options, and the true names."""
    rng, options = np.random.default_rng(seed), {}
    x = draw_series(rng, column_count, row_count, 0.8).T
    noise, groups = rng.normal(size=row_count), np.arange(row_count) // 5
    if departure == "clusters":
        x, options = (
            (x + draw_series(rng, column_count, row_count, 0.8).T[groups]) / 2**0.5,
            {"groups": groups},
        )
        noise = (noise + rng.normal(size=row_count)[groups]) / 2**0.5
    support = rng.choice(column_count, signal_count, replace=False)
    effects = (
        x[:, support] * rng.choice([-1, 1], signal_count) * rng.uniform(0.3, 0.8, signal_count)
    )
    if departure == "nonlinear":
        # The columns are skewed, so that a neighbour can imitate the curvature.
        x = np.exp(x / 2)
        effects[:, 0] *= 1 + np.tanh(effects[:, 1])
    noise = {
        "skewed": (np.exp(noise) - 1.65) / 2.16,
        "heteroscedastic": noise * np.exp(0.5 * x[:, rng.integers(column_count)] - 0.25),
    }.get(departure, noise)
    y = effects.sum(axis=1) + noise
    if departure == "binary":
        y, options = rng.random(row_count) < expit(2 * effects.sum(axis=1)), {"family": "binomial"}
    elif departure == "counts":
        y, options = (
            rng.poisson(np.exp(1 + effects.sum(axis=1) / 2 + noise / 2)),
            {"family": "poisson"},
        )
    return pd.DataFrame(x).add_prefix("x").assign(y=y), options, {f"x{j}" for j in support}


def score_sets(model, rows, options, truth):
    sets = model("y ~ .", rows, **options).fit().get_credible_sets().variables
    true_sets = [names for names in sets if truth.intersection(names)]
    power = sum(1 / len(names) for names in true_sets) / len(truth)
    return 1 - len(true_sets) / len(sets) if len(sets) else 0.0, power


def measure_calibration(count=100, models=(ss.lasso, ss.spore_foba)):
    table = []
    for departure in DEPARTURES:
        table.append(row := {"departure": departure})
        for model in models:
            scores = [score_sets(model, *draw_rows(seed, departure)) for seed in range(count)]
            names = (f"{model.__self__.title} {name}" for name in ("false", "power"))
            row.update(zip(names, np.mean(scores, axis=0), strict=True))
    print_table(f"Share of false sets at alpha=0.05, and power, on {count} data sets", table)


def _fit_sets(model, rows):
    return model("y ~ .", rows).fit().get_credible_sets()


def measure_speed():
    table = []
    for shape in (200, 50, 5), (150, 500, 6), (300, 200, 20), (2000, 1000, 10):
        rows = draw_rows(0, "none", *shape)[0]
        table.append(row := {"rows, columns, signals": shape})
        for model in ss.foba, ss.lasso:
            fit_sets = partial(_fit_sets, model, rows)
            row[f"{model.__self__.title} (s)"] = measure_min_time(fit_sets)
        if shutil.which("Rscript"):
            with tempfile.NamedTemporaryFile(suffix=".csv") as file:
                rows.to_csv(file.name, index=False)
                script = SUSIE % (file.name, max(10, shape[2] + 5))
                row["susieR (s)"] = float(subprocess.check_output(["Rscript", "-e", script]))
    print_table("A default fit with its credible sets, beside susieR's fit", table)


if __name__ == "__main__":
    run_sections(measure_calibration, measure_speed)
