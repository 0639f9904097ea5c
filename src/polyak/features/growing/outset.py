"""A growing encoder at the outset of a stream: empty, or with the terms of an earlier model."""

import math
from dataclasses import replace

import numpy as np
from msgspec import structs

from polyak.errors import InputError
from polyak.features.columns import EMPTY
from polyak.features.dataset import Roles
from polyak.features.encoding import TableEncoding
from polyak.features.factors import Hashed, OneHot
from polyak.features.formula.variables import Derived
from polyak.features.growing.blueprint import Blueprint, key_of_cross, key_of_term
from polyak.features.growing.encoder import HELD, GrowingEncoder, RunningNumber, split_by_term
from polyak.features.growing.kinds import is_blank
from polyak.features.growing.watch import Watch
from polyak.features.learn import check_options
from polyak.features.levels import GAP
from polyak.features.terms import GapFlag, Term

_MOST_REOPENED = 5000  # levels, which would have been prose by then if they were sentences


def blueprint_of(roles: Roles, formula: str | None) -> Blueprint:
    check_options(roles)
    return Blueprint(
        formula=formula, interactions=tuple((a, b) for a, b in roles.interactions), hash_bits=roles.hash_bits,
        decimal=roles.decimal, na_values=None if roles.na_values is None else tuple(roles.na_values),
        date_format=roles.date_format, drop=tuple(roles.drop), categorical=tuple(roles.categorical),
        numeric=tuple(roles.numeric),
    )  # fmt: skip


def empty_encoder(
    blueprint: Blueprint, has_intercept: bool, holds_references: bool, shifts_numbers: bool = True
) -> GrowingEncoder:
    blueprint.refuse_calls()
    response = blueprint.parsed.response
    written = {response.name: response.label} if response else {}
    encoding = TableEncoding((), (), written=written, response=response.name if isinstance(response, Derived) else None)
    encoding = replace(encoding, has_dot=blueprint.parsed.has_dot)
    return GrowingEncoder(blueprint, encoding, has_intercept, holds_references, shifts_numbers=shifts_numbers)


def inherited_encoder(
    earlier: TableEncoding,
    blueprint: Blueprint,
    has_intercept: bool,
    references: np.ndarray | None,
    shifts_numbers: bool = True,
) -> tuple[GrowingEncoder, np.ndarray]:
    """Go on from an encoding, with the terms that the blueprint wants, or with all if it has no formula.

    `references` lists the columns to hold at zero, or is None if a penalty makes every level count. The second result
    lists the earlier columns that are kept, which become the solver's.
    """
    _refuse_other_reading(earlier, blueprint)
    own, has_dot = TableEncoding.from_state(earlier.to_state()), bool(blueprint.formula) and blueprint.parsed.has_dot
    # Stray text under `numeric` is a gap from now on, which leaves the numbers as they were.
    lenient = (structs.replace(c, lenient=True) if c.name in blueprint.numeric else c for c in own.columns)
    own = replace(own, columns=tuple(lenient), has_dot=has_dot if blueprint.formula else own.has_dot)
    dot = tuple(name for name in own.schema if has_dot and name not in blueprint.drop)
    bits = next((factor.bits for factor in own.factors if isinstance(factor, Hashed)), blueprint.hash_bits)
    blueprint = blueprint.replacing(
        schema=dict(own.schema), dot=dot, is_open=own.has_dot is not False, hash_bits=bits,
        inherited=() if has_dot else tuple(own.schema), ignored=() if own.has_dot is None else None,
        drop=tuple(dict.fromkeys([*blueprint.drop, *(name for name in own.left_out if name not in blueprint.stated)])),
        prose=tuple(term.column for term in own.texts if term.column in dot and term.column not in blueprint.stated),
    )  # fmt: skip
    blank = _blank_columns(own, blueprint)
    blueprint = blueprint.replacing(doubtful=blank, dot=dot if blueprint.formula else blank)
    blueprint.refuse_calls(own.terms)
    order = np.arange(own.width)
    order[[] if references is None else references] = HELD
    encoder = GrowingEncoder(blueprint, own, has_intercept, references is not None, split_by_term(order, own))
    encoder.shifts_numbers = shifts_numbers
    encoder.role_numbers = {c.name: c for c in (own.target, *own.roles) if c and c.kind == "number"}
    for number in own.numbers:
        least, most = number.extent or (-math.inf, math.inf)
        encoder.numbers[number.column] = RunningNumber(least=least, most=most, origin=0.0, fill=number.fill)

    wanted = {key_of_cross(cross) for cross in blueprint.crosses}
    wanted |= {(by.name,) for cross in blueprint.crosses for call in cross if (by := getattr(call, "by", None))}

    def is_unwanted(term: Term) -> bool:
        is_unlisted = bool(blueprint.formula) and not isinstance(term, GapFlag) and key_of_term(term) not in wanted
        return is_unlisted or not set(blueprint.drop).isdisjoint(own.inputs(term.columns))

    read = {name for term in own.terms if not (isinstance(term, GapFlag) or is_unwanted(term)) for name in term.columns}
    if own.terms and not read:
        raise InputError("`start` has none of the terms that the stream is to learn")
    encoder.remove(lambda term: is_unwanted(term) or not read.issuperset(term.columns))

    order = encoder.order().copy()
    kept = order[order != HELD]
    order[order != HELD] = np.arange(len(kept))
    encoder.columns, encoder.width = split_by_term(order, encoder.encoding), len(kept)
    encoder.centred, encoder.is_begun = len(encoder.numbers) - len(encoder.encoding.hidden), True
    encoder.add_terms()
    return encoder, kept


def reopen_labels(encoder: GrowingEncoder, earlier: TableEncoding, rows: int) -> None:
    """Watch the categories that a start's dot chose, which may yet prove prose. Their levels share its rows evenly."""
    blueprint = encoder.blueprint
    for term in encoder.encoding.terms if earlier.has_dot and blueprint.is_open else ():
        if not isinstance(term, OneHot) or term.absorbed or not 0 < len(term.levels) <= _MOST_REOPENED:
            continue
        is_stated = term.column in blueprint.stated or earlier.written.get(term.column, "").startswith("C(")
        if term.column in earlier.schema and not is_stated:
            (watch := Watch()).add((level, max(rows // len(term.levels), 1)) for level in term.levels if level != GAP)
            if watch.verdict(is_in_use=True) != "prose":  # or the user has chosen it
                encoder.keep_watching(blueprint.schema[term.column], watch)


def _blank_columns(earlier: TableEncoding, blueprint: Blueprint) -> tuple[str, ...]:
    """List the categories that have held only words for gaps, and whose terms could be made again for numbers."""
    calls = (own for cross in blueprint.crosses for own in cross if own.columns != (own.name,))
    fixed = {*blueprint.categorical, *blueprint.drop, *(name for call in calls for name in call.columns)}
    fixed.update(name for call in earlier.variables.values() for name in call.columns)
    wanted, blank = set(map(key_of_cross, blueprint.crosses)), []
    for term in earlier.terms:
        if isinstance(term, OneHot) and not (term.shrunk or term.absorbed or term.column in earlier.written):
            is_wanted = not blueprint.formula or key_of_term(term) in wanted
            if is_wanted and all(level == EMPTY or is_blank(level) for level in term.levels):
                blank.append(term.column)
        elif not blueprint.formula:
            fixed.update(term.columns)
    return tuple(name for name in blank if name in earlier.schema and name not in fixed)


def _refuse_other_reading(earlier: TableEncoding, blueprint: Blueprint) -> None:
    """The options of yesterday's fit may be given again, but none may change what a coefficient means."""
    response = blueprint.parsed.response
    if response and (response.name if isinstance(response, Derived) else None) != earlier.response:
        raise InputError(f"`start` predicts {earlier.response or 'a plain column'}, and not {response.label}")
    if any(blueprint.hash_bits not in (None, getattr(factor, "bits", None)) for factor in earlier.factors):
        raise InputError("`hash_bits` must be as it was for `start`")
    for name, column in earlier.schema.items():
        is_category = column.kind == "category"
        differences = {
            "categorical": name in blueprint.categorical and not is_category,
            "numeric": name in blueprint.numeric and column.kind != "number",
            "decimal": column.kind == "number" and blueprint.decimal not in (None, column.decimal),
            "date_format": column.kind == "date" and blueprint.date_format not in (None, column.date_format),
            "na_values": blueprint.na_values not in (None, column.na_values),
        }
        if option := next(filter(differences.get, differences), None):
            raise InputError(f"`{option}` would change how column {name!r} is read, which `start` has settled")
