"""Loading on a cluster, in one round: the workers draft their partitions, and the client merges what they learnt."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

from distributed import Client, Future

from polyak.errors import InputError
from polyak.features.cluster.matrices import draft_chunk, draft_libsvm
from polyak.features.dataset import Dataset, Roles
from polyak.features.load import reading_for, split_roles, until_settled, with_lists
from polyak.io.arrays import MatrixBatch
from polyak.io.block import Block
from polyak.io.cluster.partitions import partitions
from polyak.io.cluster.rounds import on_each, one_round
from polyak.io.cluster.source import ClusterSource
from polyak.io.read import is_frame, is_path, read_batches

Census = tuple[list[int], Any]  # the usable rows of each partition, and their merged outline if any has one


def load_on_cluster(data: Any, roles: Roles, client: Client) -> Dataset:
    """Read a Dask array, a Dask frame or files once, and leave the encoded rows on the workers."""
    if not isinstance(client, Client) or client.asynchronous or client.status != "running":
        raise InputError(f"`client` must be a running, synchronous distributed.Client, not {client!r}")
    return until_settled(partial(_load, data, client), with_lists(roles), data)


def _load(data: Any, client: Client, roles: Roles) -> Dataset:
    drafts, (sizes, outline) = _survey(data, roles, client)
    if outline is None:
        raise InputError("the data has no rows, or none with a positive weight")
    dataset, stored, finish = outline.conclude()

    places = zip(drafts, accumulate(sizes, initial=0), sizes, strict=False)
    filled = zip(*((draft, first, size) for draft, first, size in places if size), strict=True)
    blocks = on_each(client, "rows", partial(_place, finish), *filled)
    return replace(dataset, source=ClusterSource(client, blocks, sum(sizes), stored, dataset.source.resident.rows))


def _survey(data: Any, roles: Roles, client: Client) -> tuple[list[Future], Census]:
    shared, vectors = split_roles(roles)
    lists = partitions(data, vectors, client)
    draft = partial(_draft, shared, list(vectors))
    drafts = on_each(client, "read", draft, range(len(lists[0])), *lists)
    del lists  # so that each raw partition is freed as soon as it has been read
    return drafts, one_round(client, drafts, _census, _merge)


def _draft(roles: Roles, given: Sequence[str], index: int, part: Any, *vectors: Any) -> Any:
    roles = replace(roles, **dict(zip(given, vectors, strict=True)))
    try:
        return _draft_batches(part, roles) if is_path(part) or is_frame(part) else draft_chunk(part, roles)
    except InputError as error:
        if is_path(part):
            raise
        raise InputError(f"in partition {index}: {error}") from None


def _draft_batches(part: Any, roles: Roles) -> Any:
    with closing(read_batches(part, reading_for(roles))) as stream:
        if (first := next(stream, None)) is None:
            return None
        if isinstance(first, MatrixBatch):
            return draft_libsvm(chain([first], stream), roles)
        from polyak.features.cluster.tables import TableDraft  # which imports Polars

        return TableDraft(chain([first], stream), roles)


def _census(draft: Any) -> Census:
    return ([0], None) if draft is None else ([draft.size], draft.outline)


def _merge(a: Census, b: Census) -> Census:
    if a[1] is None or b[1] is None:
        return a[0] + b[0], a[1] or b[1]
    if type(a[1]) is not type(b[1]):
        raise InputError("some files are LIBSVM and some are tables, and the two do not mix")
    return a[0] + b[0], a[1].merge(b[1])


def _place(finish: Callable[[Any], Block], draft: Any, first: int, size: int) -> Block:
    if draft is None or draft.size != size:
        raise InputError("a partition had to be read again, and its rows have changed since the fit began")
    return finish(draft)._replace(first=first)
