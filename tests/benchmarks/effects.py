"""Coverage of effects, bands and intervals for the mean after selection. Seeded.

python -m tests.benchmarks.effects [--count 100] [name ...]

A name is a model, a design of `DESIGNS`, a family, or "versions". Names of one kind are
alternatives, and names of different kinds must all match.
"""

import argparse
import warnings
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import sporestats as ss
from tests.benchmarks.harness import print_table

MODELS = "lasso", "foba", "spore_foba", "spore_lasso"
FAMILIES = "gaussian", "binomial"
# x0 is strong, x2 and x4 are near the threshold of selection, and x1 is null between x0 and x2.
VARIABLES = "x0", "x1", "x2", "x4"


class Design(NamedTuple):
    """Columns j and k have the correlation 0.7^|j - k|. A binary response gets twice the rows."""

    row_count: int
    column_count: int
    noise: str = "equal"

    def sample_rows(self, rng, family, row_count):
        x = rng.normal(size=(row_count, self.column_count))
        groups = np.arange(row_count) // 5
        noise = rng.normal(size=row_count)
        if self.noise == "grouped":
            x = (x + x[5 * groups]) / np.where(np.arange(row_count) % 5, 2**0.5, 2)[:, None]
            noise = (noise + rng.normal(size=row_count)[groups]) / 2**0.5
        for j in range(1, self.column_count):
            x[:, j] = 0.7 * x[:, j - 1] + 0.51**0.5 * x[:, j]
        if self.noise == "unequal":
            noise *= np.exp(0.5 * x[:, 0] - 0.25)
        # The quantile transform keeps the dependence within groups.
        noise = noise if family == "gaussian" else stats.logistic.ppf(stats.norm.cdf(noise))
        return pd.DataFrame(x).add_prefix("x"), noise, groups if self.noise == "grouped" else None


DESIGNS = {
    "narrow": Design(200, 10),
    "wide": Design(150, 200),
    "unequal": Design(200, 10, "unequal"),
    "grouped": Design(200, 10, "grouped"),
}


def compute_linear(rows, model):
    linear = rows.x0 + 0.3 * rows.x2 - 0.25 * rows.x4 + 0.6 * rows.x6
    if model.startswith("spore"):
        linear = linear + 0.4 * rows.x0 * rows.x6 + 0.15 * rows.x2**2
    return linear.to_numpy()


def measure_draw(model, design, family, seed):
    """Return the coverage of each variable's effect, then of each one's band, then of means."""
    rng, link = np.random.default_rng(seed), expit if family == "binomial" else np.asarray
    row_count = design.row_count * (1 + (family == "binomial"))
    rows, noise, groups = design.sample_rows(rng, family, row_count)
    y = compute_linear(rows, model) + noise
    y = 1 * (y > 0) if family == "binomial" else y
    fit = getattr(ss, model)("y ~ .", rows.assign(y=y), family=family, groups=groups).fit()

    def average(name, values):
        return link(compute_linear(rows.iloc[:, :7].assign(**{name: values}), model)).mean()

    effects, bands = [], []
    for name, effect in fit.estimate_effects(VARIABLES).iterrows():
        slope = (average(name, rows[name] + 1e-4) - average(name, rows[name] - 1e-4)) / 2e-4
        effects.append(effect.lower <= slope <= effect.upper)
        curve = fit.get_partial_dependence(name)[::10]
        truth = np.array([average(name, value) for value in curve.value])
        bands.append(np.mean((curve.lower <= truth) & (truth <= curve.upper)))
    new = design.sample_rows(rng, family, 200)[0]
    frame, truth = fit.get_prediction(new).summary_frame(), link(compute_linear(new, model))
    is_inside = (frame.mean_ci_lower <= truth) & (truth <= frame.mean_ci_upper)
    return [*effects, *bands, is_inside[~frame.extrapolated].mean()]


def measure_cell(model, design, family, count):
    shares = np.mean([measure_draw(model, DESIGNS[design], family, k) for k in range(count)], 0)
    effects, bands, (means,) = np.split(shares, [len(VARIABLES), 2 * len(VARIABLES)])
    return {"model": model, "design": design, "family": family} | {
        "effects": effects.mean(),
        "worst effect": effects.min(),
        "bands": bands.mean(),
        "worst band": bands.min(),
        "means": means,
    }


def measure_versions(ratio, shared_misfit, count):
    """Five repeats at six sizes. Each size and version has a misfit of 10%, and each run of 3%."""
    cells = pd.DataFrame(
        product(["new", "old"], 1000 * 2 ** np.arange(6)), columns=["version", "n"]
    )
    runs, rejections = cells.loc[cells.index.repeat(5)], []
    for seed in range(count):
        rng = np.random.default_rng(seed)
        misfit = 0.1 * rng.normal(size=12) + shared_misfit * np.tile(rng.normal(size=6), 2)
        law = (1e-3 + 1e-7 * runs.n * np.log(runs.n)) * ratio ** (runs.version == "new")
        runs = runs.assign(seconds=law * np.exp(misfit[runs.index] + 0.03 * rng.normal(size=60)))
        fit = ss.spore_foba("seconds ~ n + version", runs, loss="relative").fit()
        medians = np.log(runs.pivot_table("seconds", "n", "version", "median"))
        pvalue = fit.estimate_effects(["version"], scale="ratio").pvalue.item()
        rejections.append([pvalue < 0.05, stats.ttest_rel(medians.new, medians.old).pvalue < 0.05])
    shares = dict(zip(["rejected", "by paired test"], np.mean(rejections, axis=0), strict=True))
    return {"ratio": ratio, "shared misfit": shared_misfit, **shares}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    if unknown := set(options.names) - {*MODELS, *DESIGNS, *FAMILIES, "versions"}:
        parser.error(f"Unknown names {sorted(unknown)}.")
    warnings.simplefilter("ignore", ss.ExtrapolationWarning)
    if options.names != ["versions"]:
        kinds = MODELS, DESIGNS, FAMILIES
        chosen = [[name for name in kind if name in options.names] or kind for kind in kinds]
        # The mean of a binary response determines its variance.
        cells = [cell for cell in product(*chosen) if cell[1:] != ("unequal", "binomial")]
        rows = [measure_cell(*cell, options.count) for cell in cells]
        print_table("Coverage at a nominal 95%", rows)
    if not options.names or "versions" in options.names:
        cells = product([1.0, 1.1, 1.25], [0.0, 0.2])
        print_table("Version ratios", [measure_versions(*cell, options.count) for cell in cells])


if __name__ == "__main__":
    main()
