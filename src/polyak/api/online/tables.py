"""The columns of a stream of frames or dicts. Only such a stream imports this file, and with it Polars."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polyak.api.online.columns import Given, is_table, with_roles
from polyak.api.online.labels import Labels
from polyak.engine.rows import Dense, Sparse, frozen
from polyak.errors import InputError
from polyak.features.columns import Column
from polyak.features.encoding import TableEncoding
from polyak.features.growing import frames
from polyak.features.growing.dicts import DictRows
from polyak.features.growing.encoder import HELD, GrowingEncoder
from polyak.features.growing.remarks import Remarks, add_remarks, notes_on
from polyak.features.growing.targets import RowResponse, role_values
from polyak.features.roles import with_columns
from polyak.io.batch import Batch
from polyak.io.block import Block
from polyak.io.frames import to_batch
from polyak.io.reading import Reading, folded, listing


@dataclass(eq=False)
class FrameColumns:
    encoder: GrowingEncoder

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameColumns, (self.encoder,)  # without what is cached

    @property
    def width(self) -> int:
        return self.encoder.width

    @cached_property
    def dicts(self) -> DictRows:
        return DictRows(self.encoder)

    @cached_property
    def response(self) -> RowResponse | None:
        """This derives the target of one row, if the formula's left side is a call."""
        return None if (call := self.encoder.encoding.derived_target) is None else RowResponse(call, self.encoder)

    def played(self, target: Any, *others: Any) -> list[str]:
        """List the columns behind the target and the other roles, of which those that are text are names."""
        names = [name for name in others if isinstance(name, str)]
        if not isinstance(target, str):
            return names
        if self.response:
            return [*self.response.response.columns, *names]
        if target in self.encoder.encoding.schema or target in self.encoder.blueprint.parsed.columns:
            raise InputError(f"column {target!r} is the target, so it cannot also be a feature")
        return [target, *names]

    def read(self, X: Any, given: Given, labels: Labels | None = None) -> tuple[Block, frames.Parsed]:
        """The block has no columns, as levels get theirs only if the rows are learnt."""
        if not is_table(X):
            raise InputError(f"the stream has named columns, so X must be a frame, not a {type(X).__name__}")
        named = {role: name for role, name in given.items() if isinstance(name, str)}
        played = self.played(*given.values())
        learns, is_ragged = given.get("target") is not None, isinstance(X, list | tuple)
        batch = X if isinstance(X, Batch) else to_batch(X, self.reading(played, learns, is_ragged), is_ragged)
        batch, values = with_columns(batch, played, self.encoder.blueprint.names(played)), {}
        numbers, remarks = tuple[Column, ...](), Remarks()
        for role, name in named.items():
            response = self.encoder.encoding.derived_target if role == "target" else None
            batch.require(response.columns if response else [name], f"the {role}")
            own = labels if role == "target" else None
            found = role_values(batch, name, self.encoder, response, bool(own), bool(own and own.are_text))
            values[role], numbers, remarks = found.values, numbers + found.numbers, remarks + found.remarks
            if role != "target" and batch.blank is not None:  # such a row has no target, so it is not learnt
                values[role] = np.where(batch.blank, 1.0, values[role])
        parsed = frames.parse(self.encoder, batch, played, learns)
        as_features = dict(parsed.remarks)  # a column that also has a role is counted once
        remarks = parsed.remarks + tuple(pair for pair in remarks if pair[0] not in as_features)
        parsed = parsed._replace(remarks=remarks, role_numbers=numbers)
        return with_roles(Dense(frozen(np.empty((parsed.size, 0)))), given | values), parsed

    def require_target(self, X: Any, target: str) -> None:
        """Refuse a list of dicts in which none has the target's key. A file's batch may be only a run of gaps."""
        if isinstance(X, list | tuple):
            names, keys = self.played(target), dict.fromkeys(key for row in X for key in row)
            to_batch([keys]).answering(names).require(names, "the target")

    def remember(self, parsed: frames.Parsed) -> None:
        """Keep how the numbers were written in rows that have passed every check."""
        self.encoder.role_numbers |= {column.name: column for column in parsed.role_numbers}
        add_remarks(self.encoder.remarks, parsed.remarks)

    def grow(self, parsed: frames.Parsed) -> tuple[Sparse, np.ndarray]:
        return frames.grow(self.encoder, parsed)

    def encode(self, parsed: frames.Parsed) -> Sparse:
        return frames.encode(self.encoder, parsed)

    def reading(self, played: list[str], learns: bool, is_ragged: bool) -> Reading:
        """Say which columns of new rows are wanted."""
        blueprint = self.encoder.blueprint
        if learns and blueprint.looks_for_columns(is_ragged):
            wanted = set(map(folded, [*played, *blueprint.schema]))
            return Reading(drop=[name for name in blueprint.drop if folded(name) not in wanted])
        return Reading(only=[*blueprint.schema, *blueprint.waiting, *played])

    def restate(self, theta: np.ndarray) -> tuple[TableEncoding, np.ndarray]:
        origins = self.encoder.origins()
        theta = self.gather(theta)
        theta[:, 0] -= theta[:, 1 : len(origins) + 1] @ origins
        return self.encoder.settled(), theta

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Take the model's parameters from the solver's, along the last axis. Those that are held get zero."""
        order = self.encoder.order()
        gathered = values.take(np.r_[0, order + 1], axis=-1)
        gathered[..., 1:][..., order == HELD] = 0
        return gathered

    def notes(self) -> list[str]:
        blueprint = self.encoder.blueprint
        statements = {
            "Left out while their values look like row identifiers": blueprint.resting,
            "Read as prose, unless listed under `categorical` or `drop`": blueprint.prose,
            "Left out until they have a value": blueprint.waiting,
            "Ignored, as the first table lacked them; to add them, make this model the `start` of a new stream": [
                name for name in blueprint.latecomers if name not in blueprint.dot
            ],
            "Ignored, as the earlier model does not record whether it left them out; to add them, start from this one "
            "with a `formula` that names them or has a dot": blueprint.ignored,
        }
        notes = [f"{statement}: {listing(names)}." for statement, names in statements.items() if names]
        return notes + notes_on(self.encoder.remarks)
