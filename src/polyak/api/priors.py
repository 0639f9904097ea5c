"""Give the terms that bring a prior their blocks of the penalty, and choose the strength of each."""

from dataclasses import replace
from functools import partial

import numpy as np

from polyak.api.error_bars import scorer_for
from polyak.api.folds import is_table_of_counts
from polyak.api.request import why_not_eliminated
from polyak.api.task import Task
from polyak.api.wide_error_bars import has_homes
from polyak.api.words import without_words
from polyak.engine.loss import CURVATURE, Loss
from polyak.engine.losses import Binomial, Huber
from polyak.errors import InputError
from polyak.features.dataset import FEW_LEVELS, TermPrior, are_many
from polyak.inference.sums import TINY, Scorer
from polyak.model.fitted import Fitted
from polyak.objective.design import Design
from polyak.objective.penalty import Penalty, QuadraticBlock, Shrinkage
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.marginal import choose_strengths
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import MATRIX_LIMIT
from polyak.solvers.outliers import has_linear_tails, winsorised
from polyak.solvers.peaks import on_highest_peak
from polyak.solvers.smoothing import rounded

_SCALE_ROWS, _DISPERSION_ROWS = 2000, 50_000
_FIRST_ROWS = 10  # whose curvature a prior starts with: enough to hold an empty level, and little beside any other
_PINNED = 1e2  # the curvature of a constraint, over that of the loss
_DAMPING = 0.1
_FIRST_CORNER, _LAST_CORNER = 5.0, 2.0  # in median residuals, which take in nearly all rows, and then four in five
_DOMINANT_ROWS = 200  # Kish's effective number, under which one row's misfit can multiply the dispersion
_Kinds = tuple[bool, ...]  # for each estimate of the dispersion, whether it is the classical one
_PEARSON: _Kinds = (True,)
_SANDWICH: _Kinds = (False,)
_SATURATING = 0.75  # levels for each row
# Rows that repeat a level show the overdispersion after all if they hold this many events, counting so many a row.
_TELLING_EVENTS, _EVENTS_A_ROW = 1000, 50
_DENSE_LEVELS, _DENSE_PARAMETERS = 300, 1000  # of an re() term, up to which its exact treatment costs little


def with_priors(task: Task) -> Penalty:
    """The task's penalty with a weak block for each term that has a prior, or a weak ridge if it is too wide."""
    problem, priors = task.problem, task.dataset.encoding.priors
    if not priors:
        return problem.penalty
    starts = _mark_wide(problem.design, wide := _wide_priors(task))
    if (size := _narrow_size(problem, wide)) > MATRIX_LIMIT:
        others = (term for term in task.dataset.encoding.term_spans() if term.span.stop * problem.outputs <= size)
        widest = max(others, key=lambda term: len(term.span))
        raise InputError(
            f"a model with s() or re() may have {MATRIX_LIMIT:,} coefficients besides those of re() and text(), and "
            f"this has {size:,}; its largest term is {widest.label}, with {len(widest.span):,} columns"
        )
    curvature = _typical_curvature(winsorised(problem) if problem.loss != Huber() else problem)
    strength, pin = _FIRST_ROWS * curvature / task.observations, np.sqrt(_PINNED * curvature)
    blocks, shrunk = [], []
    for _, span, shape, means in priors:
        parameters = slice(span.start + 1, span.stop + 1)
        if span.start in starts:
            shrunk.append(Shrinkage(parameters))
        else:
            blocks.append(
                QuadraticBlock(parameters, np.eye(len(span)) if shape is None else shape, strength, pin * means)
            )
    penalty = replace(problem.penalty, blocks=tuple(blocks), shrunk=tuple(shrunk))
    return penalty.with_ridges(np.full(len(shrunk), strength)) if shrunk else penalty


def _wide_priors(task: Task) -> list[TermPrior]:
    """List the re() terms that get no dense block. Once one category is wide, all but the smallest join it."""
    problem, observations = task.problem, task.observations
    shrunk = [prior for prior in task.dataset.encoding.priors if prior.precision is None]
    large = [prior for prior in shrunk if len(prior.span) > FEW_LEVELS]
    most = max((len(prior.span) for prior in large), default=0)
    is_dense = (
        most <= _DENSE_LEVELS and most * problem.outputs <= _DENSE_PARAMETERS and not are_many(most, observations)
    )
    wide = [] if is_dense and not any(category.absorbed for category in problem.design.categories) else large
    wide = max(wide, _within_clusters(task, shrunk), key=len)
    return wide if _narrow_size(problem, wide) <= MATRIX_LIMIT else shrunk


def _within_clusters(task: Task, shrunk: list[TermPrior]) -> list[TermPrior]:
    """List the re() terms from the first that is nested in the clusters. Only elimination can tell their noise."""
    if task.dataset.clusters is None or task.problem.outputs > 1 or task.problem.design.vocabularies:
        return []
    _mark_wide(task.problem.design, shrunk)
    return next((shrunk[k:] for k in range(len(shrunk)) if has_homes(task, k)), [])


def _mark_wide(design: Design, wide: list[TermPrior]) -> set[int]:
    starts = {prior.span.start for prior in wide}
    design.categories = [replace(category, shrunk=category.start in starts) for category in design.categories]
    return starts


def _narrow_size(problem: Problem, wide: list[TermPrior]) -> int:
    design = problem.design
    ends = [own.start for own in (*design.vocabularies, *(prior.span for prior in wide))]
    ends += [category.start for category in design.categories if category.absorbed]
    return problem.outputs * (1 + min(ends, default=design.width))


def with_best_strengths(
    task: Task, problem: Problem, monitor: Monitor, start: np.ndarray | None
) -> tuple[Problem, Solution]:
    """Return the problem with its strengths and ridges chosen, and a point near its optimum."""
    if problem.design.vocabularies:
        return _beside_words(task, problem, monitor, start)
    if _counts_outcomes(task):  # as one draw each, a level's row of successes and its row of failures show nothing
        task = replace(task, options=replace(task.options, weight_kind="frequency"))
    choose = partial(_beside_levels if problem.design.wide else _by_matrix, task, monitor)
    working, is_robust = winsorised(problem), has_linear_tails(problem.loss)
    start, kinds = working.start() if start is None else start, _SANDWICH
    working = _with_wide_corner(working, problem.loss, start, _FIRST_CORNER) if is_robust else rounded(working)
    # If a few rows dominate, the sandwich takes their signal for noise until they are fitted, and then sees too little.
    if _few_rows_dominate(task, working):
        solution, penalty = choose(working, start, _PEARSON)
        working, start, kinds = replace(working, penalty=penalty), solution.theta, _PEARSON + _SANDWICH
    solution, penalty = choose(working, start, kinds)
    if is_robust:  # now the corner can be narrowed to the scale of the noise
        working = _with_wide_corner(replace(working, penalty=penalty), problem.loss, solution.theta, _LAST_CORNER)
        solution, penalty = choose(working, solution.theta, kinds)
    if task.validation is not None:
        from polyak.solvers.validated import validate_priors

        held = replace(working, design=working.design.on(task.validation))
        if held.design.width > working.design.width:  # by the words, which have no say here
            held = replace(held, design=held.design.first_columns(working.design.width))
        penalty, theta = validate_priors(replace(working, penalty=penalty), winsorised(held), monitor, solution.theta)
        solution = replace(
            solution, theta=theta, method="A search with each term's prior chosen on the validation rows"
        )
    if isinstance(problem.loss, Huber) and isinstance(working.loss, Huber):  # whose slopes go with its delta
        penalty = penalty.with_priors_times(problem.loss.delta / working.loss.delta)
    return replace(problem, penalty=penalty), solution


def with_curvature(problem: Problem, theta: np.ndarray) -> Problem:
    """Round the quantile loss as it was when its priors were chosen. Other losses stay as they are."""
    is_sharp = problem.loss.kinked and has_linear_tails(problem.loss)
    return _with_wide_corner(problem, problem.loss, theta, _LAST_CORNER) if is_sharp else problem


def _with_wide_corner(problem: Problem, loss: Loss, theta: np.ndarray, residuals: float) -> Problem:
    """Round a robust loss over so many typical residuals each way.

    Only the rows within the corner have any curvature. If they are few, the others seem to be infinite evidence.
    """
    few = problem.design.sample(_SCALE_ROWS)
    sizes = np.abs(few.y - few.margins(theta)[0])
    reach = residuals * (
        float(np.quantile(sizes, 0.5, weights=few.weights, method="inverted_cdf")) or float(sizes.mean()) or 1.0
    )
    if isinstance(loss, Huber):
        return replace(problem, loss=loss if loss.delta > reach / 2 else Huber(reach))
    return replace(problem, loss=loss.smoothed(2 * reach))


def _counts_outcomes(task: Task) -> bool:
    """Whether undeclared weights count single outcomes. Those of a table of means only give their precision."""
    if task.options.weights is None or _is_classical(task):
        return False
    values, counts = np.unique(task.problem.design.sample(_SCALE_ROWS).y, return_counts=True)
    return bool(not (values % 1).any() and np.median(counts) > 1) and is_table_of_counts(task)


def _few_rows_dominate(task: Task, problem: Problem) -> bool:
    """Whether weights or exposures leave the estimate of the dispersion to a few of the rows."""
    options = task.options
    if (options.weights is None and options.exposure is None and options.offset is None) or problem.loss.kinked:
        return False
    if problem.outputs > 1 or _is_classical(task) or _is_modelled(task, problem):
        return False
    rows = problem.design.sample(_DISPERSION_ROWS)
    shares = rows.weights * rows.terms(problem.loss, problem.start())[CURVATURE, 0]
    copies = task.copies(rows.block) if options.weight_kind == "frequency" else np.ones(rows.size)
    return bool(shares.sum() ** 2 < min(_DOMINANT_ROWS, copies.sum() / 2) * (shares @ (shares / copies)))


def _by_matrix(
    task: Task, monitor: Monitor, problem: Problem, start: np.ndarray, kinds: _Kinds
) -> tuple[Solution, Penalty]:
    sample = problem.design.on(problem.design.sample(_DISPERSION_ROWS).block)
    dispersion = partial(_dispersion, task, sample, kinds)
    found = choose_strengths(problem, monitor, start, dispersion)
    if _is_modelled(task, problem) or kinds != _SANDWICH:
        return found
    return on_highest_peak(problem, found, monitor, dispersion, task.observations)


def _beside_levels(
    task: Task, monitor: Monitor, problem: Problem, theta: np.ndarray, kinds: _Kinds
) -> tuple[Solution, Penalty]:
    """The ridges and the blocks are chosen in turn. Blocks keep their strengths if the levels cannot be eliminated."""
    from polyak.solvers.shrunk.ridges import choose_ridges
    from polyak.solvers.wide.strengths import choose_blocks

    design, (blocks, shrunk) = problem.design, (problem.penalty.blocks, problem.penalty.shrunk)
    rows = design.on(design.sample(_DISPERSION_ROWS).block) if _is_modelled(task, problem) else design
    dispersion = partial(_dispersion, task, rows, kinds)
    absorbed = sum(category.stop - category.start - 1 for category in design.wide if category.absorbed)
    fixed = absorbed + np.count_nonzero((problem.penalty.exempt & problem.movable)[: design.wide[0].start + 1])
    has_blocks = blocks and not (problem.loss.kinked or why_not_eliminated(problem, explicit=True))
    for _ in range(2 if has_blocks and shrunk else 1):
        if shrunk:
            left = np.inf if _is_modelled(task, problem) else max(task.observations - fixed, 1)
            problem, theta = choose_ridges(problem, monitor, theta, partial(dispersion, df=fixed), left)
        if has_blocks:
            df = absorbed + sum(term.df for term in problem.penalty.shrunk)
            problem, theta = choose_blocks(problem, monitor, theta, dispersion, df)
    method = "Fisher scoring with each term's prior chosen by marginal likelihood"
    return Solution(theta, np.nan, np.inf, False, False, "", method), problem.penalty


def _beside_words(task: Task, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> tuple[Problem, Solution]:
    """Words are too many for the Hessian that the choice needs, so it takes their share of the target for noise."""
    narrow = without_words(problem)
    size = narrow.design.width + 1
    narrow, near = with_best_strengths(task, narrow, monitor, None if start is None else start[:, :size])
    theta = np.pad(near.theta, [(0, 0), (0, problem.design.width + 1 - size)]) if start is None else start
    l2 = np.r_[narrow.penalty.l2, problem.penalty.l2[size:]]
    penalty = replace(problem.penalty, l2=l2, blocks=narrow.penalty.blocks, shrunk=narrow.penalty.shrunk)
    return replace(problem, penalty=penalty), replace(near, theta=theta)


def describe_priors(model: Fitted, problem: Problem) -> None:
    """Record each term's effective degrees of freedom, its test and, if its levels are independent, their deviation."""
    penalty = problem.penalty
    terms: list[QuadraticBlock | Shrinkage] = [*penalty.blocks, *penalty.shrunk]
    precisions = [own.strength if own.is_independent else np.nan for own in penalty.blocks]
    for k, (prior, term, precision) in enumerate(
        zip(model.encoding.priors, terms, [*precisions, *penalty.ridges], strict=True)
    ):
        p = float(model.errors.block_p[k]) if model.errors else np.nan
        sd, strength = float(np.sqrt(term.noise / precision)), float(getattr(term, "strength", precision))
        model.shrinkage[prior.label] = {"df": term.df, "sd": sd, "p": p, "strength": strength}


def _typical_curvature(problem: Problem) -> float:
    few = problem.design.sample(_SCALE_ROWS)
    if problem.loss == Huber():  # its delta is still to come, from a median regression
        return 1 / (float(np.median(np.abs(few.y - np.median(few.y)))) or 1.0)
    return float(few.terms(rounded(problem).loss, problem.start(), _DAMPING)[CURVATURE].mean()) or 1.0


def _is_modelled(task: Task, problem: Problem) -> bool:
    """Whether the model itself gives the variance of the rows' slopes, as it does for classes.

    So it must for counts with a level for nearly every row, where no residual is left to tell overdispersion from the
    levels' effects. Classical error bars take it on trust, and would misread a prior that was chosen on another scale.
    """
    loss, design = problem.loss, problem.design
    if loss.classifies or not loss.unit_dispersion or _is_classical(task):
        return loss.unit_dispersion
    levels = max((category.stop - category.start for category in design.categories), default=0)
    if levels <= _SATURATING * design.size:
        return False
    few = design.sample(_SCALE_ROWS)
    counts = few.y * few.weights if isinstance(loss, Binomial) else few.y
    repeated_events = (design.size - levels) * min(counts.mean(), _EVENTS_A_ROW)
    return bool(repeated_events < _TELLING_EVENTS and np.allclose(counts, np.rint(counts), atol=0.01))


def _is_classical(task: Task) -> bool:
    return task.options.inference == "classical"


def _dispersion(task: Task, design: Design, kinds: _Kinds, problem: Problem, theta: np.ndarray, df: float) -> float:
    """The variance of the slopes over their curvature, in the problem's rows or in a sample of them.

    In the sandwich each row counts by its share of the fit, and in Pearson's estimate all alike. The greater is taken.
    """
    is_modelled = _is_modelled(task, problem)
    if is_modelled and (isinstance(problem.loss, Binomial) or _is_classical(task)):  # weights are trials or precisions
        return 1.0
    # Many curves on few rows could pass through them all and find no noise. So as their df near the rows, the estimate
    # nears that of generalised cross-validation, which does not vanish.
    each = np.nan_to_num([own.df for own in problem.penalty.blocks if not own.is_independent])
    curves, estimates = float(each.sum() - each.max(initial=0)), []  # one curve alone does not
    terms: list[QuadraticBlock | Shrinkage] = [*problem.penalty.blocks, *problem.penalty.shrunk]
    leverage = min(float(np.nansum([own.df for own in terms])) / task.observations, 1.0)
    for is_classical in kinds:
        own = replace(task, options=replace(task.options, inference="classical")) if is_classical else task
        sums = partial(_slope_sums, scorer_for(own, problem, theta), is_modelled, leverage)
        squares, curvatures, count = design.reduce(sums)
        ratio = float(squares / curvatures) if curvatures > 0 else 0.0  # rows in a robust loss's tails tell nothing
        count = float(count) * problem.design.size / design.size
        estimates.append(ratio if is_modelled else ratio * (count / max(count - df, 1)) ** min(1 + curves / count, 2))
    return max(estimates)


def _slope_sums(scorer: Scorer, is_modelled: bool, leverage: float, rows: DesignRows) -> np.ndarray:
    """`leverage` is that of the mean row on the terms that have a prior."""
    if scorer.fisher:  # the estimate of the classical error bars, in which the weights are precisions
        sums = scorer.sums(rows, meat=False, gradient=False, hessian=False)
        return np.array([sums.pearson, sums.information, sums.observations])
    _, squares, curvatures, importance, copies, *_ = scorer.scores(rows)
    weights = copies * importance
    if scorer.loss.log_link and not scorer.loss.unit_dispersion:
        # Here a large target has a large curvature, so the rows that hold most of the noise also hide most of it.
        expected = replace(scorer, fisher=True).scores(rows).curvatures
        squares = squares * (1 + leverage * (curvatures / np.maximum(expected, TINY) - 1))
    # Where the model gives the variance, only the rows' mean importance is left to estimate. It may go with their
    # labels, as when negatives are thinned and weighted up, so each row counts by its squared slope.
    divisors = squares if is_modelled else curvatures
    return np.array([(weights * importance) @ squares, weights @ divisors, copies.sum()])
