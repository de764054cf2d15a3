"""The pods that are on the move and the nodes that might take them, as arrays.

It is built while all those pods are lifted off their nodes. Where a pod *might* go is overstated, and where it is
*sure* to be accepted is understated, so a proof made from the two holds for the real scheduler.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import PODS
from nodesmith.api.core.taints import FENCE_TAINT, tolerated
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import DomainCountQuery, PodNeeds
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.placement.free_capacity import free_room
from nodesmith.scheduling.filter_index import NodeFilterIndex
from nodesmith.scheduling.host_limits import conflict_on_host, one_per_host
from nodesmith.scheduling.rules import port_refusal


class MovingPodClass(NamedTuple):
    """Pods of one move that a drain proof cannot tell apart."""

    move_id: str
    """The move that such pods belong to."""
    cls: PodClass
    drivers: tuple[str, ...]
    """One entry for each volume to attach."""
    may_preempt: bool


@dataclass(frozen=True)
class GuaranteedRoom:
    """The nodes that one class is sure of before any other moving pod is placed, and how those can change that."""

    nodes: Ints
    slack: Floats
    use: Floats


class DrainProblem:
    """The input of a drain proof: the classes of pods that are moving, and the nodes that might take them."""

    def __init__(
        self,
        cluster: Cluster,
        moves: Mapping[str, Sequence[PodState]],
        dependable: Callable[[str, NodeState], bool],
        reserved: Mapping[NodeState, str] | None = None,
        nodes: Sequence[NodeState] | None = None,
    ) -> None:
        """`dependable` says whether a move may count on a node. `reserved` nodes are fenced off for one move.

        `nodes` are all that the pods might accept, if that is known.
        """
        self.cluster, self._dependable, self._reserved = cluster, dependable, reserved or {}
        self._classes: dict[tuple[str, PodState], MovingPodClass] = {}
        totals = Counter(self._class_of(move_id, pod) for move_id, pods in moves.items() for pod in pods)
        self.classes = list(totals)
        self.totals: Floats = np.array(list(totals.values()), dtype=np.float64)
        self._index = {moving: k for k, moving in enumerate(self.classes)}
        resources = list(dict.fromkeys((PODS, *(r for moving in self.classes for r in moving.cls.requests))))
        need = [[moving.cls.requests.get(r, 0) for r in resources] for moving in self.classes]
        self._need = np.array(need, dtype=np.float64).reshape(-1, len(resources))
        nodes = [node for node in cluster.nodes.values() if not node.shape.leaving] if nodes is None else nodes
        free = free_room(nodes, resources).T
        loose = free + self._briefly_taken(nodes, resources)
        roomy = np.flatnonzero((np.maximum(loose, 0) >= self._need.min(axis=0, initial=np.inf)).all(axis=1))
        self.nodes = [nodes[n] for n in roomy.tolist()]
        self._free, self._loose = np.maximum(free[roomy], 0), np.maximum(loose[roomy], 0)
        self.filter_index = NodeFilterIndex([node.shape for node in self.nodes])
        self._members: dict[DomainCountQuery, Floats] = {}
        self._open: dict[str, Mask] = {}
        self._rooms: dict[int, GuaranteedRoom] = {}

    def index(self, move_id: str, pod: PodState) -> int:
        return self._index[self._class_of(move_id, pod)]

    def count(self, move_id: str, pods: Iterable[PodState]) -> Floats:
        return np.bincount([self.index(move_id, pod) for pod in pods], minlength=len(self.classes)).astype(np.float64)

    def may_count_on(self, move_id: str, node: NodeState) -> bool:
        return self._reserved.get(node, move_id) == move_id and self._dependable(move_id, node)

    def counted_by(self, query: DomainCountQuery) -> Floats:
        if query not in self._members:
            self._members[query] = np.array([query in own.cls.counted_by for own in self.classes], dtype=np.float64)
        return self._members[query]

    def repelled_by(self, cls: PodClass) -> Iterator[tuple[DomainCountQuery, Mask]]:
        """The required anti-affinities between this class and the moving ones, each with those that it concerns."""
        yield from ((query, self.counted_by(query) > 0) for query in cls.needs.required.anti_affinity)
        yield from ((query, self._repellers[query]) for query in cls.counted_by if query in self._repellers)

    @cached_property
    def _repellers(self) -> dict[DomainCountQuery, Mask]:
        holders: dict[DomainCountQuery, Mask] = defaultdict(lambda: np.zeros(len(self.classes), dtype=np.bool_))
        for k, moving in enumerate(self.classes):
            for query in moving.cls.needs.required.anti_affinity:
                holders[query][k] = True
        return dict(holders)

    @cached_property
    def capacity(self) -> Floats:
        """The most pods that the scheduler might put on each node, as [classes, nodes]."""
        capacity = np.zeros((len(self.classes), len(self.nodes)))
        owners = np.array([self._reserved.get(node, "") for node in self.nodes], dtype=np.str_)
        for k, (move_id, cls, *_) in enumerate(self.classes):
            asked = self._need[k] > 0
            capacity[k] = np.floor((self._loose[:, asked] / self._need[k, asked]).min(axis=1)) * self._admits(cls.needs)
            if one_per_host(cls, cls.needs.required):
                np.minimum(capacity[k], 1, out=capacity[k])
            capacity[k] *= self._not_ruled_out(cls)
            if self._reserved and not tolerated(FENCE_TAINT, cls.needs.tolerations):
                capacity[k, (owners != "") & (owners != move_id)] = 0
        return capacity

    def matching_domains(self, query: DomainCountQuery, *, settled_only: bool = False) -> set[str]:
        """The domains with a matching pod that is not terminating. `settled_only` skips nodes that come or go."""
        members = (cls for cls in self.cluster.topology.tallies[query].members if not cls.identity.terminating)
        shapes = (node.shape for cls in members for node in cls.nodes if query.key in node.shape.labels)
        return {shape.labels[query.key] for shape in shapes if not (settled_only and (shape.leaving or shape.starting))}

    def _not_ruled_out(self, cls: PodClass) -> Mask | bool:
        """The nodes that pass the rules about other pods which no moving pod can change."""
        required, tallies = cls.needs.required, self.cluster.topology.tallies
        if not all(tallies[query].counts or self.counted_by(query).any() for query in chain(*required.affinity)):
            return False  # or a pod that can run nowhere would seem to want every new node
        apart = [query for query in required.anti_affinity if not query.per_host]
        closed = [self.filter_index.having(q.key, self.matching_domains(q, settled_only=True)) for q in apart]
        return ~np.logical_or.reduce(closed) if closed else True

    def within_reach_of(self, arrivals: Floats) -> Mask:
        return np.asarray(self.capacity[arrivals > 0].any(axis=0))

    def are_entangled(self, one: Floats, other: Floats) -> bool:
        """Whether either set of pods can change what is open to the other: by taking room, or by being counted."""
        ours, theirs = ([self.classes[k].cls for k in np.flatnonzero(arrivals)] for arrivals in (one, other))
        shared = (self.within_reach_of(one) & self.within_reach_of(other)).any()
        return bool(shared) or count_each_other(ours, theirs)

    def guaranteed_room(self, k: int) -> GuaranteedRoom:
        if k not in self._rooms:
            self._rooms[k] = self._find_room(k)
        return self._rooms[k]

    def _class_of(self, move_id: str, pod: PodState) -> MovingPodClass:
        if (moving := self._classes.get((move_id, pod))) is None:
            drivers = tuple(sorted(attachment.driver for attachment in pod.volumes.attachments))
            may_preempt = self.cluster.pods.may_preempt(pod.pod)
            moving = self._classes[move_id, pod] = MovingPodClass(move_id, pod.cls, drivers, may_preempt)
        return moving

    def _find_room(self, k: int) -> GuaranteedRoom:
        move_id, cls, *_ = self.classes[k]
        asked = self._need[k] > 0
        roomy = (self._free >= self._need[k]).all(axis=1) & self._admits(cls.needs) & self._open_to(move_id)
        sure = np.flatnonzero(roomy & self._hosts_allowing(cls)).tolist()
        if cls.needs.ports:
            sure = [n for n in sure if not port_refusal(cls.needs, self.nodes[n])]
        slack, use = [(self._free[sure] - self._need[k])[:, asked]], [self._need[:, asked]]
        for slack_of, column in self._host_dimensions(k):
            slack.append(np.array([slack_of(self.nodes[n]) for n in sure], dtype=np.float64)[:, None])
            use.append(column[:, None])
        slacks = np.hstack(slack)
        accepting = (slacks >= 0).all(axis=1)
        return GuaranteedRoom(np.array(sure, dtype=np.int64)[accepting], slacks[accepting], np.hstack(use))

    def _open_to(self, move_id: str) -> Mask:
        if move_id not in self._open:
            self._open[move_id] = np.array([self.may_count_on(move_id, node) for node in self.nodes], dtype=np.bool_)
        return self._open[move_id]

    def _hosts_allowing(self, cls: PodClass) -> Mask:
        """The nodes whose present pods allow this class. How many a spread allows is a dimension of its own."""
        required, tallies = cls.needs.required, self.cluster.topology.tallies
        occupied = [tallies[query].counts for query in required.anti_affinity if query.per_host]
        occupied += (t.repellers for q, t in cls.counted_by.items() if q.per_host and q.selects(cls.identity))
        nameless = [None] if any(spread.query.per_host for spread in required.spreads) else []
        if not (any(occupied) or nameless):
            return np.ones(len(self.nodes), dtype=np.bool_)
        return ~self.filter_index.having(keys.HOSTNAME, chain(nameless, *occupied))

    def _host_dimensions(self, k: int) -> Iterator[tuple[Callable[[NodeState], float], Floats]]:
        """The rules about single hosts, each as a node's slack and what one pod of each class uses of it."""
        _, cls, drivers, _ = self.classes[k]
        clashes = [classes for query, classes in self.repelled_by(cls) if query.per_host]
        if cls.needs.ports:
            clashes.append(np.array([conflict_on_host(cls, other.cls) for other in self.classes]))
        if any(classes.any() for classes in clashes):
            yield (lambda node: 0), np.logical_or.reduce(clashes).astype(np.float64)
        for spread in cls.needs.required.spreads:
            if spread.query.per_host:
                allowed = spread.max_skew - spread.query.selects(cls.identity)
                yield self._spread_slack(spread.query, allowed), self.counted_by(spread.query)
        for driver, volumes in Counter(drivers).items():
            column = np.array([other.drivers.count(driver) for other in self.classes], dtype=np.float64)
            yield _attach_slack(driver, volumes), column

    def _spread_slack(self, query: DomainCountQuery, allowed: int) -> Callable[[NodeState], float]:
        counts = self.cluster.topology.tallies[query].counts
        return lambda node: allowed - counts.get(node.shape.labels[query.key], 0)

    def _admits(self, needs: PodNeeds) -> Mask:
        return self.filter_index.admitting(needs, needs.required)

    def _briefly_taken(self, nodes: Sequence[NodeState], resources: Sequence[str]) -> Floats:
        """Room that the model counts as taken, and that the scheduler may yet find free."""
        stopping: dict[str, list[PodClass]] = {}
        for state in self.cluster.pods.terminating.values():
            stopping.setdefault(state.pod.spec.node_name, []).append(state.cls)
        room = np.zeros((len(nodes), len(resources)))
        for n, node in enumerate(nodes):
            for cls in (*node.awaited_daemons, *stopping.get(node.name, ())):
                room[n] += [cls.requests.get(resource, 0) for resource in resources]
        return room


def count_each_other(ones: Collection[PodClass], others: Collection[PodClass]) -> bool:
    """Whether a required rule of any class on one side counts the pods of any on the other."""
    for holders, targets in ((ones, others), (others, ones)):
        asked = {query for cls in holders for query in cls.needs.required.queries()}
        if any(not asked.isdisjoint(cls.counted_by) for cls in targets):
            return True
    return False


def _attach_slack(driver: str, volumes: int) -> Callable[[NodeState], float]:
    def slack(node: NodeState) -> float:
        attached = sum(attachment.driver == driver for attachment in node.attachments)
        return node.shape.attach_limits.get(driver, 2**31) - attached - volumes

    return slack
