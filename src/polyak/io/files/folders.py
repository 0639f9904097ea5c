"""The columns that a partitioned table keeps in the names of its folders, such as sales/year=2024/."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from polyak.io.batch import Batch
from polyak.io.reading import folded

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def with_folder_columns(batch: Batch, path: str, text: Collection[str]) -> Batch:
    """A column of the file's own comes before a folder of that name. Those named in `text` are not made numbers."""
    pairs = [folder.partition("=") for folder in Path(path).parent.parts if "=" in folder[1:]]
    if not pairs:
        return batch
    own, words = set(map(folded, batch.frame.columns)), set(map(folded, text))
    found = {unquote(key): unquote(value) for key, _, value in pairs if folded(unquote(key)) not in own}
    columns = {name: _literal(value, folded(name) in words) for name, value in found.items()}
    return replace(batch, frame=batch.frame.with_columns(**columns), from_folders=tuple(found))


def _literal(value: str, is_text: bool) -> pl.Expr:
    number = None if is_text else pl.Series([value]).cast(pl.Float64, strict=False).item()
    return pl.lit(number) if number is not None else pl.lit(None if value == _NO_VALUE else value, pl.String)
