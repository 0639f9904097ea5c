"""Error bars from rows that are seen once, while theta is still moving."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.rows import frozen
from polyak.inference.covariance import Evidence, estimated
from polyak.inference.error_bars import ErrorBars
from polyak.inference.inverse import Inverse
from polyak.inference.leverage import NEGLIGIBLE, Leverage, sketched
from polyak.inference.sums import Scorer, Sums
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.centring import Centring


class RunningSums:
    """Call `add` with each block and the theta that has learnt from it, and `error_bars` at any time. It pickles.

    Most rows go into the sums at the theta of their day. The latest, and those of high leverage, wait in a store of
    bounded size, and are scored at the final theta. So a short stream or a rare level gets what a batch fit gives.

    `kind` is robust, hc0 or classical. `shift` is a typical value of each column that every row stores, and zero for
    the others or without an intercept. For softmax, theta's first class must be zero.
    """

    def __init__(
        self,
        loss: Loss,
        shift: np.ndarray,
        kind: str = "robust",
        frequencies: bool = False,
        class_weights: np.ndarray | None = None,
    ) -> None:
        self.kind, self.rows = kind, 0
        self._scorer = Scorer(loss, np.empty((0, 0)), shift, frequencies, class_weights, kind == "classical")
        self._settled: Sums | None = None
        self._screen: Inverse | None = None  # of an earlier, smaller Hessian, so it overstates leverage
        self._waiting: list[Block] = []
        self._fresh = 0  # rows since the store was last thinned

    def add(self, block: Block, theta: np.ndarray) -> None:
        self.rows, self._fresh = self.rows + block.size, self._fresh + block.size
        # Leverages sum to the number of parameters, so this many rows include all with a leverage above 1/20.
        room = max(4000, 20 * theta.size)
        if self._fresh <= room:
            self._waiting.append(block.take(np.arange(block.size)))
            return
        self._scorer, self._settled = self._at(theta)
        blocks, self._fresh = [*self._stored(), block], 0
        if self._screen:
            blocks = [self._sift(part, sketched(self._scorer, self._screen, part) > NEGLIGIBLE) for part in blocks]
        sums = self._with(self._scorer, self._settled, blocks)
        if not np.isfinite(sums.hessian).all():
            self._waiting = [self._sift(part, np.zeros(part.size, bool)) for part in blocks]
            return
        self._screen = Inverse.of(sums, self._scorer.shift, np.ones(len(sums.hessian), bool))
        self._scorer = replace(self._scorer, single=self._screen.forgiving and len(sums.hessian) > 50)
        leverages = [sketched(self._scorer, self._screen, part) for part in blocks]
        bar = np.sort(np.concatenate([*leverages, np.full(room, NEGLIGIBLE)]))[-room]
        self._waiting = [self._sift(part, own > bar) for part, own in zip(blocks, leverages, strict=True)]

    def error_bars(
        self,
        theta: np.ndarray,
        free: np.ndarray,
        l2: np.ndarray | float = 0.0,
        *,
        aliased: np.ndarray | None = None,
        separated: np.ndarray | None = None,
        converged: bool = False,
    ) -> ErrorBars | str:
        """Or why there are none. The masks are shaped like theta; `l2` is the ridge, with the intercept's 0 first."""
        if not self.rows:
            return "there are no rows yet"
        (scorer, settled), blocks = self._at(theta), self._stored()
        sums = self._with(scorer, settled, blocks)
        if not np.isfinite(sums.hessian).all():
            return "the loss overflowed on some rows"
        ridge = estimated(l2 * sums.weight * free)
        inverse = Inverse.of(sums, scorer.shift, estimated(free), ridge)
        evidence = Evidence(scorer, sums._replace(gradient=None) if converged else sums, inverse, ridge)
        if reason := evidence.why_too_few(self.kind):
            return reason
        if self.kind == "classical":
            middle = evidence.classical()
        else:
            leverage = replace(Leverage.of(scorer, sums, inverse), threshold=-1.0)
            middle = evidence.sandwich(self.kind, leverage, reduce(add_up, map(leverage.influence, blocks)))
        none = np.zeros(theta.shape, bool)
        return evidence.error_bars(middle, *(none if mask is None else mask for mask in (aliased, separated)))

    def _at(self, theta: np.ndarray) -> tuple[Scorer, Sums | None]:
        """The scorer for a new theta, and the settled sums with their gradient carried there along the Hessian."""
        scorer, sums = replace(self._scorer, theta=theta.copy(), shift=frozen(self._scorer.shift)), self._settled
        if sums is None:
            return scorer, None
        move = estimated(Centring(scorer.shift).centred(theta - self._scorer.theta))
        return scorer, sums._replace(gradient=sums.gradient + sums.hessian @ move)

    def _with(self, scorer: Scorer, sums: Sums | None, blocks: list[Block], picks: np.ndarray | None = None) -> Sums:
        with np.errstate(all="ignore"):
            parts = [scorer.sums(self.kind != "classical", True, block, picks) for block in blocks]
            return reduce(add_up, parts if sums is None else [sums, *parts])

    def _sift(self, block: Block, kept: np.ndarray) -> Block:
        """Settle the other rows, and return a copy of those kept."""
        if not kept.all():
            self._settled = self._with(self._scorer, self._settled, [block], np.flatnonzero(~kept))
        return block.take(np.flatnonzero(kept))

    def _stored(self) -> list[Block]:
        """The waiting rows in as few blocks as their forms allow. Joining also freezes arrays that were pickled."""
        alike: dict[Any, list[Block]] = defaultdict(list)
        for block in [block for block in self._waiting if block.size] or self._waiting[:1]:
            alike[type(block.rows), block.rows[0].dtype, not len(block.weights), not len(block.offsets)].append(block)
        return [Block.join([*blocks, blocks[0].between(0, 0)]) for blocks in alike.values()]
