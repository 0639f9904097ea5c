"""The textbook methods, as users configure them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from polyak.engine import rules
from polyak.errors import InputError

Schedule = Callable[[int], float]
Callback = Callable[[int, np.ndarray, np.ndarray], object]
SAMPLINGS = ("replacement", "shuffle", "order", "importance", "stratified")


@dataclass(frozen=True)
class Method:
    """All the stochastic methods share these settings.

    step: C in the step size C·t^−decay, a function from t = 1, 2, … to the step size, or "auto".
    average: return the Polyak-Ruppert mean (θ₀ + … + θₙ₋₁)/n in place of θₙ.
    batch: rows in a mini-batch.
    radius: project every iterate, intercept included, on the ball of this radius.
    sampling: "replacement" (independent draws), "shuffle" (a new order each pass), "order" (as stored),
        "importance" (independent draws that favour long and heavy rows, corrected so as to stay unbiased), or
        "stratified" (the same chances, but each pass draws every row its expected number of times, to within 1).
    precondition: take the steps on whitened columns. Otherwise `step` and `radius` are in the data's own units.
    average_from: leave iterates before this one out of the mean.
    average_power: weight the k-th iterate in the mean by k to this power.
    include_newest: take the mean (θ₁ + … + θₙ)/n, which leaves out the start and not the newest iterate.
    callback: this is called as callback(t, θₜ, what the method would return now), after every `callback_every` steps.
    """

    step: float | str | Schedule = "auto"
    decay: float = 2 / 3
    average: bool = False
    batch: int = 1
    radius: float | None = None
    sampling: str = "replacement"
    precondition: bool = False
    _: KW_ONLY
    average_from: int = 0
    average_power: float = 0.0
    include_newest: bool = False
    callback: Callback | None = field(default=None, repr=False)  # a checkpoint knows its run by the repr
    callback_every: int = 1

    name: ClassVar[str]
    rule: ClassVar[Any]
    safe_step: ClassVar[float | None] = None  # as a share of 1/L, for methods whose theory gives one
    moves_sparsely: ClassVar[bool] = False  # stays unbiased if only the batch's own columns move

    def __post_init__(self) -> None:
        if not (callable(self.step) or self.step == "auto"):
            self._require("step", Real, lambda step: 0 < step < np.inf, 'a positive number, a function or "auto"')
        self._require("decay", Real, lambda decay: 0 <= decay <= 1, "between 0 and 1")
        self._require("batch", Integral, lambda batch: batch >= 1, "a whole number of at least 1")
        self._require("average", bool | np.bool_, lambda _: True, "True or False")
        self._require("average_from", Integral, lambda first: first >= 0, "a whole number")
        self._require("average_power", Real, lambda power: 0 <= power <= 10, "from 0 to 10")
        self._require("sampling", str, SAMPLINGS.__contains__, f"one of {', '.join(SAMPLINGS)}")
        self._require("radius", Real | None, lambda radius: radius is None or radius > 0, "a positive number")
        self._require("include_newest", bool | np.bool_, lambda _: True, "True or False")
        self._require("callback", object, lambda given: given is None or callable(given), "a function")
        self._require("callback_every", Integral, lambda every: every >= 1, "a whole number of at least 1")
        if (self.average_from or self.average_power or self.include_newest) and not self.average:
            raise InputError("`average_from`, `average_power` and `include_newest` need average=True")
        if self.callback_every != 1 and self.callback is None:
            raise InputError("`callback_every` needs a `callback`")
        if callable(self.step) and self.decay != type(self).decay:
            raise InputError("`decay` has no effect when `step` is a function; put the decay in the function")

    def _require(self, name: str, kind: Any, holds: Callable[[Any], bool], expected: str) -> None:
        value = getattr(self, name)
        if not (isinstance(value, kind) and holds(value)):
            raise InputError(f"`{name}` must be {expected}, not {value!r}")

    @property
    def draws_independently(self) -> bool:
        return self.sampling in ("replacement", "importance")

    @property
    def favours_rows(self) -> bool:
        return self.sampling in ("importance", "stratified")

    @property
    def first_averaged(self) -> int:
        return max(self.average_from, int(self.include_newest))

    def callback_steps(self, most: int) -> range:
        return range(self.callback_every, most + 1, self.callback_every) if self.callback else range(0)

    def update_rule(self) -> Any:
        return self.rule()

    def estimate(self, total: np.ndarray, shares: float, last: np.ndarray, steps: int) -> np.ndarray:
        """Return the average if one has begun, else the last iterate. `total` and `shares` leave out the last."""
        if self.include_newest and steps >= self.first_averaged:
            share = float(steps + 1 - self.first_averaged) ** self.average_power
            return (total + share * last) / (shares + share)
        return total / shares if shares else last.copy()

    def schedule(self, step: float | Schedule, done: int, count: int) -> np.ndarray:
        """Return the fields of `iterates.Step`, as rows, for steps done + 1 to done + count."""
        t, out = np.arange(done + 1.0, done + count + 1), np.zeros((3, count))
        if callable(step):
            out[0] = _tabulate(step, done, count)
            if not (np.isfinite(out[0]) & (out[0] >= 0)).all():
                raise InputError("the step function must return finite numbers that are not negative")
        else:
            out[0] = step / t**self.decay if self.decay else step
        out[1] = self.extras(t)
        if self.average:
            rank = t[max(0, self.first_averaged - done) :] - self.first_averaged
            out[2, count - len(rank) :] = rank**self.average_power if self.average_power else 1
        return out

    def extras(self, t: np.ndarray) -> np.ndarray | float:
        """Return the rule's own number for each of these steps."""
        return 0.0


@dataclass(frozen=True)
class SGD(Method):
    """θₜ = θₜ₋₁ − γₜgₜ (Robbins & Monro 1951), averaged by default (Ruppert 1988, Polyak & Juditsky 1992).

    implicit: take each row's slope where its step lands and not where it starts. No step size can then blow up.
    """

    average: bool = True
    _: KW_ONLY
    implicit: bool = False
    name = "sgd"
    moves_sparsely = True

    def update_rule(self) -> Any:
        return rules.ImplicitPlain() if self.implicit else rules.Plain()


@dataclass(frozen=True)
class Momentum(Method):
    """θₜ = θₜ₋₁ − γₜgₜ + mₜ(θₜ₋₁ − θₜ₋₂) (Polyak 1964). `momentum` is m, or a function from t to mₜ."""

    _: KW_ONLY
    momentum: float | Schedule = 0.9
    name = "momentum"
    rule = rules.HeavyBall

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.momentum):
            self._require("momentum", Real, lambda momentum: 0 <= momentum < 1, "at least 0 and below 1")

    def extras(self, t: np.ndarray) -> np.ndarray | float:
        return _tabulate(self.momentum, int(t[0]) - 1, len(t)) if callable(self.momentum) else self.momentum


@dataclass(frozen=True)
class GradientAveraging(Method):
    """θₜ = θₜ₋₁ − (γₜ/t) Σₖ≤ₜ gₖ."""

    name = "gradient_averaging"
    rule = rules.SummedGradients

    def extras(self, t: np.ndarray) -> np.ndarray:
        return t


@dataclass(frozen=True)
class AdaGrad(Method):
    """θₜ = θₜ₋₁ − γₜgₜ/(ε + √Σₖ≤ₜ gₖ²), coordinate by coordinate (Duchi, Hazan & Singer 2011)."""

    decay: float = 0.0
    _: KW_ONLY
    epsilon: float = 1e-8
    name = "adagrad"
    rule = rules.RootSumSquares
    moves_sparsely = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("epsilon", Real, lambda epsilon: 0 <= epsilon < np.inf, "a number that is not negative")

    def extras(self, t: np.ndarray) -> float:
        return self.epsilon


@dataclass(frozen=True)
class SAG(Method):
    """Step along the mean of every row's most recent gradient (Le Roux, Schmidt & Bach 2012)."""

    decay: float = 0.0
    name = "sag"
    rule = rules.TableMean
    safe_step = 1.0


@dataclass(frozen=True)
class SAGA(Method):
    """Use SAG's table to make the step unbiased (Defazio, Bach & Lacoste-Julien 2014)."""

    decay: float = 0.0
    name = "saga"
    rule = rules.TableCorrected
    safe_step = 1 / 3
    moves_sparsely = True


METHODS: dict[str, type[Method]] = {method.name: method for method in Method.__subclasses__()}


def named_method(name: str) -> Method:
    """Return a method with the settings that make it work on raw columns."""
    method = METHODS[name]
    if method.safe_step:  # SAG diverges unless its draws are independent
        return method(precondition=True, sampling="importance" if method is SAG else "stratified")
    decay = 0.0 if method is AdaGrad else 0.5
    return method(decay=decay, average=True, average_power=1, precondition=True, sampling="stratified")


def _tabulate(function: Schedule, done: int, count: int) -> np.ndarray:
    return np.fromiter(map(function, range(done + 1, done + count + 1)), np.float64, count)
