"""How flags are parsed: as Go programs do, so that Karpenter's arguments keep their meaning, or as kubectl does."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nodesmith.files.streams import files_of

_BOOL = "[=BOOL]"
_SHORT_WITH_EQUALS = re.compile(r"(-[fno])=(.*)", re.DOTALL)
_TRUTH = dict.fromkeys(("1", "t", "T", "true", "TRUE", "True"), True)
_TRUTH |= dict.fromkeys(("0", "f", "F", "false", "FALSE", "False"), False)


class GoStyleCommand(TyperCommand):
    """A command that parses as Go does: one dash is as good as two, and a boolean takes a value only after `=`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name: param for param in self.get_params(ctx) for name in param.opts}
        spelled: list[str] = []
        words = iter(args)
        for word in words:
            word = f"-{word}" if f"-{word.partition('=')[0]}" in options else word
            option = options.get(word)
            if option is not None and option.metavar == _BOOL:
                word += "=true"
            elif option is not None and not getattr(option, "is_flag", False):
                value = next(words, None)
                word += "" if value is None else f"={value}"
            spelled.append(word)
        return super().parse_args(ctx, spelled)


_shared = typer.Typer(add_completion=False)


@_shared.command()
def _options(
    recursive: Annotated[bool, typer.Option("-R", "--recursive", help="Read the subfolders of -f too.")] = False,
) -> None:
    """Declares the shared options, since typer makes options only from a signature."""


class KubectlStyleCommand(TyperCommand):
    """A command that parses as kubectl does: `-o=json` is `-o json`, and `-R` reads subfolders."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        after_files = [param.name for param in self.params].index("files") + 1
        self.params[after_files:after_files] = typer.main.get_command(_shared).params

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        switches = {name for param in self.params if param.metavar == _BOOL for name in param.opts}
        spelled: list[str] = []
        for word in args:
            parts = _SHORT_WITH_EQUALS.fullmatch(word)
            spelled += parts.groups() if parts else [f"{word}=true" if word in switches else word]
        return super().parse_args(ctx, spelled)

    def invoke(self, ctx: Any) -> Any:
        if ctx.params.pop("recursive") and ctx.params["files"]:
            ctx.params["files"] = tuple(files_of(ctx.params["files"], recursive=True))
        return super().invoke(ctx)


def flag(name: str, meaning: str, metavar: str, parser: Callable[[Any], object] | None = None, **more: Any) -> Any:
    """An option that can also be set by an environment variable of its name in upper snake case."""
    twin = name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=twin, help=meaning, metavar=metavar, parser=parser, **more)


def switch(name: str, meaning: str) -> Any:
    """A boolean option. Annotate its parameter as `int`, since typer gives a `bool` one no value."""
    return flag(name, meaning, _BOOL, _boolean)


def choice(name: str, meaning: str, *choices: str) -> Any:
    return flag(name, meaning, "|".join(choices), one_of(*choices))


def _boolean(value: str | bool) -> bool:
    if str(value) not in _TRUTH:
        raise typer.BadParameter(f"{value!r} is not true or false")
    return _TRUTH[str(value)]


def duration(text: str) -> timedelta:
    from nodesmith.api.core.duration import parse_duration

    try:
        parsed = parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if parsed < timedelta(0):
        raise typer.BadParameter(f"{text!r} is negative")
    return parsed


def interval(text: str) -> timedelta:
    if (parsed := duration(text)) < timedelta(minutes=1):
        raise typer.BadParameter(f"{text!r} is less than 1m")
    return parsed


def share(text: str | float) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise typer.BadParameter(f"{text!r} is not a share from 0 to below 1, such as 0.075")


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text not in choices:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return choose


class FeatureGates(dict[str, bool]):
    """Feature gates, by name."""


def gates(text: str) -> FeatureGates:
    parsed = FeatureGates()
    for entry in filter(str.strip, text.split(",")):
        name, _, value = (part.strip() for part in entry.partition("="))
        if not name or value not in _TRUTH:
            raise typer.BadParameter(f"{entry!r} is not Name=true or Name=false")
        parsed[name] = _TRUTH[value]
    return parsed
