"""Every example in the manual runs, each page in a folder and a namespace of its own."""

import re
import shlex
from pathlib import Path

import pytest

from polyak.cli import run

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch, request):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    monkeypatch.chdir(tmp_path)
    if '"data/' in text:
        (tmp_path / "data").symlink_to(request.getfixturevalue("data"))
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith("polyak "):
                assert run(shlex.split(line, comments=True)[1:]) == 0, line
