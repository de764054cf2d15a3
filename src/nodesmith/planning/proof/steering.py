"""Waves that put a large drain's pods just where they were packed: every new node is fenced but those meant.

A fence costs a node 300 points of kube-scheduler's default scores. Room and spreading can win it back less than that.
Other nodes need no fence: a pod that finds room on one takes nothing from those that follow.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from nodesmith.api.core.pods import DEFAULT_SCHEDULER
from nodesmith.api.core.taints import FENCE_TAINT, tolerated
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.proof.search import Eviction, Wave, on_sources
from nodesmith.planning.rules.drain import is_critical, tolerates_disruption
from nodesmith.scheduling.host_limits import most_per_host, one_per_host
from nodesmith.scheduling.rules import copies_with_room, inter_pod_refusal, resource_refusal

OPENINGS_TRIED = 12  # each try applies the rules to every pod of the wave

Places = Mapping[NodeState, Sequence[PodState]]
_Opening = list[tuple[NodeState, PodClass, int]]
"""The places that one wave could fill."""


def can_be_steered(state: PodState) -> bool:
    """Whether fences can direct the pod.

    They cannot if it ignores them, if its preferences could outweigh one, or if it must wait for another pod to stop.
    """
    needs, pod = state.cls.needs, state.pod
    rules = (needs.required, *needs.preferences)
    return not (
        pod.spec.scheduler_name != DEFAULT_SCHEDULER
        or tolerated(FENCE_TAINT, needs.tolerations)
        or tolerates_disruption(pod)
        or any(preference.filters for preference in needs.preferences)
        or any(rule.affinity or not all(query.per_host for query in rule.anti_affinity) for rule in rules)
        or any(tally.repellers and not query.per_host for query, tally in state.cls.counted_by.items())
    )


class FencedWavePlanner:
    """Plans waves whose fences direct each pod to the new node that it was packed on.

    Make it while the pods are off their nodes, and ask it one question. `places` are on the move's own new nodes.
    """

    def __init__(self, cluster: Cluster, evictions: Sequence[Eviction], places: Places) -> None:
        self._cluster, self._evictions = cluster, evictions
        self._quotas = {node: Counter(state.cls for state in pods) for node, pods in places.items() if pods}
        self._evictable: dict[PodClass, dict[Eviction, None]] = defaultdict(dict)

    def route(self) -> list[Wave] | None:
        """Waves that fill every place."""
        if any(count > 1 and _prefers_to_be_alone(cls) for own in self._quotas.values() for cls, count in own.items()):
            return None
        waves = []
        with on_sources(self._cluster, self._evictions):
            for critical in (False, True):
                for eviction in (own for own in self._evictions if is_critical(own.pod.pod) == critical):
                    self._evictable[eviction.pod.cls][eviction] = None
                while self._quotas and any(self._evictable.values()):
                    if (wave := self._fill_most()) is None:
                        return None
                    waves.append(wave)
        return None if self._quotas else waves

    def next_wave(self, evictable: Container[str]) -> Wave | None:
        """The next wave, of the pods with these UIDs."""
        for eviction in (own for own in self._evictions if own.pod.pod.metadata.uid in evictable):
            self._evictable[eviction.pod.cls][eviction] = None
        with on_sources(self._cluster, self._evictions):
            return self._fill_most()

    def _fill_most(self) -> Wave | None:
        """The largest opening that the rules allow in full, or else the largest part of one."""
        best: tuple[int, _Opening] = 0, []
        for tried, opening in enumerate(sorted(self._openings(), key=_size, reverse=True)):
            if best[0] and tried >= OPENINGS_TRIED:
                break
            with self._cluster.trial():
                placed = len(self._fill(opening))
            if placed == _size(opening) > 0:
                best = placed, opening
                break
            best = max(best, (placed, opening), key=lambda found: found[0])
        if not (placements := self._fill(best[1])):
            return None
        meant = set(placements.values())
        fences = tuple(node for node in self._quotas if node not in meant)
        for eviction, node in placements.items():
            del self._evictable[eviction.pod.cls][eviction]
            self._quotas[node] -= Counter([eviction.pod.cls])
            if not self._quotas[node]:
                del self._quotas[node]
        return Wave(tuple(placements), fences)

    def _openings(self) -> Iterator[_Opening]:
        """What a wave could fill: one node, or one class on every node that could not take more than its share."""
        by_class: dict[PodClass, _Opening] = defaultdict(list)
        for node, own in self._quotas.items():
            yield [(node, cls, min(count, len(self._evictable[cls]))) for cls, count in own.items()]
            for cls, count in own.items():
                if count >= _most_on(node, cls) and not _wide_spread_keys(cls):
                    by_class[cls].append((node, cls, count))
        for cls, opening in by_class.items():
            while opening and _size(opening) > len(self._evictable[cls]):
                opening.pop()
            yield opening

    def _fill(self, opening: _Opening) -> dict[Eviction, NodeState]:
        placements: dict[Eviction, NodeState] = {}
        for node, cls, count in opening:
            for _ in range(count):
                moved = (eviction for eviction in self._choices(cls, node, placements) if self._moves(eviction, node))
                if (eviction := next(moved, None)) is None:
                    break
                placements[eviction] = node
        return placements

    def _choices(self, cls: PodClass, node: NodeState, gone: Container[Eviction]) -> Iterator[Eviction]:
        """The pods to try on the node: one from its own domain, which keeps a spread, then one from the fullest."""
        evictions = (eviction for eviction in self._evictable[cls] if eviction not in gone)
        if not (domain_keys := _wide_spread_keys(cls)):
            return iter([eviction] if (eviction := next(evictions, None)) else [])
        by_domain: dict[tuple[str | None, ...], Eviction] = {}
        for other in evictions:
            by_domain.setdefault(tuple(map(other.source.shape.labels.get, domain_keys)), other)
        own = tuple(map(node.shape.labels.get, domain_keys))
        tallies = [tally for query, tally in cls.counted_by.items() if query.key in domain_keys]

        def fullness(eviction: Eviction) -> int:
            return sum(tally.counts.get(eviction.source.shape.labels.get(tally.query.key, ""), 0) for tally in tallies)

        return (by_domain[domain] for domain in sorted(by_domain, key=lambda d: (d != own, -fullness(by_domain[d]))))

    def _moves(self, eviction: Eviction, node: NodeState) -> bool:
        cluster, pod = self._cluster, eviction.pod
        cluster.lift(pod, eviction.source)
        refused = resource_refusal(pod.cls.needs, node) or inter_pod_refusal(cluster, pod, pod.cls.needs.required, node)
        cluster.put(pod, eviction.source if refused else node)
        return not refused


def _size(opening: _Opening) -> int:
    return sum(count for *_, count in opening)


def _wide_spread_keys(cls: PodClass) -> list[str]:
    return [spread.query.key for spread in cls.needs.required.spreads if not spread.query.per_host]


def _prefers_to_be_alone(cls: PodClass) -> bool:
    return any(query in cls.counted_by for preference in cls.needs.preferences for query in preference.anti_affinity)


def _most_on(node: NodeState, cls: PodClass) -> float:
    """How many more such pods the scheduler could put there."""
    if one_per_host(cls, cls.needs.required):
        return 1
    return min(copies_with_room(cls.needs, node), most_per_host(cls, cls.needs.required) - node.classes.get(cls, 0))
