"""The rules that look at other pods: affinity, anti-affinity and topology spread."""

from collections.abc import Collection, Mapping, Sequence

from nodesmith.api.reasons import Reason
from nodesmith.cluster.needs import Constraints, PodQuery, Spread
from nodesmith.cluster.state import PodClass
from nodesmith.cluster.topology import Topology

Reach = Mapping[str, Collection[str]]
"""By topology key, the domains in which a node could be bought for a pod.

kube-scheduler spreads only over domains that have a node. Given a reach, a spread must hold over these domains too,
and over one more empty host.
"""


def neighbour_refusal(
    topology: Topology,
    cls: PodClass,
    constraints: Constraints,
    labels: Mapping[str, str],
    reach: Reach | None = None,
    *,
    per_host: bool | None = None,
) -> Reason | None:
    """`per_host` restricts the check to the rules about single hosts, or to those about wider domains."""
    for spread in constraints.spreads:
        if per_host in (None, spread.query.per_host) and (why := _spread_refusal(topology, cls, spread, labels, reach)):
            return why
    for group in constraints.affinity:
        if why := _affinity_refusal(topology, cls, [q for q in group if per_host in (None, q.per_host)], labels):
            return why
    for query in constraints.anti_affinity:
        if per_host in (None, query.per_host) and labels.get(query.key) in topology.tallies[query].counts:
            return Reason("PodAntiAffinity", f"the pod's anti-affinity shuns {query} in {_place(query, labels)}")
    for query, tally in cls.counted_by.items():
        repelled = tally.repellers and labels.get(query.key) in tally.repellers
        if repelled and per_host in (None, query.per_host) and query.selects(cls.identity):
            return Reason("PodAntiAffinity", f"a pod in {_place(query, labels)} has an anti-affinity to {query}")
    return None


def spread_floor(topology: Topology, spread: Spread, reach: Reach | None = None) -> int:
    """The count in the emptiest domain."""
    query = spread.query
    if query.scope is None or (reach is not None and query.per_host):
        return 0
    counts = topology.tallies[query].counts
    domains: Collection[str] = topology.domains[query.scope].sizes[query.key]
    if reach and query.key in reach:
        domains = {*domains, *reach[query.key]}
    if len(domains) < spread.min_domains or len(domains) > len(counts):
        return 0
    return min((counts.get(domain, 0) for domain in domains), default=0)


def _spread_refusal(
    topology: Topology, cls: PodClass, spread: Spread, labels: Mapping[str, str], reach: Reach | None
) -> Reason | None:
    query = spread.query
    if query.key not in labels:
        return Reason("TopologySpread", f"the pod's topology spread needs a node with the label {query.key}")
    joins = query in cls.counted_by or query.selects(cls.identity)
    count = topology.tallies[query].counts.get(labels[query.key], 0) + joins
    if count <= spread.max_skew or (skew := count - spread_floor(topology, spread, reach)) <= spread.max_skew:
        return None
    where = _place(query, labels)
    return Reason(
        "TopologySpread",
        f"the pod's topology spread allows a skew of {spread.max_skew}, and {where} would make it {skew}",
    )


def _affinity_refusal(
    topology: Topology, cls: PodClass, group: Sequence[PodQuery], labels: Mapping[str, str]
) -> Reason | None:
    for query in group:
        if query.key not in labels:
            return Reason("PodAffinity", f"the pod's affinity needs a node with the label {query.key}")
    unmet = next((query for query in group if labels[query.key] not in topology.tallies[query].counts), None)
    if unmet is None:
        return None
    if unmet in cls.counted_by and not any(topology.tallies[query].counts for query in group):
        return None  # the first of a group that wants its own company may start anywhere
    return Reason("PodAffinity", f"the pod's affinity needs {unmet} in {_place(unmet, labels)}")


def _place(query: PodQuery, labels: Mapping[str, str]) -> str:
    return "that node" if query.per_host else f"{query.key}={labels[query.key]}"
