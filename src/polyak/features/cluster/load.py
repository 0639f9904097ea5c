"""Loading on a cluster, in one round: each worker loads as one machine would, and the client merges the surveys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import add
from typing import Any

import numpy as np
from distributed import Client

from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.features.dataset import Dataset, Findings, Roles
from polyak.features.load import checked, concluded, merged, split_roles, surveyed, until_settled
from polyak.io.block import Block
from polyak.io.cluster.partitions import on_workers
from polyak.io.cluster.rounds import on_each, one_round
from polyak.io.cluster.source import ClusterSource
from polyak.io.read import is_path

Census = tuple[list[int], Any]  # the usable rows of each partition, and their merged survey


@dataclass
class DraftedPartition:
    """Rows that need no more parsing, with levels and labels still numbered in the partition's own way."""

    survey: Any
    drafts: list[list[np.ndarray]]

    @property
    def size(self) -> int:
        return sum(len(y) for *_, y, _, _ in self.drafts)

    def __sizeof__(self) -> int:  # by which Dask decides what to move to disk
        return sum(array.nbytes for draft in self.drafts for array in draft)


def load_on_cluster(data: Any, roles: Roles, client: Client) -> Dataset:
    """Read a Dask array, a Dask frame or files, and leave the encoded rows on the workers."""
    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        raise InputError(f"`client` must be a running, synchronous distributed.Client, not {client!r}")
    return until_settled(partial(_load, data, client), checked(roles, data), data)


def _load(data: Any, client: Client, roles: Roles) -> Dataset:
    shared, vectors = split_roles(roles)
    lists, notes = on_workers(data, vectors, client)
    partitions = on_each(client, "read", partial(_draft, shared, list(vectors)), range(len(lists[0])), *lists)
    del lists  # so that each raw partition is freed as soon as it has been read
    sizes, survey = one_round(client, partitions, _census, _merge)
    found = concluded(survey, roles, lambda task: one_round(client, partitions, partial(_over_drafts, task), add))
    places = zip(partitions, accumulate(sizes, initial=0), sizes, strict=False)
    filled = zip(*((partition, first, size) for partition, first, size in places if size), strict=True)
    blocks = on_each(client, "rows", partial(_finish, found._replace(clusters=None)), *filled)
    source = ClusterSource(client, blocks, found.rows, *survey.storage(found))
    return Dataset(source, found.encoding, found.labels, found.clusters, found.dropped, notes + found.notes)


def _draft(roles: Roles, given: Sequence[str], index: int, part: Any, *vectors: Any) -> DraftedPartition:
    drafts: list[list[np.ndarray]] = []
    roles = replace(roles, **dict(zip(given, vectors, strict=True)))
    try:
        return DraftedPartition(surveyed(part, roles, lambda draft: drafts.append(list(map(frozen, draft)))), drafts)
    except InputError as error:
        if is_path(part):
            raise
        raise InputError(f"in partition {index}: {error}") from None


def _census(partition: DraftedPartition) -> Census:
    return [partition.size], partition.survey  # an answer travels as a pickle, so merging changes only a copy


def _merge(a: Census, b: Census) -> Census:
    return a[0] + b[0], merged(a[1], b[1])


def _over_drafts(task: Callable[..., Any], partition: DraftedPartition) -> Any:
    return sum(task(partition.survey, index, draft) for index, draft in enumerate(partition.drafts))


def _finish(found: Findings, partition: DraftedPartition, first: int, size: int) -> Block:
    if partition.size != size:
        raise InputError("a partition had to be read again, and its rows have changed since the fit began")
    finish = partition.survey.finisher(found)
    return Block.join([finish(index, draft) for index, draft in enumerate(partition.drafts)])._replace(first=first)
