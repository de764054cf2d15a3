"""What is left of the pools' limits."""

from collections.abc import Iterable

import numpy as np

from nodesmith.api.karpenter import NodePool
from nodesmith.api.quantity import NODES, Resources, add_resources, parse_resources
from nodesmith.cluster.market import Floats, Mask
from nodesmith.cluster.model import Cluster
from nodesmith.planning.buying.sites import Site


def pool_usage(cluster: Cluster, pool_name: str) -> Resources:
    """Nodes on their way out do not count, or a pool at its limit could never replace one."""
    usage: Resources = {}
    for node in cluster.nodes.values():
        if node.claim and node.claim.pool_name == pool_name and not node.shape.leaving:
            add_resources(usage, node.shape.capacity | {NODES: 1})
    return usage


class Limits:
    """One account for each resource that a pool limits."""

    def __init__(self, cluster: Cluster, pools: Iterable[NodePool]) -> None:
        self.accounts: list[tuple[str, str]] = []
        left = []
        for pool in pools:
            usage = pool_usage(cluster, pool.name) if pool.spec.limits else {}
            for resource, limit in parse_resources(pool.spec.limits).items():
                self.accounts.append((pool.name, resource))
                left.append(max(0, limit - usage.get(resource, 0)))
        self.left: Floats = np.array(left, dtype=np.float64)
        self._draws: dict[Site, Floats] = {}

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
