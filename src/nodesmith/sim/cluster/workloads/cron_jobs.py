"""The simulated CronJob controller."""

from datetime import datetime, timedelta

from nodesmith.api import kinds
from nodesmith.api.core.cron_jobs import CronJob
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.workloads import Job
from nodesmith.api.cron import ZonedSchedule, parse_zoned
from nodesmith.api.unstructured import merged, owner_reference
from nodesmith.kube.port import Refused
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.observer import USER, WORKLOADS

_ENDINGS = ("Complete", "Failed")


class CronJobController:
    """The controller that starts a CronJob's Jobs on its schedule, and deletes the old ones.

    It makes up for no run that was due before it first saw the CronJob.
    """

    def __init__(self, context: SimContext) -> None:
        self._server = context.server
        self._queue = ReconcileQueue(context.timers, "cronjob", self._reconcile)
        self._served_until: dict[str, datetime] = {}  # by UID, as is the next
        self._wakes_at: dict[str, datetime] = {}
        self._server.subscribe(kinds.CRON_JOB, self._changed)
        self._server.subscribe(kinds.JOB, self._job_changed)

    def _changed(self, old: CronJob | None, new: CronJob | None) -> None:
        if new and (old is None or old.spec != new.spec):
            just_before = self._server.clock.now() - timedelta(microseconds=1)
            last = new.status.last_schedule_time or just_before
            self._served_until.setdefault(new.metadata.uid, max(last, just_before))
            self._queue.add(new.key)

    def _job_changed(self, old: Job | None, new: Job | None) -> None:
        owner = old.controller if old and not _has_ended(old) and (new is None or _has_ended(new)) else None
        if old and owner and owner.kind == kinds.CRON_JOB.name:
            self._queue.add(f"{old.metadata.namespace}/{owner.name}")

    def _reconcile(self, key: str) -> None:
        if (owner := self._server.get(kinds.CRON_JOB, key)) is None or owner.deleting:
            return
        jobs = sorted(self._server.ownership.owned(owner.metadata.uid, kinds.JOB), key=lambda job: job.age_order)
        limits = owner.spec.successful_jobs_history_limit, owner.spec.failed_jobs_history_limit
        for ending, limit in zip(_ENDINGS, limits, strict=True):
            for job in [job for job in reversed(jobs) if job.status.is_true(ending)][limit:]:
                self._server.delete(kinds.JOB, job.key, WORKLOADS)
        if owner.spec.suspend:
            return
        try:
            schedule = parse_zoned(owner.spec.schedule, owner.spec.time_zone)
        except ValueError as error:  # a patch can bring it
            raise Refused(f"spec.schedule: {error}", 422) from None
        uid, now = owner.metadata.uid, self._server.clock.now()
        if due := _last_due(schedule, self._served_until[uid], now):
            self._start(owner, due, [job for job in jobs if not _has_ended(job)])
        if (wakes_at := schedule.next_after(due or self._served_until[uid])) and wakes_at != self._wakes_at.get(uid):
            self._wakes_at[uid] = wakes_at
            self._queue.add_after((wakes_at - now).total_seconds(), key)

    def _start(self, owner: CronJob, due: datetime, running: list[Job]) -> None:
        policy, deadline = owner.spec.concurrency_policy, owner.spec.starting_deadline_seconds
        is_late = deadline is not None and (self._server.clock.now() - due).total_seconds() > deadline
        if running and policy == "Forbid" and not is_late:
            return  # it is tried again when that Job ends
        self._served_until[owner.metadata.uid] = due
        name, namespace = f"{owner.name}-{round(due.timestamp()) // 60}", owner.metadata.namespace
        if is_late or self._server.get(kinds.JOB, f"{namespace}/{name}"):
            return
        # These are written as the user, since they are changes of load that the checkers must allow for.
        for job in running if policy == "Replace" else ():
            self._server.delete(kinds.JOB, job.key, USER)
        meta = {"name": name, "namespace": namespace, "ownerReferences": [owner_reference(kinds.CRON_JOB, owner)]}
        template = self._server.body(kinds.CRON_JOB, owner.key)["spec"].get("jobTemplate")
        self._server.create(kinds.JOB, merged(template, {"metadata": meta}), USER)
        status = {"status": {"lastScheduleTime": format_time(due)}}
        self._server.patch(kinds.CRON_JOB, owner.key, status, WORKLOADS, status=True)


def _has_ended(job: Job) -> bool:
    return any(map(job.status.is_true, _ENDINGS))


def _last_due(schedule: ZonedSchedule, after: datetime, now: datetime) -> datetime | None:
    """Returns the latest of the runs that have come due. Any others are skipped."""
    due = None
    while (following := schedule.next_after(due or after)) and following <= now:
        due = schedule.last_by(now) or following
    return due
