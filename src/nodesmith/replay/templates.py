"""The workloads of the input as templates for a replay, with no more in them than a snapshot has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from nodesmith.analysis.snapshot.allowed import allowed_template
from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import (
    TEMPLATE_HASHES,
    Container,
    Pod,
    PodSpec,
    PodTemplate,
    ResourceRequirements,
    deployment_of,
)
from nodesmith.api.core.quantity import Resources, format_resources
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.core.workloads import Deployment, DeploymentSpec, JobSpec, ReplicaSetSpec, StatefulSetSpec
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json, Object, ObjectMeta
from nodesmith.api.unstructured import over_the_wire
from nodesmith.inputs.detaching import has_strategy
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.workloads import WORKLOAD_KINDS, Workload

LIVE_KINDS = (DEPLOYMENT, STATEFUL_SET, kinds.CRON_JOB)
"""What a replay needs of a live cluster, beyond what a plan does."""
REPLAYED = f"{keys.OWN_PREFIX}replayed"
Spec = ReplicaSetSpec | JobSpec
_SPECS: dict[str, type[Spec]] = {
    DEPLOYMENT.name: DeploymentSpec,
    STATEFUL_SET.name: StatefulSetSpec,
    REPLICA_SET.name: ReplicaSetSpec,
}
_JOB_LABELS = ("job-name", "controller-uid", "job-completion-index")
_OF_ONE_POD = {
    *TEMPLATE_HASHES,
    "controller-revision-hash",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    *_JOB_LABELS,
    *(f"batch.kubernetes.io/{name}" for name in _JOB_LABELS),
}
_ROLLOUT = "Rollout"
_LONGEST_LABEL = 63


class Owner(NamedTuple):
    """What makes some pods. Any owner of ReplicaSets, such as an Argo Rollout, counts as a Deployment."""

    kind: str
    namespace: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def target(self) -> str:
        return f"{self.kind.lower()}/{self.key}"

    @property
    def has_replicas(self) -> bool:
        return self.kind in _SPECS


class Templates:
    """The spec of each workload: from its manifest and its pods in the input, or else from its pods' past requests."""

    def __init__(self, source: LoadedCluster) -> None:
        self._source = source
        self.written: dict[Owner, Workload] = {}
        self.cron_jobs = {_owner(kinds.CRON_JOB, found): found.spec for found in source.all(kinds.CRON_JOB)}
        self.stands_for: dict[Owner, Owner] = {}
        """For each stand-in, the object that was written, which owns the real pods."""
        self.pods: dict[Owner, list[Pod]] = {}
        """The oldest first. A pod without an owner is its own."""
        self.daemon_sets = [found.key for found in source.all(kinds.DAEMON_SET)]
        self.requests: dict[Owner, Resources] = {}
        """For those that the input lacks."""
        for kind in WORKLOAD_KINDS:
            for found in source.all(kind):
                assert isinstance(found, Workload)
                if not (kind is REPLICA_SET and found.controller):
                    self.written[_owner(kind, found)] = found
        for owner, found in list(self.written.items()):
            if mark := found.metadata.annotations.get(keys.STANDS_FOR):
                kind_name, name, *_ = [*mark.split("/"), ""]
                self.stands_for[owner] = Owner(kind_name, owner.namespace, name)
                if kind_name == _ROLLOUT:  # it has another name if its `workloadRef` has this one
                    self.written[owner._replace(name=name)] = self.written.pop(owner)
        for pod in sorted(source.all(kinds.POD), key=lambda pod: pod.age_order):
            if not (pod.is_daemon or pod.is_static or pod.detached_from):
                self.pods.setdefault(self._owner_of(pod), []).append(pod)

    def has(self, owner: Owner) -> bool:
        spec = self._own_spec(owner)
        return bool(spec and spec.template.spec.containers) or owner in self.pods

    def has_strategy(self, owner: Owner) -> bool:
        return isinstance(written := self.written.get(owner), Deployment) and has_strategy(written)

    def running(self, owner: Owner) -> list[Pod]:
        return [pod for pod in self.pods.get(owner, ()) if not (pod.finished or pod.deleting)]

    def stand_in_mark(self, owner: Owner) -> str:
        """The value of `stands-for`, if the input shows that the workload is really of another kind."""
        own, pods = self._own_spec(owner), self.pods.get(owner, [])[-1:]
        if any(deployment_of(pod).startswith("rollout/") for pod in pods):
            return f"{_ROLLOUT}/{owner.name}"
        metas = (*([own.template.metadata] if own else []), *(pod.metadata for pod in pods))
        return next(filter(None, (meta.annotations.get(keys.STANDS_FOR) for meta in metas)), "")

    def creation_times(self, owner: Owner) -> list[float]:
        born = self.written[owner].metadata.creation_timestamp if owner in self.written else None
        return [born.timestamp()] if born else []

    def existed_since(self, owner: Owner, time: float) -> bool:
        """Whether the input is from after that time, and has the workload from before it."""
        objects = (*filter(None, [self.written.get(owner)]), *self.pods.get(owner, ()))
        births = (obj.metadata.creation_timestamp for obj in objects)
        return self._source.now.timestamp() > time and any(born and born.timestamp() <= time for born in births)

    def created_after(self, owner: Owner, time: float) -> bool:
        """Whether the input shows that. Pods alone do not, unless they have no owner or run only once."""
        once = owner.kind in (kinds.POD.name, kinds.JOB.name)
        objects = [self.written[owner]] if owner in self.written else self.pods.get(owner, []) if once else []
        return bool(objects) and all(obj.age_order[0] > time for obj in objects)

    def spec(self, owner: Owner, like: Owner | None = None) -> Spec | None:
        """If only its requests are known, its other rules are those of a pod of `like`."""
        own, pods = self._own_spec(owner), self.running(owner) or self.pods.get(owner)
        template = own.template if own and own.template.spec.containers else None
        edited = any((kind, owner.key) in self._source.given.originals for kind in WORKLOAD_KINDS)
        if pods and not (template and edited):
            template = _template_of(pods[-1], template)
        elif template is None and owner in self.requests:
            template = _sized(owner, self.requests[owner], self.pods.get(like or owner, ()))
        if template is None:
            return None
        spec, template = own or _SPECS.get(owner.kind, JobSpec)(), reusable(template.metadata, template.spec)
        if isinstance(spec, JobSpec):
            return replace(spec, template=template)
        if spec.selector == LabelSelector():
            spec = replace(spec, selector=LabelSelector(match_labels=template.metadata.labels))
        if isinstance(spec, StatefulSetSpec):
            claims = _claim_specs(spec, pods[-1] if pods else None)
            shared = tuple(volume for volume in template.spec.volumes if volume.name not in claims)
            template = replace(template, spec=replace(template.spec, volumes=shared))
            written = tuple({"metadata": {"name": name}, "spec": claim} for name, claim in claims.items())
            spec = replace(spec, volume_claim_templates=written)
        return replace(spec, template=template)

    def _own_spec(self, owner: Owner) -> Spec | None:
        if owner in self.cron_jobs:
            return self.cron_jobs[owner].job_template.spec
        return self.written[owner].spec if owner in self.written else None

    def _owner_of(self, pod: Pod) -> Owner:
        namespace, owner = pod.metadata.namespace, pod.controller
        if owner is None:
            return Owner(kinds.POD.name, namespace, pod.name)
        if deployment := deployment_of(pod):
            return Owner(DEPLOYMENT.name, namespace, deployment.rpartition("/")[2])
        between = self._source.get(REPLICA_SET, f"{namespace}/{owner.name}") if owner.kind == REPLICA_SET.name else None
        if between and between.controller:
            return Owner(DEPLOYMENT.name, namespace, between.controller.name)
        own = Owner(owner.kind, namespace, owner.name)
        written = self.stands_for.get(own)
        return own._replace(name=written.name) if written and written.kind == _ROLLOUT else own


def _owner(kind: kinds.Kind[Object], workload: Object) -> Owner:
    return Owner(kind.name, workload.metadata.namespace, workload.name)


def _template_of(pod: Pod, written: PodTemplate | None) -> PodTemplate:
    """A pod shows what admission adds, such as sidecars. Its rules are taken only for want of the written ones."""
    if written is None:
        spec = msgspec.convert(_without_merged_keys(as_json(pod.spec)), PodSpec)
        return PodTemplate(pod.metadata, spec)
    rules = {name: getattr(written.spec, name) for name in ("affinity", "topology_spread_constraints")}
    return PodTemplate(pod.metadata, replace(pod.spec, **rules, volumes=written.spec.volumes or pod.spec.volumes))


def _without_merged_keys(value: Any) -> Any:
    """Undoes the API server's merging of `matchLabelKeys` into a selector, which names one revision's hash."""
    if isinstance(value, list):
        return list(map(_without_merged_keys, value))
    if not isinstance(value, dict):
        return value
    if (own := (*value.get("matchLabelKeys", ()), *value.get("mismatchLabelKeys", ()))) and "labelSelector" in value:
        rest = [r for r in value["labelSelector"].get("matchExpressions", ()) if r.get("key") not in own]
        return value | {"labelSelector": value["labelSelector"] | {"matchExpressions": rest}}
    return {name: _without_merged_keys(part) for name, part in value.items()}


def _sized(owner: Owner, requests: Resources, siblings: Sequence[Pod]) -> PodTemplate:
    containers = (Container("main", ResourceRequirements(dict(format_resources(requests)))),)
    if siblings:
        like = _template_of(siblings[-1], None)
        return replace(like, spec=replace(like.spec, containers=containers, init_containers=(), volumes=()))
    labels = {REPLAYED: owner.name[:_LONGEST_LABEL].rstrip("-.")} if owner.has_replicas else {}
    return PodTemplate(ObjectMeta(labels=labels), PodSpec(containers=containers))


def reusable(meta: ObjectMeta, spec: PodSpec) -> PodTemplate:
    """A pod as it was before its controller named it, admission gave it a priority, and the scheduler a node."""
    allowed = allowed_template(PodTemplate(meta, spec))
    labels = {key: value for key, value in meta.labels.items() if key not in _OF_ONE_POD}
    policy = PodSpec().preemption_policy
    spec = replace(allowed.spec, node_name="", scheduling_gates=(), priority=0, preemption_policy=policy)
    return PodTemplate(ObjectMeta(labels=labels, annotations=allowed.metadata.annotations), spec)


def _claim_specs(spec: StatefulSetSpec, pod: Pod | None) -> dict[str, Json]:
    """By volume, the spec of each written claim template, and of each other claim that is named after the pod."""
    specs = {claim.get("metadata", {}).get("name", ""): claim.get("spec", {}) for claim in spec.volume_claim_templates}
    for volume in pod.spec.volumes if pod else ():
        if pod and (claim := volume.persistent_volume_claim) and claim.claim_name == f"{volume.name}-{pod.name}":
            specs.setdefault(volume.name, {"accessModes": ["ReadWriteOnce"]})
    return specs


def as_json(record: object) -> Json:
    return over_the_wire(msgspec.to_builtins(record))


def manifest_of(owner: Owner, spec: Json) -> Json:
    version = "apps/v1" if owner.has_replicas else "batch/v1"
    meta = {"name": owner.name, "namespace": owner.namespace}
    return {"apiVersion": version, "kind": owner.kind, "metadata": meta, "spec": spec}
