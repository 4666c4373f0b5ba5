"""Write saved fits, and the figures that each must report: `python -m tests.saved.make`.

Later releases have to open these files, so the directory of a released format is never rewritten.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

import sporestats as ss
from tests.saved.helpers import collect_figures, read_rows

KNOTS = np.array([2.0, 3.0])


def simulate_data(row_count=60):
    rng = np.random.default_rng(5)
    a, c, noise = rng.normal(size=(3, row_count))
    b, hours = rng.uniform(1, 4, (2, row_count))
    g = rng.permutation(np.resize(["u", "v", "w"], row_count))
    columns = {
        "a": a,
        "b": b,
        "c": c,
        "g": g,
        "hours": hours,
        "log_hours": np.log(hours),
        "site": np.arange(row_count) // 3,
        "day": pd.date_range("2020", periods=row_count, freq="17D"),
        "y": 20 + 3 * a + 2 * b + 4 * (g == "w") + 0.2 * noise,
        "seconds": (1 + 8 / b) * np.exp(0.03 * noise),
        "count": rng.poisson(hours * np.exp(1 + 0.6 * a)),
        "outcome": np.where(2 * a + noise > 0, "pass", "fail"),
    }
    data = pd.DataFrame(columns)
    return data.round(dict.fromkeys(data.select_dtypes(float), 3))


def build_fits(data, version):
    splines = ["cr(a, df=3)", "cc(c, df=3)", "bs(b, knots=KNOTS)", "standardize(hours, ddof=1)"]
    tensor = "te(cr(a, df=3), cc(b, df=2), constraints='center')"
    contrasts = ["C(g, Sum)", "C(day.dt.year, Poly)", "center(a)"]
    models = {
        "binomial_levels": ss.lasso("outcome ~ a + c + g", data, family="binomial"),
        "poisson_offset": ss.lasso("count ~ a + c", data, family="poisson", offset="log_hours"),
        "relative_transforms": ss.spore_foba(
            "seconds ~ b + c", data, loss="relative", transforms="auto", degree=1
        ),
        "splines": ss.foba("y ~ " + " + ".join(splines), data, keep=splines),
        "tensor": ss.foba(f"y ~ {tensor}", data, keep=[tensor]),
        "contrasts_groups": ss.foba(
            "y ~ " + " + ".join(contrasts), data, keep=contrasts, groups="site"
        ),
        "arrays": ss.SporeLasso(data.y.to_numpy(), data[["a", "b", "c"]].to_numpy(), degree=1),
        "kernel_binomial_dates": ss.dosk(
            "outcome ~ a + g", data.set_index("day"), family="binomial"
        ),
    }
    if version > 1:
        r_terms = ["poly(a, 2)", "ns(b, 3)", "factor(g)"]
        formula = f"y ~ {' + '.join(r_terms)} + offset(log(hours))"
        models["r_syntax"] = ss.foba(formula, data, keep=r_terms, order_by="day")
        models["huber"] = ss.foba("y ~ a + b + c + g", data, loss="huber")
        models["gamma_exposure_frequencies"] = ss.lasso(
            "seconds ~ b + c", data, family="gamma", exposure="hours", freq_weights=data.site + 1
        )
    return {name: model.fit() for name, model in models.items()}


def detect_version(data):
    with tempfile.TemporaryDirectory() as directory:
        ss.foba("y ~ a", data).fit().save(path := Path(directory) / "fit.spore")
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("fit.json"))["version"]


def write_fits(fits, rows, directory):
    directory.mkdir(exist_ok=True)
    rows.to_csv(directory / "rows.csv", index=False)
    rows = read_rows(directory / "rows.csv")
    for name, results in fits.items():
        results.summary(diagnostics=True)
        results.save(path := directory / f"{name}.spore")
        path.with_suffix(".json").write_text(json.dumps(collect_figures(ss.load(path), rows)))


def main():
    data = simulate_data()
    version = detect_version(data)
    write_fits(build_fits(data, version), data[::10], Path(__file__).parent / f"format{version}")


if __name__ == "__main__":
    main()
