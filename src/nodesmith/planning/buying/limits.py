"""What is left of the pools' limits."""

from collections.abc import Collection, Iterable

import numpy as np

from nodesmith.api.karpenter import NodePool
from nodesmith.api.quantity import NODES, Resources, add_resources, parse_resources
from nodesmith.cluster.market import Floats, Mask
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.buying.sites import Site


def _committed(cluster: Cluster, pool_name: str, unlimited: Collection[NodeState] = ()) -> Resources:
    """Deleted nodes do not count, or their pods could never leave. A move's sources do: it may be rolled back."""
    usage: Resources = {}
    for node in cluster.nodes.values():
        deleted = any(obj.deleting for obj in (node.claim, node.node) if obj)
        if node.pool_name == pool_name and (node.claim or not node.node) and not deleted and node not in unlimited:
            add_resources(usage, node.shape.capacity | {NODES: 1})
    return usage


class Limits:
    """One account for each resource that a pool limits."""

    def __init__(self, cluster: Cluster, pools: Iterable[NodePool]) -> None:
        self._cluster = cluster
        self._limits = {pool.name: parse_resources(pool.spec.limits) for pool in pools if pool.spec.limits}
        self.accounts = [(name, resource) for name, limits in self._limits.items() for resource in limits]
        self._draws: dict[Site, Floats] = {}
        self.recount()

    def recount(self, unlimited: Collection[NodeState] = ()) -> None:
        usage = {name: _committed(self._cluster, name, unlimited) for name in self._limits}
        left = [max(0, self._limits[name][resource] - usage[name].get(resource, 0)) for name, resource in self.accounts]
        self.left: Floats = np.array(left, dtype=np.float64)

    def draw(self, site: Site) -> Floats:
        """[rows, accounts] What launching each of the site's rows would use up."""
        if site not in self._draws:
            draw = self._draws[site] = np.zeros((len(site.rows), len(self.accounts)))
            for i, (pool_name, resource) in enumerate(self.accounts):
                if pool_name == site.shelf.pool.name:
                    draw[:, i] = 1 if resource == NODES else site.shelf.table.capacity(resource)[site.rows]
        return self._draws[site]

    def affordable(self, site: Site, refund: Floats | float = 0) -> Mask:
        return np.asarray((self.draw(site) <= self.left + refund).all(axis=1))
