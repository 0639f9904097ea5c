"""Timing and peak memory, measured the same way for everyone."""

import ctypes
import re
import subprocess
import sys
import time
from pathlib import Path

# A child's peak memory starts from its parent's, so the parent must be small.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
try:
    subprocess.run([sys.executable, *sys.argv[2:]], stdout=subprocess.DEVNULL, check=True, timeout=float(sys.argv[1]))
except subprocess.TimeoutExpired:
    began = -float("inf")
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def timed(call, patience=1.5, most=5):
    """The least of several wall times, and the last result. Repeats stop after `patience` seconds in all."""
    times = []
    while len(times) < most and (not times or sum(times) + min(times) < patience):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return min(times), result


def process(*arguments, repeats=3, limit=120):
    """The least wall time of a whole Python process, which is infinite past the limit, and its peak megabytes."""
    runs = []
    while len(runs) < repeats and sum(seconds for seconds, _ in runs) < 10:
        output = subprocess.check_output([sys.executable, "-c", LAUNCHER, *map(str, (limit, *arguments))])
        runs.append(tuple(map(float, output.split())))
    return min(runs)


class PeakMemory:
    """Megabytes above the level at entry. It is NaN where the system does not tell, as outside Linux."""

    def __enter__(self):
        if Path("/proc/self/clear_refs").exists():
            getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)  # or freed memory would be reused unseen
            Path("/proc/self/clear_refs").write_text("5")
        self.before = _status("VmRSS")
        return self

    def __exit__(self, *_):
        self.megabytes = _status("VmHWM") - self.before


def _status(field):
    status = Path("/proc/self/status")
    return int(re.search(rf"{field}:\s*(\d+)", status.read_text())[1]) / 1024 if status.exists() else float("nan")


def duration(seconds):
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 1
        else f"{seconds:.3g} s"
    )
