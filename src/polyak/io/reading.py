"""What a caller asks of a reader: how text files are laid out, and which columns are wanted."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """How a text file or a workbook is written. None leaves a part to be found, or for `encoding` means UTF-8."""

    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None


@dataclass(frozen=True)
class Reading:
    layout: Layout = Layout()
    text: Collection[str] = ()  # columns that keep their spelling, even if it is all digits
    drop: Collection[str] = ()  # columns that are not read
    only: Collection[str] | None = None  # if given, no other column is read

    def unread(self, columns: Iterable[str]) -> set[str]:
        """The columns that are not wanted. They arrive empty, so that messages can still list them."""
        columns = set(columns)
        if self.only is not None:
            return columns - answering(self.only, columns)
        return answering(self.drop, columns)


EVERYTHING = Reading()


def answering(names: Iterable[str], columns: Collection[str]) -> set[str]:
    """The columns that have these names, and those that match an absent name but for letter case and outer spaces."""
    exact = set(names)
    absent = set(map(folded, exact.difference(columns)))
    return {column for column in columns if column in exact or (absent and folded(column) in absent)}


def folded(name: object) -> str:
    return str(name).strip().casefold()
