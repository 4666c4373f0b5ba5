# %% [markdown]
# # Which variables matter when the form is unknown?
#
# In 1998 California tested its ninth graders in mathematics. For 303 school districts, which
# traits predict the share who scored above the national median? Nothing says that the effects are
# straight lines or low powers, so we let DOSK, a kernel regression, find their shape. The data
# come from Jeff Gill's *Generalized Linear Models: A Unified Approach*, by way of statsmodels.
#
# As a check on the selection, each predictor also gets a shuffled copy, which cannot matter.

# %%
import os

import numpy as np
from statsmodels.datasets import star98

import sporestats as ss

REDUCED = bool(os.environ.get("SPORESTATS_REDUCED"))
raw = star98.load_pandas().data[: 100 if REDUCED else None]
traits = raw.loc[:, "LOWINC":"PCTYRRND"]
decoys = traits.apply(np.random.default_rng(0).permutation).add_prefix("shuffled_")
districts = traits.join(decoys).assign(above=100 * raw["NABOVE"] / (raw["NABOVE"] + raw["NBELOW"]))

fit = ss.dosk("above ~ .", districts).fit()
print(fit.summary(diagnostics=not REDUCED))

# %% [markdown]
# `LOWINC` is the percentage of pupils on low incomes, `PERASIAN`, `PERBLACK` and `PERHISP` are
# percentages of pupils by ethnicity, and `PCTAF` is the percentage who take courses that prepare
# for university. A weight says how finely the kernel looks at a variable, and zero removes it.
# Importance says how much the predictions depend on it. The p-value asks more: whether the variable
# improves held-out predictions beyond all the others, adjusted for the 24 candidates. These are
# associations between districts, and say nothing about causes or about single pupils.
#
# ## The size and shape of each effect
#
# The average slopes and the bands come from the kernel model's posterior, on all rows.

# %%
print(fit.estimate_effects(fit.selected_variables).round(3))
fit.plot_effects()

# %% [markdown]
# ## The rows that carry the fit
#
# DOSK is sparse in rows as well. Predictions need only the extracted districts, on the selected
# variables, and a saved fit holds no others.

# %%
extracted = districts.loc[fit.selected_rows, fit.selected_variables]
print(extracted.assign(dual_coef=fit.dual_coef).head().round(2))
ax = districts.plot.scatter("LOWINC", "above", color="lightgrey", label="All districts")
districts.loc[fit.selected_rows].plot.scatter("LOWINC", "above", ax=ax, label="Extracted")

# %% [markdown]
# ## Was the kernel worth it?
#
# A flexible model should earn its keep against simpler ones on the same folds. Where the errors
# lie within a standard error of each other, prefer the model that gives an equation.

# %%
methods = {
    "DOSK": lambda data: ss.dosk("above ~ .", data).fit(),
    "SPORE-FoBa": lambda data: ss.spore_foba("above ~ .", data).fit(),
    "Lasso": lambda data: ss.lasso("above ~ .", data).fit(),
}
print(ss.compare(methods, districts, cv=2 if REDUCED else 10).drop(columns="seconds").round(2))
