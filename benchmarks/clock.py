"""Timing and peak memory, measured the same way for everyone."""

import ctypes
import re
import time
from pathlib import Path


def timed(call, patience=1.5, most=5):
    """The least of several wall times, and the last result. Repeats stop after `patience` seconds in all."""
    times = []
    while len(times) < most and (not times or sum(times) + min(times) < patience):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return min(times), result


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
