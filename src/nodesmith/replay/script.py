"""The workloads as they were at the start, and the steps that replay what they did."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count

import msgspec
from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import PodSpec
from nodesmith.api.core.workloads import DeploymentSpec, Job, JobSpec
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import merged
from nodesmith.inputs.workloads import is_shape_only
from nodesmith.replay.history import History, span_text
from nodesmith.replay.jobs import JOB_START, PastRun, is_replayed_by_owner, scheduled_by
from nodesmith.replay.notes import Notes
from nodesmith.replay.pods import REQUESTS, PastPod
from nodesmith.replay.replicas import POD_INFO
from nodesmith.replay.templates import Owner, Templates, as_json, manifest_of, reusable
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.edits import job_from

_LONGEST_JOB_NAME = 63  # it is also a label's value
_NEVER_REACHED = 10**9  # as a deadline, which still keeps consolidation from the Job's pods
_NO_DAEMON_SET = "the input lacks these, so no node has their pods"


@dataclass
class StartingPods:
    """The pods that one target has at the start, and that no node has been given yet."""

    target: str
    spec: PodSpec
    count: int


class Script:
    """The manifests and steps that stand for the workloads' history."""

    def __init__(self, history: History, templates: Templates, notes: Notes) -> None:
        self._history, self._templates, self._start = history, templates, history.period.start
        self.objects: list[Json] = []
        self.replayed: list[str] = []
        self._steps: list[tuple[float, Json]] = []
        self._starting: dict[Owner, StartingPods] = {}
        self._job_names = {run.own.key for run in history.runs}
        self._job_templates: dict[bytes, Json] = {}
        self._remarks: dict[str, list[Owner]] = {}
        self._add_workloads()
        self._add_runs(self._add_other_pods())
        self._add_unrecorded_jobs()
        self._remark_left_out()
        self._remark(
            "the metrics lack these for a while, in which they keep their replicas", history.workloads.with_holes
        )
        self._remark("these appear later, and start with 0 replicas", history.workloads.appeared)
        self._remark("these were deleted, and go to 0 replicas", history.workloads.vanished)
        for remark, owners in self._remarks.items():
            notes.about(remark, (owner.target for owner in owners))

    @property
    def steps(self) -> list[Json]:
        ordered = sorted(self._steps, key=lambda step: step[0])
        return [{"at": span_text(time - self._start)} | action for time, action in ordered]

    def starting(self, pod: PastPod) -> StartingPods | None:
        """What the pod is one of, if the replay starts with it."""
        own = Owner(kinds.POD.name, pod.owner.namespace, pod.name)
        return self._starting.get(own) or self._starting.get(pod.owner)

    def _remark(self, remark: str, owners: Iterable[Owner]) -> None:
        for owner in owners:
            self._remarks.setdefault(remark, []).append(owner)

    def _step(self, time: float, **action: Json) -> None:
        if time < self._history.period.end:
            self._steps.append((time, action))

    def _remark_source(self, owner: Owner, *, found: bool) -> None:
        if not found:
            self._remark(f"neither the input nor {REQUESTS} has the size of these, so they are left out", [owner])
        else:
            self._remark("the input lacks these, so they have their pods' past requests, and no other rules", [owner])

    def _add_workloads(self) -> None:
        past, templates = self._history.workloads, self._templates
        given = {owner for owner in (*templates.written, *templates.pods) if owner.has_replicas}
        for owner in sorted(given | past.replicas.keys()):
            counts = past.replicas.get(owner) or [(self._start, self._unrecorded_replicas(owner))]
            spec = templates.spec(owner)
            if not templates.has(owner) and any(replicas for _, replicas in counts):
                self._remark_source(owner, found=spec is not None)
            if spec is None or isinstance(spec, JobSpec):
                continue
            spec = replace(spec, paused=False) if isinstance(spec, DeploymentSpec) else spec
            first = counts[0][1]
            body = {"replicas": first} | as_json(replace(spec, replicas=first))
            if mark := self._stand_in_mark(owner):
                body = merged(body, {"template": {"metadata": {"annotations": {keys.STANDS_FOR: mark}}}})
            elif isinstance(spec, DeploymentSpec) and templates.has(owner) and not templates.has_strategy(owner):
                self._remark("the input has only the pods of these, so they get the default strategy", [owner])
            self.objects.append(manifest_of(owner, body))
            self.replayed += [owner.target] * (owner in past.replicas)
            if owner.kind == kinds.STATEFUL_SET.name:  # each pod by name, so that it starts where its volume is
                for pod in (Owner(kinds.POD.name, owner.namespace, f"{owner.name}-{n}") for n in range(first)):
                    self._starting[pod] = StartingPods(pod.target, spec.template.spec, 1)
            else:
                self._starting[owner] = StartingPods(owner.target, spec.template.spec, first)
            for time, replicas in counts[1:]:
                self._step(time, scale={"target": owner.target, "replicas": replicas})
            self._add_rollouts(owner)
        for owner in (owner for owner in past.rollouts if owner.kind == kinds.DAEMON_SET.name):
            if owner.key in templates.daemon_sets:
                self._add_rollouts(owner)
            else:
                self._remark(_NO_DAEMON_SET, [owner])

    def _stand_in_mark(self, owner: Owner) -> str:
        kind = self._history.workloads.other_kinds.get(owner)
        return f"{kind}/{owner.name}" if kind else self._templates.stand_in_mark(owner)

    def _add_rollouts(self, owner: Owner) -> None:
        for time in self._history.workloads.rollouts.get(owner, ()):
            self._step(time, rollout={"target": owner.target})

    def _unrecorded_replicas(self, owner: Owner) -> int:
        if self._templates.created_after(owner, self._history.period.end):
            self._remark("these are newer than the history, so they have 0 replicas", [owner])
            return 0
        self._remark("the metrics lack these, so they keep the input's replicas throughout", [owner])
        written = self._templates.written.get(owner)
        return (
            written.spec.replicas if written and not isinstance(written, Job) else len(self._templates.running(owner))
        )

    def _add_other_pods(self) -> set[Owner]:
        """Adds the pods that some operator keeps running, or that the metrics lack. Returns their owners."""
        recorded, kept = {run.family for run in self._history.runs}, set()
        for owner in self._templates.pods:
            pods = self._templates.running(owner) if not owner.has_replicas and owner.kind != kinds.JOB.name else []
            lasting = all(pod.controller and pod.spec.restart_policy == "Always" for pod in pods)
            if (
                not pods
                or (owner in recorded and not lasting)
                or self._templates.created_after(owner, self._history.period.end)
            ):
                continue
            kept.add(owner)
            self._remark("no metric has the replicas of these, so they keep the input's pods throughout", [owner])
            for pod in pods:
                template, own = reusable(pod.metadata, pod.spec), Owner(kinds.POD.name, owner.namespace, pod.name)
                meta = replace(template.metadata, name=pod.name, namespace=owner.namespace)
                meta = replace(meta, owner_references=pod.metadata.owner_references)
                self.objects.append({"apiVersion": "v1", "kind": "Pod"} | as_json(replace(template, metadata=meta)))
                self._starting[own] = StartingPods(own.target, template.spec, 1)
        return kept

    def _add_runs(self, kept: set[Owner]) -> None:
        kept = kept | {written for owner, written in self._templates.stands_for.items() if owner.has_replicas}
        runs = [run for run in self._history.runs if run.own.kind == kinds.JOB.name or run.family not in kept]
        models = {run.family: run.own for run in runs if self._templates.has(run.own)}
        specs: dict[Owner, JobSpec | None] = {}
        for run in runs:
            choices = (run.family, models.get(run.family, run.own)) if run.own.kind == kinds.JOB.name else ()
            sized = [run.sized_as] * (run.sized_as in self._templates.requests)
            model = next(chain(filter(self._templates.has, choices), sized), run.family)
            if model not in specs:
                found = self._templates.spec(model, like=run.family)
                specs[model] = found if isinstance(found, JobSpec) else None
                if not self._templates.has(model) and (run.own.kind == kinds.JOB.name or not found):
                    self._remark_source(run.family, found=found is not None)
            if spec := specs[model]:
                self._add_run(run, spec)
        self.replayed += sorted({run.family.target for run in runs if run.family.kind == kinds.CRON_JOB.name})
        pods = {run.family: None for run in runs if run.own.kind == kinds.POD.name}
        self._remark("each pod of these is replayed as a Job that cannot afford an eviction", pods)

    def _add_run(self, run: PastRun, spec: JobSpec) -> None:
        if spec.active_deadline_seconds is not None and self._would_fail_anyway(run, spec.active_deadline_seconds):
            self._remark("some runs of these failed or outlasted activeDeadlineSeconds, and now complete", [run.family])
            spec = replace(spec, active_deadline_seconds=_NEVER_REACHED)
        template, name = self._job_template(run, spec), _job_name(run.own.name)
        target = f"job/{run.own.namespace}/{template['metadata']['name']}"
        seconds = "Never" if run.pod_seconds == math.inf else span_text(max(1, run.pod_seconds))
        action: Json = {"target": target, "name": name, "runTime": seconds}
        if (run.parallelism, run.completions) != (1, 1):
            action |= {"parallelism": run.parallelism, "completions": run.completions}
        if run.start > self._start:
            self._step(run.start, runJob=action)
        else:
            self.objects.append(job_from(template, msgspec.convert(action, schema.RunJob, dec_hook=schema.decode)))
            running = StartingPods(f"job/{run.own.namespace}/{name}", spec.template.spec, run.parallelism)
            self._starting[run.own] = running

    def _would_fail_anyway(self, run: PastRun, deadline: int) -> bool:
        """Whether the run's failure in a replay would be no harm of the pools'."""
        seconds = (run.pod_seconds + schema.WorldSpec().pod_start) * math.ceil(run.completions / run.parallelism)
        return run.failed or min(seconds, self._history.period.end - run.start) >= deadline

    def _job_template(self, run: PastRun, spec: JobSpec) -> Json:
        """Returns the suspended Job that the run is a copy of. Runs that are alike share one."""
        family, namespace = run.family, run.own.namespace
        owner = family.name if family.kind == kinds.CRON_JOB.name else ""
        pod = spec.template.spec
        pod = replace(pod, restart_policy="Never") if pod.restart_policy == "Always" else pod
        spec = replace(spec, template=replace(spec.template, spec=pod), suspend=True, parallelism=1, completions=1)
        spec = replace(spec, backoff_limit=0) if run.own.kind == kinds.POD.name else spec
        sort = msgspec.json.encode([namespace, owner, spec])
        if sort not in self._job_templates:
            name = next(name for name in _template_names(family.name) if f"{namespace}/{name}" not in self._job_names)
            self._job_names.add(f"{namespace}/{name}")
            body = manifest_of(Owner(kinds.JOB.name, namespace, name), as_json(spec))
            if owner:
                reference = {"apiVersion": "batch/v1", "kind": kinds.CRON_JOB.name, "name": owner, "uid": family.target}
                body["metadata"]["ownerReferences"] = [reference | {"controller": True}]
            self._job_templates[sort] = body
            self.objects.append(body)
        return self._job_templates[sort]

    def _add_unrecorded_jobs(self) -> None:
        templates, ran = self._templates, {run.family for run in self._history.runs}
        for owner, cron_job in templates.cron_jobs.items():
            if owner not in ran and (spec := templates.spec(owner)):
                self._remark(f"{JOB_START} has no run of these, so they run on their schedules", [owner])
                self.objects.append(manifest_of(owner, as_json(cron_job) | {"jobTemplate": {"spec": as_json(spec)}}))
        for owner in dict.fromkeys((*templates.written, *templates.pods)):
            if owner.kind != kinds.JOB.name or owner in self._history.jobs or not templates.running(owner):
                continue
            if templates.stands_for.get(owner) in ran:
                continue
            job, spec = templates.written.get(owner), templates.spec(owner)
            if job and spec and not (job.metadata.creation_timestamp or is_shape_only(job)):
                self._remark(f"{JOB_START} lacks these, so they start with the replay", [owner])
                self.objects.append(manifest_of(owner, as_json(spec)))
            elif not templates.created_after(owner, self._history.period.end):
                self._remark(f"{JOB_START} lacks these, so they are left out", [owner])

    def _remark_left_out(self) -> None:
        """Names the owners of past pods that are neither replayed nor named so far."""
        history, templates = self._history, self._templates
        known = {*history.workloads.replicas, *history.jobs, *(run.family for run in history.runs), *self._starting}
        known.update(*self._remarks.values())
        scheduled = templates.cron_jobs.keys() - {run.family for run in history.runs}
        for owner in history.workloads.with_pods:
            if owner.kind == kinds.DAEMON_SET.name:
                self._remark(_NO_DAEMON_SET, [owner] * (owner.key not in templates.daemon_sets))
            elif owner not in known and is_replayed_by_owner(owner) and scheduled_by(owner) not in scheduled:
                self._remark(f"only {POD_INFO} has these, so their pods are left out", [owner])


def _job_name(name: str) -> str:
    if len(name) <= _LONGEST_JOB_NAME:
        return name
    return f"{name[: _LONGEST_JOB_NAME - 9].rstrip('-.')}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _template_names(stem: str) -> Iterator[str]:
    yield _job_name(f"{stem}-template")
    yield from (_job_name(f"{stem}-template-{number}") for number in count(2))
