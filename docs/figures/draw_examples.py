"""Run the README, the tutorial and the worked examples on a folder of data sets, and keep their figures here."""

import contextlib
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from polyak.cli import run

here, data = Path(__file__).resolve().parent, Path(sys.argv[1]).resolve()
for page in ("../README.md", "tutorial.md", "examples.md"):
    text = (here.parent / page).read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("data").symlink_to(data)
        for command in re.findall(r"^polyak (.*)", text, re.MULTILINE) if "README" in page else ():
            run(shlex.split(command))
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
        for figure in Path().glob("*.png"):
            shutil.copy(figure, here)
