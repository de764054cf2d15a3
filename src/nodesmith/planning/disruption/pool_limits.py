"""What the pools' limits and weights ask of a move, beyond room under the limits for the nodes that stay."""

from collections.abc import Iterable, Sequence
from functools import cache

from nodesmith.api import keys
from nodesmith.api.core.quantity import Resources
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.surges import unfinished_surges
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.launch.limits import limit_in_words, room_under_limits
from nodesmith.planning.moves.move import PodPlacement
from nodesmith.planning.state import PlanningState


def exceeded_resource(room: Resources) -> str:
    """A resource whose limit is passed, if there is one."""
    return next((resource for resource, left in room.items() if left < 0), "")


def limit_passed(planning: PlanningState, launches: Iterable[Launch], move_id: str = "") -> Reason | None:
    """Why the launches must wait: a pool passes its limit by the replacements of one move at most."""
    running = {party.id for party in planning.moves}
    # A move may count on the replacements of another, or take over those that a rollback has left.
    buyers = {node: node.claim.metadata.annotations.get(keys.REPLACES) for node in planning.replacements if node.claim}
    own = {
        node
        for node, buyer in buyers.items()
        if (buyer if buyer in running else planning.replacements[node]) == move_id
    }
    for pool in {launch.pool.name: launch.pool for launch in launches}.values():
        resource = exceeded_resource(room_under_limits(planning.cluster, pool, own))
        # If the user has lowered the limit, a replacement is how the pool gets under it.
        replacements = (*planning.replacements, *unfinished_surges(planning.cluster, pool)) if resource else ()
        if any(node.pool_name == pool.name and node not in own for node in replacements):
            limit, fix = limit_in_words(pool, resource)
            message = f"nodepool {pool.name} is above its limit of {limit}, and launches no replacement meanwhile"
            return Reason("LimitReached", message, f"nodepool/{pool.name}", fix=fix)
    return None


class PoolWeights:
    """Keeps a move from moving a pool's pods to a lighter pool, for the length of one plan.

    A heavy pool with a limit is how a commitment is used up, so its list prices are no saving.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._weights = {name: pool.spec.weight for name, pool in cluster.pools.items()}
        self._lightest = min(self._weights.values(), default=0)
        self.room = cache(lambda pool: room_under_limits(cluster, cluster.pools[pool]))

    def closed_to(self, sources: Sequence[NodeState], paper: PodPlacement) -> tuple[NodeState | None, list[str]]:
        """A source in a limited pool whose pods would go to a lighter pool's nodes, and the names of all such nodes."""
        heavy = self._heavy(sources)
        for host, pods in paper.on_existing.items() if heavy else ():
            for source in filter(None, (heavy.get(state.pod.spec.node_name) for state in pods)):
                if self._is_lighter(host.pool_name, source) and self.room(source.pool_name):
                    nodes = self._cluster.nodes.values()
                    return source, [node.name for node in nodes if self._is_lighter(node.pool_name, source)]
        return None, []

    def launches_lighter_than(self, sources: Sequence[NodeState], paper: PodPlacement) -> NodeState | None:
        """A source with a pod for which a lighter pool would launch a node."""
        heavy = self._heavy(sources)
        moved = ((launch, heavy.get(s.pod.spec.node_name)) for launch in paper.launches if heavy for s in launch.pods)
        return next((source for launch, source in moved if source and self._is_lighter(launch.pool.name, source)), None)

    def _heavy(self, sources: Sequence[NodeState]) -> dict[str, NodeState]:
        """By name. A pool that is above its limit is meant to shrink."""
        heavier = (node for node in sources if self._weights[node.pool_name] > self._lightest)
        return {node.name: node for node in heavier if not exceeded_resource(self.room(node.pool_name))}

    def _is_lighter(self, pool: str, source: NodeState) -> bool:
        return pool in self._weights and self._weights[pool] < self._weights[source.pool_name]


def kept_by_weight(source: NodeState) -> Reason:
    pool = source.pool_name
    message = f"the cheaper room for its pods is in a nodepool of less weight than nodepool {pool}"
    return Reason("PoolWeight", message, f"nodepool/{pool}", fix="lower its spec.weight or its spec.limits")
