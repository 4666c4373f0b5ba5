"""Cross-validation of `epsilon`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Family
from sporestats.core.folds import Folds
from sporestats.core.procedure import Table
from sporestats.methods.stepwise.search import Search
from sporestats.solvers.irls import (
    Loss,
    build_initial_working_dataset,
    build_working_dataset,
    fit_unpenalized,
)
from sporestats.solvers.least_squares import fit_equation
from sporestats.solvers.reweighting import SelectionFit, evaluate_equation, maximize_likelihood
from sporestats.solvers.separation import correct_separation
from sporestats.solvers.tuning import score_fold, select_candidate

# Limit on the values of epsilon that are tried. Each search resumes from the one before.
_EPSILON_COUNT = 24

SearchFactory = Callable[[Dataset], Search]


def tune_epsilon(
    dataset: Dataset, pilot: SelectionFit, build_search: SearchFactory, folds: Folds
) -> tuple[float | None, Table]:
    """Try values from one that admits no term down to twice the noise of the `pilot` fit."""
    if not (splits := folds.split(dataset)):
        return None, {}
    search, loss = build_search(dataset), Loss.from_dataset(dataset, pilot.family)
    total = fit_unpenalized(dataset.x[:, :0], loss, search.layout.intercept).solution.deviance
    total = total if 0 < total < np.inf else pilot.deviance + dataset.observation_count
    noise = search.criteria.estimate_noise(pilot.deviance, pilot.working)
    lowest = np.clip(2 * noise, 1e-16 * total, total / 2)
    # Most values lie near the noise, where the choice is hardest.
    epsilons = lowest * (2 * total / lowest) ** (np.linspace(1, 0, _EPSILON_COUNT) ** 2)
    evaluate = partial(_evaluate_fold, dataset, pilot.family, build_search, epsilons)
    result = select_candidate(dataset, splits, evaluate, folds.workers, rule=search.criteria.select)
    table = {"epsilon": epsilons, "score": result.scores, "std_err": result.std_errs}
    return float(epsilons[result.selected]), table


def _evaluate_fold(
    dataset: Dataset, family: Family, build: SearchFactory, epsilons: Floats, split: Split, _: None
) -> tuple[Floats, None]:
    """Follow the path down `epsilons`, and update the working problem when the terms change."""
    train, test = dataset.select_train(split), dataset.select_test(split)
    search, result, keys, predictions = build(train), None, None, []
    working = build_initial_working_dataset(train, family)
    for epsilon in epsilons.tolist():
        search = search.with_criteria(epsilon=epsilon)
        result, intercept = search.draft_terms(working, result), search.layout.intercept
        if result.keys != keys:
            keys = result.keys
            equation = fit_equation(search.to_monomials(keys), working, intercept)
            if not family.is_least_squares:
                equation = maximize_likelihood(equation, train, family, intercept)[0]
                if corrected := correct_separation(equation, train, family, intercept):
                    equation = corrected[0]
                working = build_working_dataset(train, evaluate_equation(equation, train, family))
        predictions.append(equation.predict_rows(test.x))
    linear = np.array(predictions) + (0.0 if test.offset is None else test.offset)
    return score_fold(family, test.y, linear, test.total_weights), None
