"""The drift of a loaded cluster's NodeClaims, as the controllers would judge it after the input's edits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.api.unsupported import pool_refusal
from nodesmith.api.validation import pool_problems
from nodesmith.inputs.given import GivenObjects
from nodesmith.inputs.items import Warn
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.inputs.snapshots import SPEC_HASH
from nodesmith.planning.nodes import drift
from nodesmith.planning.nodes.drift import drift_criteria, recorded_drift, refusing_node, with_drift
from nodesmith.providers.offline import OfflineProvider

_Pools = Mapping[str, NodePool]
_JUDGED_HERE = (drift.NODE_POOL_DRIFTED, drift.REQUIREMENTS_DRIFTED, drift.EXPIRED)


def mark_drift(objects: ObjectsByKind, given: GivenObjects, originals: _Pools, warn: Warn) -> None:
    """Sets each claim's Drifted condition as the controller would. `originals` are edited pools as they were."""
    hashes = {name: pool_hash(pool) for name, pool in originals.items() if not pool_problems(pool)}
    for pool in objects.all(kinds.NODE_POOL):
        stamp, edited = pool.metadata.annotations, pool.name in hashes and not pool_problems(pool)
        if edited and keys.POOL_HASH in stamp and pool_hash(pool) != hashes[pool.name]:  # or it would seem disputed
            meta = replace(pool.metadata, annotations=stamp | {keys.POOL_HASH: pool_hash(pool)})
            objects.put(kinds.NODE_POOL, replace(pool, metadata=meta))
    pools = objects.all(kinds.NODE_POOL)
    judged = {p.name: p for p in pools if not pool_refusal(p, objects.get(given.class_kind, p.class_ref.name))}
    _judge_drift(objects, given, judged, hashes)
    _judge_daemons(objects, judged)
    for pool in judged.values():
        claims = (claim for claim in objects.each(kinds.NODE_CLAIM) if claim.pool_name == pool.name)
        if why := drift.disputed_hash_warning(pool, claims):
            warn(f"{why.message}; {why.fix}")


def _judge_drift(objects: ObjectsByKind, given: GivenObjects, pools: _Pools, hashes: Mapping[str, str]) -> None:
    """Judges drift from pools and classes. `hashes` are those that the edited pools had before."""
    criteria = {name: drift_criteria(pool) for name, pool in pools.items()}
    class_kind, of_classes = (
        given.class_kind,
        dict(class_drift(given.class_edits(), given.class_kind.name, given.provider)),
    )
    for claim in objects.all(kinds.NODE_CLAIM):
        of_pool, recorded = criteria.get(claim.pool_name), recorded_drift(claim)
        if not (of_pool and claim.status.provider_id and class_kind.is_named_by(claim.class_ref)) or claim.deleting:
            continue
        # Only the cloud could say whether an image is still current or a type still sold, so that verdict stands.
        from_cloud = recorded if recorded and recorded.code not in _JUDGED_HERE else None
        stamped = _stamped(claim, hashes.get(claim.pool_name))
        of_class = from_cloud or of_classes.get(claim.class_ref.name)
        verdict = drift.drift(stamped, of_pool, frozenset(), of_class, objects.now)
        if verdict is None and _rests_on_no_hash(stamped):
            verdict = recorded
        if verdict != recorded:
            objects.put(kinds.NODE_CLAIM, with_drift(claim, verdict, objects.now))


def _judge_daemons(objects: ObjectsByKind, pools: _Pools) -> None:
    """Judges drift in the pools that count a node as drifted once a DaemonSet no longer fits it."""
    bound, refused = defaultdict(list), defaultdict(list)
    for pod in objects.each(kinds.POD) if any(pool_settings(p).drift_on_daemonsets for p in pools.values()) else ():
        bound[pod.spec.node_name].append(pod)
        refused[refusing_node(pod)].append(pod)
    for claim in objects.all(kinds.NODE_CLAIM):
        pool, node = pools.get(claim.pool_name), objects.get(kinds.NODE, claim.status.node_name)
        recorded = recorded_drift(claim)
        if pool and node and (recorded is None or recorded.code == drift.DAEMON_SET_DRIFTED):
            verdict = drift.daemon_set_drift(claim, pool, node, bound[node.name], refused[node.name], objects.now)
            if verdict != recorded:
                objects.put(kinds.NODE_CLAIM, with_drift(claim, verdict, objects.now))


def class_drift(
    edits: Iterable[tuple[str, NodeClass, NodeClass]], kind: str, provider: OfflineProvider
) -> Iterator[tuple[str, Reason]]:
    """Yields, by name, the node classes that a later file changes in a way that drifts their claims."""
    for name, old, new in edits:
        with suppress(ValueError):  # an amount that cannot be read, which has a warning of its own
            if (after := spec_hash(new, provider)) and after != spec_hash(old, provider):
                yield name, Reason("NodeClassDrift", f"the spec of {kind} {name} has changed", f"{kind.lower()}/{name}")


def spec_hash(node_class: NodeClass, provider: OfflineProvider) -> str:
    """Returns the hash of the class's whole spec, of which a snapshot holds only part. May raise ValueError."""
    return node_class.metadata.annotations.get(SPEC_HASH) or provider.class_hash(node_class)


def _stamped(claim: NodeClaim, original: str | None) -> NodeClaim:
    """Gives a claim with no hash of this version the one that its pool had before the edit."""
    if original is None or not _rests_on_no_hash(claim) or recorded_drift(claim):
        return claim
    stamp = {keys.POOL_HASH: original, keys.POOL_HASH_VERSION: HASH_VERSION}
    return replace(claim, metadata=replace(claim.metadata, annotations=claim.metadata.annotations | stamp))


def _rests_on_no_hash(claim: NodeClaim) -> bool:
    stamp = claim.metadata.annotations
    return keys.POOL_HASH not in stamp or stamp.get(keys.POOL_HASH_VERSION) != HASH_VERSION
