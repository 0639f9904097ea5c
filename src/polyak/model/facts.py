"""What a summary says about the fit as a whole."""

from contextlib import suppress
from dataclasses import asdict

import numpy as np

from polyak.errors import InputError
from polyak.model.fitted import Fitted
from polyak.model.likelihood import akaike, has_deviance, log_likelihood
from polyak.model.page import shortened
from polyak.model.text import total_text

_LONGEST_FORMULA = 400  # characters, or about six lines
_TITLES = {"squared": "Least squares", "hinge": "Hinge-loss classifier", "squared_hinge": "Squared-hinge classifier"}


def title(model: Fitted) -> str:
    loss, target = model.loss, model.roles.get("target")
    text = _TITLES.get(loss.name, f"{loss.name[0].upper()}{loss.name[1:]} regression")
    settings = [f"{name} {value:g}" for name, value in asdict(loss).items() if name in ("level", "delta", "power")]
    text += f" ({', '.join(settings)})" if settings else ""
    text += f" for {target}" if target else ""
    if model.classes is not None and len(model.theta) == 1:
        text += f": {model.classes[1]} against {model.classes[0]}"
    return text


def facts(model: Fitted) -> list[tuple[str, str]]:
    rows = f"{model.rows:,}" + (f" used, {model.dropped:,} dropped for want of a target" if model.dropped else "")
    roles = [(role.title(), model.roles[role] or "given") for role in ("offset", "exposure") if role in model.roles]
    state = "converged" if model.converged else f"not converged ({model.reason})"
    passes = f"{round(model.passes, 2):,g} pass{'' if model.passes == 1 else 'es'}"
    return [
        *[("Formula", shortened(model.formula or "", _LONGEST_FORMULA))] * bool(model.formula),
        ("Rows", rows),
        *roles,
        *[("Weights", model.weighting)] * bool(model.weighting),
        ("Penalty", _penalty(model)),
        _quality(model),
        *_likelihood(model),
        ("Fit", f"{state}; {passes}; {model.method}"),
        ("Gap", _gap(model)),
        ("Error bars", model.errors.description if model.errors else f"none: {model.why_no_errors}"),
    ]


def _penalty(model: Fitted) -> str:
    l2 = np.array(model.l2)
    for term in model.encoding.term_spans() if model.shrinkage and l2.ndim else ():
        l2[term.span.start : term.span.stop] *= term.label not in model.shrinkage  # those are described below
    parts = [
        f"{name} = {strength:.4g}" if np.ndim(strength) == 0 else f"{name} by column, up to {np.max(strength):.4g}"
        for name, strength in (("l2", l2[()]), ("l1", model.l1))
        if np.any(strength)
    ]
    if np.any(model.l1):
        coef = model.theta[:, model.shown + 1]
        parts.append(f"{np.count_nonzero(coef):,} of {coef.size:,} coefficients are not zero")
    parts += ["on each s() and re() term, at a strength that the data chose"] * bool(model.shrinkage)
    return "; ".join(parts) or "none"


def _quality(model: Fitted) -> tuple[str, str]:
    loss, w = model.loss, model.theta[:, 1:]
    if model.has_kernel:  # whose ridge is not a sum over the coefficients, so cannot be taken off
        return "Objective", f"{model.objective:.6g}"
    mean_loss = max(model.objective - float((model.l2 * w**2 / 2 + model.l1 * np.abs(w)).sum()), 0.0)
    remark = "" if model.gap < np.inf else " (an estimate)"
    remark = " (each row scored before it was learnt)" if "progressive_loss" in model.details else remark
    if not has_deviance(loss):
        return "Mean loss", f"{mean_loss:.6g}{remark}"
    weight, sums = model.details.get("total_weight", model.rows), model.likelihood
    mean = sums.deviance / weight if sums else 2 * mean_loss
    null = f"; null {total_text(sums.null_deviance)}" if sums else ""
    return "Deviance", f"{total_text(mean * weight)}, a mean of {mean:.5g}{remark}{null}"


def _likelihood(model: Fitted) -> list[tuple[str, str]]:
    with suppress(InputError):  # there is none, or a ridge hides the number of parameters
        return [("AIC", f"{total_text(akaike(model))}, from a log-likelihood of {total_text(log_likelihood(model))}")]
    return []


def _gap(model: Fitted) -> str:
    """Give both errors as a share of the optimum, so that they compare directly."""
    if model.gap < np.inf:
        text = f"{'at most' if model.certified else 'about'} {model.gap:.1e} from the optimiser"
    else:
        text = "not measured"
    noise = model.errors.noise if model.errors else None
    if noise and noise < model.objective:  # it comes from a parabola, which is no guide further out
        text += f", beside {noise / model.objective:.1e} from sampling"
    return text
