"""Running tasks where the partitions are. A round is one wait for an answer from all of them.

Only futures and pure functions are used, so Dask can recompute whatever a lost worker held. Jobs and answers travel
as pickles of our own making. That keeps read-only arrays read-only, which spares a second compilation, gives every
`combine` copies that it may overwrite, and makes the bytes countable.
"""

import functools
import logging
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle
from distributed import Client, Future, KilledWorker, LocalCluster

from polyak.engine.threads import use_threads
from polyak.errors import PolyakError

T = TypeVar("T")

FAN_IN = 16  # answers that one task combines, and the most that the client receives
_SHARED_BYTES = 50_000  # a larger job is sent to the cluster once, and not with every task

log = logging.getLogger("polyak.cluster")


def on_each(client: Client, name: str, task: Callable[..., Any], *arguments: Sequence[Any]) -> list[Future]:
    """Start `map(task, *arguments)`. The results stay on the workers, and nothing waits for them."""
    return _start(client, name, _run, _dumps(task), *arguments)


def one_round(client: Client, parts: Sequence[Future], task: Callable[[Any], T], combine: Callable[[T, T], T]) -> T:
    """Combine task(part) over all parts. The tree is fixed, so the answer does not depend on who holds what."""
    job = _dumps(task)
    answers = _start(client, "pass", _answer, job, parts)
    while len(answers) > FAN_IN:
        groups = [answers[start : start + FAN_IN] for start in range(0, len(answers), FAN_IN)]
        answers = _start(client, "combine", _answer, _dumps(functools.partial(_fold, combine)), groups)
    try:
        # Samples are large, so spare them the detour through the scheduler where the workers are sure to be in reach.
        received = client.gather(answers, direct=isinstance(client.cluster, LocalCluster) or None)
    except KilledWorker as error:
        raise PolyakError(
            "one partition keeps killing its worker, most likely for want of memory: make the partitions smaller"
        ) from error
    result = _fold(combine, received)
    traffic = {"sent": len(job), "received": sum(map(len, received))}
    log.debug("round: %(sent)d bytes sent, %(received)d received", traffic)
    return result


def _start(client: Client, name: str, runner: Any, job: bytes, *arguments: Sequence[Any]) -> list[Future]:
    shared = client.submit(bytes, job, pure=False) if len(job) > _SHARED_BYTES else job
    return client.map(runner, *arguments, job=shared, key=f"polyak-{name}", pure=False)


def _run(*arguments: Any, job: bytes) -> Any:
    """Bad input is returned, not raised: the workers then log nothing, and the first bad partition is the one named."""
    try:
        with use_threads(1):
            return pickle.loads(job)(*map(_unless_failed, arguments))
    except (PolyakError, FloatingPointError) as error:
        return error.with_traceback(None)


def _answer(part: Any, job: bytes) -> bytes:
    return _dumps(_run(part, job=job))


def _fold(combine: Callable[[T, T], T], answers: Sequence[bytes]) -> T:
    return functools.reduce(combine, (_unless_failed(pickle.loads(answer)) for answer in answers))


def _unless_failed(value: Any) -> Any:
    if isinstance(value, Exception):
        raise value
    return value


def _dumps(value: Any) -> bytes:
    return cloudpickle.dumps(value, protocol=5)
