"""Summing up a simulated cluster as an outcome."""

from collections import defaultdict
from collections.abc import Iterator

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import PROVISIONING, READY_FOR_PROVISIONING
from nodesmith.api.core.quantity import PODS, Resources, add_resources, readable_resources
from nodesmith.cluster.catalogue import Extras
from nodesmith.cluster.requests import pod_requests
from nodesmith.cluster.totals import Amounts, ExtraCost
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.outcome import NodeSummary, Outcome, SimulationCost, StayingNode, WaitingObject
from nodesmith.sim.setup import SimulationInput
from nodesmith.sim.simulation import Simulation
from nodesmith.sim.timeline import TimelineRecorder, dollars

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

    def summary(name: str, facts: list[str], price: float | None, *extras: Extras) -> NodeSummary:
        pool, type_, zone, capacity_type = facts
        load = requested[name].get(PODS, 0), Amounts.of(requested[name]), Amounts.of(room.get(name, {}))
        return NodeSummary(name, pool, type_, zone, capacity_type, price, *load, ExtraCost.of(extras))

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
    extras = ExtraCost.of([cloud.extras_billed()])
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
        rebuys=checkers.rebuys,
        rollbacks=checkers.rollbacks,
        cost=SimulationCost(*hourly, dollars(cloud.bill()), extras),
        time_pending=timeline.time_pending(),
        nodes=nodes,
        pending_pods=sorted(pod.key for pod in unbound),
        waiting=sorted(_waiting(cluster, timeline), key=lambda waiting: waiting.object),
        violations=list(checkers.violations),
        warnings=[],
        timeline=list(timeline.moments),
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
