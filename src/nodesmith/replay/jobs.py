"""The Jobs that the metrics show, and the pods of other owners, which are replayed as Jobs of one pod."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from nodesmith.api import kinds
from nodesmith.replay.period import Period
from nodesmith.replay.replicas import NO_OWNER
from nodesmith.replay.series import COARSE, SPARSE, Run, Series, SeriesReader, values_of
from nodesmith.replay.templates import Owner
from nodesmith.sim.scenario.schema import WorldSpec

JOB_START, JOB_END = "kube_job_status_start_time", "kube_job_status_completion_time"
POD_INFO = "kube_pod_info"
_POD_LABELS = ("namespace", "pod", "created_by_kind", "created_by_name")
_OTHER_OWNERS = 'created_by_kind!~"ReplicaSet|StatefulSet|.*DaemonSet|Job|Node"'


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

    @property
    def sized_as(self) -> Owner:
        """Whose past requests it gets. A CronJob's runs are alike, while the steps of a workflow are not."""
        return self.family if self.own.kind == kinds.JOB.name else self.own


async def read_runs(reader: SeriesReader, period: Period) -> tuple[list[PastRun], set[Owner]]:
    """Returns the runs in order of their starts, and every Job that the metrics have."""

    async def of_jobs(metric: str, every: int) -> Series:
        return await reader.read(metric, "namespace", "job_name", every=every)

    starts = await of_jobs(JOB_START, COARSE)
    pod_ends = await reader.read("kube_pod_completion_time", "namespace", "pod", every=SPARSE)
    runs = list(_other_pods(await _read_other_pods(reader), pod_ends, period))
    if not starts:
        return runs, set()
    ends = await of_jobs(JOB_END, COARSE)
    active = await reader.read("kube_job_status_active", "namespace", "job_name", positive=True)
    widths, totals = [await of_jobs(f"kube_job_spec_{name}", SPARSE) for name in ("parallelism", "completions")]
    where = f'owner_kind="{kinds.CRON_JOB.name}"'
    owners = await reader.read("kube_job_owner", "namespace", "job_name", "owner_name", every=SPARSE, where=where)
    families = {(namespace, name): Owner(kinds.CRON_JOB.name, namespace, owner) for namespace, name, owner in owners}
    pods = await reader.read(POD_INFO, *_POD_LABELS, every=SPARSE, where='created_by_kind="Job"')
    pod_starts = await reader.read("kube_pod_start_time", "namespace", "pod", every=SPARSE) if pod_ends else {}
    samples, pod_spans = {}, defaultdict[tuple[str, ...], list[tuple[float, float]]](list)
    for (namespace, pod, _, job), seen in pods.items():
        samples[namespace, job] = pod, seen[0].first
        if (began := pod_starts.get((namespace, pod))) and (ended := pod_ends.get((namespace, pod))):
            pod_spans[namespace, job].append((began[-1].value, ended[-1].value))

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
                when = max(start, period.start)
                runs.append(PastRun(own, families.get(key, own), when, seconds, width, total, samples.get(key)))
    return sorted(runs, key=lambda run: (run.start, run.own)), {Owner(kinds.JOB.name, *key) for key in starts}


async def _read_other_pods(reader: SeriesReader) -> Series:
    """A detached pod has no controller in the metrics, but its Deployment's replicas answer for it."""
    pods = await reader.read(POD_INFO, *_POD_LABELS, where=_OTHER_OWNERS)
    bare = "pod", (name for _, name, kind, _ in pods if kind in NO_OWNER)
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


def _other_pods(pods: Series, ends: Series, period: Period) -> Iterator[PastRun]:
    for (namespace, name, kind, owner), seen in pods.items():
        start, end = max(seen[0].first, period.start), (period.gone_at(seen[-1].last) or math.inf) + period.step
        if ended := ends.get((namespace, name)):
            end = min(end, ended[-1].value)
        own = Owner(kinds.POD.name, namespace, name)
        family = own if kind in NO_OWNER else Owner(kind, namespace, owner)
        if end > period.start and start < period.end:
            yield PastRun(own, family, start, max(1, end - start), pod=(name, seen[0].first))
