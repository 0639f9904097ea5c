import numpy as np
import pytest
from support.examples import table, target

import polyak
from polyak.engine.losses import Logistic
from polyak.solvers.monitor import Monitor

X = table(3000)[0]
Y = target(Logistic(), X)


def interrupted(monkeypatch, records, **options):
    """Stop a fit as Ctrl-C would, once it has made this many records."""
    record = Monitor.record

    def fail(monitor, *args):
        record(monitor, *args)
        if monitor.keeper and len(monitor.history) >= records:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Monitor, "record", fail)
        patch.setattr("polyak.api.checkpoint._WORK_PER_WRITE", 0)
        polyak.fit(X, Y, l2=1e-4, **options)


@pytest.mark.parametrize("method", ["saga", polyak.SGD()], ids=["saga", "sgd"])
@pytest.mark.parametrize("records", [7, 10])
def test_a_textbook_method_resumes_exactly(tmp_path, monkeypatch, method, records):
    options = {"method": method, "passes": 8, "checkpoint": tmp_path / "run"}
    whole = polyak.fit(X, Y, l2=1e-4, **options)
    interrupted(monkeypatch, records, **options)
    seconds = polyak.model.statefile.read_state(options["checkpoint"])["history"][:, 1]
    resumed = polyak.fit(X, Y, l2=1e-4, **options)
    assert resumed.theta.tolist() == whole.theta.tolist()
    assert resumed.history.objective.tolist() == whole.history.objective.tolist()
    assert resumed.history.seconds[: len(seconds)].tolist() == seconds.tolist()  # those passes were not made again
    assert not options["checkpoint"].exists()


def test_the_default_method_resumes_and_refuses_another_fits_file(tmp_path, monkeypatch):
    path = tmp_path / "run"
    interrupted(monkeypatch, 3, checkpoint=path)
    saved = path.read_bytes()
    with pytest.raises(polyak.InputError, match="not a checkpoint of a fit with these data"):
        polyak.fit(2 * X, Y, l2=1e-4, checkpoint=path)
    assert path.read_bytes() == saved
    resumed = polyak.fit(X, Y, l2=1e-4, checkpoint=path)
    assert (np.diff(resumed.history.objective) <= 1e-15).all()  # it never went back to the start
    assert resumed.objective == pytest.approx(polyak.fit(X, Y, l2=1e-4).objective, rel=1e-6)
