"""Sets and clears pauses, and finds out whether a controller will honour one."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec

from nodesmith.admin import Output
from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import CANARY_GROUP, NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.pause import (
    PAUSED,
    WHOLE_CLUSTER,
    Pause,
    PauseConfigMap,
    denied,
    entry_reason,
    in_words,
    pause_of,
    scope_of,
    with_entry,
)
from nodesmith.api.reasons import Reason
from nodesmith.files.errors import InputError
from nodesmith.files.faults import suggestion
from nodesmith.kube.client import HttpApi
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.lease import Lease, controller_leases, is_canary_lease
from nodesmith.kube.port import AlreadyExists, ApiError, KubeApi, NotFound, Refused
from nodesmith.kube.rivals import renewal
from nodesmith.planning.rules.rolls import halt_of

POOL_POLLS = 8


async def pause(api: HttpApi, out: Output, pool: str | None, span: timedelta | None, note: str) -> bool:
    """Pauses a pool or the cluster. Returns False if no controller will honour that."""
    named = None if pool is None else (await _pools(api, pool))[0]
    now = SystemClock().now().replace(microsecond=0)
    entry = Pause(1, await _whoami(api), now, None if span is None else now + span, note)
    replaced = await set_pause(api, pool or "", entry)
    until = format_time(entry.until) if entry.until else "nodesmith resume"
    out.say(f"Paused {f'nodepool {pool}' if pool else 'the cluster'} at {api.target.cluster.server} until {until}.")
    if replaced:
        out.say(f"That replaces another pause: {in_words(replaced)}")
    try:
        why = await why_ignored(api, named, entry)
    except ApiError as error:  # the right to pause does not take the right to read Leases
        out.warn(f"cannot tell whether a nodesmith leads, and so heeds the pause: {error}")
        return True
    if why:
        out.warn(why)
    return not why


async def resume(api: HttpApi, out: Output, pool: str | None) -> bool:
    """Ends the pauses and restarts the halted rolls of a pool, or of the cluster."""
    config_map = await read_pauses(api)
    # A pause outlives its pool, and its alert would too.
    pools = await _pools(api, pool, may_be_gone=bool(pool and config_map and scope_of(pool) in config_map.data))
    ended = await clear_pauses(api, pool or "", SystemClock().now())
    scopes = ("the cluster" if key == WHOLE_CLUSTER else key.replace(".", " ", 1) for key in ended)
    done = [f"Ended the pause of {scope}." for scope in scopes]
    for halted in filter(halt_of, pools):
        await api.patch(NODE_POOL, halted.name, {"metadata": {"annotations": {keys.ROLL: None}}})
        done.append(f"Restarted the roll of nodepool {halted.name}.")
    if pool and (still := pause_of(await read_pauses(api), pool, SystemClock().now())):
        done.append(f"Nodepool {pool} is still held, since {still.message}. To end that: {still.fix}")
    for line in done or ["Nothing was paused or halted."]:
        out.say(line)
    return True


async def _pools(api: HttpApi, name: str | None, *, may_be_gone: bool = False) -> Sequence[NodePool]:
    pools = (await api.list(NODE_POOL)).items
    named = [pool for pool in pools if name in (None, pool.name)]
    if name is not None and not (named or may_be_gone):
        raise InputError(f"--pool: there is no NodePool {name!r}{suggestion(name, [pool.name for pool in pools])}")
    return named


async def _whoami(api: HttpApi) -> str:
    """The user's name, if the server says it. A pause must not fail for want of one."""
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
    try:
        reply = await api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
        return str(reply["status"]["userInfo"]["username"])
    except (ApiError, KeyError):
        return "an unknown user"


async def set_pause(api: KubeApi, pool: str, pause: Pause) -> Reason | None:
    """Stores a pause of a pool, or of all, and returns the one that it replaces. Other entries stay."""
    key, entry = scope_of(pool), with_entry(pool, pause)
    try:
        config_map = await read_pauses(api)
    except ApiError as error:  # the right to pause does not take the right to read
        config_map = denied(str(error))
    if config_map is not None:
        with suppress(NotFound):
            await api.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, entry)
            return entry_reason(key, config_map.data[key], pause.since) if key in config_map.data else None
    try:
        await api.create(PAUSE_CONFIG_MAP, entry)
    except AlreadyExists:
        await api.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, entry)
    return None


async def read_pauses(api: KubeApi) -> PauseConfigMap | None:
    with suppress(NotFound):
        return await api.get(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only)
    return None


async def clear_pauses(api: KubeApi, pool: str, now: datetime) -> list[str]:
    """Ends a pool's pause, or with no pool every pause. Returns the keys of the entries that were in force."""
    entries = config_map.data if (config_map := await read_pauses(api)) else {}
    cleared = [key for key in entries if not pool or key == scope_of(pool)]
    if cleared:
        await api.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, {"data": dict.fromkeys(cleared)})
    return [key for key in cleared if entry_reason(key, entries[key], now)]


async def why_ignored(api: KubeApi, pool: NodePool | None, pause: Pause) -> str:
    """Why no controller will honour the pause, if so. A canary alone does not cover all pools. Raises ApiError."""
    canary = pool is not None and _is_canary_pool(pool)
    try:
        live = await _leaders(api, canary)
    except ApiError:
        if await _shows(api, pool, pause, canary):
            return ""
        raise
    if any(_serves(lease, canary) for lease in live):
        return ""
    karpenters = not canary and any(not lease.spec.is_nodesmiths for lease in live)
    return "" if not karpenters and await _shows(api, pool, pause, canary) else _why(live, canary)


async def _leaders(api: KubeApi, canary: bool) -> list[Lease]:
    """The Leases that are being renewed, up to the first whose holder will heed the pause."""
    renewals, live = [asyncio.create_task(renewal(api, lease)) for lease in await controller_leases(api)], []
    try:
        for renewed in asyncio.as_completed(renewals):
            if lease := await renewed:
                live.append(lease)
                if _serves(lease, canary):
                    break
    finally:
        for task in renewals:
            task.cancel()
    return live


def _serves(lease: Lease, canary: bool) -> bool:
    return lease.spec.is_nodesmiths and is_canary_lease(lease) == canary


async def _shows(api: KubeApi, pool: NodePool | None, pause: Pause, canary: bool) -> bool:
    """Whether the pause appears on a pool. That is the only sign of a controller without leader election."""
    why = entry_reason(scope_of(pool.name if pool else ""), msgspec.json.encode(pause).decode(), pause.since)
    with suppress(Refused):
        for _ in range(POOL_POLLS):
            await asyncio.sleep(1)
            pools = (await api.list(NODE_POOL)).items
            shown = (one.status.condition(PAUSED) for one in pools if _is_canary_pool(one) == canary)
            if why and any(condition and condition.message == in_words(why) for condition in shown):
                return True
    return False


def _is_canary_pool(pool: NodePool) -> bool:
    return pool.class_ref.group == CANARY_GROUP


def _why(live: Sequence[Lease], canary: bool) -> str:
    stored = "It is stored, and holds once one does"
    if canary:
        return f"no canary leads, so nothing will heed the pause. {stored}"
    heeded = "only the canary's pools" if any(map(is_canary_lease, live)) else "nothing"
    why = f"no nodesmith leads, so {heeded} will heed the pause. {stored}"
    if theirs := next((lease for lease in live if not lease.spec.is_nodesmiths), None):
        why += f'. Karpenter holds the lease {theirs.key}: to stop its disruption, give the pools a budget of "0" nodes'
    return why
