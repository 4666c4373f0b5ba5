"""Running independent refits. This is the one module that uses joblib."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

from sporestats.core.blas import limit_blas_threads
from sporestats.core.errors import OptionError, check_choice

Item = TypeVar("Item")
Result = TypeVar("Result")

# Limit below which a task ends too soon for a progress bar to be read.
_PROGRESS_DELAY_SECONDS = 2.0
_is_inside_job = ContextVar("is_inside_job", default=False)


@dataclass(frozen=True)
class Workers:
    """A user's `n_jobs` and `progress`. With `n_jobs=None`, `joblib.parallel_config` decides."""

    n_jobs: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        check_choice("progress", self.progress, (None, True, False))
        if self.n_jobs is not None and not (isinstance(self.n_jobs, Integral) and self.n_jobs):
            raise OptionError(f"n_jobs must be a count, or -1 for all cores, not {self.n_jobs!r}.")

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> list[Result]:
        """Return the results in order. With one BLAS thread a job, `n_jobs` changes no sum."""
        if _is_inside_job.get():
            return [function(item) for item in items]
        from joblib import Parallel, delayed
        from joblib.parallel import get_active_backend

        return_as = "generator" if get_active_backend()[0].supports_return_generator else "list"
        # The outer limit serves thread backends, whose jobs would undo each other's.
        with limit_blas_threads():
            jobs = (delayed(_run_job)(function, item) for item in items)
            results = Parallel(self.n_jobs, return_as=return_as)(jobs)
            return list(self._show_progress(results, len(items), label))

    def _show_progress(self, results: Any, total: int, label: str) -> Any:
        from tqdm.auto import tqdm

        if self.progress is not None:
            return tqdm(results, label, total, leave=False, disable=not self.progress)
        # With disable=None the bar appears only in a terminal or a notebook.
        return tqdm(results, label, total, leave=False, disable=None, delay=_PROGRESS_DELAY_SECONDS)


def _run_job(function: Callable[[Item], Result], item: Item) -> Result:
    token = _is_inside_job.set(True)
    try:
        with limit_blas_threads():
            return function(item)
    finally:
        _is_inside_job.reset(token)
