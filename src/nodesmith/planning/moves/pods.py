"""The pods that moves have on their way: lifted off their nodes within a trial, with stand-ins for successors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import chain

from msgspec import structs

from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.selectors import one_of
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, DomainCountQuery, NodeFilter, PodNeeds
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.cluster.volumes import VOLUME
from nodesmith.planning.moves.move import Move
from nodesmith.planning.placement.demand import LEAD_TIME, stopping_soon
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.candidates import with_affinity
from nodesmith.planning.rules.eviction import EvictionVerdict

SuccessorSizes = Mapping[str, Resources]
"""By the UID of an owner, what its latest successor requested, if admission has made one larger than the old pod."""


class SuccessorStandIns:
    """Makes stand-ins for successors that need more than the evicted pod does.

    One may be larger, or be tied to the zone of a pod that requires its company and cannot follow.
    """

    def __init__(self, cluster: Cluster, sizes: SuccessorSizes, stand_ins: ExitStack) -> None:
        """Close `stand_ins` after the trial in which this is used."""
        self._cluster, self._sizes, self._stand_ins = cluster, sizes, stand_ins
        self._made: dict[tuple[PodState, PodNeeds], PodState] = {}
        self._tied: dict[PodState, tuple[PodState, NodeFilter]] = {}  # by stand-in, the old pod and its tie

    def of(self, evictions: list[Eviction]) -> list[Eviction]:
        """Returns the evictions with stand-ins where those are needed. Their sources must be vacated."""
        ties = dict(self._ties(evictions))
        if not (ties or self._sizes):
            return evictions
        return [Eviction(self._stand_in(eviction.pod, ties.get(eviction)), eviction.source) for eviction in evictions]

    def astray(
        self, evictions: Sequence[Eviction], nodes: Callable[[], Sequence[NodeState]]
    ) -> Iterator[tuple[PodState, NodeFilter, NodeState]]:
        """The nodes that the scheduler, which knows of no tie, could choose for a tied pod outside its domain."""
        for old, tie in filter(None, (self._tied.get(eviction.pod) for eviction in evictions) if self._tied else ()):
            roomy = FreeCapacityIndex(nodes()).suiting(old.cls, old.cls.needs.required)
            yield from ((old, tie, node) for node in roomy if not tie.passes(node.shape.labels))

    def _stand_in(self, old: PodState, tie: NodeFilter | None) -> PodState:
        needs, size = old.cls.needs, self._sizes.get(owner.uid) if (owner := old.pod.controller) else None
        if size:
            asked = old.cls.requests
            larger = {name: max(asked.get(name, 0), size.get(name, 0)) for name in (CPU, MEMORY, *asked)}
            needs = structs.replace(needs, requests=tuple(sorted(item for item in larger.items() if item[1])))
        if tie:
            needs = structs.replace(needs, required=needs.required + Constraints(filters=(tie,)))
        if needs == old.cls.needs:
            return old
        if (old, needs) not in self._made:
            topology = self._cluster.topology
            made = self._made[old, needs] = PodState(old.pod, topology.acquire(needs, old.cls.identity), old.volumes)
            self._stand_ins.callback(topology.release, made.cls)
            self._tied |= {made: (old, tie)} if tie else {}
        return self._made[old, needs]

    def _ties(self, evictions: Sequence[Eviction]) -> Iterator[tuple[Eviction, NodeFilter]]:
        """Ties one pod to each domain that the last pods which a partner requires would leave."""
        last: dict[tuple[DomainCountQuery, str], list[Eviction]] = {}
        for eviction in evictions if self._partners else ():
            for query in eviction.pod.cls.counted_by:
                if (place := (query, eviction.source.shape.labels.get(query.key, ""))) in self._partners:
                    last.setdefault(place, []).append(eviction)
        for (query, domain), company in last.items():
            if not (any(_is_confined(eviction.pod, query.key) for eviction in company) or self._stays(query, domain)):
                tie = NodeFilter(f"partner {self._partners[query, domain].pod.key}", ((one_of(query.key, domain),),))
                yield min(company, key=lambda eviction: eviction.pod.pod.key), tie

    def _stays(self, query: DomainCountQuery, domain: str) -> bool:
        """Whether a matching pod is really bound in the domain, and is staying."""
        members = (cls for cls in self._cluster.topology.tallies[query].members if not cls.identity.terminating)
        hosts = ((cls, n) for cls in members for n in cls.nodes if n.shape.labels.get(query.key) == domain)
        return any(state.cls is cls for cls, node in hosts if not node.shape.leaving for state in node.pods.values())

    @cached_property
    def _partners(self) -> dict[tuple[DomainCountQuery, str], PodState]:
        """By affinity and domain, a bound pod that has the one and could not leave the other."""
        return {
            (query, node.shape.labels[query.key]): state
            for node in self._cluster.nodes.values()
            for state in with_affinity(node)
            for query in chain(*state.cls.needs.required.affinity)
            if not query.per_host and query.key in node.shape.labels and _is_confined(state, query.key)
        }


def _is_confined(state: PodState, key: str) -> bool:
    """Whether a volume or a selector keeps the pod from some of the key's domains."""
    filters = state.cls.needs.required.filters
    return any(own.source == VOLUME or any(r.key == key for r in chain(*own.terms)) for own in filters)


def vacate(cluster: Cluster, sources: Iterable[NodeState], *, forced: bool = False) -> list[Eviction]:
    """Taints the nodes and lifts their pods. Returns those that will have a successor."""
    evictions = []
    for node in sources:
        taints = node.shape.taints
        tainted = taints if among(DISRUPTED_TAINT, taints) else (*taints, DISRUPTED_TAINT)
        cluster.reshape(node, replace(node.shape, taints=tainted, leaving=True))
        for state in node.workloads:
            serving = state.pod.detached_from and not state.pod.deleting  # it counts until its successor is Ready
            if not (serving or (forced and _stays_until_deadline(cluster, node, state.pod))):
                cluster.lift(state, node)
                if state.pod.controller and not state.pod.deleting:
                    evictions.append(Eviction(state, node))
    return evictions


def lift_moves(
    cluster: Cluster, moves: Sequence[Move], stand_ins: ExitStack, successors: SuccessorStandIns | None = None
) -> list[Move]:
    """Returns the moves with their pods lifted, within a trial and after `gather_demand`.

    Close `stand_ins` after the trial.
    """
    unbound = {state.pod.metadata.uid: state for state in cluster.unbound} if moves else {}
    sources = {name for move in moves for name in move.source_names}
    for state, host in stopping_soon(cluster) if moves else ():
        if host.name in sources:
            cluster.put(state, host)  # or it would be lifted twice
    lifted = []
    for move in moves:
        nodes = (cluster.nodes.get(name) for name in move.source_names)
        to_evict = vacate(cluster, [node for node in nodes if node and not node.shape.leaving], forced=move.forced)
        going = {pod.metadata.uid for pod in move.awaiting_successor}  # expected from just before the eviction
        to_evict = [eviction for eviction in to_evict if eviction.pod.pod.metadata.uid not in going]
        arriving = [s for uid, s in unbound.items() if uid in move.successors and not _nominated(cluster, s)]
        arriving += (stand_ins.enter_context(cluster.pods.successor_of(pod)) for pod in move.awaiting_successor)
        to_evict = successors.of(to_evict) if successors else to_evict
        lifted.append(replace(move, to_evict=to_evict, awaiting_bind=arriving))
    return lifted


def without_successors(demand: Iterable[PodState], moves: Sequence[Move]) -> list[PodState]:
    """The rest of the demand. A move answers for the successors of the pods that it evicted."""
    theirs = {uid for move in moves for uid in move.successors}
    theirs |= {pod.metadata.uid for move in moves for pod in move.awaiting_successor}
    return [state for state in demand if state.pod.metadata.uid not in theirs]


def _stays_until_deadline(cluster: Cluster, node: NodeState, pod: Pod) -> bool:
    """Whether a forced move leaves the pod until the deadline, so that it needs no place before that nears."""
    period = parse_time_limit(node.claim.spec.termination_grace_period) if node.claim else None
    if period is not None and (period - LEAD_TIME).total_seconds() <= pod.spec.termination_grace_period_seconds:
        return False
    return EvictionVerdict(pod, cluster.pdbs_in(pod.metadata.namespace), cluster.now + LEAD_TIME).is_lasting


def _nominated(cluster: Cluster, state: PodState) -> bool:
    return state.pod.status.nominated_node_name in cluster.nodes
