"""The owners of pods, as the checkers have seen them."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import INDEX_FAILURES, Job, ReplicaSet, StatefulSet
from nodesmith.api.meta import Object
from nodesmith.sim.checkers.record.rules import comes_back


class OwnerTracker:
    """The owners of pods by UID, and whether they still want the pods that they have lost."""

    def __init__(self) -> None:
        self.known: dict[str, Object | None] = {}  # None once it is gone
        self.edited_at: dict[str, datetime] = {}
        self._active: Counter[str] = Counter()

    def note_owner(self, old: Object | None, new: Object | None, now: datetime) -> None:
        if owner := new or old:
            self.known[owner.metadata.uid] = new
        if old and new and old.metadata.generation != new.metadata.generation:
            self.edited_at[new.metadata.uid] = now

    def note_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod, change in ((old, -1), (new, 1)):
            if pod and not (pod.deleting or pod.finished) and (owner := pod.controller):
                self._active[owner.uid] += change

    def of(self, pod: Pod) -> Object | None:
        return self.known.get(owner.uid) if (owner := pod.controller) else None

    def want_back(self, lost: Pod, lost_since: int = 0) -> bool:
        """Whether the owner wants a successor. One that the input leaves out wants every pod that comes back.

        `lost_since` is how many more pods it has lost, whose places are not this one's.
        """
        if (reference := lost.controller) is None or reference.uid not in self.known:
            return comes_back(lost)
        active = self._active[reference.uid] + lost_since
        match owner := self.known[reference.uid]:
            case ReplicaSet():
                return active < owner.spec.replicas
            case StatefulSet():
                ordinal = lost.name.rpartition("-")[2]
                return ordinal.isdecimal() and int(ordinal) < owner.spec.replicas
            case Job() if not (owner.spec.suspend or any(map(owner.status.is_true, ("Complete", "Failed")))):
                spec, done = owner.spec, owner.status.succeeded
                left = spec.completions - done if spec.completions is not None else spec.parallelism * (not done)
                return active < min(spec.parallelism, left)
        return False

    def would_lose_work(self, pod: Pod, evicted: Iterable[Pod]) -> bool:
        """Whether nothing would make the pod again, or its Job could fail, if all of `evicted` went."""
        if not isinstance(job := self.of(pod), Job):
            return not comes_back(pod)
        spec = job.spec
        if spec.completions is None and job.status.succeeded:
            return True
        rules = spec.pod_failure_policy.rules if spec.pod_failure_policy else ()
        answers = (rule.action for rule in rules for c in rule.on_pod_conditions if c.type == "DisruptionTarget")
        if (answer := next(answers, "Count")) != "Count":
            return answer != "Ignore"
        retries = spec.backoff_limit_per_index
        return (
            spec.active_deadline_seconds is not None
            or (retries is not None and int(pod.metadata.annotations.get(INDEX_FAILURES, 0)) >= retries)
            or job.failures + sum(self.of(other) is job for other in evicted) > spec.most_failures
        )
