"""Kubernetes' own workloads that stand in for other kinds with pod templates, such as Argo Rollouts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object, ObjectMeta
from nodesmith.api.unstructured import mapping_at, merged, without_nulls
from nodesmith.files.documents import Step
from nodesmith.files.manifests import Manifest

_COUNTS = ("replicas", "instances", "count", "size", "parallelism", "minReplicas", "minReplicaCount", "minRunners")
_WHOLE = re.compile("-?[0-9]{1,18}")
_KNATIVE_COUNTS = ("autoscaling.knative.dev/min-scale", "autoscaling.knative.dev/minScale")
_KEPT_AS_WRITTEN: dict[Kind[Object], tuple[str, ...]] = {
    kinds.JOB: ("backoffLimit", "activeDeadlineSeconds", "podFailurePolicy", "suspend"),
    kinds.STATEFUL_SET: ("volumeClaimTemplates", "podManagementPolicy", "minReadySeconds"),
    kinds.DEPLOYMENT: ("minReadySeconds",),
    kinds.DAEMON_SET: (),
}
_OF_A_SCHEDULE = ("schedule", "timeZone", "concurrencyPolicy", "startingDeadlineSeconds", "suspend")
_LIKE_DEPLOYMENTS = (
    ("argoproj.io", "Rollout"),
    ("", "ReplicationController"),
    ("", "DeploymentConfig"),
    ("apps.openshift.io", "DeploymentConfig"),
    ("apps.kruise.io", "CloneSet"),
)

Path = tuple[Step, ...]
Place = tuple[str, str, str]
"""A kind, a namespace and a name."""


def is_like_a_deployment(body: Json) -> bool:
    """Whether its kind is known to have a Deployment's `replicas` and `template`, so that mistakes can be told."""
    return (str(body.get("apiVersion")).rpartition("/")[0], body.get("kind")) in _LIKE_DEPLOYMENTS


def place_of(manifest: Manifest) -> Place:
    return manifest.kind, manifest.namespace or "default", manifest.name


def scale_name(kind: Kind[Object], workload: Object) -> str:
    """Returns the `kind/namespace/name` by which autoscalers and scenarios know a workload."""
    word, _, name = workload.metadata.annotations.get(keys.STANDS_FOR, f"{kind.name}/{workload.name}").partition("/")
    return f"{word.lower()}/{workload.metadata.namespace or 'default'}/{name}"


def written_name(pod: ObjectMeta, namespace: str) -> str:
    """Returns a name such as `rollout/shop/web` for a stand-in's pod or pod template, and "" for any other."""
    word, _, name = pod.annotations.get(keys.STANDS_FOR, "").partition("/")
    return f"{word.lower()}/{namespace}/{name}" if name else ""


def workload_name(pod: Pod) -> str:
    """Returns `workload_of`, but for a stand-in's pod the name of what was written."""
    return written_name(pod.metadata, pod.metadata.namespace) or workload_of(pod)


@dataclass(frozen=True)
class StandIn(Manifest):
    """The manifest of a stand-in. Messages about it name the object that was written."""

    written: Manifest = field(repr=False, compare=False)
    template_path: Path
    """Where that object has the template."""
    pods: int

    @classmethod
    def of(cls, written: Manifest, body: Json, template_path: Path, pods: int = 1) -> Self:
        return cls(body, written.file, written._document, written._path, written, template_path, pods)

    def as_written(self, path: Path) -> tuple[Manifest, Path]:
        if "template" in path:
            path = (*self.template_path, *path[path.index("template") + 1 :])
        elif path[:1] == ("spec",) and "jobTemplate" not in self.body["spec"]:
            path = (*self.template_path[:-1], *path[1:])
        return self.written.as_written(path)


class _Template(NamedTuple):
    path: Path
    body: Json
    holder: Json
    """The mapping that has it, and that says how it is run."""
    pods: int


def stand_ins(written: Manifest, others: Mapping[Place, Manifest]) -> list[StandIn]:
    """Returns a workload for each pod template in the object. `others` are the input's objects."""
    spec = without_nulls(mapping_at(written.body, ("spec",)))
    if referred := referred_workload(written, others):
        holder = ("spec",) if referred.kind != kinds.POD_TEMPLATE.name else ()
        spec = spec | {"template": without_nulls(mapping_at(referred.body, (*holder, "template")))}
    templates = list(_templates(spec, ("spec",), 1))
    parts = [_part_name(spec, found.path) if len(templates) > 1 else "" for found in templates]
    parts = [f"{part}-{n}" if parts.count(part) > 1 else part for n, part in enumerate(parts)]
    return [_stand_in(written, found, part, others) for found, part in zip(templates, parts, strict=True)]


def referred_workload(written: Manifest, others: Mapping[Place, Manifest]) -> Manifest | None:
    """Returns the object from which a Rollout takes its template."""
    ref = mapping_at(written.body, ("spec", "workloadRef"))
    return others.get((str(ref.get("kind")), written.namespace or "default", str(ref.get("name")))) if ref else None


def scaled_down(referred: Manifest) -> Manifest:
    """Returns a Deployment as it is once a Rollout has taken over its pods."""
    return replace(referred, body=merged(referred.body, {"spec": {"replicas": 0}}))


def _templates(value: Any, path: Path, pods: int) -> Iterator[_Template]:
    """Yields each pod template, with the product of the counts on the way to it."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _templates(item, (*path, index), pods)
    elif isinstance(value, dict) and not {"apiVersion", "kind", "metadata"} <= value.keys():  # no whole object
        each = next((int(value[name]) for name in _COUNTS if name in value and _WHOLE.fullmatch(str(value[name]))), 1)
        for name, part in value.items():
            # A LeaderWorkerSet's size is that of a group with its one leader.
            own = 1 if name == "leaderTemplate" else each - ("leaderTemplate" in value)
            if _is_pod_template(name, part):
                yield _Template((*path, name), part, value, pods * own * _least_scale(part))
            elif "patch" not in name.lower():
                yield from _templates(part, (*path, name), pods * own)


def _is_pod_template(name: str, value: Any) -> bool:
    containers = mapping_at(value, ("spec",)).get("containers") if "template" in name.lower() else None
    return isinstance(containers, list) and any(isinstance(container, dict) for container in containers)


def _least_scale(template: Json) -> int:
    marks = mapping_at(template, ("metadata", "annotations"))
    return max(1, *(label_integer(str(marks.get(key))) or 0 for key in _KNATIVE_COUNTS))


def _part_name(spec: Json, path: Path) -> str:
    """Returns the name of the innermost group that has the template, or else a word from its path."""
    for depth in range(len(path) - 1, 1, -1):
        group = mapping_at(spec, path[1:depth])
        if isinstance(name := group.get("name", group.get("groupName")), str):
            break
    else:
        words = (re.sub("(Group|Replica)?(Specs?|[Tt]emplate)$", "", step) for step in path if isinstance(step, str))
        name = [word for word in words if word][-1]
    return re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")


def _stand_in(written: Manifest, found: _Template, part: str, others: Mapping[Place, Manifest]) -> StandIn:
    mark = {keys.STANDS_FOR: "/".join(filter(None, (written.kind, written.name, part)))}
    kind, spec = _workload(written, found._replace(body=merged(found.body, {"metadata": {"annotations": mark}})))
    name = "-".join(filter(None, (written.name, part)))
    if (kind.name, written.namespace or "default", name) in others and kind.name != written.kind:
        name = f"{name}-{written.kind.lower()}"
    own = mapping_at(written.body, ("metadata",))
    marks = mapping_at(own, ("annotations",)) | mark
    meta = {"name": name, "namespace": written.namespace or None, "labels": own.get("labels"), "annotations": marks}
    body = without_nulls({"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta, "spec": spec})
    return StandIn.of(written, body, found.path, found.pods)


def _workload(written: Manifest, found: _Template) -> tuple[Kind[Object], Json]:
    whole = mapping_at(written.body, ("spec",))
    restarts = mapping_at(found.body, ("spec",)).get("restartPolicy")
    kind: Kind[Object] = kinds.DEPLOYMENT
    if "DaemonSet" in written.kind or written.kind == "BroadcastJob":
        kind = kinds.DAEMON_SET
    elif restarts in ("Never", "OnFailure") or written.kind.endswith("Job"):
        kind = kinds.JOB
    elif "StatefulSet" in written.kind or "volumeClaimTemplates" in found.holder:
        kind = kinds.STATEFUL_SET
    spec = {name: found.holder.get(name) for name in _KEPT_AS_WRITTEN[kind]} | {"template": found.body}
    if kind is not kinds.JOB:
        spec["selector"] = {"matchLabels": mapping_at(found.body, ("metadata", "labels"))}
        if kind is not kinds.DAEMON_SET and (found.pods != 1 or "replicas" in found.holder):
            is_as_written = is_like_a_deployment(written.body) and "replicas" in found.holder
            spec["replicas"] = found.holder["replicas"] if is_as_written else found.pods  # a bad value is then named
        return kind, spec | {"strategy": _strategy(found.holder) if kind is kinds.DEPLOYMENT else None}
    template = merged(found.body, {"spec": {"restartPolicy": "OnFailure" if restarts == "OnFailure" else "Never"}})
    spec |= {"template": template, "parallelism": found.pods, "completions": found.pods}
    if isinstance(whole.get("schedule"), str):
        return kinds.CRON_JOB, {name: whole.get(name) for name in _OF_A_SCHEDULE} | {"jobTemplate": {"spec": spec}}
    return kind, spec


def _strategy(spec: Json) -> Json | None:
    """Returns the rolling update that comes nearest. A canary's steps and pauses are left out."""
    strategy = mapping_at(spec, ("strategy",))
    if "blueGreen" in strategy:
        return {"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}}
    limits = mapping_at(strategy, ("canary",)) or mapping_at(strategy, ("rollingUpdate",))
    if kept := {name: limits[name] for name in ("maxSurge", "maxUnavailable") if name in limits}:
        return {"rollingUpdate": kept}
    return {"type": "Recreate"} if strategy.get("type") == "Recreate" else None
