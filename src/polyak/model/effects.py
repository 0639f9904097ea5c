"""What each term adds to the margin: along its columns, and in given rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import scipy.sparse

from polyak.errors import InputError, check_level
from polyak.features.dataset import Roles, TermSpan
from polyak.features.encoding import TableEncoding
from polyak.features.grids import TermGrid
from polyak.features.kernels.coordinates import as_matrix
from polyak.io.block import Block
from polyak.model.fitted import Fitted
from polyak.model.prediction import batches
from polyak.model.terms import find_terms, level_names, ratio_name
from polyak.model.text import distinct_names
from polyak.objective.rows import has_any

_PIECE_VALUES = 1 << 22  # points × parameters worked on at once


class Effect(NamedTuple):
    """Some terms' sum at some points."""

    points: pl.DataFrame
    values: np.ndarray  # [estimate or lower or upper, output, point]

    def frame(self, model: Fitted) -> pl.DataFrame:
        outputs = len(model.theta)
        own = dict(zip(("effect", "lower", "upper"), self.values.reshape(3, -1), strict=True))
        classes = {"class": np.repeat(model.classes, self.points.height)} if outputs > 1 else {}  # type: ignore[arg-type]
        names = distinct_names(self.points.columns, [*classes, *own])
        points = pl.concat([self.points] * outputs)
        return pl.DataFrame(classes | dict(zip(names, points, strict=True)) | own)


def effects(model: Fitted, term: Any, level: float, at: Any, relative_to: Any, exp: bool) -> pl.DataFrame:
    found = effect_of(model, find_terms(model, term, "`effects`"), level, at, relative_to)
    return (exponentiated(model, found) if exp else found).frame(model)


def exponentiated(model: Fitted, effect: Effect) -> Effect:
    ratio_name(model)
    with np.errstate(over="ignore"):
        return effect._replace(values=np.exp(effect.values))


def effect_of(
    model: Fitted, terms: Sequence[TermSpan], level: float, at: Any = None, base: Any = None, centred: bool = False
) -> Effect:
    """The sum is measured from its value at `base`. If `centred`, plain numbers are measured from their means."""
    check_level(level)
    columns = np.concatenate([np.asarray(term.span, np.intp) for term in terms])
    grid = TermGrid(model.encoding, terms) if isinstance(model.encoding, TableEncoding) else None
    unseen = np.zeros(1, bool)
    if at is not None:
        points, rows, unseen = _at(grid, terms, at)
    elif grid and grid.is_known:
        points, rows = grid.points()
    else:  # there is nothing to run along, so each column is listed with its coefficient
        points = pl.DataFrame({"level": level_names(model, terms)})
        rows, centred = scipy.sparse.eye_array(len(columns), format="csr"), False
    origin, unseen_origin = (None, False) if base is None else _at(grid, terms, base)[1:]
    if origin is not None and origin.shape[0] != 1:
        raise InputError(f"`relative_to` must be one point, not {origin.shape[0]}")
    if centred and grid and not any(term.label in model.shrinkage for term in terms):
        origin = grid.at_means()
    if origin is not None:
        rows = rows - origin[np.zeros(rows.shape[0], np.intp)]
    values = _with_bounds(model, rows, columns, level)
    np.copyto(values[1:], np.nan, where=unseen | unseen_origin)
    values[..., abs(rows) @ np.isin(columns, model.gap_columns) > 0] = np.nan  # levels that no complete row had
    return Effect(points, values)


def _at(grid: TermGrid | None, terms: Sequence[TermSpan], values: Any) -> tuple[pl.DataFrame, Any, np.ndarray]:
    if grid:
        return grid.at(values)
    try:
        points = pl.DataFrame(values, strict=False).select([term.label for term in terms])
        return points, scipy.sparse.csr_array(points.cast(pl.Float64).to_numpy()), np.zeros(1, bool)
    except (TypeError, ValueError, pl.exceptions.PolarsError):
        raise InputError(f"the points must map {', '.join(term.label for term in terms)} to numbers") from None


def _with_bounds(model: Fitted, rows: Any, columns: np.ndarray, level: float) -> np.ndarray:
    """A point that involves one coefficient has that one's interval. Any other is a contrast of its own."""
    rows.eliminate_zeros()
    estimate, bars = (rows @ model.theta[:, columns + 1].T).T, model.errors
    own = (model.theta_intervals(level)[..., 1] - model.theta)[:, columns + 1]
    reach, mixed = (abs(rows) @ own.T).T, np.flatnonzero(np.diff(rows.indptr) > 1)
    reach[:, mixed if bars else slice(None)] = np.nan
    if bars and len(bars.root) and len(mixed):
        for output in range(len(estimate)):
            places = output * model.theta.shape[1] + 1 + columns[rows.indices]
            whole = scipy.sparse.csr_array((rows.data, places, rows.indptr), (rows.shape[0], model.theta.size))
            for piece in np.array_split(mixed, 1 + len(mixed) * model.theta.size // _PIECE_VALUES):
                stderr, df = bars.of_contrasts(whole[piece].__matmul__, abs(whole[piece]).__matmul__)
                reach[output, piece] = stderr * bars.critical(level, df)
    return np.stack([estimate, estimate - reach, estimate + reach])


def explanations(model: Fitted, data: Any, roles: Roles) -> Iterator[pl.DataFrame]:
    """Yield a frame for each batch of the data. For softmax it has a line for each class of each row."""
    model.refuse_kernel("`explain`")
    terms, outputs, done = model.encoding.term_spans(), len(model.theta), 0
    owners = np.repeat(np.arange(len(terms)), [len(term.span) for term in terms])
    labels = distinct_names((term.label for term in terms), ["intercept", "offset", *["row", "class"] * (outputs > 1)])
    has_offset = roles.offset is not None or roles.exposure is not None or model.roles.keys() & {"offset", "exposure"}
    for block, _, _ in batches(model, data, roles):
        shares = _shares(model, owners, len(terms), block).reshape(-1, len(terms) + 2).T
        columns = dict(zip(["intercept", *labels, *["offset"] * bool(has_offset)], shares, strict=False))
        if outputs > 1 and model.classes is not None:
            rows = np.arange(done, done := done + block.size)
            columns = {"row": rows.repeat(outputs), "class": np.tile(model.classes, block.size), **columns}
        yield pl.DataFrame(columns)


def _shares(model: Fitted, owners: np.ndarray, count: int, block: Block) -> np.ndarray:
    """Return the intercept, each term's share and the offset, as [row, output, share]."""
    shares, matrix = np.zeros((block.size, len(model.theta), count + 2)), as_matrix(block.rows)
    gaps = has_any(model.gap_columns, block) if model.gap_theta is not None else np.zeros(block.size, bool)
    for theta, own in ((model.theta, ~gaps), (model.gap_theta, gaps)):
        for output, parameters in enumerate(theta if theta is not None and own.any() else ()):
            by_term = scipy.sparse.csr_array((parameters[1:], owners, np.arange(len(owners) + 1)), (len(owners), count))
            sums = matrix[np.flatnonzero(own)] @ by_term
            shares[own, output, 0] = parameters[0]
            shares[own, output, 1:-1] = sums.toarray() if scipy.sparse.issparse(sums) else sums
    shares[..., -1] = block.offsets[:, None] if len(block.offsets) else 0
    shares[np.isnan(shares[..., -1])] = np.nan  # a blank row
    return shares
