"""Which pods a canary leaves to Karpenter.

Karpenter launches for every pod that one of its pools can host, whatever the canary does. So for one pod to get one
node, it is the canary that stands back.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from nodesmith.api.karpenter import READY, NodeClassRef, NodePool
from nodesmith.api.reasons import Reason
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodClass, PodState
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.placement.pending import pending_groups

LEFT_TO_KARPENTER = "LeftToKarpenter"


def left_to_karpenter(cluster: Cluster, demand: Sequence[PodState]) -> dict[PodClass, Reason]:
    """Limits and shortages are not counted: they pass, and both controllers would then launch at once."""
    if not demand:
        return {}
    groups, left = pending_groups(demand), {}
    options = LaunchOptions(cluster, list(_karpenters_pools(cluster)), groups)
    for cls in (group.cls for group in groups):
        suitable = options.suitable(cls, cls.needs.required)
        if offerings := next((own for own in suitable if own.holding(options.need(cls)).any()), None):
            name = offerings.template.pool.name
            message = f"nodepool {name} is Karpenter's and can host the pod, so the canary leaves it to Karpenter"
            left[cls] = Reason(LEFT_TO_KARPENTER, message, f"nodepool/{name}", fix="make it select the canary's pool")
    return left


def _karpenters_pools(cluster: Cluster) -> Iterator[NodePool]:
    """Yields Karpenter's pools, each as if it had a class of the canary's, since only those have catalogues here."""
    own_classes = dict.fromkeys(pool.class_ref for pool in cluster.pools.values() if cluster.manages(pool))
    for _, pool in sorted(cluster.pools.items()):
        grows = pool.status.is_true(READY) and not pool.deleting and pool.spec.replicas is None
        if grows and not cluster.manages(pool) and not pool_problems(pool):
            yield from (_with_class(pool, ref) for ref in own_classes)


def _with_class(pool: NodePool, ref: NodeClassRef) -> NodePool:
    template = replace(pool.spec.template, spec=replace(pool.spec.template.spec, node_class_ref=ref))
    return replace(pool, spec=replace(pool.spec, template=template, limits={}))
