"""What a caller asks of a reader: how text files are laid out, and which columns are wanted."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from polyak.errors import InputError


@dataclass(frozen=True)
class Layout:
    """How a text file or a workbook is written. None leaves a part to be found, or for `encoding` means UTF-8."""

    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None
    # A fit on files with no header records these two, since the places of the columns are then all that names them.
    width: int | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        if self.separator == r"\t":  # a tab is hard to type in a shell
            object.__setattr__(self, "separator", "\t")
        mark = self.separator
        if mark is not None and not (
            isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in '"\r\n'
        ):
            raise InputError(f"`separator` must be one ASCII character, such as ';' or '\\t', not {mark!r}")
        if self.header not in (None, True, False):
            raise InputError(f"`header` must be True or False, not {self.header!r}")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"`encoding` must name a text encoding, such as 'cp1252', not {self.encoding!r}") from None

    def filled_from(self, other: "Layout") -> "Layout":
        return replace(other, **{part: value for part, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class Reading:
    """The columns that a caller wants, and what it knows of the files."""

    layout: Layout = Layout()  # as the user states it
    text: Collection[str] = ()  # columns that keep their spelling, even if it is all digits
    drop: Collection[str] = ()  # columns that are not read
    only: Collection[str] | None = None  # if given, no other column is read
    named: Collection[str] = ()  # any other columns that the caller expects
    fitted: Layout = Layout()  # that of the files on which the model was fitted
    levels: Mapping[str, Collection[str]] = field(default_factory=dict)  # of the model's categories
    prompt: bool = False  # whether rows are answered as they come, so a batch ends at a silence or a faulty row

    @property
    def names(self) -> set[str]:
        """The caller has named these columns in some way."""
        return {*self.text, *self.drop, *(self.only or ()), *self.named}

    def expected(self, columns: Collection[str]) -> set[str]:
        return answering(self.names, columns)

    def unread(self, columns: Collection[str]) -> set[str]:
        """Return those of these columns that are not wanted. They arrive empty, so messages can still list them."""
        return answering(self.drop, columns) if self.only is None else set(columns) - answering(self.only, columns)


EVERYTHING = Reading()


def answering(names: Iterable[str], columns: Collection[str]) -> set[str]:
    """Return the columns of these names, and those that match an absent one but for case and outer spaces."""
    exact = set(names)
    absent = set(map(folded, exact.difference(columns)))
    return {column for column in columns if column in exact or (absent and folded(column) in absent)}


def rival_spellings(names: Collection[str]) -> set[str]:
    """Return the names that match another but for case and outer spaces."""
    counts = Counter(map(folded, names))
    return {name for name in names if counts[folded(name)] > 1} if len(counts) < len(names) else set()


def folded(name: object) -> str:
    return str(name).strip().casefold()


def listing(names: Iterable[str], most: int = 5) -> str:
    quoted = [f"{name!r:.60}" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")
