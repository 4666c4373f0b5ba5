# %% [markdown]
# # A clinical risk model
#
# Which baseline findings predict a smoker's death, and how well? The cohort is 1,629 US smokers
# who were examined in 1971-75 for the NHANES I Epidemiologic Follow-up Study and were alive in
# 1982. The outcome is death by 1992. A random third is set aside for validation.

# %%
import matplotlib.pyplot as plt
import pandas as pd

import sporestats as ss

cohort = ss.load_mortality().dropna()
development = cohort.sample(frac=2 / 3, random_state=0)
validation = cohort.drop(development.index)

fit = ss.lasso("death ~ .", development, family="binomial", keep=["age", "male"]).fit()
print(fit.equation())

# %% [markdown]
# ## Discrimination and calibration
#
# `cv_metrics` repeats the selection and the tuning in each fold, so it estimates the performance
# on new patients. A calibration slope under 1 means that the predicted risks are too extreme.

# %%
performance = {
    "apparent": fit.compute_metrics(development),
    "cross-validated": fit.cv_metrics,
    "validation": fit.compute_metrics(validation),
}
print(pd.DataFrame(performance).round(3))

# %% [markdown]
# ## One patient's risk
#
# The interval allows for the predictors that the model left out. A saved fit gives it too.

# %%
patients = validation.head(3)
risks = fit.get_prediction(patients).summary_frame()
print(patients[["age", "male"]].join(risks[["mean", "mean_ci_lower", "mean_ci_upper"]]).round(2))

# %% [markdown]
# ## The table
#
# `estimate_effects` adjusts each predictor for all the candidates, selected or not, so its
# intervals hold after selection. They describe associations, and are not adjusted for the number
# of rows in the table.

# %%
predictors = {
    "age": ("Age, per 10 years", 10),
    "male": ("Male sex", 1),
    "school_years": ("Schooling, per 4 years", 4),
    "smoking_years": ("Smoking, per 10 years", 10),
    "cigarettes": ("Cigarettes, per 10 a day", 10),
    "bmi": ("Body mass index, per 5 kg/m²", 5),
    "bronchitis": ("Bronchitis or emphysema", 1),
    "heart_medication": ("Heart medication", 1),
}
labels, units = map(list, zip(*predictors.values(), strict=True))
columns = ["estimate", "lower", "upper"]
odds = fit.estimate_effects(predictors, scale="odds_ratio")
points = 100 * fit.estimate_effects(predictors)[columns].mul(units, axis=0)
table = pd.DataFrame(
    {
        "Odds ratio (95% CI)": [
            "{:.2f} ({:.2f} to {:.2f})".format(*row)
            for row in odds[columns].pow(units, axis=0).to_numpy()
        ],
        "P": [f"{p:.3f}" if p >= 0.001 else "<0.001" for p in odds["pvalue"]],
        "Risk difference, % (95% CI)": [
            "{:.1f} ({:.1f} to {:.1f})".format(*row) for row in points.to_numpy()
        ],
    },
    labels,
)
print(table.to_string())

# %% [markdown]
# ## The figure
#
# Panels A and B show the mean predicted risk with pointwise 95% bands, above a rug of the data.
# In B, grey points are binned partial residuals. Panel C compares observed with predicted risk in
# the validation patients, with 95% intervals and a histogram of the predictions.

# %%
figure, axes = plt.subplots(1, 3, figsize=(10.5, 3.5), layout="constrained")
fit.plot_effects(axes[0], variables=["age"], by="male")
fit.plot_effects(axes[1], variables=["school_years"])
fit.plot_fit(axes[2], data=validation)
axes[0].set_xlabel("Age at examination (years)")
axes[0].legend(axes[0].lines, ["Women", "Men"], frameon=False)
axes[1].set_xlabel("Schooling (years)")
axes[2].set(xlabel="Predicted probability of death", ylabel="Observed proportion")
for ax, letter in zip(axes, "ABC", strict=True):
    ax.set_title(letter, loc="left", fontweight="bold")
