"""Leader election on the Lease that Karpenter uses, so that the two never act at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC

from structlog.typing import FilteringBoundLogger

from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, KubeApi, NotFound

LEASE_SECONDS = 15
RENEW_DEADLINE_SECONDS = 10.0
RETRY_SECONDS = 2.0
ATTEMPT_SECONDS = 4.0  # one request on a dead connection must leave time for another


class LeaseSpec(Record, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = LEASE_SECONDS
    lease_transitions: int = 0
    renew_time: str | None = None


class Lease(Object, frozen=True):
    spec: LeaseSpec = LeaseSpec()


LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases", Lease, namespaced=True)


class LeadershipLost(Exception):
    pass


class Election:
    def __init__(self, api: KubeApi, clock: Clock, log: FilteringBoundLogger, key: str, identity: str) -> None:
        self._api, self._clock, self._key, self._identity = api, clock, key, identity
        self._log = log.bind(lease=key)
        self._seen: LeaseSpec | None = None
        self._seen_at = 0.0
        self.standing_by = False
        """Whether another holds the lease, as far as we know."""

    async def lead(self, work: Callable[[], Awaitable[None]]) -> None:
        """Waits for the lease, and does the work only while holding it. Raises LeadershipLost."""
        since = await self._acquire()
        self._log.info("became the leader", identity=self._identity)
        tasks = (asyncio.ensure_future(work()), asyncio.create_task(self._keep(since)))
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
            if await self._attempt():
                return began
            await asyncio.sleep(RETRY_SECONDS)

    async def _keep(self, since: float) -> None:
        # Others wait LEASE_SECONDS from when they see a renewal, which is never before we began it.
        try:
            async with asyncio.timeout_at(since + RENEW_DEADLINE_SECONDS) as deadline:
                while not self.standing_by:
                    await asyncio.sleep(RETRY_SECONDS)
                    began = asyncio.get_running_loop().time()
                    if await self._attempt() and not deadline.expired():
                        deadline.reschedule(began + RENEW_DEADLINE_SECONDS)
        except TimeoutError:
            raise LeadershipLost(f"could not renew the lease {self._key} for {RENEW_DEADLINE_SECONDS:g}s") from None
        raise LeadershipLost(f"another process has taken the lease {self._key}")

    async def _attempt(self) -> bool:
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                return await self._take_or_renew()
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
        patch = {"metadata": {"resourceVersion": lease.metadata.resource_version}, "spec": spec}
        return await self._api.patch(LEASE, self._key, patch)

    async def _release(self) -> None:
        with suppress(ApiError, TimeoutError):  # it then expires by itself
            async with asyncio.timeout(RETRY_SECONDS):
                lease = await self._api.get(LEASE, self._key)
                if lease.spec.holder_identity == self._identity:
                    await self._write(lease, {"holderIdentity": "", "leaseDurationSeconds": 1})
