"""Theorems 1 to 8 as recursions: chain the one-step maps, and add up what each theorem needs along the way.

Each theorem yields, block by block, its bounds at those of `run.n` that lie in the block, so one pass serves every
n and memory does not grow with the run. The sums are written for strides; a single step is a stride of length one.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Floats
from polyak.bounds.course import Chain, Course, Running, Start
from polyak.bounds.steps import Strides, shifted


def theorem1(c: Constants, run: Course) -> Iterator[Floats]:
    return run.follow(partial(run.maps.distance, c), c.delta0)


def paper_recursion(c: Constants, run: Course) -> Iterator[Floats]:
    """Follow recursion (6) of the paper, which is stated for single steps."""

    def advance(strides: Strides, u: Start) -> Floats:
        rate = 2 * (c.L * strides.last) ** 2 - 2 * c.mu * strides.last
        return run.maps.affine(strides, rate, 2 * (c.sigma * strides.last) ** 2, u, math.inf)

    return run.follow(advance, c.delta0)


def theorem2(c: Constants, run: Course) -> Iterator[Floats]:
    def advance(strides: Strides, u: Start) -> Floats:
        return run.maps.affine(strides, -2 * c.mu * strides.last, (c.B * strides.first) ** 2, u, np.square(c.B / c.mu))

    return run.follow(advance, c.delta0)


def theorem3(c: Constants, run: Course) -> Iterator[Floats]:
    u_chain, w_chain, inverse_steps = Chain(c.delta0), Chain(c.w0), Chain(0.0)
    drift, variance, plain = Running(), Running(), Running()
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


def theorem8(c: Constants, run: Course) -> Iterator[Floats]:
    """On a quadratic, the error is the sum of a run with no noise (the bias) and one that starts at θ* (the variance).

    An iterate is forgotten at a known rate, so the average's gap is at most Σ E‖θₖ − θ*‖²/(γn²) for each part.
    """
    bias_chain, variance_chain = Chain(c.delta0), Chain(0.0)
    bias_sum, variance_sum, first_bias = Running(), Running(), Running(np.maximum)
    largest, smallest = Running(np.maximum), Running(np.minimum, math.inf)
    for strides in run.blocks():
        rate, noise = -c.mu * strides.last * (2 - c.L * strides.last), (c.sigma * strides.first) ** 2
        bias = bias_chain.extend(strides, run.maps.affine(strides, rate, 0 * rate, bias_chain.value, math.inf))
        variance = variance_chain.extend(strides, run.maps.affine(strides, rate, noise, variance_chain.value, math.inf))
        peak = largest.add(strides.first, np.arange(strides.ends.size))
        variance = np.fmin(variance, c.stationary_noise * peak / (2 - c.L * peak))
        if strides.ends[-1] <= run.average_from:
            continue
        at = strides.locate(run.n)
        averaged, gamma = strides.ends[at] - run.average_from, smallest.add(strides.last, at)
        by_descent = first_bias.add(bias, at) * averaged / (2 * (2 - c.L * gamma))
        root = np.sqrt(np.fmin(bias_sum.add(strides.length * bias, at), by_descent))
        root += np.sqrt(variance_sum.add(strides.length * variance, at))
        yield np.where(c.L * peak[..., at] <= 1, (root / averaged) ** 2 / gamma, np.inf)


RECURSIONS = dict(enumerate((theorem1, theorem2, theorem3, theorem4, theorem5, theorem6, theorem7, theorem8), 1))


class _ConvexBlock(NamedTuple):
    strides: Strides
    u_before: Floats
    noise: Start
    v_before: Floats
    v: Floats


def _convex_blocks(c: Constants, run: Course) -> Iterator[_ConvexBlock]:
    """Bound the distance and the gap without strong convexity: from B if it is known, else from L and sigma."""
    u_chain, v_chain = Chain(c.delta0), Chain(c.L * c.delta0 / 2)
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
    inverse_steps, regret, gaps = Chain(0.0), Running(), Running()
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
