"""How `Online` behaves from call to call."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp

import polyak
from polyak import InputError
from polyak.model.statefile import read_state, write_state

ROWS = 6000  # past the end of the pilot
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 3)) * [1, 100, 0.01] + [0, 1000, 0]
Y = (X[:, 0] + rng.logistic(size=ROWS) > 0).astype(int)
FRAME = pl.DataFrame(
    {
        "size": np.where(np.arange(ROWS) % 50 == 20, np.nan, X[:, 0]),
        "kind": rng.choice(["p", "q", "r"], ROWS),
        "user": [f"u{k}" for k in rng.integers(1 + np.arange(ROWS) // 15)],  # these outgrow the narrow solver
    }
)
WORDS = np.array(["no", "yes"])[Y]
STREAMS = {
    "matrix": ({}, X, Y),
    "diagonal": ({"method": "diagonal", "l2": 1e-3}, X, Y),
    "frame": ({"drop": "user"}, FRAME, WORDS),
    "growing": ({}, FRAME, WORDS),
    "textbook": ({"method": polyak.SGD(step=0.1)}, FRAME, Y),
}


def learnt(learner, data, y, cuts):
    for start, stop in pairwise(cuts):
        learner.update(data[start:stop], y[start:stop])
    return learner


@pytest.fixture(params=STREAMS)
def stream(request, monkeypatch):
    monkeypatch.setattr("polyak.solvers.stream.forms.MOST_PARAMETERS", 40)
    options, data, y = STREAMS[request.param]
    return lambda: polyak.Online("logistic", **options), data, y


def test_chunk_size_never_matters(stream):
    new, data, y = stream
    whole = new().update(data, y)
    parts = learnt(new(), data, y, [0, 1, 2, 3, 3, 10, 11, 700, 4097, 4500, 4501, ROWS - 1, ROWS])
    assert parts.model.names == whole.model.names
    assert parts.model.theta == pytest.approx(whole.model.theta, rel=1e-9, abs=1e-12)
    assert parts.progressive_loss == pytest.approx(whole.progressive_loss, rel=1e-12, nan_ok=True)
    assert parts.predict(data) == pytest.approx(whole.model.predict(data), abs=1e-9)


@pytest.mark.parametrize("pause", [1, 333, 5000])
def test_pickling_copying_and_saving_resume_exactly(stream, pause, tmp_path):
    new, data, y = stream
    learner = new().update(data[:pause], y[:pause])
    learner.save(tmp_path / "stream.polyak")
    twins = pickle.loads(pickle.dumps(learner)), copy.deepcopy(learner), polyak.Online.load(tmp_path / "stream.polyak")
    assert np.array_equal(polyak.load(tmp_path / "stream.polyak").theta, learner.model.theta)
    expected = learner.update(data[pause:], y[pause:]).model
    for twin in twins:
        assert np.array_equal(twin.update(data[pause:], y[pause:]).model.theta, expected.theta)
        assert np.array_equal(twin.model.stderr, expected.stderr, equal_nan=True)


@pytest.mark.parametrize("method", ["auto", "diagonal"])
def test_the_model_reflects_every_row_from_the_first(method):
    learner, before, moves = polyak.Online("logistic", method=method), 0.5, []
    for row in range(150):
        after = learner.update(X[row : row + 1], Y[row : row + 1]).model.predict(X[row : row + 1])[0]
        moves.append((after - before) * (2 * Y[row] - 1))
        before = learner.predict(X[row + 1 : row + 2])[0]
    assert np.abs(moves).min() > 1e-9
    assert np.mean(np.array(moves) > 0) > 0.9  # the end of a stage may outweigh the latest row
    assert learner.model.rows == 150


@pytest.mark.parametrize("pause", [300, 5000])
def test_a_model_is_left_alone_by_later_rows(pause):
    learner = polyak.Online("logistic").update(X[:pause], Y[:pause])
    early, untouched = pickle.loads(pickle.dumps(learner.model)), learner.model
    learner.update(X, Y)
    assert type(early) is polyak.Model
    assert np.array_equal(untouched.coef, early.coef) and np.array_equal(untouched.stderr, early.stderr)


def test_progressive_loss_is_that_of_predicting_each_row_first():
    learner, losses = polyak.Online("logistic", method="diagonal").update(X[:1], Y[:1]), [np.log(2)]
    for row in range(1, 100):
        chance = learner.predict(X[row : row + 1])[0]
        losses.append(-np.log(chance if Y[row] else 1 - chance))
        learner.update(X[row : row + 1], Y[row : row + 1])
    assert learner.progressive_loss == pytest.approx(np.mean(losses), rel=0.02)


@pytest.mark.parametrize("method", ["auto", "diagonal"])
def test_storage_may_change_mid_stream(method):
    data = np.where(np.arange(X.size).reshape(X.shape) % 4 == 0, 0, X)
    mixed = (
        polyak.Online("logistic", method=method).update(data[:100], Y[:100]).update(sp.csr_array(data[100:]), Y[100:])
    )
    dense = polyak.Online("logistic", method=method).update(data, Y)
    assert mixed.predict(sp.csr_array(data)) == pytest.approx(dense.predict(data), abs=1e-9)


def test_rows_of_zero_weight_change_nothing():
    weights = (np.arange(ROWS) % 3 > 0) * 2.0
    kept = weights > 0
    weighted = polyak.Online("logistic", drop="user").update(FRAME, Y, weights=weights).model
    plain = polyak.Online("logistic", drop="user").update(FRAME.filter(kept), Y[kept]).model
    assert weighted.theta == pytest.approx(plain.theta, rel=1e-9)


def test_a_kernel_learner_saves_and_resumes(tmp_path):
    ring = X[:1000, 0] ** 2 > 0.5
    learner = polyak.Online("logistic", kernel="rbf").update(X[:500, :1], ring[:500])
    learner.save(tmp_path / "stream.polyak")
    twins = learner, copy.deepcopy(learner), polyak.Online.load(tmp_path / "stream.polyak")
    first, *others = (twin.update(X[500:1000, :1], ring[500:]).predict(X[:1000, :1]) for twin in twins)
    assert np.mean((first > 0.5) == ring) > 0.9
    assert all(np.array_equal(first, other) for other in others)


def test_memory_does_not_grow_with_rows():
    learner, sizes = polyak.Online("logistic"), []
    for _ in range(2):
        learner.update(np.tile(X, (40, 1)), np.tile(Y, 40))
        sizes.append(len(pickle.dumps(learner)))
    assert sizes[1] < sizes[0] + 100 < 3e6


def spoilt(array, value):
    array = array.astype(float)
    array[-1] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((spoilt(X, np.nan), Y), {}, f"row {ROWS - 1}"),
        ((spoilt(X[:2], np.inf), Y[:2]), {}, "infinity"),
        ((spoilt(X, 1e200), Y), {}, "too large"),
        ((X[:, :2], Y), {}, "2 columns"),
        ((X[0], Y[:1]), {}, "two dimensions"),
        ((X, Y[:5]), {}, "one value for each"),
        ((X, spoilt(Y, 2)), {}, "label 2"),
        ((X, spoilt(Y, np.nan)), {}, "nan"),
        ((X, Y), {"weights": spoilt(Y, -1)}, "negative"),
        ((X, Y), {"exposure": Y + 1}, "log link"),
        ((FRAME, Y), {}, "began with a matrix"),
    ],
)
def test_a_failed_update_changes_nothing(arguments, options, message):
    learner = polyak.Online("logistic").update(X[:50], Y[:50])
    before = pickle.dumps(learner)
    with pytest.raises(InputError, match=message):
        learner.update(*arguments, **options)
    assert pickle.dumps(learner) == before


def test_a_failed_frame_adds_no_levels():
    learner = polyak.Online("logistic").update(FRAME[:20], WORDS[:20])
    before = pickle.dumps(learner)
    for frame, y in [
        (FRAME, np.r_[WORDS[1:], ["maybe"]]),
        (FRAME.with_columns(size=np.inf), WORDS),
        (FRAME.drop("kind"), WORDS),
    ]:
        with pytest.raises(InputError):
            learner.update(frame, y)
    assert pickle.dumps(learner) == before


def test_a_method_object_takes_the_textbook_steps_on_named_columns():
    table, y, theta = pl.DataFrame({"a": X[:50, 0] + 2, "b": X[50:100, 0] - 1}), X[100:150, 0], np.zeros(3)
    method = polyak.SGD(step=0.02, decay=0, average=False)
    by_frame, by_dict = (
        polyak.Online("squared", method=method).update(table, y),
        polyak.Online("squared", method=method),
    )
    for row, target in zip(table.to_dicts(), y, strict=True):
        x = np.array([1, *row.values()])
        theta -= 0.02 * (x @ theta - target) * x
        by_dict.update_one(row, target)
    np.testing.assert_allclose([by_frame.model.theta[0], by_dict.model.theta[0]], [theta, theta])


def test_divergence_is_an_error_and_is_undone():
    learner = polyak.Online("squared", method=polyak.SGD(step=1.0)).update(X[:1], Y[:1] + 1)
    before = learner.model.theta
    with pytest.raises(polyak.DivergenceError):
        learner.update(X, Y)
    assert np.array_equal(learner.model.theta, before) and learner.rows == 1


@pytest.mark.parametrize("pair", [(0, 1), (-1, 1), (False, True), (1, 2), ("no", "yes"), (0.5, 7)])
@pytest.mark.parametrize("first", [0, 1])
def test_two_labels_are_learnt_in_either_order(pair, first):
    codes = np.r_[first, Y[1:300]]
    learner = polyak.Online("logistic").update(X[:1], [pair[first]])
    assert learner.model.classify(X[:1]).tolist() == [pair[first]]
    learner.update(X[1:300], np.array(pair)[codes[1:]])
    stated = polyak.Online("logistic", classes=[0, 1]).update(X[:300], codes)
    assert learner.model.classes.tolist() == list(pair)
    assert learner.predict(X) == pytest.approx(stated.predict(X), abs=1e-9)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        ("softmax", {}, "needs `classes`"),
        ("logistic", {"classes": [1, 2, 3]}, "use softmax"),
        ("squared", {"classes": [0, 1]}, "loss is squared"),
        ("squared", {"l2": "auto"}, "one number"),
        ("squared", {"method": polyak.SGD()}, "give `step`"),
        ("squared", {"method": polyak.SAGA(step=0.1)}, "every row"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(loss, options, message):
    with pytest.raises(InputError, match=message):
        polyak.Online(loss, **options)


def test_prediction_needs_no_rows_but_the_exposure():
    learner = polyak.Online("poisson")
    assert learner.predict(X[:2], exposure=[1, 3]) == pytest.approx([1, 3])
    learner.update(X[:99], Y[:99], exposure=np.full(99, 2.0))
    with pytest.raises(InputError, match="pass `exposure`"):
        learner.predict(X)
    assert learner.predict(X, exposure=Y + 1) == pytest.approx(learner.model.predict(X, exposure=Y + 1))


@pytest.mark.parametrize("change", [{"solved": 1000}, {"buffer": np.zeros((2, 3))}, {"folded": -5}, {"rows": 10**6}])
def test_a_saved_solver_with_false_sizes_is_refused(change, tmp_path):
    polyak.Online("logistic").update(X[:99], Y[:99]).save(path := tmp_path / "stream.polyak")
    state = read_state(path)
    state["solver"]["core"] |= change
    write_state(path, state)
    with pytest.raises(InputError, match="damaged"):
        polyak.Online.load(path)
