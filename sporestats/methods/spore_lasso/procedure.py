"""SPORE-LASSO's procedure: screen, expand and select, with both penalties chosen together."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sporestats.core.arrays import Floats, iterate_row_blocks
from sporestats.core.blas import limit_blas_threads
from sporestats.core.criteria import CV_RULES, RULE_NAMES
from sporestats.core.dataset import Dataset, Split
from sporestats.core.families import Family
from sporestats.core.folds import Folds
from sporestats.core.layout import Layout
from sporestats.core.procedure import CoefficientPath, Fit
from sporestats.core.terms import format_label
from sporestats.methods.spore_lasso.adaptive_lasso import AdaptiveLasso
from sporestats.methods.spore_lasso.problem import PolynomialProblem
from sporestats.methods.spore_lasso.projection import project_by_lasso
from sporestats.methods.spore_lasso.screening import MAX_TERMS, Screen, ScreenResult
from sporestats.methods.spore_lasso.solution import (
    Solution,
    solve_by_scoring,
    solve_least_squares_lasso,
)
from sporestats.solvers.dependence import model_dependence
from sporestats.solvers.irls import (
    build_initial_working_dataset,
    fit_with_nuisance,
)
from sporestats.solvers.polynomial.averaging import average_polynomials
from sporestats.solvers.polynomial.factors import Factors, TermOptions
from sporestats.solvers.polynomial.projection import Projection
from sporestats.solvers.polynomial.recalibration import recalibrate_fit
from sporestats.solvers.reweighting import (
    Reweighting,
    Selection,
    SelectionFit,
    evaluate_equation,
    fit_selection,
)
from sporestats.solvers.tuning import score_fold, select_candidate

CRITERIA = "evidence", "ebic", "bic", "aic", "cv", "cv1se"
# Tolerance on the standard deviation of the log change in working weights. Below it, a round
# reuses the last screen, since the same columns would pass.
_WEIGHT_CHANGE_TOLERANCE = 0.25
_TRUNCATION_NOTE = (
    f"The screen kept more columns than fit in the limit of {MAX_TERMS:,} terms, so the weakest "
    'could enter only linearly. screen="auto" expands a few columns at a time.'
)


@dataclass(frozen=True, eq=False)
class _Candidates:
    """Pairs of penalties on one working problem: `table`'s row i is in `screens[owners[i]]`."""

    screens: list[ScreenResult]
    owners: np.ndarray
    table: dict[str, Any]
    selected: int

    @property
    def screen(self) -> ScreenResult:
        return self.screens[self.owners[self.selected]]

    @property
    def alpha(self) -> float:
        return float(self.table["alpha"][self.selected])

    def are_valid_for(self, working: Dataset) -> bool:
        """Whether reweighting has changed the problem too little to screen again."""
        screened = self.screen.lasso.problem.dataset
        if not (working.matrix is screened.matrix or np.array_equal(working.x, screened.x)):
            return False
        changes = np.log(working.normalized_weights / screened.normalized_weights)
        variance = np.cov(changes, fweights=working.row_counts, ddof=0)
        return bool(variance < _WEIGHT_CHANGE_TOLERANCE**2)


@dataclass(frozen=True)
class SporeLassoProcedure:
    """A dataset of `full_count` observations is refused if it passes the limit on terms.

    A smaller one is a diagnostic's fold or half, and is fitted on its strongest columns.
    """

    layout: Layout
    term_options: TermOptions
    families: tuple[Family, ...]
    screen: str = "auto"
    screen_alpha: float | None = None
    alpha: float | None = None
    select: str = "ebic"
    solver: str = "auto"
    folds: Folds = Folds()
    full_count: int = 0

    def __call__(self, dataset: Dataset) -> Fit:
        with limit_blas_threads():
            return self._fit(model_dependence(dataset, self.layout, self.families[0]))

    def _fit(self, dataset: Dataset) -> Fit:
        factors = Factors.from_dataset(dataset, self.layout, self.term_options)
        problem = PolynomialProblem.from_dataset(dataset, factors, self.layout)
        if self.select == "evidence":
            return self._fit_posterior(problem)
        pilot = Reweighting(self.families, self.layout.intercept, partial(self._select, problem))
        fit, rule = pilot.fit(dataset), self._criterion
        if not fit.family.has_scale and self.alpha is None:
            fit = self._shorten(fit, dataset)
        candidates: _Candidates = fit.selection.state
        is_given = self.screen_alpha is not None and self.alpha is not None
        if self.select in CV_RULES and not is_given:
            inliers = replace(problem, dataset=fit.select_inliers(dataset))
            if splits := self.folds.split(inliers.dataset):
                candidates, rule = self._cross_validate(inliers, fit, splits), self.select
        solution = self._solve(problem, fit, candidates)
        screen, equation = candidates.screen, solution.equation
        notes = [_TRUNCATION_NOTE] * screen.is_truncated
        return Fit(
            equation,
            solution.family,
            df=len(equation.monomials),
            status=solution.status,
            objective=solution.objective,
            optimality=solution.gap,
            penalties={"screen_alpha": screen.screen_alpha, "alpha": candidates.alpha},
            facts={"Chosen by": "given penalties" if is_given else RULE_NAMES[rule]},
            notes=notes,
            tuning={} if is_given else candidates.table,
            path=self._build_path(screen.lasso, candidates.alpha),
            screened=np.union1d(screen.columns, equation.columns).tolist(),
            outliers=np.flatnonzero(fit.outliers).tolist(),
        )

    def _fit_posterior(self, problem: PolynomialProblem) -> Fit:
        """The pilot has one screen, since the sampler admits whatever that screen misses."""
        dataset, screen_alpha = problem.dataset, self.screen_alpha
        if screen_alpha is None:
            working = build_initial_working_dataset(dataset, self.families[0])
            penalties = self._build_screen(problem.with_working(working)).list_penalties()
            screen_alpha = penalties[len(penalties) // 2]
        options = replace(self, screen_alpha=screen_alpha, alpha=None, solver="auto")
        select = partial(options._select, problem)
        pilot = Reweighting(self.families, self.layout.intercept, select).fit(dataset)
        average = average_polynomials(dataset, self.layout, problem.factors, pilot)
        fit = project_by_lasso(Projection.from_average(average), self.alpha, self.solver)
        screened = np.union1d(pilot.selection.state.screen.columns, fit.predictor.columns).tolist()
        fit = replace(
            fit, penalties={"screen_alpha": screen_alpha, **fit.penalties}, screened=screened
        )
        return recalibrate_fit(fit, average, dataset, pilot)

    @property
    def _criterion(self) -> str:
        """For any other rule, EBIC chooses the link, the outliers and the candidates."""
        return self.select if self.select in ("aic", "bic") else "ebic"

    @property
    def _fixed_screen_alpha(self) -> float | None:
        """A `screen_alpha` whose columns must all be expanded, which a pilot's need not be."""
        return None if self.select == "evidence" else self.screen_alpha

    def _select(
        self, problem: PolynomialProblem, working: Dataset, previous: Selection | None
    ) -> Selection:
        if previous is not None and previous.state.are_valid_for(working):
            candidates = previous.state
            lasso = candidates.screen.lasso.with_problem(problem.with_working(working))
        else:
            screen = self._build_screen(problem.with_working(working), self.solver)
            if problem.dataset.observation_count >= self.full_count:
                screen.check_size(self._fixed_screen_alpha)
            candidates = self._score_candidates(screen)
            lasso = candidates.screen.lasso
        return self._build_selection(candidates, lasso)

    def _build_selection(self, candidates: _Candidates, lasso: AdaptiveLasso) -> Selection:
        path = lasso.solve(np.array([candidates.alpha]))
        penalty = float(lasso.compute_size_penalties(path, self._criterion)[0])
        return Selection(lasso.build_equation(path.coefficients[0]), penalty, candidates)

    def _shorten(self, fit: SelectionFit, dataset: Dataset) -> SelectionFit:
        """Score the earlier models on the selected path by their own likelihood.

        The working problem overstates what later terms add once classes are nearly separated.
        """
        candidates: _Candidates = fit.selection.state
        inliers, fits = fit.select_inliers(dataset), []
        rows = np.flatnonzero(candidates.owners == candidates.owners[candidates.selected])
        rows = rows[rows <= candidates.selected]
        lasso = candidates.screen.lasso
        for row in rows[np.diff(candidates.table["terms"][rows], append=-1) != 0].tolist():
            selection = self._build_selection(replace(candidates, selected=row), lasso)
            fits.append(fit_selection(selection, inliers, fit.family, self.layout.intercept))
        return replace(min(fits, key=lambda each: each.score), outliers=fit.outliers)

    def _build_screen(self, problem: PolynomialProblem, solver: str = "auto") -> Screen:
        is_iterative = self.screen == "auto"
        return Screen(
            problem, is_iterative, is_iterative and self._fixed_screen_alpha is None, solver
        )

    def _score_candidates(self, screen: Screen) -> _Candidates:
        tried = screen.list_penalties() if self.screen_alpha is None else [self.screen_alpha]
        screens = [screen.expand_columns(screen_alpha) for screen_alpha in tried]
        given = None if self.alpha is None else np.array([self.alpha], dtype=float)
        paths = [s.lasso.path if given is None else s.lasso.solve(given) for s in screens]
        owners = np.repeat(np.arange(len(screens)), [len(path.alphas) for path in paths])
        pairs = zip(screens, paths, strict=True)
        scores = np.concatenate([s.lasso.compute_scores(p, self._criterion) for s, p in pairs])
        table = {
            "screen_alpha": np.array([s.screen_alpha for s in screens])[owners],
            "alpha": np.concatenate([path.alphas for path in paths]),
            "screened": np.array([len(s.columns) for s in screens])[owners],
            "terms": np.concatenate([np.count_nonzero(p.coefficients, axis=1) for p in paths]),
            "score": scores,
        }
        # Two screens can reach one fit, whose scores then differ only by rounding error.
        return _Candidates(screens, owners, table, int(np.argmax(scores <= scores.min() + 1e-6)))

    def _cross_validate(
        self, problem: PolynomialProblem, fit: SelectionFit, splits: list[Split]
    ) -> _Candidates:
        candidates: _Candidates = fit.selection.state
        table, owners = candidates.table, candidates.owners
        grid = [
            (s.screen_alpha, table["alpha"][owners == j]) for j, s in enumerate(candidates.screens)
        ]
        result = select_candidate(
            problem.dataset,
            splits,
            partial(self._evaluate_fold, problem, fit.family, grid),
            self.folds.workers,
            rule=self.select,
            complexity=np.where(np.isfinite(table["score"]), table["terms"], np.inf),
        )
        table = table | {"score": result.scores, "std_err": result.std_errs}
        return replace(candidates, table=table, selected=result.selected)

    def _evaluate_fold(
        self,
        problem: PolynomialProblem,
        family: Family,
        grid: list[tuple[float, Floats]],
        split: Split,
        state: None,
    ) -> tuple[Floats, None]:
        """Score each pair of penalties, with the weights, the screen and the ridge fitted anew."""
        train, test = problem.dataset.select_train(split), problem.dataset.select_test(split)
        problem = replace(problem, dataset=train)
        if family.is_least_squares:
            working = build_initial_working_dataset(train, family)
        else:
            pilot = replace(self, full_count=train.observation_count + 1, solver="auto")
            select = partial(pilot._select, problem)
            options = Reweighting([family], problem.intercept, select, exclude_outliers=False)
            working = options.fit(train).working
        screen, losses = self._build_screen(problem.with_working(working)), []
        bounds = family.compute_linear_bounds(train.y)
        for screen_alpha, alphas in grid:
            lasso = screen.expand_columns(screen_alpha).lasso
            path, blocks = lasso.solve(alphas), iterate_row_blocks(len(test), len(lasso.products))
            linear = np.hstack([lasso.predict_path(path, test.x[block]) for block in blocks])
            linear = np.clip(linear, *bounds)
            linear += 0 if test.offset is None else test.offset
            losses.append(score_fold(family, test.y, linear, test.total_weights))
        return np.concatenate(losses), None

    def _solve(
        self, problem: PolynomialProblem, fit: SelectionFit, candidates: _Candidates
    ) -> Solution:
        """Links and terms were compared by unpenalised refits without the outliers."""
        lasso, alpha, dataset = candidates.screen.lasso, candidates.alpha, problem.dataset
        if fit.family.is_least_squares and not fit.outliers.any():
            return solve_least_squares_lasso(lasso, alpha, fit.family, self.solver)
        starts = [fit.selection.equation, fit.refit_all_rows(dataset, problem.intercept).equation]
        if candidates is not fit.selection.state:
            starts.insert(0, solve_least_squares_lasso(lasso, alpha, fit.family).equation)
        solution, status = fit_with_nuisance(
            dataset,
            fit.family,
            partial(solve_by_scoring, lasso, alpha, problem, starts, self.solver),
            lambda found: evaluate_equation(found.equation, dataset, found.family).mean,
        )
        return solution._replace(status=solution.status & status)

    def _build_path(self, lasso: AdaptiveLasso, alpha: float) -> CoefficientPath:
        path = lasso.solve(np.union1d(lasso.path.alphas, [alpha])[::-1])
        terms = np.flatnonzero(path.coefficients.any(axis=0))
        labels = [format_label(lasso.monomials[j], self.layout.column_names) for j in terms]
        return CoefficientPath("alpha", path.alphas, labels, path.coefficients[:, terms], alpha)
