"""The compiled loop of the diagonal form: a Kalman filter that keeps only the diagonal of the covariance.

Each coefficient moves by its own uncertainty. A column's step shrinks with the curvature that it has seen, so frequent
levels settle while rare ones still move, whatever the columns' units.

Under a lasso a belief's mean is what the rows alone would make the coefficient, and the coefficient is that mean after
a soft threshold. Each row's loss is expanded about the coefficients, as in follow-the-regularised-leader.

Under a log link, a slope that suits ordinary rows is far too steep for those of a heavy tail. Their own levels are less
certain than the slope, so they would cancel it, and a later change in either would be raised to a power. A mean beyond
every target so far is therefore taken back from the coefficients that made it, before the row is learnt. A
lone outlier does not come again to object, so each centred column remembers its own, and keeps it near that too.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, proximal, terms, tile_terms
from polyak.engine.machine import exp, log
from polyak.engine.rows import Rows, entry, span
from polyak.solvers.stream.solver import LOSS, WEIGHT, remembered

MEAN, VARIANCE = range(2)
# Spare layers of the tile: a margin's variance, what the row's far values add to the margin, and where its step starts.
SPREAD, FAR, START = range(CURVATURE + 1, CURVATURE + 4)
EXTENT, COUNT = range(2)
LARGEST, SEEN = range(2)  # of a peak: the largest target, and the count of rows that vouch for it
PLACE, REST = range(2)  # of an outlier: its value in the column, and what the other terms took from its margin
_SLACK = 4  # a square must be this many times the extent to raise it, and then counts as so many values
_BORNE_OUT = 0.9  # the most of its loss without the effects of its far values that a row may have with them
_SHORT_MOVE = 0.5  # of a margin, within which one Newton step is as good as the exact implicit step
_LONGEST_MOVE = 10.0  # of a class's margin, past half of the row's loss; rare classes of text need long moves
_LEAST_SHARE = 1e-9  # of a variance that one row may leave, so that rounding cannot make it negative
_LEAST_LEFT = 1e-14  # of a term that is taken out of a sum, since rounding may have lost the other terms
_PEAK_ROWS = 256  # with fewer, the largest target is taken to understate the peak in proportion
_KEPT_AT_RECORD = 0.9  # of that count, since a target that keeps breaking its record has not shown its peak
_OUTLIER_ROOM = 1.0  # of margin that a lone row may have above the largest target, as it adds little to the loss
_OUTLIER_ROWS = 32  # between looks at the outliers
_OVERSHOOT_WEIGHT = 30.0  # rows that a row above the peak counts as, since its like have hardly been felt by the slopes


class GrowingPrior(NamedTuple):
    """A prior on each coefficient that tightens with the large values that its column has shown.

    A column's EXTENT is like a running mean of (x − centre)² over the COUNT of its non-zeros, but it never falls.
    The largest value would not do, as one outlier would then outweigh thousands of rows.

    A far value counts only if its row does not bear out the coefficient, or a column's tail would undo the evidence of
    all its other rows. A steep loss cannot wait for a row that objects, so there every far value counts.
    """

    extents: np.ndarray  # [column, EXTENT or COUNT]; empty if no prior is to change
    variance: float  # of a column's effect on the margin at that value, times √(entries in the row)
    ridge: float  # the precision that a new column has from the penalty
    free: np.ndarray
    is_steep: bool = False  # whether the loss is exponential, so that a far row must hold each of its far columns
    kink_width: float = 0.0  # a row nearer than this to its kink counts as this far, or ties would freeze every column
    level: float = 0.5  # of a quantile; see `_stretches`, which are both 1 for one half


class Fading(NamedTuple):
    """Forgetting, which each belief catches up with when its column is next seen. Its mean stays until then."""

    rate: float  # a row's weight falls by the factor e^−rate with each later row
    seen: int  # rows before these
    stamps: np.ndarray  # the count of rows when each column last caught up
    l2: float  # the ridge of the mean loss, of which each row brings its share


@kernel
def filter_rows(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    centre: np.ndarray,
    beliefs: np.ndarray,
    prior: GrowingPrior,
    fading: Fading,
    l1: np.ndarray | None,
    peak: np.ndarray | None,
    outliers: np.ndarray,
    sums: np.ndarray,
    tile: np.ndarray,
    totals: np.ndarray,
    forecasts: np.ndarray,
) -> None:
    """Update beliefs[output, parameter, MEAN or VARIANCE], which are for the rows (1, x − centre).

    Each row's weight, and its loss before it is learnt, go to `totals`. Unless they are empty, `sums` gets the row
    and `forecasts` its margins. `l1` is each column's lasso; None compiles a loop that is free of its cost.
    So it does for the `peak`, which only a log link has. That also keeps outliers[column, PLACE or REST] for the
    first columns. A REST of −∞ stands for none.
    """
    extents, spreads = prior.extents, tile[SPREAD]
    above, below = _stretches(prior.level)
    ceiling = -np.inf  # the log of the largest target, or less until a row needs it
    for i in range(len(y)):
        weight = weights[i] if len(weights) else 1.0
        start, stop = span(rows, i)
        totals[WEIGHT] += weight
        mass = totals[WEIGHT]
        if fading.rate:
            mass *= remembered(fading.seen + i + 1, fading.rate) / (fading.seen + i + 1)
            _fade(rows, i, outputs(loss), centre, beliefs, prior, fading, totals[WEIGHT])
        offset = offsets[i] if len(offsets) else 0.0
        first_far = _find_margins(rows, i, offset, outputs(loss), centre, beliefs, prior, l1, mass, tile)
        for k in range(outputs(loss)):
            tile[MARGIN, k, 0] = tile[START, k, 0]
            if len(forecasts):
                forecasts[i, k] = tile[MARGIN, k, 0]
        tile_terms(loss, y[i:], 1, tile)
        totals[LOSS] += weight * tile[VALUE, 0, 0] + 0 * tile[MARGIN, 0, 0]  # a margin that is not finite must show
        is_stale = first_far < stop and (prior.is_steep or not _bears_out(loss, y[i], tile))
        if is_stale:
            for position in range(first_far, stop):
                j, x = _centred(rows, i, position, centre)
                if x * x > _SLACK * extents[j, EXTENT]:
                    _tighten(j, x, stop - start, outputs(loss), beliefs, prior, l1, mass, tile)
        if peak is not None:
            if y[i] > peak[LARGEST]:
                peak[LARGEST], peak[SEEN] = y[i], peak[SEEN] * _KEPT_AT_RECORD
            peak[SEEN] += 1
            z = tile[START, 0, 0]
            if z > ceiling and peak[LARGEST] > 0:
                ceiling = log(peak[LARGEST])
                excess = z - _ceiling(peak)
                if excess > 0:
                    own, is_stale = beliefs[0, 1:], True
                    tile[START, 0, 0] = _take_back(rows, i, y[i], z, weight, excess, loss, centre, own, l1, mass)
        if is_stale:  # the loss was that of the prediction, but the step starts from the beliefs as they now are
            for k in range(outputs(loss)):
                tile[MARGIN, k, 0] = tile[START, k, 0]
            tile_terms(loss, y[i:], 1, tile)

        share = _share(outputs(loss), weight, tile) if outputs(loss) > 1 else 1.0
        news = 0.0  # the row's share of all that is known of the intercept
        for k in range(outputs(loss)):
            z, reach = tile[MARGIN, k, 0], weight * spreads[k, 0]
            slope, curvature = tile[SLOPE, k, 0], tile[CURVATURE, k, 0]
            if outputs(loss) > 1 or reach * (curvature + abs(slope)) < _SHORT_MOVE * (curvature > 0):
                slope *= share / (1 + reach * curvature)
            else:
                even = reach * (above if slope < 0 else below)
                slope = proximal(loss, y[i], z, even, z)[0]
                height, _, second = terms(loss, y[i], z - even * slope)
                # The step's slope is used, since rounding decides on which side of a kink the step lands.
                floored = max(height, abs(slope) * prior.kink_width)
                curvature = second if second > 0 else slope * slope / (2 * floored + 1e-300) * (floored > 0)
            pull, gain = weight * slope, weight * curvature / (1 + reach * curvature)
            own, intercept = beliefs[k, 1:], beliefs[k, 0]
            news += gain * intercept[VARIANCE] / outputs(loss)
            intercept[MEAN] -= pull * intercept[VARIANCE]
            intercept[VARIANCE] *= max(1 - gain * intercept[VARIANCE], _LEAST_SHARE)
            for position in range(start, stop):
                j, x = _centred(rows, i, position, centre)
                lever = x * own[j, VARIANCE]
                if l1 is not None:
                    own[j, MEAN] -= gain * lever * x * _shrinkage(own, j, l1, mass)
                own[j, MEAN] -= pull * lever
                own[j, VARIANCE] *= max(1 - gain * lever * x, _LEAST_SHARE)
            for position in range(first_far, stop if prior.is_steep else first_far):
                j, x = _centred(rows, i, position, centre)
                if x * x > _SLACK * extents[j, EXTENT]:
                    own[j, VARIANCE] /= 1 + weight * curvature * x * x * own[j, VARIANCE]
                    if j < len(outliers) and _is_farthest(outliers, j, x, centre):
                        effect = intercept[MEAN] + x * (own[j, MEAN] - _shrinkage(own, j, l1, mass))
                        outliers[j, PLACE], outliers[j, REST] = x + centre[j], min(z - reach * slope - effect, 0.0)
        if len(sums):
            _add_to_sums(rows, i, fading.seen + i, news, prior.is_steep, sums)
        if peak is not None and (fading.seen + i) % _OUTLIER_ROWS == 0 and peak[LARGEST] > 0:
            room = _ceiling(peak) + _OUTLIER_ROOM - beliefs[0, 0, MEAN]
            _hold_outliers(outliers, room, centre, beliefs[0, 1:], l1, mass)


@kernel
def mean_margins(
    rows: Rows, centre: np.ndarray, beliefs: np.ndarray, l1: np.ndarray | None, mass: float, out: np.ndarray
) -> None:
    """Fill out[row, output] at the cost of the rows' entries and the centred columns alone."""
    for k in range(len(beliefs)):
        origin, own = beliefs[k, 0, MEAN], beliefs[k, 1:]
        for j in range(len(centre)):
            origin -= centre[j] * (own[j, MEAN] - _shrinkage(own, j, l1, mass))
        for i in range(len(out)):
            start, stop = span(rows, i)
            z = origin
            for position in range(start, stop):
                j, x = entry(rows, i, position)
                z += x * (own[j, MEAN] - _shrinkage(own, j, l1, mass))
            out[i, k] = z


@inline
def _share(count: int, weight: float, tile: np.ndarray) -> float:
    """Return how much to take of the Newton steps of several classes.

    A class that is sure and wrong has no curvature to shorten its step, which would leave another class surer still.
    The row's loss is about the gap between the two, and each may close half of it.
    """
    longest = most = _LONGEST_MOVE + tile[VALUE, 0, 0] / 2
    for k in range(count):
        reach = weight * tile[SPREAD, k, 0]
        longest = max(longest, reach * abs(tile[SLOPE, k, 0]) / (1 + reach * tile[CURVATURE, k, 0]))
    return most / longest


@inline
def _stretches(level: float) -> tuple[float, float]:
    """Return the factors on the reach of a row above its prediction and of one below, which even up a quantile's kink.

    A plain implicit step stops at the kink. That cuts short the long steps of the steep side and hardly any of the
    other's, so an uncertain tail quantile would sink towards the median. With these, rows at one distance lose the same
    share of their pull on either side. A step may pass its row, but ends no further from it than it began. Longer
    steps would leave less bias, but can feed on each other.
    """
    return 0.5 / level, 0.5 / (1 - level)


@inline
def _centred(rows: Rows, i: int, position: int, centre: np.ndarray) -> tuple[int, float]:
    j, x = entry(rows, i, position)
    return j, x - (centre[j] if len(centre) else 0.0)


@inline
def _shrinkage(beliefs: np.ndarray, j: int, l1: np.ndarray | None, mass: float) -> float:
    """Return what the lasso of rows with this total weight takes from a belief's mean."""
    if l1 is None:
        return 0.0
    threshold = l1[j] * mass * beliefs[j, VARIANCE]
    return max(-threshold, min(beliefs[j, MEAN], threshold))


@inline
def _find_margins(
    rows: Rows,
    i: int,
    offset: float,
    count: int,
    centre: np.ndarray,
    beliefs: np.ndarray,
    prior: GrowingPrior,
    l1: np.ndarray | None,
    mass: float,
    tile: np.ndarray,
) -> int:
    """Fill in the tile's START, SPREAD and FAR, and return the position of the row's first far value, or of its end.

    It also counts the row's values, and gives new columns their priors.
    """
    (start, stop), extents = span(rows, i), prior.extents
    first_far = stop
    for k in range(count):
        tile[FAR, k, 0] = 0.0
    for k in range(count):
        own = beliefs[k, 1:]
        z, spread = beliefs[k, 0, MEAN] + offset, beliefs[k, 0, VARIANCE]
        for position in range(start, stop):
            j, x = _centred(rows, i, position, centre)
            if k == 0 and len(extents):
                extents[j, COUNT] += x != 0
                if x * x > _SLACK * extents[j, EXTENT]:
                    if not beliefs[count - 1, 1:][j, VARIANCE]:  # softmax may hold its first class
                        _tighten(j, x, stop - start, count, beliefs, prior, l1, mass, tile)
                    else:
                        first_far = min(first_far, position)
                        for output in range(count):
                            far = beliefs[output, 1:]
                            tile[FAR, output, 0] += x * (far[j, MEAN] - _shrinkage(far, j, l1, mass))
            z += x * (own[j, MEAN] - _shrinkage(own, j, l1, mass))
            spread += x * x * own[j, VARIANCE]
        tile[START, k, 0], tile[SPREAD, k, 0] = z, spread
    return first_far


@inline
def _bears_out(loss: Any, y: float, tile: np.ndarray) -> bool:
    """Whether the row's loss would be clearly higher without the effects of its far values."""
    height = without = tile[VALUE, 0, 0]
    if outputs(loss) == 1:
        without = terms(loss, y, tile[MARGIN, 0, 0] - tile[FAR, 0, 0])[0]
    else:  # the tangent is far cheaper, and a class's margin cannot overshoot
        for k in range(outputs(loss)):
            without -= tile[SLOPE, k, 0] * (tile[FAR, k, 0] - tile[FAR, int(y), 0])
    return bool(height <= _BORNE_OUT * without)


@inline
def _tighten(
    j: int,
    x: float,
    entries: int,
    count: int,
    beliefs: np.ndarray,
    prior: GrowingPrior,
    l1: Any,
    mass: float,
    tile: np.ndarray,
) -> None:
    """Raise a column's extent towards the square of this value, and its prior, START and SPREAD to match."""
    rise = (x * x - prior.extents[j, EXTENT]) * min(_SLACK / prior.extents[j, COUNT], 1.0)
    prior.extents[j, EXTENT] += rise
    added = rise * np.sqrt(entries) / prior.variance
    for k in range(count):
        own = beliefs[k, 1:]
        if own[j, VARIANCE]:
            shrink = 1 / (1 + added * own[j, VARIANCE])
            tile[START, k, 0] -= x * (1 - shrink) * (own[j, MEAN] - _shrinkage(own, j, l1, mass))
            tile[SPREAD, k, 0] -= x * x * (1 - max(shrink, _LEAST_LEFT)) * own[j, VARIANCE]
            own[j, MEAN] *= shrink
            own[j, VARIANCE] *= shrink
        elif prior.free[k, 1:][j]:
            own[j, VARIANCE] = 1 / (added + prior.ridge)


@inline
def _add_to_sums(rows: Rows, i: int, before: int, news: float, is_steep: bool, sums: np.ndarray) -> None:
    """Keep `sums` at the count of rows times the point where the columns should be centred.

    Only about the mean that weights each row by its `news` are slopes uncorrelated with the intercept, and a far row on
    the flat side of a loss leaves that mean alone. Under a steep loss it would chase the largest rows, so there
    all count alike.
    """
    kept, added = 1.0, 1.0
    if before and not is_steep:
        kept, added = (1 - news) * (before + 1) / before, news * (before + 1)
    start, stop = span(rows, i)
    for position in range(start, stop):
        j, x = entry(rows, i, position)
        sums[j] = kept * sums[j] + added * x


@inline
def _ceiling(peak: np.ndarray) -> float:
    return log(peak[LARGEST] * max(_PEAK_ROWS / peak[SEEN], 1.0))


@inline
def _is_farthest(outliers: np.ndarray, j: int, x: float, centre: np.ndarray) -> bool:
    return bool(outliers[j, REST] == -np.inf or abs(x) > abs(outliers[j, PLACE] - centre[j]))


@inline
def _hold_outliers(
    outliers: np.ndarray, room: float, centre: np.ndarray, beliefs: np.ndarray, l1: np.ndarray | None, mass: float
) -> None:
    """Shrink any coefficient that would take its column's outlier more than `room` above the intercept."""
    for j in range(len(outliers)):
        x = outliers[j, PLACE] - centre[j]
        effect = x * (beliefs[j, MEAN] - _shrinkage(beliefs, j, l1, mass))
        excess = effect - max(room - outliers[j, REST], 0.0)
        if excess > 0:
            beliefs[j, MEAN] -= excess / x


@inline
def _take_back(
    rows: Rows,
    i: int,
    y: float,
    z: float,
    weight: float,
    excess: float,
    loss: Any,
    centre: np.ndarray,
    beliefs: np.ndarray,
    l1: np.ndarray | None,
    mass: float,
) -> float:
    """Return a row's margin after lowering it by up to `excess`. Each coefficient shrinks as much as it raises it.

    It is an implicit step in that direction, so coefficients that many rows vouch for give way less.
    """
    start, stop = span(rows, i)
    squares = stiffness = 0.0
    for position in range(start, stop):
        j, x = _centred(rows, i, position, centre)
        coefficient = beliefs[j, MEAN] - _shrinkage(beliefs, j, l1, mass)
        if x * coefficient > 0 and beliefs[j, VARIANCE]:
            squares += (x * coefficient) ** 2
            stiffness += (x * coefficient * coefficient) ** 2 / beliefs[j, VARIANCE]
    if stiffness:
        reach = _OVERSHOOT_WEIGHT * weight * squares * squares / stiffness
        move = min(excess, reach * proximal(loss, y, z, reach, z - excess)[0])
        for position in range(start, stop):
            j, x = _centred(rows, i, position, centre)
            coefficient = beliefs[j, MEAN] - _shrinkage(beliefs, j, l1, mass)
            if x * coefficient > 0 and beliefs[j, VARIANCE]:
                cut = coefficient * min(move * x * coefficient / squares, 1.0)
                beliefs[j, MEAN] -= cut
                z -= x * cut
    return z


@inline
def _fade(
    rows: Rows,
    i: int,
    count: int,
    centre: np.ndarray,
    beliefs: np.ndarray,
    prior: GrowingPrior,
    fading: Fading,
    weight: float,
) -> None:
    """Draw the precisions of the row's columns back towards their priors'. `weight` is that of all rows so far."""
    (start, stop), now = span(rows, i), fading.seen + i + 1
    strength, ridge = np.sqrt(stop - start) / prior.variance, fading.l2 * weight / now / fading.rate
    for k in range(count):
        _relax(beliefs[k, 0], exp(-fading.rate), 1 / prior.variance, 0.0)
    for position in range(start, stop):
        j, x = _centred(rows, i, position, centre)
        kept, fading.stamps[j] = exp(fading.rate * (fading.stamps[j] - now)), now
        is_inherited = prior.extents[j, EXTENT] == np.inf
        extent = x * x if is_inherited else prior.extents[j, EXTENT]
        for k in range(count):
            _relax(beliefs[k, 1:][j], kept, strength * extent, ridge)


@inline
def _relax(belief: np.ndarray, kept: float, floor: float, ridge: float) -> None:
    """Replace all but the share `kept` of a precision by the floor's, and by the ridge's, which pulls towards zero."""
    own = kept + (1 - kept) * floor * belief[VARIANCE]
    scale = 1 / max(own + (1 - kept) * ridge * belief[VARIANCE], _LEAST_SHARE)
    belief[MEAN] *= own * scale if ridge and belief[VARIANCE] else 1.0  # or rounding would move it off a tie
    belief[VARIANCE] *= scale
