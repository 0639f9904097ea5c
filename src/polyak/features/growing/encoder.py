"""The state of a stream's columns, and each way in which it grows. `frames` and `dicts` feed it."""

import math
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec import Struct, convert, to_builtins

from polyak.errors import InputError
from polyak.features.columns import Column
from polyak.features.encoding import TableEncoding, storage_order
from polyak.features.factors import Hashed, OneHot, Pair
from polyak.features.growing.blueprint import Blueprint
from polyak.features.growing.remarks import Remark
from polyak.features.growing.terms import spanned_margins, with_numbers, with_terms
from polyak.features.growing.watch import Watch
from polyak.features.levels import GAP, JOINT
from polyak.features.product import Product
from polyak.features.tallies import MOST_LEVELS
from polyak.features.terms import Factor, GapFlag, Number, Term
from polyak.features.units import PERCENT, mixed

HELD = -1  # stands for the solver's column where there is none, as the coefficient is held at zero
LARGEST = 1e60  # of a number, since products of several are summed
_COUNTED_REFERENCES = 100  # rows, beyond which a reference level is common enough for any purpose


class RunningNumber(Struct, forbid_unknown_fields=True):
    """What the stream has seen of a column of numbers."""

    count: float = 0.0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    origin: float | None = None  # what is subtracted from it: its first value, once it has had one
    fill: float | None = None  # the mean of the values before its first gap, once it has had one

    @property
    def stand_in(self) -> float:
        return self.total / max(self.count, 1) if self.fill is None else self.fill


@dataclass(eq=False)
class GrowingEncoder:
    """The solver's columns are only ever added at the end, so `columns` gives the one for each column of each term.

    Rows that came before a term did count as having gaps in its columns. They stored nothing, so a late category has
    the gap for its reference, and the flag of a late number is stored less 1.
    """

    blueprint: Blueprint
    encoding: TableEncoding  # its factors and words grow in place, so its cached widths are good only in a new copy
    has_intercept: bool
    holds_references: bool  # whether redundant levels are `HELD`, as they are if no penalty tells them apart
    columns: list["array[int]"] = field(default_factory=list)
    width: int = 0  # of the solver's rows
    centred: int = 0  # so many of the first columns are in every row
    numbers: dict[str, RunningNumber] = field(default_factory=dict)
    late_flags: list[str] = field(default_factory=list)
    watched: dict[str, Watch] = field(default_factory=dict)  # the columns of text that may yet prove not to be labels
    # Labels that may yet prove to be prose. Only a new, long value can show that, so other rows pass these by.
    dormant: dict[str, Watch] = field(default_factory=dict)
    reference_rows: dict[str, int] = field(default_factory=dict)  # of the categories whose first level is still rare
    remarks: dict[str, Remark] = field(default_factory=dict)  # on how tables wrote numbers, the target's included
    role_numbers: dict[str, Column] = field(default_factory=dict)  # how the target, weights and offsets are read
    is_begun: bool = False
    shifts_numbers: bool = True  # by their first values, which needs an intercept to take up the difference

    def __post_init__(self) -> None:
        self._margins: dict[int, list[set[str]]] = {}
        self._copy: TableEncoding | None = None

    def adopt(self, blueprint: Blueprint, counts: Callable[[str], Iterable[tuple[str, int]]]) -> None:
        """Follow this blueprint for the rows at hand, in which `counts` tells the values of a column."""
        mistaken = {name for name in self.blueprint.doubtful if blueprint.schema[name].kind != "category"}
        if mistaken:  # their words were gaps, which is what the rows before a new term count as having had
            self.remove(lambda term: not mistaken.isdisjoint(term.columns))
            self.watched = {name: watch for name, watch in self.watched.items() if name not in mistaken}
            self.dormant = {name: watch for name, watch in self.dormant.items() if name not in mistaken}
        for name, column in blueprint.schema.items() if blueprint is not self.blueprint else ():
            # Words for gaps say nothing of whether the text that follows them is labels.
            follows_gaps = blueprint.is_open and name in self.blueprint.doubtful and name not in blueprint.doubtful
            is_new = column.kind == "category" and (follows_gaps or name not in self.blueprint.schema)
            if is_new and name in blueprint.dot and name not in blueprint.stated:
                self.dormant.pop(name, None)
                self.watched[name] = Watch()
        for name, watch in list(self.watched.items()):
            watch.add(counts(name))
            blueprint = self._judged(name, watch, blueprint)
        if blueprint is not self.blueprint or not self.is_begun:
            self.blueprint = blueprint
            self.add_terms()
        self.is_begun = True

    def notice(self, name: str, value: str) -> None:
        """Tell a dormant watch of a new level. If that wakes it, the column is judged again from the next row."""
        (watch := self.dormant.pop(name)).add([(value, 1)])
        self.keep_watching(self.blueprint.schema[name], watch)

    def keep_watching(self, column: Column, watch: Watch) -> None:
        """Follow a column of labels as closely as its chance of being prose calls for."""
        watch.were_labels = True
        if watch.may_be_prose and not column.declared:
            (self.watched if watch.is_lively else self.dormant)[column.name] = watch

    def add_plain_numbers(self, blueprint: Blueprint, firsts: dict[str, float]) -> "GrowingEncoder":
        """Do what `adopt` and `take_firsts` do for late numbers that no other term reads, and renew no other term.

        Returns an encoder of only these numbers, which shares their columns and tallies.
        """
        encoding, count, singles = self.encoding, len(self.numbers), self.encoding.singles
        numbers, flags = [Number(name, x) for name, x in firsts.items()], list(map(GapFlag, firsts))
        own = [array("q", [self.width + k]) for k in range(2 * len(firsts))]

        def spliced(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
            return [*old[:count], *new[: len(firsts)], *old[count:singles], *new[len(firsts) :], *old[singles:]]

        added = TableEncoding(tuple(blueprint.schema[name] for name in firsts), (*numbers, *flags))
        terms = tuple(spliced(encoding.terms, added.terms))
        self.encoding = replace(encoding, columns=encoding.columns + added.columns, terms=terms)
        self.blueprint, self.columns, self.width = blueprint, spliced(self.columns, own), self.width + len(own)
        is_shifted = self.has_intercept and self.shifts_numbers
        tallies = {
            n: RunningNumber(least=x, most=x, origin=x if is_shifted else 0.0, fill=x) for n, x in firsts.items()
        }
        self.numbers |= tallies
        self.late_flags += (late := list(firsts) * self.has_intercept)
        self.__post_init__()
        return replace(self, encoding=added, columns=own, numbers=tallies, late_flags=late)

    def remove(self, is_unwanted: Callable[[Term], bool]) -> None:
        """Take out some terms. The solver keeps their columns, which no row stores from now on."""
        self._arrange(
            [pair for pair in zip(self.encoding.terms, self.columns, strict=True) if not is_unwanted(pair[0])]
        )

    def add_flags(self, names: Collection[str]) -> list[int]:
        """Flag these numbers' gaps, whose fills then stay as they are. Return the flags' places. None has a column.

        Any change renews all the terms, so this and `take_firsts` make those of a row or a batch at once.
        """
        if not names:
            return []
        flags = ((GapFlag(name), array("q")) for name in names)
        self._arrange([*zip(self.encoding.terms, self.columns, strict=True), *flags])
        self._fix_fills({name: self.numbers[name].stand_in for name in names if self.numbers[name].count})
        places = {term.column: k for k, term in enumerate(self.encoding.terms) if isinstance(term, GapFlag)}
        return [places[name] for name in names]

    def take_firsts(self, values: dict[str, float], flagged: Collection[str]) -> None:
        """A number's first value is its origin, and also its fill if gaps came before it."""
        if unshifted := [name for name in values if self.numbers[name].origin is None]:
            self.encoding = replace(self.encoding)
        for name in unshifted:
            self.numbers[name].origin = values[name]
        self._fix_fills({name: x for name, x in values.items() if self.numbers[name].fill is None and name in flagged})

    def allot(self, k: int, count: int = 1) -> None:
        """Give the next columns of the solver to the term in place k."""
        self.columns[k].extend(range(self.width, self.width + count))
        self.width, self._copy = self.width + count, None

    def add_level(self, k: int, level: str) -> str:
        """Give the term in place k this level, unless it is another spelling of one. Return the spelling."""
        factor, schema = self.encoding.terms[k].factor, self.encoding.whole_schema
        assert factor
        if isinstance(factor, Pair) and not factor.pooled:
            cell = zip(factor.parts, level.split(JOINT, len(factor.columns) - 1), strict=True)
            level = JOINT.join(part.grow(own, schema) for part, own in cell)
        level = factor.grow(level, schema)
        if len(factor.levels) > len(self.columns[k]):
            if self.holds_references and self._is_redundant(k, factor, level):
                self.columns[k].append(HELD)
                self._copy = None
            else:
                self.allot(k)
        return level

    def refuse_more_levels(self, factor: Factor, levels: Iterable[str]) -> None:
        if len(factor.levels) + len({level for level in levels if level not in factor.places}) > MOST_LEVELS:
            name = ":".join(factor.columns)
            raise InputError(f"column {name!r} has over {MOST_LEVELS:,} levels: see `drop` and `hash_bits`")

    def refuse_late_percentages(self, column: Column) -> None:
        """A column may come to be read as percentages only if its plain numbers so far could be fractions."""
        number, known = self.numbers.get(column.name), self.blueprint.schema.get(column.name)
        is_late = column.unit == PERCENT and known and not (known.unit or known.text)
        if is_late and number and (size := max(-number.least, number.most)) > 1:
            raise mixed(column.name, "percentages", f"was learnt from plain numbers as large as {size:g}")

    def count_reference(self, name: str, rows: int) -> None:
        counts = self.reference_rows | {name: self.reference_rows[name] + rows}
        self.reference_rows = {own: count for own, count in counts.items() if count < _COUNTED_REFERENCES}

    def order(self) -> np.ndarray:
        """Return the solver's column, or `HELD`, for each of the encoding's."""
        return np.frombuffer(b"".join(self.columns), np.int64)

    def origins(self) -> list[float]:
        """List what is subtracted from each of the terms that have one column."""
        late = set(self.late_flags)
        return [
            self.numbers[term.column].origin or 0.0
            if isinstance(term, Number)
            else float(isinstance(term, GapFlag) and term.column in late)
            for term in self.encoding.terms[: self.encoding.singles]
        ]

    def settled(self) -> TableEncoding:
        """Return an encoding that will not change. A number that has had no gap is filled with its mean so far."""
        self._copy = self._copy or TableEncoding.from_state(self.encoding.to_state())
        numbers = {
            name: Number(name, own.stand_in, (own.least, own.most) if math.isfinite(own.most - own.least) else None)
            for name, own in self.numbers.items()
        }
        left_out = {*self.blueprint.drop, *self.blueprint.parsed.removed}.difference(self.encoding.schema)
        roles = {column.name: column for column in self.encoding.roles} | self.role_numbers
        return replace(with_numbers(self._copy, numbers), left_out=tuple(sorted(left_out)), roles=(*roles.values(),))

    def to_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("columns", "_margins", "_copy")}
        tallies = ("numbers", "watched", "dormant", "remarks", "role_numbers")
        plain = {name: to_builtins(state[name], order="deterministic", str_keys=True) for name in tallies}
        return state | plain | {
            "blueprint": to_builtins(self.blueprint), "encoding": self.encoding.to_state(), "order": self.order().copy()
        }  # fmt: skip

    @classmethod
    def from_state(cls, saved: dict[str, Any]) -> "GrowingEncoder":
        """Raises ValueError if the state is damaged. Compiled loops trust the rows that the result makes."""
        state, encoding = dict(saved), TableEncoding.from_state(saved["encoding"])
        order, width = state.pop("order"), state["width"]
        used = order[order != HELD]
        if order.shape != (encoding.width,) or order.dtype != np.int64 or len(np.unique(used)) < len(used):
            raise ValueError("the table's columns are not numbered once each")
        if used.min(initial=0) < 0 or used.max(initial=-1) >= width:
            raise ValueError("the table's columns are not those of its solver")
        kinds = {
            "blueprint": Blueprint, "numbers": dict[str, RunningNumber], "watched": dict[str, Watch],
            "dormant": dict[str, Watch], "reference_rows": dict[str, int], "late_flags": list[str],
            "remarks": dict[str, Remark], "role_numbers": dict[str, Column],
        }  # fmt: skip
        state |= {name: convert(state[name], kind, str_keys=True) for name, kind in kinds.items()}
        if state["numbers"].keys() != {number.column for number in encoding.numbers}:
            raise ValueError("the table's numbers disagree")
        state.update(encoding=encoding, columns=split_by_term(order, encoding))
        return cls(**state)

    def __reduce__(self) -> tuple[Any, ...]:
        return GrowingEncoder.from_state, (self.to_state(),)

    def _fix_fills(self, fills: dict[str, float]) -> None:
        for name, fill in fills.items():
            self.numbers[name].fill = fill
        if fills:
            self.encoding = with_numbers(self.encoding, {name: Number(name, fill) for name, fill in fills.items()})

    def _judged(self, name: str, watch: Watch, blueprint: Blueprint) -> Blueprint:
        """Return the blueprint in which a column has the part that its values call for."""
        is_in_use = name in self.encoding.schema
        verdict, is_resting = watch.verdict(is_in_use), name in blueprint.resting
        if verdict == "prose" and blueprint.schema[name].declared:
            verdict = "labels"
        is_hopeless = watch.distinct > MOST_LEVELS  # even if its values came to repeat, it could not be a category
        if verdict is None or (verdict == "identifiers" and is_resting and not is_hopeless):
            return blueprint
        if verdict != "labels" and is_in_use:
            self.remove(lambda term: name in term.columns)
        others = tuple(other for other in blueprint.resting if other != name)
        if verdict == "identifiers" and not is_hopeless:
            return blueprint.replacing(resting=(*others, name))
        del self.watched[name]
        if verdict == "prose":
            return blueprint.replacing(resting=others, prose=(*blueprint.prose, name))
        if verdict == "labels":
            self.keep_watching(blueprint.schema[name], watch)
        return blueprint.replacing(resting=others) if is_resting and verdict == "labels" else blueprint

    def add_terms(self) -> None:
        """Add those that the blueprint can now make. Each that has a single column gets it at once."""
        added = self.blueprint.missing_terms(term for term in self.encoding.terms if not isinstance(term, GapFlag))
        known, pairs = set(self.numbers), list(zip(self.encoding.terms, self.columns, strict=True))
        self.encoding = replace(self.encoding, written=self.encoding.written | self.blueprint.written)
        self._arrange([*pairs, *((term, array("q")) for _, term in added)])
        self.add_flags(late := [name for name in self.numbers if name not in known and self.is_begun])
        self.late_flags += late * self.has_intercept
        fills = {name: Number(name, own.fill or 0.0) for name, own in self.numbers.items()}
        self.encoding = with_numbers(self.encoding, fills)
        for k, term in enumerate(self.encoding.terms[: self.encoding.singles]):
            self.allot(k, 1 - len(self.columns[k]))
            self.centred += isinstance(term, Number) and not self.is_begun
        self._set_references({own.name: own.reference for cross, _ in added for own in cross})

    def _set_references(self, named: dict[str, str | None]) -> None:
        """Give each new factor the first level that its column has elsewhere, or that is named, or a late one's gap."""
        schema, factors = self.encoding.whole_schema, [term.factor for term in self.encoding.terms]
        firsts = {name: schema[name].level(level) for name, level in named.items() if level is not None}
        parts = [part for factor in factors if factor for part in factor.parts]
        firsts |= {part.column: part.levels[0] for part in parts if isinstance(part, OneHot) and part.levels}
        for k, factor in enumerate(factors):
            for part in factor.parts if factor and not factor.levels else ():
                first = firsts.get(part.columns[0], GAP if self.is_begun else None) if not part.columns[1:] else None
                if part is self.encoding.terms[k] and not part.columns[1:] and self.holds_references:
                    self.reference_rows[part.columns[0]] = 0
                if first is not None and part is factor:
                    self.add_level(k, first)
                elif first is not None:
                    part.grow(first, schema)

    def _arrange(self, pairs: list[tuple[Any, "array[int]"]]) -> None:
        """Make the encoding of these terms, each of which comes with its columns."""
        pairs.sort(key=lambda pair: (*storage_order(pair[0]), isinstance(pair[0], Product)))
        self.encoding = with_terms(self.encoding, [term for term, _ in pairs], self.blueprint.schema)
        self.columns = [own for _, own in pairs]
        unshifted = None if self.has_intercept and self.shifts_numbers else 0.0
        self.numbers = {
            t.column: self.numbers.get(t.column) or RunningNumber(origin=unshifted) for t in self.encoding.numbers
        }
        self.reference_rows = {
            name: rows for name, rows in self.reference_rows.items() if name in self.encoding.whole_schema
        }
        self.__post_init__()

    def _is_redundant(self, k: int, factor: Factor, level: str) -> bool:
        if k not in self._margins:
            self._margins[k] = spanned_margins(self.encoding.terms[k], self.encoding.terms[:k], self.has_intercept)
        is_plain = isinstance(factor, OneHot) and not any(self._margins[k])
        if is_plain or isinstance(factor, Hashed) or getattr(factor, "pooled", False):  # these cells hide their levels
            return len(factor.levels) == 1 and bool(self._margins[k])
        cell = zip(factor.parts, level.split(JOINT, len(factor.columns) - 1), strict=True)
        departs = {part.columns[0] for part, own in cell if own != part.levels[0]}
        return any(departs <= margin for margin in self._margins[k])


def split_by_term(order: np.ndarray, encoding: TableEncoding) -> list["array[int]"]:
    return [
        array("q", order[start:stop].tobytes())
        for start, stop in zip(encoding.starts, encoding.starts[1:], strict=False)
    ]
