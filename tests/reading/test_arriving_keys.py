"""Rows of word counts, nearly each of which brings new keys."""

import numpy as np
import pytest

import polyak
from polyak.features.growing.dicts import DictRows
from polyak.features.growing.encoder import GrowingEncoder


@pytest.mark.parametrize("intercept", [True, False])
def test_new_numbers_are_learnt_alike_without_renewing_the_terms(intercept, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [
        {"shop": "abcdef"[k // 10], "note": f"the goods of day {k} came in good order", "x": rng.normal()}
        | {f"{'wW'[j % 2]}{j // 2}": [True, 2, 0.5][j % 3] for j in rng.integers(80, size=3).tolist()}
        for k in range(60)
    ]
    y, renewals, add_terms = rng.normal(size=60).tolist(), [], GrowingEncoder.add_terms
    monkeypatch.setattr(GrowingEncoder, "add_terms", lambda self: renewals.append(1) or add_terms(self))

    def learnt():
        learner = polyak.Online("squared", l2=0.1, intercept=intercept)
        for row, target in zip(rows, y, strict=True):
            with pytest.raises(polyak.InputError):
                learner.update_one({"stray": 1, "x": 1e99}, target)
            learner.update_one(row, target)
        return learner

    short = learnt()
    assert len(renewals) < 5
    monkeypatch.setattr(DictRows, "_take_plain_numbers", lambda *_: None)
    long = learnt()
    assert short.model.encoding == long.model.encoding and "stray" not in short.model.names
    np.testing.assert_allclose(short.model.coef, long.model.coef)
    np.testing.assert_allclose([*map(short.predict_one, rows)], [*map(long.predict_one, rows)])
