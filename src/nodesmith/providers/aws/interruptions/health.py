"""EC2's status checks and scheduled events, which need no queue."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from nodesmith.api.meta import Json
from nodesmith.kube.port import ApiError
from nodesmith.providers.aws.client.calls import AwsClient, filters
from nodesmith.providers.aws.client.errors import AwsDenied
from nodesmith.providers.aws.instances.inventory import InstanceInventory
from nodesmith.providers.aws.interruptions.queue import SCHEDULED_CHANGE, InterruptionType, announce
from nodesmith.providers.host import Host

CHECK_EVERY = timedelta(minutes=1)
ASK_AGAIN_AFTER = timedelta(minutes=15)
FAILING_FOR = timedelta(minutes=2)
_EVENT = "EventStatus"
_INTERRUPTIONS = {
    "InstanceStatus": InterruptionType("instance_status", "InstanceUnhealthy", "the instance fails its status check"),
    "SystemStatus": InterruptionType(
        "system_status", "InstanceUnhealthy", "the instance's host fails its status check"
    ),
    _EVENT: SCHEDULED_CHANGE._replace(kind="event_status"),
}
# Filters are ANDed, so each takes a call.
_FILTERS = {
    "instance-status.status": ["impaired"],
    "system-status.status": ["impaired"],
    "event.code": ["instance-reboot", "system-reboot", "system-maintenance", "instance-retirement", "instance-stop"],
}
_PAST = ("[Completed]", "[Canceled]")  # such events stay listed for up to a week


class StatusCheckPoller:
    """Polls EC2's status checks, and deletes the claims of unhealthy instances."""

    def __init__(self, aws: AwsClient, host: Host, inventory: InstanceInventory) -> None:
        self._aws, self._host, self._inventory = aws, host, inventory
        self._counted: set[tuple[str, str]] = set()
        self._denied = False
        self._unhealthy = host.metrics.counter(
            "karpenter_interruption_instance_status_unhealthy_total", "Instances found unhealthy.", ["category"]
        )

    async def check(self) -> timedelta:
        try:
            found = await self._read()
        except AwsDenied as error:
            if error.code != "UnauthorizedOperation":  # the credentials are at fault, rather than the policy
                raise
            if not self._denied:
                self._host.log.warning(f"status checks are off until the role allows {error.action}", error=str(error))
            self._denied = True
            return ASK_AGAIN_AFTER
        self._denied = False
        self._counted &= found
        for id_, category in sorted(found):
            try:
                await self._act(id_, category)
            except ApiError as error:
                self._host.log.error("failed replacing an unhealthy instance", id=id_, error=str(error))
        return CHECK_EVERY

    async def _read(self) -> set[tuple[str, str]]:
        """The current faults, each as an instance's ID and a category."""
        found: set[tuple[str, str]] = set()
        for name, values in _FILTERS.items():
            wanted = filters({name: values})
            for status in await self._aws.items("ec2", "describe_instance_status", "InstanceStatuses", Filters=wanted):
                found.update((status["InstanceId"], category) for category in _faults(status, self._host.clock.now()))
        return found

    async def _act(self, id_: str, category: str) -> None:
        claim, interruption = self._inventory.claim_of(id_), _INTERRUPTIONS[category]
        if claim is None or self._inventory.in_shifted_zone(claim):
            return
        if (id_, category) not in self._counted:
            self._counted.add((id_, category))
            self._unhealthy.labels(category).inc()
            announce(self._host, claim, interruption)
        # The kubelet of an unreachable instance would never finish a drain.
        await self._host.controllers.interrupt(claim, interruption.kind, interruption.meaning, force=category != _EVENT)


def _faults(status: Json, now: datetime) -> Iterator[str]:
    for category in ("InstanceStatus", "SystemStatus"):
        failed = (check for check in status.get(category, {}).get("Details", ()) if check["Status"] == "failed")
        if any(now - check.get("ImpairedSince", now) >= FAILING_FOR for check in failed):
            yield category
    if any(not event.get("Description", "").startswith(_PAST) for event in status.get("Events", ())):
        yield _EVENT
