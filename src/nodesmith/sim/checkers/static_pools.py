"""What the promises mean for a pool with replicas, whose size no pod decides."""

from collections.abc import Iterator
from datetime import timedelta

from nodesmith.api.karpenter import NodePool
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.history import STALE, History, Unit, node_is_protected
from nodesmith.sim.checkers.rules import node_limit

REASON_LASTS = timedelta(minutes=10)


def is_surplus(history: History, unit: Unit) -> bool:
    """Whether a scale-down calls for the deletion of this unit, which has just begun."""
    wanted = _replicas_lately(history, unit)
    if not (wanted and history.gates.static_capacity) or (node_is_protected(unit.node) and history.knows(unit.node)):
        return False
    lately = history.now - STALE
    # What others have only just deleted, the controller may still count.
    others = (other for other in history.by_uid.values() if other.claim.pool_name == unit.claim.pool_name)
    counted = (o for o in others if o is unit or o.deleted_at is None or (o.deleted_at >= lately and not o.removed))
    return sum(1 for _ in counted) > min(wanted)


class StaticLaunches(Checker):
    promise = "Books once"

    def bought(self, unit: Unit) -> None:
        history, name = self.history, unit.claim.pool_name
        if not (wanted := _replicas_lately(history, unit)):
            return
        if not history.gates.static_capacity:
            self.broken(f"{unit} was bought for a static pool, though the gate StaticCapacity is off")
        elif (count := len(_members(history, name))) > max(wanted) and not unit.replaces:
            self.broken(f"with {unit}, nodepool {name} has {count} nodes for {max(wanted)} replicas")


class StaticLimits(Checker):
    """Unlike other limits, this one counts the nodes that are on their way out."""

    promise = "Safe"

    def bought(self, unit: Unit) -> None:
        history, name = self.history, unit.claim.pool_name
        if _replicas_lately(history, unit):
            most = max(map(node_limit, history.pool_versions(name, history.now - STALE)))
            if (count := len(history.units_in(name))) > most:
                self.broken(f"with {unit}, static nodepool {name} has {count} nodes; its limit is {most:g}")


class StaticSizes(Checker):
    promise = "Never stuck"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        for pool in history.pools.values() if history.gates.static_capacity else ():
            if pool.spec.replicas is not None and not pool.deleting and history.serves(pool.class_ref):
                members = _members(history, pool.name)
                if len(members) != pool.spec.replicas and not self._is_excused(pool, members):
                    message = f"nodepool {pool.name} has {len(members)} nodes for {pool.spec.replicas} replicas"
                    yield Wait((pool.name, pool.spec.replicas, frozenset(members)), 2 * SLACK, message)

    def _is_excused(self, pool: NodePool, members: list[Unit]) -> bool:
        history = self.history
        if any(unit.move for unit in members):
            return True  # a move has its own deadline
        if len(members) > (pool.spec.replicas or 0):
            return all(node_is_protected(unit.node) for unit in members)
        word = history.words.get(pool.metadata.uid)
        explained = word is not None and history.now - word.said_at < REASON_LASTS
        return explained or len(history.units_in(pool.name)) >= node_limit(pool)


def _replicas_lately(history: History, unit: Unit) -> list[int]:
    versions = history.pool_versions(unit.claim.pool_name, history.now - STALE)
    return [pool.spec.replicas for pool in versions if pool.spec.replicas is not None]


def _members(history: History, pool: str) -> list[Unit]:
    """A replacement stands in for its source, and counts only once that has gone."""
    units = [unit for unit in history.units_in(pool) if unit.deleted_at is None]
    running = {unit.move.id for unit in units if unit.move}
    return [unit for unit in units if unit.replaces not in running]
