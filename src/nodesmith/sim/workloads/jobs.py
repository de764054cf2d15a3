"""Jobs."""

from collections import Counter
from datetime import datetime

from nodesmith.api import kinds
from nodesmith.api.jobs import Job
from nodesmith.api.pods import Pod
from nodesmith.sim.observer import WORKLOADS
from nodesmith.sim.workloads.base import WorkloadController, is_active
from nodesmith.sim.world import World

TRACKING = "batch.kubernetes.io/job-tracking"
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 10, 600


class Jobs(WorkloadController[Job]):
    def __init__(self, world: World) -> None:
        super().__init__(world, kinds.JOB)
        self._uncounted: dict[str, Counter[str]] = {}
        self._failed_at: dict[str, datetime] = {}
        self._dismissing = False
        world.server.subscribe(kinds.POD, self._count)

    def _count(self, old: Pod | None, new: Pod | None) -> None:
        """A pod that is deleted before it has succeeded is a failure, unless its Job dismissed it."""
        if new and TRACKING in new.metadata.finalizers and not is_active(new):  # only pods from a dump have it
            self.world.agenda.after(0, self._release, new)
        owner = old.controller if old and is_active(old) and not (new and is_active(new)) else None
        if owner and owner.kind == kinds.JOB.name and not self._dismissing:
            outcome = "succeeded" if new and new.status.phase == "Succeeded" else "failed"
            self._uncounted.setdefault(owner.uid, Counter())[outcome] += 1
            if outcome == "failed":
                self._failed_at[owner.uid] = self.server.clock.now()

    def _release(self, known: Pod) -> None:
        if pod := self.world.current(known):
            rest = [finalizer for finalizer in pod.metadata.finalizers if finalizer != TRACKING]
            self.server.patch(kinds.POD, pod.key, {"metadata": {"finalizers": rest}}, WORKLOADS)

    def reconcile(self, owner: Job) -> None:
        if owner.status.is_true("Complete") or owner.status.is_true("Failed"):
            return
        spec, news = owner.spec, self._uncounted.pop(owner.metadata.uid, Counter())
        succeeded, failed = owner.status.succeeded + news["succeeded"], owner.status.failed + news["failed"]
        active = [pod for pod in self.pods_of(owner) if is_active(pod)]
        if spec.completions is None:  # after one success the others may finish, but none is replaced
            wanted = len(active) if succeeded else spec.parallelism
            complete = succeeded > 0 and not active
        else:
            wanted = min(spec.parallelism, spec.completions - succeeded)
            complete = succeeded >= spec.completions
        self.report(owner, succeeded=succeeded, failed=failed)
        if complete or failed > spec.most_failures:
            ended = {"type": "Complete" if complete else "Failed", "status": "True"}
            self.server.set_conditions(kinds.JOB, owner.key, [ended], WORKLOADS)
            wanted = 0
        self._resize(owner, active, 0 if spec.suspend else wanted, failed)

    def _resize(self, owner: Job, active: list[Pod], wanted: int, failed: int) -> None:
        self._dismissing = True
        for pod in sorted(active, key=lambda pod: not pod.ready)[wanted:]:
            self.delete_pod(pod)
        self._dismissing = False
        if len(active) < wanted and (failed_at := self._failed_at.get(owner.metadata.uid)):
            pause = min(FIRST_RETRY_SECONDS << (failed - 1), LAST_RETRY_SECONDS)
            if (left := pause - self.world.seconds_since(failed_at)) > 0:
                self.chores.add_after(left, owner.key)
                return
        labels = {"job-name": owner.name[:63], "batch.kubernetes.io/job-name": owner.name[:63]}
        for _ in range(wanted - len(active)):
            self.create_pod(owner, {"metadata": {"labels": labels}})
