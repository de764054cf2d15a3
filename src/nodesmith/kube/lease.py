"""Leader election on the Lease that Karpenter uses, so that the two never act at once.

client-go waits for as long as a Lease says that it lasts. Ours says 10 minutes and is never left empty, while replicas
of nodesmith know to wait less for one another. So a Karpenter that stands by wins no restart or failover.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from typing import Protocol

import msgspec
from structlog.typing import FilteringBoundLogger

from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, KubeApi, NotFound, Refused, if_unchanged

KARPENTER_LEASE = "karpenter-leader-election"
SIGNATURE = "_nodesmith-"  # tools take what comes before the underscore for the pod's name
RESERVED = f"nobody{SIGNATURE}reserved"
"""The holder of a Lease that is free for nodesmith, and not for Karpenter."""

LEASE_SECONDS = 15
RESERVED_SECONDS = 600  # outlasts the kubelet's longest back-off, and a pod's eviction from a lost node
RENEW_DEADLINE_SECONDS = 10.0
RETRY_SECONDS = 2.0
ATTEMPT_SECONDS = 4.0  # one request on a dead connection must leave time for another
MAKE_WAY_SECONDS = 60.0
CANARY_LEASE = "nodesmith-canary-leader-election"
CANARY_SIGNATURE = f"{SIGNATURE}canary-"


class LeaseSpec(Record, frozen=True):
    """A Lease's spec. It has every field, since a Lease is replaced whole."""

    holder_identity: str = ""
    lease_duration_seconds: int = LEASE_SECONDS
    lease_transitions: int = 0
    renew_time: str | None = None
    acquire_time: str | None = None
    strategy: str | None = None
    preferred_holder: str | None = None

    @property
    def holder(self) -> str:
        return "" if self.holder_identity == RESERVED else self.holder_identity

    @property
    def is_nodesmiths(self) -> bool:
        return SIGNATURE in self.holder_identity

    @property
    def lasts(self) -> int:
        """For how many seconds its holder may act without renewing it."""
        return LEASE_SECONDS if self.is_nodesmiths else self.lease_duration_seconds


class Lease(Object, frozen=True):
    """A coordination.k8s.io Lease."""

    spec: LeaseSpec = LeaseSpec()


LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases", Lease, namespaced=True)


class LeaseApi(KubeApi, Protocol):
    """The Kubernetes API, with the update that leader election needs."""

    async def update(self, kind: Kind[T], key: str, body: Json) -> T:
        """Replaces the object, provided that it still has the body's `metadata.resourceVersion`."""


class LeadershipLost(Exception):
    """The error that ends the leader's work when it has lost the Lease, or found a rival."""


@dataclass(frozen=True)
class RivalController:
    """Another autoscaler that manages the same pools."""

    holder: str
    lease: str
    """Its key. Empty without leader election."""


class OtherLeaderFinder(Protocol):
    """What leader election needs in order to find, and keep out, controllers under other Leases."""

    async def live(self) -> RivalController | None: ...

    async def reserve(self) -> None: ...


def held_by(identity: str, clock: Clock) -> Json:
    now = clock.now().astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {"holderIdentity": identity, "leaseDurationSeconds": RESERVED_SECONDS, "renewTime": now}


class LeaderElection:
    """One replica's part in the election: it takes the Lease, renews it and reserves it at the end."""

    def __init__(
        self,
        api: LeaseApi,
        clock: Clock,
        log: FilteringBoundLogger,
        key: str,
        identity: str,
        rivals: OtherLeaderFinder,
        make_way: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Takes an `identity` with the SIGNATURE. `make_way` is called whenever Karpenter has taken control."""
        self._api, self._clock, self._key, self._identity = api, clock, key, identity
        self._log = log.bind(lease=key)
        self._rivals, self._make_way = rivals, make_way
        self._rival: RivalController | None = None
        self._ours_until = -math.inf
        self._seen: LeaseSpec | None = None
        self._seen_at = 0.0
        self._warned = False
        self.standing_by = False
        """Whether another holds the lease, or a rival is live, as far as we know."""

    @property
    def karpenter_leads(self) -> bool:
        """Whether Karpenter is in control, as far as we know."""
        other = self._rival or self._seen
        return bool(other and other.holder and SIGNATURE not in other.holder)

    def write_blocker(self) -> str:
        """Why nothing may be written now, if so. A process that wakes from a freeze hears it before any timer fires."""
        ours = not self.standing_by and asyncio.get_running_loop().time() < self._ours_until
        return "" if ours else f"the lease {self._key} is not ours"

    async def lead(self, work: Callable[[], Awaitable[None]]) -> None:
        """Waits for the lease, and does the work only while holding it. Raises LeadershipLost."""
        self._ours_until = await self._acquire() + RENEW_DEADLINE_SECONDS
        try:
            await self._work_while_leading(work)
        except LeadershipLost:
            if self.karpenter_leads:
                await self._made_way()
            raise

    async def _work_while_leading(self, work: Callable[[], Awaitable[None]]) -> None:
        self._log.info("became the leader", identity=self._identity)
        tasks = (
            asyncio.ensure_future(work()),
            asyncio.create_task(self._keep_renewing()),
            asyncio.create_task(self._watch_for_rivals()),
        )
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)  # nobody may take over until our last write has stopped
            await self._release()

    async def _acquire(self) -> float:
        """Waits for the lease, and returns the time from which it is ours."""
        loop, patience = asyncio.get_running_loop(), LEASE_SECONDS + 2 * ATTEMPT_SECONDS
        make_way_at = loop.time() + patience  # the Lease of a dead Karpenter runs out before that
        while True:
            began = loop.time()
            if await self._attempt(self._take_if_alone):
                return began
            if not self.karpenter_leads:
                make_way_at = began + patience
            elif began >= make_way_at:
                make_way_at = math.inf if await self._made_way() else loop.time() + MAKE_WAY_SECONDS
            await asyncio.sleep(self._until_next_try())

    async def _made_way(self) -> bool:
        try:
            if self._make_way:
                await asyncio.wait_for(self._make_way(), MAKE_WAY_SECONDS)
        except (ApiError, TimeoutError) as error:
            self._log.warning("could not remove the marks that Karpenter would leave", error=str(error) or "too slow")
            return False
        return True

    def _until_next_try(self) -> float:
        """The seconds until the next try. A dead leader's lease is tried as it runs out."""
        ends = self._seen_at + self._seen.lasts if self._seen else 0
        left = ends - asyncio.get_running_loop().time()
        return left + 0.01 if 0 < left < RETRY_SECONDS else RETRY_SECONDS

    async def _take_if_alone(self) -> bool:
        before, rival = self._rival, await self._rivals.live()
        self._rival = rival
        if rival is None:
            if taken := await self._take_or_renew():
                await self._rivals.reserve()
            return taken
        self.standing_by = True
        if before is None or before.lease != rival.lease:
            self._log.warning(
                "another autoscaler is live, so nothing is written",
                otherLease=rival.lease or None,
                holder=rival.holder,
                fix="stop it, or run beside it with --canary or --dry-run",
            )
        return False

    async def _watch_for_rivals(self) -> None:
        """Ends our leadership once a rival is live. Karpenter does not look for us, so we must give way."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(ApiError):  # the renewals report an API server that is out of reach
                if rival := await self._rivals.live():
                    self._rival, self.standing_by = rival, True
                    under = f"under the lease {rival.lease}" if rival.lease else "without leader election"
                    raise LeadershipLost(f"{rival.holder} is live too, {under}")
                await self._rivals.reserve()

    async def _keep_renewing(self) -> None:
        # Others wait LEASE_SECONDS from when they see a renewal, which is never before we began it.
        try:
            async with asyncio.timeout_at(self._ours_until) as deadline:
                while not self.standing_by:
                    await asyncio.sleep(RETRY_SECONDS)
                    began = asyncio.get_running_loop().time()
                    if await self._attempt(self._take_or_renew) and not deadline.expired():
                        self._ours_until = began + RENEW_DEADLINE_SECONDS
                        deadline.reschedule(self._ours_until)
        except TimeoutError:
            raise LeadershipLost(f"could not renew the lease {self._key} for {RENEW_DEADLINE_SECONDS:g}s") from None
        raise LeadershipLost(f"another process has taken the lease {self._key}")

    async def _attempt(self, step: Callable[[], Awaitable[bool]]) -> bool:
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                return await step()
        except (AlreadyExists, Conflict):
            pass  # someone was quicker, and the next attempt will see who
        except (ApiError, TimeoutError) as error:
            self._log.warning("could not take or renew the lease, retrying", error=str(error) or "no reply in time")
        return False

    async def _take_or_renew(self) -> bool:
        try:
            lease = await self._api.get(LEASE, self._key)
        except NotFound:
            # A holder whose lease was deleted may still be at work.
            if self._seen is not None and self._held_by_another(self._seen):
                return False
            namespace, _, name = self._key.partition("/")
            body = {"metadata": {"namespace": namespace, "name": name}, "spec": self._ours(None)}
            lease = await self._api.create(LEASE, body)
        else:
            if self._held_by_another(lease.spec):
                return False
            lease = await self._write(lease, self._ours(lease.spec))
        self._seen, self.standing_by = lease.spec, False
        return True

    def _held_by_another(self, spec: LeaseSpec) -> bool:
        """Whether another holds it. Expiry counts from when we saw it change, whatever the holder's clock says."""
        now, holder = asyncio.get_running_loop().time(), spec.holder
        another = holder not in ("", self._identity)
        if another and (self._seen is None or self._seen.holder != holder):
            if spec.is_nodesmiths:
                self._log.info("standing by", leader=holder)
            else:
                self._log.warning("standing by", leader=holder, why="Karpenter is in control, and heeds no pause")
        if spec != self._seen:
            self._seen, self._seen_at = spec, now
        self.standing_by = self.standing_by or another
        return another and now < self._seen_at + spec.lasts

    def _ours(self, before: LeaseSpec | None) -> Json:
        spec = held_by(self._identity, self._clock)
        if before is not None and before.holder_identity == self._identity:
            return spec
        transitions = 0 if before is None else before.lease_transitions + 1
        return spec | {"acquireTime": spec["renewTime"], "leaseTransitions": transitions}

    async def _write(self, lease: Lease, spec: Json) -> Lease:
        """Writes the Lease, by an update if allowed: the API server gives a patch no leader-election priority."""
        body = msgspec.to_builtins(lease)
        try:
            return await self._api.update(LEASE, self._key, body | {"spec": body.get("spec", {}) | spec})
        except Refused as error:
            if error.status != 403:
                raise
        lease = await self._api.patch(LEASE, self._key, if_unchanged(lease, spec=spec))
        if not self._warned:
            self._warned = True
            message = "not allowed to update the lease, so its renewals queue with ordinary requests"
            self._log.warning(message, fix="grant update on leases.coordination.k8s.io in the Role")
        return lease

    async def _release(self) -> None:
        with suppress(ApiError, TimeoutError):  # it then expires by itself
            async with asyncio.timeout(RETRY_SECONDS):
                lease = await self._api.get(LEASE, self._key)
                if lease.spec.holder_identity == self._identity:
                    await self._write(lease, held_by(RESERVED, self._clock))
                    self._log.info("reserved the lease", seconds=RESERVED_SECONDS, forKarpenter="nodesmith handback")


def is_canary_lease(lease: Lease) -> bool:
    return lease.name == CANARY_LEASE or CANARY_SIGNATURE in lease.spec.holder


async def controller_leases(api: KubeApi) -> list[Lease]:
    """The Leases of any nodesmith or Karpenter, in any namespace. Raises ApiError."""
    leases = (await api.list(LEASE)).items
    return [lease for lease in leases if lease.spec.is_nodesmiths or lease.name == KARPENTER_LEASE]
