"""Which Lease a controller holds, and which others would show that it is not alone."""

from collections.abc import Callable, Sequence

from nodesmith.kube.lease import KARPENTER_LEASE, LEASE, RESERVED, SIGNATURE, Lease
from nodesmith.kube.port import Conflict, KubeApi
from nodesmith.kube.rivals import SUCCESSION_SECONDS, being_renewed

CANARY_LEASE = "nodesmith-canary-leader-election"
CANARY_SIGNATURE = f"{SIGNATURE}canary-"


def is_canary_lease(lease: Lease) -> bool:
    return lease.name == CANARY_LEASE or CANARY_SIGNATURE in lease.spec.holder


async def controllers_leases(api: KubeApi) -> list[Lease]:
    """Those of any nodesmith or Karpenter, in any namespace. Raises ApiError."""
    return [
        lease for lease in (await api.list(LEASE)).items if lease.spec.is_nodesmiths or lease.name == KARPENTER_LEASE
    ]


async def live_controllers(api: KubeApi, leases: Sequence[Lease], announce: Callable[[str], None]) -> list[Lease]:
    """Those of the Leases under which a controller is at work. Raises ApiError."""
    held = [lease for lease in leases if lease.spec.holder]
    for lease in held:
        seconds = lease.spec.lasts + SUCCESSION_SECONDS
        announce(f"waiting up to {seconds}s to see whether the lease {lease.key} is renewed")
    return await being_renewed(api, held)


async def release(api: KubeApi, stale: Lease) -> None:
    """Frees for Karpenter a Lease that a nodesmith has left. Raises ApiError."""
    lease = await api.get(LEASE, stale.key)
    if lease.spec.is_nodesmiths:
        if lease.spec.holder_identity != RESERVED and lease.spec != stale.spec:
            raise Conflict(f"{lease.spec.holder} has taken the lease {lease.key} meanwhile", 409)
        version = {"resourceVersion": lease.metadata.resource_version}
        await api.patch(LEASE, lease.key, {"metadata": version, "spec": {"holderIdentity": ""}})
