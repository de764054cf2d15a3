"""Unhealthy nodes: when the feature gate NodeRepair replaces one by force, and zones in which every node has failed."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.core.conditions import UNKNOWN
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import NodeClaim, RepairAfter
from nodesmith.api.pause import PauseConfigMap, pause_of
from nodesmith.api.reasons import Reason
from nodesmith.planning.controller_status import OfferingFailure, whole_zone

MOST_UNHEALTHY = 0.2  # more than this share points to a cause that new nodes would have too
LEAST_NODES = 2  # one node that fails says nothing about its zone


class UnhealthyCondition(NamedTuple):
    """A bad condition of a node, and when the node is due for repair because of it."""

    due: datetime
    type: str
    status: str


def unhealthy_condition(repair_after: RepairAfter, node: Node, now: datetime) -> UnhealthyCondition | None:
    """Returns the node's bad condition that is due for repair first, if it has any."""
    found = (
        UnhealthyCondition((c.last_transition_time or node.metadata.creation_timestamp or now) + wait, c.type, c.status)
        for c in node.status.conditions
        if (wait := repair_after.get((c.type, c.status))) is not None
    )
    return min(found, default=None)


def repair_blocker(
    repair_after: RepairAfter,
    claim: NodeClaim,
    fleet: Iterable[tuple[NodeClaim, Node]],
    pauses: PauseConfigMap | None,
    now: datetime,
) -> Reason | None:
    """Returns why a node that is due is not replaced: too many are unhealthy, or its pool is paused.

    `fleet` is every node of ours. A claim without a pool is judged among them all.
    """
    peers = [node for own, node in fleet if claim.pool_name in ("", own.pool_name)]
    unhealthy = sum(unhealthy_condition(repair_after, node, now) is not None for node in peers)
    if unhealthy <= math.ceil(MOST_UNHEALTHY * len(peers)):
        return pause_of(pauses, claim.pool_name, now)
    where = f"nodepool {claim.pool_name}" if claim.pool_name else "the cluster"
    message = f"no node is repaired while more than {MOST_UNHEALTHY:.0%} of those of {where} are unhealthy"
    responsible = f"nodepool/{claim.pool_name}" if claim.pool_name else f"nodeclaim/{claim.name}"
    return Reason("NodeRepairBlocked", message, responsible, fix="find their common cause, or delete their claims")


def awaiting_repair(node: Node, condition: UnhealthyCondition) -> Reason:
    message = f"its condition {condition.type} is {condition.status}, and unless that changes it is replaced by force"
    return Reason("Unhealthy", message, f"node/{node.name}", condition.due)


class ZoneOutages:
    """Tracks the zones in which every node has failed. It goes by the nodes alone, so nothing of it is published."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._ready: dict[str, set[str]] = defaultdict(set)
        self._failed: dict[str, dict[str, datetime]] = defaultdict(dict)
        for node in nodes:
            self.note(None, node)

    def note(self, old: Node | None, new: Node | None) -> None:
        if old and (zone := old.metadata.labels.get(keys.ZONE)):
            self._ready[zone].discard(old.name)
            self._failed[zone].pop(old.name, None)
        if new and (zone := new.metadata.labels.get(keys.ZONE)):
            if new.ready:
                self._ready[zone].add(new.name)
            elif since := _failed_since(new):
                self._failed[zone][new.name] = since

    def failures(self) -> list[OfferingFailure]:
        return [
            OfferingFailure(whole_zone(zone), "the failure of every node", max(failed.values()), 1)
            for zone, failed in self._failed.items()
            if len(failed) >= LEAST_NODES and not self._ready[zone]
        ]


def _failed_since(node: Node) -> datetime | None:
    """When the node stopped being Ready. One that is booting, or being terminated, has not failed."""
    ready = node.status.condition("Ready")
    if ready is None or node.deleting or not (node.initialized or ready.status == UNKNOWN):
        return None
    return ready.last_transition_time
