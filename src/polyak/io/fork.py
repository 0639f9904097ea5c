"""Polars' threads do not survive a fork, and a child that gives them work waits for ever. This refuses instead."""

import os
import re
import sys
from pathlib import Path

from polyak.errors import PolyakError

_pool_started = _pool_lost = False


def require_polars_threads() -> None:
    if _pool_lost:
        raise PolyakError(
            "tables cannot be read in a process that was forked after Polars had started its threads: "
            "start workers with multiprocessing.get_context('spawn'), or fork before any table is read"
        )


def _before_fork() -> None:
    """The pool starts with its first task. Only Linux lists threads, so elsewhere the import must stand for that."""
    global _pool_started
    if "polars" in sys.modules and not _pool_started:
        try:
            names = [(thread / "comm").read_bytes() for thread in Path("/proc/self/task").iterdir()]
            _pool_started = any(re.match(rb"polars-\d|async-executor", name) for name in names)
        except OSError:
            _pool_started = True


def _in_child() -> None:
    global _pool_lost
    _pool_lost = _pool_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
