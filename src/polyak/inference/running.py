"""The sums for error bars, from rows that are seen once while theta is still moving."""

from dataclasses import replace

import numpy as np

from polyak.inference.bread import Bread
from polyak.inference.error_bars import ErrorBars
from polyak.inference.estimate import Estimate
from polyak.inference.leverage import NEGLIGIBLE, sketched
from polyak.inference.sums import Scorer, Sums, estimated
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows

# Leverages sum to the number of parameters, so 20 rows for each include all with a leverage above 1/20.
_HELD_ROWS, _HELD_A_PARAMETER = 4000, 20
_SINGLE_PARAMETERS = 50  # with fewer, float32 saves nothing


class RunningSums:
    """Call this with each block and the theta that has learnt from it, and `error_bars` at any time.

    Most rows go into the sums at the theta of their day. The latest, and those of high leverage, wait in a store of
    bounded size, and are scored at the final theta. So a short stream or a rare level gets what a batch fit gives.
    """

    def __init__(self, scorer: Scorer, centring: Centring) -> None:
        self.rows = 0
        self._scorer, self._centring = scorer, centring
        self._settled: Sums | None = None
        self._screen: Bread | None = None  # of an earlier, smaller Hessian, so it overstates leverage
        self._held: list[Block] = []
        self._fresh = 0  # rows since the store was last thinned

    def __call__(self, block: Block, theta: np.ndarray) -> None:
        self.rows, self._fresh = self.rows + block.size, self._fresh + block.size
        room = max(_HELD_ROWS, _HELD_A_PARAMETER * theta.size)
        if self._fresh <= room:
            self._held.append(block.take(np.arange(block.size)))
            return
        self._scorer, self._settled = replace(self._scorer, theta=theta.copy()), self._carried(theta)
        blocks, self._fresh = [*self._held, block], 0
        with np.errstate(all="ignore"):
            if self._screen:
                blocks = [self._sift(part, self._leverages(part) > NEGLIGIBLE) for part in blocks]
            held = Block.join(blocks)
            sums = self._with_settled(DesignRows(held, self._centring))
            if not np.isfinite(sums.hessian).all():
                self._held = [self._sift(held, np.zeros(held.size, bool))]
                return
            size = len(sums.hessian)
            self._screen = Bread(sums, self._centring, np.ones(size, bool), np.zeros(size))
            self._scorer = replace(self._scorer, single=size > _SINGLE_PARAMETERS and self._screen.suits_float32(sums))
            leverages = self._leverages(held)
            self._held = [self._sift(held, leverages > np.sort(np.r_[leverages, np.full(room, NEGLIGIBLE)])[-room])]

    def error_bars(self, estimate: Estimate) -> ErrorBars | str:
        return estimate.from_held(Block.join(self._held), self._carried(estimate.scorer.theta))

    def _carried(self, theta: np.ndarray) -> Sums | None:
        """Return the settled sums, with their gradient carried to a new theta along the Hessian."""
        if (sums := self._settled) is None:
            return None
        return sums._replace(gradient=sums.gradient + sums.hessian @ estimated(theta - self._scorer.theta))

    def _leverages(self, block: Block) -> np.ndarray:
        assert self._screen is not None
        return sketched(self._scorer, self._screen, DesignRows(block, self._centring))

    def _with_settled(self, rows: DesignRows) -> Sums:
        sums = self._scorer.sums(rows, meat=not self._scorer.fisher)
        return sums if self._settled is None else add_up(self._settled, sums)

    def _sift(self, block: Block, kept: np.ndarray) -> Block:
        """Settle the other rows, and return a copy of those kept."""
        if not kept.all():
            self._settled = self._with_settled(DesignRows(block, self._centring, np.flatnonzero(~kept)))
        return block.take(np.flatnonzero(kept))
