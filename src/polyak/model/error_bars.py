"""The sampling error of a model's parameters, as it is kept and saved."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from polyak.errors import InputError

KINDS = ("robust", "hc0", "classical", "random_scaling", "none")


@dataclass(kw_only=True, repr=False, eq=False)
class ErrorBars:
    kind: str
    stderr: np.ndarray | None = None  # shaped like theta; NaN where there is no valid interval
    notes: list[str] = field(default_factory=list)  # why some or all are missing

    def to_state(self) -> dict[str, Any]:
        """JSON values and NumPy arrays only."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @classmethod
    def from_state(cls, state: Any) -> "ErrorBars":
        if not isinstance(state, dict) or state.keys() != {entry.name for entry in fields(cls)}:
            raise InputError("the saved error bars lack some fields, or have unknown ones")
        if state["kind"] not in KINDS:
            raise InputError("the saved error bars are of an unknown kind")
        return cls(**state)
