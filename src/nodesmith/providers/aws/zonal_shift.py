"""Zones that Application Recovery Controller has shifted the cluster away from."""

from collections.abc import Awaitable, Callable, Set
from datetime import datetime, timedelta

from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.kinds import NODE_POOL
from nodesmith.providers.aws.catalogue.offerings import subnet_zones
from nodesmith.providers.aws.client import AwsClient
from nodesmith.providers.host import Host

CHECK_EVERY = timedelta(seconds=30)


class ZonalShiftWatcher:
    """Polls for zonal shifts, and knows the zones that are to be avoided."""

    def __init__(self, aws: AwsClient, host: Host, changed: Callable[[], Awaitable[None]]) -> None:
        self._aws, self._host, self._changed = aws, host, changed
        self._cluster_arn = ""
        self._ends: dict[str, datetime | None] = {}
        self.zone_ids: frozenset[str] = frozenset()

    def covers(self, zone_id: str) -> bool:
        return zone_id in self.zone_ids

    async def check(self) -> timedelta:
        try:
            await self._read()
        finally:  # a shift ends on time even if it can no longer be read
            now, before = self._host.clock.now(), self.zone_ids
            self.zone_ids = frozenset(zone for zone, end in self._ends.items() if end is None or end > now)
            if self.zone_ids != before:
                self._announce(self.zone_ids ^ before)
                await self._changed()
        return CHECK_EVERY

    async def _read(self) -> None:
        if not self._cluster_arn:
            found = await self._aws.call("eks", "describe_cluster", name=self._host.flags.cluster_name)
            self._cluster_arn = found["cluster"]["arn"]
        state = await self._aws.call("arc-zonal-shift", "get_managed_resource", resourceIdentifier=self._cluster_arn)
        shifts = (*state.get("zonalShifts", ()), *state.get("autoshifts", ()))
        self._ends = {s["awayFrom"]: s.get("expiryTime") for s in shifts if s["appliedStatus"] == "APPLIED"}

    def _announce(self, changed: Set[str]) -> None:
        host = self._host
        for pool in host.store.all(NODE_POOL):
            node_class = host.store.get(host.class_kind, pool.class_ref.name)
            if not (isinstance(node_class, Ec2NodeClass) and host.class_kind.is_named_by(pool.class_ref)):
                continue
            for zone, zone_id in subnet_zones(node_class).items():
                named = f"{zone} ({zone_id})"
                if zone_id in changed and self.covers(zone_id):
                    host.events.warning(NODE_POOL, pool, "ZonalShiftActive", f"nothing is launched in {named}")
                elif zone_id in changed:
                    host.events.normal(NODE_POOL, pool, "ZonalShiftCleared", f"{named} is in use again")
