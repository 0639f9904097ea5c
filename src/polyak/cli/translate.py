"""From flags, which are words, to the options of `polyak.fit`."""

import csv
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import polyak
from polyak.api.options import OPTIONS, one_of
from polyak.cli.command import Flags, spelt
from polyak.cli.flags import KERNEL_SETTINGS, LOSS_SETTINGS, METHOD_SETTINGS
from polyak.engine.losses import LOSSES
from polyak.errors import InputError, require
from polyak.solvers.textbook.settings import METHODS, named_method

_CONNECT_SECONDS = 10


@contextmanager
def fit_options(flags: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the options, with a Dask client among them for as long as the block lasts."""
    options = {name: _value(name, given) if name in OPTIONS else given for name, given in flags.items()}
    _configure(options, "loss", LOSSES, LOSS_SETTINGS)
    _keep_recipe(options)
    _configure(options, "method", METHODS, METHOD_SETTINGS)
    if options.keys() & KERNEL_SETTINGS.keys():
        from polyak.kernels import KERNELS

        _configure(options, "kernel", KERNELS, KERNEL_SETTINGS)
    if "client" not in options:
        yield options
        return
    with _connect(options.pop("client")) as client:
        yield options | {"client": client}


def _value(name: str, given: Any) -> Any:
    match OPTIONS[name].kind.word:
        case "COLUMNS" | "WORDS":
            return items(given)
        case "PENALTY" | "BOUND" | "WEIGHTS":
            return _one_or_by_name(name, items(given))
        case "A:B":
            return [_pair(text) for text in items(given)]
        case "COLUMN|NUMBER" | "ROWS":
            return _number_or_text(given)
        case "MODEL":
            return polyak.load(given)
    return number_or_word(given) if name == "inference" else given


def _number_or_text(text: str) -> Any:
    """Here "none" stays text, because None would ask for the default, which may be something else."""
    value = number_or_word(text)
    return value if isinstance(value, int | float) else text


def items(values: list[str]) -> list[str]:
    """Each value of a repeated flag is a line of CSV, so a name with a comma in it goes in double quotes."""
    try:
        return [item for value in values for item in next(csv.reader([value], skipinitialspace=True)) if item]
    except csv.Error as error:
        raise InputError(f"cannot read the list {values}: {error}") from None


def number_or_word(text: Any) -> Any:
    """Words other than "none" are left for the library to accept or refuse."""
    if not isinstance(text, str):
        return text
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None if text.lower() == "none" else text


def by_name(option: str, given: list[str]) -> dict[str, float]:
    """Read NAME=NUMBER pairs. A level's name, as in region=north=0.5, has an equals sign of its own."""
    named = {name: number_or_word(value) for name, _, value in (item.rpartition("=") for item in given)}
    if "" in named or not named or not all(isinstance(value, int | float) for value in named.values()):
        raise InputError(f"{spelt(option)} cannot read {','.join(given)!r} as pairs such as NAME=0.5")
    return named


def _one_or_by_name(option: str, given: list[str]) -> Any:
    if len(given) == 1 and "=" not in given[0]:
        return _number_or_text(given[0])
    return by_name(option, given)


def _pair(text: str) -> tuple[str, ...]:
    names = tuple(text.split(":"))
    if len(names) != 2:
        raise InputError(f"--interactions takes pairs of columns such as age:region, not {text!r}")
    return names


def _keep_recipe(options: dict[str, Any]) -> None:
    """A named method works on raw columns, and should go on doing so unless a setting is in the data's own units."""
    in_own_units = options.get("step", "auto") != "auto" or "radius" in options
    if options.get("method") in METHODS and not in_own_units:
        recipe = named_method(options["method"])
        for name in ("decay", "sampling", "precondition", "average"):
            options.setdefault(name, getattr(recipe, name))
        if options["average"]:
            options.setdefault("average_power", recipe.average_power)


def _configure(options: dict[str, Any], option: str, kinds: Mapping[str, Any], flags: Flags) -> None:
    """Replace the name of a loss, method or kernel with an object, if any of its settings were given."""
    given = [flag for flag in flags if flag in options]
    if not given:
        return
    chosen, settings = options.get(option), {}
    if chosen not in (None, "auto"):
        one_of(option, chosen, kinds)
    for flag in given:
        name = flag.removeprefix(f"{option}_")  # which tells a loss's epsilon from a method's
        owners = [key for key, kind in kinds.items() if name in {field.name for field in dataclasses.fields(kind)}]
        if chosen not in owners:
            raise InputError(f"{spelt(flag)} needs {spelt(option)} {' or '.join(owners)}")
        settings[name] = number_or_word(options.pop(flag))
    options[option] = kinds[options[option]](**settings)


def _connect(address: str) -> Any:
    distributed = require("distributed", "dask")
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
