"""What the data layer hands to a fit: a source of rows, and what its columns and targets mean."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from polyak.engine.rows import Rows
from polyak.errors import InputError
from polyak.io.source import Source

VECTORS = ("target", "weights", "offset", "exposure", "cluster", "second_cluster")  # the roles with a value a row
FEW_LEVELS = 50  # up to which a category is one that its user means to read, level by level
_MANY_LEVELS, _THIN = 1000, 10  # too many levels to read; and a level's observations, under which it is mostly noise


@dataclass(frozen=True)
class Roles:
    """The parts that columns play. The first six are each a column name, an array with one value a row, or None."""

    target: Any = None
    weights: Any = None
    offset: Any = None
    exposure: Any = None  # enters the block's offsets as its logarithm
    cluster: Any = None
    second_cluster: Any = None
    formula: Any = None  # a parsed one, whose left side and plain C() calls are also in `target` and `categorical`
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    interactions: Sequence[tuple[str, str]] = ()
    hash_bits: int | None = None
    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    na_values: Sequence[str] | None = None
    date_format: str | None = None
    fitted_weights: str | None = None  # the column that weighs new rows if they have it and `weights` is None
    hindsight: Mapping[str, Any] | None = None  # what an earlier reading of the same table showed of each column

    @property
    def clusters(self) -> list[Any]:
        return [way for way in (self.cluster, self.second_cluster) if way is not None]


class ReadAgain(InputError):
    """Late rows contradict how earlier ones were read. With `hindsight` in its roles, a second reading is right."""

    def __init__(self, message: str, hindsight: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.hindsight = hindsight


@dataclass(frozen=True)
class Category:
    """Consecutive columns of which every row has exactly one, with value 1."""

    name: str
    start: int
    stop: int
    reference: int | None  # the column held at zero in an unpenalised fit
    shrunk: bool = False  # whether it has a ridge of its own, and no matrix over its levels
    absorbed: bool = False

    @property
    def is_wide(self) -> bool:
        return self.shrunk or self.absorbed


def are_many(levels: int, observations: float) -> bool:
    """Say whether a category has so many levels that an estimate for each, unshrunk, would predict poorly."""
    return levels > _MANY_LEVELS or (levels > FEW_LEVELS and observations < _THIN * levels)


class Crossing(NamedTuple):
    """A cross with a column for every level. Unless some of `columns` are penalised, `redundant` add nothing."""

    columns: np.ndarray  # its own, and those of the terms that it crosses
    redundant: np.ndarray  # those that involve a reference level


class Gap(NamedTuple):
    """The place among the numbers of one that has gaps, the column that flags them, and the value that fills them."""

    column: int
    flag: int
    fill: float


class TermSpan(NamedTuple):
    """One term of a model, as a formula would have it."""

    label: str
    span: range  # its encoded columns
    inputs: tuple[str, ...]  # the columns of the table that it reads
    terms: tuple[Any, ...] = ()  # the objects that make those columns, if the model was fitted on a table

    @property
    def levels(self) -> list[str | None]:
        """The level, cell or word of each column, if it has one."""
        return [level for term in self.terms for level in term.level_names()] or [None]


class TermPrior(NamedTuple):
    """A normal prior on a term's coefficients, whose strength is for the fit to choose."""

    label: str
    span: range
    precision: np.ndarray | None = None  # None for independent levels, of which there may be millions
    means: np.ndarray = np.empty((0, 0))  # each row, times the coefficients, is a curve's mean, which is held at zero


class Encoding(ABC):
    """The columns of a fit. It is saved with the model, which puts new data in the same columns."""

    width: int  # reference levels included
    categories: Sequence[Category] = ()
    crossings: Sequence[Crossing] = ()
    priors: Sequence[TermPrior] = ()
    vocabularies: Sequence[range] = ()  # the columns of each text(), which share one unit and bring their own ridge
    gaps: Sequence[Gap] = ()
    gap_levels: Sequence[int] = ()  # the column of each category's missing values
    absorbed_gaps: Sequence[int] = ()  # the absorbed levels that pool the rows whose own level is missing
    binned_gaps: Sequence[int] = ()  # the bands of bins() that pool the rows whose number is missing
    has_units: bool = False  # whether each column has a unit of its own, as in a table and unlike in an image

    @abstractmethod
    def names(self) -> list[str]:
        """Give each encoded column a distinct name."""

    @abstractmethod
    def to_state(self) -> dict[str, Any]:
        """Return all that is needed to rebuild this, as JSON values, with the key "kind"."""

    def sources(self) -> list[tuple[str, ...]]:
        """Name the input columns behind each encoded column."""
        return [(name,) for name in self.names()]

    def term_spans(self) -> list[TermSpan]:
        """List the terms in the order of their columns."""
        return [TermSpan(name, range(j, j + 1), (name,)) for j, name in enumerate(self.names())]

    def formula(self, target: str | None, intercept: bool) -> str | None:
        """Write the formula that gives these columns, if they have names that one can use."""
        return None

    def positions_in(self, other: "Encoding") -> np.ndarray:
        """Find each column in another encoding, by its term and level. One that is absent gets -1."""
        places = {name: j for j, name in enumerate(other.names())}
        return np.array([places.get(name, -1) for name in self.names()], np.intp)

    def lacks_level(self, rows: Rows) -> np.ndarray:
        """Mark the rows that have a level, or a pair of levels, that the fit never saw."""
        return np.zeros(rows.shape[0], bool)


def cluster_labels(ways: Sequence[np.ndarray]) -> np.ndarray | None:
    """Lay out the rows' clusters as a `Dataset` has them."""
    return np.column_stack(ways) if len(ways) > 1 else ways[0] if ways else None


class Findings(NamedTuple):
    """What a survey concludes: a dataset without its source, and how many rows that will have."""

    encoding: Any
    labels: np.ndarray | None
    clusters: np.ndarray | None
    dropped: int
    notes: list[str]
    rows: int


@dataclass
class Dataset:
    source: Source
    encoding: Encoding
    labels: np.ndarray | None = None  # those of a text or boolean target, which y indexes; None if it is numeric
    clusters: np.ndarray | None = None  # each row's group, or its two as [row, way], by position in the source
    dropped: int = 0  # rows left out for want of a target
    notes: list[str] = field(default_factory=list)  # plain statements about how the data was read
