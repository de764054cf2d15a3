"""Setting and clearing the stop switch, as a user."""

from contextlib import suppress
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import NODE_POOL, PAUSE_CONFIG_MAP
from nodesmith.api.pause import Pause, PauseConfigMap, denied, entry_reason, scope_of, with_entry
from nodesmith.api.reasons import Reason
from nodesmith.kube.port import AlreadyExists, ApiError, KubeApi, NotFound
from nodesmith.planning.rules.rolls import halt_of


async def set_pause(api: KubeApi, pool: str, pause: Pause) -> Reason | None:
    """No pool means all of them. Other entries stay, whoever writes them meanwhile. Returns the pause it replaces."""
    key, entry = scope_of(pool), with_entry(pool, pause)
    try:
        switch = await read_switch(api)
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


async def read_switch(api: KubeApi) -> PauseConfigMap | None:
    with suppress(NotFound):
        return await api.get(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only)
    return None


async def clear_pauses(api: KubeApi, pool: str, now: datetime) -> list[str]:
    """With no pool, every pool's own pause goes too. Returns the keys of the entries that were in force."""
    entries = switch.data if (switch := await read_switch(api)) else {}
    cleared = [key for key in entries if not pool or key == scope_of(pool)]
    if cleared:
        await api.patch(PAUSE_CONFIG_MAP, PAUSE_CONFIG_MAP.only, {"data": dict.fromkeys(cleared)})
    return [key for key in cleared if entry_reason(key, entries[key], now)]


async def restart_roll(api: KubeApi, pool: NodePool) -> bool:
    """Returns whether it was halted."""
    if halted := halt_of(pool) is not None:
        await api.patch(NODE_POOL, pool.name, {"metadata": {"annotations": {keys.ROLL: None}}})
    return halted
