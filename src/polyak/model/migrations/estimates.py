"""A model's coefficients, and the account of its fit."""

from typing import Any


def from_version_1(content: dict[str, Any]) -> None:
    pass
