"""The bytes of a file or of standard input, decompressed."""

import codecs
import io
import select
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

from polyak.errors import InputError
from polyak.io.files.paths import STDIN

CHUNK_BYTES = 8 << 20  # enough to keep all of Polars' threads busy
LONGEST_LINE = 8 << 20
ZIP = b"PK\x03\x04"
_START_BYTES = 1 << 16  # enough to tell the format
_SILENCE = 0.002  # seconds, within which a program that is only copying has refilled a pipe
_LONGEST_WAIT = 0.05  # seconds for which a row may be held while others keep coming


class Content:
    """An open file. Whatever it needs in order to be read is closed with `stack`."""

    def __init__(self, name: str, raw: Any, size: int, stack: ExitStack, pipe: "_Pipe | None" = None) -> None:
        """The `pipe` behind `raw` is given if its text is wanted as it arrives."""
        self.name, self._raw, self._size, self._stack = name, raw, size, stack
        self._stream, self.start = raw, b""
        self._stream = self._decompressed()
        self._pipe = pipe if self._stream is raw else None  # an archive is written in large pieces anyway
        self.start = self._read(_START_BYTES)

    def done(self) -> float | None:
        """Return the share that has been read, unless this is a pipe."""
        return min(1.0, self._raw.tell() / self._size) if self._size else None

    def seekable(self) -> IO[bytes]:
        """Return all the bytes as a file, for the formats that keep their index at the end."""
        file = self._stream
        if not self._size or file is not self._raw:
            file = self._stack.enter_context(tempfile.TemporaryFile(prefix="polyak-"))  # noqa: SIM115
            file.write(self.start)
            shutil.copyfileobj(self._stream, file)
        file.seek(0)
        return file

    @property
    def is_packed(self) -> bool:
        return self._stream is not self._raw

    def blocks(self) -> Iterator[bytes]:
        """Yield all the bytes, as they are."""
        return chain([self.start], iter(lambda: self._stream.read(CHUNK_BYTES), b""))

    def whole_lines(self, encoding: str | None) -> Iterator[bytes]:
        """Yield the text as UTF-8, in chunks that end where a line does. Bare carriage returns become line feeds."""
        decoder = None  # most files need none, and it would copy them three times
        if encoding is not None or self.start.count(b"\r") > 2 * self.start.count(b"\n"):
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding or "utf-8")(), translate=True)
        rest = (decoder.decode(self.start).encode() if decoder else self.start).removeprefix(codecs.BOM_UTF8)
        if self._pipe and (end := rest.rfind(b"\n") + 1):
            yield rest[:end]
            rest = rest[end:]
        for size in chain([max(1, CHUNK_BYTES - len(self.start))], repeat(CHUNK_BYTES)):
            block = self._read(size)
            is_last = not block if self._pipe else len(block) < size
            block = decoder.decode(block, is_last).encode() if decoder else block
            if len(rest) - rest.rfind(b"\n") - 1 + block.find(b"\n") % (len(block) + 1) > LONGEST_LINE:
                raise InputError(f"{self.name} has a line longer than the limit of {LONGEST_LINE >> 20} MB")
            end = len(block) if is_last else block.rfind(b"\n") + 1
            if end or (is_last and rest):
                yield b"".join([rest, memoryview(block)[:end], b"\n" * (is_last and (block or rest)[-1:] != b"\n")])
                rest = b""
            if is_last:
                return
            rest += block[end:]

    def _read(self, size: int) -> bytes:
        """Read so many bytes, or from a pipe that is followed, those that come with the next one."""
        if not self._pipe:
            return self._stream.read(size)
        parts, deadline = [self._stream.read1(size)], time.monotonic() + _LONGEST_WAIT
        while parts[-1] and (size := size - len(parts[-1])) and time.monotonic() < deadline and self._pipe.has_more():
            parts.append(self._stream.read1(size))
        return b"".join(parts)

    def _decompressed(self) -> Any:
        raw, magic = self._raw, self._raw.peek(10)
        if magic.startswith(b"\x1f\x8b"):
            import gzip

            return self._stack.enter_context(gzip.open(raw))
        if magic.startswith(b"\x28\xb5\x2f\xfd"):
            import pyarrow as pa

            return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
        if magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
            import bz2

            return io.BufferedReader(_Streams(raw, bz2.BZ2Decompressor))
        if magic.startswith(b"\xfd7zXZ"):
            import lzma

            return io.BufferedReader(_Streams(raw, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)))
        return self._unzipped(self.seekable()) if magic.startswith(ZIP) else raw

    def _unzipped(self, file: IO[bytes]) -> IO[bytes]:
        """Return the one file in an archive. A workbook is an archive too, and is left as it is."""
        import zipfile

        try:
            archive = self._stack.enter_context(zipfile.ZipFile(file))
            members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX")]
            if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                file.seek(0)
                return file
            if len(members) != 1:
                raise InputError(f"{self.name} is an archive of {len(members)} files: unpack it, and pass the folder")
            return self._stack.enter_context(archive.open(members[0].filename))
        except RuntimeError as error:  # it is encrypted, or packed by a method that Python lacks
            raise InputError(f"{self.name} must be unpacked first: {error}") from None


class _Streams(io.RawIOBase):
    """All the streams of a bzip2 or xz file. Python's readers end in silence at padding, or at a later one's damage."""

    def __init__(self, packed: IO[bytes], new_decoder: Callable[[], Any]) -> None:
        self._packed, self._new_decoder, self._decoder = packed, new_decoder, new_decoder()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unpacked = b""
        while not unpacked:
            packed = b""
            if self._decoder.eof:
                pieces = chain([self._decoder.unused_data], iter(self._piece, b""))
                if not (packed := next(filter(None, (piece.lstrip(b"\0") for piece in pieces)), b"")):
                    return 0
                self._decoder = self._new_decoder()
            elif self._decoder.needs_input and not (packed := self._piece()):
                raise EOFError
            unpacked = self._decoder.decompress(packed, len(buffer))
        buffer[: len(unpacked)] = unpacked
        return len(unpacked)

    def _piece(self) -> bytes:
        return self._packed.read(io.DEFAULT_BUFFER_SIZE)


class _Pipe(io.RawIOBase):
    """Comes back to Python between the pieces of a long read, or a Ctrl-C between two would wait for the last."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto1(buffer)

    def has_more(self) -> bool:
        try:
            return bool(select.select([self._stream], [], [], _SILENCE)[0])
        except (OSError, ValueError):  # Windows cannot tell of a pipe, nor anything of a stream in memory
            return False


@contextmanager
def opened(path: str, prompt: bool = False) -> Iterator[Content]:
    """Open a file or standard input. Failures to read it, now or inside the block, are reported under its name."""
    name = "standard input" if path == STDIN else path
    with ExitStack() as stack:
        try:
            raw: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(Path(path).open("rb"))
            pipe = None if (size := size_of(path)) else _Pipe(raw)
            yield Content(name, io.BufferedReader(pipe) if pipe else raw, size, stack, pipe if prompt else None)
        except EOFError:
            raise InputError(f"{name} is truncated: the archive ends before its data does") from None
        except UnicodeError as error:
            tried = "UTF-8 text" if getattr(error, "encoding", "") == "utf-8" else "text in that encoding"
            remedy = "name its `encoding`, such as 'cp1252' or 'utf-16', or if it is no text save it as CSV or Parquet"
            raise InputError(f"{name} is not {tried}: {remedy}") from None
        except Exception as error:
            archive_fault = type(error).__name__ in ("LZMAError", "BadZipFile")  # from modules imported on demand
            if not archive_fault and not isinstance(error, OSError | zlib.error):
                raise
            reason = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
            raise InputError(f"cannot read {name}: {reason}") from None


def size_of(path: str) -> int:
    """Return the size of an ordinary file, and 0 for anything else."""
    return Path(path).stat().st_size if path != STDIN and Path(path).is_file() else 0
