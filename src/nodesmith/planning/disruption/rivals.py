"""Pending pods that a pool's limit keeps waiting, and that would take a replacement as soon as it joined."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import PODS
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.disruption.pool_limits import exceeded_resource
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.launch.limits import limit_in_words, room_under_limits
from nodesmith.planning.moves.move import Move
from nodesmith.planning.placement.pending import pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.state import PlanningState


def taken_by_pending_pods(
    planning: PlanningState, bought: Mapping[NodeState, Launch], *, trades: bool = False
) -> Reason | None:
    """Why the launches would not hold their own pods. Call it within a trial that has their nodes.

    With `trades`, one workload's pods may lose their places to its own pending replicas.
    """
    cluster = planning.cluster
    pools = {launch.pool.name: launch.pool for launch in bought.values() if planning.unplaced_groups}
    passed = {name: exceeded_resource(room_under_limits(cluster, pool)) for name, pool in pools.items()}
    if not (above := [node for node, launch in bought.items() if passed.get(launch.pool.name)]):
        return None
    own = pending_groups(state for node in above for state in bought[node].pods)
    with cluster.trial():
        rivals = _seat_rivals(planning, above)
        Placer(cluster).place_on(own, above, required_rules)
    losers = {_workload(state.pod) for group in waiting(own) for state in group.pods}
    if trades and len(losers) == 1:
        with cluster.trial():
            rivals = _seat_rivals(planning, above, but_not=min(losers))
    if not (losers and rivals):
        return None
    node, (rival, *_) = next(iter(rivals.items()))
    pool, key = bought[node].pool, rival.pod.key
    limit, fix = limit_in_words(pool, passed[pool.name])
    message = f"nodepool {pool.name} is at its limit of {limit}, and pending pod {key} would take the replacement"
    return Reason("LimitReached", message, f"pod/{key}", fix=fix)


def traded_for(planning: PlanningState, party: Move, planned: Iterable[Pod]) -> list[Pod]:
    """The replicas that have places on the move's replacements, if they make up for every pod that it has left.

    `planned` are the pods that it began with.
    """
    left = {_workload(trip.pod.pod) for trip in party.to_evict}
    replacements = (node for node, id_ in planning.replacements.items() if id_ == party.id and not node.shape.leaving)
    seated = (
        (node, s.pod) for node in replacements for s in (*node.workloads, *planning.placer.assumed_pods.get(node, ()))
    )
    pods = (pod for node, pod in seated if pod.spec.node_name in ("", node.name))
    replicas = [pod for pod in pods if not pod.deleting and _workload(pod) in left]
    had, has = Counter(map(_workload, planned)), Counter(map(_workload, replicas))
    return replicas if all(has[workload] >= had[workload] > 0 for workload in left) else []


def _seat_rivals(
    planning: PlanningState, nodes: Sequence[NodeState], but_not: str = ""
) -> dict[NodeState, list[PodState]]:
    most, placer = sum(node.free(PODS) for node in nodes), Placer(planning.cluster)
    others = ((s for s in group.pods if _workload(s.pod) != but_not) for group in planning.unplaced_groups)
    placer.place_on(pending_groups(s for pods in others for s in islice(pods, most)), nodes, required_rules)
    return placer.assumed_pods


def _workload(pod: Pod) -> str:
    """It is the same for pods that can stand in for each other."""
    return pod.controller.uid if pod.controller and not keeps_its_name(pod) else f"pod/{pod.key}"
