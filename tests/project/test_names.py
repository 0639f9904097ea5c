"""A name means one thing in the whole package."""

import ast
from collections import defaultdict
from pathlib import Path

import polyak

ROOT = Path(polyak.__file__).parent


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path.relative_to(ROOT).as_posix())
    assert homes["Options"] == ["api/options.py"]
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
