"""The options by which a command is given a cluster."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nodesmith.cli.commands.run import CatalogueOption, ContextOption, KubeconfigOption
from nodesmith.cli.options.go_style import one_of
from nodesmith.report.text import printable

if TYPE_CHECKING:
    from nodesmith.inputs.model import LoadedCluster

__all__ = [
    "CatalogueOption",
    "ContextOption",
    "FilesOption",
    "KubeconfigOption",
    "ProviderOption",
    "read_source",
    "warn",
]

FilesOption = Annotated[
    list[str] | None,
    typer.Option(
        "-f",
        "--filename",
        metavar="PATH",
        help="Manifests, a dump or a snapshot: a file, a folder or -. Repeatable; later objects override earlier ones.",
        show_default="the live cluster",
    ),
]

ProviderOption = Annotated[
    str | None,
    typer.Option(
        "--provider",
        metavar="aws",
        parser=one_of("aws"),
        help="Read instance types and prices from your AWS account. Nothing there is changed.",
    ),
]


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def read_source(
    files: list[str] | None,
    kubeconfig: Path | None,
    context: str | None,
    catalogue: Path | None,
    provider: str | None = None,
) -> "LoadedCluster":
    """Loads the cluster that the options name, and prints the warnings. Raises InputError or KubeconfigError."""
    from nodesmith.analysis.lint.ignored import ignored_fields
    from nodesmith.analysis.plan.selectors import selector_notices
    from nodesmith.inputs import load

    if provider and catalogue:
        raise typer.BadParameter("--provider and --instance-types-file-path each name a catalogue; give one")
    if files and (kubeconfig or context):
        warn("with -f no cluster is read; to try files on a live one: nodesmith snapshot | nodesmith plan -f - -f FILE")
    gc.disable()  # what is read lives until the command ends, so the collector would only walk it again and again
    try:
        source = load(files or (), kubeconfig=kubeconfig, context=context, catalogue=catalogue, account=provider)
    finally:
        gc.freeze()
        gc.enable()
    source.require_objects()
    source = replace(source, notices=[*source.notices, *ignored_fields(source), *selector_notices(source)])
    for warning in source.warnings:
        warn(warning)
    return source
