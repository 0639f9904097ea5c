"""One row at a time, in microseconds: its storage is reused, and its compiled loops are looked up once."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from struct import Struct
from typing import Any

import numpy as np

from polyak.engine.jit import specialised
from polyak.engine.rows import Sparse, frozen
from polyak.io.block import Block

Run = Callable[..., Any]  # calls a kernel with some arguments
_FIRST_ROOM = 64  # entries, which doubles whenever a row has more
_KEPT_PACKERS = 1024  # one for each length of row, which documents vary
_LOOPS: dict[tuple[Any, ...], Run] = {}


class OneRow:
    """A sparse block of one row, which is overwritten in place. Solvers copy what they keep of it."""

    def __init__(self, room: int = _FIRST_ROOM) -> None:
        self._value_bytes, self._column_bytes = bytearray(8 * room), bytearray(4 * room)
        self._values, self._columns = np.frombuffer(self._value_bytes), np.frombuffer(self._column_bytes, np.uint32)
        self._starts, self._notes = np.zeros(2, np.uint64), np.zeros((3, 1))
        rows = Sparse(frozen(self._values), frozen(self._columns), frozen(self._starts), 0)
        y, weights, offsets = map(frozen, self._notes)
        self.block = Block(rows, y, weights, offsets)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty, as copied views would no longer share their memory."""
        return OneRow, ()

    def fill(self, columns: Sequence[int], values: Sequence[float]) -> None:
        """The columns must be distinct and within the solver's width, and the values finite. Nothing checks this."""
        if (count := len(columns)) > len(self._values):
            OneRow.__init__(self, 2 * count)
        pack_columns, pack_values = _packers(count)
        pack_columns(self._column_bytes, 0, *columns)
        pack_values(self._value_bytes, 0, *values)
        self._starts[1] = count

    def labelled(self, y: float, weight: float, offset: float, width: int) -> Block:
        notes, block = self._notes, self.block
        notes[0, 0], notes[1, 0], notes[2, 0] = y, weight, offset
        if block.rows[-1] != width:
            self.block = block._replace(rows=block.rows._replace(width=width))  # type: ignore[call-arg]
        return self.block


@lru_cache(_KEPT_PACKERS)
def _packers(count: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """These write a list in a third of the time that NumPy takes."""
    return Struct(f"{count}I").pack_into, Struct(f"{count}d").pack_into


def run_on_one_row(variant: Hashable, kernel: Any, *args: Any) -> Any:
    """Enter a kernel's machine code directly, since checking the arguments' types takes ten times as long as a row.

    So for one `variant` their types must never differ, and all arrays must be in C order.
    """
    if (loop := _LOOPS.get(key := (kernel, variant))) is None:
        loop = specialised(kernel, args)
        loop = _LOOPS[key] = loop.compile(loop.signatures[0]) if hasattr(loop, "signatures") else loop
    return loop(*args)


def run_on_block(variant: Hashable, kernel: Any, *args: Any) -> Any:
    return kernel(*args)
