"""Whether a kind of pod is sure of a place, wherever the scheduler puts a given crowd of others first."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from nodesmith.cluster.needs import Constraints, PodQuery, Spread
from nodesmith.cluster.offerings import Floats, Mask
from nodesmith.planning.proof.blocking import has_plenty, stays_open
from nodesmith.planning.proof.problem import DrainProblem, repelling
from nodesmith.scheduling.rules import neighbour_refusal, spread_floor

MOST_NODES = 400


class CountingProof:
    def __init__(self, problem: DrainProblem) -> None:
        self.problem = problem
        self._cases: dict[int, _Case] = {}

    def is_safe(self, k: int, crowd: Floats) -> bool:
        """`crowd` counts, by kind, every pod that may land no later than the last of kind k, that one included."""
        if k not in self._cases:
            self._cases[k] = _Case(self.problem, k)
        others = crowd.copy()
        others[k] -= 1
        return self._cases[k].is_safe(others)

    def all_safe(self, classes: Floats, crowd: Floats) -> bool:
        return all(self.is_safe(k, crowd) for k in np.flatnonzero(classes).tolist())


@dataclass(frozen=True)
class _Contested:
    """A spread over wide domains, and how many other moving pods it counts."""

    spread: Spread
    rivals: int
    whatever_they_do: Mask


class _Case:
    """One kind's footing, narrowed by the rules about zones and other wide domains.

    Those rules count the pods of later waves too: until it is evicted, a pod still counts where it is.
    """

    def __init__(self, problem: DrainProblem, k: int) -> None:
        self._board, self._k, self._footing = problem, k, problem.footing(k)
        self._cls = cls = problem.classes[k].cls
        self._topology = problem.cluster.topology
        self._others = problem.totals.copy()
        self._others[k] -= 1
        self._sure = np.ones(len(self._footing.nodes), dtype=np.bool_)
        for group in cls.needs.required.affinity:
            self._sure &= self._in_company(group)
        self._repelled_key, self._repellers = self._find_repellers()
        self._spreads = [self._contest(spread) for spread in cls.needs.required.spreads if not spread.query.per_host]

    def is_safe(self, others: Floats) -> bool:
        sure = self._all_spreads_but(None)
        if self._repelled_key:
            return self._outnumbers_repellers(sure, others)
        return self._open(sure, others) or any(
            self._follows_spread(contested, self._all_spreads_but(contested), others)
            for contested in self._spreads
            if contested.rivals
        )

    def _open(self, nodes: Mask, others: Floats) -> bool:
        footing = self._footing
        slack, own_use, places = footing.slack[nodes], footing.use[self._k], footing.nodes[nodes]
        if has_plenty(slack, footing.use, own_use, others):
            return True
        if len(slack) > MOST_NODES:  # any of the nodes will do for a proof
            roomiest = np.argsort(-(slack / np.maximum(own_use, 1)).min(axis=1), kind="stable")[:MOST_NODES]
            slack, places = slack[roomiest], places[roomiest]
        return stays_open(slack, footing.use, own_use, others, self._board.capacity[:, places])

    def _in(self, key: str, domains: Collection[str]) -> Mask:
        return self._board.filter_index.having(key, domains)[self._footing.nodes]

    @cached_property
    def _labels(self) -> list[Mapping[str, str]]:
        return [self._board.nodes[n].shape.labels for n in self._footing.nodes]

    def _in_company(self, group: Sequence[PodQuery]) -> Mask:
        """Only pods that stay put are company to count on, unless the pod is the only one of its group."""
        counts = [self._lasting_company(query) for query in group]
        alone = not any(counts) and not self._board.counted_by(group[0]) @ self._others
        if alone and group[0].selects(self._cls.identity):
            return np.array([all(query.key in labels for query in group) for labels in self._labels], dtype=np.bool_)
        return np.asarray(np.logical_and.reduce([self._in(q.key, c) for q, c in zip(group, counts, strict=True)]))

    def _lasting_company(self, query: PodQuery) -> Collection[str]:
        """The domains with a matching pod that is not terminating."""
        members = (cls for cls in self._topology.tallies[query].members if not cls.identity.terminating)
        return {node.shape.labels[query.key] for cls in members for node in cls.nodes if query.key in node.shape.labels}

    def _find_repellers(self) -> tuple[str, Floats]:
        """The key by which moving pods can close whole domains to this kind, and which kinds those are."""
        cls, problem = self._cls, self._board
        counted = (query for query, tally in cls.counted_by.items() if tally.repellers)
        moving = (query for query, _ in problem.repelled_by(cls))
        if all(query.per_host for query in (*counted, *moving)):
            return "", np.zeros(len(problem.classes))
        staying = Constraints(anti_affinity=cls.needs.required.anti_affinity)
        verdicts = (neighbour_refusal(self._topology, cls, staying, labels, per_host=False) for labels in self._labels)
        self._sure &= np.array([why is None for why in verdicts], dtype=np.bool_)
        keys_by_kind = [{q.key for q in repelling(cls, kind.cls) if not q.per_host} for kind in problem.classes]
        if problem.classes[self._k].may_preempt:
            # A domain is closed while an evicted pod terminates in it, and this kind would preempt rather than wait.
            for key in set().union(*keys_by_kind):
                leaving = (node for node in problem.cluster.nodes.values() if node.shape.leaving)
                self._sure &= ~self._in(key, {node.shape.labels.get(key, "") for node in leaving})
        keys = {key for own, count in zip(keys_by_kind, self._others, strict=True) if count for key in own}
        if len(keys) > 1:
            self._sure[:] = False
        return min(keys, default=""), np.array(list(map(bool, keys_by_kind)), dtype=np.float64)

    def _outnumbers_repellers(self, sure: Mask, others: Floats) -> bool:
        """Each repelling pod closes one domain, so one more domain than that must be safe by itself."""
        key, harmless = self._repelled_key, others * (1 - self._repellers)
        domains = {labels[key] for labels in self._labels if key in labels}
        safe = sum(self._open(sure & self._in(key, (domain,)), harmless) for domain in domains)
        return bool(safe > self._repellers @ self._others)

    def _contest(self, spread: Spread) -> _Contested:
        query = spread.query
        rivals = int(self._board.counted_by(query) @ self._others)
        most = spread.max_skew + spread_floor(self._topology, spread) - rivals - query.selects(self._cls.identity)
        counts = self._topology.tallies[query].counts
        allowed = [domain for domain in self._domains_of(query) if counts.get(domain, 0) <= most]
        return _Contested(spread, rivals, self._in(query.key, allowed))

    def _all_spreads_but(self, spared: _Contested | None) -> Mask:
        masks = [self._sure, *(c.whatever_they_do for c in self._spreads if c is not spared)]
        return np.asarray(np.logical_and.reduce(masks))

    def _follows_spread(self, contested: _Contested, sure: Mask, others: Floats) -> bool:
        """The pod can always take the emptiest of the domains in which it is safe, unless that breaks the skew."""
        spread, query = contested.spread, contested.spread.query
        counts = {domain: self._topology.tallies[query].counts.get(domain, 0) for domain in self._domains_of(query)}
        good, open_at = list(counts), cache(partial(self._open_at, query, sure, others))
        while good:
            level = _water_level([counts[domain] for domain in good], contested.rivals)
            still_good = [d for d in good if counts[d] > level or open_at(d, level - counts[d])]
            if still_good == good:
                floor = min((count for domain, count in counts.items() if domain not in good), default=level)
                floor = 0 if len(counts) < spread.min_domains else floor
                return level + query.selects(self._cls.identity) - floor <= spread.max_skew
            good = still_good
        return False

    def _open_at(self, query: PodQuery, sure: Mask, others: Floats, domain: str, arrivals: int) -> bool:
        """While the domain is the emptiest, no more than `arrivals` counted pods have come to it."""
        limited = np.where(self._board.counted_by(query) > 0, np.minimum(others, arrivals), others)
        return self._open(sure & self._in(query.key, (domain,)), limited)

    def _domains_of(self, query: PodQuery) -> Collection[str]:
        return self._topology.domains[query.scope].sizes[query.key] if query.scope else ()


def _water_level(counts: list[int], extra: int) -> int:
    """The highest that the lowest count can be once `extra` more have been shared out."""
    ascending = sorted(counts)
    return min((sum(ascending[:n]) + extra) // n for n in range(1, len(ascending) + 1))
