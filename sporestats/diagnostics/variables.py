"""One joint test for each variable of a linear model: a number, a factor or a spline."""

from collections.abc import Collection, Mapping

import numpy as np
from scipy.special import chdtrc, ndtri

from sporestats.core.arrays import Floats
from sporestats.design import Design
from sporestats.diagnostics.inference import Tests, add_multiplicity
from sporestats.diagnostics.limits import RANK_TOLERANCE
from sporestats.diagnostics.multiplicity import VariableTests
from sporestats.diagnostics.regression import Regression


def compute_contrast_pvalues(regression: Regression, contrasts: Floats) -> tuple[Floats, Floats]:
    """Return the unadjusted p-value and the standard error of each column of `contrasts`."""
    figures = regression.compute_tests(contrasts)
    tests = Tests(*add_multiplicity(figures, np.full(contrasts.shape[1], False))[:, None])
    return tests.compute_pvalues(), tests.std_err[0]


def compute_joint_pvalue(regression: Regression, indices: Collection[int]) -> float:
    """Test that the estimable coefficients among `indices` are all zero, in any coding.

    The statistic is the classical F test's numerator, a weighted sum of chi-squares under unequal
    variance, with Box's (1954) approximation. Wald's statistic would invert a noisy sandwich.
    Each principal component of the sandwich enters by the normal score of its own t-test.
    """
    if not (indices := [j for j in indices if np.isfinite(regression.coefficients[j])]):
        return np.nan
    sizes = np.linalg.norm(influence := regression.influence[:, indices], axis=0)
    directions, singular, axes = np.linalg.svd(influence / sizes, full_matrices=False)
    is_used = singular > RANK_TOLERANCE
    rotation = np.linalg.eigh(regression.sandwich.compute_covariance(directions[:, is_used]))[1]
    contrasts = np.zeros((len(regression.coefficients), is_used.sum()))
    contrasts[indices] = (axes[is_used].T / singular[is_used] / sizes[:, None]) @ rotation
    pvalues, std_errs = compute_contrast_pvalues(regression, contrasts)
    shares = (std_errs / std_errs.max()) ** 2
    shares /= shares.sum()
    dof = 1 / (shares @ shares)
    return float(chdtrc(dof, dof * shares @ ndtri(pvalues / 2) ** 2))


def build_variable_tests(design: Design, pvalues: Mapping[str, float]) -> VariableTests:
    """Count every variable as a candidate, unless all of its columns are in `keep`."""
    layout, specification = design.layout, design.specification
    candidates = set(
        specification.get_variables(np.flatnonzero(~layout.kept[layout.term_of_column]))
    )
    count = sum(not np.isnan(pvalues.get(name, 1.0)) for name in candidates)
    names = sorted(pvalues, key=specification.variable_indices.__getitem__)
    multiplicity = np.array([count if name in candidates else 1 for name in names], dtype=float)
    return VariableTests(tuple(names), np.array([pvalues[name] for name in names]), multiplicity)


def infer_linear_variables(design: Design, regression: Regression, tests: Tests) -> VariableTests:
    """`regression` and its `tests` have the intercept, if any, and then every design column."""
    start, single = int(design.layout.intercept), tests.compute_pvalues(None)
    members = design.specification.group_by_variable(np.arange(len(single) - start))
    pvalues = {}
    for name, columns in members.items():
        indices = [start + j for j in columns]
        is_joint = len(indices) > 1
        pvalues[name] = (
            compute_joint_pvalue(regression, indices) if is_joint else single[indices[0]]
        )
    return build_variable_tests(design, pvalues)
