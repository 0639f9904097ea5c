"""One pass of `method="sgd"` on raw dense columns, against one averaged epoch of scikit-learn on standardised ones.

polyak's time includes whitening the columns and choosing its step, and it must end nearer to the optimum.
"""

from functools import partial

import numpy as np
import problems
from clock import timed
from contest import Outcome, Row
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

import polyak


def any_claim():
    X, counts, _ = problems.claims()
    return X, np.minimum(counts, 1).astype(int)


SETS = {"flights": problems.flights, "wishart": problems.wishart, "claims": any_claim, "fashion": problems.fashion}


def outcomes(wanted):
    for name in filter(wanted, SETS):
        X, y = SETS[name]()
        Z, l2 = scale(X), 1 / len(y)
        call = partial(polyak.fit, X, y, l2=l2, method="sgd", passes=1)
        peer = SGDClassifier("log_loss", alpha=l2, average=True, max_iter=1, tol=None, random_state=0)
        model, theirs = call(), timed(partial(peer.fit, Z, y))[0]
        if log_loss(y, model.predict(X)) > log_loss(y, peer.predict_proba(Z)):
            raise AssertionError(f"polyak ended further from the optimum than scikit-learn on {name}")
        yield Outcome(name, timed(call)[0], "SGDClassifier", theirs)


ROWS = [Row('`method="sgd", passes=1`, dense', 2, outcomes)]
