"""The terms that have a column for each level: a category, a cross of categories, and either one hashed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import filterfalse
from typing import Annotated

import numpy as np
import polars as pl
from msgspec import Meta

from polyak.features.columns import EMPTY, Cells, Column, Schema
from polyak.features.dataset import FEW_LEVELS, are_many
from polyak.features.hashing import MOST_HASH_BITS, bucket, buckets, hash_text
from polyak.features.levels import (
    AS_DIGITS,
    AS_TRUTHS,
    GAP,
    JOINT,
    NEGATIVE_ZERO,
    are_one_word,
    is_scientific,
    joined,
    moment,
    separated,
    tidy,
    written_out,
)
from polyak.features.terms import UNSEEN, Factor, Keys, Term

# A code such as sku-17 has only one spelling, and there may be a million of them.
_is_code = re.compile(r"[A-Za-z_:/#+-]*+[0-9][\w:/#+-]*+", re.ASCII).fullmatch
_is_whole = re.compile(r"([0-9]+)(?:\.0+)?").fullmatch
# Once a column of bands has a gap, pandas writes their whole ends with a point.
_is_band = re.compile(r"[(\[]-?[0-9]+\.0, -?[0-9]+\.0[)\]]").fullmatch


class OneHot(Factor):
    """A category."""

    column: str
    digits: int = 0  # to which zeros pad every whole number among its levels, if a fit has shown one such width

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def keys(self, table: Keys) -> pl.Series:
        return table[self.column]

    def spell(self, keys: pl.Series, schema: Schema) -> pl.Series:
        column, known = schema[self.column], self.places
        if not known:
            return column.levels(keys)
        odd = {k: key for k, key in enumerate(keys.to_list()) if key == GAP or (key not in known and key is not None)}
        spelt = [self._level_of(key, column) for key in odd.values()]
        return keys.fill_null(GAP).clone().scatter(list(odd), spelt) if odd else keys.fill_null(GAP)

    def locate(self, keys: pl.Series, schema: Schema) -> np.ndarray:
        """Nearly all keys are levels as they stand, so only the others are spelt."""
        found = self.positions(keys.fill_null(GAP).to_list())
        if len(
            odd := np.flatnonzero((found == UNSEEN) & keys.is_not_null().to_numpy() | keys.eq_missing(GAP).to_numpy())
        ):
            found[odd] = super().locate(keys.gather(odd), schema)
        return found

    def level(self, cells: Cells, schema: Schema) -> str:
        key, column = cells[self.column], schema[self.column]
        if key is None or (key and key in self.places):
            return key or GAP
        return self._level_of(key, column)

    def respell(self, level: str) -> str:
        """Match a tidy level to the one known level that differs from it only by an accident of typing."""
        if level in self.places:
            return level
        if level == NEGATIVE_ZERO:
            return self.respell("0")
        for spelt in (AS_TRUTHS, AS_DIGITS):
            if level in spelt and any(self.levels) and self.places.keys() <= {*spelt.values(), GAP}:
                return spelt[level]
        if (plain := written_out(level)) in self.places or plain in self._exponents:
            return self._exponents.get(plain, plain)
        if _is_band(level) and (band := level.replace(".0", "")) in self.places:
            return band
        if time := moment(level):
            return self._moments.get(time, level)
        if len(alike := self._alike.get(level.lower(), [])) != 1:
            return level
        [(tidied, known)] = alike
        return known if tidied == level or are_one_word([tidied, level]) else level

    def grow(self, level: str, schema: Schema) -> str:
        level = level if schema[self.column].declared else self.respell(level)
        if level not in self.places and (time := moment(level)):
            self._moments.setdefault(time, level)
        elif level not in self.places and is_scientific(level):
            self._exponents.setdefault(written_out(level), level)
        elif level not in self.places and not _is_code(level):
            self._alike[level.lower()].append((level, level))
        return super().grow(level, schema)

    def _level_of(self, key: str, column: Column) -> str:
        """A whole number gains and loses zeros with its type, so it is padded as the known levels are."""
        level = column.level(key)
        if key.isspace() and level == GAP and column.na_values is None and EMPTY in self.places:
            return EMPTY  # a text file has kept the spaces that were a level in the fit's frame
        if self.digits and level not in self.places and (whole := _is_whole(level)):
            padded = whole[1].lstrip("0").zfill(self.digits)
            level = next(filter(self.places.__contains__, (padded, f"{padded}.0")), level)
        return level if column.declared else self.respell(level)

    @cached_property
    def _moments(self) -> dict[str, str]:
        return {time: level for level in reversed(self.levels) if (time := moment(tidy(level)))}

    @cached_property
    def _exponents(self) -> dict[str, str]:
        return {written_out(level): level for level in filter(is_scientific, reversed(self.levels))}

    @cached_property
    def _alike(self) -> defaultdict[str, list[tuple[str, str]]]:
        alike = defaultdict(list)
        for level in filterfalse(_is_code, self.levels):
            tidied = tidy(level)
            alike[tidied.lower()].append((tidied, level))
        return alike


class Pair(Factor):
    """Categories crossed, with a level for each cell that occurs."""

    left: OneHot
    right: "OneHot | Pair"  # a pair, with no levels of its own, if there are more than two
    pooled: bool = False  # whether the cells that hold a reference level share the one level `GAP`

    @property
    def columns(self) -> tuple[str, ...]:
        return self.left.columns + self.right.columns

    @property
    def parts(self) -> list[Factor]:
        return [self.left, *self.right.parts]

    def names(self) -> list[str]:
        columns, name = self.columns, "{}={}".format
        cells = ([part or "(missing)" for part in level.split(JOINT, len(columns) - 1)] for level in self.levels)
        return [
            ":".join(map(name, columns, cell)) if cell[1:] else name(":".join(columns), "(reference)") for cell in cells
        ]

    def keys(self, table: Keys) -> pl.Series:
        return joined(part.keys(table) for part in self.parts)

    def spell(self, keys: pl.Series, schema: Schema) -> pl.Series:
        levels = joined(part.spell(own, schema) for part, own in self._split(keys))
        return levels.set(pl.Series(self.at_reference(levels).sum(axis=0) > 0), GAP) if self.pooled else levels

    def level(self, cells: Cells, schema: Schema) -> str:
        levels = [part.level(cells, schema) for part in self.parts]
        is_pooled = self.pooled and any(own == part.levels[0] for own, part in zip(levels, self.parts, strict=True))
        return GAP if is_pooled else JOINT.join(levels)

    def sort(self, levels: pl.Series) -> list[str]:
        places = [part.positions(own.to_list()) for part, own in self._split(levels)]
        return levels.gather(np.lexsort(places[::-1])).to_list()

    def at_reference(self, levels: pl.Series) -> np.ndarray:
        """Mark, for each of `parts`, the cells in which it has its reference level."""
        return np.array([own.eq_missing(part.levels[0]).to_numpy() for part, own in self._split(levels)])

    def _split(self, cells: pl.Series) -> "zip[tuple[Factor, pl.Series]]":
        return zip(self.parts, separated(cells, len(self.columns)), strict=True)


class Hashed(Factor):
    """A category or a pair whose levels are put in buckets, so that any number of them fit in memory."""

    inner: OneHot | Pair  # which has no levels
    bits: Annotated[int, Meta(ge=1, le=MOST_HASH_BITS)]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.inner.columns

    def keys(self, table: Keys) -> pl.Series:
        return self.inner.keys(table)

    def spell(self, keys: pl.Series, schema: Schema) -> pl.Series:
        levels = self.inner.spell(keys, schema)
        return buckets(levels, hash_text(levels), self.bits)

    def level(self, cells: Cells, schema: Schema) -> str:
        return bucket(self.inner.level(cells, schema), self.bits)


def many_levelled(terms: Iterable[Term], observations: float) -> list[Factor]:
    """List the categories to shrink by default. Once one has many levels, that is each one with more than a few."""
    large = [term for term in terms if isinstance(term, Factor) and term.width > FEW_LEVELS]
    return large if any(are_many(term.width, observations) for term in large) else []


def padded_width(levels: list[str]) -> int:
    """Return the width to which all the whole numbers are padded: 1 if none is, and 0 if zeros may tell them apart."""
    wholes = pl.Series(levels, dtype=pl.String).str.strip_suffix(".0")
    if not len(wholes := wholes.filter(wholes.str.contains("^[0-9]+$"))):
        return 0
    width = int(wholes.str.len_bytes().to_numpy().min()) if wholes.str.contains("^0.").any() else 1
    return width * (wholes.str.strip_chars_start("0").str.zfill(width) == wholes).all()


def crossed(factors: list[OneHot]) -> OneHot | Pair:
    return Pair(factors[0], crossed(factors[1:])) if factors[1:] else factors[0]
