"""Exhaustive search for small drains, one pod at a time and by the scheduling rules themselves."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.api.core.pods import DEFAULT_SCHEDULER
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.core.taints import FENCE_TAINT, tolerated
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, Spread
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.rules.drain import is_critical, tier, tolerates_disruption
from nodesmith.scheduling.host_limits import repelling
from nodesmith.scheduling.rules import (
    copies_with_room,
    fixed_refusal,
    inter_pod_refusal,
    neighbour_refusal,
    port_refusal,
    resource_refusal,
)

# The search is exponential in the pods. It counts steps, not seconds, so that a plan is the same on every machine.
MOST_PODS_TO_ORDER = 8  # every choice of the scheduler's is tried against every order of their classes
MOST_PODS_TO_STEER = 12  # fences are searched for where there is no safe order
MOST_FENCES = 16  # each is a write to a Node, for one pod
STEPS = 20_000

Placed = frozenset[tuple[int, NodeState]]
Position = tuple[tuple[int, str], ...]


class Eviction(NamedTuple):
    """A pod that a move is to evict, and the node that it leaves."""

    pod: PodState
    source: NodeState


class Wave(NamedTuple):
    """Pods that are evicted together, and the nodes that are fenced until their successors are bound."""

    evictions: tuple[Eviction, ...]
    fences: tuple[NodeState, ...] = ()
    """With any, here or in a later wave, the drain is likely rather than proved."""


class _OutOfSteps(Exception):
    """The search has used all its steps."""


@contextmanager
def on_sources(cluster: Cluster, evictions: Iterable[Eviction]) -> Iterator[None]:
    """Starts a trial in which the pods are back on the nodes that they are to leave."""
    with cluster.trial():
        for pod, source in evictions:
            cluster.put(pod, source)
        yield


def eviction_order(eviction: Eviction) -> tuple[tuple[bool, ...], int, int, str]:
    """A key that sorts tier by tier, as in any drain, and within a tier the largest first."""
    pod, requests = eviction.pod.pod, eviction.pod.cls.requests
    return tier(pod), -requests.get(CPU, 0), -requests.get(MEMORY, 0), pod.key


class OrderSearch:
    """A search for an order in which a few pods can be evicted. Make it while those pods are off their nodes."""

    def __init__(
        self,
        cluster: Cluster,
        evictions: Sequence[Eviction],
        nodes: Sequence[NodeState],
        dependable: Collection[NodeState],
        *,
        lets_preempt: bool = False,
    ) -> None:
        """`nodes` are all that the pods might go to.

        With `lets_preempt`, a place counts although a pod might preempt elsewhere rather than wait for it.
        """
        self._lets_preempt = lets_preempt
        self._cluster, self._dependable = cluster, dependable
        self._evictions = sorted(evictions, key=eviction_order)
        classes = dict.fromkeys(eviction.pod.cls for eviction in evictions)
        self._nodes = {cls: [node for node in nodes if _may_ever_take(cluster, cls, node)] for cls in classes}
        self._dependent = _order_dependent(classes)
        # Evictions share a number if no rule can tell them apart. Volumes may be shared, so those are compared whole.
        traits = [(pod.cls, source, pod.volumes.attachments, tier(pod.pod)) for pod, source in self._evictions]
        self._likeness = [traits.index(own) for own in traits]
        self._relaxed = {cls: self._certain_rules(cls) for cls in self._nodes}
        # A pod that comes straight back is placed when its source goes, so it has an order only as the very last.
        self._can_be_ordered = not any(tolerates_disruption(eviction.pod.pod) for eviction in self._evictions[:-1])
        self._steps = 0
        self._dead_ends: set[Position] = set()
        self._steerable: dict[Position, bool] = {}

    def safe_order(self) -> list[Eviction] | None:
        """An order in which no choice of the scheduler's strands a pod."""
        if len(self._evictions) > MOST_PODS_TO_ORDER or not self._can_be_ordered:
            return None
        by_class: dict[tuple[PodClass, bool], list[Eviction]] = {}
        for eviction in self._evictions:
            by_class.setdefault((eviction.pod.cls, is_critical(eviction.pod.pod)), []).append(eviction)
        lost: list[Eviction] = []
        with self._searching():
            for groups in permutations(by_class.values()):
                self._spend(1)
                order = [eviction for group in groups for eviction in group]
                if not _is_tiered(order) or (lost and order[: len(lost)] == lost):
                    continue
                if not (lost := order[: self._stranded_after(order, 0, (), set())]):
                    return order
        return None

    def route(self) -> list[Wave] | None:
        """Waves of one pod that work if the scheduler heeds their fences. The later ones assume a likely choice."""
        if len(self._evictions) <= MOST_PODS_TO_STEER and self._can_be_ordered:
            with self._searching():
                return self._steer(frozenset())
        return None

    def placements(self) -> list[tuple[Eviction, NodeState]] | None:
        """Some way to place every pod, given a scheduler that did as it was told."""
        if len(self._evictions) <= MOST_PODS_TO_STEER:
            with self._searching():
                if (found := self._finish(frozenset())) is not None:
                    return [(self._evictions[i], node) for i, node in sorted(found, key=lambda pair: pair[0])]
        return None

    def _certain_rules(self, cls: PodClass) -> Constraints:
        """The rules that are sure to keep the pod off a node.

        Not affinity, since an evicted pod satisfies one for as long as it is terminating. Nor a spread over a node
        that may be missing by then, or not there yet, since its minimum could be higher than it looks.
        """
        sources, domains = {eviction.source for eviction in self._evictions}, self._cluster.topology.domains

        def is_steady(spread: Spread) -> bool:
            nodes = domains[spread.query.scope].nodes if spread.query.scope else ()
            return not any(node.shape.starting or (node.shape.leaving and node not in sources) for node in nodes)

        required = cls.needs.required
        return replace(required, affinity=(), spreads=tuple(filter(is_steady, required.spreads)))

    @contextmanager
    def _searching(self) -> Iterator[None]:
        """Puts the pods back on their sources. Running out of steps ends the block, as a failure."""
        self._steps = 0
        with on_sources(self._cluster, self._evictions), suppress(_OutOfSteps):
            yield

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > STEPS:
            raise _OutOfSteps

    @contextmanager
    def _evicted(self, eviction: Eviction) -> Iterator[tuple[list[NodeState], list[NodeState]]]:
        """Yields the nodes that the pod might go to, and those of them that it can count on."""
        cluster, pod = self._cluster, eviction.pod
        needs = pod.cls.needs
        self._spend(len(self._nodes[pod.cls]) + 1)
        with cluster.trial():
            cluster.lift(pod, eviction.source)
            roomy = [node for node in self._nodes[pod.cls] if not resource_refusal(needs, node)]
            possible = [node for node in roomy if not inter_pod_refusal(cluster, pod, self._relaxed[pod.cls], node)]
            yield possible, [node for node in possible if self._is_sure(eviction, node)]

    def _is_sure(self, eviction: Eviction, node: NodeState) -> bool:
        pod, labels = eviction.pod, node.shape.labels
        required = pod.cls.needs.required
        if node not in self._dependable or (
            (required.spreads or required.affinity) and inter_pod_refusal(self._cluster, pod, required, node, {})
        ):
            return False
        # A pod that can preempt does not wait for a terminating one to leave a domain.
        if self._lets_preempt or not self._cluster.pods.may_preempt(pod.pod):
            return True
        repelled = ((q.key, source) for other, source in self._evictions for q in repelling(pod.cls, other.cls))
        return not any(labels.get(key) == source.shape.labels.get(key) for key, source in repelled)

    @contextmanager
    def _placed(self, eviction: Eviction, node: NodeState) -> Iterator[None]:
        with self._cluster.trial():
            self._cluster.put(eviction.pod, node)
            yield

    def _stranded_after(
        self, order: list[Eviction], depth: int, taken: tuple[tuple[int, str], ...], seen: set[object]
    ) -> int:
        """How many pods into the order the scheduler can strand one, or 0 if it cannot."""
        if depth == len(order) or (state := tuple(sorted(taken))) in seen:
            return 0
        seen.add(state)
        eviction, own = order[depth], order[depth].pod
        first_alike = next(i for i, (pod, _) in enumerate(order) if pod.cls is own.cls and pod.volumes == own.volumes)
        with self._evicted(eviction) as (possible, sure):
            if not sure:
                return depth + 1
            for node in possible if depth + 1 < len(order) else ():
                with self._placed(eviction, node):
                    if lost := self._stranded_after(order, depth + 1, (*taken, (first_alike, node.name)), seen):
                        return lost
        return 0

    def _position(self, placed: Placed) -> Position:
        return tuple(sorted((self._likeness[i], node.name) for i, node in placed))

    def _next_evictions(self, placed: Placed, *, steering: bool = False) -> list[int]:
        """The evictions worth trying next. Order matters only between dependent classes, or if a pod ignores fences."""
        done = {i for i, _ in placed}
        left = {i: eviction.pod for i, eviction in enumerate(self._evictions) if i not in done}
        if _lacks_room((pod.cls for pod in left.values()), self._nodes):
            return []
        turn = tier(left[min(left)].pod)
        left = {i: pod for i, pod in left.items() if tier(pod.pod) == turn}
        if not steering or all(_heeds_fences(pod, self._nodes[pod.cls]) for pod in left.values()):
            dependent = self._dependent[left[min(left)].cls]
            left = {i: pod for i, pod in left.items() if pod.cls in dependent or i == min(left)}
        return sorted({self._likeness[i]: i for i in reversed(left)}.values())

    def _finish(self, placed: Placed) -> Placed | None:
        if len(placed) == len(self._evictions):
            return placed
        if (position := self._position(placed)) not in self._dead_ends:
            for i in self._next_evictions(placed):
                with self._evicted(self._evictions[i]) as (_, sure):
                    for node in sure:
                        with self._placed(self._evictions[i], node):
                            if (found := self._finish(placed | {(i, node)})) is not None:
                                return found
            self._dead_ends.add(position)
        return None

    def _steer(self, placed: Placed) -> list[Wave] | None:
        if len(placed) == len(self._evictions):
            return []
        for i in self._next_evictions(placed, steering=True):
            eviction = self._evictions[i]
            with self._evicted(eviction) as (possible, sure):
                harmful = [node for node in possible if not self._leaves_room(i, node, placed)]
                target = next((node for node in sure if node not in harmful), None)
                if target is None or len(harmful) > MOST_FENCES or not _heeds_fences(eviction.pod, harmful):
                    continue
                with self._placed(eviction, target):
                    if (rest := self._steer(placed | {(i, target)})) is not None:
                        return [Wave((eviction,), tuple(harmful)), *rest]
        return None

    def _leaves_room(self, i: int, node: NodeState, placed: Placed) -> bool:
        after = placed | {(i, node)}
        if (position := self._position(after)) not in self._steerable and len(after) < len(self._evictions):
            with self._placed(self._evictions[i], node):
                leaders = self._next_evictions(after, steering=True)
                self._steerable[position] = any(self._can_lead(j, after) for j in leaders)
        return self._steerable.get(position, True)

    def _can_lead(self, i: int, placed: Placed) -> bool:
        """Whether the rest can be steered if this pod goes next. One that ignores fences may take any node."""
        with self._evicted(self._evictions[i]) as (possible, sure):
            if _heeds_fences(self._evictions[i].pod, possible):
                return any(self._leaves_room(i, node, placed) for node in sure)
            return bool(sure) and all(self._leaves_room(i, node, placed) for node in possible)


def _is_tiered(order: Sequence[Eviction]) -> bool:
    tiers = [tier(eviction.pod.pod) for eviction in order]
    return tiers == sorted(tiers)


def _heeds_fences(pod: PodState, nodes: Sequence[NodeState]) -> bool:
    """Whether fences would keep the pod off these nodes. Its own preferences, or another scheduler, defeat one."""
    if not nodes:
        return True
    needs = pod.cls.needs
    filters = (node_filter for preference in needs.preferences for node_filter in preference.filters)
    drawn = any(p.affinity for p in needs.preferences) or any(f.passes(n.shape.labels) for f in filters for n in nodes)
    own_scheduler = pod.pod.spec.scheduler_name != DEFAULT_SCHEDULER
    return not (drawn or own_scheduler or tolerated(FENCE_TAINT, needs.tolerations))


def _may_ever_take(cluster: Cluster, cls: PodClass, node: NodeState) -> bool:
    """Whether the node passes the rules whose refusal no other pod's arrival could lift."""
    needs = cls.needs
    if resource_refusal(needs, node) or fixed_refusal(needs, needs.required, node.shape) or port_refusal(needs, node):
        return False
    apart = Constraints(anti_affinity=needs.required.anti_affinity)
    return not neighbour_refusal(cluster.topology, cls, apart, node.shape.labels, per_host=True)


def _lacks_room(classes: Iterable[PodClass], nodes: Mapping[PodClass, Sequence[NodeState]]) -> bool:
    """Whether one class, or all of them together, need more than is left on the nodes that they can use."""
    counts, usable = Counter(classes), set[NodeState]()
    for cls, count in counts.items():
        copies = {node: room for node in nodes[cls] if (room := copies_with_room(cls.needs, node))}
        if sum(copies.values()) < count:
            return True
        usable.update(copies)
    return any(
        sum(cls.requests.get(resource, 0) * count for cls, count in counts.items())
        > sum(max(node.free(resource), 0) for node in usable)
        for resource in (CPU, MEMORY)
    )


def _order_dependent(classes: Collection[PodClass]) -> dict[PodClass, frozenset[PodClass]]:
    """For each class, those whose order can bear on it. Pods that only compete for hosts fit in any order."""
    dependent = dict.fromkeys(classes, frozenset[PodClass]())
    for cls in classes:
        required, apart = cls.needs.required, cls.needs.required.anti_affinity
        ordered = [*replace(required, anti_affinity=()).queries(), *(q for q in apart if not q.per_host)]
        for other in classes:
            if any(query in other.counted_by for query in ordered):
                joined = dependent[cls] | dependent[other] | {cls, other}
                dependent |= dict.fromkeys(joined, joined)
    return dependent
