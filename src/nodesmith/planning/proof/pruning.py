"""What the exhaustive search can know without trying."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.scheduling.neighbour_rules import neighbour_refusal
from nodesmith.scheduling.node_rules import copies_with_room, fixed_refusal, port_refusal, resource_refusal


def open_nodes(cluster: Cluster, cls: PodClass, nodes: Iterable[NodeState]) -> list[NodeState]:
    """Leaves out those whose refusal no other pod's arrival could lift."""
    needs = cls.needs
    apart = Constraints(anti_affinity=needs.required.anti_affinity)
    return [
        node
        for node in nodes
        if not (
            resource_refusal(needs, node)
            or fixed_refusal(needs, needs.required, node.shape)
            or port_refusal(needs, node)
            or neighbour_refusal(cluster.topology, cls, apart, node.shape.labels, per_host=True)
        )
    ]


def lacks_room(classes: Iterable[PodClass], nodes: Mapping[PodClass, Sequence[NodeState]]) -> bool:
    """Whether one class, or all of them together, need more than is left on the nodes that they can use."""
    counts, usable = Counter(classes), set[NodeState]()
    for cls, count in counts.items():
        copies = {node: room for node in nodes[cls] if (room := copies_with_room(cls.needs, node))}
        if sum(copies.values()) < count:
            return True
        usable.update(copies)
    return any(
        sum(cls.requests.get(resource, 0) * count for cls, count in counts.items())
        > sum(max(node.free(resource), 0) for node in usable)
        for resource in (CPU, MEMORY)
    )


def circles(classes: Collection[PodClass]) -> dict[PodClass, frozenset[PodClass]]:
    """For each class, those whose order can bear on it. Pods that only compete for hosts fit in any order."""
    circle = dict.fromkeys(classes, frozenset[PodClass]())
    for cls in classes:
        required = cls.needs.required
        timely = [
            *replace(required, anti_affinity=()).queries(),
            *(q for q in required.anti_affinity if not q.per_host),
        ]
        for other in classes:
            if any(query in other.counted_by for query in timely):
                joined = circle[cls] | circle[other] | {cls, other}
                circle |= dict.fromkeys(joined, joined)
    return circle
