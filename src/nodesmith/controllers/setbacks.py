"""Recent failures that the next launches should steer around. Losing them costs one more attempt, no more."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from nodesmith.api.reason import Reason
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.kube.clock import Clock

SHORTAGE_LASTS = timedelta(minutes=3)
LONGEST_PAUSE = timedelta(hours=1)
FIRST_PAUSE_AFTER_BAD_NODES = timedelta(minutes=1)


class Setbacks:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._shortages: dict[OfferingKey, datetime] = {}
        self._pauses: dict[str, Reason] = {}
        self._next_pause: dict[str, timedelta] = {}
        self._last_bad_node: dict[str, datetime] = {}

    def refused(self, offerings: Iterable[OfferingKey]) -> None:
        self._shortages.update(dict.fromkeys(offerings, self._clock.now() + SHORTAGE_LASTS))

    def unavailable(self) -> frozenset[OfferingKey]:
        now = self._clock.now()
        self._shortages = {key: until for key, until in self._shortages.items() if until > now}
        return frozenset(self._shortages)

    def pool_failed(self, pool: str, cause: str, first_pause: timedelta) -> None:
        """Pauses the pool's launches, twice as long each time. Failures during a pause count as the same one."""
        if pool in self.paused_pools():
            return
        pause = max(first_pause, self._next_pause.get(pool, first_pause))
        self._next_pause[pool] = min(2 * pause, LONGEST_PAUSE)
        message = f"nodepool {pool} waits before it launches again, because {cause}"
        self._pauses[pool] = Reason("LaunchBackoff", message, f"nodepool/{pool}", until=self._clock.now() + pause)

    def node_failed(self, pool: str, created: datetime, cause: str) -> None:
        """A node never became usable. That pauses the pool only if the node was itself bought after such a failure."""
        last = self._last_bad_node.get(pool)
        if last is not None and created < last:
            return
        self._last_bad_node[pool] = self._clock.now().replace(microsecond=0)  # as coarse as a creation time
        if last is not None:
            self.pool_failed(pool, cause, FIRST_PAUSE_AFTER_BAD_NODES)

    def pool_recovered(self, pool: str) -> None:
        """One of the pool's nodes works, or the pool was edited."""
        self._pauses.pop(pool, None)
        self._next_pause.pop(pool, None)
        self._last_bad_node.pop(pool, None)

    def paused_pools(self) -> dict[str, Reason]:
        now = self._clock.now()
        self._pauses = {pool: why for pool, why in self._pauses.items() if why.until and why.until > now}
        return dict(self._pauses)
