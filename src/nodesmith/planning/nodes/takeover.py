"""What is special about a pool that nodesmith has taken over from Karpenter: a grace, and perhaps a disputed hash."""

from contextlib import suppress
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.annotations import TAKEOVER, HashDispute, Takeover
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import NodePool
from nodesmith.api.pool_settings import pool_settings


def takeover_annotation(pool: NodePool, now: datetime) -> dict[str, str]:
    """The annotation to write along with the hash, the first time. Later on it is already there."""
    if keys.TAKEOVER in pool.metadata.annotations:
        return {}
    return TAKEOVER.entry(Takeover(1, _taken_over_at(pool, now), _dispute(pool)))


def grace_ends(pool: NodePool, now: datetime) -> datetime | None:
    """The end of the takeover's grace, until which no consolidation evicts the pool's pods."""
    began = record.taken_over_at if (record := _record(pool)) else _taken_over_at(pool, now)
    ends = began and began + pool_settings(pool).takeover_grace
    return ends if ends and ends > now else None


def disputed_hash(pool: NodePool, computed: str) -> str | None:
    """Karpenter's hash of the pool, if it differed from ours at the takeover and the template has not changed since.

    Either the template was edited while no controller ran, or the two hash it differently.
    """
    dispute = record.disputed_hash if (record := _record(pool)) else _dispute(pool)
    return dispute.found if dispute and dispute.computed == computed else None


def _record(pool: NodePool) -> Takeover | None:
    return (TAKEOVER.read(pool) or Takeover(1)) if TAKEOVER.key in pool.metadata.annotations else None


def _taken_over_at(pool: NodePool, now: datetime) -> datetime | None:
    return now.replace(microsecond=0) if keys.POOL_HASH in pool.metadata.annotations else None


def _dispute(pool: NodePool) -> HashDispute | None:
    stamp = pool.metadata.annotations
    if stamp.get(keys.POOL_HASH_VERSION) == HASH_VERSION and (found := stamp.get(keys.POOL_HASH)):
        with suppress(ValueError):  # a template that cannot be hashed drifts nothing
            if (computed := pool_hash(pool)) != found:
                return HashDispute(found, computed)
    return None
