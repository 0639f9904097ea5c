"""A sparse matrix without its empty columns, so that a fit costs what its entries do and not what its indices reach."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.rows import Rows, Sparse, entry, frozen, span
from polyak.features.dataset import Dataset, Encoding
from polyak.features.matrix import MatrixEncoding
from polyak.io.arrays import check_finite
from polyak.io.block import Block

_FEWEST_COLUMNS = 100_000  # under which a vector over all of them takes no time to speak of
_ENTRIES_A_COLUMN = 16  # beyond which a solver spends more on the entries than on the columns
_FULLEST = 0.5  # the share of the columns in use, beyond which too little is saved
_SLOTS_A_COLUMN = 4  # at least, in the hash table, so that most searches end at their first slot
_VACANT = 2**32 - 1


@dataclass(frozen=True, eq=False)
class NarrowedEncoding(Encoding):
    """Some of a matrix's columns. The others have a coefficient of zero."""

    whole: MatrixEncoding
    columns: np.ndarray  # int64, increasing

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.columns)

    def names(self) -> list[str]:
        return [f"x{j}" for j in self.columns.tolist()]

    def to_state(self) -> dict[str, Any]:
        return self.whole.to_state() | {"columns": self.columns}

    @classmethod
    def restore(cls, whole: MatrixEncoding, columns: Any) -> "NarrowedEncoding":
        is_list = isinstance(columns, np.ndarray) and columns.ndim == 1 and columns.dtype == np.int64
        if not (is_list and (np.diff(columns, prepend=-1, append=whole.width) > 0).all() and (columns >= 0).all()):
            raise ValueError("its columns are out of order or out of range")
        return cls(whole, columns)

    def find(self, key: Any) -> np.ndarray | None:
        """Return where the input's column of this position or name is, if anywhere; None if there is no such column."""
        if isinstance(key, str) and key[:1] == "x" and key[1:].isdecimal():
            key = int(key[1:])
        is_column = isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < self.whole.width
        return np.arange(*np.searchsorted(self.columns, [key, key + 1])) if is_column else None

    def spread(self, values: np.ndarray, fill: float = 0.0) -> np.ndarray:
        """Lay values[output, column, ...] out over all the input's columns."""
        shape = (len(values), self.whole.width, *values.shape[2:])
        out = np.full(shape, fill) if fill else np.zeros(shape)  # zeros take no memory until they are written
        out[:, self.columns] = values
        return out

    def narrow(self, block: Block) -> Block:
        """Keep the entries that lie in these columns, and number those from 0."""
        rows, starts = block.rows, np.zeros(block.size + 1, uint64)
        values, places = np.empty(rows.stored + 1), np.empty(rows.stored + 1, np.uint32)
        is_cropped = np.zeros(block.size, bool)
        is_cropped[block.cropped] = True
        _look_up(rows, frozen(self.columns), self._table, values, places, starts, is_cropped)
        kept = slice(starts[-1])
        rows = Sparse(frozen(values[kept]), frozen(places[kept]), frozen(starts), self.width)
        return block._replace(rows=rows, cropped=np.flatnonzero(is_cropped))

    @cached_property
    def _table(self) -> np.ndarray:
        """A hash table of the columns' places. A plain array would be as long as the largest index."""
        table = np.full(2 ** (_SLOTS_A_COLUMN * self.width).bit_length(), _VACANT, np.uint32)
        _fill_table(frozen(self.columns), table)
        return table


def whole_of(encoding: Encoding) -> Encoding:
    """Return the encoding that has the empty columns too."""
    return encoding.whole if isinstance(encoding, NarrowedEncoding) else encoding


def narrowed(dataset: Dataset, also: np.ndarray) -> Dataset:
    """Return the dataset with only the columns that some row stores and those in `also`, if that saves enough."""
    source, whole = dataset.source, dataset.encoding
    if not isinstance(whole, MatrixEncoding) or whole.width < max(_FEWEST_COLUMNS, source.stored / _ENTRIES_A_COLUMN):
        return dataset
    columns = _distinct(also, source.reduce(_stored_columns, _distinct))
    if not 0 < len(columns) <= _FULLEST * whole.width:
        return dataset
    encoding = NarrowedEncoding(whole, columns)
    note = f"{whole.width - len(columns):,} of the {whole.width:,} columns are empty, and have a coefficient of zero."
    return replace(dataset, source=source.map(encoding.narrow), encoding=encoding, notes=[*dataset.notes, note])


def _stored_columns(block: Block) -> np.ndarray:
    if not isinstance(rows := block.rows, Sparse):
        return np.arange(rows.shape[1])
    check_finite(block)  # while a column can still be named by its own number
    return _distinct(rows.columns[rows.starts[0] : rows.starts[-1]])


def _distinct(*parts: np.ndarray) -> np.ndarray:
    """Sorting is several times as fast as the hashing that `np.unique` does."""
    ordered = np.sort(np.concatenate(parts))
    return np.r_[ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]].astype(np.int64)


@inline
def _slot(columns: np.ndarray, table: np.ndarray, column: Any) -> Any:
    """Return the slot that holds this column, or the vacant one at which the search for it ends."""
    mask, slot = uint64(len(table) - 1), (uint64(column) * uint64(0x9E3779B97F4A7C15)) >> uint64(32)
    while table[slot & mask] != _VACANT and uint64(columns[table[slot & mask]]) != uint64(column):
        slot += uint64(1)
    return slot & mask


@kernel
def _fill_table(columns: np.ndarray, table: np.ndarray) -> None:
    for place in range(len(columns)):
        table[_slot(columns, table, columns[place])] = place


@kernel
def _look_up(
    rows: Rows,
    columns: np.ndarray,
    table: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
    starts: np.ndarray,
    is_cropped: np.ndarray,
) -> None:
    filled = uint64(0)
    for i in range(len(starts) - 1):
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, values[filled] = entry(rows, i, k)
            places[filled] = table[_slot(columns, table, j)]
            if places[filled] == _VACANT and values[filled] != 0:
                is_cropped[i] = True
            filled += uint64(places[filled] != _VACANT)
        starts[i + 1] = filled
