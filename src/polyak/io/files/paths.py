"""Which files a name stands for, and their bytes."""

import glob
import io
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from polyak.errors import InputError

STDIN = "-"
CHUNK_BYTES = 8 << 20
LONGEST_LINE = 8 << 20

_FORMATS = {".csv", ".tsv", ".tab", ".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".svm", ".libsvm"}
_ARCHIVES = {".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip"}


def expand(names: Iterable[Any]) -> list[str]:
    """The files behind paths, patterns and folders. Each pattern and folder gives its files in sorted order."""
    files = []
    for name in map(os.fspath, names):
        if name == STDIN:
            files.append(name)
            continue
        if "://" in name:
            raise InputError(f"{name} is not a local file: download it, or pass a lazy Polars frame that scans it")
        path = Path(name).expanduser()
        found = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        if not found:
            raise InputError(f"no file matches {name}" if glob.has_magic(name) else f"there is no file {name}")
        inside = (file for match in found for file in (_within(Path(match)) if Path(match).is_dir() else [match]))
        files += dict.fromkeys(inside)
    return files


class Content:
    """The decompressed bytes of an open file."""

    def __init__(self, name: str, raw: IO[bytes], stream: IO[bytes], size: int) -> None:
        self.name, self.stream = name, stream
        self.is_plain_file = size > 0 and stream is raw
        self._raw, self._size = raw, size
        self.start = stream.read(1 << 16)  # enough to tell the format

    def done(self) -> float | None:
        return min(1.0, self._raw.tell() / self._size) if self._size else None

    def whole_lines(self) -> Iterator[bytes]:
        """All the bytes, in chunks that end where a line does."""
        start = self.start.removeprefix(b"\xef\xbb\xbf")
        if b"\n" not in start and b"\r" in start.rstrip() and b"\0" not in start:
            raise InputError(f"{self.name} ends lines with a bare carriage return: save it with Unix or Windows ends")
        while (body := self.stream.read(max(1, CHUNK_BYTES - len(start)))) or start:
            end = self.stream.readline(LONGEST_LINE)
            if len(end) == LONGEST_LINE:
                raise InputError(f"{self.name} has a line longer than the limit of {LONGEST_LINE >> 20} MB")
            yield b"".join([start, body, end])
            start = b""


@contextmanager
def opened(path: str) -> Iterator[Content]:
    """Open a file or standard input. Failures to read it, now or inside the block, are reported under its name."""
    name = "standard input" if path == STDIN else path
    with ExitStack() as stack:
        try:
            raw: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(Path(path).open("rb"))
            size = Path(path).stat().st_size if path != STDIN and Path(path).is_file() else 0
            yield Content(name, raw, _decompressed(raw, name, stack), size)
        except EOFError:
            raise InputError(f"{name} is truncated: the archive ends before its data does") from None
        except UnicodeDecodeError:
            raise InputError(f"{name} is not UTF-8 text: save it with that encoding") from None
        except Exception as error:
            archive_fault = type(error).__name__ in ("LZMAError", "BadZipFile")  # from modules imported on demand
            if not archive_fault and not isinstance(error, OSError | zlib.error):
                raise
            reason = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
            raise InputError(f"cannot read {name}: {reason}") from None


def _decompressed(raw: Any, name: str, stack: ExitStack) -> Any:
    magic = raw.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        import gzip

        return stack.enter_context(gzip.open(raw))
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
    if magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
        import bz2

        return stack.enter_context(bz2.open(raw))
    if magic.startswith(b"\xfd7zXZ"):
        import lzma

        return stack.enter_context(lzma.open(raw))
    if magic.startswith(b"PK\x03\x04"):
        import zipfile

        archive = stack.enter_context(zipfile.ZipFile(raw))
        members = [m for m in archive.namelist() if not m.endswith("/") and not m.startswith("__MACOSX")]
        if len(members) != 1:
            raise InputError(f"{name} is a workbook or an archive of {len(members)} files: save the table as CSV")
        return stack.enter_context(archive.open(members[0]))
    return raw


def _within(folder: Path) -> list[str]:
    """Data files at any depth, without hidden ones and markers such as _SUCCESS."""
    files = [
        str(path)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        and (path.with_suffix("") if path.suffix.lower() in _ARCHIVES else path).suffix.lower() in _FORMATS
    ]
    if not files:
        raise InputError(f"the folder {folder} has no file ending in {', '.join(sorted(_FORMATS))}")
    return files
