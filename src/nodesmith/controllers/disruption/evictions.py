"""Gets a move's pods off its sources: wave by wave by eviction or, for those that came back, with their node."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, filterfalse

from nodesmith.api import kinds
from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.pods import Pod, owner_of, workload_of
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.pool_settings import FORCE, PoolSettings, pool_settings
from nodesmith.controllers.disruption import marks
from nodesmith.controllers.disruption.marks import with_retries
from nodesmith.controllers.disruption.registry import MoveRegistry, Rollback, RunnerState, source_node
from nodesmith.controllers.nodeclaim.draining import Drainer
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.requests import all_of
from nodesmith.planning.disruption.cancellation import stop_order
from nodesmith.planning.disruption.next_wave import NOT_YET
from nodesmith.planning.placement.demand import LEAD_TIME
from nodesmith.planning.rules.departures import Departure, Departures, DrainTerms
from nodesmith.planning.rules.detached import awaited_by
from nodesmith.planning.rules.drain import OVERDUE_AFTER, is_critical, tolerates_disruption, with_last_call
from nodesmith.planning.rules.eviction import EvictionVerdict, covering, do_not_disrupt, termination_deadline


class MoveEvictor:
    """Evicts one move's pods, and knows which may go, why the others stay, and when the drain has stalled."""

    def __init__(self, ctx: Context, state: RunnerState, registry: MoveRegistry, idle_since: datetime | None) -> None:
        """A resumed move may have been `idle_since` an earlier restart."""
        self._ctx, self._state, self._registry, self._replicas = ctx, state, registry, registry.replicas
        self._drainer = Drainer(ctx, state.plan.reason, state.plan.id, round(state.plan.saving, 6))
        self._forced_on: set[str] = set()
        self._last_call: set[str] = set()
        self.count = self._stopping = 0
        self.patient = True
        """Whether the drain has never yet stood still for half of its timeout."""
        self._progress_at = idle_since or ctx.clock.now()
        self._attempts_before: dict[str, int] = {}

    def remaining(self, node_names: Iterable[str]) -> list[Pod]:
        """The pods that need a place before the nodes can go. Any others are left to the termination."""
        pods = (pod for name in node_names for pod in self._ctx.store.pods_on(name))
        return [pod for pod in pods if pod.is_workload and pod.controller and not pod.deleting]

    def detached(self) -> list[Pod]:
        pods = (pod for name in self._state.sources for pod in self._ctx.store.pods_on(name))
        return [pod for pod in pods if pod.detached_from and not pod.deleting]

    def drained(self) -> list[str]:
        serving = {pod.spec.node_name for pod in self.detached()}
        return [name for name in self._state.sources if not (name in serving or self.remaining([name]))]

    def evictable(self) -> list[Departure]:
        """The pods that are worth asking for now, each as if it were the only one."""
        return [d for d in self._turns() if not (d.wait or self._ahead_of(d.pod)) and self._may_ask(d)]

    def _turns(self) -> list[Departure]:
        pods = (pod for pod in self.remaining(self._state.sources) if pod.metadata.uid not in self._state.returned)
        departures = self._departures()
        return [departures.of(pod, may_wait=pod.spec.node_name not in self._forced_on) for pod in pods]

    def _departures(self) -> Departures:
        plan = self._state.plan
        return self._replicas.departures(DrainTerms(plan.began, self.patient, plan.consolidates))

    def made_progress(self) -> None:
        self._progress_at = self._ctx.clock.now()
        self._attempts_before = {uid: refusal.attempts for uid, refusal in self._drainer.refusals.items()}

    def extend_deadline(self, by: timedelta) -> None:
        self._progress_at += by

    def blocker(self) -> str:
        """Why the pods that are left are not going."""
        pods, refusals = self.remaining(self._state.sources), self._drainer.refusals
        order, turns = ((pod, self._ahead_of(pod)) for pod in pods), self._turns()
        messages = chain(
            (awaited_by(pod, self._replicas.siblings_of(pod)) for pod in self.detached()),
            (f"pod {pod.key} waits for its operator to move it" for pod in pods if self._has_an_operator(pod)),
            (turn.wait.message for turn in turns if turn.wait),
            (why.message for pod in pods if (why := self._verdict(pod).pdb_refusal)),
            (f"pod {pod.key}: {refusal.message}" for pod in pods if (refusal := refusals.get(pod.metadata.uid))),
            (f"pod {pod.key} is critical, and goes once pod {other.key} has stopped" for pod, other in order if other),
        )
        return next(messages, NOT_YET.why)

    async def evict(self, pods: Sequence[Pod], check: Callable[[], Rollback | None]) -> Rollback | None:
        """Evicts a wave whose successors are already expected, unless `check` gives a rollback at the last moment."""
        ctx, state = self._ctx, self._state
        hosts = [name for name in dict.fromkeys(pod.spec.node_name for pod in pods) if name in state.sources]
        hosts = list(filterfalse(self._replicas.needs_load_balancers, hosts))
        await asyncio.gather(*(with_retries(partial(marks.exclude_from_load_balancers, ctx, name)) for name in hosts))
        for name in dict.fromkeys(pod.spec.node_name for pod in pods if tolerates_disruption(pod)):
            if name in state.sources and name not in self._last_call:  # so that the termination does not evict it again
                await with_retries(partial(marks.annotate, ctx, state.sources[name], with_last_call(ctx.clock.now())))
                self._last_call.add(name)
        if rollback := check():
            return rollback
        # Other moves may have taken siblings since the wave was planned, and any part of a wave is safe.
        departures, current = self._departures(), {pod.metadata.uid: pod for pod in self.remaining(state.sources)}
        still_here = filter(None, (current.get(pod.metadata.uid) for pod in pods))
        turns = [departures.take(pod, may_wait=pod.spec.node_name not in self._forced_on) for pod in still_here]
        going = [(turn, self._must_bypass(turn)) for turn in turns if not turn.wait]
        before = self.count
        with self._replicas.asking(turn for turn, _ in going):
            await all_of(self._remove(turn, past_pdbs=False) for turn, bypass in going if not bypass)
            await all_of(self._remove(turn, past_pdbs=True) for turn, bypass in going if bypass)
        if self.count > before:
            self.made_progress()
        return None

    async def _remove(self, departure: Departure, *, past_pdbs: bool) -> None:
        pod = departure.pod
        async with self._registry.eviction_slots:
            name = pod.spec.node_name
            claim, node = self._state.sources.get(name), self._ctx.store.get(kinds.NODE, name)
            if claim and node and stop_order(self._state.plan, source_node(self._ctx, claim, node)):
                return  # the runner's next check rolls the move back
            if past_pdbs:
                await self._drainer.delete([pod], "its pool's settings let the drain go on")
            else:
                await self._drainer.send_off(departure, self._replicas)
        self.count += pod.metadata.uid not in self._drainer.refusals

    def enforce_deadline(self, waiting_for: str) -> Rollback | None:
        """Once the drain has stalled, forces it where the user chose that, and otherwise returns a rollback."""
        idle = self._ctx.clock.now() - self._idle_since()
        for name in self._state.sources:
            settings, forced = self._settings(name), name in self._forced_on
            self.patient &= 2 * idle < settings.drain_timeout
            timed_out = idle >= settings.drain_timeout * (2 if forced else 1)
            if not timed_out and (forced or self._most_refusals(name) < (settings.max_eviction_attempts or math.inf)):
                continue
            if settings.on_drain_timeout == FORCE and not forced:
                self._forced_on.add(name)
                self._state.changed.set()
                continue
            timeout = format_duration(settings.drain_timeout)
            stall = f"made no progress for {timeout}" if timed_out else "was refused too often"
            likewise, awaited = self._under_silent_operators(), (turn.awaited for turn in self._turns() if timed_out)
            slow = {workload_of(pod): pod for pod in awaited if pod and pod.spec.node_name}
            return Rollback(
                "DrainTimeout", f"its drain {stall}: {waiting_for}", likewise=likewise, slow=tuple(slow.values())
            )
        return None

    def _under_silent_operators(self) -> list[NodeClaim]:
        """The other nodes with pods whose operator was asked in vain."""
        asked = (pod for pod in self.remaining(self._state.sources) if pod.metadata.uid in self._drainer.refusals)
        owners = set(map(owner_of, filter(self._has_an_operator, asked)))
        hosts = {pod.spec.node_name for pod in self._ctx.store.all(kinds.POD) if owner_of(pod) in owners}
        claims = (marks.managed_claim(self._ctx, name) for name in sorted(hosts - set(self._state.sources)))
        return list(filter(None, claims))

    def _idle_since(self) -> datetime:
        """When the drain last made progress. A stopping pod has its grace period first, and a Job its back-off."""
        pods = (pod for name in self._state.sources for pod in self._ctx.store.pods_on(name) if pod.is_workload)
        due = [pod.metadata.deletion_timestamp for pod in pods if pod.metadata.deletion_timestamp]
        if len(due) < self._stopping:
            self.made_progress()
        self._stopping = len(due)
        successors_due = filter(None, map(self._registry.successors.due_at, self._state.expected))
        siblings_left = (turn.moving_since for turn in self._turns() if turn.moving_since)
        # A detached pod has a deadline of its own, at which the move is cancelled.
        detached = (record.deadline for record in map(DETACHED.read, self.detached()) if record)
        if deadline := max(detached, default=None):
            self._progress_at = max(self._progress_at, min(deadline, self._ctx.clock.now()))
        return max([self._progress_at, *due, *successors_due, *siblings_left])

    def _most_refusals(self, node_name: str) -> int:
        """The most refusals that any one of the node's pods has had since the last progress."""
        uids = (pod.metadata.uid for pod in self.remaining([node_name]) if not self._has_an_operator(pod))
        refusals, before = self._drainer.refusals, self._attempts_before
        return max((refusals[uid].attempts - before.get(uid, 0) for uid in uids if uid in refusals), default=0)

    def _ahead_of(self, pod: Pod) -> Pod | None:
        """A pod on the same node that this critical one outlasts, since it may be needed for that pod to stop."""
        now = self._ctx.clock.now()
        for other in self._ctx.store.pods_on(pod.spec.node_name) if is_critical(pod) else ():
            owned = other.controller or other.detached_from
            ours = other.is_workload and owned and other.metadata.uid not in self._state.returned
            if ours and not is_critical(other) and now < (other.metadata.deletion_timestamp or now) + OVERDUE_AFTER:
                return other
        return None

    def _may_ask(self, departure: Departure) -> bool:
        if self._must_bypass(departure):
            return True
        pod = departure.pod
        refusal = self._drainer.refusals.get(pod.metadata.uid)
        asks_anyway = self._settings(pod.spec.node_name).max_eviction_attempts or self._has_an_operator(pod)
        if not (asks_anyway or departure.past_pdb) and self._verdict(pod).pdb_refusal:
            if refusal:  # the PDB explains it, and will say when to ask again
                for pdb in covering(pod, self._ctx.store.all(kinds.PDB)):
                    self._drainer.reconsider(pdb, None)
            return False
        return refusal is None or refusal.retry_at <= self._ctx.clock.now()

    def _must_bypass(self, departure: Departure) -> bool:
        """Whether the pod is blocked, and its pool's settings let it be deleted."""
        pod, verdict = departure.pod, self._verdict(departure.pod)
        if not (pod.spec.node_name in self._forced_on or verdict.may_bypass_pdb) or departure.past_pdb:
            return False
        refusal = self._drainer.refusals.get(pod.metadata.uid)
        return bool((refusal and refusal.attempts) or verdict.pdb_refusal) and not self._has_an_operator(pod)

    def _has_an_operator(self, pod: Pod) -> bool:
        return self._verdict(pod).moved_by_operator

    def _verdict(self, pod: Pod) -> EvictionVerdict:
        ctx = self._ctx
        return EvictionVerdict(pod, ctx.store.all(kinds.PDB), ctx.clock.now(), self._settings(pod.spec.node_name))

    def _settings(self, node_name: str) -> PoolSettings:
        claim = self._state.sources.get(node_name)
        return pool_settings(self._ctx.store.get(kinds.NODE_POOL, claim.pool_name) if claim else None)


def sources_to_force(ctx: Context, registry: MoveRegistry, names: list[str]) -> list[str]:
    """Returns those whose deadlines may start now: not so many that all of a workload's replicas have one running."""
    deleted = {name for other in registry.running.values() for name in other.deleting} - set(names)
    deleted |= {claim.status.node_name for claim in ctx.store.all(kinds.NODE_CLAIM) if claim.deleting}
    for name in names:
        if not registry.replicas.sibling_leaving(name, deleted):
            deleted.add(name)
    return [name for name in names if name in deleted]


def deletable_sources(
    ctx: Context, registry: MoveRegistry, state: RunnerState, names: list[str]
) -> list[str] | Rollback:
    """Returns the sources that can go now: only one replica goes down at a time, and only while its PDB has room."""
    if state.plan.forced or not state.returned:
        return names
    deleting = {name for other in registry.running.values() for name in other.deleting}
    deleted = (claim for claim in ctx.store.all(kinds.NODE_CLAIM) if claim.deleting)
    deleting |= {claim.status.node_name for claim in deleted if not _keeps_running(ctx, claim)}
    going_down = {owner_of(pod) for name in deleting for pod in _tolerating_pods(ctx, name)}
    free = []
    for name in names:
        pods = _tolerating_pods(ctx, name)
        owners = Counter(map(owner_of, pods))
        if twin := next((pod for pod in pods if owners[owner_of(pod)] > 1), None):
            message = f"pod {twin.key} and its twin both came back, and would go down together"
            return Rollback("CameBack", message, node=name)
        verdicts = (EvictionVerdict(pod, ctx.store.all(kinds.PDB), ctx.clock.now()) for pod in pods)
        if going_down.isdisjoint(owners) and not any(verdict.pdb_refusal for verdict in verdicts):
            going_down.update(owners)
            free.append(name)
    return free


def _keeps_running(ctx: Context, claim: NodeClaim) -> bool:
    """Whether a protected pod keeps the deleted claim's node running for a good while yet."""
    soon, deadline = ctx.clock.now() + LEAD_TIME, termination_deadline(claim)
    pods = (pod for pod in ctx.store.pods_on(claim.status.node_name) if not pod.deleting)
    return (deadline is None or deadline > soon) and any(do_not_disrupt(pod, soon) for pod in pods if pod.is_workload)


def _tolerating_pods(ctx: Context, node_name: str) -> list[Pod]:
    pods = (pod for pod in ctx.store.pods_on(node_name) if pod.is_workload and pod.controller and not pod.deleting)
    return list(filter(tolerates_disruption, pods))
