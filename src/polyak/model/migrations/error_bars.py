"""A model's error bars."""

from typing import Any


def from_version_1(content: dict[str, Any]) -> None:
    pass
