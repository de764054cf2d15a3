"""One look at every node: the moves to start now, and the reason that each other node stays."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, EMPTY, UNDERUTILIZED, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.planning.costs import disruption_cost, hourly_cost
from nodesmith.planning.disruption.admit import OTHER_MOVES, accept
from nodesmith.planning.disruption.effort import Busy, SearchCache
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED, MoveEvaluator
from nodesmith.planning.disruption.leftovers import excess, unused
from nodesmith.planning.disruption.methods.consolidation import TOO_MANY_TO_COMPARE, Consolidation
from nodesmith.planning.disruption.methods.drift import DriftPlanner
from nodesmith.planning.disruption.methods.repack import Repacking
from nodesmith.planning.disruption.placement import LaunchOptionsCache, samples_of
from nodesmith.planning.launch.limits import places_left, reservations_of
from nodesmith.planning.moves.move import Move, PodPlacement
from nodesmith.planning.moves.partitions import partitions
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools, launchable_pools
from nodesmith.planning.provisioning.pending_pods import immovable
from nodesmith.planning.provisioning.static_pools import gate_refusal
from nodesmith.planning.rules.blockers import Candidate, with_claims
from nodesmith.planning.rules.budget_tracker import DISRUPTION_REASONS, BudgetTracker
from nodesmith.planning.rules.lost_work import runs_to_completion
from nodesmith.planning.rules.not_ready import is_not_ready
from nodesmith.planning.rules.records import is_marked
from nodesmith.planning.rules.rolls import Pace, RollHealth, pace_of, serves
from nodesmith.planning.rules.work_at_risk import at_risk_on
from nodesmith.planning.state import PlanningState, planning_state

PRICINGS_WHILE_BUSY = 3


@dataclass
class DisruptionPlan:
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
    moves: Sequence[Move] = (),
    memory: SearchCache | None = None,
    paused: Mapping[str, Reason] | None = None,
    cooling: Mapping[str, Reason] | None = None,
    trials: Mapping[str, RollHealth] | None = None,
    only: Set[str] | None = None,
) -> DisruptionPlan:
    """Empty nodes go first, then drifted ones, then wasteful ones. The model is left as it was.

    `paused` are the pools that may not launch, and `cooling` the nodes that are to be left alone, by name.
    `trials` says how each pool's roll has gone. With `only`, it looks at those nodes and any that hold places.
    A move in its answer, or an answer that is cut short, then says no more than that a full survey is due.
    """
    memory = memory or SearchCache()
    ledger = BudgetTracker(
        cluster, {name for move in moves for name in move.source_names}, memory.waits, memory.watching_since
    )
    with planning_state(cluster, moves, memory.successor_sizes) as planning:
        planning.hold_places()
        only = (
            None
            if only is None
            else {*only, *(node.name for node in (*planning.placer.assumed_pods, *planning.buffer_room.placed))}
        )
        surveyor = _Surveyor(
            planning, ledger, policy, launchable_pools(cluster, paused or {}), memory, cooling or {}, only
        )
        return surveyor.run(trials or {})


class _Surveyor:
    def __init__(
        self,
        planning: PlanningState,
        ledger: BudgetTracker,
        policy: Policy,
        pools: LaunchablePools,
        memory: SearchCache,
        cooling: Mapping[str, Reason],
        only: Set[str] | None,
    ) -> None:
        self._cooling = cooling
        self._planning, self._ledger, self._memory = planning, ledger, memory
        self._cluster, self._result = planning.cluster, DisruptionPlan(only=only)
        self._pools = {name: pool for name, pool in self._cluster.pools.items() if self._cluster.manages(pool)}
        found, self._policy = list(self._find_candidates()), policy
        self._candidates = [candidate for candidate in found if not is_not_ready(candidate.node)]
        self._not_ready = [candidate for candidate in found if is_not_ready(candidate.node)]
        self._shop = LaunchOptionsCache(
            self._cluster, pools, policy, (candidate.node for candidate in self._candidates)
        )
        self._nominated = {state.pod.status.nominated_node_name: state for state in self._cluster.unbound}

    def run(self, trials: Mapping[str, RollHealth]) -> DisruptionPlan:
        result, ledger = self._result, self._ledger
        self._explain_moves()
        self._remove_empty()
        self._remove_not_ready()
        self._replace_drifted(trials)
        self._consolidate(trials)
        self._remove_leftovers()
        for candidate in (*self._candidates, *self._not_ready):
            if candidate.node.shape.leaving:
                result.reasons.pop(candidate.node, None)
            elif kept := self._planning.buffer_room.reasons(candidate.node):
                result.reasons[candidate.node] = [*kept, *result.reasons.get(candidate.node, ())]
        result.pools = list(self._pools.values())
        accounts = [(pool, reason) for pool in self._pools for reason in DISRUPTION_REASONS]
        result.budgets = {account: (ledger.remaining(*account), ledger.going(*account)) for account in accounts}
        moments = [ledger.allowance(*account).changes_at for account in accounts]
        moments += (why.until for reasons in result.reasons.values() for why in reasons)
        moments += (*ledger.changes_at, self._memory.removals.next_doubt, self._memory.replacements.next_doubt)
        result.look_again = min((when for when in moments if when and when > self._cluster.now), default=None)
        return result

    def _find_candidates(self) -> Iterator[Candidate]:
        cluster, coverage = self._cluster, self._planning.coverage
        names = cluster.nodes.keys() if self._result.only is None else cluster.nodes.keys() & self._result.only
        for node in map(cluster.nodes.__getitem__, sorted(names)):
            claim, pool = node.claim, self._pools.get(node.pool_name)
            if claim is None or pool is None or node.shape.leaving or node in self._planning.replacements:
                continue
            # Marks on a node that is in no move are about to be swept off, and new ones would go with them.
            if node.node and node.node.initialized and not is_marked(claim, [node.node]):
                yield Candidate(cluster, node, claim, pool, coverage)

    def _explain_moves(self) -> None:
        reasons, nodes = self._result.reasons, self._cluster.nodes
        for move in (party for party in self._planning.moves if party.waiting_for):
            for name in filter(nodes.__contains__, move.source_names):
                reasons[nodes[name]] = [
                    Reason("Draining", f"move {move.id} is draining it: {move.waiting_for}", f"node/{name}")
                ]
        for node, move_id in self._planning.replacements.items():
            if node.node and node.node.initialized and not node.shape.leaving:
                reasons[node] = [
                    Reason("HeldForMove", f"it holds places for the pods of move {move_id}", f"node/{node.name}")
                ]

    def _staying(self, empty: bool) -> Iterator[Candidate]:
        """A node of a static pool, or with a buffer's room, is wanted even without pods."""
        hosts, staying = self._planning.buffer_room.placed, (c for c in self._candidates if not c.node.shape.leaving)
        return (c for c in staying if (not (c.pods or c.static or c.node in hosts)) == empty)

    def _hold(self, candidate: Candidate, reasons: Iterable[Reason | None]) -> bool:
        """Notes the reasons, and returns whether there are any."""
        name = f"node/{candidate.node.name}"
        found = [why if why.object else replace(why, object=name) for why in reasons if why]
        if found:
            noted = self._result.reasons.setdefault(candidate.node, [])
            told = {(why.code, why.object, why.message) for why in noted}  # the first says when the wait ends
            noted += [why for why in dict.fromkeys(found) if (why.code, why.object, why.message) not in told]
        return bool(found)

    def _holds(self, candidate: Candidate, *, forced: bool = False) -> list[Reason | None]:
        node = candidate.node
        guest = self._nominated.get(node.name) or next(iter(self._planning.placer.assumed_pods.get(node, ())), None)
        held = _held_for(self._cluster, guest.pod) if guest else None
        unless_forced = () if forced else (*candidate.pod_holds, self._planning.missing_successors.hold(node))
        return [*candidate.node_holds, *unless_forced, held, self._cooling.get(node.name)]

    def _drain_holds(self, candidate: Candidate, *, forced: bool = False) -> list[Reason | None]:
        unmovable = (immovable(self._cluster, state) for state in with_claims(candidate.node))
        return [*self._holds(candidate, forced=forced), *candidate.drain_holds, *unmovable]

    def _consolidation_holds(self, candidate: Candidate) -> list[Reason | None]:
        lost = self._planning.work_at_risk.lost_with([candidate.node])
        return [*self._drain_holds(candidate), *candidate.consolidation_holds(), *lost]

    def _hold_by_budget(self, candidates: Iterable[Candidate], reason: str) -> None:
        refusals: dict[str, Reason | None] = {}
        for candidate in candidates:
            if not candidate.node.shape.leaving:
                if (pool := candidate.pool.name) not in refusals:
                    refusals[pool] = self._ledger.refusal(pool, reason)
                self._hold(candidate, [refusals[pool]])

    def _remove_empty(self) -> None:
        free = []
        for candidate in self._staying(empty=True):
            holds = self._holds(candidate, forced=candidate.forced)
            if not candidate.drifted and (candidate.consolidation_off or not candidate.calm):
                holds.append(candidate.switched_off() if candidate.consolidation_off else candidate.not_calm())
            if not self._hold(candidate, holds):
                free.append(candidate)
        free.sort(key=lambda candidate: -hourly_cost(self._cluster, candidate.node))
        self._result.eligible[EMPTY] += len(free)
        self._remove([candidate for candidate in free if not candidate.pinned], EMPTY)
        self._remove([candidate for candidate in free if candidate.drifted], DRIFTED)

    def _remove(self, candidates: Sequence[Candidate], reason: str) -> None:
        """As many as the budgets allow, with no drain before the deletion."""
        by_node = {candidate.node: candidate for candidate in candidates if not candidate.node.shape.leaving}
        for node in self._ledger.within_budget(by_node, reason):
            self._ledger.spend([node], reason)
            forced = by_node[node].forced or bool(by_node[node].pods)
            proposal = Move(reason, (node,), PodPlacement(), hourly_cost(self._cluster, node), forced=forced)
            self._result.moves.append(accept(self._planning, proposal, ()))
        self._hold_by_budget(candidates, reason)

    def _remove_not_ready(self) -> None:
        """One of a pool at a time. Its pods could not stop, so they are left to the termination."""
        ledger = self._ledger
        for candidate in self._not_ready:
            holds = [*self._holds(candidate, forced=candidate.forced), gate_refusal(candidate.pool, self._policy)]
            holds += (*ledger.not_ready.holds(candidate.node), *self._planning.work_at_risk.lost_with([candidate.node]))
            if self._hold(candidate, holds):
                continue
            if other := ledger.not_ready_and_going(candidate.pool.name):
                message = f"nodes that are not Ready go one at a time, and node {other.name} is going"
                self._hold(candidate, [Reason("NotReady", message, f"node/{other.name}")])
            else:
                self._remove([candidate], EMPTY)

    def _remove_leftovers(self) -> None:
        """Last of all, since a new move may want them."""
        planning, empty = self._planning, self._staying(empty=True)
        free = [c for c in empty if keys.REPLACES in c.claim.metadata.annotations and not any(self._holds(c))]
        for candidate in unused(self._cluster, free):
            self._remove([candidate], EMPTY)
        for candidates in excess(planning, self._staying(empty=False)):
            for candidate in candidates:
                reason = UNDERUTILIZED if keys.CONSOLIDATES in candidate.claim.metadata.annotations else DRIFTED
                holds = [*self._drain_holds(candidate), *planning.work_at_risk.lost_with([candidate.node])]
                if not self._hold(candidate, [*holds, self._ledger.refusal(candidate.pool.name, reason)]):
                    self._remove([candidate], EMPTY)
                    break

    def _replace_drifted(self, trials: Mapping[str, RollHealth]) -> None:
        batches: dict[tuple[str, bool], list[Candidate]] = defaultdict(list)
        work = self._planning.work_at_risk
        for candidate in self._staying(empty=False):
            if candidate.drifted:
                holds = self._drain_holds(candidate, forced=candidate.forced)
                holds += work.awaited_by_drift([candidate.node])
                if not self._hold(candidate, [*holds, None if candidate.forced else candidate.inseparable()]):
                    batches[candidate.pool.name, candidate.forced].append(candidate)
        cluster, refusals = self._cluster, self._memory.replacements
        rivals = [group.pods[0].pod.key for group in self._planning.unplaced_groups]
        refusals.refresh((_market_of(cluster, self._shop.pools), cluster.revision, *rivals), cluster.now)
        replacement = DriftPlanner(self._planning, self._shop, self._ledger, refusals)
        for (pool, forced), batch in batches.items():
            batch.sort(
                key=lambda c: (bool(work.lost_with([c.node])), serves(c.node), c.drifted_since, c.claim.age_order)
            )
            self._result.eligible[DRIFTED] += len(batch)
            nodes, pace = [candidate.node for candidate in batch], self._pace(pool, trials)
            self._result.moves += replacement.roll(nodes, forced=forced, most=pace.nodes)
            self._hold_by_budget(batch, DRIFTED)
            pace = self._pace(pool, trials)
            for candidate in batch:
                self._hold(candidate, [None if pace.nodes else pace.why])
                unjudged = None if candidate.node in self._result.reasons else NOT_YET_JUDGED
                self._hold(candidate, [replacement.verdicts.get(candidate.node, unjudged)])
        self._result.cut_short |= replacement.cut_short

    def _pace(self, pool: str, trials: Mapping[str, RollHealth]) -> Pace:
        nodes, moves = self._cluster.nodes, (party for party in self._planning.moves)
        sources = (nodes.get(name) for move in moves if move.reason == DRIFTED for name in move.source_names)
        draining = sum(node is not None and node.pool_name == pool for node in sources)
        return pace_of(self._pools[pool], trials.get(pool, RollHealth()), draining, self._cluster)

    def _consolidate(self, trials: Mapping[str, RollHealth]) -> None:
        # That includes nodes held for waiting pods, which may never come.
        idle = [c.node for c in self._staying(empty=True) if c.will_go_empty]
        hosts, static = self._planning.buffer_room.placed, self._shop.pools.static
        arriving = (node for node in self._planning.destinations() if node.shape.starting and not node.workloads)
        idle += (node for node in arriving if node not in hosts and node.pool_name not in static)
        self._recall(idle)
        quotes = MoveEvaluator(self._planning, self._shop, self._memory.purchases, idle)
        since_before, only = self._memory.busy, self._result.only
        self._memory.busy = {name: own for name, own in since_before.items() if only is not None and name not in only}
        batches: dict[str, list[Candidate]] = {EMPTY: [], UNDERUTILIZED: []}
        nearly_calm: list[NodeState] = []
        paces = {pool: self._pace(pool, trials) for pool in {c.pool.name for c in self._candidates if c.drifted}}
        for candidate in self._staying(empty=False):
            reason = EMPTY if disruption_cost(candidate.node) <= 1 and candidate.node not in hosts else UNDERUTILIZED
            only_empty = candidate.pool.spec.disruption.consolidation_policy == "WhenEmpty" and reason != EMPTY
            if candidate.consolidation_off or only_empty:
                self._hold(candidate, [None if candidate.drifted else candidate.switched_off()])
            elif candidate.drifted and not (pace := paces[candidate.pool.name]).nodes:
                self._hold(candidate, [pace.why])  # consolidation would put its pods on the unproven image too
            elif self._hold(candidate, self._consolidation_holds(candidate)):
                self._hold(candidate, [None if candidate.calm else candidate.not_calm()])
            elif candidate.calm or not self._hold(candidate, [self._busy(candidate, reason, quotes, since_before)]):
                batches[reason].append(candidate)
            elif candidate.nearly_calm:
                nearly_calm.append(candidate.node)
        for reason, batch in batches.items():
            self._result.eligible[reason] += len(batch)
            self._search(batch, reason, quotes, nearly_calm)
        self._result.cut_short |= quotes.cut_short

    def _recall(self, idle: Sequence[NodeState]) -> None:
        cluster, planning = self._cluster, self._planning
        market = _market_of(cluster, self._shop.pools)
        moves = [(party.source_names, party.evicting) for party in planning.moves]
        unwanted = [node.name for node in (*idle, *filter(planning.is_about_to_drift, cluster.nodes.values()))]
        unwanted += (f"{node.name} {len(placeholders)}" for node, placeholders in planning.buffer_room.placed.items())
        self._memory.purchases.refresh(market, cluster.now)
        self._memory.repackings.refresh(market, cluster.now)
        self._memory.congestion.refresh(planning.moving_pods_key(), cluster.now)
        self._memory.removals.refresh(
            (market, cluster.revision, len(planning.pending_pods), *moves, *unwanted), cluster.now
        )

    def _search(
        self, batch: Sequence[Candidate], reason: str, quotes: MoveEvaluator, nearly_calm: Sequence[NodeState]
    ) -> None:
        search = Consolidation(self._planning, self._shop, quotes, self._ledger, self._memory, reason)
        firsts = self._ledger.within_budget({c.pool.name: c.node for c in batch}.values(), reason)
        with_budget = {node.pool_name for node in firsts}
        affordable = [candidate.node for candidate in batch if candidate.pool.name in with_budget]
        repacking = Repacking(self._shop, quotes, self._ledger, self._memory, nearly_calm)
        if self._result.only is not None:
            search.glance(affordable)
            affordable = []
        plain = (node for node in affordable if node not in self._planning.buffer_room.placed)
        repacking.assess([n for n in plain if reason != EMPTY and not self._memory.congestion.get(n.pool_name)])
        for nodes, destinations in self._parted([n for n in affordable if n.pool_name not in repacking.waiting]):
            quotes.focus(destinations)
            self._result.moves += search.search(nodes, repacking)
        quotes.focus(None)
        self._result.postponed |= bool(repacking.waiting) or any(why is OTHER_MOVES for why in search.verdicts.values())
        self._hold_by_budget(batch, reason)
        for candidate in batch:
            waiting = repacking.waiting.get(candidate.pool.name)
            self._hold(candidate, [*self._holds(candidate), search.verdicts.get(candidate.node, waiting)])

    def _parted(self, nodes: Sequence[NodeState]) -> Iterator[tuple[Sequence[NodeState], Sequence[NodeState] | None]]:
        """Many nodes are searched an island of pools at a time, each with the nodes that its pods accept."""
        if len(nodes) <= TOO_MANY_TO_COMPARE:
            yield from [(nodes, None)] if nodes else ()
            return
        by_pool: dict[str, list[NodeState]] = defaultdict(list)
        for node in nodes:
            by_pool[node.pool_name].append(node)
        classes = {pool: set[PodClass]().union(*map(samples_of, own)) for pool, own in by_pool.items()}
        for island in partitions(classes, *self._planning.indexed_destinations()):
            yield [node for pool in island.groups for node in by_pool[pool]], island.nodes

    def _busy(self, candidate: Candidate, reason: str, quotes: MoveEvaluator, since_before: Busy) -> Reason | None:
        """Pods keep coming and going. That holds the node only until it has been worth removing for long enough."""
        patience, name, now = candidate.settings.consolidate_busy_after, candidate.node.name, self._cluster.now
        if patience is None or any(map(runs_to_completion, at_risk_on(candidate.node))):
            return candidate.not_calm()
        # Most nodes calm down by themselves, so they are priced only now and then.
        since, priced_at = since_before.get(name, (now, now))
        if now - priced_at >= patience / PRICINGS_WHILE_BUSY:
            found = quotes.quote(reason, [candidate.node])
            if found is not NOT_YET_JUDGED:
                since, priced_at = now if isinstance(found, Reason) else since, now
        self._memory.busy[name] = since, priced_at
        if since == priced_at and patience:
            return candidate.not_calm()
        if now - since >= patience:
            return None
        why = candidate.not_calm()
        message = f"{why.message}, or until it has been worth removing for {format_duration(patience)}"
        return replace(why, message=message, until=since + patience)


def _held_for(cluster: Cluster, pod: Pod) -> Reason:
    if (owner := pod.controller) is None or pod.key in cluster.pods.all:
        return Reason("HeldForPod", f"it holds a place for pod {pod.key}", f"pod/{pod.key}")
    key = f"{pod.metadata.namespace}/{owner.name}"
    message = f"it holds a place for a pod that {owner.kind} {key} has yet to create"
    return Reason("HeldForPod", message, f"{owner.kind.lower()}/{key}")


def _market_of(cluster: Cluster, pools: LaunchablePools) -> Hashable:
    """Changes whenever the price of some room might."""
    selling = [*pools.open, *(cluster.pools[name] for name, closure in pools.static.items() if not closure)]
    tables = (cluster.catalogues.table(pool.class_ref, pool.name) for pool in selling)
    return (
        tuple((pool.metadata.uid, pool.metadata.generation, pool_settings(pool)) for pool in selling),
        tuple((table, repr(table.real_sizes)) for table in tables if table),
        cluster.catalogues.unavailable,
        frozenset(cluster.catalogues.recently_failed),
        tuple(places_left(cluster, reservations_of(cluster, selling))),
        tuple(daemon.cls for daemon in cluster.pods.daemons.values()),
    )
