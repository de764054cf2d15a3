"""The pods that need a place, and the places that they have on the nodes that exist or are on their way."""

from collections.abc import Container, Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property, partial
from itertools import chain

from nodesmith.api.core.pods import DEFAULT_SCHEDULER, Pod
from nodesmith.api.karpenter import INSTANCE_TERMINATING
from nodesmith.api.pool_settings import FORCE, pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.planning.placement.placer import Placer, PodsDueOnNode, required_rules
from nodesmith.planning.placement.planned_for import place_as_recorded, planned_quotas
from nodesmith.planning.rules.drain import keeps_its_name, last_call_of, queued_behind
from nodesmith.planning.rules.eviction import PDB_EXHAUSTED, covering, termination_deadline, verdict_on
from nodesmith.planning.rules.not_ready import is_not_ready

LEAD_TIME = timedelta(minutes=3)  # about how long a node takes to arrive
WORTH_WAITING = timedelta(seconds=45)
OVERDUE = timedelta(seconds=15)
SLOWEST_START = timedelta(minutes=10)
FAR_BEHIND = 50  # untried pods, which is about a second of the scheduler's work
TRIED_WITHIN = timedelta(minutes=5)


def gather_demand(cluster: Cluster, refused: Container[str], *, untried_too: bool = False) -> list[PodState]:
    """Returns the pods that need a place. Call it within a trial: it lifts those that are about to leave their nodes.

    `refused` holds the UIDs of those that the scheduler keeps refusing, which are left out.
    `untried_too` adds pods that kube-scheduler is about to look at. They count too when it has fallen behind.
    """
    demand, untried_too = [], untried_too or _scheduler_is_behind(cluster)
    for state in cluster.unbound:
        pod = state.pod
        if pod.deleting or not pod.is_workload or pod.spec.scheduling_gates:
            continue
        if nominated := cluster.nodes.get(pod.status.nominated_node_name):
            cluster.put(state, nominated)  # the scheduler is making room for it there
        elif pod.metadata.uid in refused and not state.volumes.selected_node:
            continue
        elif pod.unschedulable or _awaits_its_volume(state) or (untried_too and _about_to_be_tried(pod, cluster.now)):
            demand.append(state)
    stalled = _StalledPdbs(cluster)
    for node in list(cluster.nodes.values()):
        if node.shape.leaving:
            demand += _displace(cluster, node, stalled)
    for state, host in stopping_soon(cluster):
        cluster.lift(state, host)
    return demand


def not_refused(state: PodState, now: datetime) -> Reason | None:
    """Returns why an unbound pod that its scheduler has not refused is no demand."""
    pod, scheduler = state.pod, state.pod.spec.scheduler_name
    if pod.unschedulable or pod.status.nominated_node_name or _awaits_its_volume(state) or _about_to_be_tried(pod, now):
        return None
    message = f"{scheduler} has not marked it Unschedulable, so no node is held or launched for it"
    fix = f"check that {scheduler} is running, and whether a queue or quota holds the pod back"
    return Reason("NotRefused", message, f"pod/{pod.key}", fix=fix)


def _about_to_be_tried(pod: Pod, now: datetime) -> bool:
    """Whether it is a young pod of kube-scheduler's. Other schedulers leave a pod unmarked on purpose."""
    created = pod.metadata.creation_timestamp
    return pod.spec.scheduler_name == DEFAULT_SCHEDULER and (created is None or now - created < TRIED_WITHIN)


def _awaits_its_volume(state: PodState) -> bool:
    """Whether the scheduler is waiting for the pod's volume. It reports the end of that wait as an error."""
    scheduled = state.pod.status.condition("PodScheduled") if state.volumes.selected_node else None
    return bool(state.volumes.selected_node) and (scheduled is None or scheduled.reason != "SchedulerError")


def _scheduler_is_behind(cluster: Cluster) -> bool:
    """Whether a rush is on, which is better planned whole. kube-scheduler refuses only about 50 pods a second."""
    refusing, untried = False, 0
    for pod in (state.pod for state in cluster.unbound):
        if pod.unschedulable:
            refusing |= pod.spec.scheduler_name == DEFAULT_SCHEDULER
        elif pod.status.condition("PodScheduled") is None and pod.is_workload:
            untried += _about_to_be_tried(pod, cluster.now)
    return refusing and untried >= FAR_BEHIND


def stopping_soon(cluster: Cluster) -> Iterator[tuple[PodState, NodeState]]:
    """Yields the terminating pods on nodes that stay, whose room is better waited for than bought.

    Only its kubelet ends a pod, so one on a node that is not Ready may stay for as long as the node does.
    """
    for state in cluster.pods.terminating.values():
        host = cluster.nodes.get(state.pod.spec.node_name)
        if host and not (host.shape.leaving or is_not_ready(host)) and _nearly_gone(cluster, state):
            yield state, host


def place_on_existing(placer: Placer, groups: Sequence[PendingGroup]) -> None:
    """Places pods on the claims that were bought for them, and then wherever the scheduler could right now."""
    nodes = [node for node in placer.cluster.nodes.values() if not node.shape.leaving]
    # The scheduler has set aside the room of a pod whose volume is being provisioned.
    chosen = [group for group in waiting(groups) if group.pods[0].volumes.selected_node]
    placer.place_on(chosen, nodes, required_rules)
    place_as_recorded(placer, groups, nodes)
    if waiting(groups):
        # Occupied nodes come first, so that an empty one is held only when it is needed.
        ready = sorted((node for node in nodes if not node.shape.starting), key=lambda n: (not n.workloads, n.name))
        placer.place_on(groups, ready, required_rules, whole_groups=True)
        # A spread fills its domains in step, so places of the one sort open places of the other.
        if spread := [group for group in waiting(groups) if group.minds_domains]:
            recorded = planned_quotas(nodes, spread)
            own = (group for group in spread if recorded[group])
            plan = {g: chain(recorded[g], map(partial(PodsDueOnNode, count=len(g.pods)), ready)) for g in own}
            placer.fill_quotas(dict(plan), required_rules)


class _StalledPdbs:
    """PDBs that would allow nothing even once the pods that are only starting have become ready."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._verdicts: dict[str, bool] = {}

    def blocks(self, pod: Pod) -> bool:
        (pdb,) = covering(pod, self._cluster.pdbs_in(pod.metadata.namespace))
        if pdb.key not in self._verdicts:
            lost = sum(bool(covering(other, [pdb])) for other in self._long_unready)
            self._verdicts[pdb.key] = lost > 0 and pdb.status.expected_pods - lost <= pdb.status.desired_healthy
        return self._verdicts[pdb.key]

    @cached_property
    def _long_unready(self) -> list[Pod]:
        def since(pod: Pod) -> datetime:
            ready = pod.status.condition("Ready")
            return (ready and ready.last_transition_time) or pod.metadata.creation_timestamp or self._cluster.now

        pods = (state.pod for state in self._cluster.pods.all.values())
        return [p for p in pods if not (p.ready or p.deleting) and self._cluster.now - since(p) > SLOWEST_START]


def _displace(cluster: Cluster, node: NodeState, stalled: _StalledPdbs) -> Iterator[PodState]:
    pods = [state.pod for state in node.workloads if not state.pod.deleting]
    held = {pod.key: pod for pod in pods if not _will_leave(cluster, node, pod, stalled)}
    if held:
        last_call = last_call_of(node.claim)
        queued = (pod for pod in pods if queued_behind(held.values(), pod, last_call))
        held |= {pod.key: pod for pod in queued if not _is_forced_soon(cluster, node, pod)}
    if held and is_not_ready(node):  # with no kubelet to end them, stopping pods last as long as the node
        held |= {state.pod.key: state.pod for state in node.workloads if state.pod.deleting}
    for state in node.pods.values():
        pod = state.pod
        if pod.is_workload and pod.key not in held:
            cluster.lift(state, node)
            # Most owners replace a pod as soon as it starts to terminate. A StatefulSet waits until it is gone.
            if pod.controller and (not pod.deleting or keeps_its_name(pod)):
                yield state


def _is_forced_soon(cluster: Cluster, node: NodeState, pod: Pod) -> bool:
    deadline = termination_deadline(node.claim) if node.claim else None
    grace = pod.spec.termination_grace_period_seconds
    return deadline is not None and (deadline - cluster.now - LEAD_TIME).total_seconds() <= grace


def _will_leave(cluster: Cluster, node: NodeState, pod: Pod, stalled: _StalledPdbs) -> bool:
    """Whether the pod is about to leave a deleted node, and is not kept there by a rule of the user's."""
    soon = cluster.now + LEAD_TIME
    if _is_forced_soon(cluster, node, pod) or (node.claim and node.claim.status.is_true(INSTANCE_TERMINATING)):
        return True
    verdict = verdict_on(cluster, pod, soon)
    settings = pool_settings(cluster.pools.get(node.claim.pool_name) if node.claim else None)
    if verdict.annotation:
        return False
    if (refusal := verdict.pdb_refusal) is None or verdict.may_bypass_pdb:
        return True
    deletions = (obj.metadata.deletion_timestamp for obj in (node.claim, node.node) if obj)
    timeout = min(filter(None, deletions), default=cluster.now) + settings.drain_timeout
    if verdict.moved_by_operator:
        return cluster.now < timeout
    if settings.on_drain_timeout == FORCE and (timeout <= soon or settings.max_eviction_attempts):
        return True
    return refusal.code == PDB_EXHAUSTED and cluster.now < timeout and not stalled.blocks(pod)


def _nearly_gone(cluster: Cluster, state: PodState) -> bool:
    # After a rollback the successor of an evicted pod must wait for the old room, which may take longer.
    cause = state.pod.status.condition("DisruptionTarget")
    evicted = cause is not None and cause.reason == "EvictionByEvictionAPI"
    due = state.pod.metadata.deletion_timestamp
    patience = SLOWEST_START if evicted else WORTH_WAITING
    return due is not None and cluster.now - OVERDUE < due <= cluster.now + patience
