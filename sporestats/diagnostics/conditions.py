"""Theorem 3.1 of Huang et al.: when a linear lasso finds the variables of a nonlinear truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from sporestats.core.arrays import Floats, Ints
from sporestats.core.errors import SporestatsError, check_number, format_list
from sporestats.core.families import Gaussian
from sporestats.core.tables import Summary, Table, format_number
from sporestats.design import Design, DesignRequest, build_design_from_arrays
from sporestats.design.tables import generate_names
from sporestats.diagnostics.limits import RANK_TOLERANCE

_STATEMENTS = (
    "1. Columns can be scaled",
    "2. Smallest eigenvalue",
    "3. Weakest linear signal",
    "4. Leakage",
    "5. Irrepresentability",
)
_FAILURES = (
    "{} is constant",
    "{} is a linear function of the other true variables",
    "{} has no linear trend, so a linear lasso cannot see it",
    "{} picks up too much of what a straight line leaves unexplained",
    "{} is too nearly a combination of the true variables",
)


@dataclass(frozen=True)
class RecoveryConditions:
    """The five conditions under which a linear lasso selects exactly a given support.

    They are sufficient, not necessary. All sizes are for centred columns of unit variance.

    Attributes
    ----------
    min_eigenvalue : float
        c, the smallest eigenvalue of ``X_S'X_S / n``.
    min_signal : float
        a, the smallest absolute coefficient of the mean's regression on ``X_S``.
    leakage : float
        The largest covariance of another column with what that regression leaves.
    irrepresentable : float
        1 - η, the largest absolute row sum of ``X_Sᶜ'X_S (X_S'X_S)⁻¹``.
    conditions : tuple of five bool
    culprits : tuple of five str or None
        The variable that comes nearest to breaking each condition, or breaks it.
    """

    min_eigenvalue: float
    min_signal: float
    leakage: float
    irrepresentable: float
    conditions: tuple[bool, ...]
    culprits: tuple[str | None, ...]
    nobs: int
    n_columns: int
    support: tuple[str, ...]
    sigma: float | None
    estimated: bool

    @property
    def holds(self) -> bool:
        return all(self.conditions)

    @property
    def alpha_range(self) -> tuple[float, float]:
        """The penalties for which the proof works; both NaN when there are none."""
        if all(self.conditions[:3]) and self.conditions[4]:
            low = 2 * self.leakage / (1 - self.irrepresentable)
            high = self.min_signal * self.min_eigenvalue / len(self.support) ** 0.5
            if low < high:
                return low, high
        return np.nan, np.nan

    def probability(self, alpha: float) -> float:
        """A lower bound on the chance that the lasso at `alpha` selects exactly the support."""
        check_number("alpha", alpha)
        if self.sigma is None:
            raise SporestatsError("The probability needs the noise level: pass sigma.")
        low, high = self.alpha_range
        if not low < alpha < high:
            return 0.0
        if self.sigma == 0:
            return 1.0
        s, c, rate = len(self.support), self.min_eigenvalue, self.nobs / (2 * self.sigma**2)
        t = alpha * (1 - self.irrepresentable) / 2 - self.leakage
        u = self.min_signal - s**0.5 * alpha / c
        failure = 2 * (self.n_columns - s) * np.exp(-rate * t**2) + 2 * s * np.exp(-rate * c * u**2)
        return max(0.0, float(1 - failure))

    @property
    def verdict(self) -> str:
        if self.holds:
            return "All five hold: with enough rows, a linear lasso selects exactly this support."
        failed = [k for k, holds in enumerate(self.conditions) if not holds]
        # A failure of 1, 2, 3 or 5 leaves no room for any leakage, so 4 then says nothing new.
        reasons = [_FAILURES[k].format(self.culprits[k]) for k in failed if k != 3 or failed == [3]]
        return f"Recovery is not guaranteed: {'; '.join(reasons[: 1 if failed[0] < 2 else 2])}."

    def summary(self) -> Summary:
        s, (low, high) = len(self.support), self.alpha_range
        facts = {"No. Observations": str(self.nobs), "Support": f"{s} of {self.n_columns}"}
        if low < high:
            facts["Penalty range"] = f"{format_number(low)} to {format_number(high)}"
            if self.sigma is not None:
                best = max(np.linspace(low, high, 200), key=self.probability)
                facts["Best bound"] = f"{self.probability(best):.3f} at {format_number(best)}"
        limit = _compute_max_leakage(self.irrepresentable, self.min_signal, self.min_eigenvalue, s)
        sizes = np.nan, self.min_eigenvalue, self.min_signal, self.leakage, self.irrepresentable
        requirements = "", "> 0", "> 0", f"< {format_number(limit)}" * bool(limit == limit), "< 1"
        rows = [
            [statement, format_number(size), requirement, "yes" if holds else "no", culprit or ""]
            for statement, size, requirement, holds, culprit in zip(
                _STATEMENTS, sizes, requirements, self.conditions, self.culprits, strict=True
            )
        ]
        table = Table(rows, ["Condition", "Size", "Needs", "Holds", "Worst variable"], "lrrrl")
        notes = [
            "The conditions are sufficient, not necessary: they often fail on data where "
            "selection works. The first three hold almost by definition, so read their sizes."
        ]
        if self.estimated:
            notes.append("Leakage is estimated from the response, so it includes the noise.")
        title = "Conditions for Support Recovery by a Linear Lasso"
        return Summary(title, [Table.from_facts(facts), table], self.verdict, notes)


def _compute_max_leakage(irrepresentable: float, signal: float, eigenvalue: float, s: int) -> float:
    return max(1 - irrepresentable, 0) * signal * eigenvalue / (2 * (s + 1) ** 0.5)


def recovery_conditions(
    X: Any,
    support: Sequence[str | int],
    mean: Any,
    sigma: float | None = None,
    intercept: bool = True,
) -> RecoveryConditions:
    """Whether a linear lasso must find `support` when the response has a known `mean`.

    Parameters
    ----------
    X : array_like or DataFrame
    support : sequence of str or int
        The true columns, by name or by position from 0.
    mean : array_like
        The response without its noise. It may be any function of the true columns.
    sigma : float, optional
        The noise's standard deviation, which only `probability` needs.
    intercept : bool
        Whether the lasso has one, in which case the columns and the mean are centred.

    Examples
    --------
    >>> import numpy as np, sporestats as ss
    >>> X = np.random.default_rng(0).uniform(size=(2000, 5))
    >>> ss.recovery_conditions(X, [0, 1], X[:, 0] ** 2 + X[:, 1]).holds
    True
    """
    if sigma is not None:
        check_number("sigma", sigma)
    request = DesignRequest(Gaussian(), missing="raise", intercept=intercept)
    design = build_design_from_arrays(mean, X, request)
    labels = getattr(X, "columns", None)
    count = len(labels) if labels is not None else np.size(X) // len(X)
    given = generate_names(count) if labels is None else [str(c) for c in labels]
    names = [given[j] if isinstance(j, Integral) and 0 <= j < count else j for j in support]
    return assess_conditions(design, find_support_columns(names, design), sigma, estimated=False)


def find_support_columns(support: Sequence[Any], design: Design) -> Ints:
    """Return the design columns with these names, and those made from these variables alone."""
    requested = {support} if isinstance(support, str) else set(support)
    columns, found = [], set()
    for column, name in enumerate(design.layout.column_names):
        sources = set(design.specification.get_column_variables(column))
        if name in requested or sources <= requested:
            columns.append(column)
            found |= {name, *sources}
    if unknown := requested - found:
        known = format_list(design.specification.all_variables)
        raise SporestatsError(
            f"The support names {format_list(unknown)}; the variables are {known}."
        )
    return np.array(columns, dtype=int)


def assess_conditions(
    design: Design, support: Ints, sigma: float | None, estimated: bool
) -> RecoveryConditions:
    """Evaluate the conditions, with the design's response as the mean."""
    if not len(support):
        raise SporestatsError("The support is empty; name at least one variable.")
    x, mean, weights = design.dataset.x, design.dataset.y, design.dataset.normalized_weights
    (n, p), names, intercept = x.shape, design.layout.column_names, design.layout.intercept
    root = np.sqrt(weights / n)
    constant = np.ptp(x, axis=0) == 0 if intercept else ~x.any(axis=0)
    x = (x - intercept * (weights @ x) / n) * root[:, None]
    x /= np.where(constant, np.inf, np.linalg.norm(x, axis=0))
    mean = (mean - intercept * (weights @ mean) / n) * root
    inside, others = x[:, support], np.setdiff1d(np.arange(p), support)
    eigenvalues, eigenvectors = np.linalg.eigh(inside.T @ inside)
    inverse = np.linalg.pinv(inside)
    slopes = inverse @ mean
    leakages = np.abs((mean - inside @ slopes) @ x)[others]
    row_sums = np.abs(inverse @ x).sum(axis=0)[others]
    c, a = max(float(eigenvalues[0]), 0.0), float(np.abs(slopes).min())
    leakage, irrepresentable = float(leakages.max(initial=0)), float(row_sums.max(initial=0))

    def name_worst(columns: Ints, violations: Floats) -> str | None:
        return names[columns[np.argmax(violations)]] if len(columns) else None

    conditions = (
        not constant.any(),
        c > RANK_TOLERANCE,
        a > RANK_TOLERANCE * np.linalg.norm(mean),
        leakage < _compute_max_leakage(irrepresentable, a, c, len(support)),
        irrepresentable < 1 - RANK_TOLERANCE,
    )
    culprits = (
        names[int(np.argmax(constant))] if constant.any() else None,
        name_worst(support, np.abs(eigenvectors[:, 0])),
        name_worst(support, -np.abs(slopes)),
        name_worst(others, leakages),
        name_worst(others, row_sums),
    )
    sizes, flags = (c, a, leakage, irrepresentable), tuple(map(bool, conditions))
    count, labels = design.dataset.observation_count, tuple(names[j] for j in support)
    return RecoveryConditions(*sizes, flags, culprits, count, p, labels, sigma, estimated)
