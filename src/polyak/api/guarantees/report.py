"""The constants of a data set, each with how far it can be trusted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from polyak.bounds import Assumptions
from polyak.model.model import Model

Status = Literal["exact", "bounded", "estimated", "unknown"]
_ASSUMED = ("mu", "L", "sigma", "B", "M", "tau", "trace")


class Constant(NamedTuple):
    """`status` is exact up to rounding, bounded on the safe side, estimated at a computed optimum, or unknown."""

    value: float | None
    status: Status
    how: str  # what it is, or why it is unknown

    @classmethod
    def unknown(cls, why: str) -> "Constant":
        return cls(None, "unknown", why)


@dataclass(frozen=True, repr=False, eq=False)
class DataConstants(Mapping[str, Constant]):
    """This maps the name of each constant, such as mu, L or sigma, to its value and status."""

    table: dict[str, Constant]
    optimum: Model
    radius: float | None

    @property
    def assumptions(self) -> Assumptions:
        """These are for `polyak.bounds`. They leave out `local_mu`, which guarantees nothing."""
        known = {name: self[name].value for name in _ASSUMED}
        return Assumptions(delta0=self["delta0"].value, projected=self.radius is not None, **known)  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Constant:
        return self.table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        model, ridge = self.optimum, np.max(self.optimum.l2)
        penalty = f"l2 {'up to' if np.ndim(model.l2) else '='} {ridge:.4g}" if ridge else "no penalty"
        return f"{model.rows:,} rows, {model.loss.name} loss, {penalty}\n" + "\n".join(
            f"{name:8} {'' if value is None else format(value, '.4g'):>10}  {status:9}  {how}"
            for name, (value, status, how) in self.items()
        )
