"""The search for moves that lower the bill: it gathers the proposals, and starts the best of those that pay."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from nodesmith.api import keys
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, OTHER_MOVES, accept, prove
from nodesmith.planning.disruption.effort import SearchCache, cache_key
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.methods.proposals import MoveProposer, Sources
from nodesmith.planning.disruption.objective import LEAST_SAVING, Appraisal
from nodesmith.planning.moves.move import Move
from nodesmith.planning.packing.fleet import MOST_NODES, pack_thoroughly
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER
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
        self._proposer, self._appraise = (
            MoveProposer(evaluator, budgets, cache.rates, reason),
            evaluator.objective.appraise,
        )
        self._many = False
        self._waits: dict[NodeState, Reason] = {}
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that stays."""

    def search(self, candidates: Sequence[NodeState]) -> list[Move]:
        """Returns the moves that start now, which the planning state then counts as running."""
        self._many = len(candidates) > self._limits.few_candidates
        ranked = self._proposer.ranked([node for node in candidates if not self._congestion.get(node.pool_name)])
        pools, waste = (self._reason, frozenset(n.pool_name for n in ranked)), sum(map(self._proposer.waste, ranked))
        # In a cluster that never holds still, the last search stands for a while, unless there is clearly more waste.
        afresh = (last := self._cache.searches.get(pools)) is None or waste > last + MORE_WASTE * abs(last)
        removable = self._removable([node for node in ranked if afresh or self._known([node]) is None])
        proposals = list(self._deletion_of(removable))
        # Nothing beats a deletion of all that the budgets allow, and while those are full no other node needs a price.
        if not (moves := self._start_best(proposals, removable) if self._fills_the_budgets(proposals, ranked) else []):
            proposals += self._of_single_nodes(ranked)
            afresh = afresh or bool(self._worth_starting(proposals))
            moves = self._start_best([*proposals, *self._of_several_nodes(ranked, pools, afresh)], removable)
        if afresh and not (moves or self._effort.cut_short):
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
            congested = self._congestion.get(node.pool_name)
            self.verdicts[node] = self._waits.get(node) or self._refusal([node]) or congested or otherwise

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
                self._waits[node] = wait
            elif worth_starting >= self._limits.moves_to_compare or not self._effort.has_pods_left:
                self._effort.leave_untried()
            else:
                self._effort.spend_pods(len(node.workloads))
                if estimate := self._estimate((node,)):
                    found.append(estimate)
                    worth_starting += not self._appraise(estimate).wait
        return found

    def _wait_at_best(self, node: NodeState, saving: float) -> Reason | None:
        return self._appraise(Move(self._reason, (node,), saving=saving), at_most=True).wait

    def _of_several_nodes(self, ranked: Sequence[NodeState], pools: Hashable, afresh: bool) -> Iterator[Move]:
        """Yields repackings and merges. They are slow to work out, so most are tried only in an occasional survey."""
        survey = not self._cache.surveys.get(pools)

        def estimate(sources: Sources, *, repacked: bool = False) -> Move | None:
            known = self._known(sources, repacked) is not None
            worth_a_try = known or survey or (afresh and not self._appraise(self._proposer.guess(sources)).wait)
            return self._estimate(sources, repacked) if worth_a_try else None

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
            known = self._waits.get(node)
            if wait and (known is None or (wait.until and (known.until is None or wait.until < known.until))):
                self._waits[node] = wait

    def _start_best(self, proposals: Sequence[Move], removable: Sequence[NodeState]) -> list[Move]:
        queue = (move for move in self._worth_starting(proposals) if self._is_open(move))
        moves, crowded_out = list[Move](), list[Move]()
        with self._effort.unmetered():
            for proposal in itertools.islice(queue, self._limits.proofs):
                if isinstance(outcome := self._start(proposal, removable), Move):
                    moves.append(outcome)
                elif outcome is OTHER_MOVES:
                    crowded_out.append(proposal)
                if outcome is OTHER_MOVES and proposal.steered and self._only_consolidations_run():
                    self._congest(proposal)  # or smaller moves would keep it waiting, and move its pods first
        if next(queue, None):
            self._effort.leave_untried()
        if len(crowded_out) == self._limits.proofs:  # the rest would fare no better
            for proposal in crowded_out:
                self._congest(proposal)
        return moves

    def _only_consolidations_run(self) -> bool:
        return not self._planning.pending_pods and all(move.consolidates for move in self._planning.moves)

    def _congest(self, proposal: Move) -> None:
        """Leaves the proposal's pools alone until some of the pods that are moving, this plan's too, have arrived."""
        self._congestion.refresh(self._planning.moving_pods_key(), self._cluster.now)
        for node in proposal.sources:
            self._congestion.keep(node.pool_name, OTHER_MOVES)

    def _price(self, nodes: Iterable[NodeState]) -> float:
        return sum(hourly_cost(self._cluster, node) for node in nodes)

    def _is_open(self, proposal: Move) -> bool:
        sources, held = proposal.sources, self._planning.assumed_pods
        if any(node.shape.leaving or node in held or self._congestion.get(node.pool_name) for node in sources):
            return False
        return not self._refusal(sources, proposal.steered) and len(
            self._budgets.within_budget(sources, self._reason)
        ) == len(sources)

    def _start(self, proposal: Move, removable: Sequence[NodeState]) -> Move | Reason:
        """Works the proposal out afresh and tries it, then with more room, or else less of it."""
        sources, failures, refusals, later = proposal.sources, list[Reason](), list[Reason](), list[Move]()
        if proposal.steered:
            attempts = self._repacked(proposal)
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
                later += [attempt] if attempt.sources == sources else ()
            else:
                self._budgets.spend(attempt.sources, self._reason)
                return accept(self._planning, attempt, outcome)
        why = (*failures, *refusals, OTHER_MOVES)[0]
        self._keep(sources, later[0] if later else why, proposal.steered)
        return why

    def _repacked(self, proposal: Move) -> Iterator[Move | Reason]:
        """Yields the repacking, and before it a better choice of new nodes if that is worth the seconds that it takes."""
        found = self._proposer.repack(proposal.sources)
        large = self._price(proposal.sources) >= WORTH_THOROUGHNESS * self._price(self._cluster.nodes.values())
        promising = large and isinstance(found, Move) and len(found.launches) <= MOST_NODES and not self._planning.moves
        if promising and isinstance(found, Move) and not isinstance(prove(self._planning, found), Reason):
            better = self._proposer.repack(found.sources, pack_thoroughly)
            yield from [better] if isinstance(better, Move) and better.saving > found.saving + LEAST_SAVING else ()
        yield found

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
