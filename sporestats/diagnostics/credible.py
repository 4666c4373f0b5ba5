"""Posterior claims that at least one of a few variables matters.

Candidate sets grow from single variables by those that replace them in the draws. Disjoint sets are
then chosen for the most expected power, as in Spector and Janson's Bayesian linear programming.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sporestats.core.arrays import Flags, Floats

# Limit on a set's variables. A larger one says little, and earns almost no power.
_MAX_SET_SIZE = 25
# Limit below which a claim is more likely false than true, however many others would pay for it.
_MIN_PROBABILITY = 0.5


@dataclass(frozen=True, eq=False)
class CredibleSets:
    """Candidate `sets` with their `probabilities`, and each variable's `inclusion` probability."""

    sets: Sequence[tuple[str, ...]]
    probabilities: Floats
    inclusion: Mapping[str, float]

    @classmethod
    def from_draws(cls, names: Sequence[str], included: Flags) -> "CredibleSets":
        """`included[draw, variable]` says whether the draw has a term with the variable."""
        values, found = included.astype(np.float32), {}
        shares = included.mean(axis=0)
        for seed in np.flatnonzero(shares * _MAX_SET_SIZE > _MIN_PROBABILITY).tolist():
            members, is_missed = [seed], ~included[:, seed]
            while True:
                if (probability := 1 - is_missed.mean()) > _MIN_PROBABILITY:
                    found[tuple(sorted(members))] = probability
                if len(members) == _MAX_SET_SIZE or probability == 1:
                    break
                # A substitute is in the draws that miss the set more often than in the others.
                rates = values[is_missed].mean(axis=0)
                gains = rates - (shares - rates * (1 - probability)) / probability
                # Each set is grown from its most probable member.
                if gains[best := int(gains.argmax())] <= 0 or shares[best] > shares[seed]:
                    break
                members.append(best)
                is_missed &= ~included[:, best]
        sets = [
            tuple(names[j] for j in sorted(members, key=lambda j: -shares[j])) for members in found
        ]
        return cls(
            sets, np.array(list(found.values())), dict(zip(names, shares.tolist(), strict=True))
        )

    def select_sets(self, alpha: float) -> list[tuple[tuple[str, ...], float]]:
        """Maximise `Σ probability / size` at a mean error of at most `alpha`, by a Lagrangian."""
        powers, excess = (
            self.probabilities / [len(each) for each in self.sets],
            1 - self.probabilities - alpha,
        )
        best: list[int] = []
        for multiplier in [0.0, *np.geomspace(1e-2, 1e3, 21)]:
            values, used, chosen = powers - multiplier * excess, set[str](), []
            for j in np.argsort(-values, kind="stable")[: np.count_nonzero(values > 0)].tolist():
                if used.isdisjoint(self.sets[j]):
                    used.update(self.sets[j])
                    chosen.append(j)
            # Between two multipliers, dropping the least probable sets may be enough.
            chosen.sort(key=lambda j: (excess[j], -powers[j]))
            chosen = chosen[: np.count_nonzero(excess[chosen].cumsum() <= 0)]
            best = max(best, chosen, key=lambda indices: powers[indices].sum())
        return [(self.sets[j], float(self.probabilities[j])) for j in best]
