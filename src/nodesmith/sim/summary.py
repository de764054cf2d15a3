"""The nodes of a simulated cluster at one moment."""

from collections import defaultdict

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import PODS, Resources, add_resources, readable_resources
from nodesmith.cluster.catalogue import Extras
from nodesmith.cluster.requests import pod_requests
from nodesmith.cluster.totals import Amounts, ExtraCost
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.outcome import NodeSummary
from nodesmith.sim.timeline import dollars

_FACTS = (keys.NODE_POOL, keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)


def summarize_nodes(cluster: SimCluster) -> list[NodeSummary]:
    """With the instances that are paid for but have not joined, so that the prices add up to the bill."""
    requested: defaultdict[str, Resources] = defaultdict(dict)
    for pod in cluster.all(kinds.POD):
        if not pod.finished:
            add_resources(requested[pod.spec.node_name], pod_requests(pod.spec, pod.status))
    room = {node.name: readable_resources(node.status.allocatable) for node in cluster.all(kinds.NODE)}
    pools = {claim.status.provider_id: claim.pool_name for claim in cluster.all(kinds.NODE_CLAIM)}
    machines = cluster.provider.machines

    def summary(name: str, facts: list[str], price: float | None, *extras: Extras) -> NodeSummary:
        pool, type_, zone, market = facts
        amounts = Amounts.of(requested[name]), Amounts.of(room.get(name, {}))
        return NodeSummary(
            name, pool, type_, zone, market, price, requested[name].get(PODS, 0), *amounts, ExtraCost.of(extras)
        )

    unbilled = [
        summary(node.name, [node.metadata.labels.get(key, "") for key in _FACTS], None)
        for node in cluster.all(kinds.NODE)
        if node.spec.provider_id not in machines
    ]
    return unbilled + [
        summary(
            machine.node_name, [pools.get(provider_id, ""), *machine.offering], dollars(machine.price), machine.extras
        )
        for provider_id, machine in machines.items()
        if machine.gone_at is None
    ]
