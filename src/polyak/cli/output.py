"""Results for programs and for people. Text that came from the data is never more than text."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from polyak.model.text import printable

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130  # exit statuses
# A sign before a number, a word or other signs, as in -3, +ve or +/-, can run nothing.
_FORMULA = re.compile(r"(?![-+](?:\d+\.?\d*|[A-Za-z]+|[-+/]*)\Z)\s*[-+=@]")


def spreadsheet_text(text: str) -> str:
    """Make a cell that no spreadsheet takes for a formula."""
    return ("'" if _FORMULA.match(text) else "") + printable(text)


def for_spreadsheets(frame: Any) -> Any:
    """Make the names and the text of a Polars frame safe to write as CSV."""
    return with_text(frame, spreadsheet_text)


def with_text(frame: Any, change: Callable[[str], str]) -> Any:
    """Change the names and the text of a Polars frame."""
    import polars as pl

    texts = (values.cast(pl.String) for values in frame if values.dtype in (pl.String, pl.Categorical, pl.Enum))
    changed = (own.replace({text: change(text) for text in own.drop_nulls().unique()}) for own in texts)
    return frame.with_columns(*changed).rename(change)


def show(text: object) -> None:
    """Print a result on standard output. Flushing lets a closed pipe be noticed while the command still runs."""
    if hasattr(text, "__rich__") and sys.stdout.isatty():
        from rich.console import Console

        Console().print(text)
    else:
        print(text, flush=True)


def tell(message: str) -> None:
    """Print anything that is not a result on standard error."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def show_json(record: dict[str, Any]) -> None:
    show(json.dumps(_plain(record), allow_nan=False))


def show_table(rows: Iterable[Sequence[Any]]) -> None:
    """Print aligned columns: the first to the left, the rest to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    first, *rest = (max(map(len, column)) for column in zip(*cells, strict=True))
    show("\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]).rstrip() for row in cells))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
