"""Pools' limits and weights hold, and a pool at its limit still rolls."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import MEMORY, NODES, format_quantity, parse_resources
from nodesmith.api.karpenter import DRIFTED, EMPTY, NodePool
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.history import STALE, History, Unit
from nodesmith.sim.checkers.moves import Move
from nodesmith.sim.checkers.rules import allowed_disruptions, dollars, is_plain, node_fee
from nodesmith.sim.checkers.unready import is_idle
from nodesmith.sim.observer import VirtualMachine

_MICRODOLLARS = "microdollars an hour"
_SETBACKS_LAST = timedelta(hours=1)
_BLAMES_A_LIMIT = re.compile(r"\blimits?\b")


class Limits(Checker):
    promise = "Safe"

    def launched(self, machine: VirtualMachine) -> None:
        history = self.history
        unit = history.by_uid.get(machine.instance.claim_uid)
        if unit is None or not unit.bought or unit.leaving:
            return
        name, planned = unit.claim.pool_name, unit.seen_at - STALE
        limits = [_limits(pool) for pool in history.pool_versions(name, planned)]
        if not limits or not all(limits):
            return
        members = [other for other in _members(history, name) if other.bought or other.seen_at <= unit.seen_at]
        # A node that is on its way out has left its share to its replacement.
        staying = [other for other in members if not other.move and other.back_at < planned]
        if excess := self._excess(unit, staying, limits):
            self.broken(f"with {unit}, nodepool {name} has {excess}")
        elif not history.is_static(unit):
            self._check_surge(unit, [o for o in members if o.seen_at <= unit.seen_at], limits)

    def _check_surge(self, unit: Unit, members: list[Unit], limits: list[dict[str, int]]) -> None:
        """With the sources of moves, a pool is over its limit by one move's replacements at most."""
        name, moves = unit.claim.pool_name, self.history.moves
        unfinished = (moves.get(other.replaces) for other in members if other.replaces != unit.replaces)
        surges = {move.id for move in unfinished if move and (move.undecided or move.rolled_back)}
        if unit.replaces:
            surges = {id_ for id_ in surges if not (moves[id_].rolled_back and self._lowered_since(name, moves[id_]))}
            before = [other for other in members if other.replaces != unit.replaces]
            if (own := moves.get(unit.replaces)) and own.planned is not None and unit.claim.name not in own.planned:
                # A move that is under way may have taken what a rollback left for its own replacement.
                surges = {id_ for id_ in surges if not moves[id_].rolled_back}
            # Of the moves of one plan, one that passes no limit by itself may have come first.
            peers = {id_ for id_ in surges if own and moves[id_].began == own.began}
            if peers and not self._excess(unit, [other for other in members if other.replaces not in peers], limits):
                return
            without = [other for other in before if other.replaces not in surges]
            if (excess := self._excess(unit, before, limits)) and not self._excess(unit, without, limits):
                self.broken(f"{unit} is a replacement, though another move had left nodepool {name} with {excess}")
            return
        choices = [[other for other in members if other.replaces != move] for move in sorted(surges)] or [members]
        if all(excesses := [self._excess(unit, counted, limits) for counted in choices]):
            self.broken(f"with {unit} and the sources of moves, nodepool {name} has {excesses[0]}")

    def _lowered_since(self, name: str, move: Move) -> bool:
        """Then it is the user who has put the pool over its limit, and a replacement may be the way back."""
        now = _limits(self.history.pools[name]) if name in self.history.pools else {}
        former = map(_limits, self.history.pool_versions(name, move.began - STALE))
        return any(resource not in then or most < then[resource] for then in former for resource, most in now.items())

    def _excess(self, unit: Unit, counted: list[Unit], limits: list[dict[str, int]]) -> str:
        """Words for it, if they are over every recent version of the limits in something that the unit has."""
        history = self.history
        usage, added = _usage(history, counted), _usage(history, [unit])
        if history.overlays_changed_at >= unit.seen_at - STALE:
            del added[_MICRODOLLARS]
        over = [[r for r, most in limit.items() if added[r] and usage[r] > most] for limit in limits]
        if not all(over):
            return ""
        resource = over[0][0]
        used, most = (format_quantity(amounts[resource], resource) for amounts in (usage, limits[0]))
        return f"{used} {resource}; its limit is {most}"


class Weights(Checker):
    promise = "Safe"

    def bought(self, unit: Unit) -> None:
        history = self.history
        move, target = history.moves.get(unit.replaces), history.pool_of(unit)
        if move is None or not move.consolidates or target is None:
            return
        sources = [history.by_uid[uid] for uid in move.sources]
        for source in sources:
            pools = list(history.pool_versions(source.claim.pool_name, move.began - STALE))
            if len(pools) != 1 or (pools[0].spec.weight or 0) <= (target.spec.weight or 0):
                return
            if source.claim.status.is_true(DRIFTED) or not _could_hold_its_pods(history, pools[0], source):
                return
        heavy = sources[0].claim.pool_name
        self.broken(f"move {move.id} buys {unit} in nodepool {target.name} for pods that the heavier {heavy} can keep")


class FullPools(Checker):
    promise = "Never stuck"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        for name, pool in history.pools.items():
            if not _limits(pool) or pool.spec.replicas is not None or history.is_held(pool):
                continue
            members = history.units_in(name)
            if not any(unit.leaving for unit in members):
                yield from (self._excess if _is_over(history, pool) else self._drifted)(pool, members)

    def _drifted(self, pool: NodePool, members: list[Unit]) -> Iterator[Wait]:
        for unit in members:
            word = self.history.words.get(unit.uid) if unit.claim.status.is_true(DRIFTED) else None
            blamed = word and _BLAMES_A_LIMIT.search(word.message) and f"nodepool {pool.name}" in word.message
            if blamed and not self.demand.wanting and _could_hold_its_pods(self.history, pool, unit):
                yield Wait(("drift", unit), 2 * SLACK, f"{unit} has drifted, and stays for its own pool's limit")

    def _excess(self, pool: NodePool, members: list[Unit]) -> Iterator[Wait]:
        history = self.history
        if history.buffers or self.demand.wanting or any(unit.unready_since for unit in members):
            return
        for unit in members if allowed_disruptions(pool, EMPTY, len(members), history.now) else ():
            if (move := history.moves.get(unit.replaces)) and move.rolled_back and is_idle(history, unit):
                message = f"{unit} is left empty by a rollback, and keeps nodepool {pool.name} over its limit"
                yield Wait(("excess", unit), 2 * SLACK, message)


def _could_hold_its_pods(history: History, pool: NodePool, unit: Unit) -> bool:
    """Whether a node like this one would do in its place, as far as can be told without a planner."""
    node, template = unit.node, pool.spec.template.spec
    pods = [pod for pod in history.pods_on(node) if pod.is_workload]
    if node is None or not pods or _is_over(history, pool) or history.daemons_changed_at > unit.seen_at:
        return False
    if history.setback_at > history.now - _SETBACKS_LAST or (template.taints or ()) != (unit.claim.spec.taints or ()):
        return False
    labels = node.metadata.labels
    sold = labels.get(keys.CAPACITY_TYPE) != keys.RESERVED and history.machines[unit.uid].list_price
    allowed = all(r.admits(labels.get(r.key)) and not r.min_values for r in template.requirements)
    free = all(is_plain(pod) and not _has_preferences(pod) for pod in pods)
    return bool(sold and allowed and free)


def _has_preferences(pod: Pod) -> bool:
    affinity = pod.spec.affinity
    preferred = affinity.node_affinity.preferred, affinity.pod_affinity.preferred, affinity.pod_anti_affinity.preferred
    return any(preferred) or bool(pod.spec.topology_spread_constraints)


def _members(history: History, pool: str) -> list[Unit]:
    return [unit for unit in history.units_in(pool) if unit.deleted_at is None and history.runs(unit)]


def _is_over(history: History, pool: NodePool) -> bool:
    usage = _usage(history, _members(history, pool.name))
    return any(usage[resource] > most for resource, most in _limits(pool).items())


def _usage(history: History, units: Iterable[Unit]) -> Counter[str]:
    usage: Counter[str] = Counter()
    for unit in units:
        machine = history.machines[unit.uid]
        price = machine.price + node_fee(history.pool_of(unit))
        real = {MEMORY: machine.memory.capacity} if machine.memory else {}
        usage.update({**machine.instance.capacity, **real, NODES: 1, _MICRODOLLARS: round(price * 1e6)})
    return usage


def _limits(pool: NodePool) -> dict[str, int]:
    most = dollars(pool, "hourly-limit")
    try:
        return parse_resources(pool.spec.limits) | ({} if most is None else {_MICRODOLLARS: round(most * 1e6)})
    except ValueError:
        return {}
