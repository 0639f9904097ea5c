"""One pool of threads for all fits, and one cap that covers it and BLAS."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from operator import length_hint
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_allowed: ContextVar[int] = ContextVar("threads", default=_CORES)
_blas_lock = threading.Lock()
_blas_limits: list[Any] = []


def thread_count() -> int:
    """How many threads the current fit may use."""
    return _allowed.get()


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Cap the threads of `in_parallel`, and hold BLAS to one thread in each of them.

    We split work by rows ourselves, and BLAS threads that spin between calls would only compete with ours. The
    BLAS limit is global, so the first of several concurrent fits sets it and the last restores it.
    """
    token = _allowed.set(min(count or thread_count(), _CORES))
    with _blas_lock:
        _blas_limits.append(None if _blas_limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        _allowed.reset(token)
        with _blas_lock:
            if (limit := _blas_limits.pop()) is not None:
                limit.restore_original_limits()


def in_parallel(task: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in order, with no more items under way than there are threads. Tasks must not call this again."""
    threads, rest = thread_count(), iter(items)
    pending: deque[Future[U]] = deque()
    for position, item in enumerate(rest, 1):
        if position % threads and length_hint(rest, 1):  # a pool would only keep the last item waiting
            pending.append(_pool(os.getpid()).submit(task, item))
            continue
        own = task(item)  # the caller works too, which saves a wake-up and keeps Ctrl-C prompt
        while pending:
            yield pending.popleft().result()
        yield own
    while pending:
        yield pending.popleft().result()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool without its threads."""
    return ThreadPoolExecutor(_CORES, thread_name_prefix="polyak")


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (SciPy brings its own BLAS, which must be loaded to be found)

    return ThreadpoolController().select(user_api="blas")
