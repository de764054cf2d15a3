"""CronJobs."""

from datetime import datetime

from nodesmith.api.core.pods import PodTemplate
from nodesmith.api.core.workloads import JobSpec
from nodesmith.api.meta import Object, Record


class JobTemplate(Record, frozen=True):
    """The template from which a CronJob makes Jobs."""

    spec: JobSpec = JobSpec()


class CronJobSpec(Record, frozen=True):
    """The spec of a CronJob."""

    schedule: str = ""
    time_zone: str = ""
    job_template: JobTemplate = JobTemplate()
    concurrency_policy: str = "Allow"
    starting_deadline_seconds: int | None = None
    suspend: bool = False
    successful_jobs_history_limit: int = 3
    failed_jobs_history_limit: int = 1

    @property
    def template(self) -> PodTemplate:
        return self.job_template.spec.template


class CronJobStatus(Record, frozen=True):
    """The status of a CronJob."""

    last_schedule_time: datetime | None = None
    last_successful_time: datetime | None = None


class CronJob(Object, frozen=True):
    """A Kubernetes CronJob."""

    spec: CronJobSpec = CronJobSpec()
    status: CronJobStatus = CronJobStatus()
