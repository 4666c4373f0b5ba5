"""The problem of approximating the posterior mean by few terms, which both SPORE models solve."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Floats
from sporestats.core.equation import Equation
from sporestats.solvers.least_squares import solve_least_squares
from sporestats.solvers.polynomial.averaging import Average
from sporestats.solvers.polynomial.bases import Law
from sporestats.solvers.polynomial.factors import sort_monomials
from sporestats.solvers.posterior.chain import evaluate_linear
from sporestats.solvers.subset import compress_vectors

# Limit on the perturbed rows, which are several for each term of a long equation.
_PERTURBED_ROW_COUNT = 500
# Prior: a perturbation's size in standard deviations, near Silverman's bandwidth at small n.
_BANDWIDTH = 0.5
# Prior: a term is worth reading if it lowers the expected squared error by this share, and
# the residual sum of squares by this many noise variances.
_TERM_ERROR_SHARE, _MIN_TERM_GAIN = 0.0025, 0.5
# Prior: a term of five standard errors is reported, however small its share of the error.
STRONG_TERM_GAIN = 25.0
# Prior: weaker terms are all left out if together they gain less than this, and less than this
# share of the error. Effects come in all sizes, so a lone weak one is often noise.
_WEAK_TERMS_GAIN, _WEAK_TERMS_ERROR_SHARE = 12.0, 0.04


@dataclass(frozen=True, eq=False)
class Projection:
    """Minimise `count × log(expected error on new rows) + term_penalty × terms`.

    `vectors` has a row for the constant, for each of `average.candidates` and for the target, with
    the inner products of their weighted values. The target's last coordinate is what even the
    posterior mean gets wrong: the noise and the posterior variance.
    """

    average: Average
    vectors: Floats

    @classmethod
    def from_average(cls, average: Average) -> "Projection":
        """Put half of the weight on the training rows, and half on a smoothed bootstrap of them.

        A term that matches the posterior mean only at the training rows is then not taken for it.
        """
        dataset, chain, family = average.dataset, average.chain, average.chain.family
        sources = dataset.find_quantile_rows(average.fitted, _PERTURBED_ROW_COUNT)
        terms = average.candidates
        x = np.zeros((len(sources), dataset.matrix.shape[1]))
        x[:, terms.columns] = _perturb_rows(average, sources)
        targets = average.mean.predict_rows(x)
        weights, new_weights = (
            family.compute_working_weights(*[evaluate_linear(rows, family, linear).mean] * 2)
            * rows.total_weights
            for rows, linear in ((dataset, average.fitted), (dataset.select_rows(sources), targets))
        )
        new_weights = np.minimum(new_weights, weights[sources]) / dataset.row_counts[sources]
        draws, noise = chain.posterior.coefficients[::4], chain.posterior.noise.mean()
        variances = chain.predict_linear(x, draws).var(axis=0)
        # Some perturbed rows are unlike any real one, and the posterior says so by its variance.
        typical = noise + np.median(variances * new_weights)
        new_weights /= np.maximum(variances * new_weights / typical, 1)
        new_weights *= dataset.observation_count / len(sources)
        error = noise * dataset.effective_count + variances @ new_weights / 2

        def compress_rows(x: Floats, y: Floats, weights: Floats) -> Floats:
            def build_block(rows: slice) -> Floats:
                values = terms.build_basis(x[rows][:, terms.columns]) * terms.coefficients
                block = np.vstack([np.ones(len(values)), values.T, y[rows]])
                return block * np.sqrt(weights[rows] / 2)

            return compress_vectors(build_block, len(y), len(chain.terms))

        last = np.append(np.zeros(1 + len(chain.terms)), np.sqrt(error))
        blocks = (dataset.x, average.fitted, weights), (x, targets, new_weights)
        return cls(average, np.column_stack([*(compress_rows(*rows) for rows in blocks), last]))

    @cached_property
    def count(self) -> float:
        return self.average.dataset.effective_count

    @property
    def term_penalty(self) -> float:
        return float(np.clip(_TERM_ERROR_SHARE * self.count, _MIN_TERM_GAIN, STRONG_TERM_GAIN))

    @property
    def weak_terms_penalty(self) -> float:
        return min(_WEAK_TERMS_GAIN, _WEAK_TERMS_ERROR_SHARE * self.count)

    @property
    def has_signal(self) -> bool:
        """Whether there is positive evidence (Kass and Raftery) for any but the kept terms."""
        return self.average.chain.log_bayes_factor > 1

    @property
    def exact_deviance(self) -> float:
        """For an exact fit, a deviance far below the least that the posterior can resolve."""
        return 1e-6 * self.vectors[-1, -1] ** 2

    @property
    def form(self) -> str:
        return "raw terms" if isinstance(self.average.basis, Law) else "centred terms"

    def compute_misfit(self, rss: Floats | float) -> Floats:
        return self.count * np.log(rss / self.vectors[-1, -1] ** 2)

    def fit_terms(self, terms: Sequence[int]) -> Equation:
        values = self.vectors[[0, *(1 + term for term in terms)]].T
        values[:, 0] *= self.average.basis.layout.intercept
        slopes = solve_least_squares(values, self.vectors[-1], np.ones(len(values)), False)[1]
        return self.build_equation(terms, slopes)

    def build_equation(self, terms: Iterable[int], coefficients: Floats) -> Equation:
        """Return the equation with that intercept and those slopes on `vectors`, in print order."""
        candidates, indices = self.average.candidates, list(terms)
        level, slopes = coefficients[0], coefficients[1:] * candidates.coefficients[indices]
        monomials = [candidates.monomials[j] for j in indices]
        order = list(map(monomials.index, sort_monomials(monomials)))
        ordered = tuple(monomials[j] for j in order)
        bounds = self.average.clipping.compute_term_bounds(ordered, self.average.dataset.x)
        return Equation(float(level), ordered, slopes[order], candidates.bounds, bounds)


def _perturb_rows(average: Average, sources: np.ndarray) -> Floats:
    """Add the difference of two random rows, which keeps the covariance; redraw some levels."""
    layout, columns = average.basis.layout, average.candidates.columns
    values = average.dataset.matrix.extract_dense_columns(columns)
    rows, low, high = values[sources], values.min(axis=0), values.max(axis=0)
    rng, centre = np.random.default_rng(0), rows.mean(axis=0)
    first, second = rng.permutation(rows), rng.permutation(rows)
    moved = rows - centre + _BANDWIDTH * (first - second) / np.sqrt(2)
    moved = np.clip(centre + moved / np.hypot(1, _BANDWIDTH), low, high)
    names = np.array(layout.term_names, dtype=str)[layout.term_of_column[columns]]
    terms = np.unique(names, return_inverse=True)[1]
    is_redrawn = rng.random((len(columns), len(rows)))[terms].T < _BANDWIDTH**2 / 2
    is_flag = ((values == low) | (values == high)).all(axis=0)
    return np.where(is_flag, np.where(is_redrawn, first, rows), moved)
