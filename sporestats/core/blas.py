"""Process settings for many small matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (SciPy's own BLAS must be loaded before the pools are listed)
from threadpoolctl import ThreadpoolController

# Freeing one large block, never touched, makes glibc reuse the memory of the many matrices that
# solvers make, where it would unmap each. A new worker is otherwise a fifth slower.
np.empty(4_000_000)


@cache
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


_lock = Lock()
_limiters: list[Any] = []


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one thread: NumPy's and SciPy's idle threads otherwise compete for the cores.

    The limit is process-wide, so the last Python thread to leave restores the first one's value.
    """
    with _lock:
        _limiters.append(None if _limiters else _get_thread_pools().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if limiter := _limiters.pop():
                limiter.restore_original_limits()
