"""With no formula and no penalty, a category that has many levels becomes re(g), or is absorbed for error bars."""

from copy import copy
from dataclasses import replace

from msgspec import structs

from polyak.api.penalties import FEW_COLUMNS, why_ridge
from polyak.api.request import can_absorb, is_accepted, needs_covariance
from polyak.api.task import Task
from polyak.features.dataset import FEW_LEVELS, are_many
from polyak.features.encoding import TableEncoding
from polyak.features.factors import many_levelled
from polyak.features.terms import Factor

_AMPLE = 50  # observations a column, under which leaving many columns unpenalised costs over 0.01 in log likelihood


def with_many_levels(task: Task) -> Task:
    """Return the task with such categories marked, or as it is if its options or its other terms rule that out."""
    encoding, observations, absorbing = task.dataset.encoding, task.observations, needs_covariance(task.options)
    assert isinstance(encoding, TableEncoding)
    marked = [
        term
        for term in many_levelled(encoding.terms, observations if absorbing else task.telling_observations)
        if not absorbing or are_many(term.width, observations)
    ]
    if not marked or not _is_allowed(task, encoding, absorbing):
        return task
    others = encoding.categories[-len(marked)].start
    if encoding.width - others != sum(term.width for term in marked) + sum(map(len, encoding.vocabularies)):
        return task  # they must come last, which the encoding sees to only if it can tell from the number of rows
    if not absorbing and others > max(FEW_COLUMNS, observations / _AMPLE):
        return task
    proposed = _with_marks(task, encoding, marked, "absorbed" if absorbing else "shrunk")
    proposed.unused = [column for column in task.unused if column < others]
    return task if why_ridge(proposed, absorbing) else proposed


def _is_allowed(task: Task, encoding: TableEncoding, absorbing: bool) -> bool:
    """Whether a formula with such a term would be accepted. A slope for each of many levels has no such term."""
    if not is_accepted(task.options, formula="1 | g" if absorbing else "re(g)"):
        return False
    if absorbing and (encoding.texts or not can_absorb(task.problem.loss)):
        return False
    return not any(term.factor and term.factor is not term and term.width > FEW_LEVELS for term in encoding.terms)


def _with_marks(task: Task, encoding: TableEncoding, marked: list[Factor], mark: str) -> Task:
    chosen, design, count = {*map(id, marked)}, copy(task.problem.design), len(marked)
    terms = tuple(structs.replace(term, **{mark: True}) if id(term) in chosen else term for term in encoding.terms)
    encoding = replace(encoding, terms=terms)
    design.categories = [*design.categories[:-count], *encoding.categories[-count:]]
    design.crossings = encoding.crossings
    return replace(task, dataset=replace(task.dataset, encoding=encoding), problem=replace(task.problem, design=design))
