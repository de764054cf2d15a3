"""Chooses the Lease that the controller holds, and sets up its leader election."""

import re
import socket
import uuid
from dataclasses import dataclass
from functools import partial

from structlog.typing import FilteringBoundLogger

from nodesmith.admin.handback import MarkRemover
from nodesmith.files.errors import InputError
from nodesmith.kube.client import HttpApi
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.kubeconfig import own_namespace
from nodesmith.kube.lease import CANARY_LEASE, CANARY_SIGNATURE, KARPENTER_LEASE, LEASE, SIGNATURE, LeaderElection
from nodesmith.kube.port import KubeApi
from nodesmith.kube.rivals import RivalDetector, running_karpenters


@dataclass(frozen=True)
class LeaseChoice:
    """The namespace and name of the Lease that the flags ask for."""

    namespace: str  # empty for the default
    name: str
    usual_name: str = KARPENTER_LEASE
    """The one that a controller of the same pools has unless it is told otherwise."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, self.usual_name)))


def lease_choice(namespace: str, name: str | None, canary: bool) -> LeaseChoice:
    usual = CANARY_LEASE if canary else KARPENTER_LEASE
    name = usual if name is None else name
    for flag, value in (("namespace", namespace or "default"), ("name", name)):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", value):
            raise InputError(f"--leader-election-{flag}: {value!r} is not a Kubernetes name")
    if canary and name == KARPENTER_LEASE:
        raise InputError(f"--leader-election-name: a canary runs beside Karpenter, so it cannot hold {KARPENTER_LEASE}")
    return LeaseChoice(namespace, name, usual)


async def _make_way(api: KubeApi, log: FilteringBoundLogger) -> None:
    async for cleaned in MarkRemover(api, karpenter_is_live=True).make_way():
        log.warning("removed marks that Karpenter would leave", object=cleaned.object, marks=cleaned.marks)


def election_for(
    api: HttpApi, lease: LeaseChoice, log: FilteringBoundLogger
) -> tuple[LeaderElection, RivalDetector, dict[str, str]]:
    """Sets up the election and its rival detector, and gives the log's fields on which Lease was chosen."""
    choices = {
        "--leader-election-namespace": lease.namespace,
        "the pod": own_namespace(),
        "the kubeconfig's context": api.target.namespace,
        "the default": "kube-system",
    }
    origin, namespace = next(choice for choice in choices.items() if choice[1])
    key = f"{namespace}/{lease.name}"
    canary, clock = lease.usual_name == CANARY_LEASE, SystemClock()
    identity = f"{socket.gethostname()}{CANARY_SIGNATURE if canary else SIGNATURE}{uuid.uuid4()}"
    make_way = None if canary else partial(_make_way, api, log)
    api = api.with_own_limit(5, 10)  # a renewal must not queue behind a burst of launches
    karpenters = None if canary else partial(running_karpenters, api, clock)
    rivals = RivalDetector(api, clock, log, key, lease.names, partial(api.namesakes, LEASE), karpenters)
    election = LeaderElection(api, clock, log, key, identity, rivals, make_way)
    return election, rivals, {"lease": key, "namespaceFrom": origin}
