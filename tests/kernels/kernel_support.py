"""Small problems, and an independent solver for them."""

import numpy as np
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge


def surface(x):
    return np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2]


def make(size, loss="squared", seed=0, width=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, width))
    signal = surface(x)
    if loss == "poisson":
        return x, rng.poisson(np.exp(np.tanh(signal))).astype(float)
    y = signal + 0.3 * rng.normal(size=size)
    cuts = {"logistic": [0], "hinge": [0], "softmax": [-0.7, 0, 0.7]}.get(loss)
    return x, np.digitize(y, cuts) if cuts else y


def root_of(gram):
    """Features whose inner products are this matrix."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > 1e-10 * values[-1]
    return vectors[:, kept] * np.sqrt(values[kept])


def reference(features, y, loss, l2, weights=None):
    """The least objective on these features, and its predictions, from scikit-learn."""
    v = np.ones(len(y)) if weights is None else weights
    exact = {"tol": 1e-10, "max_iter": 500}
    if loss == "squared":
        peer = Ridge(l2 * v.sum()).fit(features, y, v)
        mean = peer.predict(features)
        losses = (mean - y) ** 2 / 2
    elif loss == "poisson":
        peer = PoissonRegressor(alpha=l2, solver="newton-cholesky", **exact).fit(features, y, v)
        mean = peer.predict(features)
        losses = y * np.log(np.maximum(y, 1) / mean) - y + mean
    else:
        peer = LogisticRegression(C=1 / (l2 * v.sum()), solver="newton-cg", **exact).fit(features, y, v)
        mean = peer.predict_proba(features)
        losses = -np.log(mean[np.arange(len(y)), y])
        mean = mean[:, 1] if loss == "logistic" else mean
    return np.average(losses, weights=v) + l2 * np.sum(peer.coef_**2) / 2, mean
