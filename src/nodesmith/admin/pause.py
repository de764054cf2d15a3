"""Sets and clears pauses, and finds out whether a controller will honour one."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import msgspec

from nodesmith.admin.leases import controllers_leases, is_canary_lease
from nodesmith.api import keys
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import CANARY_GROUP, NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.pause import PAUSED, Pause, PauseConfigMap, denied, entry_reason, in_words, scope_of, with_entry
from nodesmith.api.reasons import Reason
from nodesmith.kube.lease import Lease
from nodesmith.kube.port import AlreadyExists, ApiError, KubeApi, NotFound, Refused
from nodesmith.kube.rivals import renewal
from nodesmith.planning.rules.rolls import halt_of


async def set_pause(api: KubeApi, pool: str, pause: Pause) -> Reason | None:
    """No pool means all of them. Other entries stay, whoever writes them meanwhile. Returns the pause it replaces."""
    key, entry = scope_of(pool), with_entry(pool, pause)
    try:
        switch = await read_pauses(api)
    except ApiError as error:  # the right to pause does not take the right to read
        switch = denied(str(error))
    if switch is not None:
        with suppress(NotFound):
            await api.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, entry)
            return entry_reason(key, switch.data[key], pause.since) if key in switch.data else None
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
    """With no pool, every pool's own pause goes too. Returns the keys of the entries that were in force."""
    entries = switch.data if (switch := await read_pauses(api)) else {}
    cleared = [key for key in entries if not pool or key == scope_of(pool)]
    if cleared:
        await api.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, {"data": dict.fromkeys(cleared)})
    return [key for key in cleared if entry_reason(key, entries[key], now)]


async def restart_roll(api: KubeApi, pool: NodePool) -> bool:
    """Returns whether it was halted."""
    if halted := halt_of(pool) is not None:
        await api.patch(NODE_POOL, pool.name, {"metadata": {"annotations": {keys.ROLL: None}}})
    return halted


LOOKS_AT_POOLS = 8


async def why_ignored(api: KubeApi, pool: NodePool | None, pause: Pause) -> str:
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
    return lease.spec.is_nodesmiths and is_canary_lease(lease) == canary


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
    heeded = "only the canary's pools" if any(map(is_canary_lease, live)) else "nothing"
    why = f"no nodesmith leads, so {heeded} will heed the pause. {stored}"
    if theirs := next((lease for lease in live if not lease.spec.is_nodesmiths), None):
        why += f'. Karpenter holds the lease {theirs.key}: to stop its disruption, give the pools a budget of "0" nodes'
    return why
