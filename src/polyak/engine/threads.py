"""One pool of threads for all fits, and one cap that covers it and BLAS."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from operator import length_hint
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

_allowed: ContextVar[int | None] = ContextVar("threads", default=None)
_blas_lock = threading.Lock()
_blas_limits: list[list[tuple[Any, int]]] = []  # for each fit under way, the libraries' counts that it is to restore


def thread_count() -> int:
    """Return how many threads the current fit may use: by default every core, or OMP_NUM_THREADS if that is fewer."""
    if allowed := _allowed.get():
        return allowed
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # it may list a count for each nested level
    return min(int(asked), _cores()) if asked.isdecimal() and int(asked) else _cores()


def cpu_quota(root: Path = Path("/")) -> float:
    """Return how many cores' time the control groups of this process allow, which is how containers are limited."""
    mount, quota = root / "sys/fs/cgroup", math.inf
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return quota
    for _, controllers, name in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 of control groups names its controllers, and version 2 does not.
        top, files = (mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else (mount, ["cpu.max"])
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):  # each ancestor limits the group, and a container may see only the top
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                runtime, period = map(int, " ".join((top / folder / file).read_text() for file in files).split())
                quota = min(quota, runtime / period if runtime > 0 else math.inf)
    return quota


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Cap the threads of `in_parallel`, and hold BLAS to one thread in each of them.

    We split work by rows ourselves, and BLAS threads that spin between calls would only compete with ours. The
    BLAS limit is global, so the first of several concurrent fits sets it and the last restores it.
    """
    token = _allowed.set(min(count or thread_count(), _cores()))
    with _blas_lock:
        _blas_limits.append([] if _blas_limits else [(library, library.num_threads) for library in _blas()])
        for library, _ in _blas_limits[-1]:
            library.set_num_threads(1)
    try:
        yield
    finally:
        _allowed.reset(token)
        with _blas_lock:
            for library, before in _blas_limits.pop():
                library.set_num_threads(before)


def in_parallel(task: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Map in order, with no more items under way than there are threads. Tasks must not call this again."""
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
def _cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(visible, cpu_quota()))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of this process, because a forked child inherits the pool without its threads."""
    return ThreadPoolExecutor(_cores(), thread_name_prefix="polyak")


@cache
def _blas() -> list[Any]:
    import scipy.linalg  # noqa: F401  (SciPy brings its own BLAS, which must be loaded to be found)

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
