"""What a move did and saved, in logs, events and metrics."""

from collections.abc import Sequence
from itertools import islice

from nodesmith.api import kinds
from nodesmith.api.history import EXTENSION, FINISH, RESUMPTION, ROLLBACK
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, NodeClaim
from nodesmith.controllers.disruption.registry import Rollback, RunnerState
from nodesmith.controllers.disruption.replacements import real_cost
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.disruption.balanced import BALANCED_SCORE
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.move import Move, PodPlacement

MOST_CANDIDATE_EVENTS = 20  # of one move's sources. All of them get DisruptionTerminating
SCORE_BUCKETS = (0.1, 0.25, 0.33, 0.5, 1, 2, 5, 10)
_FAILURES = ("LaunchFailed", "ApiError", "Crash")  # other causes of a rollback are changes in the cluster


def method_of(plan: Move) -> tuple[str, str]:
    """Returns the labels `reason` and `consolidation_type`."""
    by_size = "multi" if len(plan.sources) > 1 else "single"
    return plan.reason.lower(), {DRIFTED: "", EMPTY: "empty"}.get(plan.reason, by_size)


class MoveReporter:
    """Reports one move, and keeps the account of what it has removed and bought."""

    def __init__(self, ctx: Context, state: RunnerState, removed_cost: float) -> None:
        """`removed_cost` is that of the sources that went before a restart."""
        self._ctx, self._state, plan = ctx, state, state.plan
        self._log = ctx.log.bind(move=state.plan.id, reason=plan.reason)
        self._reason, self._kind = method_of(plan)
        decision = "replace" if state.launched else "delete"
        self._labels = {"decision": decision, "reason": self._reason, "consolidation_type": self._kind}
        self._removed_cost = removed_cost
        self._began = False

    def started(self) -> None:
        ctx, state, plan = self._ctx, self._state, self._state.plan
        self._began = True
        self._log.info(
            "disrupting nodes",
            nodes=list(state.sources),
            launches=["/".join(launch.offering) for launch in plan.launches],
            pods=sum(map(len, plan.waves)),
            waves=len(plan.waves),
            steered=plan.steered,
            saving=round(plan.saving, 6),
            evictionCost=round(plan.eviction_cost, 6),
        )
        ctx.metrics.count("karpenter_voluntary_disruption_decisions_total", "Moves started.", 1, **self._labels)
        for pool in dict.fromkeys(claim.pool_name for claim in state.sources.values()):
            name = "karpenter_voluntary_disruption_decisions_by_nodepool_total"
            ctx.metrics.count(name, "Moves started, by the pools of their sources.", 1, **self._labels, nodepool=pool)
        meaning = "What the moves started were to save."
        self._add_saving("nodesmith_planned_saving_dollars_per_hour", meaning, plan.saving)
        if plan.reason == UNDERUTILIZED:
            self._emit_on_sources("ConsolidationCandidate", f"Chosen for {self._description()}")
            self._approved()
        for claim in state.sources.values():
            emit_on_node(ctx, claim, "DisruptionTerminating", f"Disrupting: {plan.reason}, in move {state.plan.id}")

    def resumed(self) -> None:
        self._began = True
        self._log.info("resuming move", nodes=list(self._state.sources))
        self._record(RESUMPTION, "Restart", "resumed", round(self._state.plan.saving, 6))

    def extended(self, launches: Sequence[Launch]) -> None:
        """Reports that a consolidation has launched beyond its plan."""
        cost, pods = round(PodPlacement(list(launches)).cost, 6), sum(len(launch.pods) for launch in launches)
        why = f"newcomers took the room of {pods} of its pods, which costs ${cost:.4g} an hour to buy again"
        self._log.info("extending move", why=why, launches=["/".join(launch.offering) for launch in launches])
        self._record(EXTENSION, "Newcomers", "extended", -cost, why)
        self._emit_on_sources("DisruptionExtended", f"Move {self._state.plan.id} goes on: {why}")

    def _approved(self) -> None:
        ctx, state = self._ctx, self._state
        names = dict.fromkeys(claim.pool_name for claim in state.sources.values())
        for pool in filter(None, (ctx.store.get(kinds.NODE_POOL, name) for name in names)):
            policy = pool.spec.disruption.consolidation_policy
            count_verdict(ctx, "approved", pool.name, policy)
            if (score := state.plan.scores.get(pool.name)) is None:
                continue
            labels = {"decision": "approved", "nodepool": pool.name, "policy": policy}
            meaning = "The scores of Balanced pools' moves."
            ctx.metrics.observe("karpenter_consolidation_score", meaning, score, SCORE_BUCKETS, **labels)
            message = f"It scores {score:.2f} and needs {BALANCED_SCORE}: {self._description()}"
            if len(state.plan.sources) == 1:
                self._emit_on_sources("ConsolidationApproved", message)
            else:
                ctx.events.normal(kinds.NODE_POOL, pool, "ConsolidationApproved", message)

    def _rejected(self, why: Rollback) -> None:
        name = "karpenter_voluntary_disruption_failed_validations_total"
        meaning = "Nodes whose consolidation was called off before it evicted a pod."
        self._ctx.metrics.count(name, meaning, len(self._state.sources), consolidation_type=self._kind)
        if self._state.plan.reason == UNDERUTILIZED:
            self._emit_on_sources("ConsolidationRejected", f"Called off {self._description()}, because {why.message}")

    def _emit_on_sources(self, reason: str, message: str) -> None:
        for claim in islice(self._state.sources.values(), MOST_CANDIDATE_EVENTS):
            emit_on_node(self._ctx, claim, reason, message)

    def _description(self) -> str:
        plan = self._state.plan
        change = f"{len(plan.sources)} removed, {len(self._state.launched)} launched"
        return f"move {self._state.plan.id} ({change}, saving ${plan.saving:.4g} an hour)"

    def check_saving(self) -> Rollback | None:
        """Returns a rollback if the move would now evict for a loss: a price has changed, or a source has gone."""
        state = self._state
        if state.plan.consolidates and state.launched and state.sources and not (state.evicting or state.extended):
            removed = sum(real_cost(self._ctx, claim) or 0 for claim in state.sources.values()) + self._removed_cost
            if (bought := self._bought()) >= removed:
                return Rollback("NoSaving", f"its replacements cost ${bought:.4g} an hour, against ${removed:.4g}")
        return None

    def lost(self, claim: NodeClaim) -> None:
        self._log.info("a source was deleted by other means", NodeClaim={"name": claim.name})
        self.removed(claim)

    def removed(self, claim: NodeClaim) -> None:
        self._removed_cost += real_cost(self._ctx, claim) or 0

    def finished(self, evictions: int) -> None:
        saving = round(self._realise(), 6)
        self._log.info("finished move", evictions=evictions, saving=saving)
        self._record(FINISH, self._state.plan.reason, "finished", saving)

    def rolled_back(self, why: Rollback) -> None:
        if self._state.plan.reason != DRIFTED and not self._state.evicting and why.code not in _FAILURES:
            self._rejected(why)
        if not self._began:
            return
        saving = round(self._realise(), 6)
        self._log.info("rolling back move", cause=why.code, why=why.message, saving=saving)
        self._record(ROLLBACK, why.code, "rolled back", saving, why.message)
        count = self._ctx.metrics.count
        count("nodesmith_rollbacks_total", "Moves rolled back.", reason=self._reason, cause=why.code)
        count("karpenter_voluntary_disruption_queue_failures_total", "Moves that failed.", 1, **self._labels)
        for claim in self._state.sources.values():
            emit_on_node(self._ctx, claim, "DisruptionRolledBack", f"Back in service, because {why.message}")

    def _record(self, kind: str, cause: str, outcome: str, saving: float, why: str = "") -> None:
        nodes = tuple(node.name for node in self._state.plan.sources)
        self._ctx.record(kind, cause, outcome, move=self._state.plan.id, nodes=nodes, saving=saving, why=why)

    def _bought(self) -> float:
        claims = (self._ctx.store.get(kinds.NODE_CLAIM, name) for name in self._state.launched)
        return sum(real_cost(self._ctx, claim) or 0 for claim in claims if claim)

    def _realise(self) -> float:
        saving = self._removed_cost - self._bought()
        self._add_saving("nodesmith_realised_saving_dollars_per_hour", "What the moves that ended did save.", saving)
        return saving

    def _add_saving(self, name: str, meaning: str, amount: float) -> None:
        # A gauge, because a move can also cost money.
        self._ctx.metrics.gauge(name, meaning, ["reason"]).labels(self._reason).inc(amount)


def count_verdict(ctx: Context, decision: str, pool: str, policy: str) -> None:
    meaning = "Consolidations started, and nodes that a Balanced pool has refused."
    ctx.metrics.count("karpenter_consolidation_moves_total", meaning, decision=decision, nodepool=pool, policy=policy)


def emit_on_node(ctx: Context, claim: NodeClaim, reason: str, message: str) -> bool:
    """Emits an event on both the claim and its node. Returns whether it was emitted, rather than held back."""
    for node in ctx.store.nodes_of(claim):
        ctx.events.normal(kinds.NODE, node, reason, message)
    return ctx.events.normal(kinds.NODE_CLAIM, claim, reason, message)
