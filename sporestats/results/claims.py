"""How a summary shows credible sets."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sporestats.core.errors import format_list
from sporestats.diagnostics.credible import CredibleSets


@dataclass(frozen=True, eq=False)
class Claims:
    """The `listed` sets have a table. Any other is one selected variable, shown in its own row."""

    listed: list[tuple[tuple[str, ...], float]]
    marks: dict[str, str]
    inclusion: dict[str, float]

    @classmethod
    def from_sets(
        cls, sets: CredibleSets | None, selected: Collection[str], alpha: float
    ) -> "Claims":
        listed, marks = [], dict[str, str]()
        for names, probability in sets.select_sets(alpha) if sets else ():
            if len(names) > 1 or names[0] not in selected:
                listed.append((names, probability))
                marks |= dict.fromkeys(names, f"set {len(listed)}")
            else:
                marks[names[0]] = "credible"
        return cls(listed, marks, dict(sets.inclusion) if sets else {})

    def describe_term(self, variables: Iterable[str]) -> str:
        """Return the remark for a term whose variables are all claimed; otherwise none."""
        marks = [self.marks.get(name, "") for name in variables]
        return max(marks) if marks and all(marks) else ""

    def build_variable_columns(self, names: list[str]) -> dict[str, list[str]]:
        if not self.inclusion:
            return {}
        columns = {
            "Posterior": [f"{self.inclusion[n]:.2f}" if n in self.inclusion else "" for n in names]
        }
        sets = [
            mark.removeprefix("set ") * (mark != "credible")
            for mark in (self.marks.get(n, "") for n in names)
        ]
        return columns | {"Set": sets} if any(sets) else columns

    def build_set_columns(self, shown: Collection[str] | None) -> dict[str, list[str]]:
        rows = [
            (f"{number}: {format_list(names, 5, str)}", f"{probability:.2f}")
            for number, (names, probability) in enumerate(self.listed, 1)
            if shown is None or not set(names).isdisjoint(shown)
        ]
        return {
            "Credible set: at least one matters": [label for label, _ in rows],
            "Posterior": [probability for _, probability in rows],
        }

    def build_notes(self, alpha: float) -> list[str]:
        note = (
            "Posterior is the probability of an effect under a sparse Bayesian model, not a test. "
            f"Of the credible sets, a share of at most {alpha:g} is expected to be false."
        )
        return [note] if self.inclusion else []
