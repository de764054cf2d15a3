"""The nodes of a model at one moment, and the same nodes compared across moments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.analysis.plan.result import DiskAndAddressTotals, NodeCounts, NodeLoad, PlannedNode, PoolCost, TypeCount
from nodesmith.api import keys
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceSurcharges
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.cluster.totals import CpuAndMemory, DiskAndAddressCost

NodesByName = dict[str, PlannedNode]
"""By name, each with its load at that moment as `before`."""


class BillTotals(NamedTuple):
    """The bill and the number of nodes at a plan's three moments."""

    before: float
    after: float
    settled: float
    nodes: NodeCounts


def dollars(amounts: Iterable[float]) -> float:
    """Returns their sum, whatever their order."""
    return round(math.fsum(amounts), 8) + 0.0  # never -0.0


def describe(cluster: Cluster, node: NodeState) -> PlannedNode:
    labels = node.shape.labels
    return PlannedNode(
        name=node.name,
        node_pool=node.pool_name,
        instance_type=labels.get(keys.INSTANCE_TYPE, ""),
        zone=labels.get(keys.ZONE, ""),
        capacity_type=labels.get(keys.CAPACITY_TYPE, ""),
        price=cluster.price_of(node),
        allocatable=CpuAndMemory.of(node.shape.allocatable),
        before=NodeLoad(len(node.workloads), CpuAndMemory.of(node.requested)),
        after=None,
        settled=None,
        reasons=[],
        extras=DiskAndAddressCost.of([offering.extras] if (offering := cluster.offering_of(node)) else []),
    )


def describe_nodes(cluster: Cluster) -> NodesByName:
    return {name: describe(cluster, node) for name, node in cluster.nodes.items()}


def side_by_side(
    before: NodesByName, after: NodesByName, settled: NodesByName, reasons: Mapping[str, list[Reason]]
) -> list[PlannedNode]:
    compared = []
    for name, node in sorted((settled | after | before).items()):
        first, then, last = (nodes[name].before if name in nodes else None for nodes in (before, after, settled))
        compared.append(replace(node, before=first, after=then, settled=last, reasons=reasons.get(name, [])))
    return compared


def totals(nodes: Iterable[PlannedNode]) -> BillTotals:
    billed = [(node.price, (node.before, node.after, node.settled)) for node in nodes if node.price is not None]
    before, after, settled = ([price for price, loads in billed if loads[moment]] for moment in range(3))
    return BillTotals(
        dollars(before), dollars(after), dollars(settled), NodeCounts(len(before), len(after), len(settled))
    )


def extras(nodes: Sequence[PlannedNode]) -> DiskAndAddressTotals:
    each = [(InstanceSurcharges(n.extras.disks, n.extras.addresses), (n.before, n.after, n.settled)) for n in nodes]
    return DiskAndAddressTotals(
        *(DiskAndAddressCost.of(own for own, loads in each if loads[moment]) for moment in range(3))
    )


def by_pool(nodes: Sequence[PlannedNode], pools: Iterable[str]) -> list[PoolCost]:
    billed = (node for node in nodes if node.price is not None)
    groups = {name: list[PlannedNode]() for name in pools} | grouped(billed, lambda node: node.node_pool)
    return [PoolCost(name, *totals(groups[name])) for name in sorted(groups)]


def by_type(nodes: Sequence[PlannedNode]) -> list[TypeCount]:
    billed = (node for node in nodes if node.price is not None)
    groups = grouped(billed, lambda node: (node.instance_type, node.capacity_type))
    return [TypeCount(*names, totals(groups[names]).nodes) for names in sorted(groups)]
