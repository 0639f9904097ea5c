"""How a model reads and encodes its columns."""

from typing import Any


def from_version_1(content: dict[str, Any]) -> None:
    pass
