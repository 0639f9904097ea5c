"""Settle what the user left open: the columns' scaling, a projection, the bandwidth and the penalty."""

from dataclasses import dataclass, field, replace

import numpy as np

from polyak.api.folds import Folds
from polyak.api.kernel.cases import cases_and_controls
from polyak.api.kernel.lengths import BLOCK, criterion_for, learn_lengths, typical_curvature
from polyak.api.kernel.sizes import Sizes, require_memory
from polyak.api.sample import Spread
from polyak.api.search import Family, search
from polyak.engine.loss import Loss
from polyak.engine.rows import Dense, frozen
from polyak.features.dataset import Encoding
from polyak.features.kernels.basis import nystrom
from polyak.features.kernels.coordinates import Coordinates, as_matrix, split
from polyak.features.kernels.functions import Kernel, Polynomial, Radial
from polyak.features.kernels.products import Products
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem

COMPONENTS = 128
_ENOUGH_VARIANCE = 0.9
_WORTH_PROJECTING = 1e11  # multiplications in a pass
_VERY_SPARSE = 20  # columns for each stored value or component, from which a slow fit is always projected
_MOST_GROUPS, _MOST_COLUMNS = 100, 1000  # for each column to get a length of its own
_POOL_ROWS, _POOL_VALUES, _LEAST_POOL = 30_000, 3_000_000, 500  # of the sample on which lengths are learnt
_TAIL_ROWS = 100  # the fewest from which the usual range of a column is told


@dataclass
class Tuned:
    kernel: Kernel
    coordinates: Coordinates
    noise: float | None = None  # over the signal, if the bandwidth was learnt
    deviation: float = 0.0  # of that noise
    sets_ridge: bool = False  # whether that noise gives the ridge
    copies: float = 1.0  # of each distinct row that the noise was learnt on, which add nothing to what it tells
    notes: list[str] = field(default_factory=list)


def tune(kernel: Kernel, problem: Problem, encoding: Encoding, sizes: Sizes, loss: Loss) -> Tuned:
    """`sizes` is the one that would be followed with no projection. The problem's loss may stand in for `loss`."""
    rng, width = np.random.default_rng(problem.seed), problem.design.width
    bandwidth = getattr(kernel, "bandwidth", 1.0)
    learns = isinstance(kernel, Radial) and bandwidth == "auto"
    centred = Problem.of(problem.design.source, problem.loss, problem.penalty, True, problem.design.categories)
    spread = Spread.of(centred.design)
    standard = Coordinates(spread.means, np.sqrt(spread.units(centred.design)))
    groups = None
    if learns and kernel.scaling == "auto":
        groups = None if isinstance(kernel.components, int) else _groups(encoding)
        sample = problem.design.sample(min(_POOL_ROWS, max(_POOL_VALUES // width, _TAIL_ROWS))).block
        standard = standard.with_tails_drawn_in(sample, spread.variances, only_wild=groups is None)
    shift = standard.shift * isinstance(kernel, Radial)  # which distances ignore
    as_given = replace(standard, shift=shift, lengths=np.ones(width))

    if kernel.scaling != "auto":
        coordinates = standard if kernel.scaling == "standard" else as_given
    elif encoding.has_units or groups is not None:
        coordinates = standard
    elif learns:  # the many columns of an image or a text share a unit, and are often best left in it
        few = problem.design.sample(BLOCK).block
        coordinates = min((as_given, standard), key=lambda each: _score(kernel, problem, few, each))
    else:
        coordinates = as_given
    tuned = Tuned(kernel, coordinates)
    if groups is None or sizes.bytes > kernel.memory:
        _project(tuned, problem, sizes, rng)

    pool_size = min(_POOL_ROWS, max(_POOL_VALUES // max(tuned.coordinates.width, 1), _LEAST_POOL))
    if learns:
        assert isinstance(kernel, Radial)
        # A few centres cannot resolve what many rows could.
        resolvable = min(pool_size, max(3 * (sizes.functions or pool_size), _LEAST_POOL))
        drawn = problem.design.sample(resolvable).block
        judged, drawn = cases_and_controls(problem, loss, drawn) or (problem, drawn)
        pool = _without_copies(judged, drawn)
        tuned.copies = drawn.size / pool.size
        groups = groups if tuned.coordinates.axes is None else None
        found = learn_lengths(kernel, judged, pool, tuned.coordinates.points(pool), groups, rng)
        bandwidth, tuned.noise, tuned.deviation = found.bandwidth, found.noise, found.deviation
        tuned.sets_ridge = found.sets_ridge and judged is problem
        if groups is not None:
            tuned.coordinates = tuned.coordinates.stretched(found.columns)
        what = "bandwidth was" if groups is None else "bandwidth and each column's length were"
        tuned.notes.append(f"The kernel's {what} chosen by {criterion_for(judged).name}.")
    elif bandwidth == "auto":
        points = tuned.coordinates.points(problem.design.sample(pool_size).block)
        bandwidth = float(np.sqrt(np.mean(points**2, axis=0).sum())) or 1.0
    if isinstance(kernel, Radial | Polynomial):
        tuned.kernel, tuned.coordinates = replace(kernel, bandwidth=bandwidth), tuned.coordinates.stretched(bandwidth)
    return tuned


def choose_l2(tuned: Tuned, problem: Problem, class_weights: np.ndarray | None) -> tuple[float, str]:
    """The penalty, and how it was chosen. What carries over from a sample is l2·Σv, the prior's precision."""
    if tuned.noise is not None and tuned.sets_ridge and not problem.loss.kinked:
        curvature = typical_curvature(problem, tuned.deviation)
        return tuned.noise * curvature * tuned.copies / problem.design.size, criterion_for(problem).name
    count, size = (400, 20_000) if problem.outputs == 1 else (max(50, 2500 // problem.outputs), 6000)
    basis = nystrom(tuned.kernel, tuned.coordinates.points(problem.design.sample(count).block))
    products, sample = Products(tuned.kernel), problem.design.sample(size).block
    right = products.right(basis.vectors)
    values = (
        products.matrix(products.left(tuned.coordinates.points(part)), right)
        for part in split(sample, max(count, tuned.coordinates.width))
    )
    features = np.concatenate([basis.whiten(part).astype(np.float32) for part in values])
    source = MemorySource(sample._replace(rows=Dense(frozen(features))))
    small = Problem.of(source, problem.loss, Penalty.of(source.width), problem.design.has_intercept, seed=problem.seed)
    uniform = Family.of("l2", 1.0, np.ones(source.width))  # the kernel's norm has its own scaling
    folds = Folds(small, lambda block: np.ones(block.size), np.inf, class_weights=class_weights)
    l2 = search(small, folds, uniform)[0]
    return l2 * sample.size / problem.design.size, "cross-validation"


def margin_limits(tuned: Tuned, problem: Problem) -> np.ndarray | None:
    """Return the least and greatest margin that the targets call for, offsets apart, if the kernel was learnt.

    A learnt kernel can be so smooth that it extrapolates like a polynomial. No row that was seen loses by the limits.
    """
    loss, probe = problem.loss, np.array([-1.0, 2.0])
    is_identity = not loss.classifies and np.array_equal(loss.mean(probe), probe)
    if tuned.noise is None or not (is_identity or loss.log_link):  # under another link, a target is no margin
        return None

    def extremes(block: Block) -> list[float]:
        with np.errstate(divide="ignore"):
            best = (np.log(block.y) if loss.log_link else block.y) - (block.offsets if len(block.offsets) else 0)
        return [best.min(), best.max()] if block.size else []

    found = problem.design.source.reduce(extremes)
    return np.nan_to_num([min(found), max(found)])


def _groups(encoding: Encoding) -> np.ndarray | None:
    """Which columns share a length, as a category's levels do; None if there are too many to learn."""
    starts = np.ones(encoding.width, bool)
    for category in encoding.categories:
        starts[category.start + 1 : category.stop] = False
    return np.cumsum(starts) - 1 if 0 < starts.sum() <= _MOST_GROUPS and encoding.width <= _MOST_COLUMNS else None


def _score(kernel: Kernel, problem: Problem, few: Block, coordinates: Coordinates) -> float:
    assert isinstance(kernel, Radial)
    rng = np.random.default_rng(problem.seed)
    return learn_lengths(kernel, problem, few, coordinates.embedded(few), None, rng).score


def _project(tuned: Tuned, problem: Problem, sizes: Sizes, rng: np.random.Generator) -> None:
    kernel, source = tuned.kernel, problem.design.source
    is_slow = sizes.values * source.width > _WORTH_PROJECTING
    is_sparse = source.width > _VERY_SPARSE * max(COMPONENTS, source.stored / source.size)
    needed = sizes.bytes > kernel.memory or (is_slow and is_sparse)
    if kernel.components == "auto":
        worthwhile = source.width > 2 * COMPONENTS and (needed or is_slow)
        if not (worthwhile and isinstance(kernel, Radial)):
            return
    elif kernel.components is None or int(kernel.components) >= source.width:
        return
    count = COMPONENTS if kernel.components == "auto" else int(kernel.components or 0)
    require_memory(kernel, 8 * 4 * (count + 16) * source.width, f"{count} components of {source.width:,} columns")
    size = max(min(4_000_000 * source.size // max(source.stored, 1), 20_000), 4 * count)
    coordinates, share = tuned.coordinates.projected(problem.design.sample(size).block, count, rng)
    if needed or share >= _ENOUGH_VARIANCE or kernel.components != "auto":
        tuned.coordinates = coordinates
        tuned.notes.append(
            f"Rows were projected on {coordinates.width} principal components, which keep {share:.0%} of the variance."
        )


def _without_copies(problem: Problem, pool: Block) -> Block:
    """Copies of a row would say that there is no noise. But where equal rows often differ in target, all are kept."""
    key = as_matrix(pool.rows) @ np.random.default_rng(problem.seed).random(problem.design.width)
    distinct = np.unique(np.column_stack([key, pool.y]), axis=0, return_index=True)[1]
    return pool.take(np.sort(distinct)) if len(np.unique(key)) > 0.8 * len(distinct) else pool
