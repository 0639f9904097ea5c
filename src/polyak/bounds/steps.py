"""Step sizes, however they were given, handed to the recursions a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyak.bounds.checks import Counts, Floats, non_negative, positive
from polyak.errors import InputError

BLOCK = 1 << 15  # long enough to hide Python's overhead, short enough to stay in the CPU's cache
_FIXED_POINT_ROUNDS = 20  # each gains a factor of 1 + ln(n / singles), and the answer is rounded anyway


@dataclass(frozen=True)
class PowerLaw:
    """The steps are γₖ = C·k^−alpha for k = 1, 2, …"""

    C: float
    alpha: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "C", positive("C", self.C))
        object.__setattr__(self, "alpha", non_negative("alpha", self.alpha))
        if self.alpha > 1:
            raise InputError(f"alpha must lie between 0 and 1, got {self.alpha:g}")

    def __call__(self, k: Floats) -> Floats:
        return self.C * k**-self.alpha


Steps = PowerLaw | tuple[float, float] | Sequence[float] | Floats | Callable[[Any], Any]
Schedule = Callable[[Floats], Floats]


class Strides(NamedTuple):
    """Strides are consecutive runs of steps. Within a stride the steps fall from `first` to `last`.

    Strides lie along the last axis. A leading axis, if there is one, holds schedules to be compared.
    """

    ends: Counts  # the number k of each stride's last step
    length: Floats
    first: Floats
    last: Floats

    @property
    def single_steps(self) -> bool:
        return bool(self.ends[-1] - self.ends[0] + self.length[0] == self.ends.size)

    def head(self, count: int) -> "Strides":
        return Strides(self.ends[:count], self.length[:count], self.first[..., :count], self.last[..., :count])

    def locate(self, n: Counts) -> Counts:
        """Find the strides that end at one of the sorted step numbers `n`."""
        start, stop = np.searchsorted(n, [self.ends[0], self.ends[-1] + 1])
        return np.searchsorted(self.ends, n[start:stop])

    def peaks(self, start: float | Floats, values: Floats) -> Floats:
        """Return the most that a quantity can be before any step of each stride, given its values at the strides' ends.

        This relies on the maps, which cross each stride by a monotone sequence.
        """
        before = shifted(start, values)
        return before if self.single_steps else np.where(self.length > 1, np.maximum(before, values), before)


def shifted(start: float | Floats, values: Floats) -> Floats:
    """Return the predecessor of each value along the last axis."""
    before = np.empty_like(values)
    before[..., 0] = start
    before[..., 1:] = values[..., :-1]
    return before


def as_schedule(steps: Steps, n: int) -> Schedule:
    """Return a function from an array of step numbers, none above `n`, to their step sizes."""
    if isinstance(steps, PowerLaw):
        return steps
    if isinstance(steps, tuple) and len(steps) == 2:
        return PowerLaw(*steps)
    if callable(steps):
        return lambda k: _checked(k, _call(steps, k))
    sizes = np.asarray(steps)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iuf":
        raise InputError("steps must be a pair (C, alpha), a one-dimensional array of numbers or a function of k")
    if sizes.size < n:
        raise InputError(f"n = {n} needs as many step sizes, but the array holds {sizes.size}")
    return lambda k: _checked(k, sizes[int(k[0]) - 1 : int(k[-1])].astype(np.float64))


def single_steps(schedule: Schedule, n: int, cut: int) -> Iterator[Strides]:
    """Yield steps 1 to n as strides of length one, in blocks of which none straddles step `cut`."""
    ones = np.ones(BLOCK)
    for begin, end in ((0, cut), (cut, n)):
        for done in range(begin, end, BLOCK):
            k = np.arange(done + 1, min(done + BLOCK, end) + 1)
            sizes = schedule(k.astype(np.float64))
            yield Strides(k, ones[: k.size], sizes, sizes)


def long_strides(C: Floats, alpha: Floats, n: Counts, cut: int, budget: int) -> Iterator[Strides]:
    """Yield power laws side by side, in about `budget` strides. Each of `n`, and `cut`, ends a stride."""
    ends = np.union1d(_geometric_ends(int(n[-1]), budget), np.append(n, max(cut, 1)))
    length = np.diff(ends, prepend=0).astype(np.float64)
    first = C[:, None] * (ends - length + 1) ** -alpha[:, None]
    last = C[:, None] * ends.astype(np.float64) ** -alpha[:, None]
    for part in (ends <= cut, ends > cut):
        if part.any():
            yield Strides(ends[part], length[part], first[:, part], last[:, part])


def _geometric_ends(n: int, budget: int) -> Counts:
    """Take single steps at first, then strides of a fixed fraction of k, across which a power law hardly changes."""
    if n <= budget:
        return np.arange(1, n + 1)
    singles = 1.0
    for _ in range(_FIXED_POINT_ROUNDS):  # solve singles · (1 + ln(n / singles)) = budget
        singles = budget / (1 + math.log(n / singles))
    head = math.ceil(singles)
    return np.append(np.arange(1, head), np.geomspace(head, n, budget - head + 1).astype(np.int64))


def _call(function: Callable[[Any], Any], k: Floats) -> Floats:
    try:
        return np.array(np.broadcast_to(function(k), k.shape), dtype=np.float64)
    except (TypeError, ValueError, IndexError):  # written for one k at a time
        return np.fromiter((function(int(one)) for one in k), np.float64, k.size)


def _checked(k: Floats, sizes: Floats) -> Floats:
    bad = np.flatnonzero(~((sizes > 0) & (sizes < np.inf)))
    if bad.size:
        raise InputError(f"step sizes must be finite and above 0, but step {k[bad[0]]:.0f} is {sizes[bad[0]]:g}")
    return sizes
