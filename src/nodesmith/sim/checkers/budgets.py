"""Safe, for pools: disruption budgets hold."""

from collections import defaultdict
from datetime import datetime

from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import EMPTY, NodeClaim
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.history import STALE, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.owners import comes_back
from nodesmith.sim.checkers.rules import allowed_disruptions, timeout
from nodesmith.sim.observer import ApiChange


class Budgets(Checker):
    promise = "Safe"

    def start(self) -> None:
        # All three are by pool, and hold only initialized nodes that still have a Node object.
        self._members: dict[str, set[Unit]] = defaultdict(set)
        self._unavailable_since: dict[str, dict[Unit, datetime]] = defaultdict(dict)
        self._departures: dict[str, list[datetime]] = defaultdict(list)

    def changed(self, change: ApiChange) -> None:
        obj, history = change.new or change.old, self.history
        if isinstance(obj, Node):
            unit = history.by_provider_id.get(obj.spec.provider_id)
        elif isinstance(obj, NodeClaim):
            unit = history.by_uid.get(obj.metadata.uid)
        else:
            return
        if unit:
            self._follow(unit, unit.claim.pool_name)

    def marked(self, unit: Unit, move: Move) -> None:
        history, name = self.history, unit.claim.pool_name
        lately = history.now - STALE
        departures = self._departures[name] = [at for at in self._departures[name] if at >= lately]
        nodes = len(self._members[name]) + len(departures)
        versions = list(history.pool_versions(name, lately))
        if not versions:
            self.broken(f"{unit} was chosen for disruption, but has no pool")
            return
        allowed = max(allowed_disruptions(p, move.reason, nodes, at) for p in versions for at in (lately, history.now))
        unavailable = self._unavailable_since[name]
        if len(unavailable) < allowed:
            return
        held = history.now - min(timeout(pool, "drain-timeout") for pool in versions) + STALE
        going = 1 + sum(
            (other.move is not None or since < lately)
            and not (move.reason == EMPTY and other.deleted_at is not None and other.deleted_at < held)
            and not (other.move is None and self._is_written_off(other, move, held))
            for other, since in unavailable.items()
            if other is not unit
        )
        if going > allowed:
            self.broken(f"with {unit}, nodepool {name} has {going} going; its {move.reason} budget is {allowed}")

    def _is_written_off(self, unit: Unit, move: Move, held: datetime) -> bool:
        """Whether it has been NotReady for its drain timeout, and so no longer counts against this move."""
        if unit.unready_since is None or unit.unready_since >= held:
            return False
        pods = (pod for pod in self.history.pods_on(unit.node) if pod.is_workload and not pod.deleting)
        return move.reason == EMPTY or not any(map(comes_back, pods))

    def _follow(self, unit: Unit, pool: str) -> None:
        members, node = self._members[pool], unit.node
        if node and node.initialized:
            members.add(unit)
        elif unit in members:
            members.remove(unit)
            self._departures[pool].append(self.history.now)
        if node and unit in members and (unit.leaving or not node.ready):
            self._unavailable_since[pool].setdefault(unit, self.history.now)
        else:
            self._unavailable_since[pool].pop(unit, None)
