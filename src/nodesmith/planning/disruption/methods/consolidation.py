"""The search for moves that lower the bill: it gathers the proposals, and starts the best of those that pay."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, OTHER_MOVES, accept, prove
from nodesmith.planning.disruption.effort import GATHERS_FOR, SearchCache, cache_key
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.methods.proposals import MoveProposer, Sources
from nodesmith.planning.disruption.objective import LEAST_SAVING, Appraisal
from nodesmith.planning.moves.move import Move
from nodesmith.planning.packing.fleet import MOST_NODES, pack_thoroughly
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER
from nodesmith.planning.rules.blockers import CONSOLIDATE_AFTER
from nodesmith.planning.rules.budgets import BudgetTracker
from nodesmith.planning.rules.drain import tolerates_disruption

HEADROOMS = (0.0, 0.1, 0.25)  # a move with no proof buys this much more room, if that still saves money
TRIMS = 3  # how many sources of a merge are tried without, of those whose type it would buy again
MORE_WASTE = 0.2  # less is the usual noise of autoscalers
WORTH_THOROUGHNESS = 0.05  # of the cluster's bill, since pending pods wait while the integer program runs
_EXPENSIVE_REFUSALS = ("NoPlaceForPod", "NotBalanced", NO_SAFE_ORDER.code)


class ConsolidationSearch:
    """One plan's search for deletions, replacements, merges and repackings, among nodes without blockers."""

    def __init__(self, evaluator: MoveEvaluator, budgets: BudgetTracker, cache: SearchCache, reason: str) -> None:
        self._evaluator, self._budgets, self._cache, self._reason = evaluator, budgets, cache, reason
        self._planning, self._effort, self._limits = evaluator.planning, evaluator.effort, evaluator.effort.limits
        self._cluster, self._answers, self._congestion = self._planning.cluster, cache.removals, cache.congestion
        self._proposer = MoveProposer(evaluator, budgets, cache.rates, reason)
        self._appraise, self._price = evaluator.objective.appraise, self._proposer.price
        self._many = False
        self._soon: Mapping[NodeState, datetime] = {}
        self._fresh: list[Move] = []  # proposals that are too slow to work out a second time
        self._gatherings: dict[str, Reason | None] = {}
        self._postponed: dict[NodeState, Reason] = {}  # the nodes of moves that pay but must wait their turn
        self.waits: dict[NodeState, Reason] = {}
        """For each node, the move that will pay soonest."""
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that stays."""

    def search(self, candidates: Sequence[NodeState], soon: Mapping[NodeState, datetime] | None = None) -> list[Move]:
        """Returns the moves that start now, which the planning state then counts as running.

        `soon` has the nodes that are about to pass `consolidateAfter`, and when they will.
        """
        self._many, self._soon = len(candidates) > self._limits.few_candidates, soon or {}
        ranked = self._proposer.ranked([node for node in candidates if not self._congestion.get(node.pool_name)])
        pools, waste = (self._reason, frozenset(n.pool_name for n in ranked)), sum(map(self._proposer.waste, ranked))
        # In a cluster that never holds still, the last search stands for a while, unless there is clearly more waste.
        afresh = (last := self._cache.searches.get(pools)) is None or waste > last + MORE_WASTE * abs(last)
        removable = self._removable([node for node in ranked if afresh or self._known([node]) is None])
        proposals = list(self._deletion_of(removable))
        # Nothing beats a deletion of all that the budgets allow, and while those are full no other node needs a price.
        if not (moves := self._start_best(proposals, removable) if self._fills_the_budgets(proposals, ranked) else []):
            proposals += self._of_single_nodes(ranked)
            proposals += self._pairs_to_delete(proposals, removable)
            afresh = afresh or bool(self._worth_starting(proposals))
            moves = self._start_best([*proposals, *self._of_several_nodes(ranked, pools, afresh)], removable)
        if afresh and not (moves or self._postponed or self._effort.cut_short):
            self._cache.searches.keep(pools, waste, expensive=True)
        self._give_verdicts(candidates, OTHER_MOVES if moves else NOT_YET_JUDGED)
        return moves

    def recheck(self, candidates: Sequence[NodeState]) -> None:
        """Judges each node alone, and starts nothing. If one could go, the search counts as cut short."""
        self._many = True
        if self._worth_starting(self._of_single_nodes(candidates)):
            self._effort.leave_untried()
        self._give_verdicts(candidates, NOT_YET_JUDGED)

    def _give_verdicts(self, nodes: Sequence[NodeState], otherwise: Reason) -> None:
        for node in nodes:
            refusal, postponed = self._refusal([node]), self._postponed.get(node)
            if postponed:
                self.waits.pop(node, None)
            unproved = refusal if refusal and refusal.code == NO_SAFE_ORDER.code else None
            why = unproved or postponed or self.waits.get(node) or refusal
            self.verdicts[node] = why or self._congestion.get(node.pool_name) or otherwise

    def _removable(self, ranked: Sequence[NodeState]) -> list[NodeState]:
        """Returns nodes that could all be deleted and are worth it, a few more than the budgets allow."""
        evaluator, buffers = self._evaluator, self._planning.buffer_room.placed
        plain = (
            n for n in ranked if not (n in buffers or self._refusal([n]) or evaluator.without_room(self._reason, n))
        )
        worthwhile = [node for node in plain if not self._wait_at_best(node, self._price([node]))]
        affordable = dict.fromkeys(self._proposer.affordable(worthwhile))
        others = itertools.islice((n for n in worthwhile if n not in affordable), self._limits.moves_to_compare)
        return self._proposer.removable([*affordable, *others])

    def _deletion_of(self, removable: Sequence[NodeState]) -> Iterator[Move]:
        """Yields the deletion of as many of the nodes as the budgets allow."""
        if len(together := self._proposer.affordable(removable)) > 1 and not self._refusal(together):
            found = self._evaluator.evaluate(self._reason, together, removable=removable, may_launch=False)
            yield from [found] if isinstance(found, Move) else ()

    def _fills_the_budgets(self, deletions: Sequence[Move], ranked: Sequence[NodeState]) -> bool:
        most = len(self._proposer.affordable(ranked))
        return self._many and any(len(deletion.sources) >= most for deletion in deletions)

    def _of_single_nodes(self, ranked: Sequence[NodeState]) -> list[Move]:
        """Returns the deletions, replacements and splits of one node. Where those are too many, bounds stand in."""
        found, worth_starting = list[Move](), 0
        for rank, node in enumerate(ranked):
            if (known := self._known([node])) is not None:
                found += [known] if isinstance(known, Move) else ()
            elif isinstance(saving := self._evaluator.most_saving(self._reason, node), Reason):
                self._keep([node], saving)
            elif rank >= self._limits.moves_to_compare and (wait := self._wait_at_best(node, saving)):
                self.waits[node] = wait
            elif worth_starting >= self._limits.moves_to_compare or not self._effort.has_pods_left:
                self._effort.leave_untried()
            else:
                self._effort.spend_pods(len(node.workloads))
                if estimate := self._estimate((node,)):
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
        return self._appraise(Move(self._reason, (node,), saving=saving), at_most=True).wait

    def _of_several_nodes(self, ranked: Sequence[NodeState], pools: Hashable, afresh: bool) -> Iterator[Move]:
        """Yields repackings and merges. They are slow to work out, so most are tried only in an occasional survey."""
        survey = not self._cache.surveys.get(pools)

        def estimate(sources: Sources, *, repacked: bool = False) -> Move | None:
            known = self._known(sources, repacked) is not None
            worth_a_try = known or survey or (afresh and not self._appraise(self._proposer.guess(sources)).wait)
            return self._estimate(sources, repacked) if worth_a_try and not self._risks_an_outage(sources) else None

        for sets in self._proposer.repackings(ranked):
            for found in filter(None, (estimate(sources, repacked=True) for sources in sets)):
                yield found
                if not self._appraise(found).wait:
                    break
        for series in self._proposer.merges(ranked):
            best, misses = 0.0, 0
            for merge in map(estimate, series):
                if merge and merge.saving > best + LEAST_SAVING:
                    best, misses = merge.saving, 0
                    yield merge
                elif (misses := misses + 1) == 2:
                    break
        if survey and self._effort.has_purchases_left:
            self._cache.surveys.keep(pools, True, expensive=True)

    def _estimate(self, sources: Sources, repacked: bool = False) -> Move | None:
        if (answer := self._known(sources, repacked)) is None:
            answer = self._proposer.repack(sources) if repacked else self._evaluator.evaluate(self._reason, sources)
            if answer is not NOT_YET_JUDGED:
                self._keep(sources, answer, repacked)
        return answer if isinstance(answer, Move) else None

    def _known(self, sources: Sequence[NodeState], repacked: bool = False) -> Move | Reason | None:
        known = self._answers.get((cache_key(sources), repacked))
        return None if isinstance(known, Move) and not set(known.sources) <= set(sources) else known

    def _refusal(self, sources: Sequence[NodeState], repacked: bool = False) -> Reason | None:
        return known if isinstance(known := self._known(sources, repacked), Reason) else None

    def _keep(self, sources: Sequence[NodeState], answer: Move | Reason, repacked: bool = False) -> None:
        expensive = self._many or repacked or isinstance(answer, Move) or answer.code in _EXPENSIVE_REFUSALS
        self._answers.keep((cache_key(sources), repacked), answer, expensive=expensive and answer is not OTHER_MOVES)

    def _worth_starting(self, proposals: Iterable[Move]) -> list[Move]:
        """Returns those that pay now, the best first, and notes for the others' nodes the wait that ends soonest."""
        appraised = [(move, self._appraise(move)) for move in proposals]
        for move, appraisal in appraised:
            self._note_wait(move, appraisal)
        appraised.sort(key=lambda pair: (-round(pair[1].gain, 9), pair[0].evictions))
        return [move for move, appraisal in appraised if not appraisal.wait]

    def _note_wait(self, move: Move, appraisal: Appraisal) -> None:
        for node in move.sources if (wait := appraisal.wait) else ():
            known = self.waits.get(node)
            if wait and (known is None or (wait.until and (known.until is None or wait.until < known.until))):
                self.waits[node] = wait

    def _start_best(self, proposals: Sequence[Move], removable: Sequence[NodeState]) -> list[Move]:
        moves, crowded_out = list[Move](), list[Move]()
        outcome: Move | Reason | None = None
        with self._effort.unmetered():
            due = self._worth_starting(proposals)
            self._fresh = self._packed_thoroughly(due)
            due = self._worth_starting([*self._fresh, *due]) if self._fresh else due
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
        return affordable and not self._refusal(sources, proposal.steered)

    def _start(self, proposal: Move, removable: Sequence[NodeState]) -> Move | Reason:
        """Works the proposal out afresh and tries it, then with more room, or else less of it."""
        sources, failures, refusals, later = proposal.sources, list[Reason](), list[Reason](), list[Move]()
        attempts: Iterator[Move | Reason]
        if proposal.steered:
            attempts = itertools.chain([proposal] * (proposal in self._fresh), map(self._proposer.repack, [sources]))
        else:
            attempts = self._replacements(proposal) if proposal.bought else self._deletions(sources, removable)
        for attempt in attempts:
            if isinstance(attempt, Reason):
                refusals.append(attempt)
                continue
            outcome = OTHER_MOVES if self._risks_harm(attempt.sources) else prove(self._planning, attempt)
            if isinstance(outcome, Reason):
                failures.append(outcome)
                if outcome is OTHER_MOVES and not attempt.placement.on_existing:
                    break  # it needed no room but its own, so no variation will do better
            elif (appraisal := self._appraise(attempt)).wait:
                self._note_wait(attempt, appraisal)
                later.append(attempt)
            else:
                self._budgets.spend(attempt.sources, self._reason)
                return accept(self._planning, attempt, outcome)
        why = (*failures, *refusals, OTHER_MOVES)[0]
        self._keep(sources, later[0] if later else why, proposal.steered)
        return (self._appraise(later[0]).wait if later else None) or why

    def _packed_thoroughly(self, due: Sequence[Move]) -> list[Move]:
        """Returns the best repacking with a better choice of new nodes, if that is worth the seconds that it takes."""
        if (known := next((move for move in due if move.steered and self._is_ready(move)), None)) is None:
            return []
        large = self._price(known.sources) >= WORTH_THOROUGHNESS * self._price(self._cluster.nodes.values())
        hope = self._appraise(self._proposer.guess(known.sources))
        if not (large and (known is due[0] or hope.gain > self._appraise(due[0]).gain)):
            return []
        if isinstance(found := self._proposer.repack(known.sources), Reason) or len(found.launches) > MOST_NODES:
            return []
        if isinstance(prove(self._planning, found), Reason) or not self._effort.spend_thoroughness():
            return []
        better = self._proposer.repack(found.sources, pack_thoroughly)
        return [better] if isinstance(better, Move) and better.saving > found.saving + LEAST_SAVING else []

    def _replacements(self, estimate: Move) -> Iterator[Move | Reason]:
        first = self._trimmed(estimate)
        yield first
        if isinstance(first, Move):
            sources, choices = first.sources, (True, False) if first.placement.on_existing else (True,)
            price = self._price(sources)
            for headroom, existing in itertools.product(HEADROOMS, choices):
                if (headroom, existing) != (0, True) and first.placement.cost * (1 + headroom) < price:
                    yield self._evaluator.evaluate(self._reason, sources, use_existing=existing, headroom=headroom)
            if first.evictions > MOST_PODS_TO_STEER and all(map(self._proposer.can_repack, sources)):
                yield self._proposer.repack(sources)

    def _deletions(self, sources: Sequence[NodeState], removable: Sequence[NodeState]) -> Iterator[Move | Reason]:
        """Yields ever smaller deletions: first with the pods kept off the other removable nodes, and then not."""
        halves = [sources[: len(sources) >> n] for n in range(len(sources).bit_length())]
        for part in halves if set(sources) <= set(removable) else ():
            yield self._evaluator.evaluate(self._reason, part, removable=removable, may_launch=False)
        for part in halves:
            if set(part) != set(removable):
                yield self._evaluator.evaluate(self._reason, part)
        if len(sources) == 1:
            yield self._evaluator.evaluate(self._reason, sources, use_existing=False)

    def _trimmed(self, estimate: Move) -> Move | Reason:
        """Leaves out the sources that would only be bought again."""
        best = self._evaluator.evaluate(self._reason, estimate.sources)
        if isinstance(best, Reason):
            return best
        spent: dict[str, float] = defaultdict(float)
        for launch in best.launches:
            spent[launch.pool.name] += launch.price + launch.fee
        by_pool = {pool: [node for node in best.sources if node.pool_name == pool] for pool in spent}
        gainless = (nodes for pool, nodes in by_pool.items() if spent[pool] > self._price(nodes) - LEAST_SAVING)
        best = self._without(best, [node for nodes in gainless for node in nodes])
        suspects = [node for node in best.sources if node.shape.labels.get(keys.INSTANCE_TYPE) in estimate.bought]
        for node in reversed(suspects[-TRIMS:]):
            best = self._without(best, [node])
        return best

    def _without(self, proposal: Move, spared: Sequence[NodeState]) -> Move:
        """Returns the move without the spared nodes, if it saves as much."""
        rest = [node for node in proposal.sources if node not in spared]
        found = self._evaluator.evaluate(self._reason, rest) if spared and rest else proposal
        return found if isinstance(found, Move) and found.saving >= proposal.saving - LEAST_SAVING else proposal

    def _risks_harm(self, sources: Sequence[NodeState]) -> bool:
        """Whether the nodes could each go alone, but not beside the moves that have started."""
        planning = self._planning
        return self._risks_an_outage(sources) or bool(planning.moves and planning.work_at_risk.lost_with(sources))

    def _risks_an_outage(self, sources: Sequence[NodeState]) -> bool:
        """Whether two replicas that tolerate the taint could return to nodes that are going, and go down together."""
        if not any(map(_tolerant_owners, sources)):
            return False
        going = [*sources, *(node for node in self._cluster.nodes.values() if node.shape.leaving)]
        owners = [_tolerant_owners(node) for node in going]
        return any(own & other for i, own in enumerate(owners[: len(sources)]) if own for other in owners[i + 1 :])


def _tolerant_owners(node: NodeState) -> set[str]:
    pods = (state.pod for state in node.workloads)
    return {owner.uid for pod in pods if tolerates_disruption(pod) and (owner := pod.controller)}
