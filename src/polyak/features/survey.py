"""Learning about a table from its batches.

Levels, means and gaps are known only at the end, yet the data is parsed once. So `add` returns each batch as a draft
that needs no more parsing, `conclude` gives the encoding, and `finisher` turns drafts into rows with it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from polyak.engine.rows import Rows, frozen
from polyak.errors import InputError
from polyak.features.clues import SAMPLE, Sign
from polyak.features.columns import DOT, Column, Schema, Values, has_words, is_text, keys_of, refuse_infinite
from polyak.features.dataset import Findings, ReadAgain, Roles, cluster_labels
from polyak.features.encoding import TableEncoding
from polyak.features.factors import Hashed, OneHot
from polyak.features.feature_tallies import FeatureTallies, Key
from polyak.features.formula.algebra import Formula
from polyak.features.formula.expressions import expressions
from polyak.features.formula.variables import Derived, WrongKind, derive, derived_schema, quoted
from polyak.features.integer_codes import translated
from polyak.features.levels import GAP, Vocabulary, as_text, factorise, one_spelling
from polyak.features.proposal import found_levels, propose
from polyak.features.roles import ATTACHED, counted, numeric_roles, read_offsets, read_weights, weightless
from polyak.features.schema import SchemaReader
from polyak.features.table_rows import encoded_rows, number_matrix
from polyak.features.tallies import MOST_LEVELS, LevelTally
from polyak.features.text.call import Text
from polyak.features.text.tokens import Bags
from polyak.features.text.vocabulary import WordTally, count_again
from polyak.io.batch import PAIRED_TARGET, Batch, listing
from polyak.io.block import Block
from polyak.io.reading import Layout
from polyak.io.spool import Finisher


class _ClusterTally:
    """Keeps the cluster of every row, by one column."""

    def __init__(self, name: str) -> None:
        self.name, self.vocabulary, self.codes = name, Vocabulary(), list[np.ndarray]()

    def add(self, batch: Batch, na_values: tuple[str, ...] | None) -> None:
        groups = keys_of(batch.frame[self.name])
        coded = batch.untyped and not has_words(groups.gather_every(max(1, len(groups) // SAMPLE)))
        column = Column(self.name, "category", na_values=na_values, typed=not batch.untyped, coded=coded)
        batch.refuse(_gaps(groups, column), groups, "but every row needs a cluster (see `na_values`)")
        self.codes.append(self.vocabulary.code(groups))

    def merge(self, other: "_ClusterTally") -> None:
        if other.codes:
            self.codes.append(self.vocabulary.code(other.vocabulary.keys())[np.concatenate(other.codes)])

    def labels(self) -> np.ndarray:
        """Number the clusters from 0, with one number for all the spellings of each."""
        levels = Column(self.name, "category", typed=True).levels(self.vocabulary.values())
        if self.vocabulary.integers is None:
            levels = one_spelling(levels, np.ones(len(levels)))
        ranks = levels.rank("dense").to_numpy().astype(np.int32) - 2  # the null is first
        return translated(np.concatenate(self.codes) if self.codes[1:] else self.codes[0], ranks)


class Survey:
    """It holds no rows, and surveys of separate parts of a table can be merged."""

    def __init__(self, names: Sequence[str], roles: Roles, formula: Formula) -> None:
        """The dot stands for `names`, and `roles` gives every role as the name of a column."""
        self.roles, self.formula = roles, formula
        self.response = [formula.response] if isinstance(formula.response, Derived) else []
        self.reader = SchemaReader(roles)
        self.features = FeatureTallies(names, roles, formula)
        self.labels = LevelTally(OneHot(roles.target))
        self.clusters = [_ClusterTally(name) for name in roles.clusters]
        self.offered = self.dropped = 0
        self.is_ragged = False  # whether rows may lack some columns, as in JSON lines
        self.notes: list[str] = []
        self.layout = Layout()
        self._contents: list[tuple[list[str], list[Key], list[str]]] = []  # each draft's numbers, codes and bags
        self._targets = self.response[0].columns if self.response else () if roles.target is None else (roles.target,)
        self._with_roles = list(dict.fromkeys([*self._targets, *numeric_roles(roles)]))

    def admit(self, names: list[str], batch: Batch) -> None:
        """Take up the columns of a batch that earlier rows lack, if the source allows that."""
        self.is_ragged |= batch.ragged
        if not self.formula.has_dot:
            return
        if names and not self.is_ragged:
            where = batch.origin or "a batch"
            raise InputError(f"{where} has columns that earlier rows lack: {listing(sorted(names))}; see `drop`")
        self.features.admit(names)

    def add(self, batch: Batch) -> list[np.ndarray] | None:
        """Return the draft: numbers with NaN for gaps, the tallies' codes and bags, the target, weights and offsets."""
        roles, reader = self.roles, self.reader
        self.offered += batch.frame.height
        self.notes += batch.notes
        self.layout = self.layout.filled_from(batch.layout)
        batch = reader.observe(batch, dict.fromkeys([*self.features.names, *self._with_roles]))
        schema = reader.schema()
        series = reader.read(batch, self._with_roles, schema)
        if self.response and (unwanted := weightless(roles, series, batch)).any():
            batch, series = _kept(batch, series, ~unwanted)
        with suppress(WrongKind):  # later rows may yet change a column's kind, so `conclude` has the last word
            derive(self.response, series, schema, batch)
        if roles.target is not None:
            batch, series = self._usable_rows(batch, series, schema)
        if not (size := batch.frame.height):
            return None
        series |= reader.read(batch, [name for name in self.features.names if name not in series], schema)
        with suppress(WrongKind):
            derive(self.features.needed, series, schema, batch)
        reader.look_for_gap_words(self._unlisted(series))
        for clusters in self.clusters:
            clusters.add(batch, reader.na_values)
        weights = read_weights(roles, series, batch)
        numbers, codes, bags = self.features.add(series, schema, weights, batch)
        self._contents.append(([values.name for values in numbers], list(codes), list(bags)))
        y = np.zeros(size) if roles.target is None else self._target(series[roles.target], schema, batch)
        coded = np.array(list(codes.values()), np.uint32).reshape(len(codes), size)
        offsets = read_offsets(roles, series, batch)
        return [number_matrix(numbers, size), coded, *chain(*bags.values()), y, weights, offsets]

    def merge(self, other: "Survey") -> None:
        """Take over what a survey of the rows that follow has learnt. This one's drafts stay valid."""
        self.is_ragged |= other.is_ragged
        odd = set(self.features.dot) ^ set(other.features.dot) if self.formula.has_dot else set()
        if odd and not self.is_ragged:
            raise InputError(f"some partitions have columns that others lack: {listing(sorted(odd))}; see `drop`")
        self.features.admit([name for name in other.features.dot if name in odd])
        self.reader.merge(other.reader)
        self.features.merge(other.features)
        self.labels.merge(other.labels)
        for clusters, later in zip(self.clusters, other.clusters, strict=True):
            clusters.merge(later)
        self.offered += other.offered
        self.dropped += other.dropped
        self.notes += other.notes
        self.layout = self.layout.filled_from(other.layout)

    def recount_words(self, over_drafts: Callable[[Callable[["Survey", int, Sequence[np.ndarray]], Any]], Any]) -> None:
        """Make exact the counts that lacked room. `over_drafts` sums a function of survey, number and draft."""
        suspects = {Text.of(name).label: tally for name, tally in self.features.prose.tallies.items()}
        for call, tally in (self.features.calls | suspects).items():
            if isinstance(tally, WordTally) and tally.has_overflowed:
                tally.frequencies = over_drafts(partial(_count_words, call, tally.hashes))

    def conclude(self) -> Findings:
        """Raises ReadAgain if the drafts are of no use."""
        roles, rows, notes = self.roles, self.features.rows, list(self.notes)
        if not rows:
            derived_schema(self.response, self.reader.settle())  # which may tell why no target could be read
            why = "no row with both a target and a positive weight" if self.offered else "no rows"
            raise InputError(f"the table has {why}")
        if self.dropped:
            notes.append(f"Rows left out for having no target: {self.dropped:,} of {self.offered:,}.")
        read = {*self.features.names, *self._with_roles}
        for tally in (self.labels, *self.features.levels.values()):
            if isinstance(tally.term, OneHot) and tally.counts.any() and tally.term.column in read:
                self.reader.count_levels(tally.term.column, tally.keys, tally.counts)
            elif isinstance(tally.term, Hashed):
                self.reader.clues[tally.term.columns[0]].note(Sign.SPELT)
        if self.labels.counts.any():
            self.reader.look_for_gap_words({roles.target: self.labels.keys().filter(self.labels.counts > 0)})
        settled = self.reader.settle()
        self._require_coded_truths(settled)
        derived = [variable for variable in (*self.response, *self.features.needed) if isinstance(variable, Derived)]
        schema = derived_schema(derived, settled) if derived else settled
        target, labels = schema.get(roles.target), None
        if target and target.kind == "boolean":
            labels = np.array([False, True])
        elif target and target.kind == "category":
            if self.labels.is_abandoned:
                raise InputError(f"the target {target.name!r} is text with over {MOST_LEVELS:,} different labels")
            order = self.response[0].levels if self.response else self.reader.clues[target.name].order
            labels = np.array(found_levels(self.labels, target, order, pl.Series.sort, notes))
        self.features.settle_prose(schema, self.reader, notes)
        encoding = propose(self.features, schema, self.reader, notes)
        encoding = self._with_role_columns(encoding, schema, target)
        encoding = replace(encoding, has_dot=self.formula.has_dot, left_out=self._left_out(encoding, schema))
        clusters = cluster_labels([way.labels() for way in self.clusters])
        return Findings(encoding, labels, clusters, self.dropped, notes + self.reader.notes(settled), rows)

    def finisher(self, found: Findings) -> Finisher:
        """Make blocks of this survey's drafts. Levels are matched by their text, so `found` may come from a merger."""
        encoding, target, recode = found.encoding, found.encoding.target, None
        if target and target.kind == "category" and found.labels is not None:
            recode = self.labels.positions(OneHot(target.name, levels=found.labels.tolist()), {target.name: target})
        tallies, wanted = self.features.levels, [term.column for term in encoding.numbers]
        positions = [
            (factor.columns, tallies.get(factor.columns, LevelTally(factor)).positions(factor, encoding.whole_schema))
            for factor in encoding.factors
        ]

        def finished(index: int, arrays: Sequence[np.ndarray]) -> Block:
            (measured, keys, _), (numbers, codes, *_, y, weights, offsets) = self._contents[index], arrays
            if measured != wanted:  # a column that the draft lacks had shown only gaps until then
                at = {name: j for j, name in enumerate(measured)}
                if not at.keys() >= set(wanted):
                    numbers = np.column_stack([numbers, np.full(len(y), np.nan)])
                numbers = numbers.take(np.array([at.get(name, -1) for name in wanted], np.intp), axis=1)
            drafted, gaps = dict(zip(keys, codes, strict=True)), np.zeros(len(y), np.uint32)
            placed = [translated(drafted.get(key, gaps), own) for key, own in positions]
            bags = [self._bags(term.call, index, arrays) for term in encoding.texts]
            rows = encoded_rows(encoding, numbers, placed, bags, complete=not encoding.gaps)
            return Block(rows, y if recode is None else frozen(recode[y.astype(np.intp)], np.float64), weights, offsets)

        return finished

    def storage(self, found: Findings) -> tuple[int, Rows]:
        """Count the values that the rows keep, and make a blank row that is stored as they are."""
        encoding = found.encoding
        positions = [np.zeros(1, np.int32)] * len(encoding.factors)
        bags = [Bags.empty(1)] * len(encoding.texts)
        blank = encoded_rows(encoding, np.zeros((1, len(encoding.numbers))), positions, bags, complete=True)
        return blank.stored * found.rows + sum(sum(term.frequencies) for term in encoding.texts), blank

    def _bags(self, call: str, index: int, draft: Sequence[np.ndarray]) -> Bags:
        calls, size = self._contents[index][2], len(Bags._fields)
        if call not in calls:
            return Bags.empty(len(draft[0]))
        return Bags(*draft[2 + size * calls.index(call) :][:size])

    def _require_coded_truths(self, schema: Schema) -> None:
        """A second reading knows which columns are booleans, and takes those that must be fully coded as categories."""
        for variable in self.features.formula.fully_coded(self.features.dot):
            if variable.name in schema and schema[variable.name].kind == "boolean":
                problem = f"the formula crosses the boolean {variable.label} without its margin"
                raise ReadAgain(f"{problem}: write C({variable.label})", dict(self.reader.clues))

    def _with_role_columns(self, encoding: TableEncoding, schema: Schema, target: Column | None) -> TableEncoding:
        """Record how the columns that are not features were read."""
        name, written = self.roles.target, dict(encoding.written)
        if self.response or name in self.roles.categorical:
            written[name] = name if self.response else f"C({quoted(name)})"
        return replace(
            encoding,
            roles=tuple(schema[own] for own in self._with_roles if own != name or own in numeric_roles(self.roles)),
            target=target,
            layout=replace(self.layout, target=self._targets[0] if self._targets and self.layout.width else None),
            written=written,
            response=name if self.response else None,
        )

    def _left_out(self, encoding: TableEncoding, schema: Schema) -> tuple[str, ...]:
        """A column that only lacked values is not listed, as later rows may bring some."""
        names = {*self.roles.drop, *self.formula.removed, *self._with_roles, *self.roles.clusters}
        names.update(name for name in self.features.dot if name in schema)
        return tuple(sorted(names.difference(encoding.schema, ATTACHED, [PAIRED_TARGET])))

    def _unlisted(self, series: Values) -> Values:
        """Return the columns of which the model lists no levels: those that are hashed, or tested by `I(g == "a")`."""
        tested = {name for own in expressions([*self.response, *self.features.needed]) for name in own.columns}
        hashed = self.features.names if self.roles.hash_bits else ()
        return {name: series[name] for name in (*tested, *hashed) if name in series}

    def _usable_rows(self, batch: Batch, series: Values, schema: Schema) -> tuple[Batch, Values]:
        """Keep the rows that have a target, weight and exposure. The others bring no level and move no mean."""
        name = self.roles.target
        gaps = _gaps(series[name], schema[name]) if name in series else np.ones(batch.frame.height, bool)
        if gaps.any():
            self.dropped += int(gaps.sum())
            self.reader.clues[name].note(Sign.SPELT)
            if name in series and is_text(left_out := series[name].filter(gaps)) and schema[name].coded:
                self.reader.clues[name].note(*[Sign.DOT_AS_GAP] * (DOT in as_text(left_out).str.strip_chars()))
            batch, series = _kept(batch, series, ~gaps)
        if gaps.all() or (wanted := counted(self.roles, series, batch)).all():
            return batch, series
        return _kept(batch, series, wanted)

    def _target(self, target: pl.Series, schema: Schema, batch: Batch) -> np.ndarray:
        if schema[target.name].kind != "category":
            refuse_infinite(target, batch)
            return target.to_numpy()
        codes = self.labels.add(target, schema)
        return np.zeros(len(target)) if codes is None else codes.astype(np.float64)


def _count_words(call: str, hashes: np.ndarray, survey: Survey, index: int, draft: Sequence[np.ndarray]) -> np.ndarray:
    return count_again(hashes, survey._bags(call, index, draft))


def _kept(batch: Batch, series: Values, wanted: np.ndarray) -> tuple[Batch, Values]:
    return batch.keep(wanted), {name: values.filter(wanted) for name, values in series.items()}


def _gaps(values: pl.Series, column: Column) -> np.ndarray:
    """Mark the gaps in a column that has been read."""
    if column.kind != "category":
        return np.isnan(values.to_numpy())
    if column.typed and column.na_values is None:
        return values.is_null().to_numpy()
    codes, distinct = factorise(values)
    return (column.levels(distinct) == GAP).to_numpy()[codes]
