"""What is left of subnets' addresses or of reservations' places, counting our own launches between readings."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager


class Tally:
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
