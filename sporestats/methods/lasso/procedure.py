"""The lasso's procedure: select alpha, solve for it, and relax or refit if requested."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sporestats.core.arrays import Floats, compute_weighted_median
from sporestats.core.criteria import CV_RULES, RULE_NAMES
from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Family
from sporestats.core.folds import Folds
from sporestats.core.layout import Layout
from sporestats.core.procedure import CoefficientPath, Fit
from sporestats.methods.lasso.objective import Instance, Objective
from sporestats.methods.lasso.refit import build_equation
from sporestats.methods.lasso.relaxation import (
    restrict_to_support,
    select_reference,
    select_short_support,
)
from sporestats.methods.lasso.tuning import PathSearch, build_grid
from sporestats.solvers.dependence import model_dependence, stratify_by_fixed_effects
from sporestats.solvers.irls import fit_with_nuisance
from sporestats.solvers.lasso.limits import FINAL_TOLERANCE, SEARCH_TOLERANCE
from sporestats.solvers.lasso.path import LassoPath

# Tolerance on nuisance parameters while tuning, too small a change to affect the selection.
_NUISANCE_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class LassoProcedure:
    layout: Layout
    objective: Objective
    folds: Folds
    alpha: float | None = None
    select: str = "cv1se"
    refit: bool = False
    use_cvxpy: bool = False
    relaxed_alpha: float | None = None

    def __call__(self, dataset: Dataset) -> Fit:
        family = self.objective.specification.family
        if self.alpha is not None:
            return self._fit_given_alpha(dataset, self.alpha)
        # Folds use no design effect, and need no inferred groups if groups or folds are given.
        uses_folds = self.select in (*CV_RULES, "relaxed") and dataset.cluster_count > 1
        if not uses_folds or (dataset.groups is None and dataset.fold_roles is None):
            dataset = model_dependence(dataset, self.layout, family)
        else:
            dataset = stratify_by_fixed_effects(dataset, self.layout)
        splits = self.folds.split(dataset) if uses_folds else []
        # Rows that cannot be split get EBIC in place of cross-validation.
        rule = self.select if splits or self.select in ("aic", "bic") else "ebic"
        if family.has_nuisance_parameters:
            return self._tune_with_nuisance(dataset, splits, rule)
        return self._tune_alpha(dataset, splits, rule, family)

    def _tune_with_nuisance(self, dataset: Dataset, splits: list[Split], rule: str) -> Fit:
        def predict_mean(fit: Fit) -> Floats:
            """Shrink slightly, since a residual scale near zero makes the path non-smooth."""
            mean = fit.predict(dataset)
            return mean + _NUISANCE_TOLERANCE * (compute_weighted_median(mean, counts) - mean)

        family, counts = self.objective.specification.family, dataset.row_counts.astype(float)
        tune = partial(self._tune_alpha, dataset, splits, rule)
        tuned, status = fit_with_nuisance(dataset, family, tune, predict_mean, _NUISANCE_TOLERANCE)
        alpha, relaxed_alpha = tuned.penalties["alpha"], tuned.penalties.get("relaxed_alpha")
        if (path := tuned.path) and relaxed_alpha:
            # The terms that alpha selects depend on the final nuisance parameters.
            instance = self.objective.solve_with_nuisance(dataset, relaxed_alpha)[0]
            solutions = instance.solve_path(path.axis[path.axis >= relaxed_alpha])
            alpha = select_short_support(instance, solutions, min(tuned.tuning["score"]))
            path = replace(path, chosen=alpha)
        fit = replace(self, relaxed_alpha=relaxed_alpha)._fit_given_alpha(dataset, alpha)
        facts = {**fit.facts, "Chosen by": tuned.facts["Chosen by"]}
        status = fit.status & tuned.status & status
        return replace(fit, status=status, facts=facts, tuning=tuned.tuning, path=path)

    def _tune_alpha(self, dataset: Dataset, splits: list[Split], rule: str, family: Family) -> Fit:
        instance = Instance(self.objective, dataset, family)
        problem, penalty = instance.problem, instance.penalty
        if not len(grid := build_grid(instance)):
            # No penalised term can help, and this alpha is large enough to exclude them all.
            max_alpha = penalty.compute_max_alpha(problem.empty_gradient)
            alpha = max(max_alpha, problem.null_deviance**0.5)
            alpha = (alpha or 1.0) * penalty.is_penalized.any()
            return self._build_fit(instance, float(alpha), "nothing to choose", None)
        search = PathSearch(instance, grid)
        if splits:
            search.select_by_folds(splits, self.folds.workers, "cv" if rule == "cv" else "cv1se")
        else:
            search.select_by_criterion(rule)
        procedure, path, alpha = self, search.path, float(search.path.alphas[search.index])
        if rule == "relaxed":
            reference = path[: select_reference(search) + 1]
            procedure = replace(self, relaxed_alpha=float(reference.alphas[-1]))
            alpha = select_short_support(instance, reference, search.table["score"].min())
        fit = procedure._build_fit(instance, alpha, RULE_NAMES[rule], path)
        sizes = np.count_nonzero(path.slopes, axis=1)
        return replace(fit, tuning={"alpha": path.alphas, **search.table, "n_terms": sizes})

    def _fit_given_alpha(self, dataset: Dataset, alpha: float) -> Fit:
        objective = self.objective if alpha else replace(self.objective, l1_weight=1.0)
        family, path = objective.specification.family, None
        if family.has_nuisance_parameters:
            instance, solution = objective.solve_with_nuisance(dataset, self.relaxed_alpha or alpha)
            return replace(self._build_fit(instance, alpha, "given", solution), path=None)
        instance = Instance(objective, dataset, family)
        if objective.constraints is None and len(grid := build_grid(instance)[::4]):
            # A coarse path is a warm start, and can be plotted.
            alphas = np.append(grid[grid > alpha], [alpha] * (alpha > 0))
            path = instance.solve_path(alphas, tolerance=SEARCH_TOLERANCE, certify=False)
        return self._build_fit(instance, alpha, "given", path)

    def _solve_alpha(self, instance: Instance, alpha: float, path: LassoPath | None) -> LassoPath:
        alphas = np.array([alpha])
        if self.use_cvxpy:
            return instance.build_cvxpy_problem().solve_path(alphas)
        start = path and path[: np.count_nonzero(path.alphas >= alpha)]
        return instance.solve_path(alphas, start=start or None, tolerance=FINAL_TOLERANCE)

    def _build_fit(
        self, instance: Instance, alpha: float, rule_name: str, path: LassoPath | None
    ) -> Fit:
        solution = selection = self._solve_alpha(instance, alpha, path)
        penalties = {"alpha": alpha, "L1_wt": self.objective.l1_weight}
        if self.relaxed_alpha is not None:
            penalties["relaxed_alpha"] = self.relaxed_alpha
            instance = restrict_to_support(instance, selection)
            solution = self._solve_alpha(instance, self.relaxed_alpha, selection)
        equation, status, notes = build_equation(instance, solution, self.refit, self.use_cvxpy)
        df = len(equation.monomials)
        return Fit(
            equation,
            instance.family,
            float(df if self.refit else instance.compute_degrees_of_freedom(solution)[0]),
            status=selection.status & solution.status & status & (path or solution).status,
            objective=float(solution.objectives[0]),
            optimality=float(solution.gaps[0]),
            penalties=penalties | ({"refit": True} if self.refit else {}),
            facts=self._build_facts(rule_name, alpha, solution.gaps[0]),
            notes=notes,
            path=None if path is None else self._label_path(path, instance, alpha),
        )

    def _build_facts(self, rule_name: str, alpha: float, gap: float) -> dict[str, str]:
        facts = {"Chosen by": rule_name}
        facts["Alpha (adaptive)" if self.objective.adaptive else "Alpha"] = f"{alpha:.3g}"
        if self.relaxed_alpha is not None:
            facts["Relaxed alpha"] = f"{self.relaxed_alpha:.3g}"
        if self.objective.l1_weight < 1:
            facts["L1 weight"] = f"{self.objective.l1_weight:g}"
        if self.refit:
            facts["Coefficients"] = "refitted"
        if self.objective.constraints is not None:
            facts["Constraints"] = str(len(self.objective.constraints.items))
        return facts | {"Duality gap": f"{gap:.0e}" if gap else "0"}

    def _label_path(self, path: LassoPath, instance: Instance, alpha: float) -> CoefficientPath:
        """Standardise by column, since a block's orthonormal coordinates have no labels."""
        columns = path.columns[is_used := path.slopes.any(axis=0)]
        labels = [self.layout.column_names[j] for j in columns.tolist()]
        coefficients = path.slopes[:, is_used] / instance.problem.scaling.multipliers[columns]
        return CoefficientPath("alpha", path.alphas, labels, coefficients, alpha)
