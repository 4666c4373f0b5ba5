# %% [markdown]
# # Extract rows, or sketch them?
#
# DOSK keeps the rows that an L1 penalty asks for. In their discussion of it, Meimei Liu and Guang
# Cheng propose fixing a small basis in advance: a random projection, or sampled rows. Their Figure
# 1 compares the two ideas on 100 training rows, with sketches of size 20. This page repeats that
# experiment.
#
# The note leaves some settings to another paper, so these are our own: one real input and two
# useless ones, all uniform on [-2π, 4π], and a Laplacian kernel. The first truth is one period of
# a sine wave, with noise of standard deviation 1. The second is the mean of five kernel functions
# `exp(-|x - x_i| / 2)`, centred on the first five rows. Its own standard deviation is only about
# 0.1, so its noise is 0.02.

# %%
import os
import time

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import sporestats as ss

REDUCED = bool(os.environ.get("SPORESTATS_REDUCED"))
REPEATS = 2 if REDUCED else 50


def sine(x):
    return 10 * np.sin(x) * ((x > 0) & (x < 2 * np.pi))


def five_kernels(x):
    return np.exp(-np.abs(x[:, None] - x[:5]) / 2).mean(axis=1)


TRUTHS = {"Sine": (sine, 1.0), "Five kernels": (five_kernels, 0.02)}
METHODS = {
    "DOSK": {"sketch": None},
    "Gaussian projection": {"sketch": "gaussian", "sketch_size": 20},
    "Uniform subsampling": {"sketch": "uniform", "sketch_size": 20},
    "Ridge leverage": {"sketch": "ridge_leverage", "sketch_size": 20},
}


def simulate(name, seed):
    truth, noise = TRUTHS[name]
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.uniform(-2 * np.pi, 4 * np.pi, (1100, 3)), columns=["x1", "x2", "x3"])
    rows["y"] = truth(rows["x1"].to_numpy()) + noise * rng.normal(size=1100)
    return rows[:100], rows[100:]


# %% [markdown]
# ## One fit
#
# A bare fit drops the useless inputs and most of the rows. Neighbouring rows have nearly the same
# kernel function, so the rows that it keeps are near the five true ones more often than equal to
# them.

# %%
train, test = simulate("Five kernels", seed=0)
res = ss.dosk("y ~ .", train, kernel="laplacian").fit()
print(res.summary(diagnostics=False))

grid = pd.DataFrame({"x1": np.linspace(-2 * np.pi, 4 * np.pi, 400), "x2": 0.0, "x3": 0.0})
kept = train.loc[res.selected_rows]
_, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
ax.plot(train["x1"], train["y"], ".", color="0.6", label="training rows")
ax.plot(grid["x1"], res.predict(grid), label="fit")
ax.plot(kept["x1"], kept["y"], "o", fillstyle="none", color="C3", label="extracted rows")
ax.plot(train["x1"][:5], np.full(5, -0.05), "k^", label="true centres")
ax.set(xlabel="x1", ylabel="y")
ax.legend(frameon=False)

# %% [markdown]
# ## The experiment
#
# Each method is tuned in two ways. The note cross-validates the penalties: all three for DOSK, and
# two for a sketch, which has no row penalty. The package's default tunes by evidence. Errors are
# mean squared errors on 1,000 new rows, divided by the noise variance, so 1 is perfect.


# %%
def run(name, seed, method, tuning):
    train, test = simulate(name, seed)
    options = {"select": tuning, "cv": 3 if REDUCED else 5, "rng": seed, "progress": False}
    if tuning == "cv" and method != "DOSK":
        options["row_penalty"] = 0
    model = ss.dosk("y ~ .", train, kernel="laplacian", **METHODS[method])
    start = time.process_time()
    res = model.fit(**options)
    return {
        "seconds": time.process_time() - start,
        "error": np.mean((res.predict(test) - test["y"]) ** 2) / TRUTHS[name][1] ** 2,
        "rows": len(res.selected_rows),
        "useless": len({"x2", "x3"} & set(res.selected_variables)),
    }


levels = {"truth": TRUTHS, "seed": range(REPEATS), "method": METHODS, "tuning": ["cv", "evidence"]}
cells = pd.MultiIndex.from_product(map(list, levels.values()), names=list(levels))
trials = pd.DataFrame([run(*cell) for cell in cells], cells)

by_cell = trials.groupby(["tuning", "truth", "method"], sort=False)
table = by_cell.agg(
    mean_error=("error", "mean"),
    std_err=("error", "sem"),
    median_error=("error", "median"),
    rows=("rows", "median"),
    useless=("useless", "mean"),
    seconds=("seconds", "median"),
)
print(table.sort_index(level=["tuning", "truth"], sort_remaining=False).round(3).to_string())

# %% [markdown]
# The figure has the note's four panels, for the cross-validated fits.

# %%
figure, axes = plt.subplots(2, 2, figsize=(9, 5), layout="constrained", sharey=True)
for (left, right), name in zip(axes, TRUTHS, strict=True):
    panel = trials.xs((name, "cv"), level=["truth", "tuning"]).unstack("method")
    for ax, column, label in (left, "error", "Error / noise"), (right, "seconds", "Seconds"):
        for place, method in enumerate(METHODS):
            values = panel[column, method]
            jitter = np.linspace(-0.15, 0.15, len(values))
            ax.plot(values, place + jitter, ".", color="C0", alpha=0.4)
            ax.vlines(values.median(), place - 0.3, place + 0.3, color="black")
        ax.set(xlabel=label, title=name)
axes[0, 0].set_yticks(range(len(METHODS)), METHODS)
axes[0, 0].invert_yaxis()

# %% [markdown]
# ## Which claims held
#
# These conclusions are from the full run of 50 repeats.
#
# - **"DOSK does better when the truth is sparse" held.** With cross-validation its error is 1.46
#   times the noise, against 1.51 for the Gaussian projection and over 1.8 for sampled rows.
# - **"DOSK is only comparable when the truth is not sparse" did not hold.** Its lead on the sine
#   is larger still: 1.45 against 1.64, and over 2.2 for sampled rows. It chooses its rows by the
#   response, and so spends them on the third of the range where the function moves.
# - **"DOSK costs much more time" held in part.** Cross-validating its third penalty makes it about
#   twice as slow as a sketch. Tuned by evidence, all four take about the same time, and less than
#   a tenth of any cross-validated fit. On 100 rows there is little for a sketch to save. It pays
#   from a few thousand, which is where `sketch="auto"` starts to use one.
#
# Two things go beyond the note. Evidence gives DOSK a lower error than cross-validation, with
# fewer rows, and it keeps under 0.1 useless inputs a fit where cross-validation keeps over one. And
# the Gaussian projection, though the best of the sketches, extracts nothing: each of its 20
# directions mixes all 100 rows.
