"""Learning from a stream that never ends."""

from polyak.fitting.online.learner import Online

__all__ = ["Online"]
