"""Exhaustive search for small drains, one pod at a time and by the scheduling rules themselves.

What the exhaustive search can know without trying.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.core.taints import FENCE_TAINT, tolerated
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, Spread
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.proof.problem import repelling
from nodesmith.planning.rules.drain import is_critical, tier, tolerates_disruption
from nodesmith.scheduling.rules import (
    copies_with_room,
    fixed_refusal,
    inter_pod_refusal,
    neighbour_refusal,
    port_refusal,
    resource_refusal,
)

MOST_PODS_TO_ORDER = 8
MOST_PODS_TO_STEER = 12
MOST_FENCES = 16
STEPS = 20_000

Landings = frozenset[tuple[int, NodeState]]
Position = tuple[tuple[int, str], ...]


class Eviction(NamedTuple):
    pod: PodState
    source: NodeState


class FencedEviction(NamedTuple):
    eviction: Eviction
    fences: tuple[NodeState, ...]
    """The nodes on which the pod would leave too little room for the rest."""


class _OutOfSteps(Exception):
    pass


def eviction_order(eviction: Eviction) -> tuple[tuple[bool, ...], int, int, str]:
    """Tier by tier, as in any drain, and within one the largest first."""
    pod, requests = eviction.pod.pod, eviction.pod.cls.requests
    return tier(pod), -requests.get(CPU, 0), -requests.get(MEMORY, 0), pod.key


class OrderSearch:
    """Make it while the trips' pods are lifted. `nodes` are all that they might go to."""

    def __init__(
        self,
        cluster: Cluster,
        evictions: Sequence[Eviction],
        nodes: Sequence[NodeState],
        dependable: Collection[NodeState],
        *,
        lets_preempt: bool = False,
    ) -> None:
        """With `lets_preempt`, a place counts although a pod might preempt elsewhere rather than wait for it."""
        self._lets_preempt = lets_preempt
        self._cluster, self._dependable = cluster, dependable
        self._evictions = sorted(evictions, key=eviction_order)
        classes = dict.fromkeys(eviction.pod.cls for eviction in evictions)
        self._nodes = {cls: open_nodes(cluster, cls, nodes) for cls in classes}
        self._circles = circles(classes)
        # Trips share a number if no rule can tell them apart. Volumes may be shared, so those are compared whole.
        looks = [(pod.cls, source, pod.volumes.attachments, tier(pod.pod)) for pod, source in self._evictions]
        self._likeness = [looks.index(look) for look in looks]
        self._loose = {cls: self._loosened(cls) for cls in self._nodes}
        # A pod that comes straight back lands when its source goes, so it has an order only as the very last.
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
        with self._playing():
            for groups in permutations(by_class.values()):
                self._spend(1)
                order = [eviction for group in groups for eviction in group]
                if not _is_tiered(order) or (lost and order[: len(lost)] == lost):
                    continue
                if not (lost := order[: self._stranded_after(order, 0, (), set())]):
                    return order
        return None

    def route(self) -> list[FencedEviction] | None:
        """An order that works if the scheduler heeds each leg's fences. The later legs assume a likely choice."""
        if len(self._evictions) <= MOST_PODS_TO_STEER and self._can_be_ordered:
            with self._playing():
                return self._steer(frozenset())
        return None

    def placements(self) -> list[tuple[Eviction, NodeState]] | None:
        """Some way to place every pod, given a scheduler that did as it was told."""
        if len(self._evictions) <= MOST_PODS_TO_STEER:
            with self._playing():
                found = self._finish(frozenset())
                return (
                    None
                    if found is None
                    else [(self._evictions[i], node) for i, node in sorted(found, key=lambda x: x[0])]
                )
        return None

    def _loosened(self, cls: PodClass) -> Constraints:
        """The rules that are sure to keep the pod off a node.

        Not affinity, since an evicted pod is company for as long as it is terminating. Nor a spread over a node that
        may be missing by then, or not there yet, since its minimum could be higher than it looks.
        """
        sources, domains = {eviction.source for eviction in self._evictions}, self._cluster.topology.domains

        def is_steady(spread: Spread) -> bool:
            nodes = domains[spread.query.scope].nodes if spread.query.scope else ()
            return not any(node.shape.starting or (node.shape.leaving and node not in sources) for node in nodes)

        required = cls.needs.required
        return replace(required, affinity=(), spreads=tuple(filter(is_steady, required.spreads)))

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """Puts the pods back on their sources. Running out of steps ends the block, as a failure."""
        self._steps = 0
        with self._cluster.trial(), suppress(_OutOfSteps):
            for pod, source in self._evictions:
                self._cluster.put(pod, source)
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
            possible = [node for node in roomy if not inter_pod_refusal(cluster, pod, self._loose[pod.cls], node)]
            yield possible, [node for node in possible if self._is_sure(eviction, node)]

    def _is_sure(self, eviction: Eviction, node: NodeState) -> bool:
        pod, labels = eviction.pod, node.shape.labels
        required = pod.cls.needs.required
        if node not in self._dependable or (
            (required.spreads or required.affinity) and inter_pod_refusal(self._cluster, pod, required, node, {})
        ):
            return False
        # A pod that can preempt does not wait for a terminating one to leave a domain.
        return (
            self._lets_preempt
            or not self._cluster.pods.may_preempt(pod.pod)
            or not any(
                labels.get(query.key) == other.source.shape.labels.get(query.key)
                for other in self._evictions
                for query in repelling(pod.cls, other.pod.cls)
            )
        )

    @contextmanager
    def _landed(self, eviction: Eviction, node: NodeState) -> Iterator[None]:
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
        eviction = order[depth]
        first_alike = next(
            i
            for i, other in enumerate(order)
            if other.pod.cls is eviction.pod.cls and other.pod.volumes == eviction.pod.volumes
        )
        with self._evicted(eviction) as (possible, sure):
            if not sure:
                return depth + 1
            for node in possible if depth + 1 < len(order) else ():
                with self._landed(eviction, node):
                    if lost := self._stranded_after(order, depth + 1, (*taken, (first_alike, node.name)), seen):
                        return lost
        return 0

    def _position(self, landed: Landings) -> Position:
        return tuple(sorted((self._likeness[i], node.name) for i, node in landed))

    def _next_trips(self, landed: Landings, *, steering: bool = False) -> list[int]:
        """The trips worth trying next. Order matters only within a circle, or if some pod ignores fences."""
        done = {i for i, _ in landed}
        left = {i: eviction.pod for i, eviction in enumerate(self._evictions) if i not in done}
        if lacks_room((pod.cls for pod in left.values()), self._nodes):
            return []
        turn = tier(left[min(left)].pod)
        left = {i: pod for i, pod in left.items() if tier(pod.pod) == turn}
        if not steering or all(_heeds_fences(pod, self._nodes[pod.cls]) for pod in left.values()):
            circle = self._circles[left[min(left)].cls]
            left = {i: pod for i, pod in left.items() if pod.cls in circle or i == min(left)}
        return sorted({self._likeness[i]: i for i in reversed(left)}.values())

    def _finish(self, landed: Landings) -> Landings | None:
        if len(landed) == len(self._evictions):
            return landed
        if (position := self._position(landed)) not in self._dead_ends:
            for i in self._next_trips(landed):
                with self._evicted(self._evictions[i]) as (_, sure):
                    for node in sure:
                        with self._landed(self._evictions[i], node):
                            if (found := self._finish(landed | {(i, node)})) is not None:
                                return found
            self._dead_ends.add(position)
        return None

    def _steer(self, landed: Landings) -> list[FencedEviction] | None:
        if len(landed) == len(self._evictions):
            return []
        for i in self._next_trips(landed, steering=True):
            eviction = self._evictions[i]
            with self._evicted(eviction) as (possible, sure):
                harmful = [node for node in possible if not self._leaves_room(i, node, landed)]
                target = next((node for node in sure if node not in harmful), None)
                if target is None or len(harmful) > MOST_FENCES or not _heeds_fences(eviction.pod, harmful):
                    continue
                with self._landed(eviction, target):
                    if (rest := self._steer(landed | {(i, target)})) is not None:
                        return [FencedEviction(eviction, tuple(harmful)), *rest]
        return None

    def _leaves_room(self, i: int, node: NodeState, landed: Landings) -> bool:
        after = landed | {(i, node)}
        if (position := self._position(after)) not in self._steerable and len(after) < len(self._evictions):
            with self._landed(self._evictions[i], node):
                leaders = self._next_trips(after, steering=True)
                self._steerable[position] = any(self._can_lead(j, after) for j in leaders)
        return self._steerable.get(position, True)

    def _can_lead(self, i: int, landed: Landings) -> bool:
        """Whether the rest can be steered if this pod goes next. One that ignores fences may take any node."""
        with self._evicted(self._evictions[i]) as (possible, sure):
            if _heeds_fences(self._evictions[i].pod, possible):
                return any(self._leaves_room(i, node, landed) for node in sure)
            return bool(sure) and all(self._leaves_room(i, node, landed) for node in possible)


def _is_tiered(order: Sequence[Eviction]) -> bool:
    tiers = [tier(eviction.pod.pod) for eviction in order]
    return tiers == sorted(tiers)


def _heeds_fences(pod: PodState, nodes: Sequence[NodeState]) -> bool:
    """A fence is one score among several. It is no use against a pod's own wishes, or another scheduler."""
    if not nodes:
        return True
    needs = pod.cls.needs
    drawn = any(
        wish.affinity or any(node_filter.passes(node.shape.labels) for node_filter in wish.filters for node in nodes)
        for wish in needs.preferences
    )
    own_scheduler = pod.pod.spec.scheduler_name != "default-scheduler"
    return not (drawn or own_scheduler or tolerated(FENCE_TAINT, needs.tolerations))


def open_nodes(cluster: Cluster, cls: PodClass, nodes: Iterable[NodeState]) -> list[NodeState]:
    """Leaves out those whose refusal no other pod's arrival could lift."""
    needs = cls.needs
    apart = Constraints(anti_affinity=needs.required.anti_affinity)
    return [
        node
        for node in nodes
        if not (
            resource_refusal(needs, node)
            or fixed_refusal(needs, needs.required, node.shape)
            or port_refusal(needs, node)
            or neighbour_refusal(cluster.topology, cls, apart, node.shape.labels, per_host=True)
        )
    ]


def lacks_room(classes: Iterable[PodClass], nodes: Mapping[PodClass, Sequence[NodeState]]) -> bool:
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


def circles(classes: Collection[PodClass]) -> dict[PodClass, frozenset[PodClass]]:
    """For each class, those whose order can bear on it. Pods that only compete for hosts fit in any order."""
    circle = dict.fromkeys(classes, frozenset[PodClass]())
    for cls in classes:
        required = cls.needs.required
        timely = [
            *replace(required, anti_affinity=()).queries(),
            *(q for q in required.anti_affinity if not q.per_host),
        ]
        for other in classes:
            if any(query in other.counted_by for query in timely):
                joined = circle[cls] | circle[other] | {cls, other}
                circle |= dict.fromkeys(joined, joined)
    return circle
