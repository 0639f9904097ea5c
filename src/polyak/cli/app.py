"""The list of commands."""

import click

from polyak import __version__
from polyak.cli.columns import columns
from polyak.cli.demo import demo
from polyak.cli.exporting import export
from polyak.cli.fitting import fit, path
from polyak.cli.learning import learn
from polyak.cli.predicting import predict, score
from polyak.cli.reporting import plot, summary
from polyak.cli.reproduce import reproduce
from polyak.cli.theory import bound, constants, guarantee, plan


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


app = _InOrder(
    commands=[
        fit,
        path,
        learn,
        columns,
        predict,
        score,
        export,
        summary,
        plot,
        demo,
        guarantee,
        constants,
        bound,
        plan,
        reproduce,
    ],
    help="Fit convex models to raw data of any size, with no learning rate to tune.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="New here? Try `polyak demo`.",
)
click.version_option(__version__, message="polyak %(version)s")(app)
