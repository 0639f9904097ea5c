import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from polyak.api.progress import Progress
from polyak.engine import jit, numba_internals
from polyak.engine.order import shuffle

SCRIPT = """
import numpy as np
from polyak.engine.order import shuffle
order = np.arange(9)
shuffle(order, 1)
print(order)
"""


def start(**environment):
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=os.environ | environment, stdout=subprocess.PIPE)


def was_loaded():
    """Build and run a kernel as a new process would, and say whether its code came from the cache."""
    order, expected = np.arange(9), np.arange(9)
    dispatcher = jit._specialise(shuffle.__wrapped__, (order, 1))
    dispatcher(order, 1)
    shuffle(expected, 1)
    assert order.tolist() == expected.tolist()
    return bool(dispatcher.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shuffle(np.arange(9), 1)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_rival_writers_share_a_file_only_if_they_compile_for_the_same_processor(tmp_path):
    settings = ({}, {}, {"NUMBA_CPU_NAME": "generic"})
    writers = [start(NUMBA_CACHE_DIR=str(tmp_path), **setting) for setting in settings]
    (answer,) = {writer.communicate()[0] for writer in writers}
    assert sorted(answer.strip(b"[]\r\n").split()) == [b"%d" % k for k in range(9)]
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.1.nbc"))) == 2


def test_the_key_names_the_processor(monkeypatch):
    ours = jit._common_key()
    monkeypatch.setattr(jit.llvm, "get_host_cpu_name", lambda: "another")
    assert jit._common_key.__wrapped__() != ours


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.nbc", lambda stored: stored[:100]),
        ("*.nbc", lambda stored: stored[:300] + bytes(200) + stored[500:]),
        ("*.nbi", lambda stored: b"not an index"),
    ],
)
def test_a_damaged_file_is_replaced(folder, pattern, damage):
    assert [was_loaded(), was_loaded()] == [False, True]
    (file,) = folder.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    assert [was_loaded(), was_loaded()] == [False, True]


def test_kernels_run_and_are_cached_without_numbas_private_api(folder, monkeypatch):
    def absent(path, owner=None):
        raise AttributeError(path)

    assert numba_internals.without_reference_counts() and numba_internals.only_for_inlining()
    monkeypatch.setattr(numba_internals, "_private", absent)
    assert not (numba_internals.without_reference_counts() or numba_internals.only_for_inlining())
    monkeypatch.delitem(jit._OPTIONS, "_nrt")
    assert [was_loaded(), was_loaded()] == [False, True]


def test_the_progress_bar_tells_of_compiling_but_not_of_loading(folder, monkeypatch):
    stages, progress = [], Progress(True)
    monkeypatch.setattr(progress, "_draw", lambda stage, *_: stages.append(stage))
    assert not was_loaded()
    assert stages == ["compiling", "fitting"]
    assert was_loaded()
    progress.close()
    assert len(stages) == 2
