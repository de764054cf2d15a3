"""Plays the controllers' decisions forward on a model, round by round, with every pod going where it was planned."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.analysis.plan import edits
from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.departures import DepartureForecast
from nodesmith.analysis.plan.node_reasons import repair_forecasts
from nodesmith.analysis.plan.result import (
    PlannedLaunch,
    PlannedMove,
    Proof,
    Removal,
    ReplicaGoingDown,
    Round,
    Unschedulable,
)
from nodesmith.analysis.plan.waits import CLOSE, next_moment, remembered, timed_blockers, waits_in
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, EMPTY
from nodesmith.api.kinds import NODE_POOL
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Change, Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.cluster.totals import DiskAndAddressCost
from nodesmith.planning.disruption.effort import SearchCache
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED
from nodesmith.planning.disruption.plan import DisruptionPlan, plan_disruption
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.move import Move
from nodesmith.planning.nodes.drift import grace_ends, recorded_drift
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_buffers, plan_provisioning
from nodesmith.planning.provisioning.static_pools import LAUNCHES_PER_PLAN, plan_static_pools
from nodesmith.planning.rules.budgets import BudgetTracker, with_fixed_budgets
from nodesmith.planning.rules.eviction import termination_deadline
from nodesmith.planning.rules.not_ready import NotReadyNodes
from nodesmith.planning.rules.rolls import RollHealth

MOST_STATIC_LAUNCHES = 5000
ROUND_TAKES = timedelta(minutes=1)  # at least, for nodes to start and pods to move
_TAKING_PODS = Reason("HeldForPod", "it holds places for pods that are on their way")


class Forecast:
    """What the controllers would do from now on, played round by round on a model, which it changes."""

    def __init__(self, model: Cluster, policy: Policy, observed: ObservedState, steps: int) -> None:
        """A step is one disruption plan."""
        self.model, self._policy, self.observed, self.steps_left = model, policy, observed, steps
        self._needed: set[str] = set()  # the running moves that a pending pod would have rolled back
        self.unschedulable: list[Unschedulable] = []
        self.shortfalls: dict[str, Reason] = {}
        """By static pool, why it is not at its replicas."""
        self.unfilled: Mapping[str, Sequence[Reason]] = {}
        """By buffer, why some of its room cannot be bought. All three are as of the last round."""
        self.last_plan: DisruptionPlan | None = None
        """The last disruption plan, if nothing has changed since."""
        self.settled = False
        self.moment = model.now
        """How far the waits have been played."""
        self.waits: dict[str, Reason] = {}
        """By node, the price or the rollout for which it waited when it was last judged."""
        self._changed = False
        self._evicted: defaultdict[str, list[Pod]] = defaultdict(list)  # in this round, by pool
        self._cache, self._cache_is_stale = SearchCache(), False
        self._numbers, self._static_launches = itertools.count(1), 0
        self._taking_pods: dict[str, Reason] = {}
        self._going: dict[str, None] = {}
        self._rolling, self._rolled = Counter[str](), Counter[str]()  # drifted nodes by pool, in this round and before
        self._graces = {name: until for name, pool in model.pools.items() if (until := grace_ends(pool, model.now))}
        self._apply(edits.without_grace(model.pools[name]) for name in self._graces)

    def play_round(self, but_not: Iterable[str] = ()) -> Round:
        """Plays all that can start before anything has to finish. Its nodes count against the budgets until its end.

        `but_not` names nodes to leave out of the search.
        """
        self._taking_pods, self._going = {}, {}
        self._rolling, self._rolled = Counter(), self._rolled + self._rolling
        late: list[Change] = []
        with self._budgets_pinned():
            removals = self._repair()
            static = self._resize(removals)
            launches = [*self._provision(static, late), *self._refill()]
            moves = self._search(dict.fromkeys(but_not, NOT_YET_JUDGED))
        self._apply(late)
        self._changed = self._finish_deletions() or bool(self._taking_pods or removals)
        self._note_whether_settled()
        self._record_changes()
        cost = dollars(self.model.price_of(node) or 0 for node in self.model.nodes.values())
        return Round(launches, moves, cost, removals, self.moment)

    def later_rounds(self, before_each: Callable[[], None] = lambda: None) -> Iterator[Round]:
        """Plays on after the first round until no wait or step is left, and yields the rounds that do something."""
        self.settled &= not self.observed.moves
        self._changed |= bool(self.observed.moves)
        while moment := self._next_round_at():
            self.settled = False
            if not self.steps_left:
                return
            before_each()
            self._finish_running_moves()
            self.moment = moment
            self.end_holds(by=moment)
            played = self.play_round()
            if played.launches or played.moves or played.removals:
                yield played

    def _next_round_at(self) -> datetime | None:
        if self._changed:
            return self.moment + ROUND_TAKES
        moment = next_moment(self.model, self.waits.values(), self.moment, self.steps_left)
        # A search that may have missed something is repeated, unless another is about to be due anyway.
        return moment if self.settled or (moment and moment <= self.moment + CLOSE) else self.moment

    def _record_changes(self) -> None:
        """Writes what the controllers would about the round's pods, so that the next moves wait as theirs would."""
        hosts = filter(None, map(self.model.nodes.get, self._taking_pods))
        self._apply(edits.after_pod_event(node, node.claim, self.moment) for node in hosts if node.claim)
        for change in remembered(self.model, self._evicted, self.moment):
            self._apply([change])
        self._evicted.clear()
        self.waits = {n: why for n, why in self.waits.items() if n in self.model.nodes and n not in self._taking_pods}

    def _note_evictions(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if pod.controller and not pod.deleting and (node := self.model.nodes.get(pod.spec.node_name)):
                self._evicted[node.pool_name].append(pod)

    @contextmanager
    def _budgets_pinned(self) -> Iterator[None]:
        """Fixes the percentages for a round, whose new nodes would not widen them until they are ready."""
        pools, budgets = dict(self.model.pools), BudgetTracker(self.model, NotReadyNodes(self.model))
        pinned = {name: with_fixed_budgets(pool, budgets.initialized(name)) for name, pool in pools.items()}
        self._apply(Change(NODE_POOL, name, pool) for name, pool in pinned.items())
        yield
        self._apply(Change(NODE_POOL, name, pool) for name, pool in pools.items())

    def _search(self, left_out: dict[str, Reason]) -> list[PlannedMove]:
        moves = []
        while self.steps_left > 0:
            self.steps_left -= 1
            backoffs = left_out | self._taking_pods
            ahead, rolls = self.moment - self.model.now, self._roll_health()
            observed = dataclasses.replace(self.observed, node_backoffs=backoffs, rolls=rolls, look_ahead=ahead)
            found = plan_disruption(self.model, self._policy, observed, self._cache)
            self.waits = waits_in(found, self.waits)
            moves += self._carry_out(found.moves)
            self.last_plan = None if found.moves else found
            if not found.cut_short:
                break
        return moves

    def _finish_running_moves(self) -> None:
        """Deletes the sources of the moves that were already running, unless something blocks their drains."""
        model, running = self.model, list[Move]()
        for move in self.observed.moves:
            sources = [model.nodes[name] for name in move.source_names if name in model.nodes]
            blocked = any(self._departures.blockers(state.pod) for node in sources for state in node.workloads)
            if move.id in self._needed or (blocked and not move.forced):
                running.append(move)
            else:
                self._apply(edits.deleted(node.claim, model.now) for node in sources if node.claim)
        self.observed = dataclasses.replace(self.observed, moves=running)

    def end_holds(self, by: datetime | None = None) -> None:
        """Ends the `consolidateAfter`s and rollouts that are over by then, or else all."""
        over = (blocker for blocker in timed_blockers(self.model) if by is None or blocker.until <= by)
        self._apply(change for blocker in over for change in blocker.ending)

    def _roll_health(self) -> dict[str, RollHealth]:
        """Returns the rolls' health, with every new node taken to pass at the end of its round."""
        return {pool: RollHealth(self._rolled[pool], self._rolling[pool]) for pool in self._rolled + self._rolling}

    def _note_whether_settled(self) -> None:
        """Notes whether it has settled. The cache keeps refusals, so that takes a search with an empty one."""
        self.settled = False
        if self._changed:
            self.last_plan, self._cache_is_stale = None, True
        elif self._cache_is_stale:
            self._cache, self._cache_is_stale = SearchCache(purchases=self._cache.purchases), False
        else:
            self.settled = self.last_plan is not None and not self.last_plan.cut_short

    def _repair(self) -> list[Removal]:
        model, policy = self.model, self._policy
        due = [found for found in repair_forecasts(model, policy) if found.due] if policy.node_repair else []
        if due:
            self._apply(edits.force_deleted(found.node.claim, model.now) for found in due if found.node.claim)
        return [self._removal(found.node, found.reasons[0]) for found in due]

    def _resize(self, removals: list[Removal]) -> list[PlannedLaunch]:
        """Adds the surplus nodes to `removals`. The controller launches a batch at a time, without waiting."""
        model, launches, again = self.model, list[PlannedLaunch](), True
        while again and any(pool.spec.replicas is not None for pool in model.pools.values()):
            plan, changes = plan_static_pools(model, self._policy, self.observed), list[Change]()
            wanted = Counter(launch.pool.name for launch in plan.launches)
            self.shortfalls, again = plan.shortfalls, LAUNCHES_PER_PLAN in wanted.values()
            if self._static_launches >= MOST_STATIC_LAUNCHES:
                self.shortfalls |= {pool: _beyond_the_plan(pool) for pool in wanted}
                plan.launches, again = [], False
            self._static_launches += len(plan.launches)
            launches += self._settle(plan.launches, {}, changes)
            self._apply([*changes, *(edits.deleted(node.claim, model.now) for node in plan.surplus if node.claim)])
            removals += (self._removal(node, _surplus(model, node)) for node in plan.surplus)
        return launches

    def _removal(self, node: NodeState, why: Reason) -> Removal:
        lost = sorted(state.pod.key for state in node.workloads if _is_bare(state.pod))
        return Removal(node.name, why, self.model.price_of(node) or 0, list(self._drain_refusals(node)), lost)

    def _refill(self) -> list[PlannedLaunch]:
        plan, changes = plan_buffers(self.model, self._policy, self.observed), list[Change]()
        self.unfilled = plan.refusals
        if launches := self._settle(plan.launches, {}, changes):
            self._apply(changes)
        return launches

    def _provision(self, static: Sequence[PlannedLaunch], late: list[Change]) -> list[PlannedLaunch]:
        """Returns the static pools' launches too, with the pods that land on them. Adds to `late` what waits."""
        plan, changes = plan_provisioning(self.model, self._policy, self.observed), list[Change]()
        self._needed.update(plan.roll_back)
        refused = sorted(plan.unschedulable, key=lambda item: item.pod.key)
        self.unschedulable = [Unschedulable(item.pod.key, list(item.reasons)) for item in refused]
        for state in self.model.unbound:
            if (name := state.pod.status.nominated_node_name) in self.model.nodes:
                changes += self._bindings(name, [state])
        launches = self._settle(plan.launches, {n: p for n, p in plan.held.items() if not n.shape.starting}, changes)
        # Those that wait for a node to start stay pending during the round, as they do for the controller.
        self._settle((), {node: pods for node, pods in plan.held.items() if node.shape.starting}, late)
        self._apply(changes)
        landed = {node.name: sorted(state.pod.key for state in pods) for node, pods in plan.held.items()}
        return [*(replace(launch, pods=landed.get(launch.name, [])) for launch in static), *launches]

    def _carry_out(self, moves: Sequence[Move]) -> list[PlannedMove]:
        changes: list[Change] = []
        planned = [
            self._describe(move, self._settle(move.launches, move.placement.on_existing, changes)) for move in moves
        ]
        for node in (node for move in moves for node in move.sources):
            assert node.claim is not None
            self._going[node.name] = None
            changes.append(edits.deleted(node.claim, self.model.now))
        self._rolling.update(node.pool_name for move in moves if move.reason == DRIFTED for node in move.sources)
        if moves:
            self._apply(changes)
            self._cache.congestion = SearchCache().congestion  # the pods that were in the way have arrived
        return planned

    def _settle(
        self,
        launches: Iterable[Launch],
        places: Mapping[NodeState, Sequence[PodState]],
        changes: list[Change],
    ) -> list[PlannedLaunch]:
        """Adds to `changes` the new nodes, and the pods in their places."""
        planned = []
        for launch in launches:
            name = self._new_name(launch)
            changes += edits.joined(launch, name, self.model.catalogues, self.moment)
            changes += self._bindings(name, launch.pods)
            pods = sorted(state.pod.key for state in launch.pods if not buffer_of(state.pod))
            buffers = dict(Counter(sorted(filter(None, (buffer_of(state.pod) for state in launch.pods)))))
            pool, static = launch.pool.name, launch.pool.spec.replicas is not None
            price, extras = dollars([launch.price]), DiskAndAddressCost.of([launch.extras])
            planned.append(PlannedLaunch(name, pool, *launch.offering, price, pods, static, buffers, extras))
        for node, placed in places.items():
            changes += self._bindings(node.name, placed)
        return planned

    def _bindings(self, node_name: str, pods: Iterable[PodState]) -> list[Change]:
        self._taking_pods[node_name] = _TAKING_PODS
        real = [state.pod for state in pods if not buffer_of(state.pod)]
        self._note_evictions(state.pod for pod in real if (state := self.model.pods.all.get(pod.key)))
        return [edits.bound(pod, node_name, self.moment) for pod in real]

    def _new_name(self, launch: Launch) -> str:
        names = (f"{launch.pool.name}-new-{number}" for number in self._numbers)
        return next(name for name in names if name not in self.model.nodes and name not in self.model.claims)

    def _describe(self, move: Move, launches: list[PlannedLaunch]) -> PlannedMove:
        removed = (self.model.price_of(node) or 0 for node in move.sources)
        drifts = (recorded_drift(node.claim) for node in move.sources if node.claim)
        pods = sorted((state.pod for node in move.sources for state in node.workloads), key=lambda pod: pod.key)
        leaving = self._departures.in_a_move(pods)
        return PlannedMove(
            reason=move.reason,
            remove=[node.name for node in move.sources],
            launches=launches,
            waves=[sorted(pod.key for pod in wave) for wave in move.waves],
            proof=_proof(move),
            saving=dollars([*removed, *(-launch.price for launch in launches)]),
            causes=list(dict.fromkeys(filter(None, drifts))),
            waits_for=self._grace(move),
            lost=sorted(pod.key for wave in move.waves for pod in wave if _is_bare(pod)),
            eviction_cost=dollars([move.eviction_cost]),
            successor_first=sorted(one.pod.key for one in leaving if one.detaches),
            goes_down=[ReplicaGoingDown(one.pod.key, one.goes_down) for one in leaving if one.goes_down],
        )

    def _grace(self, move: Move) -> Reason | None:
        graced = [
            node.pool_name for node in move.sources if self._graces.get(node.pool_name, self.moment) > self.moment
        ]
        if not graced or move.reason == DRIFTED or (move.reason == EMPTY and not move.waves):
            return None
        pool = max(graced, key=self._graces.__getitem__)
        message = f"nodepool {pool} was Karpenter's, so run holds this move until its takeover grace is over"
        fix = "set the pool's annotation nodesmith.dev/takeover-grace to 0s"
        return Reason("TakeoverGrace", message, f"nodepool/{pool}", self._graces[pool], fix)

    def _finish_deletions(self) -> bool:
        leaving = (node for node in self.model.nodes.values() if node.shape.leaving)
        going = [node for node in leaving if node.name in self._going or not any(self._drain_refusals(node))]
        self._note_evictions(state.pod for node in going for state in node.workloads)
        self._apply([change for node in going for change in edits.gone(node, self.model.pods.volumes)])
        return bool(going)

    def _drain_refusals(self, node: NodeState) -> Iterator[Reason]:
        model, deadline = self.model, termination_deadline(node.claim) if node.claim else None
        for pod in () if deadline and deadline <= model.now else (state.pod for state in node.workloads):
            yield from self._departures.refusals(pod, node.claim)[:1]

    def _apply(self, changes: Iterable[Change]) -> None:
        self.model.catch_up(list(changes), self.model.now)
        self._departures = DepartureForecast(self.model, self.observed.missing_right)


def _is_bare(pod: Pod) -> bool:
    return pod.controller is None and not pod.detached_from


def _surplus(model: Cluster, node: NodeState) -> Reason:
    pool = model.pools[node.pool_name]
    message = f"nodepool {pool.name} has more nodes than its replicas: {pool.spec.replicas}"
    return Reason("ScaledDown", message, f"nodepool/{pool.name}")


def _beyond_the_plan(pool: str) -> Reason:
    message = f"nodepool {pool} needs more nodes, but a plan stops after {MOST_STATIC_LAUNCHES:,} for static pools"
    return Reason("TooManyToPlan", message, f"nodepool/{pool}")


def _proof(move: Move) -> Proof:
    if move.forced and move.waves:
        return "forced"
    if move.reason == DRIFTED and move.waves:
        return "stepwise"
    return "fenced" if move.fenced else "proved"
