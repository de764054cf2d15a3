"""The commands `pause`, `resume` and `handback`. Their work is done in `nodesmith.admin`."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nodesmith.admin import Output
from nodesmith.cli import options
from nodesmith.report.text import counted, printable

if TYPE_CHECKING:
    from nodesmith.kube.client import HttpApi

LONGEST_NOTE = 500
PoolOption = Annotated[str | None, typer.Option(metavar="NAME", help="One NodePool.", show_default="all of them")]


def pause(
    span: Annotated[timedelta | None, options.span_option("until resumed")] = None,
    pool: PoolOption = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why, for whoever finds the pause.")] = "",
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Stop consolidation, drift and expiry, and roll back the moves under way.

    Pending pods still get nodes, and interrupted nodes are still drained.
    If no nodesmith leads, the pause is stored but nothing heeds it, and the exit status is 1.

    \b
    Examples:
      nodesmith pause --for 2h --note "incident 4711"
      nodesmith pause --pool databases
    """
    if span is not None and span < timedelta(seconds=1):
        raise typer.BadParameter("it is shorter than 1s; nodesmith resume ends a pause", param_hint="--for")
    if len(note) > LONGEST_NOTE:
        raise typer.BadParameter(f"it is longer than {LONGEST_NOTE} characters", param_hint="--note")
    from nodesmith.admin.pause import pause

    _on_cluster(kubeconfig, context, partial(pause, pool=pool, span=span, note=note))


def resume(pool: PoolOption = None, kubeconfig: options.Kubeconfig = None, context: options.Context = None) -> None:
    """End pauses, and restart rolls that halted themselves.

    \b
    Examples:
      nodesmith resume
      nodesmith resume --pool databases
    """
    from nodesmith.admin.pause import resume

    _on_cluster(kubeconfig, context, partial(resume, pool=pool))


def handback(
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the marks, and remove none.")] = False,
) -> None:
    """Remove nodesmith's marks, and release its Lease for Karpenter.

    Stop the controller first. Half-done moves are undone, detached pods are put back, and your own settings stay.
    It is safe to repeat.

    \b
    Examples:
      nodesmith handback --dry-run
      kubectl -n kube-system scale deployment/nodesmith --replicas=0 && nodesmith handback
    """
    from nodesmith.admin.handback import hand_back

    async def work(api: "HttpApi", out: Output) -> bool:
        if (count := await hand_back(api, out, dry_run=dry_run)) is not None:
            out.say(f"{'Would clean' if dry_run else 'Cleaned'} {counted(count, 'object')}.")
        return count is not None

    _on_cluster(kubeconfig, context, work, "the hand-back is not complete, so run it again")


def _on_cluster(
    kubeconfig: Path | None,
    context: str | None,
    work: Callable[["HttpApi", Output], Awaitable[bool]],
    failure: str = "that has not taken effect",
) -> None:
    """Connects, does the work, and exits with status 1 unless that succeeded."""
    import asyncio

    from nodesmith.cli.logs import json_logger
    from nodesmith.kube.client import connect
    from nodesmith.kube.port import ApiError

    out = Output(lambda text: typer.echo(printable(text)), options.complain)

    async def connected() -> bool:
        with json_logger("error", "stderr", "stderr") as log:
            async with connect(kubeconfig, context, log=log) as api:
                return await work(api, out)

    try:
        raise typer.Exit(0 if asyncio.run(connected()) else 1)
    except ApiError as error:
        out.warn(f"{failure}: {error}")
        raise typer.Exit(1) from None
