"""Which refits a summary runs by default, from one estimate based on the data's shape."""

from sporestats.core.dataset import Dataset
from sporestats.core.layout import Layout
from sporestats.diagnostics.desparsified import MAX_NODEWISE_COLUMNS
from sporestats.diagnostics.polynomial import MAX_TESTED_VARIABLES

# Limit on a default summary's refits, in nominal seconds. No clock is read, so a script prints
# the same summary on every machine.
_SUMMARY_BUDGET_SECONDS = 5.0
# The number of half-samples behind the split tests and a summary's stability.
HALF_SAMPLE_COUNT = 20
# The time of one variable's tests in a polynomial, relative to a lasso's for one column.
_CONTROL_COST = 100


def select_affordable_tasks(
    dataset: Dataset, layout: Layout, relative_cost: float, method: str | None, fold_count: int
) -> set[str]:
    """Return the tasks that fit in the budget, in order of priority. Splitting needs "controls"."""
    row_count, column_count = dataset.matrix.shape
    overhead, lasso_seconds = 5e-3, 4e-8 * row_count * column_count
    fit_seconds = overhead + relative_cost * lasso_seconds
    node_count = min(column_count, MAX_NODEWISE_COLUMNS)
    regression_seconds = {
        "debiased": lasso_seconds * (2 + column_count / 20),
        "desparsified": 4 * lasso_seconds + 2e-9 * node_count**2 * min(row_count, node_count),
        "simultaneous": 4e-8 * row_count * min(column_count, MAX_TESTED_VARIABLES) * _CONTROL_COST
        + 20 * lasso_seconds,
    }
    costs = {
        "regression": regression_seconds.get(method or "", 0.0),
        "posterior": 10 * overhead + (5 + relative_cost) * lasso_seconds,
        "folds": fold_count * fit_seconds,
        "halves": HALF_SAMPLE_COUNT * fit_seconds / 2,
        "controls": len(layout.kept_columns) * (overhead + lasso_seconds),
    }
    affordable, remaining = set(), _SUMMARY_BUDGET_SECONDS
    for task, cost in costs.items():
        if cost <= remaining:
            affordable.add(task)
            remaining -= cost
    return affordable
