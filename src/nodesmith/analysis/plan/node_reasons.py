"""Every reason that a node stays or is repaired, for `plan` and `explain`, and the user's rules ranked by cost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.departures import DepartureForecast
from nodesmith.analysis.plan.edits import has_expired
from nodesmith.analysis.plan.result import Blocker
from nodesmith.api import pause
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import DISRUPTION_REASON, DRIFTED, INITIALIZED, LAUNCHED, REGISTERED, NodeClaim
from nodesmith.api.reasons import Reason, is_users_rule, with_fix
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import idle_share
from nodesmith.planning.disruption.methods.drift import static_pool_blocker
from nodesmith.planning.disruption.plan import roll_pace
from nodesmith.planning.nodes.health import awaiting_repair, repair_blocker, unhealthy_condition
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.blockers import CONSOLIDATE_AFTER, blockers_of
from nodesmith.planning.rules.budgets import BudgetTracker
from nodesmith.planning.rules.candidates import Candidate, DisruptionMethod
from nodesmith.planning.rules.consolidatable import consolidatable_from
from nodesmith.planning.rules.eviction import termination_deadline
from nodesmith.planning.state import PlanningState


class NodeReasons:
    """The reasons that keep each node, short of a search. Use it while the planning state holds its places."""

    def __init__(self, planning: PlanningState) -> None:
        cluster, self._planning = planning.cluster, planning
        self.budgets = BudgetTracker(cluster, planning.not_ready)
        self._budget_refusals = cache(lambda pool, reason: self.budgets.each_refusal(cluster.pools[pool], reason))
        self._pace = cache(lambda pool: roll_pace(planning, cluster.pools[pool]))
        self._static_blocker = cache(lambda pool: static_pool_blocker(planning, pool))
        self._repairs = {found.node: found.reasons for found in repair_forecasts(cluster, planning.policy)}
        self._departures = DepartureForecast(cluster, planning.observed.missing_right)
        self._sources = {name for move in planning.moves for name in move.source_names}

    def of(self, node: NodeState, candidate: Candidate | None) -> list[Reason]:
        """Returns the reasons that would all have to be lifted for the node to go."""
        return tidied(node, self._of_candidate(candidate) if candidate else self._why_no_candidate(node))

    def remarks(self, node: NodeState) -> list[Reason]:
        """Returns what else bears on a node that stays."""
        return [*self._planning.buffer_room.reasons(node), *self._repairs.get(node, ())]

    def _of_candidate(self, candidate: Candidate) -> Iterator[Reason | None]:
        method, pool = candidate.first_method, candidate.pool.name
        for why in blockers_of(candidate, method, in_depth=True):
            if why.code == CONSOLIDATE_AFTER:
                why = replace(why, until=consolidatable_from(candidate.cluster, candidate.node, candidate.claim))
            yield why
        if method is DisruptionMethod.DRIFTED:
            yield from (self._static_blocker(pool) if candidate.static else None, self._pace(pool).refusal)
        # An empty node that has drifted may go under either budget.
        as_drifted = candidate.drifted and method is DisruptionMethod.EMPTY and not self._budget_refusals(pool, DRIFTED)
        if not (as_drifted or method is DisruptionMethod.SCALE_DOWN):
            yield from self._budget_refusals(pool, method.reason)

    def _why_no_candidate(self, node: NodeState) -> Iterable[Reason]:
        cluster, claim = self._planning.cluster, node.claim
        if claim is None:
            return [Reason("NotManaged", "no NodeClaim owns it, so it is not nodesmith's to remove")]
        if (pool := cluster.pools.get(node.pool_name)) and not cluster.manages(pool):
            message = f"nodepool {pool.name} refers to a {pool.class_ref.kind}, which is not this provider's"
            return [Reason("NodePoolUnmanaged", message, f"nodepool/{pool.name}")]
        if node.shape.leaving and node.name not in self._sources:
            return _deletion(cluster, node, claim, self._departures)
        if node.node is None or not node.node.initialized:
            return [_starting(claim)]
        if pool is None:
            which = f"nodepool {node.pool_name}, which does not exist" if node.pool_name else "no NodePool"
            message = f"its NodeClaim belongs to {which}, so no move takes it"
            return [Reason("NoNodePool", message, f"nodeclaim/{claim.name}", fix="delete the NodeClaim to remove it")]
        cause = claim.status.condition(DISRUPTION_REASON)
        message = "a move that is under way has marked it for removal" + (f" as {cause.reason}" if cause else "")
        return [self._planning.held_for_move(node) or Reason("Draining", message, f"nodeclaim/{claim.name}")]


def tidied(node: NodeState, reasons: Iterable[Reason | None]) -> list[Reason]:
    """Returns the reasons with their objects and fixes. A PDB is named once, for the pod that it blocks longest."""
    kept: dict[tuple[str, str], Reason] = {}
    for why in filter(None, reasons):
        key = why.code, why.object if why.object and why.object.startswith("pdb/") else why.message
        if key not in kept or _outlasts(why, kept[key]):
            kept[key] = why
    return [with_fix(why if why.object else replace(why, object=_ref(node))) for why in kept.values()]


def _outlasts(why: Reason, other: Reason) -> bool:
    return other.until is not None and (why.until is None or why.until > other.until)


def _ref(node: NodeState) -> str:
    return f"node/{node.name}" if node.node or not node.claim else f"nodeclaim/{node.claim.name}"


def _deletion(cluster: Cluster, node: NodeState, claim: NodeClaim, departures: DepartureForecast) -> Iterator[Reason]:
    deadline, name = termination_deadline(claim), f"nodeclaim/{claim.name}"
    if has_expired(claim, cluster.now):
        yield Reason("Expired", f"it is older than its expireAfter, {claim.spec.expire_after}", name, deadline)
    else:
        yield Reason("Deleting", "it is being deleted, and goes once it is drained", name, deadline)
    for pod in (state.pod for state in node.workloads):
        for why in departures.refusals(pod, claim):
            yield replace(why, until=min(filter(None, (why.until, deadline)), default=None))


def _starting(claim: NodeClaim) -> Reason:
    step = next((type_ for type_ in (LAUNCHED, REGISTERED) if not claim.status.is_true(type_)), INITIALIZED)
    condition = claim.status.condition(step)
    detail = f": {condition.message}" if condition and condition.message else ""
    return Reason("Starting", f"it is not yet {step.lower()}{detail}", f"nodeclaim/{claim.name}")


class BlockedNode(NamedTuple):
    """A node with one of the rules that block it."""

    node: str
    why: Reason
    culprit: str
    """The pods of one workload count as one."""
    price: float
    idle: float


def blocked_nodes(cluster: Cluster, reasons: Mapping[str, Iterable[Reason]]) -> Iterator[BlockedNode]:
    """Yields each of the user's rules on each node. `reasons` are by the name of the node."""
    for name in sorted(reasons):
        if rules := list(filter(is_users_rule, reasons[name])):
            price = cluster.price_of(cluster.nodes[name]) or 0
            idle = price * idle_share(cluster.nodes[name])
            yield from (BlockedNode(name, why, _culprit(cluster, why), price, idle) for why in rules)


def rank_blockers(blocked_by: Iterable[BlockedNode]) -> list[Blocker]:
    groups = grouped(blocked_by, lambda blocked: (blocked.why.code, blocked.culprit))
    return sorted(map(_blocker, groups.values()), key=lambda blocker: (-blocker.cost, -blocker.idle))


def _blocker(group: Sequence[BlockedNode]) -> Blocker:
    """Sums one rule over its nodes. It lasts until it lets the last of them go."""
    first, ends = group[0], [blocked.why.until for blocked in group]
    why = replace(first.why, until=max(filter(None, ends)) if all(ends) else None)
    if first.culprit and (others := len({blocked.why.object for blocked in group}) - 1):
        why = replace(why, message=f"{why.message} (and {others} more of {first.culprit})")
    nodes = {blocked.node: blocked for blocked in group}.values()
    return Blocker(why, [h.node for h in nodes], dollars(h.price for h in nodes), dollars(h.idle for h in nodes))


def _culprit(cluster: Cluster, why: Reason) -> str:
    if why.code == "SpotToSpotOff":
        return ""  # one gate for all nodes
    if why.code in (pause.PAUSED, pause.UNREADABLE):
        return why.fix or ""  # one switch holds every pause, and each is ended on its own
    kind, _, key = (why.object or "").partition("/")
    state = cluster.pods.all.get(key) if kind == "pod" else None
    if state and (owner := state.pod.controller):
        return f"{owner.kind} {state.pod.metadata.namespace}/{owner.name}"
    return why.object or ""


class RepairForecast(NamedTuple):
    """What node repair will do about one unhealthy node."""

    node: NodeState
    due: bool
    """Whether it is replaced now."""
    reasons: list[Reason]


def repair_forecasts(cluster: Cluster, policy: Policy) -> Iterator[RepairForecast]:
    """Yields one for each unhealthy node that is not already going by force."""
    now, joined = cluster.now, ((n, n.claim, n.node) for n in cluster.nodes.values())
    ours = [(state, claim, node) for state, claim, node in joined if claim and node and cluster.manages(claim)]
    fleet = [(claim, node) for _, claim, node in ours]
    one_of = {claim.pool_name: claim for claim, _ in fleet}

    def blocker_of(claim: NodeClaim) -> Reason | None:
        return repair_blocker(cluster.repair_after, claim, fleet, cluster.pause_config_map, now)

    blocker_in = cache(lambda pool: blocker_of(one_of[pool]))
    for state, claim, node in ours:
        deadline = termination_deadline(claim) if claim.deleting else None
        condition = unhealthy_condition(cluster.repair_after, node, now)
        if condition is None or (deadline and deadline <= now):
            continue
        sick, facts = awaiting_repair(node, condition), f"its condition {condition.type} is {condition.status}"
        if not policy.node_repair:
            message = f"{facts}, and no node is replaced by force while the feature gate NodeRepair is off"
            why = replace(sick, message=message, until=None, fix="add --feature-gates NodeRepair=true")
            yield RepairForecast(state, False, [why])
        elif blocker := blocker_in(claim.pool_name):
            blocker = blocker if claim.pool_name else blocker_of(claim) or blocker
            yield RepairForecast(state, False, [replace(sick, message=facts, until=None), blocker])
        elif now < condition.due:
            yield RepairForecast(state, False, [sick])
        else:
            message = f"{facts}, and has been for so long that it is replaced by force"
            yield RepairForecast(state, True, [replace(sick, message=message, until=None)])
