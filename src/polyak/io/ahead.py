"""Reading the next item while the caller works on the last."""

import contextvars
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from polyak.engine.threads import thread_count

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield the same items, each made in another thread and no more than one in advance."""
    if thread_count() == 1:
        yield from items
        return
    with closing(read_in_thread(items)) as made:
        yield from (item for item in made if item is not None)


def read_in_thread(items: Iterator[T]) -> Generator[T | None, None, None]:
    """Yield the items, and None for each tenth of a second in which the next has not come."""
    wanted: SimpleQueue[bool] = SimpleQueue()
    made: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def produce() -> None:
        try:
            while wanted.get():
                made.put((next(items), None))
        except BaseException as error:
            made.put((None, error))
        finally:
            getattr(items, "close", lambda: None)()

    # A daemon, not a pool's thread: one that waits on a silent pipe must not keep the process from ending.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[produce], name="polyak-read", daemon=True)
    thread.start()
    wanted.put(True)
    try:
        while True:
            try:
                item, error = made.get(timeout=0.1)  # Polars makes an endless wait deaf to Ctrl-C
            except Empty:
                yield None
                continue
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            wanted.put(True)
            yield item
    finally:
        wanted.put(False)
        thread.join(0.5)
