"""The currency or percent sign that a column's numbers carry. Signs are stripped, so a column may have only one."""

from typing import Literal

import polars as pl

from polyak.errors import InputError
from polyak.io.batch import Batch

Unit = Literal["$", "€", "£", "¥", "%"]
SIGNS: dict[Unit, str] = {"$": "$＄", "€": "€", "£": "£￡", "¥": "¥￥", "%": "%％"}  # each in both its widths
PERCENT, PLAIN = "%", ""  # the second is the unit of a number with no sign, unless it is 0, which suits any unit
_ALL_SIGNS = list("".join(SIGNS.values()))


def units_of(text: str) -> list[Unit]:
    return [unit for unit, signs in SIGNS.items() if signs[0] in text or signs[-1] in text]


def note_units(found: dict[str, str], values: pl.Series, numbers: pl.Series, batch: Batch, is_text: bool) -> None:
    """Add each new unit among values that were read as these numbers, with the first that has it and its place."""
    marks: dict[str, pl.Series] = {}
    text = values.cast(pl.String) if is_text else None
    whole = "" if text is None else text.str.join().item()  # one long search is much quicker than many short ones
    units = units_of(whole)
    if text is not None:
        marks = {unit: text.str.contains_any(list(SIGNS[unit])) for unit in units if unit not in found}
    # Only among percentages does a plain number matter, as an amount of money has the same size with no sign.
    if found.keys() <= {PERCENT} and len(numbers):
        if not units and abs(numbers[0] or 0) > 0:
            found[PLAIN] = f"{values[0]!r:.60} in {batch.place(0)}"
        elif not units:
            marks[PLAIN] = numbers != 0
        elif text is not None and units == [PERCENT] and whole.count(PERCENT) != text.count():
            marks[PLAIN] = (numbers != 0) & ~text.str.contains_any(_ALL_SIGNS)
    for unit, marked in marks.items():
        if len(rows := (marked & numbers.is_not_nan()).arg_true()):
            found[unit] = f"{values[rows[0]]!r:.60} in {batch.place(rows[0])}"


def refuse_mixed(name: str, unit: Unit | None, found: dict[str, str], is_learnt: bool) -> None:
    """Check the units `found` against the column's. In rows that are only predicted, 0.45 may stand for 45%."""
    for other, example in found.items() if unit else ():
        if other != unit and (other != PLAIN or (unit == PERCENT and is_learnt)):
            raise mixed(name, example, found.get(unit or PLAIN) or f"was learnt in {unit}")


def mixed(name: str, one: str, other: str) -> InputError:
    return InputError(
        f"column {name!r} has {one} but {other}, so its units may differ: give all its numbers one currency, or "
        "write % on all or none"
    )
