"""SPORE-LASSO's default last step: an adaptive lasso whose pilot estimate is the posterior mean.

The posterior mean gives both the weights and, as in the preconditioned lasso (Paul, Bair, Hastie
and Tibshirani, 2008), the response.
"""

import numpy as np

from sporestats.core.criteria import RULE_NAMES
from sporestats.core.dataset import Dataset
from sporestats.core.procedure import CoefficientPath, Fit
from sporestats.core.terms import format_label
from sporestats.solvers.lasso.problem import LassoSpecification, Penalty, build_problem
from sporestats.solvers.polynomial.projection import STRONG_TERM_GAIN, Projection

# Limit on the penalties in a path, which spans all that the noise can resolve.
_ALPHA_COUNT = 60


def project_by_lasso(projection: Projection, alpha: float | None, solver: str) -> Fit:
    average, (constant, *_) = projection.average, projection.vectors
    intercept, kept_count = average.basis.layout.intercept, len(average.basis.kept)
    means = projection.vectors[1:] @ constant / (constant @ constant) * intercept
    # On this scale, a mean over the coordinates is a weighted mean over the rows.
    scale = np.sqrt(len(constant) / (constant @ constant))
    centered = (projection.vectors[1:] - np.outer(means, constant)) * scale
    spreads = np.sqrt(np.mean(centered[:-1] ** 2, axis=1))
    with np.errstate(divide="ignore"):
        factors = 1 / np.abs(
            average.chain.posterior.mean[1:] * spreads * average.chain.probabilities
        )
    factors[:kept_count] = 0
    spreads[spreads == 0] = 1
    # Without any term, one excluded column stands in for them.
    values = np.vstack([centered[:-1] / spreads[:, None], 0 * constant]).T
    dataset, penalty = (
        Dataset.from_arrays(values, centered[-1]),
        Penalty(np.append(factors, np.inf)),
    )
    specification = LassoSpecification(intercept=False, standardize=False)
    problem = build_problem(dataset, specification)

    largest = 1.001 * penalty.compute_max_alpha(problem.compute_null_gradient(penalty))
    noise = centered[-1, -1] ** 2 / len(constant) / projection.count
    smallest = projection.term_penalty * noise / 10
    alphas = np.geomspace(largest, smallest, _ALPHA_COUNT) if smallest < largest else [largest]
    path = problem.solve_path(np.array(alphas), penalty)
    squares = path.coefficients[:, path.columns >= kept_count] ** 2 / noise
    term_counts = np.count_nonzero(squares, axis=1)
    has_weak_term = ((squares > 0) & (squares < STRONG_TERM_GAIN)).any(axis=1)
    rss = np.maximum(path.deviances * len(constant), centered[-1, -1] ** 2) / scale**2
    scores = projection.compute_misfit(rss) + projection.term_penalty * term_counts
    scores += projection.weak_terms_penalty * has_weak_term
    tuning = {"alpha": path.alphas, "terms": term_counts, "score": scores}
    is_given = alpha is not None
    if alpha is None:
        alpha = float(path.alphas[scores.argmin() * projection.has_signal])
    if solver == "cvxpy":
        from sporestats.solvers.lasso.cvxpy_problem import CvxpyLassoProblem

        solution = CvxpyLassoProblem(dataset, specification, penalty).solve_path(np.array([alpha]))
    else:
        solution = problem.solve_path(np.array([alpha]), penalty)
    is_used = solution.slopes[0] != 0
    terms = solution.columns[is_used]
    slopes = solution.slopes[0, is_used] / spreads[terms]
    equation = projection.build_equation(
        terms, np.append(means[-1] - slopes @ means[terms], slopes)
    )
    names, monomials = average.basis.layout.column_names, average.candidates.monomials
    shown = path.coefficients.any(axis=0)
    labels = [format_label(monomials[j], names) for j in path.columns[shown]]
    return Fit(
        equation,
        average.chain.family,
        df=len(terms),
        status=solution.status,
        objective=float(solution.objectives[0]),
        optimality=float(solution.gaps[0]),
        penalties={"alpha": alpha, "select": "evidence"},
        facts={
            "Chosen by": "given alpha" if is_given else RULE_NAMES["evidence"],
            "Form": projection.form,
        },
        tuning=tuning,
        path=CoefficientPath("alpha", path.alphas, labels, path.coefficients[:, shown], alpha),
    )
