"""What an input takes for granted: its time, missing objects, and a dump's gaps. The user is told of each guess."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain

import msgspec

from nodesmith.api import keys, kinds, pause
from nodesmith.api.core.pods import Pod, PodSpec
from nodesmith.api.core.storage import DEFAULT_CLASS
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import PRIORITY_CLASS, STATEFUL_SET, Kind
from nodesmith.api.meta import ConditionedStatus, Json, Object
from nodesmith.api.reasons import some
from nodesmith.inputs.items import InputObject, Warn, check_time, of_kind, ready_class
from nodesmith.inputs.objects import SYSTEM_PRIORITY_CLASSES, default_storage_class
from nodesmith.inputs.stand_ins import StandIn

_ASSUMED_STORAGE = "assumed-default"
_SHARED = {"ReadWriteMany", "ReadOnlyMany"}


def assumed_objects(items: Sequence[InputObject], class_kind: Kind[NodeClass], warn: Warn) -> list[InputObject]:
    """Returns the objects that are referred to and missing. `items` include those that a scenario will apply."""
    assumed: list[InputObject] = []
    for found, how in (
        (_node_classes(items, class_kind, warn), "Ready"),
        (_priority_classes(items), "the priority of its pods in a dump, or else 0"),
        (_storage_classes(items), "making each volume in the zone of its first pod"),
        (_volume_claims(items), "bound"),
        (_volumes(items), "in the one zone where its pods run, or else reachable from every zone"),
    ):
        if distinct := list({item.key: item for item in found}.values()):
            warn(f"not in the input, so assumed: {distinct[0].kind.name} {some(i.key for i in distinct)} ({how})")
            assumed += distinct
    if not _keys(items, kinds.NODE_POOL):
        warn("the input has no NodePool, so no node can be launched; add one with another -f")
    return assumed


def pod_specs(items: Sequence[InputObject]) -> Iterator[tuple[InputObject, PodSpec]]:
    """Yields the specs of pods and of workloads' templates."""
    for item in items:
        spec = getattr(item.view, "spec", None)
        spec = getattr(getattr(spec, "template", None), "spec", spec)
        if isinstance(spec, PodSpec):
            yield item, spec


def _keys(items: Sequence[InputObject], kind: Kind[Object]) -> set[str]:
    return {item.key for item in items if item.kind is kind}


def _node_classes(items: Sequence[InputObject], class_kind: Kind[NodeClass], warn: Warn) -> Iterator[InputObject]:
    defined = _keys(items, class_kind)
    for item, pool in of_kind(items, kinds.NODE_POOL):
        name = pool.class_ref.name
        if name in defined or not (name and class_kind.is_named_by(pool.class_ref)):
            continue
        if defined and not item.class_assumed:  # classes were not left out, so the reference is a mistake to show
            warn(f"NodePool {pool.name} launches nothing: there is no {class_kind.name} {name}")
        else:
            yield ready_class(item.derived(class_kind, {"metadata": {"name": name}}))


def _priority_classes(items: Sequence[InputObject]) -> Iterator[InputObject]:
    defined = _keys(items, PRIORITY_CLASS) | {"", *(system.name for system in SYSTEM_PRIORITY_CLASSES)}
    users = [(item, spec) for item, spec in pod_specs(items) if spec.priority_class_name not in defined]
    for item, spec in sorted(users, key=lambda user: isinstance(user[0].view, Pod)):  # the last word is a pod's
        body = {"metadata": {"name": spec.priority_class_name}, "value": spec.priority}
        yield item.derived(PRIORITY_CLASS, body | {"preemptionPolicy": spec.preemption_policy})


def _storage_classes(items: Sequence[InputObject]) -> Iterator[InputObject]:
    # A class that hand-made volumes name needs no provisioner.
    made = (
        item.manifest.body.get("spec", {}) for item, volume in of_kind(items, kinds.VOLUME) if not volume.metadata.uid
    )
    # An ephemeral volume's class must provide again for every successor.
    renewed = {name for item in items for name in _ephemeral_class_names(item)}
    by_hand = {str(spec.get("storageClassName", "")) for spec in made} - renewed
    defined = _keys(items, kinds.STORAGE_CLASS) | {""} | by_hand
    has_default = default_storage_class(found for _, found in of_kind(items, kinds.STORAGE_CLASS))
    for item in items:
        for name in storage_class_names(item):
            if (name is None and not has_default) or (name is not None and name not in defined):
                meta = {"name": name} if name else {"name": _ASSUMED_STORAGE, "annotations": {DEFAULT_CLASS: "true"}}
                body = {"provisioner": "simulated.nodesmith.dev", "volumeBindingMode": "WaitForFirstConsumer"}
                yield item.derived(kinds.STORAGE_CLASS, body | {"metadata": meta})


def storage_class_names(item: InputObject) -> Iterator[str | None]:
    """Yields the class of each volume that the object will ask for, or None for the default. Raises ManifestError."""
    spec = item.manifest.body.get("spec", {})
    claims: list[Json] = []
    if item.kind is kinds.VOLUME_CLAIM:
        claims = [item.manifest.body]
    elif item.kind is STATEFUL_SET:
        claims = spec.get("volumeClaimTemplates", [])
    yield from _ephemeral_class_names(item)
    for body in claims:
        for _, claim in of_kind([item.derived(kinds.VOLUME_CLAIM, body)], kinds.VOLUME_CLAIM):
            if not claim.spec.volume_name:
                yield claim.spec.storage_class_name


def _ephemeral_class_names(item: InputObject) -> Iterator[str | None]:
    sources = (volume.ephemeral for _, spec in pod_specs([item]) for volume in spec.volumes)
    return (source.volume_claim_template.spec.storage_class_name for source in sources if source is not None)


def _volume_claims(items: Sequence[InputObject]) -> Iterator[InputObject]:
    given = _keys(items, kinds.VOLUME_CLAIM)
    for item, spec in pod_specs(items):
        if given and not isinstance(item.manifest, StandIn):  # whose operator may make its claims
            continue
        for source in filter(None, (volume.persistent_volume_claim for volume in spec.volumes)):
            namespace = item.key.partition("/")[0]
            if f"{namespace}/{source.claim_name}" in given:
                continue
            done = {"pv.kubernetes.io/bind-completed": "yes"}
            meta = {"name": source.claim_name, "namespace": namespace, "annotations": done}
            body = {"metadata": meta, "spec": {"volumeName": f"{namespace}.{source.claim_name}"}}
            yield item.derived(kinds.VOLUME_CLAIM, body | {"status": {"phase": "Bound"}})


def _volumes(items: Sequence[InputObject]) -> Iterator[InputObject]:
    defined = _keys(items, kinds.VOLUME) | {""}
    claims = of_kind([*items, *_volume_claims(items)], kinds.VOLUME_CLAIM)
    missing = [(item, claim) for item, claim in claims if claim.spec.volume_name not in defined]
    used_in = _zones_by_claim(items) if missing else {}
    for item, claim in missing:
        body: Json = {"metadata": {"name": claim.spec.volume_name}}
        zones = used_in.get(item.key, set())
        # Most volumes are zonal, and a plan that moved one to another zone could not be carried out.
        if len(zones) == 1 and "" not in zones and not _SHARED.intersection(claim.spec.access_modes):
            term = {"matchExpressions": [{"key": keys.ZONE, "operator": "In", "values": list(zones)}]}
            body["spec"] = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
        yield item.derived(kinds.VOLUME, body)


def _zones_by_claim(items: Sequence[InputObject]) -> dict[str, set[str]]:
    zone_of = {node.name: node.metadata.labels.get(keys.ZONE, "") for _, node in of_kind(items, kinds.NODE)}
    zones: dict[str, set[str]] = {}
    for item, pod in of_kind(items, kinds.POD):
        for key in pod.claim_keys if pod.spec.node_name in zone_of else ():
            placed = f"{item.key.partition('/')[0]}/{key.partition('/')[2]}"  # a manifest may name no namespace
            zones.setdefault(placed, set()).add(zone_of[pod.spec.node_name])
    return zones


def dump_time(items: Sequence[InputObject], pods: Iterable[Pod] = ()) -> datetime | None:
    """Returns the last moment that the objects tell of."""
    of_pods = (_last_moment(pod) for pod in pods if pod.metadata.creation_timestamp)
    return max(chain(of_pods, *map(_moments, items)), default=None)


def read_time(value: object) -> datetime:
    """Parses a time. Raises ValueError unless a clock could run on from it."""
    moment = msgspec.convert(value, datetime)
    check_time(moment)
    return moment.astimezone(UTC)


def _moments(item: InputObject) -> Iterator[datetime]:
    """Yields the times in a dumped object. A heartbeat is the nearest to the dump's own time."""
    if item.view.metadata.creation_timestamp:
        yield _last_moment(item.view)
        conditions = item.manifest.body.get("status", {}).get("conditions", ()) if item.kind is kinds.NODE else ()
        for condition in conditions:
            with suppress(ValueError):
                yield read_time(condition.get("lastHeartbeatTime"))


def _last_moment(obj: Object) -> datetime:
    """Returns the latest time in an object that has a creation time."""
    latest, status = obj.metadata.creation_timestamp, getattr(obj, "status", None)
    assert latest is not None
    for condition in status.conditions if isinstance(status, ConditionedStatus) else ():
        if condition.last_transition_time and condition.last_transition_time > latest:
            latest = condition.last_transition_time
    return latest.astimezone(UTC)


def complete_dump(items: Sequence[InputObject], other_nodes: Collection[str], warn: Warn) -> list[InputObject]:
    """Rebuilds missing Nodes from claims, and unbinds pods whose nodes are neither given nor among `other_nodes`."""
    nodes = {node.name for _, node in of_kind(items, kinds.NODE)}
    rebuilt = [] if nodes else list(_nodes_of_claims(items))
    if rebuilt:
        warn(f"the input has no Nodes, so they are rebuilt from its NodeClaims: {some(item.key for item in rebuilt)}")
    nodes |= {"", *other_nodes, *(item.key for item in rebuilt)}
    kept, unbound = [], []
    for item in items:
        pod = item.view
        if not isinstance(pod, Pod) or pod.spec.node_name in nodes:
            kept.append(item)
        elif pod.is_workload and not pod.deleting:
            unbound.append(item.edited({"spec": {"nodeName": None}, "status": None}))
    if unbound:
        warn(f"these pods start as pending, as their nodes are not in the input: {some(i.key for i in unbound)}")
    daemons = ((item, pod.controller) for item, pod in of_kind(items, kinds.POD) if pod.is_daemon)
    owners = (f"{item.key.partition('/')[0]}/{owner.name}" for item, owner in daemons if owner)
    defined = _keys(items, kinds.DAEMON_SET)
    if missing := some(key for key in owners if key not in defined):
        warn(f"new nodes will lack the pods of these DaemonSets, which are not in the input: {missing}")
    paused = [pool.name for _, pool in of_kind(items, kinds.NODE_POOL) if pool.status.is_true(pause.PAUSED)]
    if paused and not any(of_kind(items, kinds.PAUSE_CONFIG_MAP)):
        warn(f"the input lacks the ConfigMap {pause.KEY}, so the pause on these pools is ignored: {some(paused)}")
    return [*kept, *rebuilt, *unbound]


def _nodes_of_claims(items: Sequence[InputObject]) -> Iterator[InputObject]:
    for item, claim in of_kind(items, kinds.NODE_CLAIM):
        if claim.status.node_name:
            body = item.manifest.body
            meta = {
                "name": claim.status.node_name,
                "creationTimestamp": body["metadata"].get("creationTimestamp"),
                "labels": claim.metadata.labels | {keys.REGISTERED: "true", keys.INITIALIZED: "true"},
                "finalizers": [keys.TERMINATION],
            }
            spec = {"providerID": claim.status.provider_id, "taints": body.get("spec", {}).get("taints")}
            status = {"capacity": claim.status.capacity, "allocatable": claim.status.allocatable}
            yield item.derived(kinds.NODE, {"metadata": meta, "spec": spec, "status": status})
