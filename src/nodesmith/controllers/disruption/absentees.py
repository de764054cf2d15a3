"""Pods that went with their node, and whose successors come late: a StatefulSet's in turn, a Job's after a back-off."""

import asyncio
from collections.abc import Callable, Sequence

from nodesmith.api import kinds
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.pods import Pod
from nodesmith.controllers.context import Context
from nodesmith.controllers.disruption.debts import LAPSE_AFTER, is_named
from nodesmith.planning.disruption.moves import Underway


class Absentees:
    def __init__(self, ctx: Context, on_lapse: Callable[[], None]) -> None:
        self._store, self._on_lapse = ctx.store, on_lapse
        self._seats: dict[str, dict[str, Pod]] = {}  # by what a successor would share with them, then by UID
        ctx.store.subscribe(kinds.POD, self._on_pod)

    def beside(self, moves: Sequence[Underway]) -> list[Underway]:
        """The moves, and one more that owes the successors which none of them does, so that their room is kept."""
        owed = {pod.key for move in moves for pod in move.owed}
        awaited = (pod for seat in self._seats.values() for pod in seat.values() if pod.key not in owed)
        pods = tuple(pod for pod in awaited if self._store.get(kinds.POD, pod.key) is None)
        return [*moves, *([Underway("(absent pods)", UNDERUTILIZED, (), evicting=True, owed=pods)] if pods else ())]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new is not None and old is None and (seat := self._seats.get(_seat(new))):
            self._forget(next(iter(seat.values())))
        if old is None or not (name := _seat(old)):
            return
        if _calls_for_a_successor(old, new) and self._loses_its_node(old):
            self._seats.setdefault(name, {})[old.metadata.uid] = old
        if new is None and old.metadata.uid in self._seats.get(name, ()):
            asyncio.get_running_loop().call_later(LAPSE_AFTER.total_seconds(), self._lapse, old)

    def _loses_its_node(self, pod: Pod) -> bool:
        node = self._store.get(kinds.NODE, pod.spec.node_name)
        return bool(pod.spec.node_name) and (node is None or node.deleting)

    def _lapse(self, pod: Pod) -> None:
        if pod.metadata.uid in self._seats.get(_seat(pod), ()):
            self._forget(pod)
            self._on_lapse()

    def _forget(self, pod: Pod) -> None:
        del self._seats[name := _seat(pod)][pod.metadata.uid]
        if not self._seats[name]:
            del self._seats[name]


def _seat(pod: Pod) -> str:
    if is_named(pod):
        return pod.key
    return owner.uid if (owner := pod.controller) and owner.kind == "Job" else ""


def _calls_for_a_successor(old: Pod, new: Pod | None) -> bool:
    """A Job may replace a pod while it stops. Its phase counts only until then, since a kubelet finishes every pod."""
    if is_named(old):
        return new is None
    return not (old.deleting or old.finished) and (new is None or new.deleting)
