"""The state from which a stream goes on."""

from typing import Any


def from_version_1(content: dict[str, Any]) -> None:
    pass
