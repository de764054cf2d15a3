"""Gives small nodes a head start where their pods would otherwise take the room that was bought for large pods."""

from collections.abc import Mapping
from datetime import timedelta

from nodesmith.api import kinds
from nodesmith.api.karpenter import INITIALIZED
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.launch.launches import Launch

LONGEST_HEAD_START = timedelta(seconds=90)  # about as long as a node takes to start


class LaunchOrder:
    """Holds back a pool's other launches until the first that `goes_first` is ready. A restart only ends the wait."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._first: list[str] = []
        self._held: set[str] = set()  # UIDs of pods
        self._until = ctx.clock.now()

    def due(self, launches: Mapping[str, Launch]) -> dict[str, Launch]:
        """Returns those of the named launches that are to be made now."""
        ctx = self._ctx
        claims = filter(None, (ctx.store.get(kinds.NODE_CLAIM, name) for name in self._first))
        starting = [not claim.status.is_true(INITIALIZED) for claim in claims]
        if not (starting and all(starting) and ctx.clock.now() < self._until):
            waited, self._first, self._held = self._held, [], set()
            pools = {launch.pool.name for launch in launches.values() if launch.goes_first}
            behind = (launch for launch in launches.values() if launch.pool.name in pools and not launch.goes_first)
            pods = [state.pod for launch in behind for state in launch.pods]
            # No pod waits twice, and none that is running out of time on a node that is going.
            if pods and not any(pod.metadata.uid in waited or pod.spec.node_name for pod in pods):
                self._first = [name for name, launch in launches.items() if launch.goes_first]
                self._held, self._until = {pod.metadata.uid for pod in pods}, ctx.clock.now() + LONGEST_HEAD_START
                message = (
                    "Its node is launched once smaller nodes have joined, whose pods would otherwise take its room"
                )
                for pod in pods:
                    ctx.events.normal(kinds.POD, pod, "LaunchDeferred", message)
        return {name: launch for name, launch in launches.items() if not self._is_held(launch)}

    def _is_held(self, launch: Launch) -> bool:
        return bool(self._held) and all(state.pod.metadata.uid in self._held for state in launch.pods)
