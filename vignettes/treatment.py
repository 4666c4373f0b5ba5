# %% [markdown]
# # A treatment effect among many controls
#
# How much weight do smokers gain by quitting? The data are 1,566 US smokers from the NHANES I
# Epidemiologic Follow-up Study, weighed in 1971-75 and again in 1982. Those who quit were older
# and heavier, so a comparison of means is confounded, and nobody knows the right form of the
# adjustment. We offer 16 covariates, their squares and all their products as controls.
#
# `keep` names the treatment. Its coefficient is adjusted for every control that could confound it,
# whether or not that control is selected to predict the response. Every equation model does this.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import sporestats as ss

cohort = ss.load_cessation()
numbers = ["age", "school_years", "weight", "height", "cigarettes", "smoking_years"]
controls = " + ".join(["(. - quit)**2", *(f"I({name}**2)" for name in numbers)])
fit = ss.foba(f"weight_gain ~ quit + {controls}", cohort, keep=["quit"]).fit()
print(fit.summary(terms=["quit"], title="Weight gain (kg) after quitting"))

# %% [markdown]
# With two or more rows for each column, as here, the estimate is that of least squares on all of
# them. With fewer, as for the oldest subgroup and the odds ratios below, it comes from
# [double selection](inference.md#treatment-effects). Either way the causal reading assumes that
# no confounder is unmeasured. For clustered rows, add `groups=`, or `cluster=` for two ways.
#
# ## The table
#
# A fit to part of the rows gives a subgroup's effect. Under `family="binomial"`, the same call
# gives an odds ratio: here, that of gaining over 5 kg.

# %%
groups = {
    "All participants": cohort,
    "Women": cohort.query("male == 0"),
    "Men": cohort.query("male == 1"),
    "Age under 40": cohort.query("age < 40"),
    "Age 40 to 54": cohort.query("40 <= age < 55"),
    "Age 55 or over": cohort.query("age >= 55"),
}


def estimate_effect(response, terms, **options):
    """Return the treatment's estimate and 95% interval in each group."""
    formula, figures = f"{response} ~ quit + {terms}", {}
    for name, rows in groups.items():
        result = ss.foba(formula, rows, keep=["quit"], **options).fit()
        figures[name] = result.inference().loc["quit", ["estimate", "lower", "upper"]]
    return pd.DataFrame(figures).T


def format_intervals(figures):
    return ["{:.1f} ({:.1f} to {:.1f})".format(*row) for row in figures.to_numpy()]


crude, adjusted = estimate_effect("weight_gain", "1"), estimate_effect("weight_gain", controls)
odds = np.exp(estimate_effect("I(weight_gain > 5)", controls, family="binomial"))
table = {
    "Quit / total": [f"{rows.quit.sum()} / {len(rows)}" for rows in groups.values()],
    "Crude, kg": format_intervals(crude),
    "Adjusted, kg": format_intervals(adjusted),
    "Odds ratio, > 5 kg": format_intervals(odds),
}
print(pd.DataFrame(table, list(groups)).to_string())

# %% [markdown]
# Intervals are 95% and use robust errors. `DataFrame.to_latex()` writes the table for a paper, and
# `ss.summary_col` sets several fits side by side.
#
# ## The figure
#
# The weight gain attributed to quitting, with 95% intervals. The dotted line is the adjusted
# estimate for all participants.

# %%
figure, ax = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
styles = {"Crude": (crude, -0.15, "0.55", "white"), "Adjusted": (adjusted, 0.15, "C0", "C0")}
for label, (figures, shift, color, fill) in styles.items():
    margins = (figures[["lower", "upper"]].sub(figures.estimate, axis=0)).abs().T
    positions = np.arange(len(groups)) + shift
    ax.errorbar(figures.estimate, positions, xerr=margins, fmt="o", c=color, mfc=fill, label=label)
ax.axvline(0, color="black", linewidth=0.8)
ax.axvline(adjusted.estimate.iloc[0], color="C0", linestyle=":", linewidth=1)
ax.set_yticks(range(len(groups)), [f"{name} (n = {len(rows):,})" for name, rows in groups.items()])
ax.set_xlabel("Weight gain of quitters over continuing smokers (kg)")
ax.spines[["top", "right", "left"]].set_visible(False)
ax.tick_params(axis="y", length=0)
ax.invert_yaxis()
figure.legend(frameon=False, loc="outside upper right", ncols=2)
