# %% [markdown]
# # When does selection work?
#
# SPORE-LASSO begins with a *linear* lasso, though the truth is not linear. Theorem 3.1 of Huang
# et al. (2010) gives five conditions under which that step still finds exactly the right
# variables, and a lower bound on the chance that it does. Here we check the bound by simulation,
# and then break the conditions.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import sporestats as ss

REDUCED = bool(os.environ.get("SPORESTATS_REDUCED"))
NAMES, TRUTH = list("abcdef"), ["a", "b"]


def independent(n, rng):
    x = pd.DataFrame(rng.uniform(-1, 1, (n, 6)), columns=NAMES)
    return x, np.exp(x.a) + x.b + 0.3 * x.a * x.b


def confounded(n, rng):
    x, mean = independent(n, rng)
    return x.assign(c=0.7 * (x.a + x.b) + 0.3 * x.c), mean


def symmetric(n, rng):
    x, _ = independent(n, rng)
    return x, x.a + 2 * x.b**2


rng = np.random.default_rng(0)
x, mean = independent(1000, rng)
print(ss.recovery_conditions(x, TRUTH, mean, sigma=1).summary())

# %% [markdown]
# ## The bound against what happens
#
# The theorem holds the inputs fixed and draws the noise. For each size we take the penalty with
# the best bound, and count how often the lasso selects exactly `a` and `b`.

# %%
rows = []
for design in independent, confounded:
    for n in [200, 2000] if REDUCED else [50, 100, 200, 400, 700, 1000, 2000, 5000]:
        x, mean = design(n, rng)
        conditions = ss.recovery_conditions(x, TRUTH, mean, sigma=1)
        alpha = max([0.28, *np.linspace(0.05, 0.5, 46)], key=conditions.probability)
        noisy = (mean + rng.normal(size=n) for _ in range(20 if REDUCED else 500))
        exact = [ss.Lasso(y, x).fit(alpha=alpha).support_recovery(TRUTH).exact for y in noisy]
        rows.append((design.__name__, n, np.mean(exact), conditions.probability(alpha)))
rates = pd.DataFrame(rows, columns=["design", "n", "observed", "bound"])
rates = rates.pivot(index="n", columns="design").swaplevel(axis=1).sort_index(axis=1)
print(rates.round(3))

ax = plt.subplots(figsize=(6.4, 4))[1]
ax.plot(rates["independent", "observed"], "o-", label="Conditions hold: observed")
ax.plot(rates["independent", "bound"], "s--", label="Conditions hold: bound")
ax.plot(rates["confounded", "observed"], "^-", label="Condition 5 fails: observed")
ax.set(xscale="log", xlabel="Rows", ylabel="Share recovered exactly")
ax.legend(frameon=False)

# %% [markdown]
# Where the conditions hold, the observed rate stays above the bound and both rise to 1. The bound
# is cautious: selection works well before it says so. In the confounded design no amount of data
# helps, and the diagnostic names the culprit.

# %%
x, mean = confounded(5000, rng)
print(ss.recovery_conditions(x, TRUTH, mean).verdict)

# %% [markdown]
# ## What works where the linear lasso fails
#
# There are two ways to fail. In the confounded design, `c` is a better single predictor than
# either true variable. In the symmetric one, `b` acts only through its square, so it has no linear
# trend to find. FoBa can drop an early mistake, and the SPORE models look beyond straight lines.

# %%
methods = {
    "Lasso": lambda data: ss.lasso("y ~ .", data).fit(),
    "FoBa": lambda data: ss.foba("y ~ .", data).fit(),
    "SPORE-LASSO, linear screen": lambda data: ss.spore_lasso("y ~ .", data, screen="linear").fit(),
    "SPORE-LASSO": lambda data: ss.spore_lasso("y ~ .", data).fit(),
    "SPORE-FoBa": lambda data: ss.spore_foba("y ~ .", data).fit(),
}
for design in confounded, symmetric:

    def simulate(n, rng, design=design):
        x, mean = design(n + 200, rng)
        data = x.assign(y=mean + rng.normal(size=len(x)))
        return data[:n], data[n:], TRUTH

    sizes = [100, 300] if REDUCED else [50, 100, 200, 500, 1000, 3000]
    study = ss.recovery_study(methods, simulate, sizes, 2 if REDUCED else 50)
    study.plot().suptitle(f"The {design.__name__} design")
    print(design.__name__, study.pivot(index="method", columns="n", values="exact"), "", sep="\n")

# %% [markdown]
# Neither remedy is free. In the confounded design the SPORE models trail FoBa, since they have
# many more wrong terms to choose from.
#
# On your own data the mean is unknown, and `fit.recovery_conditions()` estimates the same sizes
# from the response. The conditions are sufficient, not necessary, so read a failure as a pointer
# to the variable that may mislead a lasso. `fit.stability()` shows whether it does.
