"""Safe, for pools: disruption budgets and limits hold."""

from collections import Counter, defaultdict
from datetime import datetime

from nodesmith.api.karpenter import EMPTY, NodeClaim, NodePool
from nodesmith.api.nodes import Node
from nodesmith.api.quantity import NODES, format_quantity, parse_resources
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.history import STALE, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.rules import allowed_disruptions, dollars, node_fee, timeout
from nodesmith.sim.observer import Change, Machine

_MICRODOLLARS = "microdollars an hour"


class Budgets(Checker):
    promise = "Safe"

    def start(self) -> None:
        # All three are by pool, and hold only initialized nodes that still have a Node object.
        self._members: dict[str, set[Unit]] = defaultdict(set)
        self._unavailable_since: dict[str, dict[Unit, datetime]] = defaultdict(dict)
        self._departures: dict[str, list[datetime]] = defaultdict(list)

    def changed(self, change: Change) -> None:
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
            for other, since in unavailable.items()
            if other is not unit
        )
        if going > allowed:
            self.broken(f"with {unit}, nodepool {name} has {going} going; its {move.reason} budget is {allowed}")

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


class Limits(Checker):
    promise = "Safe"

    def launched(self, machine: Machine) -> None:
        history = self.history
        unit = history.by_uid.get(machine.instance.claim_uid)
        if unit is None or not unit.bought or unit.leaving:
            return
        name, planned = unit.claim.pool_name, unit.seen_at - STALE
        limits = [_limits(pool) for pool in history.pool_versions(name, planned)]
        if not limits or not all(limits):
            return
        usage: Counter[str] = Counter()
        for other in history.units.values():
            # A node that is on its way out has left its share to its replacement.
            stays = not other.leaving and other.back_at < planned and history.runs(other)
            if stays and other.claim.pool_name == name and (other.bought or other.seen_at <= unit.seen_at):
                usage.update(self._counted(history.machines[other.uid], unit))
        added = self._counted(machine, unit)
        if history.overlays_changed_at >= planned:
            del added[_MICRODOLLARS]
        excess = [[r for r, most in limit.items() if added.get(r) and usage[r] > most] for limit in limits]
        if all(excess):
            resource = excess[0][0]
            used, most = (format_quantity(amounts[resource], resource) for amounts in (usage, limits[0]))
            self.broken(f"with {unit}, nodepool {name} has {used} {resource}; its limit is {most}")

    def _counted(self, machine: Machine, unit: Unit) -> dict[str, int]:
        price = machine.price + node_fee(self.history.pool_of(unit))
        return {**machine.instance.capacity, NODES: 1, _MICRODOLLARS: round(price * 1e6)}


def _limits(pool: NodePool) -> dict[str, int]:
    most = dollars(pool, "hourly-limit")
    try:
        return parse_resources(pool.spec.limits) | ({} if most is None else {_MICRODOLLARS: round(most * 1e6)})
    except ValueError:
        return {}
