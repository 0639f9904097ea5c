"""A kernel's encoding. Version 1 bent no column and put no limits on predictions."""

from typing import Any


def from_version_1(content: dict[str, Any]) -> None:
    if (encoding := content["model"]["encoding"])["kind"] == "kernel":
        encoding |= {"knees": None, "limits": None}
