"""Limit BLAS to one thread while an estimator runs.

After each small product its idle threads busy-wait on the cores that XLA needs for the density.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_LIMIT_LOCK = threading.Lock()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Set the limit and restore it. It is process-wide, so only the lock's holder does so."""
    with contextlib.ExitStack() as stack:
        if _LIMIT_LOCK.acquire(blocking=False):
            stack.callback(_LIMIT_LOCK.release)
            stack.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _get_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
