"""The next step of a drain: which pods go now, which are awaited and why, and when to look again."""

from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nodesmith.api.annotations import DRAIN, DrainRecord
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import VolumeAttachment
from nodesmith.api.core.taints import DISRUPTED_TAINT, tolerated
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.pool_settings import FORCE, PoolSettings
from nodesmith.api.reasons import Reason
from nodesmith.planning.rules.eviction import EvictionVerdict, moved_by_operator

CRITICAL_CLASSES = ("system-cluster-critical", "system-node-critical")
OVERDUE_AFTER = timedelta(minutes=1)  # past its grace period, a pod's kubelet is taken to be dead
SCHEDULERS_KNOW_AFTER = timedelta(minutes=1)  # by then every scheduler has seen the taint
RECHECK_PDB_AFTER = timedelta(seconds=10)
SECOND = timedelta(seconds=1)
LONGEST_GRACE_SECONDS = 2**31  # the API takes more, and a datetime does not


@dataclass(frozen=True)
class EvictionRefusal:
    """The Eviction API's last answer about one pod."""

    message: str
    attempts: int
    """How many times it has said no. An outage or throttling is not a no."""
    retry_at: datetime


@dataclass(frozen=True)
class DrainState:
    """What is known of one node's drain, beyond its pods."""

    tainted_at: datetime
    deadline: datetime | None = None
    """When the pods must be gone, whatever protects them."""
    last_call: datetime | None = None
    """When the first pod that tolerates the disruption taint was told to go."""
    refusals: Mapping[str, EvictionRefusal] = field(default_factory=dict)
    """By pod UID."""
    settings: PoolSettings = field(default_factory=PoolSettings)
    progress_at: datetime | None = None
    """When `work_left` last fell."""


@dataclass
class DrainStep:
    """What a drain does next: the pods to evict or delete, what it waits for, and when to look again."""

    evict: list[Pod] = field(default_factory=list)
    delete: list[tuple[Pod, int]] = field(default_factory=list)
    """Pods that the deadline forces out, each with its grace period in seconds."""
    bypass: dict[str, list[Pod]] = field(default_factory=dict)
    """Pods that the pool's settings let us delete despite their PDBs, by why."""
    timed_out: str = ""
    """How the drain has timed out, if it has."""
    held: list[Reason] = field(default_factory=list)
    """One for each pod whose turn has come and that may not go."""
    stopping: list[Pod] = field(default_factory=list)
    look_again: datetime | None = None
    """When the answer may change although no pod has."""

    @property
    def done(self) -> bool:
        return not (self.leaving or self.held or self.stopping)

    @property
    def leaving(self) -> list[Pod]:
        """The pods that are told to go, in whichever way."""
        return [*self.evict, *(pod for pod, _ in self.delete), *(pod for pods in self.bypass.values() for pod in pods)]

    @property
    def reasons(self) -> list[Reason]:
        """What the drain waits for. Of the pods that are stopping it names one, the last to be due."""
        if self.held or not self.stopping:
            return self.held
        pod = max(self.stopping, key=lambda pod: (pod.metadata.deletion_timestamp, pod.key))
        return [Reason("PodStopping", f"pod {pod.key} is stopping", f"pod/{pod.key}", pod.metadata.deletion_timestamp)]

    def look_by(self, moment: datetime | None) -> None:
        if moment is not None and (self.look_again is None or moment < self.look_again):
            self.look_again = moment


def tolerates_disruption(pod: Pod) -> bool:
    return tolerated(DISRUPTED_TAINT, pod.spec.tolerations)


def is_critical(pod: Pod) -> bool:
    return pod.spec.priority_class_name in CRITICAL_CLASSES


def keeps_its_name(pod: Pod) -> bool:
    """Whether the pod is a StatefulSet's, whose successor comes only once it is gone."""
    return (owner := pod.controller) is not None and owner.kind == "StatefulSet"


def next_step(
    drain: DrainState, pods: Iterable[Pod], pdbs: Collection[PodDisruptionBudget], now: datetime
) -> DrainStep:
    """Decides the drain's next step. `pods` are all those bound to the node."""
    step = DrainStep()
    if drain.deadline and now >= drain.deadline + OVERDUE_AFTER:
        return step
    awaited = [pod for pod in sorted(pods, key=lambda pod: pod.key) if _is_awaited(pod, drain, now)]
    times_out_at = _times_out_at(drain, awaited)
    counted = (pod for pod in awaited if not moved_by_operator(pod, pdbs))  # their refusals are by design
    step.timed_out = _timed_out(drain, counted, stalled=now >= times_out_at)
    awaited = [pod for pod in awaited if pod.deleting or _is_still_awaited(step, pod, drain, pdbs, now)]
    turn = min(map(tier, awaited), default=None)
    for pod in awaited:
        if (forced_at := _forced_at(pod, drain)) and drain.deadline and now >= forced_at:
            step.delete.append((pod, max(1, (drain.deadline - now) // SECOND)))
            continue
        step.look_by(forced_at)
        if pod.deleting:
            step.stopping.append(pod)
            step.look_by(_overdue_at(pod, drain))
        elif _came_back(pod, drain):
            step.look_by(drain.deadline)
            _add_blocker(step, _protection(pod, pdbs, now), otherwise_until=now + RECHECK_PDB_AFTER)
        elif tier(pod) == turn:
            _evict_or_wait(step, pod, drain, pdbs, now)
    if step.held and not step.timed_out:
        step.look_by(times_out_at)
    return step


def work_left(pods: Iterable[Pod], tainted_at: datetime) -> int:
    """A count that falls when a pod starts to stop, and again when it has. It omits latecomers, which may churn."""
    return sum(1 if pod.deleting else 2 for pod in pods if not (pod.finished or _is_latecomer(pod, tainted_at)))


def awaited_attachments(attachments: Iterable[VolumeAttachment], in_use: Set[str]) -> list[VolumeAttachment]:
    """The attachments that must still detach. `in_use` names the volumes of pods that stay to the end, which cannot."""
    return [a for a in attachments if (volume := a.spec.source.persistent_volume_name) and volume not in in_use]


def queued_behind(held: Collection[Pod], pod: Pod, last_call: datetime | None) -> bool:
    """Whether the pod's turn cannot come for as long as the `held` pods stay on its node."""
    created = pod.metadata.creation_timestamp
    came_back = tolerates_disruption(pod) and created is not None and last_call is not None and created >= last_call
    return any(came_back or tier(other) < tier(pod) for other in held)


def tier(pod: Pod) -> tuple[bool, bool, bool]:
    """The pod's tier in a drain. Each tier is gone before the next is evicted."""
    return is_critical(pod), pod.is_daemon, tolerates_disruption(pod)


def _is_awaited(pod: Pod, drain: DrainState, now: datetime) -> bool:
    if pod.finished or pod.is_static or (pod.is_daemon and tolerates_disruption(pod)):
        return False
    overdue_at = _overdue_at(pod, drain)
    return overdue_at is None or now < overdue_at


def _is_still_awaited(
    step: DrainStep, pod: Pod, drain: DrainState, pdbs: Collection[PodDisruptionBudget], now: datetime
) -> bool:
    """Whether the drain waits for the pod. One that came back is left to the end, unless something protects it."""
    if not _came_back(pod, drain):
        return True
    if drain.deadline and now >= drain.deadline:
        return False
    return _protection(pod, () if _why_bypass(step, pod, drain.settings, pdbs, now) else pdbs, now) is not None


def _is_latecomer(pod: Pod, tainted_at: datetime) -> bool:
    created = pod.metadata.creation_timestamp
    return created is not None and created >= tainted_at + SCHEDULERS_KNOW_AFTER


def _times_out_at(drain: DrainState, awaited: Iterable[Pod]) -> datetime:
    grace_ends = (pod.metadata.deletion_timestamp for pod in awaited if not _is_latecomer(pod, drain.tainted_at))
    return max(filter(None, (drain.tainted_at, drain.progress_at, *grace_ends))) + drain.settings.drain_timeout


def _timed_out(drain: DrainState, awaited: Iterable[Pod], *, stalled: bool) -> str:
    timeout, most = drain.settings.drain_timeout, drain.settings.max_eviction_attempts
    refusals = (drain.refusals.get(pod.metadata.uid) for pod in awaited if not pod.deleting)
    if most and any(refusal.attempts >= most for refusal in refusals if refusal):
        return f"a pod's refusals have reached max-eviction-attempts, {most}"
    return f"it has made no progress for its drain-timeout, {format_duration(timeout)}" if stalled else ""


def _why_bypass(
    step: DrainStep, pod: Pod, settings: PoolSettings, pdbs: Collection[PodDisruptionBudget], now: datetime
) -> str:
    if moved_by_operator(pod, pdbs):
        return ""
    if EvictionVerdict(pod, pdbs, now, settings).may_bypass_pdb:
        return "it has been unready for its nodepool's delete-unready-after"
    if step.timed_out and settings.on_drain_timeout == FORCE:
        return f"its nodepool's on-drain-timeout is {FORCE}, and the drain has timed out: {step.timed_out}"
    return ""


def _came_back(pod: Pod, drain: DrainState) -> bool:
    """Whether the taint does not keep this pod's successors away, so that evicting it could go on for ever."""
    created = pod.metadata.creation_timestamp
    # Any other pod that arrives so late names the node in its spec, and went past the scheduler.
    since = drain.last_call if tolerates_disruption(pod) else drain.tainted_at + SCHEDULERS_KNOW_AFTER
    return created is not None and since is not None and created >= since


def _overdue_at(pod: Pod, drain: DrainState) -> datetime | None:
    due = pod.metadata.deletion_timestamp
    if due is None:
        return None
    return min(due + OVERDUE_AFTER, max(due, drain.deadline)) if drain.deadline else due + OVERDUE_AFTER


def _forced_at(pod: Pod, drain: DrainState) -> datetime | None:
    """When the pod must be deleted so that it is gone by the deadline, unless it already will be."""
    if drain.deadline is None:
        return None
    if (due := pod.metadata.deletion_timestamp) is None:
        grace = min(pod.spec.termination_grace_period_seconds, LONGEST_GRACE_SECONDS)
        return None if _came_back(pod, drain) else drain.deadline - grace * SECOND
    granted = min(pod.metadata.deletion_grace_period_seconds or 0, LONGEST_GRACE_SECONDS)
    if granted <= 1 or due <= drain.deadline + SECOND:
        return None
    return drain.deadline - (granted - 1) * SECOND  # the server heeds only a shorter grace period


def _protection(pod: Pod, pdbs: Collection[PodDisruptionBudget], now: datetime) -> Reason | None:
    return next(iter(EvictionVerdict(pod, pdbs, now).refusals), None)


def _evict_or_wait(
    step: DrainStep, pod: Pod, drain: DrainState, pdbs: Collection[PodDisruptionBudget], now: datetime
) -> None:
    refusal = drain.refusals.get(pod.metadata.uid)
    verdict = EvictionVerdict(pod, pdbs, now, drain.settings)
    if protected := verdict.annotation:
        _add_blocker(step, protected)
    elif refusal and refusal.attempts and (why := _why_bypass(step, pod, drain.settings, pdbs, now)):
        step.bypass.setdefault(why, []).append(pod)
    elif refusal and now < refusal.retry_at:
        if refusal.attempts and not verdict.moved_by_operator:
            step.look_by(verdict.bypass_at)
        # The Eviction API decides. Our own reading of the PDBs only puts its answer into words.
        message = f"the eviction of pod {pod.key} was refused: {refusal.message}"
        refused = verdict.pdb_refusal or Reason("EvictionRefused", message, f"pod/{pod.key}")
        _add_blocker(step, refused, refusal.retry_at)
    else:
        step.evict.append(pod)


def _add_blocker(step: DrainStep, reason: Reason | None, otherwise_until: datetime | None = None) -> None:
    if reason:
        step.held.append(reason)
        step.look_by(reason.until or otherwise_until)


def last_call_of(claim: NodeClaim | None) -> datetime | None:
    return record.last_call if (record := DRAIN.read(claim)) else None


def with_last_call(moment: datetime) -> dict[str, str]:
    return DRAIN.entry(DrainRecord(1, moment.replace(microsecond=0)))
