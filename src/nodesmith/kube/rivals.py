"""Finds controllers that our Lease does not keep out, and reserves the Leases under which one could start.

Karpenter's pods are listed too, since no Lease shows a standby or a Karpenter without leader election.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import msgspec
from structlog.typing import FilteringBoundLogger

from nodesmith.api.kinds import POD
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.client import HttpApi, path_of
from nodesmith.kube.clock import Clock
from nodesmith.kube.lease import (
    ATTEMPT_SECONDS,
    KARPENTER_LEASE,
    LEASE,
    RESERVED,
    RETRY_SECONDS,
    Lease,
    RivalController,
    held_by,
)
from nodesmith.kube.port import ApiError, Conflict, KubeApi, NotFound, Refused, if_unchanged

SUCCESSION_SECONDS = int(2 * RETRY_SECONDS) + 1
"""How long a standby may need to take a Lease that has been released or has run out."""
RESERVE_AGAIN_SECONDS = 30
POD_LIST_SECONDS = ATTEMPT_SECONDS / 2
_FROM_CACHE = {"labelSelector": "app.kubernetes.io/name=karpenter", "resourceVersion": "0"}
_FLAG = re.compile(r"--?([a-z-]+)(?:[= ]([^-\s]\S*))?")
_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # as Go parses a boolean


@dataclass
class RivalDetector:
    """Finds other autoscalers, by the Leases of the given names and by Karpenter's pods."""

    api: KubeApi
    clock: Clock
    log: FilteringBoundLogger
    own_key: str
    names: Sequence[str]
    namesakes: Callable[[str], Awaitable[Sequence[Lease]]]  # reads the Leases of one name in all namespaces
    karpenters: Callable[[], Awaitable[Sequence[RivalController]]] | None = None  # reads Karpenter's running pods

    def __post_init__(self) -> None:
        self._seen: dict[str, tuple[Lease, float]] = {}
        self._reserve_again_at = 0.0
        self._warned: set[str] = set()
        self._forbidden: set[str] = set()
        self.pods: Sequence[RivalController] = ()  # Karpenter's, whether they act or stand by

    async def live(self) -> RivalController | None:
        """The holder of a Lease that has not run out, or a Karpenter whose Lease we do not see. Raises ApiError."""
        leases = [lease for name in self.names for lease in await self._read(name) if lease.key != self.own_key]
        now, before = asyncio.get_running_loop().time(), self._seen
        unchanged = {lease.key for lease in leases if lease.key in before and before[lease.key][0].spec == lease.spec}
        self._seen = {lease.key: (lease, before[lease.key][1] if lease.key in unchanged else now) for lease in leases}
        await self._look_for_pods()
        for lease, since in self._seen.values():
            if lease.spec.holder and now < since + lease.spec.lasts:
                return RivalController(lease.spec.holder, lease.key)
        return next((pod for pod in self.pods if pod.lease not in (self.own_key, *self._seen)), None)

    async def reserve(self) -> None:
        """Reserves the other Leases, once `live` has found nobody. Raises ApiError, as when somebody came since."""
        now = asyncio.get_running_loop().time()
        due = now >= self._reserve_again_at
        for lease, _ in self._seen.values():
            if (lease.spec.holder_identity == RESERVED or lease.key in self._forbidden) and not due:
                continue
            try:
                await self.api.patch(LEASE, lease.key, if_unchanged(lease, spec=held_by(RESERVED, self.clock)))
            except Refused as error:
                if isinstance(error, Conflict | NotFound) or error.status == 429:
                    raise
                self._forbidden.add(lease.key)
                fix = f"grant patch on the lease {lease.key}"
                self._warn_once("cannot keep a Karpenter from starting under another lease", error, fix)
        if due:
            self._reserve_again_at = now + RESERVE_AGAIN_SECONDS

    async def _look_for_pods(self) -> None:
        """Lists Karpenter's pods, with a timeout: a busy server's slow list must not keep anybody from leading."""
        before = self.pods
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(POD_LIST_SECONDS):
                self.pods = await self.karpenters() if self.karpenters else ()
        if self.pods and not before:
            fix = "to keep nodesmith, set Karpenter's replicas to 0, in Git if Argo CD or Flux manages it"
            self.log.warning("Karpenter is running", pods=[pod.holder for pod in self.pods], fix=fix)

    async def _read(self, name: str) -> Sequence[Lease]:
        try:
            return await self.namesakes(name)
        except Refused as error:
            if error.status != 403:
                raise
            fix = f"grant list on the leases named {name} in a ClusterRole"
            self._warn_once("cannot tell whether another autoscaler is live elsewhere", error, fix)
            return ()

    def _warn_once(self, message: str, error: Refused, fix: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.log.warning(message, error=str(error), fix=fix)


async def renewal(api: KubeApi, lease: Lease) -> Lease | None:
    """The Lease once its holder has renewed it or a standby has taken it, if either does. Raises ApiError."""
    left = lease.spec.lasts + SUCCESSION_SECONDS
    with suppress(NotFound):
        while left > 0:
            await asyncio.sleep(1)
            now = await api.get(LEASE, lease.key)
            if now.spec.holder and now.spec != lease.spec:
                return now
            left = (left if now.spec.holder else min(left, SUCCESSION_SECONDS)) - 1
    return None


async def being_renewed(api: KubeApi, leases: Sequence[Lease]) -> list[Lease]:
    """Those of the Leases that their holder renews, or that a standby takes over. Raises ApiError."""
    return list(filter(None, await asyncio.gather(*(renewal(api, lease) for lease in leases))))


class _EnvVar(Record, frozen=True):
    name: str
    value: str = ""  # one that refers to another object has none here


class _Container(Record, frozen=True):
    name: str
    args: tuple[str, ...] = ()
    env: tuple[_EnvVar, ...] = ()


class _ContainerStatus(Record, frozen=True):
    name: str
    ready: bool = False
    restart_count: int = 0
    state: Json = msgspec.field(default_factory=dict)


class _Spec(Record, frozen=True):
    containers: tuple[_Container, ...] = ()


class _Status(Record, frozen=True):
    container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(Object, frozen=True):
    """The parts of a pod that the store does not keep."""

    spec: _Spec = _Spec()
    status: _Status = _Status()


async def running_karpenters(api: HttpApi, clock: Clock) -> list[RivalController]:
    """Karpenter's running containers in any namespace. Raises ApiError."""
    listing = await api.request("GET", path_of(POD), query=_FROM_CACHE)
    return [found for pod in listing.get("items") or () for found in karpenters_in(pod, clock.now())]


def karpenters_in(body: Json, now: datetime) -> Iterator[RivalController]:
    """The Karpenters that run in a pod, each with the Lease that it would act under."""
    pod = msgspec.convert(body, _Pod)
    if (gone := pod.metadata.deletion_timestamp) and gone < now:  # on a lost node, its status never changes
        return
    # One that keeps crashing counts only once it is ready, or we would give way at each of its starts.
    up = [s.name for s in pod.status.container_statuses if "running" in s.state and (s.ready or not s.restart_count)]
    for container in pod.spec.containers:
        settings = {variable.name: variable.value for variable in container.env}
        if container.name not in up or "KARPENTER_SERVICE" not in settings:
            continue
        for flag, value in _FLAG.findall(" ".join(container.args)):
            settings[flag.upper().replace("-", "_")] = value or "true"
        namespace = settings.get("LEADER_ELECTION_NAMESPACE") or pod.metadata.namespace
        lease = f"{namespace}/{settings.get('LEADER_ELECTION_NAME') or KARPENTER_LEASE}"
        yield RivalController(f"pod {pod.key}", "" if settings.get("DISABLE_LEADER_ELECTION") in _TRUE else lease)
