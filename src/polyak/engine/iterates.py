"""Two ways to hold the parameters during a stochastic run, so that a step can cost only its rows' non-zeros.

Both keep `vectors[layer, output, 1 + column]`. The running sum of iterates is stored less a multiple of the current
values, so a coordinate that does not move needs no attention to stay in the average.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.coordinates import shrink
from polyak.engine.jit import generic, inline
from polyak.engine.rows import Rows, add, add_twice, dot, entry, span, squared_length
from polyak.engine.rules import move, recipe, step_scale, uses_u

W, U, SUM, PENDING_G, PENDING_H = range(5)
WW, WU, UW, UU, SUM_W, SUM_U, NORM_WW, NORM_WU, NORM_UU, SHARES = range(10)
_DRIFT = 1e5  # inverting the basis loses as many digits as its determinant is far from 1, and five can be spared
_PROJECTION_STEPS, _ON_THE_BALL = 50, 1e-13  # equal steps need one of them


class Step(NamedTuple):
    size: float
    extra: float  # the rule's own
    share: float  # the weight in the average of the iterate that this step leaves


class Lazy(NamedTuple):
    """This layout serves a linear rule with one ridge for all columns.

    Every untouched coordinate's (w, u) then undergoes the same 2×2 map, so the maps are multiplied up in `scalars`
    and the vectors hold (w, u) in that moving basis. Projection rescales the basis. Intercepts are held as they are.
    """

    vectors: np.ndarray
    scalars: np.ndarray
    ridge: float
    radius: float
    intercept: bool
    averaging: bool

    def margin(self, rule: Any, rows: Rows, i: int, k: int) -> float:
        z = self.vectors[W, k, 0] + self.scalars[WW] * dot(rows, i, self.vectors[W, k, 1:])
        return z + self.scalars[WU] * dot(rows, i, self.vectors[U, k, 1:]) if uses_u(rule) else z

    def begin_step(self, rule: Any, step: Step) -> None:
        s = self.scalars
        s[SUM_W] += step.share * s[WW]
        s[SHARES] += step.share
        ww, wu, uw, uu, _, _, _ = recipe(rule, step.size, self.ridge, step.extra)
        if uses_u(rule):
            s[SUM_U] += step.share * s[WU]
            s[WW], s[UW] = ww * s[WW] + wu * s[UW], uw * s[WW] + uu * s[UW]
            s[WU], s[UU] = ww * s[WU] + wu * s[UU], uw * s[WU] + uu * s[UU]
        else:
            s[WW] *= ww
        determinant = s[WW] * s[UU] - s[WU] * s[UW]
        if not max(1.0, abs(s[WW] * s[UU])) / _DRIFT < abs(determinant) < _DRIFT:
            flush(self, rule)

    def kick(self, rule: Any, step: Step, rows: Rows, i: int, k: int, g: float, h: float) -> None:
        v, s = self.vectors, self.scalars
        v[PENDING_G, k, 0] += g
        v[PENDING_H, k, 0] += h
        _, _, _, _, wg, wh, uh = recipe(rule, step.size, self.ridge, step.extra)
        if uses_u(rule):
            on_w, on_u, determinant = wg * g + wh * h, uh * h, s[WW] * s[UU] - s[WU] * s[UW]
            first, second = (s[UU] * on_w - s[WU] * on_u) / determinant, (s[WW] * on_u - s[UW] * on_w) / determinant
        else:
            first, second = wg / s[WW] * g, 0.0
        if self.radius < np.inf:
            along_w, along_u = dot(rows, i, v[W, k, 1:]), dot(rows, i, v[U, k, 1:]) if uses_u(rule) else 0.0
            length = squared_length(rows, i)
            s[NORM_WW] += first * (2 * along_w + first * length)
            s[NORM_WU] += first * along_u + second * (along_w + first * length)
            s[NORM_UU] += second * (2 * along_u + second * length)
        summed = -s[SUM_W] * first - s[SUM_U] * second
        if uses_u(rule):
            add_twice(rows, i, first, v[W, k, 1:], second, v[U, k, 1:])
            if self.averaging:
                add(rows, i, summed, v[SUM, k, 1:])
        elif self.averaging:
            add_twice(rows, i, first, v[W, k, 1:], summed, v[SUM, k, 1:])
        else:
            add(rows, i, first, v[W, k, 1:])

    def end_step(self, rule: Any, step: Step, rows: Rows, batch: np.ndarray, output_count: int) -> None:
        v, s, norm = self.vectors, self.scalars, 0.0
        for k in range(output_count):
            if self.intercept:
                v[SUM, k, 0] += step.share * v[W, k, 0]
                g, h = v[PENDING_G, k, 0], v[PENDING_H, k, 0]
                v[W, k, 0], v[U, k, 0], _ = move(rule, v[W, k, 0], v[U, k, 0], g, h, step.size, 0.0, step.extra, 1.0)
                norm += v[W, k, 0] ** 2
            v[PENDING_G, k, 0] = v[PENDING_H, k, 0] = 0
        if self.radius < np.inf:
            norm += s[WW] ** 2 * s[NORM_WW] + 2 * s[WW] * s[WU] * s[NORM_WU] + s[WU] ** 2 * s[NORM_UU]
            if norm > self.radius**2:
                factor = self.radius / np.sqrt(norm)
                s[WW] *= factor
                s[WU] *= factor
                for k in range(output_count):
                    v[W, k, 0] *= factor

    def flush(self, rule: Any) -> None:
        v, s = self.vectors, self.scalars
        ww, wu, uw, uu, sum_w, sum_u = s[WW], s[WU], s[UW], s[UU], s[SUM_W], s[SUM_U]
        norm_ww = norm_wu = norm_uu = 0.0
        for k in range(v.shape[1]):
            values, others, sums = v[W, k, 1:], v[U, k, 1:], v[SUM, k, 1:]
            for j in range(len(values)):
                first, second = values[j], others[j] if uses_u(rule) else 0.0
                sums[j] += sum_w * first + sum_u * second
                w, u = ww * first + wu * second, uw * first + uu * second
                values[j] = w
                if uses_u(rule):
                    others[j] = u
                norm_ww, norm_wu, norm_uu = norm_ww + w * w, norm_wu + w * u, norm_uu + u * u
        s[WW] = s[UU] = 1
        s[WU] = s[UW] = s[SUM_W] = s[SUM_U] = 0
        s[NORM_WW], s[NORM_WU], s[NORM_UU] = norm_ww, norm_wu, norm_uu


class Eager(NamedTuple):
    """This layout serves any rule and penalty: gradients gather in a buffer, then each coordinate moves by itself.

    With `spreads`, only the batch's own columns move. Each then takes its penalty, and its share of a remembered
    mean, scaled up by how seldom it is touched, which leaves the step unbiased (Leblond et al. 2017).
    """

    vectors: np.ndarray
    scalars: np.ndarray
    l2: np.ndarray
    l1: np.ndarray
    lower: np.ndarray  # [output, parameter], as is `upper`: equal bounds hold a parameter fixed
    upper: np.ndarray
    spreads: np.ndarray  # 1 / the chance that a batch touches each parameter; empty to move all of them every step
    touched: np.ndarray
    radius: float

    def margin(self, rule: Any, rows: Rows, i: int, k: int) -> float:
        return self.vectors[W, k, 0] + dot(rows, i, self.vectors[W, k, 1:])

    def begin_step(self, rule: Any, step: Step) -> None:
        self.scalars[SUM_W] += step.share
        self.scalars[SHARES] += step.share

    def kick(self, rule: Any, step: Step, rows: Rows, i: int, k: int, g: float, h: float) -> None:
        sums_g, sums_h = self.vectors[PENDING_G, k], self.vectors[PENDING_H, k]
        sums_g[0] += g
        add(rows, i, g, sums_g[1:])
        if uses_u(rule):
            sums_h[0] += h
            add(rows, i, h, sums_h[1:])

    def end_step(self, rule: Any, step: Step, rows: Rows, batch: np.ndarray, output_count: int) -> None:
        if not len(self.spreads):
            move_all(self, rule, step)
            return
        for k in range(output_count):
            _move_one(self, rule, step, k, np.uint64(0), 0.0, 1.0)
        for i in batch:
            start, stop = span(rows, i)
            for position in range(start, stop):
                j = entry(rows, i, position)[0] + np.uint64(1)
                if len(batch) == 1 or not self.touched[j]:
                    self.touched[j] = len(batch) > 1
                    for k in range(output_count):
                        _move_one(self, rule, step, k, j, 0.0, self.spreads[j])
        if len(batch) > 1:
            for i in batch:
                start, stop = span(rows, i)
                for position in range(start, stop):
                    self.touched[entry(rows, i, position)[0] + np.uint64(1)] = False

    def flush(self, rule: Any) -> None:
        v = self.vectors
        for k in range(v.shape[1]):
            for j in range(v.shape[2]):
                v[SUM, k, j] += self.scalars[SUM_W] * v[W, k, j]
        self.scalars[SUM_W] = 0


@inline
def move_all(iterate: Eager, rule: Any, step: Step) -> None:
    """Move every coordinate by its pending gradient, then project on the ball."""
    v, norm = iterate.vectors, 0.0
    for k in range(v.shape[1]):
        for j in range(np.uint64(v.shape[2])):
            norm += _move_one(iterate, rule, step, k, j, iterate.l2[j], 1.0) ** 2
    if norm > iterate.radius**2:
        ridge = _projecting_ridge(iterate, rule, step)
        for k in range(v.shape[1]):
            for j in range(v.shape[2]):
                excess = v[W, k, j] * (1 - 1 / (1 + ridge * step_scale(rule, v[U, k, j], step.extra)))
                v[SUM, k, j] += iterate.scalars[SUM_W] * excess
                v[W, k, j] -= excess


@inline
def _projecting_ridge(iterate: Eager, rule: Any, step: Step) -> float:
    """Find the ridge whose proximal step lands on the ball, by Newton's method on the reciprocal of the norm.

    That projects in the metric of the steps. With unequal steps, the nearest point would not lead to the optimum.
    """
    v, ridge = iterate.vectors, 0.0
    for _ in range(_PROJECTION_STEPS):
        norm = fall = 0.0
        for k in range(v.shape[1]):
            for j in range(v.shape[2]):
                scale = step_scale(rule, v[U, k, j], step.extra)
                kept = 1 / (1 + ridge * scale)
                norm += (v[W, k, j] * kept) ** 2
                fall += (v[W, k, j] * kept) ** 2 * scale * kept
        excess = np.sqrt(norm) / iterate.radius - 1
        if excess < _ON_THE_BALL:
            break
        ridge += excess * norm / fall
    return ridge


@inline
def _move_one(iterate: Eager, rule: Any, step: Step, k: int, j: Any, ridge: float, spread: float) -> float:
    """Whatever part of the ridge is not passed as `ridge` is applied through the proximal map."""
    v, old = iterate.vectors, iterate.vectors[W, k, j]
    g, h = v[PENDING_G, k, j], v[PENDING_H, k, j] if uses_u(rule) else 0.0
    w, u, size = move(rule, old, v[U, k, j] if uses_u(rule) else 0.0, g, h, step.size, ridge, step.extra, spread)
    keep = 1 / (1 + size * spread * (iterate.l2[j] - ridge))
    w = shrink(keep * w, keep * size * spread * iterate.l1[j], iterate.lower[k, j], iterate.upper[k, j])
    v[W, k, j], v[PENDING_G, k, j] = w, 0.0
    v[SUM, k, j] -= iterate.scalars[SUM_W] * (w - old)
    if uses_u(rule):
        v[U, k, j], v[PENDING_H, k, j] = u, 0.0
    return w


@generic
def margin(iterate: Any, rule: Any, rows: Rows, i: int, k: int) -> float:
    raise NotImplementedError


@generic
def begin_step(iterate: Any, rule: Any, step: Step) -> None:
    """Add the current iterate to the average."""


@generic
def kick(iterate: Any, rule: Any, step: Step, rows: Rows, i: int, k: int, g: float, h: float) -> None:
    """Add g·xᵢ and h·xᵢ to this step's gradients for output k."""


@generic
def end_step(iterate: Any, rule: Any, step: Step, rows: Rows, batch: np.ndarray, output_count: int) -> None:
    """Finish the move."""


@generic
def flush(iterate: Any, rule: Any) -> None:
    """Make the W, U and SUM layers hold their plain values."""
