"""The search for moves that lower the bill: it gathers the proposals, and starts the best of those that pay."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, OTHER_MOVES, accept, prove
from nodesmith.planning.disruption.effort import GATHERS_FOR, SearchCache, cache_key
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.methods.estimates import MoveEstimates
from nodesmith.planning.disruption.methods.proposals import MoveProposer, Sources
from nodesmith.planning.disruption.methods.variations import MoveVariations
from nodesmith.planning.disruption.objective import LEAST_SAVING
from nodesmith.planning.moves.move import Move
from nodesmith.planning.packing.fleet import MOST_NODES, pack_thoroughly
from nodesmith.planning.rules.blockers import CONSOLIDATE_AFTER
from nodesmith.planning.rules.budgets import BudgetTracker

MORE_WASTE = 0.2  # less is the usual noise of autoscalers
MOST_OF_THE_BUDGETS = 0.75
STILL_HOURS = 0.1  # in a pool that has held still for so long, a wait's time is worth a proof
WORTH_THOROUGHNESS = 0.05  # of the cluster's bill, since pending pods wait while the integer program runs
_NEVER = datetime.max.replace(tzinfo=UTC)


class _Scope(NamedTuple):
    """Which moves of several nodes a search works out, since that is slow."""

    afresh: bool
    """Those that seem to pay."""
    survey: bool = False
    """Also those that seem far from it."""


class ConsolidationSearch:
    """One plan's search for deletions, replacements, merges and repackings, among nodes without blockers."""

    def __init__(self, evaluator: MoveEvaluator, budgets: BudgetTracker, cache: SearchCache, reason: str) -> None:
        self._evaluator, self._budgets, self._cache, self._reason = evaluator, budgets, cache, reason
        self._planning, self._effort, self._limits = evaluator.planning, evaluator.effort, evaluator.effort.limits
        self._cluster, self._congestion = self._planning.cluster, cache.congestion
        self._proposer = MoveProposer(evaluator, budgets, cache.rates, reason)
        self._estimates = estimates = MoveEstimates(evaluator, self._proposer, cache.removals, reason)
        self._known, self._refusal, self._keep = estimates.known, estimates.refusal, estimates.keep
        self._appraise, self._price = estimates.appraise, self._proposer.price
        self._variations = MoveVariations(evaluator, self._proposer, reason)
        self._soon: Mapping[NodeState, datetime] = {}
        self._gatherings: dict[str, Reason | None] = {}
        self._postponed: dict[NodeState, Reason] = {}  # the nodes of moves that pay but must wait their turn
        self._waiting: list[tuple[Move, Reason]] = []
        self.waits: dict[NodeState, Reason] = {}
        """For each node, the move that will pay soonest."""
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that stays."""

    def search(self, candidates: Sequence[NodeState], soon: Mapping[NodeState, datetime] | None = None) -> list[Move]:
        """Returns the moves that start now, which the planning state then counts as running.

        `soon` has the nodes that are about to pass `consolidateAfter`, and when they will.
        """
        self._estimates.many_candidates, self._soon = len(candidates) > self._limits.few_candidates, soon or {}
        ranked = self._proposer.ranked([node for node in candidates if not self._congestion.get(node.pool_name)])
        pools, waste = (self._reason, frozenset(n.pool_name for n in ranked)), sum(map(self._proposer.waste, ranked))
        # In a cluster that never holds still, the last search stands for a while, unless there is clearly more waste.
        afresh = (last := self._cache.searches.get(pools)) is None or waste > last + MORE_WASTE * abs(last)
        removable = self._removable([node for node in ranked if afresh or self._known([node]) is None])
        proposals, moves = list[Move](), list[Move]()
        sets, same_sets = itertools.tee(self._proposer.repackings(ranked))
        # Little beats a move of all that the budgets allow, and while those are full no other node needs a price.
        for move in itertools.chain(self._deletion_of(removable), self._repackings(sets, _Scope(afresh))):
            proposals.append(move)
            if self._fills_the_budgets(move, ranked) and (moves := self._start_best([move], removable)):
                break
        else:
            proposals += self._of_single_nodes(ranked)
            proposals += self._pairs_to_delete(proposals, removable)
            afresh = afresh or any(not self._appraise(move).wait for move in proposals)
            scope = _Scope(afresh, survey=not self._cache.surveys.get(pools))
            proposals += (*self._repackings(same_sets, scope), *self._merges(ranked, scope))
            if scope.survey and self._effort.has_purchases_to_spare:
                self._cache.surveys.keep(pools, True, expensive=True)
            moves = self._start_best(list(dict.fromkeys(proposals)), removable)
        if afresh and not (moves or self._postponed or self._effort.cut_short):
            self._cache.searches.keep(pools, waste, expensive=True)
        self._give_verdicts(candidates, OTHER_MOVES if moves else NOT_YET_JUDGED)
        return moves

    def recheck(self, candidates: Sequence[NodeState]) -> None:
        """Judges each node alone, and starts nothing. If one could go, the search counts as cut short."""
        self._estimates.many_candidates = True
        if self._worth_starting(self._of_single_nodes(candidates)):
            self._effort.leave_untried()
        self._give_verdicts(candidates, NOT_YET_JUDGED)

    def _give_verdicts(self, nodes: Sequence[NodeState], otherwise: Reason) -> None:
        waiting, self._waiting = sorted(self._waiting, key=lambda pair: pair[1].until or _NEVER), []
        for move, wait in reversed(waiting):
            if not any(node.shape.leaving for node in move.sources):
                self.waits |= dict.fromkeys(move.sources, wait)
        for node in nodes:
            refusal, postponed = self._refusal([node]), self._postponed.get(node)
            if postponed:
                self.waits.pop(node, None)
            unproved = refusal if refusal and refusal.code == NO_SAFE_ORDER.code else None
            why = unproved or postponed or self.waits.get(node) or refusal
            self.verdicts[node] = why or self._congestion.get(node.pool_name) or otherwise

    def _removable(self, ranked: Sequence[NodeState]) -> list[NodeState]:
        """Returns nodes that could all be deleted and are worth it, a few more than the budgets allow."""
        more = self._limits.moves_to_compare
        worthwhile = self._proposer.first_of_each_pool(ranked, self._may_pay_to_delete, beyond_the_budget=more)
        affordable = dict.fromkeys(self._proposer.affordable(worthwhile))
        if len(affordable) > self._limits.few_candidates and any(self._deletion_of(list(affordable))):
            return list(affordable)  # to try many one by one would take as long again
        nodes = [*affordable, *itertools.islice((n for n in worthwhile if n not in affordable), more)]
        return self._proposer.removable(nodes, len(affordable) if self._estimates.many_candidates else math.inf)

    def _may_pay_to_delete(self, node: NodeState) -> bool:
        if node in self._planning.buffer_room.placed or self._refusal([node]):
            return False
        return not (self._evaluator.without_room(self._reason, node) or self._wait_at_best(node, self._price([node])))

    def _deletion_of(self, removable: Sequence[NodeState]) -> Iterator[Move]:
        """Yields the deletion of as many of the nodes as the budgets allow."""
        if len(together := self._proposer.affordable(removable)) > 1 and not self._refusal(together):
            found = self._evaluator.evaluate(self._reason, together, removable=removable, may_launch=False)
            yield from [found] if isinstance(found, Move) else ()

    def _fills_the_budgets(self, move: Move, ranked: Sequence[NodeState]) -> bool:
        if not self._estimates.many_candidates or self._appraise(move).wait:
            return False
        return len(move.sources) >= MOST_OF_THE_BUDGETS * len(self._proposer.affordable(ranked))

    def _of_single_nodes(self, ranked: Sequence[NodeState]) -> list[Move]:
        """Returns the deletions, replacements and splits of one node. Where those are too many, bounds stand in."""
        found, worth_starting = list[Move](), 0
        for rank, node in enumerate(ranked):
            exact = rank < self._limits.moves_to_compare and self._effort.has_purchases_to_spare
            if (known := self._known([node])) is not None:
                found += [known] if isinstance(known, Move) else ()
            elif isinstance(saving := self._evaluator.most_saving(self._reason, node), Reason):
                self._keep([node], saving)
            elif not exact and (wait := self._wait_at_best(node, saving)):
                self._waiting.append((Move(self._reason, (node,)), wait))
            elif (
                worth_starting >= self._limits.moves_to_compare
                or not self._effort.has_pods_left
                or (saving < self._price([node]) and not self._effort.find_a_purchase())
            ):
                self._effort.leave_untried()
            else:
                self._effort.spend_pods(len(node.workloads))
                if estimate := self._estimates.estimate((node,)):
                    found.append(estimate)
                    worth_starting += not self._appraise(estimate).wait
        return found

    def _pairs_to_delete(self, proposals: Sequence[Move], removable: Sequence[NodeState]) -> list[Move]:
        """Returns for each pool two nodes that save more than the greedy choice, which took the room that they need."""
        alone = (move for move in proposals if len(move.sources) == 1 and not move.launches)
        deletable, found = [move.sources[0] for move in alone if not self._appraise(move).wait], list[Move]()
        for pairs in self._proposer.pairs_worth_more(deletable, removable):
            answers = (self._evaluator.evaluate(self._reason, pair, may_launch=False) for pair in pairs)
            found += itertools.islice((a for a in answers if isinstance(a, Move) and self._is_open(a)), 1)
        return found

    def _wait_at_best(self, node: NodeState, saving: float) -> Reason | None:
        return self._evaluator.objective.appraise(Move(self._reason, (node,), saving=saving), at_most=True).wait

    def _repackings(self, sets_by_pool: Iterable[Iterable[Sources]], scope: _Scope) -> Iterator[Move]:
        for sets in sets_by_pool:
            for found in filter(None, (self._if_promising(sources, scope, repacked=True) for sources in sets)):
                yield found
                if not self._appraise(found).wait:
                    break

    def _merges(self, ranked: Sequence[NodeState], scope: _Scope) -> Iterator[Move]:
        for series in self._proposer.merges(ranked):
            best, misses = 0.0, 0
            for merge in (self._if_promising(sources, scope) for sources in series):
                if merge and merge.saving > best + LEAST_SAVING:
                    best, misses = merge.saving, 0
                    yield merge
                elif (misses := misses + 1) == 2:
                    break

    def _if_promising(self, sources: Sources, scope: _Scope, *, repacked: bool = False) -> Move | None:
        """Returns the move of several nodes, if it is known or within the scope."""
        if self._known(sources, repacked=repacked) is None:
            surveyed = scope.survey and self._effort.has_purchases_to_spare
            if not (self._effort.has_purchases_left and (surveyed or scope.afresh)):
                return None
            if not surveyed and self._appraise(self._proposer.guess(sources)).wait:
                return None
            if self._variations.risks_an_outage(sources):
                return None
        return self._estimates.estimate(sources, repacked=repacked)

    def _worth_starting(self, proposals: Iterable[Move]) -> list[Move]:
        """Returns those that pay now, the best first, and notes the others' waits."""
        appraised = [(move, self._appraise(move)) for move in proposals]
        self._waiting += ((move, appraisal.wait) for move, appraisal in appraised if appraisal.wait)
        appraised.sort(key=lambda pair: (-round(pair[1].gain, 9), pair[0].evictions))
        return [move for move, appraisal in appraised if not appraisal.wait]

    def _start_best(self, proposals: Sequence[Move], removable: Sequence[NodeState]) -> list[Move]:
        moves, crowded_out = list[Move](), list[Move]()
        outcome: Move | Reason | None = None
        with self._effort.unmetered():
            due = self._worth_starting(self._as_provable(proposals))
            if better := self._packed_thoroughly(due):
                self._estimates.fresh.update(better)
                due = self._worth_starting([*better, *due])
            if deletion := next((move for move in due if not move.launches), None):
                removable = self._with_those_that_wait(removable or deletion.sources, proposals)
            queue = filter(self._is_ready, due)
            for proposal in itertools.islice(queue, self._limits.proofs):
                if isinstance(outcome := self._start(proposal, removable), Move):
                    moves.append(outcome)
                elif outcome is OTHER_MOVES:
                    crowded_out.append(proposal)
                    self._postponed |= dict.fromkeys(proposal.sources, OTHER_MOVES)
                    if proposal.steered and self._only_consolidations_run():
                        self._congest(proposal)  # or smaller moves would keep it waiting, and move its pods first
        if next(queue, None):
            self._effort.leave_untried()
            for proposal in crowded_out if outcome is OTHER_MOVES else ():  # the rest would fare no better
                self._congest(proposal)
        return moves

    def _with_those_that_wait(self, removable: Sequence[NodeState], proposals: Sequence[Move]) -> Sequence[NodeState]:
        """Adds the nodes that could be deleted too and only wait for that to pay, so that no pod is sent there."""
        deletions = (move for move in proposals if len(move.sources) == 1 and not move.launches)
        waiting = (move.sources[0] for move in deletions if (wait := self._appraise(move).wait) and wait.until)
        more = list(itertools.islice((n for n in waiting if n not in removable), self._limits.moves_to_compare))
        return self._proposer.removable([*removable, *more]) if more else removable

    def _is_ready(self, proposal: Move) -> bool:
        """Whether it is open, and need not wait for the rest of a scale-down. A pool's best move decides that."""
        if not self._is_open(proposal):
            return False
        if (pool := proposal.sources[0].pool_name) not in self._gatherings:
            self._gatherings[pool] = self._more_to_come(pool, proposal)
        if why := self._gatherings[pool]:
            self._postponed |= dict.fromkeys(proposal.sources, why)
        return why is None

    def _more_to_come(self, pool: str, proposal: Move) -> Reason | None:
        """Returns a wait for nodes that will soon have more to save. To start now would move pods onto those."""
        # To wait would forfeit a turn at the budget that was long in coming.
        soon = [] if self._budgets.starved(pool) else [node for node in self._soon if node.pool_name == pool]
        late = self._proposer.affordable([*proposal.sources, *soon])[len(proposal.sources) :]
        if not late or (hope := self._proposer.guess(late)).saving <= proposal.saving or self._appraise(hope).wait:
            return None
        if (deadline := self._cache.gatherings.get(pool)) is None:
            self._cache.gatherings.keep(pool, deadline := self._cluster.now + GATHERS_FOR)
        until = min(deadline, max(self._soon[node] for node in late) + timedelta(seconds=1))
        message = f"more nodes of nodepool {pool} are about to pass consolidateAfter, and may go with it"
        return Reason(CONSOLIDATE_AFTER, message, f"nodepool/{pool}", until) if self._cluster.now < until else None

    def _only_consolidations_run(self) -> bool:
        return not self._planning.pending_pods and all(move.consolidates for move in self._planning.moves)

    def _congest(self, proposal: Move) -> None:
        """Leaves the proposal's pools alone until some of the pods that are moving, this plan's too, have arrived."""
        self._congestion.refresh(self._planning.moving_pods_key(), self._cluster.now)
        for node in proposal.sources:
            self._congestion.keep(node.pool_name, OTHER_MOVES)

    def _is_open(self, proposal: Move) -> bool:
        sources, held = proposal.sources, self._planning.assumed_pods
        if any(node.shape.leaving or node in held or self._congestion.get(node.pool_name) for node in sources):
            return False
        affordable = len(self._budgets.within_budget(sources, self._reason)) == len(sources)
        return affordable and not self._refusal(sources, repacked=proposal.steered)

    def _start(self, proposal: Move, removable: Sequence[NodeState]) -> Move | Reason:
        """Starts the first variation of the proposal that has a proof and pays."""
        later = list[Move]()
        for found in self._variations.proved(proposal, removable, fresh=proposal in self._estimates.fresh):
            if isinstance(found, Reason):
                why = found
            elif wait := self._appraise(found[0]).wait:
                self._waiting.append((found[0], wait))
                later.append(found[0])
            else:
                self._budgets.spend(found[0].sources, self._reason)
                self._estimates.note_a_start()
                return accept(self._planning, *found)
        self._keep(proposal.sources, later[0] if later else why, repacked=proposal.steered)
        return (self._appraise(later[0]).wait if later else None) or why

    def _as_provable(self, proposals: Sequence[Move]) -> Iterator[Move]:
        """Yields the proposals. In a still pool, those that will pay soonest become their first provable variations."""
        objective, proved = self._evaluator.objective, self._cache.proved
        still = (p for p in proposals if objective.hours_still(p.sources[0].pool_name) >= STILL_HOURS)
        ends = {move: wait.until for move in still if (wait := self._appraise(move).wait) and wait.until}
        yield from (move for move in proposals if move not in ends)
        for move in sorted(ends, key=ends.__getitem__):
            key = cache_key(move.sources), move.steered
            if proved.get(key) is None and not self._planning.moves and self._effort.spend_spare_proof():
                found = next(self._variations.proved(move, ()))
                proved.keep(key, found if isinstance(found, Reason) else found[0], expensive=True)
            if not isinstance(known := proved.get(key) or move, Reason):
                yield known if set(known.sources) <= set(move.sources) else move
            elif known is not OTHER_MOVES:
                self._keep(move.sources, known, repacked=move.steered)

    def _packed_thoroughly(self, due: Sequence[Move]) -> list[Move]:
        """Returns the best repacking with a better choice of new nodes, if that is worth the seconds that it takes."""
        known = next((move for move in due if move.steered and self._is_ready(move)), None)
        if known is None or self._effort.has_been_thorough:
            return []
        large = self._price(known.sources) >= WORTH_THOROUGHNESS * self._price(self._cluster.nodes.values())
        hope = self._appraise(self._proposer.guess(known.sources))
        if not (large and (known is due[0] or hope.gain > self._appraise(due[0]).gain)):
            return []
        found = known if known in self._estimates.fresh else self._proposer.repack(known.sources)
        if isinstance(found, Reason) or len(found.launches) > MOST_NODES:
            return []
        if isinstance(prove(self._planning, found), Reason):
            return []
        self._effort.has_been_thorough = True
        better = self._proposer.repack(found.sources, pack_thoroughly)
        return [better] if isinstance(better, Move) and better.saving > found.saving + LEAST_SAVING else []
