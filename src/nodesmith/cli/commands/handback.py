"""`nodesmith handback`."""

from pathlib import Path
from typing import Annotated

import typer

from nodesmith.cli.commands.run import ContextOption, KubeconfigOption
from nodesmith.report.text import counted, printable


def handback(
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the marks, and remove none.")] = False,
) -> None:
    """Remove nodesmith's marks, and release its Lease for Karpenter.

    Stop the controller first. Half-done moves are undone, and your own settings stay. It is safe to repeat.

    \b
    Examples:
      nodesmith handback --dry-run
      kubectl -n kube-system scale deployment/nodesmith --replicas=0 && nodesmith handback
    """
    import asyncio

    from nodesmith.kube.port import ApiError

    try:
        raise typer.Exit(asyncio.run(_hand_back(kubeconfig, context, dry_run)))
    except ApiError as error:
        _say(f"the hand-back is not complete, so run it again: {error}")
        raise typer.Exit(1) from None


async def _hand_back(kubeconfig: Path | None, context: str | None, dry_run: bool) -> int:
    from nodesmith.admin.handback import Handback
    from nodesmith.admin.leases import controllers_leases, live_controllers, release
    from nodesmith.cli.logs import json_logger
    from nodesmith.kube.client import connect
    from nodesmith.kube.clock import SystemClock

    with json_logger("error", "stderr", "stderr") as log:
        async with connect(kubeconfig, context, log=log) as api:
            leases = await controllers_leases(api)
            live = await live_controllers(api, leases, _say)
            if ours := next((lease for lease in live if lease.spec.is_nodesmiths), None):
                _say(f"{ours.spec.holder_identity} is live, and would put its marks back: stop it first")
                if not dry_run:
                    return 1
            karpenter_is_live = not all(lease.spec.is_nodesmiths for lease in live)
            work, count = Handback(api, dry_run=dry_run, karpenter_is_live=karpenter_is_live), 0
            async for cleaned in work.run():
                count += 1
                typer.echo(f"{cleaned.object}: {'would remove' if dry_run else 'removed'} {', '.join(cleaned.marks)}")
            for lease in leases:  # last, since a Karpenter that stands by starts at once
                if lease.spec.is_nodesmiths:
                    if not dry_run:
                        await release(api, lease)
                    typer.echo(f"lease/{lease.key}: {'would release it' if dry_run else 'released it'}")
    for notice in work.notices(SystemClock().now()):
        _say(notice)
    typer.echo(f"{'Would clean' if dry_run else 'Cleaned'} {counted(count, 'object')}.")
    return 0


def _say(text: str) -> None:
    typer.echo(f"nodesmith: {printable(text)}", err=True)
