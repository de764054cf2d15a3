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
from nodesmith.planning.disruption.methods.repack import RepackingPlanner
from nodesmith.planning.disruption.objective import LEAST_SAVING, best_first, families, most_wasteful_first
from nodesmith.planning.disruption.placement import PlacementSimulation
from nodesmith.planning.moves.move import Move
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.budgets import BudgetTracker
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.records import is_as_repacked

MERGE_SIZES = (2, 3, 4, 6, 10, 16, 32)
HEADROOMS = (0.0, 0.1, 0.25)  # a move with no proof buys this much more room, if that still saves money
TRIMS = 3  # how many sources of a merge are tried without, of those whose type it would buy again
LONGEST_POSTPONEMENT = timedelta(minutes=2)  # about as long as pending pods wait for a new node
_EXPENSIVE_REFUSALS = ("NoPlaceForPod", "NotBalanced", "Repacked", NO_SAFE_ORDER.code)


class ConsolidationSearch:
    """One plan's search for deletions, replacements, merges and repackings, among nodes without blockers."""

    def __init__(self, evaluator: MoveEvaluator, budgets: BudgetTracker, cache: SearchCache, reason: str) -> None:
        self._evaluator, self._budgets, self._cache, self._reason = evaluator, budgets, cache, reason
        self._planning, self._effort, self._limits = evaluator.planning, evaluator.effort, evaluator.effort.limits
        self._cluster, self._answers, self._congestion = self._planning.cluster, cache.removals, cache.congestion
        self._many = False
        self.verdicts: dict[NodeState, Reason] = {}
        """For each node that stays."""

    def search(self, candidates: Sequence[NodeState], repacking: RepackingPlanner | None = None) -> list[Move]:
        """Returns the moves that start now, which the planning state then counts as running."""
        self._many = len(candidates) > self._limits.thorough_up_to
        if self._many and self._arrivals_come_first:
            self.verdicts |= dict.fromkeys(candidates, OTHER_MOVES)
            return []
        ranked = most_wasteful_first(self._cluster, candidates)
        if len(ranked) <= self._limits.compare_all_up_to:
            moves = self._compare(ranked, [found for node in ranked if (found := self._estimate([node]))], repacking)
        else:
            moves = self._in_bulk(ranked, repacking) or self._compare(ranked, self._first_estimates(ranked), None)
        for node in ranked:
            self.verdicts[node] = self._refusal([node]) or (OTHER_MOVES if moves else NOT_YET_JUDGED)
        return moves

    def recheck(self, candidates: Sequence[NodeState]) -> None:
        """Judges each node alone, and starts nothing. If one could go, the search counts as cut short."""
        self._many = True
        if self._first_estimates(candidates):
            self._effort.leave_untried()
        self.verdicts |= {node: self._refusal([node]) or NOT_YET_JUDGED for node in candidates}

    def _in_bulk(self, ranked: Sequence[NodeState], repacking: RepackingPlanner | None) -> list[Move]:
        """Starts one deletion of as many nodes as the budgets allow, or a repacking, without pricing each node."""
        plain = (node for node in ranked if node not in self._planning.buffer_room.placed)
        open_ = [n for n in plain if not (self._refusal([n]) or self._evaluator.without_room(self._reason, n))]
        affordable = self._budgets.within_budget(open_, self._reason)
        pods = itertools.accumulate(len(node.workloads) for node in affordable)
        removable = affordable[: max(1, sum(total <= self._limits.pods_in_a_deletion for total in pods))]
        # With many nodes to spare, the budgets may be all that limits it.
        if not (deletion := self._deletion_of(removable) if len(removable) < len(open_) else None):
            others = itertools.islice((node for node in open_ if node not in removable), self._limits.moves_to_compare)
            removable = self._jointly_removable([*removable, *others])
        deletion = deletion or self._deletion_of(removable)
        if (moves := self._repack(ranked, repacking, [deletion] if deletion else [])) or not deletion:
            return moves
        with self._effort.unmetered():
            untried = self._is_open(deletion.sources) and not self._refusal(deletion.sources)
            move = self._start(deletion, removable) if untried else None
        return [move] if move else []

    def _deletion_of(self, removable: Sequence[NodeState]) -> Move | None:
        """Returns the deletion of as many of the nodes as the budgets allow."""
        if not (together := self._budgets.within_budget(removable, self._reason)) or self._refusal(together):
            return None
        found = self._evaluator.evaluate(self._reason, together, removable=removable, may_launch=False)
        return found if isinstance(found, Move) else None

    def _first_estimates(self, ranked: Sequence[NodeState]) -> list[Move]:
        evaluator, estimates = self._evaluator, list[Move]()
        for node in (node for node in ranked if not self._refusal([node])):
            if why := evaluator.screen(self._reason, node):
                self._keep([node], why)
            elif len(estimates) >= self._limits.moves_to_compare or not self._effort.has_pods_left:
                self._effort.leave_untried()
            else:
                self._effort.spend_pods(len(node.workloads))
                estimates += filter(None, [self._estimate([node])])
        return estimates

    def _compare(
        self, ranked: Sequence[NodeState], estimates: list[Move], repacking: RepackingPlanner | None
    ) -> list[Move]:
        """Starts the best of these moves of single nodes, and of the larger moves that it adds to them."""
        deletable = [estimate.sources[0] for estimate in estimates if not estimate.bought]
        removable = self._jointly_removable(deletable)
        pairs = list(self._better_pairs(deletable, removable))
        for pair in pairs:
            removable = [*pair.sources, *(node for node in removable if node.pool_name != pair.sources[0].pool_name)]
        if len(self._budgets.within_budget(removable, self._reason)) > 1 and (deletion := self._deletion_of(removable)):
            estimates.append(deletion)
        deletions = [estimate for estimate in estimates if not (estimate.bought or self._refusal(estimate.sources))]
        repacked = self._repack(ranked, repacking, deletions, partial(self._has_no_safe_order, removable))
        free = (node for node in ranked if not (node.shape.leaving or self._congestion.get(node.pool_name)))
        estimates += self._merges([node for node in free if not is_as_repacked(node)])
        first = (pair for pair in pairs if not _is_outdone(pair, estimates))
        queue = itertools.chain(first, best_first([*estimates, *pairs]))
        untried = (move for move in queue if self._is_open(move.sources) and not self._refusal(move.sources))
        with self._effort.unmetered():
            started = (self._start(estimate, removable) for estimate in itertools.islice(untried, self._limits.proofs))
            moves = [*repacked, *filter(None, started)]
        if next(untried, None):
            self._effort.leave_untried()
        return moves

    def _repack(
        self,
        ranked: Sequence[NodeState],
        repacking: RepackingPlanner | None,
        deletions: Sequence[Move],
        is_futile: Callable[[Move], bool] = lambda estimate: False,
    ) -> list[Move]:
        """Starts one repacking at most, since the pods of two could take each other's places."""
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
                self._budgets.spend(proposal.sources, self._reason)
                return [accept(planning, proposal, outcome)]
            if outcome is not OTHER_MOVES:
                self._keep(proposal.sources, outcome)
            elif not planning.pending_pods and all(move.consolidates for move in planning.moves):
                for name in dict.fromkeys(node.pool_name for node in ranked):
                    self._congest(name)  # or smaller moves would keep it waiting, and move its pods first
        return []

    def _has_no_safe_order(self, removable: Sequence[NodeState], deletion: Move) -> bool:
        evaluate = partial(self._evaluator.evaluate, self._reason, deletion.sources, may_launch=False)
        answers = (evaluate(removable=own) for own in (removable, ()))
        return all(isinstance(found, Reason) or prove(self._planning, found) is NO_SAFE_ORDER for found in answers)

    def _congest(self, pool: str) -> None:
        version = self._planning.moving_pods_key()  # with the moves of this very plan
        self._congestion.refresh(version, self._cluster.now)
        self._congestion.keep(pool, OTHER_MOVES)

    @cached_property  # or the first partition would end the wait, and the second begin it again
    def _arrivals_come_first(self) -> bool:
        """Whether to wait for pods that are about to get new nodes and rearrange the free room. It ends in time."""
        cache, now = self._cache, self._cluster.now
        arriving = any(n.shape.starting and n not in self._planning.replacements for n in self._planning.assumed_pods)
        since = cache.postponed_since or now
        cache.postponed_since = since if arriving and now - since < LONGEST_POSTPONEMENT else None
        return cache.postponed_since is not None

    def _estimate(self, sources: Sequence[NodeState]) -> Move | None:
        if self._refusal(sources):
            return None
        if isinstance(known := self._answers.get(cache_key(sources)), Move) and known.sources == tuple(sources):
            return known
        answer = self._evaluator.evaluate(self._reason, sources)
        if answer is not NOT_YET_JUDGED:
            self._keep(sources, answer)
        return answer if isinstance(answer, Move) else None

    def _refusal(self, sources: Sequence[NodeState]) -> Reason | None:
        if isinstance(known := self._answers.get(cache_key(sources)), Reason):
            return known
        return next(filter(None, (self._congestion.get(node.pool_name) for node in sources)), None)

    def _keep(self, sources: Sequence[NodeState], answer: Move | Reason) -> None:
        expensive = self._many or (isinstance(answer, Reason) and answer.code in _EXPENSIVE_REFUSALS)
        self._answers.keep(cache_key(sources), answer, expensive=expensive and answer is not OTHER_MOVES)

    def _jointly_removable(self, nodes: Sequence[NodeState]) -> list[NodeState]:
        """Greedily picks nodes whose pods all fit on the remaining nodes, so that no pod is sent to the next to go."""
        cluster, removable = self._cluster, []
        if len(nodes) < 2:
            return list(nodes)
        assumed: dict[NodeState, list[Eviction]] = defaultdict(list)
        with cluster.trial():
            destinations = self._evaluator.destinations(self._reason, self._evaluator.avoided_by(nodes[:1]))
            free_capacity = FreeCapacityIndex.fullest_first(destinations)
            for node in nodes:
                with cluster.trial() as attempt:
                    for eviction in assumed[node]:
                        cluster.lift(eviction.pod, node)
                    evictions = [*assumed[node], *self._planning.vacate([node])]
                    rest = free_capacity.without([node.name])
                    simulation = PlacementSimulation(self._evaluator.options, evictions, rest)
                    if simulation.place():
                        attempt.keep()
                        free_capacity = rest
                        free_capacity.measure_again(simulation.placer.assumed_pods)
                        removable.append(node)
                        for host, pods in simulation.placer.assumed_pods.items():
                            assumed[host] += (Eviction(pod, node) for pod in pods)
        return removable

    def _better_pairs(self, deletable: Sequence[NodeState], removable: Sequence[NodeState]) -> Iterator[Move]:
        """Yields for each pool two nodes that save more than the greedy choice, which took the room they need."""
        for pool in dict.fromkeys(node.pool_name for node in deletable):
            nodes = [node for node in deletable if node.pool_name == pool]
            to_beat = self._price([node for node in removable if node.pool_name == pool]) + LEAST_SAVING
            first = nodes[: self._limits.every_pair_up_to]
            pairs = sorted(itertools.combinations(first, 2), key=self._price, reverse=True)
            costlier = (pair for pair in pairs if self._price(pair) > to_beat and not self._refusal(pair))
            evaluated = (self._evaluator.evaluate(self._reason, pair, may_launch=False) for pair in costlier)
            yield from itertools.islice((found for found in evaluated if isinstance(found, Move)), 1)

    def _price(self, nodes: Sequence[NodeState]) -> float:
        return sum(hourly_cost(self._cluster, node) for node in nodes)

    def _merges(self, ranked: Sequence[NodeState]) -> Iterator[Move]:
        """Yields merges of the most wasteful nodes of each family, in sets of growing size."""
        for family in families(ranked):
            affordable, best, misses = self._budgets.within_budget(family, self._reason), 0.0, 0
            for size in dict.fromkeys(min(size, len(affordable)) for size in MERGE_SIZES):
                estimate = self._estimate(affordable[:size]) if size > 1 else None
                if estimate is not None and estimate.saving > best + LEAST_SAVING:
                    best, misses = estimate.saving, 0
                    yield estimate
                elif self._many and (misses := misses + 1) == 2:
                    break
        if len(ranked) <= self._limits.every_pair_up_to:
            yield from filter(None, map(self._estimate, filter(self._is_open, itertools.combinations(ranked, 2))))

    def _is_open(self, sources: Sequence[NodeState]) -> bool:
        held = self._planning.assumed_pods
        if any(node.shape.leaving or node in held for node in sources):
            return False
        return len(self._budgets.within_budget(sources, self._reason)) == len(sources)

    def _start(self, estimate: Move, removable: Sequence[NodeState]) -> Move | None:
        """Tries the move, then the move with more room, or else less of it."""
        failures: list[Reason] = []
        refusals: list[Reason] = []
        attempts = self._replacements(estimate) if estimate.bought else self._deletions(estimate.sources, removable)
        for attempt in attempts:
            if isinstance(attempt, Reason):
                refusals.append(attempt)
                continue
            outcome = OTHER_MOVES if self._risks_harm(attempt.sources) else prove(self._planning, attempt)
            if not isinstance(outcome, Reason):
                self._budgets.spend(attempt.sources, self._reason)
                return accept(self._planning, attempt, outcome)
            failures.append(outcome)
            if outcome is OTHER_MOVES and not attempt.placement.on_existing:
                break  # it needed no room but its own, so no variation will do better
        why = (failures or refusals)[0]
        self._keep(estimate.sources, why)
        if why is OTHER_MOVES and self._many and self._planning.assumed_pods:
            for node in estimate.sources:
                self._congest(node.pool_name)
        return None

    def _replacements(self, estimate: Move) -> Iterator[Move | Reason]:
        first = self._trimmed(estimate)
        yield first
        if isinstance(first, Move):
            sources, choices = first.sources, (True, False) if first.placement.on_existing else (True,)
            price = self._price(sources)
            for headroom, existing in itertools.product(HEADROOMS, choices):
                if (headroom, existing) != (0, True) and first.placement.cost * (1 + headroom) < price:
                    yield self._evaluator.evaluate(self._reason, sources, use_existing=existing, headroom=headroom)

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


def _is_outdone(estimate: Move, others: Sequence[Move]) -> bool:
    """Whether some move within the same pools would save more."""
    pools = {node.pool_name for node in estimate.sources}
    greater = (other for other in others if other.saving > estimate.saving + LEAST_SAVING)
    return any(all(node.pool_name in pools for node in other.sources) for other in greater)


def _tolerant_owners(node: NodeState) -> set[str]:
    pods = (state.pod for state in node.workloads)
    return {owner.uid for pod in pods if tolerates_disruption(pod) and (owner := pod.controller)}
