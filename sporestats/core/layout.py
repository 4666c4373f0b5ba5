"""The columns of a design matrix, and the terms that they belong to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sporestats.core.arrays import Flags, Ints


@dataclass(frozen=True, eq=False)
class Layout:
    """What the columns of `Dataset.x` are. A term's columns are adjacent.

    `is_factor` marks a term whose columns are 0/1 indicators of exclusive levels, and `kept`
    one that the user put in `keep`. Both have one entry per term.
    """

    column_names: Sequence[str]
    term_names: Sequence[str]
    term_of_column: Ints
    is_factor: Flags
    kept: Flags
    intercept: bool = True

    @classmethod
    def from_names(cls, names: Sequence[str], intercept: bool = True) -> "Layout":
        """Numeric columns, one to a term."""
        is_factor, kept = np.zeros((2, len(names)), dtype=bool)
        return cls(names, names, np.arange(len(names)), is_factor, kept, intercept)

    @cached_property
    def term_starts(self) -> Ints:
        """Term t has the columns `term_starts[t]:term_starts[t + 1]`."""
        return np.searchsorted(self.term_of_column, np.arange(len(self.term_names) + 1))

    @property
    def parameter_names(self) -> list[str]:
        return ["Intercept"] * self.intercept + list(self.column_names)

    @property
    def kept_columns(self) -> Ints:
        return np.flatnonzero(self.kept[self.term_of_column])
