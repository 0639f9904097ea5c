"""One pass over the rows that pauses now and then to show its running average to random scaling."""

from collections.abc import Callable

import numpy as np

from polyak.io.block import Block
from polyak.objective.problem import Problem
from polyak.solvers.textbook.run import Run
from polyak.solvers.textbook.scaling import Excursions
from polyak.solvers.textbook.settings import Method, Schedule

_LOOKS = 64


class ScaledRun(Run):
    def __init__(
        self,
        problem: Problem,
        method: Method,
        step: float | Schedule,
        theta: np.ndarray,
        restore: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """`restore` gives a theta in the data's own units."""
        super().__init__(problem, method, step, theta)
        self.restore, self.excursions = restore, Excursions(method, problem.design.size // method.batch, _LOOKS)

    def advance(self, block: Block, order: np.ndarray, boosts: np.ndarray) -> bool:
        while len(order):
            ahead = self.excursions.stops[self.excursions.stops > self.steps]
            length = (ahead[0] - self.steps) * self.method.batch if len(ahead) else len(order)
            if not super().advance(block, order[:length], boosts):
                return False
            if len(ahead) and self.steps == ahead[0]:
                self.excursions.add(self.steps, self.restore(self.result))
            order = order[length:]
        return True
