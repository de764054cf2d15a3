"""The command `nodesmith sandbox`."""

from typing import Annotated

import typer

from nodesmith.cli.commands.run import CatalogueOption


def sandbox(
    files: Annotated[
        list[str] | None,
        typer.Option("-f", "--filename", metavar="PATH", help="Manifests to apply: a file, a folder or -. Repeatable."),
    ] = None,
    catalogue: CatalogueOption = None,
    until_running: Annotated[
        bool, typer.Option("--until-running", help="End once every pod runs, or with status 1 and the reasons.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long --until-running waits.", show_default="5m")
    ] = None,
    keep_startup_taints: Annotated[
        bool, typer.Option("--keep-startup-taints", help="Do not lift the pools' startup taints: you play their agent.")
    ] = False,
    kubernetes_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Such as 1.32.", show_default="the programs on PATH, or else 1.34"),
    ] = None,
) -> None:
    """Try pools and workloads on a real Kubernetes control plane on this machine. Nothing is bought.

    \b
    Examples:
      nodesmith sandbox -f examples/shop
      helm template ./chart | nodesmith sandbox -f pools.yaml -f - --until-running
    """
    from nodesmith.cli.commands.sandbox_session import run_sandbox

    raise typer.Exit(
        run_sandbox(files or [], catalogue, until_running, timeout, keep_startup_taints, kubernetes_version)
    )
