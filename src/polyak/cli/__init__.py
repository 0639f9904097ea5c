"""The command line. A command imports NumPy and the rest only once it runs, so help and typing errors are instant."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from polyak.cli.deferred import Deferred
from polyak.cli.output import BAD_INPUT, FAILED, INTERRUPTED, tell
from polyak.errors import InputError, MissingExtraError, PolyakError


def main() -> NoReturn:
    """Run the process's command, under the settings that only the owner of a process may change."""
    gc.set_threshold(200_000)  # importing Numba makes many objects and no garbage
    sys.meta_path.insert(0, Deferred())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes temporary files
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # not every console can show every name
    status = run(None)
    with suppress(OSError):
        sys.stderr.flush()
        sys.stdout.flush()
    if status:
        os._exit(status)  # a reader thread may still be waiting on a pipe, and would hold up a normal exit
    gc.freeze()
    sys.exit(0)


def run(arguments: Sequence[str] | None) -> int:
    """Run one command and return its exit status. With None, the arguments are those of the process."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: tell(f"warning: {message}")
            from polyak.cli.app import app

            app(arguments, prog_name="polyak")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except PolyakError as error:
        tell(f"error: {error}")
        return BAD_INPUT if isinstance(error, InputError | MissingExtraError) else FAILED
    except OSError as error:
        tell(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error.strerror or error}")
        return FAILED
    except MemoryError as error:
        tell(f"error: out of memory{f' ({error})' if str(error) else ''}")
        return FAILED
    return 0
