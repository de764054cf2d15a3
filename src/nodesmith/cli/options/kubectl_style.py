"""Flags as kubectl takes them, for the commands that have `-f`."""

import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nodesmith.cli.options.go_style import switch
from nodesmith.files.streams import files_of

_SHORT_WITH_EQUALS = re.compile(r"(-[fno])=(.*)", re.DOTALL)
_SWITCH = switch("", "").metavar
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
        switches = {name for param in self.params if param.metavar == _SWITCH for name in param.opts}
        return super().parse_args(ctx, list(_spelled_out(args, switches)))

    def invoke(self, ctx: Any) -> Any:
        if ctx.params.pop("recursive") and ctx.params["files"]:
            ctx.params["files"] = tuple(files_of(ctx.params["files"], recursive=True))
        return super().invoke(ctx)


def _spelled_out(args: list[str], switches: Collection[str]) -> Iterator[str]:
    for word in args:
        if parts := _SHORT_WITH_EQUALS.fullmatch(word):
            yield from parts.groups()
        else:
            yield f"{word}=true" if word in switches else word
