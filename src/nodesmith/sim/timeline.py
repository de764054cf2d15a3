"""Recording a run, and summing it up as an outcome."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from structlog.typing import EventDict

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import PROVISIONING, READY_FOR_PROVISIONING
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import PODS, Resources, add_resources, readable_resources
from nodesmith.api.reasons import some
from nodesmith.cluster.catalogue import InstanceSurcharges
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.cluster.totals import CpuAndMemory, DiskAndAddressCost
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.observer import CLOUD, ApiChange, EvictionCause, SimObserver, VirtualMachine
from nodesmith.sim.outcome import (
    DETACHED_MESSAGE,
    Event,
    NodeSummary,
    Outcome,
    PendingTimes,
    SimulationCost,
    StayingNode,
    TimelineEntry,
    WaitingObject,
)
from nodesmith.sim.setup import SimulationInput
from nodesmith.sim.simulation import Simulation


class TimelineRecorder(SimObserver):
    """An observer that records a run's launches, evictions and moves, its cost, and its pods' waits."""

    def __init__(self, cluster: SimCluster) -> None:
        self.moments: list[TimelineEntry] = []
        self.counts: Counter[Event] = Counter()
        self.first_cost = self.peak_cost = self._cost = dollars(cluster.provider.hourly_cost)
        self.refusals: dict[str, str] = {}  # by pod, the controller's last message on why it can launch nothing for it
        self.nodes_before = summarize_nodes(cluster)
        self._cluster, self._cloud, self._now = cluster, cluster.provider, asyncio.get_running_loop().time
        self._interrupted: set[VirtualMachine] = set()
        self._pending_since = {pod.key: 0.0 for pod in cluster.all(kinds.POD) if _pending(pod)}
        self._waits: list[float] = []
        self._sources: dict[str, str] = {}  # by move
        self._halts: set[str] = set()
        cluster.observe(self)

    def note(self, event: Event, **facts: str) -> None:
        self.counts[event] += 1
        self.moments.append(TimelineEntry(round(self._now(), 3), event, self._cost, **facts))

    def note_step(self, do: Callable[[], str]) -> None:
        """Does the step, and puts its words ahead of whatever it caused at once."""
        position, cost = len(self.moments), self._cost
        self.moments.insert(position, TimelineEntry(round(self._now(), 3), "step", cost, do()))

    def note_log(self, line: EventDict) -> None:
        """Takes the controller's reasons from its log."""
        match line:
            case {"event": "disrupting nodes", "move": move, "nodes": nodes, "reason": reason, "saving": saving}:
                self._sources[move] = some(nodes)
                gain = f", to save ${saving:.4f} an hour" if saving > 0 else ""
                pods, cost = line["pods"], line["evictionCost"]
                moved = f", moving {pods} pod{'s' * (pods > 1)}" if pods else ""
                priced = f" (priced at ${cost:.4f})" if cost else ""
                self.note("move", message=f"{reason.lower()}: remove {self._sources[move]}{gain}{moved}{priced}")
            case {"event": "resuming move", "move": move, "nodes": nodes}:
                self._sources[move] = some(nodes)
                self.note("step", message=f"resume the removal of {self._sources[move]}")
            case {"event": "extending move", "move": move, "why": why}:
                self.note("step", message=f"extend the removal of {self._sources[move]}: {why}")
            case {"event": "rolling back move", "move": move, "why": why}:
                self.note("rollback", message=f"the removal of {self._sources[move]}: {why}")
            case {"event": "returning a node to service", "NodeClaim": {"name": name}}:
                claim = self._cluster.get(kinds.NODE_CLAIM, name)
                node = claim.status.node_name if claim else name
                self.note("rollback", node=node, message=f"the removal of {node}: an earlier controller began it")
            case {"event": "deleting nodeclaim", "why": why} if not why.startswith("move "):
                self.note("remove", node=line.get("Node", line["NodeClaim"])["name"], message=why)
            case {"event": "halted a roll", "why": why} if why not in self._halts:
                self._halts.add(why)
                self.note("step", message=why)
            case {"event": "could not schedule pod", "Pod": pod, "why": why}:
                self.refusals["{namespace}/{name}".format_map(pod)] = why

    def changed(self, change: ApiChange) -> None:
        if change.kind is kinds.NODE_OVERLAY:
            self._note_cost()
        pod = change.new or change.old
        if not isinstance(pod, Pod):
            return
        if isinstance(change.old, Pod) and bool(change.old.detached_from) != bool(pod.detached_from):
            self._note_detachment(pod)
        if change.new and _pending(pod):
            self._pending_since.setdefault(pod.key, self._now())
        elif (since := self._pending_since.pop(pod.key, None)) is not None:
            self._waits.append(self._now() - since)
            self.refusals.pop(pod.key, None)

    def evicted(self, pod: Pod, cause: EvictionCause, author: str, preemptor: Pod | None) -> None:
        if preemptor:
            self.note("preempt", pod=pod.key, node=pod.spec.node_name, message=f"for {preemptor.key}")
        elif not pod.detached_from:  # or else it was counted when it was detached
            why = "by a NoExecute taint" if cause == "taint" else ""
            self.note("evict", pod=pod.key, node=pod.spec.node_name, message=why)

    def launched(self, machine: VirtualMachine) -> None:
        self._note_machine("launch", machine, "")

    def terminating(self, machine: VirtualMachine, author: str) -> None:
        if author == CLOUD:
            self._interrupted.add(machine)

    def terminated(self, machine: VirtualMachine) -> None:
        self._note_machine("terminate", machine, "interrupted" if machine in self._interrupted else "")

    def time_pending(self) -> PendingTimes:
        waits = sorted([*self._waits, *(self._now() - since for since in self._pending_since.values())])
        ranks = (math.ceil(share * len(waits)) - 1 for share in (0.5, 0.95, 1))
        percentiles = (round(waits[rank], 1) if waits else 0 for rank in ranks)
        return PendingTimes(len(waits), round(math.fsum(waits), 1), *percentiles)

    def _note_detachment(self, pod: Pod) -> None:
        if pod.detached_from:
            self.note("evict", pod=pod.key, node=pod.spec.node_name, message=DETACHED_MESSAGE)
        else:
            self.note("step", message=f"put pod {pod.key} back in its ReplicaSet")

    def _note_cost(self) -> None:
        self._cost = dollars(self._cloud.hourly_cost)
        self.peak_cost = max(self.peak_cost, self._cost)

    def _note_machine(self, event: Event, machine: VirtualMachine, message: str) -> None:
        self._note_cost()
        self.note(event, node=machine.node_name, message=message, **machine.offering._asdict())


def dollars(amount: float) -> float:
    return round(amount, 6)


def _pending(pod: Pod) -> bool:
    return not pod.spec.node_name and pod.is_workload and not pod.deleting


_FACTS = (keys.NODE_POOL, keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)


def summarize_nodes(cluster: SimCluster) -> list[NodeSummary]:
    """The nodes now, with the instances that have not joined, so that the prices add up to the bill."""
    requested: defaultdict[str, Resources] = defaultdict(dict)
    for pod in cluster.all(kinds.POD):
        if not pod.finished:
            add_resources(requested[pod.spec.node_name], pod_requests(pod.spec, pod.status))
    room = {node.name: readable_resources(node.status.allocatable) for node in cluster.all(kinds.NODE)}
    pools = {claim.status.provider_id: claim.pool_name for claim in cluster.all(kinds.NODE_CLAIM)}
    machines = cluster.provider.machines

    def summary(name: str, facts: list[str], price: float | None, *extras: InstanceSurcharges) -> NodeSummary:
        pool, type_, zone, capacity_type = facts
        load = requested[name].get(PODS, 0), CpuAndMemory.of(requested[name]), CpuAndMemory.of(room.get(name, {}))
        return NodeSummary(name, pool, type_, zone, capacity_type, price, *load, DiskAndAddressCost.of(extras))

    foreign = (node for node in cluster.all(kinds.NODE) if node.spec.provider_id not in machines)
    unbilled = [summary(node.name, [node.metadata.labels.get(key, "") for key in _FACTS], None) for node in foreign]
    live = ((pools.get(provider_id, ""), m) for provider_id, m in machines.items() if m.gone_at is None)
    return unbilled + [summary(m.node_name, [pool, *m.offering], dollars(m.price), m.extras) for pool, m in live]


def summarize_run(
    setup: SimulationInput, seconds: float, simulation: Simulation, timeline: TimelineRecorder, checkers: CheckerSuite
) -> Outcome:
    """The outcome of a run that has just ended, with no warnings yet."""
    cluster, cloud, counts = simulation.cluster, simulation.cluster.provider, timeline.counts
    reasons = simulation.operator.disruption.reasons.latest if simulation.operator else {}
    nodes, hourly = summarize_nodes(cluster), (timeline.first_cost, dollars(cloud.hourly_cost), timeline.peak_cost)
    extras = DiskAndAddressCost.of([cloud.extras_billed()])
    unbound = (pod for pod in cluster.all(kinds.POD) if not (pod.spec.node_name or pod.finished or pod.deleting))
    return Outcome(
        start=setup.start,
        seconds=seconds,
        seed=simulation.seed,
        prices=setup.catalogue.source,
        launches=counts["launch"],
        deletions=counts["terminate"],
        evictions=counts["evict"],
        preemptions=counts["preempt"],
        rebuys=checkers.record.rebuys,
        rollbacks=checkers.record.rollbacks,
        cost=SimulationCost(*hourly, dollars(cloud.bill()), extras),
        time_pending=timeline.time_pending(),
        nodes=nodes,
        pending_pods=sorted(pod.key for pod in unbound),
        waiting=sorted(_waiting(cluster, timeline), key=lambda waiting: waiting.object),
        violations=list(checkers.violations),
        warnings=[],
        timeline=list(timeline.moments),
        nodes_before=timeline.nodes_before,
        staying=[StayingNode(node.name, reasons[node.name]) for node in nodes if node.name in reasons],
    )


def _waiting(cluster: SimCluster, timeline: TimelineRecorder) -> Iterator[WaitingObject]:
    for pod in cluster.all(kinds.POD):
        if pod.status.phase == "Pending" and not pod.deleting:
            verdict = pod.status.condition("PodScheduled")
            why = timeline.refusals.get(pod.key) or (verdict and (verdict.message or verdict.reason))
            if pod.spec.node_name:
                why = "it has a node, but has not started"
            yield WaitingObject(f"pod/{pod.key}", why or f"{pod.spec.scheduler_name} has not looked at it")
    for buffer in cluster.all(kinds.CAPACITY_BUFFER):
        conditions = filter(None, map(buffer.status.condition, (READY_FOR_PROVISIONING, PROVISIONING)))
        if lack := next((c for c in conditions if c.status == "False" and c.reason != "BufferEmpty"), None):
            yield WaitingObject(f"capacitybuffer/{buffer.key}", lack.message)
    yield from (WaitingObject(name, message) for name, message in cluster.refusals.items())
