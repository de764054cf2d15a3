"""The claims that wait for their turn to launch while the cloud throttles. A waiting claim holds no worker."""

import asyncio
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

from nodesmith.api.karpenter import NodeClaim
from nodesmith.controllers.nodeclaim.status import created_at
from nodesmith.kube.clock import Clock

SHORTEST_GAP_SECONDS, LONGEST_GAP_SECONDS = 0.02, 1.0
SLOWER, FASTER = 1.2, 0.95  # they balance when about one try in five is throttled
PAUSE = timedelta(minutes=1)
TRIES_AT_THE_FRONT = 60  # each call has its own limit, and those behind may not need the throttled one


class LaunchQueue:
    """The queue of throttled launches. Its pace follows the cloud's answers, since others share the limits."""

    def __init__(self, clock: Clock, wake: Callable[[str], None]) -> None:
        """Starts empty. `wake` is called with the name of a claim whose turn has come."""
        self._clock, self._wake = clock, wake
        self._has_turn: dict[str, bool] = {}  # by the claim's name, in the queue's order
        self._throttles = Counter[str]()
        self._joined = asyncio.Event()
        self._gap = SHORTEST_GAP_SECONDS
        self._moved_at = self._throttled_at = clock.now()

    async def run(self) -> None:
        while True:
            await self._joined.wait()
            await asyncio.sleep(self._gap)
            if name := next((name for name, has_turn in self._has_turn.items() if not has_turn), None):
                self._has_turn[name] = True
                self._wake(name)
            else:
                self._joined.clear()

    def admits(self, claim: NodeClaim) -> bool:
        """Whether the claim may try now. If not, it is in the queue."""
        if self._has_turn and claim.name not in self._has_turn:
            self._wait(claim)
        return self._has_turn.get(claim.name, True)

    def throttled(self, claim: NodeClaim) -> timedelta:
        """Requeues a claim, in its old place at first. Returns how long it has waited with no try let through."""
        now = self._clock.now()
        if now - self._throttled_at > PAUSE:  # nothing was tried, as in an outage of the API server
            self._moved_at = now
        self._gap, self._throttled_at = min(SLOWER * self._gap, LONGEST_GAP_SECONDS), now
        self._throttles[claim.name] += 1
        if self._throttles[claim.name] >= TRIES_AT_THE_FRONT:
            self.leave(claim)
        self._wait(claim)
        return now - max(self._moved_at, created_at(claim))

    def answered(self, claim: NodeClaim, *, failed: bool = False) -> None:
        """Records a try that was not throttled. After a failure the claim must join at the back."""
        self._gap = max(FASTER * self._gap, SHORTEST_GAP_SECONDS)
        if failed:
            self.leave(claim)
        else:
            self._moved_at = self._clock.now()

    def leave(self, claim: NodeClaim) -> None:
        self._has_turn.pop(claim.name, None)
        self._throttles.pop(claim.name, None)

    def _wait(self, claim: NodeClaim) -> None:
        self._has_turn[claim.name] = False
        self._joined.set()
