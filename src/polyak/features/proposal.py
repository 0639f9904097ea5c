"""From a formula and the tallies of a table to the terms of its model.

With no formula, polyak proposes `.` and the crosses asked for. The dot leaves out columns that cannot be features.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import polars as pl
from msgspec import structs

from polyak.errors import InputError
from polyak.features.clues import Sign
from polyak.features.columns import Column, Schema
from polyak.features.encoding import TableEncoding, storage_order
from polyak.features.factors import Hashed, OneHot, crossed, many_levelled, padded_width
from polyak.features.feature_tallies import FeatureTallies
from polyak.features.formula.algebra import Cross
from polyak.features.formula.categories import Groups
from polyak.features.formula.variables import Derived, TermFunction, Variable, quoted
from polyak.features.identifiers import is_identifier, is_named_index
from polyak.features.levels import GAP, in_order, one_spelling
from polyak.features.product import Product
from polyak.features.schema import SchemaReader, is_named_id
from polyak.features.tallies import LevelTally
from polyak.features.terms import Factor, GapFlag, Number
from polyak.features.text.call import Text
from polyak.io.batch import listing

_SHOWN_MERGERS = 3  # examples that are enough to see what kind of spellings were merged


def propose(tallies: FeatureTallies, schema: Schema, reader: SchemaReader, notes: list[str]) -> TableEncoding:
    """Make the terms, and add to the notes whatever they do to the data. `schema` has the derived columns too."""
    kept = _kept(tallies, schema, reader, notes)
    mains = {name: _main_term(tallies, variable, schema[name], reader, notes) for name, variable in kept.items()}
    crosses = [cross for cross in tallies.terms if all(own.name in kept for v in cross for own in v.tallied)]
    variables = {variable.label: variable for cross in crosses for variable in cross}
    pieces = {
        label: v.terms(mains, tallies.calls.get(label), notes) if isinstance(v, TermFunction) else [mains[v.name]]
        for label, v in variables.items()
    }
    lowered = (term for cross in crosses for term in _lowered(cross, pieces, tallies, schema, notes))
    terms = list({id(term): term for term in lowered}.values())  # a call may bring one of `mains` along
    used = {own.name for variable in variables.values() for own in variable.tallied}
    terms += _gap_flags(tallies, [variable for variable in kept.values() if variable.name in used])
    terms = _in_storage_order(terms, [] if tallies.formula.is_exact else many_levelled(terms, tallies.rows))
    if tallies.hash_bits is not None and not any(term.factors for term in terms):
        raise InputError("`hash_bits` applies to categories, and the table has none")

    needed = {own.name: own for variable in variables.values() for own in variable.needs}
    read, shown = {name for own in needed.values() for name in own.columns}, {*map(id, terms)}
    written = {name: f"C({own.label})" for name, own in needed.items() if name in reader.roles.categorical}
    return TableEncoding(
        tuple(schema[name] for name in tallies.names if name in read),
        tuple(terms),
        derived=tuple(schema[name] for name, own in needed.items() if isinstance(own, Derived)),
        hidden=tuple(t for name, t in mains.items() if name in used and isinstance(t, Number) and id(t) not in shown),
        extents=dict(sorted(tallies.extents.items())),
        written=written | {name: own.label for name, own in needed.items() if own.label != quoted(name)},
    )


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


def _in_storage_order(terms: list[Any], proposed: list[Factor]) -> list[Any]:
    """The categories that are shrunk, or may come to be, follow the others by size. So the widest can be eliminated."""
    shrunk = {id(term) for term in terms if isinstance(term, Factor) and term.shrunk} | {*map(id, proposed)}

    def place(term: Any) -> tuple[Any, ...]:
        words, absorbed, *rest = storage_order(term)
        return words, absorbed, term.width * (id(term) in shrunk), *rest, isinstance(term, Product)

    return sorted(terms, key=place)


def _kept(tallies: FeatureTallies, schema: Schema, reader: SchemaReader, notes: list[str]) -> dict[str, Variable]:
    """Return the tallied variables that can be features. One that a formula states must be."""
    left_out: defaultdict[str | None, list[str]] = defaultdict(list)
    for name in tallies.tallied:
        left_out[_why_left_out(tallies, name, schema)].append(name)
    kept = left_out.pop(None, [])
    if repeating := [name for name in kept if (name,) in tallies.levels and tallies.levels[name,].gave_up_early]:
        for name in repeating:
            reader.clues[name].note(Sign.REPEATS)
        raise reader.read_again(repeating[0], "it is no row identifier, so list it under `categorical` or `drop`")
    for variable in tallies.formula.stated if tallies.formula.is_exact else ():
        if any(own.name not in kept for own in variable.tallied):
            raise InputError(f"the formula's term {variable.label} has no value in any row that can be fitted")
    statements = [f"Left out {reason}: {listing(names)}." for reason, names in left_out.items()]
    has_text = any(isinstance(variable, Text) for cross in tallies.terms for variable in cross)
    if not (kept or has_text) and set(tallies.tallied) - tallies.incidental and reader.roles.target is not None:
        raise InputError(f"no column is left to fit. {' '.join(statements)}")
    notes += statements
    return {name: tallies.tallied[name] for name in kept}


def _why_left_out(tallies: FeatureTallies, name: str, schema: Schema) -> str | None:
    numbers, levels = tallies.numbers.get(name), tallies.levels.get((name,))
    if numbers and numbers.present:
        is_constant = numbers.least == numbers.most and numbers.present == tallies.rows
        distinct = numbers.distinct
        is_index = is_named_index(name) or name in tallies.indexes
        identifies = distinct and (is_index or is_identifier(distinct.count(), numbers.present))
    elif levels and all(counts := levels.count_values(schema[name])):
        is_constant = levels.counts.max() == tallies.rows
        identifies = levels.may_identify and is_identifier(*counts, bool(is_named_id(name)))
    else:
        return "for having no values"
    if identifies:
        return "as row identifiers, unless listed under `categorical` or `numeric`"
    return "as folder names that never vary" if is_constant and name in tallies.incidental else None


def _main_term(
    tallies: FeatureTallies, variable: Variable, column: Column, reader: SchemaReader, notes: list[str]
) -> Any:
    if column.kind != "category":
        numbers = tallies.numbers[column.name]
        return Number(column.name, numbers.mean(), (numbers.least, numbers.most))
    tally = tallies.finished((column.name,))
    if not isinstance(tally.term, OneHot):
        if variable.reference is not None:
            raise InputError(f"{variable.label} names a reference level, but `hash_bits` leaves only buckets")
        return _with_levels(tally.term, tally, {}, notes)
    order = variable.levels or reader.clues[variable.columns[0]].order
    are_numbers = tally.has_integers(column) and not order
    levels = tally.integer_levels() if are_numbers else found_levels(tally, column, order, in_order, notes)
    if variable.reference is not None:
        reference = OneHot(column.name, levels=levels).respell(column.level(variable.reference))
        if reference not in levels:
            raise InputError(f"{variable.label} names a level that no row has; there are {listing(levels, 20)}")
        levels = sorted(levels, key=reference.__ne__)
    return OneHot(column.name, 1 if are_numbers else padded_width(levels), levels=levels)


def _lowered(
    cross: Cross, pieces: dict[str, list[Any]], tallies: FeatureTallies, schema: Schema, notes: list[str]
) -> list[Any]:
    """Make the terms for one term of a formula: each product of its numbers, within the cells of its categories."""
    own = [pieces[variable.label] for variable in cross]
    if len(cross) == 1 and isinstance(cross[0], Groups):
        return [structs.replace(_cells(own[0], tallies, schema, notes), **{cross[0].flag: True})]
    if len(cross) == 1:
        return own[0]
    if alone := [variable.label for variable in cross if isinstance(variable, TermFunction) and not variable.crosses]:
        raise InputError(f"{alone[0]} cannot be crossed, as it is in {':'.join(v.label for v in cross)}")
    factors, numbers = [terms[0] for terms in own if terms[0].factor], [terms for terms in own if not terms[0].factor]
    factors = factors and [_cells(factors, tallies, schema, notes)]
    chains = ([*chosen, *factors] for chosen in product(*numbers))
    return [reduce(lambda right, left: Product(left, right), reversed(chain)) for chain in chains]


def _cells(factors: list[Any], tallies: FeatureTallies, schema: Schema, notes: list[str]) -> Factor:
    """Cross some categories, with a level for each cell that occurs."""
    if len(factors) == 1:
        return factors[0]
    tally = tallies.finished(tuple(factor.columns[0] for factor in factors))
    return _with_levels(tally.term if tallies.hash_bits else crossed(factors), tally, schema, notes)


def _gap_flags(tallies: FeatureTallies, variables: list[Variable]) -> list[GapFlag]:
    """Flag the gaps of each number, unless they are those of another that it was derived with, as x and log(x) are."""
    counts, flagged = tallies.numbers, list[Variable]()
    gappy = [
        variable for variable in variables if variable.name in counts and counts[variable.name].present < tallies.rows
    ]
    for variable in sorted(gappy, key=lambda variable: (isinstance(variable, Derived), len(variable.columns))):
        others = (other for other in flagged if counts[other.name].present == counts[variable.name].present)
        if not (isinstance(variable, Derived) and any({*other.columns} <= {*variable.columns} for other in others)):
            flagged.append(variable)
    return [GapFlag(variable.name) for variable in flagged]


def _with_levels(term: Factor, tally: LevelTally, schema: Schema, notes: list[str]) -> Factor:
    levels = term.sort(tally.levels(term, schema).filter(tally.counts > 0).unique())
    if isinstance(term, Hashed):
        used, about = len(levels) - (GAP in levels), "" if tally.unkept.is_exact else "about "
        count, name = max(tally.distinct(), used), ":".join(term.columns)
        notes.append(
            f"Hashing put {about}{count:,} levels of {name!r} in {used:,} columns: {about}{count - used:,} collisions."
        )
    return structs.replace(term, levels=levels)
