"""Error bars from reading the rows again at the solution, or from a sample of them if no pass is left."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.engine.gram import multiplies_densely
from polyak.engine.rows import Coded, Sparse
from polyak.inference.clusters import cluster_meat, turns, two_way, with_references
from polyak.inference.error_bars import Cause, ErrorBars
from polyak.inference.estimate import Estimate
from polyak.inference.leverage import Leverage, Meat
from polyak.inference.sums import Scorer, Sums
from polyak.io.block import Block
from polyak.objective.design import Design

_ALL_EXACT = 100_000  # rows × parameters below which a search for high leverage costs more than it saves
_MOSTLY_HIGH = 50  # with fewer rows for each column, that search would find most of them
_SINGLE_PRODUCTS, _SINGLE_COLUMNS = 2e8, 40  # from here on, float32 is worth the risk of a second try
_SAMPLE_ROWS = 50_000  # which give a standard error to about 1%
_SAMPLE_SUPPORT = 200  # rows of the sample that must bear on a coefficient to give its standard error to 5%
_USUAL_ROWS = 15  # their median is a column's usual value, if it has one


def passes_needed(kind: str, clusters: np.ndarray | None, parameters: int) -> int:
    """One pass makes the sums, and the next finds leverages or the clusters' gradients. The jackknife needs a third."""
    if clusters is None:
        return 1 + (kind != "classical")
    counts = [int(own.max()) + 1 for own in np.atleast_2d(clusters.T)]
    cells = len(turns(min(math.prod(counts), len(clusters)), parameters)) if len(counts) > 1 else 0
    return 1 + cells + sum(len(turns(count, parameters)) + (kind == "robust") for count in counts)


def from_passes(
    estimate: Estimate, design: Design, clusters: np.ndarray | None = None, single: bool = False
) -> ErrorBars | str:
    """`single` allows a first try in float32, which may cost a pass and the fourth digit of a standard error."""
    scorer, kind = estimate.scorer, estimate.kind
    columns = design.width - estimate.shrunk_df / scorer.outputs
    searched = design.size * estimate.free.size >= _ALL_EXACT and design.size >= _MOSTLY_HIGH * columns
    with_meat = clusters is None and (kind == "hc0" or (kind == "robust" and searched))
    costly = design.stored**2 / design.size > _SINGLE_PRODUCTS and design.width > _SINGLE_COLUMNS
    summed = partial(_sums, design, meat=with_meat, gradient=not estimate.converged)
    scorer = replace(scorer, single=True) if single and costly and multiplies_densely(design.storage) else scorer
    bread = estimate.bread(sums := summed(scorer))
    if scorer.single and (isinstance(bread, str) or not bread.suits_float32(sums)):
        bread = estimate.bread(sums := summed(scorer := estimate.scorer))
    if isinstance(bread, str):
        return bread
    if kind == "classical":
        return estimate.error_bars(sums, bread, estimate.classical(sums, bread))
    if clusters is None:
        leverage = Leverage(scorer, bread, sums, kind)
        meat: Meat | str = leverage.meat(design.reduce(leverage.influence))
    else:
        meat = two_way(partial(cluster_meat, design, estimate.scorer, bread, sums), clusters, kind)
    if isinstance(meat, str):
        return meat
    return estimate.error_bars(sums, bread, estimate.floored(meat, sums, bread, design.sample))


def _sums(design: Design, scorer: Scorer, meat: bool, gradient: bool) -> Sums:
    """One pass. The Hessian of least squares is the same at every point, so the solver may have summed it already."""
    is_known = scorer.loss.quadratic and design.has_gram(scorer.single)
    sums = design.reduce(partial(scorer.sums, meat=meat, gradient=gradient, hessian=not is_known))
    if not is_known:
        return sums
    return sums._replace(hessian=design.weight * design.constant_hessian(scorer.loss, scorer.single))


def from_sample(estimate: Estimate, design: Design) -> ErrorBars | str:
    """Let a kept sample stand in for the rows, for the coefficients that it says enough about."""
    sample = design.sample(_SAMPLE_ROWS).block
    bars = from_passes(replace(estimate, converged=True), design.on(sample))  # its gradient is only noise
    if isinstance(bars, str):
        return bars
    share = sample.size / design.size
    bars.stderr *= np.sqrt(share)
    bars.root *= np.sqrt(share)
    bars.noise = share * (bars.noise or 0.0)
    bars.description += f", from a sample of {sample.size:,} rows as no pass was left"
    bars.causes[np.isin(bars.causes, (Cause.UNDETERMINED, Cause.ONE_ROW))] = Cause.RARE
    bars.withhold(rare_columns(design, sample, _SAMPLE_SUPPORT) & estimate.free, Cause.RARE)
    return bars


def rare_columns(design: Design, block: Block, least: float) -> np.ndarray:
    """Mark the parameters whose column, or its reference level, is unusual in fewer than so many of these rows."""
    rows, width = block.rows, design.width
    if isinstance(rows, Sparse):
        stored = slice(rows.starts[0], rows.starts[-1])
        counts = np.bincount(rows.columns[stored].astype(np.intp), rows.values[stored] != 0, width)
    else:
        counts = np.bincount(rows.codes.ravel(), minlength=width) if isinstance(rows, Coded) else np.zeros(width, int)
        usual = np.sort(rows[0][:: max(1, block.size // _USUAL_ROWS)], axis=0)
        counts[: usual.shape[1]] = np.count_nonzero(rows[0] != usual[len(usual) // 2], axis=0)
    return with_references(design, np.r_[block.size, counts]) < least
