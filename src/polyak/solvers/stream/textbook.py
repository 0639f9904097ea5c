"""A textbook method on a stream: one step for each row, in order."""

from dataclasses import dataclass

import numpy as np

from polyak.engine import rules
from polyak.engine.advance import Visits, advance
from polyak.engine.iterates import SHARES, SUM, Lazy, W
from polyak.engine.loss import Loss
from polyak.errors import DivergenceError, InputError
from polyak.io.block import ABSENT, Block
from polyak.objective.penalty import Penalty
from polyak.solvers.stream.solver import LOSS, Solver, padded
from polyak.solvers.textbook.run import Iterates
from polyak.solvers.textbook.settings import Method


def refuse_unless_streaming(method: Method) -> None:
    obstacles = {
        f"{method.name} keeps a gradient for every row": rules.remembers(method.update_rule()),
        "a step can only be chosen by trial on rows that are kept, so give `step` a value": method.step == "auto",
        "rows are taken one at a time, so `batch` must be 1": method.batch != 1,
        f"rows are taken as they come, not by {method.sampling!r}": method.sampling in ("shuffle", "importance"),
        "`precondition` needs all the rows first": method.precondition,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(f"this method cannot run on a stream: {obstacle}")


@dataclass(kw_only=True, eq=False)
class Textbook(Solver):
    method: Method
    l1: float
    vectors: np.ndarray  # these two are those of `Iterates`
    scalars: np.ndarray

    @property
    def name(self) -> str:
        return self.method.name

    @classmethod
    def new(cls, loss: Loss, l2: float, free: np.ndarray, method: Method, l1: float) -> "Textbook":
        start, fields = Iterates(method, np.zeros(free.shape)), cls.first_fields(loss, l2, free)
        fields["totals"][LOSS] = np.nan  # the loop computes slopes only
        return cls(**fields, stage_end=2**62, method=method, l1=l1, vectors=start.vectors, scalars=start.scalars)

    def shapes(self, count: int, size: int) -> dict[str, tuple[int, ...]]:
        blank = Iterates(self.method, np.zeros((count, size)))
        return {"vectors": blank.vectors.shape, "scalars": blank.scalars.shape}

    @property
    def centred(self) -> np.ndarray:
        return self.vectors[SUM] / self.scalars[SHARES] if self.scalars[SHARES] else self.vectors[W]

    def absorb(self, block: Block) -> None:
        method, intercept, run = self.method, bool(self.free[:, 0].any()), Iterates(self.method, self.vectors[W])
        run.vectors[:], run.scalars[:] = self.vectors, self.scalars
        lazy = Lazy(run.vectors, run.scalars, self.l2, run.radius, intercept, bool(method.average))
        is_lazy = hasattr(run.rule, "recipe") and not self.l1
        iterate = lazy if is_lazy else run.eager(Penalty.of(self.width, self.l2, self.l1), self.free)
        visits = Visits(np.arange(block.size), 1, 1.0, ABSENT, np.zeros((0, len(self.free))), float(intercept))
        schedule = method.schedule(method.step, self.rows, block.size)  # type: ignore[arg-type]
        advance(*block[:4], self.loss.part, run.rule, iterate, visits, schedule, np.empty((5, len(self.free), 1)))
        if not np.abs(run.vectors[W]).max() < 1e50:
            raise DivergenceError(f"{method.name} diverged on these rows, which were not learnt: take smaller steps")
        self.vectors, self.scalars = run.vectors, run.scalars

    def widen(self, count: int) -> None:
        super().widen(count)
        self.vectors = padded(self.vectors, count, 2)
