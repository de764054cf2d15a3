"""The `nodesmith` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from nodesmith.cli.commands.admin import handback, pause, resume
from nodesmith.cli.commands.analysis import explain, lint, plan, simulate, snapshot
from nodesmith.cli.commands.run import run, sandbox
from nodesmith.cli.commands.scenario import ScenarioCommand, scenario
from nodesmith.cli.flags import GoStyleCommand, KubectlStyleCommand, one_of
from nodesmith.cli.options import complain
from nodesmith.files.errors import InputError
from nodesmith.kube.errors import KubeconfigError

UNUSABLE_INPUT = 2
KUBECTL_PLUGIN = "kubectl-nodesmith"

app = typer.Typer(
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
      nodesmith plan
      nodesmith explain node/NAME -f dump.json
      nodesmith simulate -f examples/shop
      nodesmith crds | kubectl apply --server-side -f -
      nodesmith run --provider kwok
    """
    if version:
        from importlib.metadata import version as version_of

        typer.echo(f"nodesmith {version_of('nodesmith')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def crds(
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", parser=one_of("aws", "kwok"), help="Only this provider's node class.")
    ] = None,
    canary: Annotated[
        bool, typer.Option("--canary", help="Only the node classes under nodesmith.dev, to run beside Karpenter.")
    ] = False,
) -> None:
    """Print the CustomResourceDefinitions.

    \b
    Example:
      nodesmith crds | kubectl apply --server-side -f -
    """
    from nodesmith.files.yaml_documents import dump_documents
    from nodesmith.providers.bundled import manifests

    typer.echo(dump_documents(manifests(provider, canary=canary)), nl=False)


for _reader in (plan, explain, lint, snapshot, simulate, sandbox):
    app.command(cls=KubectlStyleCommand)(_reader)
app.command(cls=ScenarioCommand)(scenario)
app.command(cls=GoStyleCommand)(run)
for _command in (pause, resume, handback, crds):
    app.command()(_command)


def main() -> NoReturn:
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    invoked_as = KUBECTL_PLUGIN if Path(sys.argv[0]).stem == KUBECTL_PLUGIN else "nodesmith"
    try:
        sys.exit(app(prog_name=invoked_as, standalone_mode=False) or 0)
    except typer.TyperException as error:
        complain(error.format_message())
    except (InputError, KubeconfigError) as error:
        complain(str(error))
    sys.exit(UNUSABLE_INPUT)
