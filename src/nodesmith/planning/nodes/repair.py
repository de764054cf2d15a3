"""When an unhealthy node is replaced by force, with the feature gate NodeRepair."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import NodeClaim, RepairAfter
from nodesmith.api.pause import PauseConfigMap, pause_of
from nodesmith.api.reasons import Reason

MOST_UNHEALTHY = 0.2  # more than this share points to a cause that new nodes would have too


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
