"""What is free in subnets and capacity reservations, counting our own launches between two readings."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta

from nodesmith.api.aws.ec2 import Subnet
from nodesmith.kube.clock import Clock

FULL_FOR = timedelta(minutes=3)


class FreeCounts:
    """A reading may miss a launch that it overlaps. EC2 then refuses the launch too many."""

    def __init__(self) -> None:
        self._free: dict[str, int] = {}
        self._held: Counter[str] = Counter()
        self._readings: dict[str, Mapping[str, int]] = {}

    def read(self, class_name: str, reading: Mapping[str, int]) -> None:
        """Each reading counts once, however often it is shown."""
        if self._readings.get(class_name) is not reading:
            self._readings[class_name] = reading
            self._free.update(reading)

    def free(self, id_: str) -> int:
        return self._free.get(id_, 0)

    def left(self, id_: str) -> int:
        return self.free(id_) - self._held[id_]

    @contextmanager
    def holding(self, ids: Collection[str], amount: int) -> Iterator[None]:
        """For a launch that is under way, and may land in any of them."""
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
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.addresses = FreeCounts()
        self._full_until: dict[str, datetime] = {}

    def most_free(self, subnets: Sequence[Subnet]) -> dict[str, str]:
        """A subnet's ID by zone. A zone whose subnets are all full is left out."""
        now, best = self._clock.now(), dict[str, str]()
        for subnet in sorted(subnets, key=lambda subnet: (-self.addresses.left(subnet.id), subnet.id)):
            if self._full_until.get(subnet.id, now) <= now:
                best.setdefault(subnet.zone, subnet.id)
        return best

    def mark_full(self, subnet_id: str) -> None:
        self._full_until[subnet_id] = self._clock.now() + FULL_FOR
