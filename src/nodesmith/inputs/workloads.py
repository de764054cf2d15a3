"""The pods that workloads would make, and the status that PodDisruptionBudgets would get."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import count, islice

import msgspec
from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.buffer import Scalable, ScalableSpec
from nodesmith.api.core.pods import Pod, PodTemplate, PvcVolumeSource, Volume
from nodesmith.api.core.storage import PersistentVolumeClaim
from nodesmith.api.core.workloads import Deployment, Job, PodDisruptionBudget, ReplicaSet, StatefulSet
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json, Object, ObjectMeta, OwnerReference
from nodesmith.api.reasons import some
from nodesmith.files.faults import ManifestError, fault
from nodesmith.inputs.items import InputObject, Warn
from nodesmith.inputs.objects import ObjectsByKind, pdb_status
from nodesmith.kube.sharing import lean_job

MOST_PODS = 200_000  # above the 150,000 that Kubernetes supports, so more is a slip
SHAPE_ONLY = f"{keys.OWN_PREFIX}shape-only"
"""On a workload that makes no pods: it gives a CapacityBuffer its shape, or says how its pods may be moved."""
WORKLOAD_KINDS = (DEPLOYMENT, STATEFUL_SET, kinds.JOB, REPLICA_SET)

Workload = Deployment | StatefulSet | Job | ReplicaSet
_Owner = tuple[str, str, str]
"""A namespace, a kind and a name."""


def add_pending_pods(
    objects: ObjectsByKind, items: Sequence[InputObject], edited: Collection[object], warn: Warn
) -> list[ManifestError]:
    """Adds the pods of each workload that has none, and the replicas that a manifest adds.

    Returns an error for each that asks too many. `edited` holds the kind and key of each overridden object.
    """
    workloads = [item for item in items if item.kind in WORKLOAD_KINDS and not is_shape_only(item.view)]
    owned = _pods_by_owner(objects) if workloads else {}
    rejected, resized, room = [], [], MOST_PODS
    for item in sorted(workloads, key=lambda item: (item.key, item.kind.name)):
        workload = objects.get(item.kind, item.key)
        assert isinstance(workload, Workload)
        pods = owned.get((workload.metadata.namespace, item.kind.name, workload.name), [])
        hand_written = not item.view.metadata.uid or (item.kind, item.key) in edited
        if workload.deleting or _is_a_deployments(objects, workload) or (pods and not hand_written):
            continue
        resized += [item.key] if pods else []
        active = sum(not (pod.deleting or pod.finished or pod.detached_from) for pod in pods)
        missing = max(0, _wanted(item, workload, hand_written=hand_written) - active)
        if missing > room:
            problem = f"workloads may add at most {MOST_PODS:,} pods in all"
            rejected.append(fault(item.manifest, ["spec", count_field(workload)], problem))
            continue
        room -= missing
        free = (number for number in count() if objects.get(kinds.POD, f"{workload.key}-{number}") is None)
        for number in islice(free, missing):
            _add_pod(objects, item, workload, number)
    if resized:
        warn(f"these workloads keep the pods that they have, and only added replicas are planned: {some(resized)}")
    return rejected


def add_ephemeral_claims(objects: ObjectsByKind, pod: Pod, spec: Json) -> None:
    """Adds the claims of the pod's ephemeral volumes. `spec` is the pod's as it was written."""
    for volume in spec.get("volumes", ()):
        if "ephemeral" in volume:
            name = f"{pod.name}-{volume.get('name', '')}"
            _add_claim(objects, pod, name, volume["ephemeral"].get("volumeClaimTemplate", {}))


def add_pdb_statuses(objects: ObjectsByKind, pdbs: Sequence[PodDisruptionBudget]) -> None:
    """Gives the budgets the status that their controller would. An owner's replicas are taken to be its active pods."""
    by_namespace: dict[str, list[Pod]] = {pdb.metadata.namespace: [] for pdb in pdbs}
    active: Counter[tuple[str, OwnerReference | None]] = Counter()
    for pod in objects.each(kinds.POD) if pdbs else ():
        if (namespace := pod.metadata.namespace) in by_namespace:
            by_namespace[namespace].append(pod)
            active[namespace, pod.controller] += not (pod.finished or pod.deleting)

    def scale_of(owner: OwnerReference, pod: Pod) -> tuple[OwnerReference, int] | None:
        has_none = owner.kind == kinds.JOB.name or pod.is_daemon or pod.is_static
        return None if has_none else (owner, active[pod.metadata.namespace, owner])

    for pdb in pdbs:
        selector, nearby = pdb.spec.selector, by_namespace[pdb.metadata.namespace]
        pods = [pod for pod in nearby if selector.matches(pod.metadata.labels)] if selector else []
        healthy = sum(pod.ready and not (pod.deleting or pod.finished) for pod in pods)
        status = pdb_status(pdb.spec, pdb.metadata.generation, pods, healthy, scale_of)
        objects.put(kinds.PDB, replace(pdb, status=status))


def _pods_by_owner(objects: ObjectsByKind) -> Mapping[_Owner, list[Pod]]:
    owned: dict[_Owner, list[Pod]] = {}
    for pod in objects.each(kinds.POD):
        for owner in pod.metadata.owner_references:
            owned.setdefault((pod.metadata.namespace, owner.kind, owner.name), []).append(pod)
    for (namespace, kind, name), pods in list(owned.items()):
        if kind == REPLICA_SET.name:  # it may be absent, but is named after its Deployment
            known = objects.get(REPLICA_SET, f"{namespace}/{name}")
            parent = known.controller.name if known and known.controller else name.rpartition("-")[0] or name
            owned.setdefault((namespace, DEPLOYMENT.name, parent), []).extend(pods)
    return owned


def _is_a_deployments(objects: ObjectsByKind, workload: Workload) -> bool:
    owner, namespace = workload.controller, workload.metadata.namespace
    return bool(owner and owner.kind == DEPLOYMENT.name and objects.get(DEPLOYMENT, f"{namespace}/{owner.name}"))


def _wanted(item: InputObject, workload: Workload, *, hand_written: bool) -> int:
    if not isinstance(workload, Job):
        return workload.spec.replicas
    reported = None if hand_written else pods_reported(item)
    return workload.pods_wanted if reported is None else min(workload.pods_wanted, reported)


def _add_pod(objects: ObjectsByKind, item: InputObject, workload: Workload, number: int) -> None:
    template, name = workload.spec.template, f"{workload.name}-{number}"
    labels, spec = template.metadata.labels, template.spec
    claims: dict[str, Json] = {}
    if isinstance(workload, StatefulSet):
        labels = labels | {"statefulset.kubernetes.io/pod-name": name, "apps.kubernetes.io/pod-index": str(number)}
        claims = {claim.get("metadata", {}).get("name", ""): claim for claim in workload.spec.volume_claim_templates}
        mounted = (Volume(volume, PvcVolumeSource(f"{volume}-{name}")) for volume in claims)
        spec = replace(spec, volumes=(*mounted, *(volume for volume in spec.volumes if volume.name not in claims)))
    elif isinstance(workload, Job):
        labels = dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), workload.name) | labels
    owner = OwnerReference(item.kind.api_version, item.kind.name, workload.name, workload.metadata.uid, controller=True)
    meta = replace(template.metadata, name=name, namespace=workload.metadata.namespace, uid="", labels=labels)
    pod = Pod(replace(meta, owner_references=(owner,), creation_timestamp=None, deletion_timestamp=None), spec)
    objects.admit(kinds.POD, pod)
    for volume, claim in claims.items():
        _add_claim(objects, pod, f"{volume}-{name}", claim)
    add_ephemeral_claims(objects, pod, item.manifest.body.get("spec", {}).get("template", {}).get("spec", {}))


def _add_claim(objects: ObjectsByKind, pod: Pod, name: str, template: Json) -> None:
    meta = ObjectMeta(name, pod.metadata.namespace)
    if objects.get(kinds.VOLUME_CLAIM, f"{meta.namespace}/{name}") is None:
        claim = msgspec.convert({"spec": template.get("spec", {})}, PersistentVolumeClaim)
        objects.admit(kinds.VOLUME_CLAIM, replace(claim, metadata=meta))


def count_field(obj: Object) -> str:
    return "parallelism" if isinstance(obj, Job) else "replicas"


def pods_reported(job: InputObject) -> int | None:
    """Returns how many active pods the Job's controller has counted. None for a Job that no controller has seen."""
    status = job.manifest.body.get("status")
    if not (job.view.metadata.uid and status):
        return None
    return active if isinstance(active := status.get("active"), int) else 0


def is_shape_only(workload: Object) -> bool:
    return SHAPE_ONLY in workload.metadata.annotations


def as_shape(job: Job) -> Job:
    lean = lean_job(job)
    meta = replace(lean.metadata, resource_version="", annotations={SHAPE_ONLY: "true"})
    return Job(meta, replace(lean.spec, template=PodTemplate()), lean.status)


def as_scalable(workload: Object) -> Scalable:
    assert isinstance(workload, Deployment | StatefulSet | ReplicaSet | Scalable)
    return Scalable(workload.metadata, ScalableSpec(workload.spec.replicas, workload.spec.template))
