"""Saving and loading."""

import copy
import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import polyak
from polyak import InputError
from polyak.atomic import atomic_write
from polyak.model.statefile import read_state, write_state

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
NOISY = X[:, 0] + rng.normal(size=200)
TABLE = pl.DataFrame({"a": np.where(X[:, 2] > 1.5, np.nan, X[:, 0]), "shop": rng.choice(["é", "$b", "c"], 200)})
FITS = {
    "matrix": (X, NOISY, {}),
    "table": (TABLE, np.where(NOISY > 0, "yes", "no"), {"interactions": [("a", "shop")]}),
    "booleans": (X, NOISY > 0, {"l2": [0.1, 0.2, 0.3]}),
    "huber": (X, NOISY, {"loss": polyak.Huber(0.7)}),
    "softmax": (X, np.digitize(NOISY, [-1, 1]), {"loss": "softmax"}),
    "kernel": (X, NOISY, {"kernel": "rbf"}),
}


@pytest.fixture
def saved(tmp_path):
    polyak.fit(X, NOISY > 0, threads=1).save(tmp_path / "model.polyak")
    return tmp_path / "model.polyak"


@pytest.mark.parametrize("name", FITS)
def test_a_model_survives_saving_pickling_and_copying(name, tmp_path):
    data, y, options = FITS[name]
    model = polyak.fit(data, y, threads=1, **options)
    expected = model.predict(data)
    model.save(tmp_path / "model.polyak")
    for twin in (polyak.load(tmp_path / "model.polyak"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert np.array_equal(twin.predict(data), expected)
        assert str(twin.summary()) == str(model.summary())
        assert twin.score(data, y) == model.score(data, y)
        assert (twin.loss, twin.history.tobytes()) == (model.loss, model.history.tobytes())


def test_format_version_1_stays_readable():
    """The sample is a logistic fit of `late` on a number with gaps and a category. The figures are statsmodels'."""
    model = polyak.load(Path(__file__).with_name("version-1.polyak"))
    assert model.names == ["delay", "delay=(missing)", "origin=JFK", "origin=LGA"]
    assert model.classes.tolist() == ["no", "yes"]
    rows = pl.DataFrame({"origin": ["EWR", "LGA", "JFK"], "delay": [0.0, 20.0, None]})
    assert model.predict(rows) == pytest.approx([0.23612, 0.69482, 0.66756], abs=1e-4)
    assert model.stderr == pytest.approx([0.011918, 0.348763, 0.278656, 0.298725], rel=1e-3)


def test_any_plain_state_comes_back(tmp_path):
    arrays = {"a/b": np.arange(6.0).reshape(2, 3).T, "a": {"b": np.array([True])}, "none": np.empty((0, 2), np.uint32)}
    odd = {"$array": "a", "$$": [None, np.float32(0.5), (1, "x")], "far": -np.inf, "nan": np.nan, "": 2**100}
    write_state(tmp_path / "state", state := arrays | odd | {"text": np.array(["é", ""]), "one": np.array(3.0)})
    back = read_state(tmp_path / "state")
    np.testing.assert_equal(back, state)
    assert back["a/b"].flags.writeable and back["none"].dtype == np.uint32
    with pytest.raises(InputError, match="unfinished run"):
        polyak.load(tmp_path / "state")
    with pytest.raises(InputError, match="run/step cannot be saved"):
        write_state(tmp_path / "state", {"run": {"step": print}})


def test_the_file_is_plain_safetensors_and_json(saved):
    tensors = safetensors.numpy.load_file(saved)
    state = json.loads(tensors["state"].tobytes(), parse_constant=pytest.fail)
    assert np.array_equal(tensors[state["model"]["theta"]["$array"]], polyak.load(saved).theta)


def test_truncation_and_changed_bytes_are_noticed(saved):
    content = saved.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    for place in range(0, len(content), 37):
        changed = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        for spoilt, message in ((content[:place], "truncated|empty|not a"), (changed, "checksum" * (place >= start))):
            saved.write_bytes(spoilt)
            with pytest.raises(InputError, match=message or None):
                polyak.load(saved)


def test_foreign_newer_and_absent_files(saved):
    tensors = safetensors.numpy.load_file(saved)
    for content, message in [
        (pickle.dumps(X), "not a polyak file"),
        (safetensors.numpy.save({"w": X}), "not a polyak file"),
        (safetensors.numpy.save(tensors, {"format": "polyak", "version": "3"}), "version 3.*upgrade"),
    ]:
        saved.write_bytes(content)
        with pytest.raises(InputError, match=message):
            polyak.load(saved)
    for path in (saved.parent, saved.parent / "absent"):
        with pytest.raises(InputError, match="cannot read"):
            polyak.load(path)


@pytest.mark.parametrize(
    "change",
    [
        {"theta": np.zeros((1, 2))},
        {"theta": np.zeros((1, 4), np.int8)},
        {"theta": np.full((1, 4), np.nan)},
        {"encoding": {"kind": "matrix", "width": 10**6}},
        {"encoding": {"kind": "kernel"}},
        {"loss": {"name": "softmax", "classes": 50}},
        {"loss": {"name": "system"}},
        {"classes": np.arange(3)},
        {"references": np.array([3])},
        {"l2": np.ones(7)},
        {"rows": "many"},
        {"errors": {}},
        {"unknown": 1},
    ],
)
def test_fields_that_disagree_are_refused_whatever_the_checksum(saved, change):
    write_state(saved, {"model": read_state(saved)["model"] | change})
    with pytest.raises(InputError, match="damaged"):
        polyak.load(saved)


def test_a_users_own_loss_is_refused_by_name(saved):
    class Mine(polyak.Loss):
        name = "squared"

    model = polyak.load(saved)
    model.loss = Mine()
    with pytest.raises(InputError, match="Mine is your own code"):
        model.save(saved)


def test_a_full_disk_leaves_the_previous_file_whole(saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, model = saved.read_bytes(), polyak.fit(X, NOISY, threads=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.polyak'"):
        model.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(os.name == "nt", reason="links and modes differ")
def test_replacing_a_file_keeps_its_links_and_privacy(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
        assert real.read_bytes() == b""
    assert (real.read_bytes(), real.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o600, True)
