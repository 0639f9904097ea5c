"""Imports point down the layers only."""

import ast
from pathlib import Path

import polyak

ROOT = Path(polyak.__file__).parent
LAYERS = [{"errors", "atomic"}, {"engine"}, {"data", "bounds"}, {"methods"}, {"model", "fitting", "kernels"}]
FACES = len(LAYERS)


def height(part):
    return next((k for k, layer in enumerate(LAYERS) if part in layer), FACES)


def test_no_module_imports_from_a_higher_layer():
    upward = []
    for path in ROOT.rglob("*.py"):
        own = height(path.relative_to(ROOT).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            module = (getattr(node, "module", None) or "").split(".")
            if module[0] == "polyak" and len(module) > 1 and height(module[1]) > own:
                upward.append((path.name, node.module))
    assert upward == []


def test_every_public_name_exists():
    assert all(getattr(polyak, name) is not None for name in dir(polyak))
