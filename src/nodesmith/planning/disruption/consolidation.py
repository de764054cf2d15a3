"""The search for moves that lower the bill."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nodesmith.api import keys
from nodesmith.api.reason import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.admission import OTHER_MOVES, Proposal, accept, prove
from nodesmith.planning.disruption.costs import disruption_cost, hourly_cost, idle_share
from nodesmith.planning.disruption.ledger import Ledger
from nodesmith.planning.disruption.memory import Answers, names_of
from nodesmith.planning.disruption.moves import Move
from nodesmith.planning.disruption.paper import Fitting, Shop
from nodesmith.planning.disruption.quotes import LEAST_SAVING, NOT_YET_JUDGED, Quotes
from nodesmith.planning.disruption.stage import Stage
from nodesmith.planning.disruption.traffic import vacate
from nodesmith.planning.drain import tolerates_disruption
from nodesmith.planning.proof.game import Trip
from nodesmith.planning.proof.waves import Wave

MERGE_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32)
EVERY_PAIR_UP_TO = 8
HEADROOMS = (0.0, 0.1, 0.25)
ATTEMPTS_PER_PLAN = 12
_DEAR = ("NoPlaceForPod", "NotBalanced")


class Consolidation:
    """One search, among nodes that nothing holds."""

    def __init__(self, stage: Stage, shop: Shop, quotes: Quotes, ledger: Ledger, answers: Answers, reason: str) -> None:
        self._stage, self._shop, self._quotes, self._ledger, self._reason = stage, shop, quotes, ledger, reason
        self._cluster = stage.cluster
        self._answers = answers
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that was judged and stays."""

    def search(self, candidates: Sequence[NodeState]) -> list[Move]:
        cluster = self._cluster
        ranked = sorted(
            candidates, key=lambda n: (-hourly_cost(cluster, n) * idle_share(n) / disruption_cost(n), n.name)
        )
        proposals = [found for node in ranked if (found := self._quote([node]))]
        doomed = self._doomed([p.sources[0] for p in proposals if not p.paper.launches])
        if len(doomed) > 1:
            proposals += filter(None, [self._quote(self._ledger.within_budget(doomed, self._reason), doomed)])
        proposals += self._merges(ranked)
        untried = (p for p in _best_first(proposals) if self._is_open(p.sources) and not self._known(p.sources))
        with self._quotes.unmetered():
            started = (self._start(proposal, doomed) for proposal in itertools.islice(untried, ATTEMPTS_PER_PLAN))
            moves = list(filter(None, started))
        self._quotes.cut_short |= next(untried, None) is not None
        for node in ranked:
            self.verdicts.setdefault(node, OTHER_MOVES if moves else NOT_YET_JUDGED)
        return moves

    def _quote(self, sources: Sequence[NodeState], doomed: Sequence[NodeState] = ()) -> Proposal | None:
        if not sources or self._known(sources):
            return None
        others = [node for node in doomed if node not in sources]
        found = self._quotes.quote(self._reason, sources, doomed=others, may_launch=not doomed)
        if isinstance(found, Proposal):
            return found
        if not doomed and found is not NOT_YET_JUDGED:
            self._refuse(sources, found, dear=found.code in _DEAR)
        return None

    def _known(self, sources: Sequence[NodeState]) -> bool:
        why = self._answers.get(names_of(sources))
        if why and len(sources) == 1:
            self.verdicts[sources[0]] = why
        return why is not None

    def _refuse(self, sources: Sequence[NodeState], why: Reason, *, dear: bool) -> None:
        self._answers.keep(names_of(sources), why, dear=dear)
        if len(sources) == 1:
            self.verdicts[sources[0]] = why

    def _doomed(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """Of the nodes that could each be deleted, those that can all be. Settling that first spares pods two moves."""
        cluster, doomed = self._cluster, []
        if len(nodes) < 2:
            return list(nodes)
        guests: dict[NodeState, list[Trip]] = defaultdict(list)
        with cluster.trial():
            destinations = self._quotes.destinations(self._reason, self._quotes.shunned_by(nodes[:1]))
            for node in nodes:
                with cluster.trial() as attempt:
                    for trip in guests[node]:
                        cluster.lift(trip.pod, node)
                    trips = [*guests[node], *vacate(cluster, [node])]
                    fitting = Fitting(self._shop, trips, [other for other in destinations if not other.shape.leaving])
                    if fitting.seat():
                        attempt.keep()
                        doomed.append(node)
                        for host, pods in fitting.seating.guests.items():
                            guests[host] += (Trip(pod, node) for pod in pods)
        return doomed

    def _merges(self, ranked: Sequence[NodeState]) -> Iterator[Proposal]:
        """The most wasteful nodes of the cluster, of each pool and of each zone, in sets of growing size."""
        families: dict[tuple[str, ...], list[NodeState]] = defaultdict(list)
        for node in ranked:
            pool, zone = node.pool_name, node.shape.labels.get(keys.ZONE, "")
            for family in ((), (pool,), ("", zone), (pool, zone)):
                families[family].append(node)
        affordable = (self._ledger.within_budget(family, self._reason) for family in families.values())
        sets = [tuple(family[:size]) for family in affordable for size in MERGE_SIZES if len(family) > 1]
        if len(ranked) <= EVERY_PAIR_UP_TO:
            sets += filter(self._is_open, itertools.combinations(ranked, 2))
        for sources in sorted(dict.fromkeys(sets), key=len):
            if (found := self._quote(sources)) is not None:
                yield found

    def _is_open(self, sources: Sequence[NodeState]) -> bool:
        held = self._stage.seating.guests
        if any(node.shape.leaving or node in held for node in sources):
            return False
        return len(self._ledger.within_budget(sources, self._reason)) == len(sources)

    def _start(self, proposal: Proposal, doomed: Sequence[NodeState]) -> Move | None:
        """Tries the move, then the move with more room, then less of it."""
        why = OTHER_MOVES  # if it cannot even be quoted again, moves accepted meanwhile have taken its room
        for attempt in self._variations(proposal, doomed):
            outcome: list[Wave] | Reason = (
                OTHER_MOVES if self._risks_an_outage(attempt.sources) else prove(self._stage, attempt)
            )
            if not isinstance(outcome, Reason):
                self._ledger.spend(attempt.sources, self._reason)
                return accept(self._stage, attempt, outcome)
            why = outcome
        self._refuse(proposal.sources, why, dear=why is not OTHER_MOVES)
        return None

    def _variations(self, proposal: Proposal, doomed: Sequence[NodeState]) -> Iterator[Proposal]:
        """Each is quoted afresh, since moves accepted meanwhile have taken room."""
        quote, reason, sources = self._quotes.quote, self._reason, self._trimmed(proposal)
        attempts: Iterator[Proposal | Reason]
        if proposal.paper.launches:
            ways = ((holes, headroom) for headroom in HEADROOMS for holes in (True, False))
            attempts = (quote(reason, sources, use_holes=holes, headroom=headroom) for holes, headroom in ways)
        else:
            halves = [sources[: len(sources) >> n] for n in range(len(sources).bit_length())]
            spared = [(part, [node for node in doomed if node not in part]) for part in halves]
            choices = [*spared[:1], *((part, others) for part, others in spared[1:] if others)]
            choices += [(part, []) for part, others in spared if others]
            deletions = (quote(reason, part, doomed=others, may_launch=False) for part, others in choices)
            roomier = (quote(reason, sources, use_holes=False) for _ in range(len(sources) == 1))
            attempts = itertools.chain(deletions, roomier)
        return (attempt for attempt in attempts if isinstance(attempt, Proposal))

    def _trimmed(self, proposal: Proposal) -> list[NodeState]:
        """Leaves out the sources that would only be bought again."""
        best = proposal
        bought = {launch.offering.instance_type for launch in proposal.paper.launches}
        for node in reversed(proposal.sources):
            if len(best.sources) > 1 and node.shape.labels.get(keys.INSTANCE_TYPE) in bought:
                found = self._quotes.quote(self._reason, [other for other in best.sources if other is not node])
                if isinstance(found, Proposal) and found.saving >= best.saving - LEAST_SAVING:
                    best = found
        return list(best.sources)

    def _risks_an_outage(self, sources: Sequence[NodeState]) -> bool:
        """Pods that tolerate the taint may return to their sources, and then go down with them. Never two at once."""
        going = [*sources, *(node for node in self._cluster.nodes.values() if node.shape.leaving)]
        owners = [_tolerant_owners(node) for node in going]
        return any(own & other for i, own in enumerate(owners[: len(sources)]) if own for other in owners[i + 1 :])


def _tolerant_owners(node: NodeState) -> set[str]:
    pods = (state.pod for state in node.workloads)
    return {owner.uid for pod in pods if tolerates_disruption(pod) and (owner := pod.controller)}


def _best_first(proposals: Sequence[Proposal]) -> Iterator[Proposal]:
    """By saving for each eviction. A larger saving that would move the same pods again takes a proposal's turn."""
    offered: set[int] = set()
    by_saving = sorted(proposals, key=lambda p: (-round(p.saving, 9), p.evictions))
    for proposal in sorted(proposals, key=lambda p: -p.saving / max(p.evictions, 1)):
        touched = {*proposal.sources, *proposal.paper.seats}
        greater = (
            p for p in by_saving if p.saving > proposal.saving + LEAST_SAVING and not touched.isdisjoint(p.sources)
        )
        for choice in (*greater, proposal):
            if id(choice) not in offered:
                offered.add(id(choice))
                yield choice
