"""What the pools' limits and weights ask of a move, beyond room under the limits for the nodes that stay."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import islice

from nodesmith.api import keys
from nodesmith.api.annotations import SURGE, SurgeRecord
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import NODES, PODS, Resources
from nodesmith.api.karpenter import NodePool
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.launch.limits import limit_in_words, limits_of, room_under_limits
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.placement.pending import pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.state import PlanningState


def exceeded_resource(room: Resources) -> str:
    """Returns a resource whose limit is passed, if there is one."""
    return next((resource for resource, left in room.items() if left < 0), "")


def limit_passed(planning: PlanningState, move: Move, launches: Sequence[Launch]) -> Reason | None:
    """Returns why the move's launches must wait: a pool passes its limit by the replacements of one move at most."""
    running = {move.id for move in planning.moves}
    # A move may count on the replacements of another, or take over those that a rollback has left.
    own = set()
    for node, user in planning.replacements.items():
        if node.claim:
            launcher = node.claim.metadata.annotations.get(keys.REPLACES)
            if (launcher if launcher in running else user) == move.id:
                own.add(node)
    for pool in {launch.pool.name: launch.pool for launch in launches}.values():
        resource = exceeded_resource(room_under_limits(planning.cluster, pool, own))
        # If the user has lowered the limit, a replacement is how the pool gets under it.
        replacements = (*planning.replacements, *unfinished_surges(planning.cluster, pool)) if resource else ()
        if any(node.pool_name == pool.name and node not in own for node in replacements):
            limit, fix = limit_in_words(pool, resource)
            message = f"nodepool {pool.name} is above its limit of {limit}, and launches no replacement meanwhile"
            return Reason("LimitReached", message, f"nodepool/{pool.name}", fix=fix)
        if resource := _borrowed_resource(planning, move, pool, launches):
            limit, fix = limit_in_words(pool, resource)
            message = f"nodepool {pool.name} has room under its limit of {limit} only once other moves have finished"
            return Reason("LimitReached", message, f"nodepool/{pool.name}", fix=fix)
    return None


def _borrowed_resource(planning: PlanningState, move: Move, pool: NodePool, launches: Sequence[Launch]) -> str:
    """Returns a resource in which the launches would keep the pool above its limit, if other moves rolled back."""
    nodes = planning.cluster.nodes
    others = (nodes.get(name) for other in planning.moves if other.id != move.id for name in other.source_names)
    if not any(node and node.pool_name == pool.name for node in others):
        return ""
    own = {nodes[name] for name in move.source_names if name in nodes}
    room, used = room_under_limits(planning.cluster, pool, own), Counter[str]()
    for launch in (launch for launch in launches if launch.pool.name == pool.name):
        used.update(launch.shape.capacity | {NODES: 1})
    return exceeded_resource({resource: left - used[resource] for resource, left in room.items() if used[resource]})


class PoolWeights:
    """Keeps a move from moving a pool's pods to a lighter pool, for the length of one plan.

    A heavy pool with a limit is how a commitment is used up, so its list prices are no saving.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._weights = {name: pool.spec.weight for name, pool in cluster.pools.items()}
        self._lightest = min(self._weights.values(), default=0)
        self.room = cache(lambda pool: room_under_limits(cluster, cluster.pools[pool]))

    def closed_to(self, sources: Sequence[NodeState], placement: PodPlacement) -> tuple[NodeState | None, list[str]]:
        """Returns a source in a limited pool whose pods would go to a lighter pool, and all lighter nodes' names."""
        heavy = self._heavy(sources)
        for host, pods in placement.on_existing.items() if heavy else ():
            for source in filter(None, (heavy.get(state.pod.spec.node_name) for state in pods)):
                if self._is_lighter(host.pool_name, source) and self.room(source.pool_name):
                    nodes = self._cluster.nodes.values()
                    return source, [node.name for node in nodes if self._is_lighter(node.pool_name, source)]
        return None, []

    def launches_lighter_than(self, sources: Sequence[NodeState], placement: PodPlacement) -> NodeState | None:
        """Returns a source with a pod for which a lighter pool would launch a node."""
        heavy = self._heavy(sources)
        launches = placement.launches if heavy else ()
        moved = ((launch, heavy.get(state.pod.spec.node_name)) for launch in launches for state in launch.pods)
        return next((source for launch, source in moved if source and self._is_lighter(launch.pool.name, source)), None)

    def _heavy(self, sources: Sequence[NodeState]) -> dict[str, NodeState]:
        """Returns by name the sources that outweigh some pool, unless theirs is above its limit and must shrink."""
        heavier = (node for node in sources if self._weights[node.pool_name] > self._lightest)
        return {node.name: node for node in heavier if not exceeded_resource(self.room(node.pool_name))}

    def _is_lighter(self, pool: str, source: NodeState) -> bool:
        return pool in self._weights and self._weights[pool] < self._weights[source.pool_name]


def kept_by_weight(source: NodeState) -> Reason:
    pool = source.pool_name
    message = f"the cheaper room for its pods is in a nodepool of less weight than nodepool {pool}"
    return Reason("PoolWeight", message, f"nodepool/{pool}", fix="lower its spec.weight or its spec.limits")


def surge_record(pool: NodePool, sources: Iterable[str]) -> dict[str, str]:
    """Returns the annotation that lets a replacement take its pool above its limits, if it has any."""
    limits = limits_of(pool)
    return SURGE.entry(SurgeRecord(1, tuple(sources), limits)) if limits else {}


def unfinished_surges(cluster: Cluster, pool: NodePool) -> dict[NodeState, list[NodeState]]:
    """Returns the pool's replacements with their undeleted sources, unless a limit has been lowered since."""
    found, limits = {}, limits_of(pool)
    for node in cluster.nodes.values():
        if node.pool_name == pool.name and (surge := _surge_of(node)) and _are_no_lower(limits, surge.limits):
            sources = filter(None, map(cluster.nodes.get, surge.sources))
            if kept := [n for n in sources if n.pool_name == pool.name and n.claim and not n.claim.deleting]:
                found[node] = kept
    return found


def _are_no_lower(limits: Resources, before: Resources) -> bool:
    return all(resource in before and limit >= before[resource] for resource, limit in limits.items())


def _surge_of(node: NodeState) -> SurgeRecord | None:
    return SURGE.read(node.claim) if node.claim and not node.claim.deleting else None


def taken_by_pending_pods(
    planning: PlanningState, bought: Mapping[NodeState, Launch], *, trades: bool = False
) -> Reason | None:
    """Returns that pods which a limit keeps pending would take the replacements as soon as those joined.

    Call it within a trial that has their nodes.
    With `trades`, one workload's pods may lose their places to its own pending replicas.
    """
    cluster = planning.cluster
    pools = {launch.pool.name: launch.pool for launch in bought.values() if planning.unplaced_groups}
    passed = {name: exceeded_resource(room_under_limits(cluster, pool)) for name, pool in pools.items()}
    if not (above := [node for node, launch in bought.items() if passed.get(launch.pool.name)]):
        return None
    own = pending_groups(state for node in above for state in bought[node].pods)
    with cluster.trial():
        rivals = _place_rivals(planning, above)
        Placer(cluster).place_on(own, above, required_rules)
    losers = {_workload(state.pod) for group in waiting(own) for state in group.pods}
    if trades and len(losers) == 1:
        with cluster.trial():
            rivals = _place_rivals(planning, above, but_not=min(losers))
    if not (losers and rivals):
        return None
    node, (rival, *_) = next(iter(rivals.items()))
    pool, key = bought[node].pool, rival.pod.key
    limit, fix = limit_in_words(pool, passed[pool.name])
    message = f"nodepool {pool.name} is at its limit of {limit}, and pending pod {key} would take the replacement"
    return Reason("LimitReached", message, f"pod/{key}", fix=fix)


def traded_for(planning: PlanningState, move: Move, planned: Iterable[Pod]) -> list[Pod]:
    """Returns the replicas with places on the move's replacements, if they make up for every pod that it has left.

    `planned` are the pods that it began with.
    """
    left = {_workload(eviction.pod.pod) for eviction in move.to_evict}
    replacements = (node for node, id_ in planning.replacements.items() if id_ == move.id and not node.shape.leaving)
    placed = ((node, s.pod) for node in replacements for s in (*node.workloads, *planning.assumed_pods.get(node, ())))
    pods = (pod for node, pod in placed if pod.spec.node_name in ("", node.name))
    replicas = [pod for pod in pods if not pod.deleting and _workload(pod) in left]
    had, has = Counter(map(_workload, planned)), Counter(map(_workload, replicas))
    return replicas if all(has[workload] >= had[workload] > 0 for workload in left) else []


def _place_rivals(
    planning: PlanningState, nodes: Sequence[NodeState], but_not: str = ""
) -> dict[NodeState, list[PodState]]:
    most, placer = sum(node.free(PODS) for node in nodes), Placer(planning.cluster)
    others = ((s for s in group.pods if _workload(s.pod) != but_not) for group in planning.unplaced_groups)
    placer.place_on(pending_groups(s for pods in others for s in islice(pods, most)), nodes, required_rules)
    return placer.assumed_pods


def _workload(pod: Pod) -> str:
    """Returns a key that is the same for pods that can stand in for each other."""
    return pod.controller.uid if pod.controller and not keeps_its_name(pod) else f"pod/{pod.key}"
