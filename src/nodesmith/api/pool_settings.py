"""Settings beyond Karpenter's: annotations under `nodesmith.dev/` on a NodePool's own metadata."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, timedelta, tzinfo
from functools import lru_cache, partial
from typing import Any

from nodesmith.api import keys
from nodesmith.api.core.duration import NEVER, parse_duration, parse_time_limit
from nodesmith.api.cron import parse_time_zone
from nodesmith.api.karpenter import NodePool

ROLLBACK, FORCE = "Rollback", "Force"
SHORTEST_BUSY_DEFAULT = timedelta(minutes=5)


@dataclass(frozen=True)
class PoolSettings:
    """A pool's settings beyond Karpenter's, as read from its annotations."""

    initialize_timeout: timedelta = timedelta(minutes=15)
    drain_timeout: timedelta = timedelta(minutes=10)
    max_eviction_attempts: int | None = None
    on_drain_timeout: str = ROLLBACK
    delete_unready_after: timedelta | None = None
    consolidate_busy_after: timedelta | None = SHORTEST_BUSY_DEFAULT
    consolidate_bare_pods: bool = False
    takeover_grace: timedelta = timedelta(hours=1)
    node_fee: float = 0.0
    problems: tuple[str, ...] = ()
    """One message for each annotation that was bad, and so kept its default."""
    roll_ready_timeout: timedelta = timedelta(minutes=10)
    roll_ramp: bool = False
    expiry_grace: timedelta | None = None
    drift_on_daemonsets: bool = False
    time_zone: tzinfo = UTC
    least_saving: float = 0.0
    hourly_limit: float | None = None
    eviction_price: float | None = None
    """Dollars. Without it, the price follows what the pool's pods cost."""
    successor_first: bool | None = None
    """Without it, a successor starts first only where the eviction is allowed anyway."""


def _positive_duration(text: str) -> timedelta:
    duration = parse_duration(text)
    if duration <= timedelta(0):
        raise ValueError(f"{text!r} is not longer than 0s")
    return duration


def _duration(text: str) -> timedelta:
    if (duration := parse_duration(text)) < timedelta(0):
        raise ValueError(f"{text!r} is negative")
    return duration


def _duration_or_never(text: str) -> timedelta | None:
    return None if text == NEVER else _duration(text)


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError(f"{text!r} is not a count of 1 or more")
    return int(text)


def _one_of(choices: Mapping[str, object], text: str) -> object:
    if text not in choices:
        raise ValueError(f"{text!r} is not {' or '.join(choices)}")
    return choices[text]


def _dollars(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"{text!r} is not an amount of dollars, such as 0.03")
    return amount


_flag = partial(_one_of, {"true": True, "false": False})
_PARSERS: dict[str, Callable[[str], object]] = {
    "initialize-timeout": _positive_duration,
    "drain-timeout": _positive_duration,
    "max-eviction-attempts": _count,
    "on-drain-timeout": partial(_one_of, {ROLLBACK: ROLLBACK, FORCE: FORCE}),
    "delete-unready-after": _duration_or_never,
    "consolidate-busy-after": _duration_or_never,
    "consolidate-bare-pods": _flag,
    "takeover-grace": _duration,
    "node-fee": _dollars,
    "roll-ready-timeout": _positive_duration,
    "roll-ramp": _flag,
    "expiry-grace": _positive_duration,
    "drift-on-daemonsets": _flag,
    "time-zone": parse_time_zone,
    "least-saving": _dollars,
    "hourly-limit": _dollars,
    "eviction-price": _dollars,
    "successor-first": _flag,
}
_KEYS = frozenset(keys.OWN_PREFIX + name for name in _PARSERS)


def pool_settings(pool: NodePool | None) -> PoolSettings:
    """Returns the pool's settings, or the defaults for a claim that has no pool."""
    if pool is None:
        return PoolSettings()
    own = tuple(item for item in pool.metadata.annotations.items() if item[0] in _KEYS)
    return _read(own, pool.spec.disruption.consolidate_after)


@lru_cache(maxsize=1024)
def _read(own: tuple[tuple[str, str], ...], consolidate_after: str) -> PoolSettings:
    annotations, quiet_period = dict(own), parse_time_limit(consolidate_after) or timedelta(0)
    values: dict[str, Any] = {"consolidate_busy_after": max(SHORTEST_BUSY_DEFAULT, 3 * quiet_period)}
    problems = []
    for name, parse in _PARSERS.items():
        if (text := annotations.get(keys.OWN_PREFIX + name)) is not None:
            try:
                values[name.replace("-", "_")] = parse(text.strip())
            except ValueError as error:
                problems.append(f"annotation {keys.OWN_PREFIX}{name}: {error}; the default applies")
    return PoolSettings(**values, problems=tuple(problems))
