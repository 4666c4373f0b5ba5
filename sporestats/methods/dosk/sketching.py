"""When a fit is sketched, and the limits on its size."""

from dataclasses import dataclass

import numpy as np

from sporestats.core.errors import LimitError, OptionError, check_choice, check_number
from sporestats.methods.dosk.data import Hyperparameters, KernelData
from sporestats.methods.dosk.sketches import (
    DENSE_SKETCHES,
    MAX_EXACT_ROWS,
    SKETCHES,
    Basis,
    draw_basis,
)

# Limit on the rows of a problem that is solved densely by default, in about a second.
MAX_SMALL_ROWS = 2000
# Limit on the rows of a dense sketch, which evaluates the kernel between all pairs of them.
_MAX_DENSE_SKETCH_ROWS = 30_000


@dataclass(frozen=True)
class Sketching:
    """A user's `sketch` and `sketch_size`."""

    name: str | None = "auto"
    size: int | None = None

    def __post_init__(self) -> None:
        check_choice("sketch", self.name, ("auto", None, *SKETCHES))
        if self.size is not None:
            check_number("sketch_size", self.size, 1, whole=True)
            if self.name is None:
                raise OptionError("sketch_size needs a sketch, but sketch is None.")

    @property
    def is_dense(self) -> bool:
        return self.name in DENSE_SKETCHES

    def choose_method(self, row_count: int) -> str | None:
        """Return the sketch for that many rows, or None for the exact fit."""
        if self.size is not None and self.size >= row_count:
            return None
        if self.name == "auto":
            return "pivoted" if self.size is not None or row_count > MAX_SMALL_ROWS else None
        return self.name

    def check_limits(self, row_count: int) -> None:
        remedy = 'Leave sketch="auto" and sketch_size unset, which work for any number of rows.'
        if self.choose_method(row_count) is None:
            subject, count, limit = "An exact kernel fit", row_count, MAX_EXACT_ROWS
        elif self.is_dense and row_count > _MAX_DENSE_SKETCH_ROWS:
            subject = f"The dense sketch {self.name!r}"
            count, limit = row_count, _MAX_DENSE_SKETCH_ROWS
        else:
            # Four copies of the Gram matrix take as much memory as one exact kernel matrix.
            subject, count, limit = "A sketch", self.size or 0, MAX_EXACT_ROWS // 2
        if count > limit:
            raise LimitError(f"{subject} is limited to {limit:,} rows, not {count:,}. {remedy}")

    def build_basis(
        self, data: KernelData, parameters: Hyperparameters, rng: np.random.Generator
    ) -> Basis:
        method = self.choose_method(len(data))
        if method is None:
            return Basis(np.arange(len(data)))
        return draw_basis(method, data, parameters, self.size, rng)
