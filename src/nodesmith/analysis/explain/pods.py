"""Where a pod runs or will go, or why every pool and node refuses it."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from nodesmith.analysis.explain.result import PodExplanation
from nodesmith.analysis.plan.departures import DepartureForecast
from nodesmith.analysis.plan.result import PlannedLaunch, PlannedMove, Round, Unschedulable
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodState
from nodesmith.planning.launch.options import LaunchOptions, pool_refusals
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.demand import not_refused
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.pools import launchable_pools
from nodesmith.scheduling.rules import refusal, refusal_everywhere

GROUPS_OF_NODES = 12
_TAKEN = Reason("RoomTaken", "the pod would fit, but other waiting pods come first")


class PodExplainer:
    """Explains pods. In depth, it asks every pool and node. Call `items` once the round has been played."""

    def __init__(self, cluster: Cluster, observed: ObservedState, keys: Sequence[str], *, in_depth: bool) -> None:
        states = [cluster.pods.all[key] for key in keys]
        self._cluster, self._pods = cluster, [state.pod for state in states]
        asking = [s for s in states if in_depth and not s.pod.spec.node_name and not refusal_everywhere(cluster, s)]
        self._of_pools = {state.pod.key: list(_unsuitable_pools(cluster, observed, state)) for state in asking}
        self._of_nodes = {state.pod.key: _node_refusals(cluster, state) for state in asking}
        departures = DepartureForecast(cluster, observed.missing_right)
        running = [pod for pod in self._pods if pod.spec.node_name]
        self._held = {pod.key: (*departures.blockers(pod), departures.wait_of(pod)) for pod in running}
        self._ways = {pod.key: departures.way_of(pod) for pod in running}
        self._successors = {uid: move.id for move in observed.moves for uid in move.successors}
        self._refused: dict[str, list[Reason]] = {}
        self._launches: dict[str, PlannedLaunch] = {}
        self._moves: dict[str, PlannedMove] = {}
        self._removals: dict[str, Reason] = {}

    def items(self, now: Round, unschedulable: Sequence[Unschedulable]) -> list[PodExplanation]:
        self._refused = {item.pod: item.reasons for item in unschedulable}
        launches = (*now.launches, *(launch for move in now.moves for launch in move.launches))
        self._launches = {launch.name: launch for launch in launches}
        self._moves = {name: move for move in now.moves for name in move.remove}
        self._removals = {removal.node: removal.reason for removal in now.removals}
        return list(map(self._item, self._pods))

    def _item(self, pod: Pod) -> PodExplanation:
        later = self._cluster.pods.all.get(pod.key)
        here, there = pod.spec.node_name, later.pod.spec.node_name if later else ""
        destination = there if there and there != here else None
        summary, reasons = self._running(pod, destination) if here else self._waiting(pod, destination)
        if destination in self._launches and not self._launches[destination].static:
            reasons += self._of_pools.get(pod.key, ())
        crowded_out = destination in self._launches or pod.key in self._refused
        refusals = {name: why for name, why in self._of_nodes.get(pod.key, {}).items() if crowded_out or why != _TAKEN}
        reasons += _grouped(refusals)
        return PodExplanation(pod.key, summary, reasons, here or None, destination, refusals, self._ways.get(pod.key))

    def _waiting(self, pod: Pod, destination: str | None) -> tuple[str, list[Reason]]:
        name = f"pod/{pod.key}"
        if destination:
            return "waits, and has a place", [self._place(destination)]
        if pod.key in self._refused:
            return "cannot run", list(self._refused[pod.key])
        if move := self._successors.get(pod.metadata.uid):
            return "waits, and has a place", [Reason("HeldForMove", f"move {move} holds a place for it", name)]
        if pod.deleting:
            return "is being deleted", [Reason("Deleting", "it needs no node", name)]
        if gates := ", ".join(gate.name for gate in pod.spec.scheduling_gates):
            message = f"the scheduler ignores it while it has the scheduling gates {gates}"
            return "is gated", [Reason("SchedulingGated", message, name, fix="remove the gates")]
        if pod.is_workload and (why := not_refused(self._cluster.pods.all[pod.key], self._cluster.now)):
            return "waits for its scheduler", [why]
        return "waits", [Reason("NodeBound", "it comes with one particular node, so no launch would help it", name)]

    def _running(self, pod: Pod, destination: str | None) -> tuple[str, list[Reason]]:
        here = pod.spec.node_name
        reasons = [Reason("Bound", f"it is bound to node {here}", f"node/{here}")]
        reasons += filter(None, self._held[pod.key])
        if move := self._moves.get(here):
            reasons.append(Reason(move.reason, f"node {here} is to go as {move.reason}", f"node/{here}"))
        if why := self._removals.get(here):
            reasons.append(Reason(why.code, f"node {here} is to go: {why.message}", f"node/{here}"))
        if pod.detached_from and not pod.deleting:
            return f"runs on {here}, detached from its ReplicaSet", reasons
        if destination:
            return f"runs on {here}, and is to be evicted", [*reasons, self._place(destination)]
        if pod.key in self._refused:
            return f"runs on {here}, which is going, and has no other place", [*reasons, *self._refused[pod.key]]
        return f"{'is stopping' if pod.deleting else 'runs'} on {here}", reasons

    def _place(self, name: str) -> Reason:
        if launch := self._launches.get(name):
            return _launch_reason(launch)
        if (node := self._cluster.nodes[name]).shape.starting and node.claim:
            return Reason("NodeOnItsWay", f"its place is on {name}, which is starting", f"nodeclaim/{node.claim.name}")
        return Reason("FitsNode", f"it fits on node {name}, though the scheduler may choose another", f"node/{name}")


def launch_in_words(launch: PlannedLaunch) -> str:
    return f"{launch.instance_type} ({launch.capacity_type}, {launch.zone}, ${launch.price:.4f} an hour)"


def _launch_reason(launch: PlannedLaunch) -> Reason:
    end = "as one of its replicas, and the pod fits there" if launch.static else "for it"
    message = f"nodepool {launch.node_pool} would launch {launch_in_words(launch)} {end}"
    return Reason("Launch", message, f"nodepool/{launch.node_pool}")


def _unsuitable_pools(cluster: Cluster, observed: ObservedState, state: PodState) -> Iterator[Reason]:
    pools, (group,) = launchable_pools(cluster, observed.launch_backoffs), pending_groups([state])
    while group.relax():
        pass
    options = LaunchOptions(cluster, pools.open, [group])
    suitable = options.suitable(state.cls, group.constraints)
    able = {own.template.pool.name for own in suitable if options.launchable(own, state.cls, group.volumes).any()}
    yield from (why for pool in options.pools if pool.name not in able for why in pool_refusals(options, pool, group))
    yield from pools.closed


def _node_refusals(cluster: Cluster, state: PodState) -> dict[str, Reason]:
    """Returns each node's refusal, the roomiest node first."""
    nodes = sorted(cluster.nodes.values(), key=lambda node: (-node.free(CPU), node.name))
    return {node.name: refusal(cluster, state, node) or _TAKEN for node in nodes}


def _grouped(refusals: Mapping[str, Reason]) -> Iterator[Reason]:
    """Yields one refusal for each rule, with the first node that it closes as the example."""
    # What follows ", and " is the node's own figure.
    groups = grouped(refusals, lambda name: (refusals[name].code, refusals[name].message.partition(", and ")[0]))
    ranked = sorted(groups.values(), key=len, reverse=True)
    for name, *others in ranked[:GROUPS_OF_NODES]:
        why, who = refusals[name], f"node {name}" + (f" and {len(others)} more like it" if others else "")
        yield replace(why, message=f"{who}: {why.message}", object=why.object or f"node/{name}")
    if rest := [name for group in ranked[GROUPS_OF_NODES:] for name in group]:
        codes = ", ".join(dict.fromkeys(refusals[name].code for name in rest))
        yield Reason("OtherNodes", f"the remaining {len(rest)} of the nodes refuse it too: {codes}")
