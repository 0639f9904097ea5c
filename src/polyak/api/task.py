"""Pose the problem: settle the loss, turn the target into what that loss expects, and weigh the classes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from polyak.api.options import Options
from polyak.engine.loss import Loss
from polyak.engine.losses import LOSSES, Binomial, Logistic, Softmax, Squared
from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.features.dataset import Dataset
from polyak.io.block import Block
from polyak.io.source import Source
from polyak.model.prediction import check_offsets
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem

MAX_CLASSES = 1000
_FEW = 20  # distinct whole numbers that could as well be classes as counts or scores
_GLANCE = 100  # rows, which usually show that a target has many values without a sort of them all

_ROUNDED, _MOST_ROUNDED = 1e-6, 1e-3  # how far from whole a float32 rate leaves its count: as a share, and at most
_MOST_COUNT = 1e12  # beyond this a product is whole for lack of digits
_ROWS_AN_EVENT = 2.5  # that tell as much as it does


@dataclass
class Task:
    """A problem, with what is needed to explain its solution in the user's terms."""

    dataset: Dataset
    options: Options
    problem: Problem
    classes: np.ndarray | None
    class_weights: np.ndarray | None  # already multiplied into the rows' weights
    notes: list[str] = field(default_factory=list)
    unused: list[int] = field(default_factory=list)  # columns that only rows with gaps had, once those are left out
    validation: Block | None = None  # the rows on which to choose penalties, if the user gave some

    @property
    def is_filled(self) -> bool:
        """Whether some of the rows have a gap in a number, which the encoder has filled, or in an absorbed column.

        A gap in a number that is cut into bands counts too, unless the user has asked for it to be a band of its own.
        """
        encoding = self.dataset.encoding
        hides_band = self.options.missing == "auto" and encoding.binned_gaps
        return bool(encoding.gaps or encoding.absorbed_gaps or hides_band) and not self.unused

    @property
    def how_chosen(self) -> str:
        return "by cross-validation" if self.validation is None else "on the validation rows"

    @property
    def copies(self) -> Callable[[Block], np.ndarray]:
        """A function that tells how many observations each row stands for: 1, but for frequencies and trials."""
        counted = self.options.weight_kind == "frequency" or isinstance(self.problem.loss, Binomial)
        return partial(_copies, counted, self.class_weights)

    @property
    def observations(self) -> float:
        design = self.problem.design
        return design.size if self.options.weights is None else design.scan(partial(_total, self.copies))

    @property
    def telling_observations(self) -> float:
        """The observations, or fewer if events are rare: a level tells no more than its events do."""
        loss, targets, observations = self.problem.loss, self.problem.design.targets, self.observations
        if not (loss.can_separate or loss.log_link) or self.class_weights is not None:
            return observations
        shares = targets.totals / targets.weight
        if loss.log_link:  # for rare counts this ratio is the share of events, and for amounts that of large ones
            return observations * min(1.0, _ROWS_AN_EVENT * float(shares[0]) ** 2 * targets.weight / targets.squares)
        return observations * min(1.0, _ROWS_AN_EVENT * (1 - max(shares.max(), 1 - shares.sum())))

    @property
    def has_rates(self) -> bool:
        """Whether the targets of a Poisson loss are something other than whole counts."""
        loss = self.problem.loss
        return bool(loss.log_link and loss.unit_dispersion and self.problem.design.scan(_count_fractions))

    @property
    def has_exposures(self) -> bool:
        """Whether the targets are whole counts over their weights, which is the model of those counts with an exposure.

        Products with a common factor, as of rates per thousand, are not the counts themselves.
        """
        if self.options.weights is None or self.options.weight_kind == "frequency" or not self.has_rates:
            return False
        return self._common_factor() == 1

    @property
    def counts_events(self) -> bool:
        """Whether Poisson targets are whole, or proportions are whole successes over their weights."""
        if isinstance(self.problem.loss, Binomial):
            return self.options.weight_kind == "frequency" or self._common_factor() is not None
        return not self.has_rates

    def _common_factor(self) -> int | None:
        """That of the products of target and weight, if they are whole."""
        factors = self.problem.design.scan(_products)
        return None if None in factors else math.gcd(*factors)

    def prior_weight(self, mean_loss: float) -> float:
        """What a log-prior is multiplied by, to be added to the mean loss.

        The prior weighs against observations, and not against the scale of their weights or of a loss with units.
        Poisson's loss has units too if its targets are rates or amounts, and not counts.
        """
        loss = self.problem.loss
        is_likelihood = loss.unit_dispersion and not self.has_rates
        return (1.0 if is_likelihood or loss.classifies else loss.dispersion(mean_loss)) / self.observations


def pose(dataset: Dataset, options: Options) -> Task:
    """Return the task with no penalty yet."""
    source, labels = dataset.source, dataset.labels
    loss = LOSSES[options.loss]() if isinstance(options.loss, str) else options.loss
    if labels is not None and labels.dtype == bool and loss and not loss.classifies:
        labels = None  # False and True are 0 and 1
    limit = _FEW if loss is None else MAX_CLASSES if loss.classifies else 0
    lowest, highest, values = _scan(source, partial(_target_values, limit), partial(_merge_values, limit))
    loss = loss or _default_loss(labels, values, highest)
    if loss == Logistic() and labels is None and _are_proportions(lowest, highest, values):
        loss = Binomial()

    classes = class_weights = None
    if loss.classifies:
        if labels is not None and len(labels) <= MAX_CLASSES:
            values = np.arange(len(labels), dtype=float) if values is None else values
        classes = _classes(loss, labels, values)
        assert values is not None
        if not np.array_equal(values, np.arange(len(values))):
            source = source.map(partial(_number_classes, values))
        if isinstance(loss, Softmax):
            loss = Softmax(len(classes))
        if options.class_weight is not None:
            class_weights = _class_weights(options.class_weight, classes, source)
            source = source.map(partial(_weigh_classes, class_weights))
    elif labels is not None:
        raise InputError(
            f"the {loss.name} loss needs a numeric target, but the target holds text such as {str(labels[0])!r}"
        )
    elif options.class_weight is not None:
        raise InputError(f"`class_weight` needs classes, but the loss is {loss.name}")
    else:
        loss.check(lowest, highest)

    check_offsets(loss, options.offset, options.exposure)
    if not (source.width or options.intercept):
        raise InputError("there is nothing to fit: no columns and no intercept")
    penalty, categories = Penalty.of(source.width), dataset.encoding.categories
    problem = Problem.of(source, loss, penalty, options.intercept, categories=categories, seed=int(options.seed))
    problem.design.crossings, problem.design.vocabularies = dataset.encoding.crossings, dataset.encoding.vocabularies
    return Task(dataset, options, problem, classes, class_weights, list(dataset.notes))


def _default_loss(labels: np.ndarray | None, values: np.ndarray | None, highest: float) -> Loss:
    if labels is not None:
        return Softmax() if len(labels) > 2 else Logistic()
    if values is None or (values != np.rint(values)).any():
        return Squared()
    if set(values) <= {0, 1} or set(values) <= {-1, 1}:
        return Logistic()
    raise InputError(
        f"the target has {len(values)} distinct whole numbers from {values[0]:g} to {highest:g}, which could be "
        f"classes, counts or scores: choose the loss {'softmax' if len(values) > 2 else 'logistic'}, poisson or squared"
    )


def _are_proportions(lowest: float, highest: float, values: np.ndarray | None) -> bool:
    return lowest >= 0 and highest <= 1 and (values is None or not set(values) <= {0, 1})


def _classes(loss: Loss, labels: np.ndarray | None, values: np.ndarray | None) -> np.ndarray:
    if values is None:
        raise InputError(f"the target has over {MAX_CLASSES} distinct values, too many to be classes")
    whole = bool((values == np.rint(values)).all() and np.abs(values).max() < 2**62)
    classes = labels[values.astype(int)] if labels is not None else values.astype(np.int64) if whole else values
    if len(classes) < 2:
        raise InputError(f"the target has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
    if len(classes) > 2 and not isinstance(loss, Softmax):
        shown = ", ".join(map(repr, classes[:4].tolist()))
        raise InputError(
            f"the {loss.name} loss needs two classes, but the target has {len(classes)} ({shown}…); use softmax"
        )
    return classes


def _class_weights(given: Mapping[Any, float] | str, classes: np.ndarray, source: Source) -> np.ndarray:
    if isinstance(given, str) and given == "balanced":
        totals = _scan(source, partial(_class_totals, len(classes)), np.add)
        return totals.sum() / (len(classes) * totals)
    if not isinstance(given, Mapping):
        raise InputError(f'`class_weight` must be a mapping from label to weight, or "balanced", not {given!r}')
    places = {key: k for k, label in enumerate(classes.tolist()) for key in (label, str(label))}
    weights = np.ones(len(classes))
    for label, weight in given.items():
        if label not in places:
            raise InputError(f"`class_weight` names {label!r}, but the classes are {classes.tolist()}")
        if not 0 < weight < np.inf:
            raise InputError(f"the weight of class {label!r} must be positive, not {weight}")
        weights[places[label]] = weight
    return weights


def _scan(source: Source, task: Any, combine: Any) -> Any:
    """Reduce over the targets alone, which is too quick to be worth threads."""
    return task(source.resident) if source.resident else source.reduce(task, combine)


Values = tuple[float, float, np.ndarray | None]


def _target_values(limit: int, block: Block) -> Values:
    """Return the least and greatest target, and the distinct ones unless there are more than `limit`."""
    y = block.y
    lowest, highest = y.min(initial=np.inf), y.max(initial=-np.inf)
    if not limit or len(set(y[:_GLANCE].tolist())) > limit:
        return lowest, highest, None
    two_valued = len(y) and np.count_nonzero(y == lowest) + np.count_nonzero(y == highest) >= len(y)
    values = np.array(sorted({lowest, highest})) if two_valued else np.unique(y)
    return lowest, highest, values if len(values) <= limit else None


def _merge_values(limit: int, a: Values, b: Values) -> Values:
    values = None if a[2] is None or b[2] is None else np.union1d(a[2], b[2])
    return min(a[0], b[0]), max(a[1], b[1]), None if values is None or len(values) > limit else values


def _number_classes(values: np.ndarray, block: Block) -> Block:
    codes = block.y == values[1] if len(values) == 2 else np.searchsorted(values, block.y)
    return block._replace(y=frozen(codes, np.float64))


def _copies(counted: bool, class_weights: np.ndarray | None, block: Block) -> np.ndarray:
    own = 1 if class_weights is None else class_weights[block.y.astype(int)]
    return np.maximum(counted * block.full_weights() / own, 1)


def _total(values: Callable[[Block], np.ndarray], block: Block) -> float:
    return float(values(block).sum())


def _count_fractions(block: Block) -> float:
    return float(np.count_nonzero(block.y % 1))


def _products(block: Block) -> list[Any]:
    """List the greatest common divisor of target times weight, or None if those are not whole."""
    products = block.y * block.full_weights()
    counts = np.rint(np.minimum(products, _MOST_COUNT))
    are_whole = (np.abs(products - counts) <= np.minimum(_ROUNDED * counts, _MOST_ROUNDED)).all()
    return [int(np.gcd.reduce(counts.astype(np.int64))) if are_whole else None]


def _class_totals(count: int, block: Block) -> np.ndarray:
    return np.bincount(block.y.astype(int), block.full_weights(), count)


def _weigh_classes(weights: np.ndarray, block: Block) -> Block:
    return block._replace(weights=frozen(block.full_weights() * weights[block.y.astype(int)]))


def with_penalty(problem: Problem, penalty: Penalty) -> Problem:
    """Return the problem under this penalty, holding at zero whatever it leaves undetermined by construction.

    That is the reference level of each unpenalised category, and the first class of an unpenalised softmax. A category
    with a bound keeps its reference too, which would otherwise take up whatever the bound forbids.
    """
    free = np.ones(problem.free.shape, bool)
    free[:, 0] = spanned = problem.design.has_intercept

    def has_reference(parameters: Any) -> bool:
        is_bounded = penalty.has_bounds and np.isfinite([penalty.lower[parameters], penalty.upper[parameters]]).any()
        return bool(is_bounded or penalty.exempt[parameters].all())

    for category in problem.design.categories:
        if category.reference is not None and has_reference(slice(category.start + 1, category.stop + 1)):
            free[:, category.reference + 1] = not spanned  # with no intercept, the first category stands in for it
            spanned = True
    for crossing in problem.design.crossings:
        if has_reference(crossing.columns + 1):
            free[:, crossing.redundant + 1] = False
    if problem.outputs > 1 and (penalty.exempt.all() or (penalty.is_prior and not penalty.shrunk)):
        free[0] = False
    return replace(problem, penalty=_sparing_references(problem, penalty, free), free=free)


def _sparing_references(problem: Problem, penalty: Penalty, free: np.ndarray) -> Penalty:
    """A bound is on the distance from a reference, which therefore stays at zero whatever bound its term has."""
    if not (penalty.has_bounds and (excludes_zero := (penalty.lower > 0) | (penalty.upper < 0)).any()):
        return penalty
    if problem.outputs > 1 and not free[0].any():
        raise InputError("`lower` and `upper` must allow 0 in a softmax, as the first class is the reference")
    bounds, is_free = np.column_stack([penalty.lower, penalty.upper]), np.asarray(free.any(axis=0))
    for category in problem.design.categories:
        own = slice(category.start + 1, category.stop + 1)
        for bound in bounds[own][(excludes_zero & ~is_free)[own]]:
            if is_free[own].any() and not (bounds[own][is_free[own]] == bound).all(axis=1).any():
                raise InputError(
                    f"the reference level of {category.name} is 0, which its bound forbids: bound the other levels, "
                    "or choose another reference with C()"
                )
    return penalty.bounding_only(is_free)
