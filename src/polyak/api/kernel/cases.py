"""A case-control sample, on which a kernel's lengths are learnt where events are rare.

A block of ordinary rows would hold two or three events, and show nothing. Thinning the other rows only shifts the log
odds of an event, which are close to the log of its rate, so the lengths carry over.
"""

from functools import partial

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import Logistic
from polyak.engine.rows import frozen
from polyak.io.block import ABSENT, Block
from polyak.io.source import MemorySource
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows

_RARE_SHARE = 0.05  # of the weight
_CONTROLS, _FEWEST_CASES = 3, 20  # for each case; with fewer cases, no sample shows a length


def cases_and_controls(problem: Problem, loss: Loss, drawn: Block) -> tuple[Problem, Block] | None:
    """Return a stand-in that tells events from other rows, and its rows, if events are rare among those drawn."""
    if not (loss.classifies or loss.log_link) or problem.outputs > 1:
        return None
    weights = drawn.full_weights()
    usual = float(loss.classifies and np.average(drawn.y, weights=weights) > 0.5)
    if np.average(drawn.y != usual, weights=weights) >= _RARE_SHARE:
        return None
    events = problem.design.where(partial(_differs, usual))
    if events.size < _FEWEST_CASES:
        return None
    cases = events.sample(drawn.size // (1 + _CONTROLS)).block
    controls = np.random.default_rng(problem.seed).permutation(np.flatnonzero(drawn.y == usual))
    pool = Block.join([cases, drawn.take(np.sort(controls[: _CONTROLS * cases.size]))])
    pool = pool._replace(y=frozen(1.0 * (pool.y != usual)), weights=ABSENT)
    pool = pool._replace(offsets=frozen(-pool.offsets)) if usual else pool
    return Problem.of(MemorySource(pool), Logistic(), problem.penalty, seed=problem.seed), pool


def _differs(usual: float, rows: DesignRows) -> np.ndarray:
    return np.asarray(rows.y != usual)
