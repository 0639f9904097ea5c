"""A learner's calls on many rows at once: every check comes first, so that a bad chunk changes nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polyak.api.online import checks
from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import Given, MatrixColumns, StreamColumns, is_table
from polyak.api.online.stream import NO_ARRIVALS, Stream
from polyak.api.options import Options
from polyak.engine.loss import outputs
from polyak.engine.rows import Dense, Rows, frozen
from polyak.errors import InputError
from polyak.io.arrays import check_finite, counted_rows, gaps_in, matrix_rows, require_same_order
from polyak.io.block import Block
from polyak.model.prediction import as_fitted

if TYPE_CHECKING:
    from polyak.api.online.tables import FrameColumns


class Accepted(NamedTuple):
    """A chunk whose rows have been given columns."""

    whole: Block
    parsed: Any  # all the rows of a frame, which its block lacks
    picks: np.ndarray | None  # the rows that count, unless all do
    counted: Block  # those rows as the solver takes them
    arrivals: np.ndarray  # the first of them to have each new column
    centred: int


def roles_of(stream: Stream, y: Any, weights: Any, offset: Any, exposure: Any) -> Given:
    """A role that is not given is played by the column that played it last. Each update states its weights."""
    given = {"target": stream.roles.get("target") if y is None else y, "weights": weights}
    if given["target"] is None:
        raise InputError("there is no target: pass y")
    if stream.weighting:
        stream.require_weights(weights)
    if y is not None and (table := stream.table) and table.response:
        refuse_target(table, y)
    return given | as_fitted(stream.choice.loss, stream.roles, offset, exposure)


def refuse_target(table: "FrameColumns", y: Any) -> None:
    """It would not be clear whether the call on the formula's left side had been applied to y."""
    response = table.encoder.encoding.response
    if not (isinstance(y, str) and y == response):
        raise InputError(f"the target is {response}, which is worked out from the rows: leave y out")


def table_for(settings: Options, choice: SolverChoice) -> "FrameColumns":
    from polyak.api.online.tables import FrameColumns
    from polyak.features.growing.outset import blueprint_of, empty_encoder

    blueprint = blueprint_of(settings.roles, settings.formula)
    return FrameColumns(empty_encoder(blueprint, choice.intercept, choice.holds_references, choice.shifts_numbers))


def learn(stream: Stream, settings: Options, X: Any, given: Given) -> None:
    if checks.is_empty(X, given["target"]):
        return
    if (chunk := _accept(stream, settings, X, given, predicts=False)).counted.size:
        stream.learn(chunk.counted, chunk.arrivals, chunk.centred)


def learn_each(stream: Stream, settings: Options, X: Any, given: Given) -> np.ndarray:
    """Return each row's margins from just before it was learnt."""
    count = outputs(stream.choice.loss.part)
    if checks.is_empty(X, given["target"]):
        return np.empty((0, count) if count > 1 else 0)
    chunk = _accept(stream, settings, X, given, predicts=True)
    if stream.solver is None and not chunk.counted.size:
        return _finished(stream, np.zeros((chunk.whole.size, count)), chunk.whole)
    rows = chunk.counted.rows if chunk.picks is None else _encoded(stream, chunk.whole, chunk.parsed)
    is_counted = np.zeros(chunk.whole.size, bool)
    is_counted[slice(None) if chunk.picks is None else chunk.picks] = True
    found = stream.predict_and_learn(rows, is_counted, chunk.counted, chunk.arrivals, chunk.centred)
    return _finished(stream, found, chunk.whole)


def margins(stream: Stream, X: Any, offset: Any, exposure: Any) -> np.ndarray:
    given = {"target": None, "weights": None} | as_fitted(stream.choice.loss, stream.roles, offset, exposure)
    if stream.solver is None or stream.columns is None:
        plain = Options(formula="1") if is_table(X) else Options()
        block = _settle(plain, stream.choice, X, given)[0].read(X, given)[0]
        return _finished(stream, np.zeros((block.size, outputs(stream.choice.loss.part))), block)
    block, parsed = stream.columns.read(X, given)
    z = stream.solver.margins(Block(_encoded(stream, block, parsed), block.y))
    if not np.isfinite(z).all():
        check_finite(block)
    return _finished(stream, z, block)


def _accept(stream: Stream, settings: Options, X: Any, given: Given, predicts: bool) -> Accepted:
    """Check a chunk, and then let it settle or add to the columns and the labels."""
    loss, labels, dropped = stream.choice.loss, stream.labels, 0
    require_same_order({"X": X, **given})
    columns, choice = (stream.columns, stream.choice) if stream.columns else _settle(settings, stream.choice, X, given)
    table: Any = columns if hasattr(columns, "encoder") else None
    whole, parsed = table.read(X, given, labels) if table else columns.read(X, given)
    checks.check_values(whole, loss)
    block, picks, counts = whole, None, None
    if isinstance(given["target"], str):  # as in a fit, a table's row with no target is left out
        counts = ~gaps_in(whole.y)
        dropped = whole.size - int(np.count_nonzero(counts))
        if table and dropped == whole.size and not predicts:
            table.require_target(X, given["target"])
    if len(whole.weights) or len(whole.offsets):
        y = whole.y if counts is None or not dropped else np.where(counts, whole.y, 0)
        counts = counted_rows(whole, y) & (True if counts is None else counts)
    if counts is not None and not counts.all():
        block = whole.take(picks := np.flatnonzero(counts))
    if not block.size:
        stream.dropped += dropped
        if table:
            table.remember(parsed)
        return Accepted(whole, parsed, picks, block._replace(y=np.empty(0)), NO_ARRIVALS, 0)
    codes, labels = labels.code(block.y, _places(X, picks)) if labels else (checks.numeric_target(block.y, loss), None)
    checks.check_orientation(labels, given["offset"] is not None or "offset" in stream.roles)

    rows, arrivals, centred = block.rows, NO_ARRIVALS, columns.width * isinstance(block.rows, Dense)
    if table:
        rows, arrivals = table.grow(parsed if picks is None else parsed.take(picks))
        centred = table.encoder.centred
        table.remember(parsed)
    stream.columns, stream.choice, stream.labels, stream.dropped = columns, choice, labels, stream.dropped + dropped
    stream.note_roles(given)
    return Accepted(whole, parsed, picks, Block(rows, frozen(codes), block.weights, block.offsets), arrivals, centred)


def _places(X: Any, picks: np.ndarray | None) -> Callable[[int], str] | None:
    """Name the rows that count, if they are from a file."""
    if not hasattr(type(X), "until_refused"):  # a Batch, whose import would bring Polars to a stream of matrices
        return None
    return lambda row: X.place(row if picks is None else picks[row])


def _settle(settings: Options, choice: SolverChoice, X: Any, given: Given) -> tuple[StreamColumns, SolverChoice]:
    """The first chunk settles the kind of columns, and a kernel's ridge."""
    if settings.kernel is not None:
        from polyak.api.kernel.online import settle_kernel

        roles = replace(settings.roles, **given)
        columns, l2, least = settle_kernel(settings.kernel, X, roles, choice.loss, choice.method == "auto")
        return columns, replace(choice, l2=l2, least_ridge=least) if settings.l2 is None else choice
    if is_table(X):
        return table_for(settings, choice), choice
    if settings.roles != Options().roles:
        raise InputError("options for reading columns, such as `drop`, need named columns: pass data frames")
    return MatrixColumns(matrix_rows(X).shape[1]), choice


def _encoded(stream: Stream, block: Block, parsed: Any) -> Rows:
    return stream.table.encode(parsed) if stream.table else block.rows


def _finished(stream: Stream, z: np.ndarray, block: Block) -> np.ndarray:
    return z if z.shape[1] > 1 else stream.oriented(z[:, 0], block.offsets if len(block.offsets) else 0.0)
