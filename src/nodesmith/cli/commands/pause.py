"""`nodesmith pause` and `nodesmith resume`."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nodesmith.cli.commands.run import ContextOption, KubeconfigOption
from nodesmith.cli.options.go_style import duration
from nodesmith.files.errors import InputError
from nodesmith.report.text import printable

if TYPE_CHECKING:
    from nodesmith.api.karpenter import NodePool
    from nodesmith.kube.client import HttpApi

FAILED = 1
LONGEST_NOTE = 500
PoolOption = Annotated[str | None, typer.Option(metavar="NAME", help="One NodePool.", show_default="all of them")]


def pause(
    span: Annotated[
        timedelta | None,
        typer.Option("--for", metavar="DURATION", parser=duration, help="How long.", show_default="until resumed"),
    ] = None,
    pool: PoolOption = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why, for whoever finds the pause.")] = "",
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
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
    _with_cluster(kubeconfig, context, partial(_pause, pool, span, note))


def resume(pool: PoolOption = None, kubeconfig: KubeconfigOption = None, context: ContextOption = None) -> None:
    """End pauses, and restart rolls that halted themselves.

    \b
    Examples:
      nodesmith resume
      nodesmith resume --pool databases
    """
    _with_cluster(kubeconfig, context, partial(_resume, pool))


def _with_cluster(kubeconfig: Path | None, context: str | None, work: Callable[["HttpApi"], Awaitable[None]]) -> None:
    import asyncio

    from nodesmith.cli.logs import json_logger
    from nodesmith.kube.client import connect
    from nodesmith.kube.port import ApiError

    async def connected() -> None:
        with json_logger("error", "stderr", "stderr") as log:
            async with connect(kubeconfig, context, log=log) as api:
                await work(api)

    try:
        asyncio.run(connected())
    except ApiError as error:
        _warn(f"that has not taken effect: {error}")
        raise typer.Exit(FAILED) from None


async def _pause(pool: str | None, span: timedelta | None, note: str, api: "HttpApi") -> None:
    from nodesmith.admin.pause import set_pause, why_ignored
    from nodesmith.api.core.duration import format_time
    from nodesmith.api.pause import Pause, in_words
    from nodesmith.kube.clock import SystemClock
    from nodesmith.kube.port import ApiError

    named = None if pool is None else (await _pools(api, pool))[0]
    now = SystemClock().now().replace(microsecond=0)
    entry = Pause(1, await _whoami(api), now, None if span is None else now + span, note)
    replaced = await set_pause(api, pool or "", entry)
    until = format_time(entry.until) if entry.until else "nodesmith resume"
    _say(f"Paused {f'nodepool {pool}' if pool else 'the cluster'} at {api.target.cluster.server} until {until}.")
    if replaced:
        _say(f"That replaces another pause: {in_words(replaced)}")
    try:
        why = await why_ignored(api, named, entry)
    except ApiError as error:  # the right to pause does not take the right to read Leases
        _warn(f"cannot tell whether a nodesmith leads, and so heeds the pause: {error}")
        return
    if why:
        _warn(why)
        raise typer.Exit(FAILED)


async def _resume(pool: str | None, api: "HttpApi") -> None:
    from nodesmith.admin.pause import clear_pauses, read_pauses, restart_roll
    from nodesmith.api.pause import WHOLE_CLUSTER, pause_of, scope_of
    from nodesmith.kube.clock import SystemClock

    switch = await read_pauses(api)
    # A pause outlives its pool, and its alert would too.
    pools = await _pools(api, pool, may_be_gone=bool(pool and switch and scope_of(pool) in switch.data))
    scopes = (
        "the cluster" if key == WHOLE_CLUSTER else key.replace(".", " ", 1)
        for key in await clear_pauses(api, pool or "", SystemClock().now())
    )
    done = [f"Ended the pause of {scope}." for scope in scopes]
    done += [f"Restarted the roll of nodepool {one.name}." for one in pools if await restart_roll(api, one)]
    if pool and (still := pause_of(await read_pauses(api), pool, SystemClock().now())):
        done.append(f"Nodepool {pool} is still held, since {still.message}. To end that: {still.fix}")
    for line in done or ["Nothing was paused or halted."]:
        _say(line)


async def _pools(api: "HttpApi", name: str | None, *, may_be_gone: bool = False) -> Sequence["NodePool"]:
    from nodesmith.api.kinds import NODE_POOL
    from nodesmith.files.faults import suggestion

    pools = (await api.list(NODE_POOL)).items
    named = [pool for pool in pools if name in (None, pool.name)]
    if name is not None and not (named or may_be_gone):
        raise InputError(f"--pool: there is no NodePool {name!r}{suggestion(name, [pool.name for pool in pools])}")
    return named


async def _whoami(api: "HttpApi") -> str:
    """A pause must not fail for want of a name."""
    from nodesmith.kube.port import ApiError

    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    try:
        reply = await api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
        return str(reply["status"]["userInfo"]["username"])
    except (ApiError, KeyError):
        return "an unknown user"


def _say(text: str) -> None:
    typer.echo(printable(text))


def _warn(text: str) -> None:
    typer.echo(f"nodesmith: {printable(text)}", err=True)
