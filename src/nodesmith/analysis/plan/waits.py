"""The waits that a forecast plays out, and what its own moves add to those that follow.

The model's clock stands still, so budgets and protections stay as they are. Only the waits here see time pass.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from nodesmith.analysis.plan import edits
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.karpenter import CONSOLIDATABLE
from nodesmith.api.reasons import Reason, is_users_rule
from nodesmith.cluster.model import Change, Cluster
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED
from nodesmith.planning.disruption.objective import NOT_YET_WORTH_MOVING
from nodesmith.planning.disruption.plan import DisruptionPlan
from nodesmith.planning.rules.blockers import CONSOLIDATE_AFTER
from nodesmith.planning.rules.consolidatable import consolidatable_from, prices_evictions
from nodesmith.planning.rules.job_progress import JOB_NEARLY_DONE
from nodesmith.planning.rules.recent_moves import after_moves, recent_moves
from nodesmith.planning.rules.rollouts import LONGEST_ROLLOUT, ROLLING_OUT, rollout_under_way

PRICE_WAITS = (NOT_YET_WORTH_MOVING, JOB_NEARLY_DONE)
_NOT_JUDGED = ("BudgetInUse", NOT_YET_JUDGED.code)
HORIZON = timedelta(days=1)  # few workloads hold still for longer
LONGEST_BLOCKER = timedelta(days=365)  # a longer consolidateAfter is meant as Never
CLOSE = timedelta(minutes=5)  # rounds are not timed more finely
STEPS_FOR_A_WAIT = 4  # to find its moves, those that follow from them, and that no more do


class TimedBlocker(NamedTuple):
    """A `consolidateAfter` or a rollout that keeps nodes for now."""

    until: datetime
    ending: list[Change]


def timed_blockers(model: Cluster) -> Iterator[TimedBlocker]:
    """Yields them all. A rollout ends by growing too old, and its pods stand in for those that it will end with."""
    index, now = model.pods.replica_sets, model.now
    for node in model.nodes.values():
        if (claim := node.claim) and not claim.status.is_true(CONSOLIDATABLE):
            until = consolidatable_from(model, node, claim) or now
            yield TimedBlocker(until, [edits.marked_consolidatable(claim)])
    for deployment, sets in index.mixed.items():
        if rollout := rollout_under_way(index, deployment, now):
            pods = (pod for own in sets.values() for pod in own.values())
            yield TimedBlocker(rollout.until, [edits.created_at(pod, now - LONGEST_ROLLOUT) for pod in pods])


def wait_among(reasons: Sequence[Reason]) -> Reason | None:
    """Returns the price or the rollout for which a node waits, unless a rule of the user's would keep it anyway."""
    if any(is_users_rule(why) and why.code != CONSOLIDATE_AFTER for why in reasons):
        return None
    return next((why for why in reasons if why.code in (*PRICE_WAITS, ROLLING_OUT)), None)


def waits_in(plan: DisruptionPlan, before: Mapping[str, Reason]) -> dict[str, Reason]:
    """Returns the waits by node. A node that the search did not come to keeps the one that it had."""
    passed_over = (node.name for node, own in plan.reasons.items() if any(why.code in _NOT_JUDGED for why in own))
    kept = {name: before[name] for name in passed_over if name in before}
    return kept | {node.name: why for node, own in plan.reasons.items() if (why := wait_among(own))}


def next_moment(model: Cluster, waits: Iterable[Reason], after: datetime, steps: int) -> datetime | None:
    """Returns when the next wait ends, with those close behind it. With fewer steps left, more count as close."""
    now = model.now
    ends = [why.until for why in waits if why.until and why.until <= now + HORIZON]
    ends += (blocker.until for blocker in timed_blockers(model) if blocker.until <= now + LONGEST_BLOCKER)
    if not (ahead := [end - now for end in ends if end > after]):
        return None
    soonest = max(min(ahead), CLOSE)
    reach = max(min(ahead) + CLOSE, soonest * (HORIZON / soonest) ** (STEPS_FOR_A_WAIT / max(steps, STEPS_FOR_A_WAIT)))
    return now + max(span for span in ahead if span <= reach)


def remembered(model: Cluster, evicted: Mapping[str, Sequence[Pod]], moment: datetime) -> Iterator[Change]:
    """Yields each pool with a record of the pods evicted from it. Apply each before the next, which adds to it."""
    pools = [model.pools[name] for name in evicted if name in model.pools and prices_evictions(model.pools[name])]
    replicas = Counter(workload_of(s.pod) for s in model.pods.all.values() if not s.pod.deleting) if pools else {}
    for pool in pools:
        counts = Counter(map(workload_of, evicted[pool.name]))
        moved = {workload: (count, max(replicas.get(workload, 0), count)) for workload, count in counts.items()}
        yield edits.with_recent_moves(pool, after_moves(pool, recent_moves(model.pools.values()), moved, moment))
