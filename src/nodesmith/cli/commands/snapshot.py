"""`nodesmith snapshot`."""

import sys
from typing import Annotated

import typer

from nodesmith.cli.options.inputs import (
    CatalogueOption,
    ContextOption,
    FilesOption,
    KubeconfigOption,
    ProviderOption,
    read_source,
)


def snapshot(
    files: FilesOption = None,
    anonymize: Annotated[
        bool, typer.Option("--anonymize", help="Replace names, labels and IDs. The plan stays the same.")
    ] = False,
    with_catalogue: Annotated[
        bool, typer.Option("--with-catalogue", help="Include the built-in instance types and prices too.")
    ] = False,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    catalogue: CatalogueOption = None,
    provider: ProviderOption = None,
) -> None:
    """Print a dump with only what planning needs: no env values, commands, images, secrets or user data.

    \b
    Examples:
      nodesmith snapshot > cluster.json
      nodesmith snapshot --anonymize | gzip > cluster.json.gz
      nodesmith snapshot -f dump.json --provider aws > cluster.json
      nodesmith plan -f cluster.json
    """
    from nodesmith.analysis.snapshot import snapshot_lines

    source = read_source(files, kubeconfig, context, catalogue, provider)
    sys.stdout.buffer.writelines(snapshot_lines(source, with_catalogue=with_catalogue, anonymize=anonymize))
    sys.stdout.buffer.flush()
