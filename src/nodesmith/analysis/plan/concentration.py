"""Finds where one node or zone holds most of a workload's replicas or of the bill."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from nodesmith.analysis.plan.result import Concentration
from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.inputs.stand_ins import workload_name
from nodesmith.planning.rules.lost_work import runs_to_completion

BILL = "bill"
_ByNode = Mapping[str, float]
"""Replicas, or dollars an hour."""


def concentrations(before: Cluster, settled: Cluster) -> list[Concentration]:
    """Returns those of the settled cluster: the bill's, and then the workloads' with the largest share first."""
    was, found = _amounts(before), []
    zones = {node.shape.labels.get(keys.ZONE) for node in settled.nodes.values()}
    for what, amounts in _amounts(settled).items():
        for domain, place, held in _majorities(settled, amounts):
            if domain == "zone" and len(zones) == 1 and what != BILL:
                continue  # the bill's says it for all
            earlier = _by_domain(before, was.get(what, {}), domain)
            share = max(earlier.values()) / sum(earlier.values()) if earlier else None
            total = round(sum(amounts.values()), 6)
            found.append(Concentration(what, domain, place, round(held, 6), total, share and round(share, 6)))
    return sorted(found, key=lambda one: (one.of != BILL, -one.held / one.total, -one.total, one.of))


def workload_concentration(cluster: Cluster, name: str, pods: Iterable[Pod]) -> Iterator[Reason]:
    """Yields a reason for the node and for the zone that has most of these pods now."""
    replicas = Counter(pod.spec.node_name for pod in pods if _is_replica(pod) and pod.spec.node_name in cluster.nodes)
    for domain, place, held in _majorities(cluster, replicas) if replicas.total() > 1 else ():
        message = f"{domain} {place} has {held:g} of the {replicas.total()} replicas that have a node"
        key = keys.HOSTNAME if domain == "node" else keys.ZONE
        yield Reason("Concentrated", message, name, fix=f"give the pods a topology spread constraint on {key}")


def _is_replica(pod: Pod) -> bool:
    return pod.is_workload and pod.controller is not None and not (pod.deleting or runs_to_completion(pod))


def _amounts(cluster: Cluster) -> dict[str, _ByNode]:
    """The bill and each workload's replicas, by node. What has a single pod cannot be spread, and is left out."""
    replicas: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node in cluster.nodes.values():
        for state in node.workloads:
            if _is_replica(pod := state.pod):
                replicas[workload_name(pod)][node.name] += 1
    found: dict[str, _ByNode] = {name: counts for name, counts in replicas.items() if counts.total() > 1}
    if sum(len(node.workloads) for node in cluster.nodes.values()) > 1:
        found[BILL] = {node.name: price for node in cluster.nodes.values() if (price := cluster.price_of(node))}
    return found


def _majorities(cluster: Cluster, amounts: _ByNode) -> Iterator[tuple[str, str, float]]:
    """Yields the node that has over half, and the zone that does unless it has no more than that node."""
    least = sum(amounts.values()) / 2
    for domain in ("node", "zone"):
        place, held = max(_by_domain(cluster, amounts, domain).items(), key=lambda item: item[1], default=("", 0))
        if place and round(held - least, 9) > 0:
            least = held
            yield domain, place, held


def _by_domain(cluster: Cluster, amounts: _ByNode, domain: str) -> _ByNode:
    if domain == "node":
        return amounts
    by_zone: defaultdict[str, float] = defaultdict(float)
    for name, amount in amounts.items():
        by_zone[cluster.nodes[name].shape.labels.get(keys.ZONE, "")] += amount
    return by_zone
