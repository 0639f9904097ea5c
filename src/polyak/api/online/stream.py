"""The state of a learner, and how rows that have passed every check change it."""

import threading
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import StreamColumns
from polyak.api.online.inheriting import is_unweighed, weigh
from polyak.api.online.labels import Labels
from polyak.engine.loss import outputs
from polyak.engine.rows import Dense, Rows, Sparse, frozen
from polyak.errors import InputError
from polyak.io.block import Block
from polyak.solvers.stream.row import OneRow
from polyak.solvers.stream.solver import StreamSolver

if TYPE_CHECKING:
    from polyak.api.online.tables import FrameColumns

NO_ARRIVALS, _FIRST = frozen(np.empty(0, int)), frozen(np.zeros(1, int))

Entries = tuple[list[int], list[float]]  # the columns of a row, and their values


class _Scratch(threading.local):
    """Each thread has a row of its own, so that several may predict at once."""

    def __init__(self) -> None:
        self._row, self._entries = OneRow(), ([0], [0.0])

    def holding(self, entries: Entries) -> OneRow:
        """A row that was predicted is usually learnt next, and is then in place already."""
        if entries is not self._entries:
            self._row.fill(*entries)
            self._entries = entries
        return self._row


_SCRATCH = _Scratch()


@dataclass(eq=False)
class Stream:
    choice: SolverChoice
    labels: Labels | None
    columns: StreamColumns | None = None
    solver: StreamSolver | None = None
    roles: dict[str, str | None] = field(default_factory=dict)  # as a model has them
    dropped: int = 0  # rows left out for want of a target
    weighting: str = ""  # that of a start's rows, until some new rows have come with weights too

    def __post_init__(self) -> None:
        self._is_ready = self.solver is not None and not is_unweighed(self.solver)

    @property
    def table(self) -> "FrameColumns | None":
        return self.columns if hasattr(self.columns, "encoder") else None  # type: ignore[return-value]

    def learn(self, block: Block, arrivals: np.ndarray, centred: int) -> None:
        """Learn rows whose last columns first appear in the rows `arrivals`. Each stores the first `centred`."""
        self.solver = self.choice.learn(self._ready(block, arrivals, centred), block, arrivals, centred)

    def learn_one(self, entries: Entries, width: int, centred: int, y: float, weight: float, offset: float) -> None:
        """Learn a row, by which the stream has come to have `width` columns."""
        row, solver = _SCRATCH.holding(entries), self.solver
        if solver is None or not self._is_ready:
            solver = self._ready(row.labelled(y, weight, offset, width).take(_FIRST), NO_ARRIVALS, centred)
        if width > len(solver.centre):
            solver = self.solver = self.choice.with_room(solver, width, centred)
        solver.learn_one(row, y, weight, offset)

    def margins_one(self, entries: Entries) -> list[float]:
        """Return the solver's margins for a row, which are zero before the first."""
        if self.solver is None:
            return [0.0] * outputs(self.choice.loss.part)
        return self.solver.margins_one(_SCRATCH.holding(entries))

    def predict_and_learn(
        self, rows: Rows, is_counted: np.ndarray, block: Block, arrivals: np.ndarray, centred: int
    ) -> np.ndarray:
        """Return the solver's margins for each of `rows` in turn. Those that count are the block's, and are learnt."""
        values, columns, starts, width = _as_sparse(rows)
        widths = width - len(arrivals) + np.searchsorted(arrivals, np.arange(block.size), "right")
        offsets = block.offsets if len(block.offsets) else np.zeros(block.size)
        steps = zip(*(own.data for own in (widths, block.y, block.full_weights(), offsets)), strict=True)
        found = np.empty((len(is_counted), outputs(self.choice.loss.part)))
        if self.solver is not None and block.size:
            self._ready(block, arrivals, centred)
        for i, (start, stop) in enumerate(pairwise(starts.data)):
            entries = known = columns[start:stop].tolist(), values[start:stop].tolist()
            if self.solver is not None and max(entries[0], default=0) >= self.solver.width:
                is_known = columns[start:stop] < self.solver.width
                known = columns[start:stop][is_known].tolist(), values[start:stop][is_known].tolist()
            found[i] = self.margins_one(known)
            if is_counted[i]:
                needed, y, weight, offset = next(steps)
                self.learn_one(entries, needed, centred, y, weight, offset)
        return found

    def note_roles(self, given: dict[str, Any]) -> None:
        """Record the columns that have played a role. Target and weights keep their names when values come alone."""
        if isinstance(given["weights"], str):
            self.roles["weights"] = given["weights"]
        for role in ("target", "offset", "exposure"):
            if isinstance(value := given[role], str) or (value is not None and role not in self.roles):
                self.roles[role] = value if isinstance(value, str) else None
            elif value is not None and role != "target":
                self.roles[role] = None

    def require_weights(self, weights: Any) -> None:
        """Rows of weight 1 would be lost among those of a weighted start, or would swamp them."""
        if weights is None:
            raise InputError(f"the rows of `start` had weights, {self.weighting}, so pass `weights` for the new ones")
        self.weighting = ""

    def oriented(self, margins: Any, offsets: Any) -> Any:
        """Turn one output of the solver into the model's margins."""
        return (-margins if self.labels and self.labels.backwards else margins) + offsets

    def _ready(self, block: Block, arrivals: np.ndarray, centred: int) -> StreamSolver:
        """Return the solver, for which the first rows may still have something to settle."""
        if self.solver is None:
            self.solver = self.choice.solver(
                self.choice.free(block.rows.shape[1] - int(np.count_nonzero(arrivals))), centred
            )
            self.solver.begin(block.between(0, 1))
        elif not self._is_ready:
            self.solver = self.choice.with_room(self.solver, block.rows.shape[1], centred)
            rows = block.rows if isinstance(block.rows, Dense) else block.rows._replace(width=self.solver.width)
            weigh(self.solver, block._replace(rows=rows), centred)
        self._is_ready = True
        return self.solver


def _as_sparse(rows: Rows) -> Sparse:
    if isinstance(rows, Sparse):
        return rows
    size, width = rows.shape
    return Sparse(rows[0].ravel(), np.tile(np.arange(width), size), width * np.arange(size + 1), width)
