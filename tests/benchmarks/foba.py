"""FoBa and SPORE-FoBa: speed beside abess, memory, scaling, and how often the search is right."""

from importlib.util import find_spec
from itertools import combinations, combinations_with_replacement

import numpy as np
import pandas as pd

import sporestats as ss
from tests.benchmarks.harness import (
    measure_min_time,
    measure_peak_memory,
    print_table,
    run_sections,
)

TRUE_TERMS = {"x0^2:x1", "x2", "x3:x4", "x5^3"}


def sample_cubic(n, p, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(size=(n, p))).add_prefix("x")
    signal = data.eval("2.5 * x0**2 * x1 + 1.5 * x2 - 3 * x3 * x4 + 2 * x5**3")
    return data.assign(y=signal + rng.normal(0, 0.1, n))


def fit_spore_foba(data):
    return ss.spore_foba("y ~ .", data).fit()


def select_abess_columns(x, y):
    from abess import LinearRegression

    return np.flatnonzero(LinearRegression().fit(x, y).coef_)


def select_abess_terms(data):
    from sklearn.preprocessing import PolynomialFeatures

    expansion = PolynomialFeatures(3, include_bias=False)
    x = expansion.fit_transform(data.drop(columns="y"))
    support = select_abess_columns(x, data.y.to_numpy())
    return {name.replace(" ", ":") for name in expansion.get_feature_names_out()[support]}


def compare_with_abess(case, ours, theirs, expected, target):
    """Each side is a call that returns the set it selected."""
    row = {"case": case, "ours (s)": measure_min_time(ours), "ours exact": ours() == expected}
    if not find_spec("abess"):
        return row | {"abess (s)": "not installed"}
    found = []
    seconds = measure_min_time(lambda: found.append(theirs()))
    ratio = seconds / row["ours (s)"]
    return row | {
        "abess (s)": seconds,
        "abess exact": found[0] == expected,
        "times faster": ratio,
        "target": target,
    }


def compare_polynomial(p):
    data = sample_cubic(300, p)
    case = f"SporeFoBa, 300 × {p}, degree 3"
    return compare_with_abess(
        case,
        lambda: set(fit_spore_foba(data).selected_terms),
        lambda: select_abess_terms(data),
        TRUE_TERMS,
        2 if p < 100 else 50,
    )


def compare_linear(n, p):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    y = x[:, :20] @ rng.choice([-1.0, 1.0], 20) + rng.normal(size=n)
    data = pd.DataFrame(x).add_prefix("x").assign(y=y)
    return compare_with_abess(
        f"FoBa, {n:,} × {p:,}",
        lambda: {int(term[1:]) for term in ss.foba("y ~ .", data).fit().selected_terms},
        lambda: set(select_abess_columns(x, y).tolist()),
        set(range(20)),
        2,
    )


def measure_speed():
    rows = [compare_polynomial(30), compare_polynomial(100), compare_linear(1000, 10_000)]
    print_table("Formula to result", rows)


def measure_memory():
    rows = []
    for n, p, target in [(4000, 800, 0.5), (1_000_000, 30, "")]:
        data = sample_cubic(n, p)
        peak = measure_peak_memory(lambda data=data: fit_spore_foba(data)) / 1e9
        rows.append({"data": f"{n:,} × {p}", "peak (GB)": peak, "target": target})
    print_table("Memory of SporeFoBa at degree 3", rows)


def measure_scaling():
    rows = []
    for model, n, p in [
        (ss.spore_foba, 400, 800),
        (ss.spore_foba, 1000, 30),
        (ss.spore_foba, 100_000, 30),
        (ss.foba, 100_000, 30),
    ]:
        small, large = (
            measure_min_time(lambda model=model, data=data: model("y ~ .", data).fit())
            for data in (sample_cubic(n, p), sample_cubic(10 * n, p))
        )
        case = f"{model.__self__.title}, {n:,} × {p}"
        rows.append(
            {
                "case": case,
                "seconds": small,
                "with ten times the rows": large,
                "ratio": large / small,
                "at most": 12,
            }
        )
    print_table("Time against rows", rows)


def compute_minimum_rss(columns, y, size):
    columns, y = columns - columns.mean(axis=0), y - y.mean()
    gram, slope = columns.T @ columns, columns.T @ y
    subsets = np.array(list(combinations(range(len(gram)), size)), dtype=int)
    solved = np.linalg.solve(gram[subsets[:, :, None], subsets[:, None]], slope[subsets, None])
    return y @ y - (solved[..., 0] * slope[subsets]).sum(axis=1).max()


def measure_exhaustive(draws=200):
    """Whether EBIC's terms have the least RSS of all subsets of their size."""
    rows = []
    for model, p, degree, noise in [
        (ss.FoBa, 14, 1, 1),
        (ss.SporeFoBa, 3, 3, 1),
        (ss.SporeFoBa, 3, 3, 0.1),
    ]:
        terms = [t for d in range(degree) for t in combinations_with_replacement(range(p), d + 1)]
        reached = 0
        for rng in map(np.random.default_rng, range(draws)):
            x = 1 + rng.normal(size=(60, p)) + rng.normal(size=(60, 1))
            columns = np.column_stack([x[:, t].prod(axis=1) for t in terms])
            true = columns[:, rng.choice(len(terms), 4, replace=False)]
            y = true / true.std(axis=0) @ rng.choice([-2.0, 2.0], 4) + rng.normal(0, noise, 60)
            res = model(y, x).fit(select="ebic")
            reached += res.ssr <= compute_minimum_rss(columns, y, len(res.selected_terms)) * (
                1 + 1e-6
            )
        rows.append(
            {
                "model": model.title,
                "candidates": len(terms),
                "noise": noise,
                "best subset reached": reached / draws,
            }
        )
    print_table(f"Against exhaustive search, {draws} draws of 60 correlated rows", rows)


def measure_noise(draws=200):
    rows = []
    for n, p in [(30, 5), (100, 20), (100, 500), (1000, 50)]:
        row = {"data": f"{n:,} × {p}"}
        for model in (ss.FoBa, ss.SporeFoBa):
            samples = (np.random.default_rng(s).normal(size=(n, p + 1)) for s in range(draws))
            row[model.title] = np.mean(
                [not model(z[:, 0], z[:, 1:]).fit().selected_terms for z in samples]
            )
        rows.append(row | {"target": 0.9})
    print_table(f"Share of {draws} draws of pure noise in which nothing is kept", rows)


if __name__ == "__main__":
    run_sections(measure_speed, measure_memory, measure_scaling, measure_exhaustive, measure_noise)
