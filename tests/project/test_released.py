"""Files that a release wrote still open whole."""

import subprocess
import sys


def test_the_samples_of_format_version_1_open_whole(data):
    released = data.parent / "released"
    command = [sys.executable, released / "samples.py", "check", released / "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == "14 files open whole", done.stderr
