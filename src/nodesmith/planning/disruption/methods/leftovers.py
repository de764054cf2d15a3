"""Replacements that a rollback has left behind, and that are to go whatever they cost."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from nodesmith.api import keys
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.pool_limits import exceeded_resource, unfinished_surges
from nodesmith.planning.launch.limits import room_under_limits
from nodesmith.planning.rules.candidates import Candidate
from nodesmith.planning.rules.records import is_marked, running_backoff
from nodesmith.planning.state import PlanningState


def unused_replacements(cluster: Cluster, empty: Sequence[Candidate]) -> Iterator[Candidate]:
    """Yields those of the empty replacements that keep a pool above its limit, or would stay for ever.

    Remove each before asking for the next.
    """
    if not empty or any(_is_still_marked(node) and not node.shape.leaving for node in cluster.nodes.values()):
        return
    going = {node for node in cluster.nodes.values() if node.shape.leaving}
    is_over = cache(lambda pool: exceeded_resource(room_under_limits(cluster, cluster.pools[pool], going)))
    for candidate in empty:
        never_used = candidate.consolidation_off and candidate.claim.status.last_pod_event_time is None
        if never_used or is_over(candidate.pool.name):
            yield candidate
            if candidate.node.shape.leaving:
                going.add(candidate.node)
                is_over.cache_clear()


def excess_replacements(planning: PlanningState, occupied: Iterable[Candidate]) -> Iterator[list[Candidate]]:
    """Yields, for each pool that no move can get under its limit, the replacements that keep it above."""
    cluster = planning.cluster
    replacements = {c.node: c for c in occupied if keys.SURGE in c.claim.metadata.annotations}
    for pool in {c.pool.name: c.pool for c in replacements.values()}.values():
        left = unfinished_surges(cluster, pool) if exceeded_resource(room_under_limits(cluster, pool)) else {}
        members = (node for node in cluster.nodes.values() if node.pool_name == pool.name)
        if left and not any(_is_in_a_move(planning, node) for node in members):
            due = (new for new, old in left.items() if not any(running_backoff(n.claim, cluster.now) for n in old))
            yield [replacements[node] for node in due if node in replacements]


def _is_in_a_move(planning: PlanningState, node: NodeState) -> bool:
    live = node.claim is not None and not node.claim.deleting
    return node in planning.replacements or (live and (node.shape.leaving or _is_still_marked(node)))


def _is_still_marked(node: NodeState) -> bool:
    """Whether it has a move's marks, which stand for a moment after a restart. The next move may want its nodes."""
    return node.claim is not None and is_marked(node.claim, ())
