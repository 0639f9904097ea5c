"""The one objective that every solver minimises: a design, a loss and a penalty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.loss import Loss, outputs
from polyak.features.dataset import Category
from polyak.io.block import Block
from polyak.io.source import Source
from polyak.objective.design import Collector, Design
from polyak.objective.penalty import Penalty

_RAREST_SHARE = 1e-9  # of a class, so that a sample that lacks one still has a finite start


class Point(NamedTuple):
    """The objective at theta. With a smoothed loss, `value` is the smoothed objective."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray  # of the loss and the penalty's smooth part; zero for parameters that are held fixed
    mean_loss: float
    excess: float  # the exact objective, less `value`
    room: float  # how far the tangent plane could rise and still lie under the exact loss
    collected: Any = None


@dataclass(frozen=True)
class Problem:
    """Minimise Σ vᵢ loss(yᵢ, uᵢ·theta + offsetᵢ) / Σ vᵢ + penalty(theta), over the design's rows u.

    theta is [output, 1 + column], with each output's intercept first.
    """

    design: Design
    loss: Loss
    penalty: Penalty
    free: np.ndarray  # shaped like theta; False holds a parameter at zero
    seed: int = 0

    @classmethod
    def of(
        cls,
        source: Source,
        loss: Loss,
        penalty: Penalty,
        intercept: bool = True,
        categories: Sequence[Category] = (),
        seed: int = 0,
    ) -> "Problem":
        free = np.ones((outputs(loss.part), source.width + 1), bool)
        free[:, 0] = intercept
        return cls(Design(source, intercept, categories, len(free), seed), loss, penalty, free, seed)

    def on(self, block: Block) -> "Problem":
        """The same objective over other rows."""
        return replace(self, design=self.design.on(block))

    def on_sample(self, size: int) -> "Problem":
        return self.on(self.design.sample(size).block)

    def in_columns(self, design: Design, penalty: Penalty) -> "Problem":
        """The same loss on a design with other columns, all of which are free."""
        free = np.ones((self.outputs, design.width + 1), bool)
        free[:, 0] = self.free[:, 0]
        return replace(self, design=design, penalty=penalty, free=free)

    @property
    def outputs(self) -> int:
        return len(self.free)

    @property
    def movable(self) -> np.ndarray:
        """The parameters that are free for some output."""
        return np.asarray(self.free.any(axis=0))

    @cached_property
    def all_free(self) -> bool:
        return bool(self.free.all())

    @property
    def symmetric(self) -> bool:
        """Whether adding one vector to every class's parameters leaves the loss the same and the optimum sums to 0."""
        return self.outputs > 1 and self.penalty.smooth and bool((self.free == self.free[0]).all())

    def start(self) -> np.ndarray:
        """The model with no columns, or near it."""
        targets, theta = self.design.targets, np.zeros(self.free.shape)
        means = targets.totals / targets.weight
        if self.outputs > 1:
            logs = np.log(np.maximum(means, _RAREST_SHARE))
            theta[:, 0] = logs - (logs.mean() if self.free[0, 0] else logs[0])
        elif self.loss.log_link:
            theta[0, 0] = self.loss.link(max(targets.totals[0] / targets.exposure, 1e-300))
        else:
            mean = min(max(means[0], _RAREST_SHARE), 1 - _RAREST_SHARE) if self.loss.classifies else means[0]
            theta[0, 0] = self.loss.link(mean) - targets.offsets / targets.weight
        theta[:, 0] *= self.free[:, 0]
        return self.penalty.clip(theta)

    def evaluate(self, theta: np.ndarray, collector: Collector | None = None, gradient: bool = True) -> Point:
        """One pass over the data."""
        sums, slopes, collected = self.design.sweep(self.loss, theta, gradient, collector)
        weight, pull = self.design.weight, self.penalty.gradient(theta)
        mean_loss, excess, room = (total / weight for total in sums)
        if gradient:
            slopes *= 1 / weight
            slopes += pull
            if not self.all_free:
                slopes *= self.free
        return Point(theta, mean_loss + self.penalty.value(theta, pull), slopes, mean_loss, excess, room, collected)
