"""The way in for every kind of data. Polars and Arrow are imported only once the data is seen to need them."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from polyak.engine.rows import Dense, frozen
from polyak.errors import InputError, SkippedDataWarning
from polyak.features.dataset import VECTORS, Dataset, Encoding, Findings, ReadAgain, Roles
from polyak.features.kept import Kept
from polyak.features.matrix import LibsvmEncoding, MatrixEncoding, encode_matrices, load_matrix
from polyak.features.matrix_survey import MatrixSurvey
from polyak.features.narrowing import NarrowedEncoding
from polyak.io.arrays import MatrixBatch, check_finite, is_constant, require_same_order
from polyak.io.block import ABSENT, Block
from polyak.io.read import can_reread, is_dask, is_frame, is_matrix, is_records, peek, read_batches
from polyak.io.reading import Layout, Reading
from polyak.io.spool import Spool

Encoded = Iterator[tuple[Block, np.ndarray | None]]
Progress = Callable[[int, float | None], None]
T = TypeVar("T")

_MOST_READINGS = 5  # each can bring one surprise: in a column's kind or decimal mark, or in what is prose or an ID


def load(data: Any, roles: Roles, *, on_progress: Progress | None = None) -> Dataset:
    """Parse `data`. Files and streams call `on_progress(rows read, share done if known)` after each batch."""
    roles = checked(roles, data)
    if is_matrix(data):
        return load_matrix(data, roles)
    return until_settled(partial(_load, data, None if is_frame(data) else on_progress), roles, data)


def until_settled(read: Callable[[Roles], T], roles: Roles, data: Any) -> T:
    """Read a table, and again if its late rows show that the early ones were misread."""
    for _ in range(_MOST_READINGS - 1):
        try:
            return read(roles)
        except ReadAgain as again:
            if not can_reread(data):
                raise
            roles = replace(roles, hindsight=again.hindsight)
    return read(roles)


def _load(data: Any, on_progress: Progress | None, roles: Roles) -> Dataset:
    """Do what a cluster does, with one spool for the workers' memory and nearly always with one partition."""
    surveys: list[Any] = []
    owners: list[int] = []  # the partition of each draft

    def keep(draft: Sequence[np.ndarray]) -> None:
        owners.append(len(surveys))
        spool.add(draft)

    def over_drafts(task: Callable[..., Any]) -> Any:
        drafts = enumerate(spool.pieces())
        return sum(task(surveys[owners[k]], k - bisect_left(owners, owners[k]), draft) for k, draft in drafts)

    with closing(Spool(in_memory=is_frame(data))) as spool:
        for part, own in _partitions(data, roles):
            surveys.append(surveyed(part, own, keep, on_progress if part is data else None))
        survey = reduce(merged, surveys if len(surveys) == 1 else map(deepcopy, surveys), None)
        found = concluded(survey, roles, over_drafts)
        finishers = {k: surveys[k].finisher(found) for k in set(owners)}
        source = spool.finish(lambda k, draft: finishers[owners[k]](k - bisect_left(owners, owners[k]), draft))
    return Dataset(source, found.encoding, found.labels, found.clusters, found.dropped, found.notes)


def surveyed(
    part: Any, roles: Roles, keep: Callable[[Sequence[np.ndarray]], None], on_progress: Progress | None = None
) -> Any:
    """Read one partition and pass its drafts to `keep`. Return its survey, or None if it has no batches."""
    require_same_order({"X": part, **_vectors(roles)})
    with closing(read_batches(part, reading_for(roles))) as stream:
        if (first := next(stream, None)) is None:
            return None
        batches = _reported(chain([first], stream), on_progress)
        if isinstance(first, MatrixBatch):
            return MatrixSurvey(batches, roles, keep)
        from polyak.features.learn import survey_table

        return survey_table(batches, roles, keep)


def merged(survey: Any, later: Any) -> Any:
    """Return the first survey, once it has taken over what the other has learnt."""
    if survey is None or later is None:
        return survey or later
    if type(survey) is not type(later):
        raise InputError("some files are LIBSVM and some are tables, and the two do not mix")
    survey.merge(later)
    return survey


def concluded(survey: Any, roles: Roles, over_drafts: Callable[..., Any] | None = None) -> Findings:
    """Without a way to go over the drafts again, a very large vocabulary is only near the one that a fit has."""
    if survey is None:
        raise InputError("the data has no rows")
    _require_effect(roles, survey.layout)
    if over_drafts and not isinstance(survey, MatrixSurvey):
        survey.recount_words(over_drafts)
    return survey.conclude()


def encode(encoding: Encoding, data: Any, roles: Roles) -> Encoded:
    """Yield every row of `data` in the model's columns, in order, with its target as given.

    A gap in the target is NaN among numbers and None among labels. LIBSVM files and (X, y) pairs bring their own
    target, which is returned whatever `roles` says.
    """
    if isinstance(encoding, NarrowedEncoding):
        for block, target in encode(encoding.whole, data, roles):
            check_finite(block)  # while a column can still be named by its own number
            yield encoding.narrow(block), target
        return
    kept = data if isinstance(data, Kept) else Kept(data)
    encode_part = _encode_for_matrix if isinstance(encoding, MatrixEncoding) else _encode_for_table
    parts = _partitions(kept.data, checked(roles, kept.data))
    blocks = (encoded for part, own in parts for encoded in encode_part(encoding, part, own, kept))
    yield next(blocks, None) or (Block(Dense(frozen(np.empty((0, encoding.width)))), ABSENT), ABSENT)  # for no rows
    yield from blocks


def restore_encoding(state: Any) -> Encoding:
    """Undo `Encoding.to_state`."""
    try:
        if state["kind"] == "table":
            from polyak.features.encoding import TableEncoding

            return TableEncoding.from_state(state)
        if state["kind"] not in ("matrix", "libsvm"):
            raise ValueError(f"its kind is {state['kind']!r}")
        width, first_index = state["width"], state["first_index"] if state["kind"] == "libsvm" else 0
        if type(width) is not int or width < 0 or type(first_index) is not int or first_index not in (0, 1):
            raise ValueError("its width or first index is impossible")
        whole = LibsvmEncoding(width, first_index=first_index) if state["kind"] == "libsvm" else MatrixEncoding(width)
        return NarrowedEncoding.restore(whole, state["columns"]) if "columns" in state else whole
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"the description of the model's columns is damaged: {reason}") from None


def _encode_for_matrix(encoding: Any, data: Any, roles: Roles, kept: Kept) -> Encoded:
    if is_matrix(data):
        yield from encoding.encode(data, roles)
        return
    reading = Reading(_layout(roles), named=_named(roles), prompt=True)
    with closing(read_batches(data, kept.reading(reading))) as stream:
        first, batches = peek(kept.set_aside(_warned(stream)))
        if isinstance(first, MatrixBatch):
            yield from encode_matrices(encoding, batches, roles)
        else:
            from polyak.features.apply import encode_by_position

            yield from encode_by_position(encoding.width, batches, roles, kept.names)


def _encode_for_table(encoding: Any, data: Any, roles: Roles, kept: Kept) -> Encoded:
    from polyak.features.apply import encode_by_name, name_columns, record_columns

    if isinstance(data, Mapping) and data and all(np.isscalar(value) or value is None for value in data.values()):
        raise InputError("a dict of single values is one row: pass it to `predict_one`, or put it in a list")
    if is_records(data) or (isinstance(data, list) and not data):
        data = record_columns(encoding, data)
    elif is_matrix(data):
        data = data.astype(float).filled(np.nan) if np.ma.is_masked(data) else data
        data = name_columns(encoding, data.toarray() if hasattr(data, "tocsr") else np.asarray(data))
    columns = [*encoding.columns, *encoding.roles, *filter(None, [encoding.target])]
    text = [column.name for column in columns if column.kind == "category" or column.decimal == ","]
    levels = {part.columns[0]: part.levels for term in encoding.factors for part in term.parts if not part.columns[1:]}
    if (response := encoding.derived_target) and isinstance(roles.target, str) and response.columns == (roles.target,):
        roles = replace(roles, target=response.name)  # a model of log(y) is never scored against y itself
    weights = roles.fitted_weights if roles.weights is None else None
    only = [*encoding.schema, *_named(roles, response), *filter(None, [weights])]
    reading = Reading(_layout(roles), text, only=only, fitted=encoding.layout, levels=levels, prompt=True)
    with closing(read_batches(data, kept.reading(reading))) as stream:
        first, batches = peek(kept.set_aside(_warned(stream)))
        if isinstance(first, MatrixBatch):
            raise InputError("the model was fitted on a table, so files and batches must have named columns")
        if weights is not None and first is not None and weights in first.answering(only).frame:
            roles = replace(roles, weights=weights)
        yield from encode_by_name(encoding, batches, roles)


def _warned(batches: Iterator[Any]) -> Iterator[Any]:
    """New data has no summary in which to note what was passed over."""
    for batch in batches:
        for omission in batch.omissions:
            warnings.warn(omission, SkippedDataWarning, 2)
        yield batch


def checked(roles: Roles, data: Any) -> Roles:
    """Refuse roles that do not suit the data. In the result, one column's name has become a list of one."""
    require_same_order({"X": data, **_vectors(roles)})
    if is_frame(data) or is_matrix(data) or is_dask(data):
        _require_effect(roles, Layout())
    changes: dict[str, Any] = {}
    for option in ("drop", "categorical", "numeric"):
        if names := getattr(roles, option):
            changes[option] = list(map(str, [names] if isinstance(names, str) else names))
    return replace(roles, **changes) if changes else roles


def _partitions(data: Any, roles: Roles) -> Iterator[tuple[Any, Roles]]:
    """Dask columns must be computed along with their rows, as a shuffle gives another order each time it runs."""
    if not (is_dask(data) and any(map(is_dask, _vectors(roles).values()))):
        yield data, roles
        return
    from polyak.io.cluster.partitions import one_by_one

    shared, vectors = split_roles(roles)
    for part, *own in one_by_one(data, vectors):
        if part.shape[0]:
            yield part, replace(shared, **dict(zip(vectors, own, strict=True)))


def _reported(batches: Iterator[Any], on_progress: Progress | None) -> Iterator[Any]:
    rows = 0
    for batch in batches:
        yield batch
        rows += (batch.rows if isinstance(batch, MatrixBatch) else batch.frame).shape[0]
        if on_progress is not None:
            on_progress(rows, batch.done)


def _require_effect(roles: Roles, applied: Layout) -> None:
    for option in ("separator", "encoding", "header"):
        if getattr(roles, option) is not None and getattr(applied, option) is None:
            raise InputError(f"`{option}` describes how a text file is written, and has no effect on this data")


def reading_for(roles: Roles) -> Reading:
    """Say how the data of a fit is read."""
    text = [*roles.categorical, *(way for way in roles.clusters if isinstance(way, str))]
    named = [*_named(roles), *roles.numeric, *(name for pair in roles.interactions for name in pair)]
    if (formula := roles.formula) is None:
        return Reading(_layout(roles), text, set(roles.drop) - set(_named(roles)), named=named)
    with_roles = _named(roles, formula.response)
    drop, only = {*roles.drop, *formula.removed} - {*with_roles}, [*with_roles, *formula.columns]
    return Reading(_layout(roles), text, drop, None if formula.has_dot else only, [*only, *roles.numeric])


def split_roles(roles: Roles) -> tuple[Roles, dict[str, Any]]:
    """Return the roles that every partition shares, and those given as one value a row."""
    blanks: dict[str, Any] = dict.fromkeys(vectors := _vectors(roles))
    return replace(roles, **blanks) if vectors else roles, vectors


def _vectors(roles: Roles) -> dict[str, Any]:
    given = {role: value for role in VECTORS if (value := getattr(roles, role)) is not None}
    return {role: value for role, value in given.items() if not (isinstance(value, str) or is_constant(role, value))}


def _named(roles: Roles, response: Any = None) -> list[str]:
    """Return the columns that have a role. A target that `response` derives needs the columns that it reads."""
    names = [name for role in VECTORS if isinstance(name := getattr(roles, role), str)]
    return [own for name in names for own in (response.columns if response and response.name == name else [name])]


def _layout(roles: Roles) -> Layout:
    return Layout(roles.separator, roles.encoding, roles.header)
