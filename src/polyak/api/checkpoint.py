"""A file from which an interrupted fit goes on."""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from polyak.api.options import Options
from polyak.errors import InputError
from polyak.model.statefile import read_state, write_state
from polyak.objective.problem import Problem
from polyak.objective.rows import block_margins
from polyak.solvers.monitor import Monitor, Record

_WORK_PER_WRITE = 20  # the run works this many times as long as it spends on saving


@contextmanager
def checkpointed(problem: Problem, options: Options, monitor: Monitor) -> Iterator[None]:
    """Give the monitor any saved state and a way to save more. The file is removed once the run has ended."""
    if options.checkpoint is None:
        yield
        return
    path = Path(options.checkpoint).expanduser()
    identity = {"call": _call_digest(problem, options), "penalty": _digest(problem.penalty.l2, problem.penalty.l1)}
    saved = read_state(path) if path.exists() else {}
    if path.exists() and saved.get("call") != identity["call"]:
        raise InputError(f"{path} is not a checkpoint of a fit with these data and options; remove it or name another")
    if saved and saved["penalty"] != identity["penalty"]:  # it belongs to a later stage of this call
        yield
        return
    if saved:
        monitor.resumed, monitor.reads.count = saved["method"], saved["passes"]
        monitor.history[:] = map(Record._make, saved["history"].tolist())
    due = 0.0

    def save(state: Callable[[], dict[str, Any]]) -> None:
        nonlocal due
        if (began := time.perf_counter()) >= due:
            progress = {"passes": monitor.passes, "history": np.array(monitor.history), "method": state()}
            write_state(path, identity | progress)
            due = began + _WORK_PER_WRITE * (time.perf_counter() - began)

    monitor.keeper = save
    yield
    monitor.keeper = monitor.resumed = None
    path.unlink(missing_ok=True)


def _call_digest(problem: Problem, options: Options) -> str:
    settings = repr((problem.loss, options.method, options.tol, options.passes, options.seed, problem.free.shape))
    probe = block_margins(problem.design.sample(1000).block, np.ones((1, problem.design.width + 1)))
    targets = problem.design.targets
    sums = np.hstack(
        [problem.design.size, *targets[:3], targets.exposure if problem.loss.log_link else targets.offsets]
    )
    return _digest(sums, probe, problem.penalty.lower, problem.penalty.upper) + re.sub(r" at 0x\w+", "", settings)


def _digest(*arrays: np.ndarray) -> str:
    """Single precision, because the last bits of a sum depend on the number of threads."""
    with np.errstate(over="ignore"):
        return hashlib.sha256(b"".join(array.astype(np.float32).tobytes() for array in arrays)).hexdigest()
