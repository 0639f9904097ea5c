"""The contents of a file from an earlier release, restated in today's format. Plain data goes in and comes out."""

from typing import Any

from polyak.model.migrations import columns, error_bars, kernel, learner


def from_version_1(content: dict[str, Any]) -> None:
    """Each step changes its own part of the content in place."""
    if "model" in content:
        for step in (learner, error_bars, columns, kernel):
            step.from_version_1(content)
