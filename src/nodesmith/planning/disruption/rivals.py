"""Pending pods that a pool's limit keeps waiting, and that would take a replacement as soon as it joined."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from nodesmith.api.pods import Pod
from nodesmith.api.quantity import PODS
from nodesmith.api.reason import Reason
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.backlog import backlogs_of, waiting
from nodesmith.planning.buying.launches import Launch
from nodesmith.planning.buying.limits import limit_in_words, room_under_limits
from nodesmith.planning.disruption.pool_limits import exceeded
from nodesmith.planning.disruption.stage import Stage
from nodesmith.planning.drain import keeps_its_name
from nodesmith.planning.seating import Seating, as_the_scheduler_would


def outrun(stage: Stage, bought: Mapping[NodeState, Launch]) -> Reason | None:
    """Why the launches would not hold their own pods. Call it within a trial that has their nodes."""
    cluster = stage.cluster
    pools = {launch.pool.name: launch.pool for launch in bought.values() if stage.unseated}
    passed = {name: exceeded(room_under_limits(cluster, pool)) for name, pool in pools.items()}
    if not (above := [node for node, launch in bought.items() if passed.get(launch.pool.name)]):
        return None
    most = sum(node.free(PODS) for node in above)
    rivals = backlogs_of(state for backlog in stage.unseated for state in islice(backlog.pods, most))
    own = backlogs_of(state for node in above for state in bought[node].pods)
    with cluster.trial():
        (seating := Seating(cluster)).anywhere(rivals, above, as_the_scheduler_would)
        Seating(cluster).anywhere(own, above, as_the_scheduler_would)
    if not (seating.guests and waiting(own)):
        return None
    node, (rival, *_) = next(iter(seating.guests.items()))
    pool, key = bought[node].pool, rival.pod.key
    limit, fix = limit_in_words(pool, passed[pool.name])
    message = f"nodepool {pool.name} is at its limit of {limit}, and pending pod {key} would take the replacement"
    return Reason("LimitReached", message, f"pod/{key}", fix=fix)


def can_give_way(stage: Stage, pods: Iterable[PodState]) -> bool:
    """Whether each of the pods would preempt those that are waiting, or only trade places with one of its own."""
    rivals = [backlog.pods[0].pod for backlog in stage.unseated]
    short = {pod.controller.uid for pod in rivals if pod.controller and not keeps_its_name(pod)}
    return all(_preempts(s.pod, rivals) or (s.pod.controller and s.pod.controller.uid in short) for s in pods)


def _preempts(pod: Pod, others: Sequence[Pod]) -> bool:
    return pod.spec.preemption_policy != "Never" and all(other.spec.priority < pod.spec.priority for other in others)
