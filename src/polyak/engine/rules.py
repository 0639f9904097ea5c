"""Update rules, each stated once for a single coordinate.

A coordinate holds its value w and one more number u, whose meaning is the rule's. A step sees g, the mini-batch's
estimate of the loss's gradient, and h, the same sum scaled for adding to a mean over all rows. Most rules are
linear in these, and say so with a `Recipe`: that is what lets `iterates.Lazy` skip the coordinates a row leaves out.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import generic

# (w ← w, w ← u, u ← w, u ← u, w ← g, w ← h, u ← h)
Recipe = tuple[float, float, float, float, float, float, float]


class Plain(NamedTuple):
    """w ← w − γ(g + λw)."""

    def recipe(self, step: float, ridge: float, extra: float) -> Recipe:
        return 1 - step * ridge, 0.0, 0.0, 1.0, -step, 0.0, 0.0

    def uses_u(self) -> bool:
        return False


class ImplicitPlain(NamedTuple):
    """w ← (w − γg)/(1 + γλ), with each row's slope taken where its own step would land."""

    def recipe(self, step: float, ridge: float, extra: float) -> Recipe:
        keep = 1 / (1 + step * ridge)
        return keep, 0.0, 0.0, 1.0, -step * keep, 0.0, 0.0

    def uses_u(self) -> bool:
        return False

    def looks_ahead(self) -> bool:
        return True


class HeavyBall(NamedTuple):
    """w ← w − γ(g + λw) + m(w − u), where u is the previous w and `extra` is m."""

    def recipe(self, step: float, ridge: float, extra: float) -> Recipe:
        return 1 - step * ridge + extra, -extra, 1.0, 0.0, -step, 0.0, 0.0


class SummedGradients(NamedTuple):
    """u ← u + g + λw, then w ← w − (γ/t)u, where `extra` is t."""

    def recipe(self, step: float, ridge: float, extra: float) -> Recipe:
        return 1 - step / extra * ridge, -step / extra, ridge, 1.0, -step / extra, 0.0, 1.0


class TableMean(NamedTuple):
    """In SAG, u is the mean of every row's last gradient: u ← u + h, then w ← w − γ(u + λw)."""

    def recipe(self, step: float, ridge: float, extra: float) -> Recipe:
        return 1 - step * ridge, -step, 0.0, 1.0, 0.0, -step, 1.0

    def remembers(self) -> bool:
        return True


class TableCorrected(NamedTuple):
    """In SAGA, g is the change in the batch's gradients: w ← w − γ(g + u + λw), then u ← u + h."""

    def recipe(self, step: float, ridge: float, extra: float) -> Recipe:
        return 1 - step * ridge, -step, 0.0, 1.0, -step, 0.0, 1.0

    def remembers(self) -> bool:
        return True


class RootSumSquares(NamedTuple):
    """In AdaGrad, u ← u + (g + λw)², then w ← w − γ(g + λw)/(ε + √u), where `extra` is ε."""

    def move(
        self, w: float, u: float, g: float, h: float, step: float, ridge: float, extra: float, spread: float
    ) -> tuple[float, float, float]:
        g += ridge * w
        u += g * g
        own_step = step / (extra + np.sqrt(u)) if u > 0 else 0.0
        return w - own_step * g, u, own_step

    def step_scale(self, u: float, extra: float) -> float:
        return float(1 / max(extra + np.sqrt(u), 1e-100))


@generic
def recipe(rule: Any, step: float, ridge: float, extra: float) -> Recipe:
    raise NotImplementedError


@generic
def move(
    rule: Any, w: float, u: float, g: float, h: float, step: float, ridge: float, extra: float, spread: float
) -> tuple[float, float, float]:
    """Return the new w and u, and the step that a proximal map should use. `spread` multiplies u's pull on w."""
    ww, wu, uw, uu, wg, wh, uh = recipe(rule, step, ridge, extra)
    return ww * w + wu * spread * u + wg * g + wh * h, uw * w + uu * u + uh * h, step


@generic
def step_scale(rule: Any, u: float, extra: float) -> float:
    """Return a coordinate's own step over the common one."""
    return 1.0


@generic
def uses_u(rule: Any) -> bool:
    return True


@generic
def remembers(rule: Any) -> bool:
    """Say whether g and h are changes since each row's last visit, which takes a table of slopes."""
    return False


@generic
def looks_ahead(rule: Any) -> bool:
    """Say whether slopes are implicit."""
    return False
