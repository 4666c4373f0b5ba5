# %% [markdown]
# # How long will this program run?
#
# `load_runtimes()` holds 1,200 timings of a job that indexes documents and searches them, each
# with 33 input properties and execution counters. Timing a program is costly, so we learn from a
# tenth of the runs and predict the rest.

# %%
import os

import matplotlib.pyplot as plt
import pandas as pd

import sporestats as ss

REDUCED = bool(os.environ.get("SPORESTATS_REDUCED"))
runs = ss.load_runtimes()
train = runs.sample(frac=0.1, random_state=0)
test = runs.drop(train.index)
print(train[["documents", "tokens", "vocabulary", "queries", "prefixes", "seconds"]].head())

# %% [markdown]
# ## The equation
#
# An error of one millisecond matters in a short run and not in a long one, so the loss is
# relative. `max_terms` asks for an equation short enough to read at a glance.

# %%
model = ss.spore_foba("seconds ~ .", train, loss="relative")
short = model.fit(max_terms=5)
print(short.summary(diagnostics=not REDUCED))

# %% [markdown]
# The terms are the loops of the program. Indexing reads every token; ranking scores every
# document for every word of every query; completion scans the vocabulary for every prefix. The
# search was told none of this, and chose from about 7,000 possible terms.
#
# Counters such as `tokens`, `characters` and `lines` measure nearly the same thing. A term
# that another could replace is marked "or similar". The credible sets name further variables that
# matter, for which five terms have no room.
#
# ## How much do more terms buy?
#
# A bare `.fit()` keeps every term that lowers the expected error noticeably.

# %%
methods = {
    "SPORE-FoBa": lambda data: ss.spore_foba("seconds ~ .", data, loss="relative").fit(),
    "SPORE-LASSO": lambda data: ss.spore_lasso("seconds ~ .", data, loss="relative").fit(),
    "Lasso": lambda data: ss.lasso("seconds ~ .", data, weights=data["seconds"] ** -2).fit(),
}
table = ss.compare({"Five terms": lambda data: short} | methods, train, test, loss="relative")
print(table.drop(columns="seconds").round(4))

# %% [markdown]
# The plain lasso is given weights that make its errors relative too. It has no products to offer,
# so it does far worse.
#
# ## How many runs must be timed?

# %%
sizes = [30, 60] if REDUCED else [20, 30, 50, 80, 120, 200, 400]
errors = {}
for size in sizes:
    for seed in range(1 if REDUCED else 10):
        sample = runs.sample(size, random_state=seed)
        table = ss.compare(methods, sample, runs.drop(sample.index), loss="relative")
        errors[size, seed] = 100 * table["error"]
medians = pd.DataFrame(errors).T.groupby(level=0).median()
ax = medians.plot(logx=True, logy=True, marker="o", figsize=(6.4, 4))
ax.set(xlabel="Timed runs", ylabel="Mean relative error (%), median of 10 draws")
ax.set_xticks(sizes, sizes)
ax.set_yticks([1, 2, 5, 10, 20], [1, 2, 5, 10, 20])
plt.minorticks_off()
print(medians.round(1))

# %% [markdown]
# ## A prediction with its interval
#
# Intervals come from the errors on held-out folds, with the search redone in each. They hold for
# inputs like those timed. A row well outside that range is flagged and gets none.

# %%
intervals = short.get_prediction(test.tail()).summary_frame()
shown = intervals[["mean", "obs_ci_lower", "obs_ci_upper", "extrapolated"]]
print(shown.assign(measured=test["seconds"]).round(4))
short.plot_effects()
