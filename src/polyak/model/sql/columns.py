"""How SQL reads each raw column, and works out those that a formula derives."""

import ast
import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from functools import reduce

from polyak.features.columns import BLANKS, DOT, GAP_WORDS, TRUTH, Column, Schema, sentinels
from polyak.features.dates import parse_date
from polyak.features.formula.arithmetic import Arithmetic, Walk, is_same_level
from polyak.features.formula.categories import AsCategory, Bins, DatePart
from polyak.features.formula.expressions import Expression
from polyak.features.formula.variables import Named, Variable
from polyak.features.levels import AS_DIGITS, AS_TRUTHS, GAP, is_scientific, moment, tidy, written_out
from polyak.features.units import SIGNS
from polyak.io.numbers import PADDED_NIL, UNDRESSED
from polyak.model.sql import dates
from polyak.model.sql.lookup import search
from polyak.model.sql.syntax import (
    ONE,
    ZERO,
    Numeric,
    all_of,
    any_of,
    as_text,
    case,
    guarded,
    identifier,
    is_among,
    number,
    real,
    text,
)

Speller = Callable[[str], str | None]  # gives the level for which a value of a category stands, if it is a known one
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # which is all that SQLite's LOWER does
_AS_BOOLEANS = {"yes": "true", "t": "true", "no": "false", "f": "false"}  # DuckDB reads a file's words so
_WITHIN_NUMBERS = " \u00a0\u202f'’,.%"
_FEW_NUMBERS = 32  # such as the hours of a day, whose arithmetic is too deep for SQLite to parse inside a search
_LARGEST_WHOLE = 1e15  # from which SQLite writes an exponent
# DuckDB reads the durations of a Parquet file, and pandas writes them to SQLite, as ticks of no stated length.
_TICKS = "has whole numbers of an unknown unit where the fit had times: give an INTERVAL, or seconds as a DOUBLE"


def numeric(variable: Variable, schema: Schema) -> Numeric:
    """Read a column of numbers, booleans or dates, or work out arithmetic."""
    if not isinstance(variable, Expression):
        return _raw_numeric(schema[variable.name])
    inputs = [schema[name] for name in variable.columns]
    numbers = [_raw_numeric(column) for column in inputs if column.kind != "category"]
    gaps = [*(own.is_gap for own in numbers), *(_is_gap(column) for column in inputs if column.kind == "category")]
    if variable.has_logic:
        value = _InSqlWithGaps(variable.label, schema).value(variable.tree)
        is_readable = all_of([*(any_of([own.is_gap, own.is_readable]) for own in numbers), "TRUE"])
        is_gap = case([(all_of([any_of(gaps), is_readable]), f"{value} IS NULL")], "FALSE")
        return Numeric(value, is_gap, case([(is_readable, f"{value} IS NOT NULL")], "FALSE"))
    value = _InSql(variable.label, schema).value(variable.tree)
    is_defined = [] if isinstance(variable, DatePart) else [f"{value} IS NOT NULL"]  # SQLite's log of 0 is not
    return Numeric(value, any_of(gaps), all_of([*(own.is_readable for own in numbers), *is_defined]))


def choice(variable: Variable, schema: Schema, results: Mapping[str, str], spell: Speller) -> str:
    """Give the result for a row's level of a category, or zero if it has none."""
    source = variable.arguments[0] if isinstance(variable, AsCategory | Bins) else variable
    if isinstance(variable, AsCategory) and schema[source.name].kind == "category":
        return choice(source, schema, results, spell)
    at_gap, results = results.get(GAP, ZERO), {level: result for level, result in results.items() if level != GAP}
    if isinstance(variable, Named):
        found = [search(key, own) for key, own in _by_key(schema[variable.name], results, spell).items()]
        return case(
            [(_is_gap(schema[variable.name]), at_gap)], f"COALESCE({', '.join(found)}, {ZERO})" if found else ZERO
        )
    x = numeric(source, schema)
    if isinstance(variable, Bins):
        *below, above = (results.get(level, ZERO) for level in variable.levels)
        value = case(zip((f"{x.value} < {number(edge)}" for edge in variable.edges), below, strict=True), above)
    else:
        value = _by_number(x.value, {_number_behind(level, variable): result for level, result in results.items()})
    return guarded([x], value, at_gap)


def _by_number(x: str, results: Mapping[float, str]) -> str:
    """Databases spell only a whole number alike, so no other can be sought as text."""
    if len(results) > _FEW_NUMBERS and all(own % 1 == 0 and abs(own) < _LARGEST_WHOLE for own in results):
        spelt = {f"{int(own)}.0": result for own, result in results.items()}
        return f"COALESCE({search(as_text(f'{x} + {ZERO}'), spelt)}, {ZERO})"
    return case(((number(own), result) for own, result in results.items()), ZERO, of=x) if results else ZERO


def _number_behind(level: str, variable: Variable) -> float:
    if isinstance(variable, DatePart) and variable.levels:
        return variable.first + variable.levels.index(level)
    if (days := parse_date(level, False, None, None)) is not None:
        return days
    return TRUTH[level] if level in TRUTH else float(level)


def _by_key(column: Column, results: Mapping[str, str], spell: Speller) -> dict[str, dict[str, str]]:
    """Sort the levels by what must be done to a value before it is compared with them. The strictest come first."""
    exact = as_text(identifier(column.name))
    trimmed = f"TRIM({exact})"
    whole = case([(f"{trimmed} LIKE '%.%0'", f"RTRIM(RTRIM({trimmed}, '0'), '.')")], trimmed)  # 7.0 is 7
    keys = exact, trimmed, f"LOWER({trimmed})", whole, f"LTRIM(NULLIF({whole}, ''), '0')", dates.instant(trimmed)
    groups: dict[str, dict[str, str]] = {key: {} for key in (*keys, case([(_is_typed(column), exact)]))}
    as_written, as_trimmed, in_any_case, as_whole, unpadded, as_instant, as_typed = groups.values()
    for level, result in results.items():
        if (plain := tidy(level)) != level:
            as_written[level] = result
        cases = (plain, plain.upper(), plain.title(), plain.lower())
        for own in cases if not plain.isascii() else ():
            # DuckDB lowers each letter alone and to one letter, and so differs from Python on İ and on a final Σ.
            if "".join(letter.lower()[0] for letter in own) != own.lower() and spell(own) == level:
                as_trimmed |= dict.fromkeys(_spellings(own), result)
        if result == ZERO or spell(plain) != level:
            continue
        if level == spell(""):
            as_trimmed[""] = result
        if plain == "0":
            as_trimmed |= {own: result for own in ("-0", "-0.0") if spell(own) == level}
        digit = AS_DIGITS.get(level)
        if digit and (spell(digit) == level or (not column.typed and spell(digit) is None)):  # SQLite has no booleans
            as_whole[digit] = result
        if level in AS_TRUTHS and spell(AS_TRUTHS[level]) == level:
            in_any_case[AS_TRUTHS[level]] = result
        if is_scientific(plain):
            as_trimmed |= {own: result for own in _spellings(written_out(plain)) if spell(own) == level}
        if (typed := _once_typed(plain)) != plain and spell(typed) is None:
            as_typed[typed] = result
        if (time := moment(plain)) and spell(time) == level:
            as_instant[dates.instant_of(time)] = result
        if re.fullmatch("[0-9]+", plain) and spell(f"0{plain}") == spell(plain.lstrip("0") or "0") == level:
            unpadded[plain.lstrip("0")] = result
        elif re.fullmatch("-?[0-9]+", plain):
            as_whole[plain] = result
        elif plain.lower() != plain.upper() and spell(plain.lower()) == spell(plain.upper()) == level:
            in_any_case |= {key.translate(_ASCII_LOWER): result for own in cases for key in _spellings(own)}
        else:
            as_trimmed |= dict.fromkeys(_spellings(plain), result)
    return {key: own for key, own in groups.items() if own}


def _once_typed(level: str) -> str:
    """Spell a level as a database does that has read it from a file as a boolean, a time of day or a fraction."""
    if clock := re.fullmatch(r"([0-9]{1,2})(:[0-9]{2})(:[0-9]{2})?", level):
        return clock[1].zfill(2) + clock[2] + (clock[3] or ":00")
    if re.fullmatch(r"-?[0-9]*\.[0-9]+", level):
        return repr(float(level))
    return _AS_BOOLEANS.get(level.lower(), level)


def _is_typed(column: Column) -> str:
    return f"LOWER(typeof({identifier(column.name)})) NOT IN ('text', 'varchar')"


def _is_whole(column: Column) -> str:
    kind = f"LOWER(typeof({identifier(column.name)}))"
    return any_of([f"{kind} LIKE '%int'", f"{kind} LIKE '%integer'"])


def _failure(message: str) -> str:
    """Make a test that stops DuckDB with this message. SQLite cannot raise an error, and finds it false."""
    return f"{real(text(message))} IS NULL"


def _spellings(level: str) -> Iterator[str]:
    """A database may write an accent, the end of a line, a timestamp or a long fraction in its own way."""
    yield from (level, unicodedata.normalize("NFD", level), level.replace("\n", "\r\n"))
    yield re.sub(r"(?<=\d\d:\d\d:\d\d)\.0+$", "", level)
    if re.fullmatch(r"-?[0-9]+(\.[0-9]{15,}|\.0000[0-9]+|(\.[0-9]+)?e[-+][0-9]+)", level):
        yield from (repr(float(level)), re.sub(r"^(-?\d)e", r"\1.0e", f"{float(level):.15g}"))


def _is_gap(column: Column) -> str:
    name = identifier(column.name)
    trimmed, tests = f"TRIM({as_text(name)})", [f"{name} IS NULL"]
    if column.kind != "category":
        tests.append(is_among(f"LOWER({trimmed})", BLANKS | {"-nan"}))
    elif column.na_values is None and not column.typed:
        tests.append(is_among(f"LOWER({trimmed})", GAP_WORDS + [DOT] * column.coded))
    if words := {*(column.na_values or ()), *[""] * (column.na_values is not None and not column.typed)}:
        tests.append(is_among(trimmed, words))
    return any_of(tests)


def _raw_numeric(column: Column) -> Numeric:
    name, is_gap = identifier(column.name), _is_gap(column)
    written = f"TRIM({as_text(name)})"
    if column.kind == "date":
        value, is_readable = dates.days_since_1970(as_text(name), column)
        return Numeric(value, is_gap, is_readable)
    if column.kind == "boolean":
        truths = (
            (text(word + end), number(x)) for word, x in TRUTH.items() for end in ("", ".0")[: 1 + word.isdigit()]
        )
        value = case(truths, of=f"LOWER({written})")
        return Numeric(value, is_gap, f"{value} IS NOT NULL")
    # SQLite casts any text to some number, so text must be seen to equal its number.
    value, is_readable = real(name), f"{name} = {real(name)}"
    if column.text or column.lenient or column.decimal == ",":
        value, is_readable = _dressed(column, written)
    if column.text:
        is_nil = any_of(
            [is_among(as_text(name), PADDED_NIL), all_of([f"TRIM({written}, '$€£¥ ') = '-'", f"{written} <> '-'"])]
        )
        value, is_readable = case([(is_nil, ZERO)], value), case([(is_nil, "TRUE")], is_readable)
        is_gap = case([(is_nil, "FALSE")], is_gap)
    is_timed = column.timed or (column.clock and not column.lenient)  # version 1 shows it only by the second
    if is_timed or (column.clock and column.text):
        is_clock = f"{written} LIKE '%:%'"
        value, is_readable = case([(is_clock, dates.seconds(written))], value), case([(is_clock, "TRUE")], is_readable)
    if column.lenient:
        is_gap = any_of([is_gap, f"NOT {is_readable}"])
    if column.unit:  # a number in another unit is no gap, even where stray text is
        others = (f"INSTR({written}, {text(unit)}) = 0" for unit in SIGNS if unit != column.unit)
        is_readable = all_of([*others, is_readable])
    if is_timed:
        is_readable = case([(_is_whole(column), _failure(f"column {column.name} {_TICKS}"))], is_readable)
    if numbers := sentinels(column.na_values or ()):
        is_gap = case([(is_gap, "TRUE")], f"{value} IN ({', '.join(map(number, numbers))})")
    return Numeric(value, is_gap, is_readable)


def _dressed(column: Column, written: str) -> tuple[str, str]:
    """Read text such as 45%, $1,200 or (3,5). Also return the test of whether it is a number."""
    mark = column.decimal or "."
    inner = f"TRIM({written}, '$€£¥()+−–- \u00a0\u202f')"
    changes = sorted((new, old) for old, new in UNDRESSED[mark].items() if old in _WITHIN_NUMBERS and old != new)
    size = reduce(lambda own, change: f"REPLACE({own}, {text(change[1])}, {text(change[0])})", changes, inner)
    is_negative = f"SUBSTR(LTRIM({written}, '$€£¥ '), 1, 1) IN ('(', '−', '-')"
    is_negative += f" OR ({written} LIKE '%-' AND RTRIM({written}, '-') NOT LIKE '%{mark}')"  # 5,- is a round sum
    value = f"({real(size)} * {case([(is_negative, '-1')], '1')})"
    exponent, grouping = f"LOWER(LTRIM({size}, '.{string.digits}'))", "." if mark == "," else ","
    tests = [
        is_among(f"SUBSTR(LTRIM({size}, '.'), 1, 1)", string.digits),
        f"{size} NOT LIKE '%.%.%'",
        any_of(
            [
                f"{exponent} = ''",
                is_among(f"NULLIF(RTRIM({exponent}, '{string.digits}'), {exponent})", ["e", "e+", "e-"]),
            ]
        ),
        *(f"RTRIM({inner}, '% ') NOT LIKE '%{grouping}{'_' * k}'" for k in (1, 2)),  # 2,5 is no way to write 25
    ]
    is_readable = f"COALESCE({all_of(tests)}, FALSE)"
    if mark == "." and not column.lenient:
        return value, is_readable
    # Only the type tells a number's own point from one that groups thousands, and a boolean from a stray word.
    is_typed = _is_typed(column)
    return case([(is_typed, real(identifier(column.name)))], value), any_of([is_typed, is_readable])


class _InSql(Walk[str]):
    def constant(self, value: float) -> str:
        return number(value)

    def column(self, name: str) -> str:
        return _raw_numeric(self.schema[name]).value

    def has_level(self, name: str, level: str) -> str:
        column = self.schema[name]

        def spell(key: str) -> str | None:
            return level if is_same_level(column.level(key), level, column) else None

        return choice(Named(name), self.schema, {level: ONE}, spell)

    def calendar(self, part: str, name: str) -> str:
        return dates.calendar(part, self.column(name))

    def apply(self, operation: Arithmetic, node: ast.expr, *operands: str) -> str:
        return operation.sql.format(*operands)


class _InSqlWithGaps(_InSql):
    """A gap is NULL, on which SQL's own AND and OR have the rule that is wanted."""

    def column(self, name: str) -> str:
        own = _raw_numeric(self.schema[name])
        return case([(own.is_gap, "NULL")], own.value)

    def has_level(self, name: str, level: str) -> str:
        return case([(_is_gap(self.schema[name]), "NULL")], super().has_level(name, level))
