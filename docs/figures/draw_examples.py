"""Run the tutorial and the worked examples on a folder of data sets, and keep their figures here."""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

here, data = Path(__file__).resolve().parent, Path(sys.argv[1]).resolve()
for page in ("tutorial.md", "examples.md"):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (here.parent / page).read_text("utf-8"), re.DOTALL))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("data").symlink_to(data)
        exec(code, {})
        for figure in Path().glob("*.png"):
            shutil.copy(figure, here)
