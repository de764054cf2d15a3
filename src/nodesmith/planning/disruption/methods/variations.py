"""The ways to carry out a proposed consolidation: as it is, with more room, or in part. Each needs its own proof."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nodesmith.api import keys
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.disruption.admit import OTHER_MOVES, prove
from nodesmith.planning.disruption.evaluate import MoveEvaluator
from nodesmith.planning.disruption.methods.proposals import MoveProposer
from nodesmith.planning.disruption.objective import LEAST_SAVING
from nodesmith.planning.moves.move import Move
from nodesmith.planning.proof.search import MOST_PODS_TO_STEER, Wave
from nodesmith.planning.rules.drain import tolerates_disruption

HEADROOMS = (0.0, 0.1, 0.25)  # a move with no proof buys this much more room, if that still saves money
TRIMS = 3  # how many sources of a merge are tried without, of those whose type it would buy again


class MoveVariations:
    """Works proposals out afresh, and proves them."""

    def __init__(self, evaluator: MoveEvaluator, proposer: MoveProposer, reason: str) -> None:
        self._evaluator, self._proposer, self._reason = evaluator, proposer, reason
        self._planning, self._cluster, self._price = evaluator.planning, evaluator.planning.cluster, proposer.price

    def proved(
        self, proposal: Move, removable: Sequence[NodeState], *, fresh: bool = False
    ) -> Iterator[tuple[Move, list[Wave]] | Reason]:
        """Yields each variation that has a proof, the best first, and last why the best of the others has none."""
        sources, failures, refusals = proposal.sources, list[Reason](), list[Reason]()
        attempts: Iterator[Move | Reason]
        if proposal.steered:
            attempts = itertools.chain([proposal] * fresh, map(self._proposer.repack, [sources]))
        else:
            attempts = self._replacements(proposal) if proposal.bought else self._deletions(sources, removable)
        for attempt in attempts:
            if isinstance(attempt, Reason):
                refusals.append(attempt)
                continue
            outcome = OTHER_MOVES if self._risks_harm(attempt.sources) else prove(self._planning, attempt)
            if not isinstance(outcome, Reason):
                yield attempt, outcome
                continue
            failures.append(outcome)
            if outcome is OTHER_MOVES and not attempt.placement.on_existing:
                break  # it needed no room but its own, so no variation will do better
        yield (*failures, *refusals, OTHER_MOVES)[0]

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
        return self.risks_an_outage(sources) or bool(planning.moves and planning.work_at_risk.lost_with(sources))

    def risks_an_outage(self, sources: Sequence[NodeState]) -> bool:
        """Whether two replicas that tolerate the taint could return to nodes that are going, and go down together."""
        if not any(map(_tolerant_owners, sources)):
            return False
        going = [*sources, *(node for node in self._cluster.nodes.values() if node.shape.leaving)]
        owners = [_tolerant_owners(node) for node in going]
        return any(own & other for i, own in enumerate(owners[: len(sources)]) if own for other in owners[i + 1 :])


@until_pods_change
def _tolerant_owners(node: NodeState) -> set[str]:
    pods = (state.pod for state in node.workloads)
    return {owner.uid for pod in pods if tolerates_disruption(pod) and (owner := pod.controller)}
