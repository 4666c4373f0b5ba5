"""Measure the error rates of p-values and intervals. Seeded, and over an hour in full.

python -m tests.benchmarks.calibration [--count 500] [--jobs -1] [name ...]

A name is that of a cell, of a section of cells, "power" or "predictions".
"""

import argparse
import warnings
from functools import partial

import numpy as np
import statsmodels.api as sm

import sporestats as ss
from sporestats.core.parallel import Workers
from tests.benchmarks.harness import print_table
from tests.calibration import Cell, compute_coverage, compute_rates, score_tests

HARD_NOISE = ["heavy tails", "unequal variance", "replicated"]
tall = partial(Cell, n=200, p=50)
wide = partial(Cell, n=100, p=150, signals=3, size=1.0)
confounded = partial(Cell, n=80, p=100, signals=3, rho=0, noise="confounded keep")
polynomial = partial(Cell, n=150, p=8, signals=3, size=0.8)
glm = partial(Cell, "lasso", 400, 12, signals=3, size=0.4)
narrow = partial(Cell, n=200, p=8, signals=2)
flags = partial(Cell, "lasso", 400, 10, signals=2, size=1.5, columns="rare flags")


def name_by_noise(prefix, build_cell, noises):
    return {
        f"{prefix}_{noise.replace(' ', '_')}": build_cell("lasso", noise=noise) for noise in noises
    }


SECTIONS = {
    "tall": {
        "tall_noise": tall("lasso", signals=0),
        "tall_chain": tall("lasso", rho=0.9, chain=True),
        "tall_small": Cell("lasso", 40, 8, signals=2),
        **name_by_noise("tall", tall, ["normal", *HARD_NOISE, "clustered"]),
        "tall_foba_noise": tall("foba", signals=0),
        "tall_foba_unequal_variance": tall("foba", noise="unequal variance"),
    },
    "irregular": {
        "skewed_noise": narrow("lasso", noise="skewed"),
        "rare_flags": flags(noise="skewed"),
        "small_levels": narrow("lasso", noise="skewed", columns="small levels"),
        "rare_events": Cell("lasso", 600, 3, signals=1, size=0.8, noise="rare events"),
        "overdispersed_flags": flags(noise="overdispersed", size=1.0),
        "uneven_weights": narrow("foba", noise="uneven weights"),
    },
    "serial": {
        "serial_default": narrow("foba", rho=0.9, size=1.0, noise="serial"),
        "serial_weak": narrow("foba", rho=0.4, noise="serial"),
        "serial_order_by": narrow("lasso", rho=0.9, size=1.0, noise="serial, order_by"),
    },
    "wide": {
        "wide_noise": wide("lasso", signals=0),
        "wide_chain": wide("lasso", rho=0.8, chain=True),
        **name_by_noise("wide", wide, ["normal", *HARD_NOISE]),
        "wide_foba_chain": wide("foba", rho=0.8, chain=True),
        "wide_foba_weak": wide("foba", size=0.5, rho=0.9, chain=True),
    },
    "covariate": {"covariate_lasso": confounded("lasso"), "covariate_foba": confounded("foba")},
    "polynomial": {
        "polynomial_noise": polynomial("spore_foba", signals=0),
        "polynomial_normal": polynomial("spore_foba"),
        "polynomial_unequal_variance": polynomial("spore_foba", noise="unequal variance"),
        "polynomial_skewed_columns": polynomial("spore_foba", rho=0.7, noise="skewed columns"),
        "polynomial_heavy_tails": polynomial("spore_lasso", noise="heavy tails"),
    },
    "families": {
        "binary_noise": glm(signals=0, noise="binary"),
        "binary": glm(noise="binary"),
        "counts": glm(noise="counts"),
        "overdispersed_noise": glm(signals=0, noise="overdispersed"),
        "overdispersed": glm(noise="overdispersed"),
    },
    "wide_families": {
        "wide_binary": Cell("lasso", 120, 30, 2, size=1.5, noise="binary"),
        "wide_overdispersed": Cell("lasso", 120, 30, 2, noise="overdispersed"),
    },
}
CELLS = {name: cell for section in SECTIONS.values() for name, cell in section.items()}


def report_cells(title, names, count, workers):
    rows = []
    for name in names:
        cell = CELLS[name]
        table = compute_rates(workers.map(partial(score_tests, cell), range(count), name))
        if not cell.signals:
            # With no signal, an interval misses only by a false rejection.
            table[["coverage", "power"]] = np.nan
        ours, naive = table.loc["ours"], table.loc["naive"]
        figures = {
            "False": ours.false,
            "Cover": ours.coverage,
            "Power": ours.power,
            "Failed": ours.failed,
            "Naive false": naive.false,
            "Naive cover": naive.coverage,
        }
        shown = {key: "" if np.isnan(value) else f"{value:.3f}" for key, value in figures.items()}
        rows.append({"Cell": name, "Model": cell.model, "Data": cell, **shown})
    print_table(f"{title} ({count} data sets a cell)", rows)


def compare_with_oracle(cell, seed):
    rows, scores = cell.draw(seed), score_tests(cell, seed, ["ours"])
    oracle = sm.OLS(rows.y, sm.add_constant(rows[list(cell.truth)])).fit().conf_int()[1:]
    return scores["ours", "power"], scores["ours", "width"] / (oracle[1] - oracle[0]).mean()


def report_power(count, workers):
    rows, seeds = [], range(4 * count)
    for cell in tall("lasso"), tall("lasso", chain=True):
        power, width = np.mean(workers.map(partial(compare_with_oracle, cell), seeds, "Power"), 0)
        rows.append({"Data": cell, "Power (at least 0.95)": power, "Width (at most 2.2)": width})
    print_table(f"Power, and interval width over an oracle's ({len(seeds)} data sets)", rows)


def measure_coverage(cell, seed):
    with warnings.catch_warnings(action="ignore", category=ss.ExtrapolationWarning):
        new = cell.draw([seed, 1], 500).reset_index(drop=True)
        return compute_coverage(cell.fit(cell.draw(seed)), new)


def report_predictions(count, workers):
    rows, seeds = [], range(max(count // 20, 2))
    for model in "lasso", "foba", "spore_lasso", "spore_foba", "dosk":
        row = {"Model": model}
        for noise in "normal", *HARD_NOISE:
            task = partial(measure_coverage, Cell(model, 150, 8, 3, noise=noise))
            row[noise] = f"{np.mean(workers.map(task, seeds, model)):.3f}"
        rows.append(row)
    print_table(f"New rows inside 95% prediction intervals ({len(seeds)} data sets a cell)", rows)


def main():
    reports = {name: partial(report_cells, name, cells) for name, cells in SECTIONS.items()}
    reports |= {"power": report_power, "predictions": report_predictions}
    single_cells = {name: partial(report_cells, name, [name]) for name in CELLS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(reports))
    parser.add_argument("--count", type=int, default=500, help="data sets in each cell")
    parser.add_argument("--jobs", type=int, default=-1)
    arguments, reports = parser.parse_args(), reports | single_cells
    if unknown := [name for name in arguments.names if name not in reports]:
        parser.error(f"Unknown names {unknown}; choose from {list(reports)}.")
    for name in arguments.names:
        reports[name](arguments.count, Workers(arguments.jobs))


if __name__ == "__main__":
    main()
