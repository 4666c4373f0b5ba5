"""DOSK's false rejections and coverage: python -m tests.benchmarks.dosk_inference [section ...]."""

import warnings

import numpy as np
from scipy.special import expit

import sporestats as ss
from tests.benchmarks.harness import print_table, run_sections

DRAW_COUNT = 50
INVERSE_LINKS = {"binomial": expit, "poisson": np.exp}


def evaluate_truth(x):
    return 1.5 * np.sin(1.5 * x[:, 0]) + (0.5 + 0.4 * x[:, 0]) * x[:, 1]


def simulate_model(case, seed):
    """Return the inputs and the model. Only x1 and x2 matter, and x3 and x4 depend on them."""
    rng = np.random.default_rng(seed)
    row_count = {"small": 50, "binomial": 300}.get(case, 150)
    x, noise = rng.uniform(-2, 2, (row_count, 5)), rng.normal(size=row_count)
    x[:, 2:4] = x[:, :2] * [0.9, 0.6] + x[:, 2:4] * [0.4, 0.8]
    linear, options = evaluate_truth(x), {"family": case} if case in INVERSE_LINKS else {}
    if case == "nonlinear decoys":
        x[:, 2:4] = np.column_stack([np.sin(1.5 * x[:, 0]), linear]) + rng.normal(size=(150, 2))
    elif case == "unequal variance":
        noise = (rng.exponential(size=row_count) - 1) * np.exp(x[:, 4] / 3)
    elif case == "groups":
        options["groups"] = groups = np.arange(row_count) // 5
        x[:, 4], noise = rng.uniform(-2, 2, 30)[groups], 0.7 * (noise + rng.normal(size=30)[groups])
    responses = {"binomial": rng.random(row_count) < expit(linear)}
    responses["poisson"] = rng.poisson(np.exp(linear))
    return x, ss.DOSK(responses.get(case, linear + noise), x, **options)


def measure_tests():
    rows = []
    for case in "normal", "nonlinear decoys", "unequal variance", "groups", "binomial":
        fits = (simulate_model(case, seed)[1].fit() for seed in range(DRAW_COUNT))
        is_rejected = np.array([fit.variable_pvalues < 0.05 for fit in fits])
        false, power = is_rejected[:, 2:].any(axis=1).mean(), is_rejected[:, :2].mean()
        rows.append({"Case": case, "Any false rejection": false, "Power": power})
    print_table("variable_pvalues at the 5% level", rows)


def compute_coverage(case, seed):
    """Return the coverage of effects, of bands and of the mean at new rows."""
    x, model = simulate_model(case, seed)
    fit, new = model.fit(cv=2), simulate_model(case, seed + DRAW_COUNT)[0]

    def compute_mean(x):
        return INVERSE_LINKS.get(case, np.positive)(evaluate_truth(x))

    table, steps = fit.estimate_effects(), 1e-5 * np.eye(5)
    slopes = [np.mean(compute_mean(x + step) - compute_mean(x - step)) / 2e-5 for step in steps]
    effects, bands = (table.lower <= slopes) & (slopes <= table.upper), []
    for j in 0, 4:
        curve = fit.get_partial_dependence(f"x{j + 1}")
        means = [compute_mean(np.where(np.arange(5) == j, v, x)).mean() for v in curve.value]
        bands.append(((curve.lower <= means) & (means <= curve.upper)).mean())
    table = fit.get_prediction(new).summary_frame().assign(truth=compute_mean(new))
    table = table[table.mean_ci_lower.notna()]
    is_covered = table.truth.between(table.mean_ci_lower, table.mean_ci_upper)
    return effects[:2].mean(), effects[2:].mean(), np.mean(bands), is_covered.mean()


def measure_coverage():
    rows, names = [], ("True effects", "Null effects", "Bands", "Mean")
    for case in "normal", "small", "unequal variance", "groups", "binomial", "poisson":
        with warnings.catch_warnings(action="ignore", category=ss.ExtrapolationWarning):
            shares = np.mean([compute_coverage(case, seed) for seed in range(DRAW_COUNT)], axis=0)
        rows.append({"Case": case, **dict(zip(names, shares, strict=True))})
    print_table("Coverage of 95% intervals", rows)


if __name__ == "__main__":
    run_sections(measure_tests, measure_coverage)
