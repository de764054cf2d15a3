"""What the scheduler knows: the model, without NodeClaims, and the counts that only scoring and preemption need."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.cluster.model import Change, Cluster
from nodesmith.cluster.needs import PodNeeds, PodQuery
from nodesmith.cluster.state import Key, PodState, bump
from nodesmith.sim.apiserver.server import ApiServer

STORAGE_KINDS = (kinds.VOLUME, kinds.VOLUME_CLAIM, kinds.STORAGE_CLASS, kinds.CSI_NODE)
# Scoring takes a container that requests nothing to request this much.
ASSUMED = {CPU: 100, MEMORY: 200 * 2**20}
REQUIRED_AFFINITY_WEIGHT = 1
_SPREAD_OWNERS = ("ReplicaSet", "StatefulSet", "ReplicationController")


class _PodCounts(NamedTuple):
    node: str
    priority: int
    owner: str
    assumed: tuple[int, int]
    affinity_weights: tuple[tuple[PodQuery, int], ...]


def affects_scheduling(old: Pod | None, new: Pod | None) -> bool:
    """Whether the change is one that scheduling can see."""
    if old is None or new is None or old.spec is not new.spec:
        return True
    return (old.deleting, old.finished, old.metadata.labels) != (new.deleting, new.finished, new.metadata.labels)


def assumed_requests(pod: Pod) -> tuple[int, int]:
    cpu, memory = (
        amount * sum(resource not in container.resources.requests for container in pod.spec.containers)
        for resource, amount in ASSUMED.items()
    )
    return cpu, memory


def spread_owner_of(pod: Pod) -> str:
    """The owner whose pods are spread by default."""
    owner = pod.controller
    return owner.uid if owner and owner.kind in _SPREAD_OWNERS else ""


def preferred_affinities(state: PodState) -> Iterator[tuple[PodQuery, int]]:
    """The pod's preferred affinities with their weights, which are negative for anti-affinities."""
    affinity, preferences = state.pod.spec.affinity, state.cls.needs.preferences
    preferred = (query for preference in preferences for group in preference.affinity for query in group)
    avoided = (query for preference in preferences for query in preference.anti_affinity)
    for queries, rules, sign in ((preferred, affinity.pod_affinity, 1), (avoided, affinity.pod_anti_affinity, -1)):
        for query, weight in zip(queries, sorted(term.weight for term in rules.preferred), strict=True):
            yield query, sign * weight


class SchedulerCache:
    """The simulated scheduler's model of the cluster, with the counts that scoring and preemption read."""

    def __init__(self, server: ApiServer) -> None:
        self.server = server
        self.model = Cluster()
        self.priorities: dict[int, int] = {}
        self.pods_by_owner: dict[str, dict[str, int]] = {}  # by owner and node, the pods that are not terminating
        self.affinity_weights: dict[PodQuery, dict[str, int]] = {}
        """By node, the total weight with which the pods there want the company of others."""
        self.assumed: dict[str, dict[str, int]] = {resource: {} for resource in ASSUMED}
        self.verdicts: dict[str, dict[tuple[PodNeeds, tuple[int, int]], int | str]] = {}
        """By node, scores and refusals that hold until the node or its pods change."""
        self._changes: dict[tuple[Kind[Object], str], Object | None] = {}
        self._counted: dict[str, _PodCounts] = {}
        for kind in (kinds.NAMESPACE, *STORAGE_KINDS, kinds.NODE):
            server.subscribe(kind, partial(self._note, kind))
        note_pod = partial(self._note, kinds.POD)
        server.subscribe(kinds.POD, lambda old, new: note_pod(old, new) if affects_scheduling(old, new) else None)

    def _note(self, kind: Kind[Object], old: Object | None, new: Object | None) -> None:
        if obj := new or old:
            self._changes[kind, obj.key] = new

    def catch_up(self) -> None:
        changes, self._changes = self._changes, {}
        if not changes:
            return
        self.model.catch_up((Change(*place, obj) for place, obj in changes.items()), self.server.clock.now())
        for kind, key in changes:
            if kind is kinds.NODE:
                self.verdicts.pop(key, None)
            elif kind is kinds.POD:
                if old := self._counted.pop(key, None):
                    self._count(old, -1)
                if (state := self.model.pods.all.get(key)) and state.pod.spec.node_name:
                    self._counted[key] = _pod_counts(state)
                    self._count(self._counted[key], 1)

    def _count(self, pod_counts: _PodCounts, by: int) -> None:
        node = pod_counts.node
        self.verdicts.pop(node, None)
        bump(self.priorities, pod_counts.priority, by)
        for counts, amount in zip(self.assumed.values(), pod_counts.assumed, strict=True):
            bump(counts, node, amount * by)
        if pod_counts.owner:
            _bump_within(self.pods_by_owner, pod_counts.owner, node, by)
        for query, weight in pod_counts.affinity_weights:
            _bump_within(self.affinity_weights, query, node, weight * by)


def _pod_counts(state: PodState) -> _PodCounts:
    pod, needs = state.pod, state.cls.needs
    affinity_weights = [(query, REQUIRED_AFFINITY_WEIGHT) for group in needs.required.affinity for query in group]
    affinity_weights += preferred_affinities(state) if needs.preferences else ()
    owner = "" if pod.deleting else spread_owner_of(pod)
    return _PodCounts(pod.spec.node_name, pod.spec.priority, owner, assumed_requests(pod), tuple(affinity_weights))


def _bump_within(groups: dict[Key, dict[str, int]], group: Key, node: str, by: int) -> None:
    bump(groups.setdefault(group, {}), node, by)
    if not groups[group]:
        del groups[group]
