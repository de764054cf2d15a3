"""NodeClaims for the nodes of an input that has none, as if their pools had launched them."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Protocol

import msgspec
from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import INITIALIZED, LAUNCHED, READY, REGISTERED, NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import owner_reference
from nodesmith.api.validation import pool_problems
from nodesmith.inputs.items import Warn

_OF_THE_NODE_ALONE = (keys.HOSTNAME, keys.REGISTERED, keys.INITIALIZED)


class _Cluster(Protocol):
    def all(self, kind: Kind[T]) -> Sequence[T]: ...


def claim_bare_nodes(
    cluster: _Cluster,
    add_claim: Callable[[Node, NodePool], None],
    class_kind: Kind[NodeClass],
    originals: Mapping[str, NodePool],
    warn: Warn,
) -> None:
    """Gives each node of a pool a claim, if the input has none at all. `originals` are edited pools as they were."""
    if not cluster.all(kinds.NODE_CLAIM):
        before = (replace(pool, spec=originals.get(pool.name, pool).spec) for pool in cluster.all(kinds.NODE_POOL))
        pools = {
            pool.name: pool for pool in before if class_kind.is_named_by(pool.class_ref) and not pool_problems(pool)
        }
        for node in cluster.all(kinds.NODE):
            if (pool := pools.get(node.metadata.labels.get(keys.NODE_POOL, ""))) and not node.deleting:
                add_claim(node, pool)
        if made := some(claim.status.node_name for claim in cluster.all(kinds.NODE_CLAIM)):
            warn(f"the input has no NodeClaims, so they are rebuilt for these nodes: {made}")
    claimed = {claim.status.provider_id for claim in cluster.all(kinds.NODE_CLAIM)} - {""}
    if others := some(node.name for node in cluster.all(kinds.NODE) if node.spec.provider_id not in claimed):
        warn(f"these nodes have no NodeClaim, so they take pods but stay, and are not in the bill: {others}")


def claim_of(node: Node, pool: NodePool, now: datetime) -> Json:
    """Returns the claim that the node would have, had the pool launched it."""
    meta, ref = node.metadata, pool.class_ref
    born = format_time(meta.creation_timestamp or now)
    name = next((owner.name for owner in meta.owner_references if owner.kind == kinds.NODE_CLAIM.name), node.name)
    labels = meta.labels | {keys.class_label(ref.group, ref.kind): ref.name}
    stamp = {keys.POOL_HASH: pool_hash(pool), keys.POOL_HASH_VERSION: HASH_VERSION}
    types = (LAUNCHED, REGISTERED, INITIALIZED, READY)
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
            "conditions": [{"type": t, "status": "True", "reason": t, "lastTransitionTime": born} for t in types],
        },
    }


def marks_of_launch(node: Node, claim: NodeClaim) -> Json:
    """Returns the patch that makes the node that claim's."""
    marks = {
        "labels": claim.metadata.labels | {keys.REGISTERED: "true", keys.INITIALIZED: "true"},
        "ownerReferences": [owner_reference(kinds.NODE_CLAIM, claim) | {"controller": False}],
        "finalizers": list(dict.fromkeys((*node.metadata.finalizers, keys.TERMINATION))),
    }
    return {"metadata": marks, "spec": {"providerID": claim.status.provider_id}}
