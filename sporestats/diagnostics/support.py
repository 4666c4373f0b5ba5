"""A selection scored against a known answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import nan
from typing import Any

from sporestats.core.tables import Summary, Table


@dataclass(frozen=True)
class SupportRecovery:
    """The true positives, false positives and false negatives of a selection.

    Attributes
    ----------
    true_positives, false_positives, false_negatives : list
        Names, or index labels when the level is ``"rows"``.
    """

    level: str
    true_positives: list[Any]
    false_positives: list[Any]
    false_negatives: list[Any]

    @classmethod
    def from_selection(
        cls, selected: Iterable[Any], truth: Iterable[Any], level: str
    ) -> "SupportRecovery":
        selected, truth = dict.fromkeys(selected), dict.fromkeys(truth)
        return cls(
            level,
            true_positives=[name for name in selected if name in truth],
            false_positives=[name for name in selected if name not in truth],
            false_negatives=[name for name in truth if name not in selected],
        )

    @property
    def exact(self) -> bool:
        return not (self.false_positives or self.false_negatives)

    @property
    def precision(self) -> float:
        """The share of the selection that is true; NaN if it is empty and the truth is not."""
        return self._compute_share(self.false_positives)

    @property
    def recall(self) -> float:
        """The share of the truth that was selected; NaN if it is empty and the selection is not."""
        return self._compute_share(self.false_negatives)

    def _compute_share(self, errors: list[Any]) -> float:
        total = len(self.true_positives) + len(errors)
        return 1.0 if self.exact else len(self.true_positives) / total if total else nan

    def summary(self) -> Summary:
        shares = {"Precision": self.precision, "Recall": self.recall}
        facts = {"Exact": "yes" if self.exact else "no"}
        facts |= {name: f"{share:.2f}" for name, share in shares.items() if share == share}
        outcomes = {
            "Found": self.true_positives,
            "Wrongly kept": self.false_positives,
            "Missed": self.false_negatives,
        }
        rows = [
            [name, str(len(found)), ", ".join(map(str, found))] for name, found in outcomes.items()
        ]
        table = Table(rows, ["", "Count", self.level.capitalize()], align="lrl")
        return Summary(f"Support Recovery: {self.level}", [Table.from_facts(facts), table])
