"""Which subnet of each zone a launch uses."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from nodesmith.api.aws.ec2 import Subnet
from nodesmith.kube.clock import Clock
from nodesmith.providers.aws.launch.tally import Tally

FULL_FOR = timedelta(minutes=3)


class Subnets:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.addresses = Tally()
        self._full_until: dict[str, datetime] = {}

    def roomiest(self, subnets: Sequence[Subnet]) -> dict[str, str]:
        """A subnet's ID by zone. A zone whose subnets are all full is left out."""
        now, best = self._clock.now(), dict[str, str]()
        for subnet in sorted(subnets, key=lambda subnet: (-self.addresses.left(subnet.id), subnet.id)):
            if self._full_until.get(subnet.id, now) <= now:
                best.setdefault(subnet.zone, subnet.id)
        return best

    def mark_full(self, subnet_id: str) -> None:
        self._full_until[subnet_id] = self._clock.now() + FULL_FOR
