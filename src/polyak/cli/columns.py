"""`polyak columns`."""

from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from polyak.api.options import Options
from polyak.cli.command import command
from polyak.cli.flags import AS_JSON, FILES, flags_for
from polyak.cli.output import show, show_json, show_table
from polyak.errors import InputError
from polyak.model.text import printable

if TYPE_CHECKING:
    from polyak.features.dataset import Roles

_ROLES = ("target", "weights", "offset", "exposure")
_READING = ("drop", "categorical", "numeric", "separator", "encoding", "header", "decimal", "na_values", "date_format")


@command({"Arguments": FILES, "Columns": flags_for("formula", *_ROLES, *_READING, "hash_bits"), "Options": AS_JSON})
def columns(files: list[str], as_json: bool = False, **flags: Any) -> None:
    """Show how each column would be read, without fitting."""
    from polyak.cli.translate import fit_options
    from polyak.features.load import until_settled

    with fit_options(flags) as options:
        report = until_settled(partial(_describe, files), Options.of(None, options).roles, files)
    if as_json:
        show_json(report)
        return
    lines = [[column["name"], column["use"], column.get("kind", ""), _detail(column)] for column in report["columns"]]
    show_table([["column", "use", "kind", "values"], *lines])
    show("\n".join(["", f"{report['rows']:,} rows.", *map(printable, report["notes"])]))


def _describe(files: list[str], roles: "Roles") -> dict[str, Any]:
    """Survey the table as a fit would, and keep none of its rows."""
    from msgspec import to_builtins

    from polyak.features.learn import TableLoader
    from polyak.features.load import reading_for
    from polyak.io.batch import Batch
    from polyak.io.read import read_batches

    loader = TableLoader(roles, needs_target=False)
    with closing(read_batches(files, reading_for(roles))) as batches:
        for batch in batches:
            if not isinstance(batch, Batch):
                raise InputError("a LIBSVM file has no named columns: all that it holds is numbers")
            loader.add(batch)
    survey = loader.finish()
    encoding, labels, _, _, notes, rows = survey.conclude()
    uses = {name: role for role in _ROLES if isinstance(name := getattr(roles, role), str)}
    uses |= dict.fromkeys(survey.features.names, "left out") | dict.fromkeys(encoding.schema, "feature")
    described = {name: {"name": name, "use": use} for name, use in uses.items()}
    for column in filter(None, [encoding.target, *encoding.roles, *encoding.columns]):
        described.get(column.name, {}).update(to_builtins(column))
    details: dict[str, Any] = {term.column: {"range": term.extent} for term in encoding.numbers}
    details |= {part.columns[0]: {"levels": part.width} for term in encoding.factors[::-1] for part in term.parts}
    details |= {term.column: {"kind": "text", "words": term.width} for term in encoding.texts}
    details |= {} if labels is None else {roles.target: {"levels": len(labels)}}
    return {"rows": rows, "columns": [own | details.get(name, {}) for name, own in described.items()], "notes": notes}


def _detail(column: dict[str, Any]) -> str:
    import numpy as np

    if "range" not in column:
        return " ".join(f"{column[unit]:,} {unit}" for unit in ("levels", "words") if unit in column)
    is_date = column["kind"] == "date"
    return " to ".join(str(np.datetime64(int(end // 1), "D")) if is_date else f"{end:.6g}" for end in column["range"])
