"""Takes up the moves that an earlier controller left on its sources' claims."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.annotations import MoveRecord
from nodesmith.api.core.pods import Pod, owner_of
from nodesmith.api.karpenter import INITIALIZED
from nodesmith.cluster.model import Cluster
from nodesmith.controllers.disruption.runner import MoveRunner
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.recorded import recorded_moves, was_cut_short
from nodesmith.planning.rules.drain import last_call_of, tolerates_disruption
from nodesmith.planning.rules.records import owners_on


@dataclass(frozen=True)
class ResumableMove:
    """A recorded move, with the record that it goes on under."""

    move: Move
    record: MoveRecord
    unbound: list[Pod]
    """Its successors that have yet to be bound."""


def resumable_moves(cluster: Cluster) -> Iterator[ResumableMove]:
    """Yields the moves to resume. Their deadlines start anew only if they have got on since the last restart."""
    for move, record in recorded_moves(cluster):
        if was_cut_short(cluster, move):
            continue
        pods = sum(len(node.workloads) for node in move.sources)
        starting = sum(not cluster.claims[name].status.is_true(INITIALIZED) for name in move.replacements)
        if record.idle_since is None or record.steps_left != pods + starting:
            record = replace(record, idle_since=cluster.now.replace(microsecond=0), steps_left=pods + starting)
        yield ResumableMove(move, record, [s.pod for s in cluster.unbound if s.pod.metadata.uid in move.successors])


async def recall_pods(runner: MoveRunner, found: ResumableMove) -> None:
    """Has the runner expect the successors that are not yet bound, and know those that came back."""
    store, state, move = runner.ctx.store, runner.state, found.move
    since = found.record.idle_since or found.record.began
    for name, claim in state.sources.items():
        if last_call := last_call_of(claim):
            pods = (pod for pod in runner.evictor.remaining([name]) if tolerates_disruption(pod))
            state.returned |= {p.metadata.uid: p for p in pods if (p.metadata.creation_timestamp or since) >= last_call}
    for pod in move.awaiting_successor:
        state.expected.add(pod, since).gone_at = None if store.get(kinds.POD, pod.key) else since
    for pod in filter(None, (store.get(kinds.POD, pod.key) for pod in found.unbound)):
        if not pod.spec.node_name:
            entry = state.expected.add(pod, since)  # the pod that it succeeds was like it
            entry.pod, entry.gone_at = pod, since
    owners = {owner.uid: owner for claim in state.sources.values() if move.evicting for owner in owners_on(claim)}
    for owner in owners.values():
        stopping = [pod for pod in move.awaiting_successor if owner_of(pod) == owner.uid]
        for pod in await runner.registry.owners.stand_ins(owner, stopping):
            entry = state.expected.add(pod, since)
            entry.gone_at, entry.wanted = since, True
