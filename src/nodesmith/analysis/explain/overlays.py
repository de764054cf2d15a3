"""Whether each NodeOverlay is applied, and to what."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from nodesmith.analysis.explain.result import OverlayExplanation
from nodesmith.api.meta import ConditionedStatus
from nodesmith.api.overlay import NodeOverlay, NodeOverlaySpec
from nodesmith.api.reasons import Reason, some
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.overlays import NodeOverlays, applying_to
from nodesmith.cluster.state import NodeState
from nodesmith.planning.launch.offering_groups import node_templates


class OverlayExplainer:
    """Explains NodeOverlays."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, overlays = cluster, cluster.overlays
        # The model's verdicts count, and not those that a controller recorded before an edit.
        sound = (item for item in sorted(overlays.objects.items()) if item[0] not in overlays.faults)
        self._applied = {name: replace(overlay, status=ConditionedStatus()) for name, overlay in sound}

    def in_force(self, pool: str) -> list[str]:
        """Returns the overlays that apply to the pool, the heaviest first."""
        names = (name for name, pools in self._pools.items() if pool in pools)
        return sorted(names, key=lambda name: -self._applied[name].spec.weight)

    def item(self, name: str) -> OverlayExplanation:
        if fault := self._cluster.overlays.faults.get(name):
            return OverlayExplanation(name, "is not applied", [fault])
        own = f"nodeoverlay/{name}"
        if not (pools := self._pools[name]):
            message = "it matches nothing that a pool could launch"
            why = Reason("MatchesNothing", message, own, fix="relax spec.requirements")
            return OverlayExplanation(name, "changes nothing", [why])
        matched = {node: overlays for node, overlays in self._on_nodes.items() if self._applied[name] in overlays}
        reasons = [Reason("Applied", f"it {_effect(self._applied[name])}, in nodepool {some(pools)}", own)]
        reasons += self._outweighed(name, matched)
        summary = f"is applied, and matches {len(matched):,} of the nodes"
        return OverlayExplanation(name, summary, reasons, pools, list(matched))

    @cached_property
    def _pools(self) -> dict[str, list[str]]:
        return {name: pools_under(self._cluster, name) for name in self._applied}

    @cached_property
    def _on_nodes(self) -> dict[str, list[NodeOverlay]]:
        ours = ((name, node) for name, node in sorted(self._cluster.nodes.items()) if node.claim and node.pool_name)
        return {name: self._applying_to(node) for name, node in ours}

    def _applying_to(self, node: NodeState) -> list[NodeOverlay]:
        pool = self._cluster.pools.get(node.pool_name)
        table = self._cluster.catalogues.table(pool.class_ref) if pool else None
        return applying_to(node.shape.labels, pool, table.types if table else (), self._applied.values())

    def _outweighed(self, name: str, matched: dict[str, list[NodeOverlay]]) -> Iterator[Reason]:
        winners: dict[str, list[str]] = {}
        for node, overlays in matched.items() if self._applied[name].spec.sets_price else ():
            winners.setdefault(next(o.name for o in overlays if o.spec.sets_price), []).append(node)
        for other in sorted(winners.keys() - {name}):
            message = f"nodeoverlay {other} has a greater weight, and sets the price of {some(winners[other])}"
            yield Reason("Outweighed", message, f"nodeoverlay/{other}")


def _effect(overlay: NodeOverlay) -> str:
    spec = overlay.spec
    parts = (
        spec.price and f"sets the price to ${spec.price} an hour",
        spec.price_adjustment and f"changes the price by {spec.price_adjustment}",
        *(f"gives each node {amount} {resource}" for resource, amount in spec.capacity.items()),
    )
    return " and ".join(filter(None, parts)) or "sets neither a price nor a capacity"


def pools_under(cluster: Cluster, name: str) -> list[str]:
    """Returns the pools that could launch an offering which the overlay matches."""
    # An overlay that only reprices, laid over a copy of the catalogues, marks the rows.
    overlay, pools = cluster.overlays.objects[name], []
    alone, catalogues = NodeOverlays(), cluster.catalogues.copy()
    alone.objects[overlay.name] = NodeOverlay(overlay.metadata, NodeOverlaySpec(overlay.spec.requirements, price="0"))
    alone.lay_over(catalogues, (pool for pool in cluster.pools.values() if not pool_problems(pool)))
    for (_, pool), table in catalogues.overlaid.items():
        marked = np.array([offering.list_price is not None for _, offering in table.rows])
        if any((template.rows & marked).any() for template in node_templates(cluster.pools[pool], table, (), ())):
            pools.append(pool)
    return sorted(pools)
