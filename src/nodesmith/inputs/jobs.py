"""The Jobs of a dump or snapshot. One that lacks pods, as in a back-off, gets no more than it has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nodesmith.api import kinds
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import merged
from nodesmith.inputs.items import InputObject, Warn, of_kind, some
from nodesmith.inputs.shapes import is_shape_only


def pods_reported(job: InputObject) -> int | None:
    """How many active pods the Job's controller has counted. None for a Job that no controller has seen."""
    status = job.manifest.body.get("status")
    if not (job.view.metadata.uid and status):
        return None
    return active if isinstance(active := status.get("active"), int) else 0


def with_jobs_as_they_stand(items: Sequence[InputObject], warn: Warn) -> Iterator[InputObject]:
    """A snapshot's Job has no template, so it takes one of its pods for that. With no pod it is left out."""
    active: defaultdict[str, list[InputObject]] = defaultdict(list)
    for item, pod in of_kind(items, kinds.POD):
        if pod.controller and not (pod.finished or pod.deleting):
            active[pod.controller.uid].append(item)
    settled: dict[int, InputObject | None] = {}
    short = []
    for item, job in of_kind(items, kinds.JOB):
        pods, shape, patch = active[job.metadata.uid], is_shape_only(job), Json()
        if (reported := 0 if shape else pods_reported(item)) is None:
            continue
        if (has := max(len(pods), reported)) < job.pods_wanted:
            short.append(item.key)
            patch["parallelism"] = has
        elif job.status.is_true("FailureTarget") or job.status.is_true("SuccessCriteriaMet"):
            patch["parallelism"] = 0  # it only waits for its pods to stop
        if shape and pods:
            body, marks = pods[0].manifest.body, pods[0].view.metadata
            meta = {"labels": marks.labels, "annotations": marks.annotations}
            patch["template"] = {"metadata": meta, "spec": merged(body.get("spec"), {"nodeName": None})}
        settled[id(item)] = None if shape and not pods else item.edited({"spec": patch}) if patch else item
    if short:
        warn(f"these Jobs have fewer pods than they want, as in a back-off, and get no more: {some(short)}")
    return filter(None, (settled.get(id(item), item) for item in items))
