"""What the controller knows beyond the cluster's objects, and how much of it their annotations give back."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.planning.controller_status import (
    MOST_REFUSED_PODS,
    OfferingFailure,
    recently_failed,
    recently_interrupted,
    status_of,
    unavailable,
)
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.pods import SuccessorSizes
from nodesmith.planning.moves.recorded import recorded_moves
from nodesmith.planning.nodes.health import ZoneOutages
from nodesmith.planning.rules.lost_work import job_key
from nodesmith.planning.rules.rolls import RollHealth, is_drifted


@dataclass(frozen=True)
class ObservedState:
    """What every planner must be told beside the model.

    The controllers get it from `SharedModel`, and the other commands from `read_observed`.
    """

    moves: Sequence[Move] = ()
    """The running moves."""
    absent_pods: Sequence[Pod] = ()
    """Pods that went outside any move, and whose successors are still to come."""
    successor_sizes: SuccessorSizes = field(default_factory=dict)
    launch_backoffs: Mapping[str, Reason] = field(default_factory=dict)
    """By pool, why it may not launch for now."""
    node_backoffs: Mapping[str, Reason] = field(default_factory=dict)
    """By node, why no move may take it for now, where that is not written on its claim."""
    rolls: Mapping[str, RollHealth] = field(default_factory=dict)
    """By pool."""
    refused_pods: Mapping[str, Reason] = field(default_factory=dict)
    """By UID, the pending pods that the scheduler keeps refusing where they seem to fit."""
    offering_failures: Sequence[OfferingFailure] = ()
    zone_outages: Sequence[OfferingFailure] = ()
    missing_right: str = ""
    """What the controller may not do, if that keeps it from detaching pods."""
    look_ahead: timedelta = timedelta(0)
    """For a forecast: how much longer every saving is taken to have waited."""
    watching_since: datetime | None = None
    """The end of the API server's last outage, or else the controller's start."""

    def mark_offerings(self, cluster: Cluster) -> None:
        """Marks the offerings that have failed in the model's catalogues, where the launch planner looks for them."""
        catalogues, now, failures = cluster.catalogues, cluster.now, (*self.offering_failures, *self.zone_outages)
        catalogues.unavailable = unavailable(self.offering_failures, now)
        claims = cluster.claims.values()
        catalogues.recently_failed = recently_failed(failures, now, catalogues.instance_types(), claims)
        catalogues.interrupted = recently_interrupted(failures, now, catalogues.instance_types())

    def for_provisioning(self) -> "ObservedState":
        """Returns it as launches must see it: pods at their present sizes, and staying where a move rolls back."""
        moves = [replace(move, sources=()) if move.rolling_back else move for move in self.moves]
        return replace(self, moves=moves, successor_sizes={})

    def for_disruption(self) -> "ObservedState":
        """Returns it with one more move, which awaits the absent pods. Nothing is bought for them, but room is kept."""
        covered = {pod.key for move in self.moves for pod in move.awaiting_successor}
        pods = tuple(pod for pod in self.absent_pods if pod.key not in covered)
        absent = Move(UNDERUTILIZED, id="(absent pods)", evicting=True, awaiting_successor=pods)
        return replace(self, moves=[*self.moves, absent]) if pods else self


def read_observed(cluster: Cluster) -> ObservedState:
    """Rebuilds the controller's state from the annotations. `unobserved` says what may be lacking."""
    statuses, now = {name: status_of(pool) for name, pool in cluster.pools.items()}, cluster.now
    backoffs = ((name, status.launches_paused) for name, status in statuses.items())
    refused = {pod.uid: pod for status in statuses.values() for pod in status.refused_pods if now < pod.until}
    pods = (state.pod for state in cluster.unbound if refused)
    return ObservedState(
        moves=[move for move, _ in recorded_moves(cluster)],
        launch_backoffs={name: why for name, why in backoffs if why and why.until and now < why.until},
        refused_pods={uid: refused[uid].reason(pod) for pod in pods if (uid := pod.metadata.uid) in refused},
        offering_failures=[failure for status in statuses.values() for failure in status.setbacks],
        zone_outages=ZoneOutages(state.node for state in cluster.nodes.values() if state.node).failures(),
        missing_right=max((status.missing_right for status in statuses.values()), default=""),
    )


def unobserved(cluster: Cluster, observed: ObservedState) -> Iterator[str]:
    """Yields a notice for each thing that only the running controller knows, where it bears on this cluster."""
    if observed.moves:
        yield (
            f"moves are under way for {sum(len(move.sources) for move in observed.moves)} of the nodes. Only the "
            "controller knows what they wait for and which evicted pods have yet to be replaced"
        )
    for name in sorted({node.pool_name for node in cluster.nodes.values() if is_drifted(node)}):
        if pool_settings(cluster.pools.get(name)).roll_ramp:
            yield f"only the controller knows how far the roll of nodepool {name} has ramped up"
    if failed := [job for job in cluster.jobs.values() if job.failures and job.pods_wanted]:
        active = Counter(job_key(state.pod) for state in cluster.pods.all.values() if not state.pod.deleting)
        if short := min((job.key for job in failed if active[job.key] < job.pods_wanted), default=""):
            yield f"only the controller knows whether it keeps room for the pods that Job {short} has yet to retry"
    if any(len(status_of(pool).refused_pods) >= MOST_REFUSED_PODS for pool in cluster.pools.values()):
        yield f"the controller lists only {MOST_REFUSED_PODS} of the pods that the scheduler keeps refusing"
