"""One treatment among 300 controls in 200 rows: coverage, width, and time against DoubleML.

python -m tests.benchmarks.treatment [coverage] [speed]

The section "speed" needs the `doubleml` package.
"""

import numpy as np
import statsmodels.api as sm

import sporestats as ss
from tests.benchmarks.harness import measure_min_time, print_table, run_sections
from tests.calibration import draw_confounded

DRAW_COUNT = 300
# The confounders' slopes in the treatment and in the response.
SLOPES = (0.5, 0.5), (0.8, 0.2), (0.3, 0.3)


def score_interval(seed, slopes):
    rows, controls = draw_confounded(seed, 200, 300, *slopes)
    oracle = sm.OLS(rows.y, sm.add_constant(rows[["d", *controls]])).fit().conf_int().loc["d"]
    lower, upper = ss.foba("y ~ .", rows, keep=["d"]).fit().conf_int().loc["d"]
    return lower < 0.5 < upper, (upper - lower) / (oracle[1] - oracle[0])


def measure_coverage():
    rows = []
    for slopes in SLOPES:
        coverage, width = np.mean([score_interval(seed, slopes) for seed in range(DRAW_COUNT)], 0)
        rows.append(
            {"Slopes": slopes, "Cover (at least 0.92)": coverage, "Width (at most 1.1)": width}
        )
    print_table(f"95% intervals, and width over the true controls' ({DRAW_COUNT} data sets)", rows)


def measure_speed():
    from doubleml import DoubleMLData, DoubleMLPLR
    from sklearn.linear_model import LassoCV

    rows = draw_confounded(0, 200, 300)[0]

    def fit_rival():
        return DoubleMLPLR(DoubleMLData(rows, "y", "d"), LassoCV(), LassoCV()).fit().se[0]

    rival = measure_min_time(fit_rival)
    table = [{"Method": "DoubleML", "Std. error": float(fit_rival()), "Seconds": rival}]
    for model in ss.Lasso, ss.FoBa:

        def fit_ours(model=model):
            return model.from_formula("y ~ .", rows, keep=["d"]).fit().bse["d"]

        std_err, seconds = float(fit_ours()), measure_min_time(fit_ours)
        figures = {
            "Std. error": std_err,
            "Seconds": seconds,
            "Times faster (aim 5)": rival / seconds,
        }
        table.append({"Method": model.title, **figures})
    print_table("A fit and the treatment's standard error", table)


if __name__ == "__main__":
    run_sections(measure_coverage, measure_speed)
