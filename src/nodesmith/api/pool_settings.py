"""Settings beyond Karpenter's: annotations under `nodesmith.dev/` on a NodePool's own metadata."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from nodesmith.api import keys
from nodesmith.api.duration import parse_duration
from nodesmith.api.karpenter import NodePool


@dataclass(frozen=True)
class PoolSettings:
    initialize_timeout: timedelta = timedelta(minutes=15)
    drain_timeout: timedelta = timedelta(minutes=10)
    node_fee: float = 0.0
    problems: tuple[str, ...] = ()
    """One message for each annotation that was bad, and so kept its default."""


def _positive_duration(text: str) -> timedelta:
    duration = parse_duration(text)
    if duration <= timedelta(0):
        raise ValueError(f"{text!r} is not longer than 0s")
    return duration


def _dollars(text: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise ValueError(f"{text!r} is not an amount of dollars, such as 0.03")
    return amount


_PARSERS: dict[str, Callable[[str], object]] = {
    "initialize-timeout": _positive_duration,
    "drain-timeout": _positive_duration,
    "node-fee": _dollars,
}


def pool_settings(pool: NodePool | None) -> PoolSettings:
    """The pool's settings, or the defaults for a claim that has no pool."""
    annotations = pool.metadata.annotations if pool else {}
    values: dict[str, Any] = {}
    problems = []
    for name, parse in _PARSERS.items():
        if (text := annotations.get(keys.OWN_PREFIX + name)) is not None:
            try:
                values[name.replace("-", "_")] = parse(text.strip())
            except ValueError as error:
                problems.append(f"annotation {keys.OWN_PREFIX}{name}: {error}; the default applies")
    return PoolSettings(**values, problems=tuple(problems))
