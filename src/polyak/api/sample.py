"""A bounded sample of distinct rows, picked by what they hold and not by where they are or how they are stored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.design import Design, Targets
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows

Copies = Callable[[Block], np.ndarray]  # how many observations each row of a block stands for

_ROUNDING = 1e-12  # of a sum of squares; a variance below it is that of a constant
_WITH_TARGET = 2  # a hash is of either projection of a row, or of the first with the target added
_ROUNDS = 2  # of `projections` for a hash, each of which takes a pass
_WRAPS = 10_007  # turns of a hash in one standard deviation: enough to scatter rows, too few to be moved by rounding
_RUNG = 0.8  # from one ceiling to the next
_SPARE = 1.1  # rows sorted for each that may be kept, which allows for a few equal ones
_MOST_ALIKE = 3  # distinct rows to a hash, beyond which it samples whole kinds of rows
_GLANCE = 20  # a sample this many times smaller can show that, and save a pass
_HEAVY = 50  # times the usual copies of a row, beyond which its luck would shape the sample
_COPY_DECIMALS = 9  # beyond which a count of copies shows the order of its sum
_FEW_EVENTS = 500  # in a sample, under which up to twice as many are sought among all the rows
_MISSED = 0.2  # of what a sample should weigh, beyond which it has lost such a row


@dataclass(frozen=True)
class Spread:
    """The weighted mean and variance of each column."""

    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, design: Design, weights: Callable[[DesignRows], np.ndarray] = attrgetter("weights")) -> "Spread":
        moments = design.reduce(partial(_moments, weights))[0]
        sums, squares = moments[:, 1:] / moments[0, 0]
        if not np.isfinite(squares).all():
            design.check_finite()
        variances = squares - sums**2 * design.has_intercept
        return cls(design.centring.centre + sums, np.where(variances > _ROUNDING * squares, variances, 0))

    def units(self, design: Design) -> np.ndarray:
        """Return each numeric column's variance, and 1 for each level. A ridge in this proportion ignores units."""
        units = np.where(self.variances > 0, self.variances, np.where(self.means != 0, self.means**2, 1))
        for category in design.categories:
            units[category.start : category.stop] = 1
        for words in design.vocabularies:  # standardising them one by one would undo their idf
            units[words] = units[words].mean()
        return units


def projections(design: Design, spread: Spread, rounds: int) -> np.ndarray:
    """Return a theta that gives each row two keys, which no change of units alters.

    The first weighs each standardised column by its covariance with the target, so it also ignores the columns' order
    and names. Each further round mixes that key into the target, which tells levels with the same targets apart by the
    rest of their rows. The second key weighs the columns at random, so it tells apart any rows that differ.
    """
    scale = np.divide(1, np.sqrt(spread.variances), out=np.zeros(design.width), where=spread.variances > 0)
    means = spread.means - design.centring.centre

    def along(factors: np.ndarray) -> np.ndarray:
        w = scale * factors / (np.linalg.norm(factors) or 1)
        return np.r_[-w @ means, w]

    theta = np.array([np.zeros(design.width + 1), along(np.random.default_rng(design.seed).normal(size=design.width))])
    for _ in range(rounds):
        sums = design.reduce(partial(_scored, theta[:1].copy(), design.targets))
        theta[0] += along(scale * (sums[1:] - sums[0] * means))
    return theta


class Tally(NamedTuple):
    """The distinct rows whose hash is under a ceiling. Each has the summed weight of its copies.

    Copies of unequal weight count as the fewer equal ones whose sum would be as noisy, which is Kish's (Σw)²/Σw². A
    fold that took an equal share for each of them would share the luck of the heaviest with the other folds.
    """

    block: Block
    copies: np.ndarray
    hashes: np.ndarray
    keys: np.ndarray  # only equal rows share one
    ceiling: float


class Sample(NamedTuple):
    block: Block
    copies: np.ndarray
    boosts: np.ndarray | float = 1.0  # for the weights, which make up for some rows' lesser chance of being picked


def usual_outcome(problem: Problem, block: Block) -> float | None:
    """Return the target that is no event: the class of most rows, or a count of zero. Other losses have none."""
    if problem.loss.classifies:
        labels, counts = np.unique(block.y, return_counts=True)
        return float(labels[counts.argmax()])
    return 0.0 if problem.loss.can_separate and problem.loss.log_link else None


def distinct_rows(problem: Problem, spread: Spread, copies: Copies, limit: int) -> Sample:
    """Return all the distinct rows, or at most `limit` with the least hashes, and more of the events if those are rare.

    A hash keeps or drops all copies of a row together. Classes and counts repeat by chance, so they stay out of it if
    they can, or a level would lose its failures and keep its successes. If no hash gives a fair sample, chance does.
    """
    design = problem.design
    theta = projections(design, spread, _ROUNDS if design.size > limit else 0)
    for kind in range(0 if problem.loss.classifies or problem.loss.can_separate else _WITH_TARGET, _WITH_TARGET + 1):
        task = partial(_tally, theta, design.targets, kind, copies, limit)
        if design.size > limit and kind < _WITH_TARGET and _is_coarse(task(design.sample(limit // _GLANCE))[0]):
            continue
        parts = design.reduce(task, partial(_gathered, limit))
        found = _merged(limit, parts) if len(parts) > 1 else parts[0]
        if found.ceiling == 1 or (not _is_coarse(found) and (kind < _WITH_TARGET or _is_even(found, design.weight))):
            return _with_events(problem, found, partial(_tally, theta, design.targets, kind, copies))
    return Sample(*task(design.sample(limit))[0][:2])


def _with_events(problem: Problem, found: Tally, tally: Callable[[int, DesignRows], list[Tally]]) -> Sample:
    """Sample the events afresh under a ceiling of their own, as nearly all that the data can tell is in them.

    That parts a row's failures from its successes, which is fair only if no row has very many copies.
    """
    plain, limit = Sample(found.block, found.copies), 2 * _FEW_EVENTS
    if found.ceiling == 1 or (usual := usual_outcome(problem, found.block)) is None:
        return plain
    others = np.flatnonzero(found.block.y == usual)
    if found.block.size - len(others) >= _FEW_EVENTS or found.copies.max() >= _HEAVY * np.median(found.copies):
        return plain
    parts = problem.design.reduce(partial(_of_events, partial(tally, limit), usual), partial(_gathered, limit))
    if not parts:
        return plain
    events = _merged(limit, parts)
    boosts = np.r_[np.ones(events.block.size), np.full(len(others), events.ceiling / found.ceiling)]
    block = Block.join([events.block, found.block.take(others)])
    return Sample(block, np.r_[events.copies, found.copies[others]], boosts)


def _of_events(tally: Callable[[DesignRows], list[Tally]], usual: float, rows: DesignRows) -> list[Tally]:
    events = np.flatnonzero(rows.y != usual)
    return tally(replace(rows, block=rows.block.take(events))) if len(events) else []


def has_distinct_rows(design: Design, count: int) -> bool:
    """Whether at least `count` rows differ from each other, which a few of them will nearly always show."""
    return any(count_distinct(design.sample(size)) >= count for size in (2 * count, design.size))


def count_distinct(rows: DesignRows) -> int:
    """Count the rows that differ in their columns or their target."""
    width = rows.block.rows.shape[1]
    theta = np.cos(np.arange(2 * width + 2)).reshape(2, -1)  # a lone product's rounding would vary by row
    return len(np.unique(rows.products(theta)[0] + rows.y))


def _is_coarse(found: Tally) -> bool:
    return len(found.hashes) >= _MOST_ALIKE * len(np.unique(found.hashes))


def _is_even(found: Tally, weight: float) -> bool:
    missed = abs(found.block.total_weight / (found.ceiling * weight) - 1)
    return bool(missed < _MISSED and found.copies.max() < _HEAVY * np.median(found.copies))


def _moments(weights: Callable[[DesignRows], np.ndarray], rows: DesignRows) -> np.ndarray:
    return rows.moments(weights(rows)[None])


def _standardised(y: np.ndarray, targets: Targets) -> np.ndarray:
    mean = targets.totals[0] / targets.weight if len(targets.totals) == 1 else 0.0
    return (y - mean) / (np.sqrt(max(targets.squares / targets.weight - mean**2, 0)) or 1.0)


def _scored(theta: np.ndarray, targets: Targets, rows: DesignRows) -> np.ndarray:
    mixed = _standardised(rows.y, targets) + (rows.products(theta) if theta.any() else 0)
    return rows.transposed(np.atleast_2d(rows.weights * np.sin(mixed)))[0]  # any mix but a linear one will do


def _tally(theta: np.ndarray, targets: Targets, kind: int, copies: Copies, limit: int, rows: DesignRows) -> list[Tally]:
    block, keys = rows.block._replace(weights=frozen(rows.weights)), rows.products(theta)
    target = _standardised(block.y, targets) + (block.offsets if len(block.offsets) else 0)
    # The phase keeps a projection of exactly zero from passing under every ceiling.
    turns = _WRAPS * (keys[0] + target if kind == _WITH_TARGET else keys[kind]) + np.pi
    return [_merged(limit, [Tally(block, copies(block), turns - np.floor(turns), keys[1] + target, 1.0)])]


def _gathered(limit: int, a: list[Tally], b: list[Tally]) -> list[Tally]:
    return [_merged(limit, a + b)] if sum(part.block.size for part in a + b) > 2 * limit else a + b


def _merged(limit: int, parts: list[Tally]) -> Tally:
    """Merge equal rows, and lower the ceiling until at most `limit` are left. The parts' order does not matter."""
    blocks, *vectors, ceilings = zip(*parts, strict=True)
    block, (copies, hashes, keys), ceiling = Block.join(blocks), map(np.concatenate, vectors), min(ceilings)
    # Sorting is the cost, so it is first tried on few more rows than can be kept. That will do unless many are equal.
    lowest_crowded = _rungs(ceiling, hashes, _SPARE * limit)[-2:][0]
    for trial in sorted({lowest_crowded, ceiling}):
        order, is_first = _sorted_runs(np.flatnonzero(hashes < trial), keys, block.y)
        if len(firsts := order[is_first]) > limit:
            break
    ceiling = _rungs(trial, distinct := hashes[firsts], limit)[-1]
    if np.count_nonzero(kept := distinct < ceiling) == block.size:
        return Tally(block, copies, hashes, keys, ceiling)
    runs, firsts = np.cumsum(is_first) - 1, firsts[kept]
    weights = np.bincount(runs, block.weights[order])
    concentration = np.bincount(runs, (block.weights[order] / weights[runs]) ** 2 / copies[order])
    block, copies = block.take(firsts)._replace(weights=frozen(weights[kept])), 1 / concentration[kept]
    return Tally(block, copies.round(_COPY_DECIMALS), distinct[kept], keys[firsts], ceiling)


def _rungs(ceiling: float, hashes: np.ndarray, limit: float) -> list[float]:
    """List the ceilings from this one down to the first that has at most `limit` hashes under it."""
    ceilings = [ceiling]
    while np.count_nonzero(hashes < ceilings[-1]) > limit:
        ceilings.append(ceilings[-1] * _RUNG)
    return ceilings


def _sorted_runs(picks: np.ndarray, keys: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort these rows by their keys, and mark each that differs from the one before."""
    order, is_first = picks[np.argsort(keys[picks])], np.ones(len(picks), bool)
    keys, y = keys[order], y[order]  # beside a huge outlier, standardised targets that differ can round to one key
    is_first[1:] = (keys[1:] != keys[:-1]) | (y[1:] != y[:-1])
    return order, is_first
