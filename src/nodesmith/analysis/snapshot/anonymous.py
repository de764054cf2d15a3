"""The same cluster under other names, with the hashes and records that depend on names worked out again."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from nodesmith.analysis.plan.selectors import SELECTOR_HASHES
from nodesmith.analysis.snapshot.allowed import STORAGE_CLASS_ANNOTATION
from nodesmith.analysis.snapshot.detaching import renamed_detach_record, renamed_failures
from nodesmith.analysis.snapshot.renaming import CLASS, CUSTOM_AGENT, CUSTOM_DAEMON, POOL, SORT_BY_KIND, Anonymizer
from nodesmith.api import keys, kinds
from nodesmith.api.annotations import BACKOFF, MOVE, RECENT_MOVES, FailedNode, PlannedPodsRecord, decode, encode
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.storage import PROVISIONED_BY, SELECTED_NODE
from nodesmith.api.drift_hash import pool_hash
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import T
from nodesmith.api.meta import Object, ObjectMeta
from nodesmith.api.pause import NAME, NAMESPACE, ONE_POOL, WHOLE_CLUSTER, PauseConfigMap, read_entry, scope_of
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, Offering
from nodesmith.cluster.model import Change, Cluster
from nodesmith.inputs.catalogue import InputCatalogue, with_bundled
from nodesmith.inputs.gates import gated_objects
from nodesmith.inputs.model import LoadedCluster, model_of
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.inputs.snapshots import SPEC_HASH
from nodesmith.planning.controller_status import status_of
from nodesmith.planning.placement.planned_for import digest
from nodesmith.planning.rules.budgets import DISRUPTION_REASONS
from nodesmith.planning.rules.rolls import roll_of, template_of
from nodesmith.providers.offline import ProviderCatalogue

# The values of settings, hashes and times. An annotation with any other may hold a name.
_NAMELESS = re.compile(r"\s*([-+.:0-9ehmnsuvTZ]+|true|false|Never|Rollback|Force|yes)\s*")
_NAMING = {
    STORAGE_CLASS_ANNOTATION: SORT_BY_KIND["StorageClass"],
    SELECTED_NODE: SORT_BY_KIND["Node"],
    PROVISIONED_BY: "name",
}
_TIME_ZONE = keys.OWN_PREFIX + "time-zone"
_KEPT_ANYWAY = (keys.TAKEOVER, keys.PLANNED_FOR, keys.IDLE, keys.EXPECTED_TAINTS, keys.DETACHED, _TIME_ZONE, *_NAMING)
_LEFT_OUT = "something happened that the snapshot leaves out"


def anonymized(
    objects: ObjectsByKind, catalogue: ProviderCatalogue | None, source: LoadedCluster
) -> tuple[ObjectsByKind, InputCatalogue | None]:
    listed = source.catalogue.original or source.catalogue
    types = [type_ for types in (listed.types, *listed.by_class.values()) for type_ in types]
    labels = {key for type_ in types for key in type_.labels}
    labels |= {key for type_ in types for offering in type_.offerings for key in offering.labels}
    anonymizer = Anonymizer(labels, source.class_kind.group, with_bundled(source.given.provider))
    templated = {key for pool in objects.each(kinds.NODE_POOL) for key in pool.spec.template.metadata.annotations or ()}
    plain = {kind: [_without_named_annotations(obj, templated) for obj in objects.all(kind)] for kind in objects.tables}

    for pod in objects.each(kinds.POD):
        anonymizer.note_ephemeral_claims(pod)
        anonymizer.note_replica_set(pod)

    def rename_all() -> tuple[ObjectsByKind, InputCatalogue]:
        renamed = ObjectsByKind(objects.now)
        for kind, originals in plain.items():
            if kind is kinds.PAUSE_CONFIG_MAP:
                pauses = objects.each(kinds.PAUSE_CONFIG_MAP)
                renamed.tables[kind] = {obj.key: anonymous_pauses(obj, anonymizer) for obj in pauses}
                continue
            sort = CLASS if kind is source.class_kind else SORT_BY_KIND[kind.name]
            for obj in originals:
                renamed.put(kind, _with_annotation(anonymizer.record(obj, sort), anonymizer))
        return renamed, _renamed_catalogue(listed, anonymizer)

    rename_all()
    anonymizer.settle()
    renamed, renamed_catalogue = rename_all()
    _rewrite_hashes(renamed, objects)
    pods = list(zip(objects.each(kinds.POD), renamed.each(kinds.POD), strict=True))
    workloads = {workload_of(was): workload_of(pod) for was, pod in pods}
    claims = list(zip(objects.all(kinds.NODE_CLAIM), renamed.all(kinds.NODE_CLAIM), strict=True))
    pod_uids, claim_names = {a.metadata.uid: b.metadata.uid for a, b in pods}, {a.name: b.name for a, b in claims}
    for was, claim in claims:
        renamed.put(kinds.NODE_CLAIM, with_nameless_move(claim, was, claim_names))
    for old, pool in zip(objects.all(kinds.NODE_POOL), renamed.all(kinds.NODE_POOL), strict=True):
        moved = with_renamed_moves(with_anonymous_records(pool, old, pod_uids), old, workloads)
        renamed.put(kinds.NODE_POOL, _annotated(moved, renamed_failures(old, pods)))
    if any(keys.PLANNED_FOR in claim.metadata.annotations for claim in renamed.each(kinds.NODE_CLAIM)):
        _rewrite_planned_for(renamed, objects, source, renamed_catalogue)
    return renamed, renamed_catalogue if catalogue else None


def _without_named_annotations(obj: Object, templated: set[str]) -> Object:
    """Returns the object without the annotations that can hold names."""
    unwanted = (templated | {SPEC_HASH, SELECTOR_HASHES}) - {keys.DO_NOT_DISRUPT}
    kept = {key: text for key, text in obj.metadata.annotations.items() if key not in unwanted}
    kept = {key: text for key, text in kept.items() if key in _KEPT_ANYWAY or _NAMELESS.fullmatch(text)}
    if isinstance(obj, NodeClaim) and (backoff := BACKOFF.read(obj)):
        kept[keys.BACKOFF] = encode(replace(backoff, cause="of something that the snapshot leaves out"))
    if isinstance(obj, NodePool) and (notes := (template := obj.spec.template).metadata.annotations):
        meta = replace(template.metadata, annotations={key: notes[key] for key in notes if key not in unwanted})
        obj = replace(obj, spec=replace(obj.spec, template=replace(template, metadata=meta)))
    if isinstance(obj, Pod) and obj.is_daemon and obj.controller and obj.controller.kind != "DaemonSet":
        # The kind keeps as much as it told of the pod.
        kind = CUSTOM_DAEMON if not obj.is_presumed_agent else "Custom" if obj.pinned_node else CUSTOM_AGENT
        obj = replace(obj, metadata=replace(obj.metadata, owner_references=(replace(obj.controller, kind=kind),)))
    return replace(obj, metadata=replace(obj.metadata, annotations=kept))


def _with_annotation(obj: Object, anonymizer: Anonymizer) -> Object:
    if keys.DETACHED in obj.metadata.annotations:
        obj = _annotated(obj, renamed_detach_record(obj, anonymizer))
    for annotation, sort in _NAMING.items():
        obj = _edited(obj, annotation, partial(anonymizer.text, sort))
    return _edited(obj, keys.EXPECTED_TAINTS, anonymizer.taint_keys)


def _edited(obj: Object, annotation: str, edit: Callable[[str], str]) -> Object:
    text = obj.metadata.annotations.get(annotation)
    return obj if text is None else _annotated(obj, {annotation: edit(text)})


def _annotated(obj: T, entries: dict[str, str]) -> T:
    return replace(obj, metadata=replace(obj.metadata, annotations=obj.metadata.annotations | entries))


def _renamed_catalogue(catalogue: ProviderCatalogue, anonymizer: Anonymizer) -> InputCatalogue:
    def relabelled(offering: Offering) -> Offering:
        return dataclasses.replace(offering, labels=anonymizer.labels(offering.labels))

    def renamed(types: Sequence[InstanceType]) -> Sequence[InstanceType]:
        return [dataclasses.replace(type_, offerings=tuple(map(relabelled, type_.offerings))) for type_ in types]

    by_class = {anonymizer.names.of(CLASS, name): renamed(types) for name, types in catalogue.by_class.items()}
    return InputCatalogue(renamed(catalogue.types), "the prices in the snapshot", by_class)


def _rewrite_hashes(renamed: ObjectsByKind, originals: ObjectsByKind) -> None:
    """Gives what had a pool's hash its new one. Any other hash stays different, and so still means drift."""
    hashes = {}
    for old, new in zip(originals.all(kinds.NODE_POOL), renamed.all(kinds.NODE_POOL), strict=True):
        with suppress(ValueError):  # an invalid pool drifts nothing
            hashes[pool_hash(old)] = pool_hash(new)
    for kind in (kinds.NODE_POOL, kinds.NODE_CLAIM, kinds.NODE):
        for obj in renamed.all(kind):
            renamed.put(kind, _edited(obj, keys.POOL_HASH, lambda stamp: hashes.get(stamp, stamp)))


def _digests(cluster: Cluster, objects: ObjectsByKind) -> list[str]:
    """Returns the digests of the pods and then of the buffers' placeholders, each in the order of their keys."""
    if changes := [Change(kind, obj.key, obj) for kind, obj in gated_objects(objects) if kind in kinds.FOR_BUFFERS]:
        cluster = cluster.copy()
        cluster.catch_up(changes, cluster.now)
    return [
        digest(pods[key].cls.needs) for pods in (cluster.pods.all, cluster.pods.placeholders) for key in sorted(pods)
    ]


def _rewrite_planned_for(
    renamed: ObjectsByKind, originals: ObjectsByKind, source: LoadedCluster, catalogue: InputCatalogue
) -> None:
    """Rewrites each claim's record of the pods that it was bought for, whose digests depend on their selectors."""
    model = model_of(renamed, source.class_kind, catalogue)
    digests = dict(zip(_digests(source.cluster, originals), _digests(model, renamed), strict=True))

    def rewritten(text: str) -> str:
        if (record := decode(text, PlannedPodsRecord)) is None:
            return ""
        return encode(
            PlannedPodsRecord(1, {digests[kind]: count for kind, count in record.pods.items() if kind in digests})
        )

    for claim in renamed.all(kinds.NODE_CLAIM):
        renamed.put(kinds.NODE_CLAIM, _edited(claim, keys.PLANNED_FOR, rewritten))


def anonymous_pauses(pauses: PauseConfigMap, anonymizer: Anonymizer) -> PauseConfigMap:
    data = {}
    for key, text in pauses.data.items():
        pool, pause = key.removeprefix(ONE_POOL) if key.startswith(ONE_POOL) else "", read_entry(text)
        scope = scope_of(anonymizer.text(POOL, pool)) if pool else key if key == WHOLE_CLUSTER else "unknown"
        data[scope] = encode(replace(pause, by="someone", note="")) if pause else ""
    return PauseConfigMap(ObjectMeta(name=NAME, namespace=NAMESPACE), data)


def with_anonymous_records(pool: NodePool, original: NodePool, pod_uids: Mapping[str, str]) -> NodePool:
    records = {}
    if roll := roll_of(original):
        failures = (FailedNode("", "", _LEFT_OUT),) * len(roll.failures)
        unready = tuple(replace(pod, uid="") for pod in roll.unready)
        records[keys.ROLL] = encode(replace(roll, template=template_of(pool), failures=failures, unready=unready))
    if keys.CONTROLLER_STATUS in original.metadata.annotations:
        status = status_of(original)
        paused = (why := status.launches_paused) and Reason(why.code, _LEFT_OUT, f"nodepool/{pool.name}", why.until)
        listed = (pod for pod in status.refused_pods if pod.uid in pod_uids)
        refused = tuple(replace(pod, uid=pod_uids[pod.uid], node="(left out)", said="") for pod in listed)
        records[keys.CONTROLLER_STATUS] = encode(replace(status, launches_paused=paused, refused_pods=refused))
    return _annotated(pool, records)


def with_renamed_moves(pool: NodePool, original: NodePool, workloads: Mapping[str, str]) -> NodePool:
    """Returns the renamed pool with its recent moves, but for those of workloads that have no pod left."""
    if (record := RECENT_MOVES.read(original)) is None:
        return pool
    renamed = {workloads[name]: until for name, until in record.workloads.items() if name in workloads}
    return _annotated(pool, RECENT_MOVES.entry(replace(record, workloads=renamed)))


def with_nameless_move(claim: NodeClaim, original: NodeClaim, claim_names: Mapping[str, str]) -> NodeClaim:
    """Returns the renamed claim with the record of the move that is removing it, if one is."""
    if (move := MOVE.read(original)) is None or move.reason not in DISRUPTION_REASONS:
        return claim
    replacements = tuple(claim_names[name] for name in move.replacements if name in claim_names)
    move = replace(move, id=hashlib.blake2s(move.id.encode(), digest_size=5).hexdigest(), replacements=replacements)
    return _annotated(claim, MOVE.entry(replace(move, awaited=(), avoided=())))
