"""What is free in subnets and capacity reservations, counting our own launches between two readings."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta

from nodesmith.api.aws.ec2 import Subnet
from nodesmith.kube.clock import Clock

FULL_FOR = timedelta(minutes=3)


class FreeCounts:
    """Free addresses or slots, by ID. A reading may miss a launch that it overlaps, and EC2 then refuses one."""

    def __init__(self) -> None:
        self._free: dict[str, int] = {}
        self._held: Counter[str] = Counter()
        self._readings: dict[str, Mapping[str, int]] = {}

    def read(self, class_name: str, reading: Mapping[str, int]) -> None:
        """Takes in a class's reading, which counts once however often it is shown."""
        if self._readings.get(class_name) is not reading:
            self._readings[class_name] = reading
            self._free.update(reading)

    def free(self, id_: str) -> int:
        return self._free.get(id_, 0)

    def left(self, id_: str) -> int:
        return self.free(id_) - self._held[id_]

    @contextmanager
    def holding(self, ids: Collection[str], amount: int) -> Iterator[None]:
        """Sets the amount aside in each of them, for a launch that is under way and may use any."""
        share = dict.fromkeys(ids, amount)
        self._held.update(share)
        try:
            yield
        finally:
            self._held.subtract(share)

    def spend(self, id_: str, amount: int) -> None:
        self._free[id_] = self._free.get(id_, 0) - amount

    def exhaust(self, id_: str) -> None:
        self._free[id_] = 0


class SubnetChooser:
    """Chooses the subnet of each zone that a launch uses."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.addresses = FreeCounts()
        self._full_until: dict[str, datetime] = {}

    def most_free(self, subnets: Sequence[Subnet]) -> dict[str, str]:
        """The ID of each zone's subnet with the most free addresses. A zone with only full ones is left out."""
        now, best = self._clock.now(), dict[str, str]()
        for subnet in sorted(subnets, key=lambda subnet: (-self.addresses.left(subnet.id), subnet.id)):
            if self._full_until.get(subnet.id, now) <= now:
                best.setdefault(subnet.zone, subnet.id)
        return best

    def mark_full(self, subnet_id: str) -> None:
        self._full_until[subnet_id] = self._clock.now() + FULL_FOR
