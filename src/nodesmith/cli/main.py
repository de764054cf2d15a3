"""The `nodesmith` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated, NoReturn

import typer

from nodesmith.cli.go_flags import GoStyleCommand
from nodesmith.cli.run import run
from nodesmith.cli.sandbox import sandbox
from nodesmith.cli.simulate import simulate
from nodesmith.files.errors import InputError
from nodesmith.kube.errors import KubeconfigError

UNUSABLE_INPUT = 2

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """A Kubernetes node autoscaler that settles, explains itself and packs for price.

    \b
    Examples:
      nodesmith simulate -f examples/shop
      nodesmith sandbox -f examples/shop
      nodesmith crds | kubectl apply --server-side -f -
      nodesmith run --provider kwok
    """
    if version:
        from importlib.metadata import version as version_of

        typer.echo(f"nodesmith {version_of('nodesmith')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def crds() -> None:
    """Print the CustomResourceDefinitions.

    \b
    Example:
      nodesmith crds | kubectl apply --server-side -f -
    """
    from nodesmith.api.crds import manifests
    from nodesmith.files.yaml_writer import dump_documents

    typer.echo(dump_documents(manifests()), nl=False)


app.command(cls=GoStyleCommand)(run)
app.command()(simulate)
app.command()(sandbox)
app.command()(crds)


def main() -> NoReturn:
    try:
        sys.exit(app(prog_name="nodesmith", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _fail(error.format_message())
    except (InputError, KubeconfigError) as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(message.split()))
    typer.echo(f"nodesmith: {line}", err=True)
    sys.exit(UNUSABLE_INPUT)
