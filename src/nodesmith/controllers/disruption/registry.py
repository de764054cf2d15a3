"""The running moves. They live in memory: after a restart, whatever they had marked is returned to service."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Resources
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.reasons import Reason
from nodesmith.cluster.requests import pod_requests
from nodesmith.controllers.disruption.debts import Debts
from nodesmith.controllers.disruption.owners import Owners, owner_of
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.eviction import moved_by_operator

SUCCESSORS_REMEMBERED = 10_000
FIRST_COOLING = timedelta(seconds=30)
LONGEST_COOLING = timedelta(minutes=15)
# A request that waits in the client's rate limit is beyond the reach of a pause. These take 0.3 s at the default rate.
EVICTIONS_AT_ONCE = 60


class Rollback(Exception):
    def __init__(
        self,
        code: str,
        why: str,
        *,
        backs_off: bool = True,
        node: str = "",
        unusable: NodeClaim | None = None,
        likewise: Sequence[NodeClaim] = (),
    ) -> None:
        """`node` is the one source to back off from, if not all, and `likewise` are others that would fare no better.

        `unusable` is a replacement that did not come up.
        """
        super().__init__(why)
        self.code, self.backs_off, self.node, self.unusable, self.likewise = code, backs_off, node, unusable, likewise


@dataclass(eq=False)
class RunningMove:
    id: str
    plan: Move
    debts: Debts
    sources: dict[str, NodeClaim]
    """By node name, those that are not yet deleted, with their claims as they were planned."""
    replacements: list[str]
    """The names of the claims that it launches."""
    evicting: bool = False
    returned: dict[str, Pod] = field(default_factory=dict)
    fences: frozenset[str] = frozenset()
    closing: list[str] = field(default_factory=list)
    """The sources whose claims it last set out to delete."""
    waiting_for: str = ""
    cancelled: Rollback | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.were_ready = {source.name: source.node.ready for source in self.plan.sources if source.node}

    @property
    def awaited(self) -> list[str]:
        return [*self.replacements, *self.plan.replacements]

    @cached_property
    def planned_pods(self) -> set[str]:
        """By UID."""
        return {pod.metadata.uid for wave in self.plan.waves for pod in wave}

    def underway(self) -> Move:
        debts, plan = self.debts.open, self.plan
        return replace(
            plan,
            id=self.id,
            sources=tuple(node for node in plan.sources if node.name in self.sources),
            replacements=tuple(self.awaited),
            evicting=self.evicting,
            waiting_for=self.waiting_for,
            awaiting_successor=tuple(debt.pod for debt in debts if debt.successor is None),
            successors=frozenset(debt.successor.metadata.uid for debt in debts if debt.successor),
            fences=self.fences,
        )


class MoveRegistry:
    def __init__(self, ctx: Context) -> None:
        self.moves: dict[str, RunningMove] = {}
        self.eviction_slots = asyncio.Semaphore(EVICTIONS_AT_ONCE)
        self.owners = Owners(ctx, self.is_source)
        self.successor_sizes: dict[str, Resources] = {}
        self._by_source: dict[str, RunningMove] = {}
        self._successors: dict[str, None] = {}
        self._cooling: dict[str, tuple[timedelta, Reason]] = {}
        self._store, self._clock = ctx.store, ctx.clock
        ctx.store.subscribe(kinds.POD, self._on_pod)
        ctx.store.subscribe(kinds.NODE, self._on_node)
        ctx.store.subscribe(kinds.NODE_CLAIM, self._on_claim)
        for kind in (kinds.PAUSE_CONFIG_MAP, kinds.NODE_POOL):
            ctx.store.subscribe(kind, lambda old, new: self._wake(self.moves.values()))
        ctx.store.subscribe(
            kinds.PDB, lambda old, new: self._wake(move for move in self.moves.values() if move.evicting)
        )

    def snapshot(self) -> list[Move]:
        return [move.underway() for move in self.moves.values()]

    def add(self, move: RunningMove) -> None:
        self.moves[move.id] = move
        self._by_source |= dict.fromkeys(move.sources, move)

    def remove(self, move: RunningMove) -> None:
        del self.moves[move.id]
        for node in move.plan.sources:
            if self._by_source.get(node.name) is move:
                del self._by_source[node.name]
        for debt in move.debts.open:
            if debt.successor and move.underway().consolidates:
                self._successors[debt.successor.metadata.uid] = None
        while len(self._successors) > SUCCESSORS_REMEMBERED:
            del self._successors[next(iter(self._successors))]

    def cool_off(self, node_names: Iterable[str], cause: str) -> None:
        """A back-off that is kept in memory, and holds against every kind of move."""
        for name in node_names:
            pause = min(2 * self._cooling[name][0], LONGEST_COOLING) if name in self._cooling else FIRST_COOLING
            message, until = f"its last move was rolled back, because {cause}", self._clock.now() + pause
            self._cooling[name] = pause, Reason("Backoff", message[:512], f"node/{name}", until)

    def cooling(self) -> dict[str, Reason]:
        return {name: why for name, (_, why) in self._cooling.items() if why.until and why.until > self._clock.now()}

    def is_source(self, node_name: str) -> bool:
        return node_name in self._by_source

    def is_left_stranded(self, pod: Pod) -> bool:
        """Whether a consolidation ended without this successor having a place. A launch for it is a rebuy."""
        return pod.metadata.uid in self._successors

    def cancel(self, move_id: str, why: Rollback) -> None:
        if move := self.moves.get(move_id):
            move.cancelled = move.cancelled or why
            move.news.set()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or not self.moves:
            return
        if host := self._by_source.get(pod.spec.node_name):
            host.news.set()
            leaves = old is not None and not old.deleting and (new is None or new.deleting)
            if old and leaves and host.evicting and moved_by_operator(old, self._store.all(kinds.PDB)):
                host.debts.book_once(old)  # its operator has taken it, between two of our requests
        for move in self.moves.values():
            if move.evicting and (move.debts.concern(pod) or (old and move.debts.concern(old))):
                move.news.set()
                if (debt := move.debts.note(old, new)) and (successor := debt.successor):
                    if old is None:
                        self._note_size(debt.pod, successor)
                    # It may be another move's source that a pod which tolerates the taint has come to.
                    if (host := self._by_source.get(successor.spec.node_name)) and (
                        host is move or tolerates_disruption(successor)
                    ):
                        host.returned[successor.metadata.uid] = successor
                    return  # one pod pays one debt, however many moves its owner is in

    def _note_size(self, evicted: Pod, successor: Pod) -> None:
        """Admission may make a pod larger than its predecessor is, which may also have been shrunk in place since."""
        before, size, owner = (
            pod_requests(evicted.spec, evicted.status),
            pod_requests(successor.spec),
            owner_of(evicted),
        )
        if self.successor_sizes.pop(owner, None) or any(amount > before.get(name, 0) for name, amount in size.items()):
            self.successor_sizes[owner] = size
        if len(self.successor_sizes) > SUCCESSORS_REMEMBERED:
            del self.successor_sizes[next(iter(self.successor_sizes))]

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old is not None and new is None:
            self._cooling.pop(old.name, None)
        if self.moves and (node := new or old) and (claim := self._store.claim_of(node)):
            self._on_claim(None, claim)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if self.moves and (claim := new or old):
            source_of = self._by_source.get(claim.status.node_name)
            self._wake([source_of] if source_of else (m for m in self.moves.values() if claim.name in m.awaited))

    def _wake(self, moves: Iterable[RunningMove]) -> None:
        for move in moves:
            move.news.set()
