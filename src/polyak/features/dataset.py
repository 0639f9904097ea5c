"""What the data layer hands to a fit: a source of rows, and what its columns and targets mean."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from polyak.io.block import Block
from polyak.io.source import Source


@dataclass(frozen=True)
class Roles:
    """The parts that columns play. The first five are each a column name, an array with one value a row, or None."""

    target: Any = None
    weights: Any = None
    offset: Any = None
    exposure: Any = None  # enters the block's offsets as its logarithm
    cluster: Any = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    interactions: Sequence[tuple[str, str]] = ()
    hash_bits: int | None = None
    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None


@dataclass(frozen=True)
class Category:
    """Consecutive columns of which every row has exactly one, with value 1."""

    name: str
    start: int
    stop: int
    reference: int | None  # the column held at zero in an unpenalised fit


class Encoding(Protocol):
    """Turns new data into rows with the columns of the fit. It is saved with the model."""

    @property
    def width(self) -> int:
        """The number of encoded columns, reference levels included."""

    @property
    def categories(self) -> Sequence[Category]: ...

    @property
    def has_units(self) -> bool:
        """True for a table, whose columns each have their own unit; False for a matrix, whose columns may share one."""

    def names(self) -> list[str]:
        """One distinct name for each encoded column."""

    def encode(self, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
        """Every row of `data`, in order, with its target as given (text or numbers) if `roles` has one.

        The blocks' own `y` is zero, and their weights may be.
        """

    def to_state(self) -> dict[str, Any]:
        """Everything needed to rebuild this, as JSON values, with the key "kind"."""


@dataclass
class Dataset:
    source: Source
    encoding: Encoding
    labels: np.ndarray | None = None  # sorted labels of a text or boolean target, which y indexes; None if numeric
    clusters: np.ndarray | None = None  # an integer group for each row, indexed by position in the source
    dropped: int = 0  # rows left out for want of a target
    notes: list[str] = field(default_factory=list)  # plain statements about how the data was read
