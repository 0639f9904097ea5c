"""Theorems 1 to 7 as recursions: chain the one-step maps, and add up what each theorem needs along the way.

Each theorem yields, block by block, its bounds at those of `run.n` that lie in the block, so one pass serves every
n and memory does not grow with the run. The sums are written for strides; a single step is a stride of length one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Counts, Floats
from polyak.bounds.steps import Strides, shifted

Start = float | Floats


class Maps(Protocol):
    """Carry a bound across a block, giving its value after each stride. The modules `stepwise` and `strided` do."""

    def distance(self, c: Constants, strides: Strides, u: Start) -> Floats:
        """Bound E‖θ − θ*‖² under strong convexity and smoothness."""

    def affine(self, strides: Strides, rate: Floats, term: Floats, u: Start, cap: float) -> Floats:
        """Apply u ↦ min((1 + rate)₊·u + term, cap) at each step, given each stride's worst rate and term."""

    def fourth_moment(self, c: Constants, strides: Strides, u_before: Floats, w: Start) -> Floats:
        """Bound E‖θ − θ*‖⁴ under strong convexity and smoothness."""

    def convex_distance(self, c: Constants, strides: Strides, u: Start) -> tuple[Floats, Floats]:
        """Bound E‖θ − θ*‖² under smoothness alone, and also the noise V in δₖ ≤ δₖ₋₁ − 2γ·gapₖ₋₁ + γ²V."""

    def gap(self, c: Constants, strides: Strides, u_before: Floats, u: Floats, v: Start) -> Floats:
        """Bound E f(θ) − f(θ*) by the descent lemma, with gradients limited by B if it is known, else by sigma."""


@dataclass(frozen=True)
class Course:
    """The recursions follow these steps with these maps, and report at each n."""

    maps: Maps
    blocks: Callable[[], Iterator[Strides]]
    n: Counts  # sorted and distinct
    average_from: int = 0  # the end of a block


def theorem1(c: Constants, run: Course) -> Iterator[Floats]:
    return _follow(partial(run.maps.distance, c), c.delta0, run)


def paper_recursion(c: Constants, run: Course) -> Iterator[Floats]:
    """Follow recursion (6) of the paper, which is stated for single steps."""

    def advance(strides: Strides, u: Start) -> Floats:
        rate = 2 * (c.L * strides.last) ** 2 - 2 * c.mu * strides.last
        return run.maps.affine(strides, rate, 2 * (c.sigma * strides.last) ** 2, u, math.inf)

    return _follow(advance, c.delta0, run)


def theorem2(c: Constants, run: Course) -> Iterator[Floats]:
    def advance(strides: Strides, u: Start) -> Floats:
        return run.maps.affine(strides, -2 * c.mu * strides.last, (c.B * strides.first) ** 2, u, np.square(c.B / c.mu))

    return _follow(advance, c.delta0, run)


def theorem3(c: Constants, run: Course) -> Iterator[Floats]:
    u_chain, w_chain, inverse_steps = _Chain(c.delta0), _Chain(c.w0), _Chain(0.0)
    drift, variance, plain = _Sum(), _Sum(), _Sum()
    for strides in run.blocks():
        u = run.maps.distance(c, strides, u_chain.value)
        u_before = u_chain.extend(strides, u)
        root = np.sqrt(u_before)
        # How far the gradient is from its linearisation at θ*.
        remainder: Start = 0.0
        if c.M > 0:
            w_before = w_chain.extend(strides, run.maps.fourth_moment(c, strides, u_before, w_chain.value))
            remainder = np.fmin(c.M / 2 * np.sqrt(w_before), (c.L - c.mu) * root)
        if strides.ends[-1] <= run.average_from:
            continue
        at = strides.locate(run.n)
        averaged = strides.ends[at] - run.average_from
        excess = (
            np.sqrt(u[..., at]) / strides.last[..., at]
            + drift.add(root * np.abs(inverse_steps.changes(1 / strides.last)) + strides.length * remainder, at)
            + np.sqrt(c.L - c.mu) * np.sqrt((c.L + c.mu) * variance.add(strides.length * u_before, at))
        )
        linearised = np.sqrt(c.trace / averaged) + excess / (c.mu * averaged)
        yield np.fmin(linearised, plain.add(strides.length * root, at) / averaged) ** 2


def theorem4(c: Constants, run: Course) -> Iterator[Floats]:
    return _last_gap(replace(c, B=math.inf), run)


def theorem5(c: Constants, run: Course) -> Iterator[Floats]:
    return _last_gap(c, run)


def theorem6(c: Constants, run: Course) -> Iterator[Floats]:
    return _average_gap(replace(c, B=math.inf), run)


def theorem7(c: Constants, run: Course) -> Iterator[Floats]:
    return _average_gap(replace(c, L=math.inf), run)


RECURSIONS = {1: theorem1, 2: theorem2, 3: theorem3, 4: theorem4, 5: theorem5, 6: theorem6, 7: theorem7}


def _follow(advance: Callable[[Strides, Start], Floats], start: Start, run: Course) -> Iterator[Floats]:
    """Chain a bound on the last iterate, which needs no sums."""
    for strides in run.blocks():
        u = advance(strides, start)
        start = u[..., -1]
        yield u[..., strides.locate(run.n)]


class _Chain:
    """This sequence continues from one block into the next."""

    def __init__(self, value: Start) -> None:
        self.value = value

    def extend(self, strides: Strides, values: Floats) -> Floats:
        """Append the values after each stride, and return the largest before any step of each."""
        start, self.value = self.value, values[..., -1]
        return strides.peaks(start, values)

    def changes(self, values: Floats) -> Floats:
        """Append the values, and return how much each differs from the one before."""
        start, self.value = self.value, values[..., -1]
        return values - shifted(start, values)


class _Sum:
    """This sum continues from one block into the next."""

    def __init__(self) -> None:
        self.total: Start = 0.0

    def add(self, terms: Floats, at: Counts) -> Floats:
        """Add a block's terms, and return the partial sums at the given positions."""
        sums = np.cumsum(terms, axis=-1)[..., at] if at.size else terms[..., :0]
        sums, self.total = sums + self.total, self.total + terms.sum(axis=-1, keepdims=True)
        return sums


class _ConvexBlock(NamedTuple):
    strides: Strides
    u_before: Floats
    noise: Start
    v_before: Floats
    v: Floats


def _convex_blocks(c: Constants, run: Course) -> Iterator[_ConvexBlock]:
    """Bound the distance and the gap without strong convexity: from B if it is known, else from L and sigma."""
    u_chain, v_chain = _Chain(c.delta0), _Chain(c.L * c.delta0 / 2)
    for strides in run.blocks():
        if c.knows("B"):
            noise: Start = c.B * c.B
            u = np.cumsum(strides.length * (c.B * strides.first) ** 2, axis=-1) + np.expand_dims(u_chain.value, -1)
        else:
            u, noise = run.maps.convex_distance(c, strides, u_chain.value)
        u_before = u_chain.extend(strides, u)
        if c.knows("L"):
            v = run.maps.gap(c, strides, u_before, u, v_chain.value)
            v_before = v_chain.extend(strides, v)
        else:
            v = v_before = np.full_like(u, np.inf)
        yield _ConvexBlock(strides, u_before, noise, v_before, v)


def _average_gap(c: Constants, run: Course) -> Iterator[Floats]:
    inverse_steps, regret, gaps = _Chain(0.0), _Sum(), _Sum()
    for strides, u_before, noise, v_before, _ in _convex_blocks(c, run):
        if strides.ends[-1] <= run.average_from:
            continue
        at = strides.locate(run.n)
        shrinkage = np.maximum(inverse_steps.changes(1 / strides.last), 0)
        total = regret.add(u_before * shrinkage + strides.length * strides.first * noise, at) / 2
        yield np.fmin(total, gaps.add(strides.length * v_before, at)) / (strides.ends[at] - run.average_from)


def _last_gap(c: Constants, run: Course) -> Iterator[Floats]:
    """Yield min(vₙ, δ₀/(2Γ₁) + ½ Σ γₖ²Gₖ²/Γₖ₊₁ + γₙGₙ₊₁²/2), where Γₖ = γₖ + … + γₙ + γₙ and Gₖ² bounds E‖gₖ‖².

    Γ depends on n, so each n has a sum of its own. Taking Γ as a difference of running totals would lose its
    digits, so a first pass keeps one total for each block, and Γ is only ever added up.
    """

    def squared_gradient(v: Floats) -> Start:
        return c.B * c.B if c.knows("B") else (c.sigma + np.sqrt(2 * c.L * v)) ** 2

    block_totals, final_stretches = _step_totals(run)
    sums: list[Start] = [0.0] * run.n.size
    done = 0
    for block, (strides, _, _, v_before, v) in enumerate(_convex_blocks(c, run)):
        weights = strides.first**2 * squared_gradient(v_before)
        for i in strides.locate(run.n):
            head = strides.head(i + 1)
            gamma = strides.last[..., i]
            noise = sums[done] + _damped_sum(head, weights[..., : i + 1], _steps_after(head) + gamma[..., None])
            whole = block_totals[:block].sum(axis=0) + final_stretches[done][1]
            total = (c.delta0 / whole + noise + gamma * squared_gradient(v[..., i])) / 2
            yield np.fmin(v[..., i], total)[..., None]
            done += 1
        steps_after = _steps_after(strides)
        for later in range(done, run.n.size):
            home, stretch = final_stretches[later]
            beyond = block_totals[block + 1 : home].sum(axis=0) + stretch
            sums[later] += _damped_sum(strides, weights, steps_after + beyond[..., None])


def _step_totals(run: Course) -> tuple[Floats, list[tuple[int, Floats]]]:
    """Sum the steps in each block. Also find, for each n, its block and the part of Γ that lies in that block."""
    block_totals, final_stretches = [], []
    for block, strides in enumerate(run.blocks()):
        sizes = strides.length * strides.last
        block_totals.append(sizes.sum(axis=-1))
        for i in strides.locate(run.n):
            final_stretches.append((block, sizes[..., : i + 1].sum(axis=-1) + strides.last[..., i]))
    return np.array(block_totals), final_stretches


def _steps_after(strides: Strides) -> Floats:
    """For each stride, bound the sum of the steps in the later strides from below."""
    return shifted(0.0, np.cumsum((strides.length * strides.last)[..., ::-1], axis=-1))[..., ::-1]


def _damped_sum(strides: Strides, weights: Floats, remaining: Floats) -> Floats:
    """Return Σ weightₖ/Γₖ₊₁, given Γ just after each stride. An integral bounds a stride's earlier terms."""
    damping = 1 / remaining
    if not strides.single_steps:
        damping += np.log1p((strides.length - 1) * strides.last * damping) / strides.last
    return (weights * damping).sum(axis=-1)
