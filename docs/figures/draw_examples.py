"""Run docs/examples.md on a folder of data sets, and keep its figures here."""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

here, data = Path(__file__).resolve().parent, Path(sys.argv[1]).resolve()
code = "\n".join(re.findall(r"```python\n(.*?)```", (here.parent / "examples.md").read_text("utf-8"), re.DOTALL))
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    Path("data").symlink_to(data)
    exec(code, {})
    for figure in Path().glob("*.png"):
        shutil.copy(figure, here)
