"""Coefficients on one scale, for `plot_coefficients`."""

import numpy as np
import pandas as pd

from sporestats.core.dataset import Dataset
from sporestats.core.equation import Equation
from sporestats.core.layout import Layout
from sporestats.core.terms import Monomial, format_label


def standardize_coefficients(
    table: pd.DataFrame, equation: Equation, layout: Layout, dataset: Dataset
) -> pd.DataFrame:
    """Scale `table`, which has a row for each monomial, by the standard deviation or a flag's step.

    The columns of one factor or spline become one row that `is_joint`, whose value is the standard
    deviation of their sum.
    """
    basis = equation.build_basis(dataset.matrix.extract_dense_columns(equation.columns))
    low, high = basis.min(axis=0), basis.max(axis=0)
    shares = dataset.row_counts / dataset.observation_count
    is_flag, deviations = ((basis == low) | (basis == high)).all(axis=0), basis - shares @ basis
    scales = np.where(is_flag, high - low, np.sqrt(shares @ deviations**2))
    table = table.mul(scales, axis=0).assign(is_joint=False)
    members: dict[Monomial, list[int]] = {}
    for index, monomial in enumerate(equation.monomials):
        key = tuple(f._replace(column=int(layout.term_of_column[f.column])) for f in monomial)
        members.setdefault(key, []).append(index)
    rows = []
    for key, indices in members.items():
        row = table.iloc[indices[:1]]
        if len(indices) > 1:
            value = np.sqrt(shares @ (deviations[:, indices] @ equation.coefficients[indices]) ** 2)
            row = row.assign(value=value, lower=np.nan, upper=np.nan, is_joint=True)
            row.index = [format_label(key, layout.term_names)]
        rows.append(row)
    return pd.concat(rows)
