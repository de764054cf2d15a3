"""Where each CapacityBuffer has its room, or why it has none."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nodesmith.analysis.explain.pods import launch_in_words
from nodesmith.analysis.explain.result import BufferExplanation
from nodesmith.analysis.plan.result import PlannedLaunch, Round
from nodesmith.api import kinds
from nodesmith.api.reasons import Reason, some, with_fix
from nodesmith.cluster.buffers import buffer_of, source_of
from nodesmith.planning.state import PlanningState


class BufferExplainer:
    """Explains CapacityBuffers."""

    def __init__(self, planning: PlanningState, keys: Sequence[str]) -> None:
        """Make it while the planning state holds its places. Call `items` once the round has been played."""
        self._buffers, self._keys = planning.cluster.buffers, keys
        self._places: dict[str, Counter[str]] = {key: Counter() for key in self._buffers.requests}
        for node, placeholders in planning.buffer_room.placed.items():
            for state in placeholders:
                self._places[buffer_of(state.pod)][node.name] += 1

    def items(self, now: Round, refusals: Mapping[str, Sequence[Reason]]) -> list[BufferExplanation]:
        return [self._item(key, now.launches, refusals.get(key, ())) for key in self._keys]

    def _item(self, key: str, launches: Sequence[PlannedLaunch], refusals: Sequence[Reason]) -> BufferExplanation:
        if (request := self._buffers.requests.get(key)) is None:
            why = self._buffers.faults.get(key) or Reason("Deleting", "it is being deleted", f"capacitybuffer/{key}")
            return BufferExplanation(key, "keeps no room", [with_fix(why)])
        places = dict(sorted(self._places[key].items()))
        kept = sum(places.values())
        reasons = [*self._request(key, request.places), *_kept(key, places), *_bought(key, launches), *refusals]
        if kept < request.places and not (refusals or any(key in launch.buffers for launch in launches)):
            reasons.append(Reason("RoomOnItsWay", "the rest of its room is on nodes that are launched for others"))
        summary = f"has room for {kept:,} of its {request.places:,} pods" if request.places else "asks for no room"
        return BufferExplanation(key, summary, reasons, request.places, places)

    def _request(self, key: str, places: int) -> Iterator[Reason]:
        if source := source_of(self._buffers.objects[kinds.CAPACITY_BUFFER][key]):
            kind, name = source
            message = f"it asks for {places:,} of the pods of {kind.name} {name}"
            yield Reason("Resolved", message, f"{kind.name.lower()}/{name}")


def _kept(key: str, places: Mapping[str, int]) -> Iterator[Reason]:
    if places:
        where = some(f"{count:,} on {node}" for node, count in places.items())
        yield Reason("RoomKept", f"it has room for {where}", f"capacitybuffer/{key}")


def _bought(key: str, launches: Sequence[PlannedLaunch]) -> Iterator[Reason]:
    groups: dict[tuple[str, str], list[int]] = {}
    for launch in (launch for launch in launches if key in launch.buffers):
        groups.setdefault((launch.node_pool, launch_in_words(launch)), []).append(launch.buffers[key])
    for (pool, what), places in groups.items():
        message = f"nodepool {pool} would launch {len(places):,} {what}, with room for {sum(places):,}"
        yield Reason("Launch", message, f"nodepool/{pool}")
