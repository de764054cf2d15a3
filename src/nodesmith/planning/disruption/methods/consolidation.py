"""The search for moves that lower the bill."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property, partial

from nodesmith.api import keys
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, OTHER_MOVES, accept, prove
from nodesmith.planning.disruption.effort import SearchCache, cache_key
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.methods.candidates import (
    best_first,
    families,
    most_wasteful_first,
)
from nodesmith.planning.disruption.methods.repack import Repacking
from nodesmith.planning.disruption.objective import LEAST_SAVING
from nodesmith.planning.disruption.placement import LaunchOptionsCache, PlacementSimulation
from nodesmith.planning.moves.move import Move
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.budget_tracker import BudgetTracker
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.records import is_as_repacked
from nodesmith.planning.state import PlanningState

MERGE_SIZES = (2, 3, 4, 6, 10, 16, 32)
EVERY_PAIR_UP_TO = 8
QUICK_TO_JUDGE = 20  # with more nodes than this, the search cuts corners
TOO_MANY_TO_COMPARE = 60  # with more than this, it takes the first good moves that it finds
LEADS_TO_COMPARE = 24
MOST_PODS_IN_BULK = 1500
HEADROOMS = (0.0, 0.1, 0.25)
ATTEMPTS_PER_PLAN = 12
TRIMS = 3
LONGEST_POSTPONEMENT = timedelta(minutes=2)
_DEAR = ("NoPlaceForPod", "NotBalanced", "Repacked", NO_SAFE_ORDER.code)


class Consolidation:
    """One search, among nodes that nothing holds."""

    def __init__(
        self,
        planning: PlanningState,
        shop: LaunchOptionsCache,
        quotes: MoveEvaluator,
        ledger: BudgetTracker,
        memory: SearchCache,
        reason: str,
    ) -> None:
        self._planning, self._shop, self._quotes, self._ledger, self._reason = planning, shop, quotes, ledger, reason
        self._cluster, self._answers, self._congestion = planning.cluster, memory.removals, memory.congestion
        self._memory, self._many = memory, False
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that stays."""

    def search(self, candidates: Sequence[NodeState], repacking: Repacking | None = None) -> list[Move]:
        self._many = len(candidates) > QUICK_TO_JUDGE
        if self._many and self._arrivals_come_first:
            self.verdicts |= dict.fromkeys(candidates, OTHER_MOVES)
            return []
        ranked = most_wasteful_first(self._cluster, candidates)
        if len(ranked) <= TOO_MANY_TO_COMPARE:
            moves = self._compare(ranked, [found for node in ranked if (found := self._lead([node]))], repacking)
        else:
            moves = self._in_bulk(ranked, repacking) or self._compare(ranked, self._first_leads(ranked), None)
        for node in ranked:
            self.verdicts[node] = self._refusal([node]) or (OTHER_MOVES if moves else NOT_YET_JUDGED)
        return moves

    def glance(self, candidates: Sequence[NodeState]) -> None:
        """Judges each node alone, and starts nothing. If one could go, the search counts as cut short."""
        self._many = True
        if self._first_leads(candidates):
            self._quotes.cut_short = True
        self.verdicts |= {node: self._refusal([node]) or NOT_YET_JUDGED for node in candidates}

    def _in_bulk(self, ranked: Sequence[NodeState], repacking: Repacking | None) -> list[Move]:
        """One deletion of as many nodes as the budgets allow, or a repacking, with no quote for each node first."""
        plain = (node for node in ranked if node not in self._planning.buffer_room.placed)
        open_ = [n for n in plain if not (self._refusal([n]) or self._quotes.without_room(self._reason, n))]
        affordable = self._ledger.within_budget(open_, self._reason)
        pods = itertools.accumulate(len(node.workloads) for node in affordable)
        doomed = affordable[: max(1, sum(total <= MOST_PODS_IN_BULK for total in pods))]
        # With many nodes to spare, the budgets may be all that limits it.
        if not (deletion := self._deletion_of(doomed) if len(doomed) < len(open_) else None):
            others = itertools.islice((node for node in open_ if node not in doomed), LEADS_TO_COMPARE)
            doomed = self._doomed([*doomed, *others])
        deletion = deletion or self._deletion_of(doomed)
        if (moves := self._repack(ranked, repacking, [deletion] if deletion else [])) or not deletion:
            return moves
        with self._quotes.unmetered():
            untried = self._is_open(deletion.sources) and not self._refusal(deletion.sources)
            move = self._start(deletion, doomed) if untried else None
        return [move] if move else []

    def _deletion_of(self, doomed: Sequence[NodeState]) -> Move | None:
        """Of as many as the budgets allow."""
        if not (together := self._ledger.within_budget(doomed, self._reason)) or self._refusal(together):
            return None
        found = self._quotes.quote(self._reason, together, doomed=doomed, may_launch=False)
        return found if isinstance(found, Move) else None

    def _first_leads(self, ranked: Sequence[NodeState]) -> list[Move]:
        quotes, leads = self._quotes, list[Move]()
        for node in (node for node in ranked if not self._refusal([node])):
            if why := quotes.screen(self._reason, node):
                self._keep([node], why)
            elif len(leads) >= LEADS_TO_COMPARE or quotes.pods_left <= 0:
                quotes.cut_short = True
            else:
                quotes.pods_left -= len(node.workloads)
                leads += filter(None, [self._lead([node])])
        return leads

    def _compare(self, ranked: Sequence[NodeState], leads: list[Move], repacking: Repacking | None) -> list[Move]:
        """`leads` are for single nodes."""
        deletable = [lead.sources[0] for lead in leads if not lead.bought]
        doomed = self._doomed(deletable)
        pairs = list(self._better_pairs(deletable, doomed))
        for pair in pairs:
            doomed = [*pair.sources, *(node for node in doomed if node.pool_name != pair.sources[0].pool_name)]
        if len(self._ledger.within_budget(doomed, self._reason)) > 1 and (deletion := self._deletion_of(doomed)):
            leads.append(deletion)
        deletions = [lead for lead in leads if not (lead.bought or self._refusal(lead.sources))]
        repacked = self._repack(ranked, repacking, deletions, partial(self._has_no_safe_order, doomed))
        free = (node for node in ranked if not (node.shape.leaving or self._congestion.get(node.pool_name)))
        leads += self._merges([node for node in free if not is_as_repacked(node)])
        queue = itertools.chain((pair for pair in pairs if not _is_outdone(pair, leads)), best_first([*leads, *pairs]))
        untried = (lead for lead in queue if self._is_open(lead.sources) and not self._refusal(lead.sources))
        with self._quotes.unmetered():
            started = (self._start(lead, doomed) for lead in itertools.islice(untried, ATTEMPTS_PER_PLAN))
            moves = [*repacked, *filter(None, started)]
        self._quotes.cut_short |= next(untried, None) is not None
        return moves

    def _repack(
        self,
        ranked: Sequence[NodeState],
        repacking: Repacking | None,
        deletions: Sequence[Move],
        is_futile: Callable[[Move], bool] = lambda lead: False,
    ) -> list[Move]:
        """One at most, since the pods of two could take each other's places."""
        if repacking is None:
            return []
        planning = self._planning
        for pool in dict.fromkeys(node.pool_name for node in ranked):
            proposal = None if self._congestion.get(pool) else repacking.proposal(pool, deletions, is_futile)
            if proposal is None or not self._is_open(proposal.sources) or self._refusal(proposal.sources):
                continue
            outcome = prove(planning, proposal)
            if not isinstance(outcome, Reason):
                cheaper = repacking.cheaper_than(proposal)
                if cheaper and not isinstance(waves := prove(planning, cheaper), Reason):
                    proposal, outcome = cheaper, waves
                self._ledger.spend(proposal.sources, self._reason)
                return [accept(planning, proposal, outcome)]
            if outcome is not OTHER_MOVES:
                self._keep(proposal.sources, outcome)
            elif not planning.pending_pods and all(party.consolidates for party in planning.moves):
                for name in dict.fromkeys(node.pool_name for node in ranked):
                    self._congest(name)  # or smaller moves would keep it waiting, and move its pods first
        return []

    def _has_no_safe_order(self, doomed: Sequence[NodeState], deletion: Move) -> bool:
        quotes = (
            self._quotes.quote(self._reason, deletion.sources, doomed=own, may_launch=False) for own in (doomed, ())
        )
        return all(isinstance(found, Reason) or prove(self._planning, found) is NO_SAFE_ORDER for found in quotes)

    def _congest(self, pool: str) -> None:
        self._congestion.refresh(
            self._planning.moving_pods_key(), self._cluster.now
        )  # with the moves of this very plan
        self._congestion.keep(pool, OTHER_MOVES)

    @cached_property  # or the first island would end the wait, and the second begin it again
    def _arrivals_come_first(self) -> bool:
        """Pods that wait for new nodes are about to rearrange the free room. But there may always be such pods."""
        memory, now = self._memory, self._cluster.now
        arriving = any(
            n.shape.starting and n not in self._planning.replacements for n in self._planning.placer.assumed_pods
        )
        since = memory.postponed_since or now
        memory.postponed_since = since if arriving and now - since < LONGEST_POSTPONEMENT else None
        return memory.postponed_since is not None

    def _lead(self, sources: Sequence[NodeState]) -> Move | None:
        if self._refusal(sources):
            return None
        if isinstance(known := self._answers.get(cache_key(sources)), Move) and known.sources == tuple(sources):
            return known
        answer = self._quotes.quote(self._reason, sources)
        if answer is not NOT_YET_JUDGED:
            self._keep(sources, answer)
        return answer if isinstance(answer, Move) else None

    def _refusal(self, sources: Sequence[NodeState]) -> Reason | None:
        if isinstance(known := self._answers.get(cache_key(sources)), Reason):
            return known
        return next(filter(None, (self._congestion.get(node.pool_name) for node in sources)), None)

    def _keep(self, sources: Sequence[NodeState], answer: Move | Reason) -> None:
        dear = self._many or (isinstance(answer, Reason) and answer.code in _DEAR)
        self._answers.keep(cache_key(sources), answer, dear=dear and answer is not OTHER_MOVES)

    def _doomed(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """Of the nodes that could each be deleted, those that can all be. Settling that first spares pods two moves."""
        cluster, doomed = self._cluster, []
        if len(nodes) < 2:
            return list(nodes)
        guests: dict[NodeState, list[Eviction]] = defaultdict(list)
        with cluster.trial():
            destinations = self._quotes.destinations(self._reason, self._quotes.shunned_by(nodes[:1]))
            free_capacity = FreeCapacityIndex.fullest_first(destinations)
            for node in nodes:
                with cluster.trial() as attempt:
                    for trip in guests[node]:
                        cluster.lift(trip.pod, node)
                    trips = [*guests[node], *self._planning.vacate([node])]
                    fitting = PlacementSimulation(self._shop, trips, rest := free_capacity.without([node.name]))
                    if fitting.place():
                        attempt.keep()
                        free_capacity = rest
                        free_capacity.measure_again(fitting.placer.assumed_pods)
                        doomed.append(node)
                        for host, pods in fitting.placer.assumed_pods.items():
                            guests[host] += (Eviction(pod, node) for pod in pods)
        return doomed

    def _better_pairs(self, deletable: Sequence[NodeState], doomed: Sequence[NodeState]) -> Iterator[Move]:
        """The most wasteful node of a pool may take the room that would have let two others go."""
        for pool in dict.fromkeys(node.pool_name for node in deletable):
            nodes = [node for node in deletable if node.pool_name == pool]
            to_beat = self._price([node for node in doomed if node.pool_name == pool]) + LEAST_SAVING
            pairs = sorted(itertools.combinations(nodes[:EVERY_PAIR_UP_TO], 2), key=self._price, reverse=True)
            dearer = (pair for pair in pairs if self._price(pair) > to_beat and not self._refusal(pair))
            quoted = (self._quotes.quote(self._reason, pair, may_launch=False) for pair in dearer)
            yield from itertools.islice((found for found in quoted if isinstance(found, Move)), 1)

    def _price(self, nodes: Sequence[NodeState]) -> float:
        return sum(hourly_cost(self._cluster, node) for node in nodes)

    def _merges(self, ranked: Sequence[NodeState]) -> Iterator[Move]:
        """The most wasteful nodes of each family, in sets of growing size."""
        for family in families(ranked):
            affordable, best, setbacks = self._ledger.within_budget(family, self._reason), 0.0, 0
            for size in dict.fromkeys(min(size, len(affordable)) for size in MERGE_SIZES):
                lead = self._lead(affordable[:size]) if size > 1 else None
                if lead is not None and lead.saving > best + LEAST_SAVING:
                    best, setbacks = lead.saving, 0
                    yield lead
                elif self._many and (setbacks := setbacks + 1) == 2:
                    break
        if len(ranked) <= EVERY_PAIR_UP_TO:
            yield from filter(None, map(self._lead, filter(self._is_open, itertools.combinations(ranked, 2))))

    def _is_open(self, sources: Sequence[NodeState]) -> bool:
        held = self._planning.placer.assumed_pods
        if any(node.shape.leaving or node in held for node in sources):
            return False
        return len(self._ledger.within_budget(sources, self._reason)) == len(sources)

    def _start(self, lead: Move, doomed: Sequence[NodeState]) -> Move | None:
        """Tries the move, then the move with more room, or else less of it."""
        failures: list[Reason] = []
        refusals: list[Reason] = []
        for attempt in self._replacements(lead) if lead.bought else self._deletions(lead.sources, doomed):
            if isinstance(attempt, Reason):
                refusals.append(attempt)
                continue
            outcome = OTHER_MOVES if self._risks_harm(attempt.sources) else prove(self._planning, attempt)
            if not isinstance(outcome, Reason):
                self._ledger.spend(attempt.sources, self._reason)
                return accept(self._planning, attempt, outcome)
            failures.append(outcome)
            if outcome is OTHER_MOVES and not attempt.placement.on_existing:
                break  # it needed no room but its own, so no variation will do better
        why = (failures or refusals)[0]
        self._keep(lead.sources, why)
        if why is OTHER_MOVES and self._many and self._planning.placer.assumed_pods:
            for node in lead.sources:
                self._congest(node.pool_name)
        return None

    def _replacements(self, lead: Move) -> Iterator[Move | Reason]:
        first = self._trimmed(lead)
        yield first
        if isinstance(first, Move):
            price = self._price(first.sources)
            for headroom, holes in itertools.product(
                HEADROOMS, (True, False) if first.placement.on_existing else (True,)
            ):
                if (headroom, holes) != (0, True) and first.placement.cost * (1 + headroom) < price:
                    yield self._quotes.quote(self._reason, first.sources, use_holes=holes, headroom=headroom)

    def _deletions(self, sources: Sequence[NodeState], doomed: Sequence[NodeState]) -> Iterator[Move | Reason]:
        """First with the pods kept off the other doomed nodes, and then with those nodes' room too."""
        halves = [sources[: len(sources) >> n] for n in range(len(sources).bit_length())]
        for part in halves if set(sources) <= set(doomed) else ():
            yield self._quotes.quote(self._reason, part, doomed=doomed, may_launch=False)
        for part in halves:
            if set(part) != set(doomed):
                yield self._quotes.quote(self._reason, part)
        if len(sources) == 1:
            yield self._quotes.quote(self._reason, sources, use_holes=False)

    def _trimmed(self, lead: Move) -> Move | Reason:
        """Leaves out the sources that would only be bought again."""
        best = self._quotes.quote(self._reason, lead.sources)
        if isinstance(best, Reason):
            return best
        spent: dict[str, float] = defaultdict(float)
        for launch in best.launches:
            spent[launch.pool.name] += launch.price + launch.fee
        by_pool = {pool: [node for node in best.sources if node.pool_name == pool] for pool in spent}
        gainless = (nodes for pool, nodes in by_pool.items() if spent[pool] > self._price(nodes) - LEAST_SAVING)
        best = self._without(best, [node for nodes in gainless for node in nodes])
        suspects = [node for node in best.sources if node.shape.labels.get(keys.INSTANCE_TYPE) in lead.bought]
        for node in reversed(suspects[-TRIMS:]):
            best = self._without(best, [node])
        return best

    def _without(self, proposal: Move, spared: Sequence[NodeState]) -> Move:
        """The smaller move, if it saves as much."""
        rest = [node for node in proposal.sources if node not in spared]
        found = self._quotes.quote(self._reason, rest) if spared and rest else proposal
        return found if isinstance(found, Move) and found.saving >= proposal.saving - LEAST_SAVING else proposal

    def _risks_harm(self, sources: Sequence[NodeState]) -> bool:
        """Whether the nodes could each go alone, but not beside the moves that have started."""
        return self._risks_an_outage(sources) or bool(
            self._planning.moves and self._planning.work_at_risk.lost_with(sources)
        )

    def _risks_an_outage(self, sources: Sequence[NodeState]) -> bool:
        """Pods that tolerate the taint may return to their sources, and then go down with them. Never two at once."""
        if not any(map(_tolerant_owners, sources)):
            return False
        going = [*sources, *(node for node in self._cluster.nodes.values() if node.shape.leaving)]
        owners = [_tolerant_owners(node) for node in going]
        return any(own & other for i, own in enumerate(owners[: len(sources)]) if own for other in owners[i + 1 :])


def _is_outdone(lead: Move, others: Sequence[Move]) -> bool:
    """Whether some move within the same pools would save more."""
    pools = {node.pool_name for node in lead.sources}
    greater = (other for other in others if other.saving > lead.saving + LEAST_SAVING)
    return any(all(node.pool_name in pools for node in other.sources) for other in greater)


def _tolerant_owners(node: NodeState) -> set[str]:
    pods = (state.pod for state in node.workloads)
    return {owner.uid for pod in pods if tolerates_disruption(pod) and (owner := pod.controller)}
