"""Stand-ins for the pods that will replace evicted ones, where a move must plan for more than the old pod needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from nodesmith.api.core.quantity import CPU, MEMORY, Resources
from nodesmith.api.core.selectors import one_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, NodeFilter, PodNeeds, PodQuery
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.cluster.volumes import VOLUME
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.candidates import with_affinity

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
            larger = {
                name: max(old.cls.requests.get(name, 0), size.get(name, 0)) for name in (CPU, MEMORY, *old.cls.requests)
            }
            needs = replace(needs, requests=tuple(sorted(item for item in larger.items() if item[1])))
        if tie:
            needs = replace(needs, required=needs.required + Constraints(filters=(tie,)))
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
        last: dict[tuple[PodQuery, str], list[Eviction]] = {}
        for eviction in evictions if self._partners else ():
            for query in eviction.pod.cls.counted_by:
                if (place := (query, eviction.source.shape.labels.get(query.key, ""))) in self._partners:
                    last.setdefault(place, []).append(eviction)
        for (query, domain), company in last.items():
            if not (any(_is_confined(eviction.pod, query.key) for eviction in company) or self._stays(query, domain)):
                tie = NodeFilter(f"partner {self._partners[query, domain].pod.key}", ((one_of(query.key, domain),),))
                yield min(company, key=lambda eviction: eviction.pod.pod.key), tie

    def _stays(self, query: PodQuery, domain: str) -> bool:
        """Whether a matching pod is really bound in the domain, and is staying."""
        members = (cls for cls in self._cluster.topology.tallies[query].members if not cls.identity.terminating)
        hosts = ((cls, n) for cls in members for n in cls.nodes if n.shape.labels.get(query.key) == domain)
        return any(state.cls is cls for cls, node in hosts if not node.shape.leaving for state in node.pods.values())

    @cached_property
    def _partners(self) -> dict[tuple[PodQuery, str], PodState]:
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
