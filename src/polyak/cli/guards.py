"""What is settled before any slow work: where results may go, and how many threads may run."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from polyak.errors import InputError

_POOLS = ("POLARS_MAX_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")


def prepare_to_read(threads: int | None) -> None:
    """Libraries size their pools when they are imported, so a command that reads data calls this first."""
    if threads is not None:
        os.environ.update(dict.fromkeys(_POOLS, str(threads)))
    if hasattr(signal, "siginterrupt"):
        # Importing Polars makes system calls restart after Ctrl-C, which a wait on a silent pipe would then ignore.
        import_module("polars")
        signal.siginterrupt(signal.SIGINT, True)


def check_outputs(inputs: Iterable[str | Path], **outputs: Path | None) -> None:
    """Refuse a destination that cannot be written, or that is an input or another output under any name."""
    claimed: dict[str, str] = {}
    for option, given in outputs.items():
        if given is None:
            continue
        path = given.expanduser()
        if (rival := claimed.setdefault(os.path.realpath(path), option)) != option:
            raise InputError(f"--{rival} and --{option} are the same file, {given}")
        try:
            if path.is_file() and any(os.path.samestat(path.stat(), other) for other in _identities(inputs)):
                raise InputError(f"--{option} {given} is one of the inputs, and would be overwritten")
            if path.is_file() or path.is_dir():
                path.open("ab").close()
            if path.is_file() or not path.exists():
                tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
        except OSError as error:
            raise InputError(f"--{option} {given} cannot be written: {error.strerror}") from None


def _identities(inputs: Iterable[str | Path]) -> list[os.stat_result]:
    from polyak.io.files.paths import STDIN, expand

    found = []
    for name in inputs:
        with suppress(OSError, InputError):  # the reader will say so, unless the file is on a cluster
            found += [
                os.fstat(sys.stdin.fileno()) if file == STDIN else Path(file).stat() for file in expand([name])[0]
            ]
    return found
