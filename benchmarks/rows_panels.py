"""Three absorbed categories with errors clustered by firm, against fixest and pyfixest. The whole call is timed.

Each line also says how far a peer that finished is from our coefficients and standard errors.
"""

import tempfile
from functools import partial

import numpy as np
import panel_peers
import problems
from clock import timed
from contest import Outcome, Row

import polyak

# A peer is stopped at this many times our seconds, or at the floor, so that the table takes minutes and not hours.
_PATIENCE, _LEAST_LIMIT = 2.5, 3.0
_SIZES = {"1M": 1_000_000, "10M": 10_000_000}


def race(problem, data, folder, loss, peers):
    formula = f"{'count' if loss == 'poisson' else 'y'} ~ x1 + x2 | worker + firm + year"
    ours = partial(polyak.fit, formula=formula, loss=loss, cluster="firm")
    ours(data[data.worker < 20_000])  # which loads the compiled loops
    seconds, model = timed(partial(ours, data))
    assert model.converged
    limit, best = max(_PATIENCE * seconds, _LEAST_LIMIT), None
    for peer in peers:
        if answer := panel_peers.ask(peer, folder, formula, loss, "firm", limit):
            apart, ratios = np.abs(model.coef - answer.coef) / answer.stderr, model.stderr / answer.stderr
            print(f"    {peer}: {apart.max():.1g} standard errors apart, and ours are {ratios.round(4)} of theirs")
            limit, best = min(limit, answer.seconds), peer if answer.seconds < limit else best
    return Outcome(problem, seconds, best or "fixest and pyfixest", limit, cut_off=best is None)


def outcomes(wanted):
    for size, rows in _SIZES.items():
        for moves, likeliest in (("well mixed", "fixest"), ("few moves", "pyfixest (LSMR)")):
            names = {loss: f"{size} {moves} {loss}" for loss in ("squared", "poisson")}
            if not any(map(wanted, names.values())):
                continue
            # pyfixest's other method is that of fixest, in slower code.
            peers = sorted(panel_peers.commands().keys() - {"pyfixest (MAP)"}, key=likeliest.__ne__)
            with tempfile.TemporaryDirectory() as folder:
                panel_peers.write_columns(data := problems.panel(rows, moves == "few moves"), folder)
                yield from (race(name, data, folder, loss, peers) for loss, name in names.items() if wanted(name))


ROWS = [Row("Absorbed effects with clustered errors", 2, outcomes)]
