"""What a stream is to learn: its formula, and how it reads each column that has shown a value so far."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, reduce
from itertools import product
from typing import Any, Literal

from msgspec import Struct, structs

from polyak.errors import InputError
from polyak.features.columns import Column, Schema
from polyak.features.dataset import Roles
from polyak.features.factors import Hashed, OneHot, crossed
from polyak.features.formula.algebra import Cross, Formula
from polyak.features.formula.categories import Groups
from polyak.features.formula.parse import parse
from polyak.features.formula.poly import Poly
from polyak.features.formula.variables import TermFunction, Variable, derived_schema, quoted
from polyak.features.product import Product
from polyak.features.terms import Number, Term
from polyak.features.text.call import Text
from polyak.features.text.term import Words
from polyak.io.reading import folded

_MOST_COLUMNS = 2000  # that rows may bring one by one, each of which then costs something in every row

Key = tuple[str, ...]


class Blueprint(Struct, kw_only=True, dict=True, omit_defaults=True, forbid_unknown_fields=True):
    """It is never changed, only replaced, so a failed update leaves the stream's own as it was."""

    # The options of these names.
    formula: str | None = None
    interactions: tuple[tuple[str, str], ...] = ()
    drop: tuple[str, ...] = ()  # with the columns that play a role, and those that only identify the rows
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    hash_bits: int | None = None
    decimal: Literal[".", ","] | None = None
    na_values: tuple[str, ...] | None = None
    date_format: str | None = None

    schema: dict[str, Column] = {}
    dot: tuple[str, ...] = ()  # the columns that the dot stands for, whether or not they have had a value
    prose: tuple[str, ...] = ()  # those of them that are read as text()
    resting: tuple[str, ...] = ()  # those that are left out for as long as they look like identifiers
    doubtful: tuple[str, ...] = ()  # categories whose only levels are like N/A or (20), which may yet prove numbers
    inherited: tuple[str, ...] = ()  # columns whose terms a start has settled, and to which the dot adds none
    # New columns, if a start does not record whether its fit left them out. None if the dot takes them in.
    ignored: tuple[str, ...] | None = None
    latecomers: tuple[str, ...] = ()  # columns of later frames that the first one lacked, and that are not read
    is_open: bool = True  # whether new columns are looked for
    has_frame: bool = False  # once a frame has been learnt, only ragged rows bring more columns

    @cached_property
    def roles(self) -> Roles:
        shared = {name: getattr(self, name) for name in self.__struct_fields__ if hasattr(Roles(), name)}
        shared["formula"] = self.formula and parse(self.formula)
        return Roles(**shared)

    @cached_property
    def parsed(self) -> Formula:
        truths = [name for name, column in self.schema.items() if column.kind == "boolean"]
        return Formula.of(self.roles).with_truths(self.dot, truths)

    @cached_property
    def crosses(self) -> list[Cross]:
        """Prose takes the place of its column, and stays out of the dot's crosses."""
        texts = {call.x.name for call in self.parsed.stated if isinstance(call, Text)}
        crosses = self.parsed.terms(name for name in self.dot if name not in {*texts, *self.resting})
        plain = [cross for cross in crosses if not any(variable.name in self.prose for variable in cross)]
        return [*plain, *((Text.of(name),) for name in self.prose if name not in texts)]

    @cached_property
    def needed(self) -> list[Variable]:
        return list({own.name: own for cross in self.crosses for each in cross for own in each.needs}.values())

    @cached_property
    def waiting(self) -> list[str]:
        """These columns are wanted, but have had no value to show their kind."""
        wanted = dict.fromkeys(name for variable in self.needed for name in variable.columns)
        return [name for name in wanted if name not in self.schema]

    @cached_property
    def unsettled(self) -> list[str]:
        """The next value of these columns may show their kind."""
        return [*self.waiting, *self.doubtful]

    @cached_property
    def stated(self) -> set[str]:
        """These columns are kept as they are read, whatever they look like."""
        return {*self.categorical, *self.numeric, *self.parsed.columns}

    @cached_property
    def written(self) -> dict[str, str]:
        listed = {name: f"C({quoted(name)})" for name in self.categorical}
        return listed | {own.name: own.label for own in self.needed if own.label != quoted(own.name)}

    @cached_property
    def whole_schema(self) -> dict[str, Column]:
        return derived_schema(self.needed, self.schema)

    @property
    def met(self) -> set[str]:
        """These columns are not new."""
        return {*self.dot, *self.drop, *self.inherited, *(self.ignored or ())}

    def names(self, played: Collection[str] = ()) -> set[str]:
        """A key may be another spelling of one of these. A name that has `played` a role displaces a dropped one."""
        roles = set(map(folded, played))
        dropped = (name for name in (*self.drop, *self.parsed.removed) if folded(name) not in roles)
        return {*self.dot, *self.inherited, *(self.ignored or ()), *self.stated, *dropped, *played}

    def looks_for_columns(self, is_ragged: bool) -> bool:
        return self.is_open and self.parsed.has_dot and (is_ragged or not self.has_frame)

    def replacing(self, **changes: Any) -> "Blueprint":
        return structs.replace(self, **changes)

    def meeting(self, names: Collection[str], played: Iterable[str], is_ragged: bool) -> "Blueprint":
        """Let the dot stand for those of these columns that are new, but for any that have `played` a role."""
        if not self.looks_for_columns(is_ragged):
            return self
        response, met = self.parsed.response, self.met
        drop = tuple(dict.fromkeys([*self.drop, *played, *(response.columns if response else ())]))
        new = [name for name in names if name not in met and name not in drop]
        has_frame = self.has_frame or not is_ragged
        if not new and (drop, has_frame) == (self.drop, self.has_frame):
            return self
        known = self.replacing(drop=drop, has_frame=has_frame)
        if self.ignored is not None:
            return known.replacing(ignored=(*self.ignored, *new), is_open=len(self.ignored) < _MOST_COLUMNS)
        return known.replacing(dot=_within_limit((*self.dot, *new)) if is_ragged and new else (*self.dot, *new))

    def passing_over(self, names: Iterable[str], played: Collection[str]) -> "Blueprint":
        """Record those columns of a later frame for which the dot would have stood, had they been in the first."""
        known = {*self.met, *self.stated, *self.parsed.removed, *self.latecomers, *played}
        if len(self.latecomers) < _MOST_COLUMNS and (new := [name for name in names if name not in known]):
            return self.replacing(latecomers=(*self.latecomers, *new))
        return self

    def knowing(self, columns: Iterable[Column]) -> "Blueprint":
        """Add or settle the way in which these columns are read. This raises if a term cannot take their kinds."""
        if (schema := self.schema | {column.name: column for column in columns}) == self.schema:
            return self
        known = self.replacing(schema=schema)
        changed = {name for name, column in schema.items() if column is not self.schema.get(name)}
        known._terms_of(cross for cross in known.crosses if any(not changed.isdisjoint(own.columns) for own in cross))
        return known

    def with_plain_numbers(self, columns: Schema) -> "Blueprint":
        """Let a bare dot stand for these too. That changes none of what a row asks, so the answers are handed on."""
        wider = self.replacing(dot=_within_limit((*self.dot, *columns)), schema={**self.schema, **columns})
        vars(wider).update({name: getattr(self, name) for name in ("roles", "parsed", "waiting", "stated")})
        return wider

    def settling(self, columns: Iterable[Column], is_doubtful: Callable[[str], bool]) -> "Blueprint":
        """Take the kinds that unsettled columns show, for good unless all that one holds `is_doubtful`."""
        shown = {column.name: column for column in columns}
        blank = [name for name, column in shown.items() if column.kind == "category" and is_doubtful(name)]
        if not (shown := {name: own for name, own in shown.items() if name not in blank or name not in self.doubtful}):
            return self
        calls = (own for cross in self.crosses for own in cross if own.columns != (own.name,))
        fixed = {*self.categorical, *(name for call in calls for name in call.columns)}
        doubtful = dict.fromkeys([*(name for name in self.doubtful if name not in shown), *blank])
        new = (column for name, column in shown.items() if column.kind != "category" or name not in self.schema)
        return self.replacing(doubtful=tuple(name for name in doubtful if name not in fixed)).knowing(new)

    def missing_terms(self, present: Iterable[Term]) -> list[tuple[Cross, Any]]:
        """Make each term that is not `present` and whose columns all have a kind. None has a level or a word yet."""
        keys = set(map(key_of_term, present))
        return self._terms_of(cross for cross in self.crosses if key_of_cross(cross) not in keys)

    def _terms_of(self, crosses: Iterable[Cross]) -> list[tuple[Cross, Any]]:
        schema = self.whole_schema
        ready = (cross for cross in crosses if all(own.name in schema for each in cross for own in each.needs))
        return [(cross, term) for cross in ready for term in self._terms(cross, schema)]

    def refuse_calls(self, present: Iterable[Term] = ()) -> None:
        """Refuse the calls that need all the rows, unless their terms are `present` from a fit."""
        keys = set(map(key_of_term, present))
        for call in (own for cross in self.crosses if key_of_cross(cross) not in keys for own in cross):
            if call.has_prior:
                plain = (":" if isinstance(call, Groups) else " + ").join(argument.label for argument in call.arguments)
                raise InputError(
                    f"a stream cannot choose how far to shrink {call.label}: write {plain}, or pass as `start` a fit "
                    "that has that term"
                )
            if isinstance(call, Poly) and not call.raw:
                raise InputError(f"{call.label} is orthogonal over all the rows, which a stream lacks: add raw=True")
            if isinstance(call, Text) and "min_rows=" in call.label and call.min_rows > 1:
                raise InputError(f"a stream takes up each word at first sight, so {call.label} cannot have `min_rows`")

    def _terms(self, cross: Cross, schema: Schema) -> Iterator[Term]:
        """Yield each product of the numbers, within the cells of the categories."""
        numbers, categories = list[list[Any]](), list[OneHot]()
        for variable in cross:
            if cross[1:] and isinstance(variable, TermFunction) and not variable.crosses:
                raise InputError(f"{variable.label} cannot be crossed, as in {':'.join(own.label for own in cross)}")
            name = variable.needs[0].name
            is_category = schema[name].kind == "category"
            if isinstance(variable, TermFunction) and is_category != isinstance(variable, Text):
                wanted = "numbers: see `numeric`" if is_category else "text: see `categorical`"
                raise InputError(f"{variable.label} needs column {name!r} to hold {wanted}")
            if variable.reference is not None and self.hash_bits:
                raise InputError(f"{variable.label} names a reference level, but `hash_bits` leaves only buckets")
            if isinstance(variable, Text):
                yield Words(name, variable.label, variable.ngrams, [], [], 1)
                return
            if is_category:
                categories.append(OneHot(name))
            else:
                number = Number(name, 0.0)
                numbers.append(variable.powers(number) if isinstance(variable, Poly) else [number])
        for chosen in product(*numbers):
            chain = [*chosen, *([self._factor(categories)] if categories else [])]
            yield reduce(lambda right, left: Product(left, right), reversed(chain))

    def _factor(self, categories: list[OneHot]) -> Any:
        """Each term gets a factor of its own, as each grows by itself."""
        plain = crossed([OneHot(category.column) for category in categories])
        return Hashed(plain, self.hash_bits) if self.hash_bits else plain


def _within_limit(keys: tuple[str, ...]) -> tuple[str, ...]:
    if len(keys) > _MOST_COLUMNS:
        raise InputError(
            f"the rows have had over {_MOST_COLUMNS:,} different keys, each of which is a column: name those to "
            "use in a `formula`, and give words as text and ids as values"
        )
    return keys


def key_of_cross(cross: Cross) -> Key:
    """A key names the columns and calls that are crossed, so it is the same for a formula's term and a model's.

    A category has one key whether or not it is shrunk.
    """
    return tuple(sorted(own.name for each in cross for own in (each.arguments if isinstance(each, Groups) else [each])))


def key_of_term(term: Term) -> Key:
    if isinstance(term, Product):
        return tuple(sorted(key_of_term(term.left) + key_of_term(term.right)))
    return (call,) if (call := getattr(term, "call", None)) else tuple(sorted(term.columns))
