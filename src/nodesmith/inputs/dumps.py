"""Making a cluster dump whole, where it lacks kinds or was taken a moment apart."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from nodesmith.api import keys, kinds, pause
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import INITIALIZED, LAUNCHED, READY, REGISTERED, NodeClaim, NodePool
from nodesmith.api.meta import ConditionedStatus, Json, Object
from nodesmith.api.unstructured import owner_reference
from nodesmith.inputs.items import InputObject, Warn, of_kind, some
from nodesmith.inputs.validation import check_time
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.observer import USER

_OF_THE_NODE_ALONE = (keys.HOSTNAME, keys.REGISTERED, keys.INITIALIZED)


def dump_time(items: Sequence[InputObject]) -> datetime | None:
    """The last moment that the objects tell of."""
    return max((moment for item in items for moment in _moments(item)), default=None)


def read_time(value: object) -> datetime:
    """Raises ValueError unless a clock could run on from it."""
    moment = msgspec.convert(value, datetime)
    check_time(moment)
    return moment.astimezone(UTC)


def _moments(item: InputObject) -> Iterator[datetime]:
    """Those of a hand-written object do not count. A heartbeat is the nearest to the dump's own time."""
    if item.view.metadata.creation_timestamp:
        yield last_moment(item.view)
        conditions = item.manifest.body.get("status", {}).get("conditions", ()) if item.kind is kinds.NODE else ()
        for condition in conditions:
            with suppress(ValueError):
                yield read_time(condition.get("lastHeartbeatTime"))


def last_moment(obj: Object) -> datetime:
    """Of an object that has a creation time."""
    latest, status = obj.metadata.creation_timestamp, getattr(obj, "status", None)
    assert latest is not None
    for condition in status.conditions if isinstance(status, ConditionedStatus) else ():
        if condition.last_transition_time and condition.last_transition_time > latest:
            latest = condition.last_transition_time
    return latest.astimezone(UTC)


def completed(items: Sequence[InputObject], laid_out: Collection[str], warn: Warn) -> list[InputObject]:
    """`laid_out` are the names of the nodes that a scenario adds."""
    nodes = {node.name for _, node in of_kind(items, kinds.NODE)}
    rebuilt = [] if nodes else list(_nodes_of_claims(items))
    if rebuilt:
        warn(f"the input has no Nodes, so they are rebuilt from its NodeClaims: {some(item.key for item in rebuilt)}")
    nodes |= {"", *laid_out, *(item.key for item in rebuilt)}
    kept, homeless = [], []
    for item in items:
        pod = item.view
        if not isinstance(pod, Pod) or pod.spec.node_name in nodes:
            kept.append(item)
        elif pod.is_workload and not pod.deleting:
            homeless.append(item.edited({"spec": {"nodeName": None}, "status": None}))
    if homeless:
        warn(f"these pods start as pending, as their nodes are not in the input: {some(i.key for i in homeless)}")
    _warn_of_daemon_sets(items, warn)
    paused = [pool.name for _, pool in of_kind(items, kinds.NODE_POOL) if pool.status.is_true(pause.PAUSED)]
    if paused and not any(of_kind(items, kinds.PAUSE_CONFIG_MAP)):
        warn(f"the input lacks the ConfigMap {pause.KEY}, so the pause on these pools is ignored: {some(paused)}")
    return [*kept, *rebuilt, *homeless]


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


def _warn_of_daemon_sets(items: Sequence[InputObject], warn: Warn) -> None:
    defined = {item.key for item, _ in of_kind(items, kinds.DAEMON_SET)}
    owners = (
        f"{item.key.partition('/')[0]}/{pod.controller.name}"
        for item, pod in of_kind(items, kinds.POD)
        if pod.is_daemon and pod.controller
    )
    if missing := some(key for key in owners if key not in defined):
        warn(f"new nodes will lack the pods of these DaemonSets, which are not in the input: {missing}")


def claim_bare_nodes(cluster: SimCluster, warn: Warn) -> None:
    """Where NodeClaims were left out altogether, each node of a pool is given one."""
    if not cluster.all(kinds.NODE_CLAIM):
        for node in cluster.all(kinds.NODE):
            pool = cluster.get(kinds.NODE_POOL, node.metadata.labels.get(keys.NODE_POOL, ""))
            if pool and cluster.provider.class_kind.is_named_by(pool.class_ref) and not node.deleting:
                give_claim(cluster, node, pool)
        warn_of_rebuilt(cluster.all(kinds.NODE_CLAIM), warn)
    warn_of_unclaimed(cluster.all(kinds.NODE), cluster.all(kinds.NODE_CLAIM), warn)


def warn_of_rebuilt(claims: Sequence[NodeClaim], warn: Warn) -> None:
    if made := some(claim.status.node_name for claim in claims):
        warn(f"the input has no NodeClaims, so they are rebuilt for these nodes: {made}")


def warn_of_unclaimed(nodes: Sequence[Node], claims: Sequence[NodeClaim], warn: Warn) -> None:
    claimed = {claim.status.provider_id for claim in claims} - {""}
    if others := some(node.name for node in nodes if node.spec.provider_id not in claimed):
        warn(f"these nodes have no NodeClaim, so they take pods but stay, and are not in the bill: {others}")


def claim_of(node: Node, pool: NodePool, now: datetime) -> Json:
    """The claim that the node would have, had the pool launched it."""
    meta, ref = node.metadata, pool.class_ref
    born = format_time(meta.creation_timestamp or now)
    name = next((owner.name for owner in meta.owner_references if owner.kind == kinds.NODE_CLAIM.name), node.name)
    labels = meta.labels | {keys.class_label(ref.group, ref.kind): ref.name}
    stamp = {keys.POOL_HASH: pool_hash(pool), keys.POOL_HASH_VERSION: HASH_VERSION}
    stages = (LAUNCHED, REGISTERED, INITIALIZED, READY)
    return {
        "apiVersion": kinds.NODE_CLAIM.api_version,
        "kind": kinds.NODE_CLAIM.name,
        "metadata": {
            "name": name,
            "creationTimestamp": born,
            "labels": {key: value for key, value in labels.items() if key not in _OF_THE_NODE_ALONE},
            "annotations": stamp | {key: meta.annotations[key] for key in stamp if key in meta.annotations},
            "ownerReferences": [owner_reference(kinds.NODE_POOL, pool) | {"controller": None}],
            "finalizers": [keys.TERMINATION],
        },
        "spec": msgspec.to_builtins(pool.spec.template.spec),
        "status": {
            "nodeName": node.name,
            "providerID": node.spec.provider_id or f"sim://{node.name}",
            "capacity": node.status.capacity,
            "allocatable": node.status.allocatable,
            "conditions": [{"type": t, "status": "True", "reason": t, "lastTransitionTime": born} for t in stages],
        },
    }


def marks_of_launch(node: Node, claim: NodeClaim) -> Json:
    """The patch that makes the node that claim's."""
    marks = {
        "labels": claim.metadata.labels | {keys.REGISTERED: "true", keys.INITIALIZED: "true"},
        "ownerReferences": [owner_reference(kinds.NODE_CLAIM, claim) | {"controller": False}],
        "finalizers": list(dict.fromkeys((*node.metadata.finalizers, keys.TERMINATION))),
    }
    return {"metadata": marks, "spec": {"providerID": claim.status.provider_id}}


def give_claim(cluster: SimCluster, node: Node, pool: NodePool) -> None:
    """Leaves things as if the pool had launched the node."""
    body = claim_of(node, pool, cluster.clock.now())
    cluster.apply(body)
    claim = cluster.server.all(kinds.NODE_CLAIM)[body["metadata"]["name"]]
    cluster.server.patch(kinds.NODE, node.name, marks_of_launch(node, claim), USER)
