"""When a Deployment is in the middle of a rollout, judged from its pods alone.

A rollout is about to replace the old pods anyway, and its surge makes the cluster look fuller than it will be. Once the
last old pod has gone, neither is so, and new pods that are still starting are like those of a scale-up.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from nodesmith.api.core.pods import Pod, deployment_of
from nodesmith.api.reasons import Reason
from nodesmith.cluster.replica_sets import ReplicaSetIndex

ROLLING_OUT = "RollingOut"
PROGRESS_DEADLINE = timedelta(minutes=10)  # the default progressDeadlineSeconds
RENEWED_EVERY = timedelta(minutes=5)  # each new end is an event on each of its nodes
LONGEST_ROLLOUT = timedelta(hours=4)  # an autoscaler's pods look like progress, even in a canary that is left for days


class Rollout(NamedTuple):
    """The times of a Deployment that has pods of several ReplicaSets."""

    began: datetime
    """When its newest ReplicaSet's oldest pod was created."""
    until: datetime
    """When it stops holding nodes, unless it makes progress or ends first."""


def rollout_under_way(index: ReplicaSetIndex, deployment: str, now: datetime) -> Rollout | None:
    """Returns the Deployment's rollout, unless it has none or that has stalled."""
    if (times := index.times(deployment)) is None:
        return None
    # While no new pod works, as with a bad image, more pods are no progress. After that, those of any ReplicaSet are,
    # since an undo grows an older one.
    progress = times.last_change if times.newest_works else times.newest
    progress += (times.newest - progress) % RENEWED_EVERY
    # The bound counts from the second ReplicaSet, so that rollouts which overlap do not renew it.
    until = min(progress + PROGRESS_DEADLINE, times.second_oldest + LONGEST_ROLLOUT)
    return Rollout(times.newest, until) if now < until else None


def rollout_blockers(index: ReplicaSetIndex, deployments: Iterable[str], now: datetime) -> Iterator[Reason]:
    """Yields a reason for each of these Deployments whose pods consolidation must leave alone."""
    for deployment in deployments:
        if rollout := rollout_under_way(index, deployment, now):
            kind, _, key = deployment.partition("/")
            yield Reason(ROLLING_OUT, f"{kind} {key} is rolling out, and has pods here", deployment, rollout.until)


def deployments_of(pods: Iterable[Pod]) -> list[str]:
    return sorted(set(map(deployment_of, pods)) - {""})
