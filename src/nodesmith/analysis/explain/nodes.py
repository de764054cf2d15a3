"""Why each node is there."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from nodesmith.analysis.explain.result import NodeExplanation
from nodesmith.analysis.explain.what_if import STEPS_TO_PLACE, NodeWhatIf, WhatIfResult
from nodesmith.analysis.plan.billing import describe
from nodesmith.analysis.plan.node_reasons import NodeReasons, tidied
from nodesmith.analysis.plan.result import PlannedMove, PlannedNode, Removal, Round
from nodesmith.analysis.plan.waits import CLOSE, PRICE_WAITS, wait_among
from nodesmith.api.core.duration import format_duration
from nodesmith.api.karpenter import DRIFTED, EMPTY
from nodesmith.api.reasons import Reason, is_users_rule, with_fix
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import hourly_cost, idle_share
from nodesmith.planning.disruption.evaluate import NO_CHEAPER
from nodesmith.planning.nodes.drift import recorded_drift
from nodesmith.planning.rules.candidates import Candidate, DisruptionMethod
from nodesmith.planning.rules.not_ready import GOES_AFTER, is_not_ready
from nodesmith.planning.state import PlanningState

EFFORT_TO_PRICE, EFFORT_FOR_RISKS, EFFORT_TO_PROVE = 350_000, 100_000, 100_000  # steps
_SUMMARIES = {"Starting": "is starting", "NotManaged": "is not ours"}
_SUMMARIES |= dict.fromkeys(("Deleting", "Expired", "Draining"), "is on its way out")
_GRACE = "TakeoverGrace"
_IGNORED_BY_KARPENTER = (_GRACE, "BarePod", "WorkWouldBeLost", "Backoff", "ConsolidateAfter", "BudgetInUse")


@dataclass
class _NodeFindings:
    node: NodeState
    facts: PlannedNode
    rules: list[Reason]
    candidate: Candidate | None = None
    budget_reason: str = ""
    occupied: bool = False
    verdict: WhatIfResult = field(default_factory=WhatIfResult)
    risk: Reason | None = None
    remarks: list[Reason] = field(default_factory=list)


class NodeExplainer:
    """Explains nodes. It judges them as they are, and `items` is called once it is known which moves start now."""

    def __init__(
        self,
        planning: PlanningState,
        node_reasons: NodeReasons,
        nodes: Sequence[NodeState],
        draining: Mapping[str, PlannedNode],
    ) -> None:
        """`draining` describes the sources of running moves as they were before their pods were lifted."""
        self._node_reasons, self._cluster, self._draining = node_reasons, planning.cluster, draining
        self._cases = [self._open(planning, node) for node in nodes]
        self._able = list(filter(_can_be_priced, self._cases))
        self._states = dict(planning.cluster.nodes)
        self._first_to_go: dict[str, str] = {}  # by pool
        self._price(planning)

    @property
    def reasons(self) -> dict[str, list[Reason]]:
        return {c.node.name: tidied(c.node, [*c.rules, c.verdict.refusal, *c.remarks]) for c in self._cases}

    @property
    def unfinished(self) -> int:
        """The nodes that the effort did not suffice to price, or to prove a drain for."""
        return sum(bool(case.verdict.saving is None or case.verdict.unproved) for case in self._able)

    def items(self, now: Round) -> list[NodeExplanation]:
        moves, removal_of = now.moves, {removal.node: removal for removal in now.removals}
        deleted = (self._states[name] for name in removal_of)
        self._node_reasons.budgets.spend((n for n in deleted if n.node and n.node.initialized), DRIFTED)
        for move in moves:
            self._node_reasons.budgets.spend(map(self._states.__getitem__, move.remove), move.reason)
        move_of = {name: move for move in moves for name in move.remove}
        self._first_to_go = {self._states[name].pool_name: name for name in reversed(move_of)}
        evicting = any(move.waves or move.launches for move in moves)
        return [self._item(c, move_of.get(c.node.name), removal_of.get(c.node.name), evicting) for c in self._cases]

    def _open(self, planning: PlanningState, node: NodeState) -> _NodeFindings:
        found, facts = planning.candidate(node), self._draining.get(node.name) or describe(self._cluster, node)
        rules, remarks = self._node_reasons.of(node, found), self._node_reasons.remarks(node)
        if found is None:
            return _NodeFindings(node, facts, rules, remarks=remarks)
        occupied = (method := found.first_method) not in (DisruptionMethod.EMPTY, DisruptionMethod.NOT_READY)
        verdict = WhatIfResult() if occupied else WhatIfResult(saving=facts.price)
        return _NodeFindings(node, facts, rules, found, method.reason, occupied, verdict, remarks=remarks)

    def _price(self, planning: PlanningState) -> None:
        """Prices as many as the effort allows, those with the most money idle first."""
        cluster = self._cluster
        able = [(case, case.candidate) for case in self._able if case.candidate]
        able.sort(key=lambda pair: (-hourly_cost(cluster, pair[0].node) * idle_share(pair[0].node), pair[0].node.name))
        del able[EFFORT_TO_PRICE // STEPS_TO_PLACE + 1 :]
        what_if = NodeWhatIf(planning, [case.node for case, _ in able])

        def within(effort: int) -> Iterator[tuple[_NodeFindings, Candidate]]:
            limit = what_if.steps + effort
            return itertools.takewhile(lambda _: what_if.steps < limit, able)

        for case, candidate in within(EFFORT_TO_PRICE):
            case.verdict = what_if.evaluate(candidate)
        for case, candidate in within(EFFORT_FOR_RISKS):
            if case.verdict.unproved and all(why.code in _IGNORED_BY_KARPENTER for why in case.rules):
                case.risk = what_if.risk(candidate, case.verdict.unproved)
        able.sort(key=lambda pair: pair[0].risk is None)
        for case, candidate in within(EFFORT_TO_PROVE):
            if case.verdict.unproved:
                case.verdict = what_if.prove(candidate)

    def _item(
        self, case: _NodeFindings, move: PlannedMove | None, removal: Removal | None, others_go: bool
    ) -> NodeExplanation:
        facts = case.facts
        if removal:
            found = tidied(case.node, [removal.reason, *removal.waits_for])
            summary = "is deleted now, but its drain is held" if removal.waits_for else "goes now"
        else:
            reasons = [_going(case, move), move.waits_for] if move else [*self._staying(case, others_go), *case.remarks]
            found = tidied(case.node, [*reasons, case.risk])
            summary = _summary(case, move, found)
        assert facts.before is not None
        return NodeExplanation(
            name=facts.name,
            summary=summary,
            reasons=found,
            node_pool=facts.node_pool,
            instance_type=facts.instance_type,
            zone=facts.zone,
            capacity_type=facts.capacity_type,
            price=facts.price,
            allocatable=facts.allocatable,
            load=facts.before,
            going=move is not None or removal is not None,
            saving=case.verdict.saving,
            extras=facts.extras,
        )

    def _staying(self, case: _NodeFindings, others_go: bool) -> list[Reason | None]:
        """Returns why it stays. The takeover grace comes last, since a plan looks past it."""
        grace = [why for why in case.rules if why.code == _GRACE]
        found = [why for why in (*case.rules, case.verdict.refusal, case.verdict.wait) if why and why.code != _GRACE]
        if found or case.candidate is None:
            return [*found, *grace]
        if is_not_ready(case.node) and (other := self._node_reasons.budgets.not_ready_refusal(case.facts.node_pool)):
            return [other]
        if crowded_out := self._node_reasons.budgets.refusal(case.candidate.pool.name, case.budget_reason):
            return [self._after_the_first(case, crowded_out), *grace]
        if case.verdict.saving is None:
            return [_in_use(case.facts), *grace]
        if case.verdict.unproved:
            return [Reason("Removable", "no rule holds it, and on paper its pods have a cheaper place"), *grace]
        if others_go:
            return [Reason("OtherMoves", "it could go by itself, but other moves come first"), *grace]
        return [Reason("Removable", "no rule holds it, and its pods have another place"), *grace]

    def _after_the_first(self, case: _NodeFindings, why: Reason) -> Reason:
        """Adds to a budget's refusal that the nodes which use it up are going only in the plan."""
        if why.code != "BudgetInUse" or not (first := self._first_to_go.get(case.facts.node_pool)):
            return why
        fix = "wait for the plan's first moves, or raise the budget's nodes"
        message = f"{why.message}, counting those that the plan starts with, such as {first}"
        return replace(why, message=message, fix=fix)


def waits_with_others(item: NodeExplanation, wait: Reason | None) -> bool:
    """Whether the plan's `wait` for the node ends before any of its own, as that of a merge or a repacking can."""
    if wait is None or wait.code not in PRICE_WAITS or item.going:
        return False
    own = next((why for why in item.reasons if why.code in PRICE_WAITS), None)
    return own is None or bool(wait.until and (own.until is None or wait.until + CLOSE < own.until))


def with_shared_wait(item: NodeExplanation, wait: Reason, goes: datetime | None) -> NodeExplanation:
    """Gives the node that wait. Its move is not proved, so it has an end only if a later round removes the node."""
    own = next((why for why in item.reasons if why.code in PRICE_WAITS), None)
    if own and (goes is None or (own.until and own.until <= goes)):
        return item
    others = [why for why in item.reasons if why.code not in (*PRICE_WAITS, NO_CHEAPER, "InUse", "Removable")]
    summary = item.summary.replace("stays", "waits", 1)
    return replace(item, summary=summary, reasons=[with_fix(replace(wait, until=goes)), *others])


def _can_be_priced(case: _NodeFindings) -> bool:
    found = case.candidate
    return bool(found and case.occupied and (found.drifted or (not found.static and case.facts.price is not None)))


def _in_use(facts: PlannedNode) -> Reason:
    assert facts.before is not None
    used, size = facts.before.requested, facts.allocatable
    cpu, memory = used.cpu / (size.cpu or 1), used.memory / (size.memory or 1)
    message = f"no rule holds it, and its pods request {cpu:.0%} of its CPU and {memory:.0%} of its memory"
    return Reason("InUse", message)


def _going(case: _NodeFindings, move: PlannedMove) -> Reason:
    assert case.candidate is not None
    others = f", with {len(move.remove) - 1} more," if len(move.remove) > 1 else ""
    bought = ", ".join(launch.instance_type for launch in move.launches)
    if is_not_ready(case.node):
        message = f"it has not been Ready for {format_duration(GOES_AFTER)}"
    elif bought:
        message = f"it is replaced{others} by {bought}"
    elif not move.waves:
        message = "it runs no workload" + (", and other nodes have the room that it keeps" if case.occupied else "")
    else:
        message = "its pods fit on other nodes" + (", and cost nothing to evict" if move.reason == EMPTY else "")
    if drift := recorded_drift(case.candidate.claim):
        message += f", and it has drifted: {drift.message or drift.code}"
    return Reason(move.reason, message)


def _summary(case: _NodeFindings, move: PlannedMove | None, reasons: Sequence[Reason]) -> str:
    if move:
        return "goes once the takeover grace is over" if move.waits_for else "goes now"
    if case.candidate is None:
        return _SUMMARIES.get(reasons[0].code, "stays")
    held = "is held" if any(map(is_users_rule, reasons)) else "waits" if wait_among(reasons) else "stays"
    drift = recorded_drift(case.candidate.claim)
    return f"{held}, although it has drifted: {drift.message or drift.code}" if drift else held
