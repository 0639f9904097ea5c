"""`text(body)` in a formula."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from polyak.errors import InputError
from polyak.features.formula.variables import Named, TermFunction, Variable
from polyak.features.text.term import MOST_NGRAMS, Words
from polyak.features.text.vocabulary import WordTally

_WORDS = 100_000  # rarer ones add little, and a solver keeps some twenty numbers for each word and class
_MIN_ROWS = 2  # a word in one row can only memorise that row, and such words are about half of any vocabulary


class Text(TermFunction):
    def __init__(
        self,
        x: Variable,
        ngrams: Annotated[int, Meta(ge=1, le=MOST_NGRAMS)] = 1,
        *,
        max_words: Annotated[int, Meta(ge=1)] = _WORDS,
        min_rows: Annotated[int, Meta(ge=1)] = _MIN_ROWS,
    ) -> None:
        if not isinstance(x, Named):
            raise InputError(f"text() takes a column of the table, not {x.label}")
        self.x, self.ngrams, self.max_words, self.min_rows = x, ngrams, max_words, min_rows

    @classmethod
    def of(cls, name: str) -> "Text":
        """Make the call that prose gets by default."""
        call = cls(column := Named(name))
        call.arguments = (column,)
        call.label = call.name = f"text({column.label})"
        return call

    @property
    def tallied(self) -> tuple[Variable, ...]:
        return ()

    def tally(self) -> WordTally:
        return WordTally(self.x.name, self.ngrams, self.max_words)

    def terms(self, mains: Mapping[str, Any], tally: WordTally, notes: list[str]) -> list[Words]:
        if not tally.documents:
            raise InputError(f"{self.label} finds no text in {self.x.name!r}; if it holds codes, see `categorical`")
        words, frequencies = tally.commonest(self.min_rows)
        if not words:
            raise InputError(f"{self.label} has no word that recurs in enough rows: see its `min_rows`")
        return [Words(self.x.name, self.label, self.ngrams, words, frequencies, tally.documents)]
