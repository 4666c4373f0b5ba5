"""Helpers for saved files. They use only the public API, and so run under every release."""

import json
import zipfile

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

SCALARS = (
    "nobs df_model df_resid ssr deviance rsquared llf aic bic cv_error cv_std_err converged "
    "objective optimality link penalties selected_terms selected_variables"
)
OPTIONAL = "formula screened_variables selected_rows kernel_name gamma variable_pvalues dual_coef"


def edit_document(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(document := json.loads(members["fit.json"]))
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (members | {"fit.json": json.dumps(document)}).items():
            archive.writestr(name, content)


def read_rows(path):
    return pd.read_csv(path, parse_dates=["day"])


def convert_to_builtins(value):
    if isinstance(value, pd.Series):
        value = value.to_frame("value")
    if isinstance(value, pd.DataFrame):
        value = {"index": list(value.index), **value.to_dict("list")}
    if isinstance(value, dict):
        return {str(key): convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [convert_to_builtins(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, str | int | float | None) else str(value)


def collect_figures(results, rows):
    """Return everything that a loaded fit reports, as plain data."""
    if results.model.endog_names == "y" and "x1" in results.params:
        rows = rows[["a", "b", "c"]].to_numpy()
    figures = {name: getattr(results, name) for name in SCALARS.split()}
    figures |= {name: getattr(results, name, None) for name in OPTIONAL.split()}
    path_figure = results.plot_path()
    plt.close(path_figure)
    intervals = results.get_prediction(rows).summary_frame()
    figures |= {
        "predictions": np.asarray(results.predict(rows)),
        "intervals": intervals[["obs_ci_lower", "obs_ci_upper", "extrapolated"]],
        "params": results.params,
        "equation": results.equation() if hasattr(results, "equation") else None,
        "inference": results.inference(),
        "importance": results.importance,
        "stability": results.stability()[["frequency", "stand_ins"]],
        "tuning": results.tuning,
        "history": results.history,
        "path_sums": [np.sum(line.get_xydata(), axis=0) for line in path_figure.axes[0].lines],
    }
    return convert_to_builtins(figures)
