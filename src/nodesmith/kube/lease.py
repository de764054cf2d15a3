"""Leader election on the Lease that Karpenter uses, so that the two never act at once."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC
from typing import Protocol

import msgspec
from structlog.typing import FilteringBoundLogger

from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, KubeApi, NotFound, Refused

LEASE_SECONDS = 15
RENEW_DEADLINE_SECONDS = 10.0
RETRY_SECONDS = 2.0
ATTEMPT_SECONDS = 4.0  # one request on a dead connection must leave time for another


class LeaseSpec(Record, frozen=True):
    """It has every field, since a Lease is replaced whole."""

    holder_identity: str = ""
    lease_duration_seconds: int = LEASE_SECONDS
    lease_transitions: int = 0
    renew_time: str | None = None
    acquire_time: str | None = None
    strategy: str | None = None
    preferred_holder: str | None = None


class Lease(Object, frozen=True):
    spec: LeaseSpec = LeaseSpec()


LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases", Lease, namespaced=True)


class LeaseApi(KubeApi, Protocol):
    async def update(self, kind: Kind[T], key: str, body: Json) -> T:
        """Replaces the object, provided that it still has the body's `metadata.resourceVersion`."""


class LeadershipLost(Exception):
    pass


async def _nobody() -> None:
    return None


class Election:
    def __init__(
        self,
        api: LeaseApi,
        clock: Clock,
        log: FilteringBoundLogger,
        key: str,
        identity: str,
        find_rival: Callable[[], Awaitable[Lease | None]] = _nobody,
    ) -> None:
        """`find_rival` gives another Lease whose holder is live and acts on the same objects."""
        self._api, self._clock, self._key, self._identity = api, clock, key, identity
        self._log = log.bind(lease=key)
        self._find_rival = find_rival
        self._rival: Lease | None = None
        self._ours_until = -math.inf
        self._seen: LeaseSpec | None = None
        self._seen_at = 0.0
        self._warned = False
        self.standing_by = False
        """Whether another holds the lease, or a rival is live, as far as we know."""

    def objection(self) -> str:
        """Why nothing may be written now, if so. A process that wakes from a freeze hears it before any timer fires."""
        ours = not self.standing_by and asyncio.get_running_loop().time() < self._ours_until
        return "" if ours else f"the lease {self._key} is not ours"

    async def lead(self, work: Callable[[], Awaitable[None]]) -> None:
        """Waits for the lease, and does the work only while holding it. Raises LeadershipLost."""
        since = await self._acquire()
        self._ours_until = since + RENEW_DEADLINE_SECONDS
        self._log.info("became the leader", identity=self._identity)
        tasks = (
            asyncio.ensure_future(work()),
            asyncio.create_task(self._keep()),
            asyncio.create_task(self._look_out()),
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
        """The time from which the lease is ours."""
        while True:
            began = asyncio.get_running_loop().time()
            if await self._attempt(self._take_if_alone):
                return began
            await asyncio.sleep(self._until_next_try())

    def _until_next_try(self) -> float:
        """A dead leader's lease is tried as it runs out, and not at the next round."""
        ends = self._seen_at + self._seen.lease_duration_seconds if self._seen else 0
        left = ends - asyncio.get_running_loop().time()
        return left + 0.01 if 0 < left < RETRY_SECONDS else RETRY_SECONDS

    async def _take_if_alone(self) -> bool:
        before, rival = self._rival, await self._find_rival()
        self._rival = rival
        if rival is None:
            return await self._take_or_renew()
        self.standing_by = True
        if before is None or before.key != rival.key:
            self._log.warning(
                "another autoscaler is live, so nothing is written",
                otherLease=rival.key,
                holder=rival.spec.holder_identity,
                fix="stop it, or run beside it with --canary or --dry-run",
            )
        return False

    async def _look_out(self) -> None:
        """Karpenter does not look for us, so it is we who must give way."""
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(ApiError):  # the renewals report an API server that is out of reach
                if rival := await self._find_rival():
                    self.standing_by = True
                    raise LeadershipLost(f"{rival.spec.holder_identity} is live too, under the lease {rival.key}")

    async def _keep(self) -> None:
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
        """Expiry counts from when we saw the record change, so the holder's clock does not matter."""
        now, holder = asyncio.get_running_loop().time(), spec.holder_identity
        another = holder not in ("", self._identity)
        if another and (self._seen is None or self._seen.holder_identity != holder):
            self._log.info("standing by", leader=holder)
        if spec != self._seen:
            self._seen, self._seen_at = spec, now
        self.standing_by = self.standing_by or another
        return another and now < self._seen_at + spec.lease_duration_seconds

    def _ours(self, before: LeaseSpec | None) -> Json:
        now = self._clock.now().astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        if before is not None and before.holder_identity == self._identity:
            return spec
        return spec | {"acquireTime": now, "leaseTransitions": 0 if before is None else before.lease_transitions + 1}

    async def _write(self, lease: Lease, spec: Json) -> Lease:
        """The API server gives its leader-election priority to an update, and not to a patch."""
        body = msgspec.to_builtins(lease)
        try:
            return await self._api.update(LEASE, self._key, body | {"spec": body.get("spec", {}) | spec})
        except Refused as error:
            if error.status != 403:
                raise
        patch = {"metadata": {"resourceVersion": lease.metadata.resource_version}, "spec": spec}
        lease = await self._api.patch(LEASE, self._key, patch)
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
                    await self._write(lease, {"holderIdentity": "", "leaseDurationSeconds": 1})
