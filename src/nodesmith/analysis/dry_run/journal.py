"""Logs each thing that the plans would do when it first appears, and not again for as long as it stands."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from structlog.typing import FilteringBoundLogger

from nodesmith.analysis.plan.result import Plan, PlannedLaunch, PlannedMove
from nodesmith.api.meta import Json
from nodesmith.api.reasons import Reason

PODS_NAMED = 10


class PlanLogEntry(NamedTuple):
    message: str
    gist: Hashable
    """What must change for it to be news. Planned nodes have made-up names, which are no part of it."""
    fields: Json
    warning: bool = False


class PlanLog:
    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log = log
        self._standing: set[Hashable] = set()

    def note(self, entries: Iterable[PlanLogEntry]) -> None:
        standing = {(entry.message, entry.gist): entry for entry in entries}
        for key, entry in standing.items():
            if key not in self._standing:
                (self._log.warning if entry.warning else self._log.info)(entry.message, **entry.fields)
        self._standing = set(standing)


def refusal_entries(plan: Plan) -> Iterator[PlanLogEntry]:
    for why in plan.unsupported:
        fields: Json = {"object": why.object, "why": why.message, "fix": why.fix}
        yield PlanLogEntry("would refuse a pool or class", why.message, fields, warning=True)


def entries_of(plan: Plan) -> Iterator[PlanLogEntry]:
    alike = Counter[Hashable]()  # launches for replicas or buffers have no pods to tell them apart
    for launch in plan.launches:
        gist = _offering(launch), *launch.pods, *launch.buffers.items()
        alike[gist] += 1
        yield PlanLogEntry("would launch a node", (*gist, alike[gist]), _launch(launch))
    for removal in plan.removals:
        removed: Json = {"reason": removal.reason.code, "remove": [removal.node], "why": removal.reason.message}
        yield PlanLogEntry("would delete a node", (removal.node, removal.reason.code), removed)
    yield from map(_move, plan.moves)
    for item in plan.unschedulable:
        fields: Json = {"pod": item.pod, "why": _as_text(item.reasons)}
        yield PlanLogEntry("would launch nothing for a pod", (item.pod, *(why.code for why in item.reasons)), fields)
    for notice in plan.notices:
        yield PlanLogEntry("notice", notice, {"notice": notice})
    for pool in plan.pools:
        bill = {"now": round(pool.before, 4), "planned": round(pool.settled, 4)}
        nodes = {"now": pool.nodes.before, "planned": pool.nodes.settled}
        fields = {"NodePool": {"name": pool.name}, "dollarsPerHour": bill, "nodes": nodes}
        yield PlanLogEntry("the pool's bill", (pool.name, *bill.values(), *nodes.values()), fields)


def _move(move: PlannedMove) -> PlanLogEntry:
    fields: Json = {
        "reason": move.reason,
        "remove": move.remove,
        "launches": [_launch(launch) for launch in move.launches],
        "evictions": sum(map(len, move.waves)),
        "saving": round(move.saving, 4),
    }
    if move.causes:
        fields["why"] = _as_text(move.causes)
    if move.waits_for:
        fields["waitsFor"] = move.waits_for.code
    gist = move.reason, frozenset(move.remove), tuple(sorted(map(_offering, move.launches)))
    return PlanLogEntry("would replace nodes" if move.launches else "would remove nodes", gist, fields)


def _offering(launch: PlannedLaunch) -> tuple[str, ...]:
    return launch.node_pool, launch.instance_type, launch.zone, launch.capacity_type


def _launch(launch: PlannedLaunch) -> Json:
    return {
        "NodePool": {"name": launch.node_pool},
        "offering": "/".join(_offering(launch)[1:]),
        "price": round(launch.price, 6),
        "pods": len(launch.pods),
        "firstPods": launch.pods[:PODS_NAMED],
        **({"static": True} if launch.static else {}),
        **({"buffers": launch.buffers} if launch.buffers else {}),
    }


def _as_text(reasons: Sequence[Reason]) -> str:
    return "; ".join(why.message for why in reasons)
