"""Files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of `path` once the block ends without an error.

    The bytes go to a hidden neighbour, which is synced and then renamed, so a crash or a full disk leaves any earlier
    file as it was. A link is followed, and permissions are kept. A device, a pipe or an open stream such as
    /dev/stdout is written directly.
    """
    given = Path(path).expanduser()
    if given.exists() and ((descriptor := _descriptor(given)) is not None or not given.is_file()):
        with given.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as stream:
            yield stream
        return
    target = given.resolve()
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                target.open("ab").close()  # renaming would get round the file's being read-only
                with suppress(OSError):  # some file systems have no permissions
                    shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(given)) from None
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def _descriptor(path: Path) -> int | None:
    """Find the open stream that a name such as /dev/stdout stands for. Its file may be a log that must be kept."""
    if path.name.isdigit() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None
