"""When the pod of a Job will probably finish, judging by those that have finished before it."""

from datetime import datetime, timedelta
from functools import cached_property

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import Job
from nodesmith.cluster.model import Cluster
from nodesmith.planning.rules.lost_work import job_key

LATE_BY = 1.25  # runs vary, so one is given this many times its forerunners' time


class JobProgress:
    """Estimates from a Job's own finished pods, or else from the last finished Job of the same CronJob."""

    def __init__(self, cluster: Cluster) -> None:
        self._jobs = cluster.jobs

    def finishes_by(self, pod: Pod) -> datetime | None:
        job, started = self._jobs.get(job_key(pod)), pod.status.start_time
        if job is None or started is None:
            return None
        if job.status.succeeded and job.status.start_time and job.status.start_time < started:
            return started + LATE_BY * _each_round(job, started)
        before = self._last_finished.get(job.controller.uid) if job.controller else None
        return started + LATE_BY * before if before else None

    @cached_property
    def _last_finished(self) -> dict[str, timedelta]:
        """By the UID of an owner, how long each pod of its last finished Job took."""
        owned = ((job.status.completion_time, job) for job in self._jobs.values() if job.status.start_time)
        finished = sorted(((end, job) for end, job in owned if end), key=lambda pair: pair[0])
        return {job.controller.uid: _each_round(job, end) for end, job in finished if job.controller}


def _each_round(job: Job, end: datetime) -> timedelta:
    """Returns how long a pod took, if those that have succeeded ran side by side from the Job's start to `end`."""
    rounds = max(job.status.succeeded / max(job.spec.parallelism, 1), 1)
    return (end - (job.status.start_time or end)) / rounds
