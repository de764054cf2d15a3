"""Controllers with every feature gate on."""

from nodesmith.controllers.runtime.context import Settings
from nodesmith.planning.policy import Policy

ALL_GATES = Policy(static_capacity=True, node_overlay=True, capacity_buffer=True, node_repair=True)
GATED = Settings(policy=ALL_GATES)


def most_claims_at_once(world):
    live, most = set(), 0
    for _, change in world.changes:
        if change.kind.name == "NodeClaim":
            live.add(change.new.name) if change.new else live.discard(change.old.name)
            most = max(most, len(live))
    return most
