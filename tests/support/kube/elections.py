"""Candidates for a Lease: nodesmith's, and one that follows the rules of client-go, as Karpenter does."""

import asyncio
import math
import re
from contextlib import suppress
from random import Random

import msgspec
import structlog

from nodesmith.kube.lease import LEASE, SIGNATURE, LeaderElection
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.kube.rivals import RivalDetector


def election_of(api, clock, key, name, pods=None, make_way=None):
    async def namesakes(name):
        return [lease for lease in (await api.list(LEASE)).items if lease.name == name]

    async def karpenters():
        return list(pods or ())

    log = structlog.get_logger()
    rivals = RivalDetector(api, clock, log, key, [key.partition("/")[2]], namesakes, karpenters)
    return LeaderElection(api, clock, log, key, name + SIGNATURE, rivals, make_way)


class ClientGo:
    """A candidate with controller-runtime's timings, which like Karpenter releases nothing as it stops.

    It takes a Lease that is missing, has no holder, or has not changed for as long as the Lease itself says that it
    lasts. It counts from when it first saw that record, and compares times to the second.
    """

    def __init__(self, api, clock, key, seed=0):
        self._api, self._clock, self._key, self._random = api, clock, key, Random(seed)
        self._seen, self._seen_at = None, 0.0
        self.tries, self.began = 0, None

    async def run(self):
        """Returns when it has lost the Lease."""
        loop, renewed = asyncio.get_running_loop(), math.inf
        while loop.time() < renewed + 12:
            with suppress(ApiError):
                if await self._try(loop.time()):
                    renewed = loop.time()
                    self.began = renewed if self.began is None else self.began
            self.tries += 1
            await asyncio.sleep(self._random.uniform(2, 4.4) if self.began is None else 2)

    async def _try(self, now):
        stamp = self._clock.now().strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": "karpenter_1", "leaseDurationSeconds": 15, "renewTime": stamp}
        namespace, _, name = self._key.partition("/")
        try:
            lease = await self._api.get(LEASE, self._key)
        except NotFound:
            return await self._api.create(LEASE, {"metadata": {"namespace": namespace, "name": name}, "spec": spec})
        if (record := re.sub(r"\.\d+Z", "Z", repr(lease.spec))) != self._seen:
            self._seen, self._seen_at = record, now
        taken = lease.spec.holder_identity not in ("", "karpenter_1")
        if taken and now < self._seen_at + lease.spec.lease_duration_seconds:
            return None
        return await self._api.update(LEASE, self._key, msgspec.to_builtins(lease) | {"spec": spec})
