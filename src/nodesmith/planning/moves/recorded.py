"""Moves as the records on their claims give them back: for `plan` and `explain`, and for a controller that restarts."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import filterfalse

from nodesmith.api import keys
from nodesmith.api.annotations import MOVE, MoveRecord
from nodesmith.api.core.pods import Pod, owner_of
from nodesmith.api.core.quantity import Resources, add_resources, readable_resources
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import DRIFTED, EMPTY
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.rules.records import owners_on, running_backoff

MOST_AVOIDED = 200  # every source has a copy of the record


def record_of(move: Move) -> MoveRecord:
    """Returns what `recorded_moves` cannot tell from the cluster, for a move that is starting."""
    assert move.began is not None
    return MoveRecord(
        1,
        move.id,
        move.reason,
        move.began,
        move.launched,
        awaited=tuple(name for name in move.replacements if name not in move.launched),
        avoided=tuple(sorted(move.avoided)[:MOST_AVOIDED]),
        saving=round(move.saving, 6),
        drains=bool(move.waves),
        forced=move.forced,
        steered=move.steered,
        unready=bool(move.unready_sources),
    )


def recorded_moves(cluster: Cluster) -> Iterator[tuple[Move, MoveRecord]]:
    """Yields each move that has a source left, the oldest first."""
    claims = ((node, node.claim) for node in cluster.nodes.values() if node.claim and not node.shape.leaving)
    records = {node: record for node, claim in claims if (record := MOVE.read(claim)) and cluster.manages(claim)}
    moves = grouped(records, lambda node: (records[node].began, records[node].id))
    pods = (state.pod for state in cluster.pods.all.values()) if moves else ()
    active = sorted((pod for pod in pods if pod.is_workload and not pod.deleting), key=_created)
    has, taken = Counter(map(owner_of, active)), set[str]()
    for _, sources in sorted(moves.items()):
        # A kill may have come between the writes to two sources.
        record = max(map(records.__getitem__, sources), key=lambda own: (own.evicting, own.idle_since or own.began))
        young = active[bisect_left(active, record.began, key=_created) :]
        move = _with_pods(_without_pods(cluster, record, sources), record, young, has)
        yield replace(move, successors=move.successors - taken), record
        taken |= move.successors


def was_cut_short(cluster: Cluster, move: Move) -> bool:
    """Whether the move's start is incomplete or its rollback has begun, so that there is nothing to resume."""
    tainted = all(node.node and among(DISRUPTED_TAINT, node.node.spec.taints) for node in move.sources)
    backs_off = move.reason != EMPTY and any(running_backoff(node.claim, cluster.now) for node in move.sources)
    return backs_off or not tainted or lacks_a_replacement(cluster, move)


def lacks_a_replacement(cluster: Cluster, move: Move) -> bool:
    return any(name not in cluster.claims for name in move.launched)


def _without_pods(cluster: Cluster, record: MoveRecord, sources: Sequence[NodeState]) -> Move:
    # A move also takes a source out of the load balancers just before it evicts from it.
    labels = (node.node.metadata.labels for node in sources if node.node)
    evicting = record.evicting or any(own.get(keys.EXCLUDE_FROM_LOAD_BALANCERS) == "karpenter" for own in labels)
    live = {name: claim for name, claim in cluster.claims.items() if not claim.deleting}
    own = [name for name, claim in live.items() if claim.metadata.annotations.get(keys.REPLACES) == record.id]
    added = [name for name in own if name not in record.replacements]
    launched = (*(name for name in record.replacements if name in live or not evicting), *added)
    extended: Resources = {}
    for name in added:
        add_resources(extended, readable_resources(live[name].spec.resources.requests))
    periods = (node.claim.spec.termination_grace_period for node in sources if node.claim)
    return Move(
        record.reason,
        tuple(sources),
        saving=record.saving,
        avoided=frozenset(record.avoided),
        forced=record.forced or (record.reason == DRIFTED and None not in periods),
        steered=record.steered,
        replacements=(*launched, *(name for name in record.awaited if name in live)),
        unready_sources=frozenset(node.name for node in sources if record.unready),
        id=record.id,
        began=record.began,
        launched=launched,
        extended=extended,
        evicting=evicting,
    )


def _with_pods(move: Move, record: MoveRecord, young: Sequence[Pod], has: Counter[str]) -> Move:
    """Adds the move's pods, given those made since it began and how many each owner has.

    The young pods of its owners succeed its own, up to the owners' old counts. The rest are newcomers.
    """
    resident = [state.pod for node in move.sources for state in node.workloads]
    had = {owner.uid: owner.pods for node in move.sources if node.claim for owner in owners_on(node.claim)}
    made = Counter(map(owner_of, young))
    lost = Counter({uid: pods - has[uid] + made[uid] for uid, pods in had.items()})
    lost.update({uid: made[uid] + 1 for pod in resident if (uid := owner_of(pod)) and uid not in had})
    successors = _take(young, lost) if move.evicting else []
    deleted = [pod for pod in resident if pod.deleting and move.evicting]
    # A pod that keeps its name has no successor while it is there, whatever its owner's other pods have done.
    stopping = [*filter(keeps_its_name, deleted), *_take(list(filterfalse(keeps_its_name, deleted)), lost)]
    pods = tuple({pod.metadata.uid: pod for pod in (*resident, *successors)}.values())
    drains = record.drains or move.evicting or (move.reason != EMPTY and bool(pods))
    return replace(
        move,
        waves=(pods,) if drains else (),
        awaiting_successor=tuple(stopping),
        successors=frozenset(pod.metadata.uid for pod in successors if not pod.spec.node_name),
        newcomers=frozenset(pod.metadata.uid for pod in young) - {pod.metadata.uid for pod in successors},
    )


def _take(pods: Sequence[Pod], counts: Counter[str]) -> list[Pod]:
    """Returns the first pods of each owner, and takes them off its count."""
    chosen = [pod for uid, own in grouped(pods, owner_of).items() for pod in own[: max(counts[uid], 0)]]
    counts.subtract(map(owner_of, chosen))
    return chosen


def _created(pod: Pod) -> datetime:
    return pod.metadata.creation_timestamp or datetime.max.replace(tzinfo=UTC)
