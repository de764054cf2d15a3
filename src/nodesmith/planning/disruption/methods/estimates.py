"""What the search has worked out about sets of nodes, so that it works nothing out twice."""

from collections.abc import Sequence

from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, OTHER_MOVES
from nodesmith.planning.disruption.effort import TtlCache, cache_key
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.methods.proposals import MoveProposer, Sources
from nodesmith.planning.disruption.objective import Appraisal
from nodesmith.planning.moves.move import Move

_EXPENSIVE_REFUSALS = ("NoPlaceForPod", "NotBalanced", NO_SAFE_ORDER.code)


class MoveEstimates:
    """A cache of the moves that remove given nodes, which outlives the plan, and of their appraisals, which do not."""

    def __init__(
        self, evaluator: MoveEvaluator, proposer: MoveProposer, answers: TtlCache[Move | Reason], reason: str
    ) -> None:
        self._evaluator, self._proposer, self._answers, self._reason = evaluator, proposer, answers, reason
        self._appraisals: dict[Move, Appraisal] = {}
        self.fresh: set[Move] = set()
        """The repackings that were worked out since the last move started. They are slow to work out again."""
        self.many_candidates = False
        """Whether even quick refusals are kept while the cluster changes."""

    def note_a_start(self) -> None:
        """Forgets what depends on the nodes' free room, some of which a move has just taken."""
        self._appraisals, self.fresh = {}, set()

    def appraise(self, move: Move) -> Appraisal:
        if move not in self._appraisals:
            self._appraisals[move] = self._evaluator.objective.appraise(move)
        return self._appraisals[move]

    def estimate(self, sources: Sources, *, repacked: bool = False) -> Move | None:
        if (answer := self.known(sources, repacked=repacked)) is None:
            answer = self._proposer.repack(sources) if repacked else self._evaluator.evaluate(self._reason, sources)
            if answer is not NOT_YET_JUDGED:
                self.keep(sources, answer, repacked=repacked)
            if repacked and isinstance(answer, Move):
                self.fresh.add(answer)
        return answer if isinstance(answer, Move) else None

    def known(self, sources: Sequence[NodeState], *, repacked: bool = False) -> Move | Reason | None:
        known = self._answers.get((cache_key(sources), repacked))
        return None if isinstance(known, Move) and not set(known.sources) <= set(sources) else known

    def refusal(self, sources: Sequence[NodeState], *, repacked: bool = False) -> Reason | None:
        return known if isinstance(known := self.known(sources, repacked=repacked), Reason) else None

    def keep(self, sources: Sequence[NodeState], answer: Move | Reason, *, repacked: bool = False) -> None:
        expensive = self.many_candidates or repacked or isinstance(answer, Move) or answer.code in _EXPENSIVE_REFUSALS
        self._answers.keep((cache_key(sources), repacked), answer, expensive=expensive and answer is not OTHER_MOVES)
