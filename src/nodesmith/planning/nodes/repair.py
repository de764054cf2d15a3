"""When an unhealthy node is given up, with the feature gate NodeRepair."""

import math
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from nodesmith.api import kinds
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.core.conditions import FALSE, UNKNOWN
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import READY, NodeClaim
from nodesmith.api.pause import PauseConfigMap, pause_of
from nodesmith.api.reasons import Reason

MOST_UNHEALTHY = 0.2

Patience = Mapping[tuple[str, str], timedelta]
"""For how long a node may have a condition of this type and status."""

_SOON, _LATE = timedelta(minutes=10), timedelta(minutes=30)
_NOT_READY = ((READY, FALSE), (READY, UNKNOWN))
_OF_THE_EKS_AGENT = ("StorageReady", "NetworkingReady", "KernelReady", "ContainerRuntimeReady")
_USUAL: Patience = dict.fromkeys(_NOT_READY, _LATE)
_BY_CLASS: dict[str, Patience] = {
    kinds.KWOK_NODE_CLASS.name: dict.fromkeys(_NOT_READY, _SOON),
    EC2_NODE_CLASS.name: {
        **_USUAL,
        **{(type_, FALSE): _LATE for type_ in _OF_THE_EKS_AGENT},
        ("AcceleratedHardwareReady", FALSE): _SOON,
    },
}


class UnhealthyCondition(NamedTuple):
    due: datetime
    type: str
    status: str


def unhealthy_condition(claim: NodeClaim, node: Node, now: datetime) -> UnhealthyCondition | None:
    """Of the node's bad conditions, the one that is to be borne the shortest."""
    patience = _BY_CLASS.get(claim.class_ref.kind, _USUAL)
    found = (
        UnhealthyCondition((c.last_transition_time or node.metadata.creation_timestamp or now) + wait, c.type, c.status)
        for c in node.status.conditions
        if (wait := patience.get((c.type, c.status)))
    )
    return min(found, default=None)


def repair_blocker(
    claim: NodeClaim, fleet: Iterable[tuple[NodeClaim, Node]], switch: PauseConfigMap | None, now: datetime
) -> Reason | None:
    """Why a node that is due is not replaced. Many sick nodes point to a cause that new ones would share.

    `fleet` is every node of ours. A claim without a pool is judged among them all.
    """
    peers = [(own, node) for own, node in fleet if claim.pool_name in ("", own.pool_name)]
    sick = sum(unhealthy_condition(own, node, now) is not None for own, node in peers)
    if sick <= math.ceil(MOST_UNHEALTHY * len(peers)):
        return pause_of(switch, claim.pool_name, now)
    where = f"nodepool {claim.pool_name}" if claim.pool_name else "the cluster"
    message = f"no node is repaired while more than {MOST_UNHEALTHY:.0%} of those of {where} are unhealthy"
    responsible = f"nodepool/{claim.pool_name}" if claim.pool_name else f"nodeclaim/{claim.name}"
    return Reason("NodeRepairBlocked", message, responsible, fix="find their common cause, or delete their claims")


def awaiting_repair(node: Node, ailment: UnhealthyCondition) -> Reason:
    message = f"its condition {ailment.type} is {ailment.status}, and unless that changes it is replaced by force"
    return Reason("Unhealthy", message, f"node/{node.name}", ailment.due)
