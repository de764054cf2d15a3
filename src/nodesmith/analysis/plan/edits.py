"""The changes that the scheduler and the controllers would make, as the model takes them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from nodesmith.analysis.plan.rollbacks import rollbacks
from nodesmith.api import keys, kinds
from nodesmith.api.annotations import IDLE, RECENT_MOVES, RecentMovesRecord
from nodesmith.api.core.conditions import FALSE, TRUE
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node, NodeSpec, NodeStatus
from nodesmith.api.core.pods import Pod, PodStatus
from nodesmith.api.core.quantity import Quantity, format_resources
from nodesmith.api.karpenter import CONSOLIDATABLE, READY, NodeClaim, NodeClaimSpec, NodeClaimStatus, NodePool
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Condition, Object, ObjectMeta
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.features import FEATURES
from nodesmith.cluster.model import Change, Cluster
from nodesmith.cluster.needs import NODE_NAME
from nodesmith.cluster.offerings import Catalogues
from nodesmith.cluster.state import NodeState
from nodesmith.cluster.volumes import VolumeIndex
from nodesmith.planning.costs import idle_share
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.nodes.drift import deleted_for_age_at, expires_at
from nodesmith.planning.placement.demand import not_refused
from nodesmith.planning.placement.planned_for import write_record
from nodesmith.planning.rules.consolidatable import consolidatable_from, last_arrival
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.rules.idle_time import idle_record

_Object = TypeVar("_Object", bound=Object)
_STARTED = (Condition(READY, TRUE),)
_REFUSED = PodStatus(conditions=(Condition("PodScheduled", FALSE, "Unschedulable"),))


def bound(pod: Pod, node_name: str, moment: datetime) -> Change:
    """Binds the pod, which starts its work afresh. A successor goes by the name of the pod that it replaces."""
    spec = replace(pod.spec, node_name=node_name)
    status = replace(pod.status, nominated_node_name="", start_time=moment)
    status = status if pod.spec.node_name else replace(status, conditions=_STARTED)
    return _put(kinds.POD, replace(_with_meta(pod, deletion_timestamp=None), spec=spec, status=status))


def waiting(pod: Pod) -> Change:
    status = replace(_REFUSED, nominated_node_name=pod.status.nominated_node_name)
    return _put(kinds.POD, replace(pod, spec=replace(pod.spec, node_name=""), status=status))


def created_at(pod: Pod, moment: datetime) -> Change:
    return _put(kinds.POD, _with_meta(pod, creation_timestamp=moment))


def after_pod_event(node: NodeState, claim: NodeClaim, moment: datetime) -> Change:
    """Notes on the claim that the node's pods have just changed, which starts its waits again."""
    idle = IDLE.entry(idle_record(claim, idle_share(node), moment))
    claim = replace(claim, status=replace(claim.status, last_pod_event_time=moment))
    return marked_consolidatable(_with_meta(claim, annotations=claim.metadata.annotations | idle), False)


def with_recent_moves(pool: NodePool, record: RecentMovesRecord) -> Change:
    return _put(kinds.NODE_POOL, _with_meta(pool, annotations=pool.metadata.annotations | RECENT_MOVES.entry(record)))


def deleted(claim: NodeClaim, now: datetime) -> Change:
    return _put(kinds.NODE_CLAIM, _with_meta(claim, deletion_timestamp=now))


def force_deleted(claim: NodeClaim, now: datetime) -> Change:
    """Deletes the claim, with no time for its drain."""
    annotations = claim.metadata.annotations | {keys.TERMINATION_TIMESTAMP: format_time(now)}
    return deleted(_with_meta(claim, annotations=annotations), claim.metadata.deletion_timestamp or now)


def marked_consolidatable(claim: NodeClaim, consolidatable: bool = True) -> Change:
    others = (condition for condition in claim.status.conditions if condition.type != CONSOLIDATABLE)
    conditions = (*others, Condition(CONSOLIDATABLE, TRUE if consolidatable else FALSE))
    return _put(kinds.NODE_CLAIM, replace(claim, status=replace(claim.status, conditions=conditions)))


def without_grace(pool: NodePool) -> Change:
    annotations = pool.metadata.annotations | {f"{keys.OWN_PREFIX}takeover-grace": "0s"}
    return _put(kinds.NODE_POOL, _with_meta(pool, annotations=annotations))


def joined(launch: Launch, name: str, catalogues: Catalogues, moment: datetime) -> Iterator[Change]:
    """Yields the launch's claim and node, ready. The model holds room for their DaemonSet pods by itself."""
    template, table = launch.pool.spec.template.spec, catalogues.table(launch.pool.class_ref, launch.pool.name)
    assert table is not None
    namesakes = (type_ for type_ in table.types if type_.name == launch.offering.instance_type)
    type_ = next(type_ for type_ in namesakes if launch.offering in map(type_.key, type_.offerings))
    labels = {key: value for key, value in launch.shape.labels.items() if key != NODE_NAME} | {keys.HOSTNAME: name}
    notes = {}
    if any(buffer_of(state.pod) for state in launch.pods):  # placeholders are never bound, and find their room by this
        notes[keys.PLANNED_FOR] = write_record(launch.pods)
    meta, provider_id = ObjectMeta(name=name, uid=name, labels=labels, annotations=notes), f"planned://{name}"
    spec = NodeClaimSpec(node_class_ref=template.node_class_ref, taints=template.taints)
    launched = NodeClaimStatus(node_name=name, provider_id=provider_id, last_pod_event_time=moment)
    yield _put(kinds.NODE_CLAIM, NodeClaim(meta, spec, launched))
    capacity: dict[str, Quantity] = {**format_resources(table.most_capacity(type_))}
    allocatable: dict[str, Quantity] = {**format_resources(launch.shape.allocatable)}
    status = NodeStatus((Condition(READY, TRUE),), capacity, allocatable, declared_features=tuple(FEATURES))
    yield _put(kinds.NODE, Node(meta, NodeSpec(provider_id, launch.shape.taints), status))


def gone(node: NodeState, volumes: VolumeIndex) -> Iterator[Change]:
    """Removes the node, and leaves waiting those of its pods that a controller would replace."""
    for pod in (state.pod for state in node.pods.values()):
        replaced = pod.is_workload and pod.controller and (not pod.deleting or keeps_its_name(pod))
        yield waiting(_with_meta(pod, deletion_timestamp=None)) if replaced else Change(kinds.POD, pod.key, None)
        yield from (_put(kinds.VOLUME_CLAIM, claim) for claim in volumes.successor_claims(pod) if replaced)
    if node.claim:
        yield Change(kinds.NODE_CLAIM, node.claim.name, None)
    if node.node:
        yield Change(kinds.NODE, node.name, None)


def _put(kind: Kind[Object], obj: Object) -> Change:
    return Change(kind, obj.key, obj)


def _with_meta(obj: _Object, **fields: Any) -> _Object:
    return replace(obj, metadata=replace(obj.metadata, **fields))


def bring_up_to_date(model: Cluster) -> None:
    """Refuses the pods that are about to be tried, deletes expired claims, and dates and marks the consolidatable ones.

    Moves that may no longer go on are rolled back first.
    """
    model.catch_up(list(rollbacks(model)), model.now)
    model.catch_up([*_tries(model), *_claim_changes(model)], model.now)


def has_expired(claim: NodeClaim, now: datetime) -> bool:
    return (due := expires_at(claim)) is not None and due <= now


def _tries(model: Cluster) -> Iterator[Change]:
    for state in model.unbound:
        pod = state.pod
        if not (pod.unschedulable or pod.spec.scheduling_gates or pod.deleting or not_refused(state, model.now)):
            yield waiting(pod)


def _claim_changes(model: Cluster) -> Iterator[Change]:
    for node in model.nodes.values():
        claim = node.claim
        if claim is None or claim.deleting or model.catalogues.table(claim.class_ref) is None:
            continue
        end = deleted_for_age_at(claim, model.pools.get(claim.pool_name), model.pause_config_map, model.now)
        if end is not None and end <= model.now:
            yield deleted(claim, model.now)
        elif node.node and node.node.initialized:
            due, pods = consolidatable_from(model, node, claim), (state.pod for state in node.pods.values())
            if claim.status.last_pod_event_time is None and (arrival := last_arrival(pods)):
                claim = replace(claim, status=replace(claim.status, last_pod_event_time=arrival))
                yield _put(kinds.NODE_CLAIM, claim)
            if (consolidatable := due is not None and due <= model.now) != claim.status.is_true(CONSOLIDATABLE):
                yield marked_consolidatable(claim, consolidatable)
