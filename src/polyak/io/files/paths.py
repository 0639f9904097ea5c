"""Which files a name stands for. A folder means what it means to Spark, Hive and Dask."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from polyak.errors import InputError, formula_hint
from polyak.io.reading import listing

STDIN = "-"

# Markers, locks, unfinished work, and what Windows keeps about a folder.
_HIDDEN = re.compile(r"\.|_(?!.*=)|~\$|.*(\._COPYING_|_\$folder\$)$|(?i:desktop\.ini|thumbs\.db)$")
_DOCUMENT = re.compile(r"(?i)readme|licen[cs]e|notice|changelog")
_LEFTOVER = re.compile(r"(?i)(~|\.(bak|crc|md5|sha\d+))$")  # backups and checksums
_PACKING = r"(\.(gz|zstd?|bz2|xz|zip))?"
# A file is surely data if it is named as engines name their parts, or has a table's extension or none.
_DATA = re.compile(
    r"(?i)(part[-.]\d.*|[^.]*|.*\.(part|csv|tsv|tab|jsonl|ndjson|parquet|parq|pq|arrows?|feather|ipc|(lib)?svm))"
    + _PACKING
)
# logrotate puts a count or a date after the name of a log, and the date may have a time.
_ROTATED = re.compile(r"(?i)(?P<log>.*?\.[a-z]+)(\.(?P<age>\d{1,5})|[-._](?P<date>\d{4}[-._T\d]*\d))" + _PACKING)


def expand(names: Iterable[Any]) -> tuple[list[str], list[str]]:
    """List the files and Delta tables behind paths, patterns and folders, with notes on those passed over."""
    return find_files(names)[:2]


def find_files(names: Iterable[Any]) -> tuple[list[str], list[str], list[str]]:
    """Do what `expand` does, and also return those of the notes whose files may hold data."""
    files, notes, omissions = [], [], []
    for name in map(os.fspath, names):
        if not name:
            raise InputError("the name of a file is empty")
        if "://" in name:
            raise InputError(f"{name} is not a local file: download it, or pass a lazy Polars frame that scans it")
        path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for a file called ~draft)
        try:
            if name == STDIN or (path.exists() and not path.is_dir()):
                files.append(name if name == STDIN else str(path))
                continue
            found, unlike, skipped, repeats = _sorted_out(path)
        except OSError as error:
            raise InputError(f"cannot read {error.filename!s:.300}: {error.strerror}") from None
        if not found and (skipped or path.exists()):
            raise InputError(f"{name} has no data files" + f", only {listing(skipped)}" * bool(skipped))
        if not found:
            problem = "no file matches" if glob.has_magic(name) else "there is no file"
            raise InputError(f"{problem} {name}{formula_hint(name)}")
        files += found
        if unlike:
            omissions.append(f"Skipped in {name} as another kind of file than those read: {listing(unlike)}.")
            notes.append(omissions[-1])
        for reason, passed in ("not data", skipped), ("other names for files that are read", repeats):
            notes += [f"Skipped in {name} as {reason}: {listing(passed)}."] * bool(passed)
    return files, notes, omissions


def _sorted_out(pattern: Path) -> tuple[list[str], list[str], list[str], list[str]]:
    """Return the data files of a folder or pattern in order, and name what may be data, what is not, and repeats."""
    found: list[Path] = []
    seen: list[Path] = []
    candidates: set[Path] = set()
    checked: set[Path] = set()
    spelt_out = [part for part in pattern.parts if _HIDDEN.match(part)]
    matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    for match in matches:
        hidden = filter(_HIDDEN.match, match.parts)
        if not all(part in spelt_out or any(fnmatch(part, given) for given in spelt_out) for part in hidden):
            seen.append(match)
            continue
        for folder in set(match.absolute().parents) - checked:
            _refuse_managed(folder)
            checked.add(folder)
        inside = list(_walk(match, {match.resolve()})) if match.is_dir() else [(match, True)]
        visible = [path for path, wanted in inside if wanted and (path.is_dir() or path.stat().st_size)]
        possible = [path for path in visible if not _DOCUMENT.fullmatch(path.stem)]
        possible = [path for path in possible if path == match or not _LEFTOVER.search(path.name)]
        candidates.update(possible)
        found += list(filter(_is_data, possible)) or possible
        seen += [path for path, _ in inside]
    # A link such as `latest` repeats rows, unless a folder named like year=2024 gives them another value.
    distinct = {(path.resolve(), *(part for part in path.parts if "=" in part)): path for path in reversed(found)}
    files = [str(path) for path in sorted(distinct.values(), key=_place)]
    passed = candidates.difference(found), set(seen) - candidates, set(found).difference(distinct.values())
    return files, _names(passed[0]), _names(passed[1]), _names(passed[2])


def _names(paths: set[Path]) -> list[str]:
    return sorted({path.name for path in paths}, key=lambda name: (bool(_HIDDEN.match(name)), name))


def _is_data(path: Path) -> bool:
    rotated = _ROTATED.fullmatch(path.name)
    return bool(_DATA.fullmatch(path.name) or (rotated and _DATA.fullmatch(rotated["log"]))) or path.is_dir()


def _place(path: Path) -> tuple[Path, float, str]:
    """A log comes after its older parts. Dask means part.2 to come before part.10, though it pads neither."""
    if rotated := _ROTATED.fullmatch(path.name):
        return path.parent / rotated["log"], -int(rotated["age"] or 0), rotated["date"] or ""
    return path.parent / re.sub(r"(?<=^part\.)\d+", lambda number: number[0].zfill(12), path.name), 1, ""


def _walk(folder: Path, above: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Yield every file at any depth, with whether it may be data. A Delta table counts as one file."""
    if _is_delta(folder):
        yield folder, True
        return
    _refuse_managed(folder)
    for path in sorted(folder.iterdir()):
        if _HIDDEN.match(path.name):
            yield path, False
        elif path.is_dir() and path.resolve() not in above:
            yield from _walk(path, above | {path.resolve()})
        else:
            yield path, not path.is_dir()  # a link back to a folder above would never end


def _refuse_managed(folder: Path) -> None:
    """These tables keep the files of deleted rows, and only their logs say which count."""
    if _is_delta(folder):
        raise InputError(f"only the log of the Delta table {folder} says which rows count: pass that folder itself")
    for kind, sign in ("an Iceberg", "metadata/*.metadata.json"), ("a Hudi", ".hoodie/hoodie.properties"):
        if any(folder.glob(sign)):
            raise InputError(
                f"{folder} is {kind} table, which cannot be read as files: pass a lazy frame that scans it"
            )


def _is_delta(folder: Path) -> bool:
    return (folder / "_delta_log").is_dir()
