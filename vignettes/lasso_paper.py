# %% [markdown]
# # A lasso analysis for a paper
#
# Which views and traits go with party identification, once age is allowed for? The data are 944
# respondents to the 1996 American National Election Study, as shipped with statsmodels. `party`
# runs from 0 (strong Democrat) to 6 (strong Republican). Respondents placed themselves and the
# two candidates on a scale from 1 (liberal) to 7 (conservative).

# %%
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from statsmodels.datasets import anes96
from statsmodels.iolib.summary2 import summary_col

import sporestats as ss

raw = anes96.load_pandas().data
survey = pd.DataFrame(
    {
        "party": raw["PID"],
        "age": raw["age"],
        "own_place": raw["selfLR"].astype(int).astype("category"),
        "clinton_place": raw["ClinLR"],
        "dole_place": raw["DoleLR"],
        "income_band": raw["income"],
        "schooling": pd.cut(raw["educ"], [0, 3, 5, 7], labels=["school", "college", "degree"]),
        "log_town_size": np.log1p(raw["popul"]),
        "tv_news_days": raw["TVnews"],
    }
)

# %% [markdown]
# ## Select, and test
#
# `keep` holds a covariate in the model with no penalty. A factor enters or leaves whole, so the
# fit does not depend on its reference level.

# %%
model = ss.lasso("party ~ .", survey, keep=["age"])
fit = model.fit()
print(fit.summary())

# %% [markdown]
# `Alpha` selects the terms, and the smaller `Relaxed alpha` shrinks their `coef` as far as suits
# prediction. The tests and intervals are for the `debiased` column,
# and hold for all the candidates at once, whichever the lasso kept. `age` was not selected by
# the data, so it gets an ordinary test.

# %%
fit.plot_coefficients()
fit.plot_path()
fit.plot_tuning()

# %% [markdown]
# ## What the usual shortcut would have claimed
#
# Refitting the chosen terms and reading off their t-tests ignores that the same rows chose them.
# With twenty columns of pure noise added, and a penalty light enough to let some in:

# %%
noise = pd.DataFrame(np.random.default_rng(0).normal(size=(944, 20))).add_prefix("noise")
padded = ss.lasso("party ~ .", survey.join(noise), keep=["age"]).fit(select="aic")
pvalues = pd.DataFrame({"naive": padded.inference("naive")["pvalue"], "valid": padded.pvalues})
print(pvalues.filter(like="noise", axis=0).nsmallest(3, "naive").round(3))

# %% [markdown]
# ## A constraint
#
# Theory may say more than the data do. Suppose that each step to the right must not lower the
# response, and that the two candidates' placements must act equally and oppositely. Any cvxpy
# constraints on the coefficients will do. We keep the penalties, so that the two fits compare.


# %%
def theory(b):
    steps = [0, *(b[f"own_place[T.{place}]"] for place in range(2, 8))]
    rising = [later >= earlier for earlier, later in zip(steps, steps[1:], strict=False)]
    return [*rising, b["clinton_place"] + b["dole_place"] == 0]


penalties = {name: fit.penalties[name] for name in ("alpha", "relaxed_alpha")}
constrained = model.fit(**penalties, constraints=theory)
print(pd.DataFrame({"free": fit.params, "constrained": constrained.params}).round(3))

# %% [markdown]
# ## Tables for the paper
#
# `summary().as_latex()` gives the whole summary, and each of its `tables` exports alone. Both need
# the `booktabs` package.

# %%
print(fit.summary().tables[1].as_latex_tabular())

# %% [markdown]
# Results also stand beside statsmodels' own in `summary_col`. The lasso's stars are the valid ones.

# %%
baseline = smf.ols("party ~ age + income_band", survey).fit()
order = ["age", "income_band", "clinton_place", "dole_place"]
options = {"model_names": ["OLS", "Lasso"], "regressor_order": order, "drop_omitted": True}
print(summary_col([baseline, fit], stars=True, **options))
