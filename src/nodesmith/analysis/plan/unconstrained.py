"""An objective and budgets that hold no move back, for asking what a move would save."""

from collections.abc import Iterable

from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.objective import Appraisal, Objective
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.budgets import BudgetTracker


class NoWaits(Objective):
    """An objective for which every saving has waited long enough."""

    def appraise(self, move: Move, *, at_most: bool = False) -> Appraisal:
        return Appraisal(move.saving)


class NoBudgets(BudgetTracker):
    """Budgets that let any number of nodes go."""

    def within_budget(self, nodes: Iterable[NodeState], reason: str) -> list[NodeState]:
        return list(nodes)
