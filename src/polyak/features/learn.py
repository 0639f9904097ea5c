"""From the batches of a table to a dataset, reading each batch once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Integral

import numpy as np
import polars as pl

from polyak.engine.rows import Rows, frozen
from polyak.errors import InputError
from polyak.features.columns import Kind, level_text, refuse_infinite
from polyak.features.dataset import Dataset, Roles
from polyak.features.encoding import TableEncoding
from polyak.features.hashing import MOST_HASH_BITS
from polyak.features.levels import GAP, Vocabulary, as_text, factorise, tidy
from polyak.features.roles import RoleReader
from polyak.features.survey import MOST_LEVELS, Key, Survey
from polyak.features.tallies import LevelTally
from polyak.io.arrays import code_target
from polyak.io.batch import Batch, listing
from polyak.io.block import Block
from polyak.io.spool import Spool


def load_table(batches: Iterable[Batch], roles: Roles, spool: Spool) -> Dataset:
    check_options(roles)
    loader = TableLoader(roles, spool)
    for batch in batches:
        loader.add(batch)
    return loader.finish()


class TableLoader:
    def __init__(self, roles: Roles, spool: Spool) -> None:
        self.roles, self.spool = roles, spool
        name = roles.target if isinstance(roles.target, str) else None
        kind: Kind | None = "category" if name in roles.categorical else "number" if name in roles.numeric else None
        self.reader = RoleReader(roles, kind)
        self.survey: Survey | None = None
        self.header: set[str] = set()
        self.labels, self.groups = LevelTally(), Vocabulary()
        self.clusters: list[np.ndarray] = []
        self.layouts: list[tuple[list[str], list[Key]]] = []
        self.dropped = 0
        self.notes: list[str] = []

    def add(self, batch: Batch) -> None:
        roles = self.roles
        named = [*self.reader.names.values(), *roles.drop, *roles.categorical, *roles.numeric]
        batch = self.reader.attach(batch.answering([*named, *chain(*roles.interactions), *self.header]))
        survey = self._survey_for(batch)
        self.notes += batch.notes
        batch, target, weights = self._usable_rows(batch)
        if not len(target):
            return
        if target.dtype == pl.String:
            y = self.labels.add(target).astype(np.float64)
            if y.max() > MOST_LEVELS:
                raise InputError(f"the target {target.name!r} is text with over {MOST_LEVELS:,} different labels")
        else:
            refuse_infinite(target, batch)
            y = target.to_numpy()
        if "cluster" in self.reader.names:
            groups = as_text(level_text(self.reader.values("cluster", batch)))
            batch.refuse(_gaps(groups), groups, "but every row needs a cluster")
            self.clusters.append(self.groups.code(groups))
        draft = survey.add(batch, weights)
        self.layouts.append((draft.measured, draft.coded))
        self.spool.add([draft.numbers, draft.codes, y, weights, self.reader.offsets(batch)])

    def finish(self) -> Dataset:
        self.reader.finish()
        if self.survey is None or self.reader.target is None or not self.survey.rows:
            why = "no rows" if not self.reader.rows else "no row with both a target and a positive weight"
            raise InputError(f"the table has {why}")
        encoding, positions, notes = self.survey.conclude()
        if self.roles.hash_bits is not None and not encoding.factors:
            raise InputError("`hash_bits` applies to categories, and the table has none")
        kind = self.reader.target.kind
        labels, recode = np.array([False, True]) if kind == "boolean" else None, None
        if kind == "category":
            recode, labels = code_target(np.array(self.labels.levels().to_list()))
            assert labels is not None
            recode, labels = recode - 1, labels[1:]  # the gap, which no row has, sorts first

        def finished(index: int, arrays: Sequence[np.ndarray]) -> Block:
            numbers, codes, y, weights, offsets = arrays
            rows = encoded_rows(encoding, positions, *self.layouts[index], numbers, codes)
            return Block(rows, y if recode is None else frozen(recode[y.astype(np.intp)]), weights, offsets)

        if self.dropped:
            notes.insert(0, f"Rows left out for having no target: {self.dropped:,} of {self.reader.rows:,}.")
        clusters = None
        if self.clusters:
            ranks = tidy(self.groups.values()).rank("dense").to_numpy().astype(np.int64)
            clusters = (ranks - 2)[np.concatenate(self.clusters)]  # ranks start at 1, with the gap
        encoding = replace(encoding, text_target=kind == "category")
        return Dataset(self.spool.finish(finished), encoding, labels, clusters, self.dropped, self.notes + notes)

    def _survey_for(self, batch: Batch) -> Survey:
        """The first batch names the features, and every other must have the same."""
        roles, columns = self.roles, batch.frame.columns
        if self.survey is not None:
            batch.require(self.survey.names, "which earlier rows have")
            if extra := set(columns) - self.header:
                where = batch.origin or "a batch"
                raise InputError(f"{where} has columns that earlier rows lack: {listing(sorted(extra))}; see `drop`")
            return self.survey
        if "target" not in self.reader.names:
            raise InputError(f"there is no target: name one of the columns {listing(columns, 20)}")
        for option in ("drop", "categorical", "numeric"):
            batch.require(getattr(roles, option), f"listed under `{option}`")
        interacting = [name for pair in roles.interactions for name in pair]
        batch.require(interacting, "listed under `interactions`")
        asked_for = {*roles.categorical, *roles.numeric, *interacting}
        taken = {name for role, name in self.reader.names.items() if role != "cluster" or name not in asked_for}
        if clash := (taken & asked_for) - ({self.reader.names["target"]} - set(interacting)):
            raise InputError(f"column {min(clash)!r} already has a role, so it cannot also be a feature")
        self.header, unused = {*columns, *roles.drop}, taken.union(roles.drop)
        self.survey = Survey([name for name in columns if name not in unused], roles)
        return self.survey

    def _usable_rows(self, batch: Batch) -> tuple[Batch, pl.Series, np.ndarray]:
        """The rows that have a target, weight and exposure. The others must leave no trace, not even a level."""
        target = self.reader.read_target(batch)
        gaps = _gaps(target)
        if gaps.any():
            self.dropped += int(gaps.sum())
            batch, target = batch.keep(~gaps), target.filter(~gaps)
        weights = self.reader.weights(batch)
        if not (wanted := self.reader.counted(batch, target, weights)).all():
            batch, target = batch.keep(wanted), target.filter(wanted)
            weights = self.reader.weights(batch)
        return batch, target, weights


def _gaps(values: pl.Series) -> np.ndarray:
    if values.dtype != pl.String:
        return np.isnan(values.to_numpy())
    codes, distinct = factorise(values)
    return (tidy(distinct) == GAP).to_numpy()[codes]


def encoded_rows(
    encoding: TableEncoding,
    positions: dict[Key, np.ndarray],
    measured: list[str],
    coded: list[Key],
    numbers: np.ndarray,
    codes: np.ndarray,
) -> Rows:
    """A draft as rows. A column that it lacks had shown only gaps until then."""
    wanted = [measure.column.name for measure in encoding.measures]
    if measured != wanted:
        at = {name: j for j, name in enumerate(measured)}
        padded = numbers if at.keys() >= set(wanted) else np.column_stack([numbers, np.full(len(numbers), np.nan)])
        numbers = padded.take(np.array([at.get(name, -1) for name in wanted], np.intp), axis=1)
    drafted, gaps = dict(zip(coded, codes, strict=True)), np.zeros(len(numbers), np.uint32)
    placed = [positions[factor.columns].take(drafted.get(factor.columns, gaps)) for factor in encoding.factors]
    return encoding.rows(numbers, placed, complete=not any(measure.flagged for measure in encoding.measures))


def check_options(roles: Roles) -> None:
    bits = roles.hash_bits
    if bits is not None and (
        isinstance(bits, bool) or not isinstance(bits, Integral) or not 0 < bits <= MOST_HASH_BITS
    ):
        raise InputError(f"`hash_bits` must be a whole number from 1 to {MOST_HASH_BITS}, not {bits!r}")
    if any(isinstance(pair, str) or len(pair) != 2 for pair in roles.interactions):
        raise InputError("`interactions` must be a list of pairs of column names, such as [('age', 'region')]")
    if len({frozenset(pair) for pair in roles.interactions}) < len(roles.interactions):
        raise InputError("`interactions` lists a pair twice")
    if both := set(roles.categorical) & set(roles.numeric):
        raise InputError(f"column {min(both)!r} is listed under both `categorical` and `numeric`")
    if both := set(roles.drop) & set(roles.categorical).union(roles.numeric, *roles.interactions):
        raise InputError(f"column {min(both)!r} is listed under `drop` and also as a feature")
