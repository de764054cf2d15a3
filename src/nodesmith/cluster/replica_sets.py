"""An index of each Deployment's pods by ReplicaSet."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from nodesmith.api.core.pods import Pod, deployment_of


class ReplicaSetTimes(NamedTuple):
    """The times of one Deployment's several ReplicaSets. Each counts as being as old as its oldest unfinished pod."""

    second_oldest: datetime
    newest: datetime
    newest_works: bool
    """Whether the newest has a Ready pod."""
    last_change: datetime
    """When a pod of any of them was last created or became Ready."""


class ReplicaSetIndex:
    """The unfinished pods of each Deployment, by ReplicaSet. The model has one, and a watch can feed another."""

    def __init__(self) -> None:
        self.mixed: dict[str, dict[str, dict[str, Pod]]] = {}
        """The Deployments that have pods of several ReplicaSets, each with its pods by ReplicaSet and name."""
        self._times: dict[str, ReplicaSetTimes | None] = {}
        self._all: dict[str, dict[str, dict[str, Pod]]] = {}

    def times(self, deployment: str) -> ReplicaSetTimes | None:
        if deployment in self.mixed and deployment not in self._times:
            self._times[deployment] = _times_of(pods.values() for pods in self.mixed[deployment].values())
        return self._times.get(deployment)

    def note(self, old: Pod | None, new: Pod | None) -> None:
        """Applies a change to one pod."""
        if old is not None:
            self._file(old, present=False)
        if new is not None and not new.finished:
            self._file(new, present=True)

    def _file(self, pod: Pod, *, present: bool) -> None:
        if not (deployment := deployment_of(pod)) or (owner := pod.controller) is None:
            return
        sets = self._all.setdefault(deployment, {})
        pods = sets.setdefault(owner.name, {})
        if present:
            pods[pod.name] = pod
        else:
            pods.pop(pod.name, None)
        if not pods:
            del sets[owner.name]
        if not sets:
            del self._all[deployment]
        if len(sets) > 1:
            self.mixed[deployment] = sets
        else:
            self.mixed.pop(deployment, None)
        self._times.pop(deployment, None)


def _times_of(replica_sets: Iterable[Collection[Pod]]) -> ReplicaSetTimes | None:
    dated = [(first, pods) for pods in replica_sets if (first := min(_created(pods), default=None))]
    if len(firsts := sorted(first for first, _ in dated)) < 2:
        return None
    works = all(any(pod.ready for pod in pods) for first, pods in dated if first == firsts[-1])
    last_change = max(moment for _, pods in dated for moment in (*_created(pods), *_became_ready(pods)))
    return ReplicaSetTimes(firsts[1], firsts[-1], works, last_change)


def _created(pods: Iterable[Pod]) -> Iterator[datetime]:
    return filter(None, (pod.metadata.creation_timestamp for pod in pods))


def _became_ready(pods: Iterable[Pod]) -> Iterator[datetime]:
    conditions = (pod.status.condition("Ready") for pod in pods if pod.ready)
    return filter(None, (condition.last_transition_time for condition in conditions if condition))
