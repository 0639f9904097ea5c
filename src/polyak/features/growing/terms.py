"""Changes to the terms of an encoding, each of which leaves the original as it was."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from msgspec import structs

from polyak.features.columns import Schema
from polyak.features.encoding import TableEncoding
from polyak.features.formula.expressions import expressions
from polyak.features.formula.parse import variable
from polyak.features.formula.variables import derived_schema
from polyak.features.product import Product
from polyak.features.terms import Number, PolyColumn, Term
from polyak.features.text.call import Text
from polyak.features.text.term import Words


def with_terms(encoding: TableEncoding, terms: Sequence[Any], schema: Schema) -> TableEncoding:
    """Give it these terms, and the columns that they read. `schema` has those of the table, and no derived one."""
    read = dict.fromkeys(name for term in terms for name in term.columns)
    derived = [variable(name) for name in read if name not in schema]
    inputs, whole = {*read, *(name for own in derived for name in own.columns)}, derived_schema(derived, schema)
    shown, hidden = {term.column for term in terms if isinstance(term, Number)}, {t.column: t for t in encoding.numbers}
    numbers = (name for name in read if whole[name].kind != "category" and name not in shown)
    vouched = {name for own in expressions(derived) if own.quotes_gap_word for name in own.columns}
    return replace(
        encoding,
        terms=tuple(terms),
        columns=tuple(c.for_all_sources() if name in vouched else c for name, c in schema.items() if name in inputs),
        derived=tuple(whole[own.name] for own in derived),
        hidden=tuple(hidden.get(name) or Number(name, 0.0) for name in numbers),
    )


def with_numbers(encoding: TableEncoding, numbers: Mapping[str, Number]) -> TableEncoding:
    """Put these in place of the numbers of the same columns, wherever they stand. Factors are shared, not copied."""

    def renewed(term: Any) -> Any:
        if isinstance(term, Product):
            return Product(renewed(term.left), renewed(term.right))
        if isinstance(term, PolyColumn):
            return structs.replace(term, of=renewed(term.of))
        return numbers.get(term.column, term) if isinstance(term, Number) else term

    return replace(encoding, terms=tuple(map(renewed, encoding.terms)), hidden=tuple(map(renewed, encoding.hidden)))


def most_words(term: Words) -> int:
    """Return the `max_words` of its call."""
    return cast(Text, variable(term.call)).max_words


def spanned_margins(term: Term, earlier: Iterable[Term], has_intercept: bool) -> list[set[str]]:
    """List the sets of a term's categories whose interaction the terms before it already measure.

    A cell that is away from its references in no other categories is redundant. This is the rule of `coding`, in a
    form that can judge each cell as it comes.
    """
    assert term.factor
    multipliers, own = sorted(term.multipliers), set(term.factor.columns)
    alike = (other for other in earlier if other.slots == 1 and sorted(other.multipliers) == multipliers)
    margins = [own.intersection(other.factor.columns if other.factor else ()) for other in alike]
    return [*margins, set()] if has_intercept and not multipliers else margins
