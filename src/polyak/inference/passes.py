"""Read the rows again at the solution, as often as the error bars need and the budget of passes allows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polyak.api.request import kind_of
from polyak.api.task import Task
from polyak.engine.gram import multiplies_densely
from polyak.inference.clusters import cluster_middle
from polyak.inference.covariance import UNCONVERGED, Evidence, estimated, is_too_far
from polyak.inference.error_bars import Cause, ErrorBars
from polyak.inference.inverse import Inverse
from polyak.inference.leverage import Leverage
from polyak.inference.running import RunningSums
from polyak.inference.sums import Scorer, scarce
from polyak.objective.problem import Problem
from polyak.solvers.direct import hessian_triangle, is_tiny
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.textbook.stochastic import is_kept

_SAMPLE_ROWS = 50_000
_ALL_EXACT = 100_000  # rows × parameters below which a search for high leverage costs more than it saves
_SINGLE_FROM = 2e9  # products that make float32 worth the risk of a second try


@dataclass
class Reader:
    task: Task
    problem: Problem
    solution: Solution
    monitor: Monitor
    aliased: np.ndarray
    separated: np.ndarray
    running: RunningSums | None

    @property
    def kind(self) -> str:
        return kind_of(self.task.options)

    @property
    def at_optimum(self) -> bool:
        """Whether the solver has already shown that it stopped a small part of a standard error from the optimum."""
        tol, unpenalised = self.task.options.tol, self.problem.penalty.is_none
        if self.monitor.budget < np.inf and self.problem.loss.can_separate:  # it may not have looked for separation
            return False
        return self.solution.converged and ((tol is None and unpenalised) or self.solution.gap < 1e-11)

    def error_bars(self) -> ErrorBars | str:
        problem, clustered = self.problem, self.task.dataset.clusters is not None
        if self.monitor.remaining >= (1 if self.kind == "classical" else 2) or is_kept(problem):
            return self._exactly(problem)
        if clustered:
            return "`cluster` needs two passes once the fit has converged; allow more passes"
        sums = self.running
        if self.monitor.remaining >= 1 and problem.design.source.sequential:
            scorer = self._scorer()
            sums = RunningSums(scorer.loss, scorer.shift, self.kind, scorer.frequencies, scorer.class_weights)
            self._spend()
            for block in problem.design.source.blocks():
                sums.add(block, scorer.theta)
        if sums is None or sums.rows != problem.design.size:
            return self._from_sample()
        theta, l2, masks = (
            self.solution.theta,
            problem.penalty.l2,
            {"aliased": self.aliased, "separated": self.separated},
        )
        return sums.error_bars(theta, problem.free, l2, converged=self.at_optimum, **masks)

    def _exactly(self, problem: Problem, check: bool = True) -> ErrorBars | str:
        """One pass for the sums, and for all but the classical kind another for leverage or clusters."""
        evidence, clusters = self._gather(problem, check and not self.at_optimum), self.task.dataset.clusters
        if reason := evidence.why_too_few(self.kind):
            return reason
        if self.kind == "classical":
            return evidence.error_bars(evidence.classical(), self.aliased, self.separated)
        self._spend()
        if clusters is None:
            leverage = Leverage.of(evidence.scorer, evidence.sums, evidence.inverse)
            middle = evidence.sandwich(self.kind, leverage, problem.design.source.reduce(leverage.influence))
        elif isinstance(found := cluster_middle(evidence, problem, clusters, self.kind == "robust"), str):
            return found
        else:
            middle = found
        return evidence.error_bars(middle, self.aliased, self.separated)

    def _gather(self, problem: Problem, with_gradient: bool) -> Evidence:
        source, scorer, free = problem.design.source, self._scorer(), estimated(problem.free)
        ridge = estimated(problem.penalty.l2 * problem.design.weight * problem.free)
        triangle = hessian_triangle(problem) if is_tiny(problem) else None
        all_exact = triangle is not None or source.size * len(free) < _ALL_EXACT or 50 * source.width > source.size
        with_products = self.task.dataset.clusters is None and self.kind != "classical"
        with_products &= self.kind == "hc0" or not all_exact
        for single in (True, False)[not self._may_be_single(problem) :]:
            self._spend()
            sums = source.reduce(partial(replace(scorer, single=single).sums, with_products, with_gradient))
            if triangle is not None:  # the solver's residuals, too, were centred and so kept more digits
                inverse = Inverse.of_triangle(triangle * np.sqrt(problem.design.weight), scorer.shift, free, ridge)
                if self.solution.method.startswith("QR") and not ridge.any():
                    sums = sums._replace(pearson=2 * self.solution.objective * problem.design.weight)
            elif np.isfinite(sums.hessian).all() or not single:
                inverse = Inverse.of(sums, scorer.shift, free, ridge)
            else:
                continue
            if inverse.forgiving:
                break
        rounding = np.finfo(float).eps ** 2 * problem.design.targets.squares if problem.loss.quadratic else 0.0
        return Evidence(scorer, sums, inverse, ridge, float(rounding))

    def _from_sample(self) -> ErrorBars | str:
        """With no pass left, a kept sample stands in for the rows, for the coefficients that it says enough about."""
        problem = self.problem
        if not self.solution.gap < np.inf:
            return "no pass was left to work them out; allow more passes, or use the automatic method"
        sample = problem.design.sample(_SAMPLE_ROWS).block
        few = replace(self, monitor=Monitor())
        bars = few._exactly(problem.on(sample), check=False)
        if isinstance(bars, str):
            return bars
        share = sample.size / problem.design.size
        bars.stderr *= np.sqrt(share)
        bars.matrix *= share
        bars.noise = share * (bars.noise or 0.0)
        bars.description += f", from a sample of {sample.size:,} rows as no pass was left"
        thin = np.isin(bars.causes, (Cause.UNDETERMINED, Cause.ONE_ROW))
        bars.causes[thin] = Cause.RARE
        bars.withhold(scarce(problem, sample, 200), Cause.RARE)
        return UNCONVERGED if not self.at_optimum and is_too_far(self.solution, bars.noise) else bars

    def _scorer(self) -> Scorer:
        problem, frequencies = self.problem, self.task.options.weight_kind == "frequency"
        fisher = self.kind == "classical"
        return Scorer(
            problem.loss,
            self.solution.theta,
            problem.design.centring.centre,
            frequencies,
            self.task.class_weights,
            fisher,
        )

    def _may_be_single(self, problem: Problem) -> bool:
        """Only at the default tolerance, which already leaves the third digit of a standard error in doubt."""
        source = problem.design.source
        costly = source.stored**2 / source.size > _SINGLE_FROM and source.width > 30
        spare = self.task.options.tol is None and self.monitor.remaining >= 3
        return costly and spare and multiplies_densely(problem.design.sample(15).block.rows)

    def _spend(self) -> None:
        """Rows that are kept cost nothing to reuse once the budget is gone."""
        self.monitor.reads.add(self.monitor.remaining >= 1)
