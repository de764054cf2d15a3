"""Disruption planning: runs each method in turn over the nodes that its blockers leave free."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.duration import format_duration
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.admit import OTHER_MOVES, accept
from nodesmith.planning.disruption.effort import BusyNode, SearchCache, SearchEffort, SearchLimits
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.methods.consolidation import ConsolidationSearch
from nodesmith.planning.disruption.methods.drift import DriftPlanner
from nodesmith.planning.disruption.methods.leftovers import excess_replacements, unused_replacements
from nodesmith.planning.disruption.placement import LaunchOptionsCache, samples_of
from nodesmith.planning.launch.limits import places_left, reservations_of
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.partitions import partitions
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools
from nodesmith.planning.rules.blockers import (
    CONSOLIDATE_AFTER,
    blockers_of,
    consolidation_switched_off,
    held_for_pod,
    is_blocked_while_empty,
)
from nodesmith.planning.rules.budgets import DISRUPTION_REASONS, BudgetTracker
from nodesmith.planning.rules.candidates import Candidate, DisruptionMethod
from nodesmith.planning.rules.consolidatable import consolidatable_at
from nodesmith.planning.rules.lost_work import at_risk_on, runs_to_completion
from nodesmith.planning.rules.not_ready import is_not_ready
from nodesmith.planning.rules.rolls import RollHealth, RollPace, pace_of, serves
from nodesmith.planning.state import PlanningState, planning_state

PRICINGS_WHILE_BUSY = 3  # most busy nodes go quiet by themselves, so they are priced only now and then
ONE_SCALE_DOWN = timedelta(seconds=30)  # it reaches the nodes within about this time of each other


@dataclass
class DisruptionPlan:
    """The moves to start now, and the reasons that the other nodes stay."""

    moves: list[Move] = field(default_factory=list)
    reasons: dict[NodeState, list[Reason]] = field(default_factory=dict)
    """For each pool's node that stays."""
    budgets: dict[tuple[str, str], tuple[float, int]] = field(default_factory=dict)
    """By pool and reason, how many more nodes may go and how many are going."""
    pools: list[NodePool] = field(default_factory=list)
    """As they were when their budgets were read."""
    eligible: Counter[str] = field(default_factory=Counter)
    look_again: datetime | None = None
    """When the answer may change although the cluster has not."""
    cut_short: bool = False
    postponed: bool = False
    """Whether some nodes wait for what happens to others."""
    only: Set[str] | None = None
    """The names of the nodes that were looked at, if not all were."""


def plan_disruption(
    cluster: Cluster,
    policy: Policy,
    observed: ObservedState,
    cache: SearchCache | None = None,
    only: Set[str] | None = None,
    limits: SearchLimits | None = None,
) -> DisruptionPlan:
    """Plans the removal of empty nodes, then drifted ones, then wasteful ones. The model is left as it was.

    With `only`, it looks at the nodes of those names and at any that hold places. A move in its answer, or an answer
    that is cut short, then says no more than that a full plan is due.
    """
    with planning_state(cluster, policy, observed.for_disruption()) as planning:
        planning.hold_places()
        if only is not None:
            only = {*only, *(node.name for node in (*planning.assumed_pods, *planning.buffer_room.placed))}
        effort = SearchEffort(limits or SearchLimits(), len(cluster.nodes))
        return _DisruptionPlanner(planning, cache or SearchCache(), effort, only).run()


def roll_pace(planning: PlanningState, pool: NodePool) -> RollPace:
    """Returns how many more of the pool's drifted nodes may start to drain."""
    nodes, drifts = planning.cluster.nodes, (move for move in planning.moves if move.reason == DRIFTED)
    draining = sum(name in nodes and nodes[name].pool_name == pool.name for m in drifts for name in m.source_names)
    return pace_of(pool, planning.observed.rolls.get(pool.name, RollHealth()), draining, planning.cluster)


def idle_nodes(planning: PlanningState, empty: Iterable[Candidate], enabled_pool: str = "") -> list[NodeState]:
    """Returns the empty nodes that will go in their own time, as if consolidation were on in `enabled_pool`.

    That includes nodes that are starting or are held for waiting pods, which may never come.
    """
    enabled = (c for c in empty if c.pool.name == enabled_pool or not c.consolidation_off)
    starting = (node for node in planning.destinations() if node.shape.starting and not node.workloads)
    unused = (n for n in starting if not planning.keeps_buffer_room(n) and n.pool_name not in planning.pools.static)
    return [*(c.node for c in enabled if not is_blocked_while_empty(c)), *unused]


class _DisruptionPlanner:
    def __init__(
        self, planning: PlanningState, cache: SearchCache, effort: SearchEffort, only: Set[str] | None
    ) -> None:
        self._planning, self._cache, self._effort = planning, cache, effort
        self._cluster, self._result = (cluster := planning.cluster), DisruptionPlan(only=only)
        self._budgets = BudgetTracker(cluster, planning.not_ready, cache.budget_waits)
        names = sorted(cluster.nodes.keys() if only is None else cluster.nodes.keys() & only)
        found = list(filter(None, (planning.candidate(cluster.nodes[name]) for name in names)))
        self._ready = [candidate for candidate in found if not is_not_ready(candidate.node)]
        self._not_ready = [candidate for candidate in found if is_not_ready(candidate.node)]
        self._options = LaunchOptionsCache(cluster, planning.pools, planning.policy, (c.node for c in self._ready))

    def run(self) -> DisruptionPlan:
        result, budgets, cache = self._result, self._budgets, self._cache
        self._explain_moves()
        self._remove_empty()
        self._remove_not_ready()
        self._replace_drifted()
        self._consolidate()
        self._remove_leftovers()
        for node in (candidate.node for candidate in (*self._ready, *self._not_ready)):
            if node.shape.leaving:
                result.reasons.pop(node, None)
            elif kept := self._planning.buffer_room.reasons(node):
                result.reasons[node] = [*kept, *result.reasons.get(node, ())]
        result.pools = list(filter(self._cluster.manages, self._cluster.pools.values()))
        result.cut_short, cache.budget_waits = self._effort.cut_short, budgets.waits
        pairs = [(pool.name, reason) for pool in result.pools for reason in DISRUPTION_REASONS]
        result.budgets = {pair: (budgets.remaining(*pair), budgets.going(*pair)) for pair in pairs}
        moments = [budgets.allowance(*pair).changes_at for pair in pairs]
        moments += (why.until for reasons in result.reasons.values() for why in reasons)
        moments += (
            *budgets.changes_at,
            *(own.next_stale_expiry for own in (cache.removals, cache.searches, cache.surveys, cache.replacements)),
        )
        result.look_again = min((when for when in moments if when and when > self._cluster.now), default=None)
        return result

    def _explain_moves(self) -> None:
        reasons, nodes = self._result.reasons, self._cluster.nodes
        for move in (move for move in self._planning.moves if move.waiting_for):
            for name in filter(nodes.__contains__, move.source_names):
                message = f"move {move.id} is draining it: {move.waiting_for}"
                reasons[nodes[name]] = [Reason("Draining", message, f"node/{name}")]
        reasons |= {node: [why] for node in self._planning.replacements if (why := self._planning.held_for_move(node))}

    def _staying(self, *, occupied: bool) -> Iterator[Candidate]:
        return (c for c in self._ready if not c.node.shape.leaving and c.occupied == occupied)

    def _keep(self, candidate: Candidate, reasons: Iterable[Reason | None]) -> bool:
        """Notes the reasons that the node stays, and returns whether there are any."""
        found = [why if why.object else replace(why, object=f"node/{candidate.node.name}") for why in reasons if why]
        if found:
            noted = self._result.reasons.setdefault(candidate.node, [])
            told = {(why.code, why.object, why.message) for why in noted}  # the first says when the wait ends
            noted += [why for why in dict.fromkeys(found) if (why.code, why.object, why.message) not in told]
        return bool(found)

    def _is_blocked(self, candidate: Candidate, method: DisruptionMethod) -> bool:
        return self._keep(candidate, blockers_of(candidate, method))

    def _wait_for_budget(self, candidates: Iterable[Candidate], reason: str) -> bool:
        """Notes the budgets' refusals for those that stay, and returns whether there are any."""
        refusals: dict[str, Reason | None] = {}
        for candidate in (candidate for candidate in candidates if not candidate.node.shape.leaving):
            if (pool := candidate.pool.name) not in refusals:
                refusals[pool] = self._budgets.refusal(pool, reason)
                self._budgets.note_waiting(pool, reason)
            self._keep(candidate, [refusals[pool]])
        return any(refusals.values())

    def _remove(self, candidates: Sequence[Candidate], reason: str) -> None:
        """Deletes as many as the budgets allow, with no drain before the deletion."""
        by_node = {candidate.node: candidate for candidate in candidates if not candidate.node.shape.leaving}
        for node in self._budgets.within_budget(by_node, reason):
            self._budgets.spend([node], reason)
            forced = by_node[node].forced or bool(by_node[node].pods)
            move = Move(reason, (node,), saving=hourly_cost(self._cluster, node), forced=forced)
            self._result.moves.append(accept(self._planning, move, ()))
        self._wait_for_budget(candidates, reason)

    def _remove_empty(self) -> None:
        free = [c for c in self._staying(occupied=False) if not self._is_blocked(c, DisruptionMethod.EMPTY)]
        free.sort(key=lambda candidate: -hourly_cost(self._cluster, candidate.node))
        self._result.eligible[EMPTY] += len(free)
        self._remove([candidate for candidate in free if not candidate.pinned], EMPTY)
        self._remove([candidate for candidate in free if candidate.drifted], DRIFTED)

    def _remove_not_ready(self) -> None:
        """Deletes them, one of a pool at a time. Their pods could not stop, so they are left to the termination."""
        for candidate in self._not_ready:
            blocked = self._is_blocked(candidate, DisruptionMethod.NOT_READY)
            if not (blocked or self._keep(candidate, [self._budgets.not_ready_refusal(candidate.pool.name)])):
                self._remove([candidate], EMPTY)

    def _remove_leftovers(self) -> None:
        """Deletes the replacements that rollbacks have left. It comes last, since a new move may want them."""
        empty = (c for c in self._staying(occupied=False) if keys.REPLACES in c.claim.metadata.annotations)
        free = [c for c in empty if not blockers_of(c, DisruptionMethod.UNUSED_REPLACEMENT)]
        for candidate in unused_replacements(self._cluster, free):
            self._remove([candidate], EMPTY)
        for candidates in excess_replacements(self._planning, self._staying(occupied=True)):
            for candidate in candidates:
                reason = UNDERUTILIZED if keys.CONSOLIDATES in candidate.claim.metadata.annotations else DRIFTED
                blocked = self._is_blocked(candidate, DisruptionMethod.EXCESS_REPLACEMENT)
                if not (self._wait_for_budget([candidate], reason) or blocked):
                    self._remove([candidate], EMPTY)
                    break

    def _replace_drifted(self) -> None:
        drifted = (candidate for candidate in self._staying(occupied=True) if candidate.drifted)
        free = (c for c in drifted if not self._is_blocked(c, DisruptionMethod.DRIFTED))
        batches = grouped(free, lambda candidate: (candidate.pool.name, candidate.forced))
        planning, cluster, refusals = self._planning, self._cluster, self._cache.replacements
        unplaced = [group.pods[0].pod.key for group in planning.unplaced_groups]
        refusals.refresh((_prices_version(cluster, planning.pools), cluster.revision, *unplaced), cluster.now)
        drift = DriftPlanner(planning, self._options, self._budgets, self._effort, refusals)
        for (_, forced), batch in batches.items():
            batch.sort(key=_drift_order)
            self._result.eligible[DRIFTED] += len(batch)
            nodes, pool = [candidate.node for candidate in batch], batch[0].pool
            self._result.moves += drift.roll(nodes, forced=forced, most=roll_pace(planning, pool).nodes)
            self._wait_for_budget(batch, DRIFTED)
            pace = roll_pace(planning, pool)
            for candidate in batch:
                self._keep(candidate, [pace.refusal])
                unjudged = None if candidate.node in self._result.reasons else NOT_YET_JUDGED
                self._keep(candidate, [drift.verdicts.get(candidate.node, unjudged)])

    def _consolidate(self) -> None:
        planning, cache, only = self._planning, self._cache, self._result.only
        self._refresh_caches(idle := idle_nodes(planning, self._staying(occupied=False)))
        evaluator = MoveEvaluator(planning, self._options, self._effort, cache.purchases, idle)
        was_busy = cache.busy
        cache.busy = {name: busy for name, busy in was_busy.items() if not (only is None or name in only)}
        batches: dict[str, list[Candidate]] = {EMPTY: [], UNDERUTILIZED: []}
        soon: dict[NodeState, datetime] = {}
        rolling = {candidate.pool.name: candidate.pool for candidate in self._ready if candidate.drifted}
        paces = {name: roll_pace(planning, pool) for name, pool in rolling.items()}
        for candidate in self._staying(occupied=True):
            method = candidate.consolidation_method
            if off := consolidation_switched_off(candidate, method):
                self._keep(candidate, [None if candidate.drifted else off])
            elif candidate.drifted and (unproven := paces[candidate.pool.name].refusal):
                self._keep(candidate, [unproven])  # consolidation would put its pods on the unproven image too
            elif not (found := blockers_of(candidate, method)):
                batches[method.reason].append(candidate)
            elif any(why.code != CONSOLIDATE_AFTER for why in found):
                self._keep(candidate, found)
            elif not self._keep(candidate, [self._while_busy(candidate, found[0], evaluator, was_busy)]):
                batches[method.reason].append(candidate)
            elif due := _soon_consolidatable(candidate):
                soon[candidate.node] = due
        for reason, batch in batches.items():
            self._result.eligible[reason] += len(batch)
            self._search(batch, reason, evaluator, soon if reason == UNDERUTILIZED else {})

    def _refresh_caches(self, idle: Sequence[NodeState]) -> None:
        cluster, planning, cache = self._cluster, self._planning, self._cache
        prices, moves = _prices_version(cluster, planning.pools), [(m.source_names, m.evicting) for m in planning.moves]
        unwanted = [node.name for node in (*idle, *filter(planning.is_about_to_drift, cluster.nodes.values()))]
        unwanted += (f"{node.name} {len(placeholders)}" for node, placeholders in planning.buffer_room.placed.items())
        cache.purchases.refresh(prices, cluster.now)
        cache.rates.refresh(prices, cluster.now)
        cache.gatherings.refresh(None, cluster.now)
        cache.congestion.refresh(planning.moving_pods_key(), cluster.now)
        for answers in (cache.removals, cache.proved, cache.searches, cache.surveys):
            answers.refresh((prices, cluster.revision, len(planning.pending_pods), *moves, *unwanted), cluster.now)

    def _search(
        self, batch: Sequence[Candidate], reason: str, evaluator: MoveEvaluator, soon: Mapping[NodeState, datetime]
    ) -> None:
        search = ConsolidationSearch(evaluator, self._budgets, self._cache, reason)
        firsts = self._budgets.within_budget({c.pool.name: c.node for c in batch}.values(), reason)
        with_budget = {node.pool_name for node in firsts}
        affordable = [candidate.node for candidate in batch if candidate.pool.name in with_budget]
        if self._result.only is not None:
            search.recheck(affordable)
            affordable = []
        for nodes, destinations in self._partitions(affordable):
            self._effort.grant_a_purchase()
            with evaluator.within(destinations):
                self._result.moves += map(evaluator.objective.priced, search.search(nodes, soon))
        self._result.postponed |= any(w is OTHER_MOVES or w.code == CONSOLIDATE_AFTER for w in search.verdicts.values())
        self._wait_for_budget(batch, reason)
        for candidate in batch:
            node = candidate.node
            self._keep(candidate, [*held_for_pod(candidate), search.verdicts.get(node), search.waits.get(node)])

    def _partitions(
        self, nodes: Sequence[NodeState]
    ) -> Iterator[tuple[Sequence[NodeState], Sequence[NodeState] | None]]:
        """Splits the nodes into groups of pools that are independent, each with the nodes that its pods accept."""
        if not (by_pool := grouped(nodes, lambda node: node.pool_name)):
            return
        classes = {pool: set[PodClass]().union(*map(samples_of, own)) for pool, own in by_pool.items()}
        for partition in partitions(classes, *self._planning.indexed_destinations()):
            yield [node for pool in partition.groups for node in by_pool[pool]], partition.nodes

    def _while_busy(
        self, candidate: Candidate, why: Reason, evaluator: MoveEvaluator, was_busy: dict[str, BusyNode]
    ) -> Reason | None:
        """Returns the `consolidateAfter` blocker, unless the node has been worth removing for long enough."""
        patience, node, now = candidate.settings.consolidate_busy_after, candidate.node, self._cluster.now
        if patience is None or any(map(runs_to_completion, at_risk_on(node))):
            return why
        since, priced_at = was_busy.get(node.name, (now, now))
        if now - priced_at >= patience / PRICINGS_WHILE_BUSY:
            found = evaluator.evaluate(candidate.consolidation_method.reason, [node])
            if found is not NOT_YET_JUDGED:
                since, priced_at = now if isinstance(found, Reason) else since, now
        self._cache.busy[node.name] = BusyNode(since, priced_at)
        if since == priced_at and patience:
            return why
        message = f"{why.message}, or until it has been worth removing for {format_duration(patience)}"
        return replace(why, message=message, until=since + patience) if now - since < patience else None


def _drift_order(candidate: Candidate) -> tuple[bool, bool, datetime, tuple[float, str]]:
    """Puts last the nodes with work to lose, and before them those that serve. Otherwise the oldest drift is first."""
    since = (condition := candidate.claim.status.condition(DRIFTED)) and condition.last_transition_time
    return any(candidate.lost_work()), serves(candidate.node), since or candidate.now, candidate.claim.age_order


def _soon_consolidatable(candidate: Candidate) -> datetime | None:
    due = (last := candidate.claim.status.last_pod_event_time) and consolidatable_at(candidate.pool, last)
    return due if due and due <= candidate.now + ONE_SCALE_DOWN else None


def _prices_version(cluster: Cluster, pools: LaunchablePools) -> Hashable:
    """Returns a cache key that changes whenever the price of some room might."""
    launching = [*pools.open, *(cluster.pools[name] for name, closure in pools.static.items() if not closure)]
    tables = (cluster.catalogues.table(pool.class_ref, pool.name) for pool in launching)
    return (
        tuple((pool.metadata.uid, pool.metadata.generation, pool_settings(pool)) for pool in launching),
        tuple((table, repr(table.real_sizes)) for table in tables if table),
        cluster.catalogues.unavailable,
        frozenset(cluster.catalogues.recently_failed),
        tuple(places_left(cluster, reservations_of(cluster, launching))),
        tuple(daemon.cls for daemon in cluster.pods.daemons.values()),
    )
