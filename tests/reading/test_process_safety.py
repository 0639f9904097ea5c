"""Forked children and redirected output."""

import os
import subprocess
import sys

import pytest

from polyak.atomic import atomic_write

FORKING = """
import os, signal, polars, polyak

def in_child():
    if not os.fork():
        signal.alarm(60)
        try:
            print(polyak.Online("squared").update({"g": ["a", "b"] * 9}, range(18)).model.rows, flush=True)
        except polyak.errors.PolyakError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

in_child()
polars.read_csv(b"a\\n1").sort("a")
in_child()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows whether Polars has started its threads")
def test_a_forked_child_works_until_polars_has_threads_and_then_says_so():
    before, after = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True).stdout.splitlines()
    assert before == "18"
    assert "spawn" in after


@pytest.mark.skipif(os.name != "posix", reason="other systems have no names for open streams")
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_writing_to_an_open_stream_adds_to_its_file(tmp_path, mode):
    with (tmp_path / "log").open(mode, buffering=0) as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"before ")
        with atomic_write(tmp_path / "stdout") as file:
            file.write(b"rows")
        log.write(b" after")
    assert (tmp_path / "log").read_text() == "before rows after"
