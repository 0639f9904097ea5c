"""The compiled steps between the ends of stages: one preconditioned step for each tile of a few rows."""

from typing import Any

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.lanes import LANES, load, spread, store
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, terms, tile_terms
from polyak.engine.machine import exp
from polyak.engine.rows import Dense, Rows, add, dot, products, write_centred
from polyak.engine.sweep import damped_curvature

LONGEST_TILE = 64  # rows, which share the cost of one product with the preconditioner
SHOWING_ROWS = 64  # show the units of all but rare columns, after a start or when some first vary
_HALVINGS = 40  # of a step, before a tile is left to the end of its stage
_WILD = 7.0  # a log link's margin is wild if it is this far past both its target and the usual margin
_SLIGHT_MOVE = 0.1  # of a far row's margin, over which its quadratic holds

# Layers of vectors[layer, output, parameter]. A tile that is not yet full moves THETA but not SETTLED, and is stepped
# through again when more rows come. That is why the size of a chunk never matters.
THETA, SETTLED, DIAGONAL, MOVES, RIDGE, LASSO, GRADIENT, RAISED, STEP = range(9)
TARGET, ROW_WEIGHT, OFFSET = range(3)  # layers of notes[layer, row]
PLACE, DISTANCE = range(2)  # layers of farthest[layer, column]
BEFORE, CHANGE = CURVATURE + 1, CURVATURE + 2  # spare layers of the tile: margins, and what a whole step adds to them


@kernel
def hold_rows(
    rows: Rows, y: np.ndarray, weights: np.ndarray, offsets: np.ndarray, start: int, held: np.ndarray, notes: np.ndarray
) -> None:
    """Write rows from this place on, where `held` is still zero."""
    for i in range(len(y)):
        add(rows, i, 1.0, held[start + i])
        notes[TARGET, start + i] = y[i]
        notes[ROW_WEIGHT, start + i] = weights[i] if len(weights) else 1.0
        notes[OFFSET, start + i] = offsets[i] if len(offsets) else 0.0


@kernel
def step_tiles(
    loss: Any,
    held: np.ndarray,
    notes: np.ndarray,
    centre: np.ndarray,
    places: tuple[int, int, int, int],
    rate: float,
    reach: float,
    prior: np.ndarray,
    vectors: np.ndarray,
    coupling: np.ndarray,
    rows: np.ndarray,
    tile: np.ndarray,
    totals: np.ndarray,
    forecasts: np.ndarray,
    farthest: np.ndarray,
    log_link: bool,
    halts_from: int,
    unshown: np.ndarray,
) -> tuple[float, float, int]:
    """Step through the tiles of held rows that start at range(*places[:3]). `rows` and `tile` are scratch space.

    The preconditioner is D^−½ · coupling · D^−½, where the Hessian's diagonal D is kept up to date and the inverse
    `coupling` of its correlations is from the last stage. Full tiles add their weight and loss to `totals`; those of
    a last, partial tile are returned. Each row fades D towards the `prior` by e^−rate. Unless it is empty, `forecasts`
    gets the margins of the rows from places[3] on, as they were at the start of their tiles. No step moves a margin of
    its tile by more than `reach`.

    Unless it has no columns, farthest[PLACE or DISTANCE, column] follows the held row that is farthest out in each.
    A wild row from the place `halts_from` on is the last to be counted, and the place after it is returned.
    So is a place soon after a row that has two of the `unshown` columns, whose correlation only a stage can learn, as
    that of a late number with its flag. Otherwise the place is 0.
    """
    first, stop, length, fresh = places
    end = _end_of_showing(held, centre, unshown, fresh, stop) if len(unshown) > 1 else 0
    stop = min(stop, end) if end else stop
    for start in range(first, stop, length):
        count, weight = min(length, stop - start), 0.0
        y, weights = notes[TARGET, start:], notes[ROW_WEIGHT, start : start + count]
        for t in range(count):
            write_centred(Dense(held), start + t, 1.0, centre, rows[t, 1:])
            weight += weights[t]
            _note_farthest(rows[t, 1:], start + t, farthest)
        for k in range(outputs(loss)):
            products(Dense(rows), 0, count, vectors[SETTLED, k], tile[BEFORE, k])
            for t in range(count):
                tile[BEFORE, k, t] += notes[OFFSET, start + t]
                tile[MARGIN, k, t] = tile[BEFORE, k, t]
            for t in range(max(fresh - start, 0), count if len(forecasts) else 0):
                forecasts[start + t - fresh, k] = tile[BEFORE, k, t]
        tile_terms(loss, y, count, tile)
        before = _dot(weights, tile[VALUE, 0])
        is_wild = False
        for t in range(count if log_link else 0):
            tile[MARGIN, 0, t] = _tamed(loss, notes, start + t, tile[BEFORE, 0, t], vectors)
            is_wild |= tile[MARGIN, 0, t] != tile[BEFORE, 0, t]
            if is_wild and start >= halts_from:
                for j in range(vectors.shape[2]):
                    vectors[THETA, 0, j] = vectors[SETTLED, 0, j]
                return weights[: t + 1].sum(), _dot(weights[: t + 1], tile[VALUE, 0]), start + t + 1
        if is_wild:  # or one row's curvature would swamp the preconditioner for the rest of the stage
            tile_terms(loss, y, count, tile)
        bar = _dot(weights, tile[VALUE, 0]) if is_wild else before
        inertia, drag = _find_step(rows, weights, weight, 1 - exp(-rate * count), prior, vectors, coupling, tile)
        bend = longest = 0.0
        for k in range(outputs(loss)):
            products(Dense(rows), 0, count, vectors[STEP, k], tile[CHANGE, k])
            for t in range(count):
                bend += weights[t] * tile[CURVATURE, k, t] * tile[CHANGE, k, t] ** 2
                longest = max(longest, abs(tile[CHANGE, k, t]))

        # A share that is zero or NaN means nothing to learn, or a loss that overflows, which the stage's end sees to.
        share, falls = inertia / (inertia + bend) if inertia > 0 else 0.0, False
        if share * longest > reach:
            share = reach / longest
        if is_wild:
            share = max(share, _taming_share(loss, notes, start, count, vectors, tile))
        for _ in range(_HALVINGS if share > 0 else 0):
            for k in range(outputs(loss)):
                for t in range(count):
                    tile[MARGIN, k, t] = tile[BEFORE, k, t] + share * tile[CHANGE, k, t]
            tile_terms(loss, y, count, tile)
            after = _dot(weights, tile[VALUE, 0])
            after += _harm(loss, held, notes, centre, farthest, start, vectors, share, tile)
            cost = share * (drag + share * inertia / 2)
            falls = after <= 2 * bar + cost and cost <= before if is_wild else after + cost <= bar
            if falls or is_wild:
                break
            share /= 2
        if is_wild and not falls:  # drawing all margins towards the usual one can make none of them wild
            inertia = 0.0
            for j in range(vectors.shape[2]):
                vectors[STEP, 0, j] = -vectors[SETTLED, 0, j] if j else 0.0
                inertia += vectors[DIAGONAL, 0, j] * vectors[STEP, 0, j] ** 2
            products(Dense(rows), 0, count, vectors[STEP, 0], tile[CHANGE, 0])
            share = min(_taming_share(loss, notes, start, count, vectors, tile), 1.0)
            falls = np.isfinite(bar) and share * share * inertia / 2 <= before  # or the past would lose more than that

        for k in range(outputs(loss)):
            for j in range(vectors.shape[2]):
                vectors[THETA, k, j] = vectors[SETTLED, k, j] + (share * vectors[STEP, k, j] if falls else 0.0)
                if count == length and falls:
                    vectors[SETTLED, k, j], vectors[DIAGONAL, k, j] = vectors[THETA, k, j], vectors[RAISED, k, j]
        if count < length:
            return weight, before, end
        totals[0] += weight
        totals[1] += before
    return 0.0, 0.0, end


@inline
def _end_of_showing(held: np.ndarray, centre: np.ndarray, unshown: np.ndarray, start: int, stop: int) -> int:
    for i in range(start, stop):
        count = 0
        for j in unshown:
            count += held[i, j] != centre[j]
        if count > 1:
            return i + SHOWING_ROWS
    return 0


@inline
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inline
def _note_farthest(row: np.ndarray, place: int, farthest: np.ndarray) -> None:
    distances, records = farthest[DISTANCE], 0
    for j in range(len(distances)):  # this vectorises, and most rows set no record
        records += abs(row[j]) > distances[j]
    for j in range(len(distances) if records else 0):
        if abs(row[j]) > distances[j]:
            farthest[PLACE, j], distances[j] = place, abs(row[j])


@inline
def _tamed(loss: Any, notes: np.ndarray, i: int, z: float, vectors: np.ndarray) -> float:
    """Return a row's margin, or if that is wild and on a steep side, the nearer of its target and the usual one."""
    y, usual = notes[TARGET, i], vectors[SETTLED, 0, 0] + notes[OFFSET, i]
    aim = np.log(y) if y > 0 else max(usual, 0.0)
    near = max(min(z, max(aim, usual)), min(aim, usual))
    return near if abs(z - near) > _WILD and terms(loss, y, z)[2] > terms(loss, y, near)[2] else z


@inline
def _taming_share(loss: Any, notes: np.ndarray, start: int, count: int, vectors: np.ndarray, tile: np.ndarray) -> float:
    """Return the share of a step that tames a tile's margins. Newton's own comes down an exponential by only 1."""
    share = 0.0
    for t in range(count):
        z, change = tile[BEFORE, 0, t], tile[CHANGE, 0, t]
        needed = _tamed(loss, notes, start + t, z, vectors) - z
        if needed * change > 0:
            share = max(share, needed / change)
    return share


@inline
def _harm(
    loss: Any,
    held: np.ndarray,
    notes: np.ndarray,
    centre: np.ndarray,
    farthest: np.ndarray,
    before: int,
    vectors: np.ndarray,
    share: float,
    tile: np.ndarray,
) -> float:
    """Return what a step adds to the loss of the farthest rows of earlier tiles, beyond their quadratics.

    A row that is far out on the flat side of a loss has no curvature to keep a step from the steep side. The tile's
    first row is scratch space, but for its BEFORE and CHANGE.
    """
    total = 0.0
    for column in range(farthest.shape[1]):
        i, longest = int(farthest[PLACE, column]), 0.0
        for k in range(outputs(loss)):
            longest = max(longest, abs(vectors[STEP, k, column + 1]))
        if i >= before or share * longest * farthest[DISTANCE, column] < _SLIGHT_MOVE:
            continue
        for k in range(outputs(loss)):
            tile[MARGIN, k, 0] = notes[OFFSET, i] + _margin(held[i], centre, vectors[SETTLED, k])
        tile_terms(loss, notes[TARGET, i:], 1, tile)
        height, expected = tile[VALUE, 0, 0], 0.0
        for k in range(outputs(loss)):
            change = share * _margin(held[i], centre, vectors[STEP, k])
            expected += change * (tile[SLOPE, k, 0] + change * tile[CURVATURE, k, 0] / 2)
            tile[MARGIN, k, 0] += change
        tile_terms(loss, notes[TARGET, i:], 1, tile)
        total += notes[ROW_WEIGHT, i] * max(tile[VALUE, 0, 0] - height - max(expected, 0.0), 0.0)
    return total


@inline
def _margin(row: np.ndarray, centre: np.ndarray, theta: np.ndarray) -> float:
    total, slopes = theta[0], theta[1:]
    for j in range(len(centre)):
        total += (row[j] - centre[j]) * slopes[j]
    return total


@inline
def _find_step(
    rows: np.ndarray,
    weights: np.ndarray,
    weight: float,
    lost: float,
    prior: np.ndarray,
    vectors: np.ndarray,
    coupling: np.ndarray,
    tile: np.ndarray,
) -> tuple[float, float]:
    """Fill in the STEP, and return its squared length in the metric of past rows and the penalty's slope along it."""
    count, size = vectors.shape[1], vectors.shape[2]
    for k in range(count):
        gradient, raised, scale = vectors[GRADIENT, k], vectors[RAISED, k], vectors[STEP, k]
        for j in range(size):
            gradient[j] = weight * _penalty_slope(vectors, k, j)
            raised[j] = weight * vectors[RIDGE, k, j] + vectors[DIAGONAL, k, j]
            raised[j] -= lost * (vectors[DIAGONAL, k, j] - prior[j])
        pulls, bends = tile[MARGIN, k], tile[CHANGE, k]  # neither layer is in use now
        for t in range(len(weights)):
            pulls[t] = weights[t] * tile[SLOPE, k, t]
            bends[t] = weights[t] * damped_curvature(tile[VALUE, 0, t], tile[SLOPE, k, t], tile[CURVATURE, k, t], 1.0)
        for j in range(0, size, LANES):
            lanes = min(LANES, size - j)
            sums, squares = load(gradient, j, lanes), load(raised, j, lanes)
            for t in range(len(weights)):
                x = load(rows, t * size + j, lanes)
                sums, squares = sums + spread(pulls[t]) * x, squares + spread(bends[t]) * x * x
            store(gradient, j, lanes, sums)
            store(raised, j, lanes, squares)
        for j in range(size):
            scale[j] = vectors[MOVES, k, j] / np.sqrt(raised[j]) if raised[j] > 0 else 0.0
            gradient[j] *= scale[j]
    inertia = drag = 0.0
    for k in range(count):
        for j in range(size):
            mixed = 0.0
            for other in range(count):
                mixed += dot(Dense(coupling[k, j]), other, vectors[GRADIENT, other])
            vectors[STEP, k, j] *= -mixed
            inertia += mixed * vectors[GRADIENT, k, j]
            drag += weight * _penalty_slope(vectors, k, j) * vectors[STEP, k, j]
    return inertia, drag


@inline
def _penalty_slope(vectors: np.ndarray, k: int, j: int) -> float:
    return vectors[RIDGE, k, j] * vectors[SETTLED, k, j] + vectors[LASSO, k, j]
