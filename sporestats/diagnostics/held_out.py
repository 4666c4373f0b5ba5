"""Tests of variables for any predictor: does a variable lower the loss on held-out rows?

Each half's fit predicts the other half with the variable as it is, and with values drawn given the
other variables. The test is of the loss's slope along the difference, whose mean given the other
variables is zero. So a correlate of a true variable gains nothing from that correlation.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from sporestats.core.arrays import Floats, Ints
from sporestats.core.dataset import Dataset, Split
from sporestats.core.procedure import Fit
from sporestats.design import Design
from sporestats.diagnostics.conditioning import ConditionalModel
from sporestats.diagnostics.limits import RANK_TOLERANCE, TINY
from sporestats.diagnostics.multiplicity import VariableTests
from sporestats.diagnostics.regression import fit_regression
from sporestats.diagnostics.variables import build_variable_tests, compute_contrast_pvalues

# Limit on the rows that are tested, which detect an effect of a thousandth of the variance.
MAX_TESTED_ROWS = 20_000
# Limit on the draws behind each mean prediction. Four keep 80% of the information in the rows.
_DRAW_COUNT = 4


def infer_held_out_variables(
    design: Design, dataset: Dataset, halves: Sequence[tuple[Split, Fit]], seed: int
) -> VariableTests:
    """Test the halves' mean z-score, whose variance is at most 1. An unused variable scores 0."""
    rng, specification = np.random.default_rng(seed), design.specification
    sample = np.sort(rng.permutation(len(dataset))[:MAX_TESTED_ROWS])
    x = dataset.matrix.extract_dense_columns(rows=sample)
    use_counts = sum(np.bincount(fit.predictor.columns, minlength=x.shape[1]) for _, fit in halves)
    is_relevant = 2 * np.asarray(use_counts) >= len(halves)
    pvalues = dict.fromkeys(specification.all_variables, 1.0)
    for name, own in specification.group_by_variable(np.arange(x.shape[1])).items():
        users = [pair for pair in halves if np.isin(own, pair[1].predictor.columns).any()]
        if not users:
            continue
        model = ConditionalModel.from_columns(
            x[:, own], np.delete(x, own, axis=1), np.delete(is_relevant, own),
            dataset.settings[sample], 2 * _DRAW_COUNT, rng,
        )  # fmt: skip
        total = sum(_test_half(dataset, sample, np.array(own), model, *pair) for pair in users)
        pvalues[name] = float(ndtr(-total / len(halves))) if total > 0 else 1.0
    return build_variable_tests(design, pvalues)


def _test_half(
    dataset: Dataset, sample: Ints, own: Ints, model: ConditionalModel, split: Split, fit: Fit
) -> float:
    """Return the z-score of the columns `own`, whose `model` is on the rows `sample`."""
    _, rows, indices = np.intersect1d(sample, split.test, return_indices=True)
    counts = None if split.test_frequencies is None else split.test_frequencies[indices]
    test, columns = dataset.select_rows(sample[rows], counts), fit.predictor.columns
    inputs = test.matrix.extract_dense_columns(columns)
    drawn = np.repeat(inputs[:, None], 2 * _DRAW_COUNT, axis=1)
    drawn[:, :, np.isin(columns, own)] = model.draw_values(rows)[:, :, np.isin(own, columns)]
    linear: Floats = fit.predictor.predict_linear(inputs)
    # The two means use separate draws, since a shared error would look like an effect.
    means = fit.predictor.predict_linear(drawn.reshape(-1, len(columns)))
    baseline, control = means.reshape(len(rows), 2, _DRAW_COUNT).mean(axis=2).T
    if not np.std(linear - baseline) > RANK_TOLERANCE**0.5 * np.std(linear):
        return 0.0
    test = test.with_predictors(np.column_stack([model.controls[rows], control, linear - baseline]))
    regression = fit_regression(test, fit.family, True)
    if regression is None or not regression.status:
        return 0.0
    contrast = np.eye(len(regression.coefficients))[:, -1:]
    (pvalue,), _ = compute_contrast_pvalues(regression, contrast)
    z_score = -np.sign(regression.coefficients[-1]) * ndtri(np.maximum(pvalue / 2, TINY))
    return float(np.nan_to_num(z_score))
