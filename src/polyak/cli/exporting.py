"""`polyak export`, which writes a model in a form that needs no Python."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import polyak
from polyak.atomic import atomic_write
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import MODEL_FILE, OUTPUT
from polyak.cli.guards import check_outputs
from polyak.cli.predicting import OFFSETS
from polyak.errors import InputError

_EXPORT: Flags = {
    "sql": Flag(bool, "", "Write the prediction as one SQL expression over the raw columns.", ("--sql",)),
    "output": Flag(Path, "FILE", "Write here, not to the screen.", OUTPUT),
}


@command({"Arguments": MODEL_FILE, "Options": {**_EXPORT, **OFFSETS}})
def export(model_file: Path, sql: bool = False, output: Path | None = None, **offsets: Any) -> None:
    """Write a model as SQL, for a database to make its predictions."""
    from polyak.cli.translate import fit_options

    if not sql:
        raise InputError("name the form in which to export the model: --sql")
    check_outputs([model_file], output=output)
    with fit_options(offsets) as given:
        expression = polyak.load(model_file).to_sql(**given)
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        if file.isatty() and not expression.replace("\n", "").isprintable():
            raise InputError("some names or levels have characters that a terminal cannot show: use --output")
        file.write(f"{expression}\n".encode())
