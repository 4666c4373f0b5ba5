"""Simulated data with a known answer, and the scoring of tests and intervals against it."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

import sporestats as ss

CENTRED = re.compile(r"\((x\d+)([+-][\d.e-]+)\)")
SMALL_LEVEL_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 8]
FAMILIES = {
    "binary": "binomial",
    "rare events": "binomial",
    "counts": "poisson",
    "overdispersed": "poisson",
}


@dataclass(frozen=True)
class Cell:
    """`signals` columns have the slope `size`. All pairs of columns correlate by `rho`.

    `columns` may be "rare flags" (4% ones) or "small levels" (a factor with no effect, added).
    """

    model: str
    n: int
    p: int
    signals: int = 5
    size: float = 0.5
    rho: float = 0.3
    noise: str = "normal"
    chain: bool = False
    columns: str = ""

    def __str__(self):
        correlation = self.columns or f"ρ {self.rho}" + "^lag" * self.chain
        signals = f"{self.signals} signals" if self.signals else "pure noise"
        return f"{self.n} × {self.p}, {signals}, {correlation}, {self.noise}"

    @property
    def is_polynomial(self):
        return self.model.startswith("spore")

    @property
    def truth(self):
        names = ["x0:x1", "x2^2", "x3"] if self.is_polynomial else self._names[::2]
        return dict.fromkeys(names[: self.signals], self.size)

    def expand_truth(self, labels):
        """Return each label's true coefficient, about the origins that the labels name.

        Unless the labels hold raw products, other variables are centred at their means.
        """
        if not self.is_polynomial:
            return pd.Series(self.truth, dtype=float).reindex(labels, fill_value=0.0)
        origins = {name: -float(shift) for name, shift in CENTRED.findall(" ".join(labels))}
        is_raw = not origins and any(set(label) & set(":^") for label in labels)
        mean = np.exp(1 / 8) * (self.noise == "skewed columns" and not is_raw)
        o0, o1, o2 = (origins.get(f"x{j}", mean) for j in range(3))
        truth = {"x0": self.size * o1, "x1": self.size * o0, "x2": 2 * self.size * o2}
        truth = truth | self.truth if self.signals else {}
        return pd.Series([truth.get(CENTRED.sub(r"\1", label), 0.0) for label in labels], labels)

    @property
    def _names(self):
        return [f"x{j}" for j in range(self.p)]

    def draw(self, seed, n=None):
        rng, n = np.random.default_rng(seed), n or self.n
        x = self._draw_predictors(rng, n)
        rows = pd.DataFrame(x, columns=self._names)
        mean = np.zeros(n)
        for term, slope in self.truth.items():
            mean += slope * rows.eval(term.replace(":", "*").replace("^", "**")).to_numpy()
        if self.columns == "small levels":
            sizes = [n - sum(SMALL_LEVEL_SIZES), *SMALL_LEVEL_SIZES]
            rows["level"] = rng.permutation(np.repeat(list("abcdefghijk"), sizes))
        if self.noise == "confounded keep":
            return rows.assign(y=mean + rng.normal(size=n), kept=mean + rng.normal(size=n))
        if self.noise == "replicated":
            repeated = rows.assign(y=mean + rng.normal(size=n)).loc[np.repeat(range(n), 4)]
            return repeated.assign(y=repeated.y + 0.1 * rng.normal(size=4 * n))
        if self.noise == "clustered":
            group = np.arange(n) // 5
            rows += rng.normal(size=(n, self.p))[group] * ~rows.columns.isin(self.truth)
            return rows.assign(y=mean + rng.normal(size=n)[group] + rng.normal(size=n), group=group)
        return rows.assign(y=self._draw_response(mean, x, rng))

    def _draw_predictors(self, rng, n):
        if self.columns == "rare flags":
            return 1.0 * (rng.random((n, self.p)) < 0.04)
        if self.noise.startswith("serial"):
            return draw_series(rng, n, self.p, self.rho)
        x = rng.normal(size=(n, self.p))
        if self.chain:
            for j in range(1, self.p):
                x[:, j] = self.rho * x[:, j - 1] + np.sqrt(1 - self.rho**2) * x[:, j]
        else:
            x = np.sqrt(1 - self.rho) * x + np.sqrt(self.rho) * rng.normal(size=(n, 1))
        return np.exp(x / 2) if self.noise == "skewed columns" else x

    def _draw_response(self, mean, x, rng):
        n = len(mean)
        if self.noise.startswith("serial"):
            return mean + draw_series(rng, n, 1, self.rho)[:, 0]
        if self.noise in ("normal", "skewed columns", "uneven weights"):
            return mean + rng.normal(size=n)
        return {
            "skewed": lambda: mean + rng.lognormal(size=n) / 2,
            "heavy tails": lambda: mean + rng.standard_t(3, n) / np.sqrt(3),
            "unequal variance": lambda: mean + rng.normal(size=n) * (0.2 + np.abs(x[:, -1])),
            "binary": lambda: rng.binomial(1, expit(mean)),
            "rare events": lambda: rng.binomial(1, expit(mean - 3.3)),
            "counts": lambda: rng.poisson(np.exp(mean + 1)),
            "overdispersed": lambda: rng.poisson(np.exp(mean + 1) * rng.gamma(2, 0.5, n)),
        }[self.noise]()

    def fit(self, rows):
        options = {
            "clustered": {"groups": "group"},
            "confounded keep": {"keep": ["kept"]},
            "uneven weights": {"weights": np.where(np.arange(len(rows)) % 20, 1.0, 50.0)},
            "serial, order_by": {"order_by": np.arange(len(rows))},
        }.get(self.noise, {"family": FAMILIES.get(self.noise, "gaussian")})
        return getattr(ss, self.model)("y ~ .", rows, **options).fit()


def draw_series(rng, n, count, correlation):
    """Return independent stationary AR(1) series of unit variance, one to a column."""
    shocks = rng.normal(size=(n, count))
    shocks[1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], shocks, axis=0)


def draw_confounded(seed, row_count, column_count, treatment_slope=0.5, response_slope=0.5):
    """Return rows in which `d` has the effect 0.5, and the names of its five confounders."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(draw_series(rng, column_count, row_count, 0.5).T).add_prefix("x")
    total = rows.iloc[:, :5].sum(axis=1)
    treatment = treatment_slope * total + rng.normal(size=row_count)
    y = 0.5 * treatment + response_slope * total + rng.normal(size=row_count)
    return pd.concat([rows, treatment.rename("d"), y.rename("y")], axis=1), list(rows.columns[:5])


def score_tests(cell, seed, methods=("ours", "naive")):
    """Score false rejections, power and coverage. Failed inference has the worst of each."""
    scores = {}
    try:
        fit = cell.fit(cell.draw(seed))
    except ss.SporestatsError:
        fit = None
    for name in methods:
        table = _infer(fit, None if name == "ours" else name)
        figures = {"failed": 1, "false": 1, "power": 0, "covered": 0, "intervals": 1}
        if table is not None:
            truth = cell.expand_truth(table.index)
            rejected, selected = table.pvalue < 0.05, table.index.isin(fit.selected_terms)
            is_signal = [CENTRED.sub(r"\1", label) in cell.truth for label in table.index]
            figures = {
                "failed": 0,
                "false": rejected[truth == 0].drop("kept", errors="ignore").any(),
                "false_kept": rejected.get("kept", False),
                "power": rejected[is_signal].sum() / cell.signals if cell.signals else np.nan,
                "covered": ((table.lower <= truth) & (truth <= table.upper))[selected].sum(),
                "intervals": selected.sum(),
                "width": (table.upper - table.lower)[truth != 0].mean(),
            }
        scores |= {(name, figure): value for figure, value in figures.items()}
    if cell.is_polynomial and fit is not None:
        true_variables = [f"x{j}" for j in range(cell.signals and cell.signals + 1)]
        noise = fit.variable_pvalues.drop(true_variables, errors="ignore")
        scores["ours", "false"] |= (noise < 0.05).any()
    return scores


def _infer(fit, method):
    """Return the table without the intercept, or None if the fit or its inference failed."""
    try:
        table = fit and fit.inference(method)
    except ss.SporestatsError:
        return None
    return None if table is None or table.pvalue.isna().all() else table.drop("Intercept")


def compute_rates(scores):
    """Pool the results of `score_tests` into a table with a row for each method."""
    means = pd.DataFrame(scores).astype(float).mean()
    table = means.set_axis(pd.MultiIndex.from_tuples(means.index)).unstack()
    # A kept term's test is not adjusted, so it has the level to itself.
    table["false"] = table.filter(like="false").max(axis=1)
    return table.assign(coverage=table.covered / table.intervals.where(table.intervals > 0))


def compute_coverage(fit, new, response="y"):
    """Return the share of new rows inside their 95% intervals, among those that have one."""
    frame = fit.get_prediction(new).summary_frame().dropna(subset="obs_ci_lower")
    y = new[response].loc[frame.index]
    return float(((frame.obs_ci_lower <= y) & (y <= frame.obs_ci_upper)).mean())
