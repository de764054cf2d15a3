"""Which pools may launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nodesmith.api.core.taints import PREFER_NO_SCHEDULE
from nodesmith.api.karpenter import NodePool
from nodesmith.api.reasons import Reason
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.model import Cluster
from nodesmith.planning.policy import Policy


@dataclass(frozen=True)
class LaunchablePools:
    """The pools that may launch for pods, and the reasons that the others may not."""

    open: list[NodePool]
    closed: list[Reason]
    static: dict[str, Reason | None] = field(default_factory=dict)
    """The pools with replicas, which are closed to pods. Each has the reason, if any, that it may not launch at all."""

    @property
    def have_soft_taints(self) -> bool:
        return any(t.effect == PREFER_NO_SCHEDULE for pool in self.open for t in pool.spec.template.spec.taints or ())


def launchable_pools(cluster: Cluster, backoffs: Mapping[str, Reason]) -> LaunchablePools:
    """Sorts the pools into those that may launch for pods and those that may not."""
    pools = LaunchablePools([], [])
    for name, pool in sorted(cluster.pools.items()):
        why = _launch_refusal(cluster, pool) or backoffs.get(name)
        if pool.spec.replicas is not None and cluster.manages(pool):
            pools.static[name] = why
            message = f"nodepool {name} has replicas, so it does not grow for pods"
            why = why or Reason("NodePoolStatic", message, f"nodepool/{name}")
        if why:
            pools.closed.append(why)
        else:
            pools.open.append(pool)
    return pools


def gate_refusal(pool: NodePool, policy: Policy) -> Reason | None:
    """Returns that the pool has replicas while the feature gate for them is off."""
    if pool.spec.replicas is None or policy.static_capacity:
        return None
    message = f"nodepool {pool.name} has replicas, and is left as it is while the feature gate StaticCapacity is off"
    return Reason("GateOff", message, f"nodepool/{pool.name}", fix="add --feature-gates StaticCapacity=true")


def _launch_refusal(cluster: Cluster, pool: NodePool) -> Reason | None:
    name, ref = f"nodepool/{pool.name}", pool.class_ref
    if not cluster.manages(pool):
        kind = f"{ref.kind}.{ref.group}"
        return Reason("NodePoolUnmanaged", f"nodepool {pool.name} refers to {kind}, which is not this provider's", name)
    if pool.deleting:
        return Reason("NodePoolDeleting", f"nodepool {pool.name} is being deleted", name)
    if why := cluster.refusal_of(pool.name):
        return why if pool.unsupported else replace(why, message=f"nodepool {pool.name}: its {why.message}")
    if problems := pool_problems(pool):
        return Reason("NodePoolInvalid", f"nodepool {pool.name} is invalid: {problems[0]}", name)
    if cluster.catalogues.table(ref) is None:
        message = f"nodepool {pool.name}: its {ref.kind} {ref.name} is missing or not ready"
        return Reason("NodeClassNotReady", message, name)
    return None
