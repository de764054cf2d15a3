"""What is left of each pool's disruption budgets, and whose turn it is to use it."""

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.rules.budgets import BudgetAllowance, allowance
from nodesmith.planning.rules.eviction import do_not_disrupt, pdb_refusal
from nodesmith.planning.rules.not_ready import NotReadyNodes, is_not_ready
from nodesmith.planning.rules.records import is_marked

DISRUPTION_REASONS = (EMPTY, DRIFTED, UNDERUTILIZED)
STARVED_AFTER = timedelta(minutes=10)
PRECEDENCE_LASTS = timedelta(minutes=2)

Waits = dict[tuple[str, str], datetime]
"""By pool and reason, since when other moves have kept the budget full."""


@dataclass
class _Account:
    initialized: int = 0
    passing: list[NodeState] = field(default_factory=list)
    """On their way out."""
    unready: list[NodeState] = field(default_factory=list)
    held: list[NodeState] = field(default_factory=list)
    """Deleted, and kept for longer than the drain timeout by a rule of the user's."""
    down: list[NodeState] = field(default_factory=list)
    """Not Ready for longer than that, with pods that do not run elsewhere."""

    def going(self, reason: str) -> list[NodeState]:
        return [*(() if reason == EMPTY else (*self.held, *self.down)), *self.unready, *self.passing]


class BudgetTracker:
    def __init__(
        self, cluster: Cluster, sources: Set[str], waits: Waits, watching_since: datetime | None = None
    ) -> None:
        """`sources` names the nodes of running moves. `waits` is kept up to date, and lasts from plan to plan."""
        self._cluster, self._waits, self._waits_before = cluster, waits, dict(waits)
        waits.clear()
        self._accounts: dict[str, _Account] = defaultdict(_Account)
        self.not_ready = NotReadyNodes(cluster, watching_since)
        self.changes_at: list[datetime] = []
        """When nodes that are not Ready stop counting."""
        self._allowances: dict[tuple[str, str], BudgetAllowance] = {}
        for node in cluster.nodes.values():
            if node.claim and node.node and node.node.initialized:
                account = self._accounts[node.pool_name]
                account.initialized += 1
                if node.shape.leaving or node.name in sources or is_marked(node.claim, [node.node]):
                    (account.held if _long_held(cluster, node) else account.passing).append(node)
                elif not node.node.ready:
                    self._note_not_ready(account, node)

    def _note_not_ready(self, account: _Account, node: NodeState) -> None:
        if self._cluster.now < (until := self.not_ready.counts_until(node)):
            account.unready.append(node)
            self.changes_at.append(until)
        elif self.not_ready.has_pods_down(node):
            account.down.append(node)

    def not_ready_and_going(self, pool: str) -> NodeState | None:
        return next(filter(is_not_ready, self._accounts[pool].passing), None)

    def allowance(self, pool: str, reason: str) -> BudgetAllowance:
        if (pool, reason) not in self._allowances:
            nodes = self._accounts[pool].initialized
            self._allowances[pool, reason] = allowance(self._cluster.pools[pool], reason, nodes, self._cluster.now)
        return self._allowances[pool, reason]

    def going(self, pool: str, reason: str) -> int:
        return len(self._accounts[pool].going(reason))

    def remaining(self, pool: str, reason: str) -> float:
        return self.allowance(pool, reason).remaining(self.going(pool, reason))

    def within_budget(self, nodes: Iterable[NodeState], reason: str) -> list[NodeState]:
        """The first of the nodes that may go together."""
        left: dict[str, float] = {}
        chosen = []
        for node in nodes:
            pool = node.pool_name
            if pool not in left:
                left[pool] = 0 if self._yields_to(pool, reason) else self.remaining(pool, reason)
            if left[pool] >= 1:
                left[pool] -= 1
                chosen.append(node)
        return chosen

    def spend(self, nodes: Iterable[NodeState], reason: str) -> None:
        for node in nodes:
            account = self._accounts[node.pool_name]
            self._waits_before.pop((node.pool_name, reason), None)
            for counted in (account.unready, account.down):
                if node in counted:
                    counted.remove(node)
            account.passing.append(node)

    def refusal(self, pool: str, reason: str) -> Reason | None:
        """Why no more of the pool's nodes may go for this reason now. Asking counts as waiting."""
        allowed, account, name = self.allowance(pool, reason), self._accounts[pool], f"nodepool/{pool}"
        if allowed.problem:
            return Reason("BudgetInvalid", f"nodepool {pool}: {allowed.problem}", name, fix="correct the budget")
        if self.remaining(pool, reason) >= 1:
            starved = self._yields_to(pool, reason)
            return (
                Reason(
                    "BudgetYielded",
                    f"nodepool {pool}'s budget is kept for {starved} nodes, which have waited long",
                    name,
                )
                if starved
                else None
            )
        rule = f"nodepool {pool}'s spec.disruption.budgets[{allowed.budget}]"
        if not allowed.nodes:
            return Reason("BudgetZero", f"{rule} allows no {reason} nodes to go", name, allowed.changes_at)
        going = account.going(reason)
        if len(going) - len(account.passing) < allowed.nodes:
            self._waits[pool, reason] = self._waits_before.get((pool, reason), self._cluster.now)
        # Nodes that pass through are not named: they change all the time, and need nobody's attention.
        blamed = going[0] if going[0] not in account.passing else None
        state = "is deleted but held by a PDB or do-not-disrupt" if blamed in account.held else "is not Ready"
        detail = f"node {blamed.name} {state}" if blamed else "other nodes are going"
        message = f"{rule} lets {allowed.nodes} go at once for {reason}, and {detail}"
        return Reason("BudgetInUse", message, f"node/{blamed.name}" if blamed else name, allowed.changes_at)

    def starved(self, pool: str) -> str:
        """The reason, if any, that has been kept out for so long that it has the budget to itself for a while."""
        for other in DISRUPTION_REASONS:
            if since := self._waits_before.get((pool, other)):
                waited = self._cluster.now - since
                if waited % (STARVED_AFTER + PRECEDENCE_LASTS) >= STARVED_AFTER:
                    return other
        return ""

    def _yields_to(self, pool: str, reason: str) -> str:
        return "" if (starved := self.starved(pool)) == reason else starved


def _long_held(cluster: Cluster, node: NodeState) -> bool:
    deleted = node.claim.metadata.deletion_timestamp if node.claim else None
    if deleted is None or cluster.now - deleted <= pool_settings(cluster.pools.get(node.pool_name)).drain_timeout:
        return False
    pods = (state.pod for state in node.pods.values())
    return any(
        do_not_disrupt(pod, cluster.now) or pdb_refusal(pod, cluster.pdbs_in(pod.metadata.namespace)) for pod in pods
    )
