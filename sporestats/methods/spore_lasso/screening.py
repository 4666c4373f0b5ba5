"""SPORE-LASSO's first two steps: which columns to expand, and their expansion within a limit."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Ints, find_largest
from sporestats.core.criteria import compute_information_criterion
from sporestats.core.errors import LimitError
from sporestats.methods.spore_lasso.adaptive_lasso import AdaptiveLasso
from sporestats.methods.spore_lasso.expansion import count_terms, expand_factors
from sporestats.methods.spore_lasso.problem import PolynomialProblem
from sporestats.methods.spore_lasso.residual_screen import ResidualScreen
from sporestats.solvers.lasso.problem import LassoSpecification, Penalty, Problem, build_problem
from sporestats.solvers.polynomial.factors import IDENTITY

# Limit on the terms of one expansion, which bounds its memory.
MAX_TERMS = 20_000
# Limit on the terms of one round of an iterative screen, which keeps a round under a second.
_MAX_ROUND_TERMS = 3000
# Limit on those rounds: each admits several columns, and few fits improve after the third.
_MAX_ROUNDS = 5
# Limit: a degree at which fewer columns fit would let `MAX_TERMS` decide the model.
_MIN_COLUMNS = 5
# Limit on the columns along the linear lasso's path, far more than can be expanded.
_MAX_PATH_COLUMNS = 400
# Limit on the values of an iterative screen's widest expansion, which is seldom the best.
_MAX_WIDE_SCREEN_VALUES = 4e5
_ADVICE = "lower degree, use fewer transforms, or use SporeFoBa, which never holds all terms."


@dataclass(frozen=True, eq=False)
class ScreenResult:
    """The design `columns` that were admitted, and the adaptive lasso over their terms."""

    screen_alpha: float
    columns: Ints
    lasso: AdaptiveLasso
    is_truncated: bool


@dataclass(eq=False)
class Screen:
    """The linear lasso on one problem. If it `is_iterative`, residuals admit more columns."""

    problem: PolynomialProblem
    is_iterative: bool
    starts_small: bool
    solver: str = "auto"
    _lassos: dict[bytes, AdaptiveLasso] = field(default_factory=dict)
    _residual_screens: dict[bytes, ResidualScreen] = field(default_factory=dict)

    @property
    def _term_limit(self) -> int:
        return _MAX_ROUND_TERMS if self.starts_small else MAX_TERMS

    def check_size(self, screen_alpha: float | None) -> None:
        """Refuse a given penalty, or else a degree, that would pass `MAX_TERMS`."""
        factors = self.problem.factors
        if screen_alpha is None:
            columns, transform_counts = np.unique(factors.column, return_counts=True)
            powers = np.zeros(len(columns))
            powers[np.searchsorted(columns, factors.column)] = factors.max_count
            columns = columns[1:][find_largest((powers * transform_counts)[1:], _MIN_COLUMNS)]
            cause, advice = f"{len(columns)} columns alone", f"Please {_ADVICE}"
        else:
            columns = self._select_columns(screen_alpha)
            cause = f"the {len(columns)} columns that screen_alpha={screen_alpha:g} keeps"
            advice = f"Raise screen_alpha or leave it out, {_ADVICE}"
        if (count := self._count_terms(columns)) > MAX_TERMS:
            raise LimitError(
                f"At degree {factors.degree}, {cause} make {count:,.6g} terms, and the limit is "
                f"{MAX_TERMS:,}. {advice}"
            )

    def list_penalties(self) -> list[float]:
        """Return those that keep half, all, and twice the columns of the best linear fit."""
        linear, penalty, count = self._linear_problem, self._penalty, self.problem.count
        if not (largest := penalty.compute_max_alpha(linear.compute_null_gradient(penalty))):
            return [0.0]
        max_size = len(self.problem.kept) + min(int(count) // 2 + 1, _MAX_PATH_COLUMNS)
        alphas = 1.001 * largest * np.geomspace(1, 1e-6, 80)
        path = linear.solve_path(alphas, penalty, max_support=max_size)
        is_active = (path.coefficients != 0) & (penalty.factors[path.columns] > 0)
        sizes, column_count = is_active.sum(axis=1), int(np.isfinite(penalty.factors).sum())
        misfit = count * np.log(np.maximum(path.deviances, 1e-12 * linear.null_deviance))
        scores = compute_information_criterion("ebic", misfit, sizes, count, sizes, column_count)
        sizes = np.maximum.accumulate(sizes)
        best = sizes[scores[: np.searchsorted(sizes, max_size, side="right")].argmin()]
        # Each size is represented by the least penalty that gives it.
        ends = np.flatnonzero(np.diff(sizes, append=np.inf))

        def count_terms_at(index: int) -> float:
            return self._count_terms(path.columns[is_active[index]])

        def find_largest_size(limit: float) -> int:
            index = bisect_right(ends, limit, key=count_terms_at)
            return sizes[ends[max(index - 1, 0)]]

        wide_limit = _MAX_WIDE_SCREEN_VALUES / count if self.is_iterative else np.inf
        narrow = (min(best, find_largest_size(self._term_limit)) + 1) // 2
        wide = min(2 * best + 2, find_largest_size(min(self._term_limit, wide_limit)))
        indices = np.searchsorted(sizes[ends], [narrow, best, max(wide, narrow)], side="right")
        return path.alphas[ends[np.unique(np.maximum(indices - 1, 0))]].tolist()

    def expand_columns(self, screen_alpha: float) -> ScreenResult:
        """Past the limit on terms, the columns with the least coefficients enter only linearly."""
        problem, factors = self.problem, self.problem.factors
        selected = self._select_columns(screen_alpha)
        limit = max(self._count_terms(self._truncate(selected, self._term_limit)), _MAX_ROUND_TERMS)
        columns = np.append(selected, factors.column[problem.kept])
        expanded = self._truncate(columns, limit)
        is_truncated = len(expanded) < len(selected) and not self.is_iterative
        is_linear = np.isin(factors.column, columns) & (factors.transform == IDENTITY)
        lasso = self._build_lasso(expanded, problem.build_linear_terms(np.flatnonzero(is_linear)))
        for _ in range(_MAX_ROUNDS if self.is_iterative and lasso.matrix.total else 0):
            score, active = lasso.ebic_optimum
            # A column needs the correlation with the residual that the first needed with y.
            missed = self._find_missed(active, expanded, screen_alpha / lasso.matrix.total**0.5)
            if not len(missed):
                break
            used, proposed = self._get_columns(active), self._get_columns(missed)
            new = proposed[~np.isin(proposed, used)][: max(3, len(used) // 2)]
            # The strongest new columns come first, so that a full model cannot exclude them.
            expanded = self._truncate(np.concatenate([new[:2], used, new[2:]]), limit)
            retained = problem.build_linear_terms(problem.kept), active, missed
            wider = self._build_lasso(expanded, np.concatenate(retained))
            if wider.ebic_optimum[0] >= score - 1e-6:
                break
            lasso = wider
            columns = np.concatenate([columns, expanded, self._get_columns(lasso.ebic_optimum[1])])
        return ScreenResult(screen_alpha, np.unique(columns), lasso, is_truncated)

    def _find_missed(self, active: Ints, expanded: Ints, min_correlation: float) -> Ints:
        if len(expanded) == np.count_nonzero(np.isfinite(self._penalty.factors)):
            return active[:0]
        key = np.unique(active, axis=0).tobytes()
        screen = self._residual_screens.setdefault(key, ResidualScreen(self.problem, active))
        return screen.find_missed_terms(expanded, min(min_correlation, 1) ** 2)

    @cached_property
    def _linear_problem(self) -> Problem:
        return build_problem(self.problem.dataset, LassoSpecification(self.problem.intercept))

    @cached_property
    def _penalty(self) -> Penalty:
        """Copies are excluded, and slightly unequal factors break ties in any column order."""
        factors = self.problem.factors
        distinct = factors.column[factors.identity_indices]
        penalty_factors = np.full(self.problem.dataset.matrix.shape[1], np.inf)
        penalty_factors[distinct] = 1 + np.linspace(0, 1e-6, len(distinct))
        penalty_factors[factors.column[self.problem.kept]] = 0
        return Penalty(penalty_factors)

    def _select_columns(self, screen_alpha: float) -> Ints:
        """Return the penalised columns that the linear lasso keeps, largest coefficient first."""
        factors, alphas = self._penalty.factors, np.array([screen_alpha], dtype=float)
        columns = np.flatnonzero(np.isfinite(factors) & (factors > 0))
        if screen_alpha == 0 or not len(columns):
            return columns[np.argsort(factors[columns])]
        if self.solver == "cvxpy":
            from sporestats.solvers.lasso.cvxpy_problem import CvxpyLassoProblem

            dataset, specification = self.problem.dataset, self._linear_problem.specification
            path = CvxpyLassoProblem(dataset, specification, self._penalty).solve_path(alphas)
        else:
            path = self._linear_problem.solve_path(alphas, self._penalty)
        sizes = np.abs(path.coefficients[0]) * (factors[path.columns] > 0)
        return path.columns[find_largest(sizes, int(np.count_nonzero(sizes)))]

    def _build_lasso(self, columns: Ints, retained: Ints) -> AdaptiveLasso:
        """Return the lasso over every term of `columns`, and the `retained` terms."""
        indices = self._get_factors(columns)
        is_expanded = np.isin(retained, np.append(0, indices)).all(axis=1)
        retained = np.unique(retained[~is_expanded], axis=0)
        key = np.concatenate([indices, [-1], retained.ravel()]).tobytes()
        if key not in self._lassos:
            products = np.concatenate([expand_factors(self.problem.factors, indices), retained])
            products = products[np.argsort(np.count_nonzero(products, axis=1), kind="stable")]
            self._lassos[key] = AdaptiveLasso.from_products(self.problem, products)
        return self._lassos[key]

    def _get_factors(self, columns: Ints) -> Ints:
        return np.flatnonzero(np.isin(self.problem.factors.column, columns))

    def _get_columns(self, products: Ints) -> Ints:
        """Return them in order of first appearance."""
        columns = self.problem.factors.column[products[products > 0]]
        return np.array(list(dict.fromkeys(columns.tolist())), dtype=np.intp)

    def _count_terms(self, columns: Ints) -> float:
        return float(count_terms(self.problem.factors, self._get_factors(columns)).sum())

    def _truncate(self, columns: Ints, limit: float) -> Ints:
        """Return the longest prefix of `columns` whose expansion has at most `limit` terms."""
        if self._count_terms(columns) <= limit:
            return columns
        lengths = range(1, len(columns))
        return columns[: bisect_right(lengths, limit, key=lambda k: self._count_terms(columns[:k]))]
