"""What formulas and frames cost, beside arrays and statsmodels."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import sporestats as ss
from tests.benchmarks.harness import (
    measure_min_time,
    measure_peak_memory,
    print_table,
    run_sections,
)


def simulate_numeric(n, p):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p))
    y = x[:, :5].sum(axis=1) + rng.normal(size=n)
    columns = pd.DataFrame(np.column_stack([y, x]), columns=["y", *(f"v{j}" for j in range(p))])
    return y, x, columns


def measure_dot(shapes=((200, 5000), (1000, 5000))):
    rows = []
    for n, p in shapes:
        y, x, data = simulate_numeric(n, p)
        written = "y ~ " + " + ".join(data.columns[1:])
        steps = {
            "bare lasso": (ss.Lasso, lambda model: model.fit()),
            "lasso, one penalty": (ss.Lasso, lambda model: model.fit(alpha=0.3)),
            "bare FoBa": (ss.FoBa, lambda model: model.fit()),
            "constructor alone": (ss.Lasso, lambda model: None),
        }
        for name, (cls, step) in steps.items():
            sources = (
                (cls, y, x),
                (cls.from_formula, "y ~ .", data),
                (cls.from_formula, written, data),
            )
            arrays, dotted, plus = (_time_step(step, *source) for source in sources)
            rows.append(
                {
                    "data": f"{n:,} × {p:,}",
                    "call": name,
                    "arrays (ms)": 1e3 * arrays,
                    "`y ~ .` / arrays": dotted / arrays,
                    "written out / arrays": plus / arrays,
                    "target for `.`": "≤ 1.5" if name != "constructor alone" else "",
                }
            )
    print_table("Formulas against arrays", rows)


def _time_step(step, build, *arguments):
    return measure_min_time(lambda: step(build(*arguments)))


def measure_predict(sizes=(1, 1_000_000)):
    data = simulate_numeric(max(2000, *sizes), 30)[2]
    data["g"] = np.random.default_rng(1).choice(list("abcdefgh"), len(data))
    data["size"] = np.exp(data.v5)
    train = data[:2000]
    linear = [f"v{j}" for j in range(10)]
    mixed = ["v0", "v1", "g", "np.log(size)", "v2:v3", "I(v4**2)"]
    polynomial = train.assign(y=train.y + train.v0**2 * train.v1 + 3 * (train.g == "b"))
    fits = {
        "10 columns": ss.lasso(f"y ~ {' + '.join(linear)}", train, keep=linear).fit(),
        "a factor and transforms": ss.lasso(f"y ~ {' + '.join(mixed)}", train, keep=mixed).fit(),
        "a polynomial": ss.spore_foba("y ~ .", polynomial).fit(),
    }
    rows = []
    for name, res in fits.items():
        peer = smf.ols(res.formula, train).fit()
        for size in sizes:
            new = data[:size]
            ours, theirs = (
                measure_min_time(lambda f=fit, d=new: f.predict(d)) for fit in (res, peer)
            )
            rows.append(
                {
                    "terms": name,
                    "rows": f"{size:,}",
                    "ours (ms)": 1e3 * ours,
                    "statsmodels (ms)": 1e3 * theirs,
                    "times faster": theirs / ours,
                    "target": "≥ 2",
                }
            )
    print_table("Predicting from a frame", rows)


def measure_arrays(shapes=((200, 30), (200, 20_000), (100_000, 200), (1_000_000, 30))):
    rows = []
    for n, p in shapes:
        y, x, _ = simulate_numeric(n, p)
        seconds = measure_min_time(lambda y=y, x=x: ss.Lasso(y, x))
        rows.append(
            {
                "data": f"{n:,} × {p:,}",
                "constructor (ms)": 1e3 * seconds,
                "time / one copy": seconds / measure_min_time(x.copy),
                "memory / data": measure_peak_memory(lambda y=y, x=x: ss.Lasso(y, x))
                / (x.nbytes + y.nbytes),
            }
        )
    print_table("The array constructor against its floor, one copy", rows)


if __name__ == "__main__":
    ss.Lasso(*simulate_numeric(50, 500)[:2]).fit()
    run_sections(measure_dot, measure_predict, measure_arrays)
