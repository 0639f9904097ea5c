"""A sparse matrix or a LIBSVM file costs what its entries do, and its empty columns change no answer."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression

import polyak
from polyak.io.files.libsvm import LARGEST_INDEX
from polyak.model.statefile import read_state, write_state


def scattered(width, seed=0):
    """Return 60 columns, the same among `width` that are otherwise empty, their places, and a target."""
    rng = np.random.default_rng(seed)
    small, places = sp.random_array((200, 60), density=0.2, rng=rng, format="csr"), rng.choice(width - 1, 59, False)
    places = np.r_[places, width - 1].astype(np.int32)  # so the rows' entries are out of order
    wide = sp.csr_array((small.data, places[small.indices], small.indptr), (200, width))
    return small, wide, places, (small @ rng.normal(size=60) + rng.logistic(size=200) > 0).astype(int)


def test_a_file_at_the_limit_on_indices_takes_little_memory_from_fit_to_summary(tmp_path):
    small, wide, places, y = scattered(LARGEST_INDEX)
    dump_svmlight_file(wide, y, str(file := tmp_path / "rows.svm"), zero_based=False)

    def everything():
        polyak.fit(file, l2=0.01, tol=1e-12).save(tmp_path / "model")
        model = polyak.load(tmp_path / "model")
        return model.predict(file), model.predict(wide), model.predict_one(wide[[0]]), str(model.summary())

    everything()  # so that the compiler's memory is not counted
    tracemalloc.start()
    from_file, from_matrix, first, summary = everything()
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 30e6 and (tmp_path / "model").stat().st_size < 50_000
    expected = LogisticRegression(C=1 / (200 * 0.01), tol=1e-12).fit(small, y).predict_proba(small)[:, 1]
    np.testing.assert_allclose([from_file, from_matrix], [expected, expected], atol=1e-5)
    assert first == pytest.approx(from_file[0]) and all(f"x{j} " in summary for j in places)


def test_coefficients_options_and_new_rows_keep_the_numbering_of_the_input():
    small, wide, places, y = scattered(150_000)
    ridges, empty = np.linspace(0.01, 0.1, 150_000), int(np.setdiff1d(np.arange(100), places)[0])
    model = polyak.fit(wide, y, l2=ridges, exempt=[int(places[3]), f"x{places[4]}", empty])
    plain = polyak.fit(small, y, l2=ridges[places], exempt=[3, 4])
    np.testing.assert_allclose(model.coef[places], plain.coef, atol=1e-4)
    assert np.count_nonzero(model.coef) == 60 and len(model.names) == len(model.stderr) == 150_000
    new = wide + scattered(150_000, seed=1)[1]
    np.testing.assert_allclose(model.margins(new), new @ model.coef + model.intercept, atol=1e-12)
    np.testing.assert_allclose(polyak.fit(wide, y, l2=model.l2, start=model.theta).coef, model.coef, atol=1e-4)
    assert polyak.fit(wide, y, l2=0.1, lower={empty: 1.0}).coef[empty] == 1
    wide.data[0] = np.nan
    for call in (lambda: model.predict(wide), lambda: polyak.fit(wide, y)):
        with pytest.raises(polyak.InputError, match=f"column {wide.indices[0]}"):
            call()


def test_a_start_keeps_the_columns_that_new_rows_lack():
    (_, wide, places, y), (_, later, _, later_y) = scattered(150_000), scattered(150_000, seed=1)
    model, only_old = polyak.fit(wide, y, l2=0.01), places[:-1]
    method = polyak.SGD(0.1, average=False)
    again = polyak.fit(later, later_y, l2=1e-12, start=model, method=method, passes=1, inference=None)
    np.testing.assert_allclose(again.coef[only_old], model.coef[only_old])
    np.testing.assert_allclose(polyak.Online(start=model).model.predict(wide), model.predict(wide))


@pytest.mark.parametrize("damage", [np.flip, lambda columns: columns + 1, lambda columns: 1.0 * columns])
def test_a_file_with_impossible_columns_is_refused(damage, tmp_path):
    _, wide, _, y = scattered(150_000)
    polyak.fit(wide, y, l2=0.01).save(file := tmp_path / "model")
    state = read_state(file)
    state["model"]["encoding"]["columns"] = damage(state["model"]["encoding"]["columns"])
    write_state(file, state)
    with pytest.raises(polyak.InputError, match="out of order or out of range"):
        polyak.load(file)


@pytest.mark.parametrize("width", [100, 150_000])
def test_a_row_with_a_column_that_the_fit_never_saw_gets_no_interval(width, tmp_path):
    rng = np.random.default_rng(0)
    rows = "".join(f"{rng.normal()} 1:{rng.normal()} {width}:{rng.normal()}\n" for _ in range(200))
    (tmp_path / "fit.svm").write_text(rows)
    (tmp_path / "new.svm").write_text(f"0 1:1\n0 1:1 7:1\n0 1:1 7:0 {width + 1}:0\n0\n0 {width + 1}:1\n")
    bounds = polyak.fit(tmp_path / "fit.svm", l2=0).predict_interval(tmp_path / "new.svm")
    assert np.isnan(bounds).T.tolist() == [[False, True, False, False, True]] * 2
