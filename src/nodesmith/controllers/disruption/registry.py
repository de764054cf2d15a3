"""The moves that are running, and what their runners have done so far."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.pause import pause_of
from nodesmith.api.reasons import Reason
from nodesmith.controllers.disruption.owners import OwnerTracker
from nodesmith.controllers.disruption.replicas import ReplicaTracker
from nodesmith.controllers.disruption.successors import ExpectedSuccessors, SuccessorTracker, was_just_bound
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.candidates import SourceNode
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.eviction import moved_by_operator

FIRST_BACKOFF, LONGEST_BACKOFF = timedelta(seconds=30), timedelta(minutes=15)
# A request that waits in the client's rate limit is beyond the reach of a pause, so this bounds how many evictions can
# land after one. They take 0.3 s at the default rate.
EVICTIONS_AT_ONCE = 60


@dataclass(frozen=True)
class Rollback:
    """Why a move rolls back, and which nodes then back off."""

    code: str
    message: str
    backs_off: bool = True
    node: str = ""
    """The one source that backs off, if not all do."""
    likewise: Sequence[NodeClaim] = ()
    """Other nodes that would fare no better."""
    unusable: NodeClaim | None = None
    """A replacement that did not come up."""
    slow: Sequence[Pod] = ()
    """Successors that had a node, and that their siblings waited for in vain."""


@dataclass(eq=False)
class RunnerState:
    """What a runner has done and seen so far. Its phases share it, and the planners see it as a `Move`."""

    plan: Move
    """The move as it was planned, with its id, or as it was resumed."""
    sources: dict[str, NodeClaim] = field(init=False)
    """By node name, those that are not yet deleted, with their claims as they were planned."""
    launched: list[str] = field(default_factory=list)
    """The names of the claims that it launches."""
    expected: ExpectedSuccessors = field(default_factory=ExpectedSuccessors)
    returned: dict[str, Pod] = field(default_factory=dict)
    """By UID, the successors that came back to a source."""
    newcomers: set[str] = field(init=False)
    extended: Resources = field(init=False)
    evicting: bool = False
    fences: frozenset[str] = frozenset()
    deleting: list[str] = field(default_factory=list)
    """The sources whose claims it last set out to delete."""
    waiting_for: str = ""
    rollback: Rollback | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when something happens that the runner may be waiting for."""

    def __post_init__(self) -> None:
        self.sources = {node.name: node.claim for node in self.plan.sources if node.claim}
        self.launched, self.evicting = list(self.plan.launched), self.plan.evicting
        self.newcomers, self.extended = set(self.plan.newcomers), dict(self.plan.extended)

    @property
    def replacements(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.launched, *self.plan.replacements)))

    def snapshot(self) -> Move:
        """Returns the move as it stands now."""
        return replace(
            self.plan,
            sources=tuple(node for node in self.plan.sources if node.name in self.sources),
            replacements=self.replacements,
            launched=tuple(self.launched),
            newcomers=frozenset(self.newcomers),
            extended=dict(self.extended),
            evicting=self.evicting,
            rolling_back=self.rollback is not None,
            waiting_for=self.waiting_for,
            awaiting_successor=tuple(entry.predecessor for entry in self.expected if entry.pod is None),
            successors=frozenset(entry.pod.metadata.uid for entry in self.expected if entry.pod),
            fences=self.fences,
        )


class MoveRegistry:
    """The running moves. It passes each change in the cluster on to the runners that it concerns."""

    def __init__(self, ctx: Context) -> None:
        self.running: dict[str, RunnerState] = {}
        """By the id of the move."""
        self.eviction_slots = asyncio.Semaphore(EVICTIONS_AT_ONCE)
        self.owners = OwnerTracker(ctx, self.is_source)
        self.successors = SuccessorTracker(ctx, self.owners)
        self.replicas = ReplicaTracker(ctx)
        self.replicas.on_ready = lambda: _wake(self.running.values())
        self._by_source: dict[str, RunnerState] = {}
        self._backoffs: dict[str, tuple[timedelta, Reason]] = {}
        self._store, self._clock = ctx.store, ctx.clock
        ctx.store.subscribe(kinds.POD, self._on_pod)
        ctx.store.subscribe(kinds.NODE, self._on_node)
        ctx.store.subscribe(kinds.NODE_CLAIM, self._on_claim)
        for kind in (kinds.PAUSE_CONFIG_MAP, kinds.NODE_POOL):
            ctx.store.subscribe(kind, lambda old, new: _wake(self.running.values()))
        ctx.store.subscribe(kinds.PDB, lambda old, new: _wake(s for s in self.running.values() if s.evicting))

    def snapshot(self) -> list[Move]:
        return [state.snapshot() for state in self.running.values()]

    def add(self, move: Move) -> RunnerState:
        state = self.running[move.id] = RunnerState(move)
        self._by_source |= dict.fromkeys(state.sources, state)
        return state

    def remove(self, state: RunnerState) -> None:
        del self.running[state.plan.id]
        for name in state.plan.source_names:
            if self._by_source.get(name) is state:
                del self._by_source[name]
        if state.plan.consolidates:
            self.successors.note_stranded(state.expected)

    def cancel(self, move_id: str, why: Rollback) -> None:
        if state := self.running.get(move_id):
            state.rollback = state.rollback or why
            state.changed.set()

    def is_source(self, node_name: str) -> bool:
        return node_name in self._by_source

    def move_of(self, node_name: str) -> RunnerState | None:
        return self._by_source.get(node_name)

    def back_off(self, node_names: Iterable[str], cause: str) -> None:
        """Starts a back-off that is kept in memory, and holds against every kind of move."""
        for name in node_names:
            pause = min(2 * self._backoffs[name][0], LONGEST_BACKOFF) if name in self._backoffs else FIRST_BACKOFF
            message, until = f"its last move was rolled back, because {cause}", self._clock.now() + pause
            self._backoffs[name] = pause, Reason("Backoff", message[:512], f"node/{name}", until)

    def backoffs(self) -> dict[str, Reason]:
        return {name: why for name, (_, why) in self._backoffs.items() if why.until and why.until > self._clock.now()}

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or not self.running:
            return
        if host := self._by_source.get(pod.spec.node_name):
            host.changed.set()
            leaves = old and old.controller and not old.deleting and (new is None or new.deleting)
            if old and leaves and host.evicting and moved_by_operator(old, self._store.all(kinds.PDB)):
                host.expected.add(old, self._clock.now())  # its operator has taken it, between two of our requests
        for state in self.running.values():
            if state.expected.with_owner_of(pod) or (old and state.expected.with_owner_of(old)):
                state.changed.set()
                if successor := self.successors.observe(state.expected, old, new):
                    # It may be another move's source that a pod which tolerates the taint has come to.
                    host = self._by_source.get(successor.spec.node_name)
                    if host and (host is state or tolerates_disruption(successor)):
                        host.returned[successor.metadata.uid] = successor
                    return  # a pod succeeds one other, however many moves its owner is in
        if new and new.is_workload and was_just_bound(old, new):
            for state in self.running.values():
                if state.plan.consolidates and state.plan.waves:  # no other move asks
                    state.newcomers.add(new.metadata.uid)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old is not None and new is None:
            self._backoffs.pop(old.name, None)
        if self.running and (node := new or old) and (claim := self._store.claim_of(node)):
            self._on_claim(None, claim)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if self.running and (claim := new or old):
            host = self._by_source.get(claim.status.node_name)
            _wake([host] if host else (state for state in self.running.values() if claim.name in state.replacements))


def source_node(ctx: Context, claim: NodeClaim, node: Node) -> SourceNode:
    """Returns a move's source as the watch cache has it now, for the blockers to read."""
    store, pool, now = ctx.store, claim.pool_name, ctx.clock.now()
    pause = pause_of(store.get(kinds.PAUSE_CONFIG_MAP, kinds.PAUSE_CONFIG_MAP.only), pool, now) or ctx.refusal_of(pool)
    return SourceNode(node, claim, store.get(kinds.NODE_POOL, pool), pause, now, store.pods_on(node.name))


def _wake(states: Iterable[RunnerState]) -> None:
    for state in states:
        state.changed.set()
