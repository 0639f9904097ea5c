"""The list of commands, and their help pages."""

from typing import Any

import typer
from typer.core import TyperCommand

from polyak.cli.demo import demo
from polyak.cli.fitting import fit, path
from polyak.cli.predicting import predict, score
from polyak.cli.reporting import plot, summary
from polyak.cli.reproduce import reproduce
from polyak.cli.theory import bound, plan


class SectionedCommand(TyperCommand):
    """Options under headings in plain text. Typer's own panels need imports that would triple the time of `--help`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(entry.metavar) for entry in self.params if entry.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                heading = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
                sections.setdefault(heading, []).append((record[0].partition(" <")[0], record[1]))
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


app = typer.Typer(
    help="Fit convex models to raw data of any size, with no learning rate to tune.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="New here? Try `polyak demo`. For the version, `polyak --version`.",
)
for command in (fit, path, predict, score, summary, plot, demo, bound, plan, reproduce):
    app.command(cls=SectionedCommand)(command)
