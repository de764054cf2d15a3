"""Exhaustive search for small drains, one pod at a time and by the scheduling rules themselves."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import permutations
from typing import NamedTuple

from nodesmith.api.quantity import CPU, MEMORY
from nodesmith.api.taints import FENCE_TAINT, tolerated
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.drain import tolerates_disruption
from nodesmith.planning.proof.board import repelling
from nodesmith.scheduling.node_rules import fixed_refusal, resource_refusal
from nodesmith.scheduling.rules import company_refusal

MOST_PODS_TO_ORDER = 8
MOST_PODS_TO_STEER = 12
MOST_FENCES = 16
STEPS = 20_000

Landings = frozenset[tuple[int, NodeState]]


class Trip(NamedTuple):
    pod: PodState
    source: NodeState


class Leg(NamedTuple):
    trip: Trip
    fences: tuple[NodeState, ...]
    """The nodes on which the pod would leave too little room for the rest."""


class _OutOfSteps(Exception):
    pass


def eviction_order(trip: Trip) -> tuple[bool, int, int, str]:
    """The largest first, and last of all a pod that may come straight back."""
    pod, requests = trip.pod.pod, trip.pod.cls.requests
    return tolerates_disruption(pod), -requests.get(CPU, 0), -requests.get(MEMORY, 0), pod.key


class Game:
    """Make it while the trips' pods are lifted. `nodes` are all that they might go to."""

    def __init__(
        self, cluster: Cluster, trips: Sequence[Trip], nodes: Sequence[NodeState], dependable: Collection[NodeState]
    ) -> None:
        self._cluster, self._dependable = cluster, dependable
        self._trips = sorted(trips, key=eviction_order)
        self._nodes = {
            cls: [node for node in nodes if not fixed_refusal(cls.needs, cls.needs.required, node.shape)]
            for cls in dict.fromkeys(trip.pod.cls for trip in trips)
        }
        self._steps = 0
        self._dead_ends: set[Landings] = set()

    def safe_order(self) -> list[Trip] | None:
        """An order in which no choice of the scheduler's strands a pod."""
        if len(self._trips) > MOST_PODS_TO_ORDER:
            return None
        by_class: dict[PodClass, list[Trip]] = {}
        for trip in self._trips:
            by_class.setdefault(trip.pod.cls, []).append(trip)
        lost: list[Trip] = []
        with self._playing():
            for groups in permutations(by_class.values()):
                self._spend(1)
                order = [trip for group in groups for trip in group]
                if not _tolerant_last(order) or (lost and order[: len(lost)] == lost):
                    continue
                if not (lost := order[: self._stranded_after(order, 0, (), set())]):
                    return order
        return None

    def route(self) -> list[Leg] | None:
        """An order that works if the scheduler heeds each leg's fences. The later legs assume a likely choice."""
        if len(self._trips) <= MOST_PODS_TO_STEER:
            with self._playing():
                return self._steer(frozenset())
        return None

    def landings(self) -> list[tuple[Trip, NodeState]] | None:
        """Some way to place every pod, given a scheduler that did as it was told."""
        if len(self._trips) <= MOST_PODS_TO_STEER:
            with self._playing():
                found = self._finish(frozenset())
                return (
                    None if found is None else [(self._trips[i], node) for i, node in sorted(found, key=lambda x: x[0])]
                )
        return None

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """Puts the pods back on their sources. Running out of steps ends the block, as a failure."""
        self._steps = 0
        with self._cluster.trial(), suppress(_OutOfSteps):
            for pod, source in self._trips:
                self._cluster.put(pod, source)
            yield

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > STEPS:
            raise _OutOfSteps

    @contextmanager
    def _evicted(self, trip: Trip) -> Iterator[tuple[list[NodeState], list[NodeState]]]:
        """Yields the nodes that the pod might go to, and those of them that it can count on."""
        cluster, pod = self._cluster, trip.pod
        needs = pod.cls.needs
        self._spend(len(self._nodes[pod.cls]) + 1)
        with cluster.trial():
            cluster.lift(pod, trip.source)
            roomy = [node for node in self._nodes[pod.cls] if not resource_refusal(needs, node)]
            # The evicted pod is company for as long as it is terminating, which opens nodes that will be closed later.
            loosely = needs.required.without_affinity()
            possible = [node for node in roomy if not company_refusal(cluster, pod, loosely, node)]
            yield possible, [node for node in possible if self._is_sure(trip, node)]

    def _is_sure(self, trip: Trip, node: NodeState) -> bool:
        pod, labels = trip.pod, node.shape.labels
        required = pod.cls.needs.required
        if node not in self._dependable or (
            (required.spreads or required.affinity) and company_refusal(self._cluster, pod, required, node, {})
        ):
            return False
        # A pod that can preempt does not wait for a terminating one to leave a domain.
        return not self._cluster.pods.may_preempt(pod.pod) or not any(
            labels.get(query.key) == other.source.shape.labels.get(query.key)
            for other in self._trips
            for query in repelling(pod.cls, other.pod.cls)
        )

    @contextmanager
    def _landed(self, trip: Trip, node: NodeState) -> Iterator[None]:
        with self._cluster.trial():
            self._cluster.put(trip.pod, node)
            yield

    def _stranded_after(
        self, order: list[Trip], depth: int, taken: tuple[tuple[int, str], ...], seen: set[object]
    ) -> int:
        """How many pods into the order the scheduler can strand one, or 0 if it cannot."""
        if depth == len(order) or (state := tuple(sorted(taken))) in seen:
            return 0
        seen.add(state)
        trip = order[depth]
        first_alike = next(
            i
            for i, other in enumerate(order)
            if other.pod.cls is trip.pod.cls and other.pod.volumes == trip.pod.volumes
        )
        with self._evicted(trip) as (possible, sure):
            if not sure:
                return depth + 1
            for node in possible if depth + 1 < len(order) else ():
                with self._landed(trip, node):
                    if lost := self._stranded_after(order, depth + 1, (*taken, (first_alike, node.name)), seen):
                        return lost
        return 0

    def _next_trips(self, landed: Landings) -> list[int]:
        """The trips worth trying next. Order only matters between pods that mind their neighbours."""
        done = {i for i, _ in landed}
        left = [i for i in range(len(self._trips)) if i not in done]
        left = [i for i in left if not tolerates_disruption(self._trips[i].pod.pod)] or left
        if not any(
            self._trips[i].pod.cls.counted_by or any(self._trips[i].pod.cls.needs.required.queries()) for i in left
        ):
            return left[:1]
        return list({(self._trips[i].pod.cls, self._trips[i].source): i for i in reversed(left)}.values())[::-1]

    def _finish(self, landed: Landings) -> Landings | None:
        if len(landed) == len(self._trips):
            return landed
        if landed not in self._dead_ends:
            for i in self._next_trips(landed):
                with self._evicted(self._trips[i]) as (_, sure):
                    for node in sure:
                        with self._landed(self._trips[i], node):
                            if (found := self._finish(landed | {(i, node)})) is not None:
                                return found
            self._dead_ends.add(landed)
        return None

    def _steer(self, landed: Landings) -> list[Leg] | None:
        if len(landed) == len(self._trips):
            return []
        for i in self._next_trips(landed):
            trip = self._trips[i]
            with self._evicted(trip) as (possible, sure):
                harmful = [node for node in possible if not self._leaves_room(i, node, landed)]
                target = next((node for node in sure if node not in harmful), None)
                if target is None or not _heeds_fences(trip.pod, harmful):
                    continue
                with self._landed(trip, target):
                    if (rest := self._steer(landed | {(i, target)})) is not None:
                        return [Leg(trip, tuple(harmful)), *rest]
        return None

    def _leaves_room(self, i: int, node: NodeState, landed: Landings) -> bool:
        with self._landed(self._trips[i], node):
            return self._finish(landed | {(i, node)}) is not None


def _tolerant_last(order: Sequence[Trip]) -> bool:
    tolerant = [tolerates_disruption(trip.pod.pod) for trip in order]
    return tolerant == sorted(tolerant)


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
    return len(nodes) <= MOST_FENCES and not (drawn or own_scheduler or tolerated(FENCE_TAINT, needs.tolerations))
