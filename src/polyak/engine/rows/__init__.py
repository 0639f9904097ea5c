"""Row storage. Loops see a row as entries (column, value) and never learn how it is kept.

Indices are unsigned, which spares Numba its fix-up for negative ones. Nothing is bounds-checked: whoever builds
rows from outside data validates them first.
"""

from polyak.engine.rows.access import (
    accumulate,
    accumulate_all,
    add,
    add_twice,
    all_products,
    distances,
    dot,
    entry,
    fetch,
    frozen,
    locate,
    products,
    span,
    squared_length,
    write_centred,
)
from polyak.engine.rows.coded import Coded
from polyak.engine.rows.dense import Dense
from polyak.engine.rows.sparse import Sparse

Rows = Dense | Sparse | Coded

__all__ = [
    "Coded",
    "Dense",
    "Rows",
    "Sparse",
    "accumulate",
    "accumulate_all",
    "add",
    "add_twice",
    "all_products",
    "distances",
    "dot",
    "entry",
    "fetch",
    "frozen",
    "locate",
    "products",
    "span",
    "squared_length",
    "write_centred",
]
