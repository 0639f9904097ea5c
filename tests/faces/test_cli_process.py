"""What only a real process shows: imports, pipes and signals."""

import json
import os
import signal
import subprocess
import sys

import pytest

import polyak

ROWS = b"".join(b"%d,%.1f\n" % (k % 17, k % 17 + k % 5 / 10) for k in range(100))
POLYAK = [sys.executable, "-m", "polyak"]
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)


def inspected(line, stdin=b""):
    """The command's output, and after it the modules that were imported and the size of Polars' pool."""
    script = (
        f"import json, sys; from polyak.cli import run; assert run({line.split()}) == 0; "
        "print(json.dumps([[*sys.modules], 'polars' in sys.modules and sys.modules['polars'].thread_pool_size()]))"
    )
    *output, last = subprocess.check_output([sys.executable, "-c", script], input=stdin).splitlines()
    modules, threads = json.loads(last)
    return output, set(modules), threads


def test_help_imports_nothing_heavy():
    heavy = {"numpy", "numba", "polars", "rich", "safetensors"}
    assert not inspected("fit --help")[1] & heavy


def test_a_fit_from_standard_input_imports_only_what_it_needs():
    output, modules, threads = inspected("fit - --target y --threads 1 --json", b"x,y\n" + ROWS)
    assert json.loads(output[0])["coef"] == pytest.approx([1], abs=0.01)
    assert threads == 1
    unwanted = "pandas sklearn matplotlib dask pyarrow rich scipy.stats scipy.optimize polyak.kernels polyak.bounds"
    assert not modules & set(unwanted.split())


@pytest.fixture
def predicting(tmp_path):
    (table := tmp_path / "t.csv").write_bytes(b"x,y\n" + ROWS * 500)
    polyak.fit(table, target="y").save(tmp_path / "m")
    return [*POLYAK, "predict", tmp_path / "m", table]


def test_a_closed_pipe_is_quiet(predicting):
    with subprocess.Popen([*predicting, predicting[-1]], **PIPES) as process:
        assert process.stdout.readline() == b"prediction\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.skipif(os.name == "nt", reason="signals differ")
def test_ctrl_c_exits_with_130_even_while_waiting_for_input(predicting, tmp_path):
    def heed():  # a test runner in the background passes on an order to ignore the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*predicting[:-1], "-", "-o", tmp_path / "out.csv"], preexec_fn=heed, **PIPES) as process:
        process.stdin.write(b"x,y\n" + ROWS * 2000)  # more than a pipe holds, so it returns once reading has begun
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
        assert process.stderr.read() == b""
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m", "t.csv"]
