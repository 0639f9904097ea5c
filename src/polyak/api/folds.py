"""Cross-validation folds that no order of rows or columns, spelling of levels, unit or storage can change.

The distinct rows are put in an order that their contents decide, and are then dealt into folds at random.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from polyak.api.sample import Copies, Spread, distinct_rows, projections, usual_outcome
from polyak.api.task import Task
from polyak.engine.losses import Binomial
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.design import Design
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.outliers import winsorised

_MOST_ROWS, _MOST_VALUES, _LEAST_ROWS = 200_000, 12_000_000, 5000  # of the sample on which a penalty is chosen
_ROWS_AN_EVENT = 20  # held-out rows count for no more than this many to each event among them
_PASSES_TO_SAMPLE = 12  # with fewer left, those that a sample by contents takes are better spent on the fit
_ROUNDS = 3  # of `projections`, after which levels that are still alike hardly ever differ
_TIED = 1e-9  # keys, whose spread is about 1, that are closer than this differ by rounding alone
_ROUNDED = 1e-12  # how far from whole the division by a class weight may leave a count
_LONG_TEXT = 3.0  # the sum of about ten words of a row of length 1; shorter texts recur by chance
_MOST_COPIES = 5  # of a long text; one with more is a template, which new rows will have too
_MIXED = 0.1  # the share of unusual targets that must recur with other targets, for a design to count as discrete
# Chance hardly ever leaves out so many copies. A small table lacks 0.25 a row if each group has every target.
_SURE_COPIES, _COPIES_A_ROW = 10, 0.1
_FEW_ENTRIES, _FEW_KINDS = 5, 30  # rows this short repeat by chance, if they are indicators or of so few kinds


class Folds:
    """A bounded sample of a problem's rows, which can be split `count` ways."""

    are_of_sample = True  # whether the splits hold only its rows, which may then be restated in any columns

    def __init__(
        self,
        problem: Problem,
        copies: Copies,
        passes: float,
        count: int = 5,
        most_values: int = _MOST_VALUES,
        class_weights: np.ndarray | None = None,
    ) -> None:
        design, self.count = problem.design, count
        limit = min(_MOST_ROWS, max(most_values * design.size // max(design.stored, 1), _LEAST_ROWS))
        read = problem.on_sample(limit) if passes < _PASSES_TO_SAMPLE else problem
        spread = Spread.of(read.design)
        block, counts, boosts = distinct_rows(read, spread, copies, limit)
        if is_binomial := isinstance(problem.loss, Binomial):
            block, counts = _as_outcomes(block)
        weights = block.weights
        tallies = weights if class_weights is None else weights / class_weights[block.y.astype(int)]
        block = block._replace(weights=frozen(weights * boosts))
        self._drawn = problem.on(block)
        targets = _target_ranks(block)
        groups = _rank_by_columns(design.on(block._replace(y=frozen(targets, np.float64))), spread)
        cells = _ranks(groups * block.size + targets)
        self.order = np.argsort(cells * block.size + _ranks(block.offsets) if len(block.offsets) else cells)
        is_whole = not is_binomial and counts.max() == 1 and np.allclose(tallies, tallies.round(), _ROUNDED, 0)
        is_tabulated = is_whole and _would_have_repeated(targets, groups)
        if is_tabulated or (is_whole and block.size <= _FEW_KINDS):  # so few rows get the folds of their copies
            counts = tallies
        repeats = _may_repeat(targets, groups, cells, spread)
        self.draws = np.where(repeats, np.maximum(np.rint(counts), 1), 1).astype(np.int64)[self.order]
        self.leaders = _first_with_document(design, block, self.order, self.draws == 1)
        self.splits_weights = bool(is_tabulated and repeats.mean() > 0.5)
        represented = self.draws @ np.broadcast_to(boosts, block.size)[self.order]
        self.observations = float(represented * problem.design.weight / block.total_weight)  # in all the rows
        self.spread = _without_target(read, spread, block.y, weights, counts)
        self._own_splits: dict[float, list[tuple[Problem, Problem]]] = {}

    @cached_property
    def sample(self) -> Problem:
        return winsorised(self._drawn)  # or the size of an outlier would swamp the held-out loss

    def splits(self, sample: Problem, enough: float = np.inf) -> list[tuple[Problem, Problem]]:
        """List training and held-out rows until `enough` distinct ones are held out. `sample` may have new columns."""
        known = self._own_splits if sample is self.sample else {}  # so that several searches copy the rows only once
        if enough not in known:
            known[enough] = list(self._dealt(sample, enough))
        return known[enough]

    def _dealt(self, sample: Problem, enough: float) -> Iterator[tuple[Problem, Problem]]:
        block, rng = sample.design.visit().block, np.random.default_rng(sample.seed)
        each, left = block.weights[self.order] / self.draws, self.draws
        usual = usual_outcome(sample, block)
        events = np.ones(block.size, bool) if usual is None else block.y[self.order] != usual

        def part(draws: np.ndarray) -> Problem:
            kept = np.flatnonzero(draws)
            return sample.on(block.take(self.order[kept])._replace(weights=frozen((each * draws)[kept])))

        for remaining in range(self.count, 0, -1):
            held = rng.binomial(left, 1 / remaining)[self.leaders]
            left, enough = left - held, enough - min(np.count_nonzero(held), _ROWS_AN_EVENT * held[events].sum())
            if 0 < held.sum() < self.draws.sum():
                yield part(self.draws - held), part(held)
            if enough <= 0:
                return


class HeldOut(Folds):
    """One split, of the problem's rows from some that the user gave. Unless passes are scarce, it fits all of them."""

    are_of_sample = False

    def __init__(self, problem: Problem, copies: Copies, passes: float, rows: Block, most_values: int) -> None:
        super().__init__(problem, copies, passes, most_values=most_values)
        self._split = winsorised(problem) if passes == np.inf else self.sample, winsorised(problem.on(rows))

    def splits(self, sample: Problem, enough: float = np.inf) -> list[tuple[Problem, Problem]]:
        training, held = self._split
        return [(training, replace(held, penalty=Penalty.of(held.design.width)))]


def folds_of(task: Task, passes: float, most_values: int = _MOST_VALUES) -> Folds:
    if task.validation is None:
        return Folds(task.problem, task.copies, passes, most_values=most_values, class_weights=task.class_weights)
    return HeldOut(task.problem, task.copies, passes, task.validation, most_values)


def is_table_of_counts(task: Task) -> bool:
    """Whether weights that were not declared to be frequencies are plainly so: the folds would deal them out."""
    if task.options.weights is None or task.options.weight_kind == "frequency" or task.class_weights is not None:
        return False
    are_whole = not (task.problem.design.sample(_LEAST_ROWS).block.weights % 1).any()
    return are_whole and Folds(task.problem, task.copies, np.inf).splits_weights


def _without_target(problem: Problem, spread: Spread, y: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> Spread:
    """Return the columns' spread as if each outcome had the same mean weight, for the units of a penalty.

    Where the classes weigh differently, a rare column's variance tells the targets of its rows, held out or not. A
    penalty in proportion to it would be weakest just where the held-out rows agree with the others.
    """
    if not (problem.loss.classifies or problem.loss.can_separate) or isinstance(problem.loss, Binomial):
        return spread
    outcomes = partial(_outcomes, problem.loss.classifies)
    totals, rows = np.bincount(outcomes(y), weights), np.bincount(outcomes(y), counts)
    means = np.divide(totals / totals.sum(), rows / rows.sum(), out=np.ones(len(rows)), where=rows > 0)
    return spread if np.allclose(means, 1) else Spread.of(problem.design, partial(_evened, outcomes, means))


def _outcomes(are_classes: bool, y: np.ndarray) -> np.ndarray:
    return (y if are_classes else y > 0).astype(int)


def _evened(outcomes: Callable[[np.ndarray], np.ndarray], means: np.ndarray, rows: DesignRows) -> np.ndarray:
    return rows.weights / means.take(outcomes(rows.y), mode="clip")  # a sample may have missed the last class


def _first_with_document(design: Design, block: Block, order: np.ndarray, is_single: np.ndarray) -> np.ndarray:
    """Give each row in order the first that has the same long text, whose fold it shares whatever else differs."""
    leaders, theta = np.arange(block.size), np.zeros((2, design.width + 1))
    if not design.vocabularies:
        return leaders
    for words in design.vocabularies:
        theta[0, words.start + 1 : words.stop + 1] = 1
    theta[1] = theta[0] * np.random.default_rng(0).normal(size=theta.shape[1])
    lengths, keys = DesignRows.uncentred(block).products(theta)[:, order]
    long = np.flatnonzero(is_single & (lengths > _LONG_TEXT))
    _, firsts, documents, sizes = np.unique(keys[long], return_index=True, return_inverse=True, return_counts=True)
    leaders[long] = np.where(sizes[documents] <= _MOST_COPIES, long[firsts][documents], long)
    return leaders


def _as_outcomes(block: Block) -> tuple[Block, np.ndarray]:
    """Turn each proportion of several trials into a row of successes and a row of failures."""
    several = block.weights > 1
    y = np.r_[np.where(several, 1, block.y), np.zeros(block.size)]
    weights = np.tile(block.weights, 2) * np.r_[np.where(several, block.y, 1), several * (1 - block.y)]
    kept = np.flatnonzero(weights)
    return block.take(kept % block.size)._replace(y=frozen(y[kept]), weights=frozen(weights[kept])), weights[kept]


def _target_ranks(block: Block) -> np.ndarray:
    """Rank the targets by their total weight and then by value, which leaves no trace of units, outliers or names."""
    ranks = _ranks(block.y)
    return np.bincount(ranks, block.weights).argsort(kind="stable").argsort()[ranks]


def _rank_by_columns(design: Design, spread: Spread) -> np.ndarray:
    """Rank the rows so that only equal columns tie. Rows that the first key confuses can swap with no effect."""
    invariant, random = design.visit().products(projections(design, spread, _ROUNDS))
    return _ranks(_ranks(invariant, _TIED) * design.size + _ranks(random))


def _ranks(values: np.ndarray, tolerance: float = 0.0) -> np.ndarray:
    order, ranks = np.argsort(values), np.empty(len(values), np.int64)
    ranks[order] = np.cumsum(np.diff(values[order], prepend=values[order[0]]) > tolerance)
    return ranks


def _would_have_repeated(targets: np.ndarray, groups: np.ndarray) -> bool:
    """Whether rows that were separate draws would have had copies, so that having none shows them to be tallied."""
    sizes, size = np.bincount(groups), len(targets)
    copies = sizes @ (sizes - 1) / 2 * np.square(np.bincount(targets) / size).sum()
    return bool(copies >= min(_SURE_COPIES, _COPIES_A_ROW * size))


def _may_repeat(targets: np.ndarray, groups: np.ndarray, cells: np.ndarray, spread: Spread) -> np.ndarray:
    """Mark the rows whose copies are separate draws. A group has equal columns, and a cell an equal target too.

    In a discrete design they are: to hold out all the failures of a level, and train on its successes, would set every
    fold against the others. But copies of a document or a measurement are one draw, which would leak between folds.
    """
    count, means = cells.max() + 1, spread.means
    sharing = np.bincount(targets, 1 / np.bincount(cells)[cells]).round()  # how many cells have each target
    is_mixed = count - (groups.max() + 1) > _MIXED * (count - sharing.max())
    # With no intercept, variances are taken about zero.
    are_indicators = any(np.allclose(spread.variances, own, atol=0) for own in (means - means**2, means))
    is_short = round(means.sum() if are_indicators else np.count_nonzero(spread.variances)) <= _FEW_ENTRIES
    return (is_short and count <= _FEW_KINDS) | ((sharing[targets] > 1) & (is_mixed or (is_short and are_indicators)))
