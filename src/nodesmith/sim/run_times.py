"""How long the pods of Jobs and CronJobs run, where their manifests do not say."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from statistics import median

from nodesmith.api import keys, kinds
from nodesmith.api.core.cron_jobs import CronJob
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.workloads import JobSpec
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import nested
from nodesmith.inputs.assumptions import read_time
from nodesmith.inputs.items import InputObject, Warn, of_kind, pod_spec_path

ASSUMED_SECONDS = 60
"""For a CronJob's pods, which would pile up if they never ended."""


def with_run_times(items: Sequence[InputObject], warn: Warn) -> Iterator[InputObject]:
    """Gives a `run-time` to each CronJob and each Job with a deadline, and to what a dump has of theirs."""
    times = dict(_of_cron_jobs(items, warn))
    guessed, endless = [], []
    for item, job in of_kind(items, kinds.JOB):
        if _owner(item) in times:
            times[_name(item)] = times[_owner(item)]
        elif job.pods_wanted and keys.RUN_TIME not in job.spec.template.metadata.annotations:
            if seconds := _within_deadline(job.spec):
                times[_name(item)] = _duration(seconds)
                guessed.append(item.key)
            elif not job.metadata.uid:
                endless.append(item.key)
    _warn_of(guessed, "Jobs run for half of their activeDeadlineSeconds", warn)
    _warn_of(endless, "Jobs never end", warn)
    for item in items:
        time = times and (times.get(_name(item)) or times.get(_owner(item)))
        if time and (path := pod_spec_path(item.manifest.body)):
            yield item.edited(nested((*path[:-1], "metadata", "annotations"), {keys.RUN_TIME: time}))
        else:
            yield item


def _of_cron_jobs(items: Sequence[InputObject], warn: Warn) -> Iterator[tuple[str, str]]:
    past: dict[str, list[float]] = {}
    for item, job in of_kind(items, kinds.JOB):
        with suppress(ValueError):
            ended = read_time(item.manifest.body.get("status", {}).get("completionTime"))
            seconds = (ended - (job.status.start_time or ended)).total_seconds()
            past.setdefault(_owner(item), []).append(seconds / _rounds(job.spec))
    guessed = []
    for item, cron_job in of_kind(items, kinds.CRON_JOB):
        name, spec = _name(item), cron_job.spec.job_template.spec
        if stated := spec.template.metadata.annotations.get(keys.RUN_TIME):
            yield name, stated
        elif seconds := (median(past[name]) if name in past else _last_run(cron_job) / _rounds(spec)):
            yield name, _duration(seconds)
        else:
            guessed += [] if cron_job.spec.suspend else [item.key]
            yield name, _duration(min(_within_deadline(spec) or ASSUMED_SECONDS, ASSUMED_SECONDS))
    _warn_of(guessed, "CronJobs run for a minute at most", warn)


def _warn_of(names: Sequence[str], what: str, warn: Warn) -> None:
    if names:
        warn(f"for want of the annotation {keys.RUN_TIME}, the pods of these {what}: {some(names)}")


def _name(item: InputObject) -> str:
    return f"{item.kind.name}/{item.key}"


def _owner(item: InputObject) -> str:
    owner = item.view.controller
    return f"{owner.kind}/{item.key.partition('/')[0]}/{owner.name}" if owner else ""


def _rounds(spec: JobSpec) -> int:
    """Returns how many of its pods run one after another."""
    return -(-(spec.completions or 1) // max(spec.parallelism, 1))


def _last_run(cron_job: CronJob) -> float:
    began, ended = cron_job.status.last_schedule_time, cron_job.status.last_successful_time
    return max((ended - began).total_seconds(), 0) if began and ended else 0


def _within_deadline(spec: JobSpec) -> float:
    """Returns a time that does not fail the Job by itself, or 0 if it has no deadline."""
    return (spec.active_deadline_seconds or 0) / 2 / _rounds(spec)


def _duration(seconds: float) -> str:
    return format_duration(timedelta(seconds=min(max(round(seconds), 1), 2**31)))
