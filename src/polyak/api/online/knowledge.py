"""What a model knows, as a quadratic that stands for its rows, and how that changes with its terms and classes."""

import math

import numpy as np

from polyak.api.start import on_all_rows
from polyak.errors import InputError
from polyak.model.fitted import Fitted
from polyak.objective.centring import Centring
from polyak.solvers.stream.solver import Knowledge, remembered


def knowledge_of(model: Fitted, l2: float) -> Knowledge:
    """Return what the model knows, for a stream with this ridge. With no curvature, it is zero."""
    theta, width = on_all_rows(model).copy(), model.encoding.width
    # A model that had a half-life stands for only the rows that it remembered.
    rows = math.ceil(remembered(model.rows, _rate(model)))
    weight = float(model.details.get("total_weight") or model.rows) * rows / model.rows
    centre = np.zeros(width) if model.centre is None else np.array(model.centre, float)
    if model.curvature is None:
        fills = [number.fill for number in getattr(model.encoding, "numbers", ()) if model.has_intercept]
        shown = len(fills) - len(getattr(model.encoding, "hidden", ()))
        centre[: max(shown, 0)] = fills[:shown]
        return Knowledge(Centring(centre).centred(theta), centre, np.zeros(theta.shape), rows, weight)
    curvature = np.array(model.curvature, float)
    is_sound = curvature.shape in ((theta.size,) * 2, theta.shape) and centre.shape == (width,)
    if not (is_sound and np.isfinite(curvature).all() and np.isfinite(centre).all()):
        raise InputError("the curvature that `start` holds is damaged, or has overflowed: fit it again")
    meat = _meat(model, curvature, centre) if curvature.shape == (theta.size,) * 2 and not l2 else None
    curvature = curvature.reshape(theta.shape * 2) if curvature.shape == (theta.size,) * 2 else curvature
    _add_penalty(curvature, model, weight, l2)
    return Knowledge(Centring(centre).centred(theta), centre, curvature, rows, weight, meat, 2 * model.objective)


def unfaded(known: Knowledge, model: Fitted, rate: float) -> Knowledge:
    """A solver fades the rows that it inherits, so give back what the model's own half-life has already taken."""
    earlier = _rate(model)
    if not (rate and earlier):
        return known
    memory = remembered(model.rows, earlier)
    # Under a longer half-life, fewer rows leave as much as the model remembers.
    rows = model.rows if rate >= earlier else min(math.ceil(-math.log1p(-rate * memory) / rate), model.rows)
    squares = remembered(model.rows, 2 * max(rate, earlier)) / remembered(model.rows, 2 * earlier)
    meat = None if known.meat is None else known.meat * (squares * rows / remembered(rows, 2 * rate))
    curvature, weight = known.curvature * (rows / memory), known.weight * rows / known.rows
    return known._replace(curvature=curvature, rows=rows, weight=weight, meat=meat)


def _rate(model: Fitted) -> float:
    return math.log(2) / model.details.get("half_life", math.inf)


def _add_penalty(curvature: np.ndarray, model: Fitted, weight: float, l2: float) -> None:
    """Whatever quadratic penalty the model had beyond the stream's ridge goes on as curvature."""
    ridge = np.array(np.broadcast_to(model.l2, model.encoding.width))
    for label, span, precision, means in model.encoding.priors:
        own, strength = slice(span.start + 1, span.stop + 1), model.shrinkage.get(label, {}).get("strength", 0.0)
        if precision is None:  # the levels of re()
            ridge[span] = np.maximum(ridge[span], strength)
        elif curvature.ndim == 2:
            curvature[:, own] += weight * strength * precision.diagonal()
        else:  # a curve's mean is held at zero as firmly as the intercept is known
            pin = curvature[-1, 0, -1, 0] * means.T @ means
            np.einsum("kpkq->kpq", curvature)[:, own, own] += weight * strength * precision + pin
    diagonal_of(curvature)[:, 1:] += weight * np.maximum(ridge - l2, 0)


def _meat(model: Fitted, curvature: np.ndarray, centre: np.ndarray) -> np.ndarray | None:
    """Return the variance of the quadratic's gradient, if the model's error bars give it.

    The quadratic pulls with curvature·(θ − estimate), so this is right even where the curvature is only from a sample.
    """
    bars, is_clustered = model.errors, bool(model.likelihood and model.likelihood.clustered)
    is_plain = not (np.any(model.l2) or model.encoding.priors or model.absorbed or model.encoding.gaps)
    if bars is None or bars.causes.any() or len(bars.root) != len(curvature) or is_clustered or not is_plain:
        return None
    root = Centring(centre).centred(bars.root.T.reshape(-1, *model.theta.shape)).reshape(-1, len(curvature)) @ curvature
    return (root.T @ root).reshape(model.theta.shape * 2)


def with_only(known: Knowledge, kept: np.ndarray, model: Fitted) -> Knowledge:
    """Hold the other columns at zero. Those that are kept move to the minimum of the quadratic that is left."""
    theta, curvature, is_kept = known.theta.copy(), known.curvature, np.zeros(known.theta.shape[1], bool)
    is_kept[0] = is_kept[kept + 1] = True
    if (lost := theta * ~is_kept).any() and curvature.ndim > 2:
        moves = np.flatnonzero(is_kept & theta.any(axis=0) & theta.any(axis=1, keepdims=True))
        hessian = curvature.reshape(theta.size, -1)[moves]
        scale = 1 / np.sqrt(np.maximum(hessian[:, moves].diagonal(), 1e-300))
        pull = scale * (hessian @ lost.ravel())
        theta.flat[moves] += scale * np.linalg.lstsq(hessian[:, moves] * scale * scale[:, None], pull)[0]
    elif lost.any() and model.has_intercept and curvature[:, 0].all():
        for category in model.encoding.categories:  # a level's curvature over the intercept's is its share of the rows
            own = slice(category.start + 1, category.stop + 1)
            theta[:, 0] += np.vecdot(lost[:, own], curvature[:, own]) / curvature[:, 0]
    curvature = curvature[:, is_kept][..., is_kept] if curvature.ndim > 2 else curvature[:, is_kept]
    meat = None if known.meat is None else known.meat[:, is_kept][..., is_kept]
    return known._replace(theta=theta[:, is_kept], centre=known.centre[kept], curvature=curvature, meat=meat)


def padded(known: Knowledge, classes: int, width: int) -> Knowledge:
    """Add new columns, of which nothing is known, and new classes, each less likely than one of the earlier rows."""
    count, more = len(known.theta), [(0, classes - len(known.theta)), (0, width - len(known.centre))]
    theta = np.pad(known.theta, more)
    theta[count:] = theta[:count].mean(axis=0)
    theta[count:, 0] -= np.log(known.rows)
    curvature = np.pad(known.curvature, more * (known.curvature.ndim // 2))
    meat = known.meat if theta.shape == known.theta.shape else None
    return known._replace(theta=theta, centre=np.pad(known.centre, more[1:]), curvature=curvature, meat=meat)


def diagonal_of(curvature: np.ndarray) -> np.ndarray:
    """Return a view that can be written to."""
    return np.einsum("kpkp->kp", curvature) if curvature.ndim > 2 else curvature
