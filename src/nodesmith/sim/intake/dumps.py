"""Making a cluster dump whole, where it lacks kinds or was taken a moment apart."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.duration import format_time
from nodesmith.api.karpenter import INITIALIZED, LAUNCHED, READY, REGISTERED, NodePool
from nodesmith.api.meta import ConditionedStatus, Json
from nodesmith.api.nodes import Node
from nodesmith.api.pods import Pod
from nodesmith.files.documents import Step
from nodesmith.files.faults import fault
from nodesmith.sim.cluster import SimCluster
from nodesmith.sim.documents import owner_reference
from nodesmith.sim.intake.items import Item, Warn, of_kind, some
from nodesmith.sim.observer import USER

_OF_THE_NODE_ALONE = (keys.HOSTNAME, keys.REGISTERED, keys.INITIALIZED)


def dump_time(items: Sequence[Item]) -> datetime | None:
    """The last moment that the objects tell of. Raises InputError."""
    return max((moment for item in items for moment in _moments(item)), default=None)


def read_time(value: object) -> datetime:
    """Raises ValueError unless a clock could run on from it."""
    moment = msgspec.convert(value, datetime)
    if moment.tzinfo is None or not 1 < moment.year < 9000:
        raise ValueError(f"{moment.isoformat()} needs a time zone, such as Z, and a year before 9000")
    return moment.astimezone(UTC)


def _moments(item: Item) -> Iterator[datetime]:
    body = item.manifest.body
    found: dict[tuple[Step, ...], object] = {}
    if item.view.metadata.creation_timestamp:
        found["metadata", "creationTimestamp"] = body["metadata"]["creationTimestamp"]
        if isinstance(getattr(item.view, "status", None), ConditionedStatus):
            for index, condition in enumerate(body.get("status", {}).get("conditions", ())):
                for name in ("lastTransitionTime", "lastHeartbeatTime"):
                    found["status", "conditions", index, name] = condition.get(name)
    for path, value in found.items():
        try:
            if value:
                yield read_time(value)
        except ValueError as error:
            raise fault(item.manifest, path, str(error)) from None


def completed(items: Sequence[Item], laid_out: Collection[str], warn: Warn) -> list[Item]:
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
    return [*kept, *rebuilt, *homeless]


def _nodes_of_claims(items: Sequence[Item]) -> Iterator[Item]:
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


def _warn_of_daemon_sets(items: Sequence[Item], warn: Warn) -> None:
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
        if made := some(claim.status.node_name for claim in cluster.all(kinds.NODE_CLAIM)):
            warn(f"the input has no NodeClaims, so they are rebuilt for these nodes: {made}")
    claimed = {claim.status.provider_id for claim in cluster.all(kinds.NODE_CLAIM)} - {""}
    if others := some(node.name for node in cluster.all(kinds.NODE) if node.spec.provider_id not in claimed):
        warn(f"these nodes have no NodeClaim, so they take pods but stay, and are not in the bill: {others}")


def give_claim(cluster: SimCluster, node: Node, pool: NodePool) -> None:
    """Leaves things as if the pool had launched the node."""
    meta, ref = node.metadata, pool.class_ref
    provider_id = node.spec.provider_id or f"sim://{node.name}"
    born = format_time(meta.creation_timestamp or cluster.clock.now())
    name = next((owner.name for owner in meta.owner_references if owner.kind == kinds.NODE_CLAIM.name), node.name)
    labels = meta.labels | {keys.class_label(ref.group, ref.kind): ref.name}
    stamp = {keys.POOL_HASH: pool_hash(pool), keys.POOL_HASH_VERSION: HASH_VERSION}
    stages = (LAUNCHED, REGISTERED, INITIALIZED, READY)
    claim: Json = {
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
        "spec": cluster.server.body(kinds.NODE_POOL, pool.name)["spec"]["template"]["spec"],
        "status": {
            "nodeName": node.name,
            "providerID": provider_id,
            "capacity": node.status.capacity,
            "allocatable": node.status.allocatable,
            "conditions": [{"type": t, "status": "True", "reason": t, "lastTransitionTime": born} for t in stages],
        },
    }
    cluster.apply(claim)
    owner = owner_reference(kinds.NODE_CLAIM, cluster.server.all(kinds.NODE_CLAIM)[name]) | {"controller": False}
    marks = {
        "labels": labels | {keys.REGISTERED: "true", keys.INITIALIZED: "true"},
        "ownerReferences": [owner],
        "finalizers": list(dict.fromkeys((*meta.finalizers, keys.TERMINATION))),
    }
    cluster.server.patch(kinds.NODE, node.name, {"metadata": marks, "spec": {"providerID": provider_id}}, USER)
