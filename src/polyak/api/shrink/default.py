"""With no formula and no penalty, a category that has many levels becomes re(g), or is absorbed for error bars."""

from copy import copy
from dataclasses import replace

from msgspec import structs

from polyak.api.combinations import Face
from polyak.api.options import OPTIONS, changed, refusal
from polyak.api.penalties import why_ridge
from polyak.api.request import can_absorb, needs_covariance
from polyak.api.task import Task
from polyak.features.dataset import FEW_LEVELS, are_many
from polyak.features.encoding import TableEncoding
from polyak.features.factors import many_levelled


def with_many_levels(task: Task) -> Task:
    """Return the task with such categories marked. It stays as it is if its options or other terms rule that out."""
    options, encoding, design = task.options, task.dataset.encoding, task.problem.design
    assert isinstance(encoding, TableEncoding)
    terms = encoding.terms
    if not (marked := many_levelled(terms, observations := task.observations)):
        return task
    if absorbing := needs_covariance(options):
        marked = [term for term in marked if are_many(term.width, observations)]
    given = changed({name: getattr(options, name) for name in OPTIONS}) | {
        "formula": "~ 1 | g" if absorbing else "re(g)"
    }
    given.pop("interactions", None)
    has_slopes = any(term.factor and term.factor is not term and term.width > FEW_LEVELS for term in terms)
    if (
        has_slopes
        or refusal(given, Face.FIT)
        or (absorbing and (design.vocabularies or not can_absorb(task.problem.loss)))
    ):
        return task

    chosen, mark = {*map(id, marked)}, {"absorbed" if absorbing else "shrunk": True}
    terms = tuple(structs.replace(term, **mark) if id(term) in chosen else term for term in terms)
    encoding, design = replace(encoding, terms=terms), copy(design)
    first = encoding.categories[-len(marked)].start
    design.categories = [*design.categories[: -len(marked)], *encoding.categories[-len(marked) :]]
    design.crossings = encoding.crossings
    changes = replace(task.dataset, encoding=encoding), replace(task.problem, design=design)
    proposed = replace(task, dataset=changes[0], problem=changes[1], unused=[j for j in task.unused if j < first])
    return task if why_ridge(proposed, absorbing) else proposed
