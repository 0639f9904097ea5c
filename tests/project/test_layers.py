"""Packages import only downwards, and no files import each other in a cycle. Imports inside functions count."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import polyak

ROOT = Path(polyak.__file__).parent
LAYERS = [
    {"errors", "atomic"},
    {"engine"},
    {"io", "bounds"},
    {"features"},
    {"objective", "kernels"},
    {"solvers"},
    {"inference"},
    {"model"},
    {"api"},
    {"estimators", "experiments"},
    {"cli"},
    {"__main__"},
]
HEIGHTS = {package: height for height, layer in enumerate(LAYERS) for package in layer}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
del FILES["__init__"]  # it only lists the public names, which it imports on first use


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [name if name.removeprefix("polyak.") in FILES else node.module for name in inner]
        else:
            continue
        yield from (name.removeprefix("polyak.") for name in names if name.startswith("polyak."))


IMPORTS = {name: set(imported_by(path)) - {name} for name, path in FILES.items()}


def test_packages_import_only_downwards():
    pairs = [(name, other, name.split(".")[0], other.split(".")[0]) for name in IMPORTS for other in IMPORTS[name]]
    assert len(pairs) > 500
    assert [(name, other) for name, other, a, b in pairs if a != b and HEIGHTS[b] >= HEIGHTS[a]] == []


def test_no_files_import_each_other_in_a_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_every_public_name_exists():
    assert all(getattr(polyak, name) is not None for name in dir(polyak))
