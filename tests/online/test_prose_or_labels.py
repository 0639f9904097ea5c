"""One rule tells prose from labels in fits and in streams, however their rows repeat."""

import numpy as np
import polars as pl
import pytest

import polyak

HEARTBEAT = "the service is alive and well"


def messages(count, words=9, seed=0):
    """The last word of each tells its class."""
    rng = np.random.default_rng(seed)
    liked = rng.random(count) < 0.5
    texts = [[f"word{k}" for k in rng.integers(200, size=words - 1)] + ["fine" if own else "awful"] for own in liked]
    return pl.DataFrame({"body": list(map(" ".join, texts)), "y": liked})


def beats(count, text=HEARTBEAT):
    return pl.DataFrame({"body": text, "y": np.arange(count) % 2 == 0})


def repeated(frame, times):
    return frame[np.repeat(np.arange(len(frame)), times)]


def feed(learner, frame, way):
    if way == "frames":
        for part in frame.iter_slices(100):
            learner.update(part, "y")
    for row in frame.iter_rows(named=True) if way == "dicts" else ():
        learner.update_one(row, "y")
    return learner


STREAMS = {
    "heartbeat first": pl.concat([beats(400), messages(400)]),
    "short heartbeat first": pl.concat([beats(400, "ping"), messages(400)]),
    "heartbeat throughout": pl.concat([beats(1200), messages(400)]).sample(fraction=1, shuffle=True, seed=0),
    "thrice": repeated(messages(400), 3),
    "long and ten times": repeated(messages(120, 80), 10),
}


@pytest.mark.parametrize("way", ["dicts", "frames"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_finds_prose_that_repeats_even_across_a_save(name, way, tmp_path):
    rows, learner = STREAMS[name], polyak.Online("logistic")
    feed(learner, rows[:300], way).save(tmp_path / "saved")
    model = feed(polyak.Online.load(tmp_path / "saved"), rows[300:], way).model
    assert model.formula == "y ~ text(body)" and "prose" in model.notes[0]
    assert np.array_equal(model.theta, feed(learner, rows[300:], way).model.theta)
    assert name.startswith("long") or model.score(messages(200, seed=1))["auc"] > 0.95


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("hash_bits", [None, 10])
def test_a_fit_finds_prose_that_repeats(name, hash_bits):
    rows = STREAMS[name].with_columns(g=pl.lit("a"))
    assert polyak.fit(rows, target="y", hash_bits=hash_bits, l2=0.1).encoding.texts


@pytest.mark.parametrize(("count", "words", "rows"), [(30, 9, 400), (60, 15, 1500), (300, 6, 3000), (1200, 5, 24_000)])
def test_labels_that_read_like_sentences_stay_a_category(count, words, rows):
    table = messages(count, words).sample(rows, with_replacement=True, seed=0)
    assert not polyak.fit(table, target="y", l2=0.1).encoding.texts
    assert not polyak.Online("logistic").update(table, "y").model.encoding.texts
    if count < 100:
        learner = feed(polyak.Online("logistic"), table, "dicts")
        assert not learner.model.encoding.texts and not learner._stream.table.encoder.watched


@pytest.mark.parametrize("way", ["dicts", "frames"])
def test_the_question_stays_open_after_a_start(way):
    start = feed(polyak.Online("logistic"), beats(300), way).model
    assert feed(polyak.Online(start=start), messages(400), way).model.formula == "y ~ text(body)"
    stated = polyak.fit(beats(300), target="y", categorical=["body"])
    assert not feed(polyak.Online(start=stated), messages(400), way).model.encoding.texts
