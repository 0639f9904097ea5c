"""One layout, drawn as plain text, for Rich, and as HTML."""

import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

from polyak.model.text import cells, printable

_LONGEST_NAME = 60  # characters; a longer name would push the numbers off a terminal
_NARROWEST = 80  # the width to which notes are wrapped, unless the table is wider


class Section(NamedTuple):
    heading: str
    rows: list[list[str]]  # a name, some numbers and a remark


class Page(NamedTuple):
    title: str
    facts: list[tuple[str, str]]
    header: list[str]
    sections: list[Section]
    notes: list[str]

    def text(self) -> str:
        return "\n".join(line for line, _ in self._styled_lines())

    def rich(self) -> Any:
        from rich.text import Text

        return Text("\n").join(Text(line, style) for line, style in self._styled_lines())

    def html(self) -> str:
        def cell(tag: str, text: str, side: str = "left", more: str = "") -> str:
            return f'<{tag} style="text-align:{side}"{more}>{escape(printable(text))}</{tag}>'

        def line(tag: str, row: list[str]) -> str:
            numbers = "".join(cell(tag, number, "right") for number in row[1:-1])
            return f"<tr>{cell(tag, row[0])}{numbers}{cell(tag, row[-1])}</tr>"

        facts = "".join(f"<tr>{cell('th', name)}{cell('td', value)}</tr>" for name, value in self.facts)
        span, body = f' colspan="{len(self.header)}"', []
        for heading, rows in self.sections:
            body += [f"<tr>{cell('th', heading, more=span)}</tr>"] if heading else []
            body += [line("td", row) for row in rows]
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{cell("h4", self.title)}<table>{facts}</table>'
            f'<table style="font-variant-numeric:tabular-nums"><thead>{line("th", self.header)}</thead>'
            f"<tbody>{''.join(body)}</tbody></table>{''.join(cell('p', note) for note in self.notes)}</div>"
        )

    def _styled_lines(self) -> Iterator[tuple[str, str]]:
        rows = [row for section in self.sections for row in section.rows]
        columns = [shortened_apart([printable(row[0]) for row in rows])]
        columns += [_aligned([row[c] for row in rows]) for c in range(1, len(self.header) - 1)]
        widths = [max(map(cells, [name, *column])) for name, column in zip(self.header, columns, strict=False)]

        def line(name: str, *rest: str) -> str:
            numbers = map(str.rjust, rest[:-1], widths[1:])
            return "  ".join([name + " " * (widths[0] - cells(name)), *numbers, rest[-1]]).rstrip()

        width, indent = max(_NARROWEST, sum(widths) + 2 * len(widths)), max(len(name) for name, _ in self.facts) + 2
        yield printable(self.title), "bold"
        for name, value in self.facts:
            yield _wrapped(value, width, name.ljust(indent), " " * indent), ""
        body = zip(*columns, (row[-1] for row in rows), strict=True)
        for heading, own in self.sections:
            yield "", ""
            if heading:
                yield printable(heading), "bold"
            yield line(*self.header), "bold"
            for _, row in zip(own, body, strict=False):
                yield line(*row), "dim" if row[-1] == "reference" else ""
        if self.notes:
            yield "", ""
        for note in self.notes:
            yield _wrapped(note, width, "- ", "  "), ""


class Printed(ABC):
    """A result that shows its page in a terminal and in a notebook."""

    @abstractmethod
    def page(self) -> Page: ...

    def __repr__(self) -> str:
        return self.page().text()

    def __rich__(self) -> Any:
        return self.page().rich()

    def _repr_html_(self) -> str:
        return self.page().html()


def _aligned(numbers: list[str]) -> list[str]:
    """Line up the decimal points, in a column that has any."""
    tails = [len(number) - (number + ".").index(".") for number in numbers]
    fixed = [tail for number, tail in zip(numbers, tails, strict=True) if "e" not in number]
    longest = max(fixed, default=0)
    return [number + " " * (longest - tail) * ("e" not in number) for number, tail in zip(numbers, tails, strict=True)]


def shortened(name: str, longest: int = _LONGEST_NAME) -> str:
    half = longest // 2
    return name if len(name) <= longest else f"{name[: half - 3]}...{name[-half:]}"


def shortened_apart(names: Sequence[str], longest: int = _LONGEST_NAME) -> list[str]:
    """Names that differ only in what would be cut out stay whole."""
    short = {name: shortened(name, longest) for name in names}
    uses = Counter(short.values())
    return [short[name] if uses[short[name]] == 1 else name for name in names]


def _wrapped(text: str, width: int, first: str, later: str) -> str:
    return textwrap.fill(printable(text), width, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
