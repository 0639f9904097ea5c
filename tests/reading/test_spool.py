"""Data beyond the memory budget, replayed from the cache."""

import errno
import gc
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from data_support import assert_same, read, table, whole

from polyak.errors import InputError, PolyakError
from polyak.features import matrix_survey, tallies
from polyak.io import batch, spool
from polyak.io.block import Block
from polyak.io.spool import CachedSource

needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 20_000)
    monkeypatch.setattr(spool, "_STRETCH", 500)
    monkeypatch.setattr(spool, "_BUFFER", 40_000)
    monkeypatch.setattr(batch, "BATCH_CELLS", 4000)
    monkeypatch.setattr(matrix_survey, "_PIECE_VALUES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop": ["share"], "weights": "count"},
        {"drop": ["city", "shift"], "offset": "price"},
        {"interactions": [("price", "city"), ("city", "shift"), ("share", "shift")]},
        {"hash_bits": 1},
    ],
)
def test_the_cache_holds_the_rows_of_the_frame(options):
    frame = table(5000).with_columns(shift=table(5000, seed=1)["y"]).sort("y", "city", "share", descending=True)
    dataset = read(iter([frame]), **options)
    assert isinstance(dataset.source, CachedSource)
    assert_same(dataset, read(frame, **options))
    blocks = list(dataset.source.blocks())
    assert len(blocks) > 5
    assert [block.first for block in blocks] == np.cumsum([0] + [block.size for block in blocks[:-1]]).tolist()
    assert dataset.source.stored == whole(dataset).rows.stored


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_a_stream_of_matrices(storage):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 5)) * (rng.random((2000, 5)) < 0.5)
    y, weights = np.repeat(["c", "b", "a", "b"], 500), rng.integers(0, 3, 2000)
    pairs = ((storage(X[k : k + 50]), y[k : k + 50]) for k in range(0, 2000, 50))
    roles = {"weights": weights, "cluster": np.arange(2000) % 7}
    dataset, expected = read(pairs, None, **roles), read(storage(X), y, **roles)
    assert isinstance(dataset.source, CachedSource)
    assert_same(dataset, expected)
    np.testing.assert_array_equal(dataset.clusters, expected.clusters)


def test_matrices_of_different_widths_are_refused():
    with pytest.raises(InputError, match="match the first"):
        read([(np.eye(2), [0, 1]), (np.eye(3), [0, 1, 0])], None)


def test_an_identifier_is_abandoned_before_the_end(monkeypatch):
    monkeypatch.setattr(tallies, "_ENOUGH_IDENTIFIERS", 1000)
    monkeypatch.setattr(tallies, "MOST_LEVELS", 2000)
    frame = table(5000)
    assert_same(read(iter([frame.with_columns(key="k" + pl.int_range(5000).cast(pl.String))])), read(frame))


def test_shuffling_mixes_sorted_rows():
    size = 20_000
    source = read(iter([{"x": np.arange(size), "y": np.arange(size) >= size // 2}])).source
    # A change may rely on `first` to know a row, so it must see rows where they lie in the source.
    source = source.map(lambda block: block._replace(offsets=block.first + np.arange(block.size, dtype=float)))
    blocks = list(source.shuffled(np.random.default_rng(0)))
    assert [block.first for block in blocks] == np.cumsum([0] + [block.size for block in blocks[:-1]]).tolist()
    mixed = Block.join(blocks)
    order = mixed.rows.matrix[:, 0]
    np.testing.assert_array_equal(np.sort(order), np.arange(size))
    np.testing.assert_array_equal(mixed.offsets, order)
    np.testing.assert_array_equal(mixed.y, order >= size // 2)
    assert abs(mixed.y.reshape(-1, 500).mean(axis=1) - 0.5).max() < 0.1
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03
    for seed in (0, 1):
        again = Block.join(list(source.shuffled(np.random.default_rng(seed))))
        assert np.array_equal(again.offsets, order) == (seed == 0)


def open_files(folder):
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            targets.append(str(link.readlink()))
    return [target for target in targets if target.startswith(str(folder))]


@needs_proc
def test_the_file_has_no_name_and_goes_on_closing(tmp_path):
    source = read(iter([table(5000)])).source
    assert open_files(tmp_path)
    assert not list(tmp_path.iterdir())
    source.map(lambda block: block).close()
    assert not open_files(tmp_path)
    with pytest.raises(PolyakError, match="closed"):
        next(source.blocks())


@needs_proc
def test_the_file_goes_on_an_error(tmp_path):
    gc.collect()
    with pytest.raises(InputError, match="row 5000") as held:
        read(iter([table(5000), table(1).with_columns(price=np.inf)]))
    assert held.traceback
    assert not open_files(tmp_path)


@needs_proc
def test_a_pass_hands_its_pages_back(monkeypatch, tmp_path):
    monkeypatch.setattr(matrix_survey, "_PIECE_VALUES", 100_000)
    monkeypatch.setattr(spool, "_RESIDENT", 4 << 20)
    source = read(((np.ones((10_000, 10)), np.ones(10_000)) for _ in range(50)), None).source

    def resident_kilobytes():
        mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path))[2]
        return int(mapping.partition("Rss:")[2].split()[0])

    sizes = [resident_kilobytes() for block in source.blocks() if block.rows.matrix.all()]
    assert len(sizes) == 50
    assert 0 < max(sizes) < 12_000  # of 44,000


def test_a_full_disk_is_explained(monkeypatch):
    def full(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(PolyakError, match=r"No space left.*TMPDIR"):
        read(iter([table(5000)]))
