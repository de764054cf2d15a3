"""The simulated Job controller."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.core.workloads import INDEX_FAILURES, Job, JobSpec
from nodesmith.api.meta import Json
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.workloads.base import WorkloadController, controller_of, is_active
from nodesmith.sim.observer import WORKLOADS

TRACKING = "batch.kubernetes.io/job-tracking"
INDEX = "batch.kubernetes.io/job-completion-index"
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 10, 600
LAST_CREATION_RETRY_SECONDS = 60
SIGTERM_EXIT_CODE = 143


@dataclass
class _JobState:
    """What the controller remembers of one Job."""

    succeeded: int = 0  # since the status was last written, as is `failed`
    failed: int = 0
    fatal: bool = False  # whether a pod has matched a FailJob rule
    streaks: dict[int | None, tuple[int, datetime]] = field(default_factory=dict)
    """Failures in a row, and the time of the last: by index under `backoffLimitPerIndex`, or else under None."""
    index_failures: dict[int, int] = field(default_factory=dict)
    completed_indexes: set[int] = field(default_factory=set)
    failed_indexes: set[int] = field(default_factory=set)
    deadline: float | None = None  # the `activeDeadlineSeconds` for which a timer is set


class JobController(WorkloadController[Job]):
    """The controller that runs a Job's pods, counts their failures, and completes or fails it."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, kinds.JOB)
        self.queue.last_retry_seconds = LAST_CREATION_RETRY_SECONDS
        self._records: defaultdict[str, _JobState] = defaultdict(_JobState)
        self._deleted_by_job: set[str] = set()
        context.server.subscribe(kinds.POD, self._count)

    def _count(self, old: Pod | None, new: Pod | None) -> None:
        """Counts a pod that has ended. One that is deleted before it succeeds has failed, unless its Job deleted it."""
        if new and TRACKING in new.metadata.finalizers and not is_active(new):  # only pods from a dump have it
            self.context.timers.after(0, self._release, new)
        job = controller_of(self.server, old, kinds.JOB) if old and not (new and is_active(new)) else None
        if not (old and job and _counts_as_active(old, job.spec)) or (new and _counts_as_active(new, job.spec)):
            return
        record, index = self._records[job.metadata.uid], _index_of(old, job.spec)
        if old.metadata.uid in self._deleted_by_job:
            self._deleted_by_job.remove(old.metadata.uid)
        elif new and new.status.phase == "Succeeded":
            record.succeeded += 1
            record.streaks.pop(index, None)
            record.completed_indexes.update(() if index is None else [index])
        else:
            self._count_failure(new or old, job.spec, record, index)

    def _count_failure(self, pod: Pod, spec: JobSpec, record: _JobState, index: int | None) -> None:
        action = _action_for(pod, spec)
        # A failure that the policy ignores still lengthens the back-off.
        record.streaks[index] = record.streaks.get(index, (0,))[0] + 1, self.server.clock.now()
        record.failed += action != "Ignore"
        record.fatal |= action == "FailJob"
        if index is not None:
            before = label_integer(pod.metadata.annotations.get(INDEX_FAILURES)) or 0
            record.index_failures[index] = before + (action != "Ignore")
            if action == "FailIndex" or record.index_failures[index] > (spec.backoff_limit_per_index or 0):
                record.failed_indexes.add(index)

    def _release(self, known: Pod) -> None:
        if pod := self.context.current(known):
            rest = [finalizer for finalizer in pod.metadata.finalizers if finalizer != TRACKING]
            self.server.patch(kinds.POD, pod.key, {"metadata": {"finalizers": rest}}, WORKLOADS)

    def reconcile(self, owner: Job) -> None:
        if owner.status.is_true("Complete") or owner.status.is_true("Failed"):
            return
        spec, record = owner.spec, self._records[owner.metadata.uid]
        succeeded, failed = owner.status.succeeded + record.succeeded, owner.status.failed + record.failed
        record.succeeded = record.failed = 0
        self.report(owner, succeeded=succeeded, failed=failed, **self._index_status(owner, record))
        if spec.suspend or not owner.status.start_time:  # the time starts again when it is resumed
            self.report(owner, startTime=None if spec.suspend else self.server.timestamp())
        placed = [pod for pod in self.pods_of(owner) if _counts_as_active(pod, spec)]
        active = [pod for pod in placed if is_active(pod)]
        if spec.completions is None:  # after one success the others may finish, but none is replaced
            wanted = len(active) if succeeded else spec.parallelism
            over = succeeded > 0 and not active
        else:
            wanted = min(spec.parallelism, spec.completions - succeeded - len(record.failed_indexes))
            over = succeeded + len(record.failed_indexes) >= spec.completions
        if (reason := self._failure(owner, record, failed, over)) or over:
            ended = {"type": "Failed", "reason": reason} if reason else {"type": "Complete"}
            times = {} if reason else {"completionTime": self.server.timestamp()}
            self.server.set_conditions(kinds.JOB, owner.key, [ended | {"status": "True"}], WORKLOADS, **times)
            del self._records[owner.metadata.uid]
        if reason or over or spec.suspend:
            wanted = 0
        for pod in sorted(active, key=lambda pod: not pod.ready)[wanted:]:
            self._deleted_by_job.add(pod.metadata.uid)
            self.delete_pod(pod)
        if wanted > len(placed):
            self._create(owner, record, placed, wanted - len(placed))

    def _index_status(self, owner: Job, record: _JobState) -> Json:
        if owner.spec.backoff_limit_per_index is None:
            return {}
        status = self.server.body(kinds.JOB, owner.key).get("status", {})
        known = {"completedIndexes": record.completed_indexes, "failedIndexes": record.failed_indexes}
        for name, indexes in known.items():
            indexes.update(_parse_indexes(str(status.get(name, "")), owner.spec.completions or 0))
        return {name: ",".join(map(str, sorted(indexes))) for name, indexes in known.items()}

    def _failure(self, owner: Job, record: _JobState, failed: int, over: bool) -> str:
        """The reason for the Job's Failed condition, if it is due."""
        most_indexes = self.server.body(kinds.JOB, owner.key)["spec"].get("maxFailedIndexes")
        if record.fatal:
            return "PodFailurePolicy"
        if failed > owner.spec.most_failures:
            return "BackoffLimitExceeded"
        if self._is_past_deadline(owner, record):
            return "DeadlineExceeded"
        if isinstance(most_indexes, int) and len(record.failed_indexes) > most_indexes:
            return "MaxFailedIndexesExceeded"
        return "FailedIndexes" if over and record.failed_indexes else ""

    def _is_past_deadline(self, owner: Job, record: _JobState) -> bool:
        if (allowed := owner.spec.active_deadline_seconds) is None:
            return False
        if owner.spec.suspend:
            record.deadline = None
            return False
        started = self.server.body(kinds.JOB, owner.key)["status"]["startTime"]
        left = allowed - self.context.seconds_since(datetime.fromisoformat(started))
        if record.deadline != allowed:
            record.deadline = allowed
            self.queue.add_after(left, owner.key)
        return left <= 0

    def _create(self, owner: Job, record: _JobState, placed: list[Pod], count: int) -> None:
        labels = {"job-name": owner.name[:63], "batch.kubernetes.io/job-name": owner.name[:63]}
        indexes: list[int | None] = [None] * count
        if owner.spec.backoff_limit_per_index is not None:
            taken = record.completed_indexes | record.failed_indexes | {_index_of(pod, owner.spec) for pod in placed}
            indexes = list(islice((n for n in range(owner.spec.completions or 0) if n not in taken), count))
        waits = {index: self._back_off_left(record, index) for index in indexes}
        if soonest := min(filter(None, waits.values()), default=0):
            self.queue.add_after(soonest, owner.key)
        for index in indexes:
            if not waits[index]:
                meta: Json = {"labels": labels}
                if index is not None:
                    meta["annotations"] = {INDEX: str(index), INDEX_FAILURES: str(record.index_failures.get(index, 0))}
                self.create_pod(owner, {"metadata": meta})

    def _back_off_left(self, record: _JobState, index: int | None) -> float:
        if index not in record.streaks:
            return 0
        failures, last = record.streaks[index]
        return max(0, min(FIRST_RETRY_SECONDS << (failures - 1), LAST_RETRY_SECONDS) - self.context.seconds_since(last))


def _counts_as_active(pod: Pod, spec: JobSpec) -> bool:
    """Whether the pod is neither counted nor replaced yet. A failure policy implies `podReplacementPolicy: Failed`."""
    waits = spec.pod_replacement_policy == "Failed" or spec.pod_failure_policy is not None
    return not pod.finished and (waits or not pod.deleting)


def _index_of(pod: Pod, spec: JobSpec) -> int | None:
    """The pod's index, if each index has its own limit and back-off."""
    return None if spec.backoff_limit_per_index is None else label_integer(pod.metadata.annotations.get(INDEX))


def _action_for(pod: Pod, spec: JobSpec) -> str:
    """The action of the first failure policy rule that matches. A pod that has started ends by SIGTERM."""
    for rule in spec.pod_failure_policy.rules if spec.pod_failure_policy else ():
        if codes := rule.on_exit_codes:
            if pod.status.start_time and (SIGTERM_EXIT_CODE in codes.values) == (codes.operator == "In"):
                return rule.action
        elif any((has := pod.status.condition(c.type)) and has.status == c.status for c in rule.on_pod_conditions):
            return rule.action
    return "Count"


def _parse_indexes(text: str, completions: int) -> list[int]:
    """Reads indexes in the form `1,3-5`."""
    spans = (part.split("-") for part in text.split(","))
    bounds = ((int(span[0]), int(span[-1])) for span in spans if all(map(str.isdecimal, span)))
    return [index for first, last in bounds for index in range(first, min(last + 1, completions))]
