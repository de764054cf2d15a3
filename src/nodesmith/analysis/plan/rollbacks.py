"""The recorded moves that a controller would roll back at once, and the changes that return their nodes to service."""

from collections.abc import Iterator
from datetime import timedelta

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import DISRUPTED_TAINT
from nodesmith.api.karpenter import DISRUPTION_REASON
from nodesmith.cluster.model import Change, Cluster
from nodesmith.planning.disruption.cancellation import cancellation
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.recorded import lacks_a_replacement, recorded_moves
from nodesmith.planning.rules.candidates import SourceNode

CLAIMS_CREATED_WITHIN = timedelta(minutes=1)  # a move is recorded before its replacements exist


def rollbacks(model: Cluster) -> Iterator[Change]:
    for move, _ in recorded_moves(model):
        if (sources := _sources(model, move)) and _would_roll_back(model, move, sources):
            for source in sources:
                yield from _unmarked(source)


def _sources(model: Cluster, move: Move) -> list[SourceNode]:
    return [
        SourceNode(
            n.node,
            n.claim,
            model.pools.get(n.pool_name),
            model.pause_of(n.pool_name),
            model.now,
            [state.pod for state in n.pods.values()],
        )
        for n in move.sources
        if n.node and n.claim
    ]


def _would_roll_back(model: Cluster, move: Move, sources: list[SourceNode]) -> bool:
    overdue = move.began is not None and model.now > move.began + CLAIMS_CREATED_WITHIN
    if overdue and lacks_a_replacement(model, move):
        return True
    return cancellation(move, sources, model.jobs.get) is not None


def _unmarked(source: SourceNode) -> Iterator[Change]:
    node, claim = source.node_object, source.claim
    taints = tuple(taint for taint in node.spec.taints if not taint.same_as(DISRUPTED_TAINT))
    yield Change(kinds.NODE, node.name, replace(node, spec=replace(node.spec, taints=taints)))
    annotations = {key: value for key, value in claim.metadata.annotations.items() if key != keys.MOVE}
    status = replace(claim.status, conditions=tuple(c for c in claim.status.conditions if c.type != DISRUPTION_REASON))
    metadata = replace(claim.metadata, annotations=annotations)
    yield Change(kinds.NODE_CLAIM, claim.name, replace(claim, metadata=metadata, status=status))
