"""The way in for every kind of data. Polars and Arrow are imported only once the data is seen to need them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from polyak.errors import InputError
from polyak.features.dataset import Dataset, Encoding, ReadAgain, Roles
from polyak.features.matrix import VECTORS, LibsvmEncoding, MatrixEncoding, encode_matrices, load_matrices, load_matrix
from polyak.io.arrays import MatrixBatch, is_constant
from polyak.io.block import Block
from polyak.io.read import can_reread, is_frame, is_matrix, peek, read_batches
from polyak.io.reading import Layout, Reading
from polyak.io.spool import Spool

Progress = Callable[[int, float | None], None]
T = TypeVar("T")

_MOST_READINGS = 4  # each can bring one surprise: in a column's kind, in its decimal mark, or in what is an identifier


def load(data: Any, roles: Roles, *, on_progress: Progress | None = None) -> Dataset:
    """Parse `data`. Files and streams call `on_progress(rows read, share done if known)` after each batch."""
    if is_matrix(data):
        return load_matrix(data, roles)
    return until_settled(partial(_load_batches, data, on_progress), with_lists(roles), data)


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


def _load_batches(data: Any, on_progress: Progress | None, roles: Roles) -> Dataset:
    in_memory = is_frame(data)
    with closing(read_batches(data, reading_for(roles))) as stream, closing(Spool(in_memory=in_memory)) as spool:
        first, batches = peek(stream if in_memory or on_progress is None else _reported(stream, on_progress))
        if isinstance(first, MatrixBatch):
            return load_matrices(batches, roles, spool)
        from polyak.features.learn import load_table

        return load_table(batches, roles, spool)


def encode(encoding: Encoding, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
    """Every row of `data` in the model's columns, in order, with its target as given.

    A gap in the target is NaN among numbers and None among labels. LIBSVM files and (X, y) pairs bring their own
    target, which is returned whatever `roles` says.
    """
    if isinstance(encoding, MatrixEncoding) and is_matrix(data):
        yield from encoding.encode(data, roles)
    elif isinstance(encoding, MatrixEncoding):
        yield from _encode_for_matrix(encoding, data, roles)
    else:
        yield from _encode_for_table(encoding, data, roles)


def restore_encoding(state: Any) -> Encoding:
    """The inverse of `Encoding.to_state`."""
    try:
        if state["kind"] == "table":
            from polyak.features.encoding import TableEncoding

            return TableEncoding.from_state(state)
        if state["kind"] not in ("matrix", "libsvm"):
            raise ValueError(f"its kind is {state['kind']!r}")
        width, first_index = state["width"], state["first_index"] if state["kind"] == "libsvm" else 0
        if type(width) is not int or width < 0 or type(first_index) is not int or first_index not in (0, 1):
            raise ValueError("its width or first index is impossible")
        return LibsvmEncoding(width, first_index=first_index) if state["kind"] == "libsvm" else MatrixEncoding(width)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"the description of the model's columns is damaged: {reason}") from None


def _encode_for_matrix(encoding: Encoding, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
    with closing(read_batches(data, Reading(_layout(roles), named=_named(roles)))) as stream:
        first, batches = peek(stream)
        if isinstance(first, MatrixBatch):
            yield from encode_matrices(encoding, batches, roles)
        else:
            from polyak.features.apply import encode_by_position

            yield from encode_by_position(encoding.width, batches, roles)


def _encode_for_table(encoding: Any, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
    from polyak.features.apply import encode_by_name, name_columns

    if is_matrix(data):
        data = name_columns(encoding, data.toarray() if hasattr(data, "tocsr") else np.asarray(data))
    columns = [*encoding.columns, *encoding.roles, *filter(None, [encoding.target])]
    text = [column.name for column in columns if column.kind == "category" or column.decimal == ","]
    with closing(read_batches(data, Reading(_layout(roles), text, only=[*encoding.schema, *_named(roles)]))) as stream:
        first, batches = peek(stream)
        if isinstance(first, MatrixBatch):
            raise InputError("the model was fitted on a table, so files and batches must have named columns")
        yield from encode_by_name(encoding, batches, roles)


def _reported(batches: Iterator[Any], on_progress: Progress) -> Iterator[Any]:
    rows = 0
    for batch in batches:
        yield batch
        rows += (batch.rows if isinstance(batch, MatrixBatch) else batch.frame).shape[0]
        on_progress(rows, batch.done)


def with_lists(roles: Roles) -> Roles:
    """One name may stand for a list of one."""
    options = {option: getattr(roles, option) for option in ("drop", "categorical", "numeric")}
    lists: dict[str, Any] = {k: [v] if isinstance(v, str) else list(map(str, v)) for k, v in options.items()}
    return replace(roles, **lists)


def reading_for(roles: Roles) -> Reading:
    """How the data of a fit is read."""
    text = [*roles.categorical, *([roles.cluster] if isinstance(roles.cluster, str) else [])]
    named = [*_named(roles), *roles.numeric, *(name for pair in roles.interactions for name in pair)]
    return Reading(_layout(roles), text, set(roles.drop) - set(_named(roles)), named=named)


def split_roles(roles: Roles) -> tuple[Roles, dict[str, Any]]:
    """The roles that every partition shares, and those given as one value a row."""
    given = {role: value for role in VECTORS if not isinstance(value := getattr(roles, role), str | None)}
    vectors = {role: value for role, value in given.items() if not is_constant(role, value)}
    blanks: dict[str, Any] = dict.fromkeys(vectors)
    return replace(roles, **blanks), vectors


def _named(roles: Roles) -> list[str]:
    """The columns that have a role."""
    return [name for role in VECTORS if isinstance(name := getattr(roles, role), str)]


def _layout(roles: Roles) -> Layout:
    return Layout(roles.separator, roles.encoding, roles.header)
