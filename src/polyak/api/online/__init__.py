"""Learning from a stream that never ends."""

from polyak.api.online.learner import Online

__all__ = ["Online"]
