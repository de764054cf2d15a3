"""Which pools a NodeOverlay bears on."""

from collections.abc import Iterator

import numpy as np

from nodesmith.api.overlay import NodeOverlay, NodeOverlaySpec
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.overlays import NodeOverlays
from nodesmith.planning.launch.offering_groups import node_templates


def pools_under(cluster: Cluster, name: str) -> list[str]:
    """The pools that could launch an offering which the overlay matches."""
    return sorted(_pools_under(cluster, cluster.overlays.objects[name]))


def _pools_under(cluster: Cluster, overlay: NodeOverlay) -> Iterator[str]:
    """Finds them by laying an overlay that only reprices over a copy of the catalogues, to mark the rows."""
    alone, catalogues = NodeOverlays(), cluster.catalogues.copy()
    alone.objects[overlay.name] = NodeOverlay(overlay.metadata, NodeOverlaySpec(overlay.spec.requirements, price="0"))
    alone.lay_over(catalogues, (pool for pool in cluster.pools.values() if not pool_problems(pool)))
    for (_, pool), table in catalogues.overlaid.items():
        marked = np.array([offering.list_price is not None for _, offering in table.rows])
        if any((template.rows & marked).any() for template in node_templates(cluster.pools[pool], table, (), ())):
            yield pool
