"""The Jobs that the metrics show, and the pods of other owners, which are replayed as Jobs of one pod."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from nodesmith.api import kinds
from nodesmith.replay.period import Period
from nodesmith.replay.pod_ends import POD_KEY, PodEnds, read_pod_ends, readings_of
from nodesmith.replay.replicas import NO_OWNER, POD_INFO
from nodesmith.replay.series import COARSE, SPARSE, Run, Series, SeriesReader, values_of
from nodesmith.replay.templates import Owner
from nodesmith.sim.scenario.schema import WorldSpec

JOB_START, JOB_END = "kube_job_status_start_time", "kube_job_status_completion_time"
JOB_ACTIVE, JOB_OWNER, POD_START = "kube_job_status_active", "kube_job_owner", "kube_pod_start_time"
JOB_WIDTH, JOB_TOTAL = "kube_job_spec_parallelism", "kube_job_spec_completions"
_POD_LABELS = (*POD_KEY, "created_by_kind", "created_by_name")
_BY_OWNER = "ReplicaSet|StatefulSet|.*DaemonSet|Job"  # a static pod's owner is its Node
_SCHEDULED = re.compile(r"(.+)-(2[5-9][0-9]{6}|[3-9][0-9]{7})")  # in minutes since 1970, which is no date's digits


@dataclass(frozen=True)
class PastRun:
    """One run of a Job, or one pod of another owner."""

    own: Owner
    """The Job or the pod."""
    family: Owner
    """What it shares its template with: its CronJob, the pod's owner, or itself."""
    start: float
    """The period's start, if it was running then."""
    pod_seconds: float
    """How long each pod runs. It is infinite for one that outlasts the period."""
    parallelism: int = 1
    completions: int = 1
    pod: tuple[str, int] | None = None
    """The name of one of its pods, and a time by which the metrics have that pod."""
    failed: bool = False
    """Whether the Job ended without completing."""

    @property
    def sized_as(self) -> Owner:
        """Whose past requests it gets. A CronJob's runs are alike, while the steps of a workflow are not."""
        return self.family if self.own.kind == kinds.JOB.name else self.own


async def read_runs(reader: SeriesReader, period: Period) -> tuple[list[PastRun], set[Owner]]:
    """Returns the runs in order of their starts, and every Job that the metrics have."""

    async def of_jobs(metric: str, every: int) -> Series:
        return await reader.read(metric, "namespace", "job_name", every=every)

    starts = await of_jobs(JOB_START, COARSE)
    others = await _read_other_pods(reader)
    pod_ends = await read_pod_ends(reader) if starts or others else PodEnds({}, {})
    runs = list(_other_pods(others, pod_ends, period))
    if not starts:
        return runs, set()
    ends = await of_jobs(JOB_END, COARSE)
    active = await reader.read(JOB_ACTIVE, "namespace", "job_name", positive=True)
    widths, totals = [await of_jobs(metric, SPARSE) for metric in (JOB_WIDTH, JOB_TOTAL)]
    families = {key: scheduled_by(Owner(kinds.JOB.name, *key)) for key in starts}
    owners = await reader.read(JOB_OWNER, "namespace", "job_name", "owner_kind", "owner_name", every=SPARSE)
    for namespace, name, kind, owner in sorted(owners, key=lambda key: key[2] == kinds.CRON_JOB.name):
        families[namespace, name] = Owner(kind, namespace, owner) if kind == kinds.CRON_JOB.name else None
    pods = await reader.read(POD_INFO, *_POD_LABELS, every=SPARSE, where='created_by_kind="Job"')
    pod_starts = await reader.read(POD_START, *POD_KEY, every=SPARSE) if pod_ends.times else {}
    samples, pod_spans = {}, defaultdict[tuple[str, ...], list[tuple[float, float]]](list)
    for (namespace, pod, uid, _, job), seen in pods.items():
        samples[namespace, job] = pod, seen[0].first
        if (began := readings_of(pod_starts, (namespace, pod, uid))) and (ended := pod_ends.of((namespace, pod, uid))):
            pod_spans[namespace, job].append((began[-1].value, max(began[-1].value, ended)))

    for (namespace, name), readings in starts.items():
        key, times = (namespace, name), values_of(readings)
        for start, limit in zip(times, [*times[1:], math.inf], strict=True):
            busy = [run for run in active.get(key, ()) if run.last >= start and run.first < limit]
            completed = next((time for time in values_of(ends.get(key, ())) if start <= time < limit), None)
            spans = [span for span in pod_spans.get(key, ()) if start <= span[0] < limit]
            end = completed if completed is not None else min(limit, _end_of_unfinished(start, busy, spans, period))
            width = int(max((run.value for run in widths.get(key) or busy), default=1))
            total = int(totals[key][-1].value) if key in totals else width
            if end > period.start and start < period.end and (width := min(width, total)) > 0:
                if completed is None or start <= period.start:  # how many pods succeeded in the period is not known
                    total, seconds = width, end - max(start, period.start)
                else:
                    seconds = _pod_seconds(spans, total) or (end - start) / math.ceil(total / width)
                own = Owner(kinds.JOB.name, namespace, name)
                when, failed = max(start, period.start), completed is None and end < math.inf
                runs.append(PastRun(own, families[key] or own, when, seconds, width, total, samples.get(key), failed))
    return sorted(runs, key=lambda run: (run.start, run.own)), {Owner(kinds.JOB.name, *key) for key in starts}


def is_replayed_by_owner(owner: Owner) -> bool:
    """Whether its pods are replayed only if other metrics than their own have it."""
    return owner.has_replicas or bool(re.fullmatch(_BY_OWNER, owner.kind))


def scheduled_by(job: Owner) -> Owner | None:
    """The CronJob that the Job's name shows, for want of its owner. It is named after its scheduled minute."""
    found = _SCHEDULED.fullmatch(job.name)
    return Owner(kinds.CRON_JOB.name, job.namespace, found[1]) if found else None


async def _read_other_pods(reader: SeriesReader) -> Series:
    """A detached pod has no controller in the metrics, but its Deployment's replicas answer for it."""
    pods = await reader.read(POD_INFO, *_POD_LABELS, where=f'created_by_kind!~"{_BY_OWNER}|Node"')
    bare = "pod", (name for _, name, _, kind, _ in pods if kind in NO_OWNER)
    where = f'created_by_kind="{kinds.REPLICA_SET.name}"'
    detached = await reader.read(POD_INFO, "namespace", "pod", every=SPARSE, where=where, named=bare)
    return {key: seen for key, seen in pods.items() if key[:2] not in detached}


def _end_of_unfinished(start: float, busy: Sequence[Run], pods: Sequence[tuple[float, float]], period: Period) -> float:
    """The end of a Job without a completion time: it failed, was deleted, or still runs."""
    if busy:
        return period.gone_at(busy[-1].last) or math.inf
    return max((end for _, end in pods), default=start + period.step / 2)


def _pod_seconds(spans: Sequence[tuple[float, float]], completions: int) -> float:
    """The mean time of the pods that ended last. A Job's own time would include its pods' waits for nodes."""
    last = sorted(spans, key=lambda span: span[1])[-completions:]
    return max(1, fmean(end - start for start, end in last) - WorldSpec().pod_start) if last else 0


def _other_pods(pods: Series, ends: PodEnds, period: Period) -> Iterator[PastRun]:
    for (namespace, name, uid, kind, owner), seen in pods.items():
        start, end = max(seen[0].first, period.start), (period.gone_at(seen[-1].last) or math.inf) + period.step
        if ended := ends.of((namespace, name, uid), seen[-1].last - period.step):
            end = min(end, ended)
        own = Owner(kinds.POD.name, namespace, name)
        family = own if kind in NO_OWNER else Owner(kind, namespace, owner)
        if end > period.start and start < period.end:
            yield PastRun(own, family, start, max(1, end - start), pod=(name, seen[0].first))
