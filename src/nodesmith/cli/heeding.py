"""Whether a controller will heed a pause that has just been stored."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import CANARY_GROUP, NODE_POOL
from nodesmith.api.pause import PAUSED, Pause, entry_reason, in_words, scope_of
from nodesmith.cli.leases import controllers_leases, is_canarys
from nodesmith.kube.lease import Lease
from nodesmith.kube.port import ApiError, KubeApi, Refused
from nodesmith.kube.rivals import renewal

LOOKS_AT_POOLS = 8


async def unheeded(api: KubeApi, pool: NodePool | None, pause: Pause) -> str:
    """Why nothing will, if so. No pool means all of them, which a canary alone does not cover. Raises ApiError."""
    canary = pool is not None and _is_canarys(pool)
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
    looks, live = [asyncio.create_task(renewal(api, lease)) for lease in await controllers_leases(api)], []
    try:
        for look in asyncio.as_completed(looks):
            if lease := await look:
                live.append(lease)
                if _serves(lease, canary):
                    break
    finally:
        for task in looks:
            task.cancel()
    return live


def _serves(lease: Lease, canary: bool) -> bool:
    return lease.spec.is_nodesmiths and is_canarys(lease) == canary


async def _shows(api: KubeApi, pool: NodePool | None, pause: Pause, canary: bool) -> bool:
    """Whether the pause appears on a pool. That is the only sign of a controller without leader election."""
    why = entry_reason(scope_of(pool.name if pool else ""), msgspec.json.encode(pause).decode(), pause.since)
    with suppress(Refused):
        for _ in range(LOOKS_AT_POOLS):
            await asyncio.sleep(1)
            shown = (p.status.condition(PAUSED) for p in (await api.list(NODE_POOL)).items if _is_canarys(p) == canary)
            if why and any(condition and condition.message == in_words(why) for condition in shown):
                return True
    return False


def _is_canarys(pool: NodePool) -> bool:
    return pool.class_ref.group == CANARY_GROUP


def _why(live: Sequence[Lease], canary: bool) -> str:
    stored = "It is stored, and holds once one does"
    if canary:
        return f"no canary leads, so nothing will heed the pause. {stored}"
    heeded = "only the canary's pools" if any(map(is_canarys, live)) else "nothing"
    why = f"no nodesmith leads, so {heeded} will heed the pause. {stored}"
    if theirs := next((lease for lease in live if not lease.spec.is_nodesmiths), None):
        why += f'. Karpenter holds the lease {theirs.key}: to stop its disruption, give the pools a budget of "0" nodes'
    return why
