"""Error bars for the narrow columns of a fit that has wide categories, in memory that is linear in their levels.

The bread inverts the Hessian that eliminating the levels leaves, and the meat comes from the partialled rows. A ridge
on the levels is a prior, whose spread joins the meat, unless the levels lie within clusters and so are not independent.
Their priors are then rows of those clusters, which makes the sandwich that of generalised estimating equations.
The levels themselves get no error bars here.
"""

from dataclasses import replace
from functools import partial
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from polyak.inference.bread import root_along, square_root
from polyak.inference.census import home_clusters, nested_columns
from polyak.inference.clusters import KIND_NAMES, ONE_CLUSTER, high_leverage, turns, two_way
from polyak.inference.error_bars import ErrorBars
from polyak.inference.estimate import Estimate
from polyak.inference.jackknife import NESTED, Cluster, jackknifed
from polyak.inference.leverage import KURTOSIS, LEAST_RESIDUAL, Meat, trust_in_weights
from polyak.inference.partialled import Noise, Partialled
from polyak.inference.priors import Neighbour
from polyak.inference.skew import SAMPLE_ROWS, SkewFloor, flags_in, is_skewed
from polyak.inference.sums import TINY, Sums
from polyak.objective.quads import new_table
from polyak.objective.rows import DesignRows
from polyak.solvers.wide.system import WideSystem

_NO_SAY = (
    1e-9  # of an even share of the leverage, under which a cluster holds only rows that their own levels fit exactly
)
_RARE_FLAG = 4000  # rows, beyond which a group has events enough unless under one row in a hundred is one
_LONE_DF = 3  # a column that lies within one cluster has about one df, so with more there is none to look for
_DOMINANT = 1 / 2  # a cluster with less of a direction's curvature leaves the others enough of its noise to show


class LevelCounts(NamedTuple):
    """What the levels take from the data. A singleton, which is alone in some level, is left out of the first three."""

    observations: float
    df: float  # of the levels
    unnested_df: float  # of those categories that do not lie within the clusters
    singletons: float = 0.0
    is_crossed: bool = False  # whether an absorbed category has levels that straddle the clusters


def wide_error_bars(
    estimate: Estimate,
    system: WideSystem,
    effects: np.ndarray,
    counts: LevelCounts,
    clusters: np.ndarray | None = None,
    spread: np.ndarray | float = 0.0,
) -> ErrorBars | str:
    """The estimate is of the narrow parameters, and `spread` is what the levels' priors add to their meat."""
    system.eliminate()
    design, size = system.problem.design, system.layout.narrow
    left = counts.observations - counts.df
    sums = Sums(system.schur * design.weight, None, None, left, design.weight, np.zeros((1, 1)), 0.0)
    if isinstance(bread := estimate.bread(sums), str):
        return f"{bread}, once the levels have taken {counts.df:,.0f}" if counts.df else bread
    table = new_table(len(effects), system.layout.columns)
    table[:, :size], table[:, size] = system.projection, effects
    rows = Partialled(system.layout, estimate.scorer, table, bread)
    meat: Meat | str
    if clusters is not None:
        meat = two_way(partial(_cluster_meat, system, rows, counts), clusters, estimate.kind)
        if estimate.kind == "robust" and estimate.scorer.loss.can_separate:
            design.reads.add(1.0)
            sums = _with_noise(sums, noise := design.source.reduce(rows.noise), estimate)
            meat = meat if isinstance(meat, str) else meat._replace(tilt=_tilt(noise))
    elif estimate.kind == "classical":
        design.reads.add(1.0)
        noise, share = design.source.reduce(rows.noise), left / (counts.observations + counts.singletons)
        sums = sums._replace(pearson=noise.pearson, information=noise.information * share)
        meat = estimate.classical(sums, bread)
    else:
        sums, meat = _robust_meat(system, rows, counts, sums, estimate)
    if isinstance(meat, str):
        return meat
    if isinstance(meat.matrix, np.ndarray):
        meat = _floored(system, rows, estimate, meat._replace(matrix=meat.matrix + spread))
    if estimate.blocks and isinstance(spread, np.ndarray):
        estimate = replace(estimate, eliminated=Neighbour(square_root(spread), _df_of_variance(system)))
    return estimate.error_bars(sums, bread, meat)


def with_levels(bars: ErrorBars, causes: np.ndarray) -> ErrorBars:
    """Lay out the error bars of the narrow parameters like the whole theta, with this cause for each level."""
    vectors = {"stderr": np.full(len(causes), np.nan), "df": np.full(len(causes), np.inf), "causes": causes}
    vectors = {name: np.r_[getattr(bars, name)[0], added][None] for name, added in vectors.items()}
    return replace(bars, **vectors).padded()  # type: ignore[arg-type]


def _df_of_variance(system: WideSystem) -> float:
    """The sum of the shrunk levels' squared trusts, which are scaled down to their terms' degrees of freedom."""
    penalty = system.problem.penalty
    ridges = penalty.l2[system.layout.narrow :]
    trusts = np.divide(system.diagonal, system.diagonal + ridges, out=np.zeros(len(ridges)), where=ridges > 0)
    trusts *= sum(term.df for term in penalty.shrunk) / max(trusts.sum(), TINY)
    return max(float(trusts @ trusts), TINY)


def _with_noise(sums: Sums, noise: Noise, estimate: Estimate) -> Sums:
    """The floor for rare events reads the rows' total curvature from the intercept's entry, which levels may absorb."""
    hessian = sums.hessian.copy()
    hessian[0, 0] = hessian[0, 0] if estimate.free[0, 0] else noise.curvature
    return sums._replace(hessian=hessian, squares=hessian[:1, :1] * noise.squares / max(noise.curvature, TINY))


def _floored(system: WideSystem, rows: Partialled, estimate: Estimate, meat: Meat) -> Meat:
    """The floor of `skew.py` takes a pass here, and so is sought only if some flag is rare."""
    design, plain = system.problem.design, system.hessian * system.problem.design.weight
    if not (estimate.kind == "robust" and estimate.scorer.may_be_skewed):
        return meat
    if not (design.size * plain[0] @ flags_in(plain, estimate.centring) < _RARE_FLAG * plain[0, 0]).any():
        return meat
    design.reads.add(1.0)
    skew, scatter = design.source.reduce(rows.skew)
    if not is_skewed(skew):
        return meat
    sample = rows.scores(design.sample(SAMPLE_ROWS).block)
    pulls = sample.importance * sample.slopes
    floor = SkewFloor(plain, estimate.centring, scatter.weights_are_precisions, skew, pulls, sample.copies)
    return floor.under(meat, system.schur * design.weight, rows.bread)


def _tilt(noise: Noise) -> np.ndarray | float:
    if not isinstance(noise.grams, np.ndarray):
        return 0.0
    (hessian, meat), expected = noise.grams, max(noise.expected, TINY)
    return trust_in_weights(noise.squares / expected) * (meat * noise.curvature / expected - hessian)


def _robust_meat(
    system: WideSystem, rows: Partialled, counts: LevelCounts, sums: Sums, estimate: Estimate
) -> tuple[Sums, Meat]:
    """This is HC2, in which the levels of all but the largest category lend every row the same leverage."""
    design, levels, corrected = system.problem.design, system.levels, estimate.kind != "hc0"
    diagonal = system.diagonal[levels.largest] * design.weight
    # These are the df that the largest category leaves.
    unexplained = counts.observations + counts.singletons - diagonal @ levels.inverse
    others = float(np.clip(1 - sums.observations / unexplained, 0, 1))
    design.reads.add(1.0)
    noise, (matrix, scarcity, moments) = design.source.reduce(partial(rows.row_sums, levels.inverse, others, corrected))
    sums = _with_noise(sums, noise, estimate)
    if not corrected:
        return sums, Meat("hc0", "HC0 (sandwich, uncorrected)", matrix, scarcity=scarcity)
    variance, concentration = moments[int(noise.scatter.weights_are_precisions)]
    df = np.clip(variance**2 / np.maximum(concentration, TINY), 1, max(sums.observations, 1))
    meat = Meat("robust", "robust (sandwich, HC2)", matrix, sums.observations / KURTOSIS, df, scarcity)
    return sums, meat._replace(tilt=_tilt(noise))


def _cluster_meat(
    system: WideSystem, rows: Partialled, counts: LevelCounts, labels: np.ndarray, kind: str
) -> Meat | str:
    """Levels that lie within the clusters cost no degree of freedom, as each cluster's sum is blind to them."""
    design, bread, size = system.problem.design, rows.bread, system.layout.narrow
    matrix, leverages = np.zeros((size, size)), np.empty(int(labels.max()) + 1)
    gradients: dict[int, np.ndarray] = {}
    homes, priors, pulls = _priors_as_rows(system, rows.table, labels)
    for turn in turns(len(leverages), system.layout.columns):
        design.reads.add(1.0)
        new = partial(new_table, turn.stop - turn.start, system.layout.columns)
        table = design.source.accumulate(new, partial(rows.add_by_cluster, labels, turn.start), iadd)
        here = (homes >= turn.start) & (homes < turn.stop)
        added = np.column_stack([priors[here] * pulls[here, None], np.square(priors[here] @ bread.root).sum(axis=1)])
        np.add.at(table[:, : size + 1], homes[here] - turn.start, added)
        matrix += table[:, :size].T @ table[:, :size]
        leverages[turn] = own = table[:, size] * (table[:, size] > _NO_SAY / len(leverages))
        least = high_leverage(bread.df, int(np.mean(own > 0) * len(leverages))) if kind == "robust" else np.inf
        high = np.flatnonzero(own > least)
        gradients |= {turn.start + g: table[g, :size].copy() for g in high}
    if (count := int(np.count_nonzero(leverages))) < 2:
        return ONE_CLUSTER
    factor, rest = count / (count - 1), counts.observations - bread.df
    if kind == "hc0":
        factor = for_levels = 1.0
    else:
        factor, for_levels = factor * (counts.observations - 1) / rest, rest / (rest - counts.unnested_df)
    meat = Meat(
        "cluster", f"cluster-robust ({KIND_NAMES[kind]}, {count:,} clusters)", factor * matrix, count - 1, count - 1
    )
    by_cluster: dict[int, np.ndarray] = {}
    if gradients:

        def hessians(clusters: list[Cluster]) -> np.ndarray:
            design.reads.add(1.0)
            found: np.ndarray = design.source.reduce(partial(rows.hessians, labels, clusters))
            for hessian, cluster in zip(found, clusters if len(homes) else (), strict=False):
                hessian += (own := priors[homes == cluster.label]).T @ own
            by_cluster.update(zip((cluster.label for cluster in clusters), found, strict=True))
            # Absorbed effects that cross the clusters would move too, and have taken about one cluster's share.
            return found * (count / (count - 1) if counts.is_crossed else 1.0)

        influential = [Cluster(label, np.arange(size - 1), gradient) for label, gradient in gradients.items()]
        meat = jackknifed(
            meat._replace(scarcity=np.zeros((size, size))), factor, hessians, bread, influential, leverages
        )
    fitted = bread.root.any(axis=1)  # what is left of an absorbed column is rounding
    if gradients and (fitted & (meat.df < _LONE_DF)).any():
        alone = _lone_directions(system, bread.root, labels, by_cluster)
        meat = meat._replace(scarcity=meat.scarcity + alone @ alone.T / LEAST_RESIDUAL)
    return meat._replace(matrix=for_levels * meat.matrix * np.outer(fitted, fitted))


def _priors_as_rows(system: WideSystem, table: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a cluster, partialled columns and a residual for each shrunk level that has a cluster of its own."""
    design, penalty, size = system.problem.design, system.problem.penalty, system.layout.narrow
    homes = np.full(len(table), -1)
    for k in range(len(penalty.shrunk)):
        if (own := home_clusters(design, k, labels)) is not None:
            homes[system.layout.spans[k]] = own
    levels = np.flatnonzero(homes >= 0)
    roots = np.sqrt(design.weight * penalty.l2[size + levels])
    return homes[levels], -roots[:, None] * table[levels, :size], roots * table[levels, size]


def _lone_directions(
    system: WideSystem, root: np.ndarray, labels: np.ndarray, by_cluster: dict[int, np.ndarray]
) -> np.ndarray:
    """Return a root of the Hessian along the directions that one cluster alone determines.

    Partialling spreads such a direction over the other clusters, whose residuals then pass for its noise. One pass
    finds the columns that are zero in the others. A cluster that dominates any other direction is left out, and the
    levels are eliminated afresh, since they may explain the rest of it, as years do a rate that one state raised.
    """
    design = system.problem.design
    nested, hessian = nested_columns(design, labels) & root.any(axis=1), system.schur * design.weight
    alone = [root_along(hessian, nested)]
    rest = root @ null_space(alone[0].T @ root) if nested.any() else root
    for label, own in by_cluster.items():
        share = rest.T @ own @ rest
        if share.trace() > _DOMINANT and np.linalg.eigvalsh(share)[-1] > _DOMINANT:
            others = design.where(partial(_is_outside, labels, label))
            lost = hessian - WideSystem(replace(system.problem, design=others), system.theta).schur * others.weight
            shares, axes = np.linalg.eigh(rest.T @ lost @ rest)
            alone.append(lost @ rest @ axes[:, shares > NESTED])
    return np.column_stack(alone)


def _is_outside(labels: np.ndarray, label: int, rows: DesignRows) -> np.ndarray:
    return np.asarray(labels[rows.block.first :][: rows.size] != label)
