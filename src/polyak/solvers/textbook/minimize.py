"""Robbins-Monro on a noisy gradient that the user supplies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from polyak.engine import rules
from polyak.engine.iterates import PENDING_G, PENDING_H, Eager, Step, W, begin_step, flush, move_all
from polyak.engine.jit import INLINED, inline, kernel
from polyak.engine.threads import in_parallel, use_threads
from polyak.errors import DivergenceError, InputError, check_level
from polyak.objective.penalty import Penalty
from polyak.solvers.textbook.run import Iterates
from polyak.solvers.textbook.scaling import Excursions, critical_value, why_unscalable
from polyak.solvers.textbook.settings import METHODS, SGD, Method, Schedule

Oracle = Callable[[np.ndarray, np.random.Generator], Any]
_CHUNK = 20_000  # steps between chances to hear Ctrl-C
_LOOKS = 32  # at the running average, for its error bars
_CHECKPOINTS = 41  # ten a decade for the default number of steps
_SHOWN = 8  # coordinates, which fit on a line
_OVERFLOW = 1e150  # beyond which an iterate cannot be squared
_PROBE = 0.1  # the distance over which curvature is measured, as a share of the start's length
_ROUNDS, _DRAWS = 6, 16  # of power iteration, and of gradients in each; a step size needs only one digit


@dataclass(frozen=True, repr=False)
class Minimum:
    """With `replications`, every array but `checkpoints` gains a first axis of that length."""

    x: np.ndarray  # the average if the method averages, else the last iterate
    last: np.ndarray
    checkpoints: np.ndarray  # step counts
    x_path: np.ndarray  # `x` at each checkpoint
    last_path: np.ndarray
    step: float | Schedule  # as used
    stderr: np.ndarray  # of `x`, by random scaling; NaN if that does not hold, or the coordinate is still drifting
    why_no_errors: str  # empty if it holds for the method
    method: Method
    steps: int

    def __repr__(self) -> str:
        size = "from a function" if callable(self.step) else f"{self.step:.3g}·t^-{self.method.decay:.3g}"
        lines = [f"{self.method.name}: {self.steps:,} steps, of size {size}"]
        rows = {"x": self.x} | ({} if self.why_no_errors else {"stderr": self.stderr})
        if self.x.ndim > 1:
            lines[0] += f", in each of {len(self.x):,} replications"
            rows = {"mean x": self.x.mean(axis=0), "sd of x": self.x.std(axis=0)}
        lines += [f"{name:8}{np.array2string(row, precision=4, threshold=_SHOWN)}" for name, row in rows.items()]
        return "\n".join(lines)

    def intervals(self, level: float = 0.95) -> np.ndarray:
        """Return confidence intervals for the minimum, with a last axis of (lower, upper)."""
        check_level(level)
        if self.why_no_errors:
            raise InputError(f"random scaling gives no intervals for this run: {self.why_no_errors}")
        reach = critical_value(level) * self.stderr
        return np.stack([self.x - reach, self.x + reach], axis=-1)


def minimize(
    gradient: Oracle,
    x0: Any,
    method: Method | str = "sgd",
    steps: int = 10_000,
    *,
    l1: Any = 0.0,
    lower: Any = None,
    upper: Any = None,
    replications: int | None = None,
    checkpoints: Any = None,
    seed: int = 0,
    threads: int | None = None,
) -> Minimum:
    """Minimise a function known only through `gradient(x, rng)`, an unbiased estimate of its gradient at x.

    x is always a vector. If `gradient` is compiled with `numba.njit`, so is the whole loop, and replications run
    on all cores. A mini-batch is the mean of `method.batch` calls. `checkpoints` are the step counts at which to
    record the path; by default some forty, spaced evenly in logarithm.

    `l1` adds Σ l1·|x| to the function, and `lower` and `upper` confine x. Each is a number or a vector, and is applied
    by its proximal map after every step.
    """
    method = _checked(method)
    start = np.array(x0, np.float64, ndmin=1)
    if start.ndim != 1 or not np.isfinite(start).all():
        raise InputError("x0 must be a finite number or vector")
    for name, count in (("steps", steps), ("replications", 1 if replications is None else replications)):
        if not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"`{name}` must be a whole number of at least 1, not {count!r}")
    marks = np.unique(np.rint(np.geomspace(1, steps, _CHECKPOINTS)) if checkpoints is None else checkpoints).astype(
        np.int64
    )
    if len(marks) and not 1 <= marks[0] <= marks[-1] <= steps:
        raise InputError("`checkpoints` must lie between 1 and `steps`")

    penalty = _penalty(len(start), method, l1, lower, upper)
    start = penalty.clip(start)

    compiled = is_jitted(gradient)
    shape = np.shape(gradient(start.copy(), np.random.default_rng(seed)))
    if shape != start.shape and not (shape == () and len(start) == 1):
        raise InputError(f"the gradient has shape {shape}, but x0 has {start.shape}")
    step = _automatic_step(gradient, start, method, seed) if method.step == "auto" else method.step
    assert not isinstance(step, str)
    generators = np.random.default_rng(seed).spawn(replications or 1)
    runs = [(Iterates(method, start[None]), rng) for rng in generators]
    loop = _compiled_loop() if compiled else _loop
    obstacle = why_unscalable(method, steps) if penalty.smooth else "an `l1` or a bound can hold a coordinate still"
    excursions = Excursions(method, steps, 0 if obstacle else _LOOKS)
    which = slice(None) if replications else 0
    with use_threads(threads if compiled else 1):
        advance = partial(loop, gradient, _update if compiled else _update_kernel)
        paths = _follow(advance, runs, penalty, step, np.append(marks, steps), excursions, which)
    (x, last), (x_path, last_path) = paths[:, which, -1], paths[:, which, :-1]
    stderr = np.full(x.shape, np.nan) if obstacle else excursions.stderr()[which]
    return Minimum(x, last, marks, x_path, last_path, step, stderr, obstacle or "", method, steps)


def _checked(method: Method | str) -> Method:
    if isinstance(method, str) and method in METHODS:
        method = METHODS[method]()
    if not isinstance(method, Method):
        raise InputError(f"`method` must be sgd, momentum, gradient_averaging, adagrad or its object, not {method!r}")
    rule = method.update_rule()
    if rules.remembers(rule) or rules.looks_ahead(rule):
        raise InputError(f"this form of {method.name} needs rows of data and not just a gradient; use polyak.fit")
    if method.precondition or method.sampling != SGD.sampling:
        raise InputError("`precondition` and `sampling` apply to rows of data, so `minimize` cannot take them")
    return method


def _penalty(size: int, method: Method, l1: Any, lower: Any, upper: Any) -> Penalty:
    """Unlike a model's, this penalty covers every coordinate, as there is no intercept."""
    parts = 0.0, l1, -np.inf if lower is None else lower, np.inf if upper is None else upper
    try:
        l2, l1, lower, upper = (np.full(size, part, float) for part in parts)
    except (TypeError, ValueError):
        raise InputError(f"`l1`, `lower` and `upper` must each be a number, or a vector of length {size}") from None
    if not ((l1 >= 0) & (l1 < np.inf)).all():
        raise InputError("`l1` must be finite and not negative")
    if not ((lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
        raise InputError("`lower` and `upper` must leave room for a finite x")
    penalty = Penalty(l2, l1, lower, upper)
    if method.radius is not None and penalty.has_bounds:
        raise InputError("`radius` and bounds cannot be combined")
    return penalty


def _follow(
    loop: Callable[..., None],
    runs: list[tuple[Iterates, Any]],
    penalty: Penalty,
    step: float | Schedule,
    marks: np.ndarray,
    excursions: Excursions,
    which: slice | int,
) -> np.ndarray:
    """Advance all the runs, and return their paths as [averaged or last, replication, mark, coordinate]."""
    first = runs[0][0]
    method, size = first.method, first.vectors.shape[2]
    held = [(state.eager(penalty, np.ones((1, size), bool)), rng) for state, rng in runs]
    paths, done = np.empty((2, len(runs), len(marks), size)), 0

    def take(schedule: np.ndarray, run: tuple[Eager, np.random.Generator]) -> None:
        loop(first.rule, *run, method.batch, schedule)

    calls = method.callback_steps(marks[-1])
    for mark in np.unique([*marks, *excursions.stops, *calls]):
        while done < mark:
            schedule = method.schedule(step, done, min(_CHUNK, int(mark - done)))
            list(in_parallel(partial(take, schedule), held))
            done += schedule.shape[1]
            if not all(np.abs(state.vectors[W]).max() < _OVERFLOW for state, _ in runs):
                raise DivergenceError(f"{method.name} diverged within {done} steps. Use a smaller step, or a radius")
        for state, _ in runs:
            state.steps = done
        results, lasts = np.array([[state.result[0], state.last[0]] for state, _ in runs]).swapaxes(0, 1)
        paths[:, :, marks == mark] = np.array([results, lasts])[:, :, None]
        if mark in excursions.stops:
            excursions.add(done, results)
        if method.callback and done in calls:
            method.callback(done, lasts[which], results[which])
    return paths


def _loop(gradient: Any, update: Any, rule: Any, iterate: Eager, rng: Any, batch: int, schedule: np.ndarray) -> None:
    """This runs as it stands around a Python gradient, and is compiled around a compiled one."""
    x, pending = iterate.vectors[W, 0], iterate.vectors[PENDING_G, 0]
    seen = np.empty_like(x)  # a copy, in case the gradient writes to its argument
    for s in range(schedule.shape[1]):
        for _ in range(batch):
            seen[:] = x
            pending += gradient(seen, rng)
        update(rule, iterate, batch, schedule, s)


@cache
def _compiled_loop() -> Callable[..., None]:
    return numba.njit(_loop, nogil=True)


@inline
def _take_step(rule: Any, iterate: Eager, batch: int, schedule: np.ndarray, s: int) -> None:
    step, v = Step(schedule[0, s], schedule[1, s], schedule[2, s]), iterate.vectors
    for j in range(v.shape[2]):
        v[PENDING_G, 0, j] = v[PENDING_H, 0, j] = v[PENDING_G, 0, j] / batch
    begin_step(iterate, rule, step)
    move_all(iterate, rule, step)
    if s == schedule.shape[1] - 1:
        flush(iterate, rule)


_update = numba.njit(_take_step, **INLINED)
_update_kernel = kernel(_take_step)


def _automatic_step(gradient: Oracle, start: np.ndarray, method: Method, seed: int) -> float:
    """Return 1/L, with L found by power iteration on differences of gradients that share their noise."""
    size = _PROBE * (float(np.linalg.norm(start)) or 1.0)
    if isinstance(method.update_rule(), rules.RootSumSquares):
        return max(1.0, size / _PROBE)  # AdaGrad's step is a distance

    def change(direction: np.ndarray, draw: int) -> np.ndarray:
        far, near = (gradient(start + k * size * direction, np.random.default_rng([seed, draw])) for k in (1, 0))
        return np.atleast_1d(far - near) / size

    direction, curvature = np.random.default_rng(seed).normal(size=len(start)), 0.0
    for _ in range(_ROUNDS):
        changes = np.array([change(direction / np.linalg.norm(direction), draw) for draw in range(_DRAWS)])
        direction = changes.mean(axis=0)
        if not np.linalg.norm(direction) > 0:
            raise InputError("the gradient does not change near x0, so no step can be chosen; give the method one")
        curvature = float((changes**2).sum(axis=1).mean() / np.linalg.norm(direction))  # noisy curvature counts more
    momentum = np.mean(method.extras(np.ones(1))) if isinstance(method.update_rule(), rules.HeavyBall) else 0
    return float((1 - momentum) / curvature)
