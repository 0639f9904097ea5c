"""A command is a plain function, and tables that describe its flags. Click does the parsing."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import click

from polyak.api.spelling import meant_by
from polyak.cli.output import INTERRUPTED


class Flag(NamedTuple):
    kind: Any  # a type; `list[str]` if the flag may be repeated
    metavar: str  # what to call its value
    meaning: str
    spellings: tuple[str, ...] = ()  # by default --name, and for a bool also --no-name


Flags = Mapping[str, Flag]


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def command(sections: Mapping[str, Flags]) -> Callable[[Callable[..., None]], "Command"]:
    """Flags under the heading "Arguments" are positional. The function gets those that were given, by keyword."""
    return lambda function: Command(function, sections)


class Command(click.Command):
    def __init__(self, function: Callable[..., None], sections: Mapping[str, Flags]) -> None:
        own = inspect.signature(function).parameters
        self.function, self.sections = function, sections
        self.defaults = {name: entry.default for name, entry in own.items() if entry.kind != entry.VAR_KEYWORD}
        parameters = [
            _parameter(name, flag, heading == "Arguments", self.defaults.get(name) is inspect.Parameter.empty)
            for heading, flags in sections.items()
            for name, flag in flags.items()
        ]
        super().__init__(function.__name__, params=parameters, help=function.__doc__)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            guess, flags = error.option_name.lstrip("-").replace("-", "_"), [str(flag.name) for flag in self.params]
            if meant := " or ".join(map(spelt, meant_by(guess, flags))):
                ctx.fail(f"No such option {error.option_name}. Did you mean {meant}?")
            raise

    def invoke(self, ctx: click.Context) -> None:
        absent = click.core.ParameterSource.DEFAULT
        given = {name: value for name, value in ctx.params.items() if ctx.get_parameter_source(name) != absent}
        try:
            self.function(**{name: list(value) if isinstance(value, tuple) else value for name, value in given.items()})
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)  # Click would report a plain failure

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = {parameter.name: parameter for parameter in self.params}
        for heading, flags in self.sections.items():
            with formatter.section(heading):
                formatter.write_dl([self._described(parameters[name], flag) for name, flag in flags.items()])

    def _described(self, parameter: click.Parameter, flag: Flag) -> tuple[str, str]:
        names = "" if isinstance(parameter, click.Argument) else ", ".join(parameter.opts)
        default = self.defaults.get(str(parameter.name))
        remark = "  [required]" if parameter.required else ""
        if not (parameter.required or default is None or default is False):
            remark = f"  [default: {default}]"
        return f"{' / '.join([names, *parameter.secondary_opts])} {flag.metavar}".strip(), flag.meaning + remark


def _parameter(name: str, flag: Flag, positional: bool, required: bool) -> click.Parameter:
    many = get_origin(flag.kind) is list
    kind = get_args(flag.kind)[0] if many else flag.kind
    settings: dict[str, Any] = {"type": click.Path(path_type=Path) if kind is Path else kind, "required": required}
    if positional:
        return click.Argument([name], nargs=-1 if many else 1, metavar=flag.metavar, **settings)
    spellings = flag.spellings or (f"{spelt(name)}/{spelt(f'no_{name}')}" if kind is bool else spelt(name),)
    if kind is bool:
        return click.Option([*spellings, name], is_flag=True)
    return click.Option([*spellings, name], multiple=True, callback=None if many else _only_value, **settings)


def _only_value(ctx: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
    """Click would keep the last, though flags such as --drop add up and one that is repeated may be meant to."""
    if len(distinct := list(dict.fromkeys(values))) > 1:
        ctx.fail(f"{parameter.opts[0]} takes one value, but was given {' and '.join(map(str, distinct))}")
    return distinct[0] if distinct else None
