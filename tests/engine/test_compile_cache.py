import os
import subprocess
import sys

SCRIPT = """
import numpy as np
from polyak.engine.order import shuffle
order = np.arange(9)
shuffle(order, 1)
print(order)
"""


def start(**environment):
    return subprocess.Popen([sys.executable, "-c", SCRIPT], env=os.environ | environment, stdout=subprocess.PIPE)


def test_the_cache_survives_rival_writers_and_damage(tmp_path):
    writers = [start(NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    (answer,) = {writer.communicate()[0] for writer in writers}
    assert sorted(answer.strip(b"[]\r\n").split()) == [b"%d" % k for k in range(9)]
    (code,), (index,) = tmp_path.rglob("*.nbc"), tmp_path.rglob("*.nbi")
    for file, damage in ((code, code.read_bytes()[:100]), (index, b"not an index")):
        file.write_bytes(damage)
        assert start(NUMBA_CACHE_DIR=str(tmp_path)).communicate()[0] == answer
