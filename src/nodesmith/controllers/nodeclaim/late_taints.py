"""The undeclared taints that a pool's young nodes got after their first workload."""

from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.taints import undeclared_taints
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE_POOL
from nodesmith.cluster.shapes import startup_deadline
from nodesmith.controllers.runtime.context import Context


class LateTaintTracker:
    """On one node such a taint is a fault. If the next gets it too, every node will, and buying more is no help."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._until: dict[str, dict[str, datetime]] = {}
        """By pool and taint key. It outlasts the node, which goes as soon as it is empty."""

    def note(self, claim: NodeClaim, node: Node) -> None:
        """For a node that has had a workload."""
        for taint in undeclared_taints(node.spec.taints, claim.spec.all_taints):
            pool = self._ctx.store.get(NODE_POOL, claim.pool_name)
            if pool and (deadline := startup_deadline(claim, pool)):
                until = self._current(pool.name)
                until[taint.key] = max(deadline, until.get(taint.key, deadline))

    def annotations_for(self, claim: NodeClaim) -> dict[str, str]:
        """For a claim that is being launched."""
        expected = self._current(claim.pool_name)
        return {keys.EXPECTED_TAINTS: ",".join(sorted(expected))} if expected else {}

    def _current(self, pool: str) -> dict[str, datetime]:
        now = self._ctx.clock.now()
        self._until[pool] = {key: until for key, until in self._until.get(pool, {}).items() if now < until}
        return self._until[pool]
