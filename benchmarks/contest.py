"""What a row of the benchmark table is made of, and how one problem is raced."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from clock import timed


@dataclass(frozen=True)
class Outcome:
    """Both sides' seconds on one problem. With `cut_off`, the peer was stopped, so the ratio is a lower bound."""

    problem: str
    ours: float
    peer: str
    theirs: float
    cut_off: bool = False

    @property
    def ratio(self):
        return self.theirs / self.ours


@dataclass(frozen=True)
class Row:
    """A call and the ratio that it aims for, on each problem or `in_mean`.

    `outcomes(wanted)` yields an outcome for each of its problems whose name `wanted` accepts.
    """

    call: str
    target: float
    outcomes: Callable[[Callable[[str], bool]], Iterable[Outcome]]
    in_mean: bool = False


def fastest(ladders, reached, limit=20.0):
    """Return the name and seconds of the quickest call whose result has `reached` the goal, and whether none did.

    A ladder lists one peer's calls from its cheapest setting to its most exact. It is abandoned once a rung is slower
    than the best so far, so the likeliest winner should come first. If nobody arrives, the peer is credited with the
    longest of its failures.
    """
    best, failure = (math.inf, ""), (0.0, "")
    for name, ladder in ladders.items():
        for call in ladder:
            seconds, result = timed(call, most=1)
            if reached(result):
                best = min(best, (min(seconds, timed(call, most=200)[0]) if seconds < 1 else seconds, name))
                break
            failure = max(failure, (seconds, name))
            if seconds > min(best[0], limit):
                break
    seconds, name = best if best[1] else failure
    return name, seconds, not best[1]


def contest(problem, ours, ladders, reached, limit=20.0):
    """Time our one call, which must reach the same goal, against the fastest peer."""
    if not reached(ours()):  # this call also loads the compiled loops
        raise AssertionError(f"polyak did not reach the goal on {problem}")
    return Outcome(problem, timed(ours, most=200)[0], *fastest(ladders, reached, limit))
