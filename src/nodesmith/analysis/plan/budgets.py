"""A pool's budgets one by one, where the ledger heeds only the strictest."""

from datetime import datetime

from msgspec.structs import replace

from nodesmith.api.karpenter import EMPTY, Budget, NodePool
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.planning.rules.budget_tracker import BudgetTracker
from nodesmith.planning.rules.budgets import BudgetAllowance, allowance

_FOR_NO_REASON = Budget(reasons=())


class Budgets(BudgetTracker):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, frozenset(), {})
        self._only: int | None = None

    def refusals(self, pool: str, reason: str) -> list[Reason]:
        """One from each budget that lets no more nodes go."""
        found = []
        for position in range(len(self._cluster.pools[pool].spec.disruption.budgets)):
            self._only = position
            found.append(self.refusal(pool, reason))
        self._only = None
        return list(filter(None, found))

    def allowance(self, pool: str, reason: str) -> BudgetAllowance:
        if self._only is None:
            return super().allowance(pool, reason)
        return self.allowance_at(with_only(self._cluster.pools[pool], self._only), reason, self._cluster.now)

    def allowance_at(self, pool: NodePool, reason: str, moment: datetime) -> BudgetAllowance:
        """If the pool then has as many nodes as now."""
        return allowance(pool, reason, self._accounts[pool.name].initialized, moment)

    def pinned(self, pool: NodePool) -> NodePool:
        """The pool with each percentage as the count that it comes to now."""

        def pin(budget: Budget) -> Budget:
            found = self.allowance_at(_with_budgets(pool, Budget(nodes=budget.nodes)), EMPTY, self._cluster.now)
            return budget if found.problem else replace(budget, nodes=str(found.nodes))

        return _with_budgets(pool, *map(pin, pool.spec.disruption.budgets))


def with_only(pool: NodePool, position: int) -> NodePool:
    """The pool as if that were its only budget, which keeps its place in the list."""
    return _with_budgets(pool, *[_FOR_NO_REASON] * position, pool.spec.disruption.budgets[position])


def _with_budgets(pool: NodePool, *budgets: Budget) -> NodePool:
    return replace(pool, spec=replace(pool.spec, disruption=replace(pool.spec.disruption, budgets=budgets)))
