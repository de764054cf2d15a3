"""Whether a class of pods is sure of a place, wherever the scheduler puts some other pods first."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from nodesmith.cluster.needs import Constraints, DomainCountQuery, Spread
from nodesmith.cluster.offerings import Floats, Mask
from nodesmith.planning.proof.blocking import has_plenty, stays_open
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.scheduling.host_limits import repelling
from nodesmith.scheduling.rules import neighbour_refusal, spread_floor

MOST_NODES = 400  # bounds the time of one proof, which any subset of the nodes can give


class CountingProof:
    """Proves by counting room, without a search, that the pods of a drain problem will find a place."""

    def __init__(self, problem: DrainProblem) -> None:
        self.problem = problem
        self._cases: dict[int, _ClassProof] = {}

    def is_safe(self, k: int, arrivals: Floats) -> bool:
        """Whether class k is sure of a place. `arrivals` counts its pods, and any placed before its last one."""
        if k not in self._cases:
            self._cases[k] = _ClassProof(self.problem, k)
        others = arrivals.copy()
        others[k] -= 1
        return self._cases[k].is_safe(others)

    def all_safe(self, classes: Floats, arrivals: Floats) -> bool:
        return all(self.is_safe(k, arrivals) for k in np.flatnonzero(classes).tolist())


@dataclass(frozen=True)
class _SharedSpread:
    """A spread over wide domains, and how many other moving pods it counts."""

    spread: Spread
    rivals: int
    always_allowed: Mask


class _ClassProof:
    """One class's guaranteed room, narrowed by the rules about zones and other wide domains.

    Those rules count the pods of later waves too: until it is evicted, a pod still counts where it is.
    """

    def __init__(self, problem: DrainProblem, k: int) -> None:
        self._problem, self._k, self._room = problem, k, problem.guaranteed_room(k)
        self._cls = cls = problem.classes[k].cls
        self._topology = problem.cluster.topology
        self._others = problem.totals.copy()
        self._others[k] -= 1
        self._sure = np.ones(len(self._room.nodes), dtype=np.bool_)
        for group in cls.needs.required.affinity:
            self._sure &= self._meeting_affinity(group)
        self._repelled_key, self._repellers = self._find_repellers()
        self._spreads = [self._share(spread) for spread in cls.needs.required.spreads if not spread.query.per_host]

    def is_safe(self, others: Floats) -> bool:
        sure = self._all_spreads_but(None)
        if self._repelled_key:
            return self._outnumbers_repellers(sure, others)
        return self._open(sure, others) or any(
            self._follows_spread(shared, self._all_spreads_but(shared), others)
            for shared in self._spreads
            if shared.rivals
        )

    def _open(self, nodes: Mask, others: Floats) -> bool:
        room = self._room
        slack, own_use, places = room.slack[nodes], room.use[self._k], room.nodes[nodes]
        if has_plenty(slack, room.use, own_use, others):
            return True
        if len(slack) > MOST_NODES:
            roomiest = np.argsort(-(slack / np.maximum(own_use, 1)).min(axis=1), kind="stable")[:MOST_NODES]
            slack, places = slack[roomiest], places[roomiest]
        return stays_open(slack, room.use, own_use, others, self._problem.capacity[:, places])

    def _in(self, key: str, domains: Collection[str]) -> Mask:
        return self._problem.filter_index.having(key, domains)[self._room.nodes]

    @cached_property
    def _labels(self) -> list[Mapping[str, str]]:
        return [self._problem.nodes[n].shape.labels for n in self._room.nodes]

    def _meeting_affinity(self, group: Sequence[DomainCountQuery]) -> Mask:
        """The nodes where pods that stay meet the affinity, or any node if the pod is the only one that it selects."""
        counts = [self._problem.matching_domains(query) for query in group]
        alone = not any(counts) and not self._problem.counted_by(group[0]) @ self._others
        if alone and group[0].selects(self._cls.identity):
            return np.array([all(query.key in labels for query in group) for labels in self._labels], dtype=np.bool_)
        return np.asarray(np.logical_and.reduce([self._in(q.key, c) for q, c in zip(group, counts, strict=True)]))

    def _find_repellers(self) -> tuple[str, Floats]:
        """The key by which moving pods can close whole domains to this class, and which classes those are."""
        cls, problem = self._cls, self._problem
        counted = (query for query, tally in cls.counted_by.items() if tally.repellers)
        moving = (query for query, _ in problem.repelled_by(cls))
        if all(query.per_host for query in (*counted, *moving)):
            return "", np.zeros(len(problem.classes))
        staying = Constraints(anti_affinity=cls.needs.required.anti_affinity)
        verdicts = (neighbour_refusal(self._topology, cls, staying, labels, per_host=False) for labels in self._labels)
        self._sure &= np.array([why is None for why in verdicts], dtype=np.bool_)
        keys_by_class = [{q.key for q in repelling(cls, own.cls) if not q.per_host} for own in problem.classes]
        if problem.classes[self._k].may_preempt:
            # A domain is closed while an evicted pod terminates in it, and this class would preempt rather than wait.
            for key in set().union(*keys_by_class):
                leaving = (node for node in problem.cluster.nodes.values() if node.shape.leaving)
                self._sure &= ~self._in(key, {node.shape.labels.get(key, "") for node in leaving})
        keys = {key for own, count in zip(keys_by_class, self._others, strict=True) if count for key in own}
        if len(keys) > 1:
            self._sure[:] = False
        return min(keys, default=""), np.array(list(map(bool, keys_by_class)), dtype=np.float64)

    def _outnumbers_repellers(self, sure: Mask, others: Floats) -> bool:
        """Whether more domains are safe by themselves than there are repelling pods, each of which closes one."""
        key, harmless = self._repelled_key, others * (1 - self._repellers)
        domains = {labels[key] for labels in self._labels if key in labels}
        safe = sum(self._open(sure & self._in(key, (domain,)), harmless) for domain in domains)
        return bool(safe > self._repellers @ self._others)

    def _share(self, spread: Spread) -> _SharedSpread:
        query = spread.query
        rivals = int(self._problem.counted_by(query) @ self._others)
        most = spread.max_skew + spread_floor(self._topology, spread) - rivals - query.selects(self._cls.identity)
        counts = self._topology.tallies[query].counts
        allowed = [domain for domain in self._domains_of(query) if counts.get(domain, 0) <= most]
        return _SharedSpread(spread, rivals, self._in(query.key, allowed))

    def _all_spreads_but(self, excepted: _SharedSpread | None) -> Mask:
        masks = [self._sure, *(c.always_allowed for c in self._spreads if c is not excepted)]
        return np.asarray(np.logical_and.reduce(masks))

    def _follows_spread(self, shared: _SharedSpread, sure: Mask, others: Floats) -> bool:
        """Whether the pod can always take the emptiest domain in which it is safe, without breaking the skew."""
        spread, query = shared.spread, shared.spread.query
        counts = {domain: self._topology.tallies[query].counts.get(domain, 0) for domain in self._domains_of(query)}
        good, open_at = list(counts), cache(partial(self._open_at, query, sure, others))
        while good:
            level = _highest_minimum([counts[domain] for domain in good], shared.rivals)
            still_good = [d for d in good if counts[d] > level or open_at(d, level - counts[d])]
            if still_good == good:
                floor = min((count for domain, count in counts.items() if domain not in good), default=level)
                floor = 0 if len(counts) < spread.min_domains else floor
                return level + query.selects(self._cls.identity) - floor <= spread.max_skew
            good = still_good
        return False

    def _open_at(self, query: DomainCountQuery, sure: Mask, others: Floats, domain: str, arrivals: int) -> bool:
        """Whether the domain has room while it is the emptiest, when at most `arrivals` counted pods have come."""
        limited = np.where(self._problem.counted_by(query) > 0, np.minimum(others, arrivals), others)
        return self._open(sure & self._in(query.key, (domain,)), limited)

    def _domains_of(self, query: DomainCountQuery) -> Collection[str]:
        return self._topology.domains[query.scope].sizes[query.key] if query.scope else ()


def _highest_minimum(counts: list[int], extra: int) -> int:
    """The highest that the lowest count can be once `extra` more have been shared out."""
    ascending = sorted(counts)
    return min((sum(ascending[:n]) + extra) // n for n in range(1, len(ascending) + 1))
