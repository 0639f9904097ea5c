import _thread
import signal
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import polyak

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = np.arange(40) % 2


def with_index(index, form=sp.csr_array):
    matrix = form(X)
    matrix.indices[5] = index
    return matrix


@pytest.mark.parametrize(
    ("data", "y", "options", "cause"),
    [
        (X[:, 0], Y, {}, "two dimensions"),
        (X[:0], Y[:0], {}, "no rows"),
        (X, Y[1:], {}, "one value for each of the 40 rows"),
        (X, None, {}, "no target"),
        (X * 1j, Y, {}, "real numbers"),
        (X * 1e200, Y, {}, "too large"),
        (X, np.where(Y, np.nan, 1.5), {}, "y must not hold NaN"),
        (with_index(3), Y, {}, "out of range"),
        (with_index(-1), Y, {}, "out of range"),
        (with_index(40, sp.csc_array), Y, {}, "out of range"),
        (X, 0 * Y, {}, "only one class"),
        (X, Y, {"weights": Y - 0.5}, "weights must not be negative"),
        (X, Y, {"weights": 0 * Y}, "all weights are zero"),
        (pd.DataFrame(X, columns=list("abc")), None, {"target": "d"}, "'d'"),
        (X, Y, {"drop": ["a"]}, "named columns"),
        (X, Y - 1, {"loss": "poisson"}, "never negative"),
        (X, Y, {"loss": "gamma"}, "positive target"),
        (X, np.arange(40) % 3, {"loss": "logistic"}, "two classes"),
        (X, Y.astype(str), {"loss": "squared"}, "numeric target"),
        (X, Y, {"exposure": Y + 1}, "log link"),
        (X, Y, {"class_weight": {2: 1}}, "names 2"),
        (X, Y, {"l2": -1}, "not negative"),
        (X, Y, {"l1": [1, 2]}, "each of the 3 columns"),
        (X, Y, {"l2": {"x7": 1}}, "not a column"),
        (X, Y, {"lower": 1, "upper": 0}, "no value"),
        (X, Y, {"pases": 1}, "did you mean 'passes'"),
        (X, Y, {"passes": 0}, "at least 1"),
        (X, Y, {"tol": 0}, "positive"),
        (X, Y, {"method": "adam"}, "one of auto"),
        (X, Y, {"device": "cuda"}, "only kernel models"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(data, y, options, cause):
    with pytest.raises(polyak.InputError, match=cause):
        polyak.fit(data, y, **options)


@pytest.mark.parametrize("shape", [(40, 3), (60_000, 12), (50, 700)], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "squared"},
        {"l2": 0.1},
        {"l1": 0.1},
        {"passes": 1},
        {"method": "sgd", "passes": 2},
        {"loss": "hinge"},
    ],
    ids=str,
)
def test_a_value_that_is_not_finite_is_located_on_every_route(shape, value, options):
    data = RNG.normal(size=shape)
    data[37, 2] = value
    with pytest.raises(polyak.InputError, match="row 37, column 2"):
        polyak.fit(data, np.arange(len(data)) % 2, **options)


def test_ctrl_c_stops_a_long_fit():
    data, y, method = RNG.normal(size=(100_000, 3)), np.arange(100_000) % 2, polyak.SGD(step=0.1)
    polyak.fit(data, y, method=method, passes=1)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        polyak.fit(data, y, method=method, passes=10_000)
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"formula": "y ~ x | firm"}, r"in the frame's index, so call reset_index\(\)"),
        ({"formula": "y ~ x", "cluster": "firm"}, r"reset_index\(\)"),
        *(({"formula": "y ~ x", "cluster": f"a{sign}b"}, r"cluster=\['a', 'b'\].*joins") for sign in (":", "^", " + ")),
        ({"formula": "y ~ I(a %/% 5)"}, "is written //"),
    ],
)
def test_the_habits_of_other_programs_are_met_with_what_to_write(options, advice):
    table = pd.DataFrame(np.arange(40).reshape(8, 5), columns=["firm", "a", "b", "x", "y"]).set_index("firm")
    with pytest.raises(polyak.InputError, match=advice):
        polyak.fit(table, **options)
