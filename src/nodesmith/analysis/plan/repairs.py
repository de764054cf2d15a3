"""What node repair does about each unhealthy node."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.nodes.health import awaiting_repair, repair_blocker, unhealthy_condition
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.eviction import termination_deadline


class RepairForecast(NamedTuple):
    """What node repair will do about one unhealthy node."""

    node: NodeState
    due: bool
    """Whether it is replaced now."""
    reasons: list[Reason]


def repair_forecasts(cluster: Cluster, policy: Policy) -> Iterator[RepairForecast]:
    """Yields one for each unhealthy node that is not already going by force."""
    now, joined = cluster.now, ((n, n.claim, n.node) for n in cluster.nodes.values())
    ours = [(state, claim, node) for state, claim, node in joined if claim and node and cluster.manages(claim)]
    fleet = [(claim, node) for _, claim, node in ours]
    one_of = {claim.pool_name: claim for claim, _ in fleet}
    blocker_in = cache(
        lambda pool: repair_blocker(cluster.repair_after, one_of[pool], fleet, cluster.pause_config_map, now)
    )
    for state, claim, node in ours:
        deadline = termination_deadline(claim) if claim.deleting else None
        if (condition := unhealthy_condition(cluster.repair_after, node, now)) is None or (
            deadline and deadline <= now
        ):
            continue
        sick, facts = awaiting_repair(node, condition), f"its condition {condition.type} is {condition.status}"
        if not policy.node_repair:
            message = f"{facts}, and no node is replaced by force while the feature gate NodeRepair is off"
            why = replace(sick, message=message, until=None, fix="add --feature-gates NodeRepair=true")
            yield RepairForecast(state, False, [why])
        elif hold := blocker_in(claim.pool_name):
            hold = (
                hold
                if claim.pool_name
                else repair_blocker(cluster.repair_after, claim, fleet, cluster.pause_config_map, now) or hold
            )
            yield RepairForecast(state, False, [replace(sick, message=facts, until=None), hold])
        elif now < condition.due:
            yield RepairForecast(state, False, [sick])
        else:
            message = f"{facts}, and has been for so long that it is replaced by force"
            yield RepairForecast(state, True, [replace(sick, message=message, until=None)])
