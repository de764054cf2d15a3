"""What the scheduler keeps: its model of the cluster, without NodeClaims, and the pods that it has to try."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import DEFAULT_SCHEDULER, Pod
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.cluster.model import Change, Cluster
from nodesmith.cluster.needs import DomainCountQuery, PodNeeds
from nodesmith.cluster.state import Key, PodState, bump
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.cluster.context import REACTION_SECONDS, SimContext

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
    affinity_weights: tuple[tuple[DomainCountQuery, int], ...]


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


def preferred_affinities(state: PodState) -> Iterator[tuple[DomainCountQuery, int]]:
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
        self.affinity_weights: dict[DomainCountQuery, dict[str, int]] = {}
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


# kube-scheduler's defaults
FIRST_BACKOFF_SECONDS, LAST_BACKOFF_SECONDS = 1, 10
FLUSH_SECONDS = 300


@dataclass(eq=False)
class _Entry:
    key: str
    priority: int
    since: float
    backoff: float = 0


class SchedulingQueue:
    """The pods that the simulated scheduler has to try, and the refused ones that wait for a change."""

    def __init__(self, context: SimContext, work: Callable[[], None]) -> None:
        self.serves_other_schedulers = False
        self.held: set[str] = set()  # the UIDs of pods that another scheduler keeps in a queue
        self._context, self._work = context, work
        self._active: dict[str, _Entry] = {}
        self._refused: dict[str, _Entry] = {}
        self._with_pod_rules: dict[str, None] = {}  # refused pods that another pod's arrival might help
        self._taken: dict[str, _Entry] = {}
        self._flush_due = False
        context.server.subscribe(kinds.POD, self._pod_changed)
        context.server.subscribe(kinds.NODE, self._node_changed)
        for kind in STORAGE_KINDS:
            context.server.subscribe(kind, lambda old, new: self.retry_all())

    def take(self) -> list[str]:
        """Takes the active pods, by priority and age.

        As in kube-scheduler, a back-off only puts a pod behind others.
        """
        now = self._now()
        self._taken, self._active = self._active, {}
        entries = sorted(self._taken.values(), key=lambda e: (e.since + e.backoff > now, -e.priority, e.since))
        return [entry.key for entry in entries]

    def refuse(self, key: str, *, has_pod_rules: bool) -> None:
        entry = self._refused[key] = self._taken.pop(key)
        entry.since = self._now()
        entry.backoff = min(2 * entry.backoff or FIRST_BACKOFF_SECONDS, LAST_BACKOFF_SECONDS)
        if has_pod_rules:
            self._with_pod_rules[key] = None
        if not self._flush_due:
            self._flush_due = True
            self._context.timers.after(FLUSH_SECONDS, self._flush)

    def retry_all(self) -> None:
        for key in list(self._refused):
            self._retry(key)

    def _retry(self, key: str) -> None:
        self._with_pod_rules.pop(key, None)
        self._activate(self._refused.pop(key))

    def _activate(self, entry: _Entry) -> None:
        if not self._active:
            self._context.timers.after(REACTION_SECONDS, self._work)
        self._active[entry.key] = entry

    def _flush(self) -> None:
        now = self._now()
        for key in [key for key, entry in self._refused.items() if now - entry.since > FLUSH_SECONDS - 1]:
            self._retry(key)
        self._flush_due = bool(self._refused)
        if self._refused:
            self._context.timers.after(next(iter(self._refused.values())).since + FLUSH_SECONDS - now, self._flush)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if (pod := new or old) is None or not affects_scheduling(old, new):
            return
        key = pod.key
        entry = self._active.pop(key, None) or self._refused.pop(key, None)
        self._with_pod_rules.pop(key, None)
        if new and self._is_ours(new):
            self._activate(entry or _Entry(key, new.spec.priority, self._now()))
        elif (new is None or new.finished) and (pod.spec.node_name or pod.status.nominated_node_name):
            self.retry_all()
        elif pod.spec.node_name:
            for waiting in list(self._with_pod_rules):
                self._retry(waiting)

    def _is_ours(self, pod: Pod) -> bool:
        spec = pod.spec
        waits = not (spec.node_name or spec.scheduling_gates or pod.deleting or pod.finished)
        served = self.serves_other_schedulers or spec.scheduler_name == DEFAULT_SCHEDULER
        return waits and served and pod.metadata.uid not in self.held

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if old is None or new is None or _scheduling_fields(old) != _scheduling_fields(new):
            self.retry_all()

    def _now(self) -> float:
        return self._context.server.clock.now().timestamp()


def _scheduling_fields(node: Node) -> tuple[object, ...]:
    return node.metadata.labels, node.spec.taints, node.spec.unschedulable, node.status.allocatable
