"""The constants of a data set, each with how far it can be trusted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from polyak.bounds import Assumptions
from polyak.model.model import Model
from polyak.solvers.textbook.settings import SGD

Status = Literal["exact", "bounded", "estimated", "unknown"]
_ASSUMED = ("mu", "L", "sigma", "B", "M", "tau", "trace", "residual", "dimension", "gap0")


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
    method: SGD  # the constants hold for its coordinates, draws and radius

    @property
    def radius(self) -> float | None:
        return self.method.radius

    @property
    def assumptions(self) -> Assumptions:
        """These are for `polyak.bounds`. They leave out `local_mu`, which guarantees nothing."""
        known: dict[str, Any] = {name: self[name].value for name in ("delta0", *_ASSUMED)}
        projected = self.radius is not None
        error = "dist2" if projected and known["L"] is None else "gap"  # no theorem then bounds the gap
        return Assumptions(**known, projected=projected, quantity=f"{error}_{'avg' if self.method.average else 'last'}")

    @property
    def heading(self) -> str:
        """This line says which objective and which kind of run the constants belong to."""
        model, ridge = self.optimum, np.max(self.optimum.l2)
        parts = [f"{model.rows:,} rows", f"{model.loss.name} loss"]
        parts.append(f"l2 {'up to' if np.ndim(model.l2) else '='} {ridge:.4g}" if ridge else "no penalty")
        parts += ["whitened columns"] * self.method.precondition + ["importance sampling"] * self.method.favours_rows
        return ", ".join(parts)

    def __getitem__(self, name: str) -> Constant:
        return self.table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"{self.heading}\n" + "\n".join(
            f"{name:9} {'' if value is None else format(value, '.4g'):>10}  {status:9}  {how}"
            for name, (value, status, how) in self.items()
        )
