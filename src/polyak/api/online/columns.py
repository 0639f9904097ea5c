"""How a stream's chunks become the solver's rows, and how the solver's parameters become the model's."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from polyak.engine.rows import Dense, Rows, frozen
from polyak.errors import InputError
from polyak.features.dataset import Encoding, Roles
from polyak.features.matrix import MatrixEncoding, attach
from polyak.io.arrays import matrix_rows
from polyak.io.block import Block
from polyak.io.read import is_frame

Given = dict[str, Any]  # the target, weights, offset and exposure, in that order


class StreamColumns(Protocol):
    """A stream's columns are those of a matrix, of a table, or of a kernel's features."""

    @property
    def width(self) -> int: ...

    def read(self, X: Any, given: Given) -> tuple[Block, Any]:
        """Return rows with their targets as given, and anything left to encode once they are known to be good."""

    def restate(self, theta: np.ndarray) -> tuple[Encoding, np.ndarray]:
        """Return the model's encoding, and uncentred parameters in its columns. The map is linear."""


@dataclass(eq=False)
class MatrixColumns:
    width: int

    def read(self, X: Any, given: Given) -> tuple[Block, None]:
        if type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2:  # the usual case, which may be one row
            rows: Rows = Dense(frozen(X))
        elif not hasattr(X, "tocsr") and is_table(X):
            raise InputError(f"the stream began with a matrix, so X must be a matrix, not a {type(X).__name__}")
        else:
            rows = Dense(np.empty(X.shape)) if getattr(X, "shape", (1,))[:-1] == (0,) else matrix_rows(X)
        if rows.shape[1] != self.width:
            raise InputError(f"X has {rows.shape[1]} columns, but earlier rows had {self.width}")
        return with_roles(rows, given), None

    def restate(self, theta: np.ndarray) -> tuple[Encoding, np.ndarray]:
        return MatrixEncoding(self.width), theta.copy()


def is_table(X: Any) -> bool:
    """Say whether this is a frame, or a batch of a file's rows."""
    return is_frame(X) or hasattr(type(X), "untyped")


def with_roles(rows: Rows, given: Given) -> Block:
    y, weights, offset, exposure = given.values()
    if weights is None and offset is None and exposure is None and (y is None or type(y) is np.ndarray):
        y = np.empty(rows.shape[0]) if y is None else y
        if y.shape == rows.shape[:1]:
            return Block(rows, y)
    block, target = attach(rows, Roles(*given.values()))
    return block if target is None else block._replace(y=target)
