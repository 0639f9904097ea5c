"""The terms that polyak proposes for a table: one for each column that can be a feature, and the crosses asked for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl
from msgspec import structs

from polyak.errors import InputError
from polyak.features.clues import Sign
from polyak.features.columns import Column, Schema
from polyak.features.encoding import TableEncoding
from polyak.features.levels import GAP, in_order, one_spelling
from polyak.features.schema import SchemaReader, is_named_id
from polyak.features.tallies import FeatureTallies, LevelTally, is_identifier, is_named_index
from polyak.features.terms import Factor, GapFlag, Hashed, Number, OneHot, Pair, Product
from polyak.io.batch import listing

_SHOWN_MERGERS = 3  # examples that are enough to see what kind of spellings were merged


def propose(tallies: FeatureTallies, schema: Schema, reader: SchemaReader, notes: list[str]) -> TableEncoding:
    """Choose the terms, and add to the notes whatever they do to the data."""
    left_out: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in tallies.names:
        left_out[_why_left_out(tallies, name, schema)].append(name)
    kept = left_out.pop(None, [])
    if repeating := [name for name in kept if (name,) in tallies.levels and tallies.levels[name,].gave_up_early]:
        for name in repeating:
            reader.clues[name].note(Sign.REPEATS)
        raise reader.read_again(repeating[0], "it is no row identifier, so list it under `categorical` or `drop`")
    statements = [f"Left out {reason}: {listing(names)}." for reason, names in left_out.items()]
    if not kept and set(tallies.names) - tallies.incidental and reader.roles.target is not None:
        raise InputError(f"no column is left to fit. {' '.join(statements)}")
    notes += statements

    mains = {name: _main_term(tallies, schema[name], reader.clues[name].order, notes) for name in kept}
    gappy = [name for name in kept if name in tallies.numbers and tallies.numbers[name].present < tallies.rows]
    pairs = [(mains[a], mains[b]) for a, b in tallies.interactions if a in mains and b in mains]
    terms = [*mains.values(), *map(GapFlag, gappy), *(_cross(tallies, *pair, schema, notes) for pair in pairs)]
    terms.sort(key=lambda term: (term.factor is not None, isinstance(term, Product)))
    if tallies.hash_bits is not None and not any(term.factor for term in terms):
        raise InputError("`hash_bits` applies to categories, and the table has none")
    columns = (schema[name].for_all_sources() if tallies.hash_bits else schema[name] for name in kept)
    return TableEncoding(tuple(columns), tuple(terms))


def found_levels(
    tally: LevelTally, column: Column, declared: Sequence[str], sort: Callable[[pl.Series], pl.Series], notes: list[str]
) -> list[str]:
    """List a category's levels, in the order declared if that has them all, and note any value that was respelt."""
    is_used = tally.counts > 0
    keys = tally.keys().filter(is_used)
    levels = column.levels(keys)
    levels = levels if column.declared else one_spelling(levels, tally.counts[is_used])
    is_gap = levels == GAP
    real, gaps = levels.filter(~is_gap).unique(), keys.filter(is_gap).to_list()
    if words := sorted(word for word in gaps if word and word.strip()):
        notes.append(f"Read as gaps in {column.name!r} (see `na_values`): {listing(words)}.")
    if len(real) < len(levels) - len(gaps):
        merged = pl.DataFrame({"key": keys, "level": levels}).sort("key").filter(pl.col("level").is_duplicated())
        merged = merged.filter(pl.col("level") != GAP, pl.col("level") != pl.col("key"))
        cases = ", ".join(f"{key!r:.60} as {level!r:.60}" for key, level in merged.head(_SHOWN_MERGERS).rows())
        notes.append(f"Spellings merged in {column.name!r}: {merged.height:,}, such as {cases}.")
    if declared:
        order = column.levels(pl.Series(declared))
        declared = order.filter(order.is_in(real.implode())).to_list()
    return [*(declared if len(declared) == len(real) else sort(real).to_list()), *[GAP] * bool(gaps)]


def _why_left_out(tallies: FeatureTallies, name: str, schema: Schema) -> str | None:
    numbers, levels = tallies.numbers.get(name), tallies.levels.get((name,))
    if numbers and numbers.present:
        is_constant = numbers.least == numbers.most and numbers.present == tallies.rows
        distinct = numbers.distinct
        identifies = distinct and (is_named_index(name) or is_identifier(distinct.count(), numbers.present))
    elif levels and all(counts := levels.count_values(schema[name])):
        is_constant = levels.counts.max() == tallies.rows
        identifies = levels.may_identify and is_identifier(*counts, bool(is_named_id(name)))
    else:
        return "for having no values"
    if identifies:
        return "as row identifiers, unless listed under `categorical` or `numeric`"
    return "as folder names that never vary" if is_constant and name in tallies.incidental else None


def _main_term(tallies: FeatureTallies, column: Column, declared: Sequence[str], notes: list[str]) -> Any:
    if column.kind != "category":
        numbers = tallies.numbers[column.name]
        return Number(column.name, numbers.mean(), (numbers.least, numbers.most))
    tally = tallies.finished((column.name,))
    if isinstance(tally.term, OneHot):
        return OneHot(column.name, levels=found_levels(tally, column, declared, in_order, notes))
    return _with_levels(tally.term, tally, {}, notes)


def _cross(tallies: FeatureTallies, left: Any, right: Any, schema: Schema, notes: list[str]) -> Any:
    if isinstance(left, Number) or isinstance(right, Number):
        return Product(left, right) if isinstance(left, Number) else Product(right, left)
    tally = tallies.finished(left.columns + right.columns)
    return _with_levels(Pair(left, right) if isinstance(tally.term, Pair) else tally.term, tally, schema, notes)


def _with_levels(term: Factor, tally: LevelTally, schema: Schema, notes: list[str]) -> Factor:
    levels = term.sort(tally.levels(term, schema).filter(tally.counts > 0).unique())
    if isinstance(term, Hashed):
        used, about = len(levels) - (GAP in levels), "" if tally.unkept.is_exact else "about "
        count, name = max(tally.distinct(), used), ":".join(term.columns)
        notes.append(
            f"Hashing put {about}{count:,} levels of {name!r} in {used:,} columns: {about}{count - used:,} collisions."
        )
    return structs.replace(term, levels=levels)
