"""Which Lease a controller holds, and which others would show that it is not alone."""

import re
import socket
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from structlog.typing import FilteringBoundLogger

from nodesmith.controllers.handback import Handback
from nodesmith.files.errors import InputError
from nodesmith.kube.client import HttpApi
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.karpenter_pods import running_karpenters
from nodesmith.kube.kubeconfig import own_namespace
from nodesmith.kube.lease import KARPENTERS, LEASE, RESERVED, SIGNATURE, Election, Lease
from nodesmith.kube.port import Conflict, KubeApi
from nodesmith.kube.rivals import SUCCESSION_SECONDS, Rivals, being_renewed

CANARYS = "nodesmith-canary-leader-election"
_CANARY_SIGNATURE = f"{SIGNATURE}canary-"


@dataclass(frozen=True)
class LeaseChoice:
    namespace: str
    """Empty for the default."""
    name: str
    usual_name: str = KARPENTERS
    """The one that a controller of the same pools has unless it is told otherwise."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, self.usual_name)))


def lease_choice(namespace: str, name: str | None, canary: bool) -> LeaseChoice:
    usual = CANARYS if canary else KARPENTERS
    name = usual if name is None else name
    for flag, value in (("namespace", namespace or "default"), ("name", name)):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", value):
            raise InputError(f"--leader-election-{flag}: {value!r} is not a Kubernetes name")
    if canary and name == KARPENTERS:
        raise InputError(f"--leader-election-name: a canary runs beside Karpenter, so it cannot hold {KARPENTERS}")
    return LeaseChoice(namespace, name, usual)


def is_canarys(lease: Lease) -> bool:
    return lease.name == CANARYS or _CANARY_SIGNATURE in lease.spec.holder


async def controllers_leases(api: KubeApi) -> list[Lease]:
    """Those of any nodesmith or Karpenter, in any namespace. Raises ApiError."""
    return [lease for lease in (await api.list(LEASE)).items if lease.spec.is_nodesmiths or lease.name == KARPENTERS]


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


async def _make_way(api: KubeApi, log: FilteringBoundLogger) -> None:
    async for cleaned in Handback(api, karpenter_is_live=True).make_way():
        log.warning("removed marks that Karpenter would leave", object=cleaned.object, marks=cleaned.marks)


def election_for(
    api: HttpApi, lease: LeaseChoice, log: FilteringBoundLogger
) -> tuple[Election, Rivals, dict[str, str]]:
    """With the fields that tell the log which Lease was chosen."""
    choices = {
        "--leader-election-namespace": lease.namespace,
        "the pod": own_namespace(),
        "the kubeconfig's context": api.target.namespace,
        "the default": "kube-system",
    }
    origin, namespace = next(choice for choice in choices.items() if choice[1])
    key = f"{namespace}/{lease.name}"
    canary, clock = lease.usual_name == CANARYS, SystemClock()
    identity = f"{socket.gethostname()}{_CANARY_SIGNATURE if canary else SIGNATURE}{uuid.uuid4()}"
    make_way = None if canary else partial(_make_way, api, log)
    api = api.with_own_limit(5, 10)  # a renewal must not queue behind a burst of launches
    karpenters = None if canary else partial(running_karpenters, api, clock)
    rivals = Rivals(api, clock, log, key, lease.names, partial(api.namesakes, LEASE), karpenters)
    return Election(api, clock, log, key, identity, rivals, make_way), rivals, {"lease": key, "namespaceFrom": origin}
