"""Explains: whatever waits or stays has a reason, and what the reason names is still there."""

import re
from collections.abc import Iterator
from datetime import datetime

from nodesmith.api.karpenter import DRAINED, INSTANCE_TERMINATING
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.demand import Replica
from nodesmith.sim.checkers.history import Unit

_NAMED_POD = re.compile(r"\bpod[ /]([a-z0-9-]+/[a-z0-9.-]*[a-z0-9])")
_OLD_CAUSE = re.compile(r"a move was rolled back, because .*?(?=\(until |$)")  # true even once its pod has gone
_NAMED_END = re.compile(r"\(until (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)\)")


class Explains(Checker):
    promise = "Explains"

    def waits(self) -> Iterator[Wait]:
        for replica in self.demand.wanting.values():
            pod = replica.pod
            if pod.unschedulable and not (pod.deleting or replica.gone_at or pod.status.nominated_node_name):
                yield from self._waiting(replica)
        for unit in self.history.units.values():
            if unit.deleted_at:
                yield from self._draining(unit)
            elif not unit.move and unit.node and unit.node.initialized and self.history.pool_of(unit):
                yield from self._staying(unit)

    def _waiting(self, replica: Replica) -> Iterator[Wait]:
        history, pod = self.history, replica.pod
        word = history.words.get(pod.metadata.uid)
        if word is None:
            yield Wait(pod.metadata.uid, SLACK, f"pod {pod.key} waits with no event that says why")
        elif word.place:
            kind, _, name = word.place.partition("/")
            if name not in (history.units if kind == "nodeclaim" else history.nodes):
                yield Wait((replica, word.place), SLACK, f"pod {pod.key} is said to wait for {word.place}, now gone")

    def _staying(self, unit: Unit) -> Iterator[Wait]:
        if word := self.history.words.get(unit.uid):
            yield from self._still_true(unit, word.message)
        else:
            yield Wait(("stay", unit), 2 * SLACK, f"{unit} stays with no event that says why")

    def _draining(self, unit: Unit) -> Iterator[Wait]:
        status = unit.claim.status
        if status.is_true(INSTANCE_TERMINATING) or status.is_true(DRAINED):
            return
        if (condition := status.condition(DRAINED)) and condition.message:
            yield from self._still_true(unit, condition.message)
        elif any(pod.is_workload for pod in self.history.pods_on(unit.node)):
            yield Wait(("drain", unit), SLACK, f"{unit} is deleted and stays, with no condition that says why")

    def _still_true(self, unit: Unit, message: str) -> Iterator[Wait]:
        for key in _NAMED_POD.findall(_OLD_CAUSE.sub("", message)):
            if key not in self.history.pods and all(replica.pod.key != key for replica in self.demand.wanting.values()):
                yield Wait((unit, key), 2 * SLACK, f"{unit} is said to stay for pod {key}, now gone")
        for moment in _NAMED_END.findall(message):
            if datetime.fromisoformat(moment) < self.history.now:
                yield Wait((unit, moment), 2 * SLACK, f"{unit} is said to stay until {moment}, now past")
